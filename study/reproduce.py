"""Every experiment of arXiv 2303.03829, with a verdict on each claim from the runs alone."""

from typing import Any

from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.cli.progress import shown_sweep
from common.config import Config, Count
from common.errors import InputError, listing
from common.inputs import pinned
from common.run.sweep import Sweep
from study.analysis.claims import Claim, Difference, RunsByKey
from study.analysis.intervals import Estimate, unrounded
from study.analysis.runs import (
    CATALOGS,
    folders_of,
    plans_over,
    run_groups,
    what_seeds_vary,
)
from study.rendering.evidence import EVIDENCE
from study.rendering.findings import Finding, Table
from study.store.studies import Study

_FIXED = (
    *("nodes", "topology", "aggregator", "pre", "strategy", "attack", "epsilon", "adversary"),
    *("objective", "metric"),
)
_MEASURES = (
    "accuracy_mean",
    "accuracy_by_node",
    "model_norm",
    "consensus_distance",
    "target_distance",
    "bytes_total",
    "bytes_busiest",
)
_WORDS = {1: "holds", 0: "inconclusive", -1: "fails"}


class Options(SweepOptions):
    seeds: Count = 3
    """Seeds for each run, counting up from seed."""
    quick: bool = False
    """Use mnist5k and the MLP, in place of full MNIST and the paper's CNN."""


@pinned()
def reproduce(config: Config, seeds: int = 3, sweep: Sweep | None = None) -> Study:
    seed_range = range(config.seed, config.seed + seeds)
    groups = {
        (claim, key): plans_over(seed_range, setting, config, changes)
        for claim in EVIDENCE
        for key, (setting, changes) in claim.runs.items()
    }
    runs = run_groups(sweep or shown_sweep(), groups, "Reproduction")
    if reasons := [each.reason for each in runs.values() if not each.scored]:
        raise InputError(f"The paper's experiments cannot run with these settings. {reasons[0]}")

    plans = next(iter(groups.values()))
    method = f"{plans[0].dataset.name}, {plans[0].model.name}, {config.rounds} rounds. "
    method += what_seeds_vary(plans)
    results = [result for each in runs.values() for result in each.results]
    if diverged := {result.folder for result in results if result.status == "diverged"}:
        method += f" {len(diverged)} runs of the reproduction diverged, and score chance."
    findings, numbers = [], {}
    for claim in EVIDENCE:
        own = {key: runs[claim, key] for key in claim.runs}
        findings.append(_finding(claim, own, method))
        numbers[claim.title] = _numbers(claim, own)
    return Study("reproduce", findings, {"runs": folders_of(runs.values()), "claims": numbers})


def verdict(differences: list[Difference]) -> str:
    """A claim holds if every difference is surely positive, and fails if any is surely negative."""
    signs = [Estimate.of(difference.by_seed).sign for difference in differences]
    counts = f"{signs.count(1)} of {len(signs)} tests hold, {signs.count(-1)} fail"
    return f"{_WORDS[min(signs)]} ({counts})"


def _finding(claim: Claim, runs: RunsByKey, method: str) -> Finding:
    differences, tests = list(claim.judge(runs)), []
    for difference in differences:
        estimate = Estimate.of(difference.by_seed)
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


def _numbers(claim: Claim, runs: RunsByKey) -> dict[str, Any]:
    measured = [
        {"setting": setting, "changes": changes}
        | {name: [result.summary.get(name) for result in runs[key].results] for name in _MEASURES}
        for key, (setting, changes) in claim.runs.items()
    ]
    differences = {each.name: unrounded(each.by_seed) for each in claim.judge(runs)}
    return {"differences": differences, "measured": measured}


def main(command: Command) -> None:
    if fixed := [key for key in _FIXED if key in command.cells[0]]:
        raise InputError(
            f"The paper's experiments set {listing(fixed)} themselves. For your "
            "own, use study.compare."
        )
    defaults = {"model.name": "mlp"} if command.options.quick else {"dataset.name": "mnist"}
    config = command.with_defaults(defaults).config
    reproduce(config, command.options.seeds, command.sweep).present(config.out)


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
