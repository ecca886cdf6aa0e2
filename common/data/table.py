"""The user's tables: one example a row, in one file or in one file a site."""

import contextlib
import glob
from collections.abc import Sequence
from pathlib import Path

from pydantic.dataclasses import dataclass

from common.config import Name, Names, listed
from common.data.delimited import existing_file, folded
from common.data.own import OwnSource, refuse_leaf
from common.data.source import Examples
from common.data.table_format import PARQUET, TEXT, WORKBOOKS, TableFormat
from common.errors import InputError, listing


@dataclass(kw_only=True, frozen=True)
class Table(TableFormat, OwnSource):
    path: Name | tuple[Name, ...]
    """A file, or a folder, glob or list of them."""
    site: Name | None = None
    """The column that says which node holds a row. Without one, each of several files is a site."""
    test_path: Name | tuple[Name, ...] | None = None
    drop: Names = ()
    """Columns to leave out."""

    def files(self) -> list[Path]:
        return _tables_at(self.path, "path") + _tables_at(self.test_path or (), "test_path")

    def read(self) -> Examples:
        from common.data.columns import TableFile, read_tables  # pandas is slow to import

        if bool(self.document) != bool(self.tokenizer):
            raise InputError("dataset.document and dataset.tokenizer go together. Set both.")
        test = _tables_at(self.test_path or (), "test_path")
        training = [file for file in _tables_at(self.path, "path") if file not in test] or test
        self.require_memory(sum(map(_memory_to_read, training + test)))
        sites = (
            _site_names(training) if len(training) > 1 and not self.site else [""] * len(training)
        )
        by_folded = {folded(site): site for site in sites}
        test_sites = [by_folded.get(folded(name), "") for name in _site_names(test)]
        files = [TableFile(*each, False) for each in zip(training, sites, strict=True)]
        files += [TableFile(*each, True) for each in zip(test, test_sites, strict=True)]
        return read_tables(files, self, self.site, self.drop, self.require_memory)


def _tables_at(paths: str | Sequence[str], key: str) -> list[Path]:
    files = []
    for text in listed(paths):
        path = Path(text).expanduser()
        if path.is_dir():
            suffixes = TEXT + WORKBOOKS + PARQUET
            inside = _matches(f"{glob.escape(str(path))}/*")
            found = [file for file in inside if file.suffix.lower() in suffixes]
            if not found:
                raise InputError(f"dataset.{key}={text} holds no file of {listing(suffixes)}.")
        else:
            found = [] if path.exists() else _matches(str(path))
        files += found or [existing_file(text, f"dataset.{key}")]
    for file in files:
        refuse_leaf(file)
    return list({file.resolve(): file for file in files}.values())


def _matches(pattern: str) -> list[Path]:
    """Without hidden files, and the lock of an open workbook."""
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    return [file for file in found if file.is_file() and not file.name.startswith("~$")]


def _memory_to_read(file: Path) -> int:
    """In bytes, without reading it."""
    if file.suffix.lower() in PARQUET:
        import pyarrow.parquet

        with contextlib.suppress(pyarrow.ArrowException, OSError):  # the reader will say why
            metadata = pyarrow.parquet.read_metadata(file)
            return 40 * metadata.num_rows * metadata.num_columns
    return file.stat().st_size * (50 if file.suffix.lower() in WORKBOOKS else 25)


def _site_names(files: Sequence[Path]) -> list[str]:
    """The files' names, or their folders' if only those differ."""
    for names in ([file.stem for file in files], [file.absolute().parent.name for file in files]):
        if len(set(map(folded, names))) == len(names):
            return names
    raise InputError(f"Each file is a site, but their names are not distinct: {listing(files)}.")
