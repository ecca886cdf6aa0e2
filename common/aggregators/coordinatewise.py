"""Rules that treat each coordinate on its own. They ignore the mixing weights."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, Output
from common.aggregators.inbox import Inbox
from common.compute.kernels import average, ranked


@dataclass(kw_only=True)
class Median(Aggregator):
    """Per coordinate; an even count averages the middle two (Yin et al., 2018)."""

    personal = False
    sees = "coordinates"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        return _trimmed_mean(inbox, (inbox.n - 1) // 2), None


@dataclass(kw_only=True)
class TrimmedMean(Aggregator):
    """Per coordinate, the mean without the f largest and f smallest (Yin et al., 2018)."""

    needs = (2, 1)
    personal = False
    sees = "coordinates"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        return _trimmed_mean(inbox, inbox.f), None


@dataclass(kw_only=True)
class Bridge(Aggregator):
    """Trims the neighbours only, then averages the rest with own (Yang and Bajwa, 2019)."""

    needs = (2, 1)
    sees = "coordinates"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        if inbox.own_column is None:
            return _trimmed_mean(inbox, inbox.f), None
        own_first = (~inbox.is_own).byte().argsort(dim=1, stable=True)

        def reduce(tile: Tensor) -> Tensor:
            kept = ranked(tile[:, 1:], inbox.f, inbox.n - 1 - inbox.f) if inbox.n > 1 else []
            return average([tile[:, 0].clone(), *kept])

        return restricted(inbox, own_first).per_coordinate(reduce), None


@dataclass(kw_only=True)
class Meamed(Aggregator):
    """Per coordinate, the mean of the n - f values nearest the median (Xie et al., 2018)."""

    needs = (2, 1)
    personal = False
    sees = "coordinates"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        return mean_around_median(inbox, inbox.n - inbox.f), None


def restricted(inbox: Inbox, columns: Tensor) -> Inbox:
    """The same receivers with only these [r, k] inputs."""
    index, weights = inbox.index.gather(1, columns), inbox.weights.gather(1, columns)
    return dataclasses.replace(inbox, index=index, weights=weights, own_column=None)


def mean_around_median(inbox: Inbox, count: int) -> Tensor:
    def reduce(tile: Tensor) -> Tensor:
        values = ranked(tile)
        twice_median = values[(inbox.n - 1) // 2] + values[inbox.n // 2]

        def nearer(low: Tensor, high: Tensor) -> Tensor:
            return torch.where(low + high < twice_median, high, low)

        # The nearest values are `count` consecutive ranks: one from each residue modulo `count`.
        classes: list[Sequence[Tensor]] = [values[first::count] for first in range(count)]
        return average([functools.reduce(nearer, members) for members in classes])

    return inbox.per_coordinate(reduce)


def _trimmed_mean(inbox: Inbox, cut: int) -> Tensor:
    return inbox.per_coordinate(lambda tile: average(ranked(tile, cut, inbox.n - cut)))
