"""FL or DL? A ladder of runs that changes one thing at a time, each rung beside its control."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from common.cli import display
from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.config import Config, Count
from common.inputs import pinned
from common.run.plan import Plan
from common.run.sweep import Sweep
from study.arms import (
    CATALOGS,
    CONTROL,
    KINDS,
    Runs,
    plans_over,
    run_arms,
    sweep_of,
    what_seeds_vary,
)
from study.findings import Finding, Panel, Series, Study, Table, percent
from study.intervals import Estimate
from study.seats import extreme_seats, on_complete_graph

ALONE, FL, CONSISTENT, COMPLETE = (
    "training alone",
    "FL",
    "DL complete, one message",
    "DL complete, own messages",
)
_TERMS = ("the aggregator's reference point", "inconsistent messages", "sparsity")


class Options(SweepOptions):
    seeds: Count = 5
    """Seeds for each run, counting up from seed."""


@dataclass(frozen=True)
class Rung:
    control: Runs
    attacked: Runs

    @property
    def damage(self) -> np.ndarray:
        return self.control.accuracy - self.attacked.accuracy


@pinned()
def compare(config: Config, seeds: int = 5, sweep: Sweep | None = None) -> Study:
    """One finding for each seat of the adversary."""
    seed_list = range(config.seed, config.seed + seeds)
    plans = plans_over(seed_list, "dl", config, {})
    sweep = sweep or Sweep()
    sweep.check(plans[0])  # what was asked for must be possible, even if some other rung is not
    display.notes(plans)
    top = f"DL {plans[0].transport.name}"
    arms: dict[tuple[str, str, bool], list[Plan]] = {}
    for seat, seated in extreme_seats(plans).items():
        for plan, nodes in zip(plans, seated, strict=True):
            for rung, (setting, changes) in _ladder(plan, top, nodes).items():
                sides = {False: changes | CONTROL}
                if plan.attacked and rung != ALONE:
                    sides[True] = changes
                for attacked, side in sides.items():
                    run = Plan(KINDS[setting], plan.config.replace(side))
                    arms.setdefault((seat, rung, attacked), []).append(run)
    runs = run_arms(sweep, arms, "Comparison")

    findings, data = [], {}
    for seat in dict.fromkeys(seat for seat, _, _ in arms):
        rungs = {
            rung: Rung(control, runs.get((seat, rung, True), control))
            for (at, rung, attacked), control in runs.items()
            if at == seat and not attacked
        }
        finding, data[seat] = _finding(rungs, top, plans, seat)
        findings.append(finding)
    folders = sorted({plan.folder.name for arm in arms.values() for plan in arm})
    return Study("compare", findings, {"seats": data, "runs": folders})


def _ladder(plan: Plan, top: str, seat: list[str]) -> dict[str, tuple[str, dict[str, Any]]]:
    # Without sites, data goes by rank and not by seat, so all seats share the lower rungs.
    byzantine = seat if plan.sites else plan.roster.byzantine_names
    complete = on_complete_graph(plan) | {"adversary.nodes": byzantine}
    return {
        ALONE: ("dl", complete | {"topology": "alone", "aggregator": "mean", "pre": []}),
        FL: ("fl", complete),
        CONSISTENT: ("dl", complete | {"adversary.consistent": True}),
        COMPLETE: ("dl", complete | {"adversary.consistent": False}),
        top: ("dl", {"adversary.nodes": seat, "adversary.consistent": False}),
    }


def _finding(
    rungs: dict[str, Rung], top: str, plans: list[Plan], seat: str
) -> tuple[Finding, dict[str, Any]]:
    plan, steps = plans[0], (FL, CONSISTENT, COMPLETE, top)
    differences = {"with no attacker": rungs[FL].control.accuracy - rungs[top].control.accuracy}
    if plan.attacked:
        differences["in damage"] = rungs[top].damage - rungs[FL].damage
        for term, lower, upper in zip(_TERMS, steps, steps[1:], strict=False):
            differences[f"  from {term}"] = rungs[upper].damage - rungs[lower].damage
        differences["under attack, in all"] = (
            rungs[FL].attacked.accuracy - rungs[top].attacked.accuracy
        )
    gaps = {name: Estimate.of(values) for name, values in differences.items()}

    reasons = dict.fromkeys(
        rung.attacked.reason for rung in rungs.values() if not rung.attacked.scored
    )
    text = [what_seeds_vary(plans), *(f"Not applicable: {reason}" for reason in reasons)]
    if plan.oracle:
        text.append("The aggregator is an oracle: it is told who is Byzantine.")
    if plan.config.strategy.name != "shared":
        text.append("The FL rung runs another strategy, and the first term includes that change.")
    attack = display.described(plan.settings["attack"] | {"epsilon": plan.epsilon})
    rule = display.defence_of(plan.settings)
    about = f"attack {attack}, {rule}, {plan.dataset.name}, {plan.model.name}"
    title = f"FL or {top}{seat and ', ' + seat}: {about}"
    numbers = {
        name.strip(): {
            "mean": gap.mean,
            "low": gap.low,
            "high": gap.high,
            "by_seed": differences[name].tolist(),
        }
        for name, gap in gaps.items()
    }
    return Finding(
        title, _verdict(gaps, rungs, top, plan), text, _tables(rungs, top, gaps), _panels(rungs)
    ), numbers


def _tables(rungs: dict[str, Rung], top: str, gaps: dict[str, Estimate]) -> list[Table]:
    header = ["rung", "control", "worst", "attacked", "worst", "damage, points", "sent a round"]
    rows = [_row(name, rung) for name, rung in rungs.items()]
    tables = [Table("Accuracy: the mean over nodes, and the worst node.", header, rows)]
    if rungs[top].control.results[0].summary["classes_skewed"]:
        rows = [[name, *_scores(rung, ["balanced_accuracy"])] for name, rung in rungs.items()]
        caption = "Balanced accuracy, as the classes are skewed."
        tables.append(Table(caption, ["rung", "control", "attacked"], rows))
    caption = f"How far {top} falls behind FL. The indented terms sum to the gap in damage."
    rows = [[name, gap.points] for name, gap in gaps.items()]
    return [*tables, Table(caption, ["gap", "points"], rows)]


def _row(name: str, rung: Rung) -> list[str]:
    sides = [rung.control] if rung.attacked is rung.control else [rung.control, rung.attacked]
    if diverged := sum(runs.diverged for runs in sides):
        name += f" ({diverged} diverged)"
    damage = Estimate.of(rung.damage).points if len(sides) > 1 else "-"
    sent = [np.mean(runs["bytes_total"] / runs["rounds"]) for runs in sides if runs.scored]
    traffic = display.size(sent[-1]) if sent else "-"
    return [name, *_scores(rung, ["accuracy_mean", "accuracy_worst"]), damage, traffic]


def _scores(rung: Rung, keys: list[str]) -> list[str]:
    attacked = [
        "-" if rung.attacked is rung.control else percent(rung.attacked[key]) for key in keys
    ]
    return [percent(rung.control[key]) for key in keys] + attacked


def _verdict(gaps: dict[str, Estimate], rungs: dict[str, Rung], top: str, plan: Plan) -> str:
    base = gaps["with no attacker"]
    level = {1: f"{top} is behind FL", -1: f"{top} is ahead of FL", 0: "the gap is inconclusive"}
    without = f"With no attacker, {level[base.sign]} ({base.points} points)."
    if not plan.attacked:
        return without
    if not rungs[FL].attacked.scored:
        damage = Estimate.of(rungs[top].damage)
        effect = {1: "does damage", -1: "helps", 0: "is inconclusive"}[damage.sign]
        return (
            f"This run has no FL form. In {top} the attack {effect} "
            f"({damage.points} points). {without}"
        )
    gap, overall = gaps["in damage"], gaps["under attack, in all"]
    under = f"Under attack, {level[overall.sign]} ({overall.points})."
    if not gap.sign:
        return (
            f"inconclusive: the gap in damage, {gap.points} points, may be zero. {without} {under}"
        )
    cause = max(
        _TERMS, key=lambda term: np.nan_to_num(gap.sign * gaps[f"  from {term}"].mean, nan=-np.inf)
    )
    amount = "more" if gap.sign > 0 else "less"
    return (
        f"{top} takes {amount} damage than FL ({gap.points} points); the largest term is "
        f"{cause}. {without} {under}"
    )


def _panels(rungs: dict[str, Rung]) -> list[Panel]:
    shown = {
        name: rung for name, rung in rungs.items() if rung.attacked.scored and rung.control.scored
    }
    bars = [
        Series.over_seeds(
            side, list(shown), np.array([getattr(rung, side).accuracy for rung in shown.values()]).T
        )
        for side in ("control", "attacked")
    ]
    curves = [
        Series.over_seeds(name, *rung.attacked.curve(), dashed=name in (ALONE, CONSISTENT))
        for name, rung in shown.items()
    ]
    return [
        Panel("The ladder", "", "final accuracy", bars),
        Panel("Under attack", "round", "accuracy", curves),
    ]


def main(command: Command) -> None:
    config = command.with_defaults({"topology.name": "torus", "attack.name": "noisy"}).config
    compare(config, command.options.seeds, sweep_of(command)).present(config.out)


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
