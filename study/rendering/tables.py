"""A grid's numbers as a table to read."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from common.errors import listing
from study.analysis.conditions import Condition
from study.analysis.differences import further_differences
from study.analysis.grid import WORST, Grid
from study.analysis.selection import Selection
from study.analysis.values import Value
from study.rendering.findings import Number, Table
from study.rendering.names import Names

_ABSENCES = {"missing": "-", "not applicable": "n/a", "failed": "failed", "diverged": "diverged"}


def table_of(grid: Grid, numbers: pd.DataFrame, names: Names, against: Any = None) -> Table:
    """From the grid's means, or from its differences to `against`."""
    row_keys, place_keys, column_keys = grid.axes
    decimals, left = _decimals(numbers["mean"] * grid.value.scale, grid.value), len(row_keys)
    cells: dict[tuple, dict[tuple, str | Number]] = {}
    for cell in numbers.to_dict("records"):
        values = tuple(cell[key] for key in grid.keys)
        cells.setdefault(values[:left], {})[values[left:]] = _entry(cell, grid.value, decimals)
    across = list(next(iter(cells.values())))
    places = [names.label(place_keys, it[: len(place_keys)]) for it in across]
    columns = [names.label(column_keys, it[len(place_keys) :]) for it in across]
    return Table(
        _caption(grid, numbers, names, against),
        [*map(names.key, row_keys), *(columns if column_keys else places)],
        [
            [*map(names.value, row_keys, row, strict=True), *entries.values()]
            for row, entries in cells.items()
        ],
        left,
        groups=[""] * left + places if place_keys and column_keys else [],
        numbers=numbers,
    )


def caveats(selection: Selection, keys: list[str], conditions: Iterable[Condition]) -> list[str]:
    """What a reader of the table or plot could not see, and should know."""
    notes, conditions = [], list(conditions)
    if further := further_differences(selection.runs, keys):
        notes.append(f"The runs also differ in {'; '.join(further)}.")
    flags = [flag for condition in conditions for flag in condition.flags]
    if oracles := {it.settings.get("aggregator") for it in conditions if "oracle" in it.flags}:
        notes.append(f"Told who is Byzantine: {listing(sorted(map(str, oracles)))}.")
    if any(flag.endswith("than a constant") for flag in flags):
        notes.append("A control does hardly better than a constant, so damage means little there.")
    if failed := sum(it.status == "failed" for each in conditions for it in each.results):
        notes.append(f"{failed} failed runs are left out.")
    return notes


def seeds_in(numbers: pd.DataFrame) -> str:
    """How the intervals came about."""
    counts = numbers["seeds"][numbers["seeds"] > 0]
    if counts.empty or counts.max() == 1:
        return "from one seed, which gives no interval"
    span = counts.max() if counts.min() == counts.max() else f"{counts.min()} to {counts.max()}"
    return f"with 95% intervals over {span} seeds"


def _entry(cell: dict[str, Any], value: Value, decimals: int) -> str | Number:
    if cell["absence"]:
        return _ABSENCES[cell["absence"]]
    mean, low, high = (value.scale * cell[key] for key in ("mean", "low", "high"))
    is_a_difference = "significant" in cell
    bold = cell["significant" if is_a_difference else "best"]
    return Number(mean, low, high, decimals, is_a_difference, bold, cell["diverged"] > 0)


def _decimals(means: pd.Series, value: Value) -> int:
    """Three digits of a typical one."""
    typical = means.abs()[means.abs() > 0].median()
    if value.scale == 100 or not typical > 0:
        return 1
    return max(0, 2 - math.floor(math.log10(typical)))


def _caption(grid: Grid, numbers: pd.DataFrame, names: Names, against: Any) -> str:
    value, method = grid.value, seeds_in(numbers)
    if value.entry == "score_mean" and numbers["low"].notna().any():
        method += " and the test sample"
    sentences = [f"Final {value.title}, {method}."]
    if against is not None:
        tests, name = numbers["low"].count(), names.value("", against)
        unit = "points" if value.scale == 100 else value.unit
        sentences = [
            f"Final {value.label} minus that of {name}{f', in {unit}' if unit else ''}, {method}.",
            "Runs are paired by seed, where they share two or more.",
        ]
        if tests:
            sentences.append(f"The intervals hold for all {tests} together. Bold: not zero.")
    elif numbers["best"].any():
        sentences.append("Bold: a column's best, and those that cannot be told from it.")
    if (numbers["diverged"] > 0).any():
        sentences.append("\N{DAGGER}: some runs diverged, and score chance.")
    if (numbers["absence"] == "missing").any():
        has_worst = (numbers[list(grid.axes.column)] == WORST).any(axis=None)
        sentences.append(
            f"-: missing{', or for a worst case, one of its cells is' if has_worst else ''}."
        )
    conditions = {id(it.condition): it.condition for it in grid.cells.values() if it.condition}
    return " ".join([*sentences, *caveats(grid.selection, grid.keys, conditions.values())])
