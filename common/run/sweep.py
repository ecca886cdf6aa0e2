"""Many runs: each distinct one once, only those that are missing, and a failure stops no other."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from common.compute import hardware
from common.errors import InputError, NotApplicable, WorkFailed, exit_as_failure
from common.learning.task import Task
from common.run import loop
from common.run.demand import Demand
from common.run.estimate import duration, estimate_seconds
from common.run.plan import Plan, PortablePlan
from common.run.processes import Cell, OnDone, run_in_processes
from common.run.sharing import Shift, share_out
from common.run.simulation import Simulation
from common.store.results import Result

log = logging.getLogger("fldl")

Finish = Callable[[Plan, Result], None]


class DryRun(Exception):
    """Ends a command once its work has been counted."""


class Launcher(Protocol):
    @property
    def is_remote(self) -> bool: ...

    def launch(self, cells: Sequence[Cell], out: Path, on_gpu: bool, on_done: OnDone) -> None: ...


class Progress(contextlib.AbstractContextManager):
    """Is told how a sweep goes. This one shows nothing."""

    def __init__(self, counts: str, work: Mapping[Plan, float]) -> None:
        """`work` is roughly how long each run will take."""

    def __exit__(self, *_: object) -> None: ...

    def advance(self, plan: Plan, round: int) -> None: ...

    def finish(self, plan: Plan, result: Result) -> None: ...


@dataclass(frozen=True)
class Sweep:
    launcher: Launcher | None = None
    dry_run: bool = False
    workers: int | None = None
    """Without a launcher, how many runs at once. Unless set, as many as make it faster."""
    progress: Callable[[str, Mapping[Plan, float]], Any] = Progress

    def run(self, plans: Sequence[Plan], title: str = "Sweep") -> list[Result]:
        """One result a plan, failed ones included."""
        distinct = {plan.folder: plan for plan in plans}
        stored = {folder: loop.stored_result(plan) for folder, plan in distinct.items()}
        results = {folder: result for folder, result in stored.items() if result}
        missing, refused = self._vet([it for it in distinct.values() if it.folder not in results])
        counts = (
            f"{title}: {len(distinct)} runs, {len(results)} reused, {len(refused)} not "
            f"applicable, {len(missing)} to do"
        )
        if self.dry_run:
            where = "here without a launcher" if self.launcher else "here"
            raise DryRun(f"{counts}, in about {duration(self._seconds_for(missing))} {where}.")
        for plan, refusal in refused.items():
            results[plan.folder] = loop.record_failure(plan, refusal)

        with self.progress(counts, {plan: it.seconds for plan, it in missing.items()}) as progress:

            def finish(plan: Plan, result: Result) -> None:
                results[plan.folder] = result
                if result.status == "failed":
                    log.error("%s failed:\n%s", result.folder.name, result.summary["traceback"])
                progress.finish(plan, result)

            if not self.launcher:
                for shift in share_out(missing, self.workers):
                    _run_shift(shift, progress.advance, finish)
            elif missing:
                _launch(self.launcher, list(missing), finish)
        return [results[plan.folder] for plan in plans]

    def run_or_raise(self, plans: Sequence[Plan], title: str = "Sweep") -> list[Result]:
        results = self.run(plans, title)
        raise_on_failures(results)
        return results

    def seconds_for(self, plans: Sequence[Plan]) -> float:
        """An estimate for this machine, if none of them is stored."""
        return self._seconds_for(self._vet(plans)[0])

    def check(self, plan: Plan, stand_in: Task | None = None) -> Simulation:
        """Raise what the run would raise before training."""
        if self.launcher and self.launcher.is_remote:
            plan = plan.on_this_machine()
        with exit_as_failure():
            return plan.simulation(stand_in)

    def _vet(self, plans: Sequence[Plan]) -> tuple[dict[Plan, Demand], dict[Plan, NotApplicable]]:
        """Bad input in any cell stops the sweep before the first one trains."""
        demands, refused, by_model = dict.fromkeys(plans, Demand()), {}, defaultdict(list)
        for plan in plans:
            by_model[plan.model_key].append(plan)
        for alike in by_model.values():
            task = None
            for plan in alike:
                try:
                    simulation = self.check(plan, task)
                    demands[plan], task = Demand.of(simulation), simulation.task
                except NotApplicable as reason:  # whose traceback would hold the simulation
                    refused[plan] = NotApplicable(str(reason))
                    del demands[plan]
                except InputError:
                    raise
                except Exception:  # a plug-in's own fault, which its cell will record
                    continue
        return demands, refused

    def _seconds_for(self, demands: Mapping[Plan, Demand]) -> float:
        seconds = 0.0
        for plans, workers, threads in share_out(demands, self.workers):
            with hardware.threads_limited(threads, in_all=True):
                seconds += estimate_seconds(plans) / workers
        return seconds


def _run_shift(shift: Shift, advance: Callable[[Plan, int], None], finish: Finish) -> None:
    plans, workers, threads = shift

    def on_round(cell: int, round: int, _: float | None = None) -> None:
        advance(plans[cell], round)

    if workers > 1:
        gpus = torch.cuda.device_count() if _on_gpu(plans) else 0
        run_in_processes(_cells(plans), workers, threads, gpus, on_round, _on_done(plans, finish))
        return
    with hardware.threads_limited(threads, in_all=True):
        for cell, plan in enumerate(plans):
            finish(plan, loop.run(plan, functools.partial(on_round, cell), in_sweep=True))


def _launch(launcher: Launcher, plans: list[Plan], finish: Finish) -> None:
    launcher.launch(_cells(plans), plans[0].folder.parent, _on_gpu(plans), _on_done(plans, finish))


def _cells(plans: list[Plan]) -> list[Cell]:
    return [functools.partial(_run_cell, plan.portable()) for plan in plans]


def _on_gpu(plans: list[Plan]) -> bool:
    return any(plan.device.type == "cuda" for plan in plans)


def _on_done(plans: list[Plan], finish: Finish) -> OnDone:
    return lambda cell, outcome: finish(plans[cell], _result_of(plans[cell], outcome))


def raise_on_failures(results: Sequence[Result]) -> None:
    if failed := {it.folder: it.summary["reason"] for it in results if it.status == "failed"}:
        lines = [f"  {folder}: {reason}" for folder, reason in failed.items()]
        heading = f"{len(failed)} failed. The same command retries just these:"
        raise WorkFailed("\n".join([heading, *lines]))


def _run_cell(portable: PortablePlan, gpu: int | None, on_round: loop.OnRound) -> dict[str, Any]:
    try:
        unplaced = gpu is not None and portable.config.device in ("auto", "cuda")
        plan = portable.plan({"device": f"cuda:{gpu}"} if unplaced else None)
    except InputError as refusal:
        return {"refusal": str(refusal)}
    result = loop.run(plan, on_round, in_sweep=True)
    return {"summary": result.summary, "run": result.run}


def _result_of(plan: Plan, outcome: dict[str, Any]) -> Result:
    if "refusal" in outcome:
        return loop.record_failure(plan, InputError(outcome["refusal"]))
    if "crash" in outcome:
        return loop.record_failure(plan, WorkFailed(outcome["crash"]))
    return Result(plan.folder, outcome["summary"], outcome["run"])
