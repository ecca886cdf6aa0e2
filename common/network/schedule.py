"""Each round's wiring and traffic. The control and the attacked run are two schedules."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from common.network.roster import BYZANTINE, Roster
from common.network.wiring import Links, Wiring


class Round(NamedTuple):
    wiring: Wiring
    sent: np.ndarray
    """Messages from each node, the server last. Those among Byzantine nodes do not count."""


@dataclass(frozen=True)
class Schedule:
    roster: Roster
    links: Links
    device: torch.device
    adversary_joins: int | None = None
    """The first round with the Byzantine nodes. In the control there is none."""

    def __getitem__(self, round: int) -> Round:
        return self.full if self.is_attacked(round) else self.honest

    @property
    def has_server(self) -> bool:
        return self.full.wiring.has_server

    def is_attacked(self, round: int) -> bool:
        return self.adversary_joins is not None and round >= self.adversary_joins

    @cached_property
    def full(self) -> Round:
        return self._round(self.links)

    @cached_property
    def honest(self) -> Round:
        is_honest = self.roster.rows != BYZANTINE
        links = self.links
        return self._round(links.select(is_honest[links.receivers] & is_honest[links.senders]))

    def _round(self, links: Links) -> Round:
        is_honest, receivers, senders = (
            self.roster.rows != BYZANTINE,
            links.receivers,
            links.senders,
        )
        counted = (receivers != senders) & (is_honest[receivers] | is_honest[senders])
        sent = np.bincount(senders[counted], minlength=len(is_honest))
        return Round(Wiring.of(links, self.roster, self.device), sent)
