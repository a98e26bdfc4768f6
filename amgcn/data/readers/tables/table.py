"""The format-independent `Table`, and detection of a file's format from its content."""

import codecs
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from amgcn.data.readers.tables import formats
from amgcn.data.readers.tables.arrow_types import normalise_column
from amgcn.data.readers.tables.delimited import parse_rows
from amgcn.data.readers.tables.layout import Layout, LayoutHints, Row, detect_layout
from amgcn.data.text import File, open_bytes
from amgcn.data.values import MISSING_VALUES, match_values, normalize_text, to_text
from amgcn.runtime.errors import InputError, format_examples, format_option, format_suggestion

logger = logging.getLogger(__name__)

HEAD_ROW_COUNT = 50
PLAIN_NUMBER = re.compile(r"[-+.\deE]+")
DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|[\d.]+,(\d\d?|\d{4,}))")  # cannot separate thousands
UNSUPPORTED_FORMATS = {  # by magic number
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file; save it as .xlsx",
    b"\x1f\x8b": "gzipped; add the suffix .gz to its name",
    b"\x80": "a pickle, which is never loaded; save the table as Parquet or CSV",
    b"\x93NUMPY": "a NumPy array; save the arrays in one .npz file, and use that as the dataset",
}


@lru_cache(maxsize=2**14)
def normalise_column_name(name: str) -> str:
    """Return the lookup form of `name`: nodeid for Node_ID, and id for Neo4j's user:ID(User)."""
    name = normalize_text(name)
    neo4j_match = re.fullmatch(r".*:(id|start_id|end_id|label)(\(.*\))?|(.+):\w+", name)
    return re.sub(r"[\s_.#-]", "", (neo4j_match[1] or neo4j_match[3]) if neo4j_match else name)


def split_column_name(name: str) -> list[str]:
    """Return the lower-case words and numbers in `name`: author, id and 2 for authorID_2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


@dataclass
class Table:
    """A table in any format, whose first rows can be inspected before the rest is parsed.

    Attributes
    ----------
    origin : str
        Name of the table in messages.
    names : list of str
        Unique column names. Without a header, they are the positions "0", "1", ...
    head : list of list of str
        The first rows, as text.
    read : callable
        Returns all rows as a `pyarrow.Table`. Its argument names the columns of a text file that
        must remain strings, such as ids.
    has_header : bool
        Whether `names` comes from the file.
    decimal : {".", ",", None}
        The decimal separator; None if the file does not determine it.
    duplicate_names : dict of str to str
        The original name of each column that was renamed because it repeats an earlier name.
    """

    origin: str
    names: list[str]
    head: list[Row]
    read: Callable[[Collection[str]], pa.Table]
    has_header: bool = True
    decimal: str | None = "."
    duplicate_names: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_arrow(cls, rows: pa.Table, origin: str) -> Self:
        """Wrap the Arrow table `rows`, which messages call `origin`."""
        names, duplicate_names = _make_unique_names(rows.column_names)
        rows = pa.table(list(map(normalise_column, rows.columns)), names=names)
        head_columns = (map(to_text, column[:HEAD_ROW_COUNT].to_pylist()) for column in rows)
        head = list(map(list, zip(*head_columns, strict=True)))
        return cls(origin, names, head, lambda _: rows, duplicate_names=duplicate_names)

    def get_head_cells(self, name: str) -> list[str]:
        """Return the first `HEAD_ROW_COUNT` cells of the column `name`."""
        index = self.names.index(name)
        return [row[index] for row in self.head[:HEAD_ROW_COUNT]]

    def match_columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns whose header equals one of `names` after `normalise_column_name`."""
        keys = set(map(normalise_column_name, names))
        return [
            name for name in self.names if self.has_header and normalise_column_name(name) in keys
        ]

    def find_column(self, name: str | None) -> str | None:
        """Return the column with this `name` or position (−1 is the last), or None."""
        if not name:
            return None
        index = match_values([name.strip()], self.names)[0]
        if index >= 0:
            return self.names[index]
        if re.fullmatch(r"-?\d+", name) and -len(self.names) <= int(name) < len(self.names):
            return self.names[int(name)]
        return None

    def require_column(self, name: str, parameter: str) -> str:
        """Return `find_column(name)`, or raise an `InputError` about the option `parameter`."""
        if column := self.find_column(name):
            return column
        raise InputError(
            f"{self.origin} has no column {name}{format_suggestion(name, self.names)} for "
            f"{format_option(parameter)}; "
            + (
                f"its columns are {format_examples(self.names, 12)}"
                if self.has_header
                else f"no header was detected (see {format_option('header')})"
            ),
            parameter=parameter,
            value=name,
        )

    def require_unique(self, names: Collection[str | None], ignored: Collection[str]) -> None:
        """Raise if the header repeats one of `names`, unless one of the two is `ignored`."""
        for new_name, name in self.duplicate_names.items():
            if name in names and new_name not in names and {name, new_name}.isdisjoint(ignored):
                raise InputError(
                    f"{self.origin} has several columns named {name!r}; rename one, or use "
                    f"{format_option('ignore', new_name, python='drop()')} to keep only the first"
                )

    def match_schema(self, schema: Mapping[str, str]) -> dict[str, str]:
        """Return the kinds in a saved model's `schema`, keyed by this table's column names."""
        indices = match_values(list(schema), self.names)
        return {
            self.names[index]: kind
            for index, kind in zip(indices, schema.values(), strict=True)
            if index >= 0
        }


def _make_unique_names(header: list[str]) -> tuple[list[str], dict[str, str]]:
    """Name blank and repeated columns as pandas does. Also return `Table.duplicate_names`."""
    reserved_names = {name.strip() for name in header}
    names: dict[str, None] = {}  # an ordered set
    duplicate_names = {}
    for index, cell in enumerate(map(str.strip, header)):
        name = stem = cell or f"Unnamed: {index}"
        suffix = 0
        while name in names or (name != cell and name in reserved_names):
            suffix += 1
            name = f"{stem}.{suffix}"
        names[name] = None
        if cell and suffix:
            duplicate_names[name] = cell
    return list(names), duplicate_names


def open_table(file: File, hints: LayoutHints, sheet_name: str = "") -> Any:
    """Open a table, whose format is detected from its content.

    Parameters
    ----------
    file : Path or zipfile.Path
        A file, or a directory of Parquet files.
    hints : LayoutHints
        Prior information about the layout of a text file or a sheet.
    sheet_name : str, default=""
        The preferred sheet of an Excel workbook.

    Returns
    -------
    Table or matrix
        An ndarray or a sparse array for a Matrix Market file.
    """
    origin = file.name
    if isinstance(file, Path) and file.is_dir():
        return Table.from_arrow(formats.read_parquet_directory(file), origin)
    with open_bytes(file) as stream:
        content = stream.read().removeprefix(codecs.BOM_UTF8)
        for magic_number, description in UNSUPPORTED_FORMATS.items():
            if content.startswith(magic_number):
                raise InputError(f"{origin} is {description}")
        if content.startswith(b"PAR1\x15"):
            return Table.from_arrow(formats.read_parquet(content, origin), origin)
        if content.startswith(b"PK\x03\x04"):
            content = formats.convert_excel_to_csv(content, origin, sheet_name)
            hints = hints._replace(separator=",")
        if not content.isascii():  # which needs no copy
            content.decode()  # validates UTF-8; `open_bytes` converts the error
    if re.match(rb"%%matrixmarket", content, re.IGNORECASE):
        return formats.read_matrix_market(content, origin)
    if re.match(rb'\s*(\[\s*)?\{\s*"', content):
        return Table.from_arrow(formats.read_json(content, origin), origin)
    layout = detect_layout(content, hints)
    if hints.allows_label_lists and (layout.separator == " " or layout.width == 1):
        rows = formats.read_label_lists(content, hints.is_column_name)
        if rows is not None:
            return Table.from_arrow(rows, origin)
    for row in layout.titles:
        logger.info(f"{origin}: skipped the title {' '.join(row).strip()[:60]!r}")
    if (
        layout.header
        and hints.has_header is None
        and not any(map(hints.is_column_name, layout.header))
    ):
        logger.info(
            f"{origin}: detected {format_examples(layout.header, 3)} as the header "
            f"(see {format_option('header')})"
        )
    return _build_delimited_table(content, layout, origin)


def _build_delimited_table(content: bytes, layout: Layout, origin: str) -> Table:
    names, duplicate_names = _make_unique_names(layout.header or [*map(str, range(layout.width))])
    decimal = _detect_decimal_separator(layout)

    def read_rows(string_columns: Collection[str]) -> pa.Table:
        numeric_columns = {
            name
            for name, *cells in zip(names, *layout.head[:HEAD_ROW_COUNT], strict=True)
            if decimal == "."
            and name not in string_columns
            and all(
                PLAIN_NUMBER.fullmatch(cell) or cell.lower() in MISSING_VALUES
                for cell in set(cells)
            )
        }
        return parse_rows(content, layout, names, numeric_columns, origin)

    return Table(
        origin,
        names,
        layout.head,
        read_rows,
        has_header=layout.header is not None,
        decimal=decimal,
        duplicate_names=duplicate_names,
    )


def _detect_decimal_separator(layout: Layout) -> str | None:
    if layout.separator != "," and any(
        DECIMAL_COMMA.fullmatch(cell) for row in layout.head for cell in row if "," in cell
    ):
        return ","
    return None if layout.separator == ";" else "."
