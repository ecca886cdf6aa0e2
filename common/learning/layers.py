"""Runs any module, unedited, with supplied dropout masks and the fastest CPU kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# From the input's number of dimensions, how many leading ones get draws of their own.
_DROPOUTS: dict[Callable[..., Tensor], Callable[[int], int]] = {
    functional.dropout: lambda dimensions: dimensions,
    functional.dropout1d: lambda dimensions: dimensions - 1,
    functional.dropout2d: lambda dimensions: 2,
    functional.dropout3d: lambda dimensions: 1 + (dimensions == 5),
}
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)

Draw = Callable[[int], Tensor]
"""Gives that many uniform numbers for the next dropout mask."""


Kernels = Callable[[Any, Sequence[Any], dict], Any]
"""Calls a function of torch's with those arguments, or a faster one with the same result."""


class Layers(TorchFunctionMode):
    """Intercepts functions rather than modules, so that `F.dropout` in a `forward` is covered."""

    def __init__(self, draw: Draw | None = None, kernels: Kernels | None = None) -> None:
        super().__init__()
        self._draw, self._kernels = draw, kernels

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
        return self._kernels(func, args, kwargs) if self._kernels else func(*args, **kwargs)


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
