"""Detection of a text table's separator, titles and header from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from amgcn.data.text import COMMENT_PATTERN
from amgcn.data.values import MISSING_VALUES

type Row = list[str]

SEPARATORS = "\t", ";", ",", "|", " "  # in order of preference; " " is any run of whitespace
NUMERIC_CELL = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)
PREVIEW_BYTES = 2**15
MAX_PREVIEW_ROWS = 400
MAX_TITLE_ROWS = 12


class LayoutHints(NamedTuple):
    """Prior information about a table, from the options and from the other tables.

    Attributes
    ----------
    separator : str or None
        None to detect it.
    has_header : bool or None
        None to detect it.
    is_column_name : callable
        Tests whether a cell is a known column name.
    is_node_id : callable
        Tests whether a cell is a known node id.
    allows_label_lists : bool
        Whether a row may be an id followed by any number of labels.
    """

    separator: str | None = None
    has_header: bool | None = None
    is_column_name: Callable[[str], bool] = lambda cell: False
    is_node_id: Callable[[str], bool] = lambda cell: False
    allows_label_lists: bool = False


class Layout(NamedTuple):
    """The structure of a text table.

    Attributes
    ----------
    separator : str
        A single character; " " stands for any run of whitespace.
    width : int
        The number of columns; 0 if there are no rows.
    header : list of str or None
        The column names, if the file has them.
    data_offset : int
        The byte offset of the first data row.
    titles : list of list of str
        The skipped rows before the data, other than comments and the header.
    head : list of list of str
        The first data rows.
    """

    separator: str
    width: int
    header: Row | None
    data_offset: int
    titles: list[Row]
    head: list[Row]


class _PreviewRow(NamedTuple):
    cells: Row
    start: int  # byte offsets
    end: int
    is_comment: bool


def detect_layout(content: bytes, hints: LayoutHints) -> Layout:
    """Detect the layout of the UTF-8 text `content`, as far as `hints` does not specify it."""
    separator = hints.separator or _detect_separator(content, hints)
    preview = _read_preview(content, separator)
    table_rows = [row for row in preview if not row.is_comment]
    if not table_rows:
        return Layout(separator, 0, None, 0, [], [])
    rows = [row.cells for row in table_rows]
    width, _ = _find_modal_width(rows)
    index, is_header = _find_first_row(rows, width, hints)
    if is_header:
        header: Row | None = rows[index]
        offset = table_rows[index].end
    else:
        header, offset = _scan_preamble(preview, table_rows[index].start, separator, width, hints)
    head = [row for row in rows[index + 1 if is_header else index :] if len(row) == width]
    header = _align_header(header, width, head) if header else None
    if header and len(header) != width:  # the parser reports the rows as invalid
        return Layout(separator, len(header), header, offset, rows[:index], [])
    return Layout(separator, width, header, offset, rows[:index], head)


def _scan_preamble(
    preview: list[_PreviewRow], offset: int, separator: str, width: int, hints: LayoutHints
) -> tuple[Row | None, int]:
    """Search upward from the byte `offset` for a header and data rows that look like comments.

    Returns the header, if there is one, and the offset of the first data row.
    """
    for row in reversed([row for row in preview if row.end <= offset]):
        names = row.cells[1:] if separator == " " else [row.cells[0].lstrip("#% "), *row.cells[1:]]
        if (
            hints.has_header is not False
            and len(names) == width > 1
            and any(map(hints.is_column_name, names))
        ):
            return names, offset  # numpy.savetxt writes its header as a comment
        if (
            separator == " "
            or len(row.cells) != width
            or not any(map(NUMERIC_CELL.fullmatch, row.cells))
        ):
            break
        offset = row.start
    return None, offset


def _align_header(header: Row, width: int, head: list[Row]) -> Row:
    """Add or remove blank names so that `header` has the `width` of the data rows, if possible."""
    if len(header) == width - 1 and head:
        if not any(row[-1] for row in head):  # the rows have a trailing separator
            return [*header, ""]
        if len({row[0] for row in head}) == len(head):  # R writes no name above its row names
            return ["", *header]
    return header if any(header[width:]) else header[:width]


def _read_preview(content: bytes, separator: str) -> list[_PreviewRow]:
    """Return the first non-empty rows of `content`, with their byte offsets."""
    preview = []
    start = end = row_count = 0

    def iterate_lines() -> Iterator[str]:
        nonlocal end
        for line in io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline=""):
            end += len(line.encode())
            yield line.replace("\t", " ").strip() if separator == " " else line

    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        for fields in csv.reader(iterate_lines(), delimiter=separator, skipinitialspace=True):
            cells = [field.strip() for field in fields]
            if any(cells):
                preview.append(
                    _PreviewRow(cells, start, end, bool(COMMENT_PATTERN.match(cells[0])))
                )
                row_count += 0 if preview[-1].is_comment else 1
            if row_count > (2 * MAX_TITLE_ROWS if end > PREVIEW_BYTES else MAX_PREVIEW_ROWS):
                break
            start = end
    finally:
        csv.field_size_limit(previous_limit)
    return preview


def _find_modal_width(rows: list[Row]) -> tuple[int, int]:
    """Return the most frequent width above 1, or else 1, and the number of `rows` that have it.

    Titles precede the data, so a tie is resolved in favour of the later rows.
    """
    widths = [len(row) for row in reversed(rows) if len(row) > 1]
    return Counter(widths or [1]).most_common(1)[0]


def _detect_separator(content: bytes, hints: LayoutHints) -> str:
    """Return the separator that yields the most known column names, then the most equal widths.

    It must split most rows or, in a very short file that may be mostly titles, the last row.
    Whitespace is tried only if no other separator qualifies, since it also occurs within cells.
    """
    scores: dict[str, tuple[int, float]] = {}
    for separator in SEPARATORS:
        if (separator == " " and scores) or separator.encode() not in content[: 2**20]:
            continue
        rows = [row.cells for row in _read_preview(content, separator) if not row.is_comment]
        is_split = [len(row) > 1 for row in rows]
        if 2 * sum(is_split) > len(rows) or (0 < len(rows) < 6 and is_split[-1]):
            width, row_count = _find_modal_width(rows)
            headers = (row for row in rows[:MAX_TITLE_ROWS] if len(row) in (width - 1, width))
            name_count = max((sum(map(hints.is_column_name, row)) for row in headers), default=0)
            scores[separator] = name_count, row_count / len(rows)
    return max(scores, key=scores.__getitem__, default=",")


def _find_first_row(rows: list[Row], width: int, hints: LayoutHints) -> tuple[int, bool]:
    """Return the index of the first row that is not a title, and whether it is a header."""
    header_result: tuple[int, bool] | None = None  # a later candidate makes this one a title
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        later_rows = [other for other in rows[index + 1 :] if len(other) == width]
        later_cells = {cell for other in later_rows if other != row for cell in other}
        name_count = sum(hints.is_column_name(cell) and cell not in later_cells for cell in row)
        is_textual = not any(map(NUMERIC_CELL.fullmatch, row))
        has_table_width = len(row) == width or (
            len(row) == width - 1 > 1 and (name_count or is_textual)
        )
        if name_count < 2 and not (has_table_width and sum(map(bool, row)) >= min(2, width)):
            if NUMERIC_CELL.fullmatch(row[0]) or hints.is_node_id(row[0]):
                return header_result or (index, False)  # an invalid row, which the parser reports
            continue  # a title, which a spreadsheet may have padded with separators
        if hints.has_header is not None and len(row) == width:
            return index, hints.has_header
        if name_count > 1 or _is_matrix_header(row, later_rows):
            return index, True
        if not name_count and row[0] and any(map(hints.is_node_id, row[:2])):
            return header_result or (index, False)
        # After a header, text in a numeric column is an invalid cell or a unit, not a new header.
        header = rows[header_result[0]] if header_result else []
        follows_header = len(header) == width and (
            any(map(hints.is_column_name, header)) or not is_textual
        )
        if not (
            name_count
            or (not follows_header and _is_header_of_numbers(row, later_rows))
            or (len(header) != width and is_textual and _has_distinct_patterns(row, later_cells))
        ):
            return header_result or (index, False)
        header_result = index, True
    return header_result or (0, False)


def _is_matrix_header(row: Row, later_rows: list[Row]) -> bool:
    """Return whether `row` lists the ids in the first column, as an adjacency matrix's does."""
    return (
        len(later_rows) > 2
        and len(set(row)) == len(row) > 4
        and {other[0] for other in later_rows} <= set(row[1:])
    )


def _has_distinct_patterns(row: Row, later_cells: set[str]) -> bool:
    """Return whether no cell of `row` equals a later cell up to its digits, as n12 and n345 do."""
    patterns = {re.sub(r"\d+", "0", cell) for cell in row if cell}
    return patterns.isdisjoint(re.sub(r"\d+", "0", cell) for cell in later_cells)


def _is_header_of_numbers(row: Row, later_rows: list[Row]) -> bool:
    """Return whether `row` has text above a numeric column, or pandas' default names 0, 1, ..."""
    numbers = [cell for cell in row if NUMERIC_CELL.fullmatch(cell)]
    if len(numbers) > (3 if row[0] else 1) and numbers == list(map(str, range(len(numbers)))):
        return True
    if NUMERIC_CELL.fullmatch(row[0]):
        return False
    for index, cell in enumerate(row):
        if cell.lower() not in MISSING_VALUES and not NUMERIC_CELL.fullmatch(cell):
            cells = [
                other[index] for other in later_rows if other[index].lower() not in MISSING_VALUES
            ]
            if cells and all(map(NUMERIC_CELL.fullmatch, cells)):
                return True
    return False
