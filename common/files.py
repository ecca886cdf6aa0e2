"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.catalog import label
from common.errors import InputError


class StorageError(InputError):
    """Results cannot be written, so there is no point in computing more."""

    @classmethod
    def of(cls, path: Path, error: OSError) -> StorageError:
        return cls(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another "
            "folder, then run the same command again. Finished results are unharmed."
        )


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError.of(path, error) from error


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(plain(value), indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def plain(value: Any) -> Any:
    """As strict JSON can hold it: a number that is not finite becomes null."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else label(value)


def escaped(value: Any) -> Any:
    """So that Hydra reads ${...} back as text, and not as an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
