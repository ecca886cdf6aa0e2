"""A run's folder: how a result is written, found again and read."""

import csv
import importlib.metadata
import itertools
import json
import platform
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import yaml

from common.data.delimited import csv_text, from_text, table_of
from common.errors import InputError
from common.files import escaped, json_text, plain, write_atomically, write_json
from common.inputs import digest_of
from common.learning.evaluation import FOLDS

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
DESCRIPTION = "models/description.json"
CURVE_END = "curve_end.csv"
SCORED = ("finished", "diverged")
_LONGEST_NAME = 230  # file systems allow 255 bytes
_LIBRARIES = ("fldl-bench", "torch", "torchvision", "flwr", "hydra-core", "numpy", "networkx")


class Damaged(InputError):
    """A result folder cannot be trusted."""


@dataclass
class Result:
    folder: Path
    summary: dict[str, Any]
    run: dict[str, Any]
    """The settings that identify the run, its graph, and the versions and hardware that ran it."""
    reused: bool = False

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.run["settings"]

    @property
    def metric(self) -> str:
        return self.settings.get("metric", "accuracy")

    @property
    def sample(self) -> np.ndarray:
        """The mean score on each fold of the test data, for an interval that counts the sample."""
        offsets = np.array(self.summary.get("fold_offsets", np.zeros(FOLDS)))
        score = self.summary.get("score_mean", np.nan)
        return score + offsets - offsets.mean()  # they are rounded

    @property
    def rows(self) -> list[dict[str, Any]]:
        """metrics.csv, with node names as text."""
        return self._rows_in("metrics.csv") if self.status in SCORED else []

    @property
    def curve(self) -> list[dict[str, Any]]:
        """Those rows, but all on the same examples: the last round's too are on the sample."""
        if CURVE_END not in self.summary.get("checksums", ()):
            return self.rows
        require_whole(self, [CURVE_END])
        end = self._rows_in(CURVE_END)
        return self.rows[: -len(end)] + end

    def points(
        self, column: str, over_nodes: Callable = np.mean, nodes: Container[str] | None = None
    ) -> list[dict[str, float]]:
        """For each round of the curve, the time so far and one `value` of all or those nodes."""
        points = []
        for round, group in itertools.groupby(self.curve, lambda row: row["round"]):
            rows = [row for row in group if nodes is None or row["node"] in nodes]
            value = float(over_nodes(np.array([row.get(column) for row in rows], float)))
            so_far = {key: rows[0].get(key, np.nan) for key in ("bytes", "seconds")}
            points.append({"rounds": round, **so_far, "value": value})
        return points

    def _rows_in(self, name: str) -> list[dict[str, Any]]:
        kinds: dict[str, Any] = {"round": int, "node": from_text}
        with (self.folder / name).open(encoding="utf-8", newline="") as file:
            lines = csv.reader(file)
            keys = next(lines)
            readers = [kinds.get(key, float) for key in keys]
            rows = [
                {
                    key: read(cell or "nan")
                    for key, read, cell in zip(keys, readers, line, strict=True)
                }
                for line in lines
            ]
        return [row if "score" in row else row | {"score": row["accuracy"]} for row in rows]

    @cached_property
    def metrics(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows)


def read_result(folder: Path) -> Result | None:
    """None for a run that has not ended."""
    if not (folder / "summary.json").exists():
        return None
    try:
        summary, run = (
            json.loads((folder / name).read_bytes()) for name in ("summary.json", "run.json")
        )
        if summary["format"] > FORMAT:
            raise InputError(f"{folder} was written by a newer fldl-bench. Upgrade to read it.")
        result = Result(folder, _with_scores(summary), run, reused=True)
        if result.settings["setting"] != summary["setting"]:
            raise ValueError("run.json belongs to another run")
        if result.status in SCORED and summary["metrics_checksum"] != digest_of(
            [(folder / "metrics.csv").read_bytes()]
        ):
            raise ValueError("metrics.csv has changed")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{folder} is damaged ({type(error).__name__}: {error}).") from error
    return result


def _with_scores(summary: dict[str, Any]) -> dict[str, Any]:
    """Results of 0.1.0 were all judged by accuracy, and have no baseline."""
    if "metric" in summary or summary["status"] not in SCORED:
        return summary
    scores = {
        k.replace("accuracy", "score"): v for k, v in summary.items() if k.startswith("accuracy")
    }
    return summary | scores | {"metric": "accuracy", "score_baseline": None}


def require_whole(result: Result, names: Iterable[str]) -> None:
    """Those of its other files must be as they were written."""
    for name in names:
        file, checksum = result.folder / name, result.summary["checksums"].get(name)
        if not file.is_file() or digest_of([file.read_bytes()]) != checksum:
            raise Damaged(f"{result.folder} is damaged ({name} has changed).")


def model_file(node: str) -> str:
    name = quote(node, safe="")
    if len(name) > _LONGEST_NAME:
        name = f"{name[:100]}-{digest_of([node])}"
    return f"models/node-{name}.safetensors"


def write_result(
    folder: Path,
    summary: dict[str, Any],
    config: dict[str, Any],
    run: dict[str, Any],
    rows: Sequence[dict[str, Any]] = (),
    further_files: Iterable[tuple[str, bytes]] = (),
) -> Result:
    """summary.json comes last: a folder without one holds no result."""
    # The edges can be millions, too many for `plain` and for a line each.
    edges = None if run["edges"] is None else run["edges"].tolist()
    run = plain(run | {"edges": None, "versions": _versions()})
    run_text = json_text(run).replace('\n "edges": null', f'\n "edges": {json.dumps(edges)}')
    summary = {"format": FORMAT, "setting": run["settings"]["setting"], **summary, "checksums": {}}
    if rows:
        table = csv_text(table_of(rows))
        write_atomically(folder / "metrics.csv", table)
        summary["metrics_checksum"] = digest_of([table])
    texts = {
        "config.yaml": yaml.safe_dump(
            escaped(config), allow_unicode=True, sort_keys=False
        ).encode(),
        "run.json": run_text.encode(),
    }
    for name, content in itertools.chain(texts.items(), further_files):
        write_atomically(folder / name, content)
        summary["checksums"][name] = digest_of([content])
    write_json(folder / "summary.json", summary)
    return Result(folder, plain(summary), run | {"edges": edges})


@cache
def _versions() -> dict[str, str]:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {"python": platform.python_version()} | {it.name: it.version for it in found if it}
