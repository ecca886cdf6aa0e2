"""Local training of every node's row, the same for honest nodes, servers and adversaries."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.compute.hardware import on_all_cores
from common.config import Config
from common.learning.flat import FlatModel
from common.learning.minibatches import Minibatches
from common.learning.objectives import Loss, OutputLoss
from common.learning.optimizers import OptimizerState, learning_rate, optimizer_of
from common.learning.passes import Batch, Gradients
from common.streams import seeded_globals, upload

_CACHED_FLOATS = 2**21  # a batched pass on the CPU takes as many nodes as fit in this

Poison = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a copy of a batch's inputs and labels to those to train on."""

Projection = Callable[[Tensor, Any], Tensor]
"""From some of the models after a step, and an index of their rows, to those to go on from."""


class _Pass(NamedTuple):
    """Nodes that share each forward and backward pass."""

    rows: list[int]
    selector: Any
    """One row or a slice, which give views of a table, or else a tensor of rows."""


class Trainer:
    """The local update of several nodes at once: `init` gives their state, and `train` a round."""

    def __init__(
        self, model: FlatModel, batches: Minibatches, config: Config, steps: int | None
    ) -> None:
        """Without a number of steps, each node makes its own passes over its shard."""
        self.model, self.batches, self._config, self._steps = model, batches, config, steps
        self.optimizer = optimizer_of(config.train, model.layout)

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
        active: np.ndarray | None = None,
        out: Tensor | None = None,
        *,
        poison: Poison | None = None,
        loss: Loss | None = None,
        steps: int | None = None,
        project: Projection | None = None,
    ) -> Tensor:
        """Each node's model after one round of local steps. Writes the next state over the last.

        Rows that are not `active` stay as they are.
        """
        updates = starts.new_empty(starts.shape) if out is None else out
        passes = self._all_passes if active is None else self._passes(active.tolist())
        if active is not None:
            updates.copy_(starts)
        # Before the threads start: the batches are cached, and a poison may draw random numbers.
        jobs = [
            (each, self._examples(each, round, steps or self._steps, poison)) for each in passes
        ]
        output_loss = OutputLoss(self.model.objective, loss)

        def work(job: tuple[_Pass, list]) -> None:
            self._train_pass(*job, starts, state, updates, round, output_loss, project)

        if self.model.fast is None:
            for job in jobs:
                node = self.batches.nodes[job[0].rows[0]]
                with seeded_globals(self.batches.seed, self.batches.purpose, node, round):
                    work(job)
        elif starts.is_cpu:
            on_all_cores(work, jobs)
        else:
            for job in jobs:
                work(job)
        return updates

    def track(
        self,
        starts: Tensor,
        trackers: Tensor,
        state: OptimizerState,
        round: int,
        active: np.ndarray | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The updates under gradient tracking, and the trackers to send with them.

        A tracker y estimates the mean gradient of all nodes, and is held as the step -lr y. Each
        gradient g becomes g + y - c, where c is the node's mean gradient of its last round. The
        node then sends y - c + this round's mean gradient.
        """
        size, rate, last = self.model.trained_size, self._config.train.lr, state["last_gradient"]
        before = last.clone()
        correction = torch.add(last.neg(), trackers[:, :size], alpha=-1 / rate)
        updates = self.train(starts, state | {"correction": correction}, round, active, out)
        sent = trackers.clone(memory_format=torch.contiguous_format)
        sent[:, :size].add_(last - before, alpha=-rate)
        return updates, sent

    def _train_pass(
        self,
        nodes: _Pass,
        examples: list[Callable[[], tuple[Tensor, Tensor]]],
        starts: Tensor,
        state: OptimizerState,
        updates: Tensor,
        round: int,
        loss: OutputLoss,
        project: Projection | None,
    ) -> None:
        # `.data` gives each view its own version counter: autograd would otherwise take another
        # thread's write to another row for a write to this one.
        start, target = starts[nodes.selector].data, updates[nodes.selector].data
        tables = {name: table[nodes.selector] for name, table in state.items()}
        own, layout = dict(tables), self.model.layout
        correction, mean_gradient = own.pop("correction", None), own.pop("last_gradient", None)
        rate, proximal, source = self.learning_rate(round), self._config.train.proximal, start
        for number, fetch in enumerate(examples):
            step = round * len(examples) + number
            dropout = functools.partial(self.batches.dropout_streams, nodes.rows, step)
            gradients = self.model.gradients(source, Batch(*fetch(), step, dropout, loss))
            if correction is not None and mean_gradient is not None:
                values = layout.join(gradients.parts)
                mean_gradient.lerp_(values, 1 / (number + 1))
                gradients = gradients._replace(parts=layout.unpack(values.add_(correction)))
            if proximal:
                drift = gradients.weights - start[..., : layout.trained_size]
                values = layout.join(gradients.parts).add_(drift, alpha=proximal)
                gradients = gradients._replace(parts=layout.unpack(values))
            self._descend(gradients, own, rate, target)
            if project:
                target.copy_(project(target, nodes.selector))
            source = target
        if isinstance(nodes.selector, Tensor):  # which gave copies
            updates[nodes.selector] = target
            for name, rows in tables.items():
                state[name][nodes.selector] = rows

    def _descend(
        self, gradients: Gradients, state: OptimizerState, rate: float, out: Tensor
    ) -> None:
        layout = self.model.layout
        if gradients.buffers:
            torch._foreach_copy_(layout.unpack(out)[layout.trained_tensors :], gradients.buffers)
            out = out[..., : layout.trained_size]

        def part(table: Tensor, position: int) -> Tensor:
            """A table has an entry for each number, or for each tensor."""
            by_number = table.shape == out.shape
            return layout.unpack(table)[position] if by_number else table[..., position]

        # torch.optim leaves a parameter without a gradient wholly alone.
        pairs = [(out, gradients.weights), *((table, table) for table in state.values())]
        kept = [
            (part(new, it), part(old, it).clone()) for new, old in pairs for it in gradients.unused
        ]
        self.optimizer.step(gradients.weights, gradients.parts, state, rate, out)
        for target, values in kept:
            target.copy_(values)

    def _examples(
        self, nodes: _Pass, round: int, steps: int | None, poison: Poison | None
    ) -> list[Callable[[], tuple[Tensor, Tensor]]]:
        """For each step, a function that gives its inputs and labels."""
        batches = self.batches
        if steps is not None:
            numbers = range(round * steps, (round + 1) * steps)
            indices: Iterable[Tensor] = [batches.indices(step)[nodes.selector] for step in numbers]
        elif isinstance(nodes.selector, int):
            indices = batches.epochs(nodes.selector, round)
        else:
            indices = torch.stack([batches.epochs(row, round) for row in nodes.rows], 1)
        if poison is None:
            return [functools.partial(batches.examples, each) for each in indices]
        poisoned = [_poisoned(poison, *batches.examples(each)) for each in indices]
        return [functools.partial(poisoned.__getitem__, step) for step in range(len(poisoned))]

    @functools.cached_property
    def _all_passes(self) -> list[_Pass]:
        return self._passes(range(len(self.batches.nodes)))

    def _passes(self, rows: Sequence[int]) -> list[_Pass]:
        model, device = self.model, self.model.device
        if not model.batches or len(self.batches.nodes) == 1:
            return [_Pass([row], row) for row in rows]
        by_steps = defaultdict(list)
        for row in rows:
            by_steps[self._steps or self.batches.steps_in_epochs(row)].append(row)
        passes = []
        for alike in by_steps.values():
            floats = len(alike) * (model.activations + 4 * model.size)
            count = math.ceil(floats / _CACHED_FLOATS) if device.type == "cpu" else 1
            width = math.ceil(len(alike) / count)
            for some in (alike[first : first + width] for first in range(0, len(alike), width)):
                in_a_row = some[-1] - some[0] == len(some) - 1
                selector = (
                    slice(some[0], some[-1] + 1) if in_a_row else upload(np.array(some), device)
                )
                passes.append(_Pass(some, selector))
        return passes


def _poisoned(poison: Poison, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """It is shown one node's batch at a time, however many share the pass."""
    if labels.dim() == 1:
        return poison(inputs, labels)
    poisoned = map(poison, inputs, labels, strict=True)
    poisoned_inputs, poisoned_labels = zip(*poisoned, strict=True)
    return torch.stack(poisoned_inputs), torch.stack(poisoned_labels)
