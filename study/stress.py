"""A defence's worst case in FL and DL: searched on validation data, confirmed on fresh seeds."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from common.catalog import Chosen
from common.cli import display
from common.cli.command import Command, SweepOptions, as_overrides
from common.cli.entry import entry_point
from common.cli.progress import shown_sweep
from common.config import Config, fitting_choices, flatten
from common.errors import InputError
from common.inputs import pinned
from common.learning.metrics import NAMES
from common.run.estimate import duration
from common.run.plan import Plan
from common.run.sweep import DryRun, Sweep
from study.analysis.intervals import Estimate
from study.analysis.runs import (
    CATALOGS,
    CONTROL,
    Changes,
    Runs,
    make_plan,
    plans_over,
    run_groups,
)
from study.analysis.search import (
    MEAN,
    ONE_NODE,
    Search,
    choose_candidates,
    find_breaking_points,
    find_worst_cases,
    search_seconds,
    seat_of,
)
from study.analysis.seats import on_complete_graph, sparse_topology
from study.rendering.findings import Finding, Table
from study.rendering.leaderboard import HEADER, Entry, leaderboards
from study.store.studies import Study

Confirmations = dict[tuple[Search, str], Runs]
"""By search, its control and its worst attack for each measure."""


class Options(SweepOptions):
    seeds: Annotated[int, Field(ge=1, lt=1000)] = 3
    """Fresh seeds on which the worst case is confirmed."""
    budget: Annotated[int, Field(ge=8)] = 40
    """Search runs for each rule in each setting. Most are short."""


@pinned()
def stress(
    configs: Sequence[Config], seeds: int = 3, budget: int = 40, sweep: Sweep | None = None
) -> list[Study]:
    """One study for each rule. Configs that differ only in topology share it, and its FL search."""
    sweep = sweep or shown_sweep()
    by_rule: dict[str, list[Search]] = {}
    for config in configs:
        plan = make_plan("dl", config, {"adversary.server": False})
        federated = Search("fl", config.replace(on_complete_graph(plan)), "FL")
        searches = by_rule.setdefault(repr(federated.plan({}).settings), [federated])
        place = f"DL {display.described(plan.settings['topology'])}"
        searches.append(Search("dl", plan.config, place, federated=searches[0]))
    searches = [search for of_one_rule in by_rule.values() for search in of_one_rule]
    for search in searches:
        choose_candidates(search, budget, sweep)
    active = [search for search in searches if not search.refusal]
    if not active:
        raise InputError(searches[0].refusal)
    if sweep.dry_run:
        raise DryRun(_forecast(active, seeds, budget, sweep))

    find_worst_cases(active, sweep)
    find_breaking_points(active, sweep)
    groups = {}
    for search in active:
        control, fresh = seat_of(search.worst[MEAN]) | CONTROL, _fresh(search.config, seeds)
        for name, changes in {"control": control, **search.worst}.items():
            groups[search, name] = plans_over(fresh, search.setting, search.config, changes)
    runs = run_groups(sweep, groups, "Confirmation")
    return [_study(of_one_rule, runs, seeds, budget) for of_one_rule in by_rule.values()]


def _fresh(config: Config, seeds: int) -> range:
    return range(config.seed + 1, config.seed + 1 + seeds)


def _forecast(searches: list[Search], seeds: int, budget: int, sweep: Sweep) -> str:
    later = 3 * seeds + 6  # the confirmation, and a breaking point at about three nodes
    seconds = search_seconds(searches, later, sweep)
    return (
        f"Stress: about {len(searches) * (budget + later)} runs, in about "
        f"{duration(seconds)} here if none is stored."
    )


def _study(searches: list[Search], runs: Confirmations, seeds: int, budget: int) -> Study:
    plan = searches[0].plan(CONTROL)
    rule = _label(plan)
    entries = [_entry(rule, search, runs) for search in searches]
    text = [f"{search.place}: {search.refusal}" for search in searches if search.refusal]
    for search in searches:
        commands = dict.fromkeys(
            _replay(search, changes, seeds) for changes in search.worst.values()
        )
        text += [f"Replay {search.place}: {command}" for command in commands]
    text.append(
        f"Chosen on validation data, in at most {budget} runs a setting. The figures are on test "
        f"data, with 95% t-intervals over {seeds} fresh seeds. A rule breaks when it loses half "
        "its score above chance."
    )
    controls = [runs[search, "control"] for search in searches if not search.refusal]
    text.append(display.against_constant(controls[0].results) if controls else "")
    table = Table(
        f"The {NAMES[plan.config.judged_by]}, in percent.",
        HEADER,
        [e.cells(e.place) for e in entries],
        left=3,
    )
    title = f"Worst case of {rule}, {plan.dataset.name}, {plan.settings['partition']['name']}"
    shared = {k: v for k, v in plan.settings.items() if k not in ("aggregator", "pre", "strategy")}
    data = {
        "context": shared | {"seeds": seeds, "budget": budget},
        "settings": plan.settings,
        "entries": [dataclasses.asdict(entry) for entry in entries],
    }
    return Study("stress", [Finding(title, _verdict(entries), text, [table])], data)


def _entry(rule: str, search: Search, runs: Confirmations) -> Entry:
    if search.refusal:
        return Entry(rule, search.place, refusal=search.refusal)
    control, worst, weakest = (runs[search, name] for name in ("control", MEAN, ONE_NODE))
    weakest = min(weakest, worst, key=lambda each: each[ONE_NODE].mean())
    return Entry(
        rule,
        search.place,
        control=control.score.tolist(),
        worst=worst.score.tolist(),
        worst_node=weakest[ONE_NODE].tolist(),
        attack=_attack_in(worst, search),
        worst_node_attack=_attack_in(weakest, search),
        breaks=search.breaks,
        diverged=worst.diverged,
    )


def _label(plan: Plan) -> str:
    """The defence, with only those options that are not their defaults."""

    def short(chosen: Chosen) -> str:
        changed = {k: v for k, v in chosen.options.items() if v != chosen.parameters[k].default}
        return display.described({"name": chosen.name} | changed)

    stages = (
        [*plan.pre, plan.aggregator]
        if "aggregator" in plan.settings
        else [getattr(plan, plan.catalog.key)]
    )
    label = " > ".join(map(short, stages))
    if plan.uses_f and plan.f != len(plan.roster.byzantine):
        label += f" (f={plan.f})"
    return f"{label} (oracle)" if plan.oracle else label


def _attack_in(runs: Runs, search: Search) -> str:
    settings = runs.results[0].settings
    words = [settings["attack"]["name"], str(settings.get("epsilon", "")).removesuffix(".0")]
    if settings["attack"].get("mirrored"):
        words.insert(0, "mirrored")
    if any(map(seat_of, search.worst.values())):
        words.append(f"at {','.join(settings['adversary']['nodes'])}")
    if settings["adversary"].get("consistent"):
        words.append("(consistent)")
    return " ".join(filter(None, words))


def _replay(search: Search, changes: Changes, seeds: int) -> str:
    config = search.config.replace(changes)
    values = config.model_dump(exclude_defaults=True, exclude={"seed"})
    values |= config.model_dump(include=set(fitting_choices(values)))  # which may be the usual ones
    fresh = ",".join(map(str, _fresh(search.config, seeds)))
    return f"python -m {search.setting}.main -m seed={fresh} {as_overrides(flatten(values))}"


def _verdict(entries: list[Entry]) -> str:
    federated, *others = entries
    words = {1: "is worse off than FL", -1: "is better off than FL", 0: "cannot be told from FL"}
    clauses = []
    for entry in others:
        if entry.worst and federated.worst:
            gap = Estimate.of(np.subtract(federated.worst, entry.worst))
            clauses.append(f"{entry.place} {words[gap.sign]} (gap {gap.points} points)")
    if not clauses:
        return "The rule does not apply in both settings."
    return f"In the worst case found, {'; '.join(clauses)}."


def main(command: Command) -> None:
    configs = command.with_defaults({"dataset.validation": 0.1}).configs
    if not any("topology" in cell for cell in command.cells):
        configs = [
            c.replace({"topology": name})
            for c in configs
            for name in ("complete", sparse_topology(c))
        ]
    out = configs[0].out
    studies = stress(configs, command.options.seeds, command.options.budget, command.sweep)
    for study in studies:
        study.findings[0].show()
        places = [entry["place"] for entry in study.data["entries"]]
        study.store(out, [study.data["context"], study.data["settings"], places])
    if len(studies) > 1:
        for board in leaderboards([study.data for study in studies]):
            board.show()
    report = f"python -m study.report {as_overrides({'out': out})}"
    display.say(f"\nFor the leaderboard of all stored rules: {report}")


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
