"""Graphs as programs write them: GraphML, GEXF, GML, Pajek and node-link JSON, through networkx."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import networkx as nx

from common.data.delimited import folded
from common.errors import InputError, listing, unknown
from common.network.written_links import Link, Written, as_heard

_GML_START = re.compile(r"^\s*graph\s*\[", re.MULTILINE)
_SIGNATURES = {
    "GEXF": re.compile(r"<gexf[\s>]"),
    "GraphML": re.compile(r"\A\s*<"),
    "node-link JSON": re.compile(r"\A\s*{"),
    "Pajek": re.compile(r"^\s*\*vertices\s", re.MULTILINE | re.IGNORECASE),
    "GML": _GML_START,
}


def format_of(text: str) -> str | None:
    """By its content, as files are named in many ways."""
    return next((name for name, it in _SIGNATURES.items() if it.search(text[:100_000])), None)


def links_in(file: Path, text: str, format: str, weight: str | None) -> Written:
    try:
        graph = _READERS[format](file, text)
    except Exception as error:  # each reader has its own kinds
        raise InputError(f"it is not valid {format} ({type(error).__name__}: {error}).") from None
    names, notes = _names_in(graph)
    defaults = graph.graph.get("edge_default", {})
    edges = [
        (names[a], names[b], {folded(str(key)): it for key, it in (defaults | data).items()})
        for a, b, data in graph.edges(data=True)
    ]
    attribute = _weight_attribute([data for _, _, data in edges], weight, notes)
    links = [
        Link(a, b, _as_written(data.get(attribute or "", 1)), f"the edge {a} - {b}")
        for a, b, data in edges
    ]
    if directed := graph.is_directed():
        notes.append("The graph is directed: a link's target hears its source.")
    return Written(as_heard(links, directed), directed, list(names.values()), notes)


def _names_in(graph: nx.Graph) -> tuple[dict[Any, str], list[str]]:
    names = {}
    for node, data in graph.nodes(data=True):
        given = {folded(str(key)): str(value).strip() for key, value in data.items()}
        names[node] = given.get("name") or given.get("label") or str(node)
    counts = Counter(map(folded, names.values()))
    repeated = {node: f"{name}@{node}" for node, name in names.items() if counts[folded(name)] > 1}
    note = f"Nodes with the same label were told apart by their id: {listing(repeated.values())}."
    return names | repeated, [note] if repeated else []


def _weight_attribute(edges: list[dict], asked: str | None, notes: list[str]) -> str | None:
    """Others than weight and GML's value say all sorts of things, such as a cable's length."""
    present = dict.fromkeys(key for data in edges for key in data)
    if asked:
        if asked != "none" and folded(asked) not in present:
            raise unknown("attribute in topology.weight:", asked, present)
        return None if asked == "none" else folded(asked)
    attribute = next((key for key in ("weight", "value") if key in present), None)
    numeric = {key for data in edges for key, it in data.items() if type(it) in (int, float)}
    if attribute is None and (unused := sorted(numeric - {"id", "key"})):
        notes.append(
            f"The links' {listing(unused)} is not used. topology.weight=NAME weighs by it."
        )
    return attribute


def _as_written(weight: Any) -> str:
    """A number that the format has typed is never ambiguous."""
    return f"{weight:.16e}" if isinstance(weight, float) else str(weight).strip()


def _gml(_: Path, text: str) -> nx.Graph:
    """Many files repeat a link without declaring that they do."""
    undeclared = re.sub(r"\bmultigraph\s+\d", "", text)
    return nx.parse_gml(_GML_START.sub("graph [ multigraph 1", undeclared, count=1), label="id")


def _node_link(_: Path, text: str) -> nx.Graph:
    """As networkx and D3 write it. A link names its ends by id, by name or by position."""
    data = json.loads(text)
    edges = "links" if "links" in data else "edges"
    nodes, by_position = data["nodes"], all(type(it["source"]) is int for it in data[edges])
    key = "id" if by_position or all("id" in node for node in nodes) else "name"
    return nx.node_link_graph(data | {"multigraph": True}, edges=edges, name=key)


def _pajek(_: Path, text: str) -> nx.Graph:
    """networkx is given one section at a time, and no labels: it would merge either."""
    sections = [
        [
            line
            for line in section.splitlines()
            if line.strip() and not line.lstrip().startswith("%")
        ]
        for section in re.split(r"^\s*(?=\*)", text, flags=re.MULTILINE)
    ]
    by_kind = [(lines[0].split()[0].lower(), lines) for lines in sections if lines]
    count, *listed = next(lines for kind, lines in by_kind if kind == "*vertices")
    ids = [str(node + 1) for node in range(int(count.split()[1]))]
    graph, has_arcs = nx.MultiDiGraph(), False
    graph.add_nodes_from(ids)
    for node, *words in map(shlex.split, listed):
        graph.nodes[node]["label"] = words[0] if words else node
    vertices = [f"*vertices {len(ids)}", *(f"{node} {node}" for node in ids)]
    for kind, lines in by_kind:
        if kind in ("*edgeslist", "*arcslist"):
            edges = list(nx.parse_adjlist(lines[1:], create_using=nx.DiGraph).edges(data=True))
        elif kind in ("*edges", "*arcs", "*matrix"):
            edges = list(nx.parse_pajek(vertices + lines).edges(data=True))
        else:
            continue
        graph.add_edges_from(edges)
        if kind.startswith("*edges"):
            graph.add_edges_from((b, a, data) for a, b, data in edges)
        elif edges:
            has_arcs = True
    return graph if has_arcs else graph.to_undirected()


_READERS = {
    "GEXF": lambda file, _: nx.read_gexf(file),
    "GraphML": lambda file, _: nx.read_graphml(file),
    "node-link JSON": _node_link,
    "Pajek": _pajek,
    "GML": _gml,
}
