"""The figures that a study reports: on fresh seeds and test data, until they are precise."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

from pydantic import Field

from common.cli.command import SweepOptions
from common.config import Positive
from common.intervals import Estimate
from common.run.plan import Plan
from study.analysis.racing import SEEDS_APART
from study.analysis.runs import Runs
from study.analysis.tasks import Task, runs_of


class Precision(SweepOptions):
    seeds: Annotated[int, Field(ge=1, lt=SEEDS_APART)] = 3
    """The fewest fresh seeds on which a result is confirmed."""
    most_seeds: Annotated[int, Field(ge=1, lt=SEEDS_APART)] | None = None
    """The most: three times as many, unless set. One seed gives no interval, and stays one."""
    width: Positive = 6.0
    """Seeds are added until the interval is at most so many points wide."""


def confirmed[Key](
    plans_for: Callable[[range], Task[Mapping[Key, list[Plan]]]],
    decisive: Sequence[Key],
    precision: Precision,
) -> Task[dict[Key, Runs]]:
    """Adds seeds until the interval of each decisive group is narrow enough.

    `plans_for` takes offsets from the seed. They start at 1, which no search has used.
    """
    seeds, width = precision.seeds, precision.width / 100
    most = precision.most_seeds or (min(3 * seeds, SEEDS_APART - 1) if seeds > 1 else 1)
    runs = yield from runs_of((yield from plans_for(range(1, seeds + 1))))
    while seeds < most and not all(_is_precise(runs[key], width) for key in decisive):
        offsets = range(seeds + 1, min(most, seeds + 2) + 1)
        more = yield from runs_of((yield from plans_for(offsets)))
        runs, seeds = {key: runs[key] + more[key] for key in runs}, offsets[-1]
    return runs


def _is_precise(runs: Runs, width: float) -> bool:
    """Or as precise as seeds can make it, where the test data is too small."""
    whole, of_seeds = Estimate.of(runs.sample), Estimate.of(runs.score)
    return not runs.scored or 2 * whole.margin <= width or 2 * of_seeds.margin <= width / 2
