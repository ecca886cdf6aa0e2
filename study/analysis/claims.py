"""The claims of arXiv 2303.03829, each as runs to make and differences that must be positive."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.intervals import Estimate
from study.analysis.runs import Changes, Runs

RunsByKey = Mapping[Any, Runs]

SETTINGS = ("fl", "dl")
EPSILONS = (0.0, 0.01, 0.05, 0.1)
ROBUST_RULES = ("scclip", "trimmed_mean")
SPARSE_TO_DENSE = ("ring", "regular", "complete")
SIZES = (9, 16, 25)
PLACES: dict[str, tuple[str, Changes]] = {
    "FL": ("fl", {}),
    "DL, complete": ("dl", {}),
    "DL, torus": ("dl", {"topology": "torus"}),
}
SCCLIP_CASES: dict[str, Changes] = {
    f"{graph}, tau {label}": {"topology": graph, "aggregator": {"name": "scclip", "tau": tau}}
    for graph in ("torus", "dumbbell")
    for label, tau in (("1", 1.0), ("ideal (oracle)", "ideal"))
}


@dataclass(frozen=True)
class Difference:
    name: str
    by_seed: np.ndarray
    """Of a mean accuracy, also by fold of the test data."""
    of_accuracy: bool = True

    @property
    def estimate(self) -> Estimate:
        return Estimate.of(self.by_seed)


@dataclass(frozen=True, eq=False)
class Claim:
    title: str
    statement: str
    runs: Mapping[Any, tuple[str, Changes]]
    """A setting and the changed keys, under the key by which `judge` finds their results."""
    judge: Callable[[RunsByKey], Iterator[Difference]]


def _judge_noisy(runs: RunsByKey) -> Iterator[Difference]:
    for epsilon in EPSILONS:
        fl, dl = (runs[s, "none"].sample - runs[s, epsilon].sample for s in SETTINGS)
        yield Difference(f"epsilon {epsilon:g}: damage, DL - FL", dl - fl)


NOISY = Claim(
    "The noisy attack in FL and DL",
    "On the complete graph, where DL computes what FL does, a message per receiver does more "
    "damage.",
    {(s, "none"): (s, {"attack": "none"}) for s in SETTINGS}
    | {(s, e): (s, {"attack": "noisy", "epsilon": e}) for s in SETTINGS for e in EPSILONS},
    _judge_noisy,
)


def _judge_robust_aggregators(runs: RunsByKey) -> Iterator[Difference]:
    for rule in ROBUST_RULES:
        fl, dl = (runs[rule, s, "none"].sample - runs[rule, s, "noisy"].sample for s in SETTINGS)
        yield Difference(f"{rule}: damage, DL - FL", dl - fl)


ROBUST_AGGREGATORS = Claim(
    "The noisy attack against robust aggregators",
    "Robust aggregation does not close the gap: DL still takes more damage than FL.",
    {
        (rule, setting, attack): (setting, {"aggregator": rule, "attack": attack})
        for rule, attack, setting in itertools.product(ROBUST_RULES, ("noisy", "none"), SETTINGS)
    },
    _judge_robust_aggregators,
)


def _against_scclip(attack: str) -> dict[Any, tuple[str, Changes]]:
    return {
        (case, name): ("dl", changes | {"attack": name})
        for case, changes in SCCLIP_CASES.items()
        for name in ("none", attack)
    }


def _judge_state_override(runs: RunsByKey) -> Iterator[Difference]:
    for case in SCCLIP_CASES:
        control, attacked = runs[case, "none"], runs[case, "state_override"]
        yield Difference(f"{case}: accuracy lost", control.sample - attacked.sample)
        nearer = control["model_norm"] - attacked["model_norm"]
        yield Difference(f"{case}: distance to the target lost", nearer, of_accuracy=False)


STATE_OVERRIDE = Claim(
    "State-override against SCClip",
    "The attack drags the honest models towards its target (here zero), although they use SCClip.",
    _against_scclip("state_override"),
    _judge_state_override,
)


def victim_and_others(attacked: Runs) -> dict[str, set[str]]:
    summary = attacked.results[0].summary
    victim = {summary["victim"]}
    return {"victim": victim, "others": set(summary["score_by_node"]) - victim}


def _judge_sandtrap(runs: RunsByKey) -> Iterator[Difference]:
    for case in SCCLIP_CASES:
        control, attacked = runs[case, "none"], runs[case, "sandtrap"]
        loss = {
            who: control.score_of(nodes) - attacked.score_of(nodes)
            for who, nodes in victim_and_others(attacked).items()
        }
        yield Difference(f"{case}: the victim's loss", loss["victim"])
        yield Difference(f"{case}: beyond the others' loss", loss["victim"] - loss["others"])


SANDTRAP = Claim(
    "Sandtrap against SCClip",
    "The attack hurts its victim, and hurts it more than the other nodes, although they use "
    "SCClip.",
    _against_scclip("sandtrap"),
    _judge_sandtrap,
)


def _judge_connectivity(runs: RunsByKey) -> Iterator[Difference]:
    for sparse, dense in itertools.pairwise(SPARSE_TO_DENSE):
        excess = runs[sparse]["consensus_distance"] - runs[dense]["consensus_distance"]
        yield Difference(f"consensus distance, {sparse} - {dense}", excess, of_accuracy=False)


CONNECTIVITY = Claim(
    "Dissensus against connectivity",
    "With the adversary's own links fixed, more links among the honest nodes leave less "
    "disagreement.",
    {
        graph: ("dl", {"topology": graph, "attack": "dissensus", "adversary.links": [0, 7]})
        for graph in SPARSE_TO_DENSE
    },
    _judge_connectivity,
)


def _judge_knowledge(runs: RunsByKey) -> Iterator[Difference]:
    for other in ("FL, omniscient", "DL, complete, local"):
        excess = runs["FL, local"]["target_distance"] - runs[other]["target_distance"]
        name = f"distance to the target, (FL, local) - ({other})"
        yield Difference(name, excess, of_accuracy=False)


KNOWLEDGE = Claim(
    "Local against omniscient knowledge",
    "Seeing only what is sent to it, an adversary linked to all overrides exactly in DL, not in "
    "FL.",
    {
        f"{place}, {sees}": (s, changes | {"attack": "state_override", "adversary.knowledge": sees})
        for place, (s, changes) in PLACES.items()
        for sees in ("omniscient", "local")
    },
    _judge_knowledge,
)


def _judge_communication(runs: RunsByKey) -> Iterator[Difference]:
    few, many = SIZES[0], SIZES[-1]
    fl, dl = (
        np.log(runs[place, many]["bytes_total"] / runs[place, few]["bytes_total"])
        / np.log(many / few)
        for place in ("FL", "DL, complete")
    )
    yield Difference("exponent of n in complete DL's traffic, above 1.5", dl - 1.5, False)
    yield Difference("exponent of n in FL's traffic, below 1.5", 1.5 - fl, False)


COMMUNICATION = Claim(
    "Communication cost",
    "DL on the complete graph sends O(n^2) models a round, and FL O(n).",
    {
        (place, n): (setting, changes | {"nodes": n, "rounds": 1, "adversary.count": 0})
        for place, (setting, changes) in PLACES.items()
        for n in SIZES
    },
    _judge_communication,
)
