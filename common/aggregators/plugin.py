"""The user's rules: one written for one receiver, run for all of them, or a subclass."""

from collections.abc import Callable
from typing import Any

import torch

from common.aggregators.base import Aggregator, Output
from common.aggregators.inbox import Inbox
from common.errors import InputError
from common.network.node_memory import SHARED
from common.plugins.calling import PerReceiver, checked, is_built_in, parameters_of, with_attributes
from common.streams import seeded_globals

OFFERED = frozenset({"own", "own_index", "start", "weights", "senders", "round", "losses"})


def as_rule(rule: Aggregator | Callable[..., Any]) -> Aggregator:
    if not isinstance(rule, Aggregator):
        return PluginAggregator(rule)
    return rule if is_built_in(rule) else SubclassedAggregator(rule)


class PluginAggregator(Aggregator):
    def __init__(self, rule: Callable[..., Any], f: Any = None) -> None:
        super().__init__(f=f)
        self.call = PerReceiver(rule)
        self.stateful = self.call.keeps_state
        self.reads_data = "losses" in self.call.parameters
        self.reads_senders = "senders" in self.call.parameters
        self.needs = getattr(self.call.declared, "needs", self.needs)
        self.sees = getattr(self.call.declared, "sees", self.sees)
        built_with = parameters_of(type(rule)) if self.stateful else {}
        self._takes_f = "f" in self.call.parameters or "f" in built_with

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def uses_f(self) -> bool:
        return self._takes_f or super().uses_f

    def aggregate(self, inbox: Inbox) -> Output:
        with seeded_globals(inbox.seed, "aggregator", inbox.round):
            results = [self._aggregate_one(inbox, row) for row in range(len(inbox.ids))]
        models, weights = zip(*results, strict=True)
        has_weights = all(row is not None for row in weights)
        return torch.stack(models), torch.stack(weights) if has_weights else None

    def _aggregate_one(self, inbox: Inbox, row: int) -> Output:
        receiver, losses = inbox.ids[row], inbox.losses
        updates = inbox.pool.vectors.index_select(0, inbox.index[row])  # a copy, safe to edit
        offered: dict[str, Callable[[], Any]] = {
            "own": lambda: inbox.own[row].clone(),
            "own_index": lambda: None if inbox.own_column is None else int(inbox.own_column[row]),
            "start": lambda: inbox.start[row].clone(),
            "weights": lambda: inbox.weights[row].to(updates.dtype, copy=True),
            "senders": lambda: inbox.select(slice(row, row + 1)).senders[0],
            "f": lambda: inbox.f,
            "round": lambda: inbox.round,
            "losses": lambda: losses and (lambda models: losses([receiver], models[None])[0]),
        }
        result = self.call(updates, offered, inbox.memory.of(receiver))
        model, weights = (
            result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        )
        if weights is not None:
            weights = checked(weights, inbox.weights[row], self.name, "weights")
        return checked(model, inbox.pool.vectors[0], self.name, "a vector"), weights


class SubclassedAggregator(Aggregator):
    """Hands the user's subclass copies and seeded generators, and keeps its attributes."""

    def __init__(self, rule: Aggregator) -> None:
        super().__init__(f=rule.f)
        self._rule = rule
        self.needs, self.stateful, self.reads_data = rule.needs, rule.stateful, True
        self.reads_senders, self.trains_root = rule.reads_senders, rule.trains_root
        # Attributes may hold full-size vectors, and a row for each receiver of a call.
        self.batches_queries = not rule.stateful
        if not rule.stateful:
            self.personal, self.sees, self.pairwise = rule.personal, rule.sees, rule.pairwise

    @property
    def name(self) -> str:
        return self._rule.name

    @property
    def uses_f(self) -> bool:
        return True  # it may read f without saying so

    @property
    def oracle(self) -> bool:
        return self._rule.oracle

    def shortfall(self, n: int, f: int) -> str | None:
        return self._rule.shortfall(n, f)

    def aggregate(self, inbox: Inbox) -> Output:
        with (
            seeded_globals(inbox.seed, "aggregator", inbox.round),
            with_attributes(self._rule, inbox.memory.of(SHARED)) as rule,
        ):
            rule.f = inbox.f
            result = rule.aggregate(inbox.copy())
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"{self.name}.aggregate must return (models, weights or None).")
        models, weights = result
        if weights is not None:
            weights = checked(weights, inbox.weights, self.name, "weights")
        like = inbox.pool.vectors[:1].expand(len(inbox.ids), -1)
        return checked(models, like, self.name, "models"), weights
