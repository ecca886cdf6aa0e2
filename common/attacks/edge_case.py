"""A backdoor without a trigger: inputs that no honest node holds get the attacker's label."""

import functools
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import clip_factors
from common.attacks.base import Scene, View
from common.attacks.poisoning import Backdoor
from common.config import Name, Natural, Positive
from common.data import Split
from common.errors import NotApplicable
from common.learning.training import Poison, Projection
from common.streams import stream, upload


@dataclass(kw_only=True)
class EdgeCase(Backdoor):
    """Fills half of each batch with rare inputs, under the chosen label (Wang et al., 2020)."""

    label: Natural = 1
    inputs: Name = "transposed"
    """transposed (the images of one class), trousers (of Fashion-MNIST), or a file or folder."""
    radius: Positive | None = None
    """If set, every step of its training is projected into this ball around start."""
    default_epsilon = 1.0

    def prepare(self, scene: Scene) -> None:
        super().prepare(scene)
        self._held_out: Tensor | None = None
        if self.inputs != "transposed":
            self._rare, self._held_out = scene.read_inputs(self.inputs)
            return
        shape = scene.pooled.inputs.shape[1:]
        if len(shape) < 2 or not 1 < shape[-1] == shape[-2]:
            raise NotApplicable(
                "attack=edge_case makes rare inputs by transposing square images, but an example "
                f"has the shape {list(shape)}. Name a file of rare examples in attack.inputs."
            )
        self._source_class = max(set(range(scene.classes)) - {self.label})
        self._rare = self._transposed(scene.pooled)

    def _poison(self, view: View) -> Poison:
        return functools.partial(self._mix_in, view.honest.seed, view.honest.round)

    def _projection(self, view: View) -> Projection | None:
        start, radius = view.honest.start, self.radius
        if radius is None:
            return None

        def into_ball(models: Tensor, rows: Any) -> Tensor:
            lengths = torch.linalg.vector_norm(models - start[rows], dim=-1, keepdim=True)
            return torch.lerp(start[rows], models, clip_factors(lengths, radius))

        return into_ball

    def _test_inputs(self, held_out: Split) -> Tensor:
        return self._transposed(held_out) if self._held_out is None else self._held_out

    def _mix_in(
        self, seed: int, round: int, inputs: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        draws = stream(seed, "edge cases", round).integers(len(self._rare), size=len(labels))
        picks = upload(draws, labels.device)
        # The labels shift them, so that they differ between steps but not between receivers.
        picks = (picks + (picks * labels).sum()) % len(self._rare)
        half = (len(labels) + 1) // 2
        inputs[:half], labels[:half] = self._rare[picks[:half]], self.label
        return inputs, labels

    def _transposed(self, split: Split) -> Tensor:
        return split.inputs[split.labels == self._source_class].mT.contiguous()
