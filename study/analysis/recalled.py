"""As much of a run as a study keeps, so that it shows even if the run's folder is gone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from common.store.results import Result


def stored_form(result: Result, columns: Sequence[str], by_node: bool) -> dict[str, Any]:
    lists = ["fold_offsets", *(["score_by_node"] if by_node else [])]
    summary = result.summary.items()
    return {
        "run": result.folder.name,
        "settings": {key: result.settings[key] for key in ("seed", "attack", "metric")},
        "summary": {k: v for k, v in summary if k in lists or not isinstance(v, dict | list)},
        "curve": _curve_of(result, columns, by_node) if columns else [],
    }


@dataclass
class Recalled(Result):
    kept_curve: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        run = {"settings": stored["settings"]}
        return cls(Path(stored["run"]), stored["summary"], run, kept_curve=stored["curve"])

    @property
    def curve(self) -> list[dict[str, Any]]:
        return self.kept_curve


def _curve_of(result: Result, columns: Sequence[str], by_node: bool) -> list[dict[str, Any]]:
    if by_node:
        return [{key: row.get(key) for key in ("round", "node", *columns)} for row in result.curve]
    (column,) = columns
    return [{"round": it["rounds"], column: it["value"]} for it in result.points(column)]
