"""Drawing graphs, and the picture in each result folder."""

import contextlib
import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from common.cli.fonts import cover_text_in
from common.files import write_atomically
from common.learning.metrics import NAMES
from common.store.results import Result

logging.getLogger("matplotlib").setLevel(logging.ERROR)

BYZANTINE_COLOUR = "#d1351f"
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name stays a $
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.columnspacing": 1.2,
    "legend.borderpad": 0,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
_BELOW_THE_NODE: dict[str, Any] = {
    "xytext": (0, -18),
    "textcoords": "offset points",
    "ha": "center",
    "size": 8,
    "bbox": {"facecolor": "white", "alpha": 0.75, "pad": 0.6, "linewidth": 0},
}
_MOST_LABELS = 40
_MOST_EDGES = 5000


class Scale(NamedTuple):
    """How a node's value becomes its colour."""

    label: str
    top: float
    colours: str


@contextlib.contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def rendered(figure: Figure, kind: str = "png", dpi: int = 130) -> bytes:
    if engine := figure.get_layout_engine():  # or each format would be drawn twice, to lay it out
        engine.execute(cover_text_in(figure))
        figure.set_layout_engine(None)
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=dpi)
    return content.getvalue()


def draw_graph(
    axes: Axes,
    names: Sequence[str],
    edges: Sequence[Sequence[int]] | None,
    values: Mapping[str, float],
    scale: Scale,
    proposed: Sequence[Sequence[int]] = (),
) -> None:
    """Honest nodes are those with a value. Without `edges`, all are linked to a server."""
    if edges is None:
        edges, names = [(node, len(names)) for node in range(len(names))], [*names, "server"]
    enough = _MOST_EDGES + 20 * len(names)  # to lay a dense graph out
    graph = nx.Graph(list(map(tuple, edges[:: max(1, len(edges) // enough)])))
    graph.add_nodes_from(node for node, name in enumerate(names) if name in values)
    places = _layout(graph)
    honest = [node for node in graph if names[node] in values]
    hostile = {node for node in graph if names[node] not in values and names[node] != "server"}

    def draw_links(links: Sequence[Sequence[int]], **look: Any) -> None:
        lines = [(places[a], places[b]) for a, b in links]
        axes.add_collection(LineCollection(lines, zorder=1, **look))

    shown = list(graph.edges)[:: max(1, graph.number_of_edges() // _MOST_EDGES)]
    tints = [BYZANTINE_COLOUR if hostile & set(edge) else "0.6" for edge in shown]
    draw_links(shown, colors=tints, linewidths=0.8, alpha=0.7)
    draw_links(proposed, colors="#1a7f37", linestyles="dashed", linewidths=1.6)

    area = min(260, max(8, 6000 / len(graph)))
    xs, ys = np.array([places[node] for node in honest]).T
    shades = [values[names[node]] for node in honest]
    dots = axes.scatter(xs, ys, area, shades, cmap=scale.colours, edgecolors="0.3", linewidths=0.5)
    dots.set_clim(min(0, *shades), scale.top)
    for node in graph.nodes - set(honest):
        marker, colour = ("X", BYZANTINE_COLOUR) if node in hostile else ("s", "0.3")
        x, y = places[node]
        axes.scatter(x, y, max(area, 60), marker=marker, color=colour, edgecolors="white")
    if len(graph) <= _MOST_LABELS:
        for node in graph:
            role = " (Byzantine)" if node in hostile else ""
            axes.annotate(names[node][:20] + role, places[node], **_BELOW_THE_NODE)
    axes.margins(0.16)
    axes.set_axis_off()
    axes.figure.colorbar(dots, ax=axes, label=scale.label, format=PercentFormatter(1), shrink=0.75)


def draw_run(result: Result) -> None:
    curves = defaultdict(list)
    for row in result.curve:
        curves[row["node"]].append((row["round"], row["score"]))
    with style():
        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        draw_result_graph(left, result)
        points = np.array(list(curves.values()))
        each = LineCollection(list(points), colors="0.65", linewidths=0.8, label="each honest node")
        right.add_collection(each)
        right.plot(*points.mean(0).T, color="C0", linewidth=2, marker=".", label="mean")
        if victim := result.summary.get("victim"):
            rounds, scores = np.array(curves[victim]).T
            right.plot(rounds, scores, color=BYZANTINE_COLOUR, label=f"victim, node {victim}")
        constant = result.summary["score_baseline"]
        right.axhline(constant, color="0.3", linestyle=":", label="the best constant")
        scores = min(0, np.nanmin(points[:, :, 1])), 1
        right.set(xlabel="round", ylabel=NAMES[result.metric], ylim=scores, xlim=(0, None))
        right.yaxis.set_major_formatter(PercentFormatter(1))
        right.legend()
        figure.suptitle(f"{result.folder.name.rpartition('-')[0]}: {result.status}")
        write_atomically(result.folder / "run.png", rendered(figure))


def draw_result_graph(axes: Axes, result: Result) -> None:
    names, scores = result.run["names"], result.summary["score_by_node"]
    absent = result.run["edges"] is None and result.settings["attack"]["name"] == "none"
    scale = Scale(NAMES[result.metric], 1.0, "viridis")
    draw_graph(axes, list(scores) if absent else names, result.run["edges"], scores, scale)


def _layout(graph: nx.Graph) -> dict[int, Any]:
    count = len(graph)
    if count < 3 or count > 200 or nx.density(graph) > 0.7 or not nx.is_connected(graph):
        return nx.circular_layout(sorted(graph))
    return nx.kamada_kawai_layout(graph)
