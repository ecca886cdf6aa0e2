"""From the columns of one or more tables to features, labels and sites."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from common.data import delimited
from common.data.cells import Values, values_of
from common.data.features import Column, coding_of, encode
from common.data.sheets import named, read_sheet
from common.data.source import Examples
from common.data.table_format import TableFormat
from common.errors import InputError, listing


class TableFile(NamedTuple):
    path: Path
    site: str
    """Empty unless the file is one site's."""
    is_test: bool


def read_tables(
    files: Sequence[TableFile],
    form: TableFormat,
    site: str | None,
    drop: Sequence[str],
    require_memory: Callable[[float], None],
) -> Examples:
    notes: list[str] = []
    frames = {}
    for file in files:
        with _naming(file.path):
            frames[file] = read_sheet(file.path, form, form.label, notes)
    names = list(dict.fromkeys(name for frame in frames.values() for name in frame.columns))
    form, site = form.applied_to(names), site and form.column_in(names, site, "site")
    dropped = {form.column_in(names, name, "drop") for name in drop} | {form.label, site}
    features = [form.document] if form.document else [it for it in names if it not in dropped]
    wanted, parts = [*features, *filter(None, (form.label, site))], {}
    for file in files:
        with _naming(file.path):
            parts[file] = _labelled_rows(frames.pop(file), wanted, form, site, file.path, notes)

    table = {name: _joined(name, {file: it[name] for file, it in parts.items()}) for name in wanted}
    table = {name: _as_noted(name, table[name], form, notes) for name in wanted}
    (kind, labels), sizes = table[form.label], [len(it[form.label].values) for it in parts.values()]
    if kind == "date" or not features or not len(labels):
        raise InputError(
            f"{files[0].path} needs rows with a class or a number as label, and another column."
        )
    columns = [Column.of(name, table[name], form) for name in features]
    # Each value is held as read, in float64, and as scaled, in float32.
    require_memory(12 * len(labels) * sum(len(column.features(form)) for column in columns))
    sites = np.repeat([file.site for file in files], sizes) if files[0].site else None
    return Examples(
        encode(columns, table, form, notes),
        labels.astype(str) if kind == "text" else labels,
        np.repeat([file.is_test for file in files], sizes) if files[-1].is_test else None,
        table[site].values.astype(str) if site else sites,
        list(dict.fromkeys(notes)),
        coding_of(columns, form),
    )


def read_rows(rows: Any, coding: Mapping[str, Any], unknown: list[str]) -> np.ndarray:
    """The features of a further file or DataFrame, coded as the training table's were.

    Categories that it lacked count as missing, and are noted in `unknown`.
    """
    form, columns = TableFormat(**coding["format"]), [Column(**it) for it in coding["columns"]]
    form, names = dataclasses.replace(form, sheet=None), [column.name for column in columns]
    is_frame = isinstance(rows, pd.DataFrame)
    file = None if is_frame else delimited.existing_file(str(rows), "rows")
    with _naming(file or "The DataFrame"):
        frame = read_sheet(file, form, names[0], []) if file else named(rows, form)
        texts = {column.name for column in columns if column.kind == "text"}
        table = values_of(_with_columns(frame, names), form, texts)
        for name, kind, _ in columns:
            if table[name].kind != kind and table[name].present.any():
                raise InputError(f"column '{name}' must hold {kind}s.")
    return encode(columns, table, form, unknown)


def _labelled_rows(
    frame: pd.DataFrame,
    wanted: Sequence[str],
    form: TableFormat,
    site: str | None,
    file: Path,
    notes: list[str],
) -> dict[str, Values]:
    lines, frame = frame.index, _with_columns(frame, wanted)
    # A row of totals or units has no label, and need not fit its columns.
    frame = frame[frame[form.label].ne("").fillna(False)]
    columns = values_of(frame, form, {site, form.document}, site)
    kept = columns[form.label].present
    if len(left_out := lines.difference(frame.index[kept])):
        notes.append(
            f"{len(left_out):,} rows of {file.name} have no label and were left out, "
            f"first line {left_out[0]}."
        )
    if site and (nameless := kept & ~columns[site].present).any():
        line = frame.index[nameless.argmax()]
        raise InputError(f"on line {line} there is no site. Fill it in, or delete the row.")
    return {name: Values(kind, values[kept]) for name, (kind, values) in columns.items()}


def _with_columns(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    if lacking := [name for name in names if name not in frame.columns]:
        raise InputError(
            f"it lacks the columns {listing(lacking)}. Name them alike in all files, or train "
            "without them, with dataset.drop=[...]."
        )
    return frame[list(dict.fromkeys(names))]


def _joined(name: str, parts: Mapping[TableFile, Values]) -> Values:
    """A column that is empty in one file takes the others' kind."""
    texts = {text for it in parts.values() if it.kind == "text" for text in it.values}
    parts = {file: _as_codes(part, texts) for file, part in parts.items()}
    kinds = {part.kind: file.path for file, part in parts.items() if part.present.any()}
    if len(kinds) > 1:
        found = " but ".join(f"{kind}s in {file}" for kind, file in kinds.items())
        raise InputError(
            f"Column '{name}' holds {found}. Write it alike, or list it in dataset.text=[...]."
        )
    kind = next(iter(kinds or [part.kind for part in parts.values()]))
    blank = "" if kind == "text" else np.nan
    values = [it.values if it.kind == kind else [blank] * len(it.values) for it in parts.values()]
    return Values(kind, np.concatenate(values))


def _as_codes(column: Values, texts: set[str]) -> Values:
    """Numbers are text if other files have some of them in a column of text."""
    if column.kind != "number" or not texts:
        return column
    spelt = ["" if np.isnan(number) else f"{number:.15g}" for number in column.values]
    are_codes = not texts.isdisjoint(filter(None, spelt))
    return Values("text", np.array(spelt, object)) if are_codes else column


def _as_noted(name: str, column: Values, form: TableFormat, notes: list[str]) -> Values:
    """With one spelling of each text. It notes what a user may not expect."""
    if column.kind == "date" and column.present.any():
        first, last = np.array([np.nanmin(column.values), np.nanmax(column.values)]) // 1
        span = " to ".join(str(np.datetime64(int(day), "D")) for day in (first, last))
        notes.append(f"'{name}' was read as dates, from {span}.")
    if column.kind != "text" or name in (*form.text, form.document):
        return column
    usual = delimited.spellings(column.values.tolist())
    notes += [f"In '{name}', '{a}' was read as '{b}'." for a, b in usual.items() if a != b]
    return Values("text", np.array([usual[text] for text in column.values], object))


@contextlib.contextmanager
def _naming(file: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
