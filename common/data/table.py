"""The user's table, as CSV or Parquet: one example a row."""

from pathlib import Path
from typing import Literal

from pydantic.dataclasses import dataclass

from common.config import Name, Names
from common.data.dataset import Examples
from common.data.delimited import existing_file
from common.data.own import OwnSource


@dataclass(kw_only=True, frozen=True)
class Table(OwnSource):
    label: Name
    site: Name | None = None
    """The column that says which node holds a row."""
    test_path: Name | None = None
    drop: Names = ()
    """Columns to leave out."""
    text: Names = ()
    """Columns to take as categories, exactly as written."""
    decimal: Literal["point", "comma"] | None = None

    def files(self) -> list[Path]:
        test = [existing_file(self.test_path, "dataset.test_path")] if self.test_path else []
        return super().files() + test

    def read(self) -> Examples:
        from common.data.columns import read_table  # pandas is slow to import

        self.require_memory(25 * sum(file.stat().st_size for file in self.files()))
        columns = self.label, self.site, self.drop, self.text
        return read_table(self.files(), self.require_memory, *columns, self.decimal)
