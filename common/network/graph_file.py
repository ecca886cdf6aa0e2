"""The user's graph: an edge list, an adjacency or weight matrix, or GraphML.

It lives here because the file also names the nodes of the matching FL run.
"""

import ast
import hashlib
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from common.data.delimited import (
    SEPARATORS,
    Row,
    existing_file,
    folded,
    read_text,
    rows_of,
    spellings,
)
from common.data.names import in_natural_order
from common.errors import InputError

Link = tuple[str, str, float, str]
"""From, to, weight, and where the file says so."""

_HEADERS = (("source", "target"), ("from", "to"))


@dataclass(frozen=True)
class GraphFile:
    names: tuple[str, ...]
    weights: dict[tuple[str, str], float]
    """Both directions of every link, and a node's weight on itself where the file gives one."""
    notes: tuple[str, ...] = ()

    @cached_property
    def weighted(self) -> bool:
        return set(self.weights.values()) != {1.0}

    @cached_property
    def own_weights(self) -> dict[str, float]:
        """As given; else what the links leave of 1, if they do for all; else a link's average."""
        links: dict[str, list[float]] = {name: [] for name in self.names}
        for (source, target), weight in self.weights.items():
            links[source] += [weight] * (source != target)
        fractions = all(sum(row) < 1 - 1e-6 for row in links.values())
        return {
            name: self.weights.get(
                (name, name), 1 - sum(row) if fractions else sum(row) / max(len(row), 1)
            )
            for name, row in links.items()
        }

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(
            repr((self.names, sorted(self.weights.items()))).encode()
        ).hexdigest()[:16]


def read_graph(path: str) -> GraphFile:
    file = existing_file(path, "topology.path")
    text = read_text(file)
    try:
        if text.lstrip().startswith("<"):
            return _graph_of(*_graphml_links(file))
        return _graph_of(*_text_links(text))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def require_two_way(graph: object, who: str) -> None:
    for source, target in graph.edges() if isinstance(graph, nx.DiGraph) else ():
        if not graph.has_edge(target, source):  # type: ignore[attr-defined]
            raise InputError(
                f"{who} is a directed graph: it links {source} to {target}, but not back. Links "
                "go both ways here, so make it undirected."
            )


def _graph_of(nodes: list[str], links: list[Link], notes: list[str]) -> GraphFile:
    usual = spellings(nodes + [name for link in links for name in link[:2]])
    given: dict[tuple[str, str], float] = {}
    for source, target, weight, where in links:
        if not 0 <= weight < math.inf:
            raise InputError(
                f"{where} has weight {weight}. Weights must be finite and not negative."
            )
        if given.setdefault((usual[source], usual[target]), weight) != weight:
            raise InputError(
                f"{where} lists {source} - {target} again with another weight. Keep one."
            )
    weights = {(target, source): weight for (source, target), weight in given.items()} | given
    for (source, target), weight in weights.items():
        if weight and not weights[target, source]:
            raise InputError(
                f"{source} hears {target}, but not the other way round. Links go both ways: "
                "make the two entries both zero or both positive."
            )
    weights = {pair: weight for pair, weight in weights.items() if weight}
    if set(weights.values()) == {1.0}:  # plain links: a node always hears itself anyway
        weights = {pair: 1.0 for pair in weights if pair[0] != pair[1]}
    if not weights:
        raise InputError("it has no links. Write one link a line, such as: Bern,Basel")
    notes += [
        f"Node '{name}' was read as '{same}'." for name, same in usual.items() if name != same
    ]
    return GraphFile(in_natural_order(set(usual.values())), weights, tuple(notes))


def _graphml_links(file: Path) -> tuple[list[str], list[Link], list[str]]:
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
    require_two_way(nx.relabel_nodes(graph, names), "it")
    links = []
    for source, target, data in graph.edges(data=True):
        where = f"the edge {names[source]} - {names[target]}"
        weight = data.get("weight", graph.graph["edge_default"].get("weight", 1))
        links.append((names[source], names[target], _weight(str(weight), where), where))
    return list(names.values()), links, []


def _text_links(text: str) -> tuple[list[str], list[Link], list[str]]:
    text = "\n".join(
        "" if line.lstrip().startswith("#") else line.split(" #")[0] for line in text.splitlines()
    )
    rows = _split(text)
    for position, (_, cells) in enumerate(rows):
        header = [folded(cell) for cell in cells]
        for source, target in _HEADERS:
            if source in header and target in header:
                return [], _edges_under(header, (source, target), rows[position + 1 :]), []

    rows, notes = _without_title(rows)
    if matrix := _matrix(rows):
        names, body = matrix
        links = [
            (source, target, _weight(cell or "0", f"line {line}"), f"line {line}")
            for source, (line, cells) in zip(names, body, strict=True)
            for target, cell in zip(names, cells + [""] * len(names), strict=False)
        ]
        rank = {name: index for index, name in enumerate(names)}
        linked = {rank[s] < rank[t] for s, t, weight, _ in links if weight and s != t}
        triangular = len(linked) == 1  # then the other half is its mirror image
        return names, [link for link in links if link[2] or not triangular], notes
    return [], [_edge(line, cells) for line, cells in rows], notes


def _split(text: str) -> list[Row]:
    """With the first separator that splits most rows, and leaves no other one dangling."""

    def is_split(cells: list[str]) -> bool:
        return len(cells) > 1 and "{" not in cells[0] and cells[0] == cells[0].strip(SEPARATORS)

    for separator in SEPARATORS:
        rows = [(line, _without_padding(cells)) for line, cells in rows_of(text, separator)]
        if 2 * sum(is_split(cells) for _, cells in rows) >= len(rows) > 0:
            return rows
    raise InputError("it has no links. Write one link a line, such as: Bern,Basel")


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
    where, rest = f"line {line}", " ".join(cells[2:])
    if len(cells) < 2 or not all(cells[:2]):
        raise InputError(f"{where} names only one node ({''.join(cells[:2])}). A link needs two.")
    if rest.startswith("{"):  # as networkx writes them
        try:
            rest = str(ast.literal_eval(rest).get("weight", 1))
        except (ValueError, SyntaxError, AttributeError):
            raise InputError(f"{where} ends in {rest}, which cannot be read.") from None
    return cells[0], cells[1], _weight(rest, where) if len(cells) > 2 else 1.0, where


def _matrix(rows: list[Row]) -> tuple[list[str], list[Row]] | None:
    """The names and the rows of numbers, if the rows form a square table."""
    head, body = rows[0][1], rows[1:]

    def numeric(table: list[Row]) -> bool:
        return all(not cell or _is_number(cell) for _, cells in table for cell in cells)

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
    try:
        _weight(cell, "")
    except InputError:
        return False
    return True


def _weight(cell: str, where: str) -> float:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise InputError(
            f"{where} has '{cell}' where a weight should be. "
            "If names contain spaces, separate them with commas."
        ) from None
