"""Memory for a round's large tables, which the next round uses again.

Left to the allocator, they are either mapped anew, page by page, or scattered over a growing heap.
"""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_LARGE = 2**22  # floats
_CACHE_LINE = 16  # floats
_unused: deque[np.ndarray] = deque(maxlen=3)


def new_table(rows: int, like: Tensor) -> Tensor:
    """As `like.new_empty(rows, like.shape[-1])`."""
    size = rows * like.shape[-1]
    if size < _LARGE or not like.is_cpu or like.dtype != torch.float32:
        return like.new_empty(rows, like.shape[-1])
    block = _block_of(size + _CACHE_LINE)
    lent = block[-block.ctypes.data // 4 % _CACHE_LINE :][:size]
    weakref.finalize(lent, _unused.append, block)  # once the table and all its views are gone
    return torch.from_numpy(lent).view(rows, -1)


def release_tables() -> None:
    _unused.clear()


def _block_of(size: int) -> np.ndarray:
    for _ in range(len(_unused)):
        if len(block := _unused.popleft()) == size:
            return block
        _unused.append(block)
    return np.empty(size, np.float32)
