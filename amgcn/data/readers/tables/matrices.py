"""Matrices among the edge inputs: their ids, and the largest entries of a similarity matrix."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.readers.tables.columns import parse_numbers
from amgcn.data.readers.tables.table import Table
from amgcn.data.values import decode_values, factorize_values, match_values, parse_number
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_examples

logger = logging.getLogger(__name__)

SIMILARITY_NEIGHBOUR_COUNT = 64
MIN_SIMILARITY_DENSITY = 0.25  # of a matrix without a full diagonal
BLOCK_ENTRIES = 2**22
MAX_UNREFERENCED_NODES = 100_000  # rows of a matrix that neither an entry nor a table refers to


class IdMatrix(NamedTuple):
    """A dense or sparse matrix, with the ids of its rows and columns if the input has them.

    Without ids, it `follows_rows` of the node tables, or else may be numbered by their integer ids.
    """

    values: Any
    row_ids: list[str] | None = None
    column_ids: list[str] | None = None
    follows_rows: bool = False


def load_array(path: Path) -> NDArray:
    """Memory-map the 2-dimensional numeric array in the .npy file `path`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path.name} is not a .npy file of numbers: {error}") from error
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InputError(f"{path.name} must hold one 2-dimensional array of real numbers")
    return array


def parse_matrix(table: Table, rows: pa.Table, names: list[str]) -> NDArray | None:
    """Return the columns `names` with 0 for missing cells, or None unless all are numeric."""
    columns = []
    for name in names:
        column = parse_numbers(rows[name], table.origin, table.decimal)
        if column is None:
            return None
        columns.append(column)
    return np.nan_to_num(np.array(columns).T, copy=False)


def read_square_matrix(table: Table, rows: pa.Table) -> IdMatrix | None:
    """Read a square table of numbers, with optional ids in its header and first column."""
    names = table.names
    if len(rows) < 4 or len(names) - len(rows) not in (0, 1):
        return None
    if len(names) > len(rows):
        ids = decode_values(*factorize_values(rows[0])).tolist()
        order = match_values(ids, names[1:])
        if order.min() < 0:
            return None
        names = [names[1 + index] for index in order]
    else:
        ids = names if table.has_header and names != list(map(str, range(len(names)))) else None
    values = parse_matrix(table, rows, names)
    return None if values is None else IdMatrix(values, ids, ids)


def read_labelled_matrix(table: Table, rows: pa.Table) -> IdMatrix:
    """Read a table of numbers whose header and first column hold ids, or raise `InputError`.

    If both axes have the same ids, the columns are returned in the order of the rows.
    """
    row_ids = decode_values(*factorize_values(rows[0])).tolist()
    if len(set(row_ids) - {""}) < len(row_ids):
        raise InputError(
            f"{table.origin} is read as a matrix, so its first column must hold distinct row ids, "
            f"got {format_examples(row_ids, 3)}"
        )
    # A trailing separator adds a column without a name.
    names = [name for name in table.names[1:] if not name.startswith("Unnamed: ")]
    column_ids = names
    order = match_values(row_ids, names)
    if len(row_ids) == len(names) and order.min() >= 0:
        names = [names[index] for index in order]
        column_ids = row_ids
    values = parse_matrix(table, rows, names)
    if values is None:
        name = next(name for name in names if parse_matrix(table, rows, [name]) is None)
        cells = [cell for cell in factorize_values(rows[name])[1] if parse_number(cell) is None]
        raise InputError(
            f"{table.origin} is read as a matrix, so column {name} must hold numbers such as 0.5, "
            f"got {format_examples(filter(None, cells), 3)}"
        )
    return IdMatrix(values, row_ids, column_ids)


def number_matrix_rows(origin: str, size: int, ids: list[str]) -> list[str] | None:
    """Return `size` ids from 1 or from 0 if they cover `ids`; else None, to join by row."""
    for first_id in 1, 0:
        row_ids = list(map(str, range(first_id, first_id + size)))
        if (match_values(ids, row_ids) >= 0).all():
            logger.info(f"{origin}: its first row is the node with id {first_id}")
            return row_ids
    logger.info(f"{origin}: its rows are assumed to be in the node table's order")
    return None


def resembles_similarity(matrix: Any, is_context: bool) -> bool:
    """Return whether the square `matrix` holds similarities, as opposed to edges.

    Its non-zero values must vary. Unless it `is_context` for separately given links, it must also
    be dense or have a full diagonal.
    """
    if sp.issparse(matrix):
        sample = sp.csr_array(matrix)
    else:
        sample = sp.csr_array(np.nan_to_num(matrix[: _get_block_height(matrix)].astype(float)))
    if not (sample.data != sample.data[:1]).any():
        return False
    is_dense = sample.nnz > MIN_SIMILARITY_DENSITY * sample.shape[0] * sample.shape[1]
    return is_context or is_dense or bool(sample.diagonal().all())


def _get_block_height(matrix: Any) -> int:
    return max(1, BLOCK_ENTRIES // matrix.shape[1])


def list_entries(matrix: Any) -> tuple[Index, NDArray]:
    """Return the positions, of shape (n_entries, 2), and the values of the non-zero entries."""
    if not sp.issparse(matrix):
        height = _get_block_height(matrix)
        blocks = (matrix[start : start + height] for start in range(0, len(matrix), height))
        matrix = sp.vstack([sp.csr_array(np.nan_to_num(block.astype(float))) for block in blocks])
    entries = sp.coo_array(matrix)
    is_stored = entries.data != 0
    return np.column_stack(entries.coords)[is_stored], entries.data[is_stored]


def list_largest_entries(matrix: Any, count: int) -> tuple[Index, NDArray]:
    """Select the `count` largest positive entries of each row of a square `matrix`.

    The diagonal is excluded, and a tie is resolved in favour of the lower column.

    Returns
    -------
    pairs : ndarray of shape (n_entries, 2)
        Sorted by row, and then by decreasing value.
    values : ndarray of shape (n_entries,)
    """
    if sp.issparse(matrix):
        return _select_largest(*list_entries(sp.csr_array(matrix)), count)
    height = _get_block_height(matrix)
    rank = min(count + 1, matrix.shape[1])  # one of the largest may be on the diagonal
    selections = []
    for start in range(0, len(matrix), height):
        block = np.nan_to_num(matrix[start : start + height].astype(float))
        thresholds = np.partition(block, -rank, axis=1)[:, -rank, None]
        rows, columns = np.nonzero((block >= thresholds) & (block > 0))
        pairs = np.column_stack([start + rows, columns])
        selections.append(_select_largest(pairs, block[rows, columns], count))
    pair_blocks, value_blocks = zip(*selections, strict=True)
    return np.concatenate(pair_blocks), np.concatenate(value_blocks)


def _select_largest(pairs: Index, values: NDArray, count: int) -> tuple[Index, NDArray]:
    order = np.lexsort([pairs[:, 1], -values.astype(float), pairs[:, 0]])
    order = order[((pairs[:, 0] != pairs[:, 1]) & (values > 0))[order]]
    rows = pairs[order, 0]
    order = order[np.arange(len(rows)) - np.searchsorted(rows, rows) < count]
    return pairs[order], values[order]
