"""A defence's worst case in FL and DL: searched on validation data, confirmed on fresh seeds."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from common.catalog import Chosen
from common.cli import display
from common.cli.command import Command, SweepOptions, as_overrides
from common.cli.entry import entry_point
from common.config import Config, flatten
from common.errors import InputError
from common.inputs import pinned
from common.run.plan import Plan
from common.run.sweep import DryRun, Sweep
from dl import Gossip
from study import search
from study.arms import CATALOGS, CONTROL, Runs, plans_over, run_arms, sweep_of
from study.findings import Finding, Study, Table
from study.intervals import Estimate
from study.leaderboard import Entry, leaderboards
from study.search import MEASURES, Arena, Changes, seat_of
from study.seats import on_complete_graph

Confirmations = dict[tuple[int, str], Runs]
"""By arena, its control and its worst attack for each measure."""


class Options(SweepOptions):
    seeds: Annotated[int, Field(ge=1, lt=1000)] = 3
    """Fresh seeds on which the worst case is confirmed."""
    budget: Annotated[int, Field(ge=8)] = 40
    """Search runs for each rule in each setting. Most are short."""


@pinned()
def stress(
    configs: Sequence[Config], seeds: int = 3, budget: int = 40, sweep: Sweep | None = None
) -> list[Study]:
    """One study for each rule. Configs that differ only in topology share it, and its FL arena."""
    sweep = sweep or Sweep()
    by_rule: dict[str, list[Arena]] = {}
    for config in configs:
        plan = Plan(Gossip, config)
        federated = Arena("fl", config.replace(on_complete_graph(plan)), "FL")
        arenas = by_rule.setdefault(repr(federated.plan({}).settings), [federated])
        arenas.append(
            Arena("dl", config, f"DL {display.described(plan.settings['topology'])}", arenas[0])
        )
    everyone = [arena for arenas in by_rule.values() for arena in arenas]
    for arena in everyone:
        search.enlist(arena, budget, sweep)
    active = [arena for arena in everyone if not arena.refusal]
    if not active:
        raise InputError(everyone[0].refusal)
    if sweep.dry_run:
        raise DryRun(_forecast(active, seeds, budget))

    search.find_worst_cases(active, sweep)
    search.find_breaking_points(active, sweep)
    arms = {}
    for arena in active:
        control, fresh = seat_of(arena.worst[MEASURES[0]]) | CONTROL, _fresh(arena.config, seeds)
        for name, changes in {"control": control, **arena.worst}.items():
            arms[id(arena), name] = plans_over(fresh, arena.setting, arena.config, changes)
    runs = run_arms(sweep, arms, "Confirmation")
    return [_study(arenas, runs, seeds, budget) for arenas in by_rule.values()]


def _fresh(config: Config, seeds: int) -> range:
    return range(config.seed + 1, config.seed + 1 + seeds)


def _forecast(arenas: list[Arena], seeds: int, budget: int) -> str:
    later = 3 * seeds + 6  # the confirmation, and a breaking point at about three nodes
    seconds = search.search_seconds(arenas, later)
    return (
        f"Stress: about {len(arenas) * (budget + later)} runs, in about "
        f"{display.duration(seconds)} here if none is stored."
    )


def _study(arenas: list[Arena], runs: Confirmations, seeds: int, budget: int) -> Study:
    plan = arenas[0].plan(CONTROL)
    rule = _label(plan)
    entries = [_entry(rule, arena, runs) for arena in arenas]
    text = [f"{arena.place}: {arena.refusal}" for arena in arenas if arena.refusal]
    for arena in arenas:
        commands = dict.fromkeys(_replay(arena, changes, seeds) for changes in arena.worst.values())
        text += [f"Replay {arena.place}: {command}" for command in commands]
    text.append(
        f"Chosen on validation data, in at most {budget} runs a setting. The figures are on test "
        f"data, with 95% t-intervals over {seeds} fresh seeds. A rule breaks when it loses half "
        "its accuracy above chance."
    )
    table = Table("Accuracy in percent.", Entry.HEADER, [e.cells() for e in entries], left=3)
    title = f"Worst case of {rule}, {plan.dataset.name}, {plan.settings['partition']['name']}"
    shared = {k: v for k, v in plan.settings.items() if k not in ("aggregator", "pre", "strategy")}
    data = {
        "context": shared | {"seeds": seeds, "budget": budget},
        "settings": plan.settings,
        "entries": [dataclasses.asdict(entry) for entry in entries],
    }
    return Study("stress", [Finding(title, _verdict(entries), text, [table])], data)


def _entry(rule: str, arena: Arena, runs: Confirmations) -> Entry:
    if arena.refusal:
        return Entry(rule, arena.place, refusal=arena.refusal)
    control, worst, weakest = (runs[id(arena), name] for name in ("control", *MEASURES))
    weakest = min(weakest, worst, key=lambda each: each["accuracy_worst"].mean())
    return Entry(
        rule,
        arena.place,
        control=control.accuracy.tolist(),
        worst=worst.accuracy.tolist(),
        worst_node=weakest["accuracy_worst"].tolist(),
        attack=_attack_in(worst, arena),
        worst_node_attack=_attack_in(weakest, arena),
        breaks=arena.breaks,
        diverged=worst.diverged,
    )


def _label(plan: Plan) -> str:
    """The defence, with only those options that are not their defaults."""

    def short(chosen: Chosen) -> str:
        changed = {k: v for k, v in chosen.options.items() if v != chosen.parameters[k].default}
        return display.described({"name": chosen.name} | changed)

    stages = [*plan.pre, plan.aggregator] if "aggregator" in plan.settings else [plan.transport]
    label = " > ".join(map(short, stages))
    if plan.uses_f and plan.f != len(plan.roster.byzantine):
        label += f" (f={plan.f})"
    return f"{label} (oracle)" if plan.oracle else label


def _attack_in(runs: Runs, arena: Arena) -> str:
    settings = runs.results[0].settings
    words = [settings["attack"]["name"], str(settings.get("epsilon", "")).removesuffix(".0")]
    if settings["attack"].get("mirrored"):
        words.insert(0, "mirrored")
    if any(map(seat_of, arena.worst.values())):
        words.append(f"at {','.join(settings['adversary']['nodes'])}")
    if settings["adversary"].get("consistent"):
        words.append("(consistent)")
    return " ".join(filter(None, words))


def _replay(arena: Arena, changes: Changes, seeds: int) -> str:
    values = arena.config.replace(changes).model_dump(exclude_defaults=True, exclude={"seed"})
    fresh = ",".join(map(str, _fresh(arena.config, seeds)))
    return f"python -m {arena.setting}.main -m seed={fresh} {as_overrides(flatten(values))}"


def _verdict(entries: list[Entry]) -> str:
    federated, *others = entries
    words = {1: "is worse off than FL", -1: "is better off than FL", 0: "cannot be told from FL"}
    gaps = {
        e.place: Estimate.of([a - b for a, b in zip(federated.worst, e.worst, strict=True)])
        for e in others
        if e.worst and federated.worst
    }
    clauses = [
        f"{place} {words[gap.sign]} (gap {gap.points} points)" for place, gap in gaps.items()
    ]
    return (
        f"In the worst case found, {'; '.join(clauses)}."
        if clauses
        else "The rule does not apply in both settings."
    )


def main(command: Command) -> None:
    command = command.with_defaults({"dataset.validation": 0.1})
    configs = command.configs
    if not any("topology" in cell for cell in command.cells):
        configs = [
            config.replace({"topology": name})
            for config in configs
            for name in ("complete", "torus")
        ]
    studies = stress(configs, command.options.seeds, command.options.budget, sweep_of(command))
    for study in studies:
        study.findings[0].show()
        study.store(
            configs[0].out,
            [
                study.data["context"],
                study.data["settings"],
                [e["place"] for e in study.data["entries"]],
            ],
        )
    for board in leaderboards(studies) if len(studies) > 1 else []:
        board.show()
    display.say(
        "\nFor the leaderboard of all stored rules: python -m study.report "
        f"{as_overrides({'out': configs[0].out})}"
    )


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
