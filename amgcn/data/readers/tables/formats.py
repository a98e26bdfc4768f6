"""Readers of Parquet, JSON, Excel, Matrix Market, label lists and DataFrames."""

import csv
import io
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from amgcn.data.frames import is_arrow_stream
from amgcn.data.text import COMMENT_PATTERN
from amgcn.data.values import MISSING_VALUES, normalize_text, to_text
from amgcn.runtime.errors import InputError, format_examples, format_option, import_extra
from amgcn.runtime.memory import open_zip

logger = logging.getLogger(__name__)


def read_parquet(content: bytes, origin: str) -> pa.Table:
    """Read the `content` of a Parquet file, which error messages call `origin`."""
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{origin} is damaged or truncated: {error}") from error
    return _restore_pandas_index(rows)


def read_parquet_directory(path: Path) -> pa.Table:
    """Read the Parquet files under `path`, with Hive's key=value directories as columns."""
    import pyarrow.dataset

    try:
        dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
        if not dataset.files:
            raise InputError(f"{path} is a directory without Parquet files")
        schemas = [dataset.schema, *(part.physical_schema for part in dataset.get_fragments())]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        rows = pyarrow.dataset.dataset(path, schema, "parquet", partitioning="hive").to_table()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is a directory, but not a Parquet dataset: {error}") from error
    return _restore_pandas_index(rows)


def _restore_pandas_index(rows: pa.Table) -> pa.Table:
    """Make the index the first column. pandas stores it last, and a RangeIndex only as metadata."""
    for index in (rows.schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, str) and index in rows.column_names:
            name = "" if index.startswith("__index") else index
            rows = rows.drop_columns(index).add_column(0, name, rows[index])
        elif isinstance(index, dict) and (
            index["name"] or (index["start"], index["step"]) != (0, 1)
        ):
            cells = pa.array(range(index["start"], index["stop"], index["step"]))
            if len(cells) == len(rows):  # in a dataset, the metadata describes only one file
                rows = rows.add_column(0, index["name"] or "", cells)
    return rows


def read_json(content: bytes, origin: str) -> pa.Table:
    """Read `content` as JSON Lines, a list of objects, {id: object} or {id: list of features}."""
    try:
        if re.search(rb"\}\s*\n\s*\{", content):
            document = [json.loads(line) for line in content.splitlines() if line.strip()]
        else:
            document = json.loads(content)
        if isinstance(document, dict):
            document = [
                {"id": node_id} | (value if isinstance(value, dict) else {"features": value})
                for node_id, value in document.items()
            ]
        return build_table(document)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{origin} must be valid JSON: a list of objects, one object on each line, or an "
            "object that maps ids to features"
        ) from error


def build_table(rows: list[dict[str, Any]]) -> pa.Table:
    """Build a table with one column for each key that occurs in any of `rows`."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _build_column([row.get(name) for row in rows]) for name in names})


def convert_frame_to_arrow(frame: Any) -> pa.Table:
    """Convert a pandas DataFrame, or any `frame` that exports an Arrow stream, to Arrow."""
    if is_arrow_stream(frame):
        return pa.table(frame)
    columns = [_build_column(column) for _, column in frame.items()]
    return pa.table(columns, names=list(map(str, frame.columns)))


def _build_column(cells: Any) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except pa.ArrowException, TypeError, OverflowError:  # mixed types, or tensors in cells
        return pa.array(
            [to_text(cell.tolist() if hasattr(cell, "tolist") else cell) for cell in cells]
        )


def read_label_lists(content: bytes, is_column_name: Callable[[str], bool]) -> pa.Table | None:
    """Read lines that hold an id and any number of labels, separated by whitespace.

    Parameters
    ----------
    content : bytes
        UTF-8 text.
    is_column_name : callable
        Tests whether a cell is a known column name.

    Returns
    -------
    pyarrow.Table of shape (n_rows, 2) or None
        The ids, and their labels joined by ";". None if `content` is an ordinary table.
    """
    lines = (line for line in content.decode().splitlines() if not COMMENT_PATTERN.match(line))
    rows = list(filter(None, map(str.split, lines)))
    if b'"' in content or not rows:
        return None
    header = rows.pop(0) if all(map(is_column_name, rows[0])) else ["id", "label"]
    widths = set(map(len, rows))
    is_indicator_matrix = len(widths) == 1 and all(
        normalize_text(cell) in {"0", "1", "-1", *MISSING_VALUES}
        for row in rows[1:]
        for cell in row[1:]
    )
    if len(header) != 2 or widths <= {2} or is_indicator_matrix:
        return None
    labels = [";".join(row[1:]) or "[]" for row in rows]
    return pa.table([[row[0] for row in rows], labels], names=header)


def convert_excel_to_csv(content: bytes, origin: str, sheet_name: str) -> bytes:
    """Convert one sheet of a workbook to CSV, so that its header is detected as in a text file.

    Parameters
    ----------
    content : bytes
        An .xlsx file.
    origin : str
        Name of the file in messages.
    sheet_name : str
        The sheet to read, in lower case. If there is no such sheet, the largest one is read.

    Returns
    -------
    bytes
        The sheet without its empty columns.
    """
    with open_zip(Path(origin), content=content) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError(
                f"{origin} is a zip archive, not a table; extract it, or pass it to "
                f"{format_option('dataset')}"
            )
    openpyxl = import_extra("openpyxl", "excel")
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about unknown styles
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some writers store incorrect dimensions
                sheets[sheet.title] = [list(map(to_text, row)) for row in sheet.values]
    except (KeyError, ValueError, TypeError, SyntaxError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{origin} is damaged: {error}") from error
    title = max(
        sheets, key=lambda name: (normalize_text(name) == sheet_name, sum(map(len, sheets[name])))
    )
    if len(sheets) > 1:
        logger.info(f"{origin}: read the sheet {title!r}, of {format_examples(sheets)}")
    indices = sorted({index for row in sheets[title] for index, cell in enumerate(row) if cell})
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [row[index] if index < len(row) else "" for index in indices] for row in sheets[title]
    )
    return buffer.getvalue().encode()


def read_matrix_market(content: bytes, origin: str) -> Any:
    """Read the `content` of a Matrix Market file as an ndarray or a sparse array."""
    from scipy.io import mminfo, mmread

    try:
        entry_count = mminfo(io.BytesIO(content))[2]
        if entry_count > 2 * len(content):  # mmread would allocate them all first
            raise ValueError(f"its header states {entry_count:,} entries in {len(content):,} bytes")
        return mmread(io.BytesIO(content), spmatrix=False)
    except (ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{origin} is not a valid Matrix Market file: {error}") from error
