"""A plot's numbers: one point for each panel, line and x."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from common.errors import InputError
from common.intervals import Estimate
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
        numeric = {key for key in self.conditions if isinstance(key[-1], int | float)}
        if not numeric:
            raise InputError(f"{self.x} is not a number in these runs. study.table can show it.")
        with_points, rows = {key[:-1] for key in numeric}, []
        for key, condition in self.conditions.items():
            if key in numeric or (key[-1] == ABSENT and key[:-1] not in with_points):
                by_seed = self.value.by_seed(condition, self.selection)
                x = key[-1] if key in numeric else np.nan
                rows.append([*key[:-1], x, *_numbers(self.value.estimate(by_seed), len(by_seed))])
        # A point that was never run leaves a gap in its line.
        xs = {key[-1] for key in numeric}
        gaps = [(*line, x) for line in with_points for x in xs if (*line, x) not in numeric]
        rows += [[*key, np.nan, np.nan, np.nan, 0] for key in gaps if self._is_a_gap(key, numeric)]
        order = self.selection.ordered((tuple(row[:-5]) for row in rows), self.keys[:-1])
        return sorted(rows, key=lambda row: (order.index(tuple(row[:-5])), row[-5]))

    def _is_a_gap(self, key: tuple, run: set[tuple]) -> bool:
        """Only if the line's values are among another's: lines may each have their own."""
        xs: dict[tuple, set] = {}
        for each in run:
            xs.setdefault(each[:-1], set()).add(each[-1])
        return any(xs[key[:-1]] | {key[-1]} <= others for others in xs.values())

    def _over_time(self) -> list[list]:
        keys = list(self.conditions)
        curves = self.value.curves(dict(enumerate(self.conditions.values())), self.selection)
        if curves["value"].isna().all():
            raise InputError(f"{self.value.label} is not recorded during a run.")
        if curves[self.x].isna().any():
            raise InputError(f"Some of these runs are too old to have recorded their {self.x}.")
        rows = []
        for number, curve in curves.groupby("condition"):
            rounds, at_round = np.unique(curve["rounds"], return_inverse=True)
            _, at_seed = np.unique(curve["seed"], return_inverse=True)
            table = np.full((len(rounds), at_seed.max() + 1, 2), np.nan)
            table[at_round, at_seed] = curve[[self.x, "value"]].to_numpy()
            for seed in range(table.shape[1]):  # a run that diverged early keeps its last value
                last = at_round[at_seed == seed].max()
                table[last + 1 :, seed, 1] = table[last, seed, 1]
            for xs, values in table.transpose(0, 2, 1):
                values = values[np.isfinite(values)]
                estimate = self.value.estimate(dict(enumerate(values[:, None])))
                rows.append([*keys[number], np.nanmean(xs), *_numbers(estimate, len(values))])
        return rows


def _numbers(estimate: Estimate, seeds: int) -> list[float]:
    return [estimate.mean, estimate.low, estimate.high, seeds]
