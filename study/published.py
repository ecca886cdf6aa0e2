"""Reruns results that two papers publish with their code, and prints ours beside theirs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.cli.progress import shown_sweep
from common.config import Config, Count, flatten
from common.errors import InputError, listing
from common.files import plain
from common.inputs import pinned
from common.run.plan import Plan
from common.run.sweep import Sweep
from common.store.results import Result
from study.analysis.runs import CATALOGS, Runs, folders_of, plans_over, run_groups
from study.store.studies import Study

_FREE_KEYS = ("seed", "out", "device", "dataset.root", "checkpoint_seconds", "save_models")


@dataclass(frozen=True)
class Cell:
    """One published accuracy, in percent."""

    label: str
    settings: dict[str, Any]
    accuracy: float
    deviation: float = 0.0
    """Over the authors' seeds. 0 if they ran one."""
    averaged_from: int | None = None
    """The figure is a mean of the evaluations from this round on, and not the last one."""

    def measure(self, result: Result) -> float:
        """Our figure from one run."""
        if self.averaged_from is None or result.status == "diverged":
            return 100 * result.summary["accuracy_mean"]
        late = [row["accuracy"] for row in result.rows if row["round"] >= self.averaged_from]
        return 100 * float(np.mean(late))


@dataclass(frozen=True)
class Paper:
    title: str
    setting: str
    seeds: int
    """As many as the authors ran."""
    settings: dict[str, Any]
    cells: list[Cell]
    differences: str = ""
    """What the authors do otherwise, where that is known to move a cell."""

    def plans(self, cell: Cell, config: Config, seeds: int | None = None) -> list[Plan]:
        numbers = range(config.seed, config.seed + (seeds or self.seeds))
        return plans_over(numbers, self.setting, config, self.settings | cell.settings)


def _wu_cell(rule: str, attack: str, accuracy: float, **options: Any) -> Cell:
    aggregator = {"name": rule, "f": "oracle", **options}
    return Cell(f"{rule}, {attack}", {"aggregator": aggregator, "attack": attack}, accuracy)


WU = Paper(
    "Wu, Chen and Ling, arXiv 2206.04568",
    "dl",
    seeds=1,
    settings={
        "dataset.name": "mnist",
        "dataset.mean": 0.5,
        "dataset.std": 0.5,
        "model": "linear",
        "partition": "whole_classes",
        "topology.name": "file",
        "topology.path": str(Path(__file__).with_name("two_castle.edges")),
        "adversary.nodes": [7, 9],
        "mixing": "metropolis",
        "rounds": 50_000,
        "train.lr": 0.9,
        "train.schedule": "inverse_sqrt",
        "train.momentum": 0,
        "train.batch_size": 32,
        "train.weight_decay": 0.01,
        "train.init_std": 6,
    },
    cells=[
        _wu_cell("mean", "sign_flip", 48.99),
        _wu_cell("mean", "isolation", 10.00),
        _wu_cell("scclip", "isolation", 86.12, tau=0.3),
        _wu_cell("median", "isolation", 33.39),
        _wu_cell("median", "sign_flip", 74.55),
        _wu_cell("bridge", "isolation", 58.53),
        _wu_cell("bridge", "sign_flip", 72.02),
        _wu_cell("ios", "sign_flip", 91.66),
    ],
    differences=(
        "The authors ran one seed, and their minibatch is 32 consecutive examples, where ours is "
        "32 independent draws. That moves median and bridge by several points. With their starts "
        "and minibatches, the cells that differ at seed 0 agree: see docs/reproduction.md."
    ),
)

_IPM = {"partition": "by_class", "attack": "ipm", "epsilon": 0.1}
KARIMIREDDY = Paper(
    "Karimireddy, He and Jaggi, arXiv 2006.09365",
    "fl",
    seeds=3,
    settings={
        "dataset.name": "mnist",
        "model": "cnn",
        "nodes": 25,
        "adversary.count": 5,
        "rounds": 600,
        "train.lr": 0.01,
        "train.batch_size": 32,
        "eval.every": 100,
    },
    cells=[
        Cell(
            "centered_clipping, ipm, momentum",
            _IPM
            | {
                # The code that logged this result clipped at 10 / (1 - momentum), which times lr
                # is 1. Its later versions clip at 10.
                "aggregator": {"name": "centered_clipping", "tau": 1.0, "iterations": 3},
                "train.momentum": 0.9,
            },
            97.83,
            0.11,
        ),
        Cell("median, ipm", _IPM | {"aggregator": "median", "train.momentum": 0}, 49.79, 5.52),
        Cell(
            "bucketing and median, ipm",
            _IPM | {"aggregator": "median", "pre": ["bucketing"], "train.momentum": 0},
            65.35,
            7.33,
        ),
        Cell(
            "median, alie, momentum",
            {
                "aggregator": "median",
                "attack": "alie",
                "epsilon": 0.2533,
                "partition": "by_class",
                "train.momentum": 0.9,
            },
            9.93,
            0.19,
        ),
        Cell(
            "median, mimic, iid",
            {
                "aggregator": "median",
                "attack": {"name": "mimic", "warmup": 1},
                "partition": "iid",
                "train.momentum": 0,
                "eval.every": 30,
                "eval.samples": 10_000,
            },
            90.80,
            0.12,
            averaged_from=480,
        ),
    ],
)
PAPERS = {"wu": WU, "karimireddy": KARIMIREDDY}


class Options(SweepOptions):
    paper: Literal["all", "wu", "karimireddy"] = "all"
    """Whose results to rerun."""
    seeds: Count | None = None
    """Seeds for each cell, counting up from seed: as many as its authors ran unless set."""


@pinned()
def published(
    config: Config,
    papers: Sequence[Paper] = (WU, KARIMIREDDY),
    seeds: int | None = None,
    sweep: Sweep | None = None,
) -> Study:
    groups = {
        (paper.title, cell.label): paper.plans(cell, config, seeds)
        for paper in papers
        for cell in paper.cells
    }
    runs = run_groups(sweep or shown_sweep(), groups, "Published results")
    accuracies = {
        paper.title: {
            cell.label: _measured(cell, runs[paper.title, cell.label]).tolist()
            for cell in paper.cells
        }
        for paper in papers
    }
    theirs = {paper.title: dataclasses.asdict(paper) for paper in papers}
    data = {"accuracy": accuracies, "papers": theirs, "runs": folders_of(runs.values())}
    return Study("published", plain(data))


def _measured(cell: Cell, runs: Runs) -> np.ndarray:
    if not runs.scored:
        raise InputError(f"The cell '{cell.label}' cannot run. {runs.reason}")
    return runs.each(cell.measure)


def main(command: Command) -> None:
    config, options = command.config, command.options
    if fixed := [key for key in flatten(command.cells[0]) if key not in _FREE_KEYS]:
        raise InputError(
            f"The papers' settings are fixed, so leave out {listing(fixed)}. "
            f"You can set {', '.join(_FREE_KEYS)}."
        )
    papers = [paper for name, paper in PAPERS.items() if options.paper in (name, "all")]
    published(config, papers, options.seeds, command.sweep).present(config.out)


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
