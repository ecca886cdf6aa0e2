"""All that a run carries from one round to the next."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class State:
    """A checkpoint is this value, and two forks of it play out alike."""

    round: int
    """The next one to play, counting from 0."""
    models: Tensor
    """[honest nodes, parameters] after the last aggregation."""
    bytes_sent: np.ndarray
    """So far, by node, the server last."""
    optimizer: dict[str, Tensor]
    channel: dict[str, Tensor]
    """Each table of these two has one row an honest node."""
    adversary: dict[str, Any]
    defence: dict[Any, Any] = field(default_factory=dict)
    """The rule's memory, or the attributes of Flower's strategy."""
    accepted: Tensor | None = None
    """The weight that each receiver last gave to Byzantine inputs, where the rule has weights."""

    def fork(self) -> "State":
        return copy.deepcopy(self)

    def part(self, rank: int | None) -> "State":
        """What one honest node needs for a round in another process, or with None the adversary."""
        rows = slice(0) if rank is None else slice(rank, rank + 1)
        optimizer, channel = (
            {k: t[rows] for k, t in it.items()} for it in (self.optimizer, self.channel)
        )
        adversary = self.adversary if rank is None else {}
        return State(self.round, self.models[:0], self.bytes_sent, optimizer, channel, adversary)

    def merge(self, rank: int | None, part: "State") -> None:
        """Take back such a part."""
        if rank is None:
            self.adversary.update(part.adversary)
            return
        for tables, rows in ((self.optimizer, part.optimizer), (self.channel, part.channel)):
            for name, table in tables.items():
                table[rank] = rows[name][0]
