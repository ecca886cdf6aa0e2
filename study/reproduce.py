"""Every experiment of arXiv 2303.03829, with a verdict on each claim from the runs alone."""

from typing import Any

from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.cli.progress import shown_sweep
from common.config import Config, Count
from common.errors import InputError, listing
from common.files import plain
from common.inputs import pinned
from common.intervals import unrounded
from common.run.sweep import Sweep
from study.analysis.claims import Claim, RunsByKey
from study.analysis.runs import (
    CATALOGS,
    folders_of,
    plans_over,
    run_groups,
    what_seeds_vary,
)
from study.rendering.evidence import EVIDENCE
from study.store.studies import Study

_FIXED = (
    *("nodes", "topology", "aggregator", "pre", "strategy", "attack", "epsilon", "adversary"),
    *("objective", "metric"),
)
_CURVES = ("score", "consensus_distance", "target_distance")
_MEASURES = (
    "accuracy_mean",
    "accuracy_by_node",
    "model_norm",
    "consensus_distance",
    "target_distance",
    "bytes_total",
    "bytes_busiest",
)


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

    plan = next(iter(groups.values()))[0]
    claims = {
        claim.title: _numbers(claim, {key: runs[claim, key] for key in claim.runs})
        for claim in EVIDENCE
    }
    data = {
        "claims": claims,
        "task": {"dataset": plan.dataset.name, "model": plan.model.name, "rounds": config.rounds},
        "seeds_vary": what_seeds_vary(plan),
        "runs": folders_of(runs.values()),
    }
    return Study("reproduce", plain(data))


def _numbers(claim: Claim, runs: RunsByKey) -> dict[str, Any]:
    measured = [
        {"setting": setting, "changes": changes, "runs": runs[key].stored(*_CURVES, by_node=True)}
        | {name: [result.summary.get(name) for result in runs[key].results] for name in _MEASURES}
        for key, (setting, changes) in claim.runs.items()
    ]
    differences = {each.name: unrounded(each.by_seed, each.estimate) for each in claim.judge(runs)}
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
