"""What an adversary can work out for itself: by training, and by replaying the gossip it sees."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.aggregators.defence import Defence
from common.learning.task import Task
from common.learning.training import Trainer
from common.network.exchange import Exchange
from common.network.messages import Messages
from common.network.node_memory import NodeMemory
from common.network.schedule import Round
from common.streams import upload


class Imitator:
    """The adversary's own training."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._trainers: dict[Hashable, Trainer] = {}  # for the minibatches that they have drawn

    def estimate(
        self, optimizer: dict, ranks: np.ndarray | None, model: Tensor, exchange: Exchange
    ) -> Tensor:
        """A guess at those nodes' updates, or at all, trained from one model on stand-in data."""
        if "estimate" not in self._trainers:
            self._trainers["estimate"] = self.task.trainer("estimate", self.task.stand_in_shards)
        trainer = self._trainers["estimate"]
        optimizer |= optimizer or trainer.init()
        starts = model.expand(len(self.task.shards), -1)
        return exchange.imitate(
            lambda it: trainer.train(it, optimizer, exchange.round, ranks), starts
        )

    def train_on_pooled(
        self,
        memory: NodeMemory,
        keys: Sequence[Any],
        exchange: Exchange,
        models: Tensor,
        streams: Sequence[int] | None = None,
        batches: int = 1,
        **how: Any,
    ) -> Tensor:
        """Each key has its own momentum. Models with the same stream get the same batches."""
        streams = tuple(streams or [0] * len(models))
        if (streams, batches) not in self._trainers:
            if len(self._trainers) > 64:  # the receivers can change in every round
                self._trainers.clear()
            self._trainers[streams, batches] = self.task.trainer(
                "poison", [self.task.pooled] * len(streams), streams, batches
            )
        trainer = self._trainers[streams, batches]
        state = {name: memory.recall(name, keys, zeros) for name, zeros in trainer.init().items()}
        updates = exchange.imitate(
            lambda it: trainer.train(it, state, exchange.round, **how), models
        )
        for name, rows in state.items():
            memory.remember(name, keys, rows)
        return updates


@dataclass(frozen=True)
class GossipBeliefs:
    """Every node's start and update as a local adversary believes them to be."""

    imitator: Imitator
    defence: Defence

    def observe(
        self, memory: dict, exchange: Exchange, round: Round, real_updates: Tensor
    ) -> tuple[Exchange, Tensor]:
        """The exchange and its updates, from nothing but the updates that it overhears."""
        seen = upload(round.overheard, real_updates.device)
        heard, initial = real_updates[seen], self.imitator.task.model.initial[None]
        initial = initial if exchange.models is None else torch.zeros_like(initial)
        believed = dataclasses.replace(exchange, in_flight=())
        starts = results = memory.get("results", initial.expand_as(real_updates))
        updates = results.index_copy(0, seen, heard)
        if exchange.number:
            return dataclasses.replace(believed, starts=memory["starts"]), updates

        trains = np.arange(len(updates)) if round.trains is None else round.trains
        unseen, latest = np.setdiff1d(trains, round.overheard), memory.get("latest", initial)
        if len(unseen):
            guesses = self.imitator.estimate(
                memory.setdefault("optimizer", {}), unseen, latest, believed
            )
            rows = upload(unseen, updates.device)
            updates.index_copy_(0, rows, guesses[rows])
            starts = results.index_copy(0, rows, latest.expand(len(rows), -1))
        memory["starts"] = starts
        memory["latest"] = heard.mean(0, keepdim=True) if len(seen) else latest
        return dataclasses.replace(believed, starts=starts), updates

    def replay(self, memory: dict, exchange: Exchange, messages: Messages) -> None:
        """Nobody sends their model before training, so it works out the next round's."""
        results, _ = self.defence.aggregate(memory.setdefault("defence", {}), messages, exchange)
        if exchange.models is None:
            results = self.imitator.task.model.layout.with_valid_variances(results, exchange.starts)
        memory["results"] = results
