"""Communication graphs. Like a plug-in, each is a function of `nodes` that returns a graph."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import networkx as nx
import numpy as np
from pydantic import Field

from common.catalog import Catalog
from common.config import Count, Name
from common.errors import InputError, NotApplicable
from common.streams import stream

MAX_EDGES = 2_000_000
Probability = Annotated[float, Field(ge=0, le=1)]
EvenDegree = Annotated[int, Field(ge=2, multiple_of=2)]


class Peers(NamedTuple):
    """A graph in which all hear equally many. It is far quicker to make than one of networkx."""

    heard: np.ndarray
    """[nodes, degree]"""


def complete(nodes: int) -> Peers:
    require_few_edges(nodes * (nodes - 1) / 2)
    return Peers(np.tile(np.arange(nodes), (nodes, 1)))


def ring(nodes: int) -> nx.Graph:
    return nx.cycle_graph(nodes)


def torus(nodes: int) -> nx.Graph:
    """The squarest grid with wrap-around, numbered row by row."""
    if not (rows := torus_rows(nodes)):
        raise NotApplicable(
            f"A torus needs rows x columns nodes, both at least 3, and {nodes} is no such number. "
            "Use nodes=9, 12, 15, 16, ..., or topology=regular, which has the same degree."
        )
    grid = nx.grid_2d_graph(rows, nodes // rows, periodic=True)
    return nx.convert_node_labels_to_integers(grid, ordering="sorted")


def torus_rows(nodes: int) -> int | None:
    return max(
        (side for side in range(3, math.isqrt(nodes) + 1) if nodes % side == 0), default=None
    )


def regular(nodes: int, degree: EvenDegree = 4) -> nx.Graph:
    """A ring in which each node also reaches the next nearest."""
    _require_room(nodes, degree, "topology.degree")
    return nx.circulant_graph(nodes, range(1, degree // 2 + 1))


def dumbbell(nodes: int) -> nx.Graph:
    """Two cliques joined by one edge, between the last of the first and the first of the second."""
    if nodes < 2:
        raise NotApplicable("A dumbbell needs at least two honest nodes.")
    half = nodes // 2
    require_few_edges(math.comb(half, 2) + math.comb(nodes - half, 2) + 1)
    graph = nx.disjoint_union(nx.complete_graph(half), nx.complete_graph(nodes - half))
    graph.add_edge(half - 1, half)
    return graph


def star(nodes: int) -> nx.Graph:
    """Node 0 is the hub."""
    return nx.star_graph(nodes - 1)


def erdos_renyi(nodes: int, seed: int, p: Probability = 0.5) -> nx.Graph:
    require_few_edges(p * nodes * (nodes - 1) / 2)
    return _first_connected(lambda draw: nx.fast_gnp_random_graph(nodes, p, seed + draw))


def small_world(nodes: int, seed: int, degree: EvenDegree = 4, p: Probability = 0.2) -> nx.Graph:
    """Watts and Strogatz: `regular`, with each edge moved with probability p."""
    _require_room(nodes, degree, "topology.degree")
    return _first_connected(lambda draw: nx.watts_strogatz_graph(nodes, degree, p, seed + draw))


def scale_free(nodes: int, seed: int, attachments: Count = 2) -> nx.Graph:
    """Barabasi and Albert: each new node links to that many, preferring the well linked."""
    _require_room(nodes, attachments, "topology.attachments")
    require_few_edges(attachments * (nodes - attachments))
    return nx.barabasi_albert_graph(nodes, attachments, seed)


def random_peers(nodes: int, seed: int, round: int, degree: Count = 4) -> Peers:
    """Each round the nodes stand in a new random ring, and hear the nearest.

    Links go both ways, but for the last one if both nodes and degree are odd.
    """
    _require_room(nodes, degree, "topology.degree")
    near = np.arange(1, degree // 2 + 1)
    across = [nodes // 2] if degree % 2 else []
    order = stream(seed, "peers", round).permutation(nodes)
    return Peers(order[(order.argsort()[:, None] + [*near, *-near, *across]) % nodes])


def exponential(nodes: int, round: int) -> Peers:
    """Node i hears node i + 2^k, with k cycling below log2(nodes) (Assran et al., 2019)."""
    _require_room(nodes, 1, "topology=exponential, of degree")
    hop = 2 ** (round % max(1, math.ceil(math.log2(nodes))))
    return Peers((np.arange(nodes)[:, None] + hop) % nodes)


def from_file(path: Name, directed: bool = False, weight: Name | None = None) -> None:
    """The plan reads the file, as it also names the nodes."""


def alone(nodes: int) -> nx.Graph:
    """No links: the baseline of training alone."""
    return nx.empty_graph(nodes)


def require_few_edges(edges: float) -> None:
    if edges > MAX_EDGES:
        raise InputError(
            f"This graph would have {edges:,.0f} edges, and the limit is {MAX_EDGES:,}. "
            "Use fewer nodes or a sparser topology."
        )


def _require_room(nodes: int, degree: int, key: str) -> None:
    if degree >= nodes:
        raise NotApplicable(f"{key}={degree} needs more than the graph's {nodes} nodes. Lower it.")
    require_few_edges(nodes * degree / 2)


def _first_connected(draw: Callable[[int], nx.Graph]) -> nx.Graph:
    for graph in map(draw, range(100)):
        if nx.is_connected(graph):
            return graph
    raise NotApplicable(
        "None of 100 random graphs was connected. Raise topology.p or topology.degree."
    )


TOPOLOGIES = Catalog(
    "topology",
    {
        "complete": complete,
        "ring": ring,
        "torus": torus,
        "regular": regular,
        "dumbbell": dumbbell,
        "star": star,
        "erdos_renyi": erdos_renyi,
        "small_world": small_world,
        "scale_free": scale_free,
        "random_peers": random_peers,
        "exponential": exponential,
        "file": from_file,
        "alone": alone,
    },
    supplied=frozenset({"nodes", "seed", "round"}),
    takes_plugins=True,
)
