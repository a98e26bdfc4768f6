"""The options that name columns: the tables that each applies to, and their validation."""

from amgcn.data.readers.tables.nodes import NodeTable
from amgcn.data.readers.tables.table import Table
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import EDGE_KEYS, NODE_KEYS, TABLE_ROLES, DataSource


def find_ignored_columns(table: Table, role: str, source: DataSource) -> set[str]:
    """Return the columns of `table` that `source.ignore` refers to.

    A position without a `role:` prefix applies only to tables without a header. If there is a node
    table, it never refers to the first two columns of another table.
    """
    columns = set()
    for name in source.get_table_values("ignore", role):
        column = table.find_column(name)
        is_exempt = (table.has_header and column != name) or (
            source.nodes and role != "nodes" and column in ("0", "1")
        )
        is_bare_position = name.lstrip("-").isdigit() and name in source.ignore
        if column and not (is_bare_position and is_exempt):
            columns.add(column)
    return columns


def validate_options(
    source: DataSource, node_tables: dict[str, NodeTable], edge_tables: list[Table]
) -> None:
    """Raise an `InputError` for an option that would have no effect, or that is ambiguous."""
    if not node_tables and source.task != "clustering":
        raise InputError(
            f"{format_option('edges')} provides no labels; add {format_option('labels')} or "
            f"{format_option('nodes')}",
            parameter="labels",
        )
    for key in *sorted(NODE_KEYS), *sorted(EDGE_KEYS):
        tables = (
            edge_tables
            if key in EDGE_KEYS
            else [node_table.table for node_table in node_tables.values()]
        )
        names = source.get_lines(key)
        if len(names) > 1 and key in NODE_KEYS:
            raise InputError(
                f"{format_option(key)} is given twice for one node type: {format_examples(names)}",
                parameter=key,
                value=names,
            )
        for name in names:
            if not tables:
                reason = "on a matrix" if key in EDGE_KEYS else f"without {format_option('nodes')}"
                raise InputError(
                    f"{format_option(key, name)} has no effect {reason}", parameter=key, value=name
                )
            if not any(table.find_column(name) for table in tables):
                tables[-1].require_column(name, key)
    for name in source.ignore:
        _validate_ignored_column(name, source, node_tables, edge_tables)
    for key in "sep", "header":
        for value in getattr(source, key):
            role = value.partition(":")[0]
            if role in TABLE_ROLES and not getattr(source, role):
                raise InputError(
                    f"{format_option(key, value)} has no effect without {format_option(role)}",
                    parameter=key,
                    value=value,
                )


def _validate_ignored_column(
    name: str, source: DataSource, node_tables: dict[str, NodeTable], edge_tables: list[Table]
) -> None:
    """Raise if `name` matches no table, or matches tables without a header in several roles."""
    tables_with_roles = [
        *((node_table.table, role) for role, node_table in node_tables.items()),
        *((table, "edges") for table in edge_tables),
    ]
    matches = [
        (table, role)
        for table, role in tables_with_roles
        if find_ignored_columns(table, role, DataSource(nodes=source.nodes, ignore=(name,)))
    ]
    if not matches:
        raise InputError(
            f"{format_option('ignore')}: no table has the column {name}",
            parameter="ignore",
            value=name,
        )
    if len({role for table, role in matches if not table.has_header}) > 1:
        raise InputError(
            f"{format_option('ignore', name)} is ambiguous; use {matches[0][1]}:{name} or "
            f"{matches[-1][1]}:{name}",
            parameter="ignore",
            value=name,
        )
