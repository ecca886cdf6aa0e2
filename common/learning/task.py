"""The learning problem of a run: data, shards and model. It is the same in FL and DL."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from common.config import Config
from common.data import Dataset
from common.learning.flat import FlatModel
from common.learning.training import Minibatches, Trainer
from common.streams import stratified, stream

ROOT_SET_SIZE = 100


class Task:
    def __init__(
        self, config: Config, data: Dataset, model: FlatModel, shards: Sequence[np.ndarray]
    ) -> None:
        self.config, self.data, self.model, self.shards = config, data, model, shards

    def trainer(
        self, purpose: str, shards: Sequence[np.ndarray], nodes: Sequence[int] | None = None
    ) -> Trainer:
        batches = Minibatches(self.data.train, shards, self.config, purpose, nodes)
        return Trainer(self.model, batches, self.config)

    def honest_trainer(self, ranks: Sequence[int] | None = None) -> Trainer:
        shards = self.shards if ranks is None else [self.shards[rank] for rank in ranks]
        return self.trainer("minibatch", shards, ranks)

    @cached_property
    def pooled(self) -> np.ndarray:
        return np.arange(len(self.data.train))

    @cached_property
    def stand_in_shards(self) -> list[np.ndarray]:
        """What a local adversary trains on in place of each node's data: a sample of equal size."""
        return [
            stream(self.config.seed, "stand-in", rank).choice(
                self.pooled, len(shard), replace=False
            )
            for rank, shard in enumerate(self.shards)
        ]

    def root_set(self, purpose: str) -> np.ndarray:
        labels = self.data.train.labels.cpu().numpy()
        return stratified(labels, ROOT_SET_SIZE, stream(self.config.seed, purpose))


class OwnData:
    """What rules such as Zeno and FLTrust may ask of the receivers' own training data."""

    def __init__(self, task: Task, server: bool, guessed: bool = False) -> None:
        """`guessed` gives the version of a local adversary, who has only samples like that data."""
        purpose = "guessed own data" if guessed else "own data"
        shards = task.stand_in_shards if guessed else task.shards
        self._trainer = task.trainer(purpose, [task.root_set(purpose)] if server else shards)
        self._steps = task.config.train.local_steps

    def learning_rate(self, round: int) -> float:
        return self._trainer.learning_rate(round)

    def losses(self, round: int, ids: Sequence[int], models: Tensor) -> Tensor:
        """[r, k] of [r, k, d] models, on one minibatch a receiver and round."""
        batches = self._trainer.batches
        indices = batches.indices(round * self._steps)[list(ids)]
        inputs, labels = batches.examples(indices.repeat_interleave(models.shape[1], dim=0))
        logits = self._trainer.model.predict(
            models.flatten(0, 1), inputs, (round + 1) * self._steps
        )
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view(*models.shape[:2], -1).mean(2).double().nan_to_num(torch.inf, torch.inf)

    def root_update(self, round: int, start: Tensor, state: dict[str, Tensor]) -> Tensor:
        """The server's own update. Its momentum is kept in `state`."""
        if "momentum" not in state:
            state["momentum"] = self._trainer.zero_momentum()
        return self._trainer.train(start, state["momentum"], round)
