"""Label-free measures of how well a partition agrees with the edges of a graph."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index
from amgcn.tasks.clustering import count_pairs

EDGE_SAMPLE_SIZE = 30_000


def sample_edges(graph: sp.csr_array, rng: np.random.Generator) -> Index:
    """Return the (2, n_edges) end nodes of the entries of `graph`, or of a sample of many.

    The sample draws each entry in proportion to its weight.
    """
    entries = np.arange(graph.nnz)
    if graph.nnz > EDGE_SAMPLE_SIZE or np.ptp(graph.data if graph.nnz else 0):
        probabilities = graph.data / graph.data.sum(dtype=np.float64).item()
        cumulative = probabilities.cumsum(dtype=np.float64)
        entries = np.searchsorted(cumulative, cumulative[-1] * rng.random(EDGE_SAMPLE_SIZE))
    sources = np.searchsorted(graph.indptr, entries, side="right") - 1
    return np.stack([sources, graph.indices[entries]])


def count_edges(clusters: Index, edges: Index) -> NDArray:
    """Return the symmetric table of the number of `edges` between each pair of `clusters`."""
    ends = clusters[edges]
    return count_pairs(ends.ravel(), ends[::-1].ravel())


def compute_modularity(table: NDArray) -> float:
    """Compute Newman's modularity from `table`, a result of `count_edges`."""
    fractions = table / table.sum()
    return float(fractions.trace() - np.square(fractions.sum(axis=0)).sum())
