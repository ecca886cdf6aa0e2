"""Faster ways than torch's own to run some layers on the CPU. A trial checks them on each model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from common.compute.kernels import HAS_ONEDNN, times_transposed
from common.learning.pooled_convolution import Convolved

_RELUS = (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
_ONEDNN_PAYS_FROM = 2**20  # multiply-adds


def batched_kernels(func: Any, args: Sequence[Any], kwargs: dict) -> Any:
    """For a pass under vmap on the CPU."""
    if func is functional.linear and not kwargs and args[0].dim() == args[1].dim() == 2:
        # In this order the weight's gradient comes laid out as the weight, four times faster.
        inputs, weight, *bias = args
        outputs = weight.mm(inputs.T).T
        return (outputs + bias[0] if bias and bias[0] is not None else outputs).contiguous()
    return func(*args, **kwargs)


class CpuKernels:
    """For one node's pass."""

    def __init__(self) -> None:
        self._convolved: Convolved | None = None

    def __call__(self, func: Any, args: Sequence[Any], kwargs: dict) -> Any:
        if func is torch.conv2d and len(args) > 1:
            args = [args[0], args[1].to(memory_format=torch.channels_last), *args[2:]]
            output = func(*args, **kwargs)
            self._convolved = Convolved.of(output, *args, **kwargs)
            return output
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            return Tensor.reshape(*args)  # a view of channels-last data would fail
        if func is functional.linear and not kwargs and _suits_onednn(*args[:2]):
            return _OneDnnLinear.apply(*args)
        last = self._convolved
        if last and (func is functional.max_pool2d or func in _RELUS) and last.is_still(args[0]):
            if func is functional.max_pool2d:
                return last.pooled(*args[1:], **kwargs)
            self._convolved = last.after_relu(func(*args, **kwargs))
            return self._convolved.output
        output = func(*args, **kwargs)
        if func is functional.max_pool2d and output.requires_grad:
            # Its backward pass is six times slower on a gradient laid out unlike its output.
            strides = output.stride()
            output.register_hook(lambda g: g.new_empty_strided(g.shape, strides).copy_(g))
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
