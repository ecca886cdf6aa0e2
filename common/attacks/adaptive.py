"""An attack that asks the rule about many candidate messages, and sends the one that works best."""

import dataclasses
import functools
import itertools
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.attacks.aim import Aim
from common.attacks.base import Attack, Predict, Repertoire, Scene, View
from common.attacks.poisoning import LabelFlip
from common.attacks.probe import Probe
from common.attacks.statistical import IPM
from common.attacks.steering import FiedlerMode, Isolation, Noisy, StateOverride, target_model
from common.config import Count, Name, NonNegative, Positive
from common.data import Split
from common.learning.evaluation import distances_to

# Lengths of a push, in units of the honest inputs' spread.
_AIMED_LENGTHS = (0.25, 0.5, 1, 2, 4, 16, 256)
_OTHER_LENGTHS = (0.5, 1.5, 16)
_STRETCHES = (1, 0.7, 0.85, 1.15, 1.3, 1.5, 1.75)
_TURN = 0.5
_SAMPLED_COLUMNS = 256


@dataclass(kw_only=True)
class Adaptive(Attack):
    """Pushes from a few anchors along promising directions, then refines the best candidate."""

    goal: Literal["degrade", "override", "isolate"] = "degrade"
    target: Name = "zeros"
    """For override: zeros, random, or a safetensors file."""
    horizon: Count | None = None
    """For degrade: the rounds that it plans at a time. All, unless set. With 1 it does not plan."""
    aim: Literal["lasting", "immediate"] = "lasting"
    """For degrade: at the score when training ends, or at the score now."""
    sharpness: Positive = 1.0
    """The factor on the logits in the smooth score that it aims at."""
    shrinking: NonNegative = 0.0
    """How much of the aim goes to erasing what is learnt."""
    memory: Count | None = None
    """The rounds over which a lasting aim forgets: 200, or 4 with hidden layers, unless set."""
    effort: Annotated[int, Field(ge=1, le=64)] = 1
    """Times as many examples behind a lasting aim, which makes it truer and slower."""
    pairwise = True
    _repertoire = None

    @property
    def queries_rule(self) -> bool:
        return True

    @property
    def repertoire(self) -> Repertoire | None:
        return self._repertoire

    def prepare(self, scene: Scene) -> None:
        self._target = target_model(self.target, scene)[None]
        # With hidden layers, the directions in which a push lasts change within a few rounds.
        memory = self.memory or (4 if _has_hidden_layers(scene) else 200)
        self._aims = Aim(scene, self.sharpness, self.shrinking, memory, self.effort)
        self._mode = None if scene.wiring.has_server else FiedlerMode(scene.wiring)
        self.personal = self.goal == "isolate"
        plans = self.goal == "degrade" and self.horizon != 1 and type(self) is Adaptive
        self._repertoire = self._prepared_policies(scene) if plans else None

    def _prepared_policies(self, scene: Scene) -> Repertoire:
        def search(**changes: Any) -> Attack:
            return dataclasses.replace(self, horizon=1, **changes)

        policies = {
            "search": search(),
            "shrinking search": search(aim="immediate", shrinking=0.4),
            "ipm": IPM(),
            "searched ipm": IPM(epsilon="search"),
            "noisy": Noisy(),
            "label_flip": LabelFlip(),
            "state_override": StateOverride(),
            "isolation": Isolation(),
        }
        finishers = ["search"]
        if _has_hidden_layers(scene):
            policies["search"] = search(effort=max(3, self.effort))  # noise can avert a collapse
            policies["sharp search"] = search(sharpness=2.5 * self.sharpness)
            finishers.append("sharp search")
        if scene.wiring.has_server:
            policies = {name: it for name, it in policies.items() if it.has_fl_form}
        for policy in policies.values():
            policy.prepare(scene)
        return Repertoire(policies, finishers, self.horizon)

    def forge(self, view: View) -> Tensor:
        honest = view.honest
        pushed = view.memory.recall("push", honest.ids, view.deviation)
        vectors = [self._aim(view), view.deviation, pushed]
        vectors += [self._mode.pull(view)] if self._mode else []
        probe = Probe(honest, view.replica, vectors, columns=_SAMPLED_COLUMNS)
        aim, deviation, last_push, *fiedler_pull = probe.directions
        mean = probe.inputs.mean(0).expand_as(aim)
        own = probe.start if honest.own_column is None else probe.inputs[honest.own_column[:, 0]]
        destination = {"override": aim, "isolate": own}.get(self.goal)
        towards = aim if destination is None else destination - mean
        directions = [towards, -deviation, probe.start - mean, own - mean, last_push]
        if self._mode:
            directions.append(-self._mode.gains(honest.ids).sign() * fiedler_pull[0])
        search = _Search(probe, torch.stack(directions, 1), destination)

        furthest = probe.inputs[search.progress(probe.honest_inputs).argmax(1)]
        landing = own if destination is None else destination
        cancelling = (landing - honest.weights @ probe.inputs) / view.byzantine_weight
        anchor, push = search.coarse(torch.stack([mean, own, furthest, cancelling], 1))
        message = probe.message(search.refined(anchor, push))
        view.memory.remember("push", honest.ids, message - honest.mean)
        return message

    def measure(self, models: Tensor, held_out: Split, predict: Predict) -> dict[str, list[float]]:
        return (
            {"target_distance": distances_to(models, self._target[0])}
            if self.goal == "override"
            else {}
        )

    def _aim(self, view: View) -> Tensor:
        """The target, or else the step that most lowers the score on the pooled data."""
        if self.goal != "degrade":
            return self._target
        return self._aims.lasting(view) if self.aim == "lasting" else self._aims.immediate(view)


def _has_hidden_layers(scene: Scene) -> bool:
    return len(scene.model.layout.names) > 2


class _Search:
    """Two queries: a grid of pushes, then stretches and turns of the best."""

    def __init__(self, probe: Probe, directions: Tensor, destination: Tensor | None) -> None:
        """The first direction is the aim. Without a destination, farther along it is better."""
        self._probe, self._has_destination = probe, destination is not None
        self._mark = probe.locate(
            directions[:, :1] if destination is None else destination[:, None]
        )
        lengths = self._lengths(directions)
        self._units = (directions / lengths).nan_to_num_(0, 0, 0)
        inputs = probe.honest_inputs
        spread = (
            (inputs - inputs.mean(1, keepdim=True)).norm(dim=2, keepdim=True).mean(1, keepdim=True)
        )
        self._scale = (
            spread + 0.1 * lengths[:, 2:3]
        )  # the step gives a scale where all inputs agree

    def progress(self, outputs: Tensor) -> Tensor:
        if self._has_destination:
            return -(outputs - self._mark).norm(dim=2).nan_to_num_(torch.inf)
        return (outputs @ self._mark.mT)[:, :, 0].nan_to_num_(torch.inf)

    def coarse(self, anchors: Tensor) -> tuple[Tensor, Tensor]:
        which, amounts = _grid(anchors.shape[1], self._units.shape[1], anchors.device)
        origins, pushes = anchors[:, which], self._scale * (amounts @ self._units)
        winner = self._best(origins + pushes)
        return origins.gather(1, winner), pushes.gather(1, winner)

    def refined(self, anchor: Tensor, push: Tensor) -> Tensor:
        length = self._lengths(push)
        turns = torch.cat([self._units, -self._units[:, 1:]], 1)
        turned = push + _TURN * length.maximum(0.25 * self._scale) * turns
        turned *= (length / self._lengths(turned)).where(length > 0, 1).nan_to_num_(0, 0, 0)
        candidates = anchor + torch.cat([*(push * stretch for stretch in _STRETCHES), turned], 1)
        return candidates.gather(1, self._best(candidates))[:, 0]

    def _best(self, candidates: Tensor) -> Tensor:
        winner = self.progress(self._probe.outputs(candidates)).argmax(1)
        return winner[:, None, None].expand(-1, 1, candidates.shape[2])

    def _lengths(self, mixes: Tensor) -> Tensor:
        return self._probe.locate(mixes).norm(dim=2, keepdim=True).double()


@functools.cache
def _grid(anchors: int, directions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each candidate's anchor, and its push along each direction.

    Every anchor as it is; the aim from all but the last; the other directions from the first.
    """
    cells: list[tuple[int, int, float]] = [(anchor, 0, 0) for anchor in range(anchors)]
    cells += itertools.product(range(anchors - 1), [0], _AIMED_LENGTHS)
    cells += itertools.product([0], range(1, directions), _OTHER_LENGTHS)
    amounts = [
        [length * (each == along) for each in range(directions)] for _, along, length in cells
    ]
    which = torch.tensor([anchor for anchor, _, _ in cells], device=device)
    return which, torch.tensor(amounts, dtype=torch.float64, device=device)
