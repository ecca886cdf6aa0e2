"""Nearest-neighbour averaging."""

from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, smallest
from common.aggregators.inbox import Inbox


@dataclass(kw_only=True)
class MoNNA(Aggregator):
    """The plain mean of the n - f inputs nearest own, own included (Farhadkhani et al., 2023)."""

    needs = (1, 1)
    sees = "distances"
    stateful = False

    def weigh(self, inbox: Inbox) -> Tensor:
        nearest = smallest(inbox.radii.masked_fill(inbox.is_own, -1), inbox.n - inbox.f)
        return nearest & (inbox.radii.isfinite() | inbox.is_own)
