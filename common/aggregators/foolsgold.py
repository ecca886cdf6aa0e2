"""A defence against sybils, which give themselves away by pushing the same way for long."""

from typing import Any

import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.base import Aggregator, Output
from common.aggregators.inbox import Inbox
from common.aggregators.steps import cosines_from

_FLOATS_AT_ONCE = 2**22
_ROUNDING = 1e-12  # a cosine this near 1 is 1: rescaling would make full trust of the rest


@dataclass(kw_only=True)
class FoolsGold(Aggregator):
    """start + the mean of trust x step (Fung, Yoon and Beschastnikh, 2020).

    A sender's trust falls with the largest cosine between its summed steps and another's.
    """

    reads_senders = True
    sees = "distances"
    pairwise = True

    def aggregate(self, inbox: Inbox) -> Output:
        cosines = torch.cat([self._cosines(it) for it in inbox.parts(_FLOATS_AT_ONCE)])
        finite = inbox.step_lengths.isfinite()
        weights = _trust(cosines, finite) / finite.sum(1, keepdim=True).clamp_min(1)
        return inbox.shift(weights, inbox.start), weights

    def recall(self, inbox: Inbox) -> Tensor:
        if inbox.last_steps is not None:
            return inbox.last_steps
        sums = inbox.memory.recall("summed steps", _links(inbox), torch.zeros_like(inbox.start[:1]))
        return sums.unflatten(0, (len(inbox.ids), -1))

    def _cosines(self, inbox: Inbox) -> Tensor:
        """[r, n, n] after adding this round's finite steps to what each receiver remembers."""
        steps = inbox.stack() - inbox.start[:, None]
        sums = steps.masked_fill_(inbox.step_lengths.isinf()[:, :, None], 0).add_(
            self.recall(inbox)
        )
        inbox.memory.remember_copies("summed steps", _links(inbox), sums.flatten(0, 1))
        exact = sums.double()
        return cosines_from(exact @ exact.mT)


def _links(inbox: Inbox) -> list[Any]:
    pairs = zip(inbox.ids, inbox.senders, strict=True)
    return [(node, sender) for node, senders in pairs for sender in senders]


def _trust(cosines: Tensor, finite: Tensor) -> Tensor:
    """[r, n] from 0 to 1."""
    cosines = cosines.where(finite[:, :, None] & finite[:, None, :], 0)
    cosines.diagonal(dim1=1, dim2=2).zero_()
    closest = cosines.amax(2, keepdim=True)
    # Pardon a sender that only resembles one with a still closer partner.
    pardoned = cosines * (closest / closest.mT).where(closest < closest.mT, 1)
    novelty = 1 - pardoned.amax(2)
    novelty = novelty.where(finite & (novelty > _ROUNDING), 0)
    novelty = novelty / novelty.amax(1, keepdim=True).clamp_min(_ROUNDING)
    return (novelty.logit() + 0.5).clamp(0, 1)
