"""From a text file, a workbook or a Parquet file to cells under their columns' names."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from common.data import delimited
from common.data.delimited import Row, folded, trimmed
from common.data.table_format import PARQUET, WORKBOOKS, TableFormat
from common.errors import InputError, listing, unknown

_HEADER_WITHIN = 50  # rows
_NO_HEADER = (
    " If the table has no header, set dataset.header=false, and give the label's position: "
    "0 is the first column, and -1 the last."
)


def read_sheet(file: Path, form: TableFormat, known: str, notes: list[str]) -> pd.DataFrame:
    """Indexed by line. The header is the row that holds the `known` column's name."""
    suffix = file.suffix.lower()
    if suffix in PARQUET:
        return named(_with_pandas(pd.read_parquet, file), form)
    rows = (_workbook_rows if suffix in WORKBOOKS else _text_rows)(file, form, known)
    if not rows:
        raise InputError("it is empty.")
    if form.header:
        first = _header_in(rows, known) or 0
        _refuse_data_as_header(rows[: first + _HEADER_WITHIN], first, known, notes)
        header = [str(name) for name in trimmed(rows[first][1])]
        body = [row for row in rows[first:] if row[1] != rows[first][1]]  # it may be repeated
    else:
        filled = [len(trimmed(cells)) for _, cells in rows]
        width = min(statistics.mode(len(cells) for _, cells in rows), max(filled))
        first = next(row for row, count in enumerate(filled) if 2 * count > width)
        header, body = [str(column) for column in range(width)], rows[first:]
    if title := " / ".join(" ".join(map(str, trimmed(cells))) for _, cells in rows[:first]):
        notes.append(f"Left out as a title, in {file.name}: {title[:200]}")
    if not body:
        raise InputError("it has a header, but no rows under it.")
    if form.header and _have_row_names(body, len(rows[first][1])):
        notes.append(f"The first cell of each row of {file.name} was left out, as the row's name.")
        header.insert(0, "")
    for line, cells in body:
        if len(cells) != len(header) and not len(trimmed(cells)) <= len(header) < len(cells):
            raise InputError(
                f"line {line} has {len(cells)} cells, but the table has {len(header)} columns. "
                "Delete the line if it is a note, or quote cells that contain the separator."
            )
    frame = pd.DataFrame([cells for _, cells in body], [line for line, _ in body], dtype=object)
    return _with_names(frame.iloc[:, : len(header)], header)


def named(frame: pd.DataFrame, form: TableFormat) -> pd.DataFrame:
    """The same for a DataFrame."""
    frame = frame.reset_index([name for name in frame.index.names if name])
    names = frame.columns if form.header else range(frame.shape[1])
    return _with_names(frame.set_axis(range(1, len(frame) + 1)), list(names))


def _with_names(frame: pd.DataFrame, names: Sequence[object]) -> pd.DataFrame:
    frame = frame.set_axis(list(map(_name, names)), axis=1)
    # A column without a name is a row number, which would leak the order of the rows.
    frame = frame.loc[:, ~frame.columns.str.fullmatch(r"|unnamed: \d+|rownames|row\.names")]
    if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
        raise InputError(f"it has more than one column named {listing(repeated)}. Rename them.")
    return frame


def unquoted(cell: str) -> str:
    """Weka and some databases put text in single quotes."""
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def _name(cell: object) -> str:
    return folded(unquoted(str(cell)))


def _with_pandas(read: Callable[..., Any], file: Path, **options: Any) -> Any:
    try:
        return read(file, **options)
    except Exception as error:  # each engine has its own kinds
        raise InputError(f"it cannot be read as {file.suffix} ({error}).") from None


def _text_rows(file: Path, form: TableFormat, known: str) -> list[Row]:
    """Separators are tried until one gives a header."""
    text, tops = delimited.read_text(file), {}
    for separator in delimited.separators_of(text):
        top = list(itertools.islice(delimited.rows_of(text, separator), _HEADER_WITHIN))
        if separator == " ":  # which also splits a title that mentions the column
            widths = [len(trimmed(cells)) for _, cells in top]
            top = [row for row, it in zip(top, widths, strict=True) if widths[-1] - it in (0, 1)]
        if not form.header or not top or _header_in(top, known) is not None:
            return list(delimited.rows_of(text, separator, "prose" if form.document else "data"))
        tops[separator] = top
    raise _no_column(known, next(iter(tops.values())))


def read_workbook(file: Path) -> dict[str, list[Row]]:
    """Each sheet's rows that are not blank. Numbers and dates keep their types."""
    as_typed = {"header": None, "dtype": object, "na_filter": False, "engine": "calamine"}
    sheets = {}
    for name, frame in _with_pandas(pd.read_excel, file, sheet_name=None, **as_typed).items():
        rows = frame.map(lambda cell: cell.strip() if isinstance(cell, str) else cell).values
        sheets[name] = [row for row in enumerate(rows.tolist(), 1) if trimmed(row[1])]
    return sheets


def _workbook_rows(file: Path, form: TableFormat, known: str) -> list[Row]:
    sheets = read_workbook(file)
    names = [name for name in sheets if folded(form.sheet or name) == folded(name)]
    if not names:
        raise unknown("sheet", form.sheet, sheets)
    tables = [
        name
        for name in names
        if sheets[name] and not (form.header and _header_in(sheets[name], known) is None)
    ]
    tables = [name for name in tables if any(len(it) > 1 for _, it in sheets[name])] or tables
    if len(tables) > 1:
        raise InputError(f"it has several tables: {listing(tables)}. Choose with dataset.sheet=...")
    if not tables:
        raise _no_column(known, sheets[names[0]])
    return sheets[tables[0]]


def _header_in(rows: Sequence[Row], known: str) -> int | None:
    """Of the rows that hold the name, the widest. One cell alone is a title, unless all are."""
    top = [list(map(_name, trimmed(cells))) for _, cells in rows[:_HEADER_WITHIN]]
    filled = [sum(map(bool, names)) for names in top]
    holding = [row for row, names in enumerate(top) if folded(known) in names]
    holding = [row for row in holding if filled[row] > 1 or max(filled) == 1]
    return max(holding, key=lambda row: len(top[row]), default=None)


def _refuse_data_as_header(rows: Sequence[Row], header: int, known: str, notes: list[str]) -> None:
    line, names = rows[header][0], list(map(_name, rows[header][1]))
    if delimited.is_number(known):  # as names, numbers are positions or years, and so rise
        numbers = [name for name in names if delimited.is_number(name)]
        rising = all(map(str.isdecimal, numbers)) and numbers == sorted(set(numbers), key=int)
        is_data = not rising or any(len(trimmed(it)) == len(names) for _, it in rows[:header])
        notes.append(f"Line {line} was read as the header, though it holds numbers.")
    else:
        below = [list(map(_name, it)) for _, it in rows[header:] if it != rows[header][1]]
        recurs = {name for row in below for name, it in zip(names, row, strict=False) if it == name}
        like_values = [name in recurs or delimited.is_number(name) for name in names if name]
        is_data = folded(known) in recurs and 2 * sum(like_values) > len(like_values)
    if is_data:
        raise InputError(f"line {line} holds '{known}', but looks like data.{_NO_HEADER}")


def _have_row_names(body: Sequence[Row], width: int) -> bool:
    """R's write.table gives them no cell in the header."""
    longer = all(len(cells) == width + 1 for _, cells in body)
    names = [cells[0] for _, cells in body] if longer else []
    return longer and len(set(names)) == len(names) and any(cells[-1] != "" for _, cells in body)


def _no_column(known: str, rows: Sequence[Row]) -> InputError:
    fullest = max((trimmed(cells) for _, cells in rows[:5]), key=len, default=[])
    return unknown("column", known, map(str, fullest), _NO_HEADER)
