"""A forward and backward pass on rows: the plain way, which suits any module, and the fast way."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.errors import InputError
from common.learning.cpu_kernels import CpuKernels, batched_kernels
from common.learning.layers import Draw, Layers
from common.learning.layout import Layout
from common.learning.module_state import Snapshot, locate, state_of
from common.learning.objectives import OutputLoss
from common.streams import seeded_globals, upload


class Batch(NamedTuple):
    """One step's examples, for one node, or with a leading dimension for several."""

    inputs: Tensor
    labels: Tensor
    step: int
    dropout: Callable[[], list[np.random.Generator]]
    """Opens each node's stream of masks, so that the way of training changes no number."""
    loss: OutputLoss

    def mean_loss(self, outputs: Tensor) -> Tensor:
        """Summed over the nodes."""
        return self.loss(outputs.flatten(0, -2), self.labels.flatten()) / self.labels.shape[-1]


class Gradients(NamedTuple):
    parts: list[Tensor]
    """One for each trained tensor, in its shape."""
    unused: list[int]
    """The tensors that the loss does not depend on. Their parts are zero."""
    weights: Tensor
    """The rows' trained part after the pass, which may have edited it."""
    buffers: list[Tensor]
    """The rows' other tensors after the pass."""

    @classmethod
    def of(
        cls, parts: Sequence[Tensor | None], weights: Tensor, buffers: list[Tensor], layout: Layout
    ) -> Gradients:
        lead = weights.shape[:-1]
        pieces = [
            weights.new_zeros(lead + shape) if part is None else part
            for part, shape in zip(parts, layout.shapes, strict=False)
        ]
        unused = [position for position, part in enumerate(parts) if part is None]
        return cls(pieces, unused, weights, [buffer.detach() for buffer in buffers])


def outputs_in(output: Any) -> Tensor:
    """[examples, k] from a tensor, a tuple's first item or `.logits`."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor) or not output.is_floating_point():
        raise TypeError("it must return logits: a tensor, first in a tuple, or as `.logits`")
    return (output[:, None] if output.dim() == 1 else output).float()


def as_inputs(examples: Tensor) -> Tensor:
    """Integers are stored as narrow as they came, and embeddings need them wide."""
    return examples if examples.is_floating_point() else examples.long()


def precision(device: torch.device, bf16: bool) -> contextlib.AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16) if bf16 else contextlib.nullcontext()


def backpropagate(module: nn.Module, batch: Batch, drops: bool, bf16: bool = False) -> list[int]:
    """The body of a plain PyTorch loop. Returns the size of each dropout mask."""
    masks: dict[int, Tensor] = {}
    draw = _streamed(batch)

    def replayable(size: int) -> Tensor:
        # Activation checkpointing rewinds the global generator, and must meet the same mask again.
        place = int(torch.randint(2**62, ()))
        if place not in masks:
            masks[place] = draw(size)
        return masks[place]

    module.zero_grad()
    with torch.enable_grad(), Layers(replayable) if drops else contextlib.nullcontext():
        with precision(batch.inputs.device, bf16):
            outputs = outputs_in(module(as_inputs(batch.inputs)))
        loss = batch.mean_loss(outputs)
        if loss.requires_grad:  # given a tensor in place of its edge, torch would suspend `Layers`
            torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)])
    return [len(mask) for mask in masks.values()]


@dataclass
class PlainPass:
    """Loads one node's row into the module itself, and runs it as its author would."""

    module: nn.Module
    layout: Layout
    initial: Snapshot
    drops: bool
    bf16: bool = False

    def gradients(self, row: Tensor, batch: Batch) -> Gradients:
        self.load(row, batch.step)
        backpropagate(self.module, batch, self.drops, self.bf16)
        for name, counter in self.layout.counters.items():
            if counter.matters and getattr(*locate(self.module, name)) != counter.at(
                batch.step + 1
            ):
                raise InputError(
                    f"The model's '{name}' changes by another amount in step {batch.step + 1} "
                    "than before. Keep it in a floating-point buffer, which travels with the model."
                )
        return gradients_of(self.module, self.layout)

    def predict(self, row: Tensor, inputs: Tensor, step: int) -> Tensor:
        self.load(row, step)
        try:
            with precision(row.device, self.bf16):
                return evaluate(self.module, inputs)
        finally:
            self.module.train()

    def load(self, row: Tensor, step: int) -> None:
        """Leaves nothing of the node that came before."""
        self.initial.restore(self.layout.scratch)
        self.layout.set_counters(self.module, step)
        for names, values in zip(self.layout.names, self.layout.unpack(row), strict=True):
            for name in names:
                layer, attribute = locate(self.module, name)
                tensor = getattr(layer, attribute)
                if isinstance(tensor, nn.Parameter):
                    tensor.data.copy_(values)
                else:  # afresh, as an assigned buffer may be a view of anything
                    setattr(layer, attribute, values.clone())


def evaluate(module: nn.Module, inputs: Tensor) -> Tensor:
    module.eval()
    with torch.no_grad(), seeded_globals(0, "evaluation"):
        return outputs_in(module(as_inputs(inputs).clone()))  # it may edit what it is given


def gradients_of(module: nn.Module, layout: Layout) -> Gradients:
    """As a backward pass left them in the module."""
    tensors = [getattr(*locate(module, names[0])) for names in layout.names]
    trained, buffers = tensors[: layout.trained_tensors], tensors[layout.trained_tensors :]
    parts = [None if tensor.grad is None else tensor.grad.to_dense() for tensor in trained]
    weights = torch.cat([tensor.detach().flatten() for tensor in trained])
    return Gradients.of(parts, weights, buffers, layout)


class FastPass:
    """Runs a copy of the module on views of the rows. Any number of threads may call it.

    Several rows make one pass under vmap. If `tuned`, some functions get faster kernels.
    """

    def __init__(
        self, module: nn.Module, layout: Layout, mask_sizes: list[int], batches: bool, tuned: bool
    ) -> None:
        self.batches, self.tuned, self.bf16 = batches, tuned, False
        self._module, self._layout, self._mask_sizes = module, layout, mask_sizes
        self.copies: dict[int, _Copy] = {}

    @property
    def needs_the_trial_s_batch(self) -> bool:
        """vmap is handed dropout masks of the sizes that the trial saw."""
        return self.batches and bool(self._mask_sizes)

    def gradients(self, rows: Tensor, batch: Batch) -> Gradients:
        views, count = self._layout.unpack(rows), self._layout.trained_tensors
        weights = [view.requires_grad_() for view in views[:count]]
        # The pass updates buffers in place, which under vmap works only on contiguous ones.
        buffers = [view.clone(memory_format=torch.contiguous_format) for view in views[count:]]
        with torch.enable_grad():
            outputs, *buffers = self._forward(weights + buffers, batch.inputs, batch.step, batch)
            values = torch.autograd.grad(batch.mean_loss(outputs), weights, allow_unused=True)
        trained = rows[..., : self._layout.trained_size] if buffers else rows
        return Gradients.of(values, trained, buffers, self._layout)

    def predict(self, rows: Tensor, inputs: Tensor, step: int) -> Tensor:
        with torch.no_grad():
            return self._forward(self._layout.unpack(rows), inputs, step)[0]

    def _forward(
        self, tensors: list[Tensor], inputs: Tensor, step: int, training: Batch | None = None
    ) -> tuple[Tensor, ...]:
        """The outputs, and in training the buffers."""
        batched = tensors[0].dim() > len(self._layout.shapes[0])
        kernels = (batched_kernels if batched else CpuKernels()) if self.tuned else None
        own = self._copy_for_this_thread()
        if own.module.training != (training is not None):
            own.module.train(training is not None)
        self._layout.set_counters(own.module, step)

        masks: Sequence[Tensor] = ()
        draw = _streamed(training) if training and self._mask_sizes else None
        if draw and batched:  # vmap must be handed them
            masks = draw(sum(self._mask_sizes)).view(len(inputs), -1).split(self._mask_sizes, 1)

        def call(inputs: Tensor, tensors: list[Tensor], masks: Sequence[Tensor]) -> tuple:
            own.bind(tensors)
            handed = iter(masks)
            source = (lambda size: next(handed)) if masks else draw
            with Layers(source, kernels) if source or kernels else contextlib.nullcontext():
                outputs = outputs_in(own.module(inputs))
            return outputs, *(own.buffers() if training else ())

        with precision(inputs.device, self.bf16):
            return (torch.vmap(call) if batched else call)(as_inputs(inputs), tensors, masks)

    def _copy_for_this_thread(self) -> _Copy:
        thread = threading.get_ident()
        if thread not in self.copies:
            self.copies[thread] = _Copy(self._module, self._layout)
        return self.copies[thread]


class _Copy:
    """A module whose row is bound anew for each pass. It shares the constant tensors."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        shared = {
            id(value): value
            for name, value in state_of(module).items()
            if isinstance(value, Tensor) and name not in layout.counters
        }
        self.module = copy.deepcopy(module, shared)
        self._slots = [[self._slot(name) for name in names] for names in layout.names]
        self._first_buffer = layout.trained_tensors

    def bind(self, tensors: Sequence[Tensor]) -> None:
        for slots, tensor in zip(self._slots, tensors, strict=True):
            for table, key in slots:
                table[key] = tensor

    def buffers(self) -> list[Tensor]:
        """Read back, as the module may have assigned to them."""
        return [table[key] for (table, key), *_ in self._slots[self._first_buffer :]]

    def _slot(self, name: str) -> tuple[dict[str, Tensor], str]:
        layer, key = locate(self.module, name)
        return layer._parameters if key in layer._parameters else layer._buffers, key


def _streamed(batch: Batch) -> Draw:
    """Each node's next numbers, end to end."""
    streams = functools.cache(batch.dropout)

    def draw(size: int) -> Tensor:
        noise = [stream.random(size, dtype=np.float32) for stream in streams()]
        return upload(np.concatenate(noise), batch.inputs.device)

    return draw
