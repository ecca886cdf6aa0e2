"""Federated rounds: a Flower strategy sends the global model down, and aggregates the replies."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from common.aggregators import Mean
from common.aggregators.defence import Aggregate
from common.compute.process import attribute_set
from common.network.messages import Messages
from common.run.simulation import Simulation
from common.run.state import State
from fl.clients import Clients, Runtime
from fl.flower_strategies import FlowerStrategy
from fl.grid import AdversarialGrid, play_round, task_identity_kept
from fl.strategy import RobustStrategy


@dataclass(frozen=True)
class Federation(Simulation):
    claims: np.ndarray
    """The number of examples that each client reports."""
    runtime: Runtime

    def _train_and_aggregate(self, state: State) -> Aggregate:
        round, model, wiring = state.round, state.models[0], self.schedule[state.round].wiring
        grid = AdversarialGrid(
            self.runtime.connect(Clients(self, state, self.claims)), wiring, self.adversary
        )
        if isinstance(self.defence.rule, FlowerStrategy):
            f = self.defence.tolerance(wiring.groups[0])
            model, accepted = self.defence.rule.play(state.defence, grid, round, model, f), None
        else:
            strategy = _SharedStrategy(self, state)
            model, accepted = play_round(strategy, grid, round, model), strategy.accepted
        return Aggregate(model.expand(len(state.models), -1), accepted)

    def run(self, rounds: Callable[[Simulation], None]) -> None:
        quiet = attribute_set(logging.getLogger("flwr"), "disabled", True)
        with quiet, _collecting_garbage(), task_identity_kept():
            self.runtime.run(lambda started: rounds(dataclasses.replace(self, runtime=started)))


class _SharedStrategy(RobustStrategy):
    """For one round. It aggregates as a gossip node does, with the run's own defence."""

    def __init__(self, simulation: Simulation, state: State) -> None:
        super().__init__(Mean(), seed=0, min_train_nodes=1, min_available_nodes=1)
        self._simulation, self._state = simulation, state
        self.accepted: Tensor | None = None

    def combine(self, round: int, start: Tensor, updates: Tensor, senders: Sequence[int]) -> Tensor:
        simulation, state = self._simulation, self._state
        uplink = Messages.of_replies(simulation.schedule[round].wiring, updates.to(state.models))
        result = simulation.defence.aggregate(state.defence, uplink, state.models[:1], round)
        self.accepted = result.accepted
        return result.models[0]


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
