"""Graphs whose nodes are numbered from 0, and whose edges are (m, 2) arrays. scipy is loaded only when it is needed."""

import numpy as np


def components(count: int, edges: np.ndarray) -> np.ndarray:
    """Return the number of the connected component of each of `count` nodes."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def spanning_forest(count: int, edges: np.ndarray) -> np.ndarray:
    """Return the edges that close no cycle with earlier ones, as Kruskal's algorithm takes them."""
    from scipy.sparse import coo_array, csgraph

    edges = np.sort(edges, axis=1)
    _, ranks = np.unique(edges @ [count, 1], return_index=True)  # each once, since scipy adds up repeated weights
    graph = coo_array((ranks + 1.0, tuple(edges[ranks].T.astype(np.int32))), shape=(count, count))
    return np.column_stack(csgraph.minimum_spanning_tree(graph).nonzero())
