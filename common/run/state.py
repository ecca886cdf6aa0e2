"""All that a run carries from one round to the next."""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Track:
    """One of the vectors that nodes exchange, and all that is remembered about it."""

    name: str
    values: Tensor
    """[honest nodes, parameters] after the last aggregation."""
    message_bytes: np.ndarray
    """By rank, the size of each node's last message."""
    channel: dict[Any, Any] = field(default_factory=dict)
    adversary: dict[str, Any] = field(default_factory=dict)
    defence: dict[Any, Any] = field(default_factory=dict)
    """The rule's memory, or the attributes of Flower's strategy."""
    in_flight: list[Tensor] = field(default_factory=list)
    """The updates of as many rounds as a message can be late, the newest first."""


@dataclass(frozen=True)
class State:
    """A checkpoint is this value, and two forks of it play out alike."""

    round: int
    """The next one to play, counting from 0."""
    tracks: list[Track]
    """The model, and under gradient tracking its tracker."""
    optimizer: dict[str, Tensor]
    """What each node keeps for its own training, one row a node."""
    bytes_sent: np.ndarray
    """So far, by node, the server last."""
    server_optimizer: dict[str, Any] = field(default_factory=dict)
    accepted: Tensor | None = None
    """The weight that each receiver last gave to Byzantine inputs, where the rule has weights."""

    @property
    def models(self) -> Tensor:
        return self.tracks[0].values

    def fork(self) -> State:
        return copy.deepcopy(self)

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"tracks": [vars(track) for track in self.tracks]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> State:
        tracks: Any = [Track(**track) for track in fields["tracks"]]
        return cls(**fields | {"tracks": tracks})

    def part(self, rank: int | None) -> State:
        """What one honest node needs for a round in another process, or with None the adversary."""
        tracks = [dataclasses.replace(it, values=it.values[:0], defence={}) for it in self.tracks]
        if rank is None:
            tracks = [dataclasses.replace(it, channel={}) for it in tracks]
            return State(self.round, tracks, {}, self.bytes_sent)
        own = [
            Track(it.name, it.values, it.message_bytes, {rank: it.channel.get(rank, {})})
            for it in tracks
        ]
        optimizer = {name: table[rank, None] for name, table in self.optimizer.items()}
        return State(self.round, own, optimizer, self.bytes_sent)

    def merge(self, rank: int | None, part: State) -> None:
        """Take back such a part."""
        for track, theirs in zip(self.tracks, part.tracks, strict=True):
            track.channel.update(theirs.channel)
            track.adversary.update(theirs.adversary)
            if rank is not None:
                track.message_bytes[rank] = theirs.message_bytes[rank]
        for name, row in part.optimizer.items():
            self.optimizer[name][rank] = row[0]
