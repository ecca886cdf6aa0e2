"""All that a rule may know about several receivers: their inputs, and the round."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from common.aggregators.geometry import Geometry, Pool
from common.errors import NotApplicable
from common.network.messages import Messages
from common.network.node_memory import NodeMemory
from common.network.wiring import Group
from common.streams import upload

NO_SENDERS = (
    "The rule asks who sent each input, but bucketing merges the inputs of several senders. "
    "Leave bucketing out of pre."
)
_BY_RECEIVER = ("index", "weights", "rows", "own_column", "ids", "sender_ids", "byzantine")


@dataclass(frozen=True, kw_only=True)
class Inbox(Geometry):
    ids: Sequence[int]
    """The receivers' nodes."""
    sender_ids: np.ndarray | None = None
    byzantine: Tensor | None = None
    """[r, n] the Byzantine share of each input. Only an oracle is given it."""

    f: int = 0
    seed: int = 0
    round: int = 0
    rounds: int = 1

    memory: NodeMemory = field(default_factory=NodeMemory)
    last_steps: Tensor | None = None
    """[r, m, d] stands in for the steps in `memory` during a query in other coordinates."""

    learning_rate: float | None = None
    root_update: Tensor | None = None
    """[r, d] a server's model after training on its root set."""
    losses: Callable[[Sequence[int], Tensor], Tensor] | None = None
    """(ids, [r, k, d] models) -> [r, k] losses on each receiver's own data."""

    @classmethod
    def of(cls, group: Group, messages: Messages, pool: Pool, starts: Tensor, **known: Any) -> Self:
        """In FL as in DL. `pool` holds the messages' vectors, and serves all groups."""
        return cls(
            pool=pool,
            index=upload(messages.rows[group.links], starts.device),
            weights=group.weights,
            rows=group.rows,
            centres=starts if group.own_column is None else messages.updates,
            starts=starts,
            own_column=group.own_column,
            ids=group.ids,
            sender_ids=group.senders,
            **known,
        )

    @classmethod
    def single(
        cls,
        updates: Tensor,
        own: Tensor | None = None,
        start: Tensor | None = None,
        weights: Tensor | None = None,
        senders: Sequence[int] | None = None,
        **known: Any,
    ) -> Self:
        """One receiver of an `[n, d]` tensor, outside a run."""
        if updates.dim() != 2 or not updates.is_floating_point():
            raise ValueError(
                f"Expected floats of shape [n, d], not {updates.type()} {updates.shape}."
            )
        index = torch.arange(len(updates), device=updates.device)[None]
        weights = torch.ones_like(index) if weights is None else torch.as_tensor(weights)[None]
        if weights.shape != index.shape or weights.min() < 0 or not 0 < weights.sum() < math.inf:
            raise ValueError("Expected one finite, non-negative weight for each row.")
        weights = weights.to(updates.device, torch.float64)
        return cls(
            pool=Pool(updates.detach()),
            index=index,
            weights=weights / weights.sum(),
            rows=index[0, :1],
            centres=None if own is None else own.detach()[None],
            starts=None if start is None else start.detach()[None],
            ids=(0,),
            sender_ids=np.array([senders or range(len(updates))], dtype=object),
            **known,
        )

    @property
    def senders(self) -> list[list[int]]:
        """[r, n] the node that sent each input."""
        if self.sender_ids is None:
            raise NotApplicable(NO_SENDERS)
        return self.sender_ids.tolist()

    def parts(self, floats: int) -> Iterator[Self]:
        """So few receivers each that their stacked inputs hold about that many numbers."""
        size = max(1, floats // (self.n * self.pool.vectors.shape[1]))
        return (self.select(slice(i, i + size)) for i in range(0, len(self.ids), size))

    def select(self, receivers: slice) -> Self:
        tables = {
            name: getattr(self, name) for name in (*_BY_RECEIVER, "last_steps", "root_update")
        }
        selected = {name: table[receivers] for name, table in tables.items() if table is not None}
        return dataclasses.replace(self, **selected)
