"""A run's state as one safetensors file: the tensors, and their nesting as JSON. No pickle."""

import hashlib
import inspect
import json
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from common.files import write_atomically
from common.store.results import Damaged

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, set, dict, int, float)}


class Unsaveable(TypeError):
    """State that only pickle could store."""


def dumps(state: Any) -> bytes:
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_encode(state, tensors)).encode()
    tensors["layout"] = torch.frombuffer(bytearray(layout), dtype=torch.uint8)
    tensors["checksum"] = _checksum(tensors)
    return safetensors.torch.save(tensors)


def loads(content: bytes, device: torch.device) -> Any:
    tensors = safetensors.torch.load(content)
    if not torch.equal(tensors.pop("checksum"), _checksum(tensors)):
        raise ValueError("its checksum does not match")
    return _decode(json.loads(tensors["layout"].numpy().tobytes()), tensors, device)


def save(path: Path, state: Any) -> None:
    write_atomically(path, dumps(state))


def load(path: Path, device: torch.device) -> Any:
    try:
        return loads(path.read_bytes(), device)
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise Damaged(f"{path} is damaged ({error}).") from error


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    kind = type(value).__name__
    if isinstance(value, Tensor) and value.dim() > 1 and value.stride(0) == 0 and len(value) > 1:
        return ["repeated", [_encode(value[0], tensors), len(value)]]  # one model that all share
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if not isinstance(value, Tensor):
            if value.dtype.kind not in "biuf":
                raise Unsaveable(f"an array of {value.dtype}")
            kind, value = "ndarray" if value.ndim else "scalar", torch.from_numpy(np.array(value))
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return [kind, key, value.is_cpu]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if kind in _SEQUENCES or kind == "deque":
        return [kind, [_encode(item, tensors) for item in value], getattr(value, "maxlen", None)]
    factory = getattr(getattr(value, "default_factory", None), "__name__", None)
    if kind in _MAPPINGS or (kind == "defaultdict" and factory in _FACTORIES):
        # Functions are set up again by the code that first set them.
        items = [item for item in value.items() if not inspect.isroutine(item[1])]
        return [kind, [_encode(item, tensors) for item in items], factory]
    raise Unsaveable(f"a {kind}")


def _decode(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if not isinstance(value, list):
        return value
    kind, content, *detail = value
    if isinstance(content, str):
        tensor, (was_on_the_host,) = tensors[content], detail
        if kind in ("ndarray", "scalar"):
            return tensor.numpy()[()]
        return tensor if was_on_the_host else tensor.to(device)
    items = [_decode(item, tensors, device) for item in content]
    if kind == "repeated":
        return items[0].expand(items[1], *items[0].shape)
    if kind == "deque":
        return deque(items, *detail)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[detail[0]], items)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(tensors[key].flatten().view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)
