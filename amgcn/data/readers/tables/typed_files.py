"""Reader of the files of a graph with node types, relation columns or links to predict."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.tables.matrices import SIMILARITY_NEIGHBOUR_COUNT, IdMatrix, load_array
from amgcn.data.readers.tables.node_ids import match_type_name
from amgcn.data.readers.tables.schemas import (
    DEFAULT_TYPE,
    get_file_stem,
    get_node_schema,
    get_table_schema,
    make_unique_names,
)
from amgcn.data.readers.tables.sources import open_node_table, open_source_table
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.typed_inputs import EdgeInput, NodeInput, TableOptions, TypedInputs
from amgcn.data.readers.tables.typed_join import TypedJoin
from amgcn.data.typed.graph import TypedGraph
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.source import LINK_TASK, SPATIAL_KEYS, DataSource, split_type_prefix


def has_node_types(source: DataSource, type_schema: Mapping[str, Any] | None = None) -> bool:
    """Return whether `source` requires `read_typed_graph`, or a model with `type_schema` does."""
    paths = [path for key in ("nodes", "edges", "labels") for path in source.get_lines(key)]
    return bool(
        source.relation
        or source.path
        or source.link_table
        or len(source.get_lines("nodes")) > 1
        or any(split_type_prefix(path)[0] for path in paths)
        or get_table_schema(type_schema).get("is_typed")
    )


def read_typed_graph(
    source: DataSource,
    options: LabelOptions,
    schema: Mapping[str, str] | None = None,
    type_schema: Mapping[str, Any] | None = None,
    similarity_k: int = SIMILARITY_NEIGHBOUR_COUNT,
) -> TypedGraph:
    """Read the node, edge, link and label files of `source`, and join them by id.

    Parameters
    ----------
    source : DataSource
        The files, and the options that name their columns. If its task is link prediction, no
        labels are read.
    options : LabelOptions
        How to encode the labels.
    schema : mapping of str to str, optional
        The column kinds of the saved model that will score the data. None at training.
    type_schema : mapping, optional
        That model's `Dataset.type_schema`, whose key "tables" is the `TypedGraph.schema` of its
        training data.
    similarity_k : int, default=64
        The number of entries to keep in each row of a similarity matrix.
    """
    stored = (
        get_table_schema(type_schema) if get_table_schema(type_schema).get("is_typed") else None
    )
    if schema is not None and stored is None:
        raise InputError(
            "the model was trained on one node type without relations, so "
            f"{format_option('nodes', 'TYPE=FILE')}, {format_option('relation')} and "
            f"{format_option('path')} do not apply to it",
            parameter="nodes",
        )
    _validate_source(source)
    inputs = _open_inputs(source, stored)
    return TypedJoin(inputs, source, stored, similarity_k).build_graph(options)


def _validate_source(source: DataSource) -> None:
    """Raise `InputError` for an option that does not apply to the task, or to node types."""
    overrides = source.get_overrides()
    if source.link_table and source.task != LINK_TASK:
        raise InputError(
            f"{format_option('links')} requires {format_option('task', LINK_TASK)}",
            parameter="links",
            value=source.link_table,
        )
    unused_keys = {
        *SPATIAL_KEYS,
        *(("label", "labels", "group") if source.task == LINK_TASK else ()),
    }
    for key in sorted(unused_keys & overrides.keys()):
        if str(overrides[key]).lower() != "none":
            raise InputError(
                f"{format_option(key)} does not apply to "
                f"{'link prediction' if source.task == LINK_TASK else 'node types and relations'}",
                parameter=key,
                value=overrides[key],
            )


def _list_node_paths(source: DataSource) -> dict[str, str]:
    """Return the path of each node table by type."""
    values = source.get_lines("nodes")
    paths: dict[str, str] = {}
    for node_type, path in map(split_type_prefix, values):
        if node_type in paths or (len(values) > 1 and not node_type):
            raise InputError(
                f"each of several node tables requires a type of its own, as in "
                f"{format_option('nodes', f'{get_file_stem(path)}={Path(path).name}')}, got "
                f"{f'{node_type} twice' if node_type else f'none for {Path(path).name}'}",
                parameter="nodes",
                value=path,
            )
        paths[node_type or DEFAULT_TYPE] = path
    return paths


def _parse_end_types(prefix: str, known_types: Collection[str], key: str) -> list[str]:
    """Split SOURCE-TARGET into two types, whose names may have hyphens. One type is both ends."""
    splits = [[prefix[:index], prefix[index + 1 :]] for index, c in enumerate(prefix) if c == "-"]
    if not splits or prefix in known_types:
        splits = [[prefix, prefix]]
    types = max(splits, key=lambda pair: sum(name in known_types for name in pair))
    if not all(types):
        raise InputError(
            f"{format_option(key)} must be FILE or SOURCE_TYPE-TARGET_TYPE=FILE, got the types "
            f"{prefix!r}",
            parameter=key,
            value=prefix,
        )
    return types


def _open_inputs(source: DataSource, stored: Mapping[str, Any] | None) -> TypedInputs:
    node_paths = _list_node_paths(source)
    edge_values = [("edges", value) for value in source.edges]
    edge_values += [("links", value) for value in source.get_lines("link_table")]
    edge_paths = [split_type_prefix(value)[1] for _, value in edge_values]
    names = make_unique_names(list(map(get_file_stem, edge_paths)))
    options = TableOptions(source, [*node_paths, *names])
    inputs = TypedInputs({}, [], files=[*node_paths.values(), *edge_paths])
    known_types = [*node_paths, *source.relation, *(stored or {}).get("nodes", ())]

    def is_type_name(cell: str) -> bool:
        return not any(map(str.isdigit, cell)) and bool(match_type_name(cell, known_types))

    def is_node_id(cell: str) -> bool:
        return any(cell == row[0] for table, *_ in inputs.nodes.values() for row in table.head)

    for node_type, path in node_paths.items():
        node_source = options.select_layout(node_type, "nodes")
        kinds = get_node_schema(stored, node_type).get("kinds")
        table = open_node_table(path, "nodes", node_source, kinds, lambda _: False, is_type_name)
        inputs.nodes[node_type] = NodeInput(table)
    for (key, value), name in zip(edge_values, names, strict=True):
        prefix, path = split_type_prefix(value)
        types = _parse_end_types(prefix, known_types, key) if prefix else []
        known_types += types
        content: Any
        if path.lower().endswith(".npy"):
            content = load_array(Path(path))
        else:
            edge_source = options.select_layout(name, "edges")
            content = open_source_table(
                Path(path), "edges", edge_source, None, is_node_id, is_type_name
            )
        edge_input = EdgeInput(
            name,
            Path(path).name,
            content if isinstance(content, Table) else IdMatrix(content),
            types,
        )
        if key == "links":
            inputs.links = edge_input
        else:
            inputs.edges.append(edge_input)
    if source.labels:
        prefix, path = split_type_prefix(source.labels)
        label_source = options.select_layout(prefix, "labels")
        inputs.labels = open_node_table(
            path, "labels", label_source, None, is_node_id, is_type_name
        )
        inputs.predicted_type = prefix or None
        inputs.files.append(path)
    return inputs
