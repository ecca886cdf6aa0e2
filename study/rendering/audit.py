"""What study.audit found."""

from typing import Any

from common.cli import display
from common.errors import listing
from study.analysis.exposure import danger
from study.rendering.findings import Finding, Table

_MOST_ROWS = 40


def findings(data: dict[str, Any]) -> list[Finding]:
    nodes = data["nodes"]
    exposed = sum(node["adversary_weight"] > data["fl_adversary_weight"] + 1e-9 for node in nodes)
    overridden = sum(node["can_be_overridden"] for node in nodes)
    verdict = (
        f"{exposed} of {len(nodes)} honest nodes give the adversary more weight than FL does, "
        f"and a local adversary can override {overridden} under the mean."
    )
    title = (
        f"Audit of {display.described(data['settings']['topology'])}, {len(data['names']):,} nodes"
    )
    if data["redrawn"]:
        title += ", in its first round"
    tables = [_node_table(data), _graph_table(data)]
    return [Finding(title, verdict, [_advice(data["protection"])], tables)]


def _node_table(data: dict[str, Any]) -> Table:
    nodes, rows = data["nodes"], []
    for node in sorted(nodes, key=danger, reverse=True)[:_MOST_ROWS]:
        words = [node["node"], _yes(node["can_be_overridden"]), listing(node["rules_that_do_not"])]
        weights = [f"{node['adversary_weight']:.3f}", f"{data['fl_adversary_weight']:.3f}"]
        rows.append([*words, str(node["degree"]), *weights])
    cut = f" ({len(rows)} of {len(nodes):,}; the JSON has all)" if len(rows) < len(nodes) else ""
    refused = f"rules short of inputs (f={data['f']})"
    header = ["node", "can be overridden", refused, "degree", "adversary's weight", "in FL"]
    return Table(f"Honest nodes, most exposed first{cut}.", header, rows, left=3)


def _graph_table(data: dict[str, Any]) -> Table:
    seat, parts = data["most_dangerous_seat"], data["honest_components"]
    dl, fl = data["models_sent"]["dl"], data["models_sent"]["fl"]
    power = f"{seat['mean_weight']:.3f} on the others, can override {seat['can_override']}"
    rows = [
        ["Byzantine", listing(data["byzantine"])],
        ["Spectral gap", f"{data['spectral_gap']:.3g}"],
        [
            f"Doubly stochastic ({data['settings']['mixing']} weights)",
            _yes(data["doubly_stochastic"]),
        ],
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
