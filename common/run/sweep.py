"""Many runs: each distinct one once, only those that are missing, and a failure stops no other."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from common.compute import hardware
from common.errors import InputError, NotApplicable, WorkFailed, exit_as_failure
from common.run import loop
from common.run.estimate import AfterRun, duration, estimate_seconds
from common.run.plan import Plan, PortablePlan
from common.store.results import Result

log = logging.getLogger("fldl")

Cell = Callable[[int | None, loop.OnRound], dict[str, Any]]
"""Runs on the GPU with the given number, if any, and returns its outcome."""


class DryRun(Exception):
    """Ends a command once its work has been counted."""


class Launcher(Protocol):
    @property
    def is_remote(self) -> bool: ...

    def launch(
        self,
        cells: Sequence[Cell],
        out: Path,
        on_gpu: bool,
        on_done: Callable[[int, dict[str, Any]], None],
    ) -> None: ...


class Progress(contextlib.AbstractContextManager):
    """Is told how a sweep goes. This one shows nothing."""

    def __init__(self, counts: str, plans: Sequence[Plan]) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def advance(self, round: int, score: float | None) -> None: ...

    def finish(self, plan: Plan, result: Result) -> None: ...


@dataclass(frozen=True)
class Sweep:
    launcher: Launcher | None = None
    dry_run: bool = False
    after_run: AfterRun | None = None
    """Called where each new result was made."""
    progress: Callable[[str, Sequence[Plan]], Any] = Progress

    def run(self, plans: Sequence[Plan], title: str = "Sweep") -> list[Result]:
        """One result a plan, failed ones included."""
        distinct = {plan.folder: plan for plan in plans}
        results, refused, missing = {}, {}, []
        for folder, plan in distinct.items():
            if result := loop.stored_result(plan):
                results[folder] = result
            elif refusal := self._vet(plan):
                refused[folder] = refusal
            else:
                missing.append(plan)
        counts = (
            f"{title}: {len(distinct)} runs, {len(results)} reused, {len(refused)} not "
            f"applicable, {len(missing)} to do"
        )
        if self.dry_run:
            seconds = estimate_seconds(missing, self.after_run)
            raise DryRun(f"{counts}, in about {duration(seconds)} here without a launcher.")
        for folder, refusal in refused.items():
            results[folder] = loop.record_failure(distinct[folder], refusal)

        with self.progress(counts, missing) as progress:

            def finish(plan: Plan, result: Result) -> None:
                results[plan.folder] = result
                if result.status == "failed":
                    log.error("%s failed:\n%s", result.folder.name, result.summary["traceback"])
                progress.finish(plan, result)

            if self.launcher and missing:
                self._launch(self.launcher, missing, finish)
            else:
                for plan in missing:
                    finish(plan, _run(plan, progress.advance, self.after_run))
        return [results[plan.folder] for plan in plans]

    def run_or_raise(self, plans: Sequence[Plan], title: str = "Sweep") -> list[Result]:
        results = self.run(plans, title)
        raise_on_failures(results)
        return results

    def check(self, plan: Plan) -> None:
        """Raise what the run would raise before training."""
        if self.launcher and self.launcher.is_remote and not hardware.is_here(plan.device):
            plan = type(plan)(plan.config.replace({"device": "cpu"}))  # on a login node
        with exit_as_failure():
            plan.simulation()

    def _vet(self, plan: Plan) -> NotApplicable | None:
        """Bad input in any cell stops the sweep before the first one trains."""
        try:
            self.check(plan)
        except NotApplicable as reason:
            return NotApplicable(str(reason))  # without the traceback, which holds the simulation
        except InputError:
            raise
        except Exception:  # a plug-in's own fault, which its cell will record
            return None
        return None

    def _launch(
        self, launcher: Launcher, plans: list[Plan], finish: Callable[[Plan, Result], None]
    ) -> None:
        def on_done(cell: int, outcome: dict[str, Any]) -> None:
            plan = plans[cell]
            if "refusal" in outcome:
                finish(plan, loop.record_failure(plan, InputError(outcome["refusal"])))
            else:
                finish(plan, Result(plan.folder, outcome["summary"], outcome["run"]))

        cells = [functools.partial(_run_cell, plan.portable(), self.after_run) for plan in plans]
        launcher.launch(
            cells, plans[0].folder.parent, any(p.device.type == "cuda" for p in plans), on_done
        )


def raise_on_failures(results: Sequence[Result]) -> None:
    if failed := {it.folder: it.summary["reason"] for it in results if it.status == "failed"}:
        lines = [f"  {folder}: {reason}" for folder, reason in failed.items()]
        heading = f"{len(failed)} failed. The same command retries just these:"
        raise WorkFailed("\n".join([heading, *lines]))


def _run(plan: Plan, on_round: loop.OnRound, after_run: AfterRun | None) -> Result:
    result = loop.run(plan, on_round, in_sweep=True)
    if after_run:
        after_run(result)
    return result


def _run_cell(
    portable: PortablePlan, after_run: AfterRun | None, gpu: int | None, on_round: loop.OnRound
) -> dict[str, Any]:
    try:
        unplaced = gpu is not None and portable.config.device in ("auto", "cuda")
        plan = portable.plan({"device": f"cuda:{gpu}"} if unplaced else None)
    except InputError as refusal:
        return {"refusal": str(refusal)}
    result = _run(plan, on_round, after_run)
    return {"summary": result.summary, "run": result.run}
