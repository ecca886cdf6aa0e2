"""What a study found, as plain data: printed now, stored, and drawn again by the report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from common.cli import display
from study.analysis.intervals import Estimate

Numbers = Sequence[float | None]


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    left: int = 1
    """How many columns hold text rather than numbers."""


@dataclass
class Series:
    label: str
    x: list[Any]
    mean: Numbers
    margin: Numbers
    dashed: bool = False

    @classmethod
    def over_seeds(cls, label: str, points: Mapping[Any, np.ndarray], dashed: bool = False) -> Self:
        """From each x's values by seed."""
        estimates = [Estimate.of(values) for values in points.values()]
        means, margins = [e.mean for e in estimates], [e.margin for e in estimates]
        return cls(label, list(points), means, margins, dashed)


@dataclass
class Panel:
    """Lines with bands, or bars where x is text."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    percent: bool = True
    log: bool = False


@dataclass
class Finding:
    title: str
    verdict: str = ""
    text: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)

    @property
    def slug(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.title.lower()).strip("-")[:60]

    def show(self) -> None:
        display.say(f"\n{self.title}", style="bold")
        for table in self.tables:
            display.say(table.caption)
            display.table(table.header, table.rows, table.left)
        for paragraph in self.text:
            display.say(paragraph)
        display.say(f"Verdict: {self.verdict}", style="bold")


def percent(values: np.ndarray) -> str:
    return "-" if np.isnan(values.mean()) else f"{values.mean():.1%}"
