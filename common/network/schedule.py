"""Who takes part in each round, and which messages arrive.

The control and the attacked run are two schedules. Every draw goes by the honest nodes' ranks, so
FL and DL, and a run and its control, see the same absences.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from common.config import Network
from common.network.roster import BYZANTINE, Roster
from common.network.wiring import Links, Wiring
from common.streams import stream, uniform_by_key


class Round(NamedTuple):
    wiring: Wiring
    """The messages that arrive."""
    active: np.ndarray
    """By id. It holds the Byzantine nodes that watch, even if they have not joined."""
    trains: np.ndarray | None
    """The ranks of the active honest nodes, or None for all."""
    overheard: np.ndarray
    """The ranks of those whose update reaches a Byzantine node on time."""
    sent: np.ndarray
    """Messages from each node, the server last. Those among Byzantine nodes do not count."""
    losses: tuple[int, int]
    """Of the honest nodes' messages, how many were lost, and how many were sent."""


class _Sent(NamedTuple):
    links: Links
    delays: np.ndarray
    """In rounds, and -1 for a message that is lost."""


@dataclass(frozen=True)
class Schedule:
    roster: Roster
    links: Links | Callable[[int], Links]
    """With the Byzantine nodes. A function gives those of a round."""
    device: torch.device
    network: Network = field(default_factory=Network)
    seed: int = 0
    adversary_joins: int | None = None
    """The first round with the Byzantine nodes. In the control there is none."""
    adversary_sampled: bool = True
    _recent: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __getitem__(self, round: int) -> Round:
        return self.exchange(round, 0)

    def exchange(self, round: int, number: int) -> Round:
        """A round's gossip steps differ only in what is lost."""
        network, attacked = self.network, self.is_attacked(round)
        if self.is_static:
            return self.full if attacked else self.honest
        if not (network.loss or network.delay or self.redraws):
            key: tuple = (round // network.spell, attacked)
        else:
            key = (round, number if network.loss else 0, attacked)
        return self._cached(key, lambda: self._draw(round, number, attacked))

    def is_attacked(self, round: int) -> bool:
        return self.adversary_joins is not None and round >= self.adversary_joins

    @property
    def redraws(self) -> bool:
        return not isinstance(self.links, Links)

    @cached_property
    def is_static(self) -> bool:
        network = self.network
        return network.participation == 1 and not (network.loss or network.delay or self.redraws)

    @property
    def has_server(self) -> bool:
        return self.full.wiring.has_server

    @cached_property
    def full(self) -> Round:
        """The first round's links, with every node present and every message on time."""
        return self._ideal(attacked=True)

    @cached_property
    def honest(self) -> Round:
        """The same without the Byzantine nodes."""
        return self._ideal(attacked=False)

    @cached_property
    def as_planned(self) -> Schedule:
        """With nothing lost or late, which is all that a node can know in advance."""
        if not (self.network.loss or self.network.delay):
            return self
        return dataclasses.replace(self, network=self.network.replace({"loss": 0, "delay": 0}))

    def _ideal(self, attacked: bool) -> Round:
        links, everyone = self._links_in(0), np.ones(self.roster.server + 1, bool)
        return self._round(_Sent(links, np.zeros_like(links.senders)), links, everyone, attacked)

    def _draw(self, round: int, number: int, attacked: bool) -> Round:
        active, now = self._active(round), self._sent(round, number)
        arriving = now.links.select(now.delays == 0) if now.delays.any() else now.links
        for age in range(1, min(self.network.delay, round) + 1):
            links, delays = self._sent(round - age, number)
            arriving = arriving.with_late(
                links.select((delays == age) & active[links.receivers]), age
            )
        return self._round(now, arriving, active, attacked)

    def _round(self, sent: _Sent, arriving: Links, active: np.ndarray, attacked: bool) -> Round:
        rows, is_honest = self.roster.rows, self._is_honest
        from_honest, to_honest = is_honest[sent.links.senders], is_honest[sent.links.receivers]
        counted = sent.links.receivers != sent.links.senders
        counted &= (from_honest | to_honest) if attacked else (from_honest & to_honest)
        counts = np.bincount(sent.links.senders[counted], minlength=len(rows))
        losses = int((sent.delays[counted] < 0).sum()), int(counts[self._honest_ids].sum())
        overheard = np.unique(
            rows[sent.links.senders[from_honest & ~to_honest & (sent.delays == 0)]]
        )
        absent = None
        if not attacked:
            from_honest, to_honest = is_honest[arriving.senders], is_honest[arriving.receivers]
            absent = np.bincount(arriving.receivers[~from_honest], minlength=len(rows))
            arriving = arriving.select(from_honest & to_honest)
        wiring = Wiring.of(arriving, self.roster, self.device, self._has_server, absent)
        trains = active[self._honest_ids]
        return Round(
            wiring, active, None if trains.all() else trains.nonzero()[0], overheard, counts, losses
        )

    def _sent(self, round: int, number: int) -> _Sent:
        def draw() -> _Sent:
            links, active, network = self._links_in(round), self._active(round), self.network
            if network.participation < 1:
                links = links.select(active[links.receivers] & active[links.senders])
            delays = np.zeros_like(links.senders)
            if network.loss or network.delay:
                # The server's broadcast is reliable, and so are the adversary's messages.
                at_risk = self._is_honest[links.senders] & (links.senders != self.roster.server)
                at_risk &= links.senders != links.receivers
                pairs = self._stable_ids[links.senders] << 32 | self._stable_ids[links.receivers]
                if network.delay:
                    draws = uniform_by_key(pairs, self.seed, "delay", round)
                    delays = (draws * (network.delay + 1)).astype(int) * at_risk
                if network.loss:
                    draws = uniform_by_key(pairs, self.seed, "loss", round, number)
                    delays[at_risk & (draws < network.loss)] = -1
            return _Sent(links, delays)

        return self._cached(("sent", round, number), draw)

    def _active(self, round: int) -> np.ndarray:
        """That share of the honest nodes, and each Byzantine one with that chance."""
        share, spell = self.network.participation, round // self.network.spell

        def draw() -> np.ndarray:
            active = np.ones(self.roster.server + 1, bool)
            if share < 1:
                honest, byzantine = self._honest_ids, list(self.roster.byzantine)
                draws = stream(self.seed, "participation", spell).random(
                    len(honest) + len(byzantine)
                )
                count = max(1, int(share * len(honest) + 0.5))
                active[honest[draws[: len(honest)].argsort()[count:]]] = False
                active[byzantine] = draws[len(honest) :] < (share if self.adversary_sampled else 1)
            return active

        return self._cached(("active", spell), draw)

    def _links_in(self, round: int) -> Links:
        return self.links if isinstance(self.links, Links) else self.links(round)

    def _cached(self, key: tuple, draw: Callable[[], Any]) -> Any:
        if key not in self._recent:
            self._recent[key] = draw()
            while len(self._recent) > 3 * (self.network.delay + self.network.gossip_steps + 1):
                del self._recent[next(iter(self._recent))]
        return self._recent[key]

    @cached_property
    def _is_honest(self) -> np.ndarray:
        return self.roster.rows != BYZANTINE

    @cached_property
    def _honest_ids(self) -> np.ndarray:
        return np.array(self.roster.honest)

    @cached_property
    def _stable_ids(self) -> np.ndarray:
        """The honest nodes' ranks, and then the others."""
        return np.argsort([*self.roster.honest, *self.roster.byzantine, self.roster.server])

    @cached_property
    def _has_server(self) -> bool:
        return self.roster.server in self._links_in(0).receivers
