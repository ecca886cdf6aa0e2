"""The inputs of several receivers at once, and the geometry that rules ask about them.

Receivers in one `Inbox` have equally many inputs, so nothing is padded or masked. Shapes are
written with r receivers, n inputs and d parameters.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from common.compute import kernels
from common.errors import NotApplicable

NO_SENDERS = (
    "The rule asks who sent each input, but bucketing merges the inputs of several senders. "
    "Leave bucketing out of pre."
)
_OVERFLOW = torch.finfo(torch.float32).max


class Pool:
    """All the vectors sent in a round. Their distances are computed at most once."""

    def __init__(self, vectors: Tensor) -> None:
        self.vectors = vectors

    @cached_property
    def squared_distances(self) -> Tensor:
        return kernels.squared_distances(self.vectors)

    @cached_property
    def gram(self) -> Tensor:
        return kernels.gram(self.vectors)

    def worth_sharing(self, pairs: int) -> bool:
        """Whether measuring all pairs beats measuring the given number one by one."""
        return len(self.vectors) ** 2 <= 16 * pairs


@dataclass(frozen=True)
class Inbox:
    pool: Pool
    index: Tensor
    """[r, n] rows of the pool."""
    weights: Tensor
    """[r, n] mixing weights, in float64 like all that is not a full-size vector."""
    rows: Tensor
    """[r] each receiver's row in `centres` and `starts`, strictly ascending."""
    ids: Sequence[int]
    """Who the receivers are, for rules that keep state or data per receiver."""
    sender_ids: Sequence[Sequence[int]] | None = None
    centres: Tensor | None = None
    starts: Tensor | None = None
    own_column: Tensor | None = None
    """[r, 1] the input that comes from the receiver itself. A server has none."""
    premixed: bool = False
    """A pre-aggregator has replaced the inputs, so that none is `own` any more."""
    f: int = 0
    seed: int = 0
    round: int = 0
    rounds: int = 1
    byzantine: Tensor | None = None
    """[r, n] the Byzantine share of each input. Only an oracle is given it."""
    memory: Tensor | None = None
    """[r, d] stands in for the rule's own memory during a query in other coordinates."""
    root_update: Tensor | None = None
    """[r, d] a server's model after training on its root set."""
    losses: Callable[[Sequence[int], Tensor], Tensor] | None = None
    """(ids, [r, k, d] models) -> [r, k] losses on each receiver's own data."""
    learning_rate: float | None = None
    """This round's, for a rule that reads data within a run."""
    probing: bool = False
    """The call is an adversary's query, which must change no state."""

    @classmethod
    def single(
        cls,
        updates: Tensor,
        own: Tensor | None = None,
        start: Tensor | None = None,
        weights: Tensor | None = None,
        **context: Any,
    ) -> Self:
        """One receiver of an `[n, d]` tensor."""
        if updates.dim() != 2 or not updates.is_floating_point():
            raise ValueError(
                f"Expected floats of shape [n, d], not {updates.type()} {updates.shape}."
            )
        index = torch.arange(len(updates), device=updates.device)[None]
        weights = torch.ones_like(index) if weights is None else torch.as_tensor(weights)[None]
        if weights.shape != index.shape or not (
            weights.min() >= 0 and 0 < weights.sum() < math.inf
        ):
            raise ValueError("Expected one finite, non-negative weight for each row.")
        weights = weights.to(updates.device, torch.float64)
        context.setdefault("sender_ids", [range(len(updates))])
        return cls(
            Pool(updates.detach()),
            index,
            weights / weights.sum(),
            rows=index[0, :1],
            ids=(0,),
            centres=None if own is None else own.detach()[None],
            starts=None if start is None else start.detach()[None],
            **context,
        )

    @property
    def n(self) -> int:
        return self.index.shape[1]

    @property
    def senders(self) -> Sequence[Sequence[int]]:
        """[r, n] the node that sent each input."""
        if self.sender_ids is None:
            raise NotApplicable(NO_SENDERS)
        return self.sender_ids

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
        if self._own_input is not None and self._shares(self.index.numel() // 2):
            own_row = self.index.gather(1, self._own_input)
            return self.pool.squared_distances[own_row, self.index].sqrt_()
        return self.distances_to(self.own)

    @cached_property
    def step_lengths(self) -> Tensor:
        """[r, n] distances from `start`."""
        return self.distances_to(None if self.starts is None else self.start)

    @cached_property
    def squared_distances(self) -> Tensor:
        """[r, n, n] between the inputs; infinite to one that is not finite."""
        if self._shares(self.index.numel() * self.n // 2):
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
        if self._shares(self.index.numel() * self.n // 8):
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
        squares = torch.zeros_like(self.index, dtype=torch.float64)
        for rows, columns in self._tiles():
            offsets = self.stack(rows, columns)
            if points is not None:
                offsets = offsets - points[rows, None, columns]
            squares[rows] += torch.linalg.vector_norm(offsets, dim=2).double().square_()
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
        result = self.pool.vectors.new_empty(len(self.index), self.pool.vectors.shape[1])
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

    def select(self, receivers: slice) -> Self:
        fields = (
            "index",
            "weights",
            "rows",
            "ids",
            "sender_ids",
            "own_column",
            "byzantine",
            "memory",
            "root_update",
        )
        values = {name: getattr(self, name) for name in fields}
        return dataclasses.replace(
            self, **{name: value[receivers] for name, value in values.items() if value is not None}
        )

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

    def _shares(self, pairs: int) -> bool:
        """A query's candidates never meet, so most of the pool's pairs would be wasted."""
        return not self.probing and self.pool.worth_sharing(pairs)

    def _tiles(self) -> list[tuple[slice, slice]]:
        return list(kernels.tiles(len(self.index), self.n, self.pool.vectors))

    def _receivers_rows(self, table: Tensor) -> Tensor:
        if table.stride(0) == 0 or len(table) == 1:  # everyone holds the same model
            return table[:1].expand(len(self.rows), -1)
        return table if len(self.rows) == len(table) else table.index_select(0, self.rows)
