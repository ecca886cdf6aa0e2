"""Flower's own strategies, unmodified, with their silent failures turned into errors."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt
from torch import Tensor

from common.aggregators import Aggregator
from common.aggregators.base import Output
from common.aggregators.inbox import Inbox
from common.catalog import Catalog, Chosen
from common.errors import InputError, NotApplicable
from common.plugins.calling import with_attributes
from common.streams import seeded_globals
from fl.grid import LocalGrid, client_app, play_round, reply_with


def shared() -> None:
    """The aggregator that DL uses too, as a Flower strategy."""


STRATEGIES = Catalog(
    "strategy",
    {
        "shared": shared,
        "fedavg": flower.FedAvg,
        "fedavgm": flower.FedAvgM,
        "fedadam": flower.FedAdam,
        "fedmedian": flower.FedMedian,
        "fedtrimmedavg": flower.FedTrimmedAvg,
        "krum": flower.Krum,
        "multikrum": flower.MultiKrum,
        "bulyan": flower.Bulyan,
    },
    supplied=frozenset({"arrayrecord_key", "configrecord_key", "weighted_by_key"}),
    takes_plugins=True,
)

_NEEDS: dict[Any, tuple[int, int]] = {
    flower.Bulyan: (4, 3),
    flower.MultiKrum: (2, 3),
    flower.FedTrimmedAvg: (2, 1),
}
_UNWEIGHTED = (flower.FedMedian, flower.FedTrimmedAvg, flower.Krum, flower.Bulyan)
_SET_FOR_N_AND_F = ("num_malicious_nodes", "num_nodes_to_select", "beta")
_CAVEATS: dict[Any, str] = {
    flower.Bulyan: "Flower's Bulyan selects in one pass, unlike its paper and aggregator=bulyan.",
    flower.MultiKrum: (
        "Flower's Krum measures in float32, which can misrank close models. "
        "aggregator=krum does not."
    ),
}


class FlowerStrategy(Aggregator):
    """One of Flower's classes. As a rule, it gives its precondition, and can be queried."""

    def __init__(
        self, chosen: Chosen, given: dict[str, Any], seed: int, claims: Callable[[], np.ndarray]
    ) -> None:
        """`given` are the options that the user set, and `claims` the sizes that clients report."""
        super().__init__()
        self._chosen, self._given, self._seed, self._claims = chosen, given, seed, claims
        self.needs = next((pair for kind, pair in _NEEDS.items() if self._is(kind)), (0, 1))
        self.caveats = [text for kind, text in _CAVEATS.items() if self._is(kind)]
        self.weighs_by_claims = not self._is(_UNWEIGHTED)
        self.is_optimizer = self._is((flower.FedAvgM, FedOpt))
        self._built: dict[tuple[int, int], flower.Strategy] = {}

    @property
    def name(self) -> str:
        return f"strategy={self._chosen.name}"

    def play(self, memory: dict, grid: Grid, round: int, model: Tensor, n: int, f: int) -> Tensor:
        """One round in which n clients are heard. The strategy's attributes live in `memory`."""
        prototype = self._build(max(n, 1), max(f, 0))
        attributes = {name: _as_record(value) for name, value in memory.items()}
        # Flower's strategies draw from the global generators, and warn when a model diverges.
        with (
            seeded_globals(self._seed, "strategy", round),
            np.errstate(all="ignore"),
            with_attributes(prototype, attributes) as strategy,
        ):
            model = play_round(strategy, grid, round, model, keep=not n)
        memory |= {k: _as_arrays(v) for k, v in attributes.items() if k not in _SET_FOR_N_AND_F}
        return model

    def optimize(self, memory: dict, round: int, model: Tensor, aggregate: Tensor) -> Tensor:
        """Its step from `model`, had its clients' average been `aggregate`."""
        grid = LocalGrid(client_app(lambda *_: reply_with(aggregate, 1)), 1)
        return self.play(memory, grid, round, model, 1, 0)

    def aggregate(self, inbox: Inbox) -> Output:
        return torch.stack([self._aggregate_one(inbox, row) for row in range(len(inbox.ids))]), None

    def check(self, clients: int, f: int, sends_nan: bool) -> None:
        strategy = self._build(clients, f)
        name = type(strategy).__name__
        trimmed = int(strategy.beta * clients) if isinstance(strategy, flower.FedTrimmedAvg) else f
        if trimmed < f:
            beta = self._given["beta"]
            raise NotApplicable(
                f"strategy.beta={beta} trims int({beta} x {clients}) = {trimmed} from each end, "
                f"fewer than f = {f}. Leave strategy.beta out, or set aggregator.f={trimmed}."
            )
        if sends_nan and isinstance(strategy, flower.FedMedian | flower.Bulyan):
            raise NotApplicable(
                f"Flower's {name} can pass NaN on to the model. "
                "Use aggregator=median or bulyan instead."
            )
        if isinstance(strategy, flower.FedProx | flower.QFedAvg):
            raise NotApplicable(
                f"{name} needs its own client code. Choose another strategy: "
                "FedProx is strategy=fedavg with train.proximal=MU."
            )
        if getattr(strategy, "fraction_train", 1) != 1:
            raise NotApplicable(
                f"{name} samples by itself. Leave fraction_train at 1: set network.participation."
            )

    def _aggregate_one(self, inbox: Inbox, row: int) -> Tensor:
        """With clients that reply with the inbox's inputs."""
        claims = self._claims()[inbox.senders[row]]

        def reply(column: int, _: RecordDict) -> RecordDict:
            return reply_with(inbox.pool.vectors[inbox.index[row, column]], claims[column])

        grid, memory = LocalGrid(client_app(reply), inbox.n), inbox.memory.of(inbox.ids[row])
        return self.play(memory, grid, inbox.round, inbox.start[row], inbox.n, inbox.f)

    def _build(self, clients: int, f: int) -> flower.Strategy:
        if (clients, f) not in self._built:
            try:
                strategy = self._chosen.target(**self._options(clients, f))
            except (TypeError, ValueError) as error:
                raise InputError(f"{self.name} cannot be built: {error}") from error
            if not isinstance(strategy, flower.Strategy):
                raise InputError(f"{self.name} is not a flwr.serverapp.strategy.Strategy.")
            self._built[clients, f] = strategy
        return self._built[clients, f]

    def _options(self, clients: int, f: int) -> dict[str, Any]:
        """Those that the user did not give are set so that it tolerates f of the clients."""
        ours: dict[str, Any] = {"min_train_nodes": 1, "min_available_nodes": 1}
        if self._is(flower.FedAvgM):  # Flower's 0 is plain FedAvg, and 0.9 overshoots
            ours["server_momentum"] = 0.5
        if self._chosen.target is flower.FedAdam:  # Flower's 0.1 does not learn from one step
            ours["eta"] = 0.003
        if self._is(flower.FedTrimmedAvg):
            ours["beta"] = (f + 0.25) / clients  # clear of int()'s rounding
        if self._is(flower.MultiKrum) and not self._is(flower.Krum):
            ours["num_nodes_to_select"] = clients - f
        # The grid shows it only the clients that network.participation has drawn.
        ours |= self._given | {"num_malicious_nodes": f, "fraction_train": 1.0}
        return {key: ours.get(key, value) for key, value in self._chosen.options.items()}

    def _is(self, kind: Any) -> bool:
        return inspect.isclass(self._chosen.target) and issubclass(self._chosen.target, kind)


def _as_arrays(value: Any) -> Any:
    """So that a checkpoint can hold it."""
    if isinstance(value, ArrayRecord):
        return {"ArrayRecord": {key: array.numpy() for key, array in value.items()}}
    return value


def _as_record(value: Any) -> Any:
    if isinstance(value, dict) and "ArrayRecord" in value:
        return ArrayRecord({key: Array(array) for key, array in value["ArrayRecord"].items()})
    return value
