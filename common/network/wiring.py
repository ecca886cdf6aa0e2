"""Who hears whom, and with what weight. FL is the wiring with one receiver, the server."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from common.aggregators.inbox import Inbox, Pool
from common.network.roster import Roster

BYZANTINE = -1
MOST_PAIRS = 2**22


@dataclass(frozen=True, eq=False)
class Group:
    """Receivers with equally many inputs, and equally many Byzantine ones among them."""

    ids: tuple[int, ...]
    """The receivers' ranks; 0 for the server."""
    senders: tuple[tuple[int, ...], ...]
    """Each receiver's inputs in node order: an honest rank, or BYZANTINE."""
    nodes: tuple[tuple[int, ...], ...]
    """The same inputs by node id."""
    shares: tuple[tuple[float, ...], ...]
    server: bool
    device: torch.device

    @cached_property
    def byzantine_count(self) -> int:
        return self.senders[0].count(BYZANTINE)

    @cached_property
    def alike(self) -> bool:
        """All receivers hear the same senders with the same weights."""
        return len(set(zip(self.nodes, self.shares, strict=True))) == 1

    @cached_property
    def index(self) -> Tensor:
        return torch.tensor(self.senders, device=self.device)

    @cached_property
    def weights(self) -> Tensor:
        return torch.tensor(self.shares, dtype=torch.float64, device=self.device)

    @cached_property
    def rows(self) -> Tensor:
        return torch.tensor(self.ids, device=self.device)

    @cached_property
    def own_column(self) -> Tensor | None:
        return None if self.server else (self.index == self.rows[:, None]).byte().argmax(1, True)

    @cached_property
    def byzantine(self) -> Tensor:
        """[r, n] 1.0 at the Byzantine inputs."""
        return (self.index == BYZANTINE).double()

    @cached_property
    def byzantine_weight(self) -> Tensor:
        return (self.weights * self.byzantine).sum(1, keepdim=True)

    @cached_property
    def honest_part(self) -> "Group":
        """The same receivers without the Byzantine inputs. The weights are not renormalised."""
        kept = [
            [column for column in zip(*row, strict=True) if column[0] != BYZANTINE]
            for row in zip(self.senders, self.nodes, self.shares, strict=True)
        ]
        senders, nodes, shares = zip(*(zip(*row, strict=True) for row in kept), strict=True)
        return Group(self.ids, senders, nodes, shares, self.server, self.device)

    @cached_property
    def first(self) -> "Group":
        return self._select(slice(1))

    @cached_property
    def parts(self) -> list["Group"]:
        """So few receivers each that all distances between their inputs fit in memory."""
        count = max(1, MOST_PAIRS // len(self.senders[0]) ** 2)
        firsts = range(0, len(self.ids), count)
        return [self._select(slice(i, i + count)) for i in firsts] if len(firsts) > 1 else [self]

    def _select(self, rows: slice) -> "Group":
        tables = (table[rows] for table in (self.ids, self.senders, self.nodes, self.shares))
        return Group(*tables, self.server, self.device)  # type: ignore[call-arg, arg-type]

    def index_with(self, first_message: int, shared: bool) -> Tensor:
        """Pool rows, when forged messages follow from that row: one in all, or one a receiver."""
        if (first_message, shared) not in self._indices:
            own_message = 0 if shared else torch.arange(len(self.ids), device=self.device)[:, None]
            forged = self.index.where(self.index != BYZANTINE, first_message + own_message)
            self._indices[first_message, shared] = forged
        return self._indices[first_message, shared]

    @cached_property
    def _indices(self) -> dict[tuple[int, bool], Tensor]:
        return {}

    def inbox(
        self, pool: Pool, starts: Tensor, index: Tensor | None = None, **context: Any
    ) -> Inbox:
        """For gossip, the pool must begin with the honest updates in rank order."""
        return Inbox(
            pool,
            self.index if index is None else index,
            self.weights,
            self.rows,
            self.ids,
            sender_ids=self.nodes,
            centres=starts if self.server else pool.vectors[: len(starts)],
            starts=starts,
            own_column=self.own_column,
            **context,
        )


@dataclass(frozen=True, eq=False)
class Wiring:
    roster: Roster
    inputs: Sequence[Mapping[int, float]]
    """For each receiver, the weight of each node that it hears, itself included."""
    server: bool
    device: torch.device

    @cached_property
    def groups(self) -> list[Group]:
        members = defaultdict(list)
        for receiver, inputs in enumerate(self.inputs):
            nodes = tuple(sorted(inputs))
            senders = tuple(self.roster.ranks.get(node, BYZANTINE) for node in nodes)
            shares = tuple(inputs[node] for node in nodes)
            members[len(senders), senders.count(BYZANTINE)].append(
                (receiver, senders, nodes, shares)
            )
        tables = (tuple(zip(*rows, strict=True)) for rows in members.values())
        return [
            Group(ids, senders, nodes, shares, self.server, self.device)
            for ids, senders, nodes, shares in tables
        ]

    @cached_property
    def byzantine_weights(self) -> list[float]:
        ranks = self.roster.ranks
        return [sum(w for node, w in inputs.items() if node not in ranks) for inputs in self.inputs]

    @cached_property
    def exposed(self) -> list[int]:
        """The receivers next to a Byzantine node."""
        return [receiver for receiver, weight in enumerate(self.byzantine_weights) if weight]

    @cached_property
    def order(self) -> Tensor:
        """Each receiver's position when the groups are laid end to end."""
        return torch.cat([group.rows for group in self.groups]).argsort()

    @cached_property
    def messages_sent(self) -> Counter[int | None]:
        """Models that each node sends in a round, None being the server. Links carry both ways."""
        sent: Counter[int | None] = Counter()
        for rank, inputs in enumerate(self.inputs):
            receiver = None if self.server else self.roster.honest[rank]
            sent.update(node for node in inputs if node != receiver)
            sent[receiver] += sum(self.server or node not in self.roster.ranks for node in inputs)
        return sent

    @property
    def edges(self) -> list[tuple[int, int]] | None:
        """The links that reach an honest node; None around a server."""
        if self.server:
            return None
        pairs = (
            (a, b)
            for a, inputs in zip(self.roster.honest, self.inputs, strict=True)
            for b in inputs
        )
        return [(a, b) for a, b in pairs if a < b or b not in self.roster.ranks]

    def name_of(self, receiver: int) -> str:
        return "the server" if self.server else f"node {self.roster.honest_names[receiver]}"
