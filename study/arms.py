"""An arm of a study is one configuration, run over the study's seeds."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from common.catalog import Catalog
from common.cli.command import Command
from common.config import Config
from common.run.plan import Plan
from common.run.simulation import Simulation
from common.run.sweep import Sweep
from common.store.results import SCORED, Result
from dl import Gossip
from fl import Federation

Key = TypeVar("Key", bound=Hashable)
KINDS: dict[str, type[Simulation]] = {"fl": Federation, "dl": Gossip}
CATALOGS: list[Catalog] = [kind.catalog for kind in KINDS.values()]
CONTROL = {"attack": "none", "epsilon": None}


@dataclass
class Runs:
    """One result a seed, in seed order."""

    results: Sequence[Result]

    @property
    def scored(self) -> bool:
        return all(result.status in SCORED for result in self.results)

    @property
    def reason(self) -> str:
        return next((r.summary["reason"] for r in self.results if r.status not in SCORED), "")

    @property
    def diverged(self) -> int:
        return sum(result.status == "diverged" for result in self.results)

    @property
    def accuracy(self) -> np.ndarray:
        return self["accuracy_mean"]

    def __getitem__(self, key: str) -> np.ndarray:
        """A summary entry by seed: NaN where there is none."""
        return np.array([result.summary.get(key) for result in self.results], dtype=float)

    def each(self, measure: Callable[[Result], float]) -> np.ndarray:
        return np.array([measure(r) if r.status in SCORED else math.nan for r in self.results])

    def curve(
        self, column: str = "accuracy", keep: Callable[[str], bool] = lambda node: True
    ) -> tuple[list[int], np.ndarray]:
        """The evaluated rounds, and [seeds, rounds] means over the kept nodes.

        A run that ended early, having diverged, keeps its last value.
        """
        curves = []
        for result in self.results:
            by_round: dict[int, list[float]] = {}
            for row in result.rows:
                if keep(row["node"]):
                    by_round.setdefault(row["round"], []).append(row.get(column, math.nan))
            curves.append({round: float(np.mean(values)) for round, values in by_round.items()})
        rounds = sorted(set().union(*curves))
        return rounds, np.array(
            [[c.get(r, [math.nan, *c.values()][-1]) for r in rounds] for c in curves]
        )


def plans_over(
    seeds: Sequence[int], setting: str, config: Config, changes: Mapping[str, Any]
) -> list[Plan]:
    return [Plan(KINDS[setting], config.replace({**changes, "seed": seed})) for seed in seeds]


def run_arms(sweep: Sweep, arms: Mapping[Key, Sequence[Plan]], title: str) -> dict[Key, Runs]:
    """All arms as one sweep, seed by seed, so that an interrupted study has whole seeds."""
    order = sorted(
        ((seed, key) for key, plans in arms.items() for seed in range(len(plans))),
        key=lambda pair: pair[0],
    )
    results = dict(
        zip(order, sweep.run_or_raise([arms[key][seed] for seed, key in order], title), strict=True)
    )
    return {
        key: Runs([results[seed, key] for seed in range(len(plans))]) for key, plans in arms.items()
    }


def sweep_of(command: Command) -> Sweep:
    return Sweep(command.launcher, command.options.dry_run)


def what_seeds_vary(plans: Sequence[Plan]) -> str:
    plan = plans[0]
    varied = ["the initial model", "minibatches", "dropout", "attack noise"]
    varied += ["the partition"] * ("rng" in plan.partition.parameters and not plan.sites)
    varied += ["the graph"] * ("seed" in plan.transport.parameters)
    return (
        f"Brackets are paired 95% t-intervals over {len(plans)} seeds, which "
        f"vary {', '.join(varied)}; "
        "not the data or its test split."
    )
