"""Selection of the highest scores of many queries, from blocks of float32 scores."""

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index

MIN_SCORE = -1e30  # pads the results of a query that has fewer than k candidates


class RunningTopK:
    """The `k` best candidates that each of `query_count` queries has been offered.

    Few scores of a block exceed a query's k-th best, and one comparison finds them. They are
    buffered, and merged into the results by one sort for many blocks.

    Attributes
    ----------
    scores : ndarray of shape (query_count, k)
    candidates : ndarray of shape (query_count, k)
        The results in any order, padded with `MIN_SCORE` and −1. Call `flush` before reading them.
    """

    def __init__(self, query_count: int, k: int) -> None:
        self.k = k
        self.scores = np.full((query_count, k), MIN_SCORE, np.float32)
        self.candidates = np.full((query_count, k), -1, np.int32)
        self._thresholds = np.full(query_count, MIN_SCORE, np.float32)
        self._buffer: list[tuple[NDArray, NDArray, NDArray]] = []  # queries, candidates, scores
        self._buffered_count = 0

    def add_first_block(self, queries: Index, scores: NDArray, first_candidate: int) -> None:
        """Do the work of `add_block` for the first block of `queries`, which has no threshold."""
        if scores.shape[1] <= self.k:
            self.add_block(queries, scores, first_candidate)
            return
        columns = select_top_k(scores, self.k)
        top_scores = np.take_along_axis(scores, columns, axis=1)
        self.scores[queries] = top_scores
        self.candidates[queries] = first_candidate + columns
        self._thresholds[queries] = top_scores.min(axis=1)

    def add_block(self, queries: Index, scores: NDArray, first_candidate: int) -> None:
        """Offer consecutive candidates, with `scores` of shape (len(queries), n_candidates)."""
        is_better = scores > self._thresholds[queries, None]
        rows, columns = np.divmod(np.flatnonzero(is_better), scores.shape[1])
        candidates = (first_candidate + columns).astype(np.int32)
        self._buffer.append((queries[rows], candidates, scores[rows, columns]))
        self._buffered_count += len(rows)
        if self._buffered_count > 2 * self.scores.size:
            self.flush()

    def flush(self) -> None:
        """Merge the buffered candidates into the results."""
        if not self._buffered_count:
            return
        all_queries = np.arange(len(self.scores), dtype=np.int32).repeat(self.k)
        self._buffer.append((all_queries, self.candidates.ravel(), self.scores.ravel()))
        queries, candidates, scores = map(np.concatenate, zip(*self._buffer, strict=True))
        self._buffer.clear()
        self._buffered_count = 0

        # As integers, floats keep their order once the magnitude bits of negative ones are flipped.
        bits = scores.view(np.int32)
        keys = queries.astype(np.int64) << 32
        keys -= bits ^ (bits >> 31 & 0x7FFFFFFF)
        counts = np.bincount(queries)
        best = np.argsort(keys)[(counts.cumsum() - counts)[:, None] + np.arange(self.k)]
        self.scores = scores[best]
        self.candidates = candidates[best]
        self._thresholds = self.scores[:, -1].copy()


def select_top_k(scores: NDArray, k: int) -> Index:
    """Return the columns of the `k` largest scores of each row, the k-th largest first."""
    # `partition` is several times as fast as `argpartition`, so the low bits of each key are
    # replaced by its column. Keys are differences from the maximum, which are most precise near it.
    keys = (scores.max(axis=1, keepdims=True) - scores).view(np.int32)
    column_mask = 2 ** scores.shape[1].bit_length() - 1
    keys &= ~column_mask
    keys |= np.arange(scores.shape[1], dtype=np.int32)
    keys.partition(k - 1, axis=1)
    return (keys[:, k - 1 :: -1] & column_mask).astype(np.int64)
