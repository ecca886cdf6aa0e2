"""The JSON files of the LEAF benchmark (Caldas et al., 2018): one user a site."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from common.config import Name
from common.data.delimited import existing_file, folded
from common.data.own import SPLITS, OwnSource, files_under
from common.data.source import Examples
from common.errors import InputError

_FEMNIST_SHAPE = (1, 28, 28)


@dataclass(kw_only=True, frozen=True)
class Leaf(OwnSource):
    """A file, a folder of files, or a folder with train and test folders, as LEAF leaves it."""

    path: Name

    def files(self) -> list[Path]:
        root = Path(self.path).expanduser()
        found = sorted(file for file in files_under(root) if file.suffix.lower() == ".json")
        # LEAF keeps the same examples again in all_data and sampled_data.
        split = [file for file in found if self._split_of(file) in ("train", "test")]
        return split or found or [existing_file(self.path, "dataset.path")]

    def read(self) -> Examples:
        files = self.files()
        self.require_memory(10 * sum(file.stat().st_size for file in files))
        users = [(file, *user) for file in files for user in _users_in(file)]
        if len({inputs.shape[1:] for _, _, inputs, _ in users}) != 1:
            raise InputError(f"{self.path} must hold examples, and all of one length.")
        _, names, inputs, labels = zip(*users, strict=True)
        counts, joined = list(map(len, labels)), np.concatenate(inputs)
        if joined.dtype.kind == "f" and joined.shape[1:] == (np.prod(_FEMNIST_SHAPE),):
            joined = joined.reshape(-1, *_FEMNIST_SHAPE)
        is_test = np.repeat([self._split_of(file) == "test" for file, *_ in users], counts)
        sites = np.repeat(names, counts)
        return Examples(joined, np.concatenate(labels), is_test if is_test.any() else None, sites)

    def _split_of(self, file: Path) -> str | None:
        is_inside = file.parent.parent.is_relative_to(Path(self.path).expanduser())
        return SPLITS.get(folded(file.parent.name)) if is_inside else None


def _users_in(file: Path) -> list[tuple[str, np.ndarray, np.ndarray]]:
    try:
        users = json.loads(file.read_bytes())["user_data"].items()
        return [(name, *_arrays_of(name, **data)) for name, data in users if data["y"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is not LEAF's JSON with numbers, or texts of one length, as inputs "
            f"({type(error).__name__}: {str(error)[:200]})."
        ) from None


def _arrays_of(user: str, x: list, y: list, **_: Any) -> tuple[np.ndarray, np.ndarray]:
    """Text, as in Shakespeare, becomes its characters' ASCII codes."""
    labels = np.array(y)
    inputs: np.ndarray
    if all(isinstance(each, str) and not each.endswith((".jpg", ".png")) for each in x):
        inputs = np.array([list(text.encode("ascii")) for text in x], np.uint8)
    else:
        inputs = np.array(x, np.float32).reshape(len(x), *np.shape(x[0]) or (1,))
    if labels.shape != (len(inputs),) or labels.dtype == object or np.isinf(inputs).any():
        raise ValueError(f"user {user} needs finite inputs, and one label for each")
    return inputs, labels
