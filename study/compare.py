"""FL or DL? A ladder of runs that changes one thing at a time, each rung beside its control."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from common.catalog import label
from common.cli import display
from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.cli.progress import shown_sweep
from common.config import Config, Count
from common.inputs import pinned
from common.run.plan import Plan
from common.run.sweep import Sweep
from study.analysis.intervals import Estimate, lowest_score, unrounded
from study.analysis.runs import (
    CATALOGS,
    CONTROL,
    Changes,
    Runs,
    folders_of,
    make_plan,
    plans_over,
    run_groups,
    what_seeds_vary,
)
from study.analysis.seats import extreme_seats, on_complete_graph, sparse_topology
from study.analysis.verdicts import is_broken, standing
from study.rendering.findings import Finding, Panel, Series, Table, percent
from study.store.studies import Study

ALONE, FL, SERVER = "training alone", "FL", "FL, malicious server"
CONSISTENT, COMPLETE = "DL complete, one message", "DL complete, own messages"
SERVER_IN_WORDS = "FL with a malicious server"
_SERVER_GAP = f"under attack, against {SERVER_IN_WORDS}"
_TERMS = ("the aggregator's reference point", "inconsistent messages", "sparsity")


class Options(SweepOptions):
    seeds: Count = 5
    """Seeds for each run, counting up from seed."""


@dataclass(frozen=True)
class Rung:
    control: Runs
    attacked: Runs
    """The control itself, where there is no attack."""

    @property
    def is_broken(self) -> bool:
        return self.attacked is not self.control and is_broken(self.control, self.attacked)

    @property
    def backdoor(self) -> np.ndarray:
        """Its success by seed: NaN under any other attack."""
        return self.attacked["backdoor_success"]

    @property
    def damage(self) -> np.ndarray:
        return self.control.sample - self.attacked.sample


@pinned()
def compare(config: Config, seeds: int = 5, sweep: Sweep | None = None) -> Study:
    """One finding for each seat of the adversary."""
    plans = plans_over(
        range(config.seed, config.seed + seeds), "dl", config, {"adversary.server": False}
    )
    sweep = sweep or shown_sweep()
    sweep.check(plans[0])  # what was asked for must be possible, even if some other rung is not
    display.notes(plans)
    top, seats = f"DL {label(config.topology.name)}", extreme_seats(plans)
    groups = defaultdict(list)
    for seat, nodes_by_seed in seats.items():
        for plan, nodes in zip(plans, nodes_by_seed, strict=True):
            for rung, (setting, changes) in _ladder(
                plan, top, nodes, config.adversary.server
            ).items():
                control = make_plan(setting, plan.config, changes | CONTROL)
                groups[seat, rung, "control"].append(control)
                if plan.attacked and rung != ALONE:
                    groups[seat, rung, "attacked"].append(make_plan(setting, plan.config, changes))
    runs = run_groups(sweep, groups, "Comparison")

    findings, numbers = [], {}
    for seat in seats:
        rungs = {}
        for rung in dict.fromkeys(rung for _, rung, _ in groups):
            controls = runs[seat, rung, "control"]
            rungs[rung] = Rung(controls, runs.get((seat, rung, "attacked"), controls))
        gaps = _gaps(rungs, top, plans[0].attacked)
        findings.append(_finding(rungs, top, gaps, plans, seat))
        numbers[seat] = {
            name: unrounded(it, _estimate(name, it, plans[0])) for name, it in gaps.items()
        }
    return Study("compare", findings, {"seats": numbers, "runs": folders_of(runs.values())})


def _ladder(plan: Plan, top: str, seat: list[str], server: bool) -> dict[str, tuple[str, Changes]]:
    # Without sites, data goes by rank and not by seat, so all seats share the lower rungs.
    byzantine = seat if plan.data.sites else plan.roster.byzantine_names
    complete = on_complete_graph(plan) | {"adversary.nodes": byzantine}
    alone = {"topology": "alone", "aggregator": "mean", "pre": [], "channel": []}
    ladder = {
        ALONE: ("dl", complete | alone | {"algorithm": "plain"}),
        FL: ("fl", complete),
        CONSISTENT: ("dl", complete | {"adversary.consistent": True}),
        COMPLETE: ("dl", complete | {"adversary.consistent": False}),
        top: ("dl", {"adversary.nodes": seat, "adversary.consistent": False}),
    }
    return ladder | ({SERVER: ("fl", complete | {"adversary.server": True})} if server else {})


def _gaps(rungs: dict[str, Rung], top: str, attacked: bool) -> dict[str, np.ndarray]:
    """How far the top rung falls behind FL, by seed."""
    fl, dl = rungs[FL], rungs[top]
    gaps = {"with no attacker": fl.control.sample - dl.control.sample}
    if attacked:
        gaps["in damage"] = dl.damage - fl.damage
        steps = itertools.pairwise([fl, rungs[CONSISTENT], rungs[COMPLETE], dl])
        for term, (lower, upper) in zip(_TERMS, steps, strict=True):
            gaps[f"from {term}"] = upper.damage - lower.damage
        gaps["under attack, in all"] = fl.attacked.sample - dl.attacked.sample
        if SERVER in rungs:
            gaps[_SERVER_GAP] = rungs[SERVER].attacked.sample - dl.attacked.sample
    return gaps


def _estimate(name: str, gap: np.ndarray, plan: Plan) -> Estimate:
    """A gap between two damages can span twice what one between two scores can."""
    span = 1 - lowest_score(plan.config.judged_by)
    span *= 1 if name.startswith(("with no", "under attack")) else 2
    return Estimate.of(gap, -span, span)


def _finding(
    rungs: dict[str, Rung], top: str, by_seed: dict[str, np.ndarray], plans: list[Plan], seat: str
) -> Finding:
    plan, gaps = plans[0], {name: _estimate(name, it, plans[0]) for name, it in by_seed.items()}
    reasons = dict.fromkeys(r.attacked.reason for r in rungs.values() if not r.attacked.scored)
    text = [
        what_seeds_vary(plans, with_the_sample=True),
        *(f"Not applicable: {reason}" for reason in reasons),
    ]
    text.append(
        display.against_constant(rungs[FL if rungs[FL].control.scored else top].control.results)
    )
    if plan.oracle:
        text.append("The aggregator is an oracle: it is told who is Byzantine.")
    if plan.config.strategy.name != "shared":
        text.append("The FL rung runs another strategy, and the first term includes that change.")
    attack = display.described(plan.settings["attack"] | {"epsilon": plan.epsilon})
    rule = display.defence_of(plan.settings)
    where = f"{top}, {seat}" if seat else top
    title = f"FL or {where}: attack {attack}, {rule}, {plan.dataset.name}, {plan.model.name}"
    verdict = _verdict(rungs, top, gaps)
    if _SERVER_GAP in gaps and rungs[SERVER].attacked.scored:
        both_broken = rungs[SERVER].is_broken and rungs[top].is_broken
        against = standing(gaps[_SERVER_GAP], SERVER_IN_WORDS)
        verdict += f" It {'is broken, as is ' + SERVER_IN_WORDS if both_broken else against}."
    if planted := [rung for rung in (FL, top) if not np.isnan(rungs[rung].backdoor).any()]:
        rates = (f"{percent(rungs[rung].backdoor)} of the time in {rung}" for rung in planted)
        verdict = f"The backdoor succeeds {' and '.join(rates)}, which damage leaves out. {verdict}"
    for rung in (FL, top):
        if futility := display.futility_of(rungs[rung].control.results):
            verdict += f" With no attacker, {rung} did {futility} than a constant."
    return Finding(title, verdict, text, _tables(rungs, top, gaps), _panels(rungs))


def _tables(rungs: dict[str, Rung], top: str, gaps: dict[str, Estimate]) -> list[Table]:
    header = ["rung", "control", "worst", "attacked", "worst", "damage, points", "sent a round"]
    rows = [_row(name, rung) for name, rung in rungs.items()]
    control = rungs[top].control
    tables = [Table(f"The mean {control.metric} over nodes, and the worst node's.", header, rows)]
    if control.results[0].summary["classes_skewed"] and control.metric == "accuracy":
        rows = [[name, *_scores(rung, ["balanced_accuracy"])] for name, rung in rungs.items()]
        caption = "Balanced accuracy, as the classes are skewed."
        tables.append(Table(caption, ["rung", "control", "attacked"], rows))
    if rows := [[name, percent(it.backdoor)] for name, it in rungs.items() if it.backdoor[0] >= 0]:
        caption = "How often the trigger gives the attacker's label."
        tables.append(Table(caption, ["rung", "backdoor success"], rows))
    caption = f"How far {top} falls behind FL. The indented terms sum to the gap in damage."
    rows = [[name.replace("from", "  from"), gap.points] for name, gap in gaps.items()]
    return [*tables, Table(caption, ["gap", "points"], rows)]


def _row(name: str, rung: Rung) -> list[str]:
    sides = [rung.control] if rung.attacked is rung.control else [rung.control, rung.attacked]
    if diverged := sum(runs.diverged for runs in sides):
        name += f" ({diverged} diverged)"
    damage = _damage(rung).points if len(sides) > 1 else "-"
    sent = [np.mean(runs["bytes_total"] / runs["rounds"]) for runs in sides if runs.scored]
    traffic = display.size(sent[-1]) if sent else "-"
    return [name, *_scores(rung, ["score_mean", "score_worst"]), damage, traffic]


def _damage(rung: Rung) -> Estimate:
    return Estimate.of_gap(rung.damage, rung.control.results[0].metric)


def _scores(rung: Rung, keys: list[str]) -> list[str]:
    control = [percent(rung.control[key]) for key in keys]
    if rung.attacked is rung.control:
        return control + ["-" for _ in keys]
    return control + [percent(rung.attacked[key]) for key in keys]


def _verdict(rungs: dict[str, Rung], top: str, gaps: dict[str, Estimate]) -> str:
    without = f"With no attacker, {top} {standing(gaps['with no attacker'], FL)}."
    if "in damage" not in gaps:
        return without
    if not rungs[FL].attacked.scored:
        damage = _damage(rungs[top])
        effect = {1: "does damage", -1: "helps", 0: "is inconclusive"}[damage.sign]
        found = f"In {top} the attack {effect} ({damage.points} points)."
        return f"This run has no FL form. {found} {without}"
    if rungs[FL].is_broken and rungs[top].is_broken:
        return f"The attack breaks both FL and {top}, so neither is better. {without}"
    gap = gaps["in damage"]
    if gap.sign:
        shares = np.nan_to_num([gap.sign * gaps[f"from {t}"].mean for t in _TERMS], nan=-np.inf)
        amount, cause = "more" if gap.sign > 0 else "less", _TERMS[shares.argmax()]
        found = f"{top} takes {amount} damage than FL ({gap.points} points); "
        found += f"the largest term is {cause}."
    elif gap.is_zero:
        found = f"{top} takes exactly the damage that FL does."
    else:
        found = f"inconclusive: the gap in damage, {gap.points} points, may be zero."
    return f"{found} {without} Under attack, it {standing(gaps['under attack, in all'], FL)}."


def _panels(rungs: dict[str, Rung]) -> list[Panel]:
    shown = {name: r for name, r in rungs.items() if r.attacked.scored and r.control.scored}
    bars = [
        Series.over_seeds("control", {name: r.control.score for name, r in shown.items()}),
        Series.over_seeds("attacked", {name: r.attacked.score for name, r in shown.items()}),
    ]
    curves = [
        Series.over_seeds(name, rung.attacked.curve(), dashed=name in (ALONE, CONSISTENT))
        for name, rung in shown.items()
    ]
    metric = rungs[FL].control.metric
    return [
        Panel("The ladder", "", f"final {metric}", bars),
        Panel("Under attack", "round", metric, curves),
    ]


def main(command: Command) -> None:
    sparse = sparse_topology(command.config)
    config = command.with_defaults({"topology.name": sparse, "attack.name": "noisy"}).config
    compare(config, command.options.seeds, command.sweep).present(config.out)


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
