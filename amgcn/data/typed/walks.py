"""Walks along a path with a bounded fan-out, and the graph of the nodes whose walks meet."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.typed.arcs import ArcIndex, Arcs
from amgcn.runtime.arrays import Index, build_csr
from amgcn.runtime.scratch import iterate_slices

MIN_FANOUT = 4  # a node with many edges may have this many walks for each
CANDIDATES_PER_NEIGHBOUR = 6
MAX_TIED_NEIGHBOURS = 10  # of a node with one end, whose members are mostly equally similar
ROWS_PER_BLOCK = 2**15


class Walks(NamedTuple):
    """Where the random walks from each node of the predicted type end. Each row sums to 1 or 0.

    Attributes
    ----------
    ends : csr_array of shape (n_nodes, n_ends)
        The probability of each node of the last type.
    last_arcs : csr_array of shape (n_nodes, n_arcs)
        The probability of each arc of the last step, in the order of its `ArcIndex`.
    """

    ends: sp.csr_array
    last_arcs: sp.csr_array


def get_entry_rows(matrix: sp.csr_array) -> Index:
    """Return the row of each stored entry of `matrix`."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def _scale_rows_to_unit_sum(matrix: sp.csr_array) -> sp.csr_array:
    """Divide each non-empty row of `matrix`, whose entries are positive, by its sum."""
    rows = get_entry_rows(matrix)
    values = matrix.data / np.bincount(rows, matrix.data, matrix.shape[0])[rows]
    return build_csr((values, matrix.indices, matrix.indptr), matrix.shape)


def _expand_ranges(starts: Index, counts: Index) -> tuple[Index, Index]:
    """Return, for each item of the concatenated ranges, the index of its range and its value."""
    range_indices = np.arange(len(counts)).repeat(counts)
    offsets = starts - (counts.cumsum() - counts)
    return range_indices, offsets[range_indices] + np.arange(len(range_indices))


def _limit_counts(rows: Index, counts: Index, limits: Index) -> Index:
    """Reduce `counts` so that their sum in each of `rows` is within that row's entry of `limits`.

    A count that is within an equal share of the limit is kept, and the others share the rest.
    """

    def sum_by_row(values: NDArray) -> Index:
        return np.bincount(rows, values, len(limits)).astype(np.int64)

    is_large = counts > (limits // np.maximum(sum_by_row(counts > 0), 1))[rows]
    shares = (limits - sum_by_row(counts * ~is_large)) // np.maximum(sum_by_row(is_large), 1)
    is_over_limit = sum_by_row(counts) > limits
    return np.where(is_over_limit[rows], np.minimum(counts, shares[rows]), counts)


def compute_walks(
    indices: Sequence[ArcIndex], type_sizes: Sequence[int], times: NDArray, walk_limit: int
) -> Walks:
    """Follow a path from each node, over the arcs that are not later than that node.

    The first step takes every arc. Where a later step would give a node more than `walk_limit`
    walks, and more than `MIN_FANOUT` for each first arc, it takes only the last arcs of each hub.

    Parameters
    ----------
    indices : sequence of ArcIndex
        The arcs of each step.
    type_sizes : sequence of int
        The number of nodes of each step's target type.
    times : ndarray of shape (n_nodes,)
    walk_limit : int
    """
    node_count = len(times)
    ends = sp.eye_array(node_count, format="csr")
    limits = None
    for index, end_count in zip(indices, type_sizes, strict=True):
        rows = get_entry_rows(ends)
        starts, stops = index.find_ranges(ends.indices, times[rows])
        counts = stops - starts
        if limits is None:
            limits = np.maximum(walk_limit, MIN_FANOUT * counts)
        counts = _limit_counts(rows, counts, limits)
        entries, positions = _expand_ranges(stops - counts, counts)
        weights = index.arcs.weights[positions].astype(np.float64)
        weights *= ends.data[entries] / np.bincount(entries, weights)[entries]
        indptr = np.append(0, counts.cumsum())[ends.indptr]
        last_arcs = build_csr((weights, positions, indptr), (node_count, len(index.arcs.targets)))
        last_arcs = _scale_rows_to_unit_sum(last_arcs)
        ends = build_csr(
            (last_arcs.data.copy(), index.arcs.targets[positions], indptr), (node_count, end_count)
        )
        ends.sum_duplicates()
    return Walks(ends, last_arcs)


def keep_largest(matrix: sp.csr_array, limit: int, column_ranks: NDArray) -> sp.csr_array:
    """Keep the `limit` entries of largest magnitude in each row. A higher rank wins a tie."""
    counts = np.diff(matrix.indptr)
    is_kept = (counts <= limit).repeat(counts)
    if is_kept.all():
        return matrix
    positions = np.flatnonzero(~is_kept)
    rows = get_entry_rows(matrix)[positions]
    # Rounding makes ties of sums that differ only in the order of their terms.
    magnitudes = abs(matrix.data[positions]).astype(np.float32).view(np.int32)
    order = np.lexsort([column_ranks[matrix.indices[positions]], rows << 32 | magnitudes])
    stops = (counts * (counts > limit)).cumsum()
    is_kept[positions[order]] = np.arange(len(rows)) >= stops[rows] - limit
    indptr = np.append(0, np.minimum(counts, limit).cumsum())
    return build_csr((matrix.data[is_kept], matrix.indices[is_kept], indptr), matrix.shape)


def link_to_ends(ends: sp.csr_array, neighbour_count: int, ranks: Index) -> sp.csr_array:
    """Keep the most probable `ends` of a path that returns to its type, except the start."""
    others = ends.copy()
    others.data[others.indices == get_entry_rows(others)] = 0
    others.eliminate_zeros()
    return keep_largest(others, neighbour_count, ranks)


class Members:
    """For each end of a path, the nodes whose walks reach it.

    Parameters
    ----------
    ends : csr_array of shape (n_nodes, n_ends)
        `Walks.ends`.
    times, ranks : ndarray of shape (n_nodes,)

    Attributes
    ----------
    arcs : Arcs
        From the end to the node, for each entry of `ends`. They are sorted by end, time, weight
        and rank. A weight is the entry divided by the norm of its row.
    positions : ndarray of shape (n_entries,)
        The position in `arcs` of each entry of `ends`.
    starts, stops : ndarray of shape (n_entries,)
        For each of `arcs`, the range of those that have the same end and are not later.
    """

    def __init__(self, ends: sp.csr_array, times: NDArray, ranks: Index) -> None:
        self.ends = ends
        self.ranks = ranks
        rows = get_entry_rows(ends)
        weights = (ends.data / np.sqrt(np.bincount(rows, ends.data**2))[rows]).astype(np.float32)
        arcs = Arcs(ends.indices, rows, weights, times[rows], np.arange(ends.nnz))
        index = ArcIndex(arcs, ends.shape[1], [ranks[rows], weights])
        self.arcs = index.arcs
        self.positions = np.argsort(self.arcs.edge_rows)
        self.starts, self.stops = index.find_ranges(self.arcs.sources, self.arcs.times)

    def average_by_node(self, values: NDArray) -> NDArray:
        """Return each node's weighted mean of `values`, one for each of `arcs`, ignoring NaN."""
        return average_entries(self.ends, values[self.positions])

    def build_graph(self, neighbour_count: int) -> sp.csr_array:
        """Link each node to the `neighbour_count` nodes whose ends are most similar to its own.

        The similarity is the cosine of two rows of `ends`, with each end's term divided by the
        logarithm of its size. Of a large end, a node is compared only with the members that are
        nearest to it in `arcs`, so the cost is linear in the number of entries.
        """
        blocks = [
            self._link_block(rows, neighbour_count)
            for rows in iterate_slices(len(self.ranks), ROWS_PER_BLOCK)
        ]
        return sp.vstack(blocks, format="csr")

    def _link_block(self, block: slice, neighbour_count: int) -> sp.csr_array:
        indptr = self.ends.indptr[block.start : block.stop + 1]
        positions = self.positions[indptr[0] : indptr[-1]]
        end_counts = np.diff(indptr)
        rows = np.arange(len(end_counts)).repeat(end_counts)
        starts = self.starts[positions]
        sizes = self.stops[positions] - starts
        limits = np.maximum(CANDIDATES_PER_NEIGHBOUR * neighbour_count, MIN_FANOUT * end_counts)
        limits[end_counts == 1] = min(neighbour_count, MAX_TIED_NEIGHBOURS)
        counts = _limit_counts(rows, sizes - 1, limits)
        # A window of the other members, centred on the node unless that would leave the range.
        window_starts = np.clip(positions - counts // 2, starts, starts + sizes - 1 - counts)
        entries, candidates = _expand_ranges(window_starts, counts)
        candidates += candidates >= positions[entries]
        scores = self.arcs.weights[positions] / np.log1p(sizes)
        scores = scores[entries] * self.arcs.weights[candidates]
        similarities = build_csr(
            (
                scores,
                self.arcs.targets[candidates],
                np.append(0, counts.cumsum())[indptr - indptr[0]],
            ),
            (len(end_counts), len(self.ranks)),
        )
        similarities.sum_duplicates()
        return keep_largest(similarities, neighbour_count, self.ranks).astype(np.float32)


def average_entries(weights: sp.csr_array, values: NDArray) -> NDArray:
    """Return each row's mean of `values`, one for each entry of `weights`, ignoring NaN.

    The result has shape (n_rows,), and is NaN for a row without values.
    """
    rows = get_entry_rows(weights)
    is_known = ~np.isnan(values)
    sums = np.bincount(rows, weights.data * np.where(is_known, values, 0), weights.shape[0])
    with np.errstate(invalid="ignore"):
        return sums / np.bincount(rows, weights.data * is_known, weights.shape[0])
