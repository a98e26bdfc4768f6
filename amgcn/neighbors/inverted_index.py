"""Approximate cosine nearest neighbours of sparse rows, from truncated posting lists.

The posting list of a column is truncated to the nodes with the largest absolute weights in it. The
candidates that score highest through the truncated lists are then rescored exactly.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index
from amgcn.runtime.blockwise import map_blocks
from amgcn.runtime.scratch import iterate_slices
from amgcn.runtime.threads import compute_in_threads

POSTING_LIST_LENGTHS = 32, 64, 128, 256, 512, 1024, 2048  # tried in this order
RESCORING_FACTOR = 8  # a query has this many candidates per requested neighbour
MAX_BATCH_SCORES = 2**21  # approximate scores held in memory at a time


class InvertedIndex:
    """Inverted index for the approximate kNN graph of a sparse matrix.

    Parameters
    ----------
    matrix : csr_array of shape (n_nodes, n_features)
    k : int
        Number of neighbours of each node.

    Attributes
    ----------
    nodes : ndarray of shape (n_indexed,)
        Indices of the non-zero rows.
    vectors : csr_array of shape (n_nodes, n_features)
        The L2-normalised rows.
    postings : csr_array of shape (n_features, n_nodes)
        The complete posting lists.
    ranks : ndarray of shape (n_entries,)
        Rank of each entry of `postings` within its list, by decreasing absolute weight.
    """

    def __init__(self, matrix: sp.csr_array, k: int) -> None:
        self.k = k
        squared_norms = matrix.power(2) @ np.ones(matrix.shape[1])
        self.nodes = np.flatnonzero(squared_norms)
        scaling = sp.diags_array(np.where(squared_norms, squared_norms, 1) ** -0.5)
        self.vectors = (scaling @ matrix).astype(np.float32)
        self.postings = self.vectors.T.tocsr()
        columns = np.repeat(np.arange(matrix.shape[1]), np.diff(self.postings.indptr))
        order = np.lexsort((-abs(self.postings.data), columns))
        self.ranks = np.empty(len(columns), np.int64)
        self.ranks[order] = np.arange(len(columns)) - self.postings.indptr[columns]

    def find_neighbours(self, sample: Index, min_recall: float) -> tuple[NDArray | None, float]:
        """Search for the neighbours of every node, with the shortest lists that reach `min_recall`.

        Parameters
        ----------
        sample : ndarray of shape (n_sampled,)
            Positions in `nodes` of the queries on which recall is measured.
        min_recall : float
            Target recall.

        Returns
        -------
        neighbours : ndarray of shape (n_nodes, k) or None
            Node indices, padded with −1. None if the longest lists miss `min_recall` by more than
            0.1: frequent columns then dominate the similarities, so no list can be truncated.
        recall : float
            Recall on `sample`.
        """
        true_scores, _ = self._search_nodes(self.nodes[sample], self.postings)
        for length in POSTING_LIST_LENGTHS:
            postings = self.postings.copy()
            postings.data[self.ranks >= length] = 0
            postings.eliminate_zeros()
            scores, _ = self._search_nodes(self.nodes[sample], postings)
            # A neighbour is correct if it is as similar as the true k-th, so that ties count.
            is_correct = (scores >= true_scores[:, -1:] - 1e-6) & (scores > 0)
            recall = is_correct.sum() / max(np.sum(true_scores > 0), 1)
            if recall >= min_recall:
                break
        if recall < min_recall - 0.1:
            return None, recall
        neighbours = np.full((self.vectors.shape[0], self.k), -1, np.int32)

        def search_block(block: slice) -> NDArray:
            return self._search_nodes(self.nodes[block], postings)[1]

        for block, block_neighbours in map_blocks(
            "kNN: search",
            iterate_slices(len(self.nodes), 2**13),
            partial(compute_in_threads, search_block),
        ):
            neighbours[self.nodes[block]] = block_neighbours
        return neighbours, recall

    def _search_nodes(self, nodes: Index, postings: sp.csr_array) -> tuple[NDArray, NDArray]:
        """Return the similarities and indices of each node's k neighbours, padded with 0 and −1."""
        score_counts = self.vectors[nodes].astype(bool) @ np.diff(postings.indptr)
        batch_indices = np.cumsum(score_counts + RESCORING_FACTOR * self.k) // MAX_BATCH_SCORES
        batches = np.split(nodes, np.flatnonzero(np.diff(batch_indices)) + 1)
        scores, neighbours = zip(
            *(self._search_batch(batch, postings) for batch in batches), strict=True
        )
        return np.concatenate(scores), np.concatenate(neighbours)

    def _search_batch(self, nodes: Index, postings: sp.csr_array) -> tuple[NDArray, NDArray]:
        estimates = self.vectors[nodes] @ postings
        count = RESCORING_FACTOR * self.k
        candidates = np.full((len(nodes), count), -1, np.int32)
        for row, start, end in zip(
            candidates, estimates.indptr[:-1], estimates.indptr[1:], strict=True
        ):
            indices = estimates.indices[start:end]
            if len(indices) > count:
                indices = indices[estimates.data[start:end].argpartition(-count)[-count:]]
            row[: len(indices)] = indices
        products = self.vectors[np.repeat(nodes, count)].multiply(self.vectors[candidates.ravel()])
        scores = products.sum(axis=1).reshape(candidates.shape)
        scores[(candidates < 0) | (candidates == nodes[:, None])] = 0
        top_k = np.argsort(-scores, axis=1, kind="stable")[:, : self.k]
        scores = np.take_along_axis(scores, top_k, axis=1)
        return scores, np.where(scores > 0, np.take_along_axis(candidates, top_k, axis=1), -1)
