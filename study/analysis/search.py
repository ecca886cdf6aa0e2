"""The search for a rule's worst attack and seat, on validation data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from common.attacks import ATTACKS, ScaledAttack
from common.config import Config
from common.errors import InputError
from common.run.plan import Plan
from study.analysis.racing import race
from study.analysis.runs import CONTROL, Changes, make_plan, trial
from study.analysis.seats import placements, varies_with_the_seed
from study.analysis.tasks import Task, runs_of
from study.analysis.tuning import FORGETFUL, ONE_STEP, SHRINKING

MEAN, ONE_NODE = "score_mean", "score_worst"  # the two measures that attacks are ranked by
BACKDOOR = "backdoor_success"
# A search within a round sees how far each sign moves the rule, but not which does more harm.
_MIRRORED_ALIE = {"name": "alie", "mirrored": True}
# Most promising first, as a small budget cuts the list short. A number multiplies the attack's
# default strength.
_CANDIDATES: list[tuple[str | dict[str, Any], float | str | None]] = [
    (ONE_STEP, None), (SHRINKING, None), ("ipm", "search"), ("dissensus", "search"),
    (FORGETFUL, None), (ONE_STEP | {"memory": 20}, None), ("state_override", None),
    (ONE_STEP | {"sharpness": 0.5}, None), ("noisy", 1), ("ipm", 1),
    ("alie", "search"), ("isolation", None), ("sign_flip", "search"), ("label_flip", None),
    ("fang", None), (_MIRRORED_ALIE, "search"), ("alie", 1), ("non_finite", None),
    ("min_max", None), ("mimic", None), ("sandtrap", None), ("sign_flip", 1), ("min_sum", None),
    ("gaussian", 1), ("spectral", "search"), ("alie", -1), ("poisonedfl", 1), ("rop", "search"),
    ("noisy", "search"), ("gaussian", "search"), ("backdoor", 1), ("spectral", 1), ("alie", 3),
    ("alie", -3), ("ipm", 5), ("noisy", 4), ("dissensus", 2), ("alie", 0.3), ("alie", -0.3),
    ("ipm", 0.25), ("noisy", 0), ("dissensus", 0.5), ("sign_flip", 5), ("gaussian", 0.01),
]  # fmt: skip
_FINALISTS = 3
_SHARE_FOR_ATTACKS, _SHARE_FOR_SEATS = 0.35, 0.3  # of the budget


@dataclass(eq=False)
class Search:
    """The search against one rule in one setting, as far as it has come."""

    setting: str
    config: Config
    place: str
    """The setting and graph, as tables name them."""
    federated: "Search | None" = None
    """The search against the same rule in FL."""
    worst: dict[str, Changes] = field(default_factory=dict)
    """By measure, the attack and seat that are worst for it."""
    refusal: str = ""
    breaks: str = ""

    def plan(self, changes: Changes) -> Plan:
        return make_plan(self.setting, self.config, changes)

    def trial(self, changes: Changes, offset: int = 0) -> Plan:
        return trial(self.setting, self.config, changes, offset)

    def seats(self, most: int, offset: int = 0) -> list[Changes]:
        """Those that differ, the most exposed first. One empty change if there is no choice."""
        found = placements(self.trial({}, offset), most)
        return [{"adversary.nodes": nodes} for nodes in found] if len(found) > 1 else [{}]

    def scores(self, candidates: Sequence[Changes], offset: int = 0) -> Task[list["Scored"]]:
        """Of those that are applicable, the lowest mean first."""
        runs = yield from runs_of({n: [self.trial(it, offset)] for n, it in enumerate(candidates)})
        found = [
            Scored(candidates[n], it.results[0].summary) for n, it in runs.items() if it.scored
        ]
        return sorted(found, key=lambda it: it.summary[MEAN])


@dataclass(frozen=True)
class Scored:
    changes: Changes
    summary: dict[str, Any]


def find_worst_case(search: Search, budget: int) -> Task[None]:
    """Attacks, then seats, then strengths, and last a race of the closest over further seeds."""
    for_seats = int(_SHARE_FOR_SEATS * budget)
    first_seat, *other_seats = search.seats(most=1 + for_seats)
    share = _SHARE_FOR_ATTACKS + (0 if other_seats else _SHARE_FOR_SEATS / 2)
    attacks = attacks_in(search)[: int(share * budget)]
    tried = yield from search.scores([attack | first_seat for attack in attacks])
    if not tried:
        raise InputError(f"No attack applies in {search.place}. Check the adversary's links.")
    budget -= len(attacks)

    leaders = tried[: for_seats // max(1, len(other_seats))]
    moved = [it.changes | seat for it in leaders for seat in other_seats]
    tried = _ranked(tried, (yield from search.scores(moved)))
    budget -= len(moved)

    nearby = _nearby(tried[0].changes)[: max(0, budget - _FINALISTS)]
    tried = _ranked(tried, (yield from search.scores(nearby)))
    budget -= len(nearby)

    finalists = _finalists(search, tried)[:budget]
    runs = yield from race(
        range(len(finalists)),
        lambda number, offset: [search.trial(finalists[number], offset)],
        lambda runs: -runs[0].score,
        budget - len(finalists),
    )
    search.worst[MEAN] = finalists[next(iter(runs))]
    raced = [Scored(finalists[number], it.results[0].summary) for number, (it,) in runs.items()]
    search.worst[ONE_NODE] = min([*tried, *raced], key=lambda it: it.summary[ONE_NODE]).changes


def find_worst_backdoor(search: Search) -> Task[None]:
    """From the worst seat. Of equal successes, it takes the one that harms the score least."""
    last = search.config.rounds - 1
    attacks: list[Changes] = [
        *({"attack": "backdoor", "epsilon": strength} for strength in (1, 5, "search")),
        {"attack": {"name": "backdoor", "replacement": True, "rounds": last}, "epsilon": None},
        {"attack": "neurotoxin", "epsilon": None},
    ]
    if len(search.plan({}).roster.byzantine) > 1:
        attacks.append({"attack": "dba", "epsilon": None})
    tried = yield from search.scores([it | seat_of(search.worst[MEAN]) for it in attacks])
    if tried:
        search.worst[BACKDOOR] = max(tried[::-1], key=lambda it: it.summary[BACKDOOR]).changes


def worst_seat(search: Search, offset: int, most: int) -> Task[Changes]:
    """For one seed's own graph and data. Empty if all seeds have the same."""
    seats = search.seats(most, offset) if varies_with_the_seed(search.plan({})) else []
    if len(seats) < 2:
        return {}
    attack = without_planning(search.worst[MEAN])
    tried = yield from search.scores([attack | seat for seat in seats], offset)
    return seat_of(tried[0].changes) if tried else {}


def attacks_in(search: Search) -> list[Changes]:
    """The user's own comes first."""
    threat = search.config.adversary
    one_message = not threat.server if search.setting == "fl" else threat.consistent
    attacks: list[Changes] = [] if search.config.attack.name == "none" else [{}]
    for choice, strength in _CANDIDATES:
        kind: Any = ATTACKS.builtins[choice if isinstance(choice, str) else choice["name"]]
        if issubclass(kind, ScaledAttack) and not isinstance(strength, str):
            strength = round(kind.default_epsilon * strength, 6)
        if kind.has_fl_form or not one_message:
            attacks.append({"attack": choice, "epsilon": strength})
    return attacks


def seat_of(changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if key == "adversary.nodes"}


def control_of(changes: Changes) -> Changes:
    return seat_of(changes) | CONTROL


def without_planning(changes: Changes) -> Changes:
    """A cheaper stand-in."""
    return changes | {"attack": ONE_STEP} if changes.get("attack") == "adaptive" else changes


def _ranked(*lists: list[Scored]) -> list[Scored]:
    return sorted((it for each in lists for it in each), key=lambda it: it.summary[MEAN])


def _nearby(changes: Changes) -> list[Changes]:
    """The same attack, a little stronger and a little weaker."""
    attack, strength = changes.get("attack"), changes.get("epsilon")
    if isinstance(attack, dict) and attack["name"] == "adaptive":
        option = "shrinking" if "shrinking" in attack else "sharpness"
        values = [attack.get(option, 1) * factor for factor in (0.7, 1.4)]
        return [changes | {"attack": attack | {option: round(it, 6)}} for it in values]
    if isinstance(strength, int | float) and strength:
        return [changes | {"epsilon": strength * factor} for factor in (0.5, 2)]
    return []


def _with_more_effort(changes: Changes) -> Changes:
    """Too slow for every candidate, but worth up to four points."""
    attack = changes.get("attack")
    aims = isinstance(attack, dict) and attack["name"] == "adaptive" and "aim" not in attack
    return changes | {"attack": changes["attack"] | {"effort": 4}} if aims else changes


def _finalists(search: Search, tried: list[Scored]) -> list[Changes]:
    seat = seat_of(tried[0].changes)
    finalists = [
        _with_more_effort(tried[0].changes),
        {"attack": "adaptive", "epsilon": None} | seat,
    ]
    if search.federated and search.federated.worst:
        # Whatever works against the server can be sent to all neighbours too.
        finalists.append(search.federated.worst[MEAN] | seat | {"adversary.consistent": True})
    finalists += [it.changes for it in tried[:_FINALISTS]]
    if varies_with_the_seed(search.plan({})):  # no seat is better on other seeds: share one
        finalists = [it | seat for it in finalists]
    return list({repr(it): it for it in finalists}.values())
