"""The stateless column operations and graph features from which `Preparation` is built."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.values import factorize_values, match_values
from amgcn.runtime.arrays import Index, Matrix, build_csr
from amgcn.runtime.errors import InputError, format_examples


def subtract_row(matrix: Matrix, row: NDArray) -> Matrix:
    """Subtract `row` from each row of `matrix`. In a sparse result, its zeros stay implicit."""
    if not sp.issparse(matrix):
        return matrix - row
    return matrix - build_csr(np.ones((matrix.shape[0], 1), row.dtype)) @ build_csr(row[None])


def scale_columns(matrix: Matrix, factors: NDArray) -> Matrix:
    """Multiply the columns of a dense or CSR `matrix` by `factors`, rounded to float32."""
    factors = factors.astype(np.float32)
    return matrix @ sp.diags_array(factors) if sp.issparse(matrix) else matrix * factors


def encode_one_hot(cells: NDArray, categories: list[str], strict: bool = False) -> sp.csr_array:
    """Return a 0/1 matrix of shape (n_cells, n_categories), with zero rows for unknown `cells`.

    See `match_values` for `strict`.
    """
    codes, uniques = factorize_values(cells)
    columns = match_values(uniques, categories, strict)[codes]
    rows = np.flatnonzero(columns >= 0)
    ones = np.ones(len(rows), np.float32)
    return build_csr((ones, (rows, columns[rows])), shape=(len(cells), len(categories)))


def match_columns(
    expected: list[str], actual: list[str], origin: str, optional_prefixes: tuple[str, ...] = ()
) -> Index:
    """Return the index in `actual` of each `expected` column name.

    A missing name raises `InputError` about `origin`, unless it starts with one of
    `optional_prefixes`; its index is then -1.
    """
    indices = match_values(expected, actual)
    missing_names = [
        name
        for name, index in zip(expected, indices, strict=True)
        if index < 0 and not name.startswith(optional_prefixes)
    ]
    if missing_names:
        raise InputError(
            f"{origin} lacks the column(s) {format_examples(missing_names)}, "
            "which the model requires"
        )
    return indices


def compute_weight_unit(graph: sp.csr_array) -> float:
    """Return the median edge weight of `graph`, or 1 if it is unweighted."""
    return float(np.median(graph.data) or 1) if (graph.data != 1).any() else 1.0


def compute_log_degrees(dataset: Dataset) -> list[NDArray]:
    """Return log(1 + degree), of shape (n_nodes,), for each graph of `dataset`."""
    return [np.log1p(np.diff(graph.indptr)) for graph in dataset.graphs.values()]


def build_adjacency_features(dataset: Dataset) -> sp.csr_array:
    """Return the 0/1 pattern of A + I, where A is the sum of the graphs of `dataset`."""
    identity = sp.eye_array(dataset.node_count, dtype=np.float32, format="csr")
    return sum(dataset.graphs.values(), identity).sign()
