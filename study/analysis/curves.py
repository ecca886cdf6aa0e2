"""A plot's numbers: one point for each panel, line and x."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from common.errors import InputError
from common.intervals import Estimate
from study.analysis.conditions import Condition
from study.analysis.run_frame import ABSENT
from study.analysis.selection import Selection, place_among
from study.analysis.values import Value

_OVER_TIME = ("rounds", "bytes", "seconds")
_NUMBERS = ["mean", "low", "high", "seeds"]


class Curves:
    def __init__(
        self, selection: Selection, x: str, lines: Sequence[str], panels: Sequence[str], value: str
    ) -> None:
        self.x = "rounds" if x == "round" else x
        self.lines, self.panels = list(lines), [*panels, *place_among([x, *lines, *panels])]
        self.value = Value.named(value, selection)
        selection = self.value.having_it(selection)
        # Runs of several lengths make rounds a setting like any other.
        is_a_setting = x == "rounds" and selection.runs["rounds"].nunique() > 1
        self.over_time = self.x in _OVER_TIME and not is_a_setting
        self.keys = [*self.panels, *self.lines, *([] if self.over_time else [self.x])]
        self.selection = selection.along(self.keys)
        self.conditions = self.selection.groups(self.keys)

    def points(self) -> pd.DataFrame:
        """A line that has no x at all, as a control has no epsilon, gets one point without."""
        rows = self._over_time() if self.over_time else self._over_a_setting()
        frame = pd.DataFrame(
            rows, columns=[*self.panels, *self.lines, self.x, *_NUMBERS], dtype=object
        )
        return frame.astype(dict.fromkeys([self.x, "mean", "low", "high"], float) | {"seeds": int})

    def without_a_place(self) -> list[str]:
        """Values of x that are text, such as epsilon=search."""
        xs = () if self.over_time else (key[-1] for key in self.conditions)
        return sorted({x for x in xs if isinstance(x, str)} - {ABSENT})

    def _over_a_setting(self) -> list[list]:
        lines: dict[tuple, dict[Any, Condition]] = {}
        for key, condition in self.conditions.items():
            lines.setdefault(key[:-1], {})[key[-1]] = condition
        numeric = {
            line: {x for x in at if isinstance(x, int | float)} for line, at in lines.items()
        }
        if not any(numeric.values()):
            raise InputError(f"{self.x} is not a number in these runs. study.table can show it.")
        rows = []
        for line, at in lines.items():
            # It lacks the points of any line that has all of its own and more.
            own = numeric[line]
            xs = sorted(set().union(*(others for others in numeric.values() if own <= others)))
            for x in xs if own else at.keys() & {ABSENT}:
                by_seed = self.value.by_seed(at[x], self.selection) if x in at else {}
                numbers = _numbers(self.value.estimate(by_seed), len(by_seed))
                rows.append([*line, np.nan if x == ABSENT else x, *numbers])
        return rows

    def _over_time(self) -> list[list]:
        rows = []
        for key, condition in self.conditions.items():
            if not (curves := self.value.curves(condition, self.selection)):
                continue
            xs, values = np.ma.masked_invalid(curves[self.x]), curves["value"]
            if xs[:, 0].count() < len(xs):
                raise InputError(f"Some of these runs are too old to have recorded their {self.x}.")
            for x, by_seed in zip(xs.mean(0).filled(np.nan), values.T, strict=True):
                estimate = Estimate.of(by_seed, self.value.least, self.value.most)
                rows += [] if np.isnan(x) else [[*key, x, *_numbers(estimate, len(by_seed))]]
        if all(np.isnan(row[-len(_NUMBERS)]) for row in rows):
            raise InputError(f"These runs have no curve of their {self.value.label}.")
        return rows


def _numbers(estimate: Estimate, seeds: int) -> list[float]:
    return [estimate.mean, estimate.low, estimate.high, seeds]
