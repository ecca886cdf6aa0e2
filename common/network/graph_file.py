"""The user's graph, from a file of any format.

It lives here because the file also names the nodes of the matching FL run.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from common.data import delimited
from common.data.names import in_natural_order
from common.data.table_format import WORKBOOKS
from common.errors import InputError
from common.inputs import digest_of
from common.network import graph_formats, graph_text
from common.network.written_links import NO_LINKS, Written, weight_values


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


def read_graph(path: str, directed: bool = False, weight: str | None = None) -> GraphFile:
    file = delimited.existing_file(path, "topology.path")
    try:
        if file.suffix.lower() in WORKBOOKS:
            rows = graph_text.rows_in_workbook(file)
        elif format := graph_formats.format_of(text := delimited.read_text(file)):
            return _graph_of(graph_formats.links_in(file, text, format, weight))
        else:
            rows = graph_text.rows_in_text(text)
        return _graph_of(graph_text.links_in(rows, directed, weight))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _graph_of(file: Written) -> GraphFile:
    links, directed, nodes, notes = file
    usual = delimited.spellings([*nodes, *(name for link in links for name in link[:2])])
    values = weight_values(links)
    given: dict[tuple[str, str], float] = {}
    for source, target, written, where in links:
        weight = values[written]
        if not 0 <= weight < math.inf:
            raise InputError(
                f"{where} has weight {weight}. Weights must be finite and not negative."
            )
        if given.setdefault((usual[source], usual[target]), weight) != weight:
            raise InputError(
                f"{where} lists {source} - {target} again with another weight. Keep one, "
                "or set topology.weight=none."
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
        raise InputError(NO_LINKS)
    merged = [f"Node '{a}' was read as '{b}'." for a, b in usual.items() if a != b]
    return GraphFile(in_natural_order(set(usual.values())), weights, (*notes, *merged))
