"""Who is exposed in this graph? No training: seconds, even for a thousand nodes."""

from typing import Any

import networkx as nx

from common.aggregators import AGGREGATORS
from common.aggregators.defence import Defence
from common.cli import display
from common.cli.command import Command
from common.cli.entry import entry_point
from common.config import Config, Natural, Section
from common.files import write_atomically
from common.network.seats import heard_in
from common.network.wiring import Wiring
from dl import GossipPlan
from study.analysis import exposure
from study.analysis.runs import CATALOGS
from study.rendering import figures
from study.store.studies import Study


class Options(Section):
    added_edges: Natural = 3
    """How many new links to propose for the weakest node."""


def audit(config: Config, added_edges: int = 3) -> Study:
    return _audit(GossipPlan(config), added_edges)


def _audit(plan: GossipPlan, added_edges: int) -> Study:
    roster, graph = plan.roster, plan.graph()
    links = plan.links_of(graph)
    gossip, server = plan.schedule(links).full, plan.schedule(plan.server_links()).full
    wiring, honest_graph = gossip.wiring, graph.subgraph(roster.honest).to_undirected(as_view=True)
    matrix = exposure.mixing_matrix(links)
    seat, influence, overrides = exposure.most_dangerous_seat(graph, matrix)
    nodes = _node_facts(plan, graph, wiring)
    data = {
        "settings": plan.settings | {"links": plan.config.adversary.links},
        "nodes": nodes,
        "fl_adversary_weight": server.wiring.byzantine_weights[0],
        "spectral_gap": exposure.spectral_gap(matrix),
        "doubly_stochastic": exposure.is_doubly_stochastic(matrix),
        "honest_components": nx.number_connected_components(honest_graph),
        "models_sent": {
            name: {"total": int(each.sent.sum()), "busiest": int(each.sent.max())}
            for name, each in (("dl", gossip), ("fl", server))
        },
        "most_dangerous_seat": {
            "node": roster.names[seat],
            "mean_weight": influence,
            "can_override": overrides,
        },
        "protection": _protection(plan, graph, nodes, added_edges),
        "f": plan.f,
        "redrawn": plan.redraws,
        "byzantine": roster.byzantine_names,
        "names": roster.names,
        "edges": wiring.edges.tolist(),  # type: ignore[union-attr]
    }
    return Study("audit", data)


def _node_facts(plan: GossipPlan, graph: nx.Graph, wiring: Wiring) -> list[dict[str, Any]]:
    pre = [stage() for stage in plan.pre]
    rules = {name: kind() for name, kind in AGGREGATORS.builtins.items()}
    rules[plan.aggregator.name] = plan.new_rule()
    defences = {name: Defence(rule, pre, f=plan.f) for name, rule in rules.items()}
    refused: dict[int, list[str]] = {}
    for group in wiring.groups:
        short = [name for name, d in defences.items() if d.shortfall(group.n, d.wanted_f(group))]
        refused |= dict.fromkeys(group.ids, short)
    overridable = exposure.overridable(graph, set(plan.roster.byzantine))
    return [
        {
            "node": plan.roster.names[node],
            "degree": len(heard_in(graph)[node]),
            "adversary_weight": wiring.byzantine_weights[rank],
            "can_be_overridden": node in overridable,
            "rules_that_apply": [rule for rule in rules if rule not in refused[node]],
            "rules_that_do_not": refused[node],
        }
        for rank, node in enumerate(plan.roster.honest)
    ]


def _protection(
    plan: GossipPlan, graph: nx.Graph, nodes: list[dict[str, Any]], count: int
) -> dict[str, Any]:
    """New links for the weakest node, and what they would change for it."""
    roster, byzantine = plan.roster, set(plan.roster.byzantine)
    rank = max(range(len(nodes)), key=lambda rank: exposure.danger(nodes[rank]))
    weakest = roster.honest[rank]
    partners = exposure.protective_partners(graph, weakest, byzantine, count)
    better = graph.copy()
    better.add_edges_from((partner, weakest) for partner in partners)
    after: dict[str, Any] = {"adversary_weight": None}
    if plan.mixing != "file":  # else the new links' weights are the user's to choose
        after["adversary_weight"] = plan.schedule(
            plan.links_of(better)
        ).full.wiring.byzantine_weights[rank]
    after["can_be_overridden"] = weakest in exposure.overridable(better, byzantine)
    return {
        "node": roster.names[weakest],
        "link_to": [roster.names[p] for p in partners],
        "before": nodes[rank],
        "after": after,
    }


def main(command: Command) -> None:
    plan = GossipPlan(command.config)
    study = _audit(plan, command.options.added_edges)
    display.notes([plan])
    study.findings[0].show()
    folder = study.store(command.config.out, study.data["settings"])
    for kind, content in figures.files(figures.exposure, study.data).items():
        write_atomically(folder / f"audit.{kind}", content)
    display.say(f"\nPicture and JSON: {folder}")


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
