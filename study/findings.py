"""What a study found, as plain data: printed now, stored, and drawn again by the report."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from common.cli import display
from common.files import plain, write_atomically, write_json
from common.store.results import FORMAT, Damaged
from study.intervals import Estimate

Numbers = list[float | None]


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
    def over_seeds(
        cls, label: str, x: Sequence[Any], values: np.ndarray, dashed: bool = False
    ) -> "Series":
        """From [seeds, points]."""
        estimates = [Estimate.of(column) for column in np.asarray(values, dtype=float).T]
        return cls(
            label, list(x), [e.mean for e in estimates], [e.margin for e in estimates], dashed
        )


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
        return slug_of(self.title)

    def show(self) -> None:
        display.say(f"\n{self.title}", style="bold")
        for table in self.tables:
            display.say(table.caption)
            display.table(table.header, table.rows, table.left)
        for paragraph in self.text:
            display.say(paragraph)
        display.say(f"Verdict: {self.verdict}", style="bold")


@dataclass
class Study:
    kind: str
    findings: list[Finding]
    data: dict[str, Any] = field(default_factory=dict)
    """The numbers behind the findings, unrounded."""
    format: int = FORMAT

    def present(self, out: str) -> None:
        """Print the findings, and store them under the runs that they come from."""
        for finding in self.findings:
            finding.show()
        display.say(f"\nFigures and numbers: {self.store(out, self.data['runs'])}")

    def store(self, out: str, identity: Any) -> Path:
        """With its figures. The same study of the same runs replaces itself."""
        digest = hashlib.sha256(json.dumps(plain(identity), sort_keys=True).encode()).hexdigest()
        folder = Path(out).expanduser() / "studies" / f"{self.kind}-{digest[:12]}"
        for finding in self.findings:
            if finding.panels:
                from study import figures  # matplotlib is slow to import

                for kind, content in figures.files(figures.panels, finding.panels).items():
                    write_atomically(folder / f"{finding.slug}.{kind}", content)
        write_json(folder / f"{self.kind}.json", dataclasses.asdict(self))
        return folder


def read_study(file: Path) -> Study:
    try:
        return pydantic.TypeAdapter(Study).validate_json(file.read_bytes())
    except (OSError, pydantic.ValidationError) as error:
        raise Damaged(f"{file} is damaged ({str(error).splitlines()[0]}).") from error


def slug_of(title: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:60]


def percent(values: np.ndarray) -> str:
    return "-" if np.isnan(mean := np.mean(values)) else f"{mean:.1%}"
