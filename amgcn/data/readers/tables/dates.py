"""Parsing of date columns. The format is inferred at training, and stored in the column's kind."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from amgcn.data.values import MISSING_VALUES, factorize_values
from amgcn.runtime.errors import InputError, format_option

DATE_KIND = "date"  # followed by a space and the format, unless that is ISO 8601
ISO_FORMAT = "ISO8601"
WORDED_FORMATS = "%B %Y", "%b %Y", "%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y"
MONTH_PATTERN = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DAY_PATTERNS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|(19|20)\d\d-(0\d|1[012])",  # 2024-12-31, 2024-12
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d",  # 31.12.2024, 12/31/24
    rf"\d\d?[- ]{MONTH_PATTERN}[- ]\d{{2,4}}|{MONTH_PATTERN} \d\d?, \d{{4}}",  # 31-dec-24
)
DATE_PATTERN = rf"({'|'.join(DAY_PATTERNS)})([t ]\s*\d.*)?"  # with an optional time


def parse_dates(column: pa.ChunkedArray, origin: str, kind: str) -> tuple[str, NDArray]:
    """Return the result of `parse_timestamps` in days, which is the unit of a date feature."""
    kind, seconds = parse_timestamps(column, origin, kind)
    return kind, seconds / 86400


def parse_timestamps(column: pa.ChunkedArray, origin: str, kind: str) -> tuple[str, NDArray]:
    """Convert a column of dates to numbers.

    Parameters
    ----------
    column : ChunkedArray of length n_rows
        Strings or timestamps.
    origin : str
        Name of the column in error messages.
    kind : str
        The column's kind in a saved model, or "" at training. Dates in another format than the
        stored one are accepted only if they are unambiguous.

    Returns
    -------
    kind : str
        `DATE_KIND`, with the format that was used.
    seconds : ndarray of shape (n_rows,)
        Seconds since 2000-01-01 UTC; NaN where the date is missing.
    """
    import pandas as pd

    codes, values = factorize_values(column)
    cells = pd.Series(
        [None if value.lower() in MISSING_VALUES else value for value in values], dtype=object
    )
    first_cell = next(iter(cells.dropna()), "")
    stored_format = kind.removeprefix(DATE_KIND).strip()
    seconds_by_format = {}
    for date_format in filter(None, [stored_format, *_list_candidate_formats(first_cell)]):
        with suppress(ValueError):
            timestamps = pd.to_datetime(cells, format=date_format, utc=True)
            elapsed = timestamps - pd.Timestamp(2000, 1, 1, tz="UTC")
            seconds_by_format[date_format] = elapsed.dt.total_seconds().to_numpy()
        if stored_format in seconds_by_format:
            return kind, seconds_by_format[stored_format][codes]
    date_format, seconds = next(iter(seconds_by_format.items()), ("", np.empty(0)))
    if date_format and all(
        np.array_equal(seconds, other, equal_nan=True) for other in seconds_by_format.values()
    ):
        kind = DATE_KIND if date_format == ISO_FORMAT else f"{DATE_KIND} {date_format}"
        return kind, seconds[codes]
    cause = "may have the day or the month first" if date_format else "do not share one format"
    advice = (
        f", or apply {format_option('categorical', python="astype('category')")} or "
        f"{format_option('ignore', python='drop()')} to the column"
    )
    raise InputError(
        f"{origin}: its dates, such as {first_cell[:40]!r}, {cause}; use the ISO 8601 format "
        f"(2024-12-31){'' if kind else advice}"
    )


def _list_candidate_formats(cell: str) -> list[str | None]:
    """Return the formats to try for dates like `cell`; None where pandas infers no format."""
    from pandas.tseries.api import guess_datetime_format

    if re.match(r"\d\d?\.", cell):  # 31.12.2024
        day_first_options = [True]
    else:
        day_first_options = [False] if cell[:4].isdigit() else [False, True]
    sample = re.sub(r"\b12(:[\d:]+ ?[AP]M)", r"01\1", cell)  # pandas infers no format for 12 AM
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(sample, dayfirst=option) for option in day_first_options]
    return [ISO_FORMAT, "%m/%d/%y", "%d/%m/%y", "%d-%b-%y", *guesses, *WORDED_FORMATS]
