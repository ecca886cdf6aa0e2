"""Reading a whole store: its runs and studies, and the runs as a DataFrame."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.config import flatten
from common.errors import InputError
from common.store.results import Damaged, Result, read_result
from study.findings import Study, read_study

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("fldl")


@dataclass
class Store:
    results: list[Result]
    studies: list[Study]
    skipped: list[str]
    """What could not be read, and why."""


def read_store(out: str | Path) -> Store:
    root = Path(out).expanduser()
    store = Store([], [], [])
    for folder in sorted(file.parent for file in root.glob("*/summary.json")):
        try:
            store.results += filter(None, [read_result(folder)])
        except InputError as fault:
            store.skipped.append(str(fault))
    for file in sorted(root.glob("studies/*/*.json"), key=lambda file: file.stat().st_mtime):
        try:
            store.studies.append(read_study(file))
        except Damaged as fault:
            store.skipped.append(str(fault))
    for reason in store.skipped:
        log.warning("%s Leaving it out.", reason)
    if not store.results and not store.studies:
        raise InputError(
            f"There are no results in {root}. Set out= to the folder that the runs used."
        )
    return store


def load_results(out: str | Path = "outputs", *, curves: bool = False) -> "pd.DataFrame":
    """One row a run, with a column for each setting and summary entry.

    With `curves`, one row for each run, evaluated round and node, with the columns of metrics.csv.
    """
    import pandas as pd

    return pd.DataFrame(rows_of(read_store(out).results, curves))


def rows_of(results: Iterable[Result], curves: bool = False) -> list[dict[str, Any]]:
    rows = []
    for result in results:
        identity = {"run": result.folder.name, **settings_of(result), "status": result.status}
        outcome = {
            k: v
            for k, v in result.summary.items()
            if not isinstance(v, dict) and k not in ("rounds", "traceback")
        }
        outcome["rounds_run"] = result.summary.get("rounds")
        rows += [identity | row for row in result.rows] if curves else [identity | outcome]
    return rows


def settings_of(result: Result) -> dict[str, Any]:
    """Under the command line's keys, each with one plain value."""
    return {
        key.removesuffix(".name"): _single_valued(value)
        for key, value in flatten(result.settings).items()
    }


def _single_valued(value: Any) -> Any:
    if isinstance(value, list):
        return "[" + ", ".join(map(str, map(_single_valued, value))) + "]"
    if isinstance(value, dict):
        return " ".join(
            str(item) if key == "name" else f"{key}={item}" for key, item in value.items()
        )
    return value
