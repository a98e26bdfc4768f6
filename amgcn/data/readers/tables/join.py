"""Join of the node, label and edge tables by id into a `Dataset`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from amgcn.data.dataset import (
    Dataset,
    ExpressionOptions,
    is_labelled,
)
from amgcn.data.expression import resembles_expression
from amgcn.data.graphs import (
    Edges,
    join_edges,
    list_edge_node_ids,
)
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.section import Section
from amgcn.data.readers.tables.edges import read_edges
from amgcn.data.readers.tables.matrices import MAX_UNREFERENCED_NODES, number_matrix_rows
from amgcn.data.readers.tables.node_join import (
    encode_groups,
    format_split_origins,
    format_summaries,
    join_label_ids,
    join_node_columns,
    read_node_features,
    select_node_ids,
)
from amgcn.data.readers.tables.nodes import NodeTable
from amgcn.data.readers.tables.one_type import (
    add_edge_inputs,
    build_graph_fields,
    exclude_label_leaks,
)
from amgcn.data.readers.tables.options import find_ignored_columns, validate_options
from amgcn.data.readers.tables.positions import INDEX_COLUMN, open_annotations, read_coordinates
from amgcn.data.readers.tables.schemas import (
    DEFAULT_TYPE,
    get_file_stem,
    get_node_schema,
    get_table_schema,
    make_unique_names,
    match_edge_schemas,
)
from amgcn.data.readers.tables.sources import open_node_table, open_source_table
from amgcn.data.readers.tables.table import Table
from amgcn.data.spatial import build_spatial_edges
from amgcn.data.splits import build_predefined_splits, can_split_by_group
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.source import (
    NODE_KEYS,
    DataSource,
    format_spatial_option,
)

logger = logging.getLogger(__name__)


def read_tables(
    source: DataSource,
    options: LabelOptions,
    schema: Mapping[str, str] | None = None,
    section: Section | None = None,
    type_schema: Mapping[str, Any] | None = None,
) -> Dataset:
    """Read the node, label and edge tables of `source`, and join them by id.

    Parameters
    ----------
    source : DataSource
        The files, and the options that name their columns.
    options : LabelOptions
        How to encode the labels.
    schema : mapping of str to str, optional
        The column kinds of the saved model that will score the data. None at training.
    section : Section, optional
        Supplies the node table, which is its `obs`, and the features, which are its genes.
    type_schema : mapping, optional
        The `Dataset.type_schema` of the saved model's training data.

    Returns
    -------
    Dataset
        Its nodes are the rows of the node table or, without one, the ids in the other tables.
    """
    is_clustering = source.task == "clustering"
    is_in_memory = section is not None and not section.files  # estimators warn about each message
    stored = None if schema is None else get_table_schema(type_schema)
    with defer_messages() as messages:  # so that the tables' summaries can be logged first
        node_tables, edge_inputs = _open_tables(source, schema, section)
        nodes = node_tables.get("nodes")
        edge_tables = [table for table in edge_inputs if isinstance(table, Table)]
        if schema is None:
            validate_options(source, node_tables, edge_tables)
        if nodes:
            select_node_ids(nodes, node_tables.get("labels"), edge_tables)
        graphs = _read_graphs(source, edge_inputs, node_tables, stored)
        ids = nodes.ids if nodes else list_edge_node_ids(graphs)
        if "labels" in node_tables:
            ids = join_label_ids(node_tables["labels"], nodes, ids)
        time_kind = get_node_schema(stored, DEFAULT_TYPE).get("time_kind")
        if time_kind and not any("time" in table.roles for table in node_tables.values()):
            raise InputError(
                f"the model was trained with {format_option('time')}, but the nodes have no "
                f"column {source.time}; select their time column with {format_option('time')}",
                parameter="time",
                value=source.time,
            )
        given_labels = section.labels if section else None
        columns = join_node_columns(node_tables, ids, options, given_labels, time_kind)
        labels, classes, split_masks, group_names, _, _ = columns
        fields: dict[str, Any]
        if section:
            fields = {"features": section.matrix, "columns": section.genes, "kinds": {}}
        else:
            fields = read_node_features(node_tables, columns)
        roles = nodes.roles if nodes else {}
        fields["roles"] = {
            role: name for role, name in roles.items() if role in NODE_KEYS and name != INDEX_COLUMN
        }
        if not is_in_memory:
            messages[:0] = format_summaries(node_tables, fields["kinds"])
        if not is_clustering:
            messages += format_split_origins(node_tables)
    files = list(dict.fromkeys(filter(None, (source.nodes, source.labels, *source.edges))))
    named_graphs = [(graph.origin.split(".")[0], join_edges(graph, ids)) for graph in graphs]
    if nodes and nodes.is_spatial and not is_labelled(labels).any():
        split_masks = {}
    splits = build_predefined_splits(split_masks, labels)
    groups = None if group_names is None else encode_groups(group_names)
    if section:
        files[:0] = section.files
        named_graphs += section.graphs.items()
        fields["section_path"] = section.path
    if named_coordinates := read_coordinates(nodes, section, source):
        name, coordinates = named_coordinates
        fields |= {"coordinates": coordinates, "sections": group_names}
        if source.coordinates or not named_graphs:
            fields["roles"]["coordinates"] = name
            edges = build_spatial_edges(coordinates, group_names, source.spatial_k)
            named_graphs.append(("spatial", edges))
        if not is_in_memory:
            scope = "" if group_names is None else " within its section"
            logger.info(
                f"the coordinates {name!r} link each node to its {source.spatial_k} nearest{scope}"
            )
        has_split = schema is None and not is_clustering
        if has_split and groups is not None and not can_split_by_group(groups, labels, splits):
            groups = None
            group_names = None
    if section or _has_expression_columns(source, fields):
        fields["expression"] = ExpressionOptions(source.raw_counts, source.max_genes)
    if schema is None:
        _validate_spatial_options(source, fields, section)
    if "coordinates" in fields["roles"] and (source.time or source.edge_time):
        raise InputError(
            f"{format_option('time' if source.time else 'edge_time')} cannot be combined with a "
            "graph of coordinates, in which a later node may displace a neighbour; pass "
            f"{format_spatial_option('coordinates', 'none')}",
            parameter="time",
            value=source.time,
        )
    if schema is None:
        named_graphs = exclude_label_leaks(named_graphs, columns.visible_labels)
    unused_times = nodes.find_unused_times(fields["kinds"]) if nodes and not section else []
    fields |= build_graph_fields(
        named_graphs, len(ids), source.directed, columns.times, schema is None, unused_times
    )
    dataset = Dataset(
        section.name if section else Path(files[0]).name,
        labels=labels,
        classes=classes,
        nodes=None if nodes and "id" not in nodes.roles else np.array(ids, dtype=object),
        splits=splits,
        files=files,
        task=source.task or "classification",
        groups=groups,
        group_names=group_names,
        **fields,
    )
    return add_edge_inputs(dataset, named_graphs, type_schema)


def _has_expression_columns(source: DataSource, fields: Mapping[str, Any]) -> bool:
    """Return whether the numeric columns of a node table, in `fields` of `Dataset`, are genes."""
    features = fields["features"]
    if source.raw_counts == "yes":
        return bool(features.shape[1])
    return "coordinates" in fields and resembles_expression(features)


def _validate_spatial_options(
    source: DataSource, fields: Mapping[str, Any], section: Section | None
) -> None:
    """Raise an `InputError` for a spatial option that has no effect on `fields` of `Dataset`."""
    overrides = source.get_overrides()
    for key, is_used, requirement in (
        ("spatial_k", "coordinates" in fields["roles"], "coordinates"),
        ("max_genes", "expression" in fields, "gene expression"),
        ("expression_layer", section, "an .h5ad file"),
    ):
        if key in overrides and not is_used:
            raise InputError(
                f"{format_spatial_option(key, overrides[key])} has no effect without {requirement}",
                parameter=key,
                value=overrides[key],
            )


def _open_tables(
    source: DataSource, schema: Mapping[str, str] | None, section: Section | None
) -> tuple[dict[str, NodeTable], list[Any]]:
    """Return the node and label tables by role, and a `Table` or matrix for each edge file."""
    node_tables: dict[str, NodeTable] = {}
    if section:
        node_tables["nodes"] = open_annotations(section, source, schema)

    def is_node_id(cell: str) -> bool:
        return any(
            cell in cells
            for table in node_tables.values()
            for cells in table.id_candidates.values()
        )

    for role, path in ("nodes", source.nodes), ("labels", source.labels):
        if path:
            table = open_node_table(path, role, source, schema, is_node_id)
            ignored = find_ignored_columns(table, role, source)
            node_tables[role] = NodeTable(table, role, source, ignored, schema)
    return node_tables, [
        open_source_table(Path(path), "edges", source, schema, is_node_id) for path in source.edges
    ]


def _read_graphs(
    source: DataSource,
    edge_inputs: list[Any],
    node_tables: dict[str, NodeTable],
    stored: Mapping[str, Any] | None,
) -> list[Edges]:
    """Return the edges of each table or matrix in `edge_inputs`."""
    node_ids = node_tables["nodes"].ids if "nodes" in node_tables else None
    names = make_unique_names([get_file_stem(path) for path in source.edges])
    schemas = match_edge_schemas(stored, names, edge_inputs)
    graphs = [
        read_edges(table, source, find_ignored_columns(table, "edges", source), node_ids, schema)
        if isinstance(table, Table)
        else Edges.from_matrix(Path(path).name, table)
        for path, table, schema in zip(source.edges, edge_inputs, schemas, strict=True)
    ]
    known_ids = node_ids or next(
        (cells for table in node_tables.values() for cells in table.id_candidates.values()), []
    )
    return [_assign_matrix_ids(graph, known_ids) for graph in graphs]


def _assign_matrix_ids(edges: Edges, ids: list[str]) -> Edges:
    """Number the rows of a matrix from 1 or from 0 if that covers `ids`; else join them by row."""
    if edges.ids is not None or edges.size is None:
        return edges
    if edges.size > len(ids) + edges.pairs.size + MAX_UNREFERENCED_NODES:
        raise InputError(
            f"{edges.origin} states {edges.size:,} nodes, but has {len(edges.pairs):,} entries, "
            f"and the tables have {len(ids):,} rows; check its size line"
        )
    return edges._replace(ids=number_matrix_rows(edges.origin, edges.size, ids))
