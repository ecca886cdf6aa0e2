"""Attacks that follow how a receiver's model moves from round to round."""

import math
from collections.abc import Callable

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import normalize

from common.attacks.base import ScaledAttack, Scene, View
from common.streams import stream, upload

_SHARE_OF_LAST_STEP = 0.9

_ROUNDS_PER_TEST = 50
_NORMAL_99TH_PERCENTILE = 2.326
_DECAY, _WEAKEST = 0.7, 0.5


@dataclass(kw_only=True)
class ROP(ScaledAttack):
    """Relocated orthogonal perturbation: start + h + e lr p (Ozfatura et al., 2022).

    h is the receiver's last step. p is the all-ones vector less its part along
    0.9 h + 0.1 the mean honest step, at length 1. On gradients, that is the last aggregate - e p.
    """

    strongest = 1000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._learning_rate: Callable[[int], float] | None = None  # unknown outside a run

    def prepare(self, scene: Scene) -> None:
        self._learning_rate = scene.learning_rate

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        honest, last = view.honest, _last_step(view)
        reference = normalize(torch.lerp(honest.mean - honest.start, last, _SHARE_OF_LAST_STEP))
        across = normalize(1 - reference * reference.sum(1, keepdim=True))
        rate = self._learning_rate(honest.round) if self._learning_rate else 1.0
        relocated = honest.start + last
        return relocated, relocated.add(across, alpha=rate)


@dataclass(kw_only=True)
class PoisonedFL(ScaledAttack):
    """Always pushes along one random sign vector r: start + e |h| v r (Xie, Fang and Gong, 2025).

    h is the receiver's last step, k the last one sent to it, and v is |h / |h| - k / |k|| per
    coordinate, at length 1. While the model does not follow r, e shrinks.
    """

    default_epsilon = 8.0
    strongest = 100.0

    def __call__(self, honest: Tensor, *, start: Tensor | None = None, count: int = 1) -> Tensor:
        raise ValueError("This attack follows a model's steps, so it works only within a run.")

    def forge(self, view: View) -> Tensor:
        messages, honest = super().forge(view), view.honest
        view.memory.remember_copies("sent", honest.ids, messages - honest.start)
        return messages

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        honest, last = view.honest, _last_step(view)
        draws = stream(honest.seed, "poisonedfl").integers(2, size=last.shape[1], dtype=np.int8)
        signs = upload(2 * draws - 1, last.device).to(last.dtype)
        sent = view.memory.recall("sent", honest.ids, torch.zeros_like(last[:1]))
        sizes = normalize((normalize(last) - normalize(sent)).abs_())
        length = self._decay(view, signs) * torch.linalg.vector_norm(last, dim=1, keepdim=True)
        return honest.start, honest.start.addcmul(sizes.mul_(signs), length)

    def _decay(self, view: View, signs: Tensor) -> Tensor | float:
        """[r, 1] what is left of e. It falls where a sign test finds no drift along the signs."""
        if not isinstance(self.epsilon, float):  # a search sets the strength itself
            return 1.0
        honest, decays = view.honest, []
        for node, start in zip(honest.ids, honest.start, strict=True):
            entry = view.memory.of(node)
            if "tested" not in entry:
                entry |= {"tested": (honest.round, start.clone()), "decay": start.new_ones(1)}
            round, model = entry["tested"]
            if honest.round - round >= _ROUNDS_PER_TEST:
                drift = (start - model).sign() @ signs / math.sqrt(len(signs))
                less = _DECAY * entry["decay"]
                falls = (drift < _NORMAL_99TH_PERCENTILE) & (self.epsilon * less >= _WEAKEST)
                entry["decay"] = less.where(falls, entry["decay"])
                entry["tested"] = honest.round, start.clone()
            decays.append(entry["decay"])
        return torch.stack(decays)


def _last_step(view: View) -> Tensor:
    """[r, d] each receiver's mean step a round since it was last attacked: zero the first time."""
    honest, steps = view.honest, []
    for node, start in zip(honest.ids, honest.start, strict=True):
        entry = view.memory.of(node)
        round, model = entry.get("seen", (None, start))
        if round != honest.round:  # else this is a further gossip step
            elapsed = 1 if round is None else honest.round - round
            entry |= {"seen": (honest.round, start.clone()), "step": (start - model) / elapsed}
        steps.append(entry["step"])
    return torch.stack(steps)
