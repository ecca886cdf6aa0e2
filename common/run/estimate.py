"""How long runs will take."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence

from common.compute import hardware
from common.run import loop
from common.run.plan import Plan
from common.store.results import SCORED

_TIMED_RUNS_PER_KIND = 3
_TIMED_ROUNDS = 7
_WITH_PLANNING = 2.5  # times the rounds of the same attack without it


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def estimate_seconds(plans: Sequence[Plan]) -> float:
    """From short whole runs of a few plans of each size, in a folder that is thrown away."""
    kinds = defaultdict(list)
    for plan in plans:
        sizes = ("setting", "model", "dataset", "nodes", "train", "rounds")
        kinds[repr([plan.settings[key] for key in sizes])].append(plan)
    total = 0.0
    for members in kinds.values():
        timed = members[:: -(-len(members) // _TIMED_RUNS_PER_KIND)]
        seconds = [_estimate_one(plan) for plan in timed]
        if not total:  # the first has also paid for all that is imported and cached once
            first, seconds[0] = seconds[0], _estimate_one(timed[0])
            total = max(0, first - seconds[0])
        total += len(members) * statistics.fmean(seconds)
    return total


def _estimate_one(plan: Plan) -> float:
    config, rounds = plan.config, min(plan.config.rounds, _TIMED_ROUNDS)
    device = config.device if hardware.is_here(plan.device) else "cpu"
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        changes = {"rounds": rounds, "eval.every": rounds, "adversary.start": 0}
        short = type(plan)(
            config.replace(changes | {"runtime": "local", "device": device, "out": out})
        )
        result = loop.run(short, in_sweep=True)
        summary = result.summary
        seconds = time.perf_counter() - began
    if summary["status"] not in SCORED:
        return seconds
    examples = len(getattr(plan.load_data(), config.eval.split))
    evaluations = (config.rounds - 1) // plan.settings["eval"]["every"]
    sampled = evaluations * min(1, config.eval.samples / examples)
    further_rounds = (config.rounds - rounds) * summary["ms_per_round"] / 1e3
    if short.simulation().plan_ahead:
        further_rounds *= _WITH_PLANNING  # for which so few rounds leave no room
    return seconds + further_rounds + sampled * summary["seconds_evaluating"]
