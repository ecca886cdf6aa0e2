"""What a study, table or plot shows, before it is printed, typeset or drawn."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from common.cli import display
from common.intervals import Estimate

Numbers = Sequence[float | None]
_ENDS = ("mean", "low", "high")


@dataclass(frozen=True)
class Number:
    """A table's mean with its interval."""

    mean: float
    low: float
    high: float
    decimals: int = 1
    signed: bool = False
    bold: bool = False
    diverged: bool = False

    @property
    def digits(self) -> str:
        return f"{self.mean:{'+' if self.signed else ''}z.{self.decimals}f}"

    @property
    def margins(self) -> list[str]:
        """None, one for both sides, or those above and below where the range cuts one short."""
        if math.isnan(self.low):
            return []
        sides = (self.high - self.mean, self.mean - self.low)
        return list(dict.fromkeys(f"{round(side, 9):z.{self.decimals}f}" for side in sides))

    @property
    def interval(self) -> str:
        form = ("", "\N{PLUS-MINUS SIGN}{}", "+{}/-{}")[len(self.margins)]
        return form.format(*self.margins) + ("\N{DAGGER}" if self.diverged else "")

    def __str__(self) -> str:
        return f"{self.digits} {self.interval}".strip()


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: list[list[Any]]
    """Of text, or of `Number`s."""
    left: int = 1
    """How many columns hold text rather than numbers."""
    groups: list[str] = field(default_factory=list)
    """A heading above each column's, which neighbours may share."""
    numbers: Any = None
    """A DataFrame of the unrounded numbers, if there is one."""

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each group's name, and how many columns it has."""
        return [(name, len(list(members))) for name, members in itertools.groupby(self.groups)]

    def show(self) -> None:
        header = self.header
        if self.groups:
            header = [f"{group}\n{name}" for group, name in zip(self.groups, header, strict=True)]
        rows = [
            [display.Bold(f"*{it}") if isinstance(it, Number) and it.bold else it for it in row]
            for row in self.rows
        ]
        display.say(self.caption.replace("Bold:", "Bold and starred:"))
        for block in self._blocks():
            columns = [*range(self.left), *block]
            shown, *body = ([row[column] for column in columns] for row in (header, *rows))
            display.table(shown, body, self.left)

    def _blocks(self) -> list[list[int]]:
        """A grid that is too wide goes on below: each group, and as much of it as fits."""
        lines = [self.groups, self.header, *self.rows] if self.groups else [self.header, *self.rows]
        widths = [4 + max(len(str(it)) for it in column) for column in zip(*lines, strict=True)]
        room, numeric = display.width() - sum(widths[: self.left]), range(self.left, len(widths))
        if self.numbers is None or sum(widths[self.left :]) <= room:
            return [list(numeric)]
        blocks: list[list[int]] = []
        for column in numeric:
            is_new_group = self.groups and self.groups[column] != self.groups[column - 1]
            if not blocks or is_new_group or sum(widths[it] for it in [*blocks[-1], column]) > room:
                blocks.append([])
            blocks[-1].append(column)
        return blocks


@dataclass
class Series:
    label: str
    x: list[Any]
    mean: Numbers
    low: Numbers
    high: Numbers
    dashed: bool = False
    identity: str = ""
    """What its colour and marker go by, if not the label."""

    @classmethod
    def of(cls, label: str, points: Mapping[Any, Estimate], dashed: bool = False) -> Self:
        mean, low, high = ([getattr(it, end) for it in points.values()] for end in _ENDS)
        return cls(label, list(points), mean, low, high, dashed)

    @classmethod
    def over_seeds(
        cls, label: str, points: Mapping[Any, np.ndarray], dashed: bool = False, metric: str = ""
    ) -> Self:
        """From each x's values by seed. They are scores if there is a metric."""
        estimates = {
            x: Estimate.of_score(values, metric) if metric else Estimate.of(values, least=0)
            for x, values in points.items()
        }
        return cls.of(label, estimates, dashed)


@dataclass
class Panel:
    """Lines with bands, or bars where x is text."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    percent: bool = True
    log: bool = False
    log_x: bool = False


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
            table.show()
        for paragraph in self.text:
            display.say(paragraph)
        display.say(f"Verdict: {self.verdict}", style="bold")


def about_intervals(seeds: int, varied: Sequence[str]) -> str:
    return (
        f"Brackets are paired 95% t-intervals over {seeds} seeds, which vary {', '.join(varied)}. "
        "Those of a mean score include the test sample's uncertainty."
    )


def percent(values: np.ndarray) -> str:
    return "-" if np.isnan(values.mean()) else f"{values.mean():.1%}"
