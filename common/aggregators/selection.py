"""Rules that choose which inputs to average from the distances between them."""

import functools
import itertools
import math

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, Output, best, smallest
from common.aggregators.coordinatewise import mean_around_median, restricted
from common.aggregators.inbox import Inbox

MAX_SUBSETS = 20_000


@dataclass(kw_only=True)
class Krum(Aggregator):
    """The input closest to its n - f - 2 nearest (Blanchard et al., 2017)."""

    needs = (2, 3)
    personal = False
    sees = "distances"
    stateful = False
    pairwise = True

    def aggregate(self, inbox: Inbox) -> Output:
        squares = inbox.squared_distances
        column = best(krum_scores(squares, inbox.n - inbox.f - 2), _total_distances(squares))
        chosen = inbox.pool.vectors.index_select(0, inbox.index.gather(1, column)[:, 0])
        return chosen, torch.zeros_like(inbox.weights).scatter_(1, column, 1.0)


@dataclass(kw_only=True)
class MultiKrum(Aggregator):
    """The mean of the n - f inputs with the best Krum scores (Blanchard et al., 2017)."""

    needs = (2, 3)
    personal = False
    sees = "distances"
    stateful = False
    pairwise = True

    def weigh(self, inbox: Inbox) -> Tensor:
        scores = krum_scores(inbox.squared_distances, inbox.n - inbox.f - 2)
        return smallest(scores, inbox.n - inbox.f)


@dataclass(kw_only=True)
class Bulyan(Aggregator):
    """n - 2f by repeated Krum, then the n - 4f nearest their median (El Mhamdi et al., 2018)."""

    needs = (4, 3)
    personal = False
    sees = "coordinates"
    stateful = False
    pairwise = True

    def aggregate(self, inbox: Inbox) -> Output:
        n, f, squares = inbox.n, inbox.f, inbox.squared_distances
        totals = _total_distances(squares)
        left = torch.ones_like(inbox.index, dtype=torch.bool)
        chosen = []
        for remaining in range(n, 2 * f, -1):
            among_left = squares.where(left[:, None, :], math.inf)
            chosen.append(best(krum_scores(among_left, max(1, remaining - f - 2)), totals, left))
            left = left.scatter(1, chosen[-1], False)
        return mean_around_median(restricted(inbox, torch.cat(chosen, 1)), n - 4 * f), None


@dataclass(kw_only=True)
class IOS(Aggregator):
    """f times, drops the neighbour farthest from the weighted mean (Wu, Chen and Ling, 2023)."""

    needs = (1, 2)
    sees = "distances"
    stateful = False
    pairwise = True

    def weigh(self, inbox: Inbox) -> Tensor:
        squares = inbox.squared_distances
        broken = torch.zeros_like(inbox.is_own)
        if not squares.is_cpu or squares.isinf().any():
            broken = inbox.distances_to(None).isinf()
        squares = squares.nan_to_num(posinf=0)
        kept = torch.ones_like(broken)
        for _ in range(inbox.f):
            # The distance to the weighted mean grows with the weighted distance to the others.
            remoteness = (squares * (inbox.weights * kept)[:, None, :]).sum(2)
            farthest = best(
                -remoteness.masked_fill(broken, math.inf), inbox.weights, kept & ~inbox.is_own
            )
            kept = kept.scatter(1, farthest, False)
        return inbox.weights * kept


@dataclass(kw_only=True)
class CGE(Aggregator):
    """The mean without the f longest steps (Gupta and Vaidya, 2020)."""

    needs = (2, 1)
    sees = "distances"
    stateful = False

    def weigh(self, inbox: Inbox) -> Tensor:
        return smallest(inbox.step_lengths, inbox.n - inbox.f)


@dataclass(kw_only=True)
class SubsetRule(Aggregator):
    """The mean of the best subset of n - f inputs, found by trying them all."""

    needs = (2, 1)

    def shortfall(self, n: int, f: int) -> str | None:
        if (count := math.comb(n, f)) > MAX_SUBSETS:
            attempt = f"{self.name} would try {count:,} subsets with f = {f}"
            return f"{attempt}, and its limit is {MAX_SUBSETS:,}"
        return super().shortfall(n, f)

    def weigh(self, inbox: Inbox) -> Tensor:
        subsets = _subsets(inbox.n, inbox.n - inbox.f, inbox.index.device)
        spreads, totals = [], []
        for part in subsets.split(max(1, 2**20 // (inbox.index.numel() * inbox.n))):
            squares = inbox.squared_distances[:, part[:, :, None], part[:, None, :]]
            spreads.append(self.spread(squares))
            totals.append(squares.sum((2, 3)))
        chosen = subsets[best(torch.cat(spreads, 1), torch.cat(totals, 1))[:, 0]]
        return torch.zeros_like(inbox.weights).scatter_(1, chosen, 1.0)

    def spread(self, squares: Tensor) -> Tensor:
        """[r, subsets] from the squared distances within each."""
        raise NotImplementedError


@dataclass(kw_only=True)
class MDA(SubsetRule):
    """The subset with the smallest diameter (El Mhamdi et al., 2018)."""

    personal = False
    sees = "distances"
    stateful = False
    pairwise = True

    def spread(self, squares: Tensor) -> Tensor:
        return squares.amax((2, 3))


@dataclass(kw_only=True)
class SMEA(SubsetRule):
    """The subset whose covariance has the smallest top eigenvalue (Allouah et al., 2023)."""

    personal = False
    sees = "distances"
    stateful = False
    pairwise = True

    def spread(self, squares: Tensor) -> Tensor:
        finite = squares.sum((2, 3)).isfinite()
        centred = squares.nan_to_num(posinf=0)
        for dim in (2, 3):  # double centring turns distances into -2 x inner products
            centred = centred - centred.mean(dim, keepdim=True)
        return torch.linalg.eigvalsh(-centred)[..., -1].where(finite, math.inf)


def krum_scores(squares: Tensor, neighbours: int) -> Tensor:
    """Sums over each row's nearest others. Its own zero is among the values taken."""
    return squares.topk(min(neighbours + 1, squares.shape[-1]), largest=False).values.sum(-1)


def _total_distances(squares: Tensor) -> Tensor:
    """To all finite inputs. Infinite for an input that is itself far from most."""
    finite = squares.isfinite()
    totals = squares.where(finite, 0).sqrt().sum(2)
    return totals.where(2 * finite.sum(2) > squares.shape[2], math.inf)


@functools.lru_cache(maxsize=16)
def _subsets(n: int, size: int, device: torch.device) -> Tensor:
    return torch.tensor(list(itertools.combinations(range(n), size)), device=device)
