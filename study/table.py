"""Stored runs as a table for a paper: means with intervals, or paired differences."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from common.cli import display
from common.cli.query import query_entry_point
from common.errors import listing
from study.analysis.grid import Grid
from study.rendering import export
from study.rendering.findings import Table
from study.rendering.names import Names
from study.rendering.tables import table_of
from study.store.query import Keys, Query


class Options(Query):
    rows: Annotated[Keys, Field(min_length=1)] = ("aggregator",)
    """One setting, or several with commas."""
    columns: Keys = ("attack",)
    """The same, or null for none."""
    against: str | float | list[str] | None = None
    """A row, column or place, such as scclip or FL, to give paired differences from."""


def table(
    out: str | Path = "outputs",
    *,
    rows: str | Sequence[str] = "aggregator",
    columns: str | Sequence[str] | None = "attack",
    value: str = "score",
    against: Any = None,
    names: Mapping[str, str] | None = None,
    **filters: Any,
) -> pd.DataFrame:
    """One row for each cell, with the numbers as they are stored: a score is a fraction."""
    axes = {"rows": rows, "columns": columns, "against": against}
    options = Options.parse({"out": out, "value": value, "names": names} | axes)
    return _table(options, filters).numbers


def _table(options: Options, filters: Mapping[str, Any]) -> Table:
    grid = Grid(options.selection(filters), options.rows, options.columns, options.value)
    names = Names.of(options.names, grid.selection)
    numbers = grid.means() if options.against is None else grid.differences(options.against)
    shown = table_of(grid, numbers, names, options.against)
    shown.numbers = names.applied_to(numbers, grid.keys)
    return shown


def main(options: Options, filters: Mapping[str, Any]) -> None:
    shown = _table(options, filters)
    shown.show()
    asked = options.model_dump(include={"rows", "columns", "against"}) | dict(filters)
    files = {"tex": export.latex(shown), "csv": export.as_csv(shown)}
    display.say(f"Written: {listing(options.write('tables', asked, files))}")


if __name__ == "__main__":
    query_entry_point(main, __doc__, Options)
