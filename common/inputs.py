"""The files and code that a result depends on: read once for a command, and hashed by content."""

import ast
import contextlib
import functools
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from common.errors import InputError

Readings = dict[Hashable, Any]

_readings: ContextVar[Readings | None] = ContextVar("readings", default=None)


class Changed(InputError):
    def __init__(self, what: object) -> None:
        super().__init__(
            f"{what} changed after this command started, so its runs would not belong together. "
            "Run the command again."
        )


@contextlib.contextmanager
def pinned(readings: Readings | None = None) -> Iterator[Readings]:
    """Within it, `once` gives every plan the same answer, whatever is edited meanwhile."""
    readings = current_readings() if readings is None else readings
    token = _readings.set(readings)
    try:
        yield readings
    finally:
        _readings.reset(token)


def current_readings() -> Readings:
    """Outside `pinned`, everything is read afresh."""
    readings = _readings.get()
    return {} if readings is None else readings


def once[Value](key: Hashable, read: Callable[[], Value]) -> Value:
    readings = current_readings()
    if key not in readings:
        readings[key] = read()
    return readings[key]


def digest_of(parts: Iterable[bytes | memoryview | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:16]


def live_digest(value: object) -> str:
    """An object can depend on closures and globals that no hash covers, so it is never reused."""
    known: list[tuple[object, str]] = once("live objects", list)
    if not any(value is other for other, _ in known):
        known.append((value, uuid.uuid4().hex))
    return next(digest for other, digest in known if value is other)


def code_digest(sources: Iterable[bytes]) -> str:
    """Blind to comments, docstrings and layout."""
    return digest_of(_bare_code(source) + "\0" for source in sources)


def _bare_code(source: bytes) -> str:
    def strip(node: ast.AST) -> None:
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not _is_text(line)]
            for line in body:
                strip(line)

    tree = ast.parse(source)
    strip(tree)
    return ast.unparse(tree)


def _is_text(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def paths_in(value: Any) -> Iterator[Path]:
    """The files that an option names. A bare word that happens to name a folder is no path."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from paths_in(item)
    elif isinstance(value, str | Path):
        path = os.path.expanduser(value)  # noqa: PTH111  pathlib raises on much that is no path
        may_be_folder = isinstance(value, Path) or "/" in value
        if os.path.isfile(path) or (may_be_folder and _is_side_folder(path)):  # noqa: PTH113
            yield Path(path).absolute()


def _is_side_folder(path: str) -> bool:
    return os.path.isdir(path) and not Path.cwd().is_relative_to(Path(path).resolve())  # noqa: PTH112


def content_digest(path: Path) -> str:
    """Of a file, or of all files in a folder."""
    files = sorted(file for file in (path, *path.rglob("*")) if file.is_file())
    return digest_of(f"{file.relative_to(path)}{_file_digest(file)}" for file in files)


def stamp(file: Path) -> tuple[Path, int, int]:
    """Changes whenever the file does."""
    status = file.stat()
    return file.absolute(), status.st_size, status.st_ctime_ns


def _file_digest(file: Path) -> str:
    just_written = time.time() - file.stat().st_ctime < 2  # so a further edit may keep its stamp
    return (_hashed.__wrapped__ if just_written else _hashed)(*stamp(file))


@functools.lru_cache(maxsize=4096)
def _hashed(file: Path, *_: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
