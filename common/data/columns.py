"""From a table's cells to features and labels. What could be read in two ways is refused."""

import itertools
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow

from common.data.dataset import Examples
from common.data.delimited import SEPARATORS, folded, read_text, rows_of, spellings
from common.errors import InputError, listing, unknown

if TYPE_CHECKING:
    from common.data.table import Table

MAX_CATEGORIES = 200
_HEADER_WITHIN = 50  # rows
_MISSING = {"", "?", "n/a", "#n/a", "nan", "null", "<na>"}
_MISSING_NUMBER = _MISSING | {
    "na",
    "n.a.",
    "none",
    "missing",
    "-",
    "--",
    ".",
    "\N{EN DASH}",
    "\N{EM DASH}",
}
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal and the thousands mark


def read_table(table: "Table") -> Examples:
    """Cells are indexed by where they stand, so that every message can say so."""
    frames = [_read_frame(file, table.label) for file in table.files()]
    if different := set(frames[0].columns) ^ set(frames[-1].columns):
        raise InputError(
            f"Only one of the training and test tables has: {listing(sorted(different))}."
        )
    frame = pd.concat(frames, keys=range(len(frames)))

    def column(name: str, key: str) -> str:
        if folded(name) not in frame.columns:
            raise unknown(f"column in dataset.{key}:", name, frame.columns)
        return folded(name)

    label, site = column(table.label, "label"), table.site and column(table.site, "site")
    verbatim = {column(name, "text") for name in table.text}
    frame = frame.drop(columns=list({column(name, "drop") for name in table.drop} - {label, site}))
    notes: list[str] = []
    numbers = _numeric_columns(
        frame.drop(columns=list(verbatim | {site}), errors="ignore"), table.decimal
    )

    def names(name: str) -> pd.Series:
        cells = _as_text(frame[name])
        if name in verbatim:
            return cells
        usual = spellings(cells)
        notes.extend(f"In '{name}', '{a}' was read as '{b}'." for a, b in usual.items() if a != b)
        return cells.map(usual)

    if label in numbers:
        _refuse(
            frame[label], numbers[label] % 1 > 0, "is not a class. Bin the label, or choose another"
        )
        labels = numbers[label].map("{:.0f}".format)
    else:
        labels = names(label)
    kept = ~labels.str.casefold().isin(_MISSING)
    if not kept.all():
        notes.append(
            f"{(~kept).sum():,} rows without a label were left out, first {kept.idxmin()[1]}."
        )
    frame = frame[kept]
    if site:
        _refuse(frame[site], names(site) == "", "is no site. Fill it in, or delete the row")

    features = [
        numbers[name][kept].to_numpy()[:, None]
        if name in numbers
        else _one_hot(names(name), name in verbatim)
        for name in frame.columns
        if name not in (label, site)
    ]
    if not features or not len(frame):
        raise InputError(f"{table.path} needs rows with a label and at least one other column.")
    # Each value is held as read, in float64, and as scaled, in float32.
    table.require_memory(12 * len(frame) * sum(block.shape[1] for block in features))
    return Examples(
        np.hstack(features, dtype=float),
        labels[kept].to_numpy(str),
        frame.index.get_level_values(0).to_numpy() == 1 if table.test_path else None,
        names(site).to_numpy(str) if site else None,
        list(dict.fromkeys(notes)),
    )


def _read_frame(file: Path, label: str) -> pd.DataFrame:
    if file.suffix.lower() in (".parquet", ".pq"):
        try:
            frame = pd.read_parquet(file)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{file} cannot be read as Parquet ({error}).") from None
        frame = frame.reset_index([name for name in frame.index.names if name])
        frame.index = [f"row {row + 1} of {file.name}" for row in range(len(frame))]
    else:
        frame = _read_delimited(file, label)
    frame.columns = [folded(str(name)) for name in frame.columns]
    # A column without a name is a row number, which would leak the order of the rows.
    frame = frame.loc[:, ~frame.columns.str.fullmatch(r"|unnamed: \d+")]
    if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
        raise InputError(f"{file} has more than one column named {listing(repeated)}. Rename them.")
    return frame


def _read_delimited(file: Path, label: str) -> pd.DataFrame:
    """The header is the row that holds the label's name. That gives the separator too."""
    text = read_text(file)
    tops = {
        separator: list(itertools.islice(rows_of(text, separator), _HEADER_WITHIN))
        for separator in SEPARATORS
    }
    found = [
        (separator, position)
        for separator, rows in tops.items()
        for position, (_, cells) in enumerate(rows)
        if sum(map(bool, cells)) > 1 and folded(label) in map(folded, cells)
        if separator != " " or len(cells) == len(rows[-1][1])  # else a title that mentions it
    ]
    if not found:
        headers = [cells for separator in SEPARATORS[:-1] for _, cells in tops[separator][:5]]
        raise unknown(
            f"column of {file} in dataset.label:",
            label,
            max(headers, key=lambda cells: sum(map(bool, cells)), default=[]),
        )
    separator, position = max(
        found, key=lambda at: (at[0] != " ", sum(map(bool, tops[at[0]][at[1]][1])))
    )
    (_, header), *rows = itertools.islice(rows_of(text, separator), position, None)
    width = max(column for column, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"Line {line} of {file} has {len(cells)} cells, but the header has {width}. "
                "Delete the line if it is a note, or quote cells that contain the separator."
            )
    body = {f"line {line} of {file.name}": cells[:width] for line, cells in rows if cells != header}
    if not body:
        raise InputError(f"{file} has a header, but no rows under it.")
    return pd.DataFrame(list(body.values()), index=list(body), columns=header[:width], dtype=str)


def _numeric_columns(frame: pd.DataFrame, decimal: str | None) -> dict[str, pd.Series]:
    """Columns that are numbers under only one decimal mark settle it for the others."""
    readings = {name: _readings(frame[name], decimal) for name in frame.columns}
    settled = {mark for options in readings.values() if len(options) == 1 for mark in options}
    numbers = {}
    for name, options in readings.items():
        values = list(options.values())
        if len(values) == 2 and not values[0].equals(values[1]):
            if len(settled) == 1:
                values = [options[mark] for mark in settled]
            elif settled or frame[name].str.contains(",").any():
                _refuse(
                    frame[name],
                    (values[0] - values[1]).abs() > 0,
                    "can be read in two ways. Set dataset.decimal=point or comma",
                )
        if values:
            _refuse(
                frame[name],
                np.isinf(values[0]),
                "is not finite. Leave the cell empty if it is missing",
            )
            numbers[name] = values[0]
    return numbers


def _readings(cells: pd.Series, decimal: str | None) -> dict[str, pd.Series]:
    """The column's values under each decimal mark that fits all of it."""
    if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells):
        return dict.fromkeys(_MARKS, cells.astype(float))
    codes, distinct = pd.factorize(_as_text(cells))
    text = pd.Series(distinct).str.casefold().str.replace("\N{MINUS SIGN}", "-")
    text = text.mask(text.isin(_MISSING_NUMBER), "nan")
    readings, misfits = {}, []
    for mark in [decimal] if decimal else _MARKS:
        point, thousands = _MARKS[mark]
        gap = f"[{thousands} '\N{RIGHT SINGLE QUOTATION MARK}]"
        fits = text.str.fullmatch(
            rf"nan|[+-]?(inf|(([1-9]\d{{0,2}}({gap}\d{{3}})+|\d+)([{point}]\d*)?|[{point}]\d+)(e[+-]?\d+)?)"
        )
        misfits.append(~fits.to_numpy(bool)[codes])
        if fits.all():
            values = text.str.replace(gap, "", regex=True).str.replace(point, ".").astype(float)
            readings[mark] = pd.Series(values.to_numpy()[codes], index=cells.index)
    numberlike = text.str.fullmatch(
        r"(\W{0,3}|[a-z]{3} )\d[\d.,' ]*(\W{0,2}| [a-z]{1,3})"
    ).to_numpy(bool)[codes]
    if not readings and numberlike.sum() > (text != "nan").to_numpy()[codes].sum() / 2:
        _refuse(
            cells,
            min(misfits, key=np.sum),
            "is not a plain number, in a column of numbers. Correct it, or list the column in "
            "dataset.text=[...] or dataset.drop=[...]",
        )
    return readings


def _as_text(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(cells):
        cells = cells.map("{:.15g}".format, na_action="ignore")
    return cells.astype(object).where(cells.notna(), "").map(str).astype(str).str.strip()


def _one_hot(cells: pd.Series, verbatim: bool) -> np.ndarray:
    """A missing value is in no category."""
    keys = cells if verbatim else cells.str.casefold()
    codes, categories = pd.factorize(
        keys.mask(keys.isin({""} if verbatim else _MISSING | {"na"})), sort=True
    )
    if len(categories) > min(MAX_CATEGORIES, max(len(cells) / 2, 10)):
        raise InputError(
            f"Column '{cells.name}' has {len(categories):,} different texts in "
            f"{len(cells):,} rows, "
            f"like an identifier or a date. Leave it out with \"dataset.drop=['{cells.name}']\"."
        )
    return codes[:, None] == np.arange(len(categories))


def _refuse(cells: pd.Series, faulty: pd.Series | np.ndarray, complaint: str) -> None:
    if faulty.any():
        first = int(np.argmax(faulty))
        raise InputError(
            f"Column '{cells.name}', {cells.index[first][1]}: '{cells.iloc[first]}' {complaint}."
        )
