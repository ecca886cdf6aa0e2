"""What study.reproduce found."""

from typing import Any

from study.analysis.claims import Claim, Difference, RunsByKey
from study.analysis.runs import Runs
from study.rendering.evidence import EVIDENCE
from study.rendering.findings import Finding, Table, about_intervals

_WORDS = {1: "holds", 0: "inconclusive", -1: "fails"}


def findings(data: dict[str, Any]) -> list[Finding]:
    """One for each claim."""
    runs = {}
    for claim in EVIDENCE:
        measured = (Runs.recalled(it["runs"]) for it in data["claims"][claim.title]["measured"])
        runs[claim] = dict(zip(claim.runs, measured, strict=True))
    groups = [each for of_claim in runs.values() for each in of_claim.values()]
    method = "{dataset}, {model}, {rounds} rounds. ".format(**data["task"])
    method += about_intervals(len(groups[0].results), data["seeds_vary"])
    if diverged := {it.folder for each in groups for it in each.results if it.status == "diverged"}:
        method += f" {len(diverged)} runs of the reproduction diverged, and score chance."
    return [_finding(claim, of_claim, method) for claim, of_claim in runs.items()]


def verdict(differences: list[Difference]) -> str:
    """A claim holds if every difference is surely positive, and fails if any is surely negative."""
    signs = [difference.estimate.sign for difference in differences]
    counts = f"{signs.count(1)} of {len(signs)} tests hold, {signs.count(-1)} fail"
    return f"{_WORDS[min(signs)]} ({counts})"


def _finding(claim: Claim, runs: RunsByKey, method: str) -> Finding:
    differences, tests = list(claim.judge(runs)), []
    for difference in differences:
        estimate = difference.estimate
        size = f"{estimate.points} points" if difference.of_accuracy else estimate.text()
        tests.append([difference.name, _WORDS[estimate.sign], size])
    (header, *rows), panels = EVIDENCE[claim](runs)
    caption = "The claim needs each difference to be positive."
    tables = [
        Table("At the last round, mean over seeds.", header, rows),
        Table(caption, ["test", "result", "difference"], tests, left=2),
    ]
    text = [f"Claim: {claim.statement}", method]
    return Finding(claim.title, verdict(differences), text, tables, panels)
