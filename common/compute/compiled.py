"""Loops that torch has no fast operation for. Slow to import, so only large work does."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

RUN = 96
"""How many floats of a sum stay in the CPU's registers."""
_CELLS_PER_BLOCK = 48  # whose inputs stay in the first-level cache
_RUNS_PER_BLOCK = 16  # of each vector, which stay in the second-level cache
_at = np.uint64  # Numba checks a signed index for being negative, which stops vectorisation


def _compiled(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {"nogil": True, "fastmath": {"contract", "reassoc"}}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no folder for the cache can be written
        return numba.njit(function, **options)


@intrinsic
def _registers(_: Any) -> Any:
    """RUN floats on the stack. Unlike an array, LLVM can keep them in registers."""

    def allocate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(numba.float32), size=RUN)

    return numba.types.CPointer(numba.float32)(), allocate


@numba.njit(inline="always")
def _sum_of_runs(source: Any, shift: int, starts: Any, factors: Any, first: int, last: int) -> Any:
    """Over those terms, the run of `source` at each start plus `shift`, times its factor."""
    total: Any = _registers()  # type: ignore[call-arg]
    for i in range(RUN):
        total[i] = 0
    for term in range(first, last):
        factor, start = factors[_at(term)], _at(starts[_at(term)] + shift)
        for i in range(RUN):
            total[i] += factor * source[start + _at(i)]
    return total


@_compiled
def weighted_sums(out: Any, vectors: Any, index: Any, weights: Any, first: int, last: int) -> None:
    """Those columns of row i: the sum of weights[i, j] * vectors[index[i, j]], but for zeros."""
    source, width = vectors.reshape(-1), vectors.shape[1]
    starts, factors = np.empty(index.size + 1, np.int64), np.empty(index.size + 1, np.float32)
    ends, count = np.zeros(len(index) + 1, np.int64), 0
    for row in range(len(index)):
        for term in range(index.shape[1]):
            starts[count], factors[count] = index[row, term] * width, weights[row, term]
            count += weights[row, term] != 0
        ends[row + 1] = count

    whole = last - (last - first) % RUN
    for block in range(first, whole, _RUNS_PER_BLOCK * RUN):
        for row in range(len(index)):
            for column in range(block, min(whole, block + _RUNS_PER_BLOCK * RUN), RUN):
                total = _sum_of_runs(source, column, starts, factors, ends[row], ends[row + 1])
                for i in range(RUN):
                    out[row, _at(column + i)] = total[i]
    for row in range(len(index)):
        out[row, whole:last] = 0
        for term in range(ends[row], ends[row + 1]):
            for column in range(whole, last):
                out[row, column] += factors[term] * source[starts[term] + column]


@_compiled
def squared_distances(
    points: Any, vectors: Any, owners: Any, index: Any, first: int, last: int
) -> Any:
    """Over those columns, from points[owners[i]] to vectors[index[i, j]]."""
    count = index.shape[1]
    squares = np.zeros((len(index), count + 3))
    for block in range(first, last, _RUNS_PER_BLOCK * RUN):
        for i in range(len(index)):
            owner = _at(owners[i])
            for j in range(0, count, 4):  # four at a time need fewer loads, and hide latency
                a, b = _at(index[i, j]), _at(index[i, min(j + 1, count - 1)])
                c, d = _at(index[i, min(j + 2, count - 1)]), _at(index[i, min(j + 3, count - 1)])
                to_a = to_b = to_c = to_d = np.float32(0)
                for column in range(_at(block), _at(min(last, block + _RUNS_PER_BLOCK * RUN))):
                    point = points[owner, column]
                    to_a += (vectors[a, column] - point) ** 2
                    to_b += (vectors[b, column] - point) ** 2
                    to_c += (vectors[c, column] - point) ** 2
                    to_d += (vectors[d, column] - point) ** 2
                for offset, total in enumerate((to_a, to_b, to_c, to_d)):
                    squares[i, j + offset] += total
    return squares[:, :count]


@_compiled
def add_filter_gradient(
    out: Any, images: Any, gradient: Any, winners: Any, corners: Any, runs: Any
) -> None:
    """Each pooled cell adds its gradient times the patch that won it.

    `gradient` and `winners` are [examples, channels, cells]. In the flat `images`, the patch of
    position p in example e begins at corners[e, p], and is made of runs at the offsets `runs`.
    `out` holds each channel's runs end to end.
    """
    examples, channels, cells = gradient.shape
    starts, factors = np.empty(cells, np.int64), np.empty(cells, np.float32)
    for example in range(examples):
        for first in range(0, cells, _CELLS_PER_BLOCK):
            for channel in range(channels):
                count = 0
                for cell in range(first, min(cells, first + _CELLS_PER_BLOCK)):
                    factor = gradient[example, channel, _at(cell)]
                    winner = _at(winners[example, channel, _at(cell)])
                    starts[_at(count)], factors[_at(count)] = corners[example, winner], factor
                    count += factor != 0
                for run in range(len(runs) if count else 0):
                    total = _sum_of_runs(images, runs[run], starts, factors, 0, count)
                    for i in range(RUN):
                        out[_at((channel * len(runs) + run) * RUN + i)] += total[i]


@_compiled
def add_image_gradient(
    out: Any, filters: Any, gradient: Any, winners: Any, corners: Any, runs: Any
) -> None:
    """Each pooled cell adds its gradient times its filter to the patch that won it.

    `out` is laid out as the images above, and `filters` as their gradient.
    """
    examples, channels, cells = gradient.shape
    firsts = np.arange(corners.shape[1]) * (channels + 1)  # of each position's terms
    starts = np.empty(len(firsts) * (channels + 1), np.int32)
    factors = np.empty(len(starts), np.float32)
    for example in range(examples):
        lasts = firsts.copy()
        for channel in range(channels):
            start = channel * len(runs) * RUN
            for cell in range(cells):
                factor, winner = gradient[example, channel, cell], winners[example, channel, cell]
                if factor == 0:
                    continue
                last = lasts[_at(winner)]
                if last > firsts[_at(winner)] and starts[_at(last - 1)] == start:
                    factors[_at(last - 1)] += factor  # it has won two windows that overlap
                else:
                    starts[_at(last)], factors[_at(last)] = start, factor
                    lasts[_at(winner)] = last + 1
        for run in range(len(runs)):
            for place in range(len(firsts)):
                first, last = firsts[place], lasts[place]
                total = _sum_of_runs(filters, run * RUN, starts, factors, first, last)
                target = corners[example, place] + runs[run]
                for i in range(RUN):
                    out[_at(target + i)] += total[i]
