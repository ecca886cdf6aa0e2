"""The inputs of several receivers at once, and the geometry that rules ask about them.

The receivers have equally many inputs, so nothing is padded or masked. Shapes are
written with r receivers, n inputs and d parameters.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from common.compute import kernels
from common.compute.tables import new_table

_OVERFLOW = torch.finfo(torch.float32).max


class Pool:
    """All the vectors sent in a round. Their distances are computed at most once."""

    def __init__(self, vectors: Tensor, shares_distances: bool = True) -> None:
        self.vectors, self._shares_distances = vectors, shares_distances

    @cached_property
    def squared_distances(self) -> Tensor:
        return kernels.squared_distances(self.vectors)

    @cached_property
    def gram(self) -> Tensor:
        return kernels.gram(self.vectors)

    def worth_sharing(self, pairs: int) -> bool:
        """Whether measuring all pairs beats measuring the given number one by one."""
        return self._shares_distances and len(self.vectors) ** 2 <= 16 * pairs


@dataclass(frozen=True, kw_only=True)
class Geometry:
    pool: Pool
    index: Tensor
    """[r, n] rows of the pool."""
    weights: Tensor
    """[r, n] mixing weights, in float64 like all that is not a full-size vector."""
    rows: Tensor
    """[r] each receiver's row in `centres` and `starts`, strictly ascending."""
    centres: Tensor | None = None
    starts: Tensor | None = None
    own_column: Tensor | None = None
    """[r, 1] the input that comes from the receiver itself. A server has none."""
    premixed: bool = False
    """A pre-aggregator has replaced the inputs, so that none is `own` any more."""

    @property
    def n(self) -> int:
        return self.index.shape[1]

    @cached_property
    def own(self) -> Tensor:
        """[r, d] the receiver's own update; for a server, the global model."""
        if self.centres is None:
            raise ValueError("This rule measures from the receiver's own model: pass own=.")
        return self._receivers_rows(self.centres)

    @cached_property
    def start(self) -> Tensor:
        """[r, d] the receiver's model before local training."""
        if self.starts is None:  # the inputs are steps already
            return self.pool.vectors.new_zeros(()).expand(
                len(self.index), self.pool.vectors.shape[1]
            )
        return self._receivers_rows(self.starts)

    @cached_property
    def is_own(self) -> Tensor:
        mask = torch.zeros_like(self.index, dtype=torch.bool)
        return mask if self.own_column is None else mask.scatter_(1, self.own_column, True)

    @cached_property
    def mean(self) -> Tensor:
        """[r, d] the unweighted mean of the inputs."""
        return self.combine(torch.full_like(self.weights, 1 / self.n))

    @cached_property
    def radii(self) -> Tensor:
        """[r, n] distances from `own`."""
        own = None if kernels.is_large(self.pool.vectors) else self._own_input
        if own is not None and self.pool.worth_sharing(self.index.numel() // 2):
            own_row = self.index.gather(1, own)
            return self.pool.squared_distances[own_row, self.index].sqrt_()
        return self.distances_to(self.own)

    @cached_property
    def step_lengths(self) -> Tensor:
        """[r, n] distances from `start`."""
        return self.distances_to(None if self.starts is None else self.start)

    @cached_property
    def squared_distances(self) -> Tensor:
        """[r, n, n] between the inputs; infinite to one that is not finite."""
        if self.pool.worth_sharing(self.index.numel() * self.n // 2):
            return self.pool.squared_distances[self.index[:, :, None], self.index[:, None, :]]
        gram, finite = self.gram
        norms = gram.diagonal(dim1=1, dim2=2).where(finite, math.inf)
        squares = (norms[:, :, None] + norms[:, None, :] - gram - gram.mT).clamp_min_(0)
        squares.diagonal(dim1=1, dim2=2).zero_()
        return squares

    @cached_property
    def gram(self) -> tuple[Tensor, Tensor]:
        """[r, n, n] inner products, and [r, n] which inputs are finite; the others count as zero.

        The origin is unspecified, so use only what does not depend on it.
        """
        if self.pool.worth_sharing(self.index.numel() * self.n // 8):
            gram = self.pool.gram[self.index[:, :, None], self.index[:, None, :]]
        else:
            gram = self.products_about_zero()
        finite = gram.diagonal(dim1=1, dim2=2) < _OVERFLOW
        return gram.where(finite[:, :, None] & finite[:, None, :], 0), finite

    def products_about_zero(self) -> Tensor:
        """[r, n, n] in float64, which can tell float32 models apart however close they are."""
        gram = self.weights.new_zeros(len(self.index), self.n, self.n, dtype=torch.float64)
        for rows, columns in self._tiles():
            tile = self.stack(rows, columns).double()
            gram[rows].baddbmm_(tile, tile.mT)
        return gram

    def distances_to(self, points: Tensor | None) -> Tensor:
        """[r, n] from one point a receiver, or from zero; infinite to a non-finite input."""
        vectors = self.pool.vectors
        fitting = (len(self.index), vectors.shape[1]), vectors.dtype
        if (
            points is not None
            and (points.shape, points.dtype) == fitting
            and kernels.is_large(vectors)
        ):
            points = points[:1] if points.stride(0) == 0 else points
            owners = torch.arange(len(self.index)) % len(points)
            squares = kernels.squares_between(points, vectors, owners, self.index)
        else:
            squares = torch.zeros_like(self.index, dtype=torch.float64)
            for some, columns in self._tiles():
                offsets = self.stack(some, columns)
                if points is not None:
                    offsets = offsets - points[some, None, columns]
                squares[some] += torch.linalg.vector_norm(offsets, dim=2).double().square_()
        return squares.nan_to_num_(math.inf, math.inf).sqrt_()

    def products_with(self, directions: Tensor, origin: Tensor) -> Tensor:
        """[r, n] inner products of input - origin with one direction a receiver."""
        products = torch.zeros_like(self.weights)
        for rows, columns in self._tiles():
            offsets = self.stack(rows, columns) - origin[rows, None, columns]
            products[rows] += (directions[rows, None, columns] @ offsets.mT)[:, 0]
        return products

    def combine(self, weights: Tensor) -> Tensor:
        """[r, d] the sum of weight * input."""
        return kernels.mix(self.pool.vectors, self.index, weights)

    def shift(self, weights: Tensor, origin: Tensor | None = None) -> Tensor:
        """[r, d] origin + the sum of weight * (input - origin), from `own` unless given."""
        rest = 1 - weights.sum(1, keepdim=True)
        if origin is None and self._own_input is not None:
            return self.combine(weights.scatter_add(1, self._own_input, rest))
        origin = self.own if origin is None else origin
        mixed = self.combine(weights)
        idle = (weights == 0).all(1, keepdim=True)  # may have picked up 0 x NaN
        if not mixed.is_cpu or idle.any():
            mixed.masked_fill_(idle, 0)
        return mixed.addcmul_(origin, rest.to(origin.dtype))

    def per_coordinate(self, reduce: Callable[..., Tensor], *points: Tensor) -> Tensor:
        """[r, d] from `reduce([r, n, columns], *[r, columns])`, applied piece by piece."""
        result = new_table(len(self.index), like=self.pool.vectors)
        for rows, columns in self._tiles():
            parts = (point[rows, columns] for point in points)
            result[rows, columns] = reduce(self.stack(rows, columns), *parts)
        return result

    def stack(self, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        """[r, n, d] the inputs themselves. Read it only: it may be a view."""
        vectors, index = self.pool.vectors[:, columns], self.index[rows]
        if self._is_whole_pool:
            return vectors[None]
        return vectors.index_select(0, index.flatten()).unflatten(0, index.shape)

    def copy(self, whole_pool: bool = False) -> Self:
        """With tensors of its own, which user code may edit."""
        if whole_pool:
            vectors, index = self.pool.vectors.clone(), self.index.clone()
        else:
            used, index = self.index.unique(return_inverse=True)
            vectors = self.pool.vectors.index_select(0, used)
        return dataclasses.replace(
            self,
            pool=Pool(vectors),
            index=index,
            weights=self.weights.clone(),
            rows=torch.arange(len(index), device=index.device),
            centres=None if self.centres is None else self.own.clone(),
            starts=None if self.starts is None else self.start.clone(),
        )

    @property
    def _own_input(self) -> Tensor | None:
        return None if self.premixed else self.own_column

    @cached_property
    def _is_whole_pool(self) -> bool:
        whole = self.index.is_cpu and self.index.shape == (1, len(self.pool.vectors))
        return whole and self.index[0].tolist() == list(range(self.n))

    def _tiles(self) -> list[tuple[slice, slice]]:
        return list(kernels.tiles(len(self.index), self.n, self.pool.vectors))

    def _receivers_rows(self, table: Tensor) -> Tensor:
        if table.stride(0) == 0 or len(table) == 1:  # everyone holds the same model
            return table[:1].expand(len(self.rows), -1)
        return table if len(self.rows) == len(table) else table.index_select(0, self.rows)
