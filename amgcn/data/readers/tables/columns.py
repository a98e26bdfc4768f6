"""Kind inference and parsing of feature columns.

A column's kind is stored in saved models, as one of these strings:

- "number"
- "date" or "date FORMAT"
- "vector WIDTH": a list of numbers in each cell. An all-missing batch does not show the width.
- "items": a set in each cell.
- "category"
- "text"

The empty string stands for no kind: as an argument, the kind is to be inferred; as a result, the
column is not a feature.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from amgcn.data.precision import select_float_type
from amgcn.data.readers.tables.arrow_types import decode_spark_vectors, is_spark_vector
from amgcn.data.readers.tables.dates import DATE_KIND, DATE_PATTERN, parse_dates
from amgcn.data.readers.tables.layout import LayoutHints
from amgcn.data.readers.tables.table import Table, open_table
from amgcn.data.text import File
from amgcn.data.tfidf import is_prose
from amgcn.data.values import (
    MISSING_VALUES,
    decode_values,
    factorize_canonical,
    factorize_values,
    find_near_duplicates,
)
from amgcn.kernels.matrices import stack_columns, to_fastest_layout
from amgcn.runtime.arrays import Matrix, build_csr
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError, format_examples, format_option
from amgcn.runtime.memory import require_memory

logger = logging.getLogger(__name__)

VECTOR_KIND = "vector"
GROUPING_CHARACTERS = " '\xa0\u202f"  # thousands separators that are never a decimal separator
# By decimal separator. The other one of point and comma may separate the thousands.
NUMBER_PATTERNS = {
    decimal: (
        rf"[-+]?(((\d+|[1-9]\d?\d?([{thousands}{GROUPING_CHARACTERS}]\d{{3}})+)([{decimal}]\d*)?"
        rf"|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)"
    )
    for decimal, thousands in ((".", ","), (",", "."))
}
# Also matches amounts of money and percentages, which are reported and not parsed.
NUMBER_LIKE_PATTERN = r"[-+(]?[$€£]?\s?[-+]?\d[\d.,'\s\x{a0}\x{202f}]*(e[-+]?\d+)?\s?[-%$€£)]?"
ITEM_PATTERN = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan)"
LIST_PATTERN = rf"(?s)\[(\s*|[\s'\"].*|[-\d.].*)\]|\(?{ITEM_PATTERN}([,;|\s]+{ITEM_PATTERN})*\)?"
SMALL_CARDINALITY = 5  # a column with at most this many distinct strings is never an identifier
LARGE_CARDINALITY = 100  # a column with more distinct strings may be text, even if they repeat


class _ParsedColumn(NamedTuple):
    kind: str
    values: Any = None  # of shape (n_rows,), or (n_rows, n_components)
    component_names: Sequence[object] | None = None  # for the kinds vector and items


def parse_feature_columns(
    rows: pa.Table,
    origin: str,
    kinds: Mapping[str, str],
    decimal: str | None = ".",
    is_prediction: bool = False,
) -> dict[str, Any]:
    """Parse every column of `rows` as a feature.

    Parameters
    ----------
    rows : pyarrow.Table of shape (n_nodes, n_columns)
        The candidate feature columns.
    origin : str
        Name of the table in messages.
    kinds : mapping of str to str
        Declared or stored kinds, by column name. The other columns' kinds are inferred.
    decimal : {".", ",", None}, default="."
        The table's decimal separator; None if it is unknown.
    is_prediction : bool, default=False
        Whether `kinds` comes from a saved model.

    Returns
    -------
    dict
        The keyword arguments `features`, `columns`, `categories`, `texts` and `kinds` of `Dataset`.
    """
    blocks: list[Matrix] = []
    fields: dict[str, Any] = {"columns": [], "categories": {}, "texts": {}, "kinds": {}}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        kind, values, component_names = _parse_column(
            column, f"{origin}: column {name}", kinds.get(name, ""), decimal, is_prediction
        )
        if not kind:
            continue
        fields["kinds"][name] = kind
        if kind == "category":
            fields["categories"][name] = values
            if name not in kinds and (duplicates := find_near_duplicates(sorted(set(values)))):
                logger.info(
                    f"{origin}: column {name} has the similar values "
                    f"{format_examples(duplicates)}, which remain two categories"
                )
        elif kind == "text":
            fields["texts"][name] = values
        else:
            blocks.append(values)
            fields["columns"] += (
                [name]
                if component_names is None
                else [f"{name}[{component}]" for component in component_names]
            )
    features = stack_columns(blocks, len(rows), select_float_type(*blocks))
    return {"features": to_fastest_layout(features), **fields}


def parse_numbers(
    column: pa.ChunkedArray, origin: str, decimal: str | None = "."
) -> NDArray | None:
    """Parse a column of numbers or booleans.

    Parameters
    ----------
    column : ChunkedArray of length n_rows
        Of any type. Strings may have thousands separators.
    origin : str
        Name of the column in error messages.
    decimal : {".", ",", None}, default="."
        The table's decimal separator; None if it is unknown.

    Returns
    -------
    ndarray of shape (n_rows,) or None
        NaN where a cell is missing. None if any other cell is not a number.

    Raises
    ------
    InputError
        If a point or comma may separate either thousands or decimals.
    """
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy()
    if decimal == "." and not pa.types.is_temporal(column.type):
        with suppress(pa.ArrowException):
            return column.cast(pa.float64()).to_numpy()
    cells = pc.replace_substring_regex(_normalise_cells(column), "^true$", "1")
    cells = pc.replace_substring_regex(cells, "^false$", "0")
    separators = [
        separator
        for separator, pattern in NUMBER_PATTERNS.items()
        if _compute_match_rate(cells, pattern) == 1
    ]
    if not separators:
        return None
    if len(separators) == 2 and decimal != ",":
        # In a semicolon-separated file, 1.050 in a column with 950 may be an integer too.
        is_point_ambiguous = decimal is None and _compute_match_rate(cells, r"-?\d{3}") > 0
        ambiguous = cells.filter(_match_cells(cells, ".*[.,].*" if is_point_ambiguous else ".*,.*"))
        if len(ambiguous):
            raise InputError(
                f"{origin}: the separator in {format_examples(ambiguous[:2].to_pylist())} may "
                "delimit thousands or decimals; write numbers like 1234.5"
            )
    decimal = decimal if decimal in separators else separators[0]
    thousands = "," if decimal == "." else "."
    cells = pc.replace_substring_regex(cells, f"[{thousands}{GROUPING_CHARACTERS}]", "")
    return pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy()


def require_numbers(table: Table, rows: pa.Table, name: str, parameter: str) -> NDArray:
    """Parse the column `name` of `rows`, or raise an `InputError` about the option `parameter`."""
    origin = f"{table.origin}: column {name}"
    numbers = parse_numbers(rows[name], origin, table.decimal)
    if numbers is None:
        noun = parameter.removesuffix("s")
        raise InputError(
            f"{origin} is read as a numeric {noun}, but holds text; correct it, or select the "
            f"{noun} column with {format_option(parameter, python=f'the name {parameter}')}",
            parameter=parameter,
            value=name,
        )
    return numbers


def read_number_table(file: File) -> NDArray:
    """Read a `file` of finite numbers, with an optional header, as a 2-dimensional array."""
    with collect_messages(propagate=False):
        table = open_table(file, LayoutHints())
    if not isinstance(table, Table):
        require_memory(8.0 * table.shape[0] * table.shape[1], str(file), "store it in an .npz")
        return table if isinstance(table, np.ndarray) else table.toarray()
    if not table.names:
        return np.empty((0, 1))
    columns = []
    for position, column in enumerate(table.read(()).columns, 1):
        numbers = parse_numbers(column, f"{file}: column {position}", table.decimal)
        if numbers is not None and position == len(table.names) > 1 and np.isnan(numbers).all():
            break  # the rows have a trailing separator
        if numbers is None or not np.isfinite(numbers).all():
            is_valid = _match_cells(_normalise_cells(column), r"[-+.,\de]+").fill_null(False)
            raise InputError(
                f"{file}: column {position} must hold finite numbers such as 0.5, got "
                + format_examples(column.filter(pc.invert(is_valid))[:1].to_pylist())
            )
        columns.append(numbers)
    return np.array(columns, dtype=np.float64).T


def _parse_column(
    column: pa.ChunkedArray, origin: str, kind: str, decimal: str | None, is_prediction: bool
) -> _ParsedColumn:
    """Parse `column` as `kind`, or as the kind that its Arrow type or its content implies."""
    if is_spark_vector(column.type):
        matrix = decode_spark_vectors(column, origin, _get_stored_width(kind))
        return _ParsedColumn(f"{VECTOR_KIND} {matrix.shape[1]}", matrix, range(matrix.shape[1]))
    if is_prediction and kind in ("category", "text"):  # even if the cells look like lists
        return _ParsedColumn(kind, decode_values(*factorize_canonical(column)))
    if pa.types.is_struct(column.type) or pa.types.is_map(column.type):
        return _ParsedColumn("")
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
        kind = kind or "category"
    if pa.types.is_duration(column.type):
        return _ParsedColumn("number", column.to_numpy() / np.timedelta64(1, "s"))
    if kind.startswith((VECTOR_KIND, "items")) or (column.type.num_fields and kind != "text"):
        return _parse_lists(column, origin, kind)
    if kind in ("", "number") and (numbers := parse_numbers(column, origin, decimal)) is not None:
        # Testing the first value avoids a pass over most columns.
        is_empty = not kind and np.isnan(numbers[:1]).all() and np.isnan(numbers).all()
        return _ParsedColumn("" if is_empty else "number", numbers)
    return _parse_strings(column, origin, kind, decimal)


def _parse_strings(
    column: pa.ChunkedArray, origin: str, kind: str, decimal: str | None
) -> _ParsedColumn:
    """Parse a non-numeric `column` as dates, lists, categories or text."""
    cells = _normalise_cells(column)
    if kind.startswith(DATE_KIND) or (not kind and _compute_match_rate(cells, DATE_PATTERN) > 0.5):
        return _ParsedColumn(*parse_dates(column, origin, kind))
    if _has_list_syntax(cells, kind):
        return _parse_lists(column, origin, kind)
    if kind == "number" or (not kind and _compute_match_rate(cells, NUMBER_LIKE_PATTERN) > 0.5):
        is_number = _match_cells(cells, NUMBER_PATTERNS[decimal or "."])
        invalid_cells = cells.filter(pc.invert(is_number)).unique()[:4].to_pylist()
        raise InputError(
            f"{origin} holds numbers, but also {format_examples(invalid_cells, 3)}; write plain "
            "numbers like 1234.5 and leave missing values blank"
            + ("" if kind else _format_kind_advice("convert it to the category dtype, or drop it"))
        )
    codes, values = factorize_canonical(column)
    kind = kind or _infer_string_kind(values, len(cells) - cells.null_count)
    return _ParsedColumn(kind, decode_values(codes, values))


def _has_list_syntax(cells: pa.ChunkedArray, kind: str) -> bool:
    """Return whether the strings in `cells`, in a column of this `kind`, are serialised lists."""
    if kind == "category":
        return cells.null_count < len(cells) and _compute_match_rate(cells, r"\[.*\]") == 1
    return (
        not kind
        and _compute_match_rate(cells, LIST_PATTERN) == 1
        # Brackets, or at least three items.
        and _compute_match_rate(cells, r"(?s)\[.*|.*([,;|\s].+){2}") > 0.3
    )


def _infer_string_kind(values: list[str], cell_count: int) -> str:
    """Return the kind of a column with the distinct `values` in `cell_count` non-missing cells."""
    is_mostly_unique = len(values) > max(cell_count / 2, SMALL_CARDINALITY)
    if is_mostly_unique:
        return "text" if is_prose(values, 2) else ""  # single words are identifiers
    if len(values) > LARGE_CARDINALITY and is_prose(values, 4):
        return "text"
    return "" if len(values) == 1 else "category"


def _parse_lists(column: pa.ChunkedArray, origin: str, kind: str) -> _ParsedColumn:
    """Parse numeric lists of equal length as vectors, and other lists as multi-hot sets."""
    items, lengths = _flatten_lists(column)
    width = lengths.max() or _get_stored_width(kind)
    numbers = None if kind in ("items", "category") else parse_numbers(items, origin)
    if numbers is not None and np.isin(lengths, (0, width)).all():
        matrix = np.full((len(lengths), width), np.nan, select_float_type(numbers))
        matrix[lengths > 0] = numbers.reshape(-1, max(width, 1))
        return _ParsedColumn(f"{VECTOR_KIND} {width}", matrix, range(width))
    # Fractional and negative numbers cannot be the indices of items.
    if kind.startswith(VECTOR_KIND) or (
        numbers is not None and ((numbers % 1 != 0) | (numbers < 0)).any()
    ):
        raise InputError(
            f"{origin} must hold lists of numbers of one length, got lengths from {lengths.min()} "
            f"to {width}; correct the lists{_format_kind_advice('drop the column')}"
        )
    codes, values = factorize_canonical(items)
    order = sorted(range(len(values)), key=lambda index: (len(values[index]), values[index]))
    coordinates = np.repeat(np.arange(len(lengths)), lengths), np.argsort(order)[codes]
    counts = build_csr((np.ones(len(codes), np.float32), coordinates), (len(lengths), len(values)))
    return _ParsedColumn("items", counts.sign(), [values[index] for index in order])


def _flatten_lists(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, NDArray]:
    """Return the concatenated items of native or serialised lists, and each list's length."""
    if not column.type.num_fields:
        cells = pc.utf8_trim(_normalise_cells(column), "[]() \n")
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        is_quoted = _compute_match_rate(cells, r"['\"].*") > 0.5
        column = pc.split_pattern_regex(
            pc.utf8_trim(cells, "'\""), r"['\"],?\s*['\"]" if is_quoted else r"[,;|\s]+"
        )
    items = pc.list_flatten(column)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if hasattr(items.type, "list_size"):  # a tensor stored as nested fixed-size lists
        items, inner_lengths = _flatten_lists(items)
        lengths = lengths * inner_lengths.max(initial=0)
    return items, lengths


def _get_stored_width(kind: str) -> int:
    """Return the width in a vector `kind`, or 0 if it states none."""
    return int(kind.partition(" ")[2] or 0)


def _format_kind_advice(python_advice: str) -> str:
    """Return the clause that says how to override the inferred kind of a column."""
    flag_advice = "pass the column to --categorical, --text or --ignore"
    return f", or {flag_advice if IS_COMMAND_LINE.get() else python_advice}"


def _normalise_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` as trimmed lower-case strings, with nulls for `MISSING_VALUES`."""
    if column.type not in (pa.string(), pa.large_string()):
        column = pa.chunked_array([decode_values(*factorize_values(column))], pa.string())
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(column)), "−", "-")
    return pc.if_else(pc.is_in(cells, pa.array(MISSING_VALUES, cells.type)), None, cells)


def _match_cells(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _compute_match_rate(cells: pa.ChunkedArray, pattern: str) -> float:
    """Return the fraction of the non-null `cells` that match `pattern`; 1 if there are none."""
    rate = pc.mean(_match_cells(cells, pattern)).as_py()
    return 1 if rate is None else rate
