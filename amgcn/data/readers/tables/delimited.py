"""Parsing of delimited text with Arrow's CSV reader. Every row must have the same width."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from amgcn.data.readers.tables.layout import Layout
from amgcn.data.text import COMMENT_PATTERN
from amgcn.runtime.errors import InputError, format_option

BLOCK_BYTES = 2**20


def parse_rows(
    content: bytes, layout: Layout, names: list[str], numeric_columns: Collection[str], origin: str
) -> pa.Table:
    """Parse the data rows of a text table.

    Parameters
    ----------
    content : bytes
        The file, as valid UTF-8.
    layout : Layout
        The result of `detect_layout` for `content`.
    names : list of str
        The column names.
    numeric_columns : collection of str
        The columns whose type Arrow may infer. The others remain strings.
    origin : str
        Name of the file in error messages.

    Returns
    -------
    pyarrow.Table of shape (n_rows, len(names))
        The rows, without comments and empty rows.
    """
    body = _strip_padding(content, layout) or b"\n"
    has_quotes = content.find(b'"', layout.data_offset) >= 0
    column_types = {name: pa.string() for name in names if name not in numeric_columns}
    invalid_rows = []

    def handle_invalid_row(row: csv.InvalidRow) -> str:
        if not row.text.strip(f' \t"{layout.separator}') or COMMENT_PATTERN.match(row.text):
            return "skip"
        invalid_rows.append(row)
        return "error"

    def read_csv(block_size: int, use_threads: bool) -> pa.Table:
        return csv.read_csv(
            pa.BufferReader(body),
            csv.ReadOptions(column_names=names, use_threads=use_threads, block_size=block_size + 1),
            csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=has_quotes,
                invalid_row_handler=None if use_threads else handle_invalid_row,
            ),
            csv.ConvertOptions(column_types=column_types, check_utf8=False),
        )

    try:
        try:
            rows = read_csv(max(BLOCK_BYTES, 2**12 * len(names)), use_threads=True)
        except pa.ArrowInvalid:  # a comment, an invalid row, or a row longer than a block
            rows = read_csv(min(len(body), 2**30), use_threads=False)
    except pa.ArrowInvalid as error:
        cause = _describe_invalid_row(invalid_rows[0], layout.separator) if invalid_rows else error
        raise InputError(f"{origin}: {cause}") from error
    if has_quotes:
        _require_closed_quotes(rows, layout.separator, origin)
    return _drop_empty_rows(rows, layout.separator)


def _describe_invalid_row(row: csv.InvalidRow, separator: str) -> str:
    advice = (
        "check for an unclosed quote"
        if '"' in row.text
        else f"check {format_option('sep')} and {format_option('header')}"
    )
    if separator == " ":
        advice += ". An adjacency list requires the file suffix .adjlist"
    return (
        f"data row {row.number} has {row.actual_columns} cells, expected {row.expected_columns} "
        f"({row.text[:60]!r}); {advice}"
    )


def _strip_padding(content: bytes, layout: Layout) -> bytes | memoryview:
    """Return the data rows without what Arrow cannot parse: repeated or pre-quote whitespace."""
    separator = layout.separator.encode()
    if separator == b" ":
        body = content[layout.data_offset :].replace(b"\t", b" ")
        while b"  " in body:
            body = body.replace(b"  ", b" ")
        for newline in b"\n", b"\r":
            body = body.replace(b" " + newline, newline).replace(newline + b" ", newline)
        return body.strip()
    if content.find(b'"', layout.data_offset) >= 0 and separator + b' "' in content:
        padded_quote = re.escape(separator) + rb' +"(?!"[^\r\n,;])'
        return re.sub(padded_quote, separator + b'"', content[layout.data_offset :])
    return memoryview(content)[layout.data_offset :]


def _require_closed_quotes(rows: pa.Table, separator: str, origin: str) -> None:
    """Raise if two unescaped quotes merged several rows into one cell, which Arrow accepts."""
    last_index = rows.num_columns - 1
    for index, column in enumerate(rows.columns):
        if column.type != pa.string() or not last_index:
            continue
        for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
            # Merged rows have exactly the separators that the table's width requires on each line.
            counts = [line.count(separator) for line in cell.rstrip("\r\n").split("\n")]
            if (
                len(counts) > 1
                and counts[0] == last_index - index
                and set(counts[1:-1]) <= {last_index}
                and counts[-1] in (index, last_index)
                and not (separator == "," and ", " in cell)  # commas in prose
            ):
                raise InputError(
                    f"{origin}: an unescaped quote before {cell[:30]!r} merges {len(counts)} rows "
                    'into one; remove it, or write "" for a quote within a quoted cell'
                )


def _drop_empty_rows(rows: pa.Table, separator: str) -> pa.Table:
    """Drop the empty rows and comments that a spreadsheet has padded with separators."""
    first_column, *other_columns = rows.columns
    if separator == " " and first_column.type == pa.string():
        return rows.filter(~pc.match_substring_regex(first_column, r"^[#%]+$").to_numpy())
    is_empty = np.ones(len(rows), dtype=bool)
    for column in reversed(other_columns):
        if column.type == pa.string():
            is_empty &= pc.equal(pc.ascii_trim_whitespace(column), "").to_numpy()
        else:
            is_empty &= column.is_null().to_numpy()
        if not is_empty.any():
            return rows
    if first_column.type == pa.string():
        is_empty &= pc.match_substring_regex(
            first_column, rf"^\s*$|^{COMMENT_PATTERN.pattern}"
        ).to_numpy()
    else:
        is_empty &= first_column.is_null().to_numpy()
    return rows.filter(~is_empty)
