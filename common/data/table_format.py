"""How a user's tables are written. Saved models keep it, to read new rows alike."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic.dataclasses import dataclass

from common.config import Count, Name, Names, Value, listed
from common.data.delimited import folded
from common.errors import unknown

# The suffixes of a folder's tables. A file that is named is text, unless it has one of the others.
TEXT = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")


def _marks(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [(column, mark) for column, marks in value.items() for mark in listed(marks)]
    return listed(value)


@dataclass(kw_only=True, frozen=True)
class TableFormat:
    label: Name
    header: bool = True
    """Without one, columns go by position, from 0. -1 is the last."""
    sheet: Name | None = None
    """Of a workbook in which several have the label."""
    missing: Annotated[tuple[tuple[Name, Value] | Value, ...], BeforeValidator(_marks)] = ()
    """More marks of a missing value: for all columns, or as {column: mark} for one."""
    text: Names = ()
    """Columns to take as categories, exactly as written."""
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day_first", "month_first"] | None = None
    document: Name | None = None
    """A column of running text. Its tokens are then the only input."""
    tokenizer: Name | None = None
    """For the document: a name on the Hugging Face hub, or a folder."""
    max_tokens: Count = 64

    def column_in(self, columns: Sequence[str], name: str, key: str) -> str:
        """The column that an option names."""
        if not self.header and re.fullmatch(r"-\d+", name) and -int(name) <= len(columns):
            return columns[int(name)]
        if folded(name) not in columns:
            raise unknown(f"column in dataset.{key}:", name, columns)
        return folded(name)

    def applied_to(self, columns: Sequence[str]) -> TableFormat:
        """With each column named exactly as there."""
        column = functools.partial(self.column_in, columns)
        options = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(TableFormat)
        }
        options["label"] = column(self.label, "label")
        options["document"] = self.document and column(self.document, "document")
        options["text"] = [column(name, "text") for name in self.text]
        options["missing"] = [
            (column(it[0], "missing"), it[1]) if isinstance(it, tuple) else it
            for it in self.missing
        ]
        return TableFormat(**options)

    def marks_of_missing(self, column: str) -> set[str]:
        pairs = (it if isinstance(it, tuple) else (column, it) for it in self.missing)
        return {mark.casefold() for name, mark in pairs if name == column}
