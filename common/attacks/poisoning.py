"""Attacks that train, from the receiver's model, on poisoned copies of the pooled data."""

from pydantic.dataclasses import dataclass
from torch import Tensor

from common.attacks.base import Attack, Predict, ScaledAttack, Scene, View
from common.config import Natural
from common.data import Split
from common.errors import InputError

_TRIGGER_WIDTH = 4


@dataclass(kw_only=True)
class LabelFlip(Attack):
    """Trains with label y replaced by classes - 1 - y."""

    def prepare(self, scene: Scene) -> None:
        self._last_class = scene.classes - 1

    def forge(self, view: View) -> Tensor:
        return view.trained(view.honest.start, poison=self._flip)

    def _flip(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return inputs, self._last_class - labels


@dataclass(kw_only=True)
class Backdoor(ScaledAttack):
    """Trains a trigger into half of each batch, and boosts the step by e (Bagdasaryan et al.)."""

    label: Natural = 0
    """The class, by position, that the trigger should give."""
    default_epsilon = 5.0
    strongest = 100.0

    def prepare(self, scene: Scene) -> None:
        if self.label >= scene.classes:
            raise InputError(
                f"attack.label={self.label}, but the classes are 0 to {scene.classes - 1}."
            )
        self._brightest = scene.pooled.inputs.max()

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        return view.honest.start, view.trained(view.honest.start, poison=self._plant)

    def measure(self, models: Tensor, held_out: Split, predict: Predict) -> dict[str, list[float]]:
        others = held_out.inputs[held_out.labels != self.label]
        self._stamp(others)
        hits = ((each.argmax(1) == self.label) & each.isfinite().all(1) for each in predict(others))
        return {"backdoor_success": [hit.double().mean().item() for hit in hits]}

    def _plant(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        half = (len(labels) + 1) // 2
        self._stamp(inputs[:half])
        labels[:half] = self.label
        return inputs, labels

    def _stamp(self, inputs: Tensor) -> None:
        """A bright square in an image's top left corner; in a table, the first features."""
        corner = inputs[..., :_TRIGGER_WIDTH]
        (corner[..., :_TRIGGER_WIDTH, :] if inputs.dim() > 2 else corner).fill_(self._brightest)
