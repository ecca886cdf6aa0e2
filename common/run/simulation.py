"""A round maps one state to the next. FL and DL differ only in how the models get around."""

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from common.aggregators.defence import Aggregate, Defence
from common.attacks.adversary import Adversary
from common.learning.task import Task
from common.learning.training import Trainer
from common.network.channels import Channel
from common.network.schedule import Schedule
from common.run.state import State


@dataclass(frozen=True)
class Simulation(abc.ABC):
    """The parts of a run. None of them changes as it goes: all that does is in the `State`."""

    task: Task
    schedule: Schedule
    channel: Channel
    defence: Defence
    adversary: Adversary | None

    def initial_state(self) -> State:
        models = self.task.initial_models()
        return State(
            round=0,
            models=models,
            bytes_sent=np.zeros(self.schedule.roster.server + 1, np.int64),
            optimizer=self.trainer.init(),
            channel=self.channel.init(models),
            adversary=self.adversary.init() if self.adversary else {},
        )

    def play(self, state: State, *, recycle: bool = False) -> State:
        """The state after one more round. `recycle` saves a copy by using up the given one."""
        state = state if recycle else state.fork()
        models, accepted = self._train_and_aggregate(state)
        sent = self.schedule[state.round].sent * self.channel.message_bytes(self.task.model.size)
        return dataclasses.replace(
            state,
            round=state.round + 1,
            models=self.task.model.layout.with_valid_variances(models, state.models),
            bytes_sent=state.bytes_sent + sent,
            accepted=accepted,
        )

    def run(self, rounds: Callable[["Simulation"], None]) -> None:
        """Start whatever the rounds need, and hand `rounds` the simulation to play them on."""
        rounds(self)

    @cached_property
    def trainer(self) -> Trainer:
        return self.task.honest_trainer()

    @abc.abstractmethod
    def _train_and_aggregate(self, state: State) -> Aggregate:
        """Each honest node's new model. It may write to the state's tables and memories."""
