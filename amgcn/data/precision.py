"""Detection of columns, such as timestamps, that must stay float64 until they are centred."""

import numpy as np
import scipy.sparse as sp

from amgcn.runtime.arrays import Index, Matrix

SAMPLE_ROW_COUNT = 1000
MIN_OFFSET = 1024
# Of the median to the interquartile range. At this ratio, float32 resolves 1/1000 of the range.
MAX_OFFSET_RATIO = 2**14


def find_offset_columns(matrix: Matrix) -> Index:
    """Return the columns of a dense or CSR `matrix` whose variation float32 cannot resolve."""
    if matrix.dtype.itemsize < 4 or matrix.dtype == np.float32 or 0 in matrix.shape:
        return np.empty(0, np.int64)
    sample = matrix[:: matrix.shape[0] // SAMPLE_ROW_COUNT + 1].astype(np.float64)
    candidates = np.flatnonzero((abs(sample) >= MIN_OFFSET).sum(axis=0))
    block = sample[:, candidates].toarray() if sp.issparse(sample) else sample[:, candidates]
    return candidates[np.fromiter(map(_has_large_offset, block.T), bool)]


def _has_large_offset(values: np.ndarray) -> bool:
    finite_values = values[abs(values) <= np.finfo(np.float32).max]
    if not len(finite_values):
        return False
    lower_quartile, median, upper_quartile = np.quantile(finite_values, [0.25, 0.5, 0.75])
    return bool(abs(median) > max(MIN_OFFSET, MAX_OFFSET_RATIO * (upper_quartile - lower_quartile)))


def select_float_type(*blocks: Matrix) -> type:
    """Return float64 if any of `blocks` (columns or matrices) needs it, and otherwise float32."""
    for block in blocks:
        matrix = block[:, None] if block.ndim == 1 else block
        if matrix.ndim == 2 and matrix.dtype.kind in "iufO" and len(find_offset_columns(matrix)):
            return np.float64
    return np.float32
