"""The claims of arXiv 2303.03829, each as runs to make and differences that must be positive."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.cli import display
from study.arms import Runs
from study.findings import Panel, Series, Table, percent

Ask = Callable[..., Runs]
"""(setting, **changed keys) -> those runs, over the seeds. They are filled in after the yield."""
Claim = Iterator["Evidence | None"]
"""A claim asks for its runs, yields while all claims' runs are made, then yields its evidence."""

EPSILONS = (0.0, 0.01, 0.05, 0.1)
PLACES: dict[str, tuple[str, dict[str, Any]]] = {
    "FL": ("fl", {}),
    "DL, complete": ("dl", {}),
    "DL, torus": ("dl", {"topology": "torus"}),
}
SCCLIP_CELLS: list[tuple[str, Any]] = list(itertools.product(("torus", "dumbbell"), (1.0, "ideal")))


@dataclass
class Evidence:
    tests: list[tuple[str, np.ndarray, bool]] = field(default_factory=list)
    """A name, a difference by seed, and whether it is one of accuracies."""
    panels: list[Panel] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    header: list[str] = field(default_factory=list)

    def expect_positive(self, name: str, difference: np.ndarray, accuracy: bool = True) -> None:
        self.tests.append((name, difference, accuracy))

    @property
    def table(self) -> Table:
        return Table("At the last round, mean over seeds.", self.header, self.rows)


def state_override(ask: Ask) -> Claim:
    """State-override against SCClip

    The attack drags the honest models towards its target (here zero), although they use SCClip.
    """
    evidence = Evidence(header=["", "control", "attacked", "model norm, control", "attacked"])
    cells = [
        _against_scclip(ask, topology, tau, "state_override") for topology, tau in SCCLIP_CELLS
    ]
    yield None
    for name, control, attacked in cells:
        evidence.expect_positive(f"{name}: accuracy lost", control.accuracy - attacked.accuracy)
        norms = control["model_norm"], attacked["model_norm"]
        evidence.expect_positive(f"{name}: distance to the target lost", norms[0] - norms[1], False)
        evidence.rows.append(
            [
                name,
                percent(control.accuracy),
                percent(attacked.accuracy),
                *(f"{n.mean():.2f}" for n in norms),
            ]
        )
        evidence.panels.append(_curves(name, {"no attack": control, "state-override": attacked}))
    yield evidence


def sandtrap(ask: Ask) -> Claim:
    """Sandtrap against SCClip

    The attack hurts its victim, and hurts it more than the other nodes, although they use SCClip.
    """
    evidence = Evidence(header=["", "victim, control", "attacked", "others, control", "attacked"])
    cells = [_against_scclip(ask, topology, tau, "sandtrap") for topology, tau in SCCLIP_CELLS]
    yield None
    for name, control, attacked in cells:
        victim = attacked.results[0].summary["victim"]
        panel, ends = Panel(name, "round", "accuracy", []), []
        for who, keep in (("victim", victim.__eq__), ("others", victim.__ne__)):
            for label, runs in (("no attack", control), ("sandtrap", attacked)):
                rounds, values = runs.curve(keep=keep)
                panel.series.append(
                    Series.over_seeds(f"{who}, {label}", rounds, values, runs is control)
                )
                ends.append(values[:, -1])
        evidence.expect_positive(f"{name}: the victim's loss", ends[0] - ends[1])
        evidence.expect_positive(
            f"{name}: beyond the others' loss", ends[0] - ends[1] - ends[2] + ends[3]
        )
        evidence.rows.append([name, *map(percent, ends)])
        evidence.panels.append(panel)
    yield evidence


def connectivity(ask: Ask) -> Claim:
    """Dissensus against connectivity

    With the adversary's own links fixed, more links among the honest nodes leave less disagreement.
    """
    evidence = Evidence(header=["", "consensus distance", "accuracy"])
    runs = {
        topology: ask("dl", topology=topology, attack="dissensus", **{"adversary.links": [0, 7]})
        for topology in ("ring", "regular", "complete")
    }
    yield None
    distances = {topology: each["consensus_distance"] for topology, each in runs.items()}
    for sparse, dense in itertools.pairwise(runs):
        evidence.expect_positive(
            f"consensus distance, {sparse} - {dense}", distances[sparse] - distances[dense], False
        )
    evidence.rows = [
        [name, f"{distances[name].mean():.2f}", percent(each.accuracy)]
        for name, each in runs.items()
    ]
    evidence.panels = [
        _curves("Disagreement", runs, "consensus_distance"),
        _curves("Accuracy", runs),
    ]
    yield evidence


def noisy(ask: Ask) -> Claim:
    """The noisy attack in FL and DL

    On the complete graph, where DL computes what FL does, a message per receiver does more damage.
    """
    evidence = Evidence(header=["", "FL", "DL, complete graph"])
    control = {setting: ask(setting) for setting in ("fl", "dl")}
    runs = {(s, e): ask(s, attack="noisy", epsilon=e) for s in control for e in EPSILONS}
    yield None
    evidence.rows.append(["no attack", *(percent(each.accuracy) for each in control.values())])
    for epsilon in EPSILONS:
        fl, dl = (control[s].accuracy - runs[s, epsilon].accuracy for s in control)
        evidence.expect_positive(f"epsilon {epsilon:g}: damage, DL - FL", dl - fl)
        evidence.rows.append(
            [f"epsilon {epsilon:g}", *(percent(runs[s, epsilon].accuracy) for s in control)]
        )
    sweeps = [
        Series.over_seeds(s.upper(), EPSILONS, np.array([runs[s, e].accuracy for e in EPSILONS]).T)
        for s in control
    ]
    curves = {"FL": runs["fl", 0.05], "DL": runs["dl", 0.05], "no attack": control["fl"]}
    evidence.panels = [
        _curves("epsilon 0.05", curves),
        Panel("By strength", "epsilon", "final accuracy", sweeps),
    ]
    yield evidence


def robust_aggregators(ask: Ask) -> Claim:
    """The noisy attack against robust aggregators

    Robust aggregation does not close the gap: DL still takes more damage than FL.
    """
    evidence = Evidence(header=["", "FL, control", "attacked", "DL, control", "attacked"])
    by_rule = {
        rule: {
            f"{setting.upper()}, {label}": ask(setting, aggregator=rule, attack=attack)
            for attack, label in (("noisy", "noisy"), ("none", "no attack"))
            for setting in ("fl", "dl")
        }
        for rule in ("scclip", "trimmed_mean")
    }
    yield None
    for rule, runs in by_rule.items():
        fl, dl, fl_control, dl_control = (each.accuracy for each in runs.values())
        evidence.expect_positive(f"{rule}: damage, DL - FL", dl_control - dl - fl_control + fl)
        evidence.rows.append([rule, *map(percent, (fl_control, fl, dl_control, dl))])
        evidence.panels.append(_curves(rule, runs))
    yield evidence


def knowledge(ask: Ask) -> Claim:
    """Local against omniscient knowledge

    Seeing only what is sent to it, an adversary linked to all overrides exactly in DL, not in FL.
    """
    evidence = Evidence(header=["", "distance to the target", "accuracy"])
    runs = {
        f"{place}, {sees}": ask(
            setting, attack="state_override", **changes, **{"adversary.knowledge": sees}
        )
        for place, (setting, changes) in PLACES.items()
        for sees in ("omniscient", "local")
    }
    yield None
    distances = {name: each["target_distance"] for name, each in runs.items()}
    for name, other in (("FL, local", "FL, omniscient"), ("FL, local", "DL, complete, local")):
        evidence.expect_positive(
            f"distance to the target, ({name}) - ({other})",
            distances[name] - distances[other],
            False,
        )
    evidence.rows = [
        [name, f"{distances[name].mean():.2g}", percent(each.accuracy)]
        for name, each in runs.items()
    ]
    panel = _curves("State-override under the mean", runs, "target_distance")
    panel.log = True
    evidence.panels = [panel]
    yield evidence


def communication(ask: Ask) -> Claim:
    """Communication cost

    DL on the complete graph sends O(n^2) models a round, and FL O(n).
    """
    sizes = (9, 16, 25)
    evidence = Evidence(header=["bytes a round, in all (busiest)", *(f"{n} nodes" for n in sizes)])
    one_round = {"rounds": 1, "adversary.count": 0}
    runs = {
        name: [ask(setting, nodes=n, **changes, **one_round) for n in sizes]
        for name, (setting, changes) in PLACES.items()
    }
    yield None
    for key, title in (
        ("bytes_total", "All participants"),
        ("bytes_busiest", "The busiest participant"),
    ):
        series = [
            Series.over_seeds(name, sizes, np.array([r[key] for r in row]).T / 1e6)
            for name, row in runs.items()
        ]
        evidence.panels.append(Panel(title, "nodes", "MB sent a round", series, percent=False))
    growth = {
        name: np.log(row[-1]["bytes_total"] / row[0]["bytes_total"]) / np.log(sizes[-1] / sizes[0])
        for name, row in runs.items()
    }
    evidence.expect_positive(
        "exponent of n in complete DL's traffic, above 1.5", growth["DL, complete"] - 1.5, False
    )
    evidence.expect_positive("exponent of n in FL's traffic, below 1.5", 1.5 - growth["FL"], False)
    evidence.rows = [
        [
            name,
            *(
                f"{display.size(r['bytes_total'].mean())} "
                f"({display.size(r['bytes_busiest'].mean())})"
                for r in row
            ),
        ]
        for name, row in runs.items()
    ]
    yield evidence


CLAIMS = [
    noisy,
    robust_aggregators,
    state_override,
    sandtrap,
    connectivity,
    knowledge,
    communication,
]


def _against_scclip(
    ask: Ask, topology: str, tau: float | str, attack: str
) -> tuple[str, Runs, Runs]:
    defence = {"topology": topology, "aggregator": {"name": "scclip", "tau": tau}}
    name = f"{topology}, tau {'ideal (oracle)' if tau == 'ideal' else 1}"
    return name, ask("dl", **defence), ask("dl", **defence, attack=attack)


def _curves(title: str, runs: dict[str, Runs], column: str = "accuracy") -> Panel:
    series = [
        Series.over_seeds(label, *each.curve(column), dashed="no attack" in label)
        for label, each in runs.items()
    ]
    return Panel(title, "round", column.replace("_", " "), series, percent=column == "accuracy")
