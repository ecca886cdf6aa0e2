"""Where in the graph the adversary sits."""

import itertools
import math
from collections.abc import Hashable, Sequence

import networkx as nx

from common.config import Config
from common.data.delimited import folded
from common.network.seats import by_exposure
from common.run.plan import Plan
from dl import GossipPlan
from dl.topologies import torus_rows
from study.analysis.runs import Changes, make_plan

_LOOKED_AT = 8  # sets of seats for each one that is wanted, as many may be alike


def extreme_seats(plans: Sequence[Plan]) -> dict[str, list[list[str]]]:
    """The Byzantine nodes' names for each plan, in the best- and the worst-connected seats.

    Where seats are all alike, or the user has placed the adversary, there is just one entry.
    """
    rankings = [_ranking(plan) for plan in plans]
    if not any(rankings):
        return {"": [plan.roster.byzantine_names for plan in plans]}
    count = len(plans[0].roster.byzantine)
    orders = [
        ranking or list(plan.roster.names) for plan, ranking in zip(plans, rankings, strict=True)
    ]
    return {
        "adversary best connected": [order[:count] for order in orders],
        "adversary worst connected": [order[-count:] for order in orders],
    }


def placements(plan: Plan, most: int) -> list[list[str]]:
    """Sets of seats that differ in the graph or in the data around them, the most exposed first.

    Of several seats, it takes those next to each other and those around one node first.
    """
    if not _is_movable(plan):
        return [plan.roster.byzantine_names]
    graph, count = _graph_of(plan), len(plan.roster.byzantine)
    order = sorted(graph, key=by_exposure(graph).__getitem__)[::-1]
    order = [*order[:1], *order[-1:], *order[1:-1]]
    nearest = (_by_distance(graph, node) for node in order[: _LOOKED_AT * most])
    groups = (seats for near in nearest for seats in (near[:count], near[1 : count + 1]))
    found: dict[Hashable, list[str]] = {}
    if count == 1:
        groups = ([node] for node in order)
    sets = itertools.chain(groups, itertools.combinations(order, count))
    for seats in itertools.islice(sets, _LOOKED_AT * most):
        names = [plan.roster.names[node] for node in sorted(seats)]
        found.setdefault(_likeness(plan, graph, set(seats)), names)
        if len(found) == most:
            break
    return list(found.values())


def grown_from(plan: Plan, count: int) -> list[list[str]]:
    """That many seats, from the adversary's own: next to them, or around a neighbour of theirs."""
    own, names, graph = list(plan.roster.byzantine), plan.roster.names, _graph_of(plan)
    near = _by_distance(graph, own[0])
    victim = next(node for node in near if node not in own)
    around = [node for node in _by_distance(graph, victim) if node != victim]
    sets = [list(dict.fromkeys([*own, *further]))[:count] for further in (near, around)]
    distinct = {_likeness(plan, graph, set(seats)): seats for seats in sets}
    return [[names[node] for node in sorted(seats)] for seats in distinct.values()]


def varies_with_the_seed(plan: Plan) -> bool:
    """Whether what surrounds a seat does."""
    if not isinstance(plan, GossipPlan):
        return False
    drawn_shards = "rng" in plan.partition.parameters and not (plan.data.sites or _is_iid(plan))
    return drawn_shards or "seed" in plan.topology.parameters


def _likeness(plan: Plan, graph: nx.Graph, seats: set[int]) -> Hashable:
    """Equal for sets of seats that give the same run, or with IID data an equivalent one."""
    if plan.data.sites:
        return frozenset(seats)
    if _is_iid(plan):
        marked = graph.copy()
        nx.set_node_attributes(marked, {node: str(node in seats) for node in graph}, "is_seat")
        return nx.weisfeiler_lehman_graph_hash(marked, node_attr="is_seat", iterations=6)
    # Shards go to the honest nodes in order, so that order is all that tells nodes apart.
    order = [*(node for node in graph if node not in seats), *sorted(seats)]
    return nx.to_numpy_array(graph, order, dtype=bool).tobytes()


def _is_iid(plan: Plan) -> bool:
    return plan.partition.name == "iid"


def _graph_of(plan: Plan) -> nx.Graph:
    """Around a server all seats are alike."""
    return plan.graph() if isinstance(plan, GossipPlan) else nx.empty_graph(len(plan.roster.names))


def _by_distance(graph: nx.Graph, node: int) -> list[int]:
    """All nodes, from that one outwards. Of equals, the last comes first."""
    distances = nx.single_source_shortest_path_length(graph, node)
    return sorted(graph, key=lambda other: (distances.get(other, math.inf), -other))


def _is_movable(plan: Plan) -> bool:
    """Not if the user named its nodes or its victim, nor if it has no data to be honest with."""
    sites = set(map(folded, plan.data.sites))
    return (
        bool(plan.roster.byzantine)
        and (not isinstance(plan, GossipPlan) or (plan.has_seats and not plan.redraws))
        and plan.config.adversary.nodes is None
        and plan.config.adversary.seats == "last"
        and plan.attack.options.get("victim") is None
        and (not sites or all(folded(name) in sites for name in plan.roster.names))
    )


def on_complete_graph(plan: Plan) -> Changes:
    """The changes that put a plan's nodes, under their names, on the complete graph."""
    nodes, mixing = plan.settings["nodes"], "size" if plan.mixing == "size" else None
    return {"topology": "complete", "adversary.links": "graph", "nodes": nodes, "mixing": mixing}


def sparse_topology(config: Config) -> str:
    """The torus, or else the likest graph that suits the number of nodes."""
    nodes = len(make_plan("fl", config).roster.names)
    if torus_rows(nodes):
        return "torus"
    return "regular" if nodes > 6 else "ring"


def _ranking(plan: Plan) -> list[str]:
    """By degree, then by how near all other nodes are. Empty if that tells none apart."""
    if not isinstance(plan, GossipPlan) or not _is_movable(plan):
        return []
    rank = by_exposure(plan.graph())
    if len(set(rank.values())) == 1:
        return []
    return [plan.roster.names[node] for node in sorted(rank, key=rank.__getitem__, reverse=True)]
