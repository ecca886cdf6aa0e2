"""All that a module holds, by dotted name: parameters, buffers and plain attributes."""

import zlib
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_TORCH_S_OWN = {*vars(nn.Module()), "_flat_weights"}  # an RNN lists its parameters again there
_ABSENT = object()


def state_of(module: nn.Module) -> dict[str, Any]:
    """In the order of `state_dict`."""
    state = {}
    for path, layer in module.named_modules():
        attributes = (item for item in vars(layer).items() if not callable(item[1]))
        for name, value in (*layer._parameters.items(), *layer._buffers.items(), *attributes):
            if name not in _TORCH_S_OWN:
                state[f"{path}.{name}".lstrip(".")] = value
    return state


def locate(module: nn.Module, name: str) -> tuple[Any, str]:
    """The layer that holds a dotted name, and what it calls it."""
    *path, attribute = name.split(".")
    for part in path:
        module = module._modules[part]  # type: ignore[assignment]
    return module, attribute


class Snapshot:
    """A module's state at one time, to compare with and to return to."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._objects = module, state_of(module)
        self.values = {name: copied(value) for name, value in self._objects.items()}
        self._versions = {
            name: value._version
            for name, value in self._objects.items()
            if isinstance(value, Tensor)
        }
        self.digests = {name: digest(value) for name, value in self._objects.items()}

    def written(self, beyond: Container[str] = ()) -> list[str]:
        """What has another value now, and the tensors that were written to all the same."""
        state = {name: it for name, it in state_of(self._module).items() if name not in beyond}
        rewritten = [
            name
            for name, value in state.items()
            if name in self._versions
            and (value is not self._objects[name] or value._version != self._versions[name])
        ]
        return list(dict.fromkeys([*changed(state, self.digests), *rewritten]))

    def keep_only(self, names: Iterable[str]) -> None:
        """Free the copies of all else, such as a frozen backbone."""
        self.values = {name: self.values[name] for name in names if name in self.values}

    def restore(self, names: Iterable[str]) -> None:
        for name in names:
            layer, attribute = locate(self._module, name)
            original = self._objects.get(name, _ABSENT)
            if original is _ABSENT:
                if hasattr(layer, attribute):
                    delattr(layer, attribute)
            elif isinstance(original, Tensor):  # the same object: others may refer to it
                original.data.copy_(self.values[name])
                setattr(layer, attribute, original)
            else:
                setattr(layer, attribute, copied(self.values[name]))


def changed(state: Mapping[str, Any], digests: Mapping[str, Any]) -> list[str]:
    return [name for name, value in state.items() if digest(value) != digests.get(name, _ABSENT)]


def copied(value: Any, inner: bool = False) -> Any:
    """A copy of tensors and containers. A parameter in a container only refers to the layer's."""
    if isinstance(value, Tensor):
        return value if inner and isinstance(value, nn.Parameter) else value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(copied(item, inner=True) for item in value)
    if type(value) is dict:
        return {key: copied(item, inner=True) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray | dict | set | deque) else value


def leaves(value: Any, inner: bool = False) -> Iterator[Any]:
    """The tensors, numbers and texts in a value. Any other object counts only as its type."""
    if isinstance(value, set):  # whose copy may have another order
        yield from sorted(leaves(list(value)), key=repr)
    elif isinstance(value, list | tuple | deque | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from leaves(item, inner=True)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        yield torch.tensor(value)
    elif isinstance(value, Tensor) and not (inner and isinstance(value, nn.Parameter)):
        yield value
    else:
        yield value if isinstance(value, int | float | str) else type(value)


def digest(value: Any) -> list[Any]:
    def of(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        frozen = isinstance(leaf, nn.Parameter) and not leaf.requires_grad
        return leaf.shape, frozen, zlib.crc32(bytes_of(leaf))

    return [of(leaf) for leaf in leaves(value)]


def bytes_of(tensor: Tensor) -> memoryview:
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return dense.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
