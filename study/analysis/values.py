"""What a table or a plot can show of a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from common.errors import InputError, listing, unknown
from common.intervals import Estimate, lowest_score
from common.learning.metrics import NAMES
from common.store.results import SCORED, Result
from study.analysis.conditions import Condition
from study.analysis.selection import Selection

BySeed = Mapping[int, np.ndarray]
"""A number for each fold of the test data, or just one."""
_FRACTIONS = ("accuracy", "backdoor_success", "byzantine_weight", "share_lost")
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
        usual = {
            "score": (metric, "score_mean", 1, least, 1, "%", 100),
            "worst_node": (f"worst node's {metric}", "score_worst", 1, least, 1, "%", 100),
            "damage": ("damage", "score_mean", -1, least - 1, 1 - least, "points", 100),
            "backdoor": ("backdoor success", "backdoor_success", -1, 0, 1, "%", 100),
            "traffic": ("traffic", "bytes_total", -1, 0, math.inf, "MB", 1e-6),
        }
        if name in ("metric", "score_mean") or [name] == metrics:
            name = "score"
        name = {"score_worst": "worst_node", "backdoor_success": "backdoor"}.get(name, name)
        if name in usual:
            return cls(name, *usual[name])  # type: ignore[arg-type]
        entries = {key for it in results for key, value in it.summary.items() if _is_number(value)}
        if name not in entries:
            raise unknown("value", name, [*usual, *sorted(entries)])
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
        found = {it.settings["seed"]: self._final(it, selection) for it in condition.scored.results}
        return {seed: it for seed, it in found.items() if np.isfinite(it).all()}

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

    def curves(self, conditions: Mapping[int, Condition], selection: Selection) -> pd.DataFrame:
        """The value, bytes and seconds for each condition's number, seed and evaluated round."""
        rows = []
        for number, condition in conditions.items():
            for result in condition.scored.results:
                where = {"condition": number, "seed": result.settings["seed"]}
                rows += [where | point for point in self._curve(result, selection)]
        return pd.DataFrame(
            rows, columns=["condition", "seed", "rounds", "bytes", "seconds", "value"]
        )

    def _final(self, result: Result, selection: Selection) -> np.ndarray:
        if self.name == "score":
            return result.sample
        if self.name != "damage":
            return np.array([result.summary.get(self.entry)], float)
        control = selection.control_of(result)
        has_control = control and control.status in SCORED
        return control.sample - result.sample if control and has_control else np.array([math.nan])

    def _curve(self, result: Result, selection: Selection) -> list[dict[str, float]]:
        column = _OF_THE_RUN.get(
            self.entry, self.entry.removesuffix("_mean").removesuffix("_worst")
        )
        points = result.points(column, min if self.entry.endswith("_worst") else None)
        if self.name != "damage":
            return points
        control = selection.control_of(result)
        unharmed = {it["rounds"]: it["value"] for it in control.points(column)} if control else {}
        return [it | {"value": unharmed.get(it["rounds"], math.nan) - it["value"]} for it in points]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
