"""Rows, names and numbers in text files, as people and spreadsheets save and open them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from bs4.dammit import UnicodeDammit

from common.errors import InputError

Row = tuple[int, list[str]]
"""A line number and its cells."""
Quotes = Literal["unchecked", "data", "prose"]
"""What a quoted cell of several lines may hold. Prose can look like rows by chance."""

_SEPARATORS = ";\t,| "  # commas and spaces come late, as they also occur within cells
_SAMPLE = 100_000  # characters
_THOUSANDS = " '\N{RIGHT SINGLE QUOTATION MARK}\xa0\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}"
_MINUS = "\N{MINUS SIGN}"
# For each decimal mark, that character and those that may group the thousands.
DECIMAL_MARKS = {"point": (".", f",{_THOUSANDS}"), "comma": (",", f".{_THOUSANDS}")}
_NUMBERS = {
    mark: re.compile(
        rf"nan|[-+{_MINUS}]?(inf|((\d+|[1-9]\d{{0,2}}([{gaps}]\d{{3}})+)([{point}]\d*)?|[{point}]\d+)"
        rf"(e[-+{_MINUS}]?\d+)?)",
        re.IGNORECASE,
    )
    for mark, (point, gaps) in DECIMAL_MARKS.items()
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class AmbiguousNumber(Exception):
    """Holds a cell such as 1,500, whose value depends on a decimal mark that nothing settles."""


def existing_file(path: str, key: str) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"{key}={path}: there is no such file. Give its path from this folder.")
    return file


def read_text(file: Path) -> str:
    text = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError("it is not a text file in UTF-8. Save it as CSV UTF-8.")
    return unicodedata.normalize("NFC", io.StringIO(text, newline=None).read())


def separators_of(text: str) -> list[str]:
    """Likeliest first: those that split most rows, and leave no other one dangling."""

    def is_split(cells: list[str]) -> bool:
        # A brace opens networkx's attributes of an edge, whose commas separate no cells.
        return any(cells[1:]) and "{" not in cells[0] and cells[0] == cells[0].strip(_SEPARATORS)

    def splits_most(separator: str) -> bool:
        split = [is_split(cells) for _, cells in rows_of(text[:_SAMPLE], separator)]
        return 2 * sum(split) >= len(split) > 0

    return sorted(_SEPARATORS, key=splits_most, reverse=True)


def rows_of(text: str, separator: str, quotes: Quotes = "unchecked") -> Iterator[Row]:
    """The rows that are not blank, with their cells trimmed."""
    lines = io.StringIO(text.replace("\t", " ") if separator == " " else text).readlines()
    reader, last = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            if reader.line_num > last + 1 and quotes != "unchecked":
                _require_one_row(lines[last : reader.line_num], separator, quotes)
            if any(stripped := list(map(str.strip, cells))):
                yield last + 1, stripped
            last = reader.line_num
    except csv.Error:
        raise InputError(
            f"line {last + 1} opens a quote that runs on into the next rows. Remove or close it."
        ) from None


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at its end."""
    return cells[: next((len(cells) - i for i, it in enumerate(reversed(cells)) if it != ""), 0)]


def _require_one_row(lines: list[str], separator: str, quotes: Quotes) -> None:
    """Raises csv.Error if a stray quote has joined these lines."""
    (cells,) = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    # Two stray quotes can close each other. Each line between them then looks like a row.
    counts = [line.count(separator) for line in lines if line.strip()]
    if quotes == "data" and set(counts) == {len(cells) - 1} and sum(counts) >= 4:
        raise csv.Error


def marks_that_fit(cells: Collection[str], marks: Iterable[str] = DECIMAL_MARKS) -> list[str]:
    """The decimal marks under which all the cells are numbers."""
    return [mark for mark in marks if all(map(_NUMBERS[mark].fullmatch, cells))]


def misfits(cells: Collection[str], marks: Iterable[str] = DECIMAL_MARKS) -> list[str]:
    """The cells that are no numbers, under the decimal mark that fits most."""
    return min(([c for c in cells if not _NUMBERS[mark].fullmatch(c)] for mark in marks), key=len)


def is_number(cell: str) -> bool:
    return bool(marks_that_fit([cell]))


def read_numbers(
    cells: Collection[str], marks: Sequence[str], elsewhere: Collection[str] = ()
) -> list[float]:
    """Under the mark that fits the cells. If both do, under the one that the file uses elsewhere.

    If that settles nothing, 1,500 is ambiguous. 1.500 is 1.5, unless it stands beside a whole
    number such as 900, or the file uses both marks.
    """
    if len(marks) > 1 and len(elsewhere) == 1:
        marks = list(elsewhere)
    elif len(marks) > 1:
        doubtful = elsewhere or any(len(cell) == 3 and cell.isdecimal() for cell in cells)
        for cell in cells:
            if "," in cell or ("." in cell and doubtful):
                raise AmbiguousNumber(cell)
    point, gaps = DECIMAL_MARKS[marks[0]]
    plain = str.maketrans(point + _MINUS, ".-", gaps)
    return list(map(float, "\n".join(cells).translate(plain).split()))  # faster than cell by cell


def folded(name: str) -> str:
    """The form in which two spellings of a name are equal."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return " ".join(words).removesuffix(".") or name


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name's most common spelling among those that are equal when folded."""
    counts = Counter(names)
    usual: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        usual.setdefault(folded(name), name)
    return {name: usual[folded(name)] for name in counts}


def as_text(cell: object) -> object:
    """Guard a CSV cell with an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def from_text(cell: str) -> str:
    return cell.removeprefix("'")


def table_of(records: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    """A header with all the records' keys, and a row for each."""
    header = list(dict.fromkeys(key for record in records for key in record))
    return [header, *([record.get(key) for key in header] for record in records)]


def csv_text(rows: Iterable[Iterable[Any]], guard: Callable[[Any], object] = as_text) -> str:
    """Names stay text when a spreadsheet opens it."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(guard, row) for row in rows)
    return text.getvalue()
