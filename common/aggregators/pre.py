"""Pre-aggregators: each replaces a receiver's inputs by mixtures of them, before any rule."""

import dataclasses
import math
from typing import Any, ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Stage, clip_factors, normalised, radii_around
from common.aggregators.geometry import Pool
from common.aggregators.inbox import Inbox
from common.compute import kernels
from common.config import Count, Positive
from common.streams import stream, upload


@dataclasses.dataclass(frozen=True)
class Remix:
    """New input j of a receiver is the sum over k of `shares[j, k]` * old input `columns[j, k]`."""

    columns: Tensor
    shares: Tensor
    on_steps: bool = False
    """What the shares leave of 1 goes to the start."""
    merged_weights: Tensor | None = None
    """The new inputs' weights, if they no longer stand one for each old input."""

    def inbox_from(self, old: Inbox) -> Inbox:
        if self.on_steps:
            factors, start = self.shares.to(old.pool.vectors.dtype), old.start[:, None]
            inputs = old.stack()
            if not factors.is_cpu or not factors.all():  # 0 x NaN is NaN
                inputs = inputs.where(factors > 0, start)
            vectors = (
                inputs * factors if old.starts is None else start.lerp(inputs, factors)
            ).flatten(0, 1)
        else:
            sources = self._gather(old.index).flatten(0, 1)
            vectors = kernels.mix(old.pool.vectors, sources, self.shares.flatten(0, 1))
        index = torch.arange(len(vectors), device=vectors.device).view(len(old.index), -1)
        new = dataclasses.replace(old, pool=Pool(vectors), index=index, premixed=True)
        if self.merged_weights is None:
            return new
        return dataclasses.replace(
            new, weights=self.merged_weights, own_column=None, sender_ids=None
        )

    def share_of(self, marked: Tensor) -> Tensor:
        """How much of each new input comes from the [r, n] marked old ones."""
        return (self._gather(marked) * self.shares).sum(2)

    def _gather(self, table: Tensor) -> Tensor:
        return table.gather(1, self.columns.flatten(1)).view(self.columns.shape)


@dataclass(kw_only=True)
class PreAggregator(Stage):
    def __call__(self, updates: Tensor, *, start: Tensor | None = None) -> Tensor:
        """Replace `[n, d]` inputs by `[m, d]`."""
        inbox = self._single(updates, None, start, None)
        return self.remix(inbox).inbox_from(inbox).pool.vectors

    def remix(self, inbox: Inbox) -> Remix:
        raise NotImplementedError

    def outputs(self, n: int) -> int:
        return n


@dataclass(kw_only=True)
class NNM(PreAggregator):
    """Each input becomes the mean of its n - f nearest, itself included (Allouah et al., 2023)."""

    needs = (2, 1)
    personal = False
    sees = "distances"
    stateful = False
    pairwise = True

    def remix(self, inbox: Inbox) -> Remix:
        nearest = inbox.squared_distances.topk(inbox.n - inbox.f, largest=False)
        # In a fixed order, so that equal neighbourhoods give exactly equal means.
        return Remix(
            nearest.indices.sort().values, torch.full_like(nearest.values, 1 / (inbox.n - inbox.f))
        )


@dataclass(kw_only=True)
class Bucketing(PreAggregator):
    """Means of random groups of `size` inputs, drawn anew each round (Karimireddy et al., 2022)."""

    size: Count = 2
    ranges: ClassVar[Any] = {"size": [2, 3]}
    personal = False
    sees = "distances"
    stateful = False

    def __post_init__(self) -> None:
        self._calls = 0

    def __call__(self, updates: Tensor, *, start: Tensor | None = None) -> Tensor:
        self._calls += 1
        inbox = dataclasses.replace(self._single(updates, None, start, None), round=self._calls)
        return self.remix(inbox).inbox_from(inbox).pool.vectors

    def outputs(self, n: int) -> int:
        return math.ceil(n / self.size)

    def remix(self, inbox: Inbox) -> Remix:
        size = min(self.size, inbox.n)
        shuffled = stream(inbox.seed, "bucketing", inbox.round).permutation(inbox.n)
        slots = torch.arange(self.outputs(inbox.n) * size, device=inbox.index.device)
        shape = (len(inbox.index), -1, size)
        columns = upload(shuffled, slots.device)[slots % inbox.n].view(-1, size).expand(shape)
        filled = (slots < inbox.n).view(-1, size).expand(shape)  # the last bucket may be short
        buckets = Remix(columns, filled.double())
        return Remix(columns, normalised(filled), merged_weights=buckets.share_of(inbox.weights))


@dataclass(kw_only=True)
class Clip(PreAggregator):
    """Shortens every step to at most tau (Sun et al., 2019)."""

    tau: Positive = 1.0
    ranges = radii_around
    sees = "distances"
    stateful = False

    def remix(self, inbox: Inbox) -> Remix:
        return _clipped(inbox, self.tau)


@dataclass(kw_only=True)
class ARC(PreAggregator):
    """Shortens the floor(2f (n - f) / n) longest steps to the next one (Allouah et al., 2025)."""

    needs = (2, 1)
    sees = "distances"
    stateful = False

    def remix(self, inbox: Inbox) -> Remix:
        clipped = 2 * inbox.f * (inbox.n - inbox.f) // inbox.n
        return _clipped(inbox, inbox.step_lengths.kthvalue(inbox.n - clipped, keepdim=True).values)


def _clipped(inbox: Inbox, radius: Tensor | float) -> Remix:
    itself = torch.arange(inbox.n, device=inbox.index.device).expand_as(inbox.index)
    factors = clip_factors(inbox.step_lengths, radius)
    return Remix(itself[:, :, None], factors[:, :, None], on_steps=True)
