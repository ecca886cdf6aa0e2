"""Which examples each node trains on in each step."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from common.config import Config, Train
from common.data import Split
from common.streams import stream, upload

_STEPS_PER_DRAW = 64  # a stream is slow to open, so each serves this many minibatches
_BLOCKS_KEPT = 4  # a round of many steps spans several, and each pass asks for them


class Minibatches:
    """Each node's examples for any step, drawn with replacement from its own stream."""

    def __init__(
        self,
        data: Split,
        shards: Sequence[np.ndarray],
        config: Config,
        purpose: str,
        nodes: Sequence[int] | None = None,
        batches_a_step: int = 1,
    ) -> None:
        self.data, self.purpose, self.seed = data, purpose, config.seed
        self.nodes = range(len(shards)) if nodes is None else nodes
        self._shards, self._train = shards, config.train
        self._size = config.train.batch_size * batches_a_step
        self._drawn: dict[int, Tensor] = {}

    def indices(self, step: int) -> Tensor:
        """[nodes, batch size]"""
        block, offset = divmod(step, _STEPS_PER_DRAW)
        if block not in self._drawn:
            shape = (_STEPS_PER_DRAW, self._size)
            drawn = [
                shard[stream(self.seed, self.purpose, node, block).integers(len(shard), size=shape)]
                for node, shard in zip(self.nodes, self._shards, strict=True)
            ]
            self._drawn[block] = upload(np.stack(drawn, axis=1), self.data.inputs.device)
            if len(self._drawn) > _BLOCKS_KEPT:
                del self._drawn[next(iter(self._drawn))]
        return self._drawn[block][offset]

    def epochs(self, row: int, round: int) -> Tensor:
        """[steps, batch size] shuffled passes. A pass's last batch is filled from its start."""
        shard = self._shards[row]
        rng = stream(self.seed, f"{self.purpose} epochs", self.nodes[row], round)
        shape = math.ceil(len(shard) / self._size), self._size
        passes = [
            np.resize(rng.permutation(shard), shape) for _ in range(self._train.local_epochs or 1)
        ]
        return upload(np.concatenate(passes), self.data.inputs.device)

    def steps_in_epochs(self, row: int) -> int:
        return steps_in_epochs(self._train, len(self._shards[row]))

    def examples(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.data.inputs.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        return inputs, self.data.labels.take(indices)

    def dropout_streams(self, rows: Sequence[int], step: int) -> list[np.random.Generator]:
        return [stream(self.seed, f"{self.purpose} dropout", self.nodes[row], step) for row in rows]


def steps_in_epochs(train: Train, examples: int) -> int:
    return (train.local_epochs or 1) * math.ceil(examples / train.batch_size)
