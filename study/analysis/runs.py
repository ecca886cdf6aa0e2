"""Planning and making a study's runs, in groups that differ only in their seed."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.config import Config
from common.files import plain
from common.intervals import Estimate
from common.learning.metrics import NAMES
from common.run.plan import Plan
from common.run.sweep import Sweep
from common.store.results import SCORED, Result
from dl import GossipPlan
from fl import FederatedPlan
from study.analysis.recalled import Recalled, stored_form

Changes = dict[str, Any]
"""Dotted keys, with the values that replace a config's."""

_KINDS: dict[str, type[Plan]] = {"fl": FederatedPlan, "dl": GossipPlan}
CATALOGS = [kind.catalog for kind in _KINDS.values()]
CONTROL: Changes = {"attack": "none", "epsilon": None}


@dataclass
class Runs:
    """One result a seed, in seed order."""

    results: list[Result]
    plans: list[Plan] = field(default_factory=list)
    """Where they are known."""

    def stored(self, *columns: str, by_node: bool = False) -> list[dict[str, Any]]:
        """Each run's numbers, with its curve of those columns: the nodes' mean, or `by_node`."""
        return plain([stored_form(result, columns, by_node) for result in self.results])

    @classmethod
    def recalled(cls, stored: Iterable[Mapping[str, Any]]) -> Runs:
        return cls([Recalled.of(run) for run in stored])

    def __add__(self, more: Runs) -> Runs:
        return Runs(self.results + more.results, self.plans + more.plans)

    @property
    def scored(self) -> bool:
        return all(result.status in SCORED for result in self.results)

    @property
    def reason(self) -> str:
        return next((r.summary["reason"] for r in self.results if r.status not in SCORED), "")

    @property
    def metric(self) -> str:
        """As people call it."""
        return NAMES[self.results[0].metric]

    @property
    def diverged(self) -> int:
        return sum(result.status == "diverged" for result in self.results)

    @property
    def score(self) -> np.ndarray:
        return self["score_mean"]

    @property
    def sample(self) -> np.ndarray:
        """[seeds, folds of the test data] scores, for an interval that counts both."""
        return np.array([result.sample for result in self.results])

    @property
    def estimate(self) -> Estimate:
        return Estimate.of_score(self.sample, self.results[0].metric)

    def __getitem__(self, key: str) -> np.ndarray:
        """A summary entry by seed: NaN where there is none."""
        return np.array([result.summary.get(key) for result in self.results], dtype=float)

    def each(self, measure: Callable[[Result], float]) -> np.ndarray:
        return np.array([measure(r) if r.status in SCORED else math.nan for r in self.results])

    def curve(
        self, column: str = "score", nodes: Container[str] | None = None
    ) -> dict[int, np.ndarray]:
        """For each evaluated round, the mean over the nodes by seed.

        A run that ended early, having diverged, keeps its last value.
        """
        points = (result.points(column, nodes=nodes) for result in self.results)
        curves = [{int(it["rounds"]): it["value"] for it in each} for each in points]
        return {
            round: np.array([curve.get(round, curve[max(curve)]) for curve in curves])
            for round in sorted(set().union(*curves))
        }

    def score_of(self, nodes: Container[str]) -> np.ndarray:
        """The final mean over those nodes, by seed."""
        by_node = (result.summary["score_by_node"].items() for result in self.results)
        return np.array([np.mean([it for node, it in each if node in nodes]) for each in by_node])


def make_plan(setting: str, config: Config, changes: Changes | None = None) -> Plan:
    return _KINDS[setting](config.replace(changes) if changes else config)


def trial(setting: str, config: Config, changes: Changes, offset: int = 0) -> Plan:
    """A run to choose by: scored once, at its end, on validation data."""
    once = {"eval.every": config.rounds, "eval.split": "validation", "seed": config.seed + offset}
    return make_plan(setting, config, changes | once)


def plans_over(seeds: Iterable[int], setting: str, config: Config, changes: Changes) -> list[Plan]:
    return [make_plan(setting, config, changes | {"seed": seed}) for seed in seeds]


def run_groups[Key](
    sweep: Sweep, groups: Mapping[Key, Sequence[Plan]], title: str
) -> dict[Key, Runs]:
    """All groups as one sweep, seed by seed, so that an interrupted study has whole seeds."""
    order = [(index, key) for key, plans in groups.items() for index in range(len(plans))]
    order.sort(key=lambda pair: pair[0])
    results = sweep.run_or_raise([groups[key][index] for index, key in order], title)
    runs = {key: Runs([]) for key in groups}
    for (_, key), result in zip(order, results, strict=True):
        runs[key].results.append(result)
    return runs


def folders_of(groups: Iterable[Runs]) -> list[str]:
    return sorted({result.folder.name for runs in groups for result in runs.results})


def what_seeds_vary(plan: Plan) -> list[str]:
    varied = ["the initial model", "minibatches", "dropout", "attack noise"]
    if "rng" in plan.partition.parameters and not plan.data.sites:
        varied.append("the partition")
    if plan.network.participation < 1 or plan.network.loss or plan.network.delay:
        varied.append("absences, losses and delays")
    if plan.config.adversary.seats == "random":
        varied.append("the adversary's seats")
    if isinstance(plan, GossipPlan) and "seed" in plan.topology.parameters:
        varied.append("the graph")
    return varied
