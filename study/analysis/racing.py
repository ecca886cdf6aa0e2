"""Choosing among candidates on validation data, with more seeds only for those that are close."""

from collections.abc import Callable, Sequence

import numpy as np

from common.run.plan import Plan
from study.analysis.runs import Runs
from study.analysis.tasks import Task, runs_of

SEEDS_APART = 1000
"""A race's seeds go up in such steps, and so stay clear of the fresh ones, which go up by one."""
_MOST_SEEDS = 6
_ALL_THE_SAME = 0.003  # of score: no further seed is spent on so small a difference
_NOISE_OF_ONE_SEED = 0.08


def race[Key](
    candidates: Sequence[Key],
    plans_of: Callable[[Key, int], list[Plan]],
    merit: Callable[[list[Runs]], np.ndarray],
    budget: int,
    seeds_for_all: int = 1,
) -> Task[dict[Key, list[Runs]]]:
    """Each candidate's runs, the winner first. Those that are not applicable are left out.

    `plans_of` gives a candidate's plans for an offset from the seed, and `merit` their worth by
    seed. After the first seed, it makes at most `budget` runs, and drops none for being behind
    until all have had `seeds_for_all`.
    """
    runs: dict[Key, list[Runs]] = {}
    close = list(candidates)
    for seed in range(_MOST_SEEDS):
        groups = {key: plans_of(key, seed * SEEDS_APART) for key in close}
        budget -= sum(map(len, groups.values())) if seed else 0
        for key, new in (yield from runs_of(groups)).items():
            before = runs.get(key, [Runs([]) for _ in new.results])
            runs[key] = [a + Runs([b]) for a, b in zip(before, new.results, strict=True)]
        merits = {key: merit(runs[key]) for key in close}
        if not seed:
            runs = {key: each for key, each in runs.items() if not np.isnan(merits[key][0])}
        # A candidate may be inapplicable on one seed's graph.
        merits = {key: it for key, it in merits.items() if not np.isnan(it).any()}
        if not merits:
            break
        affordable = budget // len(groups[close[0]])
        close = _close_to_the_leader(merits, seeds_for_all)[: max(1, affordable)]
        if len(close) == 1:
            break
    return {key: runs[key] for key in dict.fromkeys([*close, *runs]) if key in runs}


def _close_to_the_leader[Key](merits: dict[Key, np.ndarray], seeds_for_all: int) -> list[Key]:
    """The leader, and then those that further seeds could put clearly above it."""
    leader, *others = sorted(merits, key=lambda key: -merits[key].mean())

    def could_lead(key: Key) -> bool:
        deficits = merits[leader] - merits[key]
        if abs(deficits).max() < _ALL_THE_SAME:
            return False
        if len(deficits) < seeds_for_all:
            return True
        if len(deficits) == 1:
            return deficits[0] < _NOISE_OF_ONE_SEED
        error = deficits.std(ddof=1) / np.sqrt(len(deficits))
        return deficits.mean() - 1.5 * error < -_ALL_THE_SAME

    return [leader, *filter(could_lead, others)]
