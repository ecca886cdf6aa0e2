"""Searches that choose their next runs from their last, side by side in shared sweeps.

A task is a generator. It reads as plain code in which `yield from runs_of(...)` makes some runs.
"""

from collections.abc import Generator, Mapping, Sequence

from common.run.plan import Plan
from common.run.sweep import Sweep
from common.store.results import Result
from study.analysis.runs import Runs

type Task[Answer] = Generator[list[Plan], list[Result], Answer]


def runs_of[Key](groups: Mapping[Key, Sequence[Plan]]) -> Task[dict[Key, Runs]]:
    results = iter((yield [plan for plans in groups.values() for plan in plans]))
    return {key: Runs([next(results) for _ in plans], list(plans)) for key, plans in groups.items()}


def together[Answer](tasks: Sequence[Task[Answer]]) -> Task[list[Answer]]:
    """One task that takes a step of each at a time, so that their runs fill the machine."""
    answers: dict[int, Answer] = {}
    replies: dict[int, list[Result] | None] = dict.fromkeys(range(len(tasks)))
    while replies:
        wanted = {}
        for number, reply in replies.items():
            try:
                wanted[number] = tasks[number].send(reply)  # type: ignore[arg-type]
            except StopIteration as end:
                answers[number] = end.value
        runs = (yield from runs_of(wanted)) if wanted else {}
        replies = {number: each.results for number, each in runs.items()}
    return [answers[number] for number in range(len(tasks))]


def perform[Answer](tasks: Sequence[Task[Answer]], sweep: Sweep, title: str) -> list[Answer]:
    task, results, step = together(tasks), None, 0
    while True:
        try:
            plans = task.send(results)  # type: ignore[arg-type]
        except StopIteration as end:
            return end.value
        step += bool(plans)
        results = sweep.run_or_raise(plans, f"{title}, step {step}") if plans else []
