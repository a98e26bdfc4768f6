"""Support for the DataFrames and columns of libraries that export Arrow streams, such as polars."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.errors import InputError


def is_pandas(value: Any) -> bool:
    """Return whether `value` is a pandas Series or DataFrame, without importing pandas."""
    return hasattr(value, "iloc")


def is_frame(value: Any) -> bool:
    """Return whether `value` is a DataFrame of any library."""
    return hasattr(value, "columns")


def is_arrow_stream(value: Any) -> bool:
    """Return whether `value` is read through its Arrow stream.

    pandas exports one too, but is read directly to preserve its index and object columns.
    """
    return hasattr(value, "__arrow_c_stream__") and not is_pandas(value)


def materialize_stream(value: Any) -> Any:
    """Return an Arrow stream as a Table or a ChunkedArray, and any other `value` unchanged."""
    if not is_arrow_stream(value):
        if is_frame(type(value)) and not is_pandas(value):  # a lazy frame
            raise InputError(
                f"a {type(value).__name__} exports no Arrow stream; collect it into a DataFrame"
            )
        return value
    import pyarrow as pa

    if isinstance(value, pa.Table):
        return value
    column = pa.chunked_array(value)
    return pa.Table.from_struct_array(column) if pa.types.is_struct(column.type) else column


def get_column_names(frame: Any) -> list[str]:
    """Return the column names of a pandas DataFrame or an Arrow Table as strings."""
    return list(map(str, frame.column_names if is_arrow_stream(frame) else frame.columns))


def arrow_to_numpy(stream: Any) -> NDArray:
    """Convert `stream` to shape (n_rows,) or (n_rows, n_columns), with nulls as NaN or None."""
    import pyarrow as pa

    from amgcn.data.readers.tables.arrow_types import normalise_column

    value = materialize_stream(stream)
    if is_frame(value):
        return np.column_stack([arrow_to_numpy(column) for column in value.columns])
    column = normalise_column(value)
    is_nested = column.type.num_fields or pa.types.is_dictionary(column.type)
    if is_nested or (column.null_count and pa.types.is_integer(column.type)):
        return np.fromiter(column.to_pylist(), object, len(column))
    return column.to_numpy()
