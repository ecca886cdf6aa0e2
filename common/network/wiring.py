"""Who hears whom in one exchange, and with what weight. FL's server is one more node."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from common.network.roster import BYZANTINE, Roster
from common.streams import upload

MOST_PAIRS = 2**22
"""Distances between inputs that are held at once."""


@dataclass(frozen=True, eq=False)
class Links:
    """One entry for each direction of each link, and for each node that hears itself.

    They are sorted by receiver, then by sender.
    """

    receivers: np.ndarray
    senders: np.ndarray
    strengths: np.ndarray | None
    """A receiver's weights are in proportion to these. None stands for Metropolis weights."""

    @classmethod
    def around_server(cls, roster: Roster, sizes: np.ndarray) -> Self:
        """Each client's downlink, then the uplinks, which weigh as `sizes`."""
        clients, server = np.arange(roster.server), np.full(roster.server, roster.server)
        return cls(
            np.concatenate([clients, server]),
            np.concatenate([server, clients]),
            np.concatenate([np.ones(len(clients)), sizes]),
        )

    def select(self, kept: np.ndarray) -> "Links":
        strengths = None if self.strengths is None else self.strengths[kept]
        return Links(self.receivers[kept], self.senders[kept], strengths)

    def weights(self) -> np.ndarray:
        """Each receiver's sum to 1."""
        receivers, senders = self.receivers, self.senders
        if self.strengths is not None:
            return self.strengths / np.bincount(receivers, self.strengths)[receivers]
        inputs, is_own = np.bincount(receivers), receivers == senders
        weights = ~is_own / np.maximum(inputs[receivers], inputs[senders])
        return weights + is_own * (1 - np.bincount(receivers, weights)[receivers])


@dataclass(frozen=True, eq=False)
class Wiring:
    """The links into the nodes that aggregate: in DL the honest ones, and in FL the server."""

    roster: Roster
    receivers: np.ndarray
    senders: np.ndarray
    weights: np.ndarray
    device: torch.device

    @classmethod
    def of(cls, links: Links, roster: Roster, device: torch.device) -> Self:
        to_server = links.receivers == roster.server
        kept = to_server if to_server.any() else roster.rows[links.receivers] != BYZANTINE
        return cls(
            roster, links.receivers[kept], links.senders[kept], links.weights()[kept], device
        )

    @cached_property
    def has_server(self) -> bool:
        return self.roster.server in self.receivers[-1:]

    @cached_property
    def from_byzantine(self) -> np.ndarray:
        return self.roster.rows[self.senders] == BYZANTINE

    @cached_property
    def byzantine_weights(self) -> np.ndarray:
        """By the receiver's row."""
        rows = self.roster.rows[self.receivers]
        count = 1 if self.has_server else len(self.roster.honest)
        return np.bincount(rows, self.weights * self.from_byzantine, minlength=count)

    @cached_property
    def exposed(self) -> list[int]:
        """The rows of the receivers that hear a Byzantine node."""
        return np.unique(self.roster.rows[self.receivers[self.from_byzantine]]).tolist()

    @cached_property
    def groups(self) -> list["Group"]:
        _, firsts, inputs = np.unique(self.receivers, return_index=True, return_counts=True)
        kinds = inputs * (self.roster.server + 1) + np.add.reduceat(
            self.from_byzantine, firsts, dtype=int
        )
        return [
            Group(self, firsts[kinds == kind, None] + np.arange(inputs[kinds == kind][0]))
            for kind in dict.fromkeys(kinds.tolist())
        ]

    @cached_property
    def inputs(self) -> list[dict[int, float]]:
        """For each receiver, the weight of each node that it hears, itself included."""
        inputs: dict[int, dict[int, float]] = {}
        links = zip(self.receivers.tolist(), self.senders.tolist(), self.weights, strict=True)
        for receiver, sender, weight in links:
            inputs.setdefault(receiver, {})[sender] = float(weight)
        return list(inputs.values())

    @property
    def edges(self) -> list[list[int]] | None:
        """Each link once, whichever way it goes. None around a server."""
        if self.has_server:
            return None
        once = (self.receivers < self.senders) | self.from_byzantine
        return np.column_stack([self.receivers, self.senders])[once].tolist()


@dataclass(frozen=True, eq=False)
class Group:
    """Receivers with equally many inputs, and equally many Byzantine ones, served in one call."""

    wiring: Wiring
    links: np.ndarray
    """[r, n] positions in the wiring."""

    @cached_property
    def ids(self) -> list[int]:
        return self.wiring.receivers[self.links[:, 0]].tolist()

    @cached_property
    def senders(self) -> np.ndarray:
        return self.wiring.senders[self.links]

    @cached_property
    def byzantine_links(self) -> np.ndarray:
        return self.links[self.wiring.from_byzantine[self.links]].reshape(len(self.links), -1)

    @property
    def n(self) -> int:
        return self.links.shape[1]

    @property
    def byzantine_count(self) -> int:
        return self.byzantine_links.shape[1]

    @cached_property
    def hear_the_same(self) -> bool:
        weights = self.wiring.weights[self.links]
        return bool((self.senders == self.senders[0]).all() and (weights == weights[0]).all())

    @cached_property
    def rows(self) -> Tensor:
        """[r] each receiver's row in a table of models."""
        return upload(self.wiring.roster.rows[self.ids], self.wiring.device)

    @cached_property
    def weights(self) -> Tensor:
        return upload(self.wiring.weights[self.links], self.wiring.device)

    @cached_property
    def own_column(self) -> Tensor | None:
        """[r, 1] the input that comes from the receiver itself. A server has none."""
        if self.wiring.has_server:
            return None
        is_own = self.senders == np.array(self.ids)[:, None]
        return upload(is_own.argmax(1, keepdims=True), self.wiring.device)

    @cached_property
    def byzantine(self) -> Tensor:
        """[r, n] 1.0 at the Byzantine inputs."""
        return upload(self.wiring.from_byzantine[self.links].astype(float), self.wiring.device)

    @cached_property
    def byzantine_weight(self) -> Tensor:
        return (self.weights * self.byzantine).sum(1, keepdim=True)

    @cached_property
    def honest_part(self) -> "Group":
        """The same receivers without the Byzantine inputs. The weights are not renormalised."""
        honest = ~self.wiring.from_byzantine[self.links]
        return Group(self.wiring, self.links[honest].reshape(len(self.links), -1))

    @cached_property
    def first(self) -> "Group":
        return Group(self.wiring, self.links[:1])

    @cached_property
    def parts(self) -> list["Group"]:
        """So few receivers each that all distances between their inputs fit in memory."""
        size = max(1, MOST_PAIRS // self.n**2)
        return [
            Group(self.wiring, self.links[i : i + size]) for i in range(0, len(self.links), size)
        ]
