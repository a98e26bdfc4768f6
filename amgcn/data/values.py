"""Conversion and comparison of the cell values that are ids, classes, categories or column names.

Within a file, two values are equal if they differ only in surrounding whitespace or in numeric
notation (12, 12.0, 1.2e+01). Across files, letter case, inner whitespace and Unicode form are
ignored too, unless one of the files has distinct values that differ only in those.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index

MISSING_VALUES = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"])
# Does not match 007 or 12e3, which are identifiers.
NUMBER_PATTERN = re.compile(
    r"[-+]?(0|[1-9]\d*)(\.\d*(e[-+]?\d+)?|e[-+]\d+)?", re.IGNORECASE | re.ASCII
)
# Matches a line that may be a number with a sign, a point or an exponent.
NOTATION_PATTERN = re.compile(r"^([-+]|\d+[.eE])", re.MULTILINE)
CONTROL_PATTERN = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f]")  # includes ANSI colour sequences
EXACT_INTEGER_LIMIT = 2**53  # float64 represents every integer below this


def make_index_names(length: int) -> list[str]:
    """Return "0", "1", ...: the default names of `length` nodes, columns or classes."""
    return list(map(str, range(length)))


def to_text(cell: Any) -> str:
    """Convert `cell` to a string: "" if it is missing, and items joined by ";" if it is a list."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, list | tuple | set | np.ndarray):
        return ";".join(map(to_text, cell))
    if isinstance(cell, float | np.floating):
        return "" if cell != cell else _canonicalise_text(str(cell))
    if isinstance(cell, bytes):
        decoded = cell.decode(errors="surrogateescape")
        return decoded.strip() if decoded.isprintable() else f"0x{cell.hex()}"  # a binary id
    return "" if cell is None or str(cell) in ("<NA>", "NaT") else str(cell)


def parse_number(text: str) -> float | None:
    """Return `text` as a float, or None if it does not match `NUMBER_PATTERN`."""
    return float(text) if NUMBER_PATTERN.fullmatch(text) else None


def _canonicalise_text(text: str) -> str:
    """Return an integral number in integer notation, and any other `text` in Unicode NFC."""
    number = parse_number(text)
    if number is not None and number.is_integer() and abs(number) < EXACT_INTEGER_LIMIT:
        return str(int(number))
    return unicodedata.normalize("NFC", text)


def normalize_text(text: str) -> str:
    """Return a key for `text` that ignores case, whitespace, Unicode form and numeric notation."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    number = parse_number(text)
    if number is not None and abs(number) < EXACT_INTEGER_LIMIT:
        return to_text(number)
    return {"true": "1", "false": "0"}.get(text, text)


def factorize_values(cells: Any) -> tuple[Index, list[str]]:
    """Encode cells as indices into their distinct values, like `pandas.factorize`.

    Parameters
    ----------
    cells : sequence, ndarray or Arrow column of length n_cells

    Returns
    -------
    codes : ndarray of shape (n_cells,)
    uniques : list of str
        The distinct results of `to_text`.
    """
    if hasattr(cells, "combine_chunks") and not cells.type.num_fields:
        encoded = cells.dictionary_encode().combine_chunks()
        uniques = encoded.dictionary.to_pylist()
        codes = encoded.indices.fill_null(len(uniques)).to_numpy()
        if encoded.null_count:
            uniques.append(None)
    elif isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        uniques, codes = np.unique(cells, return_inverse=True)
    else:
        cells = cells.to_pylist() if hasattr(cells, "to_pylist") else list(cells)
        cells = cells if set(map(type, cells)) == {str} else list(map(to_text, cells))
        uniques = list(dict.fromkeys(cells))
        code_by_value = dict(zip(uniques, count()))
        codes = np.fromiter(map(code_by_value.__getitem__, cells), np.int64, len(cells))
    if set(map(type, uniques)) == {str} and list(map(str.strip, uniques)) == uniques:
        return codes, uniques
    return _merge_codes(codes, list(map(to_text, uniques)), key=str)


def _merge_codes(
    codes: Index, values: list[str], key: Callable[[str], str]
) -> tuple[Index, list[str]]:
    """Merge the `values` with equal `key`, under the key if it is a value, or else the first."""
    code_by_key: dict[str, int] = {}
    merged_codes = [code_by_key.setdefault(key(value), len(code_by_key)) for value in values]
    uniques = list(code_by_key)
    spellings = set(values)
    for value, code in zip(values, merged_codes, strict=True):
        uniques[code] = uniques[code] if uniques[code] in spellings else value
    return np.array(merged_codes, dtype=np.int64)[codes], uniques


def factorize_canonical(cells: Any) -> tuple[Index, list[str]]:
    """Encode `cells` like `factorize_values`, and merge numeric notations such as 1 and 1.0.

    Nothing is merged if a value is fractional: beside 1.1, both may be section numbers.
    """
    codes, uniques = factorize_values(cells)
    text = "\n".join(uniques)
    if text.isascii() and not NOTATION_PATTERN.search(text):  # as for most ids
        return codes.astype(np.int64), uniques
    has_fractions = any((parse_number(value) or 0) % 1 for value in uniques)
    return _merge_codes(codes, uniques, key=str if has_fractions else _canonicalise_text)


def decode_values(codes: Index, uniques: Sequence[str]) -> NDArray:
    """Return `uniques[codes]` with dtype object; a string dtype would pad every cell."""
    return np.array(uniques, dtype=object)[codes]


def match_values(values: Sequence[str], candidates: Sequence[str], strict: bool = True) -> Index:
    """Look up each value among the candidates: exactly, then in canonical, then in normal form.

    Parameters
    ----------
    values : sequence of n_values distinct strings
    candidates : sequence of str
    strict : bool
        If True, values with the same normal form ("A" and "a") are not matched by that form.

    Returns
    -------
    ndarray of shape (n_values,)
        Indices into `candidates`; -1 if there is no match or it is ambiguous.
    """
    index_by_key = dict(zip(candidates, count()))
    indices = np.fromiter(map(index_by_key.get, values, repeat(-1)), np.int64, len(values))
    for get_key in _canonicalise_text, normalize_text:
        if (indices >= 0).all():
            break
        index_by_key = {}
        for index, key in enumerate(map(get_key, candidates)):
            index_by_key[key] = -1 if key in index_by_key else index
        key_counts = Counter(map(get_key, values) if strict and get_key is normalize_text else ())
        for position in np.flatnonzero(indices < 0).tolist():
            key = get_key(values[position])
            indices[position] = index_by_key.get(key, -1) if key_counts[key] < 2 else -1
    return indices


def find_near_duplicates(values: Sequence[str]) -> list[str]:
    """Return two non-numeric `values` that are probably misspellings of each other, or [].

    They have the same normal form, apart from control characters and trailing full stops.
    """
    value_by_key: dict[str, str] = {}
    for value in (value for value in values if parse_number(value) is None):
        for spelling in value, CONTROL_PATTERN.sub("", value):
            first_value = value_by_key.setdefault(normalize_text(spelling).rstrip("."), value)
            if first_value != value:
                return [first_value, value]
    return []
