"""Every experiment of arXiv 2303.03829, with a verdict on each claim from the runs alone."""

import inspect
from typing import Any

from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.config import Config, Count
from common.errors import InputError, listing
from common.inputs import pinned
from common.run.plan import Plan
from common.run.sweep import Sweep
from study.arms import CATALOGS, Runs, plans_over, run_arms, sweep_of, what_seeds_vary
from study.claims import CLAIMS, Evidence
from study.findings import Finding, Study, Table
from study.intervals import Estimate

_SET_BY_THE_EXPERIMENTS = (
    "nodes",
    "topology",
    "aggregator",
    "pre",
    "strategy",
    "attack",
    "epsilon",
    "adversary",
)


class Options(SweepOptions):
    seeds: Count = 3
    """Seeds for each run, counting up from seed."""
    quick: bool = False
    """Use mnist5k and the MLP, in place of full MNIST and the paper's CNN."""


@pinned()
def reproduce(config: Config, seeds: int = 3, sweep: Sweep | None = None) -> Study:
    asked: list[tuple[list[Plan], Runs]] = []

    def ask(setting: str, **changes: Any) -> Runs:
        asked.append(
            (
                plans_over(range(config.seed, config.seed + seeds), setting, config, changes),
                Runs([]),
            )
        )
        return asked[-1][1]

    claims = [claim(ask) for claim in CLAIMS]
    for claim in claims:
        next(claim)
    arms = run_arms(
        sweep or Sweep(), {n: plans for n, (plans, _) in enumerate(asked)}, "Reproduction"
    )
    for number, (_, runs) in enumerate(asked):
        runs.results = arms[number].results
        if not runs.scored:
            raise InputError(
                f"The paper's experiments cannot run with these settings. {runs.reason}"
            )

    plans = asked[0][0]
    method = (
        f"{plans[0].dataset.name}, {plans[0].model.name}, {config.rounds} rounds. "
        f"{what_seeds_vary(plans)}"
    )
    if diverged := len(
        {r.folder for _, runs in asked for r in runs.results if r.status == "diverged"}
    ):
        method += f" {diverged} runs of the reproduction diverged, and score chance."
    findings = []
    for function, claim in zip(CLAIMS, claims, strict=True):
        evidence = next(claim)
        assert evidence is not None
        findings.append(_judged(inspect.getdoc(function) or "", evidence, method))
    return Study(
        "reproduce",
        findings,
        {"runs": sorted({p.folder.name for plans, _ in asked for p in plans})},
    )


def _judged(doc: str, evidence: Evidence, method: str) -> Finding:
    """A claim holds if every difference is surely positive, and fails if any is surely negative."""
    title, _, claim = doc.partition("\n\n")
    words = {1: "holds", 0: "inconclusive", -1: "fails"}
    estimates = [Estimate.of(values) for _, values, _ in evidence.tests]
    rows = [
        [name, words[estimate.sign], f"{estimate.points} points" if accuracy else estimate.text()]
        for (name, _, accuracy), estimate in zip(evidence.tests, estimates, strict=True)
    ]
    signs = [estimate.sign for estimate in estimates]
    verdict = (
        f"{words[min(signs)]} ({signs.count(1)} of {len(signs)} tests hold, {signs.count(-1)} fail)"
    )
    tests = Table(
        "The claim needs each difference to be positive.",
        ["test", "result", "difference"],
        rows,
        left=2,
    )
    return Finding(
        title, verdict, [f"Claim: {claim}", method], [evidence.table, tests], evidence.panels
    )


def main(command: Command) -> None:
    if fixed := [key for key in _SET_BY_THE_EXPERIMENTS if key in command.cells[0]]:
        raise InputError(
            f"The paper's experiments set {listing(fixed)} themselves. For your "
            "own, use study.compare."
        )
    config = command.with_defaults(
        {"model.name": "mlp"} if command.options.quick else {"dataset.name": "mnist"}
    ).config
    reproduce(config, command.options.seeds, sweep_of(command)).present(config.out)


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
