"""The search for a rule's worst attack and its breaking point, on validation data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from common.attacks import ATTACKS, ScaledAttack
from common.config import Config
from common.errors import InputError, NotApplicable
from common.learning.metrics import chance
from common.run.plan import Plan
from common.run.sweep import Sweep
from common.store.results import SCORED, Result
from study.analysis.runs import CONTROL, Changes, make_plan, run_groups
from study.analysis.seats import extreme_seats

MEAN, ONE_NODE = "score_mean", "score_worst"  # the two measures that attacks are ranked by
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
    ("sandtrap", None), ("min_sum", None), ("label_flip", None), ("gaussian", 1),
    ("spectral", "search"), ("sign_flip", "search"), ("non_finite", None), ("poisonedfl", 1),
    ("rop", "search"), ("alie", -1), ("noisy", "search"), ("gaussian", "search"), ("backdoor", 1),
    ("spectral", 1), ("alie", 3), ("alie", -3), ("ipm", 5), ("noisy", 4), ("dissensus", 2),
    ("alie", 0.3), ("alie", -0.3), ("ipm", 0.25), ("noisy", 0), ("dissensus", 0.5),
    ("sign_flip", 5), ("gaussian", 0.01), ("backdoor", 5),
]  # fmt: skip


@dataclass(eq=False)
class Search:
    """The search against one rule in one setting, as far as it has come."""

    setting: str
    config: Config
    place: str
    """The setting and graph, as tables name them."""
    federated: "Search | None" = None
    """The search against the same rule in FL."""
    candidates: list[Changes] = field(default_factory=list)
    worst: dict[str, Changes] = field(default_factory=dict)
    """By measure, the candidate that brings it lowest so far."""
    refusal: str = ""
    breaks: str = ""

    def plan(self, changes: Changes) -> Plan:
        return make_plan(self.setting, self.config, changes)

    def trial(self, changes: Changes, shortening: int = 1) -> Plan:
        """Scored once, at its end, on validation data."""
        rounds = max(1, self.config.rounds // shortening)
        once = {"rounds": rounds, "eval.every": rounds, "eval.split": "validation"}
        return self.plan(changes | once)


def choose_candidates(search: Search, budget: int, sweep: Sweep) -> None:
    """As many applicable candidates as the budget can take through all stages."""
    control = search.plan(CONTROL)
    if not control.roster.byzantine:
        raise InputError("There is no adversary to search for. Set adversary.count to 1 or more.")
    try:
        sweep.check(search.trial(CONTROL))
    except NotApplicable as refusal:
        search.refusal = str(refusal)
        return
    threat = search.config.adversary
    attacks = _attacks(
        one_message=not threat.server if search.setting == "fl" else threat.consistent
    )
    if search.config.attack.name != "none":
        attacks.insert(0, {})  # no change, so the user's own
    seats = extreme_seats([control]).values() if search.setting == "dl" else []
    if len(seats) > 1:
        attacks = [attack | {"adversary.nodes": nodes} for attack in attacks for (nodes,) in seats]
    affordable = [count for count in range(1, len(attacks) + 1) if _runs_for(count) <= budget]
    search.candidates = attacks[: max(affordable, default=1)]


def find_worst_cases(searches: list[Search], sweep: Sweep) -> None:
    """Successive halving: many short runs, then a few whole ones."""
    _narrow(searches, sweep, "Search, a quarter of the rounds", shortening=4)
    _narrow(searches, sweep, "Search, half of the rounds", shortening=2)
    in_fl = [search for search in searches if search.setting == "fl"]
    in_dl = [search for search in searches if search.setting == "dl"]
    _narrow(in_fl, sweep, "Finalists in FL", offsets=_FINAL_SEED_OFFSETS)
    for search in in_dl:  # whatever works against the server can be sent to all neighbours too
        if search.federated and search.federated.worst:
            attack = search.federated.worst[MEAN] | {"adversary.consistent": True}
            search.candidates.append(attack | seat_of(search.candidates[0]))
    _narrow(in_dl, sweep, "Finalists in DL", offsets=_FINAL_SEED_OFFSETS)


def find_breaking_points(searches: list[Search], sweep: Sweep) -> None:
    """The fewest Byzantine nodes that take half of what the rule learns above chance."""
    count = 1
    while searches:
        trials = {search: _trials_with(search, count) for search in searches}
        runs = run_groups(sweep, trials, f"Breaking point, {count} Byzantine")
        for search in searches:
            search.breaks = _breakage(runs[search].results, count, trials[search])
        searches = [search for search in searches if not search.breaks]
        count += 1


def search_seconds(searches: list[Search], further_runs: int, sweep: Sweep) -> float:
    """An estimate for the searches, and that many more whole runs after each."""
    first = [each.trial(changes, shortening=4) for each in searches for changes in each.candidates]
    whole = [each.trial(each.candidates[0]) for each in searches]
    finals = _final_runs(len(searches[0].candidates))
    # The second stage runs a third of the first one's candidates, for twice as long.
    return 5 / 3 * sweep.seconds_for(first) + (finals + further_runs) * sweep.seconds_for(whole)


def seat_of(changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if key == "adversary.nodes"}


def _attacks(one_message: bool) -> list[Changes]:
    attacks: list[Changes] = []
    for choice, strength in _CANDIDATES:
        kind: Any = ATTACKS.builtins[choice if isinstance(choice, str) else choice["name"]]
        if issubclass(kind, ScaledAttack) and not isinstance(strength, str):
            strength = round(kind.default_epsilon * strength, 6)
        if kind.has_fl_form or not one_message:
            attacks.append({"attack": choice, "epsilon": strength})
    return attacks


def _narrow(
    searches: list[Search],
    sweep: Sweep,
    title: str,
    shortening: int = 1,
    offsets: Sequence[int] = (0,),
) -> None:
    """Keep the most harmful third of each search's candidates."""
    trials = {
        (search, index): [
            search.trial(changes | {"seed": search.config.seed + offset}, shortening)
            for offset in offsets
        ]
        for search in searches
        for index, changes in enumerate(search.candidates)
    }
    runs = run_groups(sweep, trials, title)
    for search in searches:
        candidates = search.candidates
        scored = [index for index in range(len(candidates)) if runs[search, index].scored]
        if not scored:
            raise InputError(f"No attack applies in {search.place}. Check the adversary's links.")
        by_mean, by_node = (
            sorted(scored, key=lambda i: runs[search, i][key].mean()) for key in (MEAN, ONE_NODE)
        )
        search.worst = {MEAN: candidates[by_mean[0]], ONE_NODE: candidates[by_node[0]]}
        # The attack that does most to one node stays in, even if it leaves the mean alone.
        order = list(dict.fromkeys([by_mean[0], by_node[0], *by_mean]))
        search.candidates = [candidates[index] for index in order[: _survivors(len(candidates))]]


def _runs_for(candidates: int) -> int:
    return candidates + _survivors(candidates) + _final_runs(candidates)


def _final_runs(candidates: int) -> int:
    finalists = _survivors(_survivors(candidates)) + 1  # with FL's worst
    return finalists * len(_FINAL_SEED_OFFSETS)


def _survivors(count: int) -> int:
    return max(min(count, 2), math.ceil(count / 3))


def _trials_with(search: Search, count: int) -> list[Plan]:
    """The control, the worst attack found and the adaptive one. Empty if no node is honest."""
    worst = search.worst[MEAN]
    roster = search.plan(worst).roster
    if count >= len(roster.names):
        return []
    seats = [*roster.byzantine_names, *reversed(roster.honest_names)][:count]
    threat = {"adversary.nodes": seats, "adversary.count": None, "adversary.fraction": None}
    try:
        return [search.trial(each | threat) for each in (CONTROL, worst, {"attack": "adaptive"})]
    except InputError:  # so few would make a node without data honest: skip this count
        return [search.trial(seat_of(worst) | CONTROL)]


def _breakage(results: list[Result], count: int, plans: list[Plan]) -> str:
    """The breaking point as tables give it, or nothing if the rule withstands this count."""
    if not results:
        return "never"
    control, *attacked = results
    if control.status not in SCORED:
        return f"{count} (too few inputs)"
    unlearnt = max(0, chance(control.metric, plans[0].data.outputs))
    halfway = (control.summary[MEAN] + unlearnt) / 2
    broken = any(result.status in SCORED and result.summary[MEAN] < halfway for result in attacked)
    return str(count) if broken else ""
