"""Where each part of a module's state lives. Only what learns is in a node's row, and is sent."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.errors import InputError
from common.learning.module_state import locate

_VARIANCE = re.compile(r"(.*\.)?((running|moving)_)?var(iance)?")
_ROUNDING = 1e-6


class Counter(NamedTuple):
    """An integer that grows alike in every step, and so needs no storing."""

    first: int
    increment: int
    matters: bool
    """BatchNorm with a momentum never reads its own."""

    def at(self, step: int) -> int:
        return self.first + self.increment * step


@dataclass(frozen=True)
class Layout:
    """A row holds the trained parameters, then the buffers that training changes.

    What is named nowhere here is constant, and is held once for all nodes.
    """

    names: list[list[str]]
    """Of each tensor in a row. A tied one has several."""
    shapes: list[torch.Size]
    trained_tensors: int
    counters: dict[str, Counter]
    scratch: list[str]
    """What a pass overwrites, and the next one does not need."""

    @cached_property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def trained_size(self) -> int:
        return sum(self.sizes[: self.trained_tensors])

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """Views of the tensors in one row or many, or in their trained part."""
        count = len(self.sizes) if rows.shape[-1] == self.size else self.trained_tensors
        parts = rows.split_with_sizes(self.sizes[:count], dim=-1)
        lead = rows.shape[:-1]
        return [part.view(lead + shape) for part, shape in zip(parts, self.shapes, strict=False)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The rows, or their trained part, that would unpack into those tensors."""
        lead = parts[0].shape[: parts[0].dim() - len(self.shapes[0])]
        return torch.cat([part.reshape(*lead, -1) for part in parts], -1)

    def pack(self, state: Mapping[str, Tensor]) -> Tensor:
        """The row of a state dict."""
        for (name, *_), shape in zip(self.names, self.shapes, strict=True):
            if name not in state or state[name].shape != shape:
                raise InputError(f"it has no tensor '{name}' of shape {list(shape)}")
        return torch.cat([state[name].detach().flatten().float() for name, *_ in self.names])

    def set_counters(self, module: nn.Module, step: int) -> None:
        for name, counter in self.counters.items():
            layer, attribute = locate(module, name)
            if isinstance(value := getattr(layer, attribute), Tensor):
                value.fill_(counter.at(step))
            else:
                setattr(layer, attribute, counter.at(step))

    def with_valid_variances(self, rows: Tensor, before: Tensor) -> Tensor:
        """Where an aggregate is no variance, as a negative one is not, the last one stands."""
        if not self._variances:
            return rows
        if len(rows) > 1 and rows.stride(0) == before.stride(0) == 0:  # all hold the same model
            return self.with_valid_variances(rows[:1], before[:1]).expand_as(rows)
        rows = rows.contiguous()
        new, old = self.unpack(rows), self.unpack(before)
        for index in self._variances:
            valid = new[index].isfinite() & (new[index] > -_ROUNDING)
            new[index].copy_(new[index].clamp_min(0).where(valid, old[index]))
        return rows

    @cached_property
    def _variances(self) -> list[int]:
        buffers = range(self.trained_tensors, len(self.names))
        return [index for index in buffers if _VARIANCE.fullmatch(self.names[index][0])]
