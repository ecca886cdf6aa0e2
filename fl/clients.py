"""What the honest and the malicious clients do in one round, and where they run."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from flwr.app import MetricRecord, RecordDict
from torch import Tensor

from common.run.simulation import Simulation
from common.run.state import State
from fl.grid import Ask, LocalGrid, client_app
from fl.records import to_record, to_rows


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
        self._updates: dict[int, Tensor] = {}
        self._forged: dict[int, Tensor] | None = None

    def reply(self, node: int, content: RecordDict) -> RecordDict:
        rank = self.roster.ranks.get(node)
        update = self._forge(content)[node] if rank is None else self._train(content)[rank]
        metrics = MetricRecord({"num-examples": int(self._claims[node])})
        return RecordDict({"arrays": to_record(update), "metrics": metrics})

    def _train(self, content: RecordDict) -> dict[int, Tensor]:
        if not self._updates:
            simulation, state = self._simulation, self.state
            trainer = (
                simulation.task.honest_trainer(self._ranks) if self._ranks else simulation.trainer
            )
            starts = self._rows([content["arrays"]]).expand(len(trainer.batches.nodes), -1)
            updates = trainer.train(starts, state.optimizer, state.round)
            updates = simulation.channel.send(starts, updates, state.channel, state.round)
            self._updates = dict(zip(trainer.batches.nodes, updates.cpu(), strict=True))
        return self._updates

    def _forge(self, content: RecordDict) -> dict[int, Tensor]:
        """All compute the same messages from the same view, and so collude without talking."""
        if self._forged is None:
            adversary, state = self._simulation.adversary, self.state
            assert adversary is not None
            start = self._rows([content["arrays"]])
            names = (f"update {rank}" for rank in range(len(self.roster.honest)))
            shown = [content[name] for name in names if name in content]
            forged = adversary.forge(
                state.adversary, state.round, start, self._rows(shown) if shown else None
            )
            senders = self._simulation.schedule[state.round].wiring.senders
            self._forged = dict.fromkeys(self.roster.byzantine, start[0]) | {
                node: vector
                for links, vectors in forged
                for row, vector in zip(links, vectors, strict=True)
                for node in senders[row].tolist()
            }
        return self._forged

    def _rows(self, records: Sequence) -> Tensor:
        return to_rows(records, self._simulation.task.model.device)


class Runtime(Protocol):
    def run(self, rounds: Callable[["Runtime"], None]) -> None:
        """Start the nodes, and hand `rounds` the runtime that reaches them."""

    def connect(self, clients: Clients) -> Ask:
        """For one round."""


class LocalRuntime:
    def run(self, rounds: Callable[[Runtime], None]) -> None:
        rounds(self)

    def connect(self, clients: Clients) -> Ask:
        return LocalGrid(client_app(clients.reply), len(clients.roster.names)).send_and_receive
