"""The endpoint columns of an edge table among several node types, and the type of each."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from amgcn.data.readers.tables.edges import (
    find_named_endpoints,
    list_endpoint_candidates,
    select_endpoints,
)
from amgcn.data.readers.tables.node_ids import (
    NodeIds,
    are_numeric,
    get_type_words,
    match_type_name,
)
from amgcn.data.readers.tables.nodes import ID_COLUMN_NAMES, has_fractions, is_index_name
from amgcn.data.readers.tables.schemas import DEFAULT_TYPE
from amgcn.data.readers.tables.table import Table, split_column_name
from amgcn.data.readers.tables.times import find_time_columns
from amgcn.data.values import factorize_values, parse_number
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError, format_examples, format_option
from amgcn.settings.source import DataSource


def format_type_advice(key: str, origin: str, types: Sequence[str]) -> str:
    """Return how to state that the input `origin` of the option `key` has the end `types`."""
    if IS_COMMAND_LINE.get():
        example = format_option(key, f"{types[0]}-{types[1]}={origin}")
    else:
        example = f"graph={{({types[0]!r}, {origin!r}, {types[1]!r}): ...}}"
    return f"state the source and target types, as in {example}"


class EndTypes:
    """Decides which columns of an edge table are its ends, and which types they refer to.

    Parameters
    ----------
    ids : NodeIds
    id_columns : mapping of str to str
        The name of the id column of each type that has one.
    has_named_types : bool
        If False, an end is of `DEFAULT_TYPE` unless it is named after a relation.
    """

    def __init__(self, ids: NodeIds, id_columns: Mapping[str, str], has_named_types: bool) -> None:
        self.ids = ids
        self.id_columns = id_columns
        self.has_named_types = has_named_types

    def find_named_type(self, table: Table, name: str) -> str | None:
        """Return the type that the column `name` is named after, or whose id column it names."""
        if not table.has_header or name in table.match_columns(ID_COLUMN_NAMES):
            return None
        owners = [
            node_type
            for node_type, id_name in self.id_columns.items()
            if name in table.match_columns([id_name])
        ]
        return match_type_name(name, self.ids.by_type) or (owners[0] if len(owners) == 1 else None)

    def select_endpoints(
        self,
        table: Table,
        rows: pa.Table,
        source: DataSource,
        ignored: Collection[str],
        stored: Mapping[str, Any] | None,
    ) -> list[str]:
        """Return the source and target columns. `stored` is the table's schema in a saved model."""
        stored_names = [table.find_column(name) for name in (stored or {}).get("endpoints", ())]
        if stored_names and all(stored_names):
            return list(filter(None, stored_names))
        candidates = list_endpoint_candidates(table, source, ignored)
        named = self._list_named_columns(table, candidates)
        if not named or source.source or source.target or find_named_endpoints(table, candidates):
            known_ids = list(chain.from_iterable(self.ids.by_type.values()))
            if not self.ids.table_types:
                known_ids = []
            is_prediction = stored is not None
            return select_endpoints(
                table, rows, source, candidates, known_ids or None, is_prediction
            )
        if len(named) == 1:
            named += _list_id_like_columns(
                table, [name for name in candidates if name != named[0]]
            )[:1]
        if len(named) != 2:
            raise InputError(
                f"{table.origin} must have exactly two columns of node ids, got "
                f"{format_examples(named)}; select them with "
                f"{format_option('source', python='the names source')} and "
                f"{format_option('target', python='target')}",
                parameter="source",
            )
        return sorted(named, key=table.names.index)

    def _list_named_columns(self, table: Table, candidates: list[str]) -> list[str]:
        """Return the `candidates` that are named after a type and appear to hold its ids."""
        names = []
        for name in candidates:
            node_type = self.find_named_type(table, name)
            words = get_type_words(name)
            # paper_count describes papers, and citing_paper holds them.
            is_description = (
                node_type
                and len(words) > len(split_column_name(node_type))
                and not match_type_name(words[-1], [node_type])
                and name != self.id_columns.get(node_type)
            )
            if node_type and not is_description:
                names.append(name)
        for suffix in "name", "s":  # author_name beside author_id, and a count such as papers
            others = [name for name in names if not name.lower().endswith(suffix)]
            if len(others) >= 2:
                names = others
        return names

    def order_endpoints(
        self, table: Table, endpoints: list[str], types: Sequence[str]
    ) -> list[str]:
        """Return `endpoints` in the order of `types`, if their names show that it is reversed."""
        first, second = (self.find_named_type(table, name) for name in endpoints)
        is_reversed = types[0] != types[1] and (first == types[1] or second == types[0])
        return endpoints[::-1] if is_reversed else endpoints

    def infer_types(
        self, table: Table, rows: pa.Table, endpoints: Sequence[str], key: str
    ) -> list[str]:
        """Return the type of each of `endpoints`. `key` is the option that names `table`."""
        candidates = [self._list_candidate_types(table, rows, name) for name in endpoints]
        for name, types in zip(endpoints, candidates, strict=True):
            if len(types) == 1:
                continue
            example = [next(iter(options or self.ids.by_type)) for options in candidates]
            if candidates[0] == candidates[1] and types:
                example = types[:2]
            cause = "are not those of any node type"
            if types:
                cause = f"may be those of any of the types {format_examples(types)}"
            raise InputError(
                f"{table.origin}: the ids in column {name} {cause}; name each column after its "
                f"type, or {format_type_advice(key, table.origin, example)}",
                parameter=key,
                value=table.origin,
            )
        return [types[0] for types in candidates]

    def _list_candidate_types(self, table: Table, rows: pa.Table, name: str) -> list[str]:
        """Return the types that the column `name` may refer to, which may be one new type."""
        if named_type := self.find_named_type(table, name):
            return [named_type]
        if not self.has_named_types:
            return [DEFAULT_TYPE]
        values = factorize_values(rows[name])[1]
        other_types = self.ids.by_type.keys() - self.ids.table_types
        types = self.ids.find_types(values, self.ids.table_types)
        types = types or self.ids.find_types(values, sorted(other_types))
        words = get_type_words(name) if table.has_header else []
        if not words:
            return types or (list(self.ids.by_type) if len(self.ids.by_type) == 1 else [])
        if _is_numbering(values):
            # Subjects numbered from 0 to 59 are ids of 4,000 papers only by coincidence.
            sizes = {node_type: len(self.ids.by_type[node_type]) for node_type in types}
            types = [node_type for node_type in types if 1 <= sizes[node_type] / len(values) < 2]
        return types or ["_".join(words)]


def _is_numbering(values: list[str]) -> bool:
    """Return whether the distinct `values` are most of the integers from 0 to their maximum."""
    if not are_numeric(values):
        return False
    numbers = [parse_number(value) or 0 for value in values]
    return min(numbers) >= 0 and max(numbers) <= 1.25 * len(numbers)


def _list_id_like_columns(table: Table, names: list[str]) -> list[str]:
    """Return the `names` that may hold node ids, with those that end in "id" first."""
    excluded = {*find_time_columns(table, names), *table.match_columns(["id", "edge_id"])}
    id_like = [
        name
        for name in names
        if not (
            name in excluded or is_index_name(name) or has_fractions(table.get_head_cells(name))
        )
    ]
    return sorted(id_like or names, key=lambda name: split_column_name(name)[-1:] != ["id"])
