"""Who takes part, by name, and which of them are Byzantine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from common.config import MAX_NODES, Threat
from common.data.delimited import folded
from common.errors import InputError, NotApplicable, listing, unknown

BYZANTINE = -1


@dataclass(frozen=True)
class Roster:
    """A node's id is its position in `names`. An honest node's rank is its position in `honest`.

    Data and random streams go by rank, so moving the adversary's seat changes neither.
    """

    names: tuple[str, ...]
    byzantine: tuple[int, ...]

    @classmethod
    def of(cls, names: Sequence[str], threat: Threat, seats: Callable[[], Sequence[int]]) -> Roster:
        """`seats` gives all ids, in the order in which the adversary takes them."""
        if len(names) > MAX_NODES:
            raise InputError(f"There are {len(names):,} nodes. The limit is {MAX_NODES:,}.")
        if len(set(names)) < len(names):
            raise InputError("A name appears twice in nodes. Give each node its own.")
        everyone = cls(tuple(names), ())
        count = threat.count
        if threat.fraction is not None:
            if count is not None:
                raise InputError("adversary.fraction takes the place of adversary.count. Set one.")
            count = int(threat.fraction * len(names) + 0.5)
            if threat.fraction and not count:
                raise InputError(f"adversary.fraction={threat.fraction} is less than one node.")
        if threat.nodes is None:
            count = 1 if count is None else count
            byzantine = sorted(seats()[:count]) if count < len(names) else list(range(count))
        else:
            byzantine = sorted({everyone.id_of(name, "adversary.nodes") for name in threat.nodes})
            if count not in (None, len(byzantine)):
                raise InputError(
                    f"{count} nodes are to be Byzantine, but adversary.nodes names "
                    f"{listing(threat.nodes)}. Leave adversary.count and .fraction out."
                )
        if len(byzantine) >= len(names):
            raise InputError(
                f"{len(byzantine)} Byzantine nodes of {len(names)} leave no honest one. "
                "Lower adversary.count, or raise nodes, which counts the Byzantine ones too. "
                "If there are sites or a graph file, they set the nodes."
            )
        return cls(tuple(names), tuple(byzantine))

    @cached_property
    def honest(self) -> tuple[int, ...]:
        return tuple(sorted(set(range(len(self.names))) - set(self.byzantine)))

    @cached_property
    def ranks(self) -> dict[int, int]:
        return {node: rank for rank, node in enumerate(self.honest)}

    @property
    def server(self) -> int:
        """Its id comes after the clients'."""
        return len(self.names)

    @cached_property
    def rows(self) -> np.ndarray:
        """By id, a node's row in a table of models: its rank, 0 for the server, or BYZANTINE."""
        return np.array([*(self.ranks.get(node, BYZANTINE) for node in range(self.server)), 0])

    def describe(self, node: int) -> str:
        return "the server" if node == self.server else f"node {self.names[node]}"

    @cached_property
    def honest_names(self) -> list[str]:
        return [self.names[node] for node in self.honest]

    @cached_property
    def byzantine_names(self) -> list[str]:
        return [self.names[node] for node in self.byzantine]

    def require_sites(self, sites: Sequence[str], with_training_data: Sequence[str]) -> None:
        nodes, trained = set(map(folded, self.names)), set(map(folded, with_training_data))
        faults = []
        if strays := [site for site in sites if folded(site) not in nodes]:
            faults.append(f"Sites that are not nodes: {listing(strays)}.")
        if empty := [name for name in self.honest_names if folded(name) not in trained]:
            faults.append(f"Honest nodes without training data: {listing(empty)}.")
        if sites and faults:
            raise InputError(
                f"{' '.join(faults)} Spell each site alike in the data and the graph. "
                "Only nodes named in adversary.nodes need no data."
            )

    def id_of(self, name: str, key: str) -> int:
        if name not in self.names:
            raise unknown(f"node in {key}:", name, self.names)
        return self.names.index(name)

    def honest_id_of(self, name: str, key: str) -> int:
        if (node := self.id_of(name, key)) not in self.ranks:
            raise NotApplicable(
                f"{key} names node {name}, which is Byzantine. "
                f"Choose among the honest nodes: {listing(self.honest_names)}."
            )
        return node
