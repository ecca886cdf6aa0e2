"""What study.published found."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from common.cli.overrides import as_overrides
from study.rendering.findings import Finding, Table

_TOLERANCE = 2.0  # points of accuracy. A cell may also differ by two of its published deviations.


def findings(data: dict[str, Any]) -> list[Finding]:
    """One for each paper."""
    return [_finding(paper, data["accuracy"][title]) for title, paper in data["papers"].items()]


def _finding(paper: dict[str, Any], by_label: Mapping[str, list[float]]) -> Finding:
    rows, missed = [], []
    for cell in paper["cells"]:
        ours, allowed = np.array(by_label[cell["label"]]), max(_TOLERANCE, 2 * cell["deviation"])
        difference = ours.mean() - cell["accuracy"]
        agrees = abs(difference) <= allowed
        if not agrees:
            missed.append(cell["label"])
        rows.append(
            [
                cell["label"],
                "agrees" if agrees else "differs",
                _figure(cell["accuracy"], cell["deviation"]),
                _figure(ours.mean(), ours.std(ddof=1) if len(ours) > 1 else 0),
                f"{difference:+.2f}",
                f"{allowed:.2f}",
            ]
        )
    table = Table(
        "Test accuracy in percent, with the standard deviation over seeds.",
        ["cell", "result", "theirs", "ours", "difference", "allowed"],
        rows,
        left=2,
    )
    verdict = f"{len(rows) - len(missed)} of {len(rows)} cells agree"
    if missed:
        verdict += f" (not {'; '.join(missed)})"
    method = (
        f"A cell agrees within {_TOLERANCE:g} points, or two of the authors' deviations. "
        f"All cells share: python -m {paper['setting']}.main {as_overrides(paper['settings'])}"
    )
    return Finding(
        paper["title"], verdict, [*filter(None, [method, paper["differences"]])], [table]
    )


def _figure(accuracy: float, deviation: float) -> str:
    return f"{accuracy:.2f} ± {deviation:.2f}" if deviation else f"{accuracy:.2f}"
