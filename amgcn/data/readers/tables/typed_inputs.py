"""The opened inputs of a graph with several node types, and the options that apply to each."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from amgcn.data.readers.tables.node_ids import match_type_name
from amgcn.data.readers.tables.table import Table
from amgcn.runtime.arrays import Matrix
from amgcn.runtime.errors import InputError, format_option, format_suggestion
from amgcn.settings.source import EDGE_KEYS, NODE_KEYS, TABLE_ROLES, DataSource

ROLE_PREFIXED_KEYS = "ignore", "sep", "header"  # their values may start with one of `TABLE_ROLES`
LIST_KEYS = "categorical", "text", "relation"
COLUMN_KEYS = *sorted(NODE_KEYS), *sorted(EDGE_KEYS), *LIST_KEYS
KEYS_BY_ROLE = {
    "nodes": {*NODE_KEYS, *LIST_KEYS},
    "labels": NODE_KEYS,
    "edges": {*EDGE_KEYS, "categorical"},
}


class NodeInput(NamedTuple):
    """The nodes of one type.

    Attributes
    ----------
    table : Table
    features : matrix of shape (n_nodes, n_features) or None
        Replaces the feature columns of `table`.
    index_column : str or None
        The column that holds the index of a DataFrame.
    """

    table: Table
    features: Matrix | None = None
    index_column: str | None = None


class EdgeInput(NamedTuple):
    """One set of edges.

    Attributes
    ----------
    name : str
        Unique among the edge inputs.
    origin : str
        Names the input in messages.
    content : Table, IdMatrix or Edges
    types : sequence of str
        The source and target types if the user stated them, and otherwise empty.
    """

    name: str
    origin: str
    content: Any
    types: Sequence[str] = ()


@dataclass
class TypedInputs:
    """Everything that `TypedJoin` reads, from files or from memory.

    Attributes
    ----------
    nodes : dict of str to NodeInput
        By type. `DEFAULT_TYPE` is the type of a table that was given without one.
    edges : list of EdgeInput
    links : EdgeInput or None
        The edges to predict.
    labels : Table or None
    predicted_type : str or None
        None if it is to be inferred from the labels.
    has_given_labels : bool
        Whether the caller supplies the labels, so that no column holds them.
    files : list of str
        Empty for data in memory, whose column roles are not logged.
    """

    nodes: dict[str, NodeInput]
    edges: list[EdgeInput]
    links: EdgeInput | None = None
    labels: Table | None = None
    predicted_type: str | None = None
    has_given_labels: bool = False
    files: list[str] = field(default_factory=list)


class TableOptions:
    """Distributes the options of a `DataSource` among its tables.

    A value NAME:COLUMN applies to the node type or the edge table NAME. Any other column applies to
    every table that has it.

    Parameters
    ----------
    source : DataSource
    table_names : collection of str
        The node types and the names of the edge inputs.
    """

    def __init__(self, source: DataSource, table_names: Collection[str]) -> None:
        self.source = source
        self.table_names = set(table_names) - set(TABLE_ROLES)
        self._used_values: set[tuple[str, str]] = set()
        self._column_names: list[str] = []

    def split_value(self, value: str) -> tuple[str, str]:
        """Return the table that `value` is restricted to, or "", and the rest of `value`."""
        prefix, _, remainder = value.partition(":")
        return (prefix, remainder) if remainder and prefix in self.table_names else ("", value)

    def select_layout(self, name: str, role: str) -> DataSource:
        """Return the options for opening the table `name`, whose `role` is in `TABLE_ROLES`."""
        values: dict[str, Any] = {}
        for key in *ROLE_PREFIXED_KEYS, *NODE_KEYS, *EDGE_KEYS:
            selected = [
                f"{role}:{value}" if prefix and key in ROLE_PREFIXED_KEYS else value
                for prefix, value in map(self.split_value, self.source.get_lines(key))
                if prefix in ("", name)
            ]
            values[key] = tuple(selected) if key in ROLE_PREFIXED_KEYS else "\n".join(selected)
        return replace(self.source, **values)

    def select_columns(self, name: str, role: str, table: Table, is_strict: bool) -> DataSource:
        """Return `select_layout` of `table`, with only those column options that apply to it.

        If `is_strict`, a value that is restricted to `table` must be one of its columns.
        """
        self._column_names += table.names
        values: dict[str, Any] = {}
        for key in KEYS_BY_ROLE[role]:
            columns = self._find_columns(key, name, table, is_strict)
            values[key] = tuple(columns) if key in LIST_KEYS else next(iter(columns), None)
        for value in self.source.ignore:
            prefix, column = self.split_value(value)
            if prefix in ("", name) and table.find_column(column.removeprefix(f"{role}:")):
                self._used_values.add(("ignore", value))
        return replace(self.select_layout(name, role), **values)

    def _find_columns(self, key: str, name: str, table: Table, is_strict: bool) -> list[str]:
        """Return the columns of `table` that `key` names.

        Those of restricted values come first, and then those that are named after the table.
        """
        ranks: dict[str, int] = {}
        for value in self.source.get_lines(key):
            prefix, column_name = self.split_value(value)
            if prefix == name and is_strict:
                table.require_column(column_name, key)
            if prefix in ("", name) and (column := table.find_column(column_name)):
                self._used_values.add((key, value))
                rank = 0 if prefix else 1 if match_type_name(column, [name]) else 2
                ranks[column] = min(rank, ranks.get(column, rank))
        return list(ranks) if key in LIST_KEYS else sorted(ranks, key=ranks.__getitem__)

    def require_used(self, keys: Iterable[str]) -> None:
        """Raise `InputError` for a value of `keys` that `select_columns` applied to no table."""
        for key in keys:
            for value in self.source.get_lines(key):
                if (key, value) not in self._used_values:
                    raise InputError(
                        f"{format_option(key)}: no table to which it applies has the column "
                        f"{value}{format_suggestion(value, set(self._column_names) - {value})}",
                        parameter=key,
                        value=value,
                    )
