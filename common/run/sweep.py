"""Many runs: each distinct one once, only those that are missing, and a failure stops no other."""

import contextlib
import functools
import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from common.cli import display
from common.cli.launchers import Launcher
from common.cli.progress import SweepProgress
from common.compute import hardware
from common.errors import InputError, NotApplicable, WorkFailed, exit_as_failure
from common.files import StorageError
from common.run import loop as runner
from common.run.plan import Plan, PortablePlan
from common.store.results import SCORED, Result

log = logging.getLogger("fldl")

_TIMED_RUNS_PER_KIND = 3
_TIMED_ROUNDS = 7


class DryRun(Exception):
    """Ends a command once its work has been counted."""


class RunsFailed(WorkFailed):
    def __init__(self, failed: Sequence[Result]) -> None:
        lines = [f"  {result.folder}: {result.summary['reason']}" for result in failed]
        super().__init__(
            "\n".join([f"{len(failed)} failed. The same command retries just these:", *lines])
        )


@dataclass
class Sweep:
    launcher: Launcher | None = None
    dry_run: bool = False
    pictures: bool = False

    def run(self, plans: Sequence[Plan], title: str = "Sweep") -> list[Result]:
        """One result a plan, failed ones included."""
        distinct = {plan.folder: plan for plan in plans}
        results = {
            folder: result
            for folder, plan in distinct.items()
            if (result := runner.stored_result(plan))
        }
        stored = len(results)
        refused = {
            f: why for f, plan in distinct.items() if f not in results and (why := self._vet(plan))
        }
        missing = [
            plan
            for folder, plan in distinct.items()
            if folder not in results and folder not in refused
        ]
        counts = (
            f"{title}: {len(distinct)} runs, {stored} reused, {len(refused)} not "
            f"applicable, {len(missing)} to do"
        )
        if self.dry_run:
            raise DryRun(
                f"{counts}, in about {display.duration(estimate_seconds(missing, self.pictures))} "
                "here without a launcher."
            )
        display.say(f"{counts}.")
        results |= {
            folder: runner.record_failure(distinct[folder], why) for folder, why in refused.items()
        }

        with SweepProgress(missing) as progress:

            def finish(plan: Plan, result: Result) -> None:
                results[plan.folder] = result
                if result.status == "failed":
                    log.error("%s failed:\n%s", result.folder.name, result.summary["traceback"])
                progress.finish(plan, result)

            if self.launcher and missing:
                self._launch(self.launcher, missing, finish)
            else:
                for plan in missing:
                    finish(plan, _attempt(plan, self.pictures, progress.advance))
        return [results[plan.folder] for plan in plans]

    def run_or_raise(self, plans: Sequence[Plan], title: str = "Sweep") -> list[Result]:
        results = self.run(plans, title)
        raise_on_failures(results)
        return results

    def check(self, plan: Plan) -> None:
        """Raise what the run would raise before training."""
        if self.launcher and self.launcher.is_remote and not hardware.is_here(plan.device):
            plan = Plan(plan.kind, plan.config.replace({"device": "cpu"}))  # on a login node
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
                finish(plan, runner.record_failure(plan, InputError(outcome["refusal"])))
            else:
                finish(plan, Result(plan.folder, outcome["summary"], outcome["run"]))

        cells = [functools.partial(_run_cell, plan.portable(), self.pictures) for plan in plans]
        launcher.launch(
            cells, plans[0].folder.parent, any(p.device.type == "cuda" for p in plans), on_done
        )


def raise_on_failures(results: Sequence[Result]) -> None:
    if failed := {result.folder: result for result in results if result.status == "failed"}:
        raise RunsFailed(list(failed.values()))


def _attempt(plan: Plan, picture: bool, on_round: runner.OnRound | None = None) -> Result:
    try:
        with exit_as_failure():
            result = runner.run(plan, on_round)
    except StorageError:
        raise
    except Exception as error:
        return runner.record_failure(plan, error)
    if picture:
        display.ensure_picture(result)
    return result


def _run_cell(
    portable: PortablePlan, picture: bool, gpu: int | None, on_round: runner.OnRound
) -> dict[str, Any]:
    try:
        unplaced = gpu is not None and portable.config.device in ("auto", "cuda")
        plan = portable.plan({"device": f"cuda:{gpu}"} if unplaced else None)
    except InputError as refusal:
        return {"refusal": str(refusal)}
    result = _attempt(plan, picture, on_round)
    return {"summary": result.summary, "run": result.run}


def estimate_seconds(plans: Sequence[Plan], pictures: bool = False) -> float:
    """From short whole runs of a few plans of each size, in a folder that is thrown away."""
    kinds = defaultdict(list)
    for plan in plans:
        sizes = ("setting", "model", "dataset", "nodes", "train", "rounds")
        kinds[repr([plan.settings[key] for key in sizes])].append(plan)
    total = 0.0
    for members in kinds.values():
        timed = members[:: -(-len(members) // _TIMED_RUNS_PER_KIND)]
        seconds = [_estimate_one(plan, pictures) for plan in timed]
        if not total:  # the first has also paid for all that is imported and cached once
            first, seconds[0] = seconds[0], _estimate_one(timed[0], pictures)
            total = max(0, first - seconds[0])
        total += len(members) * statistics.fmean(seconds)
    return total


def _estimate_one(plan: Plan, picture: bool) -> float:
    config, rounds = plan.config, min(plan.config.rounds, _TIMED_ROUNDS)
    device = config.device if hardware.is_here(plan.device) else "cpu"
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        changes = {"rounds": rounds, "eval.every": rounds, "adversary.start": 0}
        short = Plan(
            plan.kind, config.replace(changes | {"runtime": "local", "device": device, "out": out})
        )
        with contextlib.suppress(Exception):  # a plug-in's fault costs no time
            short.simulation()  # a sweep checks each run first
        summary = _attempt(short, picture).summary
        seconds = time.perf_counter() - began
    if summary["status"] not in SCORED:
        return seconds
    examples = len(getattr(plan.load_data(), config.eval.split))
    evaluations = (config.rounds - 1) // plan.settings["eval"]["every"]
    sampled = evaluations * min(1, config.eval.samples / examples)
    further_rounds = (config.rounds - rounds) * summary["ms_per_round"] / 1e3
    return seconds + further_rounds + sampled * summary["seconds_evaluating"]
