"""Stored runs as curves for a paper: over a numeric setting, or over rounds, bytes or seconds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from matplotlib.figure import Figure
from pydantic import Field

from common.cli import display
from common.cli.fonts import cover_text_in
from common.cli.picture import style
from common.cli.query import query_entry_point
from common.errors import InputError, listing
from study.analysis.curves import Curves
from study.analysis.run_frame import PLACE
from study.rendering import export, figures
from study.rendering.names import Names
from study.rendering.plots import panels_of
from study.rendering.styles import Styles
from study.rendering.tables import caveats, seeds_in
from study.store.query import Keys, Query

_WIDTHS: dict[Any, float] = {"column": figures.COLUMN, "page": figures.PAGE}
_MOST_LINES, _MOST_PANELS = 40, 36
_PRINT_DPI = 300


class Options(Query):
    x: str = "rounds"
    """A numeric setting, or rounds, bytes or seconds."""
    lines: Keys = ("aggregator",)
    """One setting, or several with commas, or null for one line."""
    panels: Keys = ()
    """The same. FL and each topology have their own panels anyway, unless they are lines."""
    width: Literal["column", "page"] | Annotated[float, Field(ge=1.5, le=30)] = "column"
    """Of a paper with two columns, or in inches."""


def plot(
    out: str | Path = "outputs",
    *,
    x: str = "rounds",
    lines: str | Sequence[str] | None = "aggregator",
    panels: str | Sequence[str] | None = None,
    value: str = "score",
    names: Mapping[str, str] | None = None,
    width: str | float = "column",
    **filters: Any,
) -> tuple[Figure, pd.DataFrame]:
    """The figure, and one row for each of its points."""
    axes = {"x": x, "lines": lines, "panels": panels, "width": width}
    options = Options.parse({"out": out, "value": value, "names": names} | axes)
    figure, points, _ = _plot(options, filters)
    return figure, points


def _plot(options: Options, filters: Mapping[str, Any]) -> tuple[Figure, pd.DataFrame, str]:
    """With a caption."""
    selection = options.selection(filters)
    curves = Curves(selection, options.x, options.lines, options.panels, options.value)
    names, styles = Names.of(options.names, selection), Styles.of(options.out)
    points = curves.points()
    contents = panels_of(curves, points, names)
    lines = len({series.identity for panel in contents for series in panel.series})
    if lines > _MOST_LINES or len(contents) > _MOST_PANELS:
        raise InputError(
            f"That makes {lines} lines in {len(contents)} panels, and a figure holds "
            f"{_MOST_LINES} in {_MOST_PANELS}. Add a filter."
        )
    inches = _WIDTHS.get(options.width) or float(options.width)
    places = points[PLACE].nunique() if PLACE in curves.panels else 1
    with style():
        figure = figures.panels(contents, styles, inches, abreast=places)
    styles.save(options.out)
    points = names.applied_to(points, [*curves.panels, *curves.lines])
    return cover_text_in(figure), points, _caption(curves, points)


def _caption(curves: Curves, points: pd.DataFrame) -> str:
    conditions, value, method = curves.conditions.values(), curves.value, seeds_in(points)
    if value.entry == "score_mean" and points["low"].notna().any() and not curves.over_time:
        method += " and the test sample"
    when = "The {} on the evaluation sample" if curves.over_time else "Final {}"
    sentences = [f"{when.format(value.label)}, {method}."]
    sentences += caveats(curves.selection, curves.keys, conditions)
    if diverged := sum(condition.scored.diverged for condition in conditions):
        sentences.append(f"{diverged} runs diverged, and score chance.")
    if missing := points["mean"].isna().sum():
        sentences.append(f"{missing} points are missing or not applicable.")
    if curves.over_time and (unscored := sum(not it.scored.results for it in conditions)):
        sentences.append(f"{unscored} lines are left out, as not applicable or failed.")
    if unplaced := curves.without_a_place():
        sentences.append(f"Left out, as no numbers: {curves.x}={listing(unplaced)}.")
    return " ".join(sentences)


def main(options: Options, filters: Mapping[str, Any]) -> None:
    figure, points, caption = _plot(options, filters)
    files = figures.files(lambda: figure, dpi=_PRINT_DPI)
    files["csv"] = export.frame_as_csv(points).encode()
    asked = options.model_dump(include={"x", "lines", "panels"}) | dict(filters)
    display.say(caption)
    display.say(f"Written: {listing(options.write('figures', asked, files))}")


if __name__ == "__main__":
    query_entry_point(main, __doc__, Options)
