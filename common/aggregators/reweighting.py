"""Rules that refine their weights step by step, on inner products alone."""

import dataclasses
import math

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, about_the_mean, normalised
from common.aggregators.inbox import Inbox
from common.config import Count, Positive

_STEPS_PER_CHECK = 4
_ROUGH_STEPS = 12


@dataclass(kw_only=True)
class GeometricMedian(Aggregator):
    """Minimises the weighted sum of distances by smoothed Weiszfeld (Pillutla et al., 2022)."""

    smoothing: Positive = 1e-6
    tolerance: Positive = 1e-5
    """It stops at a step shorter than this fraction of the mean distance to the inputs."""
    max_iterations: Count = 1000
    personal = False
    sees = "distances"
    stateful = False
    pairwise = True

    def weigh(self, inbox: Inbox) -> Tensor:
        gram, finite = inbox.gram
        shares = normalised(inbox.weights * finite)[:, None, :]
        norms = gram.diagonal(dim1=1, dim2=2)[:, None, :]
        weights = shares
        for iteration in range(1, self.max_iterations + 1):
            products = weights @ gram
            squares = norms.add(products, alpha=-2).add_((products * weights).sum(2, keepdim=True))
            pulls = squares.clamp_min_(self.smoothing**2).rsqrt_().mul_(shares)
            total = pulls.sum(2, keepdim=True)  # 1 / the harmonic mean distance
            previous, weights = weights, pulls / total
            if iteration % _STEPS_PER_CHECK == 0 and self.max_iterations > _ROUGH_STEPS:
                change = weights - previous
                if not ((change @ gram @ change.mT) * total**2 > self.tolerance**2).any():
                    break
        return weights[:, 0]

    def for_queries(self, size: int) -> Aggregator:
        return dataclasses.replace(self, max_iterations=min(self.max_iterations, _ROUGH_STEPS))


@dataclass(kw_only=True)
class CAF(Aggregator):
    """Downweights inputs along the covariance's top direction (Allouah et al., 2025)."""

    needs = (2, 1)
    personal = False
    sees = "distances"
    stateful = False
    pairwise = True

    def weigh(self, inbox: Inbox) -> Tensor:
        gram, finite = inbox.gram
        trust = chosen = finite.double()
        lowest = torch.full_like(trust[:, :1], math.inf)
        active = torch.ones_like(finite[:, :1])
        for _ in range(2 * inbox.f):  # every pass takes at least one input's whole trust
            weights = normalised(trust)
            centred, roots = about_the_mean(gram, weights), weights.sqrt()
            values, vectors = torch.linalg.eigh(roots[:, :, None] * centred * roots[:, None, :])
            better = active & (values[:, -1:] < lowest)
            chosen, lowest = trust.where(better, chosen), values[:, -1:].where(better, lowest)

            along = (centred @ (roots * vectors[:, :, -1])[:, :, None])[:, :, 0]
            scores = along.square() * (trust > 0)
            trust = trust * (1 - scores / scores.amax(1, keepdim=True).clamp_min(1e-300))
            active = active & (trust.sum(1, keepdim=True) > inbox.n - 2 * inbox.f)
            if not active.any():
                break
        return chosen
