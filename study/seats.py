"""Where in the graph the adversary sits."""

from collections.abc import Sequence
from typing import Any

import networkx as nx

from common.data.delimited import folded
from common.run.plan import Plan
from dl.graph import build_graph, has_seats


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


def is_movable(plan: Plan) -> bool:
    """Not if the user named its nodes or its victim, nor if it has no data to be honest with."""
    sites = set(map(folded, plan.sites))
    return (
        bool(plan.roster.byzantine)
        and has_seats(plan)
        and plan.config.adversary.nodes is None
        and plan.attack.options.get("victim") is None
        and (not sites or all(folded(name) in sites for name in plan.roster.names))
    )


def on_complete_graph(plan: Plan) -> dict[str, Any]:
    """The changes that put a plan's nodes, under their names, on the complete graph."""
    changes: dict[str, Any] = {
        "topology": "complete",
        "adversary.links": "graph",
        "nodes": plan.settings["nodes"],
    }
    return changes | {"mixing": "size" if plan.mixing == "size" else None}


def _ranking(plan: Plan) -> list[str]:
    """By degree, then by how near all other nodes are. Empty if that tells none apart."""
    if not is_movable(plan):
        return []
    graph = build_graph(plan)
    nearness = nx.closeness_centrality(graph)
    rank = {node: (-graph.degree[node], -round(nearness[node], 9)) for node in sorted(graph)}
    if len(set(rank.values())) == 1:
        return []
    return [plan.roster.names[node] for node in sorted(rank, key=rank.__getitem__)]
