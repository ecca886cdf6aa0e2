"""Rules that judge the inputs on the receiver's own training data; for a server, its root set."""

import math
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, Output, normalised, smallest
from common.aggregators.clipping import blend_with_own
from common.aggregators.inbox import Inbox
from common.config import Fraction, NonNegative

_ASSUMED_LEARNING_RATE = 0.1


@dataclass(kw_only=True)
class Zeno(Aggregator):
    """The mean of the n - f with the lowest loss + rho |step|^2 (Xie, Koyejo and Gupta, 2019)."""

    rho: NonNegative | None = None
    """1 / (200 lr) unless set. Outside a run lr is unknown, and taken to be 0.1."""
    needs = (1, 1)
    reads_data = True
    stateful = False

    @staticmethod
    def ranges(step: float) -> dict[str, list[float | None]]:
        """Beside the usual one, those at which a step costs from 0.01 to 1 in loss."""
        return {"rho": [None, *(float(f"{cost / step**2:.2g}") for cost in (0.01, 0.1, 1))]}

    def weigh(self, inbox: Inbox) -> Tensor:
        rho = self.rho
        if rho is None:  # the authors' lr / 200 on gradients, which are steps over lr
            rho = 1 / (200 * (inbox.learning_rate or _ASSUMED_LEARNING_RATE))
        scores = _input_losses(inbox) + rho * inbox.step_lengths.square()
        return smallest(scores.nan_to_num(math.inf, math.inf), inbox.n - inbox.f)


@dataclass(kw_only=True)
class UBAR(Aggregator):
    """Of the nearest neighbours, those with a loss below own's (Guo et al., 2021)."""

    rho: Annotated[float, Field(gt=0, le=1)] | None = 0.4
    """The share of the neighbours that count as nearest. None takes all but f."""
    alpha: Fraction = 0.5
    ranges: ClassVar[Any] = {"rho": [0.2, 0.4, 0.8], "alpha": [0.1, 0.5]}
    needs = (1, 2)
    reads_data = True
    stateful = False

    @property
    def uses_f(self) -> bool:
        return self.rho is None

    def shortfall(self, n: int, f: int) -> str | None:
        return super().shortfall(n, f) if self.uses_f else None

    def aggregate(self, inbox: Inbox) -> Output:
        degree = inbox.n if inbox.own_column is None else inbox.n - 1
        if self.rho is None:
            count = degree - inbox.f
        else:  # rounded first, as 0.58 * 50 is just under 29 in floating point
            count = max(1, math.floor(round(self.rho * degree, 9)))
        near = smallest(inbox.radii.masked_fill(inbox.is_own, math.inf), count) & ~inbox.is_own
        losses = _input_losses(inbox).where(near, math.inf)
        bar = torch.maximum(_losses(inbox, inbox.own[:, None]), losses.amin(1, keepdim=True))
        return blend_with_own(inbox, losses.isfinite() & (losses <= bar), self.alpha)


@dataclass(kw_only=True)
class FLTrust(Aggregator):
    """Steps rescaled to the trusted one, weighted by their cosine with it (Cao et al., 2021)."""

    reads_data = True
    trains_root = True
    sees = "distances"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        trusted = inbox.own if inbox.root_update is None else inbox.root_update
        step = trusted - inbox.start
        length, steps = torch.linalg.vector_norm(step, dim=1, keepdim=True), inbox.step_lengths
        cosines = inbox.products_with(step, origin=inbox.start) / (steps * length)
        trust = cosines.nan_to_num(0, 0, 0).clamp_min(0)
        weights = (normalised(trust) * length / steps).nan_to_num(0, 0, 0)
        return inbox.shift(weights, inbox.start), weights


def _input_losses(inbox: Inbox) -> Tensor:
    return torch.cat([_losses(part, part.stack()) for part in inbox.parts(2**24)])


def _losses(inbox: Inbox, models: Tensor) -> Tensor:
    if inbox.losses is None:
        raise ValueError("This rule scores models on the receiver's data: pass losses=.")
    return inbox.losses(inbox.ids, models)
