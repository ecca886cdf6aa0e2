"""Runs as the rows of a DataFrame, under the keys of the command line."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from common.errors import InputError, unknown
from common.store.results import Result
from study.analysis.conditions import settings_of

ABSENT = ""
"""The value of a setting that a run does not have, such as the topology in FL."""
PLACE = "place"
"""FL, or DL and its topology."""
ATTACKERS = ("adversary.count", "adversary.fraction")
NOT_SETTINGS = ("result", "condition", "status")


def frame_of(results: Iterable[Result]) -> pd.DataFrame:
    """With each run's `result` and `status`, and a `condition` number that its seeds share."""
    rows = []
    numbers: dict[frozenset, int] = {}
    for result in results:
        settings = {key: "null" if it is None else it for key, it in settings_of(result).items()}
        identity = frozenset(item for item in settings.items() if item[0] != "seed")
        number = numbers.setdefault(identity, len(numbers))
        own = {"result": result, "condition": number, "status": result.status}
        rows.append(_implied(result) | settings | own)
    if not rows:
        raise InputError("The store holds studies, but no runs.")
    return pd.DataFrame(rows, dtype=object).fillna(ABSENT)


def _implied(result: Result) -> dict[str, Any]:
    """The keys of the command line that a run's identity leaves unsaid."""
    settings, names = result.settings, result.run["names"]
    seats = settings["adversary"]["nodes"]
    count = seats if isinstance(seats, int) else len(seats)
    implied: dict[str, Any] = {"adversary.count": count, "adversary.fraction": count / len(names)}
    if count:
        implied["adversary.seats"] = "last" if seats == names[-count:] else "named"
    if settings["attack"]["name"] != "none":
        implied["adversary.server"] = False
    if settings["setting"] == "dl":
        return implied | {PLACE: f"DL {settings['topology']['name']}"}
    strategy = settings.get("strategy", {"name": "shared"})["name"]
    return implied | {PLACE: "FL", "strategy": "shared", "aggregator": f"Flower's {strategy}"}


def require_key(store: pd.DataFrame, key: str) -> None:
    known = [it for it in store.columns if it not in NOT_SETTINGS]
    if key not in known:
        raise unknown("setting", key, known)
