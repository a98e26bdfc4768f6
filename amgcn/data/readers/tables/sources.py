"""Opening of the node, label and edge files of a `DataSource`, with the options for each."""

from collections.abc import Callable, Mapping
from pathlib import Path

from amgcn.data.readers.tables.edges import EDGE_COLUMN_NAMES
from amgcn.data.readers.tables.layout import LayoutHints
from amgcn.data.readers.tables.nodes import NODE_COLUMN_NAMES
from amgcn.data.readers.tables.table import Table, normalise_column_name, open_table
from amgcn.runtime.arrays import Matrix
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.kinds import Flag, parse_values
from amgcn.settings.source import EDGE_KEYS, NODE_KEYS, TABLE_ROLES, DataSource, get_graph_format

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def open_source_table(
    path: Path,
    role: str,
    source: DataSource,
    schema: Mapping[str, str] | None,
    is_node_id: Callable[[str], bool],
    is_type_name: Callable[[str], bool] = lambda cell: False,
) -> Table | Matrix:
    """Open one of the files of `source`.

    Parameters
    ----------
    path : Path
        A table, a graph file or a Matrix Market file.
    role : {"nodes", "labels", "edges"}
        The option that names `path`.
    source : DataSource
        Supplies `sep`, `header` and the column names that the user specified.
    schema : mapping of str to str or None
        The column kinds of a saved model, whose names identify the header of a short file.
    is_node_id : callable
        Tests whether a cell is an id in one of the tables that were opened earlier.
    is_type_name : callable, optional
        Tests whether a cell names a node type, which identifies a header.

    Returns
    -------
    Table or matrix
        A matrix for a Matrix Market file.
    """
    if format_name := get_graph_format(path.name):
        from amgcn.data.readers.tables import graph_files  # NetworkX is slow to import

        if role == "edges":
            rows = graph_files.read_edge_table(path, format_name, source.directed)
        else:
            rows = graph_files.read_node_table(path, format_name)
        return Table.from_arrow(rows, path.name)
    stored_names = list(schema or ()) if role == "nodes" else []
    known_names = _collect_column_names(source, role, stored_names)
    hints = LayoutHints(
        separator=_parse_separator(source, role),
        has_header=_parse_header(source, role),
        is_column_name=lambda cell: (
            normalise_column_name(cell) in known_names or is_type_name(cell)
        ),
        is_node_id=is_node_id,
        allows_label_lists=role == "labels" and source.task == "multi-label",
    )
    table = open_table(path, hints, sheet_name=role)
    is_positional = bool(stored_names) and all(map(str.isdigit, stored_names))
    if is_positional and hints.has_header is None and isinstance(table, Table) and not table.head:
        # The model was trained on a file without a header, so the only row is data.
        return open_table(path, hints._replace(has_header=False), sheet_name=role)
    return table


def open_node_table(
    path: str,
    role: str,
    source: DataSource,
    schema: Mapping[str, str] | None,
    is_node_id: Callable[[str], bool],
    is_type_name: Callable[[str], bool] = lambda cell: False,
) -> Table:
    """Call `open_source_table` for a node or label table, and raise if the file is a matrix."""
    table = open_source_table(Path(path), role, source, schema, is_node_id, is_type_name)
    if not isinstance(table, Table):
        raise InputError(
            f"{format_option(role)} must be a table, got the matrix {path}, which only "
            f"{format_option('edges')} accepts",
            parameter=role,
            value=path,
        )
    return table


def _collect_column_names(source: DataSource, role: str, stored_names: list[str]) -> set[str]:
    """Return the normalised names that identify a header: conventional, specified and stored."""
    keys, names = (
        (EDGE_KEYS, EDGE_COLUMN_NAMES) if role == "edges" else (NODE_KEYS, NODE_COLUMN_NAMES)
    )
    specified = [name for key in (*keys, "relation") for name in source.get_lines(key)]
    return {
        normalise_column_name(name)
        for name in (*names, *specified, *stored_names)
        if name and not name.lstrip("-").isdigit()
    }


def _parse_separator(source: DataSource, role: str) -> str | None:
    value = _get_table_option(source, "sep", role)
    separator = SEPARATOR_NAMES.get(value or "", value)
    if separator and (len(separator.encode()) > 1 or separator in '"\r\n\0'):
        raise InputError(
            f"{format_option('sep')} must be one character, tab or space, got {value!r}",
            parameter="sep",
            value=value,
        )
    return separator


def _parse_header(source: DataSource, role: str) -> bool | None:
    value = _get_table_option(source, "header", role)
    return None if value is None else parse_values({"header": Flag()}, {"header": value})["header"]


def _get_table_option(source: DataSource, key: str, role: str) -> str | None:
    """Return the value of `key` for one table. `role:value` overrides a value without a prefix."""
    values = dict.fromkeys(getattr(source, key))
    prefixes = tuple(f"{table}:" for table in TABLE_ROLES)
    general = [value for value in values if not value.startswith(prefixes)]
    specific = [value.removeprefix(f"{role}:") for value in values if value.startswith(f"{role}:")]
    for candidates in general, specific:
        if len(candidates) > 1:
            raise InputError(
                f"{format_option(key)} is given twice for the {role} table: "
                f"{format_examples(candidates)}",
                parameter=key,
                value=candidates,
            )
    return next(iter(specific + general), None)
