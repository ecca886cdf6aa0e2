"""Rules that average the largest cluster of the steps, clipped to their median length."""

import dataclasses
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, Output, clip_factors, normalised
from common.aggregators.clusters import first_majority, largest_mode
from common.aggregators.inbox import Inbox
from common.aggregators.steps import cosines_from, median_length, narrowed, steps_in_tiles
from common.config import NonNegative
from common.streams import stream, upload

_SHORTEST, _LONGEST = 0.1, 3.0  # times the median length


@dataclass(kw_only=True)
class SignGuard(Aggregator):
    """Keeps the steps of usual length that have the usual shares of signs (Xu et al., 2022)."""

    stateful = False
    pairwise = True

    def aggregate(self, inbox: Inbox) -> Output:
        lengths, median = inbox.step_lengths, median_length(inbox)
        usual_length = (lengths > _SHORTEST * median) & (lengths < _LONGEST * median)
        finite = lengths.isfinite()
        counts = self._sign_counts(inbox) * finite[:, :, None]
        usual_signs = largest_mode(counts / counts.amax(1, keepdim=True).clamp_min(1), finite)
        return _clipped_mean(inbox, usual_length & usual_signs, median)

    def _sign_counts(self, inbox: Inbox) -> Tensor:
        """[r, n, 3] positive, zero and negative, in a random run of a tenth of the coordinates."""
        size = inbox.pool.vectors.shape[1]
        width = max(1, size // 10)
        first = stream(inbox.seed, "signguard", inbox.round).integers(size - width + 1)
        counts = inbox.weights.new_zeros(len(inbox.ids), inbox.n, 3)
        for rows, _, steps in steps_in_tiles(narrowed(inbox, slice(first, first + width))):
            signs = steps.sign_()
            balance, nonzero = signs.sum(2), signs.abs_().sum(2)
            positive = (nonzero + balance) / 2
            counts[rows] += torch.stack([positive, signs.shape[2] - nonzero, nonzero - positive], 2)
        return counts


@dataclass(kw_only=True)
class FLAME(Aggregator):
    """Keeps the majority that points most alike, and adds noise (Nguyen et al., 2022)."""

    noise: NonNegative = 0.001
    """Its standard deviation, over the median length."""
    cluster: Literal["steps", "models"] = "steps"
    """What the cosines are taken between."""
    ranges: ClassVar[Any] = {"noise": [0.0, 0.001, 0.01], "cluster": ["steps", "models"]}
    sees = "distances"
    stateful = False
    pairwise = True

    def aggregate(self, inbox: Inbox) -> Output:
        median, finite = median_length(inbox), inbox.step_lengths.isfinite()
        majority = first_majority(1 - cosines_from(self._products(inbox)), finite)
        models, weights = _clipped_mean(inbox, majority, median)
        if self.noise:
            rng = stream(inbox.seed, "flame", inbox.round)
            draws = upload(rng.standard_normal(models.shape[1], np.float32), models.device)
            models.addcmul_(draws, (self.noise * median).to(models.dtype))
        return models, weights

    def for_queries(self, size: int) -> Aggregator:
        return dataclasses.replace(self, noise=0)

    def _products(self, inbox: Inbox) -> Tensor:
        if self.cluster == "models":
            return inbox.products_about_zero()
        products = inbox.weights.new_zeros(len(inbox.ids), inbox.n, inbox.n)
        for rows, _, steps in steps_in_tiles(inbox):
            exact = steps.double()
            products[rows].baddbmm_(exact, exact.mT)
        return products


def _clipped_mean(inbox: Inbox, kept: Tensor, radius: Tensor) -> Output:
    weights = normalised(kept) * clip_factors(inbox.step_lengths, radius)
    return inbox.shift(weights, inbox.start), weights
