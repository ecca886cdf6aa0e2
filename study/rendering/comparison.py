"""What study.compare found."""

from typing import Any

import numpy as np

from common.cli import display
from common.intervals import Estimate
from study.analysis.ladder import (
    ALONE,
    CONSISTENT,
    FL,
    SERVER,
    SERVER_GAP,
    SERVER_IN_WORDS,
    TERMS,
    Rung,
    gaps_in,
)
from study.analysis.verdicts import standing
from study.rendering.findings import Finding, Panel, Series, Table, about_intervals, percent


def findings(data: dict[str, Any]) -> list[Finding]:
    """One for each seat of the adversary."""
    return [_finding(data, seat) for seat in data["rungs"]]


def _finding(data: dict[str, Any], seat: str) -> Finding:
    rungs = {name: Rung.recalled(rung) for name, rung in data["rungs"][seat].items()}
    top, settings = data["top"], data["settings"]
    gaps = {name: gap.estimate for name, gap in gaps_in(rungs, top).items()}
    reasons = dict.fromkeys(r.attacked.reason for r in rungs.values() if not r.attacked.scored)
    controls = rungs[FL if rungs[FL].control.scored else top].control.results
    text = [
        about_intervals(len(controls), data["seeds_vary"]),
        *(f"Not applicable: {reason}" for reason in reasons),
        display.against_constant(controls),
    ]
    if data["oracle"]:
        text.append("The aggregator is an oracle: it is told who is Byzantine.")
    if data["strategy"] != "shared":
        text.append("The FL rung runs another strategy, and the first term includes that change.")
    attack = display.described(settings["attack"] | {"epsilon": settings.get("epsilon")})
    task = f"{settings['dataset']['name']}, {settings['model']['name']}"
    where = f"{top}, {seat}" if seat else top
    title = f"FL or {where}: attack {attack}, {display.defence_of(settings)}, {task}"
    verdict = _verdict(rungs, top, gaps)
    if SERVER_GAP in gaps and rungs[SERVER].attacked.scored:
        both_broken = rungs[SERVER].is_broken and rungs[top].is_broken
        against = standing(gaps[SERVER_GAP], SERVER_IN_WORDS)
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
    sides = [rung.control, rung.attacked] if rung.is_attacked else [rung.control]
    if diverged := sum(runs.diverged for runs in sides):
        name += f" ({diverged} diverged)"
    damage = _damage(rung).points if rung.is_attacked else "-"
    sent = [np.mean(runs["bytes_total"] / runs["rounds"]) for runs in sides if runs.scored]
    traffic = display.size(sent[-1]) if sent else "-"
    return [name, *_scores(rung, ["score_mean", "score_worst"]), damage, traffic]


def _damage(rung: Rung) -> Estimate:
    return Estimate.of_gap(rung.damage, rung.control.results[0].metric)


def _scores(rung: Rung, keys: list[str]) -> list[str]:
    control = [percent(rung.control[key]) for key in keys]
    if not rung.is_attacked:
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
        shares = np.nan_to_num([gap.sign * gaps[f"from {t}"].mean for t in TERMS], nan=-np.inf)
        amount, cause = "more" if gap.sign > 0 else "less", TERMS[shares.argmax()]
        found = f"{top} takes {amount} damage than FL ({gap.points} points); "
        found += f"the largest term is {cause}."
    elif gap.is_zero:
        found = f"{top} takes exactly the damage that FL does."
    else:
        found = f"inconclusive: the gap in damage, {gap.points} points, may be zero."
    return f"{found} {without} Under attack, it {standing(gaps['under attack, in all'], FL)}."


def _panels(rungs: dict[str, Rung]) -> list[Panel]:
    shown = {name: r for name, r in rungs.items() if r.attacked.scored and r.control.scored}
    metric = rungs[FL].control.results[0].metric
    no_bar = Estimate(np.nan, np.nan)
    bars = [Series.of("control", {name: it.control.estimate for name, it in shown.items()})]
    attacked = {name: it for name, it in shown.items() if it.is_attacked}
    if attacked:
        estimates = {
            name: it.attacked.estimate if it.is_attacked else no_bar for name, it in shown.items()
        }
        bars.append(Series.of("attacked", estimates))
    curves = [
        Series.over_seeds(name, rung.attacked.curve(), name in (ALONE, CONSISTENT), metric)
        for name, rung in shown.items()
    ]
    name = rungs[FL].control.metric
    return [
        Panel("The ladder", "", f"final {name}", bars),
        Panel("Under attack" if attacked else "With no attacker", "round", name, curves),
    ]
