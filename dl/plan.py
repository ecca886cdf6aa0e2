"""A gossip run's graph, with the adversary seated in it and weights on its links."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from common.errors import InputError, NotApplicable, listing
from common.network.wiring import Links
from common.run.gossip import Gossip
from common.run.plan import Plan
from common.run.setup import chosen_from
from common.streams import seed_for, seeded_globals
from dl.topologies import TOPOLOGIES, Peers, alone, dumbbell, require_few_edges

Ends = tuple[np.ndarray, np.ndarray]
"""Receivers and senders."""


class GossipPlan(Plan):
    setting = "dl"
    catalog = TOPOLOGIES
    topology = chosen_from(TOPOLOGIES)

    @property
    def has_seats(self) -> bool:
        """Whether the Byzantine nodes are in the topology itself, rather than linked to it."""
        return isinstance(self.config.adversary.links, str) and self.topology.target is not dumbbell

    @property
    def redraws(self) -> bool:
        return "round" in self.topology.parameters

    def graph(self, round: int = 0) -> nx.Graph:
        """Over node ids, without self-loops. A directed edge points to the node that hears."""
        links = self._heard(round)
        ends = zip(links.senders.tolist(), links.receivers.tolist(), strict=True)
        pairs = {(a, b) for a, b in ends if a != b}
        is_directed = any((b, a) not in pairs for a, b in pairs)
        graph = nx.empty_graph(len(self.roster.names), nx.DiGraph if is_directed else nx.Graph)
        graph.add_edges_from(sorted(pairs))
        return graph

    def links(self) -> Links | Callable[[int], Links]:
        if self.redraws:
            return lambda round: self._weighted(self._heard(round))
        return self._weighted(self._heard(0))

    def links_of(self, graph: nx.Graph) -> Links:
        return self._weighted(Links.between(len(graph), *_ends(graph, range(len(graph)))))

    def _simulation(self, *parts: Any) -> Gossip:
        if self.attacked and self.config.adversary.server:
            raise NotApplicable(
                "adversary.server=true needs a server. Run it with python -m fl.main."
            )
        if self.network.delay and self.network.gossip_steps > 1:
            raise NotApplicable(
                "network.delay counts whole rounds, so it cannot go with several gossip steps. "
                "Leave network.gossip_steps at 1."
            )
        return Gossip(*parts)

    def _settings(self) -> dict[str, Any]:
        settings, threat, file = super()._settings(), self.config.adversary, self.graph_file
        topology = {"name": "file", "checksum": file.checksum} if file else self.topology.settings()
        if self.attacked:
            links = threat.links if isinstance(threat.links, str) else sorted(set(threat.links))
            settings["adversary"] |= {"links": links, "consistent": threat.consistent}
        elif self.roster.byzantine:  # only whether the absent nodes leave their seats empty matters
            settings["adversary"]["links"] = "graph" if isinstance(threat.links, str) else []
        if self.attacked and threat.server:
            settings["adversary"]["server"] = True
        return settings | {"topology": topology}

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if self.config.algorithm == "gradient_tracking" and self.mixing != "metropolis":
            notes.append(
                "Gradient tracking is exact only under doubly stochastic weights. On a graph "
                "with unequal degrees, absences included, set mixing=metropolis."
            )
        return notes

    def _linked_to_the_adversary(self) -> Sequence[int]:
        """Beyond the neighbours of its seats."""
        roster, links = self.roster, self.config.adversary.links
        if links == "all":
            return roster.honest
        if isinstance(links, tuple):
            return [roster.honest_id_of(name, "adversary.links") for name in links]
        half = len(roster.honest) // 2
        return () if self.has_seats else roster.honest[half - 1 : half + 1]  # a dumbbell's bridge

    def _heard(self, round: int) -> Links:
        roster, reached = self.roster, self._linked_to_the_adversary()
        members = range(len(roster.names)) if self.has_seats else roster.honest
        receivers, senders = self._ends_among(members, roster.names, round)
        if reached:
            require_few_edges(len(senders) / 2 + len(reached) * len(roster.byzantine))
            ours, theirs = np.meshgrid(roster.byzantine, reached)
            receivers = np.r_[receivers, ours.ravel(), theirs.ravel()]
            senders = np.r_[senders, theirs.ravel(), ours.ravel()]
        links = Links.between(len(roster.names), receivers, senders)
        if self.topology.target is not alone and not self.redraws:
            self._require_connected(links)
        return links

    def _ends_among(self, members: Sequence[int], names: Sequence[str], round: int) -> Ends:
        by_name = {names[node]: node for node in members}
        if self.graph_file:
            among = (pair for pair in self.graph_file.weights if by_name.keys() >= set(pair))
            pairs = [(by_name[a], by_name[b]) for a, b in among]
            receivers, senders = np.array(pairs, int).reshape(-1, 2).T
            return receivers, senders
        made = self._made_by_the_topology(len(members), round)
        if isinstance(made, Peers):
            nodes = np.asarray(members)
            return nodes.repeat(made.heard.shape[1]), nodes[made.heard.ravel()]
        ids: Mapping = by_name if set(made) == set(by_name) else dict(enumerate(members))
        if set(made) != set(ids):
            raise InputError(
                f"topology={self.topology.name} must return a graph on the nodes 0 to "
                f"{len(members) - 1}, or on their names, not on {listing(made)}."
            )
        return _ends(made, ids)

    def _made_by_the_topology(self, nodes: int, round: int) -> nx.Graph | Peers:
        offered = {"nodes": nodes, "seed": self._topology_seed, "round": round}
        if not self.topology.source:
            return self.topology.call_with(**offered)
        with seeded_globals(self.config.seed, "topology", *([round] if self.redraws else [])):
            made = self.topology.call_with(**offered)
        if isinstance(made, nx.Graph):
            return made
        # A matrix or a dictionary of neighbours can be one-sided. A list of links cannot.
        may_be_directed = isinstance(made, Mapping) or hasattr(made, "shape")
        return nx.DiGraph(made) if may_be_directed else nx.Graph(made)

    @cached_property
    def _topology_seed(self) -> int:
        return seed_for(self.config.seed, "topology")

    def _seated_graph(self, names: Sequence[str]) -> nx.Graph | None:
        if self.redraws or not self.has_seats:
            return None
        receivers, senders = self._ends_among(range(len(names)), names, 0)
        graph = nx.empty_graph(len(names), nx.DiGraph)
        graph.add_edges_from(
            (a, b) for a, b in zip(senders.tolist(), receivers.tolist(), strict=True) if a != b
        )
        return graph

    def _require_connected(self, links: Links) -> None:
        matrix = coo_array((np.ones(len(links.senders), bool), (links.receivers, links.senders)))
        count, parts = connected_components(matrix, directed=False)
        if count > 1:
            smallest = np.flatnonzero(parts == np.bincount(parts).argmin())
            cut_off = listing(self.roster.names[node] for node in smallest)
            hint = " If that is a header, name its columns source and target."
            raise InputError(
                f"The graph is not connected: nothing links {cut_off} "
                f"to the other nodes. Add a link.{hint if self.graph_file else ''}"
            )

    def _weighted(self, links: Links) -> Links:
        if self.mixing == "metropolis":
            return links
        if self.mixing == "file":
            return dataclasses.replace(
                links, strengths=self._weights_in_file(links.receivers, links.senders)
            )
        return dataclasses.replace(links, strengths=self.node_weights()[links.senders])

    def _weights_in_file(self, receivers: np.ndarray, senders: np.ndarray) -> np.ndarray:
        names, file = self.roster.names, self.graph_file
        if file is None:
            raise NotApplicable("mixing=file needs topology=file. Choose another mixing.")
        weights = file.weights | {(name, name): own for name, own in file.own_weights.items()}
        pairs = [(names[a], names[b]) for a, b in zip(receivers, senders, strict=True)]
        if not weights.keys() >= set(pairs):
            raise NotApplicable(
                "The graph file has no weights for the links that adversary.links adds. "
                "Set mixing=uniform."
            )
        return np.array([weights[pair] for pair in pairs])


def _ends(graph: nx.Graph, ids: Any) -> Ends:
    heard = graph.pred if graph.is_directed() else graph.adj
    receivers = np.repeat([ids[node] for node in heard], [len(others) for others in heard.values()])
    senders = [ids[other] for others in heard.values() for other in others]
    return receivers.astype(int), np.array(senders, int)
