"""Where in a graph an adversary has most reach."""

import networkx as nx


def heard_in(graph: nx.Graph) -> nx.Graph:
    """In which a node's neighbours are those that it hears."""
    return graph.reverse(copy=False) if graph.is_directed() else graph


def by_exposure(graph: nx.Graph) -> dict:
    """Each node's rank, higher being more central: by who hears it, then by how near all are."""
    nearness = nx.closeness_centrality(heard_in(graph))  # of a directed graph, it measures inwards
    return {node: (len(graph[node]), round(nearness[node], 9)) for node in graph}
