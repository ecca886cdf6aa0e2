"""The aggregation half of a round: pre-aggregators, then the rule, for every receiver."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from common.aggregators.base import Aggregator, Mean, Stage
from common.aggregators.geometry import Pool
from common.aggregators.inbox import NO_SENDERS, Inbox
from common.aggregators.pre import PreAggregator
from common.compute.tables import new_table
from common.errors import NotApplicable, listing
from common.learning.task import OwnData
from common.network.exchange import Exchange
from common.network.messages import Messages
from common.network.node_memory import NodeMemory
from common.network.wiring import MOST_PAIRS, Group, Wiring

_PREMIXED_FLOATS = 2**26  # pre-aggregators copy every input, so they take this many at a time
NO_RULE = -1


class Aggregate(NamedTuple):
    models: Tensor
    accepted: Tensor | None
    """The weight that each receiver gave to Byzantine inputs, where the rule has weights."""


@dataclass(frozen=True)
class Defence:
    """It holds no state. What it carries between rounds is in the `memory` that it is given."""

    rule: Aggregator
    pre: Sequence[PreAggregator] = ()
    f: int | Literal["oracle"] = 0
    seed: int = 0
    rounds: int = 1
    data: OwnData | None = None

    @cached_property
    def stages(self) -> list[Stage]:
        return [*self.pre, self.rule]

    @cached_property
    def personal(self) -> bool:
        return any(stage.personal for stage in self.stages)

    @property
    def uses_f(self) -> bool:
        return any(stage.uses_f for stage in self.stages)

    def aggregate(self, memory: dict, messages: Messages, exchange: Exchange) -> Aggregate:
        """By row. A receiver that is absent or short of inputs keeps its own update."""
        pool, wiring = Pool(messages.vectors), messages.wiring
        groups = [group for group in self.groups_in(wiring) if not self.is_short(group)]
        results = []
        for group in groups:
            rows = messages.rows[group.links]
            one_for_all = not self.personal and group.hear_the_same and (rows == rows[0]).all()
            acting = group.first if one_for_all else group
            inbox = self.inbox(memory, acting, messages, pool, exchange)
            models, accepted = self.apply(inbox, acting.byzantine)
            count = len(group.ids)
            accepted = None if accepted is None else accepted.expand(count)
            results.append(Aggregate(models.expand(count, -1), accepted))

        own = exchange.starts if wiring.has_server else messages.updates
        served = sum(len(group.ids) for group in groups)
        if len(groups) == 1 and served == len(own):
            return results[0]
        models = new_table(len(own), like=own)
        if served < len(own):
            models.copy_(own)
        for group, result in zip(groups, results, strict=True):
            models.index_copy_(0, group.rows, result.models)
        if not groups or (accepted := _accepted(results)) is None:
            return Aggregate(models, None)
        receivers = torch.cat([group.rows for group in groups])
        return Aggregate(models, accepted.new_zeros(len(own)).index_copy_(0, receivers, accepted))

    def groups_in(self, wiring: Wiring) -> list[Group]:
        by_weight = self.rule.by_weight and not self.pre and not self.rule.uses_f
        return wiring.mixed_groups if by_weight else wiring.groups

    def inbox(
        self, memory: dict, group: Group, messages: Messages, pool: Pool, exchange: Exchange
    ) -> Inbox:
        """Who is Byzantine is left out."""
        round, models = exchange.round, exchange.models
        known: dict[str, Any] = {"seed": self.seed, "round": round, "rounds": self.rounds}
        known |= {"f": self.tolerance(group), "memory": NodeMemory(memory)}
        if data := self.data:
            known["losses"] = functools.partial(data.losses, round, origins=models)
            known["learning_rate"] = data.trainer.learning_rate(round)
            if self.rule.trains_root and group.own_column is None:
                train = functools.partial(data.root_update, memory.setdefault("root", {}), round)
                known["root_update"] = exchange.imitate(train, exchange.starts)
        return Inbox.of(group, messages, pool, exchange.starts, **known)

    def apply(self, inbox: Inbox, byzantine: Tensor) -> Aggregate:
        """`byzantine` marks the [r, n] Byzantine inputs."""
        if len(inbox.ids) > 1 and self._is_too_large(inbox):
            halves = slice(len(inbox.ids) // 2), slice(len(inbox.ids) // 2, None)
            results = [self.apply(inbox.select(half), byzantine[half]) for half in halves]
            return Aggregate(torch.cat([models for models, _ in results]), _accepted(results))
        rule, pre = (Mean(), ()) if inbox.f == NO_RULE else (self.rule, self.pre)
        for stage in pre:
            remix = stage.remix(inbox)
            inbox, byzantine = remix.inbox_from(inbox), remix.share_of(byzantine)
        if rule.oracle:
            inbox = dataclasses.replace(inbox, byzantine=byzantine)
        models, weights = rule.aggregate(inbox)
        return Aggregate(models, None if weights is None else (weights * byzantine).sum(1))

    def wanted_f(self, group: Group) -> int:
        return group.byzantine_count if self.f == "oracle" else self.f

    def is_short(self, group: Group) -> bool:
        """A control is short of inputs exactly where its attacked run is."""
        f = group.byzantine_count + group.absent_count if self.f == "oracle" else self.f
        return bool(self.shortfall(group.n + group.absent_count, f))

    def tolerance(self, group: Group) -> int:
        """The f in use: less than wanted in a control that is short of inputs, or even NO_RULE."""
        allowed = range(self.wanted_f(group), NO_RULE, -1)
        return next((f for f in allowed if not self.shortfall(group.n, f)), NO_RULE)

    def shortfall(self, n: int, f: int) -> str | None:
        """Why n inputs are too few for f Byzantine ones, if they are."""
        after = ""
        for stage in self.pre:
            if lack := stage.shortfall(n, f):
                return lack + after
            if stage.outputs(n) != n:
                n = stage.outputs(n)
                after = f", and {stage.name} leaves {n}"
        lack = self.rule.shortfall(n, f)
        return lack and lack + after

    def merges(self, n: int) -> bool:
        """Whether a pre-aggregator leaves inputs that are no longer one sender's each."""
        return any(stage.outputs(n) != n for stage in self.pre)

    def require_inputs(self, wiring: Wiring) -> None:
        for group in wiring.groups:
            if self.rule.reads_senders and self.merges(group.n):
                raise NotApplicable(NO_SENDERS)
            if lack := self.shortfall(group.n, self.wanted_f(group)):
                heard = listing(wiring.roster.names[node] for node in group.senders[0])
                raise NotApplicable(
                    f"Rule not applicable: {wiring.roster.describe(group.ids[0])} has {group.n} "
                    f"inputs ({heard}), but {lack}. "
                    "Lower aggregator.f, change the nodes or links, or choose another rule."
                )

    def _is_too_large(self, inbox: Inbox) -> bool:
        inputs, pairwise = inbox.index.numel(), any(stage.pairwise for stage in self.stages)
        premixed = inputs * inbox.pool.vectors.shape[1] if self.pre else 0
        return premixed > _PREMIXED_FLOATS or (pairwise and inputs * inbox.n > MOST_PAIRS)


def _accepted(results: list[Aggregate]) -> Tensor | None:
    parts = [accepted for _, accepted in results if accepted is not None]
    return torch.cat(parts) if len(parts) == len(results) else None
