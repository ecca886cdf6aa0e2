"""Who hears whom in one exchange, and with what weight. FL's server is one more node."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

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
    ages: np.ndarray | None = None
    """How many rounds ago each message was sent, if any is late."""

    @classmethod
    def between(cls, nodes: int, receivers: np.ndarray, senders: np.ndarray) -> Self:
        """From pairs in any order. Every node also hears itself."""
        own = np.arange(nodes)
        keys = np.sort(np.concatenate([receivers << 32 | senders, own << 32 | own]))
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        return cls(keys >> 32, keys & 2**32 - 1, None)

    @classmethod
    def around_server(cls, roster: Roster, sizes: np.ndarray) -> Self:
        """Each client's downlink, then the uplinks, which weigh as `sizes`."""
        clients, server = np.arange(roster.server), np.full(roster.server, roster.server)
        return cls(
            np.concatenate([clients, server]),
            np.concatenate([server, clients]),
            np.concatenate([np.ones(len(clients)), sizes]),
        )

    def select(self, kept: np.ndarray) -> Links:
        columns: Any = (None if it is None else it[kept] for it in vars(self).values())
        return Links(*columns)

    def with_late(self, late: Links, age: int) -> Links:
        """Of two messages from one sender, a receiver keeps the newer."""
        ages = np.zeros_like(self.senders) if self.ages is None else self.ages
        both = Links(
            np.concatenate([self.receivers, late.receivers]),
            np.concatenate([self.senders, late.senders]),
            None if late.strengths is None else np.append(self.strengths, late.strengths),  # type: ignore[arg-type]
            np.concatenate([ages, np.full_like(late.senders, age)]),
        )
        return both.select(np.unique(both.receivers << 32 | both.senders, return_index=True)[1])

    def weights(self) -> np.ndarray:
        """Each receiver's sum to 1."""
        receivers, senders = self.receivers, self.senders
        if self.strengths is not None:
            return self.strengths / np.bincount(receivers, self.strengths)[receivers]
        inputs, is_own = np.bincount(receivers, minlength=senders.max() + 1), receivers == senders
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
    has_server: bool = False
    ages: np.ndarray | None = None
    absent: np.ndarray | None = None
    """Without the adversary: by id, the Byzantine inputs that a node would have with it."""

    @classmethod
    def of(
        cls,
        links: Links,
        roster: Roster,
        device: torch.device,
        has_server: bool = False,
        absent: np.ndarray | None = None,
    ) -> Self:
        receivers = links.receivers
        kept = receivers == roster.server if has_server else roster.rows[receivers] != BYZANTINE
        ages, weights = None if links.ages is None else links.ages[kept], links.weights()[kept]
        return cls(
            roster, receivers[kept], links.senders[kept], weights, device, has_server, ages, absent
        )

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
    def groups(self) -> list[Group]:
        return self._grouped(padded=False)

    @cached_property
    def padded_groups(self) -> list[Group]:
        """Fewer calls for a method to which an input without weight makes no difference."""
        return self._grouped(padded=True)

    @cached_property
    def mixed_groups(self) -> list[Group]:
        """Padded, and fewer still, for a rule that does not ask how many inputs are Byzantine."""
        return self._grouped(padded=True, mixed=True)

    def _grouped(self, padded: bool, mixed: bool = False) -> list[Group]:
        counts, byzantine = np.bincount(self.receivers).tolist(), self.absent
        if byzantine is None:
            byzantine = np.bincount(self.receivers, self.from_byzantine)
        kinds, first, most = defaultdict(list), 0, max(counts, default=0)
        for count, hostile in zip(counts, byzantine.tolist(), strict=False):
            if count:  # padding at most quadruples a receiver's inputs
                size = int(math.log(most / count, 4)) if padded else count
                kinds[size, 0 if mixed else hostile].append((first, count))
                first += count
        return [self._group(*np.array(spans).T[:, :, None]) for spans in kinds.values()]

    def _group(self, firsts: np.ndarray, counts: np.ndarray) -> Group:
        """From [r, 1] each receiver's first link, and how many it has."""
        links = firsts + np.arange(counts.max())
        if counts.min() == links.shape[1]:
            return Group(self, links)
        own = np.flatnonzero(self.senders == self.receivers)
        return Group(
            self, np.where(links < firsts + counts, links, own[own.searchsorted(firsts)]), counts
        )

    @cached_property
    def inputs(self) -> list[dict[int, float]]:
        """For each receiver, the weight of each node that it hears, itself included."""
        inputs: dict[int, dict[int, float]] = {}
        links = zip(self.receivers.tolist(), self.senders.tolist(), self.weights, strict=True)
        for receiver, sender, weight in links:
            inputs.setdefault(receiver, {})[sender] = float(weight)
        return list(inputs.values())

    @property
    def edges(self) -> np.ndarray | None:
        """Each link once, whichever way it goes. None around a server."""
        if self.has_server:
            return None
        pairs = np.sort([self.receivers, self.senders], axis=0).T
        keys = np.unique((pairs[:, 0] << 32 | pairs[:, 1])[self.receivers != self.senders])
        return np.column_stack(divmod(keys, 2**32))


@dataclass(frozen=True, eq=False)
class Group:
    """Receivers with equally many inputs, and equally many Byzantine ones, served in one call."""

    wiring: Wiring
    links: np.ndarray
    """[r, n] positions in the wiring."""
    real_inputs: np.ndarray | None = None
    """[r, 1] if it is padded. The further inputs repeat the receiver's own, and weigh nothing."""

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

    @cached_property
    def byzantine_count(self) -> int:
        """The most that a receiver has. They differ only in a mixed group."""
        return int(self.wiring.from_byzantine[self.links].sum(1).max())

    @cached_property
    def attackers(self) -> np.ndarray:
        """[r, byzantine_count] which Byzantine nodes send, counting them from 0."""
        return np.searchsorted(
            self.wiring.roster.byzantine, self.wiring.senders[self.byzantine_links]
        )

    @property
    def absent_count(self) -> int:
        return 0 if self.wiring.absent is None else int(self.wiring.absent[self.ids[0]])

    @cached_property
    def hear_the_same(self) -> bool:
        if self.real_inputs is not None or (self.senders != self.senders[0]).any():
            return False
        weights = self.wiring.weights[self.links]
        return bool((weights == weights[0]).all())

    @cached_property
    def rows(self) -> Tensor:
        """[r] each receiver's row in a table of models."""
        return upload(self.wiring.roster.rows[self.ids], self.wiring.device)

    @cached_property
    def weights(self) -> Tensor:
        weights = self.wiring.weights[self.links]
        if self.real_inputs is not None:
            weights *= np.arange(self.n) < self.real_inputs
        return upload(weights, self.wiring.device)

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
    def honest_part(self) -> Group:
        """The same receivers without the Byzantine inputs. The weights are not renormalised."""
        honest = ~self.wiring.from_byzantine[self.links]
        real = None if self.real_inputs is None else self.real_inputs - self.byzantine_count
        return Group(self.wiring, self.links[honest].reshape(len(self.links), -1), real)

    @cached_property
    def first(self) -> Group:
        return Group(self.wiring, self.links[:1])

    @cached_property
    def parts(self) -> list[Group]:
        """So few receivers each that all distances between their inputs fit in memory."""
        size = max(1, MOST_PAIRS // self.n**2)
        return [
            Group(self.wiring, self.links[i : i + size]) for i in range(0, len(self.links), size)
        ]
