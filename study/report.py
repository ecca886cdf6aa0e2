"""One HTML page, with its figures and tables as files, from stored results alone."""

import base64
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from common.cli import display
from common.cli.command import Command
from common.cli.entry import entry_point
from common.config import Count, Section, flatten
from common.data.delimited import csv_text, table_of
from common.files import write_atomically
from common.store.results import SCORED, Result
from study.analysis.conditions import Condition, conditions_of
from study.analysis.runs import CATALOGS
from study.rendering import export, figures, overview
from study.rendering.experiments import experiments
from study.rendering.findings import Finding, Table
from study.rendering.leaderboard import leaderboards
from study.rendering.styles import Styles
from study.store.results import Store, read_store, rows_of

_GENERATED = "generated.txt"
_PANELS_A_FIGURE, _MOST_ROWS_IN_A_MAP = 6, 40


class Options(Section):
    most_panels: Count = 18
    """The most experiments, and panels of curves. There are a third as many graphs."""


@dataclass
class Part:
    """A section of the page."""

    finding: Finding
    drawings: list[Callable[[], Figure]] = field(default_factory=list)
    number: int = 0
    images: list[str] = field(default_factory=list)

    def render(self, styles: Styles) -> dict[str, str | bytes]:
        """Its figures and tables as files. Keeps the PNGs for the page."""
        files: dict[str, str | bytes] = {}
        stem = f"{self.number:02}-{self.finding.slug}"
        self.drawings += [
            partial(figures.panels, it, styles) for it in _in_figures(self.finding.panels)
        ]
        for index, draw in enumerate(self.drawings, 1):
            drawn = figures.files(draw)
            files |= {f"figures/{stem}-{index}.{kind}": image for kind, image in drawn.items()}
            self.images.append(base64.b64encode(drawn["png"]).decode())
        for index, table in enumerate(self.finding.tables, 1):
            files[f"tables/{stem}-{index}.tex"] = export.latex(table)
            files[f"tables/{stem}-{index}.csv"] = export.as_csv(table)
        return files


def report(out: str | Path = "outputs", most_panels: int = 18) -> Path:
    """Writes `report/` in the store, and returns the page's path."""
    store, styles = read_store(out), Styles.of(out)
    files: dict[str, str | bytes] = {"tables/runs.csv": csv_text(table_of(rows_of(store.results)))}
    parts = list(_parts(store, most_panels))
    for number, part in enumerate(parts, 1):
        part.number = number
        files |= part.render(styles)
    template = Path(__file__).parent / "rendering" / "report.html.jinja"
    page = jinja2.Template(template.read_text(encoding="utf-8"), autoescape=True)
    files["index.html"] = page.render(parts=parts, runs=len(store.results))
    return _replace_files(Path(out).expanduser() / "report", files) / "index.html"


def _parts(store: Store, most: int) -> Iterator[Part]:
    stressed = [study.data for study in store.studies if study.kind == "stress"]
    yield from map(Part, leaderboards(stressed))
    for study in sorted(store.studies, key=lambda study: study.kind == "stress"):
        pictures = [partial(figures.exposure, study.data)] if study.kind == "audit" else []
        yield from (Part(finding, list(pictures)) for finding in study.findings)

    conditions = conditions_of(store.results)
    # Runs on validation data are trials, by which options and attacks were chosen.
    final = [it for it in conditions if it.settings["eval.split"] == "test"] or conditions
    if pairs := overview.pairs(final):
        yield Part(pairs)
    yield from _experiments(final, most)
    if examples := overview.examples(final):
        shown = examples[: math.ceil(most / 3)]  # each has a colour bar, and is slow to draw
        drawings = [partial(figures.graphs, some) for some in _in_figures(shown)]
        text = [_cut_to(len(shown), "graphs")] if len(examples) > len(shown) else []
        yield Part(Finding("Each node's score", text=text), list(drawings))
    if final:
        trials = len(conditions) - len(final)
        text = [f"{trials} trials on validation data are only in runs.csv."] if trials else []
        yield Part(Finding("All runs", text=text, tables=[overview.runs_table(final)]))
    if problems := _problems(store):
        table = Table("", ["run", "reason"], problems, left=2)
        yield Part(Finding("Runs without a score", tables=[table]))
    if conditions:
        tables = [_shared_settings(conditions), _versions(store.results)]
        yield Part(Finding("Settings and versions", tables=tables))


def _experiments(conditions: list[Condition], most: int) -> Iterator[Part]:
    """A table each. The largest also get heat maps and curves."""
    panels_left = most
    for number, experiment in enumerate(experiments(conditions)):
        if number == most:
            yield Part(Finding("Further experiments", text=[_cut_to(most, "experiments")]))
            return
        part = Part(experiment.finding())
        (table,) = part.finding.tables
        is_a_map = len(table.rows) > 1 and len(table.header) > table.left + 1
        if is_a_map and number < most / _PANELS_A_FIGURE and len(table.rows) <= _MOST_ROWS_IN_A_MAP:
            part.drawings.append(partial(figures.heat_map, table, f"{experiment.metric} (%)"))
        panels = experiment.curves(panels_left + 1)
        if len(panels) > panels_left:
            part.finding.text.append(_cut_to(most, "panels of curves"))
        part.finding.panels = panels[:panels_left]
        panels_left -= len(part.finding.panels)
        yield part


def _cut_to(most: int, things: str) -> str:
    return f"The report has only {most} {things}. Raise most_panels for the rest."


def _in_figures(panels: list[Any]) -> list[list[Any]]:
    return [panels[at : at + _PANELS_A_FIGURE] for at in range(0, len(panels), _PANELS_A_FIGURE)]


def _problems(store: Store) -> list[list[str]]:
    unscored = [
        [r.folder.name, f"{r.status}: {r.summary['reason']}"]
        for r in store.results
        if r.status not in SCORED
    ]
    return [["damaged", fault] for fault in store.skipped] + unscored


def _shared_settings(conditions: list[Condition]) -> Table:
    values: dict[str, dict[str, None]] = {}
    for condition in conditions:
        for key, value in condition.settings.items():
            values.setdefault(key, {})[str(value)] = None
    rows = [[key, "; ".join(seen)] for key, seen in values.items()]
    return Table("Every value that a setting takes.", ["key", "values"], rows, left=2)


def _versions(results: list[Result]) -> Table:
    found = (flatten(result.run["versions"] | (result.run["hardware"] or {})) for result in results)
    pairs = {(k, str(v)) for each in found for k, v in each.items() if v is not None}
    rows = [list(pair) for pair in sorted(pairs)]
    return Table("What ran them.", ["software or hardware", "version"], rows, left=2)


def _replace_files(folder: Path, files: dict[str, str | bytes]) -> Path:
    """Removes what the last report wrote and this one does not, and nothing else."""
    manifest = folder / _GENERATED
    previous = set(manifest.read_text().split()) if manifest.exists() else set()
    for file in folder.glob("*/*"):
        if file.relative_to(folder).as_posix() in previous - files.keys():
            file.unlink()
    for name, content in {**files, _GENERATED: "\n".join(files)}.items():
        write_atomically(folder / name, content)
    return folder


def main(command: Command) -> None:
    display.say(f"Report: {report(command.config.out, command.options.most_panels)}")


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
