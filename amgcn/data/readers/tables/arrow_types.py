"""Conversion of uncommon Arrow column types to the types that the readers support."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from amgcn.runtime.arrays import Matrix, build_csr
from amgcn.runtime.errors import InputError
from amgcn.runtime.memory import require_memory

SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
REPLACEMENT_TYPES = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
    pa.float16().id: pa.float32(),
}


def normalise_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` with UUIDs as strings, tensors as flat lists, and no view or float16 type."""
    if isinstance(column.type, pa.UuidType):
        cells = [None if cell is None else str(cell) for cell in column.to_pylist()]
        return pa.chunked_array([cells], pa.string())
    if (
        isinstance(column.type, pa.BaseExtensionType)
        and column.type.extension_name != "pandas.period"
    ):
        column = pa.chunked_array(
            [chunk.storage for chunk in column.chunks], column.type.storage_type
        )
    supported_type = _get_supported_type(column.type)
    return column if supported_type == column.type else column.cast(supported_type)


def _get_supported_type(data_type: pa.DataType) -> pa.DataType:
    """Apply `REPLACEMENT_TYPES` to `data_type`, or to the values of a dictionary or list type."""
    is_dictionary = pa.types.is_dictionary(data_type)
    if not is_dictionary and not hasattr(data_type, "value_field"):
        return REPLACEMENT_TYPES.get(data_type.id, data_type)
    value_type = _get_supported_type(data_type.value_type)
    if value_type == data_type.value_type:
        return data_type
    return pa.dictionary(pa.int32(), value_type) if is_dictionary else pa.large_list(value_type)


def is_spark_vector(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is the struct in which Spark ML stores a vector."""
    return pa.types.is_struct(data_type) and data_type.names == SPARK_VECTOR_FIELDS


def decode_spark_vectors(column: pa.ChunkedArray, origin: str, default_width: int) -> Matrix:
    """Convert a column of Spark ML's dense and sparse vectors to a matrix.

    Parameters
    ----------
    column : ChunkedArray of length n_rows
        Structs with the fields `SPARK_VECTOR_FIELDS`.
    origin : str
        Name of the column in error messages.
    default_width : int
        Width of the result if every vector is null.

    Returns
    -------
    csr_array of shape (n_rows, width)
        A null vector becomes a row of NaN.
    """
    types, sizes, indices, values = column.flatten()
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    is_null = types.is_null().to_numpy()
    is_sparse = pc.equal(types, 0).fill_null(False).to_numpy()
    widths = np.unique(np.where(is_sparse, sizes.fill_null(0).to_numpy(), lengths)[~is_null])
    if len(widths) > 1:
        raise InputError(
            f"{origin} must hold vectors of one size, got sizes from {widths[0]} to {widths[-1]}"
        )
    width = int(widths.max(initial=0)) or default_width
    require_memory(width * (100 + 12 * int(is_null.sum())), origin, "use shorter vectors")
    offsets = np.r_[0, np.cumsum(lengths)]
    row_indices = np.repeat(np.arange(len(column)), lengths)
    column_indices = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    try:
        column_indices[np.repeat(is_sparse, lengths)] = pc.list_flatten(indices.filter(is_sparse))
        entries = pc.list_flatten(values).to_numpy()
        matrix = build_csr((entries, (row_indices, column_indices)), (len(column), width))
    except ValueError as error:
        raise InputError(f"{origin} has an invalid Spark vector: {error}") from error
    if is_null.any():
        matrix += sp.csr_array(np.where(is_null, np.nan, 0)[:, None]) @ sp.csr_array(
            np.ones((1, width))
        )
    return matrix
