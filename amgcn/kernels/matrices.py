"""Conversions between NumPy, SciPy and torch matrices, with validation of sparse indices."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from amgcn.runtime.arrays import Matrix, build_csr
from amgcn.runtime.errors import InputError
from amgcn.runtime.scratch import allocate_array, is_large, iterate_row_blocks, iterate_slices

MAX_SPARSE_DENSITY = 0.2  # below this fraction of non-zero entries, the sparse product is faster


def to_matrix(matrix: Any) -> Matrix:
    """Convert `matrix` to a NumPy array if it is dense, and to a CSR array if it is sparse."""
    if isinstance(matrix, Tensor):
        return _to_numpy(matrix) if matrix.layout == torch.strided else to_csr(matrix)
    return to_csr(matrix) if sp.issparse(matrix) else np.asarray(matrix)


def to_csr(matrix: Any) -> sp.csr_array:
    """Return a CSR copy of `matrix` with sorted indices and duplicate entries summed.

    Parameters
    ----------
    matrix : array-like, SciPy sparse matrix or Tensor of shape (n_rows, n_columns)
        A tensor may be dense, COO or CSR, on any device.

    Returns
    -------
    csr_array of shape (n_rows, n_columns)

    Raises
    ------
    InputError
        If `matrix` is not two-dimensional or has an invalid index. Neither torch nor SciPy checks
        the indices of a compressed matrix by default, and a product would read out of bounds.
    """
    if len(np.shape(matrix)) != 2:
        raise InputError(
            f"expected a matrix with 2 dimensions, got shape {tuple(np.shape(matrix))}; "
            "batches of matrices are unsupported"
        )
    try:
        if isinstance(matrix, Tensor):
            matrix = _convert_tensor(matrix.detach().cpu())
        if not sp.issparse(matrix):
            return _compress_dense(np.asarray(matrix))
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        csr = build_csr(matrix)
    except ValueError as error:
        raise InputError(f"invalid sparse matrix: {error}") from error
    csr.sum_duplicates()
    return csr


def to_fastest_layout(matrix: Matrix) -> Matrix:
    """Return `matrix` as a CSR array or as a C-contiguous array, whichever multiplies faster.

    The density of a dense `matrix` is estimated from about 64 evenly spaced rows.
    """
    if sp.issparse(matrix):
        size = matrix.shape[0] * matrix.shape[1]
        return build_csr(matrix) if matrix.nnz < MAX_SPARSE_DENSITY * size else matrix.toarray()
    sample = matrix[:: max(1, len(matrix) // 64)]
    if np.count_nonzero(sample) < MAX_SPARSE_DENSITY * sample.size:
        return build_csr(
            sp.vstack([to_csr(matrix[rows]) for rows in iterate_row_blocks(matrix)], format="csr")
        )
    if not is_large(matrix.shape, matrix.dtype):
        return np.require(matrix, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    if matrix.flags.c_contiguous:  # not copied: it may be mapped from a file larger than memory
        return matrix
    contiguous = allocate_array(matrix.shape, matrix.dtype)
    for rows in iterate_row_blocks(matrix):
        contiguous[rows] = matrix[rows]
    return contiguous


def stack_columns(blocks: list[Matrix], row_count: int, dtype: Any = np.float32) -> Matrix:
    """Concatenate columns and matrices horizontally.

    Parameters
    ----------
    blocks : list of ndarray or sparse array, each of shape (row_count,) or (row_count, n_columns)
        May be empty.
    row_count : int
        Number of rows of each block.
    dtype : dtype, default=np.float32
        Type of the result. Values that overflow it become infinite, without a warning.

    Returns
    -------
    ndarray or csr_array of shape (row_count, n_total_columns)
        Sparse if any block is sparse.
    """
    with np.errstate(over="ignore"):
        if any(map(sp.issparse, blocks)):
            matrices = [to_csr(block if block.ndim == 2 else block[:, None]) for block in blocks]
            return sp.hstack(matrices, format="csr", dtype=dtype)
        columns = [column for block in blocks for column in np.atleast_2d(block.T)]
        stacked = allocate_array((row_count, len(columns)), dtype)
        if columns:
            block_size = max(256, 2**19 // len(columns))  # so that the transpose fits in the cache
            for rows in iterate_slices(row_count, block_size):
                stacked[rows] = np.array([column[rows] for column in columns], dtype).T
    return stacked


def sparse_mx_to_torch_sparse_tensor(sparse_mx: Matrix) -> Tensor:
    """Convert the SciPy sparse matrix `sparse_mx` to a coalesced float32 COO tensor."""
    coo = to_csr(sparse_mx).tocoo()
    indices = torch.from_numpy(np.vstack([coo.row, coo.col]).astype(np.int64))
    values = torch.from_numpy(coo.data.astype(np.float32))
    return torch.sparse_coo_tensor(
        indices, values, coo.shape, is_coalesced=True, check_invariants=True
    )


def _to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype not in (torch.half, torch.float, torch.double):
        tensor = tensor.float()  # NumPy has no bfloat16 or float8; float32 represents both exactly
    return tensor.numpy()


def _convert_tensor(tensor: Tensor) -> Matrix:
    """Convert a CPU tensor to the NumPy or SciPy array of the same layout."""
    shape = tuple(tensor.shape)
    if tensor.layout == torch.strided:
        return _to_numpy(tensor)
    if tensor.layout == torch.sparse_coo:  # `_values` and `_indices` need no coalescing
        return sp.coo_array((_to_numpy(tensor._values()), tuple(tensor._indices().numpy())), shape)
    if tensor.layout == torch.sparse_csr:
        components = tensor.values(), tensor.col_indices(), tensor.crow_indices()
        return sp.csr_array(tuple(map(_to_numpy, components)), shape)
    raise ValueError(f"layout {tensor.layout} is unsupported; use a dense, COO or CSR tensor")


def _compress_dense(dense: np.ndarray) -> sp.csr_array:
    """Convert to CSR, several times as fast as SciPy, which scans floats in two dimensions."""
    rows, columns = np.divmod(np.flatnonzero(dense != 0), max(dense.shape[1], 1))
    indptr = np.searchsorted(rows, np.arange(len(dense) + 1))
    return build_csr((dense[rows, columns], columns, indptr), shape=dense.shape)
