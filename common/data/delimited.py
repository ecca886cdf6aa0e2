"""Rows, names and numbers from text files as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import charset_normalizer

from common.errors import InputError

Row = tuple[int, list[str]]
"""A line number and its cells."""

SEPARATORS = ";\t,| "
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def existing_file(path: str, key: str) -> Path:
    if not (file := Path(path).expanduser()).is_file():
        raise InputError(f"{key}={path}: there is no such file. Give its path from this folder.")
    return file


def read_text(file: Path) -> str:
    match = charset_normalizer.from_bytes(
        file.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{file} is not a text file in UTF-8. Save it as CSV UTF-8.")
    return unicodedata.normalize("NFC", str(match))


def rows_of(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not blank, with their cells trimmed."""
    if separator == " ":
        text = text.replace("\t", " ")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            trimmed = [" ".join(cell.split()) for cell in cells]
            if any(trimmed):
                yield reader.line_num, trimmed
    except csv.Error as error:
        raise InputError(
            f"Line {reader.line_num} cannot be read ({error}). Check its quotes."
        ) from None


def folded(name: str) -> str:
    """The form in which two spellings of a name are equal."""
    return (
        " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".") or name
    )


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
    return re.sub("^'", "", cell)
