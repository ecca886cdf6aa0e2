"""Federated rounds: a Flower strategy sends the global model down, and aggregates the replies."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from common.aggregators.defence import Aggregate
from common.compute.process import attribute_set
from common.network.messages import Messages
from common.run.simulation import Simulation
from common.run.state import State
from fl.clients import Clients, Runtime, joined
from fl.flower_strategies import FlowerStrategy
from fl.grid import AdversarialGrid, model_in, play_round, reply_with, task_identity_kept
from fl.records import to_record, to_rows


@dataclass(frozen=True)
class Federation(Simulation):
    claims: np.ndarray
    """The number of examples that each client reports."""
    runtime: Runtime
    server_optimizer: FlowerStrategy | None = None
    """It takes the rule's aggregate for the reply of a single client."""

    def _train_and_aggregate(self, state: State) -> list[Aggregate]:
        round, groups = state.round, self.schedule[state.round].wiring.groups
        grid, start = self._grid(state), joined([track.values[0] for track in state.tracks])
        keep = not groups or self.defence.is_short(groups[0])
        if isinstance(self.defence.rule, FlowerStrategy):
            heard = (0, 0) if keep else (groups[0].n, self.defence.tolerance(groups[0]))
            result = self.defence.rule.play(state.tracks[0].defence, grid, round, start, *heard)
            accepted = None
        else:
            strategy = _SharedStrategy(self, state)
            result, accepted = play_round(strategy, grid, round, start, keep), strategy.accepted
        if self.schedule.network.delay:
            for track, updates in zip(state.tracks, self._updates(state, grid), strict=True):
                self.keep_in_flight(track, updates)

        model, *trackers = result.chunk(len(state.tracks))
        if self.server_optimizer and not keep:
            model = self.server_optimizer.optimize(
                state.server_optimizer, round, state.models[0], model
            )
        trackers = [state.tracks[1].values[0].lerp(it, self._share_heard(round)) for it in trackers]
        return [Aggregate(it.expand(len(state.models), -1), accepted) for it in (model, *trackers)]

    def _grid(self, state: State) -> AdversarialGrid:
        def late(node: int, age: int) -> RecordDict:
            rank = self.schedule.roster.ranks[node]
            update = joined([track.in_flight[age - 1][rank] for track in state.tracks])
            return reply_with(update, self.claims[node])

        ask = self.runtime.connect(Clients(self, state, self.claims))
        malicious_clients = None if self.task.config.adversary.server else self.adversary
        return AdversarialGrid(ask, self.schedule[state.round], late, malicious_clients)

    def _updates(self, state: State, grid: AdversarialGrid) -> Sequence[Tensor]:
        """For each track, what the honest clients sent. An absent one's row is its model."""
        updates = torch.cat([track.values for track in state.tracks], 1)
        updates[list(grid.updates)] = to_rows(list(grid.updates.values()), updates.device)
        return updates.chunk(len(state.tracks), 1)

    def _share_heard(self, round: int) -> float:
        """SCAFFOLD moves its control variate only by the share of the clients that it heard."""
        schedule = self.schedule
        everyone = (schedule.full if schedule.is_attacked(round) else schedule.honest).wiring
        return float(
            everyone.weights[np.isin(everyone.senders, schedule[round].wiring.senders)].sum()
        )

    def run(self, rounds: Callable[[Simulation], None]) -> None:
        quiet = attribute_set(logging.getLogger("flwr"), "disabled", True)
        has_cycles = self.server_optimizer or isinstance(self.defence.rule, FlowerStrategy)
        collecting = _collecting_garbage() if has_cycles else contextlib.nullcontext()
        with quiet, collecting, task_identity_kept():
            self.runtime.run(lambda started: rounds(dataclasses.replace(self, runtime=started)))


class _SharedStrategy(FedAvg):
    """For one round. It aggregates as a gossip node does, with the run's own defence.

    Unlike RobustStrategy, it can count on well-formed replies.
    """

    def __init__(self, simulation: Simulation, state: State) -> None:
        super().__init__()
        self._simulation, self._state = simulation, state
        self.accepted: Tensor | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        content = RecordDict({"arrays": arrays, "config": config})
        return [Message(content, address, "train") for address in grid.get_node_ids()]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, None]:
        simulation, state = self._simulation, self._state
        wiring, results = simulation.schedule[state.round].wiring, []
        updates = to_rows([model_in(reply.content) for reply in replies], state.models.device)
        for track, rows in zip(state.tracks, updates.chunk(len(state.tracks), 1), strict=True):
            exchange = simulation.exchange_of(
                track, state.round, track.values[:1], state.models[:1]
            )
            uplink = Messages.of_replies(wiring, rows.contiguous())
            results.append(simulation.defence.aggregate(track.defence, uplink, exchange))
        self.accepted = results[0].accepted
        return to_record(joined([result.models[0] for result in results])), None


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """Flower's strategies leave cycles, which hold whole models until garbage is collected.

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
