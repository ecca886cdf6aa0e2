"""What the honest and the malicious clients do in one round, and where they run."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from flwr.app import Array, Message, RecordDict
from torch import Tensor

from common.compute.tables import new_table
from common.run.simulation import Simulation
from common.run.state import State
from fl.grid import Ask, LocalGrid, client_app, model_in, node_at, reply_with
from fl.records import to_rows


class Clients:
    """The first one asked does the work of all its kind, in one pass, on the round's state."""

    def __init__(
        self,
        simulation: Simulation,
        state: State,
        claims: np.ndarray,
        ranks: Sequence[int] | None = None,
    ) -> None:
        """With `ranks`, the state holds the rows of those honest nodes alone."""
        self.state, self.roster = state, simulation.schedule.roster
        self._simulation, self._claims, self._ranks = simulation, claims, ranks
        self._received: dict[int, RecordDict] = {}
        self._sent: dict[int, Tensor] = {}
        self._spare: Tensor | None = None

    def receive(self, contents: Mapping[int, RecordDict]) -> None:
        self._received |= contents

    def reply(self, node: int, content: RecordDict) -> RecordDict:
        if node not in self._sent:
            self._received[node] = content
            self._sent |= self._train() if node in self.roster.ranks else self._forge(content)
        return reply_with(self._sent[node], self._claims[node])

    def _train(self) -> dict[int, Tensor]:
        simulation, state, ranks = self._simulation, self.state, self.roster.ranks
        trainer = simulation.task.honest_trainer(self._ranks) if self._ranks else simulation.trainer
        active = None if self._ranks else simulation.schedule[state.round].trains
        some = next(iter(self._received.values()))
        contents = [
            self._received.get(self.roster.honest[rank], some) for rank in trainer.batches.nodes
        ]
        distinct = [some] if all(content is some for content in contents) else contents
        rows = self._rows([model_in(content) for content in distinct])
        starts = rows.expand(len(contents), -1).chunk(len(state.tracks), dim=1)
        # With rows to spare for the adversary, the server finds all replies in one table.
        table = new_table(len(contents) + len(self.roster.byzantine), like=starts[0])
        out, self._spare = table[: len(contents)], table[len(contents) :]
        updates = joined(simulation.local_update(state, starts, trainer, active, out)).unbind()
        return {node: updates[0 if self._ranks else ranks[node]] for node in self._received}

    def _forge(self, content: RecordDict) -> dict[int, Tensor]:
        """All compute the same messages from the same view, and so collude without talking."""
        simulation, state, count = self._simulation, self.state, len(self.state.tracks)
        assert simulation.adversary is not None
        model = model_in(content)
        start = self._rows([model])
        updates: Sequence[Tensor | None] = [None] * count
        if simulation.adversary.omniscient:
            sent: Any = content["updates"]
            shown = [sent.get(str(rank), model) for rank in range(len(self.roster.honest))]
            updates = self._rows(shown).chunk(count, 1)
        senders, starts = simulation.schedule[state.round].wiring.senders, start.chunk(count, 1)
        messages = {node: [each[0] for each in starts] for node in self.roster.byzantine}
        for position, track in enumerate(state.tracks):
            exchange = simulation.exchange_of(track, state.round, starts[position], starts[0])
            forged = simulation.adversary.forge(track.adversary, exchange, updates[position])
            for links, vectors in forged:
                for row, vector in zip(links, vectors, strict=True):
                    for node in senders[row].tolist():
                        messages[node][position] = vector
        if self._spare is None or count > 1:
            return {node: joined(vectors) for node, vectors in messages.items()}
        placed = zip(messages.items(), self._spare, strict=True)
        return {node: row.copy_(vector) for (node, (vector,)), row in placed}

    def _rows(self, arrays: Sequence[Array]) -> Tensor:
        return to_rows(arrays, self._simulation.task.model.device)


def joined(vectors: Sequence[Tensor]) -> Tensor:
    """A model and its tracker travel as one array."""
    return vectors[0] if len(vectors) == 1 else torch.cat(list(vectors), -1)


class Runtime(Protocol):
    def run(self, rounds: Callable[[Runtime], None]) -> None:
        """Start the nodes, and hand `rounds` the runtime that reaches them."""

    def connect(self, clients: Clients) -> Ask:
        """For one round."""


class LocalRuntime:
    def __init__(self) -> None:
        self._grid: LocalGrid | None = None

    def run(self, rounds: Callable[[Runtime], None]) -> None:
        rounds(LocalRuntime())

    def connect(self, clients: Clients) -> Ask:
        self._clients = weakref.proxy(clients)  # or a cycle would hold the last round's models
        if self._grid is None:
            app = client_app(lambda node, content: self._clients.reply(node, content))
            self._grid = LocalGrid(app, len(clients.roster.names))
        grid = self._grid

        def ask(messages: list[Message]) -> list[Message]:
            clients.receive({node_at(it.metadata.dst_node_id): it.content for it in messages})
            return grid.send_and_receive(messages)

        return ask
