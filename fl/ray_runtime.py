"""The same clients on Flower's own simulation engine, which runs them as Ray actors.

Any actor may serve any node. So a node's part of the run's state goes out with each message, and
comes back with the reply.
"""

import functools
import importlib.util
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.supercore import telemetry

from common.compute import hardware
from common.compute.process import attribute_set, quiet_ray
from common.errors import InputError
from common.run.plan import PortablePlan
from common.run.state import State
from common.store import checkpoint
from fl.clients import Clients, Runtime
from fl.grid import Ask, client_app, node_at

_SECONDS_TO_CONNECT = 120


@dataclass(frozen=True)
class RayRuntime:
    plan: PortablePlan
    grid: Any = None
    addresses: Mapping[int, int] = field(default_factory=dict)
    """Each node's on the grid, once the engine has started."""

    def __post_init__(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise InputError("runtime=ray needs Ray. In the checkout: pip install '.[ray]'")

    def run(self, rounds: Callable[[Runtime], None]) -> None:
        from flwr.simulation import run_simulation  # needs Ray

        plan, server = self.plan.plan(), ServerApp()
        nodes, cores = len(plan.roster.names), hardware.cores()
        failures: list[Exception] = []

        @server.main()
        def main(grid: Grid, context: Context) -> None:
            try:
                rounds(RayRuntime(self.plan, grid, _addresses(grid, nodes)))
            except Exception as error:  # the engine can lose an exception raised in its thread
                failures.append(error)

        gpus = min(1.0, torch.cuda.device_count() / cores) if plan.device.type == "cuda" else 0.0
        with (
            quiet_ray() as arguments,
            attribute_set(telemetry, "FLWR_TELEMETRY_ENABLED", "0"),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            backend: dict[str, Any] = {
                "client_resources": {"num_cpus": 1, "num_gpus": gpus},
                "init_args": {"num_cpus": cores, **arguments},
            }
            run_simulation(
                server,
                client_app(_Actor(uuid.uuid4().hex, self.plan)),
                nodes,
                backend_config=backend,
            )
        if failures:
            raise failures[0]

    def connect(self, clients: Clients) -> Ask:
        return functools.partial(self._ask, clients)

    def _ask(self, clients: Clients, messages: list[Message]) -> list[Message]:
        state, nodes = clients.state, [node_at(it.metadata.dst_node_id) for it in messages]
        ranks = [clients.roster.ranks.get(node) for node in nodes]
        contents = {
            self.addresses[node]: _with_state(message.content, state.part(rank))
            for node, rank, message in zip(nodes, ranks, messages, strict=True)
        }
        replies = _send(self.grid, contents)
        for rank, reply in zip(ranks, replies, strict=True):
            state.merge(rank, _pop_state(reply, state.models.device))
        return [Message(it, reply_to=sent) for it, sent in zip(replies, messages, strict=True)]


@dataclass(frozen=True)
class _Actor:
    """A copy sent to a worker equals the last one, so that the worker loads the data once."""

    key: str
    plan: PortablePlan = field(compare=False)

    def __call__(self, node: int, content: RecordDict) -> RecordDict:
        if "state" not in content:
            return RecordDict({"identity": ConfigRecord({"node": node})})
        federation, content = _federation_of(self), RecordDict(dict(content))
        state = _pop_state(content, federation.task.model.device)
        rank = federation.schedule.roster.ranks.get(node)
        clients = Clients(federation, state, federation.claims, None if rank is None else [rank])
        with hardware.computing_on(federation.task.model.device):  # this is another process
            return _with_state(clients.reply(node, content), state)


@functools.lru_cache(maxsize=1)
def _federation_of(actor: _Actor) -> Any:
    plan = actor.plan.plan()
    federation = plan.simulation()
    plan.require_unchanged()
    return federation


def _addresses(grid: Any, nodes: int) -> dict[int, int]:
    grid.pull_interval = 0.005  # Flower's 0.1 s would be most of a round
    deadline = time.monotonic() + _SECONDS_TO_CONNECT
    while len(list(grid.get_node_ids())) < nodes:  # the engine starts the server first
        if time.monotonic() > deadline:
            raise RuntimeError("Flower's simulation engine did not start its nodes.")
        time.sleep(0.05)
    questions = {address: RecordDict() for address in grid.get_node_ids()}
    answers: list[Any] = _send(grid, questions)
    return {it["identity"]["node"]: address for address, it in zip(questions, answers, strict=True)}


def _send(grid: Grid, contents: Mapping[int, RecordDict]) -> list[RecordDict]:
    """The replies, in the same order."""
    replies = {}
    for reply in grid.send_and_receive([Message(it, to, "train") for to, it in contents.items()]):
        if reply.has_error():  # Flower would log it and carry on without that client
            raise RuntimeError(f"A client failed: {reply.error.reason}")
        replies[reply.metadata.src_node_id] = reply.content
    return [replies[address] for address in contents]


def _with_state(content: RecordDict, state: State) -> RecordDict:
    return RecordDict(
        {**content, "state": ConfigRecord({"saved": checkpoint.dumps(state.as_dict())})}
    )


def _pop_state(content: Any, device: torch.device) -> State:
    return State.from_dict(checkpoint.loads(content.pop("state")["saved"], device))
