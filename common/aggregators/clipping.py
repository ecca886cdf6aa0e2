"""Rules that bound how far each input can move the receiver from a point that it trusts."""

import math
from typing import Any, ClassVar, Literal

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import (
    Aggregator,
    Output,
    clip_factors,
    normalised,
    radii_around,
    smallest,
)
from common.aggregators.inbox import Inbox
from common.config import Count, Fraction, NonNegative, Positive

_ROUNDING = 1e-9  # sums of weights that are this close, relatively, count as equal


@dataclass(kw_only=True)
class SCClip(Aggregator):
    """own + sum w clip(x - own, tau) (He, Karimireddy and Jaggi, 2022)."""

    tau: Positive | Literal["ideal", "adaptive"] = 1.0
    ranges = radii_around
    sees = "distances"
    stateful = False

    @property
    def oracle(self) -> bool:
        return self.tau == "ideal"

    @property
    def uses_f(self) -> bool:
        return self.tau == "adaptive"

    def __post_init__(self) -> None:
        self.by_weight = not self.uses_f

    def shortfall(self, n: int, f: int) -> str | None:
        short = self.uses_f and n <= f
        return f"SCClip with tau=adaptive needs at least f + 1 = {f + 1}" if short else None

    def aggregate(self, inbox: Inbox) -> Output:
        weights = inbox.weights * clip_factors(inbox.radii, self.radius(inbox))
        return inbox.shift(weights), weights

    def radius(self, inbox: Inbox) -> Tensor | float:
        if not isinstance(self.tau, str):
            return self.tau
        if self.tau == "adaptive":
            suspect = (~smallest(inbox.radii, inbox.n - inbox.f)).double()
        elif inbox.byzantine is None:
            raise ValueError("tau='ideal' needs to know who is Byzantine. Use tau='adaptive'.")
        else:
            suspect = inbox.byzantine
        squares = inbox.radii.square().nan_to_num_(posinf=0)
        spread = (inbox.weights * (1 - suspect) * squares).sum(1, keepdim=True)
        mass = (inbox.weights * suspect).sum(1, keepdim=True)
        return (spread / mass).sqrt().where(mass > 0, math.inf)


@dataclass(kw_only=True)
class CSPlus(Aggregator):
    """SCClip that clips the farthest inputs, of weight 2b or more (Gaucher et al., 2024).

    b is the most that f neighbours can weigh. With equal weights, the radius is the (2f + 1)-th
    largest distance.
    """

    needs = (2, 2)
    sees = "distances"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        enough_beyond = _weight_beyond(inbox) >= 2 * _suspect_weight(inbox) * (1 - _ROUNDING)
        radius = inbox.radii.where(enough_beyond, 0).amax(1, keepdim=True)
        weights = inbox.weights * clip_factors(inbox.radii, radius)
        return inbox.shift(weights), weights


@dataclass(kw_only=True)
class GTS(Aggregator):
    """Gossip without the weight b that lies farthest from own (Gaucher et al., 2024).

    b is the most that f neighbours can weigh. With equal weights, it drops the f farthest inputs.
    """

    needs = (1, 2)
    sees = "distances"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        cut = _suspect_weight(inbox)
        left = _weight_beyond(inbox) + inbox.weights - cut
        # A remainder of rounding size would let a NaN or a huge input through.
        weights = left.minimum(inbox.weights).where(left > _ROUNDING * cut, 0)
        if inbox.own_column is None:  # no own input to take up the dropped weight
            weights = normalised(weights)
        return inbox.shift(weights), weights


@dataclass(kw_only=True)
class CenteredClipping(Aggregator):
    """Clips the steps around last round's aggregate step (Karimireddy, He and Jaggi, 2021)."""

    tau: Positive = 1.0
    iterations: Count = 1
    ranges = radii_around
    by_weight = True
    sees = "distances"

    def aggregate(self, inbox: Inbox) -> Output:
        centre = inbox.start + self.recall(inbox)[:, 0]
        total = torch.zeros_like(inbox.weights)
        for _ in range(self.iterations):
            weights = inbox.weights * clip_factors(inbox.distances_to(centre), self.tau)
            centre = inbox.shift(weights, centre)
            total = weights + (1 - weights.sum(1, keepdim=True)) * total
        inbox.memory.remember("step", inbox.ids, centre - inbox.start)
        return centre, total

    def recall(self, inbox: Inbox) -> Tensor:
        if inbox.last_steps is not None:
            return inbox.last_steps
        return inbox.memory.recall("step", inbox.ids, torch.zeros_like(inbox.start[:1]))[:, None]


@dataclass(kw_only=True)
class Balance(Aggregator):
    """Accepts neighbours within gamma exp(-kappa t / T) |own| of own (Fang et al., 2024)."""

    gamma: Positive = 0.3
    kappa: NonNegative = 1.0
    alpha: Fraction = 0.5
    ranges: ClassVar[Any] = {"gamma": [0.1, 0.3, 1.0], "alpha": [0.1, 0.5]}
    sees = "distances"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        scale = self.gamma * math.exp(-self.kappa * inbox.round / inbox.rounds)
        near = inbox.radii <= scale * torch.linalg.vector_norm(inbox.own, dim=1, keepdim=True)
        return blend_with_own(inbox, near & ~inbox.is_own, self.alpha)


def blend_with_own(inbox: Inbox, accepted: Tensor, alpha: float) -> Output:
    """alpha own + (1 - alpha) the mean of the accepted. A server has no update to blend in."""
    weights = normalised(accepted) * (1 if inbox.own_column is None else 1 - alpha)
    return inbox.shift(weights), weights


def _suspect_weight(inbox: Inbox) -> Tensor:
    """[r, 1] f times the heaviest neighbour's weight."""
    return inbox.f * inbox.weights.masked_fill(inbox.is_own, 0).amax(1, keepdim=True)


def _weight_beyond(inbox: Inbox) -> Tensor:
    """[r, n] for each input, what those farther from own weigh. Of equals, the later is farther."""
    farthest_first = inbox.radii.argsort(dim=1, stable=True).flip(1)
    weights = inbox.weights.gather(1, farthest_first)
    return torch.empty_like(weights).scatter_(1, farthest_first, weights.cumsum(1) - weights)
