"""Local training of every node's row, the same for honest nodes, servers and adversaries."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from common.compute.hardware import on_all_cores
from common.config import Config
from common.data import Split
from common.learning.flat import FlatModel
from common.learning.objectives import Loss
from common.learning.optimizers import OptimizerState, learning_rate, optimizer_of
from common.learning.passes import Batch, Gradients
from common.streams import seeded_globals, stream, upload

_STEPS_PER_DRAW = 64  # a stream is slow to open, so each serves this many minibatches
_CACHED_FLOATS = 2**21  # a batched pass on the CPU takes as many nodes as fit in this


class Minibatches:
    """Each node's examples for any step, drawn with replacement from its own stream."""

    def __init__(
        self,
        data: Split,
        shards: Sequence[np.ndarray],
        config: Config,
        purpose: str,
        nodes: Sequence[int] | None = None,
    ) -> None:
        self.data, self.purpose, self.seed = data, purpose, config.seed
        self.nodes = range(len(shards)) if nodes is None else nodes
        self._shards, self._size = shards, config.train.batch_size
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
            self._drawn = {block: upload(np.stack(drawn, axis=1), self.data.inputs.device)}
        return self._drawn[block][offset]

    def examples(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.data.inputs.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        return inputs, self.data.labels.take(indices)

    def dropout_streams(self, rows: int | slice, step: int) -> list[np.random.Generator]:
        nodes = self.nodes[rows] if isinstance(rows, slice) else [self.nodes[rows]]
        return [stream(self.seed, f"{self.purpose} dropout", node, step) for node in nodes]


Poison = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a copy of a batch's inputs and labels to those to train on."""


class Trainer:
    """The local update of several nodes at once: `init` gives their state, and `train` a round."""

    def __init__(self, model: FlatModel, batches: Minibatches, config: Config) -> None:
        self.model, self.batches, self.optimizer = model, batches, optimizer_of(config.train)
        self._config = config
        self._passes = self._plan_passes(len(batches.nodes))

    def init(self) -> OptimizerState:
        weights = self.model.initial[: self.model.trained_size]
        return self.optimizer.init(weights.expand(len(self.batches.nodes), -1))

    def learning_rate(self, round: int) -> float:
        return learning_rate(self._config.train, round, self._config.rounds)

    def train(
        self,
        starts: Tensor,
        state: OptimizerState,
        round: int,
        out: Tensor | None = None,
        poison: Poison | None = None,
        loss: Loss | None = None,
        steps: int | None = None,
    ) -> Tensor:
        """Each node's model after one round of local steps. Writes the next state over the last."""
        updates = starts.new_empty(starts.shape) if out is None else out
        count = steps or self._config.train.local_steps
        indices = {s: self.batches.indices(s) for s in range(round * count, (round + 1) * count)}
        poisoned = {}
        if poison:  # before the threads start, as it may draw from a global generator
            poisoned = {
                s: _poisoned(poison, *self.batches.examples(it)) for s, it in indices.items()
            }
        rate, loss = self.learning_rate(round), self.model.loss_of_outputs(loss)

        def train_nodes(nodes: int | slice) -> None:
            # `.data` gives each view its own version counter: autograd would otherwise take
            # another thread's write to another row for a write to this one.
            source, target = starts[nodes].data, updates[nodes].data
            own_state = {name: table[nodes] for name, table in state.items()}
            for step, chosen in indices.items():
                if poison:
                    inputs, labels = (part[nodes] for part in poisoned[step])
                else:
                    inputs, labels = self.batches.examples(chosen[nodes])
                dropout = functools.partial(self.batches.dropout_streams, nodes, step)
                gradients = self.model.gradients(source, Batch(inputs, labels, step, dropout, loss))
                self._descend(gradients, own_state, rate, target)
                source = target

        if self.model.fast is None:
            for row, node in enumerate(self.batches.nodes):
                with seeded_globals(self.batches.seed, self.batches.purpose, node, round):
                    train_nodes(row)
        elif starts.is_cpu:
            on_all_cores(train_nodes, self._passes)
        else:
            for nodes in self._passes:
                train_nodes(nodes)
        return updates

    def _descend(
        self, gradients: Gradients, state: OptimizerState, rate: float, out: Tensor
    ) -> None:
        layout = self.model.layout
        if gradients.buffers:
            torch._foreach_copy_(layout.unpack(out)[layout.trained_tensors :], gradients.buffers)
            out = out[..., : layout.trained_size]
        # torch.optim leaves a parameter without a gradient wholly alone.
        pairs = [(out, gradients.weights), *((table, table) for table in state.values())]
        kept = [
            (layout.unpack(target)[position], layout.unpack(source)[position].clone())
            for target, source in pairs
            for position in gradients.unused
        ]
        self.optimizer.step(gradients.weights, gradients.values, state, rate, out)
        for target, values in kept:
            target.copy_(values)

    def _plan_passes(self, nodes: int) -> Sequence[int | slice]:
        """The nodes of each forward and backward pass."""
        model = self.model
        if not model.batches or nodes == 1:
            return range(nodes)
        passes = 1
        if model.device.type == "cpu":
            passes = math.ceil(nodes * (model.activations + 4 * model.size) / _CACHED_FLOATS)
        width = math.ceil(nodes / passes)
        return [slice(first, first + width) for first in range(0, nodes, width)]


def _poisoned(poison: Poison, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """It is shown one node's batch at a time, however many share the pass."""
    poisoned_inputs, poisoned_labels = zip(*map(poison, inputs, labels), strict=True)
    return torch.stack(poisoned_inputs), torch.stack(poisoned_labels)
