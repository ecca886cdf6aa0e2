"""The distributed backdoor attack."""

import dataclasses
import functools
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.attacks.base import Scene, View
from common.attacks.poisoning import Backdoor
from common.errors import NotApplicable
from common.streams import upload

_PARTS = 4
_BAR_WIDTH, _BAR_GAP, _BAR_ROWS = 4, 2, (0, 3)


@dataclass(kw_only=True)
class DBA(Backdoor):
    """Each attacker trains on its own part of the trigger; the test has all (Xie et al., 2020).

    Fewer than four attackers share out the four parts, and more than four repeat them.
    """

    def prepare(self, scene: Scene) -> None:
        super().prepare(scene)
        self._parts = _parts_of_trigger(scene.pooled.inputs.shape[1:])
        self._teams = min(_PARTS, len(scene.wiring.roster.byzantine))
        if self._teams > 1 and self.queries_rule:
            raise NotApplicable(
                "epsilon=search tries one message for all attackers, but in attack=dba each "
                "sends its own. Give epsilon a number."
            )

    def forge(self, view: View) -> Tensor:
        return super().forge(dataclasses.replace(view, out=None))  # it has one row a receiver

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        if self._teams == 1:
            return super().ends(view)
        assert view.attackers is not None
        # Every team trains for every receiver, so that each keeps its own momentum whoever sends.
        planted = []
        for team in range(self._teams):
            stamp = functools.partial(self._stamp, parts=slice(team, None, self._teams))
            planted.append(self._planted(view, functools.partial(self._plant, stamp)))
        start = view.honest.start[:, None]
        teams = upload(view.attackers % self._teams, start.device)
        return start, torch.stack(planted, 1).take_along_dim(teams[:, :, None], dim=1)

    def _stamp(self, inputs: Tensor, parts: slice = slice(None)) -> None:
        for part in self._parts[parts]:
            inputs[part].fill_(self._brightest)


def _parts_of_trigger(shape: torch.Size) -> list[tuple[Any, ...]]:
    """Indices of four bars in an image's top left corner, or of a table's first four features."""
    if len(shape) == 1 and shape[0] >= _PARTS:
        return [(..., feature) for feature in range(_PARTS)]
    if len(shape) == 1 or shape[-2] <= _BAR_ROWS[-1] or shape[-1] < 2 * _BAR_WIDTH:
        raise NotApplicable(
            "attack=dba needs four features, or images of at least 4 x 8, but an example has "
            f"the shape {list(shape)}. Use attack=backdoor."
        )
    second = min(_BAR_WIDTH + _BAR_GAP, shape[-1] - _BAR_WIDTH)
    return [(..., row, slice(left, left + _BAR_WIDTH)) for row in _BAR_ROWS for left in (0, second)]
