"""A defence's worst case in FL and DL: tuned, attacked afresh, and confirmed on fresh seeds."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from common.cli import display
from common.cli.command import Command
from common.cli.entry import entry_point
from common.cli.overrides import as_overrides
from common.cli.progress import shown_sweep
from common.config import Config
from common.errors import InputError, NotApplicable
from common.files import plain
from common.inputs import pinned
from common.run.estimate import duration
from common.run.plan import Plan
from common.run.sweep import DryRun, Sweep
from study.analysis.breaking import find_breaking_point
from study.analysis.confirmation import Precision, confirmed
from study.analysis.runs import CATALOGS, CONTROL, Changes, Runs, make_plan
from study.analysis.search import (
    BACKDOOR,
    MEAN,
    ONE_NODE,
    Search,
    attacks_in,
    control_of,
    find_worst_backdoor,
    find_worst_case,
    worst_seat,
)
from study.analysis.seats import on_complete_graph, sparse_topology
from study.analysis.tasks import Task, perform, together
from study.analysis.tuning import USUAL_THREATS, open_choices, tuned
from study.analysis.verdicts import is_broken
from study.rendering.labels import attack_of, replay_of, rule_of, tuned_options
from study.rendering.leaderboard import Entry, leaderboards
from study.store.studies import Study

Confirmations = dict[tuple[Search, str], Runs]
"""By search: its control, FL without a defence, and its worst attack for each measure."""
_UNDEFENDED = CONTROL | {"aggregator": "mean", "pre": [], "strategy": "shared"}


class Options(Precision):
    budget: Annotated[int, Field(ge=8)] = 80
    """Runs in the search for each rule's worst attack and seat, in each setting."""
    tune: bool = True
    """Whether to tune the options that were not set."""


@pinned()
def stress(
    configs: Sequence[Config],
    seeds: int = 3,
    budget: int = 80,
    sweep: Sweep | None = None,
    *,
    most_seeds: int | None = None,
    width: float = 6.0,
    tune: bool = True,
) -> list[Study]:
    """One study for each rule. Configs that differ only in topology share it, and its FL search."""
    values = {"seeds": seeds, "most_seeds": most_seeds, "width": width}
    options = Options.parse(values | {"budget": budget, "tune": tune})
    sweep = sweep or shown_sweep()
    by_rule = _searches(configs)
    untuned = {search: search.plan(CONTROL) for each in by_rule for search in each}
    for search in untuned:
        _check(search, sweep)
    active = [search for search in untuned if not search.refusal]
    if not active:
        raise InputError(next(iter(untuned)).refusal)
    if sweep.dry_run:
        raise DryRun(_forecast(active, options, sweep))

    if tune:
        perform([_tune(search) for search in active], sweep, "Tuning")
    for setting in ("fl", "dl"):  # DL also tries what is worst in FL
        tasks = [find_worst_case(it, budget) for it in active if it.setting == setting]
        perform(tasks, sweep, f"Search in {setting.upper()}")
    tasks = [find(it) for it in active for find in (find_worst_backdoor, find_breaking_point)]
    perform(tasks, sweep, "Backdoors and breaking points")
    confirmations = perform([_confirm(each, options) for each in by_rule], sweep, "Confirmation")
    return [_study(*each, untuned, options) for each in zip(by_rule, confirmations, strict=True)]


def _searches(configs: Sequence[Config]) -> list[list[Search]]:
    """For each rule, the one in FL, and then one for each graph."""
    by_rule: dict[str, list[Search]] = {}
    for config in configs:
        plan = make_plan("dl", config, {"adversary.server": False})
        federated = Search("fl", config.replace(on_complete_graph(plan)), "FL")
        searches = by_rule.setdefault(repr(federated.plan({}).settings), [federated])
        place = f"DL {display.described(plan.settings['topology'])}"
        searches.append(Search("dl", plan.config, place, federated=searches[0]))
    return list(by_rule.values())


def _check(search: Search, sweep: Sweep) -> None:
    if not search.plan(CONTROL).roster.byzantine:
        raise InputError("There is no adversary to search for. Set adversary.count to 1 or more.")
    try:
        sweep.check(search.trial(CONTROL))
    except NotApplicable as refusal:
        search.refusal = str(refusal)


def _tune(search: Search) -> Task[None]:
    """Against the adversary in its most exposed seat, with the user's own attack too."""
    choices, (seat, *_) = open_choices(search.plan(CONTROL)), search.seats(most=2)
    own: list[Changes] = [] if search.config.attack.name == "none" else [{}]
    threats = [threat | seat for threat in own + USUAL_THREATS]
    if len(choices) > 1:
        best = yield from tuned(search.setting, search.config, choices, threats)
        search.config = search.config.replace(choices[best.choice] if best else {})


def _confirm(searches: list[Search], options: Options) -> Task[Confirmations]:
    """All settings of a rule get the same seeds, so that they are paired."""
    active = [search for search in searches if not search.refusal]

    def plans_for(offsets: range) -> Task[dict[tuple[Search, str], list[Plan]]]:
        cells = [(search, offset) for search in active for offset in offsets]
        most = options.budget // 6
        seats = yield from together([worst_seat(search, offset, most) for search, offset in cells])
        groups = defaultdict(list)
        for (search, offset), seat in zip(cells, seats, strict=True):
            seed = {"seed": search.config.seed + offset}
            for name, changes in {
                "control": control_of(search.worst[MEAN]),
                **search.worst,
            }.items():
                groups[search, name].append(search.plan(changes | seat | seed))
            groups[search, "undefended"].append(searches[0].plan(_UNDEFENDED | seed))
        return groups

    return confirmed(plans_for, [(search, MEAN) for search in active], options)


def _forecast(searches: list[Search], options: Options, sweep: Sweep) -> str:
    """From the attacks that are tried first, which are the dearest."""
    runs = seconds = 0.0
    for search in searches:
        choices = len(open_choices(search.plan(CONTROL))) if options.tune else 1
        tuning = 3 * (1 + len(USUAL_THREATS)) // 2 * choices if choices > 1 else 0
        count = tuning + options.budget + 15 + 4 * options.seeds  # with backdoors and breaking
        sample = [search.trial(attack) for attack in attacks_in(search)[:9]]
        runs, seconds = runs + count, seconds + count * sweep.seconds_for(sample) / len(sample)
    return f"Stress: about {runs:.0f} runs, in about {duration(seconds)} here if none is stored."


def _study(
    searches: list[Search], runs: Confirmations, untuned: dict[Search, Plan], options: Options
) -> Study:
    plan = untuned[searches[0]]
    rule, active = rule_of(plan), [search for search in searches if not search.refusal]
    entries = [_entry(rule, search, runs, untuned[search]) for search in searches]
    replays = {
        search.place: [it for name in search.worst for it in replay_of(runs[search, name].plans)]
        for search in active
    }
    shared = {k: v for k, v in plan.settings.items() if k not in ("aggregator", "pre", "strategy")}
    data = {
        "context": shared | options.model_dump(exclude={"dry_run", "workers"}),
        "settings": plan.settings,
        "entries": [dataclasses.asdict(entry) for entry in entries],
        "replay": {place: list(dict.fromkeys(commands)) for place, commands in replays.items()},
        "control": runs[active[0], "control"].stored() if active else [],
    }
    return Study("stress", plain(data))


def _entry(rule: str, search: Search, runs: Confirmations, untuned: Plan) -> Entry:
    if search.refusal:
        return Entry(rule, search.place, refusal=search.refusal)
    control, worst, weakest = (runs[search, name] for name in ("control", MEAN, ONE_NODE))
    if not worst.scored:
        return Entry(rule, search.place, refusal=worst.reason)
    weakest = min(worst, weakest, key=lambda each: each[ONE_NODE].mean())
    moved = any("adversary.nodes" in changes for changes in search.worst.values())
    backdoor = runs.get((search, BACKDOOR))
    return Entry(
        rule,
        search.place,
        metric=untuned.config.judged_by,
        tuned=tuned_options(untuned, search.plan(CONTROL)),
        control=control.score.tolist(),
        undefended=runs[search, "undefended"].score.tolist(),
        worst=worst.score.tolist(),
        worst_by_fold=worst.sample.round(6).tolist(),
        attack=attack_of(worst.results, moved),
        diverged=worst.diverged,
        broken=is_broken(control, worst),
        worst_node=weakest[ONE_NODE].tolist(),
        worst_node_attack=attack_of(weakest.results, moved),
        backdoor=backdoor[BACKDOOR].tolist() if backdoor and backdoor.scored else [],
        backdoor_attack=attack_of(backdoor.results, moved) if backdoor else "",
        breaks=search.breaks,
        bytes_a_round=float((worst["bytes_total"] / worst["rounds"]).mean()),
    )


def main(command: Command) -> None:
    configs = command.with_defaults({"dataset.validation": 0.1}).configs
    if not any("topology" in cell for cell in command.cells):
        configs = [
            c.replace({"topology": name})
            for c in configs
            for name in ("complete", sparse_topology(c))
        ]
    out, options = configs[0].out, command.options.model_dump(exclude={"dry_run", "workers"})
    studies = stress(configs, sweep=command.sweep, **options)
    for study in studies:
        places = [entry["place"] for entry in study.data["entries"]]
        study.store(out, [study.data["context"], study.data["settings"], places])
        study.findings[0].show()
    if len(studies) > 1:
        for board in leaderboards([study.data for study in studies]):
            board.show()
    report = f"python -m study.report {as_overrides({'out': out})}"
    display.say(f"\nFor the leaderboard of all stored rules: {report}")


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
