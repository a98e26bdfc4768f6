"""Structural features of nodes and edges, computed from the graph alone."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.runtime.deadline import check_deadline
from amgcn.utils import normalize

MAX_PATH_COUNT = 10**9  # two-hop paths in total
TEMPORAL_HUB_DEGREE = 256
BLOCK_PATH_COUNT = 2**22  # two-hop paths in one block of rows


def _compute_degrees(graph: sp.csr_array) -> NDArray:
    return np.diff(graph.indptr).astype(np.float32)


def _compute_row_maximum(graph: sp.csr_array, entries: NDArray) -> NDArray:
    maxima = np.zeros(graph.shape[0], np.float32)
    has_edges = _compute_degrees(graph) > 0
    maxima[has_edges] = np.maximum.reduceat(entries, graph.indptr[:-1][has_edges])
    return maxima


def compute_neighbour_maximum(graph: sp.csr_array, values: NDArray) -> NDArray:
    """Return the maximum of `values` over each node's neighbours in `graph`, or 0 if isolated."""
    return _compute_row_maximum(graph, values[graph.indices])


def compute_degree_columns(
    graph: sp.csr_array, is_weighted: bool, has_times: bool
) -> list[NDArray]:
    """Compute each node's degree and PageRank, and statistics of its neighbours' degrees.

    Parameters
    ----------
    graph : csr_array of shape (n_nodes, n_nodes)
        Adjacency matrix.
    is_weighted : bool
        Whether to include the weighted degree.
    has_times : bool
        Whether to omit PageRank, which flows from later nodes to earlier ones.

    Returns
    -------
    columns : list of ndarray of shape (n_nodes,)
    """
    mean_operator = normalize(graph)
    log_degrees = np.log1p(_compute_degrees(graph))
    neighbour_mean = mean_operator @ log_degrees
    weighted_degrees = [np.log1p(graph @ np.ones_like(log_degrees))] if is_weighted else []
    columns = [
        log_degrees,
        *weighted_degrees,
        neighbour_mean,
        mean_operator @ neighbour_mean,
        np.log1p(graph @ _compute_degrees(graph)),
        np.sqrt(mean_operator @ log_degrees**2 - neighbour_mean**2 + 0.01),
        compute_neighbour_maximum(graph, log_degrees),
        -compute_neighbour_maximum(graph, -log_degrees),
    ]
    if has_times:
        return columns
    pagerank = np.ones_like(log_degrees)
    for _ in range(20):
        pagerank = 0.15 + 0.85 * (mean_operator.T @ pagerank)
    return [*columns, np.log(pagerank), np.log(pagerank) - log_degrees]


def count_common_neighbours(pattern: sp.csr_array, has_times: bool = False) -> sp.csr_array:
    """Count the common neighbours of each edge's endpoints.

    A node contributes its squared degree in two-hop paths. If the total exceeds `MAX_PATH_COUNT`,
    the nodes of highest degree are not counted as common neighbours.

    Parameters
    ----------
    pattern : csr_array of shape (n_nodes, n_nodes)
        0/1 adjacency matrix, which is symmetric unless `has_times`.
    has_times : bool, default=False
        Whether the limit on the degree is fixed instead, so that later nodes cannot change it.

    Returns
    -------
    counts : csr_array of shape (n_nodes, n_nodes)
        For each edge, the count plus 1, so that every edge has a stored entry.
    """
    degrees = _compute_degrees(pattern).astype(np.float64)
    sorted_degrees = np.sort(degrees)
    hub_degrees = sorted_degrees[(sorted_degrees**2).cumsum() > MAX_PATH_COUNT]
    is_counted = degrees < (TEMPORAL_HUB_DEGREE if has_times else hub_degrees.min(initial=np.inf))
    second_hop = sp.diags_array(is_counted, dtype=np.float32, format="csr") @ pattern
    block_ids = (pattern @ np.where(is_counted, degrees, 0)).cumsum() // BLOCK_PATH_COUNT
    starts = [0, *np.flatnonzero(np.diff(block_ids)) + 1]
    blocks = []
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        check_deadline()
        block = pattern[start:stop]
        blocks.append((block @ second_hop).multiply(block))
    counts = sp.vstack(blocks, format="csr")
    return (counts + pattern).sorted_indices()


def compute_triangle_columns(counts: sp.csr_array) -> list[NDArray]:
    """Compute triangle counts, clustering coefficients and neighbourhood overlaps.

    Parameters
    ----------
    counts : csr_array of shape (n_nodes, n_nodes)
        The result of `count_common_neighbours`.

    Returns
    -------
    columns : list of ndarray of shape (n_nodes,)
    """
    degrees = _compute_degrees(counts)
    ones = np.ones_like(degrees)
    triangles = counts @ ones - degrees
    clustering = triangles / np.maximum(degrees * (degrees - 1), 1)
    jaccard = counts.copy()
    jaccard.data /= (
        degrees.repeat(np.diff(counts.indptr)) + degrees[counts.indices] - counts.data + 1
    )
    return [
        np.log1p(triangles),
        clustering,
        normalize(counts.sign()) @ clustering,
        _compute_row_maximum(jaccard, jaccard.data),
        jaccard @ ones / np.maximum(degrees, 1),
    ]


def build_similarity_graph(counts: sp.csr_array) -> sp.csr_array:
    """Weight each edge by the squared cosine of its endpoints' neighbourhoods, and normalise rows.

    `counts` is the result of `count_common_neighbours`.
    """
    return normalize(counts.power(2) @ sp.diags_array(1 / (_compute_degrees(counts) + 1)))
