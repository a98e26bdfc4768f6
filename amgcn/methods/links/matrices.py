"""Row-wise operations on sparse and dense matrices, for lists of node pairs."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.kernels.products import mm
from amgcn.kernels.sparse import SparseMatrix
from amgcn.kernels.tensors import view_as_tensor
from amgcn.methods.problem import MAX_HEAT_FEATURE_COUNT
from amgcn.runtime.arrays import Index, Matrix, build_csr
from amgcn.runtime.scratch import iterate_slices

ENTRIES_PER_BLOCK = 2**20


def multiply_dense(matrix: Matrix, dense: NDArray) -> NDArray:
    """Return `matrix @ dense` in float32. SciPy's sparse product is several times as slow."""
    matrix = matrix.astype(np.float32, copy=False)
    operand = SparseMatrix(build_csr(matrix)) if sp.issparse(matrix) else view_as_tensor(matrix)
    return mm(operand, view_as_tensor(dense.astype(np.float32, copy=False))).numpy()


def list_entry_rows(matrix: sp.csr_array) -> Index:
    """Return the row of each stored entry of `matrix`."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def scale_matrix(matrix: sp.csr_array, rows: NDArray | None, columns: NDArray | None) -> Matrix:
    """Return `matrix` times the factors `rows` and `columns`. The indices are shared."""
    values = matrix.data
    if rows is not None:
        values = values * rows.astype(np.float32).repeat(np.diff(matrix.indptr))
    if columns is not None:
        values = values * columns.astype(np.float32)[matrix.indices]
    return build_csr((values, matrix.indices, matrix.indptr), matrix.shape)


def select_largest_entries(matrix: sp.csr_array, count: int) -> sp.csr_array:
    """Keep the `count` largest entries in each row of the non-negative `matrix`.

    Among equal entries, the first stored ones are kept.
    """
    lengths = np.diff(matrix.indptr)
    if lengths.max(initial=0) <= count:
        return matrix
    is_kept = np.zeros(matrix.nnz, bool)
    for block in iterate_slices(len(lengths), ENTRIES_PER_BLOCK * len(lengths) // matrix.nnz + 1):
        entries = slice(matrix.indptr[block.start], matrix.indptr[block.stop])
        # Non-negative floats sort like their bits, so one integer sort orders rows and values.
        bits = matrix.data[entries].astype(np.float32).view(np.uint32)
        rows = np.arange(block.start, block.stop).repeat(lengths[block])
        order = entries.start + np.argsort(rows << 32 | ~bits, kind="stable")
        ranks = np.arange(entries.start, entries.stop) - matrix.indptr[rows]
        is_kept[order[ranks < count]] = True
    indptr = np.append(0, np.minimum(lengths, count).cumsum())
    return build_csr((matrix.data[is_kept], matrix.indices[is_kept], indptr), matrix.shape)


def multiply_rows(left: Matrix, right: Matrix, pairs: NDArray) -> NDArray:
    """Return the inner product of `left[u]` and `right[v]` for each (u, v) in `pairs`."""
    products = np.empty(len(pairs), np.float32)
    row_size = (left.size // left.shape[0] + right.size // right.shape[0]) + 1
    for block in iterate_slices(len(pairs), ENTRIES_PER_BLOCK // row_size + 1):
        sources = left[pairs[block, 0]]
        targets = right[pairs[block, 1]]
        if sp.issparse(left):
            products[block] = sources.multiply(targets) @ np.ones(left.shape[1], np.float32)
        else:
            products[block] = np.einsum("ij,ij->i", sources, targets)
    return products


def get_entries(matrix: sp.csr_array, pairs: NDArray) -> NDArray:
    """Return `matrix[u, v]` for each (u, v) in `pairs`."""
    return matrix[pairs[:, 0], pairs[:, 1]] if len(pairs) else np.empty(0, matrix.dtype)


def compute_similarities(features: Matrix, pairs: NDArray) -> NDArray:
    """Return the cosine of the rows of `features` in each of `pairs`.

    With so few columns that angles are uninformative, it is 1 / (1 + distance) instead.
    """
    if sp.issparse(features):
        squared_norms = features.power(2).sum(axis=1)
    else:
        squared_norms = np.einsum("ij,ij->i", features, features)
    products = multiply_rows(features, features, pairs)
    source_norms, target_norms = squared_norms[pairs.T]
    if features.shape[1] <= MAX_HEAT_FEATURE_COUNT:
        return 1 / (1 + np.sqrt((source_norms + target_norms - 2 * products).clip(min=0)))
    return products / np.sqrt(source_norms * target_norms).clip(min=1e-12)


def count_three_step_walks(outer: sp.csr_array, inner: sp.csr_array, pairs: NDArray) -> NDArray:
    """Return the entries of `outer @ inner @ outer.T` at `pairs`. Pairs may share their sources."""
    counts = np.empty(len(pairs), np.float32)
    # The rows of `inner` that a walk reaches are longer than the average row.
    walk_counts = np.diff(inner.indptr)[outer.indices].sum() // outer.shape[0] + 1
    row_size = min(walk_counts, inner.shape[1])
    for block in iterate_slices(len(pairs), 8 * ENTRIES_PER_BLOCK // row_size + 1):
        sources, rows = np.unique(pairs[block, 0], return_inverse=True)
        walks = outer[sources] @ inner
        walks.sort_indices()
        counts[block] = multiply_rows(walks, outer, np.column_stack([rows, pairs[block, 1]]))
    return counts
