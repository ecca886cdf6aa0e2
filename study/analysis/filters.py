"""Which stored values a filter means."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from common.errors import InputError, listing
from study.analysis.conditions import single_valued, sortable
from study.analysis.run_frame import ABSENT


def alternatives(stored: pd.Series, wanted: Any) -> Sequence[Any]:
    """A flat list is one value where the setting itself is a list."""
    if not isinstance(wanted, list | tuple | range):
        return [wanted]
    holds_lists = any(str(it).startswith("[") for it in stored.unique())
    is_flat = isinstance(wanted, list) and not any(isinstance(it, list) for it in wanted)
    return [wanted] if holds_lists and is_flat else wanted


def matching(store: pd.DataFrame, key: str, wanted: Any) -> pd.Series:
    if key == "adversary.fraction" and isinstance(wanted, int | float):  # to the nearest node
        nodes = store["result"].map(lambda result: len(result.run["names"]))
        found = store["adversary.count"] == (wanted * nodes + 0.5) // 1
    else:
        found = store[key].isin([it for it in store[key].unique() if is_called(it, wanted)])
    if not found.any():
        stored = sorted((it for it in store[key].unique() if it != ABSENT), key=sortable)
        raise InputError(f"No stored run has {key}={wanted}. There are: {listing(stored)}.")
    return found


def is_called(stored: Any, wanted: Any) -> bool:
    """A plug-in also goes by its own name, and a list of stages by their names."""
    wanted = "null" if wanted is None else single_valued(wanted)
    if not isinstance(stored, str):
        return stored == wanted
    names = [stored, short_name(stored)]
    if stored.startswith("["):
        stages = [stage.split(" ")[0] for stage in stored[1:-1].split(", ")]
        names += [", ".join(stages) or "none", f"[{', '.join(stages)}]"]
    return str(wanted) in names


def short_name(value: str) -> str:
    """That of a plug-in, without its file."""
    name = value.rpartition(":")[2]
    return name if name.isidentifier() else value
