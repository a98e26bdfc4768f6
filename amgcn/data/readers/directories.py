"""A directory of .npy or Parquet files, in which each file is one key of an .npz."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.errors import InputError, format_examples
from amgcn.runtime.scratch import allocate_array, map_npy, release_pages

SUFFIXES = ".npy", ".parquet"
PARQUET_BATCH_ROWS = 2**15


class ArrayDirectory(Mapping[str, NDArray]):
    """The arrays in `directory`, by file stem. Large arrays are memory-mapped."""

    def __init__(self, directory: Path) -> None:
        files = [f for f in sorted(directory.glob("[!.]*")) if f.suffix.lower() in SUFFIXES]
        self.files = {file.stem: file for file in files}
        if duplicates := [file.stem for file in files if self.files[file.stem] != file]:
            raise InputError(
                f"{directory} has {format_examples(duplicates)} both as .npy and as Parquet"
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, key: str) -> NDArray:
        file = self.files[key]
        return map_npy(file) if file.suffix.lower() == ".npy" else _read_parquet_array(file)


def _read_parquet_array(path: Path) -> NDArray:
    """Read one column of any type, several numeric columns, or lists of equal length."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from amgcn.data.readers.tables.nodes import ID_COLUMN_NAMES

    file = pq.ParquetFile(path)
    names = file.schema_arrow.names
    column_types = [getattr(type_, "storage_type", type_) for type_ in file.schema_arrow.types]
    if len(names) == 1 and not column_types[0].num_fields:
        return file.read().column(0).to_numpy()
    is_numeric = all(
        pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_boolean(type_)
        for type_ in (getattr(type_, "value_type", type_) for type_ in column_types)
    )
    if not is_numeric or any(
        name.lower() in ID_COLUMN_NAMES or name.startswith("__index") for name in names
    ):
        raise InputError(
            f"{path} has ids or text, but the files of a directory are matched by row; for "
            "tables, use --nodes and --edges"
        )
    matrix = None
    start = 0
    for batch in file.iter_batches(PARQUET_BATCH_ROWS):
        columns = [getattr(column, "storage", column) for column in batch.columns]  # tensor types
        columns = [column.flatten() if column.type.num_fields else column for column in columns]
        block = np.hstack([column.to_numpy(False).reshape(len(batch), -1) for column in columns])
        if matrix is None:
            matrix = allocate_array((file.metadata.num_rows, block.shape[1]), block.dtype)
        matrix[start : start + len(block)] = block.astype(matrix.dtype, casting="safe")
        start += len(block)
    release_pages()
    return np.empty((0, len(names))) if matrix is None else matrix
