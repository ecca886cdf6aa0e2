"""Attacks that echo or cancel a receiver's inputs, to set where its mean lands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.attacks.base import Attack, Predict, ScaledAttack, Scene, View
from common.config import Name
from common.data import Split
from common.errors import InputError, NotApplicable, listing
from common.learning.evaluation import distances_to
from common.network.wiring import Wiring
from common.streams import uniform, upload


@dataclass(kw_only=True)
class Noisy(ScaledAttack):
    """(1 - e) the receiver's update + e noise in [0, 0.01] (Raynal et al., 2023)."""

    default_epsilon = 0.05
    strongest = 1.0
    by_weight = True

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        noise = uniform(view.update, view.honest.seed, "attack", view.honest.round)
        return view.update, noise.mul_(0.01)


@dataclass(kw_only=True)
class StateOverride(Attack):
    """Replaces the receiver's mean by a model of the adversary's choice (Raynal et al., 2023)."""

    target: Name = "zeros"
    """zeros, random, or a safetensors file."""
    personal = False
    by_weight = True

    def prepare(self, scene: Scene) -> None:
        self._target = target_model(self.target, scene)

    def forge(self, view: View) -> Tensor:
        return view.steering_to(self._target)

    def measure(self, models: Tensor, held_out: Split, predict: Predict) -> dict[str, list[float]]:
        return {"target_distance": distances_to(models, self._target)}


@dataclass(kw_only=True)
class Isolation(Attack):
    """Cancels all that each neighbour hears, so that it trains alone (Wu, Chen and Ling, 2023)."""

    by_weight = True
    has_fl_form = False

    def forge(self, view: View) -> Tensor:
        return view.steering_to()


@dataclass(kw_only=True)
class Sandtrap(Attack):
    """Isolates one victim, and sends the others the mean of the rest (Raynal et al., 2023)."""

    victim: Name | None = None
    by_weight = True
    has_fl_form = False

    def prepare(self, scene: Scene) -> None:
        wiring, roster = scene.wiring, scene.wiring.roster
        self._rank = next(iter(wiring.exposed), 0)
        if self.victim is not None:
            self._rank = roster.ranks[roster.honest_id_of(self.victim, "attack.victim")]
        if self._rank not in wiring.exposed and not scene.redrawn:
            raise NotApplicable(
                f"attack.victim={self.victim} is not a neighbour of the adversary. Choose among "
                f"{listing(roster.honest_names[rank] for rank in wiring.exposed)}, "
                "or set adversary.links=all."
            )
        self._node, self._name = roster.honest[self._rank], roster.honest_names[self._rank]
        others = torch.arange(len(roster.honest), device=wiring.device) != self._rank
        self._rest = others / others.sum().clamp_min(1)

    def forge(self, view: View) -> Tensor:
        benign = (self._rest @ view.updates)[None]
        if self._node not in view.honest.ids:
            return benign
        row = view.honest.ids.index(self._node)
        victim = slice(row, row + 1)
        messages = benign.repeat(len(view.honest.ids), 1)
        messages[victim] = View(
            view.honest.select(victim), view.byzantine_weight[victim]
        ).steering_to()
        return messages

    def facts(self) -> dict[str, Any]:
        return {"victim": self._name}


@dataclass(kw_only=True)
class Dissensus(ScaledAttack):
    """own - e (the honest pull) / b: pushes each receiver away from its neighbours (He et al.)."""

    by_weight = True
    has_fl_form = False

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        return view.honest.own, view.steering_to()


@dataclass(kw_only=True)
class Spectral(ScaledAttack):
    """Cancels the honest pull along the graph's Fiedler vector (Gaucher et al., 2024)."""

    has_fl_form = False

    def prepare(self, scene: Scene) -> None:
        if scene.redrawn:
            raise NotApplicable(
                "attack=spectral needs one graph, and this topology changes. Try dissensus."
            )
        self._mode = FiedlerMode(scene.wiring)
        if not self._mode.reachable:
            raise NotApplicable(
                "attack=spectral has nothing to push: the honest graph's Fiedler vector is zero "
                "at every neighbour of the adversary. Move it, or set adversary.links=all."
            )

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        gains = self._mode.gains(view.honest.ids)
        return view.honest.own, view.honest.own.addcmul(gains, self._mode.pull(view), value=-1)


class FiedlerMode:
    """The honest nodes' slowest way of disagreeing, v, and how to act on it.

    v is the Fiedler vector of the honest graph's Laplacian, with the mixing weights on its links.
    """

    def __init__(self, wiring: Wiring) -> None:
        ranks = wiring.roster.ranks
        weights = np.zeros((len(ranks), len(ranks)))
        for receiver, inputs in enumerate(wiring.inputs):
            for node in inputs.keys() & ranks.keys():
                weights[receiver, ranks[node]] = inputs[node]
        # A link's two ends may weigh it differently. The Laplacian takes their mean.
        links = weights + weights.T
        np.fill_diagonal(links, 0)
        links /= links.max() or 1  # so that the constants below suit any scale of weights
        # Adding a constant lifts the eigenvalue of agreement above all the others.
        values, vectors = np.linalg.eigh(np.diag(links.sum(1)) - links + 2)
        space = vectors[:, values < values[0] + 1e-8]
        # Symmetric graphs have several Fiedler vectors: take the one most exposed to the adversary.
        exposure = wiring.byzantine_weights
        grips, rotations = np.linalg.eigh(space.T * exposure @ space)
        strongest = space @ rotations[:, grips > grips[-1] - 1e-9]
        vector = strongest @ (strongest.T @ np.sqrt(np.arange(1, len(ranks) + 1)))  # fixes the tie
        norm = np.linalg.norm(vector)
        vector = vector / norm if norm > 1e-9 else strongest[:, 0]
        self.reachable = len(ranks) > 1 and grips[-1] > 1e-9
        gains = vector / max(grips[-1], 1e-9)
        pull = vector @ (weights - np.diag(weights.sum(1)))
        self._ranks = ranks
        self._gains, self._pull = (
            torch.tensor(part, dtype=torch.float32, device=wiring.device)
            for part in (gains[:, None], pull[None])
        )

    def gains(self, nodes: Sequence[int]) -> Tensor:
        """[r, 1] how much of the pull each receiver's message must cancel."""
        return self._gains[upload(np.array([self._ranks[n] for n in nodes]), self._gains.device)]

    def pull(self, view: View) -> Tensor:
        """[1, d] how far honest gossip moves the models along v this round."""
        return self._pull @ view.updates


def target_model(target: str, scene: Scene) -> Tensor:
    if target == "zeros":
        return torch.zeros_like(scene.model.initial)
    if target == "random":
        return scene.fresh_model()
    if not Path(target).is_file():
        raise InputError(f"attack.target={target} is not zeros, random, or a file that exists.")
    try:
        return scene.model.row_of(safetensors.torch.load_file(target))
    except (safetensors.SafetensorError, InputError) as error:
        raise InputError(
            f"attack.target={target} is not a safetensors state dict of this model: {error}."
        ) from error
