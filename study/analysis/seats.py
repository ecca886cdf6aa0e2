"""Where in the graph the adversary sits."""

from collections.abc import Sequence

from common.config import Config
from common.data.delimited import folded
from common.network.seats import by_exposure
from common.run.plan import Plan
from dl import GossipPlan
from dl.topologies import torus_rows
from study.analysis.runs import Changes, make_plan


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


def _is_movable(plan: GossipPlan) -> bool:
    """Not if the user named its nodes or its victim, nor if it has no data to be honest with."""
    sites = set(map(folded, plan.data.sites))
    return (
        bool(plan.roster.byzantine)
        and plan.has_seats
        and not plan.redraws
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
