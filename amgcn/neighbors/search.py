"""k-nearest-neighbour search: the exact search, and the choice of an approximate index."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.kernels.matrices import to_fastest_layout
from amgcn.kernels.products import mm
from amgcn.kernels.residency import upload_if_fits
from amgcn.neighbors.inverted_index import InvertedIndex
from amgcn.neighbors.ivf import IvfIndex, find_indexed_rows
from amgcn.neighbors.sparse_join import SparseJoin, is_join_faster
from amgcn.runtime.arrays import Index, Matrix, get_stored_values
from amgcn.runtime.blockwise import build_array_in_blocks
from amgcn.runtime.memory import require_memory
from amgcn.runtime.threads import compute_in_threads

logger = logging.getLogger(__name__)

MAX_EXACT_NODES = 200_000
MAX_EXACT_ENTRIES = 2**30  # of dense features, which the exact search copies as float64
MIN_APPROXIMATE_NODES = 4096
MAX_DENSIFIED_COLUMNS = 2048  # of sparse features, for the IVF index
MIN_RECALL = 0.93  # three standard errors above 0.9, with this sample size
RECALL_SAMPLE_SIZE = 1000
SCORES_PER_BLOCK = 2**21
MAX_GROUP_SIZE = 32
# A block waits for a device several times, so it is larger there.
MAX_DEVICE_BLOCK_SIZE = 4096
DEVICE_BLOCK_BYTES = 2**29
# The device of the exact search. It is not a parameter, since callers go through `utils.knn_graph`,
# of which a user may keep an edited copy.
SEARCH_DEVICE = ContextVar("search_device", default=torch.device("cpu"))  # noqa: B039


def find_nearest_neighbours(
    matrix: Matrix, k: int, cosine: bool, search: str, block_size: int | None
) -> Index:
    """Find the `k` nearest neighbours of each row, excluding itself. See `utils.knn_graph`.

    Parameters
    ----------
    matrix : ndarray or sparse array of shape (n_nodes, n_features)
    k : int
        Number of neighbours of each node.
    cosine : bool
        Whether to use cosine similarity or Euclidean distance.
    search : {"auto", "exact", "approximate"}
        "auto" is approximate above `MAX_EXACT_NODES` or `MAX_EXACT_ENTRIES`. An approximate search
        falls back to the exact one where it does not apply, and logs the reason.
    block_size : int or None
        Number of queries that the exact search scores at a time; None derives it from n_nodes.

    Returns
    -------
    ndarray of shape (n_pairs, 2)
        (node, neighbour) pairs, sorted by node. A node may have fewer than `k`.
    """
    matrix = to_fastest_layout(matrix)
    node_count = matrix.shape[0]
    is_large = node_count > MAX_EXACT_NODES or (
        not sp.issparse(matrix) and matrix.size > MAX_EXACT_ENTRIES
    )
    is_approximate = search == "approximate" or (search == "auto" and is_large)
    neighbours = _search_approximately(matrix, k, cosine) if is_approximate else None
    if neighbours is None:
        neighbours = _ExactSearch(matrix, k, cosine, SEARCH_DEVICE.get()).search_all(block_size)
    nodes = np.repeat(np.arange(node_count, dtype=np.int32), k)
    return np.column_stack([nodes, neighbours.ravel()])[neighbours.ravel() >= 0]


def _search_approximately(matrix: Matrix, k: int, cosine: bool) -> NDArray | None:
    """Return the (n_nodes, k) neighbour indices, or None if the exact search is required."""
    index_builders: list[Callable[[], InvertedIndex | IvfIndex]] = []
    if sp.issparse(matrix) and cosine:
        index_builders.append(partial(InvertedIndex, matrix, k))
    if not sp.issparse(matrix) or matrix.shape[1] <= MAX_DENSIFIED_COLUMNS:
        index_builders.append(partial(IvfIndex, matrix, k, cosine))
    if not index_builders:
        logger.info(
            "kNN: used the exact search; approximating sparse features of more than "
            f"{MAX_DENSIFIED_COLUMNS:,} columns requires cosine"
        )
        return None
    is_indexed = find_indexed_rows(matrix, cosine)
    min_node_count = max(MIN_APPROXIMATE_NODES, 50 * k)
    if is_indexed.sum() < min_node_count:
        logger.info(
            f"kNN: used the exact search; with k={k}, an approximate search requires at least "
            f"{min_node_count:,} nodes, got {is_indexed.sum():,}"
        )
        return None
    for build_index in index_builders:
        index = build_index()
        sample = np.random.RandomState(0).permutation(len(index.nodes))[:RECALL_SAMPLE_SIZE]
        neighbours, recall = index.find_neighbours(np.sort(sample), MIN_RECALL)
        if neighbours is not None:
            break
    else:
        logger.info(f"kNN: used the exact search; the approximate recall was only {recall:.2f}")
        return None
    message = (
        f"kNN: approximate search, recall {recall:.3f} on {RECALL_SAMPLE_SIZE:,} sampled nodes"
    )
    if recall < 0.8:
        message += (
            "; missed neighbours are replaced by the nearest candidates searched "
            "(knn_search = exact finds them all)"
        )
    logger.info(message)
    return neighbours


class _ExactSearch:
    """Brute-force search that scores every node against one block of queries at a time.

    Scores within `tolerance` of each other are tied, and ties go to the lower node index. The
    search runs on `device` if the features fit there.
    """

    def __init__(self, matrix: Matrix, k: int, cosine: bool, device: torch.device) -> None:
        self.node_count = matrix.shape[0]
        self.k = k
        self.cosine = cosine
        is_sparse = sp.issparse(matrix)
        require_memory(
            (20 if cosine else 8) * matrix.size,
            "the exact kNN search",
            "set knn_search = approximate",
        )
        matrix = matrix.astype(np.float64)
        if not (cosine or is_sparse):
            matrix -= matrix.mean(axis=0)  # the same distances, with less cancellation
        squared_norms = (
            matrix.power(2) @ np.ones(matrix.shape[1])
            if is_sparse
            else np.einsum("ij,ij->i", matrix, matrix)
        )
        # The nearest node j in Euclidean distance (the heat kernel) maximises xi·xj − ‖xj‖²/2.
        bias = squared_norms[:, None] / -2
        self.tolerance = 1e-6 if cosine else 1e-14 * max(squared_norms.max(), 1e-200)
        self.is_valid = squared_norms > 0 if cosine else np.ones(self.node_count, dtype=bool)
        if cosine:
            scaling = sp.diags_array(np.where(self.is_valid, squared_norms, 1) ** -0.5)
            matrix = (scaling @ matrix).astype(np.float32)
        self.matrix = matrix
        self.has_negative_values = bool((get_stored_values(matrix) < 0).any())
        self.operand = upload_if_fits(matrix, device, DEVICE_BLOCK_BYTES)
        self.device = self.operand.device
        self.bias = torch.as_tensor(bias, device=self.device)
        self.is_invalid = torch.as_tensor(~self.is_valid[:, None], device=self.device)

    def search_all(self, block_size: int | None) -> NDArray:
        """Return the (n_nodes, k) neighbour indices, padded with −1."""
        is_joinable = sp.issparse(self.matrix) and self.cosine and not self.has_negative_values
        if is_joinable and self.device.type == "cpu" and is_join_faster(self.matrix):
            join = SparseJoin(self.matrix, self.k, self.tolerance)
            search_block: Callable = partial(compute_in_threads, join.search_block)
            block_size = block_size or join.block_size
        else:
            search_block = self.search_block
            block_size = block_size or self._select_block_size()
        shape = self.node_count, self.k
        return build_array_in_blocks("kNN", shape, block_size, search_block, np.int32)

    def _select_block_size(self) -> int:
        if self.device.type != "cpu":
            bytes_per_query = self.matrix.dtype.itemsize * sum(self.matrix.shape)
            return int(np.clip(DEVICE_BLOCK_BYTES // bytes_per_query, 1, MAX_DEVICE_BLOCK_SIZE))
        if sp.issparse(self.matrix):
            return int(np.clip(SCORES_PER_BLOCK // self.node_count // 64 * 64, 64, 256))
        return 256

    def search_block(self, block: slice) -> NDArray:
        """Return the (block size, k) neighbour indices of the nodes in `block`, padded with −1."""
        neighbours = np.full((block.stop - block.start, self.k), -1, np.int32)
        queries = block.start + np.flatnonzero(self.is_valid[block])
        if len(queries):
            rows, candidates, scores = self._select_candidates(self._compute_scores(queries))
            top = _select_top_k(rows, scores, self.k, self.tolerance)
            top = top[scores[top] != 0] if self.cosine else top
            nodes = queries[rows[top]]
            ranks = np.arange(len(nodes)) - np.searchsorted(nodes, nodes)
            neighbours[nodes - block.start, ranks] = candidates[top]
        return neighbours

    def _compute_scores(self, queries: Index) -> Tensor:
        """Return the (n_nodes, n_queries) scores, with −inf for each query's own node."""
        vectors = self.matrix[queries].T
        vectors = vectors.toarray(order="C") if sp.issparse(vectors) else vectors
        scores = mm(self.operand, torch.as_tensor(vectors, device=self.device))
        if not self.cosine:
            scores += self.bias
        elif self.has_negative_values and not self.is_valid.all():
            scores.masked_fill_(self.is_invalid, -torch.inf)  # 0 would outrank a negative score
        own_rows = torch.as_tensor(queries[None], device=self.device)
        scores.scatter_(0, own_rows, -torch.inf)
        return scores

    def _select_candidates(self, scores: Tensor) -> tuple[Index, Index, NDArray]:
        """Return the query index, node index and score of a small superset of each top k.

        The nodes are divided into groups. The k-th largest group maximum is a lower bound on the
        k-th largest score, so one vectorised pass leaves only a few groups to examine.
        """
        k = self.k
        node_count, query_count = scores.shape
        group_size = max(1, min(MAX_GROUP_SIZE, node_count // (4 * k)))
        grouped_count = node_count // group_size * group_size
        maxima = scores[:grouped_count].view(-1, group_size, query_count).amax(dim=1)
        # The remaining nodes form a last group, which is always examined.
        maxima = F.pad(maxima, (0, 0, 0, 1), value=torch.inf).T.contiguous()
        bound = maxima.topk(k + 1).values[:, -1:]
        threshold = bound - self.tolerance
        if self.cosine and not self.has_negative_values:
            threshold.clamp_(min=1e-30)

        # Ties go to the lower index: once k nodes have reached the bound, others must exceed it.
        # That rule is applied to groups and then to nodes, each only if there are many ties.
        group_mask = maxima >= threshold
        if int(group_mask.sum()) > 2 * (k + 1) * query_count:
            group_mask &= (maxima > bound) | ((maxima >= bound).cumsum(dim=1) <= k)
        queries, groups = group_mask.nonzero().T.contiguous()
        nodes = groups[:, None] * group_size + torch.arange(group_size, device=self.device)
        values = scores.take(nodes.clamp(max=node_count - 1) * query_count + queries[:, None])
        mask = (values >= threshold[queries]) & (nodes < node_count) & values.isfinite()
        if int(mask.sum()) > 4 * k * query_count:
            reaches_bound = mask & (values >= bound[queries])
            counts = reaches_bound.sum(dim=1)
            preceding = counts.cumsum(dim=0) - counts
            preceding -= preceding[torch.searchsorted(queries, queries)]  # within each query
            ranks = preceding[:, None] + reaches_bound.cumsum(dim=1)
            mask &= (values > bound[queries]) | (ranks <= k)
        rows, columns = mask.nonzero().T
        pairs = torch.stack([queries[rows], nodes[rows, columns]]).cpu().numpy()
        return pairs[0], pairs[1], values[rows, columns].cpu().numpy()


def _select_top_k(queries: Index, scores: NDArray, k: int, tolerance: float) -> Index:
    """Return the positions of each query's `k` highest scores. `queries` must be sorted.

    Among the scores within `tolerance` of the k-th, the earliest positions are selected.
    """
    starts = np.searchsorted(queries, queries)
    stops = np.searchsorted(queries, queries, side="right")
    kth_scores = scores[np.lexsort((-scores, queries))][np.minimum(starts + k, stops) - 1]
    # 0: above the k-th score; 1: tied with it; 2: below it.
    tiers = (scores <= kth_scores + tolerance).astype(np.int64) + (scores < kth_scores - tolerance)
    order = np.argsort(3 * queries + tiers, kind="stable")
    return order[np.arange(len(order)) - starts < k]
