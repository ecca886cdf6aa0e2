"""Who is exposed in this graph? No training: seconds, even for a thousand nodes."""

from typing import Any

import networkx as nx

from common.aggregators import AGGREGATORS
from common.aggregators.defence import Defence
from common.cli import display
from common.cli.command import Command
from common.cli.entry import entry_point
from common.config import Config, Natural, Section
from common.errors import listing
from common.files import write_atomically
from common.network.wiring import Wiring
from dl import GossipPlan
from study.analysis import exposure
from study.analysis.runs import CATALOGS
from study.rendering import figures
from study.rendering.findings import Finding, Table
from study.store.studies import Study

_MOST_ROWS = 40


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
        "names": roster.names,
        "edges": wiring.edges.tolist(),  # type: ignore[union-attr]
    }
    return Study("audit", [_finding(plan, data)], data)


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
            "degree": len(exposure.heard_in(graph)[node]),
            "adversary_weight": wiring.byzantine_weights[rank],
            "can_be_overridden": node in overridable,
            "rules_that_apply": [rule for rule in rules if rule not in refused[node]],
            "rules_that_do_not": refused[node],
        }
        for rank, node in enumerate(plan.roster.honest)
    ]


def _danger(node: dict[str, Any]) -> tuple[float, bool, int]:
    return round(node["adversary_weight"], 12), node["can_be_overridden"], -node["degree"]


def _protection(
    plan: GossipPlan, graph: nx.Graph, nodes: list[dict[str, Any]], count: int
) -> dict[str, Any]:
    """New links for the weakest node, and what they would change for it."""
    roster, byzantine = plan.roster, set(plan.roster.byzantine)
    rank = max(range(len(nodes)), key=lambda rank: _danger(nodes[rank]))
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


def _finding(plan: GossipPlan, data: dict[str, Any]) -> Finding:
    nodes = data["nodes"]
    exposed = sum(node["adversary_weight"] > data["fl_adversary_weight"] + 1e-9 for node in nodes)
    overridden = sum(node["can_be_overridden"] for node in nodes)
    verdict = (
        f"{exposed} of {len(nodes)} honest nodes give the adversary more weight than FL does, "
        f"and a local adversary can override {overridden} under the mean."
    )
    title = f"Audit of {display.described(plan.settings['topology'])}, {len(data['names']):,} nodes"
    if plan.redraws:
        title += ", in its first round"
    tables = [_node_table(plan, data), _graph_table(plan, data)]
    return Finding(title, verdict, [_advice(data["protection"])], tables)


def _node_table(plan: GossipPlan, data: dict[str, Any]) -> Table:
    nodes, rows = data["nodes"], []
    for node in sorted(nodes, key=_danger, reverse=True)[:_MOST_ROWS]:
        words = [node["node"], _yes(node["can_be_overridden"]), listing(node["rules_that_do_not"])]
        weights = [f"{node['adversary_weight']:.3f}", f"{data['fl_adversary_weight']:.3f}"]
        rows.append([*words, str(node["degree"]), *weights])
    cut = f" ({len(rows)} of {len(nodes):,}; the JSON has all)" if len(rows) < len(nodes) else ""
    refused = f"rules short of inputs (f={plan.f})"
    header = ["node", "can be overridden", refused, "degree", "adversary's weight", "in FL"]
    return Table(f"Honest nodes, most exposed first{cut}.", header, rows, left=3)


def _graph_table(plan: GossipPlan, data: dict[str, Any]) -> Table:
    seat, parts = data["most_dangerous_seat"], data["honest_components"]
    dl, fl = data["models_sent"]["dl"], data["models_sent"]["fl"]
    power = f"{seat['mean_weight']:.3f} on the others, can override {seat['can_override']}"
    rows = [
        ["Byzantine", listing(plan.roster.byzantine_names)],
        ["Spectral gap", f"{data['spectral_gap']:.3g}"],
        [f"Doubly stochastic ({plan.mixing} weights)", _yes(data["doubly_stochastic"])],
        ["Honest nodes stay connected", "yes" if parts == 1 else f"no, {parts} parts"],
        ["Models sent a round", f"{dl['total']:,}, against {fl['total']:,} in FL"],
        ["By the busiest participant", f"{dl['busiest']:,}, against {fl['busiest']:,} in FL"],
        ["Most dangerous seat", f"{seat['node']}: mean weight {power}"],
    ]
    return Table("The graph.", ["property", "value"], rows, left=2)


def _advice(protection: dict[str, Any]) -> str:
    node, before, after = protection["node"], protection["before"], protection["after"]
    if not protection["link_to"]:
        return f"The weakest node is {node}. No link is proposed for it."
    effects = []
    if after["adversary_weight"] is not None:
        change = f"from {before['adversary_weight']:.3f} to {after['adversary_weight']:.3f}"
        effects.append(f"takes the adversary's weight on it {change}")
    if before["can_be_overridden"]:
        still = after["can_be_overridden"]
        effects.append("leaves it open to an override" if still else "ends the override")
    effect = " and ".join(effects) or "dilutes the adversary"
    return f"The weakest node is {node}. Linking it to {listing(protection['link_to'])} {effect}."


def _yes(value: bool) -> str:
    return "yes" if value else "no"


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
