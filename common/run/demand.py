"""Roughly what a run asks of a machine, from its sizes alone."""

import math
from typing import NamedTuple, Self

from common.run.lookahead import MEMORY_FACTOR
from common.run.simulation import Simulation

_SECONDS_OF_PYTHON = 5e-4  # in any round
_TRAINED_A_SECOND, _MIXED_A_SECOND = 1e10, 5e10  # multiply-adds of a forward pass, and of a mean
_SECONDS_FOR_A_THREAD = 5e-3  # of a round's work, below which one more gains little
_PLANNING = 8  # times the cost of a plain run


class Demand(NamedTuple):
    """The default is for a run that will fail at once."""

    seconds: float = _SECONDS_OF_PYTHON
    """On one core."""
    bytes: float = 0
    threads: int = 1
    """The most that share one operation. That affects rounding, so it is the same in a sweep."""

    @classmethod
    def of(cls, simulation: Simulation) -> Self:
        task, links = simulation.task, len(simulation.schedule.full.wiring.senders)
        nodes, model = len(task.shards), task.model
        examples = nodes * task.steps_per_round * task.config.train.batch_size
        round = examples * model.multiply_adds_per_example / _TRAINED_A_SECOND
        round += _SECONDS_OF_PYTHON + links * model.size / _MIXED_A_SECOND
        threads = math.ceil(round / _SECONDS_FOR_A_THREAD)
        if model.fast and not model.batches:  # each node trains on a thread of its own
            threads = min(threads, max(nodes, 4))
        slower, larger = (_PLANNING, MEMORY_FACTOR) if simulation.plan_ahead else (1, 1)
        return cls(slower * task.config.rounds * round, larger * task.bytes_needed, threads)
