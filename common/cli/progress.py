"""Progress of a run or a sweep."""

import functools
import time
from collections.abc import Mapping
from typing import Self

from rich import progress

from common.cli.display import console, outcome, say
from common.learning.metrics import NAMES
from common.run.estimate import duration
from common.run.plan import Plan
from common.run.sweep import Sweep
from common.store.results import Result


class Progress:
    """A bar with the time left on a terminal, and plain lines elsewhere."""

    def __init__(self, total: float) -> None:
        self._total = total
        self._origin: tuple[float, float] | None = None
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left  {task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def update(self, done: float, news: str | None = None) -> None:
        now = time.monotonic()
        began, first = self._origin = self._origin or (now, done)
        if console.is_terminal:
            self._bar.update(self._task, completed=done, description=news)
        elif news:
            left = (now - began) * (self._total - done) / (done - first) if done > first else 0
            say(news + (f" ({duration(left)} left)" if left > 0.5 else ""))


class RunProgress(Progress):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.config.rounds)
        self._metric = NAMES[plan.config.judged_by]

    def advance(self, round: int, score: float | None) -> None:
        if score is None:
            self.update(round)
        else:
            self.update(round, f"round {round}/{self._total}: mean {self._metric} {score:.1%}")


class SweepProgress(Progress):
    def __init__(self, counts: str, work: Mapping[Plan, float]) -> None:
        say(f"{counts}.")
        super().__init__(sum(work.values()))
        self._work, self._finished, self._finished_work = work, 0, 0.0
        self._under_way: dict[Plan, float] = {}
        self.update(0)

    def advance(self, plan: Plan, round: int) -> None:
        self._under_way[plan] = self._work[plan] * round / plan.config.rounds
        self.update(self._done)

    def finish(self, plan: Plan, result: Result) -> None:
        self._under_way.pop(plan, None)
        self._finished_work += self._work[plan]
        self._finished += 1
        news = f"run {self._finished}/{len(self._work)}"
        if not console.is_terminal:
            news += f" {result.folder.name} {outcome(result).splitlines()[0]}"
        self.update(self._done, news)

    @property
    def _done(self) -> float:
        return self._finished_work + sum(self._under_way.values())


shown_sweep = functools.partial(Sweep, progress=SweepProgress)
