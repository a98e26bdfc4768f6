"""k-nearest-neighbour search in which each node's candidates precede it in time."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.kernels.products import mm
from amgcn.kernels.sparse import SparseMatrix
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.blockwise import build_array_in_blocks

WINDOW_SIZE = 8192  # the most recent nodes, which makes the cost linear in the number of nodes
BLOCK_SIZE = 512
GROUP_SIZE = 32  # divides both of the above


def find_earlier_neighbours(matrix: Matrix, times: NDArray, k: int, cosine: bool) -> Index:
    """Find the `k` nearest neighbours of each row among the rows that precede it in time.

    The candidates are about the latest `WINDOW_SIZE` of those. Rows with equal times are ordered
    by their values, so the result depends neither on the order of the rows nor on any later row.

    Parameters
    ----------
    matrix : ndarray or csr_array of shape (n_nodes, n_features)
        float32 features.
    times : ndarray of shape (n_nodes,)
    k : int
    cosine : bool
        Whether to use cosine similarity, which never links at 0, or Euclidean distance.

    Returns
    -------
    ndarray of shape (n_pairs, 2)
        (node, neighbour) pairs. A node may have fewer than `k`.
    """
    direction = np.random.RandomState(0).randn(matrix.shape[1]).astype(np.float32)
    order = np.lexsort([matrix @ direction, times])

    def search_block(block: slice) -> NDArray:
        start = max(block.start - WINDOW_SIZE, 0)
        scores = _compute_scores(matrix[order[start : block.stop]], block.start - start, cosine)
        values, positions = _select_top_k(scores, k)
        is_linked = values.isfinite() & ((values != 0) | (not cosine))
        neighbours = torch.where(is_linked, start + positions, -1)[: block.stop - block.start]
        return F.pad(neighbours, (0, k - neighbours.shape[1]), value=-1).numpy()

    neighbours = build_array_in_blocks("kNN", (len(order), k), BLOCK_SIZE, search_block, np.int32)
    rows, ranks = np.nonzero(neighbours >= 0)
    positions = np.column_stack([rows, neighbours[rows, ranks]])
    return order[positions]


def _compute_scores(window: Matrix, query_start: int, cosine: bool) -> Tensor:
    """Score the rows of `window` for each row from `query_start` on, with −inf unless earlier.

    The result has the shape (query_start + BLOCK_SIZE, BLOCK_SIZE) however many queries there are,
    since the rounding of a product depends on its shape.
    """
    row_count = query_start + BLOCK_SIZE
    if sp.issparse(window):
        window.resize(row_count, window.shape[1])
        squared_norms = torch.from_numpy(window.power(2) @ np.ones(window.shape[1], np.float32))
        window = window[:, np.union1d(window[query_start:].indices, [0])]
        queries = torch.from_numpy(window[query_start:].T.toarray(order="C"))
        scores = mm(SparseMatrix(window), queries)
    else:
        rows = F.pad(torch.from_numpy(window), (0, 0, 0, row_count - len(window)))
        squared_norms = rows.square().sum(dim=1)
        scores = mm(rows, rows[query_start:].T.contiguous())
    if cosine:  # A query's own norm does not affect its ranking.
        scores *= squared_norms.clamp(min=1e-30).rsqrt()[:, None]
    else:
        scores -= squared_norms[:, None] / 2
    is_not_earlier = torch.ones(BLOCK_SIZE, BLOCK_SIZE, dtype=torch.bool).tril()
    scores[query_start:].masked_fill_(is_not_earlier, -torch.inf)
    return scores


def _select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the largest `k` values of each column of `scores` and their rows, one row per column.

    They lie in the `k` groups of rows with the largest maxima, which one vectorised pass finds.
    """
    maxima = scores.unflatten(0, (-1, GROUP_SIZE)).amax(dim=1).T
    groups = maxima.topk(min(k, maxima.shape[1])).indices
    rows = (groups[..., None] * GROUP_SIZE + torch.arange(GROUP_SIZE)).flatten(1)
    values, indices = scores.T.gather(1, rows).topk(min(k, rows.shape[1]))
    return values, rows.gather(1, indices)
