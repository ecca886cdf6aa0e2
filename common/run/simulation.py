"""A round maps one state to the next. FL and DL differ only in how the models get around."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from common.aggregators.defence import Aggregate, Defence
from common.attacks.adversary import Adversary
from common.learning.task import Task
from common.learning.training import Trainer
from common.network.channels import Channel
from common.network.exchange import Exchange
from common.network.schedule import Schedule
from common.run.state import State, Track


@dataclass(frozen=True)
class Simulation(abc.ABC):
    """The parts of a run. None of them changes as it goes: all that does is in the `State`."""

    task: Task
    schedule: Schedule
    channel: Channel
    defence: Defence
    adversary: Adversary | None
    plan_ahead: Callable[[State], None] | None = field(default=None, kw_only=True)
    """Before a round, lets the adversary choose its policy."""

    def initial_state(self) -> State:
        models, optimizer = self.task.initial_models(), self.trainer.init()
        vectors = {"model": models}
        if self.task.config.algorithm == "gradient_tracking":
            vectors["tracker"] = torch.zeros_like(models[:1]).expand_as(models)
            optimizer["last_gradient"] = torch.zeros_like(optimizer["momentum"])
        sizes = np.full(len(models), 4 * models.shape[1])
        tracks = [
            Track(name, values, sizes.copy(), adversary=Adversary.init())
            for name, values in vectors.items()
        ]
        return State(0, tracks, optimizer, np.zeros(self.schedule.roster.server + 1, np.int64))

    def play(self, state: State, *, recycle: bool = False) -> State:
        """The state after one more round. `recycle` saves a copy by using up the given one."""
        state = state if recycle else state.fork()
        if self.plan_ahead:
            self.plan_ahead(state)
        (models, accepted), *trackers = self._train_and_aggregate(state)
        models = self.task.model.layout.with_valid_variances(models, state.models)
        values = [models, *(tracker.models for tracker in trackers)]
        pairs = zip(state.tracks, values, strict=True)
        return dataclasses.replace(
            state,
            round=state.round + 1,
            tracks=[dataclasses.replace(track, values=new) for track, new in pairs],
            bytes_sent=state.bytes_sent
            + sum(self._traffic(it, state.round) for it in state.tracks),
            accepted=accepted,
        )

    def run(self, rounds: Callable[[Simulation], None]) -> None:
        """Start whatever the rounds need, and hand `rounds` the simulation to play them on."""
        rounds(self)

    def local_update(
        self,
        state: State,
        starts: Sequence[Tensor],
        trainer: Trainer,
        active: np.ndarray | None,
        out: Tensor | None = None,
    ) -> list[Tensor]:
        """For each track, what the trainer's nodes send. Rows that are not active stay."""
        if len(starts) == 1:
            updates = [trainer.train(starts[0], state.optimizer, state.round, active, out)]
        else:
            models, trackers = starts
            updates = [*trainer.track(models, trackers, state.optimizer, state.round, active, out)]
        if self.channel.stages:
            rows = np.arange(len(starts[0])) if active is None else active
            ranks = [trainer.batches.nodes[row] for row in rows.tolist()]
            for track, start, update in zip(state.tracks, starts, updates, strict=True):
                steps = update[rows] - start[rows]
                packet = self.channel.send(steps, ranks, track.channel, track.name, state.round)
                update[rows], track.message_bytes[ranks] = start[rows] + packet.steps, packet.bytes
        return updates

    def exchange_of(self, track: Track, round: int, starts: Tensor, models: Tensor) -> Exchange:
        """`models` are the receivers', from which a tracker is a step."""
        if track.name == "model":
            return Exchange(round, starts, in_flight=tuple(track.in_flight))
        share = (1 - self.task.config.train.momentum) / self.task.steps_per_round
        return Exchange(round, starts, 0, tuple(track.in_flight), models, share)

    def keep_in_flight(self, track: Track, updates: Tensor) -> None:
        track.in_flight[:] = [updates, *track.in_flight][: self.schedule.network.delay]

    @cached_property
    def trainer(self) -> Trainer:
        return self.task.honest_trainer()

    @abc.abstractmethod
    def _train_and_aggregate(self, state: State) -> list[Aggregate]:
        """Each track's next values. It may write to the state's tables and memories."""

    def _traffic(self, track: Track, round: int) -> np.ndarray:
        """The channel serves the first gossip step. Later ones, and a server, send all."""
        sent, whole = self.schedule[round].sent, 4 * self.task.model.size
        if not self.channel.stages:
            return sent * whole * self.schedule.network.gossip_steps
        honest, trains = list(self.schedule.roster.honest), self.schedule[round].trains
        largest = (track.message_bytes if trains is None else track.message_bytes[trains]).max()
        sizes = np.full(len(sent), largest)  # which is what a Byzantine message costs
        sizes[honest], sizes[-1] = track.message_bytes, whole
        return sent * (sizes + whole * (self.schedule.network.gossip_steps - 1))
