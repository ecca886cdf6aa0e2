"""What a table or a plot can show of a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from common.errors import InputError, listing, unknown
from common.intervals import Estimate, lowest_score
from common.learning.metrics import NAMES
from common.store.results import SCORED, Result
from study.analysis.conditions import Condition
from study.analysis.selection import Selection

BySeed = Mapping[int, np.ndarray]
"""A number for each fold of the test data, or just one."""
_FRACTIONS = ("accuracy", "byzantine_weight", "share_lost")
_OF_THE_RUN = {"bytes_total": "bytes", "seconds_training": "seconds"}


@dataclass(frozen=True)
class Value:
    name: str
    label: str
    entry: str
    """Of summary.json."""
    better: Literal[1, -1, 0] = 0
    """Whether more is better, or less, or neither."""
    least: float = -math.inf
    most: float = math.inf
    unit: str = ""
    scale: float = 1
    """From the stored number to that unit."""

    @classmethod
    def named(cls, name: str, selection: Selection) -> Self:
        results = list(selection.runs["result"])
        metrics = list(dict.fromkeys(result.metric for result in results))
        metric, least = " or ".join(NAMES[it] for it in metrics), min(map(lowest_score, metrics))
        usual = [
            cls("score", metric, "score_mean", 1, least, 1, "%", 100),
            cls("worst_node", f"worst node's {metric}", "score_worst", 1, least, 1, "%", 100),
            cls("damage", "damage", "score_mean", -1, least - 1, 1 - least, "points", 100),
            cls("backdoor", "backdoor success", "backdoor_success", -1, 0, 1, "%", 100),
            cls("traffic", "traffic", "bytes_total", -1, 0, math.inf, "MB", 1e-6),
        ]
        name = "score" if name == "metric" or [name] == metrics else name
        if found := next((it for it in usual if name in (it.name, it.entry)), None):
            return found
        entries = {key for it in results for key, value in it.summary.items() if _is_number(value)}
        if name not in entries:
            raise unknown("value", name, [*(it.name for it in usual), *sorted(entries)])
        label = name.replace("_", " ")
        if any(word in name for word in _FRACTIONS):
            return cls(name, label, name, 1 if "accuracy" in name else -1, 0, 1, "%", 100)
        return cls(name, label, name, -1 if name in ("loss", "rmse") else 0)

    @property
    def title(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def having_it(self, selection: Selection) -> Selection:
        """Without the runs that have no such value by their nature, as a control has no damage."""

        def has_it(result: Result) -> bool:
            if self.name == "damage" and result.settings["attack"]["name"] == "none":
                return not result.settings["adversary"]["nodes"]  # a curve's start, at zero
            return result.status not in SCORED or self.entry in result.summary

        runs = selection.runs[selection.runs["result"].map(has_it)]
        scored = [result for result in runs["result"] if result.status in SCORED]
        if not scored:
            statuses = dict.fromkeys(result.status for result in selection.runs["result"])
            raise InputError(f"None of the chosen runs ({listing(statuses)}) has a {self.label}.")
        if self.name == "damage" and not any(map(selection.control_of, scored)):
            raise InputError("Damage needs controls. Make the same runs with attack=none.")
        return selection.only(runs)

    def by_seed(self, condition: Condition, selection: Selection) -> BySeed:
        """Nothing if a run has no number, as a diverged one has no loss: the rest would flatter."""
        pairs = self._with_controls(condition, selection)
        found = {run.settings["seed"]: self._final(run, control) for run, control in pairs}
        return found if all(np.isfinite(it).all() for it in found.values()) else {}

    def estimate(self, by_seed: BySeed) -> Estimate:
        if not by_seed:
            return Estimate(math.nan, math.nan)
        return Estimate.of(list(by_seed.values()), self.least, self.most)

    def difference(self, one: BySeed, other: BySeed) -> Estimate:
        """Paired by seed, unless they have too few in common."""
        span, seeds = self.most - self.least, sorted(one.keys() & other.keys())
        if len(seeds) > 1 or (seeds and min(len(one), len(other)) == 1):
            return Estimate.of([one[seed] - other[seed] for seed in seeds], -span, span)
        return self.estimate(one).minus(self.estimate(other))

    def curves(self, condition: Condition, selection: Selection) -> dict[str, np.ndarray]:
        """[seeds, evaluations] of the `value`, and of the rounds, bytes and seconds so far."""
        column = self.entry.removesuffix("_mean").removesuffix("_worst")
        column = _OF_THE_RUN.get(column, column)
        over_nodes: Any = np.min if "_worst" in self.entry else np.mean
        curves = []
        for run, control in self._with_controls(condition, selection):
            curves.append(_to_the_end(run, run.points(column, over_nodes)))
            if control:
                unharmed = _to_the_end(control, control.points(column))
                curves[-1]["value"] = unharmed["value"] - curves[-1]["value"]
        return {key: np.array([it[key] for it in curves]) for key in curves[0]} if curves else {}

    def _with_controls(
        self, condition: Condition, selection: Selection
    ) -> list[tuple[Result, Result | None]]:
        """The scored runs. For damage, only those that have a control."""
        runs = condition.scored.results
        if self.name != "damage":
            return [(run, None) for run in runs]
        return [(run, control) for run in runs if (control := selection.control_of(run))]

    def _final(self, run: Result, control: Result | None) -> np.ndarray:
        if control:
            return control.sample - run.sample
        return (
            run.sample if self.name == "score" else np.array([run.summary.get(self.entry)], float)
        )


def _to_the_end(run: Result, points: list[dict[str, float]]) -> dict[str, np.ndarray]:
    """A run that ended early, having diverged, keeps its last value and has no further time."""
    every, last = run.settings["eval"]["every"], run.settings["rounds"]
    rounds = [*range(every, last, every), last]
    beyond = {"bytes": math.nan, "seconds": math.nan}
    points = points + [points[-1] | beyond | {"rounds": it} for it in rounds[len(points) :]]
    return {key: np.array([point[key] for point in points]) for key in points[0]}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
