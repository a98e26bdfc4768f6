"""Selection of the node type that has the labels."""

from collections.abc import Mapping

from amgcn.data.readers.tables.node_ids import NodeIds, match_type_name
from amgcn.data.readers.tables.nodes import LABEL_NAMES
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.typed_inputs import TableOptions
from amgcn.data.values import factorize_values
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import DataSource


def find_labelled_type(
    tables: Mapping[str, Table], sources: Mapping[str, DataSource], options: TableOptions
) -> str:
    """Return the type whose table has the label column.

    Parameters
    ----------
    tables : mapping of str to Table
        The node tables by type.
    sources : mapping of str to DataSource
        The options that apply to each of them.
    options : TableOptions
    """
    if not tables:
        raise InputError(
            f"{format_option('edges')} provides no labels; add {format_option('labels')} or "
            f"{format_option('nodes')}",
            parameter="labels",
        )
    options.require_used(["label"])
    columns = {name: source.label for name, source in sources.items() if source.label}
    for label_names in set(LABEL_NAMES) - {"y"}, ["y"]:  # y is often a coordinate
        columns = columns or {
            name: column
            for name, table in tables.items()
            for column in table.match_columns(label_names)
            if column not in sources[name].get_table_values("ignore", "nodes")
        }
    if len(columns) > 1:
        choices = [
            format_option("label", f"{name}:{column}", python=f"y='{name}:{column}'")
            for name, column in columns.items()
        ]
        raise InputError(
            f"the tables of {format_examples(columns)} each have labels, but one type is "
            f"predicted; select it with {' or '.join(choices)}",
            parameter="label",
            value=options.source.label,
        )
    if not columns and len(tables) > 1 and options.source.task != "clustering":
        raise InputError(
            f"none of the tables of {format_examples(tables)} has a label column; select it with "
            f"{format_option('label', 'TYPE:COLUMN', python='y')}, or pass "
            f"{format_option('labels', 'FILE', python='the labels as y')}",
            parameter="label",
        )
    return next(iter(columns or tables))


def find_label_table_type(table: Table, ids: NodeIds) -> str:
    """Return the type that the label `table` refers to: by a column's name, or by its ids."""
    names = [name for name in table.names if name not in table.match_columns(LABEL_NAMES)]
    types = list(ids.by_type)
    if len(types) > 1 and names:
        named_type = match_type_name(names[0], types) if table.has_header else None
        values = factorize_values(table.read(table.names)[names[0]])[1]
        table_types = ids.find_types(values, ids.table_types)
        types = [named_type] if named_type else table_types or ids.find_types(values, types)
    if len(types) != 1:
        example = f"{next(iter(types or ids.by_type))}={table.origin}"
        raise InputError(
            f"{table.origin}: its ids are those of {format_examples(types) or 'no type'}; state "
            f"the predicted type, as in {format_option('labels', example)}",
            parameter="labels",
            value=table.origin,
        )
    return types[0]
