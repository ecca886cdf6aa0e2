"""The run's graph with the adversary seated in it, and the mixing weights on its edges."""

import itertools
from collections.abc import Mapping, Sequence

import networkx as nx

from common.catalog import Chosen
from common.errors import InputError, NotApplicable, listing
from common.network.graph_file import require_two_way
from common.network.wiring import Wiring
from common.run.plan import Plan
from common.streams import seed_for, seeded_globals
from dl.topologies import dumbbell, require_few_edges


def has_seats(plan: Plan) -> bool:
    """Whether the Byzantine nodes are in the topology itself, rather than linked to it."""
    return isinstance(plan.config.adversary.links, str) and plan.transport.target is not dumbbell


def build_graph(plan: Plan) -> nx.Graph:
    """Over node ids, without self-loops."""
    roster, topology, links = plan.roster, plan.transport, plan.config.adversary.links
    seated = has_seats(plan)
    members = range(len(roster.names)) if seated else roster.honest
    graph = _graph_on(members, plan, topology)
    graph.add_nodes_from(roster.byzantine)

    if links == "all":
        reached: Sequence[int] = roster.honest
    elif isinstance(links, tuple):
        reached = [roster.honest_id_of(name, "adversary.links") for name in links]
    else:  # on a dumbbell, both ends of the bridge
        half = len(roster.honest) // 2
        reached = () if seated else roster.honest[half - 1 : half + 1]
    require_few_edges(graph.number_of_edges() + len(reached) * len(roster.byzantine))
    graph.add_edges_from(itertools.product(roster.byzantine, reached))

    if topology.name != "alone" and not nx.is_connected(graph):
        cut_off = sorted(min(nx.connected_components(graph), key=len))
        hint = (
            " If that is a header, name its columns source and target." if plan.graph_file else ""
        )
        raise InputError(
            "The graph is not connected: nothing links "
            f"{listing(roster.names[n] for n in cut_off)} "
            f"to the other nodes. Add a link.{hint}"
        )
    return graph


def _graph_on(members: Sequence[int], plan: Plan, topology: Chosen) -> nx.Graph:
    names = [plan.roster.names[node] for node in members]
    by_name = dict(zip(names, members, strict=True))
    if plan.graph_file:
        edges = [edge for edge in plan.graph_file.weights if set(edge) <= by_name.keys()]
        ids: Mapping = by_name
    else:
        seed = plan.config.seed
        with seeded_globals(seed, "topology"):
            made = topology.call_with(nodes=len(members), seed=seed_for(seed, "topology"))
        # A matrix or a dictionary of neighbours can be one-sided too. A list of links cannot.
        sided = isinstance(made, Mapping) or hasattr(made, "shape")
        require_two_way(nx.DiGraph(made) if sided else made, f"topology={topology.name}")
        made = nx.Graph(made)
        edges, ids = made.edges, by_name if set(made) == set(names) else dict(enumerate(members))
        if set(made) != set(ids):
            raise InputError(
                f"topology={topology.name} must return a graph on the nodes 0 to "
                f"{len(members) - 1}, "
                f"or on their names, not on {listing(made)}."
            )
    graph = nx.empty_graph(members)
    graph.add_edges_from((ids[a], ids[b]) for a, b in edges if a != b)
    return graph


def mixing_weights(graph: nx.Graph, plan: Plan) -> dict[int, dict[int, float]]:
    """For every node in the graph, its weight on each neighbour and on itself."""
    degree = dict(graph.degree)
    rows = {}
    for node, neighbours in graph.adjacency():
        if plan.mixing == "metropolis":
            row = {other: 1 / (1 + max(degree[node], degree[other])) for other in neighbours}
            row[node] = 1 - sum(row.values())
        elif plan.mixing == "file":
            row = _weights_in_file(plan, node, list(neighbours))
        else:
            row = {other: plan.weight_of(other) for other in (*neighbours, node)}
        total = sum(row.values()) if plan.mixing != "metropolis" else 1.0
        rows[node] = {other: weight / total for other, weight in row.items()}
    return rows


def wiring_of(graph: nx.Graph, plan: Plan) -> Wiring:
    rows = mixing_weights(graph, plan)
    return Wiring(plan.roster, [rows[node] for node in plan.roster.honest], False, plan.device)


def _weights_in_file(plan: Plan, node: int, neighbours: list[int]) -> dict[int, float]:
    names = plan.roster.names
    if plan.graph_file is None:
        raise NotApplicable("mixing=file needs topology=file. Choose another mixing.")
    if any((names[node], names[other]) not in plan.graph_file.weights for other in neighbours):
        raise NotApplicable(
            "The graph file has no weights for the links that adversary.links "
            "adds. Set mixing=uniform."
        )
    row = {other: plan.graph_file.weights[names[node], names[other]] for other in neighbours}
    return row | {node: plan.graph_file.own_weights[names[node]]}
