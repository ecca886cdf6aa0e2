"""Reading a whole store: its runs and studies, and the runs as a DataFrame."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.errors import InputError
from common.store.results import Result, read_result
from study.analysis.conditions import settings_of
from study.store.studies import Study, read_study

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("fldl")


@dataclass
class Store:
    results: list[Result]
    studies: list[Study]
    skipped: list[str]
    """What could not be read, and why."""


def read_store(out: str | Path, with_studies: bool = True) -> Store:
    root = Path(out).expanduser()
    store = Store([], [], [])
    for folder in sorted(file.parent for file in root.glob("*/summary.json")):
        try:
            store.results += filter(None, [read_result(folder)])
        except InputError as fault:
            store.skipped.append(str(fault))
    studies = root.glob("studies/*/*.json") if with_studies else ()
    for file in sorted(studies, key=lambda file: file.stat().st_mtime):
        try:
            store.studies.append(read_study(file))
        except InputError as fault:
            store.skipped.append(str(fault))
    for reason in store.skipped:
        log.warning("%s Leaving it out.", reason)
    if not store.results and not store.studies:
        raise InputError(
            f"There are no results in {root}. Set out= to the folder that the runs used."
        )
    return store


def load_results(out: str | Path = "outputs", *, curves: bool = False) -> pd.DataFrame:
    """One row a run, with a column for each setting and summary entry.

    With `curves`, one row for each run, evaluated round and node, with the columns of metrics.csv.
    """
    import pandas as pd

    return pd.DataFrame(rows_of(read_store(out).results, curves))


def rows_of(results: Iterable[Result], curves: bool = False) -> list[dict[str, Any]]:
    rows = []
    for result in results:
        identity = {"run": result.folder.name, **settings_of(result), "status": result.status}
        if curves:
            rows += [identity | row for row in result.rows]
        else:
            summary = {k: v for k, v in result.summary.items() if not isinstance(v, dict | list)}
            summary.pop("traceback", None)
            summary["rounds_run"] = summary.pop("rounds", None)
            rows.append(identity | summary)
    return rows
