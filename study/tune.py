"""The options with the best worst case: chosen on validation data, confirmed on fresh seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from common.cli import display
from common.cli.command import Command
from common.cli.entry import entry_point
from common.cli.progress import shown_sweep
from common.config import Config
from common.errors import InputError
from common.files import plain
from common.inputs import pinned
from common.run.estimate import duration
from common.run.plan import Plan
from common.run.sweep import DryRun, Sweep
from study.analysis.conditions import label, plain_values, swept_keys
from study.analysis.confirmation import Precision, confirmed
from study.analysis.runs import CATALOGS, CONTROL, Changes, Runs, folders_of, make_plan, trial
from study.analysis.tasks import Task, perform
from study.analysis.tuning import (
    USUAL_THREATS,
    Tuning,
    open_choices,
    tuned,
    worst_by_seed,
    worst_of,
)
from study.rendering.labels import attack_of, replay_of
from study.store.studies import Study

_TUNABLE = {"aggregator", "pre", "strategy", "train", "mixing", "algorithm", "channel"}
_THREAT = {"attack", "epsilon", "adversary"}


class Options(Precision):
    setting: Literal["fl", "dl", "both"] = "both"
    """Each is tuned on its own."""


@dataclass
class Problem:
    """One rule on one task and graph."""

    setting: str
    config: Config
    choices: list[Changes] = field(default_factory=list)
    threats: list[Changes] = field(default_factory=list)


@pinned()
def tune(
    configs: Sequence[Config],
    setting: str = "both",
    seeds: int = 3,
    sweep: Sweep | None = None,
    *,
    most_seeds: int | None = None,
    width: float = 6.0,
) -> list[Study]:
    """One study for each rule, task and graph. What else differs is an option, or an attack."""
    values = {"seeds": seeds, "most_seeds": most_seeds, "width": width}
    options = Options.parse(values | {"setting": setting})
    sweep = sweep or shown_sweep()
    settings = ("fl", "dl") if setting == "both" else (setting,)
    problems = [problem for each in settings for problem in _problems(each, configs)]
    if sweep.dry_run:
        first = [
            trial(it.setting, it.config, choice | threat)
            for it in problems
            for choice in it.choices
            for threat in [CONTROL, *it.threats]
        ]
        time = duration(2 * sweep.seconds_for(first))
        raise DryRun(
            f"Tuning: about {2 * len(first)} runs, in about {time} here if none is stored."
        )
    return perform([_tune(problem, options) for problem in problems], sweep, "Tuning")


def _problems(setting: str, configs: Sequence[Config]) -> list[Problem]:
    members = defaultdict(list)
    for config in configs:
        ignored = {"topology"} if setting == "fl" and config.topology.name != "file" else set()
        rest = config.model_dump(exclude=_TUNABLE | _THREAT | ignored)
        members[repr([rest, config.aggregator.name, config.strategy.name])].append(config)
    problems = []
    for alike in members.values():
        choices = [
            config.model_dump(include=_TUNABLE) | opened
            for config in _distinct(alike, _TUNABLE)
            for opened in open_choices(make_plan(setting, config))
        ]
        given = [config.model_dump(include=_THREAT) for config in _distinct(alike, _THREAT)]
        threats = [it for it in given if it["attack"]["name"] != "none"]
        threats = threats or [it | usual for it in given for usual in USUAL_THREATS]
        problems.append(Problem(setting, alike[0], choices, threats))
    if all(len(problem.choices) == 1 for problem in problems):
        raise InputError(
            "There is nothing to tune: no open option declares a range. Sweep over one, as in "
            "train.lr=0.01,0.1 or 'pre=[],[nnm]', or give your rule `ranges`."
        )
    return problems


def _distinct(configs: list[Config], keys: set[str]) -> list[Config]:
    return list({repr(config.model_dump(include=keys)): config for config in configs}.values())


def _tune(problem: Problem, options: Options) -> Task[Study]:
    setting, config, threats = problem.setting, problem.config, problem.threats
    tuning = yield from tuned(setting, config, problem.choices, threats)
    if tuning is None:
        plan = trial(setting, config, problem.choices[0] | CONTROL)
        (refusal,) = yield [plan]
        data = {"problem": _problem_of(plan), "refusal": refusal.summary["reason"], "runs": []}
        return Study("tune", data)
    best, conditions = problem.choices[tuning.choice], [threats[0] | CONTROL, *threats]

    def plans_for(offsets: range) -> Task[dict[int, list[Plan]]]:
        yield from ()  # it needs no runs to tell
        seeds = [{"seed": config.seed + offset} for offset in offsets]
        return {
            number: [make_plan(setting, config, best | condition | seed) for seed in seeds]
            for number, condition in enumerate(conditions)
        }

    runs = yield from confirmed(plans_for, range(len(conditions)), options)
    return _study(problem, tuning, list(runs.values()))


def _study(problem: Problem, tuning: Tuning, fresh: list[Runs]) -> Study:
    plans = [make_plan(problem.setting, problem.config, it) for it in problem.choices]
    settings = [plain_values(plan.settings) for plan in plans]
    names = [label(each, swept_keys(settings) or ["aggregator"]) for each in settings]
    conditions = ["no attack", *(_threat_in(runs, fresh) for runs in fresh[1:])]
    data = {
        "problem": _problem_of(plans[0]),
        "best": plans[tuning.choice].config.model_dump(include=_TUNABLE),
        "best_name": names[tuning.choice],
        "validation": {names[n]: worst_by_seed(runs).tolist() for n, runs in tuning.runs.items()},
        "test": {name: runs.score.tolist() for name, runs in zip(conditions, fresh, strict=True)},
        "conditions": conditions,
        "tried": {
            names[n]: [it.stored() for it in runs] for n, runs in sorted(tuning.runs.items())
        },
        "confirmed": [runs.stored() for runs in fresh],
        "replay": replay_of(worst_of(fresh).plans),
        "runs": folders_of(fresh),
    }
    return Study("tune", plain(data))


def _threat_in(runs: Runs, others: list[Runs]) -> str:
    """The attack, and those of the adversary's settings in which the threats differ."""
    own, *all_threats = (
        plain_values({"adversary": each.results[0].settings["adversary"]})
        for each in (runs, *others[1:])
    )
    keys = [key for key in own if any(each.get(key) != own[key] for each in all_threats)]
    return " ".join([attack_of(runs.results, with_seats=False), *(f"{k}={own[k]}" for k in keys)])


def _problem_of(plan: Plan) -> str:
    place = f"DL {display.described(plan.settings['topology'])}" if plan.setting == "dl" else "FL"
    rule = plan.settings["aggregator" if "aggregator" in plan.settings else "strategy"]["name"]
    return f"{rule} in {place}, {plan.dataset.name}, {plan.settings['partition']['name']}"


def main(command: Command) -> None:
    configs = command.with_defaults({"dataset.validation": 0.1}).configs
    options = command.options.model_dump(exclude={"dry_run", "workers"})
    for study in tune(configs, sweep=command.sweep, **options):
        study.store(
            configs[0].out, [study.data.get(key) for key in ("problem", "validation", "runs")]
        )
        study.findings[0].show()


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
