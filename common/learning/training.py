"""Local training: SGD on every node's row, the same for honest nodes, servers and adversaries."""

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
from common.learning.passes import Batch, Gradients, Loss, cross_entropy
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
    def __init__(self, model: FlatModel, batches: Minibatches, config: Config) -> None:
        self.model, self.batches = model, batches
        self._settings, self._rounds = config.train, config.rounds
        self._passes = self._plan_passes(len(batches.nodes))

    def zero_momentum(self) -> Tensor:
        return self.model.initial.new_zeros(len(self.batches.nodes), self.model.trained_size)

    def train(
        self,
        start: Tensor,
        momentum: Tensor,
        round: int,
        out: Tensor | None = None,
        poison: Poison | None = None,
        loss: Loss = cross_entropy,
        steps: int | None = None,
    ) -> Tensor:
        """Each node's model after one round of local steps. Updates `momentum` in place."""
        updates = start.new_empty(start.shape) if out is None else out
        count = steps or self._settings.local_steps
        numbers = range(round * count, (round + 1) * count)
        indices = [self.batches.indices(step) for step in numbers]
        # Before the threads start, as the user's poison may draw from a global generator.
        poisoned = poison and [_poisoned(poison, *self.batches.examples(each)) for each in indices]
        rate = self.learning_rate(round)

        def train_nodes(nodes: int | slice) -> None:
            # `.data` gives each view its own version counter: autograd would otherwise take
            # another thread's write to another row for a write to this one.
            source, target = start[nodes].data, updates[nodes].data
            for step, chosen in zip(numbers, indices, strict=True):
                if poisoned:
                    inputs, labels = (part[nodes] for part in poisoned[step - numbers.start])
                else:
                    inputs, labels = self.batches.examples(chosen[nodes])
                dropout = functools.partial(self.batches.dropout_streams, nodes, step)
                gradients = self.model.gradients(source, Batch(inputs, labels, step, dropout, loss))
                self._descend(gradients, momentum[nodes], rate, target)
                source = target

        if self.model.fast is None:
            for row, node in enumerate(self.batches.nodes):
                with seeded_globals(self.batches.seed, self.batches.purpose, node, round):
                    train_nodes(row)
        elif start.is_cpu:
            on_all_cores(train_nodes, self._passes)
        else:
            for nodes in self._passes:
                train_nodes(nodes)
        return updates

    def learning_rate(self, round: int) -> float:
        progress = round / self._rounds
        factors = {
            "constant": 1.0,
            "inverse_sqrt": 1 / math.sqrt(round + 1),
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "step": 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
        }
        return self._settings.lr * factors[self._settings.schedule]

    def _descend(self, gradients: Gradients, momentum: Tensor, rate: float, out: Tensor) -> None:
        """torch.optim.SGD's step. Momentum is kept times (1 - m), so that one lerp updates it."""
        layout, settings, weights = self.model.layout, self._settings, gradients.weights
        if gradients.buffers:
            torch._foreach_copy_(layout.unpack(out)[layout.trained_tensors :], gradients.buffers)
            out = out[..., : layout.trained_size]
        share, decay = 1 - settings.momentum, settings.weight_decay
        averages = layout.unpack(momentum)
        given = [gradient for gradient in gradients.values if gradient is not None]
        if len(given) == len(averages):
            torch._foreach_lerp_(averages, given, share)
            if decay:
                momentum.add_(weights, alpha=share * decay)
            torch.add(weights, momentum, alpha=-rate / share, out=out)
            return
        out.copy_(weights)  # torch leaves a parameter without a gradient wholly alone
        for weight, average, gradient in zip(
            layout.unpack(out), averages, gradients.values, strict=True
        ):
            if gradient is not None:
                average.lerp_(gradient.add(weight, alpha=decay), share)
                weight.add_(average, alpha=-rate / share)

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
