"""A table's numbers: one cell for each row, place and column."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from common.errors import InputError, unknown
from common.intervals import Estimate
from study.analysis.conditions import Condition, sortable
from study.analysis.filters import is_called
from study.analysis.run_frame import ABSENT
from study.analysis.selection import Selection, place_among
from study.analysis.values import BySeed, Value

WORST = "worst case"


class Position(NamedTuple):
    """The values of each axis's keys."""

    row: tuple
    place: tuple
    column: tuple


@dataclass(frozen=True)
class Cell:
    condition: Condition | None
    by_seed: BySeed
    estimate: Estimate

    @property
    def diverged(self) -> int:
        return self.condition.scored.diverged if self.condition else 0

    @property
    def absence(self) -> str:
        """Why it has no number, if so."""
        if self.by_seed:
            return ""
        statuses = {result.status for result in self.condition.results} if self.condition else set()
        if statuses == {"not_applicable"}:
            return "not applicable"
        return next((it for it in ("diverged", "failed") if it in statuses), "missing")


class Grid:
    def __init__(
        self, selection: Selection, rows: Sequence[str], columns: Sequence[str], value: str
    ) -> None:
        places = place_among([*rows, *columns])
        self.axes = Position(tuple(rows), tuple(places), tuple(columns))
        self.keys = [*rows, *places, *columns]
        self.value = Value.named(value, selection)
        self.selection = self.value.having_it(selection).along(self.keys)
        groups = self.selection.groups(self.keys)

        cut, end = len(rows), len(rows) + len(places)
        self.rows = selection.ordered((key[:cut] for key in groups), rows)
        across = selection.ordered((key[cut:] for key in groups), self.keys[cut:])
        worst = (WORST, *[ABSENT] * (len(columns) - 1))
        self.cells: dict[Position, Cell] = {}
        for row, (place, keys) in itertools.product(self.rows, _by_start(across, end - cut)):
            block = {key[end - cut :]: self._cell(groups.get(row + key)) for key in keys}
            if len(block) > 1 and self.value.better:
                block[worst] = self._worst_of(list(block.values()))
            self.cells |= {Position(row, place, column): it for column, it in block.items()}

    def means(self) -> pd.DataFrame:
        """`best` marks the best of each column, and those that cannot be told from it."""
        best: set[Position] = set()
        for place, column in dict.fromkeys((it.place, it.column) for it in self.cells):
            best |= self._best_among([Position(row, place, column) for row in self.rows])
        estimates = {position: cell.estimate for position, cell in self.cells.items()}
        return self._frame(estimates).assign(best=[position in best for position in estimates])

    def differences(self, against: Any) -> pd.DataFrame:
        """From the row, place or column of that name, with Bonferroni's correction."""
        references = self._references(against)
        gaps = {
            position: self.value.difference(self.cells[position].by_seed, self._by_seed(reference))
            for position, reference in references.items()
        }
        tests = sum(gap.has_interval for gap in gaps.values())
        widened = {position: gap.as_one_of(tests) for position, gap in gaps.items()}
        p_values = [min(gap.p_value * tests, 1) for gap in gaps.values()]
        significant = [gap.sign != 0 for gap in widened.values()]
        return self._frame(widened).assign(p=p_values, significant=significant)

    def _cell(self, condition: Condition | None) -> Cell:
        by_seed = self.value.by_seed(condition, self.selection) if condition else {}
        return Cell(condition, by_seed, self.value.estimate(by_seed))

    def _worst_of(self, cells: list[Cell]) -> Cell:
        """Missing if any cell is, as that one could be the worst."""
        possible = [cell for cell in cells if cell.absence != "not applicable"] or cells
        lacking = next((cell for cell in possible if cell.absence), None)
        return lacking or min(possible, key=lambda cell: self.value.better * cell.estimate.mean)

    def _best_among(self, positions: list[Position]) -> set[Position]:
        """What a diverged run scores must not win, and one seed tells nothing apart."""
        cells = {it: self.cells[it] for it in positions}
        cells = {it: cell for it, cell in cells.items() if len(cell.by_seed) > 2 * cell.diverged}
        if len(positions) < 2 or not self.value.better:
            return set()
        if not cells or not all(cell.estimate.has_interval for cell in cells.values()):
            return set()
        best = max(cells.values(), key=lambda cell: self.value.better * cell.estimate.mean)
        gaps = {it: self.value.difference(best.by_seed, cell.by_seed) for it, cell in cells.items()}
        rivals = len(cells) - 1  # any of which could beat the truly best by luck
        return {it for it, gap in gaps.items() if gap.as_one_of(rivals).sign != self.value.better}

    def _references(self, against: Any) -> dict[Position, Position]:
        """For each position but those that are compared with, its counterpart."""
        axis, index = self._key_of(against)
        key, name = self.axes[axis][index], Position._fields[axis]
        named = {it[axis] for it in self.cells if _is_named(key, it[axis][index], against)}
        references, first = {}, next(iter(named))
        for position in self.cells:
            own = position[axis]
            if own not in named and WORST not in own:
                # Of several with that name, the one that agrees in the axis's other keys.
                agreeing = (*own[:index], first[index], *own[index + 1 :])
                other = first if len(named) == 1 else agreeing
                references[position] = position._replace(**{name: other})
        if not references:
            raise InputError(f"The chosen runs hold nothing to compare with {against}.")
        return references

    def _key_of(self, value: Any) -> tuple[int, int]:
        """The axis that has this value, and which of its keys."""
        for axis, keys in enumerate(self.axes):
            for index, key in enumerate(keys):
                if any(_is_named(key, it[axis][index], value) for it in self.cells):
                    return axis, index
        known = {it for position in self.cells for axis in position for it in axis}
        names = map(str, sorted(known - {ABSENT, WORST}, key=sortable))
        raise unknown("row, place or column for against:", value, names)

    def _by_seed(self, position: Position) -> BySeed:
        return self.cells[position].by_seed if position in self.cells else {}

    def _frame(self, estimates: dict[Position, Estimate]) -> pd.DataFrame:
        rows = []
        for position, estimate in estimates.items():
            cell, values = self.cells[position], itertools.chain(*position)
            rows.append(
                dict(zip(self.keys, values, strict=True))
                | {"mean": estimate.mean, "low": estimate.low, "high": estimate.high}
                | {"seeds": len(cell.by_seed), "diverged": cell.diverged}
                | {"absence": (cell.absence or "missing") if pd.isna(estimate.mean) else ""}
            )
        kinds = {"mean": float, "low": float, "high": float, "seeds": int, "diverged": int}
        return pd.DataFrame(rows, dtype=object).astype(kinds)  # a key's 1 must not become 1.0


def _by_start(keys: list[tuple], length: int) -> list[tuple[tuple, list[tuple]]]:
    return [(start, list(run)) for start, run in itertools.groupby(keys, lambda it: it[:length])]


def _is_named(key: str, value: Any, name: Any) -> bool:
    """A place also goes by its topology, and FL by that name under any key."""
    if name in ("FL", "DL"):
        return value in (name, name.lower()) or (key, value, name) == ("topology", ABSENT, "FL")
    return is_called(value, name) or value == f"DL {name}"
