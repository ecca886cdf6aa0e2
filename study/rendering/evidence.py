"""The table and the panels that show each claim's runs."""

from collections.abc import Callable

from common.cli import display
from study.analysis import claims
from study.analysis.claims import EPSILONS, PLACES, SCCLIP_CASES, SETTINGS, SIZES, RunsByKey
from study.rendering.findings import Panel, Series, percent

Evidence = tuple[list[list[str]], list[Panel]]
"""A table's rows, header first, and the panels."""


def _noisy(runs: RunsByKey) -> Evidence:
    rows = [["", "FL", "DL, complete graph"]]
    for name, strength in (("no attack", "none"), *((f"epsilon {e:g}", e) for e in EPSILONS)):
        rows.append([name, *(percent(runs[s, strength].score) for s in SETTINGS)])
    curves = {"FL": runs["fl", 0.05], "DL": runs["dl", 0.05], "no attack": runs["fl", "none"]}
    lines = [Series.of(s.upper(), {e: runs[s, e].estimate for e in EPSILONS}) for s in SETTINGS]
    by_strength = Panel("By strength", "epsilon", "final accuracy", lines)
    return rows, [_curves("epsilon 0.05", curves), by_strength]


def _robust_aggregators(runs: RunsByKey) -> Evidence:
    rows, panels = [["", "FL, control", "attacked", "DL, control", "attacked"]], []
    for rule in claims.ROBUST_RULES:
        shown = [runs[rule, s, attack] for s in SETTINGS for attack in ("none", "noisy")]
        rows.append([rule, *(percent(each.score) for each in shown)])
        attacked = {f"{s.upper()}, noisy": runs[rule, s, "noisy"] for s in SETTINGS}
        controls = {f"{s.upper()}, no attack": runs[rule, s, "none"] for s in SETTINGS}
        panels.append(_curves(rule, attacked | controls))
    return rows, panels


def _state_override(runs: RunsByKey) -> Evidence:
    rows, panels = [["", "control", "attacked", "model norm, control", "attacked"]], []
    for case in SCCLIP_CASES:
        shown = {"no attack": runs[case, "none"], "state-override": runs[case, "state_override"]}
        norms = [f"{each['model_norm'].mean():.2f}" for each in shown.values()]
        rows.append([case, *(percent(each.score) for each in shown.values()), *norms])
        panels.append(_curves(case, shown))
    return rows, panels


def _sandtrap(runs: RunsByKey) -> Evidence:
    rows, panels = [["", "victim, control", "attacked", "others, control", "attacked"]], []
    for case in SCCLIP_CASES:
        control, attacked = runs[case, "none"], runs[case, "sandtrap"]
        row, lines = [case], []
        for who, nodes in claims.victim_and_others(attacked).items():
            for label, each in ((f"{who}, no attack", control), (f"{who}, sandtrap", attacked)):
                row.append(percent(each.score_of(nodes)))
                lines.append(
                    Series.over_seeds(label, each.curve(nodes=nodes), each is control, "accuracy")
                )
        rows.append(row)
        panels.append(Panel(case, "round", "accuracy", lines))
    return rows, panels


def _connectivity(runs: RunsByKey) -> Evidence:
    rows = [["", "consensus distance", "accuracy"]]
    for name, each in runs.items():
        rows.append([name, f"{each['consensus_distance'].mean():.2f}", percent(each.score)])
    return rows, [_curves("Disagreement", runs, "consensus_distance"), _curves("Accuracy", runs)]


def _knowledge(runs: RunsByKey) -> Evidence:
    rows = [["", "distance to the target", "accuracy"]]
    for name, each in runs.items():
        rows.append([name, f"{each['target_distance'].mean():.2g}", percent(each.score)])
    return rows, [_curves("State-override under the mean", runs, "target_distance", log=True)]


def _communication(runs: RunsByKey) -> Evidence:
    titles = {"bytes_total": "All participants", "bytes_busiest": "The busiest participant"}
    rows, panels = [["bytes a round, in all (busiest)", *(f"{n} nodes" for n in SIZES)]], []
    for place in PLACES:
        sent = [[display.size(runs[place, n][key].mean()) for key in titles] for n in SIZES]
        rows.append([place, *(f"{total} ({busiest})" for total, busiest in sent)])
    for key, title in titles.items():
        lines = [Series.over_seeds(p, {n: runs[p, n][key] / 1e6 for n in SIZES}) for p in PLACES]
        panels.append(Panel(title, "nodes", "MB sent a round", lines, percent=False))
    return rows, panels


def _curves(title: str, runs: RunsByKey, column: str = "score", log: bool = False) -> Panel:
    metric = "accuracy" if column == "score" else ""
    lines = [
        Series.over_seeds(label, each.curve(column), "no attack" in label, metric)
        for label, each in runs.items()
    ]
    return Panel(title, "round", metric or column.replace("_", " "), lines, bool(metric), log)


# The reproduction runs these claims, in this order.
EVIDENCE: dict[claims.Claim, Callable[[RunsByKey], Evidence]] = {
    claims.NOISY: _noisy,
    claims.ROBUST_AGGREGATORS: _robust_aggregators,
    claims.STATE_OVERRIDE: _state_override,
    claims.SANDTRAP: _sandtrap,
    claims.CONNECTIVITY: _connectivity,
    claims.KNOWLEDGE: _knowledge,
    claims.COMMUNICATION: _communication,
}
