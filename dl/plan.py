"""A gossip run's graph, with the adversary seated in it and weights on its links."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import networkx as nx
import numpy as np

from common.errors import InputError, NotApplicable, listing
from common.network.graph_file import require_two_way
from common.network.wiring import Links
from common.run.plan import Plan, chosen_from
from common.streams import seed_for, seeded_globals
from dl.gossip import Gossip
from dl.topologies import TOPOLOGIES, alone, dumbbell, require_few_edges


class GossipPlan(Plan):
    setting = "dl"
    catalog = TOPOLOGIES
    topology = chosen_from(TOPOLOGIES)

    @property
    def has_seats(self) -> bool:
        """Whether the Byzantine nodes are in the topology itself, rather than linked to it."""
        return isinstance(self.config.adversary.links, str) and self.topology.target is not dumbbell

    def graph(self) -> nx.Graph:
        """Over node ids, without self-loops."""
        roster, reached = self.roster, self._linked_to_the_adversary()
        graph = self._graph_on(range(len(roster.names)) if self.has_seats else roster.honest)
        graph.add_nodes_from(roster.byzantine)
        require_few_edges(graph.number_of_edges() + len(reached) * len(roster.byzantine))
        graph.add_edges_from(itertools.product(roster.byzantine, reached))
        if self.topology.target is not alone and not nx.is_connected(graph):
            cut_off = listing(
                roster.names[n] for n in sorted(min(nx.connected_components(graph), key=len))
            )
            hint = " If that is a header, name its columns source and target."
            raise InputError(
                f"The graph is not connected: nothing links {cut_off} "
                f"to the other nodes. Add a link.{hint if self.graph_file else ''}"
            )
        return graph

    def links(self, graph: nx.Graph | None = None) -> Links:
        """Those of the run's own graph, unless given another."""
        heard = (self.graph() if graph is None else graph).adj
        senders_of = [sorted([node, *heard[node]]) for node in range(len(heard))]
        receivers = np.repeat(np.arange(len(heard)), [len(each) for each in senders_of])
        senders = np.concatenate(senders_of)
        if self.mixing == "metropolis":
            return Links(receivers, senders, None)
        if self.mixing == "file":
            return Links(receivers, senders, self._weights_in_file(receivers, senders))
        return Links(receivers, senders, self.node_weights()[senders])

    def _simulation(self, *parts: Any) -> Gossip:
        return Gossip(*parts)

    def _settings(self) -> dict[str, Any]:
        settings, threat, file = super()._settings(), self.config.adversary, self.graph_file
        topology = {"name": "file", "checksum": file.checksum} if file else self.topology.settings()
        if self.attacked:
            links = threat.links if isinstance(threat.links, str) else sorted(set(threat.links))
            settings["adversary"] |= {"links": links, "consistent": threat.consistent}
        elif self.roster.byzantine:  # only whether the absent nodes leave their seats empty matters
            settings["adversary"]["links"] = "graph" if isinstance(threat.links, str) else []
        return settings | {"topology": topology}

    def _linked_to_the_adversary(self) -> Sequence[int]:
        """Beyond the neighbours of its seats."""
        roster, links = self.roster, self.config.adversary.links
        if links == "all":
            return roster.honest
        if isinstance(links, tuple):
            return [roster.honest_id_of(name, "adversary.links") for name in links]
        half = len(roster.honest) // 2
        return () if self.has_seats else roster.honest[half - 1 : half + 1]  # a dumbbell's bridge

    def _graph_on(self, members: Sequence[int]) -> nx.Graph:
        ids: Mapping[Any, int] = {self.roster.names[node]: node for node in members}
        if self.graph_file:
            edges = [edge for edge in self.graph_file.weights if set(edge) <= ids.keys()]
        else:
            made = self._made_by_the_topology(len(members))
            edges, ids = made.edges, ids if set(made) == set(ids) else dict(enumerate(members))
            if set(made) != set(ids):
                raise InputError(
                    f"topology={self.topology.name} must return a graph on the nodes 0 to "
                    f"{len(members) - 1}, or on their names, not on {listing(made)}."
                )
        graph = nx.empty_graph(members)
        graph.add_edges_from((ids[a], ids[b]) for a, b in edges if a != b)
        return graph

    def _made_by_the_topology(self, nodes: int) -> nx.Graph:
        with seeded_globals(self.config.seed, "topology"):
            made = self.topology.call_with(nodes=nodes, seed=seed_for(self.config.seed, "topology"))
        # A matrix or a dictionary of neighbours can be one-sided too. A list of links cannot.
        sided = isinstance(made, Mapping) or hasattr(made, "shape")
        require_two_way(nx.DiGraph(made) if sided else made, f"topology={self.topology.name}")
        return nx.Graph(made)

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
