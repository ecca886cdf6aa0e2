"""What every aggregator is: a function from an `Inbox` to models, with a precondition."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.inbox import Inbox
from common.config import Natural
from common.network.node_memory import NodeMemory
from common.plugins.calling import reset_declarations

Output = tuple[Tensor, Tensor | None]
"""[r, d] models, and the [r, n] weight of each input in them, where the rule has one."""


@dataclass(kw_only=True, config={"extra": "forbid"})
class Stage:
    f: Natural | Literal["oracle"] | None = None
    """How many inputs may be Byzantine."""

    needs = (0, 1)
    """(a, b): the rule needs n >= a * f + b inputs."""
    personal = True
    """False if it uses only the inputs, so that receivers with equal inputs can share a result."""
    sees = "vectors"
    """Or only "distances" or "coordinates": the smaller space that an adversary can search in."""
    stateful = True
    """False if it carries nothing from one call to the next."""
    pairwise = False
    """It needs all distances between a receiver's inputs, so it takes few receivers at a time."""

    ranges: ClassVar[Any] = {}
    """The values worth trying for each option, or a function of a step's length that gives them."""

    def __init_subclass__(cls) -> None:
        reset_declarations(cls, Stage, "personal", "sees", "stateful")

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def uses_f(self) -> bool:
        return self.needs[0] > 0

    def shortfall(self, n: int, f: int) -> str | None:
        """Why n inputs are too few, if they are."""
        a, b = self.needs
        if n >= a * f + b:
            return None
        formula = f"{a if a > 1 else ''}f + {b} = {a * f + b} with f = {f}" if a else b
        return f"{self.name} needs at least {formula}"

    def _single(
        self, updates: Tensor, own: Tensor | None, start: Tensor | None, weights: Tensor | None
    ) -> Inbox:
        if self.uses_f and not isinstance(self.f, int):
            raise ValueError(f"{self.name} needs f=, the number of Byzantine inputs.")
        f = self.f if isinstance(self.f, int) else 0
        inbox = Inbox.single(updates, own, start, weights, f=f)
        if lack := self.shortfall(inbox.n, f):
            raise ValueError(f"There are {inbox.n} inputs, but {lack}.")
        if own is not None:
            for row in (updates[:, :16] == own[:16]).all(1).nonzero():
                if torch.equal(updates[row[0]], own):
                    return dataclasses.replace(inbox, own_column=row[None])
        return inbox


@dataclass(kw_only=True)
class Aggregator(Stage):
    """Subclasses define `weigh`, or `aggregate` if their result is not a weighted mean."""

    reads_data = False
    reads_senders = False
    trains_root = False
    by_weight = False
    """It works on any number of inputs, and one without weight makes no difference to it."""
    batches_queries = True
    """An adversary's query may present many candidates at once, each as a receiver."""
    _calls = 0  # on a plain tensor. It stands in for the seed, so that each call draws anew.

    def __call__(
        self,
        updates: Tensor,
        *,
        own: Tensor | None = None,
        start: Tensor | None = None,
        weights: Tensor | None = None,
        losses: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Aggregate `[n, d]` into `[d]`.

        `own` is the centre. If a row equals it, that row is the receiver's own input, as in
        gossip. `start` is the model before training; without it the rows are taken to be steps.
        `losses` maps `[k, d]` models to their `[k]` losses, for the rules that need them.
        """
        inbox = self._single(updates, own, start, weights)
        inbox = dataclasses.replace(inbox, memory=self._memory, seed=self._calls)
        self._calls += 1
        if losses is not None:
            inbox = dataclasses.replace(inbox, losses=lambda _, models: losses(models[0])[None])
        return self.aggregate(inbox)[0][0]

    @cached_property
    def _memory(self) -> NodeMemory:
        """For calls on a plain tensor. In a run, the memory is part of the run's state."""
        return NodeMemory()

    @property
    def oracle(self) -> bool:
        """Whether it must be told which inputs are Byzantine."""
        return False

    def aggregate(self, inbox: Inbox) -> Output:
        weights = normalised(self.weigh(inbox))
        return inbox.combine(weights), weights

    def weigh(self, inbox: Inbox) -> Tensor:
        """[r, n] weights, or a mask of the inputs to average."""
        raise NotImplementedError

    def recall(self, inbox: Inbox) -> Tensor | None:
        """[r, m, d] the steps in its memory, if any, so that a query can translate them."""
        return None

    def for_queries(self, size: int) -> Aggregator:
        """A query only ranks candidates, so a rougher version may serve for models of that size."""
        return self


@dataclass(kw_only=True)
class Mean(Aggregator):
    """The weighted mean: no defence."""

    by_weight = True
    personal = False
    sees = "distances"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        return inbox.combine(inbox.weights), inbox.weights


def radii_around(step: float) -> dict[str, list[float]]:
    """The `ranges` of a clipping radius."""
    return {"tau": [float(f"{step * 2**power:.2g}") for power in range(-4, 3)]}


def normalised(weights: Tensor) -> Tensor:
    weights = weights.double()
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-300)


def about_the_mean(gram: Tensor, weights: Tensor) -> Tensor:
    """[r, n, n] inner products of the inputs less their weighted mean, from any others."""
    centred = gram - weights[:, None, :] @ gram
    return centred - centred @ weights[:, :, None]


def smallest(scores: Tensor, count: int) -> Tensor:
    """A mask of the `count` smallest scores in each row."""
    chosen = scores.argsort(dim=-1, stable=True)[..., :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, chosen, True)


def best(scores: Tensor, tie_break: Tensor, allowed: Tensor | None = None) -> Tensor:
    """[r, 1] the column with the smallest score, and among equals the smallest `tie_break`."""
    if allowed is not None:
        scores = scores.where(allowed, math.inf)
    lowest = scores.amin(1, keepdim=True)
    # Equal up to float32's rounding, which depends on how many receivers were computed together.
    tied = (scores <= lowest + 4e-6 * lowest.abs()) | (scores == lowest)
    tied = tied if allowed is None else tied & allowed
    return tie_break.clamp_max(1e300).where(tied, math.inf).argmin(1, keepdim=True)


def clip_factors(lengths: Tensor, radius: Tensor | float) -> Tensor:
    """min(1, radius / length), and 0 for a vector that is not finite."""
    return (radius / lengths).nan_to_num_(1.0).clamp_max_(1).masked_fill_(lengths.isinf(), 0)
