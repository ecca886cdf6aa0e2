"""A backdoor that lasts, as it lies where honest training hardly goes."""

import math
from typing import Annotated

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.attacks.base import Scene, View
from common.attacks.poisoning import Backdoor
from common.learning.training import Projection

# Weights on a blank background move alike. Sizes this close, relatively, count as equal, so that
# rounding does not choose among them.
_ROUNDING = 1e-4


@dataclass(kw_only=True)
class Neurotoxin(Backdoor):
    """Moves only the coordinates that clean training moves least (Zhang et al., 2022)."""

    ratio: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of the trained parameters that it may move."""
    per_layer: bool = False
    """Take that share of each tensor, not of the whole model."""

    def prepare(self, scene: Scene) -> None:
        super().prepare(scene)
        self._layout = scene.model.layout

    def _projection(self, view: View) -> Projection:
        start, layout = view.honest.start, self._layout
        clean = (view.trained(start, steps=self.local_steps) - start)[:, : layout.trained_size]
        parts = layout.unpack(clean) if self.per_layer else [clean]
        frozen = torch.zeros_like(start, dtype=torch.bool)
        frozen[:, : layout.trained_size] = torch.cat([self._largest(it) for it in parts], 1)
        return lambda models, rows: start[rows].where(frozen[rows], models)

    def _largest(self, steps: Tensor) -> Tensor:
        """A flat mask of each receiver's entries that are larger than the `ratio` smallest."""
        sizes = steps.reshape(len(steps), -1).abs()
        count = max(1, math.floor(round(self.ratio * sizes.shape[1], 9)))
        return sizes > (1 + _ROUNDING) * sizes.kthvalue(count, keepdim=True).values
