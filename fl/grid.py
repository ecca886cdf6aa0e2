"""The server's link to its clients: in this process, and as the adversary sees it."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flwr.app import Array, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from torch import Tensor

from common.attacks.adversary import Adversary
from common.compute.process import attribute_set
from common.errors import InputError
from common.network.schedule import Round
from fl.records import record_with, to_record, to_rows

Ask = Callable[[list[Message]], list[Message]]
"""Sends messages to clients, and gives their replies in the same order."""

_RUN_ID = 1
_IDENTITY = {"_task_id": 1, "_run_id": _RUN_ID, "_node_id": SUPERLINK_NODE_ID}
_RUN = Run.create_empty(_RUN_ID)
_POLLS_BEFORE_GIVING_UP = 3  # FedAvg looks twice a round, and then once a second while it waits


@contextlib.contextmanager
def task_identity_kept() -> Iterator[None]:
    """A grid sets Flower's ids for the whole process, and the caller may be a Flower app too."""
    with contextlib.ExitStack() as stack:
        for name in _IDENTITY:
            stack.enter_context(attribute_set(TaskIdentity, name, getattr(TaskIdentity, name)))
        yield


class SynchronousGrid(Grid):
    """Builds the rest of Flower's Grid from `send_and_receive`."""

    def __init__(self) -> None:
        self._run = _RUN
        self._replies: dict[str, list[Message]] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        for message in messages:  # as Flower's own grids do: the id has no setter
            vars(message.metadata)["_message_id"] = uuid.uuid4().hex
        for reply in self.send_and_receive(messages):
            self._replies.setdefault(reply.metadata.reply_to_message_id, []).append(reply)
        return [message.metadata.message_id for message in messages]

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> Iterable[Message]:
        wanted = message_ids if reply_to_message_ids is None else reply_to_message_ids
        waiting = list(self._replies if wanted is None else wanted)
        return [reply for key in waiting for reply in self._replies.pop(key, [])]


class LocalGrid(SynchronousGrid):
    """Calls each node's ClientApp directly. A client's exception is the run's exception."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        super().__init__()
        # No Message can be made without these private ids. A runtime of Flower's that is running
        # has set its own, and drops messages with any others.
        for name, value in _IDENTITY.items():
            if getattr(TaskIdentity, name) is None:
                setattr(TaskIdentity, name, value)
        self._app, self._nodes = app, nodes
        self._contexts: dict[int, Context] = {}

    def get_node_ids(self) -> Iterable[int]:
        return [address_of(node) for node in range(self._nodes)]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return [self._app(it, self._context(it.metadata.dst_node_id)) for it in messages]

    def _context(self, address: int) -> Context:
        if address not in self._contexts:
            config: Any = {"partition-id": node_at(address)}
            self._contexts[address] = Context(_RUN_ID, address, config, RecordDict(), {})
        return self._contexts[address]


class AdversarialGrid(SynchronousGrid):
    """For one round: asks the honest clients, then shows the malicious ones what they may see.

    A strategy sees the active clients as connected, and gets the replies that arrive.
    """

    def __init__(
        self,
        ask: Ask,
        round: Round,
        late: Callable[[int, int], RecordDict],
        adversary: Adversary | None,
    ) -> None:
        """`late` gives the reply that a node sent that many rounds ago."""
        super().__init__()
        self._ask, self._round, self._late, self._adversary = ask, round, late, adversary
        roster, self._polls = round.wiring.roster, 0
        self._honest = [node for node in roster.honest if round.active[node]]
        self._connected = sorted(
            self._honest + round.wiring.senders[round.wiring.from_byzantine].tolist()
        )
        self.updates: dict[int, Array] = {}
        """What each honest client sent, by rank. Some strategies empty the replies themselves."""

    def get_node_ids(self) -> Iterable[int]:
        self._polls += 1
        if self._polls > _POLLS_BEFORE_GIVING_UP:
            raise InputError(
                f"The strategy waits for more than the {len(self._connected)} clients that are "
                "there. Lower its min_train_nodes and min_available_nodes, or raise nodes."
            )
        return [address_of(node) for node in self._connected]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        wiring, sent = self._round.wiring, {node_at(it.metadata.dst_node_id): it for it in messages}
        if len(sent) != len(self._connected):
            raise InputError(
                "The strategy picks some of the connected clients by itself, so DL could not see "
                "the same absences. Let it take all, and set network.participation."
            )
        replies = self._ask([sent[node] for node in self._honest])
        fresh = dict(zip(self._honest, replies, strict=True))
        self.updates = {wiring.roster.ranks[n]: model_in(it.content) for n, it in fresh.items()}
        fresh |= self._forged(sent[self._honest[0]].content)
        heard = wiring.senders.tolist()
        for node, age in zip(heard, () if wiring.ages is None else wiring.ages, strict=False):
            if age:
                request = Message(RecordDict(), address_of(node), "train")
                fresh[node] = Message(self._late(node, age), reply_to=request)
        return [fresh[node] for node in heard]

    def _forged(self, content: RecordDict) -> dict[int, Message]:
        """They watch from the first round, also while the server does not hear them."""
        if self._adversary is None:
            return {}
        roster, shown = self._round.wiring.roster, RecordDict(dict(content))  # which is shared
        if self._adversary.omniscient:
            shown["updates"] = record_with({str(rank): it for rank, it in self.updates.items()})
        replies = self._ask(
            [Message(shown, address_of(node), "train") for node in roster.byzantine]
        )
        return dict(zip(roster.byzantine, replies, strict=True))


def play_round(
    strategy: Strategy, grid: Grid, round: int, model: Tensor, keep: bool = False
) -> Tensor:
    """The next global model. With `keep` the clients train, but too few are heard to change it."""
    config = ConfigRecord({"round": round})
    downlink = strategy.configure_train(round + 1, to_record(model), config, grid)
    uplink = sorted(grid.send_and_receive(downlink), key=lambda reply: reply.metadata.src_node_id)
    if keep:
        return model
    arrays, _ = strategy.aggregate_train(round + 1, uplink)
    if not arrays:
        raise RuntimeError(f"{type(strategy).__name__} returned no model in round {round + 1}.")
    return to_rows([*arrays.values()], model.device)[0]


def reply_with(update: Tensor, examples: int) -> RecordDict:
    metrics = MetricRecord({"num-examples": int(examples)})
    return RecordDict({"arrays": to_record(update), "metrics": metrics})


def model_in(content: Any) -> Array:
    (array,) = content["arrays"].values()
    return array


def client_app(reply: Callable[[int, RecordDict], RecordDict]) -> ClientApp:
    """One app for all nodes, as Flower's runtimes expect."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        node = int(context.node_config["partition-id"])
        return Message(reply(node, message.content), reply_to=message)

    return app


def address_of(node: int) -> int:
    return node + SUPERLINK_NODE_ID + 1


def node_at(address: int) -> int:
    return address - SUPERLINK_NODE_ID - 1
