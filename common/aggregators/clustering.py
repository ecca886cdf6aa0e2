"""Rules that average the largest cluster of the steps, clipped to their median length.

scikit-learn does the clustering, on the host. It is slow to import, so that waits for a call.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, Output, clip_factors, normalised
from common.aggregators.inbox import Inbox
from common.aggregators.steps import cosines_from, median_length, narrowed, steps_in_tiles
from common.config import NonNegative
from common.streams import stream, upload

_SHORTEST, _LONGEST = 0.1, 3.0  # times the median length
_LEAST_BANDWIDTH = 1e-6  # any less is scikit-learn's rounding of zero


@dataclass(kw_only=True)
class SignGuard(Aggregator):
    """Keeps the steps of usual length that have the usual shares of signs (Xu et al., 2022)."""

    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        lengths, median = inbox.step_lengths, median_length(inbox)
        usual_length = (lengths > _SHORTEST * median) & (lengths < _LONGEST * median)
        usual_signs = _clustered(_mean_shift, self._sign_counts(inbox), lengths.isfinite())
        return _clipped_mean(inbox, usual_length & usual_signs, median)

    def _sign_counts(self, inbox: Inbox) -> Tensor:
        """[r, n, 3] positive, zero and negative, in a random run of a tenth of the coordinates."""
        size = inbox.pool.vectors.shape[1]
        width = max(1, size // 10)
        first = stream(inbox.seed, "signguard", inbox.round).integers(size - width + 1)
        counts = inbox.weights.new_zeros(len(inbox.ids), inbox.n, 3)
        for rows, _, steps in steps_in_tiles(narrowed(inbox, slice(first, first + width))):
            counts[rows] += torch.stack([steps > 0, steps == 0, steps < 0], 2).sum(3)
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
        majority = _clustered(_hdbscan, 1 - cosines_from(self._products(inbox)), finite)
        models, weights = _clipped_mean(inbox, majority, median)
        if self.noise:
            rng = stream(inbox.seed, "flame", inbox.round)
            draws = upload(rng.standard_normal(models.shape[1], np.float32), models.device)
            models.addcmul_(draws, (self.noise * median).to(models.dtype))
        return models, weights

    def for_queries(self) -> Aggregator:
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


def _clustered(
    members: Callable[[np.ndarray, np.ndarray], np.ndarray], tables: Tensor, finite: Tensor
) -> Tensor:
    """[r, n] the finite inputs that `members(table, finite)` marks, for each receiver's table."""
    import sklearn

    # A call takes milliseconds, and receivers or an adversary's candidates often share a table.
    known: dict[bytes, np.ndarray] = {}
    masks = finite.cpu().numpy().copy()
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for table, mask in zip(tables.cpu().numpy(), masks, strict=True):
            if mask.sum() > 1:
                key = table.tobytes() + mask.tobytes()
                if key not in known:
                    known[key] = members(table, mask)
                mask[mask.nonzero()] = known[key]
    return upload(masks, finite.device)


def _mean_shift(counts: np.ndarray, finite: np.ndarray) -> np.ndarray:
    from sklearn.cluster import MeanShift, estimate_bandwidth

    features = counts[finite] / counts[finite].max(0).clip(min=1)
    bandwidth = estimate_bandwidth(features, quantile=0.5)
    if bandwidth < _LEAST_BANDWIDTH:  # as with three inputs or fewer
        return np.ones(len(features), bool)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Binning data failed")  # it seeds at every point instead
        shift = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False)
        labels = shift.fit(features).labels_
    return labels == np.bincount(labels[labels >= 0], minlength=1).argmax()


def _hdbscan(distances: np.ndarray, finite: np.ndarray) -> np.ndarray:
    from sklearn.cluster import HDBSCAN

    distances = distances[finite][:, finite]
    np.fill_diagonal(distances, 0)
    scan = HDBSCAN(
        min_cluster_size=len(distances) // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=False,
    )
    return scan.fit(distances).labels_ >= 0
