"""Divide and conquer: a spectral filter on samples of the coordinates."""

import dataclasses
import math
import sys
from typing import Any, ClassVar

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, about_the_mean, normalised, smallest
from common.aggregators.inbox import Inbox
from common.aggregators.steps import narrowed
from common.config import Count
from common.streams import stream, upload


@dataclass(kw_only=True)
class DnC(Aggregator):
    """Drops the f inputs farthest out along the top singular vector, and averages the rest.

    Each iteration drops f, in its own sample of the coordinates (Shejwalkar and Houmansadr, 2021).
    """

    coordinates: Count = 10_000
    iterations: Count = 1
    ranges: ClassVar[Any] = {"iterations": [1, 2]}
    personal = False
    stateful = False
    pairwise = True

    def __post_init__(self) -> None:
        self.needs = (max(2, self.iterations), 1)  # so that some input is always left

    def for_queries(self, size: int) -> Aggregator:
        if size > self.coordinates or type(self) is not DnC:
            return self
        whole = dataclasses.replace(self, coordinates=sys.maxsize)
        whole.sees = "distances"
        return whole

    def weigh(self, inbox: Inbox) -> Tensor:
        size, rng = inbox.pool.vectors.shape[1], stream(inbox.seed, "dnc", inbox.round)
        kept = finite = inbox.distances_to(None).isfinite()  # also outside the sample
        for _ in range(self.iterations):
            sampled = inbox
            if size > self.coordinates:
                sample = rng.choice(size, self.coordinates, replace=False)
                sampled = narrowed(inbox, upload(sample, finite.device))
            kept = kept & smallest(_outlier_scores(sampled.gram[0], finite), inbox.n - inbox.f)
        return kept


def _outlier_scores(gram: Tensor, finite: Tensor) -> Tensor:
    """[r, n] in proportion to the squared projections of the centred inputs."""
    centred = about_the_mean(gram, normalised(finite))
    both_finite = finite[:, :, None] & finite[:, None, :]
    top = torch.linalg.eigh(centred.where(both_finite, 0)).eigenvectors[:, :, -1]
    return top.square().where(finite, math.inf)
