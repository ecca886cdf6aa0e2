"""What the links of a wiring carry in one exchange."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from common.network.wiring import Wiring


class Forged(NamedTuple):
    links: np.ndarray
    """[r, k] positions in the wiring."""
    vectors: Tensor
    """[r, d] one for each row of links, or [1, d] for all."""


class Messages:
    """A table of vectors, in which each link has a row. Many links share one."""

    def __init__(self, wiring: Wiring, table: Tensor, rows: np.ndarray, used: int) -> None:
        self.wiring, self.rows = wiring, rows
        self._table, self._used = table, used

    @classmethod
    def blank(cls, wiring: Wiring, like: Tensor) -> Self:
        """With a row for each honest node's update, by rank, and spare ones for the adversary."""
        honest = len(wiring.roster.honest)
        table = like.new_empty(honest + len(wiring.exposed), like.shape[1])
        return cls(wiring, table, wiring.roster.rows[wiring.senders], honest)

    @classmethod
    def of_updates(cls, wiring: Wiring, updates: Tensor, forged: list[Forged]) -> Self:
        if not forged:
            return cls(wiring, updates, wiring.roster.rows[wiring.senders], len(updates))
        messages = cls.blank(wiring, updates)
        messages.updates.copy_(updates)
        messages.add(forged)
        return messages

    @classmethod
    def of_replies(cls, wiring: Wiring, replies: Tensor) -> Self:
        """One for each link."""
        return cls(wiring, replies, np.arange(len(replies)), len(replies))

    @property
    def vectors(self) -> Tensor:
        return self._table[: self._used]

    @property
    def updates(self) -> Tensor:
        return self._table[: len(self.wiring.roster.honest)]

    @property
    def spare(self) -> Tensor:
        """Where the next forged vectors will go. Writing them there saves a copy."""
        return self._table[self._used :]

    def add(self, forged: list[Forged]) -> None:
        for links, vectors in forged:
            if len(vectors) > len(self.spare):
                self._table = torch.cat([self.vectors, torch.empty_like(vectors)])
            self.spare[: len(vectors)] = vectors
            self.rows[links] = self._used + np.arange(len(vectors))[:, None]
            self._used += len(vectors)
