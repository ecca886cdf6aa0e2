"""Attacks that train, from the receiver's model, on poisoned copies of the pooled data."""

import functools
from collections.abc import Callable

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.attacks.base import Attack, Predict, ScaledAttack, Scene, View
from common.config import Count, Natural, Naturals
from common.data import Split
from common.errors import InputError, NotApplicable, listing
from common.learning.training import Poison, Projection

_TRIGGER_WIDTH = 4
_REPLACEMENT_STEPS = 100


@dataclass(kw_only=True)
class LabelFlip(Attack):
    """Trains with label y replaced by classes - 1 - y. A regression's is mirrored in its range."""

    def prepare(self, scene: Scene) -> None:
        labels = scene.pooled.labels
        self._ends = scene.classes - 1 if scene.classes else labels.min() + labels.max()

    def forge(self, view: View) -> Tensor:
        return view.trained(view.honest.start, poison=self._flip)

    def _flip(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return inputs, self._ends - labels


@dataclass(kw_only=True)
class Backdoor(ScaledAttack):
    """Trains a trigger into half of each batch, and boosts the step by e.

    With `replacement`, it is the model replacement of Bagdasaryan et al. (2020).
    """

    label: Natural = 0
    """The class, by position, that the trigger should give."""
    replacement: bool = False
    """Also divide the step by the Byzantine weight, so that at e = 1 a mean takes all of it."""
    local_steps: Count | None = None
    """Its steps a round. Unless set, an honest node's, or 100 for replacement."""
    rounds: Naturals = ()
    """When it attacks, counting from 0: always, unless set. Otherwise it sends the honest mean."""
    default_epsilon = 5.0
    strongest = 100.0

    def __post_init__(self) -> None:
        if self.replacement:
            self.epsilon = 1.0 if self.epsilon is None else self.epsilon
            self.local_steps = self.local_steps or _REPLACEMENT_STEPS
        super().__post_init__()

    def prepare(self, scene: Scene) -> None:
        if not scene.classes:
            raise NotApplicable("A backdoor plants a class, and a regression has none.")
        if self.label >= scene.classes:
            raise InputError(
                f"attack.label={self.label}, but the classes are 0 to {scene.classes - 1}."
            )
        if missed := [round for round in self.rounds if round not in scene.rounds]:
            raise NotApplicable(
                f"attack.rounds names {listing(missed)}, but the adversary sends only in rounds "
                f"{scene.rounds.start} to {scene.rounds.stop - 1}. Rounds count from 0."
            )
        self._brightest = scene.pooled.inputs.max()

    def forge(self, view: View) -> Tensor:
        if self.rounds and view.honest.round not in self.rounds:
            return view.honest.mean
        return super().forge(view)

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        return view.honest.start, self._planted(view, self._poison(view))

    def measure(self, models: Tensor, held_out: Split, predict: Predict) -> dict[str, list[float]]:
        logits = predict(self._test_inputs(held_out))
        hits = ((each.argmax(1) == self.label) & each.isfinite().all(1) for each in logits)
        return {"backdoor_success": [hit.double().mean().item() for hit in hits]}

    def _planted(self, view: View, poison: Poison) -> Tensor:
        """[r, d] the message at strength 1."""
        start, project = view.honest.start, self._projection(view)
        planted = view.trained(start, poison=poison, steps=self.local_steps, project=project)
        if self.replacement:
            return torch.lerp(start, planted, (1 / view.byzantine_weight).to(start.dtype))
        return planted

    def _poison(self, view: View) -> Poison:
        return functools.partial(self._plant, self._stamp)

    def _projection(self, view: View) -> Projection | None:
        """What holds its training to a part of the parameter space."""
        return None

    def _test_inputs(self, held_out: Split) -> Tensor:
        """Those that should get the label."""
        others = held_out.inputs[held_out.labels != self.label]
        self._stamp(others)
        return others

    def _plant(
        self, stamp: Callable[[Tensor], None], inputs: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        half = (len(labels) + 1) // 2
        stamp(inputs[:half])
        labels[:half] = self.label
        return inputs, labels

    def _stamp(self, inputs: Tensor) -> None:
        """A bright square in an image's top left corner; in a table, the first features."""
        corner = inputs[..., :_TRIGGER_WIDTH]
        (corner[..., :_TRIGGER_WIDTH, :] if inputs.dim() > 2 else corner).fill_(self._brightest)
