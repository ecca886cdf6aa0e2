"""The search for a rule's worst attack and its breaking point, on validation data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from common.attacks import ATTACKS, ScaledAttack
from common.config import Config
from common.errors import InputError, NotApplicable
from common.run.plan import Plan
from common.run.sweep import Sweep, estimate_seconds
from common.store.results import SCORED, Result
from study.arms import CONTROL, KINDS, run_arms
from study.seats import extreme_seats

Changes = dict[str, Any]
MEASURES = ("accuracy_mean", "accuracy_worst")
# The finalists run on several seeds, as one run's end is noisy. These stay clear of the fresh ones.
_FINAL_SEED_OFFSETS = (0, 1000, 2000)
# A search within a round sees how far each sign moves the rule, but not which does more harm.
_MIRRORED_ALIE = {"name": "alie", "mirrored": True}
# Most promising first, as a small budget cuts the list short. A number multiplies the attack's
# default strength.
_CANDIDATES: list[tuple[str | dict[str, Any], float | str | None]] = [
    ("adaptive", None), ("state_override", None), ("alie", "search"), ("isolation", None),
    ("ipm", "search"), ("sign_flip", 1), ("alie", 1), ("noisy", 1), (_MIRRORED_ALIE, "search"),
    ("min_max", None), ("mimic", None), ("fang", None), ("dissensus", "search"), ("ipm", 1),
    ("alie", -1), ("sandtrap", None), ("min_sum", None), ("label_flip", None), ("gaussian", 1),
    ("spectral", "search"), ("non_finite", None), ("sign_flip", "search"), ("noisy", "search"),
    ("gaussian", "search"), ("backdoor", 1), ("spectral", 1), ("alie", 3), ("alie", -3), ("ipm", 5),
    ("noisy", 4), ("dissensus", 2), ("alie", 0.3), ("alie", -0.3), ("ipm", 0.25), ("noisy", 0),
    ("dissensus", 0.5), ("sign_flip", 5), ("gaussian", 0.01), ("backdoor", 5),
]  # fmt: skip


@dataclass
class Arena:
    """One rule in one setting."""

    setting: str
    config: Config
    place: str
    federated: "Arena | None" = None
    """The same rule's FL arena."""
    candidates: list[Changes] = field(default_factory=list)
    worst: dict[str, Changes] = field(default_factory=dict)
    """By measure, the candidate that brings it lowest so far."""
    refusal: str = ""
    breaks: str = ""

    def plan(self, changes: Changes) -> Plan:
        return Plan(KINDS[self.setting], self.config.replace(changes))

    def trial(self, changes: Changes, shortening: int = 1) -> Plan:
        """Scored once, at its end, on validation data."""
        rounds = max(1, self.config.rounds // shortening)
        return self.plan(
            changes | {"rounds": rounds, "eval.every": rounds, "eval.split": "validation"}
        )


def enlist(arena: Arena, budget: int, sweep: Sweep) -> None:
    """As many applicable candidates as the budget can take through all stages."""
    base = arena.plan(CONTROL)
    if not base.roster.byzantine:
        raise InputError("There is no adversary to search for. Set adversary.count to 1 or more.")
    try:
        sweep.check(arena.trial(CONTROL))
    except NotApplicable as refusal:
        arena.refusal = str(refusal)
        return
    seats = [seat[0] for seat in extreme_seats([base]).values()] if arena.setting == "dl" else []
    one_message = arena.setting == "fl" or arena.config.adversary.consistent
    attacks: list[Changes] = [{}] * (
        arena.config.attack.name != "none"
    )  # the user's own comes first
    for choice, strength in _CANDIDATES:
        kind: Any = ATTACKS.builtins[choice if isinstance(choice, str) else choice["name"]]
        if kind.has_fl_form or not one_message:
            scaled = issubclass(kind, ScaledAttack) and not isinstance(strength, str)
            attacks.append(
                {
                    "attack": choice,
                    "epsilon": round(kind.default_epsilon * strength, 6) if scaled else strength,
                }
            )
    placed = [
        attack | ({"adversary.nodes": seat} if len(seats) > 1 else {})
        for attack in attacks
        for seat in seats or [[]]
    ]
    count = max(n for n in range(1, len(placed) + 1) if n == 1 or _runs_for(n) <= budget)
    arena.candidates = placed[:count]


def find_worst_cases(arenas: list[Arena], sweep: Sweep) -> None:
    """Successive halving: many short runs, then a few whole ones."""
    _race(arenas, sweep, "Search, a quarter of the rounds", shortening=4)
    _race(arenas, sweep, "Search, half of the rounds", shortening=2)
    servers, gossip = (
        [arena for arena in arenas if arena.setting == setting] for setting in ("fl", "dl")
    )
    _race(servers, sweep, "Finalists in FL", offsets=_FINAL_SEED_OFFSETS)
    for arena in gossip:  # whatever works against the server can be sent to all neighbours too
        if arena.federated and arena.federated.worst:
            seat = seat_of(arena.candidates[0])
            arena.candidates.append(
                arena.federated.worst[MEASURES[0]] | seat | {"adversary.consistent": True}
            )
    _race(gossip, sweep, "Finalists in DL", offsets=_FINAL_SEED_OFFSETS)


def find_breaking_points(arenas: list[Arena], sweep: Sweep) -> None:
    """The fewest Byzantine nodes that take half of what the rule learns above chance."""
    count = 0
    while standing := [arena for arena in arenas if not arena.breaks]:
        count += 1
        trials = [_trials_with(arena, count) for arena in standing]
        results = iter(
            sweep.run_or_raise(
                [plan for plans in trials for plan in plans], f"Breaking point, {count} Byzantine"
            )
        )
        for arena, plans in zip(standing, trials, strict=True):
            arena.breaks = _breakage([next(results) for _ in plans], count, plans)


def search_seconds(arenas: list[Arena], further_runs: int) -> float:
    """An estimate for the search, and that many more whole runs in each arena."""
    first = [arena.trial(changes, shortening=4) for arena in arenas for changes in arena.candidates]
    whole = [arena.trial(arena.candidates[0]) for arena in arenas]
    finals = _final_runs(len(arenas[0].candidates))
    # The second stage runs a third of the first one's candidates, for twice as long.
    return 5 / 3 * estimate_seconds(first) + (finals + further_runs) * estimate_seconds(whole)


def seat_of(changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if key == "adversary.nodes"}


def _race(
    arenas: list[Arena],
    sweep: Sweep,
    title: str,
    shortening: int = 1,
    offsets: Sequence[int] = (0,),
) -> None:
    """Keep the most harmful third of each arena's candidates."""
    arms = {
        (id(arena), id(changes)): [
            arena.trial(changes | {"seed": arena.config.seed + offset}, shortening)
            for offset in offsets
        ]
        for arena in arenas
        for changes in arena.candidates
    }
    results = run_arms(sweep, arms, title)
    for arena in arenas:
        runs = {id(changes): results[id(arena), id(changes)] for changes in arena.candidates}
        scored = [changes for changes in arena.candidates if runs[id(changes)].scored]
        if not scored:
            raise InputError(f"No attack applies in {arena.place}. Check the adversary's links.")
        ranked = {
            key: sorted(scored, key=lambda changes: runs[id(changes)][key].mean())
            for key in MEASURES
        }
        arena.worst = {key: order[0] for key, order in ranked.items()}
        # The attack that does most to one node stays in, even if it leaves the mean alone.
        order = [*arena.worst.values(), *ranked[MEASURES[0]]]
        arena.candidates = list({id(c): c for c in order}.values())[
            : _survivors(len(arena.candidates))
        ]


def _runs_for(candidates: int) -> int:
    return candidates + _survivors(candidates) + _final_runs(candidates)


def _final_runs(candidates: int) -> int:
    finalists = _survivors(_survivors(candidates)) + 1  # with FL's worst
    return finalists * len(_FINAL_SEED_OFFSETS)


def _survivors(count: int) -> int:
    return max(min(count, 2), math.ceil(count / 3))


def _trials_with(arena: Arena, count: int) -> list[Plan]:
    """The control, the worst attack found and the adaptive one."""
    worst = arena.worst[MEASURES[0]]
    roster = arena.plan(worst).roster
    if count >= len(roster.names):
        return []
    seats = [*roster.byzantine_names, *reversed(roster.honest_names)][:count]
    threat = {"adversary.nodes": seats, "adversary.count": None}
    try:
        return [
            arena.trial(changes | threat) for changes in (CONTROL, worst, {"attack": "adaptive"})
        ]
    except InputError:  # so few would make a node without data honest: skip this count
        return [arena.trial(seat_of(worst) | CONTROL)]


def _breakage(results: list[Result], count: int, plans: list[Plan]) -> str:
    if not results:
        return "never"
    control, *attacked = results
    if control.status not in SCORED:
        return f"{count} (too few inputs)"
    halfway = (control.summary["accuracy_mean"] + 1 / plans[0].data.classes) / 2
    return str(count) * any(
        r.status in SCORED and r.summary["accuracy_mean"] < halfway for r in attacked
    )
