"""Federated rounds: a Flower strategy sends the global model, and aggregates the replies."""

import contextlib
import functools
import gc
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from common.aggregators import Mean
from common.aggregators.defence import Defence
from common.aggregators.inbox import Pool
from common.compute.process import attribute_set
from common.errors import InputError
from common.network.wiring import Wiring
from common.run.plan import Plan, PortablePlan
from common.run.simulation import Simulation
from common.streams import seeded_globals
from fl import flower_strategies, ray_runtime
from fl.clients import SeparateClients, SharedClients, client_app
from fl.flower_strategies import STRATEGIES, StrategyAsRule
from fl.grid import AdversarialGrid, LocalGrid, task_identity_kept
from fl.records import to_record, to_rows
from fl.strategy import RobustStrategy


class Federation(Simulation):
    setting = "fl"
    catalog = STRATEGIES

    def __init__(self, plan: Plan) -> None:
        self._native = plan.transport.name != "shared"
        self._strategies: dict[tuple[int, int] | None, Strategy] = {}
        self._saved_clients: list[Tensor] | None = None
        super().__init__(plan)
        if plan.config.runtime == "ray":
            ray_runtime.require_ray()

    def play(self, round: int) -> Tensor | None:
        wiring, grid = self.wiring_in(round), self.grid
        strategy = self._strategy_for(wiring)
        grid.open_round(wiring.inputs[0])
        with self._repeatable(round):
            config = ConfigRecord({"round": round})
            messages = list(
                strategy.configure_train(round + 1, to_record(self.models[0]), config, grid)
            )
            if len(messages) != len(wiring.inputs[0]):
                raise InputError(
                    "Matched runs need every client in every round, but the strategy samples them."
                )
            arrays, _ = strategy.aggregate_train(round + 1, grid.send_and_receive(messages))
        if not arrays:
            raise RuntimeError(f"{type(strategy).__name__} returned no model in round {round + 1}.")
        models = to_rows([arrays], self.plan.device).expand(len(self.models), -1)
        self.models = self.task.model.layout.with_valid_variances(models, self.models)
        return getattr(strategy, "accepted", None)

    def host(self, rounds: Callable[[], None]) -> None:
        def serve(grid: Grid) -> None:
            omniscient = self.config.adversary.knowledge == "omniscient"
            self.grid = AdversarialGrid(
                grid, self.roster, attacked=self.plan.attacked, omniscient=omniscient
            )
            if self._saved_clients:
                saved = [
                    ConfigRecord({"saved": t.cpu().numpy().tobytes()} if len(t) else {})
                    for t in self._saved_clients
                ]
                self.grid.query_all("state", saved)
            try:
                rounds()
            finally:
                del self.grid

        nodes = len(self.roster.names)
        with (
            attribute_set(logging.getLogger("flwr"), "disabled", True),
            _collecting_garbage(),
            task_identity_kept(),
        ):
            if self.config.runtime == "local":
                serve(LocalGrid(client_app(SharedClients(self), self.roster, self._claims), nodes))
            else:
                clients = SeparateClients(functools.partial(_simulate, self.plan.portable()))
                ray_runtime.simulate(
                    serve, client_app(clients, self.roster, self._claims), nodes, self.plan.device
                )

    @classmethod
    def settle(cls, plan: Plan, settings: dict[str, Any]) -> dict[str, Any]:
        config, strategy = plan.config, plan.transport
        settings["runtime"] = config.runtime
        settings["mixing"] = "size" if plan.mixing == "size" else "uniform"
        if strategy.name == "shared":
            return settings
        given = {
            key: value for key, value in strategy.options.items() if key in config.strategy.options
        }
        settings["strategy"] = {"name": strategy.name, **given, **strategy.digests()}
        plan.f, plan.uses_f = (
            given.get("num_malicious_nodes", plan.f),
            flower_strategies.needs(strategy)[0] > 0,
        )
        plan.oracle = plan.uses_f and plan.f == "oracle"
        if plan.uses_f:
            settings["strategy"]["f"] = plan.f
        if plan.attacked:
            settings["adversary"]["claimed_examples"] = config.adversary.claimed_examples
        plan.notes += flower_strategies.caveats(strategy)
        if settings["aggregator"]["name"] != "mean" or settings["pre"]:
            plan.notes.append(
                f"strategy={strategy.name} aggregates by itself: aggregator and pre are not used."
            )
        return {
            key: value
            for key, value in settings.items()
            if key not in ("aggregator", "pre", "mixing")
        }

    def wire(self) -> tuple[Wiring, Wiring]:
        if not self._native:
            return self.plan.server_wirings()
        weighs = flower_strategies.weighs_by_claims(self.plan.transport)
        return self.plan.server_wirings(self._claims.__getitem__ if weighs else lambda node: 1)

    def new_defence(self, server: bool, guessed: bool = False) -> Defence:
        if not self._native:
            return super().new_defence(server, guessed)
        claims = (
            [self._claims[node] for node in self.roster.honest],
            max((self._claims[n] for n in self.roster.byzantine), default=0),
        )
        rule = StrategyAsRule(self.plan.transport, self._build_native, claims)
        return Defence(rule, f=self.plan.f if self.plan.uses_f else 0, seed=self.config.seed)

    def check_rule(self) -> None:
        super().check_rule()
        if self._native:
            sends_nan = self.plan.attacked and self.plan.attack.options.get("value") == "nan"
            f = self.defence.tolerance(self.attacked.groups[0])
            flower_strategies.check_strategy(
                self._build_native(len(self.roster.names), f), len(self.roster.names), f, sends_nan
            )

    def state(self) -> dict[str, Any]:
        state = super().state()
        if self._native and None in self._strategies:
            state["strategy"] = flower_strategies.state_of(self._strategies[None])
        if self.config.runtime == "ray" and hasattr(self, "grid"):
            saved: list[Any] = [record.get("saved", b"") for record in self.grid.query_all("state")]
            state["clients"] = [
                torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for data in saved
            ]
        return state

    def restore(self, models: Tensor, state: dict[str, Any]) -> None:
        self._saved_clients, strategy = state.pop("clients", None), state.pop("strategy", None)
        super().restore(models, state)
        if strategy:
            flower_strategies.restore(self._strategy_for(self.control), strategy)

    @functools.cached_property
    def _claims(self) -> dict[int, int]:
        """The number of examples that each client reports."""
        claimed = self.config.adversary.claimed_examples
        return {
            node: (node not in self.roster.ranks and claimed) or round(size)
            for node, size in self.plan.sizes.items()
        }

    def _strategy_for(self, wiring: Wiring) -> Strategy:
        """One for the whole run, but for those stateless ones that are built for n and f."""
        n, f = len(wiring.inputs[0]), max(0, self.defence.tolerance(wiring.groups[0]))
        key = (n, f) if self._native and self.plan.uses_f else None
        if key not in self._strategies:
            self._strategies[key] = (
                self._build_native(n, f) if self._native else _SharedStrategy(weakref.proxy(self))
            )
        return self._strategies[key]

    @property
    def _build_native(self) -> Callable[[int, int], Strategy]:
        """Not a method: a rule that held one would keep the whole run in a reference cycle."""
        options = self.config.strategy.options
        return functools.partial(flower_strategies.build_strategy, self.plan.transport, options)

    @contextlib.contextmanager
    def _repeatable(self, round: int) -> Iterator[None]:
        """Flower's strategies draw from the global generators, and warn when a model diverges."""
        with contextlib.ExitStack() as stack:
            if self._native:
                stack.enter_context(seeded_globals(self.config.seed, "strategy", round))
                stack.enter_context(np.errstate(all="ignore"))
            yield


class _SharedStrategy(RobustStrategy):
    """Aggregates with the run's own defence, and notes the Byzantine weight that it accepted."""

    def __init__(self, federation: Federation) -> None:
        super().__init__(Mean(), min_train_nodes=1, min_available_nodes=1)
        self._federation = federation
        self.accepted: Tensor | None = None

    def sender_of(self, reply: Message) -> int:
        return self._federation.grid.node_at[reply.metadata.src_node_id]

    def combine(self, round: int, start: Tensor, updates: Tensor, senders: Sequence[int]) -> Tensor:
        defence, (group,) = self._federation.defence, self._federation.wiring_in(round).groups
        replies = torch.arange(len(updates), device=group.device)[None]
        inbox = defence.inbox(
            group, Pool(updates.to(group.device)), start.to(group.device), round, replies
        )
        models, self.accepted = defence.apply(inbox, group.byzantine)
        return models[0]


def _simulate(portable: PortablePlan) -> Simulation:
    plan = portable.plan()
    simulation = plan.simulation()
    plan.require_unchanged()
    return simulation


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """Flower's records form cycles, which hold whole models until garbage is collected.

    Freezing all older objects makes that cheap, also for Flower's Bulyan, which does it each round.
    """
    frozen_by_the_caller = gc.get_freeze_count() > 0
    if not frozen_by_the_caller:
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        if not frozen_by_the_caller:
            gc.unfreeze()
