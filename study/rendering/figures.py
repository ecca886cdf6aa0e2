"""Drawing panels of lines or bars, heat maps and graphs."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from common.cli.picture import Scale, draw_graph, draw_result_graph, rendered, style
from common.store.results import Result
from study.rendering.findings import Number, Panel, Series, Table
from study.rendering.styles import Style, Styles

COLUMN, PAGE = 3.3, 7.0
"""Widths in inches, of a paper with two columns."""
_NARROWEST_PANEL, _INCHES_A_LETTER = 1.6, 0.062
_MOST_MARKERS = 8


def files(draw: Callable[..., Figure], *arguments: Any, dpi: int = 130) -> dict[str, bytes]:
    with style():
        figure = draw(*arguments)
        return {kind: rendered(figure, kind, dpi) for kind in ("png", "pdf")}


def panels(
    contents: Sequence[Panel], styles: Styles, width: float = PAGE, abreast: int = 1
) -> Figure:
    """With one legend, as a colour means the same in each. Panels of one kind share a y axis.

    So many as are `abreast` stay in one row, if they fit.
    """
    labels = {_identity(it): it.label for panel in contents for it in panel.series}
    looks = styles.for_figure(labels)
    alike = len({(it.x_label, it.y_label) for it in contents}) == 1
    longest = _INCHES_A_LETTER * max(map(len, labels.values())) + 0.5
    legend_columns = _even_columns(len(labels), int(width / longest))
    legend_rows = math.ceil(len(labels) / legend_columns) if any(labels.values()) else 0

    has_bars = any(map(_has_bars, contents))
    fitting = int(width / (3 if has_bars else _NARROWEST_PANEL))
    abreast = abreast if abreast <= fitting else 1
    columns = abreast * _even_columns(math.ceil(len(contents) / abreast), fitting // abreast)
    rows, panel_width = math.ceil(len(contents) / columns), width / columns
    height = min(0.62 * panel_width + 0.7, 2.4) + (0.7 if has_bars else 0)
    figure = Figure(figsize=(width, rows * height + 0.17 * legend_rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).flatten()
    handles: dict[str, Any] = {}
    for number, (axes, panel) in enumerate(zip(grid, contents, strict=False)):
        handles |= (_bars if _has_bars(panel) else _lines)(axes, panel, looks)
        axes.set_title(textwrap.fill(panel.title, int(panel_width / _INCHES_A_LETTER) - 4))
        axes.set_xlabel(panel.x_label)
        axes.set_ylabel("" if alike and number % columns else panel.y_label)
        _scale(axes, panel, panel_width)
    for axes in grid[len(contents) :]:
        axes.remove()
    if alike:  # only now, as each band would rescale all that share the axis
        for number, axes in enumerate(grid[1 : len(contents)], 1):
            axes.sharey(grid[0])
            axes.tick_params(labelleft=number % columns == 0)
        grid[0].autoscale_view(scalex=False)
    if legend_rows:
        # Explicit labels: matplotlib would hide one that starts with an underscore.
        texts = [textwrap.fill(it, int(width / _INCHES_A_LETTER) - 8) for it in labels.values()]
        where: dict[str, Any] = {"loc": "outside upper center", "ncols": legend_columns}
        figure.legend([handles[it] for it in labels], texts, **where)
    return figure


def graphs(titled: Sequence[tuple[str, Result]]) -> Figure:
    columns = _even_columns(len(titled), 3)
    rows = math.ceil(len(titled) / columns)
    figure = Figure(figsize=(3.6 * columns, 3 * rows), layout="constrained")
    for number, (title, result) in enumerate(titled, 1):
        axes = figure.add_subplot(rows, columns, number)
        draw_result_graph(axes, result)
        axes.set_title(textwrap.fill(title, 46))
    return figure


def exposure(audit: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(PAGE, 5.2), layout="constrained")
    axes, names, advice = figure.subplots(), list(audit["names"]), audit["protection"]
    weights = {node["node"]: node["adversary_weight"] for node in audit["nodes"]}
    proposed = [(names.index(advice["node"]), names.index(other)) for other in advice["link_to"]]
    scale = Scale("the adversary's weight", max(*weights.values(), 0.01), "OrRd")
    draw_graph(axes, names, audit["edges"], weights, scale, proposed)
    in_fl = audit["fl_adversary_weight"]
    axes.set_title(f"In FL the adversary's weight is {in_fl:.1%}. Dashed: proposed links.")
    return figure


def heat_map(table: Table, label: str) -> Figure:
    """Of a table of percentages."""
    rows = [", ".join(it for it in row[: table.left] if it != "-") for row in table.rows]
    headings = zip(table.groups or [""] * len(table.header), table.header, strict=True)
    columns = [", ".join(filter(None, each)) for each in headings][table.left :]
    cells = [row[table.left :] for row in table.rows]
    values = [[it.mean if isinstance(it, Number) else math.nan for it in row] for row in cells]
    margins = [_INCHES_A_LETTER * max(map(len, labels)) for labels in (rows, columns)]
    size = 1.6 + max(margins) + 0.42 * len(columns), 0.9 + margins[1] * 0.6 + 0.3 * len(rows)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(values, vmin=0, vmax=100, aspect="auto")
    for (y, x), value in np.ndenumerate(values):
        text = cells[y][x] if math.isnan(value) else f"{value:.0f}"
        ink = "white" if value < 55 else "black"
        axes.text(x, y, text, ha="center", va="center", color=ink, in_layout=False)
    axes.set_xticks(range(len(columns)), columns, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    figure.colorbar(image, label=label)
    return figure


def _even_columns(count: int, most: int) -> int:
    """So that the last row is as full as can be."""
    return math.ceil(count / math.ceil(count / max(1, min(most, 4))))


def _identity(series: Series) -> str:
    return series.identity or series.label


def _has_bars(panel: Panel) -> bool:
    return any(isinstance(x, str) for series in panel.series for x in series.x)


def _ends(series: Series) -> np.ndarray:
    """The means, lows and highs. What was stored as null is NaN again."""
    return np.array([series.mean, series.low, series.high], float)


def _lines(axes: Axes, panel: Panel, looks: Mapping[str, Style]) -> dict[str, Any]:
    handles = {}
    for series in panel.series:
        (mean, low, high), (colour, marker) = _ends(series), looks[_identity(series)]
        every = math.ceil(len(mean) / _MOST_MARKERS) if np.isfinite(mean).all() else 1
        look: dict[str, Any] = {
            "color": colour,
            "marker": marker,
            "markevery": ((len(mean) - 1) % every, every),
        }
        (handles[_identity(series)],) = axes.plot(
            series.x, mean, "--" if series.dashed else "-", **look
        )
        if not panel.log:
            axes.fill_between(series.x, low, high, color=colour, alpha=0.15, linewidth=0)
    return handles


def _bars(axes: Axes, panel: Panel, looks: Mapping[str, Style]) -> dict[str, Any]:
    width, names = 0.8 / len(panel.series), [textwrap.fill(x, 18) for x in panel.series[0].x]
    ticks, handles = np.arange(len(names)), {}
    for number, series in enumerate(panel.series):
        (mean, low, high), places = _ends(series), ticks + width * (number + 0.5) - 0.4
        errors = np.nan_to_num([mean - low, high - mean]).clip(min=0)
        look: dict[str, Any] = {
            "color": looks[_identity(series)].colour,
            "error_kw": {"linewidth": 0.8},
        }
        handles[_identity(series)] = axes.bar(places, mean, width, yerr=errors, **look)
    axes.set_xticks(ticks, names, rotation=35, ha="right", rotation_mode="anchor")
    return handles


def _scale(axes: Axes, panel: Panel, inches: float) -> None:
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    if panel.percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axis, is_log in ((axes.xaxis, panel.log_x), (axes.yaxis, panel.log)):
        if is_log:
            axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set(major_formatter=plain, minor_formatter=NullFormatter())
    if not (panel.log_x or _has_bars(panel)):
        whole = all(float(x).is_integer() for series in panel.series for x in series.x)
        steps = [1, 2, 5, 10]
        axes.xaxis.set_major_locator(MaxNLocator(int(2 + 1.5 * inches), integer=whole, steps=steps))
