"""Statistics of numeric columns, and detection of count, constant and heavy-tailed columns."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.runtime.arrays import Matrix, build_csr
from amgcn.runtime.scratch import iterate_row_blocks

MIN_COUNT_COLUMNS = 50
MIN_MULTIVALUED_COLUMNS = 10  # with fewer, the sparse columns are indicators and not counts
MAX_COUNT_SCALE_RATIO = 100  # of a count column's scale to the median scale
MIN_SCALED_INDICATOR_COUNT = 20  # the minimum number of 0/1 columns for which they are scaled down
MAX_ACTIVE_INDICATORS = 10  # per row; with more, they are a bag of words and not one-hot columns
MIN_INDICATOR_SCALE = 0.3
# Ratios of a column's RMS deviation to its robust standard deviation.
HEAVY_TAIL_RATIO = 2
EXTREME_TAIL_RATIO = 10
LINEAR_RANGE = 4  # robust standard deviations within which a moderate tail's asinh is linear
ASINH_LIMIT = 5.0  # bounds a transformed outlier; the inliers have a deviation of about 1


def map_values(matrix: Matrix, function: Callable[[NDArray], NDArray]) -> Matrix:
    """Apply `function` to the stored entries of a dense or CSR `matrix`."""
    if sp.issparse(matrix):
        return build_csr((function(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
    return function(matrix)


def sum_columns(matrix: Matrix) -> NDArray:
    """Return the float64 sum of each column of a dense or sparse `matrix`."""
    return np.ones(matrix.shape[0]) @ matrix if sp.issparse(matrix) else matrix.sum(0, np.float64)


def get_column_values(matrix: Matrix, column: int) -> NDArray:
    """Return a view of the stored entries in one `column` of a dense or CSC `matrix`."""
    if sp.issparse(matrix):
        return matrix.data[matrix.indptr[column] : matrix.indptr[column + 1]]
    return matrix[:, column]


class ColumnStatistics(NamedTuple):
    """Statistics of a matrix, as arrays of shape (n_columns,). NaN counts as non-zero."""

    row_count: int
    nonzero_counts: NDArray
    nonzero_rms: NDArray
    is_binary: NDArray
    is_integer: NDArray
    has_negative: NDArray

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> Self:
        """Compute the statistics of a dense or CSR `matrix`."""

        def sum_mapped(function: Callable[[NDArray], NDArray]) -> NDArray:
            return sum_columns(map_values(matrix, function))

        nonzero_counts = sum_mapped(lambda values: values != 0)
        squares = sum_mapped(lambda values: np.square(np.nan_to_num(values), dtype=np.float64))
        return cls(
            row_count=matrix.shape[0],
            nonzero_counts=nonzero_counts,
            nonzero_rms=np.sqrt(squares / np.maximum(nonzero_counts, 1)),
            is_binary=sum_mapped(lambda values: values == 1) == nonzero_counts,
            is_integer=sum_mapped(lambda values: np.floor(values) < values) == 0,
            has_negative=sum_mapped(lambda values: values < 0) > 0,
        )

    @property
    def is_dense(self) -> NDArray:
        """A mask of the columns that are non-zero in more than half of the rows."""
        return 2 * self.nonzero_counts > self.row_count


def find_count_columns(statistics: ColumnStatistics) -> NDArray:
    """Return a mask of the columns that are counts in a common unit, such as a bag of words.

    This requires `MIN_COUNT_COLUMNS` sparse columns. A dense column is included only if its type
    and scale are similar to theirs.
    """
    nonzero_counts = statistics.nonzero_counts
    is_candidate = ~statistics.has_negative & (nonzero_counts < statistics.row_count)
    is_sparse = is_candidate & ~statistics.is_dense & (nonzero_counts > 0)
    if is_sparse.sum() < MIN_COUNT_COLUMNS:
        return np.zeros_like(is_sparse)
    if (is_sparse & ~statistics.is_binary).sum() < MIN_MULTIVALUED_COLUMNS:
        return is_candidate & statistics.is_binary
    if statistics.is_integer[is_sparse].mean() > 0.5:
        is_candidate &= statistics.is_integer
    max_scale = MAX_COUNT_SCALE_RATIO * np.median(statistics.nonzero_rms[is_sparse])
    return is_candidate & (statistics.nonzero_rms <= max_scale)


def compute_indicator_scale(numeric_count: int, indicator_count: int, active_count: float) -> float:
    """Return the factor on 0/1 columns that stops many of them from outweighing a few numeric ones.

    Parameters
    ----------
    numeric_count, indicator_count : int
        The numbers of non-binary and of 0/1 columns.
    active_count : float
        The mean number of indicators per row that are 1.
    """
    if (
        not numeric_count
        or indicator_count < MIN_SCALED_INDICATOR_COUNT
        or active_count > MAX_ACTIVE_INDICATORS
    ):
        return 1.0
    return float(np.clip(np.sqrt(numeric_count / indicator_count), MIN_INDICATOR_SCALE, 1))


def find_constant_columns(matrix: Matrix, statistics: ColumnStatistics, mask: NDArray) -> list[int]:
    """Return the constant columns of `matrix` within `mask`, or [] if every column is constant.

    `statistics` may be those of a row sample; the result holds for all rows.
    """
    columns = np.flatnonzero(mask & np.isin(statistics.nonzero_counts, (0, statistics.row_count)))
    if sp.issparse(matrix):
        block = matrix[:, columns]
        columns = columns[(block.max(axis=0) - block.min(axis=0)).toarray() == 0]
    else:
        for rows in iterate_row_blocks(matrix):
            columns = columns[(matrix[rows][:, columns] == matrix[0, columns]).all(axis=0)]
    return columns.tolist() if len(columns) < matrix.shape[1] else []


def fit_asinh_transforms(
    matrix: Matrix, statistics: ColumnStatistics, mask: NDArray
) -> list[list[float]]:
    """Fit `clip(asinh((x - centre) / width), ±limit)` to the heavy-tailed columns within `mask`.

    It approximates a logarithm for a skewed column, and bounds any other around its median.

    Returns
    -------
    list of [column, centre, width, limit]
    """
    columns = np.flatnonzero(mask & ~statistics.is_binary).tolist()
    if columns:
        matrix = matrix.tocsc() if sp.issparse(matrix) else np.asfortranarray(matrix)
    is_dense = statistics.is_dense
    transforms = []
    for column in columns:
        values = get_column_values(matrix, column).astype(np.float64)
        if is_dense[column]:  # restore the zeros that a sparse matrix does not store
            values = np.pad(values, (0, matrix.shape[0] - len(values)))
        else:
            values = values[values != 0]
        if parameters := _fit_asinh(values[~np.isnan(values)], is_dense[column]):
            transforms.append([float(value) for value in (column, *parameters)])
    return transforms


def _fit_asinh(values: NDArray, is_dense: bool) -> tuple[float, float, float] | None:
    """Return (centre, width, limit) for a column's `values`, or None if it has no heavy tail."""
    median = np.median(values) if is_dense and len(values) else 0.0
    deviations = abs(values - median)
    # 1.48 × the median absolute deviation estimates the standard deviation of normal data.
    robust_std = 1.48 * np.median(deviations[deviations > 0]) if deviations.any() else np.inf
    tail_ratio = np.sqrt(deviations @ deviations / max(len(deviations), 1)) / robust_std
    if tail_ratio <= (HEAVY_TAIL_RATIO if is_dense else EXTREME_TAIL_RATIO):
        return None
    minimum, lower, upper = np.quantile(values, [0.01, 0.2, 0.8])
    is_extreme = tail_ratio > EXTREME_TAIL_RATIO
    is_skewed = is_dense and upper - median > 1.5 * (median - lower)
    if is_skewed and is_extreme and not 0 <= lower <= 2 * robust_std:  # a shifted logarithm
        return minimum, np.quantile(values[values > minimum] - minimum, 0.01), np.inf
    if is_skewed and lower >= 0 and (is_extreme or minimum > 0):
        return 0.0, np.quantile(values[values > 0], 0.01), np.inf
    return median, robust_std if is_extreme else LINEAR_RANGE * robust_std, ASINH_LIMIT
