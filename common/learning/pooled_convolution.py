"""A convolution and the max-pooling after it, with one backward pass for both.

Only a window's winner gets a gradient, so most of the usual backward arithmetic is on zeros.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

SHORTEST_ROW = 48
"""Of a filter, in floats. On shorter ones, as in a first layer, dense arithmetic is faster."""


@dataclass(frozen=True)
class Convolved:
    """A convolution's output, and what it was made from."""

    output: Tensor
    version: int
    images: Tensor
    filters: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    margins: Sequence[int]
    """Left, right, top and bottom."""
    rectified: bool = False

    @classmethod
    def of(
        cls,
        output: Tensor,
        images: Tensor,
        filters: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Self | None:
        """From the arguments of conv2d. None unless it is a plain one that is being trained."""
        is_plain = images.dim() == 4 and groups == 1 and _pair(dilation) == [1, 1]
        if not (is_plain and output.requires_grad and output.dtype == torch.float32):
            return None
        if filters.shape[1] * filters.shape[3] < SHORTEST_ROW:
            return None
        if padding == "same":
            margins = [it for size in filters.shape[:1:-1] for it in ((size - 1) // 2, size // 2)]
        else:
            rows, columns = _pair(0 if padding == "valid" else padding)
            margins = [columns, columns, rows, rows]
        return cls(output, output._version, images, filters, bias, _pair(stride), margins)

    def is_still(self, tensor: Tensor) -> bool:
        untouched = tensor._version == self.version and not tensor._backward_hooks
        return tensor is self.output and untouched

    def after_relu(self, output: Tensor) -> Self:
        return dataclasses.replace(self, output=output, version=output._version, rectified=True)

    def pooled(self, *args: Any, **kwargs: Any) -> Tensor:
        """Given the further arguments of max_pool2d."""
        images = functional.pad(self.images, self.margins) if any(self.margins) else self.images
        return _PooledConvolution.apply(images, self.filters, self.bias, self, args, kwargs)


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, filters: Tensor, _: Any, made: Convolved, args: Any, kwargs: Any
    ) -> Tensor:
        pooled, winners = functional.max_pool2d_with_indices(made.output, *args, **kwargs)
        ctx.save_for_backward(images, filters, winners, pooled > 0 if made.rectified else None)
        ctx.geometry = *made.stride, *made.output.shape[2:]
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from common.compute import compiled  # Numba is slow to import

        (images, filters, winners, passed), (gradient,) = ctx.saved_tensors, gradients
        gradient = (gradient if passed is None else gradient * passed).contiguous()
        examples, depth, height, width = images.shape
        channels, _, filter_height, filter_width = filters.shape

        # With the channels last, each row of a patch is contiguous. It is cut into whole runs,
        # which may reach past its end: there the filters are zero, and their gradient is dropped.
        row = filter_width * depth
        spare = -row % compiled.RUN
        patches = _patches(images.shape, filters.shape, compiled.RUN, *ctx.geometry)
        where = gradient.flatten(2).numpy(), winners.flatten(2).numpy(), *patches

        for_images = for_filters = for_bias = None
        if ctx.needs_input_grad[0]:
            flat = images.new_zeros(images.numel() + spare)
            compiled.add_image_gradient(flat.numpy(), _in_rows(filters, row, spare), *where)
            for_images = flat[: images.numel()].view(examples, height, width, depth).movedim(3, 1)
        if ctx.needs_input_grad[1]:
            rows = filters.new_zeros(channels, filter_height, row + spare)
            source = _in_rows(images, images.numel(), spare)
            compiled.add_filter_gradient(rows.view(-1).numpy(), source, *where)
            for_filters = rows[:, :, :row].unflatten(2, (filter_width, depth)).movedim(3, 1)
        if ctx.needs_input_grad[2]:
            for_bias = gradient.sum((0, 2, 3))
        return for_images, for_filters, for_bias, None, None, None


@functools.lru_cache(maxsize=16)
def _patches(
    images: torch.Size,
    filters: torch.Size,
    run: int,
    down: int,
    right: int,
    rows: int,
    columns: int,
) -> tuple[np.ndarray, np.ndarray]:
    """In the flat images: where each patch begins, and the offsets of a patch's runs from there."""
    (examples, depth, height, width), (*_, filter_height, filter_width) = images, filters
    pixels = np.arange(0, images.numel(), depth).reshape(examples, height, width)
    corners = pixels[:, ::down, ::right][:, :rows, :columns].reshape(examples, -1)
    offsets = np.arange(filter_height)[:, None] * width * depth
    return corners.copy(), (offsets + np.arange(0, filter_width * depth, run)).ravel()


def _in_rows(tensor: Tensor, length: int, spare: int) -> np.ndarray:
    """Flat with the channels last, and that many zeros after each row of that length."""
    rows = tensor.detach().movedim(1, 3).reshape(-1, length)
    return (functional.pad(rows, (0, spare)) if spare else rows.contiguous()).view(-1).numpy()


def _pair(value: int | Sequence[int]) -> list[int]:
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]
