"""One HTML page, with its figures and tables as files, from stored results alone."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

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
from study.rendering.findings import Finding, Table
from study.rendering.heat_maps import heat_maps
from study.rendering.leaderboard import leaderboards
from study.store.results import Store, read_store, rows_of

_GENERATED = "generated.txt"


class Options(Section):
    most_panels: Count = 18
    """The most curve panels, graphs and heat maps to draw, of each. Tables hold all runs."""


@dataclass
class Part:
    """A section of the page."""

    finding: Finding
    drawings: list[tuple[Callable[..., Any], Any]] = field(default_factory=list)
    images: list[str] = field(default_factory=list)

    def render(self, stem: str) -> dict[str, str | bytes]:
        """Its figures and tables as files. Keeps the PNGs for the page."""
        files: dict[str, str | bytes] = {}
        own = [(figures.panels, self.finding.panels)] if self.finding.panels else []
        for index, (draw, content) in enumerate([*self.drawings, *own], 1):
            drawn = figures.files(draw, content)
            files |= {f"figures/{stem}-{index}.{kind}": image for kind, image in drawn.items()}
            self.images.append(base64.b64encode(drawn["png"]).decode())
        for index, table in enumerate(self.finding.tables, 1):
            files[f"tables/{stem}-{index}.tex"] = export.latex(table)
            files[f"tables/{stem}-{index}.csv"] = export.as_csv(table)
        return files


def report(out: str | Path = "outputs", most_panels: int = 18) -> Path:
    """Writes `report/` in the store, and returns the page's path."""
    store = read_store(out)
    files: dict[str, str | bytes] = {"tables/runs.csv": csv_text(table_of(rows_of(store.results)))}
    parts = list(_parts(store, most_panels))
    for number, part in enumerate(parts, 1):
        files |= part.render(f"{number:02}-{part.finding.slug}")
    template = Path(__file__).parent / "rendering" / "report.html.jinja"
    page = jinja2.Template(template.read_text(encoding="utf-8"), autoescape=True)
    files["index.html"] = page.render(parts=parts, runs=len(store.results))
    return _replace_files(Path(out).expanduser() / "report", files) / "index.html"


def _parts(store: Store, most: int) -> Iterator[Part]:
    stressed = [study.data for study in store.studies if study.kind == "stress"]
    yield from map(Part, leaderboards(stressed))
    for study in sorted(store.studies, key=lambda study: study.kind == "stress"):
        pictures = [(figures.exposure, study.data)] if study.kind == "audit" else []
        yield from (Part(finding, pictures) for finding in study.findings)

    conditions = conditions_of(store.results)
    # A search's trials are short and scored on validation data. They are no results of their own.
    final = [c for c in conditions if not (stressed and c.settings["eval.split"] == "validation")]
    if pairs := overview.pairs(final):
        yield Part(pairs)
    yield from _galleries(final, most)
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


def _galleries(conditions: list[Condition], most: int) -> Iterator[Part]:
    galleries: list[tuple[str, Callable[..., Any], list[Any]]] = [
        ("Curves, with 95% bands over seeds", figures.panels, overview.curves(conditions)),
        ("Heat maps", figures.heat_map, heat_maps(conditions)),
        ("Each node's score", figures.graphs, overview.examples(conditions)),
    ]
    for title, draw, items in galleries:
        shown = items[:most] if draw is figures.heat_map else overview.in_sixes(items[:most])
        cut = f"The first {most} of {len(items)}. Raise most_panels for the rest."
        if items:
            finding = Finding(title, text=[cut] if len(items) > most else [])
            yield Part(finding, [(draw, content) for content in shown])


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
