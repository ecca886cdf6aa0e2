"""The honest and the malicious ClientApp, and where their computing happens."""

import functools
import uuid
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from common.attacks.adversary import Adversary
from common.network.roster import Roster
from common.run.simulation import Simulation
from common.store import checkpoint
from fl.records import to_record, to_rows


class Clients(Protocol):
    def train(self, rank: int, round: int, model: ArrayRecord, context: Context) -> Tensor: ...

    def forge(
        self, round: int, model: ArrayRecord, seen: list[ArrayRecord], context: Context
    ) -> Tensor: ...


def client_app(clients: Clients, roster: Roster, claims: Mapping[int, int]) -> ClientApp:
    """One app for all nodes, as Flower's runtimes expect. It hands each to its own kind."""
    honest, malicious, app = ClientApp(), ClientApp(), ClientApp()

    def reply(message: Message, context: Context, update: Tensor) -> Message:
        metrics = MetricRecord({"num-examples": claims[_node(context)]})
        return Message(
            RecordDict({"arrays": to_record(update), "metrics": metrics}), reply_to=message
        )

    @honest.train()
    def train(message: Message, context: Context) -> Message:
        rank, model = roster.ranks[_node(context)], message.content.array_records["arrays"]
        return reply(message, context, clients.train(rank, _round(message), model, context))

    @malicious.train()
    def forge(message: Message, context: Context) -> Message:
        records = dict(message.content.array_records)
        model = records.pop("arrays")
        seen = [records[f"update {rank}"] for rank in range(len(records))]
        return reply(message, context, clients.forge(_round(message), model, seen, context))

    @app.train()
    def dispatch(message: Message, context: Context) -> Message:
        return (honest if _node(context) in roster.ranks else malicious)(message, context)

    @app.query("identity")
    def identify(message: Message, context: Context) -> Message:
        return Message(
            RecordDict({"identity": ConfigRecord({"node": _node(context)})}), reply_to=message
        )

    @app.query("state")
    def swap_state(message: Message, context: Context) -> Message:
        """Takes a checkpoint's state if one is sent, and replies with the current one."""
        state = message.content.config_records["state"] or context.state.config_records.get("state")
        context.state["state"] = state or ConfigRecord()
        return Message(RecordDict({"state": context.state["state"]}), reply_to=message)

    return app


class SharedClients:
    """In one process, the first client asked does the round's work for all, in one pass."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._trainer = simulation, simulation.task.honest_trainer()
        self._updates: dict[int, Tensor] = {}
        self._forged: dict[int, Tensor] = {}

    def train(self, rank: int, round: int, model: ArrayRecord, context: Context) -> Tensor:
        if round not in self._updates:
            momentum = self._simulation.momentum
            start = to_rows([model], momentum.device).expand(len(momentum), -1)
            self._updates.clear()
            self._updates[round] = self._trainer.train(start, momentum, round).cpu()
        return self._updates[round][rank]

    def forge(
        self, round: int, model: ArrayRecord, seen: list[ArrayRecord], context: Context
    ) -> Tensor:
        if round not in self._forged:
            assert self._simulation.adversary is not None
            self._forged = {
                round: _forge(self._simulation, self._simulation.adversary, round, model, seen)
            }
        return self._forged[round]


class SeparateClients:
    """On Flower's engine any worker may serve any node, so a node's state lives in its Context.

    Malicious clients compute the same message from the same view, and so collude without talking.
    """

    def __init__(self, simulate: Callable[[], Simulation]) -> None:
        self._simulate, self._key = simulate, uuid.uuid4().hex

    def train(self, rank: int, round: int, model: ArrayRecord, context: Context) -> Tensor:
        trainer = _simulation_of(self).task.honest_trainer([rank])
        state = self._restored({"momentum": trainer.zero_momentum()}, context)
        update = trainer.train(to_rows([model], trainer.model.device), state["momentum"], round)
        context.state["state"] = ConfigRecord({"saved": checkpoint.dumps(state)})
        return update[0]

    def forge(
        self, round: int, model: ArrayRecord, seen: list[ArrayRecord], context: Context
    ) -> Tensor:
        simulation = _simulation_of(self)
        adversary = simulation.new_adversary()
        self._restored(adversary.state, context)
        message = _forge(simulation, adversary, round, model, seen)
        context.state["state"] = ConfigRecord({"saved": checkpoint.dumps(adversary.state)})
        return message

    def _restored(self, state: dict[str, Any], context: Context) -> dict[str, Any]:
        saved = context.state.config_records.get("state", ConfigRecord()).get("saved")
        if isinstance(saved, bytes):
            checkpoint.refill(state, checkpoint.loads(saved, _simulation_of(self).plan.device))
        return state

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        """A copy sent to a worker equals the last one, so that the worker loads the data once."""
        return isinstance(other, SeparateClients) and self._key == other._key


@functools.lru_cache(maxsize=1)
def _simulation_of(clients: SeparateClients) -> Simulation:
    return clients._simulate()


def _forge(
    simulation: Simulation,
    adversary: Adversary,
    round: int,
    model: ArrayRecord,
    seen: list[ArrayRecord],
) -> Tensor:
    start = to_rows([model], simulation.plan.device)
    forged = adversary.forge(round, start, to_rows(seen, start.device) if seen else None)
    return next(iter(forged.values()), start)[0]


def _node(context: Context) -> int:
    return int(context.node_config["partition-id"])


def _round(message: Message) -> int:
    return int(str(message.content.config_records["config"]["round"]))
