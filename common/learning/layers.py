"""Runs any module, unedited, with supplied dropout masks and the fastest CPU kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from common.compute.kernels import HAS_ONEDNN, times_transposed

# From the input's number of dimensions, how many leading ones get draws of their own.
_DROPOUTS: dict[Callable[..., Tensor], Callable[[int], int]] = {
    functional.dropout: lambda dimensions: dimensions,
    functional.dropout1d: lambda dimensions: dimensions - 1,
    functional.dropout2d: lambda dimensions: 2,
    functional.dropout3d: lambda dimensions: 1 + (dimensions == 5),
}
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_ONEDNN_PAYS_FROM = 2**22  # multiply-adds

Draw = Callable[[int], Tensor]
"""Gives that many uniform numbers for the next dropout mask."""


class Layers(TorchFunctionMode):
    """Intercepts functions rather than modules, so that `F.dropout` in a `forward` is covered.

    `tune` suits an unbatched CPU pass.
    """

    def __init__(self, draw: Draw | None = None, *, tune: bool = False) -> None:
        super().__init__()
        self._draw, self._tune = draw, tune

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._draw and func in _DROPOUTS and kwargs["training"] and 0 < kwargs["p"] < 1:
            inputs = args[0]
            drawn = _DROPOUTS[func](inputs.dim())
            shape = (*inputs.shape[:drawn], *[1] * (inputs.dim() - drawn))
            mask = (self._draw(math.prod(shape)).view(shape) >= kwargs["p"]) / (1 - kwargs["p"])
            return (inputs.mul_ if kwargs["inplace"] else inputs.mul)(mask.to(inputs.dtype))
        if self._tune and not kwargs:
            if func is torch.conv2d:
                return func(args[0], args[1].to(memory_format=torch.channels_last), *args[2:])
            if func is Tensor.view and not isinstance(args[1], torch.dtype):
                return Tensor.reshape(*args)  # a view of channels-last data would fail
            if func is functional.linear and _suits_onednn(*args[:2]):
                return _OneDnnLinear.apply(*args)
        output = func(*args, **kwargs)
        if self._tune and func is functional.max_pool2d and output.requires_grad:
            # Its backward pass is six times slower on a gradient laid out unlike its output.
            strides = output.stride()
            output.register_hook(lambda g: g.new_empty_strided(g.shape, strides).copy_(g))
        return output


class Survey(TorchFunctionMode):
    """Notes the work and the memory of one forward pass, and what a trial step could miss."""

    def __init__(self) -> None:
        super().__init__()
        self.multiply_adds = 0
        self.activations = 0
        self.convolves = False
        self.drops = False
        self.pads_embeddings = False
        """Under vmap only the first node's padding row stays untrained."""
        self.bypasses_autograd = False
        """Through `.data` it may edit its weights, also where no trial step does."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if isinstance(output, Tensor):
            self.activations += output.numel()
        if (func is functional.linear or func in _CONVOLUTIONS) and len(args) > 1:
            self.multiply_adds += output.numel() * math.prod(args[1].shape[1:])
            self.convolves |= func in _CONVOLUTIONS
        self.drops |= func in _DROPOUTS
        self.pads_embeddings |= kwargs.get("padding_idx") is not None
        self.bypasses_autograd |= getattr(func, "__self__", None) is Tensor.data
        return output


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        HAS_ONEDNN
        and inputs.dim() == weight.dim() == 2
        and len(inputs) * weight.numel() >= _ONEDNN_PAYS_FROM
        and inputs.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        outputs = times_transposed(weight, inputs).T  # oneDNN repacks the right factor: the smaller
        return outputs.contiguous() if bias is None else outputs.contiguous().add_(bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (gradient,) = ctx.saved_tensors, gradients
        parts = (
            lambda: times_transposed(gradient, weight.T),
            lambda: times_transposed(gradient.T, inputs.T),
            lambda: gradient.sum(0),
        )
        return tuple(
            part() if needed else None
            for part, needed in zip(parts, ctx.needs_input_grad, strict=False)
        )
