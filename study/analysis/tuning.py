"""Choosing a defence's options so that its worst score is highest."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.catalog import Chosen
from common.compute import hardware
from common.config import Choice, Config
from common.errors import InputError, unknown
from common.inputs import once
from common.run.plan import Plan
from study.analysis.candidates import FORGETFUL, PATIENT, SHARP, SHRINKING
from study.analysis.racing import race
from study.analysis.runs import CONTROL, Changes, Runs, make_plan, trial
from study.analysis.tasks import Task

USUAL_THREATS: list[Changes] = [
    {"attack": attack, "epsilon": None} for attack in (PATIENT, SHRINKING, FORGETFUL, SHARP, "ipm")
]
_MEASURED_ROUNDS = 20


class Tuning(NamedTuple):
    choice: int
    runs: dict[int, list[Runs]]
    """For each applicable choice, its runs in the control and under each threat."""


def tuned(
    setting: str, config: Config, choices: Sequence[Changes], threats: Sequence[Changes]
) -> Task[Tuning | None]:
    """None if no choice is applicable."""
    conditions = [threats[0] | CONTROL, *threats]

    def plans_of(choice: int, offset: int) -> list[Plan]:
        return [trial(setting, config, choices[choice] | it, offset) for it in conditions]

    budget = len(choices) * len(conditions)
    runs = yield from race(range(len(choices)), plans_of, worst_by_seed, budget)
    return Tuning(next(iter(runs)), runs) if runs else None


def worst_by_seed(runs: list[Runs]) -> np.ndarray:
    """The scores in whichever applicable condition has the lowest mean. The control is first."""
    return worst_of(runs).score if runs[0].scored else runs[0].score


def worst_of(runs: list[Runs]) -> Runs:
    return min([each for each in runs if each.scored] or runs, key=lambda each: each.score.mean())


def open_choices(plan: Plan) -> list[Changes]:
    """Each combination of the declared values of the options that the user has not set."""
    if "aggregator" not in plan.settings:  # Flower's strategy aggregates
        return [{}]
    config = plan.config
    stages = [(config.aggregator, plan.aggregator), *zip(config.pre, plan.pre, strict=True)]
    variants = [_variants(given, chosen, plan) for given, chosen in stages]
    if all(len(each) == 1 for each in variants):
        return [{}]
    return [{"aggregator": rule, "pre": pre} for rule, *pre in itertools.product(*variants)]


def typical_step(plan: Plan) -> float:
    """The length of an honest node's step early in plain FL, to the nearest power of two."""
    plain: Changes = {"aggregator": "mean", "pre": [], "strategy": "shared", "train.init_std": None}
    plan = make_plan("fl", plan.config, CONTROL | plain).on_this_machine()

    def measure() -> float:
        task, lengths = plan.simulation().task, []
        trainer, models = task.honest_trainer(), task.initial_models()
        with hardware.computing_on(plan.device):
            optimizer = trainer.init()
            for number in range(min(plan.config.rounds, _MEASURED_ROUNDS)):
                updates = trainer.train(models, optimizer, number)
                lengths.append((updates - models).norm(dim=1).median().item())
                models = updates.mean(0).expand_as(updates)
        if not 0 < (length := statistics.median(lengths)) < math.inf:
            raise InputError("Training diverges or stalls with no attacker. Try another train.lr.")
        return 2.0 ** round(math.log2(length))

    return once(("typical step", plan.folder), measure)


def _variants(given: Choice, chosen: Chosen, plan: Plan) -> list[dict[str, Any]]:
    declared = getattr(chosen.target, "ranges", {})
    if not chosen.options.keys() - given.options.keys():  # no option is open
        declared = {}
    ranges = declared(typical_step(plan)) if callable(declared) else declared
    if strays := [name for name in ranges if name not in chosen.options]:
        raise unknown(f"option in the ranges of {chosen.name}:", strays[0], chosen.options)
    ranges = {name: values for name, values in ranges.items() if name not in given.options}
    return [
        {"name": given.name, **given.options, **dict(zip(ranges, values, strict=True))}
        for values in itertools.product(*ranges.values())
    ]
