"""Detection and parsing of the time columns of node and edge tables."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from amgcn.data.readers.tables.columns import parse_numbers
from amgcn.data.readers.tables.dates import DATE_KIND, DATE_PATTERN, parse_timestamps
from amgcn.data.readers.tables.table import HEAD_ROW_COUNT, Table, split_column_name
from amgcn.data.values import MISSING_VALUES, factorize_values, parse_number
from amgcn.runtime.errors import InputError, format_examples, format_option

SECONDS_FROM_1970_TO_2000 = 946_684_800
DECIMAL_COUNT = 6  # of a date's seconds, so that equal dates in two formats are equal numbers
MIN_TIMESTAMP = 10**7  # less than the date 19000101, and than a Unix time in seconds
# Matches the words of a name, joined by spaces. A travel_time is a duration, and does not match.
TIME_NAME_PATTERN = re.compile(
    r"((edge|event|start|end|creat\w+|tx|trans\w*|unix) ?)?time( ?step)?"
    r"|(.* )?(time ?stamp|date|date ?time|year|ts)s?|.+ at"
    r"|t|day|week|month|step|period|when|since|created"
)


class Times(NamedTuple):
    """A parsed time column.

    Attributes
    ----------
    values : ndarray of shape (n_rows,)
        Finite float64 numbers. Dates are seconds since 1970 in UTC.
    kind : str
        "number", or the kind of a date column, which includes its format.
    """

    values: NDArray
    kind: str


def is_date_kind(kind: str | None) -> bool:
    """Return whether `kind` is the kind of a date column."""
    return bool(kind and kind.startswith(DATE_KIND))


def read_times(
    table: Table, rows: pa.Table, name: str, parameter: str, stored_kind: str | None = None
) -> Times:
    """Parse the column `name` of `rows`, in which every cell must be a number, or else a date.

    Parameters
    ----------
    table : Table
    rows : pyarrow.Table
        The rows of `table`.
    name : str
    parameter : {"time", "edge_time"}
        The option that errors name.
    stored_kind : str, optional
        The `Times.kind` of the training data.
    """
    if not len(rows):
        return Times(np.empty(0), stored_kind or "number")
    origin = f"{table.origin}: column {name} ({format_option(parameter)})"
    try:
        times = _parse_times(rows[name], origin, table.decimal, stored_kind)
    except InputError as error:
        raise InputError(*error.args, parameter=parameter, value=name) from error
    missing_rows = np.flatnonzero(~np.isfinite(times.values))
    if len(missing_rows):
        raise InputError(
            f"{origin} has no time in {len(missing_rows):,} of {len(rows):,} rows, first in data "
            f"row {missing_rows[0] + 1}; supply the times, or remove those rows",
            parameter=parameter,
            value=name,
        )
    if stored_kind and is_date_kind(stored_kind) != is_date_kind(times.kind):
        raise InputError(
            f"{origin} must hold {describe_time_kind(stored_kind)}, as in training, got "
            f"{describe_time_kind(times.kind)}",
            parameter=parameter,
            value=name,
        )
    return times


def describe_time_kind(kind: str) -> str:
    """Return "dates" or "numbers", for a message about a time column of this `kind`."""
    return "dates" if is_date_kind(kind) else "numbers"


def _parse_times(
    column: pa.ChunkedArray, origin: str, decimal: str | None, stored_kind: str | None
) -> Times:
    """Parse `column`, with NaN for missing cells."""
    kind = stored_kind if stored_kind and is_date_kind(stored_kind) else DATE_KIND
    if pa.types.is_duration(column.type):
        return Times(column.to_numpy() / np.timedelta64(1, "s"), "number")
    has_dates = _has_dates([str(cell) for cell in column[:HEAD_ROW_COUNT].to_pylist()])
    if has_dates and kind == DATE_KIND and pa.types.is_string(column.type):
        with suppress(pa.ArrowException):  # much faster than pandas, but only for plain ISO 8601
            column = column.cast(pa.timestamp("us"))
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        seconds = (column.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return Times(seconds.round(DECIMAL_COUNT), kind)
    if not has_dates:
        numbers = parse_numbers(column, origin, decimal)
        if numbers is not None:
            return Times(numbers.astype(np.float64), "number")
    try:
        kind, seconds = parse_timestamps(column, origin, kind)
    except InputError as error:
        cells = [cell for cell in factorize_values(column)[1] if cell.lower() not in MISSING_VALUES]
        if _has_dates(cells):
            invalid = [cell for cell in cells if not re.fullmatch(DATE_PATTERN, cell.lower())]
        else:
            invalid = [cell for cell in cells if parse_number(cell) is None]
        if not invalid:
            raise
        raise InputError(
            f"{origin} must hold only numbers or only dates such as 2024-12-31, got "
            f"{format_examples(invalid, 3)}"
        ) from error
    return Times((seconds + SECONDS_FROM_1970_TO_2000).round(DECIMAL_COUNT), kind)


def _has_dates(cells: list[str]) -> bool:
    """Return whether most of the non-missing `cells` are dates."""
    cells = [cell.lower() for cell in cells if cell.lower() not in MISSING_VALUES]
    return 2 * sum(bool(re.fullmatch(DATE_PATTERN, cell)) for cell in cells) > len(cells)


def has_time_name(name: str) -> bool:
    """Return whether the column `name` is named like a time, such as timestamp or created_at."""
    return bool(TIME_NAME_PATTERN.fullmatch(" ".join(split_column_name(name))))


def find_time_columns(table: Table, names: Iterable[str]) -> list[str]:
    """Return the `names` whose first cells are dates, Unix times, or numbers with a time's name."""
    time_names = []
    for name in names:
        cells = table.get_head_cells(name)
        numbers = np.array([number for number in map(parse_number, cells) if number is not None])
        is_numeric_time = 2 * len(numbers) > len(cells) and (
            has_time_name(name) or max(MIN_TIMESTAMP, numbers.max() / 10) < numbers.min()
        )
        if is_numeric_time or _has_dates(cells):
            time_names.append(name)
    return time_names
