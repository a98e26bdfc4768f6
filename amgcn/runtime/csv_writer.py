"""CSV formatting that prevents spreadsheets from evaluating text as formulas."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

FORMULA_PREFIX = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
QUOTED_CHARACTERS = re.compile('[,"\r\n]')
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def format_csv_columns(columns: Iterable[Any]) -> str:
    """Return the CSV rows of equally long `columns`. Float arrays are rounded to 6 decimals."""
    import pyarrow.compute as pc

    from amgcn.runtime.threads import map_in_threads  # imports torch

    rows = pc.binary_join_element_wise(*map_in_threads(format_csv_fields, list(columns)), ",")
    return "\n".join([*rows.to_pylist(), ""])


def format_csv_fields(column: Any) -> Any:
    """Return the CSV field of each cell of `column`, as an Arrow array of strings."""
    import pyarrow as pa

    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        return pa.array(column.astype(np.float64).round(6)).cast(pa.string())
    values = column.tolist() if isinstance(column, np.ndarray) else column
    # Each distinct value is formatted once. Alphanumeric text needs no formatting.
    formatted = {
        value: _format_cell(value)
        for value in set(values)
        if not (isinstance(value, str) and value.isalnum())
    }
    return pa.array([formatted.get(value, value) for value in values], pa.string())


def format_csv_rows(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as CSV text, with None as an empty field."""
    return "".join(",".join(map(_format_cell, row)) + "\n" for row in rows)


def _format_cell(value: Any) -> str:
    """Return `value` as a CSV field. The csv module would leave a carriage return unquoted."""
    text = "" if value is None else str(value)
    if isinstance(value, str) and FORMULA_PREFIX.match(text) and not PLAIN_NUMBER.fullmatch(text):
        text = f"'{text}"  # a leading apostrophe makes a spreadsheet treat the field as text
    return '"' + text.replace('"', '""') + '"' if QUOTED_CHARACTERS.search(text) else text
