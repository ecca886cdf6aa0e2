"""What one file's cells mean: numbers, dates or text. What could be read in two ways is refused."""

import numbers
import re
from collections.abc import Callable, Collection, Container
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from common.data import dates, delimited
from common.data.sheets import unquoted
from common.data.table_format import TableFormat
from common.errors import InputError

_MISSING = {"", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "<na>"}
_DASHES = {"-", "--", "\N{EN DASH}", "\N{EM DASH}"}
_MISSING_NUMBER = _MISSING | _DASHES | {"n.a.", "none", "missing", "."}
_NUMBER_WITH_UNIT = re.compile(r"(\W{0,3}|[a-z]{3} )\d[\d.,'\s]*(\W{0,2}| [a-z]{1,3})")
_AMBIGUOUS = "can be read in two ways. Set"
_FIX = "Correct it, or list the column in dataset.text=[...] or dataset.drop=[...]"


class Values(NamedTuple):
    kind: Literal["number", "date", "text"]
    values: np.ndarray
    """Floats, dates being days since 1970, with NaN where missing. Or texts, empty if missing."""

    @property
    def present(self) -> np.ndarray:
        return self.values != "" if self.kind == "text" else ~np.isnan(self.values)


def values_of(
    frame: pd.DataFrame, form: TableFormat, texts: Container[str | None], site: str | None = None
) -> dict[str, Values]:
    """Columns that are numbers under only one decimal mark settle it for the others."""
    columns = {name: _Column(frame[name], form) for name in frame.columns}
    free = {name: it for name, it in columns.items() if name not in form.text and name not in texts}
    settled = {it.decimals[0] for it in free.values() if len(it.decimals) == 1}
    return {
        name: column.values(settled) if name in free else column.texts(name in (*form.text, site))
        for name, column in columns.items()
    }


class _Column:
    """It works on the distinct cells. A workbook's or Parquet's numbers are never text."""

    def __init__(self, cells: pd.Series, form: TableFormat) -> None:
        self._cells, self._form, self._missing = cells, form, form.marks_of_missing(cells.name)
        self._allowed = [form.decimal] if form.decimal else list(delimited.DECIMAL_MARKS)
        self._is_typed = pd.api.types.is_any_real_numeric_dtype(cells)

    @cached_property
    def decimals(self) -> list[str]:
        """The marks under which all its cells are numbers."""
        return delimited.marks_that_fit([] if self._is_typed else self._written, self._allowed)

    def values(self, settled: Collection[str]) -> Values:
        if pd.api.types.is_datetime64_any_dtype(self._cells):
            return Values("date", dates.in_days(self._cells))
        if self.decimals:
            return Values("number", self._numbers(settled))
        if self._mostly(dates.looks_like_date):
            return Values("date", self._dates())
        if self._mostly(_NUMBER_WITH_UNIT.fullmatch):
            stray = delimited.misfits(self._written, self._allowed)[0]
            self._refuse(stray, f"is not a plain number, in a column of numbers. {_FIX}")
        return self.texts(verbatim=False)

    def texts(self, verbatim: bool) -> Values:
        missing = self._missing | (set() if verbatim else _MISSING)
        texts = (it if isinstance(it, str) else f"{it:.15g}" for it in self._distinct)
        cleaned = ["" if text.casefold() in missing else text for text in texts]
        return Values("text", self._spread(cleaned))

    def _numbers(self, settled: Collection[str]) -> np.ndarray:
        if self._is_typed:
            values = self._cells.to_numpy(float, na_value=np.nan)
        else:
            try:
                parsed = delimited.read_numbers(self._written, self.decimals, settled)
            except delimited.AmbiguousNumber as cell:
                self._refuse(str(cell), f"{_AMBIGUOUS} dataset.decimal=point or comma")
            by_text: dict[Any, Any] = dict(zip(self._written, parsed, strict=True))
            values = self._spread([by_text.get(it, it) for it in self._keys]).astype(float)
        if (infinite := np.isinf(values)).any():
            self._refuse_row(infinite, "is not finite. Leave the cell empty if it is missing")
        marks = [float(it) for it in self._missing if re.fullmatch(r"[-+]?\d+(\.\d*)?", it)]
        return np.where(np.isin(values, marks), np.nan, values)

    def _dates(self) -> np.ndarray:
        try:
            days = dates.read_dates([str(key) for key in self._keys], self._form.dates)
        except dates.AmbiguousDate as cell:
            self._refuse(str(cell), f"{_AMBIGUOUS} dataset.dates=day_first or month_first")
        is_stray = np.isnan(days) & pd.notna(np.array(self._keys, object))
        if is_stray.any():
            self._refuse_row(self._spread(is_stray), f"is no date, in a column of dates. {_FIX}")
        return self._spread(days).astype(float)

    @cached_property
    def _factorized(self) -> tuple[np.ndarray, Any]:
        return pd.factorize(self._cells.to_numpy(object), use_na_sentinel=False)

    @cached_property
    def _distinct(self) -> list[str | float]:
        return [unquoted(it) if type(it) is str else _plain(it) for it in self._factorized[1]]

    @cached_property
    def _keys(self) -> list[str | float]:
        """The distinct cells in lower case, and NaN for a missing one."""
        keys = (it.casefold() if isinstance(it, str) else it for it in self._distinct)
        missing = self._missing | _MISSING_NUMBER
        return [np.nan if key in missing else key for key in keys]

    @cached_property
    def _written(self) -> list[str]:
        return [key for key in self._keys if isinstance(key, str)]

    def _mostly(self, fits: Callable[[str], object]) -> bool:
        """Of the rows that have a value."""
        counts = np.bincount(self._factorized[0]) * pd.notna(np.array(self._keys, object))
        return 2 * counts[[bool(fits(str(key))) for key in self._keys]].sum() > counts.sum()

    def _spread(self, by_distinct: Any) -> np.ndarray:
        return np.array(by_distinct, object)[self._factorized[0]]

    def _refuse(self, key: str, complaint: str) -> NoReturn:
        self._refuse_row(self._factorized[0] == self._keys.index(key), complaint)

    def _refuse_row(self, faulty: np.ndarray, complaint: str) -> NoReturn:
        cells, row = self._cells, int(np.argmax(faulty))
        raise InputError(
            f"column '{cells.name}', line {cells.index[row]}: '{cells.iloc[row]}' {complaint}."
        )


def _plain(cell: Any) -> str | float:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    is_number = isinstance(cell, numbers.Number) and not isinstance(cell, bool | complex)
    return float(cell) if is_number else str(cell)
