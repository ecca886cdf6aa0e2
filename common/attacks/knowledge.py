"""What an adversary can work out for itself: by training, and by replaying the gossip it sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from common.aggregators.defence import Defence
from common.learning.task import Task
from common.learning.training import Trainer
from common.network.wiring import Group, Wiring


class Imitator:
    """The adversary's own training. Each named job keeps its momentum between rounds."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._trainers: dict[str, Trainer] = {}
        self.momentum: dict[str, Tensor] = {}

    def estimate(self, job: str, ranks: Sequence[int], model: Tensor, round: int) -> Tensor:
        """Guesses at those nodes' updates, trained from one model on stand-in data."""
        if job not in self._trainers:
            shards = [self._task.stand_in_shards[rank] for rank in ranks]
            self._trainers[job] = self._task.trainer("estimate", shards, ranks)
        return self._train(job, model.expand(len(ranks), -1), round)

    def train_on_pooled(self, job: str, round: int, models: Tensor, **how: Any) -> Tensor:
        """Every receiver's model, in both settings, gets the same batches."""
        job = f"{job} of {len(models)}"
        if job not in self._trainers:
            shards, streams = [self._task.pooled] * len(models), [0] * len(models)
            self._trainers[job] = self._task.trainer("poison", shards, streams)
        return self._train(job, models, round, **how)

    def _train(self, job: str, models: Tensor, round: int, **how: Any) -> Tensor:
        if job not in self.momentum:
            self.momentum[job] = self._trainers[job].zero_momentum()
        return self._trainers[job].train(models, self.momentum[job], round, **how)


class GossipBeliefs:
    """Every node's start and update as a local adversary believes them to be."""

    def __init__(self, task: Task, wiring: Wiring, imitator: Imitator, defence: Defence) -> None:
        self._imitator, self._defence, self._layout = imitator, defence, task.model.layout
        self._initial = task.model.initial.expand(len(task.shards), -1)
        self._unseen = sorted(set(range(len(task.shards))) - set(wiring.exposed))
        self._unseen_rows = torch.tensor(self._unseen, dtype=torch.long, device=wiring.device)
        self.seen = torch.tensor(wiring.exposed, device=wiring.device)
        """The ranks of its neighbours."""
        self.state: dict[str, Any] = {"defence": defence.state}

    def observe(self, round: int, seen: Tensor) -> tuple[Tensor, Tensor]:
        """Starts and updates, from nothing but the neighbours' updates."""
        starts = self.state.get("starts", self._initial)
        if not self._unseen:
            return starts, seen
        latest = self.state.get("latest", self._initial[:1])
        self.state["latest"] = seen.mean(0, keepdim=True)
        guesses = self._imitator.estimate("unseen", self._unseen, latest, round)
        updates = seen.new_empty(starts.shape).index_copy_(0, self.seen, seen)
        updates.index_copy_(0, self._unseen_rows, guesses)
        return starts.index_copy(0, self._unseen_rows, latest.expand_as(guesses)), updates

    def replay(
        self,
        wiring: Wiring,
        starts: Tensor,
        updates: Tensor,
        forged: Mapping[Group, Tensor],
        round: int,
    ) -> None:
        """Nobody sends their model before training, so it works out the next round's."""
        buffer = with_room(updates, wiring)
        models, _ = self._defence.exchange(wiring, buffer, starts, forged, round)
        self.state["starts"] = self._layout.with_valid_variances(models, starts)


def with_room(updates: Tensor, wiring: Wiring) -> Tensor:
    """The updates, followed by a row for each forged message."""
    return torch.cat([updates, updates.new_empty(len(wiring.exposed), updates.shape[1])])
