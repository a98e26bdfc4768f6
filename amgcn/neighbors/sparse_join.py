"""Exact cosine nearest neighbours of very sparse, non-negative rows.

Two rows that share no column have a similarity of 0, and are never neighbours. A product of two
sparse matrices scores only the other pairs.
"""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

# In units of the time in which the brute-force search scores one pair of nodes.
MULTIPLICATION_COST = 8
QUERY_COST = 20_000
MULTIPLICATIONS_PER_BLOCK = 2**22


def count_multiplications(vectors: sp.csr_array) -> float:
    """Return the number of multiplications in `vectors @ vectors.T`."""
    return float(np.square(np.bincount(vectors.indices), dtype=np.float64).sum())


def is_join_faster(vectors: sp.csr_array) -> bool:
    """Return whether `SparseJoin` is faster on `vectors` than scoring all pairs on the CPU."""
    node_count = vectors.shape[0]
    cost = MULTIPLICATION_COST * count_multiplications(vectors) + QUERY_COST * node_count
    return cost < node_count**2


class SparseJoin:
    """Exact search through the complete posting lists of the columns.

    Parameters
    ----------
    vectors : csr_array of shape (n_nodes, n_features)
        Non-negative, L2-normalised rows.
    k : int
        Number of neighbours of each node.
    tolerance : float
        Scores within it of the k-th are tied, and ties go to the lower node index.
    """

    def __init__(self, vectors: sp.csr_array, k: int, tolerance: float) -> None:
        self.vectors = vectors
        self.k = k
        self.tolerance = tolerance
        self.postings = vectors.T.tocsr()
        multiplications_per_node = max(count_multiplications(vectors) / vectors.shape[0], 1)
        self.block_size = max(int(MULTIPLICATIONS_PER_BLOCK / multiplications_per_node), 1)

    def search_block(self, block: slice) -> NDArray:
        """Return the (block size, k) neighbour indices of the nodes in `block`, padded with −1."""
        product = self.vectors[block] @ self.postings
        neighbours = np.full((product.shape[0], self.k), -1, np.int32)
        for row, node in enumerate(range(block.start, block.stop)):
            entries = slice(product.indptr[row], product.indptr[row + 1])
            nearest = self._select_nearest(node, product.indices[entries], product.data[entries])
            neighbours[row, : len(nearest)] = nearest
        return neighbours

    def _select_nearest(self, node: int, candidates: NDArray, scores: NDArray) -> NDArray:
        """Return the k `candidates` other than `node` with the highest `scores`."""
        is_other = candidates != node
        if np.count_nonzero(is_other) <= self.k:
            return candidates[is_other]
        scores *= is_other
        kth_score = np.partition(scores, -self.k)[-self.k]
        top = np.flatnonzero((scores >= kth_score - self.tolerance) & is_other)
        is_tied = scores[top] <= kth_score + self.tolerance
        nodes = candidates[top]
        tied_nodes = np.sort(nodes[is_tied])
        return np.append(nodes[~is_tied], tied_nodes)[: self.k]
