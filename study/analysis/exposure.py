"""What the graph alone says about who can be attacked. Nothing here trains."""

import heapq
from typing import Any

import networkx as nx
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from common.network.seats import heard_in
from common.network.wiring import Links

_DENSE_UP_TO = 2000  # nodes


def overridable(graph: nx.Graph, byzantine: set[int]) -> set[int]:
    """The adversary's neighbours that hear only nodes which it hears too."""
    exposed, heard = nx.node_boundary(graph, byzantine), heard_in(graph)
    seen = nx.node_boundary(heard, byzantine) | byzantine
    if len(seen) == len(graph):  # saves a pass over all links of a dense graph
        return exposed
    return {node for node in exposed if node in seen and seen.issuperset(heard[node])}


def mixing_matrix(links: Links) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((links.weights(), (links.receivers, links.senders)))


def spectral_gap(matrix: scipy.sparse.csr_array) -> float:
    """1 minus the second largest modulus of an eigenvalue: how fast gossip mixes."""
    if matrix.shape[0] <= _DENSE_UP_TO:
        values = np.linalg.eigvals(matrix.toarray())
    else:  # the second largest modulus is near one end of the spectrum
        ends = [
            scipy.sparse.linalg.eigs(matrix, k, sigma=s, return_eigenvectors=False)
            for k, s in ((2, 1 + 1e-6), (1, -1 - 1e-6))
        ]
        values = np.concatenate(ends)
    return round(1 - float(np.sort(np.abs(np.append(values, 0)))[-2]), 12)


def is_doubly_stochastic(matrix: scipy.sparse.csr_array) -> bool:
    return bool(np.allclose(matrix.sum(0), 1) and np.allclose(matrix.sum(1), 1))


def most_dangerous_seat(graph: nx.Graph, matrix: scipy.sparse.csr_array) -> tuple[int, float, int]:
    """The seat with most weight in the others' means, that weight, and how many it overrides.

    Ties go to the seat that can override more.
    """
    influence = ((matrix.sum(0) - matrix.diagonal()) / max(1, len(graph) - 1)).round(12)
    top = float(influence.max())
    overrides = {
        seat: len(overridable(graph, {seat})) for seat in sorted(graph) if influence[seat] == top
    }
    seat = max(overrides, key=lambda seat: overrides[seat])
    return seat, top, overrides[seat]


def protective_partners(graph: nx.Graph, node: int, byzantine: set[int], count: int) -> list[int]:
    """Honest non-neighbours to link a node to: first those that the adversary does not see.

    Among those, the least linked gain most themselves, and the farthest help mixing most.
    """
    graph = heard_in(graph)
    seen = nx.node_boundary(graph, byzantine)
    hops = nx.single_source_shortest_path_length(graph, node)
    strangers = set(graph) - byzantine - {node, *graph[node]}
    return heapq.nsmallest(
        count,
        strangers,
        key=lambda other: (other in seen, graph.degree[other], -hops.get(other, len(graph)), other),
    )


def danger(node: dict[str, Any]) -> tuple[float, bool, int]:
    """By which audited nodes are ranked."""
    return round(node["adversary_weight"], 12), node["can_be_overridden"], -node["degree"]
