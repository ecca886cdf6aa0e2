"""The few passes over full-size vectors that every attack and aggregator is built from."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from common.compute.hardware import on_all_cores
from common.compute.tables import new_table

HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)
_TILE_FLOATS = 2**19  # stays in the CPU's cache, and still outweighs Python's overhead
_LARGE, _LONG = 2**22, 2**15  # floats in all, and in a vector
_SPANS = 8
_MOST_ROWS_IN_CACHE = 160
_LONGEST_NETWORK = 32
_GRAM_PAYS_FROM = 40  # rows
_ONEDNN_PAYS_FROM = 40  # rows of a product


def tiles(receivers: int, inputs: int, like: Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut `[receivers, inputs, columns]` into pieces of bounded size: (receivers, columns)."""
    budget = _TILE_FLOATS * (1 if like.is_cpu else 256)
    width = min(like.shape[-1], max(budget // inputs, 1024))
    height = max(1, budget // (inputs * width))
    for row in range(0, receivers, height):
        for column in range(0, like.shape[-1], width):
            yield slice(row, row + height), slice(column, column + width)


def mix(vectors: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Row i is the sum of `weights[i, j] * vectors[index[i, j]]`.

    A zero weight discards a vector even if it is NaN, as long as the row has a nonzero one.
    """
    weights = weights.to(vectors.dtype)
    if is_large(vectors) and index.numel() < _ONEDNN_PAYS_FROM * len(vectors):
        return _mix_large(vectors, index, weights.expand_as(index))  # which checks no bounds
    if vectors.is_cpu and len(vectors) < 2 * index.shape[1]:
        matrix = weights.new_zeros(len(index), len(vectors)).scatter_add_(1, index, weights)
        mixed = _product(matrix, vectors)
        if math.isfinite(mixed[0].sum()):  # else 0 x NaN has reached every row
            return mixed
    heaviest = index.gather(1, weights.abs().argmax(1, keepdim=True))
    index = index.where(weights != 0, heaviest)
    return functional.embedding_bag(index, vectors, per_sample_weights=weights, mode="sum")


def is_large(vectors: Tensor) -> bool:
    """Whether they are far beyond the CPU's cache, so that compiled loops repay their import."""
    suits = vectors.is_cpu and vectors.dtype == torch.float32 and vectors.is_contiguous()
    return suits and vectors.numel() >= _LARGE and vectors.shape[1] >= _LONG


def _mix_large(vectors: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    from common.compute import compiled  # Numba is slow to import

    mixed = new_table(len(index), like=vectors)
    arrays = [it.detach().contiguous().numpy() for it in (mixed, vectors, index, weights)]
    on_all_cores(lambda span: compiled.weighted_sums(*arrays, *span), _spans(vectors))
    return mixed


def squares_between(points: Tensor, vectors: Tensor, owners: Tensor, index: Tensor) -> Tensor:
    """For large vectors, |vectors[index[i, j]] - points[owners[i]]|^2 in float64."""
    from common.compute import compiled

    arrays = [it.detach().contiguous().numpy() for it in (points, vectors, owners, index)]
    parts = on_all_cores(lambda span: compiled.squared_distances(*arrays, *span), _spans(vectors))
    return torch.from_numpy(np.sum(parts, axis=0)).nan_to_num_(math.inf, math.inf)


def _spans(vectors: Tensor) -> list[tuple[int, int]]:
    """Of columns, to share out. They are the same on any machine, and so is the rounding."""
    width = vectors.shape[1]
    step = 16 * math.ceil(width / 16 / _SPANS)  # whole cache lines
    return [(first, min(width, first + step)) for first in range(0, width, step)]


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` through oneDNN: twice the speed of torch's default MKL on AMD."""
    if not HAS_ONEDNN:
        return left @ right.T
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _product(matrix: Tensor, vectors: Tensor) -> Tensor:
    if len(matrix) >= _ONEDNN_PAYS_FROM and vectors.dtype == torch.float32:
        return times_transposed(matrix, vectors.T)
    return matrix @ vectors


def squared_distances(vectors: Tensor) -> Tensor:
    """All pairs, in float64. A vector that is not finite, or overflows, is infinitely far."""
    if is_large(vectors) and len(vectors) <= _MOST_ROWS_IN_CACHE:
        return _distances_of_large(vectors)
    if len(vectors) < _GRAM_PAYS_FROM or (gram := _centred_gram(vectors)) is None:
        return _distances_by_difference(vectors)
    squares, doubtful = _distances_from(gram, cancellation=16)
    if len(doubtful):
        squares[doubtful[:, None], doubtful] = _distances_by_difference(vectors[doubtful])
    return squares.nan_to_num_(math.inf, math.inf, math.inf).fill_diagonal_(0)


def gram(vectors: Tensor) -> Tensor:
    """Inner products about some origin, in float64, that resolve all distances between the rows."""
    products = _centred_gram(vectors)
    if products is None or len(_distances_from(products, cancellation=256)[1]):
        products = vectors.new_zeros(len(vectors), len(vectors), dtype=torch.float64)
        # float64 products resolve float32 rows about any origin, but not float64 rows.
        centre = _central_row(vectors) if vectors.dtype == torch.float64 else None
        for _, columns in tiles(1, len(vectors), vectors):
            tile = vectors[:, columns].double()
            if centre is not None:
                tile = tile - tile[centre]
            products.addmm_(tile, tile.T)
    return products


def _centred_gram(vectors: Tensor) -> Tensor | None:
    """In float32 on the CPU, about a row near the median. None if that is not to be had."""
    if not vectors.is_cpu or vectors.dtype != torch.float32:
        return None
    centre = _central_row(vectors, stride=max(1, vectors.shape[1] // 32))
    products = vectors.new_zeros(len(vectors), len(vectors), dtype=torch.float64)
    for tile in vectors.split(max(1024, 2 * _TILE_FLOATS // len(vectors)), dim=1):
        centred = tile - tile[centre]
        products += times_transposed(centred, centred)
    return (
        products
        if products[centre, centre] == 0 and 2 * products.diagonal().isfinite().sum() > len(vectors)
        else None
    )


def _central_row(vectors: Tensor, stride: int = 1) -> int:
    sample = vectors[:, ::stride].contiguous()
    return int((sample - sample.nanmedian(0).values).square().sum(1).nan_to_num(math.inf).argmin())


def _distances_from(gram: Tensor, cancellation: float) -> tuple[Tensor, Tensor]:
    """|x|^2 + |y|^2 - 2xy, and the rows for which that cancels more digits than allowed."""
    scale = gram.diagonal() + gram.diagonal()[:, None]
    squares = scale - gram - gram.T
    doubtful = (squares < scale / cancellation).fill_diagonal_(False) & scale.isfinite()
    return squares, doubtful.any(1).nonzero()[:, 0]


def _distances_of_large(vectors: Tensor) -> Tensor:
    """Each four rows against all up to them."""
    count = len(vectors)
    fours = torch.arange(0, count, 4)[:, None] + torch.arange(4)
    four, owners = (torch.arange(count) < fours[:, -1:]).nonzero().T
    index = fours[four].clamp_max(count - 1)
    squares = vectors.new_zeros(count, count, dtype=torch.float64)
    squares[owners[:, None], index] = squares_between(vectors, vectors, owners, index)
    upper = squares.triu(1)
    return upper + upper.T


def _distances_by_difference(vectors: Tensor) -> Tensor:
    count = len(vectors)
    parts = (functional.pdist(vectors[:, columns]) for _, columns in tiles(1, count, vectors))
    pairs = functools.reduce(Tensor.add_, (part.double().square_() for part in parts))
    pairs = functional.pad(pairs.nan_to_num_(math.inf, math.inf), (1, 0))
    return pairs[_pair_positions(count, vectors.device)]


@functools.lru_cache(maxsize=16)
def _pair_positions(count: int, device: torch.device) -> Tensor:
    """Where `pdist` puts each pair, counting from 1; 0 on the diagonal."""
    upper = torch.ones(count, count, dtype=torch.long, device=device).triu(1)
    positions = upper.flatten().cumsum(0).view_as(upper) * upper
    return positions + positions.T


def ranked(tile: Tensor, low: int = 0, high: int | None = None) -> Sequence[Tensor]:
    """Per column of `[receivers, inputs, columns]`, the values of ranks `low` to `high` - 1.

    They come sorted if all are asked for, and otherwise in any order. NaN ranks last.
    """
    count = tile.shape[1]
    high = count if high is None else high
    tile = tile.nan_to_num(math.inf, math.inf, -math.inf)
    if count > _LONGEST_NETWORK:  # numpy's vectorised sort is ten times as fast as torch's
        done = torch.from_numpy(np.sort(tile.numpy(), 1)) if tile.is_cpu else tile.sort(1).values
        return done.unbind(1)[low:high]
    wires = list(tile.unbind(1))
    spare = torch.empty_like(wires[0])
    for first, second, needs_min, needs_max in _network(count, low, high):
        if needs_min:
            torch.minimum(wires[first], wires[second], out=spare)
        if needs_max:
            wires[second].clamp_min_(wires[first])
        wires[first], spare = spare, wires[first]
    return wires[low:high]


@functools.cache
def _network(count: int, low: int, high: int) -> list[tuple[int, int, bool, bool]]:
    """Batcher's merge-exchange sorting network, less all that the asked ranks do not need."""
    pairs = []
    top = 1 << max(count - 1, 1).bit_length() - 1
    bit = top
    while bit:
        limit, match, gap = top, 0, bit
        while gap:
            pairs += [(i, i + gap) for i in range(count - gap) if i & bit == match]
            limit, match, gap = limit // 2, bit, limit - bit
        bit //= 2

    needed = set(range(low, high))
    unordered = set() if high - low == count else set(needed)
    kept = []
    for first, second in reversed(pairs):
        if {first, second} & needed and not {first, second} <= unordered:
            kept.append((first, second, first in needed, second in needed))
            needed |= {first, second}
            unordered -= {first, second}
    return kept[::-1]


def average(rows: Sequence[Tensor]) -> Tensor:
    """The mean of scratch tensors, which it overwrites."""
    return functools.reduce(Tensor.add_, rows).div_(len(rows))
