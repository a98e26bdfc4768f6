"""Relation columns, whose values are nodes that link the rows which share them."""

import numpy as np

from amgcn.data.graphs import Edges, report_unknown_ids
from amgcn.data.readers.tables.columns import parse_feature_columns
from amgcn.data.readers.tables.node_ids import NodeIds, are_numeric, match_type_name
from amgcn.data.readers.tables.nodes import NodeTable
from amgcn.data.readers.tables.schemas import DEFAULT_TYPE
from amgcn.data.readers.tables.table import normalise_column_name
from amgcn.data.values import MISSING_VALUES, factorize_canonical
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option


def read_relation(
    table: NodeTable, node_type: str, name: str, ids: NodeIds, stored_type: str | None
) -> Edges:
    """Link each row of `table` to the node of each value in its column `name`.

    Parameters
    ----------
    table : NodeTable
    node_type : str
        The type of the rows.
    name : str
    ids : NodeIds
        Gains the values, unless they are the ids of another table.
    stored_type : str or None
        The type of the values in a saved model. None at training.

    Returns
    -------
    Edges
        Its `schema` has the "types" of its ends.
    """
    rows, codes, values = _list_cell_values(table, name)
    values = ["" if value.lower() in MISSING_VALUES else value for value in values]
    is_present = np.array(list(map(bool, values)), bool)[codes]
    origin = f"{table.table.origin}: column {name}"
    if stored_type is None and not is_present.any():
        raise InputError(
            f"{origin} is blank, so {format_option('relation', python='relations')} links nothing",
            parameter="relation",
            value=name,
        )
    value_type = stored_type or _select_value_type(node_type, name, values, ids)
    value_rows = ids.encode_ids(value_type, values)
    pairs = np.column_stack([rows, value_rows[codes]])[is_present]
    is_unknown = pairs[:, 1] < 0
    unknown_ids = (values[index] for index in np.flatnonzero(value_rows < 0) if values[index])
    report_unknown_ids(f"{origin} (ids of {value_type})", is_unknown, unknown_ids, "values")
    return Edges(origin, pairs[~is_unknown], schema={"types": [node_type, value_type]})


def _list_cell_values(table: NodeTable, name: str) -> tuple[Index, Index, list[str]]:
    """Return the row and the code of each value, and the distinct values. A cell may be a list."""
    column = table.rows[name]
    if column.type.num_fields or any(cell[:1] == "[" for cell in table.table.get_head_cells(name)):
        fields = parse_feature_columns(
            table.rows.select([name]), table.table.origin, {name: "category"}
        )
        if fields["kinds"].get(name) == "items":
            rows, codes = fields["features"].nonzero()
            return rows, codes, [item[len(name) + 1 : -1] for item in fields["columns"]]
    return np.arange(len(column)), *factorize_canonical(column)


def _select_value_type(node_type: str, name: str, values: list[str], ids: NodeIds) -> str:
    """Return the type of another table if the column is a foreign key, and else a new type."""
    other_types = [other for other in ids.table_types if other not in (node_type, DEFAULT_TYPE)]
    if named_type := match_type_name(name, other_types):
        return named_type
    if not are_numeric(values) and len(types := ids.find_types(values, other_types)) == 1:
        return types[0]
    key = normalise_column_name(name)  # the same column of two tables has one type
    return next((other for other in ids.by_type if normalise_column_name(other) == key), name)
