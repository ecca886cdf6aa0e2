"""What an adversary can work out for itself: by training, and by replaying the gossip it sees."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from common.aggregators.defence import Defence
from common.learning.task import Task
from common.learning.training import Trainer
from common.network.messages import Messages
from common.network.node_memory import NodeMemory
from common.network.wiring import Wiring


class Imitator:
    """The adversary's own training."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._trainers: dict[Hashable, Trainer] = {}  # for the minibatches that they have drawn

    def estimate(
        self, state: dict, ranks: Sequence[int] | None, model: Tensor, round: int
    ) -> Tensor:
        """Guesses at those nodes' updates, or at all, trained from one model on stand-in data."""
        ranks = tuple(range(len(self.task.shards)) if ranks is None else ranks)
        if ranks not in self._trainers:
            shards = [self.task.stand_in_shards[rank] for rank in ranks]
            self._trainers[ranks] = self.task.trainer("estimate", shards, ranks)
        trainer = self._trainers[ranks]
        state |= state or trainer.init()
        return trainer.train(model.expand(len(ranks), -1), state, round)

    def train_on_pooled(
        self, memory: NodeMemory, keys: Sequence[Any], round: int, models: Tensor, **how: Any
    ) -> Tensor:
        """Every model, in both settings, gets the same batches. Each key has its own momentum."""
        count = len(models)
        if count not in self._trainers:
            self._trainers[count] = self.task.trainer(
                "poison", [self.task.pooled] * count, [0] * count
            )
        trainer = self._trainers[count]
        state = {name: memory.recall(name, keys, zeros) for name, zeros in trainer.init().items()}
        updates = trainer.train(models, state, round, **how)
        for name, rows in state.items():
            memory.remember(name, keys, rows)
        return updates


class GossipBeliefs:
    """Every node's start and update as a local adversary believes them to be."""

    def __init__(self, imitator: Imitator, wiring: Wiring, defence: Defence) -> None:
        self._imitator, self._defence, self._model = imitator, defence, imitator.task.model
        self._nodes = len(wiring.roster.honest)
        self._unseen = sorted(set(range(self._nodes)) - set(wiring.exposed))
        self._unseen_rows = torch.tensor(self._unseen, dtype=torch.long, device=wiring.device)
        self.seen = torch.tensor(wiring.exposed, device=wiring.device)
        """The ranks of its neighbours."""

    def observe(self, memory: dict, round: int, real_updates: Tensor) -> tuple[Tensor, Tensor]:
        """Starts and updates, from nothing but the neighbours' updates."""
        seen, initial = real_updates[self.seen], self._model.initial.expand(self._nodes, -1)
        starts = memory.get("starts", initial)
        if not self._unseen:
            return starts, seen
        latest, memory["latest"] = memory.get("latest", initial[:1]), seen.mean(0, keepdim=True)
        optimizer = memory.setdefault("optimizer", {})
        guesses = self._imitator.estimate(optimizer, self._unseen, latest, round)
        updates = seen.new_empty(starts.shape).index_copy_(0, self.seen, seen)
        updates.index_copy_(0, self._unseen_rows, guesses)
        return starts.index_copy(0, self._unseen_rows, latest.expand_as(guesses)), updates

    def replay(self, memory: dict, round: int, starts: Tensor, messages: Messages) -> None:
        """Nobody sends their model before training, so it works out the next round's."""
        result = self._defence.aggregate(memory.setdefault("defence", {}), messages, starts, round)
        memory["starts"] = self._model.layout.with_valid_variances(result.models, starts)
