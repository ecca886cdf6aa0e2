"""The table that ends a sweep: one row for all the seeds of a cell."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from common.cli import display
from common.config import as_typed
from common.intervals import Estimate
from common.store.results import SCORED, Result


def show(results: Sequence[Result], given: Sequence[Mapping[str, Any]]) -> None:
    cells = [as_typed(values) for values in given]
    named = dict.fromkeys(key for cell in cells for key in cell if key != "seed")
    keys = [key for key in named if any(cell.get(key) != cells[0].get(key) for cell in cells)]
    groups: dict[tuple[str, ...], dict[str, Result]] = defaultdict(dict)
    for cell, result in zip(cells, results, strict=True):
        groups[tuple(str(cell.get(key, "")) for key in keys)][result.folder.name] = result

    over_seeds = any(len(runs) > 1 for runs in groups.values())
    rows = []
    for values, by_folder in groups.items():
        runs = list(by_folder.values())
        which = str(len(runs)) if over_seeds else runs[0].folder.name[-12:]
        rows.append([*values, which, _status(runs), *_scores(runs)])
    header = [*keys, "seeds" if over_seeds else "folder ends in", "status"]
    display.table([*header, "mean, %", "worst node", "constant"], rows, left=len(header))
    if over_seeds:
        display.say("Brackets are 95% intervals over the seeds and the test sample.")
    reasons = [result.summary["reason"] for result in results if result.status == "not_applicable"]
    for reason in dict.fromkeys(reasons):
        display.say(f"not_applicable: {reason}")


def _status(runs: list[Result]) -> str:
    counts = Counter(run.status for run in runs)
    status = ", ".join(f"{n} {it}" if len(counts) > 1 else it for it, n in counts.items())
    scored = [run for run in runs if run.status in SCORED]
    futility = display.futility_of(scored) if scored else ""
    flags = {
        "(reused)": all(run.reused for run in runs),
        "(oracle)": runs[0].summary.get("oracle"),
        f"({futility} than a constant)": futility,
    }
    return " ".join([status, *(flag for flag, is_set in flags.items() if is_set)])


def _scores(runs: list[Result]) -> list[str]:
    scored = [run for run in runs if run.status in SCORED]
    if not scored:
        return ["-"] * 3
    mean = Estimate.of_score([run.sample for run in scored], scored[0].metric)
    worst, constant = (
        100 * statistics.fmean(run.summary[key] for run in scored)
        for key in ("score_worst", "score_baseline")
    )
    return [mean.percent, f"{worst:.1f}", f"{constant:.1f}"]
