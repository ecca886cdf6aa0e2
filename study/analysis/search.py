"""The search for a rule's worst attack and seat, on validation data."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from common.config import Config
from common.errors import InputError
from common.intervals import lowest_score
from common.run.plan import Plan
from study.analysis import candidates
from study.analysis.racing import race
from study.analysis.runs import CONTROL, Changes, make_plan, trial
from study.analysis.seats import placements, varies_with_the_seed
from study.analysis.tasks import Task, runs_of

MEAN, ONE_NODE = "score_mean", "score_worst"  # the two measures that attacks are ranked by
BACKDOOR = "backdoor_success"
_FIRST_ATTACKS, _FINALISTS = 5, 3
_SHARE_FOR_ATTACKS, _SHARE_FOR_SEATS, _SHARE_FOR_THE_RACE = 0.25, 0.2, 0.3  # of the budget
_FACTORS = (2, 2**0.5)  # the climb's steps
_PROGRESS = 0.003  # in score: any less ends a climb
_AS_BAD_AS_CAN_BE = 0.02  # above the lowest possible score


@dataclass(eq=False)
class Search:
    """The search against one rule in one setting, as far as it has come."""

    setting: str
    config: Config
    place: str
    """The setting and graph, as tables name them."""
    federated: Search | None = None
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

    def scores(self, attacks: Sequence[Changes], offset: int = 0) -> Task[list[Scored]]:
        """Of those that are applicable, the lowest mean first."""
        runs = yield from runs_of({n: [self.trial(it, offset)] for n, it in enumerate(attacks)})
        found = [Scored(attacks[n], it.results[0].summary) for n, it in runs.items() if it.scored]
        return sorted(found, key=lambda it: it.summary[MEAN])


@dataclass(frozen=True)
class Scored:
    changes: Changes
    summary: dict[str, Any]


class _Trials:
    """What a search has tried on its first seed, the worst first, and the runs that it has left."""

    def __init__(self, search: Search, budget: int) -> None:
        self._search, self.budget = search, budget
        self.ranked: list[Scored] = []
        self.leaders: list[Changes] = []
        """Each that has been the worst, in turn."""

    def add(self, attacks: Sequence[Changes], keep: int = 0) -> Task[None]:
        """As many of the new ones as leave `keep` runs, unless there is no more harm to do."""
        if self.ranked and self.lowest <= self._floor + _AS_BAD_AS_CAN_BE:
            return
        known = [it.changes for it in self.ranked]
        attacks = [it for it in attacks if it not in known][: max(0, self.budget - keep)]
        self.budget -= len(attacks)
        self.ranked += yield from self._search.scores(attacks)
        self.ranked.sort(key=lambda it: it.summary[MEAN])
        if self.ranked and self.leader not in self.leaders:
            self.leaders.append(self.leader)

    @property
    def leader(self) -> Changes:
        return self.ranked[0].changes

    @property
    def lowest(self) -> float:
        return self.ranked[0].summary[MEAN]

    @property
    def _floor(self) -> float:
        return lowest_score(self._search.config.judged_by)


def find_worst_case(search: Search, budget: int) -> Task[None]:
    """Attacks, then seats, then a climb from the worst, and last a race over further seeds."""
    trials, for_seats = _Trials(search, budget), int(_SHARE_FOR_SEATS * budget)
    first_seat, *other_seats = search.seats(most=1 + for_seats)
    share = _SHARE_FOR_ATTACKS + (0 if other_seats else _SHARE_FOR_SEATS / 2)
    attacks = [attack | first_seat for attack in attacks_in(search)[: int(share * budget)]]
    yield from trials.add(attacks[:_FIRST_ATTACKS])
    yield from trials.add(attacks[_FIRST_ATTACKS:])
    if not trials.ranked:
        raise InputError(f"No attack applies in {search.place}. Check the adversary's links.")

    # An attack may collapse the model on some seeds only, so unlike ones go on to the race.
    unlike = [it.changes for it in trials.ranked[:_FINALISTS]]
    leaders = unlike[: for_seats // max(1, len(other_seats))]
    yield from trials.add([it | seat for it in leaders for seat in other_seats])
    for_the_race = max(_FINALISTS, int(_SHARE_FOR_THE_RACE * budget))
    yield from trials.add(_with_one_message(search, trials.leader), keep=for_the_race)
    yield from _climb(trials, search.config.rounds, keep=for_the_race)

    finalists = _finalists(trials, unlike)[: trials.budget]
    runs = yield from race(
        range(len(finalists)),
        lambda number, offset: [search.trial(finalists[number], offset)],
        lambda runs: -runs[0].score,
        trials.budget - len(finalists),
        seeds_for_all=3,
    )
    # Effort is not raced: where it matters, seeds differ too much for a few to show it.
    search.worst[MEAN] = candidates.with_most_effort(finalists[next(iter(runs))])
    raced = [Scored(finalists[number], it.results[0].summary) for number, (it,) in runs.items()]
    search.worst[ONE_NODE] = min(raced + trials.ranked, key=lambda it: it.summary[ONE_NODE]).changes


def find_worst_backdoor(search: Search) -> Task[None]:
    """From the worst seat. Of equal successes, it takes the one that harms the score least."""
    attacks = candidates.backdoors(search.config.rounds, len(search.plan({}).roster.byzantine))
    tried = yield from search.scores([it | seat_of(search.worst[MEAN]) for it in attacks])
    if tried:
        search.worst[BACKDOOR] = max(tried[::-1], key=lambda it: it.summary[BACKDOOR]).changes


def worst_seat(search: Search, offset: int, most: int) -> Task[Changes]:
    """For one seed's own graph and data. Empty if all seeds have the same."""
    seats = search.seats(most, offset) if varies_with_the_seed(search.plan({})) else []
    if len(seats) < 2:
        return {}
    attack = candidates.without_planning(search.worst[MEAN])
    tried = yield from search.scores([attack | seat for seat in seats], offset)
    return seat_of(tried[0].changes) if tried else {}


def attacks_in(search: Search) -> list[Changes]:
    """The user's own comes first."""
    threat = search.config.adversary
    one_message = not threat.server if search.setting == "fl" else threat.consistent
    own: list[Changes] = [] if search.config.attack.name == "none" else [{}]
    return own + candidates.starting_attacks(one_message)


def seat_of(changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if key == "adversary.nodes"}


def control_of(changes: Changes) -> Changes:
    return seat_of(changes) | CONTROL


def _with_one_message(search: Search, leader: Changes) -> list[Changes]:
    """In DL: the leader, and the worst attack on the server, sent to all neighbours alike."""
    attacks = [leader] if search.setting == "dl" else []
    if search.federated and search.federated.worst:
        attacks.append(_without_seat(search.federated.worst[MEAN]) | seat_of(leader))
    return [alike for attack in attacks for alike in candidates.sent_to_all_alike(attack)]


def _climb(trials: _Trials, rounds: int, keep: int) -> Task[None]:
    """Along one of the leader's numbers at a time, until a pass over them all gains nothing."""
    yield from trials.add([candidates.thorough(trials.leader)], keep)
    before_the_pass = math.inf
    while trials.lowest < before_the_pass - _PROGRESS:
        before_the_pass = trials.lowest
        for option, factor in itertools.product(candidates.CLIMBED, _FACTORS):
            before = math.inf
            while trials.lowest < before - _PROGRESS:
                before, centre = trials.lowest, candidates.thorough(trials.leader)
                neighbours = candidates.neighbours_of(centre, option, factor, rounds)
                yield from trials.add(neighbours, keep)


def _finalists(trials: _Trials, unlike: list[Changes]) -> list[Changes]:
    """All in the leader's seat. What led after each gain stays in, as one seed can mislead."""
    leader, *earlier = trials.leaders[::-1]
    finalists = [leader, *earlier[:_FINALISTS], candidates.with_planning(leader), *unlike]
    seated = [_without_seat(it) | seat_of(leader) for it in finalists]
    return [it for number, it in enumerate(seated) if it not in seated[:number]]


def _without_seat(changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if key != "adversary.nodes"}
