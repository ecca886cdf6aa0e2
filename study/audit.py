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
from common.run.plan import Plan
from dl import Gossip
from dl.graph import build_graph, mixing_weights, wiring_of
from study import exposure, figures
from study.arms import CATALOGS
from study.findings import Finding, Study, Table

_MOST_ROWS = 40


class Options(Section):
    added_edges: Natural = 3
    """How many new links to propose for the weakest node."""


def audit(config: Config, added_edges: int = 3) -> Study:
    plan = Plan(Gossip, config)
    roster, graph = plan.roster, build_graph(plan)
    weights, wiring = mixing_weights(graph, plan), wiring_of(graph, plan)
    server, _ = plan.server_wirings()
    matrix, honest_graph = exposure.as_matrix(weights), graph.subgraph(roster.honest)
    seat, influence, overrides = exposure.most_dangerous_seat(graph, weights)
    nodes = _node_facts(plan, wiring)
    data = {
        "settings": plan.settings | {"links": config.adversary.links},
        "nodes": nodes,
        "fl_adversary_weight": server.byzantine_weights[0],
        "spectral_gap": exposure.spectral_gap(matrix),
        "doubly_stochastic": exposure.is_doubly_stochastic(matrix),
        "honest_components": nx.number_connected_components(honest_graph),
        "models_sent": {
            name: {"total": each.messages_sent.total(), "busiest": max(each.messages_sent.values())}
            for name, each in (("dl", wiring), ("fl", server))
        },
        "most_dangerous_seat": {
            "node": roster.names[seat],
            "mean_weight": influence,
            "can_override": overrides,
        },
        "protection": _protection(plan, graph, nodes, added_edges),
        "names": roster.names,
        "edges": wiring.edges,
    }
    return Study("audit", [_finding(plan, data)], data)


def _node_facts(plan: Plan, wiring: Wiring) -> list[dict[str, Any]]:
    pre = [stage() for stage in plan.pre]
    rules = {name: kind() for name, kind in AGGREGATORS.builtins.items()} | {
        plan.aggregator.name: plan.new_rule()
    }
    defences = {name: Defence(rule, pre, f=plan.f) for name, rule in rules.items()}
    refused: dict[int, list[str]] = {}
    for group in wiring.groups:
        n = len(group.senders[0])
        names = [
            name
            for name, defence in defences.items()
            if defence.shortfall(n, defence.wanted_f(group))
        ]
        refused |= dict.fromkeys(group.ids, names)
    can_override = exposure.overridable(wiring)
    return [
        {
            "node": name,
            "degree": len(wiring.inputs[rank]) - 1,
            "adversary_weight": wiring.byzantine_weights[rank],
            "can_be_overridden": can_override[rank],
            "rules_that_apply": [rule for rule in rules if rule not in refused[rank]],
            "rules_that_do_not": refused[rank],
        }
        for rank, name in enumerate(plan.roster.honest_names)
    ]


def _danger(node: dict[str, Any]) -> tuple[float, bool, int]:
    return round(node["adversary_weight"], 12), node["can_be_overridden"], -node["degree"]


def _protection(
    plan: Plan, graph: nx.Graph, nodes: list[dict[str, Any]], count: int
) -> dict[str, Any]:
    """New links for the weakest node, and what they would change for it."""
    roster = plan.roster
    rank = max(range(len(nodes)), key=lambda rank: _danger(nodes[rank]))
    weakest = roster.honest[rank]
    partners = exposure.protective_partners(graph, weakest, set(roster.byzantine), count)
    better = graph.copy()
    better.add_edges_from((weakest, partner) for partner in partners)
    after: dict[str, Any] = {"adversary_weight": None}
    if plan.mixing != "file":  # else the new links' weights are the user's to choose
        after["adversary_weight"] = wiring_of(better, plan).byzantine_weights[rank]
    heard = [dict.fromkeys([node, *better[node]], 1.0) for node in roster.honest]
    after["can_be_overridden"] = exposure.overridable(Wiring(roster, heard, False, plan.device))[
        rank
    ]
    return {
        "node": roster.names[weakest],
        "link_to": [roster.names[p] for p in partners],
        "before": nodes[rank],
        "after": after,
    }


def _finding(plan: Plan, data: dict[str, Any]) -> Finding:
    nodes, fair = data["nodes"], data["fl_adversary_weight"]
    shown = sorted(nodes, key=_danger, reverse=True)[:_MOST_ROWS]
    rows = [
        [
            node["node"],
            _yes(node["can_be_overridden"]),
            listing(node["rules_that_do_not"]),
            str(node["degree"]),
            f"{node['adversary_weight']:.3f}",
            f"{fair:.3f}",
        ]
        for node in shown
    ]
    caption = (
        "Honest nodes, most exposed first"
        + f" ({len(shown)} of {len(nodes):,}; the JSON has all)" * (len(shown) < len(nodes))
    )
    header = [
        "node",
        "can be overridden",
        f"rules short of inputs (f={plan.f})",
        "degree",
        "adversary's weight",
        "in FL",
    ]
    seat, sent = data["most_dangerous_seat"], data["models_sent"]
    facts = [
        ["Byzantine", listing(plan.roster.byzantine_names)],
        ["Spectral gap", f"{data['spectral_gap']:.3g}"],
        [f"Doubly stochastic ({plan.mixing} weights)", _yes(data["doubly_stochastic"])],
        [
            "Honest nodes stay connected",
            "yes" if data["honest_components"] == 1 else f"no, {data['honest_components']} parts",
        ],
        ["Models sent a round", f"{sent['dl']['total']:,}, against {sent['fl']['total']:,} in FL"],
        [
            "By the busiest participant",
            f"{sent['dl']['busiest']:,}, against {sent['fl']['busiest']:,} in FL",
        ],
        [
            "Most dangerous seat",
            f"{seat['node']}: mean weight {seat['mean_weight']:.3f} on the others, can "
            f"override {seat['can_override']}",
        ],
    ]
    exposed = sum(node["adversary_weight"] > fair + 1e-9 for node in nodes)
    verdict = (
        f"{exposed} of {len(nodes)} honest nodes give the adversary more weight "
        "than FL does, and a local "
        f"adversary can override {sum(node['can_be_overridden'] for node in nodes)} under the mean."
    )
    tables = [
        Table(f"{caption}.", header, rows, left=3),
        Table("The graph.", ["property", "value"], facts, left=2),
    ]
    title = (
        f"Audit of {display.described(plan.settings['topology'])}, {len(plan.roster.names):,} nodes"
    )
    return Finding(title, verdict, [_advice(data["protection"])], tables)


def _advice(protection: dict[str, Any]) -> str:
    node, before, after = protection["node"], protection["before"], protection["after"]
    if not protection["link_to"]:
        return f"The weakest node is {node}. No link is proposed for it."
    effects = []
    if after["adversary_weight"] is not None:
        effects.append(
            f"takes the adversary's weight on it from {before['adversary_weight']:.3f} to "
            f"{after['adversary_weight']:.3f}"
        )
    if before["can_be_overridden"]:
        effects.append(
            "leaves it open to an override" if after["can_be_overridden"] else "ends the override"
        )
    return (
        f"The weakest node is {node}. Linking it to {listing(protection['link_to'])} "
        f"{' and '.join(effects) or 'dilutes the adversary'}."
    )


def _yes(value: bool) -> str:
    return "yes" if value else "no"


def main(command: Command) -> None:
    study = audit(command.config, command.options.added_edges)
    display.notes([Plan(Gossip, command.config)])
    study.findings[0].show()
    folder = study.store(command.config.out, study.data["settings"])
    for kind, content in figures.files(figures.exposure, study.data).items():
        write_atomically(folder / f"audit.{kind}", content)
    display.say(f"\nPicture and JSON: {folder}")


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
