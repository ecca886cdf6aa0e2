"""What the links of a wiring carry in one exchange."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from common.compute.tables import new_table
from common.network.wiring import Wiring
from common.streams import upload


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
        table = new_table(honest + len(wiring.exposed), like)
        return cls(wiring, table, wiring.roster.rows[wiring.senders], honest)

    @classmethod
    def of_updates(cls, wiring: Wiring, updates: Tensor) -> Self:
        return cls(wiring, updates, wiring.roster.rows[wiring.senders], len(updates))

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

    def add_late(self, in_flight: Sequence[Tensor]) -> None:
        """For the links whose message was sent in an earlier round."""
        for age, updates in enumerate(in_flight if self.wiring.ages is not None else (), 1):
            links = np.flatnonzero(self.wiring.ages == age)
            ranks, positions = np.unique(self.rows[links], return_inverse=True)
            self.rows[links] = self._append(updates[upload(ranks, updates.device)]) + positions

    def add(self, forged: list[Forged]) -> None:
        for links, vectors in forged:
            self.rows[links] = self._append(vectors) + np.arange(len(vectors))[:, None]

    def _append(self, vectors: Tensor) -> int:
        """Returns their first row."""
        first = self._used
        if len(vectors) > len(self.spare):
            room = vectors.new_empty(len(self.wiring.exposed), vectors.shape[1])
            self._table = torch.cat([self.vectors, vectors, room])
        elif len(vectors):
            self.spare[: len(vectors)] = vectors
        self._used += len(vectors)
        return first
