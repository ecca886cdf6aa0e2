"""Flower's own strategies, unmodified, with their silent failures turned into errors."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from torch import Tensor

from common.aggregators import Aggregator
from common.aggregators.base import Result
from common.aggregators.inbox import Inbox
from common.catalog import Catalog, Chosen
from common.errors import InputError, NotApplicable
from common.streams import seeded_globals
from fl.grid import LocalGrid
from fl.records import to_record, to_rows


def shared() -> None:
    """The shared aggregator, as RobustStrategy."""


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
_CAVEATS: dict[Any, str] = {
    flower.Bulyan: "Flower's Bulyan selects in one pass, unlike its paper and aggregator=bulyan.",
    flower.MultiKrum: (
        "Flower's Krum measures in float32, which can misrank close models. "
        "aggregator=krum does not."
    ),
}


def inherits(chosen: Chosen, kind: type) -> bool:
    return inspect.isclass(chosen.target) and issubclass(chosen.target, kind)


def needs(chosen: Chosen) -> tuple[int, int]:
    return next((pair for kind, pair in _NEEDS.items() if inherits(chosen, kind)), (0, 1))


def weighs_by_claims(chosen: Chosen) -> bool:
    """Whether a client counts for as many examples as it reports."""
    unweighted = (flower.FedMedian, flower.FedTrimmedAvg, flower.Krum, flower.Bulyan)
    return not any(inherits(chosen, kind) for kind in unweighted)


def caveats(chosen: Chosen) -> list[str]:
    return [text for kind, text in _CAVEATS.items() if inherits(chosen, kind)]


def build_strategy(chosen: Chosen, given: dict[str, Any], clients: int, f: int) -> flower.Strategy:
    """Options that the user did not give are set so that it tolerates f of the clients."""
    ours: dict[str, Any] = dict.fromkeys(("min_train_nodes", "min_available_nodes"), 1)
    if inherits(chosen, flower.FedAvgM):
        ours["server_momentum"] = (
            0.5  # Flower's 0 is plain FedAvg, and 0.9 overshoots on top of the clients'
        )
    if chosen.name == "fedadam":
        ours["eta"] = 0.003  # Flower's 0.1 does not learn from one step a round
    if inherits(chosen, flower.FedTrimmedAvg):
        ours["beta"] = (f + 0.25) / clients  # clear of int()'s rounding
    if inherits(chosen, flower.MultiKrum) and not inherits(chosen, flower.Krum):
        ours["num_nodes_to_select"] = clients - f
    ours = {key: value for key, value in ours.items() if key not in given} | {
        "num_malicious_nodes": f
    }
    options = chosen.options | {key: value for key, value in ours.items() if key in chosen.options}
    try:
        built = isinstance(chosen.target, flower.Strategy)
        strategy = copy.deepcopy(chosen.target) if built else chosen.target(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"strategy={chosen.name} cannot be built: {error}") from error
    if not isinstance(strategy, flower.Strategy):
        raise InputError(f"strategy={chosen.name} is not a flwr.serverapp.strategy.Strategy.")
    return strategy


def check_strategy(strategy: flower.Strategy, clients: int, f: int, sends_nan: bool) -> None:
    name = type(strategy).__name__
    if isinstance(strategy, flower.FedTrimmedAvg) and (trimmed := int(strategy.beta * clients)) < f:
        raise NotApplicable(
            f"strategy.beta={strategy.beta} trims int({strategy.beta} x {clients}) "
            f"= {trimmed} from each "
            f"end, fewer than f = {f}. Leave strategy.beta out, or set aggregator.f={trimmed}."
        )
    if sends_nan and isinstance(strategy, flower.FedMedian | flower.Bulyan):
        raise NotApplicable(
            f"Flower's {name} can pass NaN on to the model. Use "
            "aggregator=median or bulyan instead."
        )
    if isinstance(strategy, flower.FedProx | flower.QFedAvg):
        raise NotApplicable(
            f"{name} needs its own client code, and the clients here run plain SGD. "
            "Choose another strategy."
        )
    if getattr(strategy, "fraction_train", 1) != 1:
        raise NotApplicable(
            "Matched runs need every client in every round. Leave strategy.fraction_train at 1."
        )


def state_of(strategy: flower.Strategy) -> dict[str, Any]:
    def saveable(value: Any) -> Any:
        return (
            {"ArrayRecord": {k: a.numpy() for k, a in value.items()}}
            if isinstance(value, ArrayRecord)
            else value
        )

    return {key: saveable(value) for key, value in vars(strategy).items()}


def restore(strategy: flower.Strategy, state: dict[str, Any]) -> None:
    for key, value in state.items():
        if isinstance(value, dict) and "ArrayRecord" in value:
            value = ArrayRecord({k: Array(np.array(a)) for k, a in value["ArrayRecord"].items()})
        setattr(strategy, key, value)


class StrategyAsRule(Aggregator):
    """A Flower strategy behind the aggregators' interface: its precondition, and a box to query."""

    def __init__(
        self,
        chosen: Chosen,
        build: Callable[[int, int], flower.Strategy],
        claims: tuple[list[int], int],
    ) -> None:
        """`claims` are the sizes that the honest clients, and each malicious one, report."""
        super().__init__()
        vars(self)["needs"] = needs(chosen)
        self._name, self._build, self._claims = f"strategy={chosen.name}", build, claims

    @property
    def oracle(self) -> bool:
        return True  # only to attach each client's claim

    @property
    def name(self) -> str:
        return self._name

    def aggregate(self, inbox: Inbox) -> Result:
        return torch.cat([self._aggregate_one(inbox, row) for row in range(len(inbox.ids))]), None

    def _aggregate_one(self, inbox: Inbox, row: int) -> Tensor:
        assert inbox.byzantine is not None
        strategy = self._build(inbox.n, inbox.f)
        keeps_state = not self.needs[0]
        if keeps_state:
            restore(strategy, copy.deepcopy(self.state.get(0, {})))
        honest, app = iter(self._claims[0]), ClientApp()
        claims = [
            self._claims[1] if byzantine else next(honest) for byzantine in inbox.byzantine[row]
        ]

        @app.train()
        def reply(message: Message, context: Any) -> Message:
            node = context.node_config["partition-id"]
            arrays = to_record(inbox.pool.vectors[inbox.index[row, node]])
            return Message(
                RecordDict(
                    {"arrays": arrays, "metrics": MetricRecord({"num-examples": claims[node]})}
                ),
                reply_to=message,
            )

        grid = LocalGrid(app, inbox.n)
        with seeded_globals(inbox.seed, "strategy", inbox.round), np.errstate(all="ignore"):
            sent = strategy.configure_train(
                inbox.round + 1, to_record(inbox.start[row]), ConfigRecord(), grid
            )
            replies = sorted(grid.send_and_receive(sent), key=lambda it: it.metadata.src_node_id)
            arrays, _ = strategy.aggregate_train(inbox.round + 1, replies)
        if keeps_state and not inbox.probing:
            self.state[0] = state_of(strategy)
        return to_rows([arrays], inbox.index.device) if arrays else inbox.start[row, None]
