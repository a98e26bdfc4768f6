"""Type aliases and helpers shared by dense and sparse arrays."""

import hashlib
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.runtime.scratch import iterate_row_blocks, release_pages

INT32_MAX = 2**31 - 1
type Index = NDArray[np.int64]
type Matrix = Any  # a 2-D NumPy array or a SciPy sparse array


def get_stored_values(matrix: Matrix) -> NDArray:
    """Return the stored entries of a sparse `matrix`, or a dense `matrix` itself."""
    return matrix.data if sp.issparse(matrix) else matrix


def build_csr(source: Any, shape: tuple[int, ...] | None = None) -> sp.csr_array:
    """Return `sp.csr_array(source, shape)` with int32 indices wherever they fit.

    SciPy's sparse arrays keep int64 indices, which double their memory and slow every product.
    """
    if isinstance(source, tuple) and len(source) == 3 and shape:
        data, indices, indptr = source
        if max(len(data), *shape) <= INT32_MAX:  # cast first, or SciPy widens and copies both
            source = data, np.asarray(indices, np.int32), np.asarray(indptr, np.int32)
    matrix = sp.csr_array(source, shape=shape)
    if max(matrix.nnz, *matrix.shape) <= INT32_MAX:
        matrix.indices = matrix.indices.astype(np.int32, copy=False)
        matrix.indptr = matrix.indptr.astype(np.int32, copy=False)
    return matrix


def digest_arrays(*arrays: Matrix) -> str:
    """Return the SHA-256 digest of dense or CSR `arrays`, independent of their index dtypes."""
    digest = hashlib.sha256()
    release_pages()
    for array in arrays:
        digest.update(repr(tuple(map(int, array.shape))).encode())
        if sp.issparse(array):
            digest.update(array.indptr.astype(np.int64))
            for block in iterate_row_blocks(array.indices):
                digest.update(array.indices[block].astype(np.int64))
        values = get_stored_values(array)
        for block in iterate_row_blocks(values):
            digest.update(np.ascontiguousarray(values[block]).data)
    release_pages()
    return digest.hexdigest()


def to_dense(matrix: Matrix) -> NDArray:
    """Return `matrix` as a dense array, without a copy if it is one."""
    return matrix.toarray() if sp.issparse(matrix) else matrix
