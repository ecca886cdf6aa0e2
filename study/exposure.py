"""What the graph alone says about who can be attacked. Nothing here trains."""

import heapq
import itertools
from collections.abc import Mapping

import networkx as nx
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from common.network.wiring import Wiring

Weights = Mapping[int, Mapping[int, float]]
_DENSE_UP_TO = 2000  # nodes


def overridable(wiring: Wiring) -> list[bool]:
    """For each receiver, whether a local adversary sees all its honest inputs."""
    roster = wiring.roster
    seen = {roster.honest[rank] for rank in wiring.exposed} | set(roster.byzantine)
    return [
        bool(weight) and seen.issuperset(inputs)
        for inputs, weight in zip(wiring.inputs, wiring.byzantine_weights, strict=True)
    ]


def as_matrix(weights: Weights) -> scipy.sparse.csr_array:
    position = {node: index for index, node in enumerate(weights)}
    entries = [(position[a], position[b], w) for a, row in weights.items() for b, w in row.items()]
    rows, columns, values = zip(*entries, strict=True)
    return scipy.sparse.csr_array((values, (rows, columns)), shape=(len(weights),) * 2)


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


def most_dangerous_seat(graph: nx.Graph, weights: Weights) -> tuple[int, float, int]:
    """The seat with most weight in the others' means, that weight, and how many it overrides.

    Ties go to the seat that can override more.
    """
    influence = {
        seat: round(sum(weights[node][seat] for node in graph[seat]) / max(1, len(graph) - 1), 12)
        for seat in sorted(graph)
    }
    top = max(influence.values())

    def overrides(seat: int) -> int:
        seen = {seat, *graph[seat]}
        return (
            len(graph) - 1
            if len(seen) == len(graph)
            else sum(seen.issuperset(graph[node]) for node in graph[seat])
        )

    seat = max((seat for seat, value in influence.items() if value == top), key=overrides)
    return seat, top, overrides(seat)


def protective_partners(graph: nx.Graph, node: int, byzantine: set[int], count: int) -> list[int]:
    """Honest non-neighbours to link a node to: first those that the adversary does not see.

    Among those, the least linked gain most themselves, and the farthest help mixing most.
    """
    seen = set(itertools.chain.from_iterable(graph[other] for other in byzantine))
    hops = nx.single_source_shortest_path_length(graph, node)
    strangers = set(graph) - byzantine - {node, *graph[node]}
    return heapq.nsmallest(
        count,
        strangers,
        key=lambda other: (other in seen, graph.degree[other], -hops.get(other, len(graph)), other),
    )
