"""From a table's cells to features and labels. What could be read in two ways is refused."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from common.data import delimited
from common.data.dataset import Examples
from common.data.delimited import folded
from common.errors import InputError, listing, unknown

MAX_CATEGORIES = 200
_HEADER_WITHIN = 50  # rows
_MISSING = {"", "?", "n/a", "#n/a", "nan", "null", "<na>"}
_DASHES = {"-", "--", "\N{EN DASH}", "\N{EM DASH}"}
_MISSING_NUMBER = _MISSING | _DASHES | {"na", "n.a.", "none", "missing", "."}
_NUMBER_WITH_UNIT = r"(\W{0,3}|[a-z]{3} )\d[\d.,' ]*(\W{0,2}| [a-z]{1,3})"


def read_table(
    files: Sequence[Path],
    require_memory: Callable[[float], None],
    label: str,
    site: str | None,
    drop: Sequence[str],
    text: Sequence[str],
    decimal: str | None,
) -> Examples:
    """Cells are indexed by where they stand, so that every message can say so."""
    frames = [_read_frame(file, label) for file in files]
    if different := set(frames[0].columns) ^ set(frames[-1].columns):
        raise InputError(
            f"Only one of the training and test tables has: {listing(sorted(different))}."
        )
    frame = pd.concat(frames, keys=range(len(frames)))

    def column(name: str, key: str) -> str:
        if folded(name) not in frame.columns:
            raise unknown(f"column in dataset.{key}:", name, frame.columns)
        return folded(name)

    label, site = column(label, "label"), site and column(site, "site")
    verbatim = {column(name, "text") for name in text}
    frame = frame.drop(columns=list({column(name, "drop") for name in drop} - {label, site}))
    notes: list[str] = []
    numbers = _numeric_columns(
        frame.drop(columns=list(verbatim | {site}), errors="ignore"), decimal
    )

    def names(name: str) -> pd.Series:
        cells = _as_text(frame[name])
        if name in verbatim:
            return cells
        usual = delimited.spellings(cells)
        notes.extend(f"In '{name}', '{a}' was read as '{b}'." for a, b in usual.items() if a != b)
        return cells.map(usual)

    if label in numbers:
        fractions = numbers[label] % 1 > 0
        _refuse(frame[label], fractions, "is not a class. Bin the label, or choose another")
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
        raise InputError(f"{files[0]} needs rows with a label and at least one other column.")
    # Each value is held as read, in float64, and as scaled, in float32.
    require_memory(12 * len(frame) * sum(block.shape[1] for block in features))
    return Examples(
        np.hstack(features, dtype=float),
        labels[kept].to_numpy(str),
        frame.index.get_level_values(0).to_numpy() == 1 if len(files) > 1 else None,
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


def _header_and_rows(file: Path, label: str) -> tuple[list[str], list[delimited.Row]]:
    """The header is the row that holds the label's name. Separators are tried until one does."""
    text = delimited.read_text(file)
    separators = delimited.separators_of(text)

    def top(separator: str) -> list[list[str]]:
        rows = delimited.rows_of(text, separator)
        return [cells for _, cells in itertools.islice(rows, _HEADER_WITHIN)]

    def filled(cells: list[str]) -> int:
        return sum(map(bool, cells))

    for separator in separators:
        rows = top(separator)
        headers = [row for row in rows if filled(row) > 1 and folded(label) in map(folded, row)]
        if separator == " ":  # which also splits a title that mentions the label
            headers = [row for row in headers if len(row) == len(rows[-1])]
        if headers:
            header = max(headers, key=filled)
            return header, list(delimited.rows_of(text, separator))[rows.index(header) + 1 :]
    columns = max(top(separators[0])[:5], key=filled, default=[])
    raise unknown(f"column of {file} in dataset.label:", label, columns)


def _read_delimited(file: Path, label: str) -> pd.DataFrame:
    header, rows = _header_and_rows(file, label)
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
    allowed = [decimal] if decimal else list(delimited.DECIMAL_MARKS)
    numbers, texts, marks = {}, {}, {}
    for name, cells in frame.items():
        if pd.api.types.is_any_real_numeric_dtype(cells):
            numbers[name] = cells.astype(float)
        else:
            text = _as_text(cells).str.casefold()
            texts[name] = text.mask(text.isin(_MISSING_NUMBER), "nan")
            marks[name] = delimited.marks_that_fit(texts[name].unique().tolist(), allowed)
    settled = {fitting[0] for fitting in marks.values() if len(fitting) == 1}
    for name, text in texts.items():
        if not marks[name]:
            _refuse_stray_text(frame[name], text, allowed)
            continue
        codes, distinct = pd.factorize(text)
        try:
            values = delimited.read_numbers(distinct.tolist(), marks[name], settled)
        except delimited.AmbiguousNumber as cell:
            complaint = "can be read in two ways. Set dataset.decimal=point or comma"
            _refuse(frame[name], text == str(cell), complaint)
        numbers[name] = pd.Series(np.array(values)[codes], index=text.index)
    for name, column in numbers.items():
        complaint = "is not finite. Leave the cell empty if it is missing"
        _refuse(frame[name], np.isinf(column), complaint)
    return numbers


def _refuse_stray_text(cells: pd.Series, text: pd.Series, marks: list[str]) -> None:
    """A column that is mostly numbers is not one of categories."""
    present = text[text != "nan"]
    if present.str.fullmatch(_NUMBER_WITH_UNIT).mean() > 0.5:
        complaint = (
            "is not a plain number, in a column of numbers. Correct it, or list the column in "
            "dataset.text=[...] or dataset.drop=[...]"
        )
        _refuse(cells, text.isin(delimited.misfits(present.tolist(), marks)), complaint)


def _as_text(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(cells):
        cells = cells.map("{:.15g}".format, na_action="ignore")
    return cells.astype(object).where(cells.notna(), "").map(str).astype(str).str.strip()


def _one_hot(cells: pd.Series, verbatim: bool) -> np.ndarray:
    """A missing value is in no category."""
    if verbatim:
        keys = cells.mask(cells == "")
    else:
        keys = cells.str.casefold().mask(lambda keys: keys.isin(_MISSING | {"na"}))
    codes, categories = pd.factorize(keys, sort=True)
    if len(categories) > min(MAX_CATEGORIES, max(len(cells) / 2, 10)):
        raise InputError(
            f"Column '{cells.name}' has {len(categories):,} different texts in {len(cells):,} "
            "rows, like an identifier or a date. "
            f"Leave it out with \"dataset.drop=['{cells.name}']\"."
        )
    return codes[:, None] == np.arange(len(categories))


def _refuse(cells: pd.Series, faulty: pd.Series | np.ndarray, complaint: str) -> None:
    if faulty.any():
        first = int(np.argmax(faulty))
        raise InputError(
            f"Column '{cells.name}', {cells.index[first][1]}: '{cells.iloc[first]}' {complaint}."
        )
