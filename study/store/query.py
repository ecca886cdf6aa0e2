"""What the commands that only read the store have in common."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from common.config import Name, Section, as_typed, flatten, listed
from common.files import write_atomically
from common.inputs import digest_of
from study.analysis.selection import Selection
from study.store.results import read_store

_LONGEST_STEM = 100


def _keys(value: Any) -> Any:
    keys = [] if value is None else listed(value)
    return [it.removesuffix(".name") if isinstance(it, str) else it for it in keys]


def _undotted(names: Any) -> Any:
    """A name may hold dots, as in names.train.lr=rate, which the parser took for nesting."""
    if not isinstance(names, Mapping):
        return names or {}
    return as_typed(names)


Keys = Annotated[tuple[str, ...], BeforeValidator(_keys)]


class Query(Section):
    out: Annotated[Name, BeforeValidator(str)] = "outputs"
    """The result store."""
    value: str = "score"
    """score (the metric), worst_node, damage, backdoor, traffic, or a number of summary.json."""
    names: Annotated[dict[str, Name], BeforeValidator(_undotted)] = Field(default={})
    """What to call rules and other values or keys, as in names.scclip=SCClip."""
    file: Annotated[Name, Field(pattern=r"^\w[\w.+=-]*$")] | None = None
    """The files' name, without an ending. Unless set, it says what was asked for."""

    def selection(self, filters: Mapping[str, Any]) -> Selection:
        return Selection.of(read_store(self.out, with_studies=False).results, filters)

    def write(
        self, folder: str, asked: Mapping[str, Any], contents: Mapping[str, str | bytes]
    ) -> list[Path]:
        """One file for each ending. Another question gets other files."""
        stem = self.file or _stem(self.value, asked)
        paths = [Path(self.out).expanduser() / folder / f"{stem}.{ending}" for ending in contents]
        for path, content in zip(paths, contents.values(), strict=True):
            write_atomically(path, content)
        return paths


def _stem(value: str, asked: Mapping[str, Any]) -> str:
    parts = [value]
    for key, given in flatten(asked).items():
        if given not in (None, ()):
            values = given if isinstance(given, tuple | list) else [given]
            parts.append(f"{key}={'+'.join(map(str, values))}")
    whole = "-".join(parts)
    stem = re.sub(r"[^\w.+=-]", "_", whole, flags=re.ASCII)
    if stem == whole and len(stem) <= _LONGEST_STEM:
        return stem
    return f"{stem[:_LONGEST_STEM]}-{digest_of([whole])[:8]}"
