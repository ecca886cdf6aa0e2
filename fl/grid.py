"""The server's link to its clients: in this process, and as the adversary sees it."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from common.compute.process import attribute_set
from common.errors import InputError
from common.network.roster import Roster

_RUN_ID = 1
_POLLS_BEFORE_GIVING_UP = 3  # FedAvg looks twice a round, and then once a second while it waits


@contextlib.contextmanager
def task_identity_kept() -> Iterator[None]:
    """A grid sets Flower's ids for the whole process, and the caller may be a Flower app too."""
    with contextlib.ExitStack() as stack:
        for name in ("_task_id", "_run_id", "_node_id"):
            stack.enter_context(attribute_set(TaskIdentity, name, getattr(TaskIdentity, name)))
        yield


class SynchronousGrid(Grid):
    """Builds the rest of Flower's Grid from `send_and_receive`."""

    def __init__(self) -> None:
        self._run = Run.create_empty(_RUN_ID)
        self._replies: dict[str, Message] = {}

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
        replies = {uuid.uuid4().hex: reply for reply in self.send_and_receive(messages)}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]


class LocalGrid(SynchronousGrid):
    """Calls each node's ClientApp directly. A client's exception is the run's exception."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        super().__init__()
        # Flower's own runtimes set these private ids, without which no Message can be made.
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = (
            1,
            _RUN_ID,
            SUPERLINK_NODE_ID,
        )
        self._app = app
        self._contexts = {
            address: Context(_RUN_ID, address, {"partition-id": node}, RecordDict(), {})
            for node, address in enumerate(
                range(SUPERLINK_NODE_ID + 1, SUPERLINK_NODE_ID + 1 + nodes)
            )
        }

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return [
            self._app(message, self._contexts[message.metadata.dst_node_id]) for message in messages
        ]


class AdversarialGrid(SynchronousGrid):
    """Asks the honest clients first, then shows the malicious ones what they may see."""

    def __init__(self, inner: Grid, roster: Roster, *, attacked: bool, omniscient: bool) -> None:
        super().__init__()
        self._inner, self._roster, self._omniscient = inner, roster, omniscient
        self._malicious = roster.byzantine if attacked else ()
        self._present: Sequence[int] = ()
        self._polls = 0
        replies = self._ask(
            [Message(RecordDict(), address, "query.identity") for address in inner.get_node_ids()]
        )
        self.node_at = {
            r.metadata.src_node_id: int(str(r.content["identity"]["node"])) for r in replies
        }
        self._address = {node: address for address, node in self.node_at.items()}

    def open_round(self, present: Iterable[int]) -> None:
        self._present, self._polls = sorted(present), 0

    def get_node_ids(self) -> Iterable[int]:
        self._polls += 1
        if self._polls > _POLLS_BEFORE_GIVING_UP:
            raise InputError(
                f"The strategy waits for more than the {len(self._present)} clients that exist. "
                "Lower its min_train_nodes and min_available_nodes, or raise nodes."
            )
        return [self._address[node] for node in self._present]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent = {self.node_at[message.metadata.dst_node_id]: message for message in messages}
        honest = [sent[node] for node in self._roster.honest]
        replies = self._ask(honest)
        shown = RecordDict(
            dict(honest[0].content)
        )  # a copy: a round's messages share their content
        if self._malicious and self._omniscient:
            shown.update(
                {f"update {rank}": reply.content["arrays"] for rank, reply in enumerate(replies)}
            )
        # They watch from the first round, also while the server does not yet hear them.
        forged = self._ask(
            [Message(shown, self._address[node], "train") for node in self._malicious]
        )
        return self._in_node_order(
            r for r in replies + forged if self.node_at[r.metadata.src_node_id] in sent
        )

    def query_all(
        self, action: str, contents: Sequence[ConfigRecord] | None = None
    ) -> list[ConfigRecord]:
        """One `query` to each node, in node order."""
        records = contents or [ConfigRecord() for _ in self._address]
        messages = [
            Message(RecordDict({action: record}), self._address[node], f"query.{action}")
            for node, record in enumerate(records)
        ]
        return [reply.content.config_records[action] for reply in self._ask(messages)]

    def _ask(self, messages: list[Message]) -> list[Message]:
        replies = list(self._inner.send_and_receive(messages)) if messages else []
        for reply in replies:
            if reply.has_error():  # Flower would log it and carry on without that client
                raise RuntimeError(f"A client failed: {reply.error.reason}")
        return self._in_node_order(replies) if hasattr(self, "node_at") else replies

    def _in_node_order(self, replies: Iterable[Message]) -> list[Message]:
        return sorted(replies, key=lambda reply: self.node_at[reply.metadata.src_node_id])
