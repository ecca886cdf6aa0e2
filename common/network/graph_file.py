"""The user's graph: an edge list, an adjacency or weight matrix, or GraphML.

It lives here because the file also names the nodes of the matching FL run.
"""

import ast
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

import networkx as nx

from common.data import delimited
from common.data.delimited import Row, folded
from common.data.names import in_natural_order
from common.errors import InputError
from common.inputs import digest_of

_HEADERS = (("source", "target"), ("from", "to"))
_NO_LINKS = "it has no links. Write one link a line, such as: Bern,Basel"


class Link(NamedTuple):
    source: str
    target: str
    weight: str
    """As written, since the other weights may settle its decimal mark."""
    where: str


@dataclass(frozen=True)
class GraphFile:
    names: tuple[str, ...]
    weights: dict[tuple[str, str], float]
    """By receiver and sender. A node's weight on itself is there if the file gives one."""
    notes: tuple[str, ...] = ()

    @cached_property
    def weighted(self) -> bool:
        return set(self.weights.values()) != {1.0}

    @cached_property
    def own_weights(self) -> dict[str, float]:
        """As given; else what the links leave of 1, if they do for all; else a link's average."""
        links: dict[str, list[float]] = {name: [] for name in self.names}
        for (source, target), weight in self.weights.items():
            if source != target:
                links[source].append(weight)
        fractions = all(sum(row) < 1 - 1e-6 for row in links.values())
        own = {}
        for name, row in links.items():
            default = 1 - sum(row) if fractions else (sum(row) / len(row) if row else 1.0)
            own[name] = self.weights.get((name, name), default)
        return own

    @cached_property
    def checksum(self) -> str:
        return digest_of([repr((self.names, sorted(self.weights.items())))])


def read_graph(path: str, directed: bool = False) -> GraphFile:
    file = delimited.existing_file(path, "topology.path")
    text = delimited.read_text(file)
    try:
        if text.lstrip().startswith("<"):
            return _graph_of(*_graphml_links(file))
        return _graph_of(*_text_links(text, directed), directed)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _graph_of(nodes: list[str], links: list[Link], notes: list[str], directed: bool) -> GraphFile:
    """A link's source hears its target."""
    usual = delimited.spellings(nodes + [name for link in links for name in link[:2]])
    values = _weight_values(links)
    given: dict[tuple[str, str], float] = {}
    for source, target, written, where in links:
        weight = values[written]
        if not 0 <= weight < math.inf:
            raise InputError(
                f"{where} has weight {weight}. Weights must be finite and not negative."
            )
        if given.setdefault((usual[source], usual[target]), weight) != weight:
            raise InputError(
                f"{where} lists {source} - {target} again with another weight. Keep one."
            )
    mirrored = {(target, source): weight for (source, target), weight in given.items()}
    weights = given if directed else mirrored | given
    for (source, target), weight in weights.items():
        if not directed and weight and not weights[target, source]:
            raise InputError(
                f"{source} hears {target}, but not the other way round. If that is meant, "
                "set topology.directed=true."
            )
    weights = {pair: weight for pair, weight in weights.items() if weight}
    if set(weights.values()) == {1.0}:  # plain links: a node always hears itself anyway
        weights = {pair: 1.0 for pair in weights if pair[0] != pair[1]}
    if not weights:
        raise InputError(_NO_LINKS)
    notes += [f"Node '{a}' was read as '{b}'." for a, b in usual.items() if a != b]
    return GraphFile(in_natural_order(set(usual.values())), weights, tuple(notes))


def _weight_values(links: list[Link]) -> dict[str, float]:
    """Each weight as written, with its value. Together they are read as a table's column is."""
    cells = list(dict.fromkeys(link.weight for link in links))

    def where(cell: str) -> str:
        return next(link.where for link in links if link.weight == cell)

    if strays := delimited.misfits(cells):
        stray, fix = strays[0], "If names contain spaces, separate them with commas"
        if _is_number(stray):
            fix = "Write all weights with the same decimal mark"
        raise InputError(f"{where(stray)} has '{stray}' where a weight should be. {fix}.")
    try:
        values = delimited.read_numbers(cells, delimited.marks_that_fit(cells))
    except delimited.AmbiguousNumber as cell:
        raise InputError(
            f"{where(str(cell))} has the weight '{cell}', which can be read in two ways. "
            "Write weights with a decimal point and no thousands mark, as 1500 or 1.5."
        ) from None
    return dict(zip(cells, values, strict=True))


def _graphml_links(file: Path) -> tuple[list[str], list[Link], list[str], bool]:
    try:
        graph = nx.read_graphml(file)
    except (ParseError, nx.NetworkXError, KeyError, ValueError) as error:
        raise InputError(f"it is not valid GraphML ({error}).") from None
    names = {
        node: str(data.get("name", data.get("label", node))).strip()
        for node, data in graph.nodes(data=True)
    }
    if len(set(names.values())) < len(names):
        raise InputError("two nodes have the same name or label. Give each its own.")
    links = []
    for source, target, data in graph.edges(data=True):
        where = f"the edge {names[source]} - {names[target]}"
        weight = data.get("weight", graph.graph["edge_default"].get("weight", 1))
        links.append(Link(names[source], names[target], str(weight).strip(), where))
    directed = graph.is_directed()
    notes = ["The graph is directed: a link's target hears its source."] if directed else []
    return list(names.values()), _as_heard(links, directed), notes, directed


def _as_heard(edges: list[Link], directed: bool) -> list[Link]:
    """A directed edge points to the node that hears."""
    return [Link(it.target, it.source, it.weight, it.where) for it in edges] if directed else edges


def _text_links(text: str, directed: bool) -> tuple[list[str], list[Link], list[str]]:
    text = "\n".join(
        "" if line.lstrip().startswith("#") else line.split(" #")[0] for line in text.splitlines()
    )
    separator = delimited.separators_of(text)[0]
    rows = [(line, _without_padding(cells)) for line, cells in delimited.rows_of(text, separator)]
    if all(len(cells) < 2 for _, cells in rows):
        raise InputError(_NO_LINKS)
    for position, (_, cells) in enumerate(rows):
        header = [folded(cell) for cell in cells]
        for source, target in _HEADERS:
            if source in header and target in header:
                edges = _edges_under(header, (source, target), rows[position + 1 :])
                return [], _as_heard(edges, directed), []

    rows, notes = _without_title(rows)
    if matrix := _matrix(rows):
        return matrix[0], _matrix_links(*matrix), notes
    return [], _as_heard([_edge(line, cells) for line, cells in rows], directed), notes


def _matrix_links(names: list[str], rows: list[Row]) -> list[Link]:
    links = [
        Link(source, target, cell, f"line {line}")
        for source, (line, cells) in zip(names, rows, strict=True)
        for target, cell in zip(names, cells, strict=False)
        if cell not in ("", "0")
    ]
    values, rank = _weight_values(links), {name: index for index, name in enumerate(names)}
    links = [link for link in links if values[link.weight]]
    sides = {rank[source] < rank[target] for source, target, *_ in links if source != target}
    if len(sides) == 2:  # else one triangle is empty, and stands for the other's mirror image
        given = {link[:2] for link in links}
        links += [Link(b, a, "0", where) for a, b, _, where in links if (b, a) not in given]
    return links


def _without_padding(cells: list[str]) -> list[str]:
    return cells[: max(column for column, cell in enumerate(cells) if cell) + 1]


def _without_title(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """Leading lines of words that fit neither the rows' width nor their names."""
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    names = {folded(cell) for _, cells in rows if len(cells) == width for cell in cells}

    def is_title(row: Row) -> bool:
        words = [folded(cell) for cell in row[1] if not _is_number(cell)]
        heads_matrix = len(row[1]) in (width - 1, width) and len(row[1]) > 1
        return bool(words) and not heads_matrix and names.isdisjoint(words)

    title = list(itertools.takewhile(is_title, rows))
    notes = [
        f"Line {line} of the graph file was read as a title: {' '.join(cells)}"
        for line, cells in title
    ]
    return rows[len(title) :], notes


def _edges_under(header: list[str], ends: tuple[str, str], rows: list[Row]) -> list[Link]:
    columns = [header.index(name) for name in (*ends, "weight") if name in header]
    links = []
    for line, cells in rows:
        if len(cells) > len(header):
            raise InputError(
                f"line {line} has {len(cells)} cells under a header of {len(header)}. "
                "Quote names and numbers that contain the separator."
            )
        if [folded(cell) for cell in cells] != header:
            links.append(_edge(line, [(cells + [""] * len(header))[column] for column in columns]))
    return links


def _edge(line: int, cells: list[str]) -> Link:
    where = f"line {line}"
    if len(cells) < 2 or not all(cells[:2]):
        raise InputError(f"{where} names only one node ({''.join(cells[:2])}). A link needs two.")
    source, target, *rest = cells
    weight = ", ".join(rest) if rest else "1"  # joined by a space, 1 and 500 would be a number
    if weight.startswith("{"):  # as networkx writes them
        attributes = " ".join(rest)
        try:
            weight = str(ast.literal_eval(attributes).get("weight", 1))
        except (ValueError, SyntaxError, AttributeError):
            raise InputError(f"{where} ends in {attributes}, which cannot be read.") from None
    return Link(source, target, weight, where)


def _matrix(rows: list[Row]) -> tuple[list[str], list[Row]] | None:
    """The names and the rows of numbers, if the rows form a square table."""
    head, body = rows[0][1], rows[1:]

    def numeric(table: list[Row]) -> bool:
        return all(map(_is_number, {cell for _, cells in table for cell in cells if cell}))

    names = head[-len(body) :]
    labelled = {folded(cells[0]): (line, cells[1:]) for line, cells in body}
    has_header = len(body) > 1 and (not head[0] or not numeric(rows[:1]))
    if has_header and len(head) - len(body) <= 1 and set(map(folded, names)) == set(labelled):
        ordered = [labelled[folded(name)] for name in names]
        if numeric(ordered) and max(len(cells) for _, cells in ordered) == len(names):
            return names, ordered
    widths = {len(cells) for _, cells in rows}
    if widths == {len(body)} and numeric(body) and (len(body) > 3 or not numeric(rows[:1])):
        return head, body
    if widths != {len(rows)} or not numeric(rows):
        if min(widths) > 3 and numeric(body):
            raise InputError(
                f"it looks like a matrix, but has {len(rows)} rows of {min(widths)} to "
                f"{max(widths)} cells. A matrix must be square."
            )
        return None
    ends = {cell for _, cells in rows for cell in cells[:2]}
    if len(rows) <= 3 and all(map(str.isdecimal, ends)) and not ends <= {"0", "1"}:
        table = [cells for _, cells in rows]
        if len(rows) == 3 and table == [list(column) for column in zip(*table, strict=True)]:
            raise InputError(
                "it could be a matrix or three weighted links. Add a first line with the "
                "nodes' names, or with source,target,weight."
            )
        return None
    return [str(node) for node in range(len(rows))], rows


def _is_number(cell: str) -> bool:
    return bool(delimited.marks_that_fit([cell]))
