"""The studies' figures."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from common.cli.picture import Scale, draw_graph, draw_result_graph, rendered, style
from common.store.results import Result
from study.rendering.findings import Panel, Series
from study.rendering.heat_maps import HeatMap

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"]
_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.98), "ncols": 4}


def files(draw: Callable[..., Figure], *arguments: Any) -> dict[str, bytes]:
    with style():
        figure = draw(*arguments)
        return {kind: rendered(figure, kind) for kind in ("png", "pdf")}


def panels(contents: Sequence[Panel]) -> Figure:
    figure, cells = _grid(len(contents), 3.5)
    for axes, panel in zip(cells, contents, strict=True):
        bars = any(isinstance(x, str) for series in panel.series for x in series.x)
        handles = _bars(axes, panel) if bars else _lines(axes, panel)
        axes.set(title=textwrap.fill(panel.title, 46), xlabel=panel.x_label, ylabel=panel.y_label)
        if panel.percent:
            means = np.array([mean for series in panel.series for mean in series.mean], float)
            axes.set_ylim(np.nanmin(means, initial=0), 1)  # R^2 can be negative
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if panel.log:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        if len(panel.series) > 1:
            # Explicit labels: matplotlib would hide one that starts with an underscore.
            labels = [textwrap.fill(series.label, 48) for series in panel.series]
            axes.legend(handles, labels, fontsize=8, **(_ABOVE if bars else {}))
            if bars:
                axes.set_title(axes.get_title(), pad=20)
    return figure


def graphs(titled: Sequence[tuple[str, Result]]) -> Figure:
    figure, cells = _grid(len(titled), 3.6)
    for axes, (title, result) in zip(cells, titled, strict=True):
        draw_result_graph(axes, result)
        axes.set_title(textwrap.fill(title, 46))
    return figure


def exposure(audit: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes, names, advice = figure.subplots(), list(audit["names"]), audit["protection"]
    weights = {node["node"]: node["adversary_weight"] for node in audit["nodes"]}
    proposed = [(names.index(advice["node"]), names.index(other)) for other in advice["link_to"]]
    scale = Scale("the adversary's weight", max(*weights.values(), 0.01), "OrRd")
    draw_graph(axes, names, audit["edges"], weights, scale, proposed)
    in_fl = audit["fl_adversary_weight"]
    axes.set_title(f"In FL the adversary's weight is {in_fl:.1%}. Dashed: proposed links.")
    return figure


def heat_map(content: HeatMap) -> Figure:
    rows, columns, cells = content.rows, content.columns, content.cells
    margins = [0.065 * max(map(len, labels)) for labels in (rows, columns)]  # inches
    width = max(5.5, 2 + max(margins) + 0.9 * len(columns))
    height = 1.8 + margins[1] / 2 + 0.42 * len(rows)
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    values = [[value for value, _ in row] for row in cells]
    image = axes.imshow(values, vmin=0, vmax=1, aspect="auto")
    for y, row in enumerate(cells):
        for x, (value, text) in enumerate(row):
            ink = "white" if value < 0.55 else "black"
            axes.text(x, y, text, ha="center", va="center", size=8, color=ink)
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right")
    axes.set_yticks(range(len(rows)), rows)
    axes.set(title=textwrap.fill(content.title, 50), ylabel=content.axes[0], xlabel=content.axes[1])
    figure.colorbar(image, label=f"mean {content.metric}", format=PercentFormatter(1))
    return figure


def _grid(count: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(6, 4.3 * columns), height * rows + 0.3), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, cell + 1) for cell in range(count)]


def _coloured(panel: Panel) -> Iterator[tuple[Series, np.ndarray, np.ndarray, str]]:
    """Each series with its means, margins and colour. What was stored as null is NaN again."""
    for series, colour in zip(panel.series, itertools.cycle(_COLOURS)):
        yield series, np.array(series.mean, float), np.array(series.margin, float), colour


def _lines(axes: Axes, panel: Panel) -> list[Any]:
    for series, mean, margin, colour in _coloured(panel):
        axes.plot(series.x, mean, "--" if series.dashed else "-", color=colour, marker=".")
        if not panel.log:
            low, high = mean - margin, mean + margin
            axes.fill_between(series.x, low, high, color=colour, alpha=0.15, linewidth=0)
    return axes.get_lines()


def _bars(axes: Axes, panel: Panel) -> list[Any]:
    width, names = 0.8 / len(panel.series), [textwrap.fill(x, 16) for x in panel.series[0].x]
    ticks, bars = np.arange(len(names)), []
    for number, (_, mean, margin, colour) in enumerate(_coloured(panel)):
        places, errors = ticks + width * (number + 0.5) - 0.4, np.nan_to_num(margin)
        bars.append(axes.bar(places, mean, width, yerr=errors, color=colour, ecolor="0.2"))
    axes.set_xticks(ticks, names, size=8, rotation=35, ha="right", rotation_mode="anchor")
    return bars
