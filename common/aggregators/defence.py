"""The aggregation half of a round: pre-aggregators, then the rule, for every receiver."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from common.aggregators.base import Aggregator, Mean
from common.aggregators.inbox import NO_SENDERS, Inbox, Pool
from common.aggregators.pre import PreAggregator
from common.errors import NotApplicable
from common.learning.task import OwnData
from common.network.wiring import MOST_PAIRS, Group, Wiring

_PREMIXED_FLOATS = 2**26  # pre-aggregators copy every input, so they take this many at a time
NO_RULE = -1


class Defence:
    def __init__(
        self,
        rule: Aggregator,
        pre: Sequence[PreAggregator] = (),
        *,
        f: int | Literal["oracle"] = 0,
        seed: int = 0,
        rounds: int = 1,
        data: OwnData | None = None,
    ) -> None:
        self.rule, self.pre, self._f, self._data = rule, tuple(pre), f, data
        self._seed, self._rounds = seed, rounds
        self.state: dict[str, Any] = {"rule": rule.state, "root": {}}
        self.stages: list[Aggregator | PreAggregator] = [*pre, rule]
        self.personal = any(stage.personal for stage in self.stages)
        self.stateful = rule.stateful or rule.trains_root
        self._root_update: tuple[int, Tensor] | None = None

    def wanted_f(self, group: Group) -> int:
        return group.byzantine_count if self._f == "oracle" else self._f

    def shortfall(self, n: int, f: int) -> str | None:
        """Why n inputs are too few for f Byzantine ones, if they are."""
        after = ""
        for stage in self.pre:
            if lack := stage.shortfall(n, f):
                return lack + after
            if stage.outputs(n) != n:
                n = stage.outputs(n)
                after = f", and {type(stage).__name__} leaves {n}"
        return lack + after if (lack := self.rule.shortfall(n, f)) else None

    def merges(self, n: int) -> bool:
        """Whether a pre-aggregator leaves inputs that are no longer one sender's each."""
        return any(stage.outputs(n) != n for stage in self.pre)

    def require_inputs(self, wiring: Wiring) -> None:
        for group in wiring.groups:
            n = len(group.senders[0])
            if self.rule.reads_senders and self.merges(n):
                raise NotApplicable(NO_SENDERS)
            if lack := self.shortfall(n, self.wanted_f(group)):
                heard = ", ".join(
                    wiring.roster.names[i] for i in sorted(wiring.inputs[group.ids[0]])[:12]
                )
                raise NotApplicable(
                    f"Rule not applicable: {wiring.name_of(group.ids[0])} has {n} inputs "
                    f"({heard}{', ...' if n > 12 else ''}), but {lack}. "
                    "Lower aggregator.f, change the nodes or links, or choose another rule."
                )

    def tolerance(self, group: Group) -> int:
        """The f in use: less than wanted in a control that is short of inputs, or even NO_RULE."""
        allowed = range(self.wanted_f(group), NO_RULE, -1)
        return next((f for f in allowed if not self.shortfall(len(group.senders[0]), f)), NO_RULE)

    def inbox(
        self, group: Group, pool: Pool, starts: Tensor, round: int, index: Tensor | None = None
    ) -> Inbox:
        """All that the rule may know. Who is Byzantine is left out unless it is an oracle."""
        root_update = None
        if self._data and group.server and self.rule.trains_root:
            if self._root_update is None or self._root_update[0] != round:
                self._root_update = round, self._data.root_update(round, starts, self.state["root"])
            root_update = self._root_update[1]
        return group.inbox(
            pool,
            starts,
            index,
            f=self.tolerance(group),
            seed=self._seed,
            round=round,
            rounds=self._rounds,
            root_update=root_update,
            losses=self._data and functools.partial(self._data.losses, round),
            learning_rate=self._data and self._data.learning_rate(round),
        )

    def apply(self, inbox: Inbox, byzantine: Tensor) -> tuple[Tensor, Tensor | None]:
        """[r, d] models, and [r] the Byzantine weight accepted, where the rule has weights."""
        count = len(inbox.index)
        if count > 1 and self._too_large(inbox):
            halves = slice(count // 2), slice(count // 2, None)
            return _joined([self.apply(inbox.select(half), byzantine[half]) for half in halves])
        rule, pre = (Mean(), ()) if inbox.f == NO_RULE else (self.rule, self.pre)
        for stage in pre:
            remix = stage.remix(inbox)
            inbox, byzantine = remix.inbox_from(inbox), remix.share_of(byzantine)
        if rule.oracle:
            inbox = dataclasses.replace(inbox, byzantine=byzantine)
        models, weights = rule.aggregate(inbox)
        return models, None if weights is None else (weights * byzantine).sum(1)

    def _too_large(self, inbox: Inbox) -> bool:
        inputs, pairwise = inbox.index.numel(), any(stage.pairwise for stage in self.stages)
        premixed = inputs * inbox.pool.vectors.shape[1] if self.pre else 0
        return premixed > _PREMIXED_FLOATS or (pairwise and inputs * inbox.n > MOST_PAIRS)

    def exchange(
        self,
        wiring: Wiring,
        buffer: Tensor,
        starts: Tensor,
        forged: Mapping[Group, Tensor],
        round: int,
    ) -> tuple[Tensor, Tensor | None]:
        """Every receiver's new model. `buffer` holds the honest updates, then room for `forged`."""
        used = len(wiring.roster.honest)
        places: dict[int, int] = {}
        for messages in forged.values():
            if id(messages) not in places:
                places[id(messages)] = used
                buffer[used : used + len(messages)] = messages  # free if they are there already
                used += len(messages)
        pool = Pool(buffer[:used])

        results = []
        for group in wiring.groups:
            shared = group not in forged or len(forged[group]) == 1
            acting = group.first if group.alike and shared and not self.personal else group
            index = (
                acting.index_with(places[id(forged[group])], shared) if group in forged else None
            )
            models, accepted = self.apply(
                self.inbox(acting, pool, starts, round, index), acting.byzantine
            )
            count = len(group.ids)
            results.append(
                (models.expand(count, -1), None if accepted is None else accepted.expand(count))
            )
        if len(results) == 1:
            return results[0]
        models = buffer.new_empty(len(wiring.inputs), buffer.shape[1])
        for group, (part, _) in zip(wiring.groups, results, strict=True):
            models.index_copy_(0, group.rows, part)
        accepted = _accepted(results)
        return models, None if accepted is None else accepted[wiring.order]


def _joined(results: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    return torch.cat([models for models, _ in results]), _accepted(results)


def _accepted(results: list[tuple[Tensor, Tensor | None]]) -> Tensor | None:
    parts = [accepted for _, accepted in results if accepted is not None]
    return torch.cat(parts) if len(parts) == len(results) else None
