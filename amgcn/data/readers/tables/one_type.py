"""The graphs and times of data with one node type, for files and for DataFrames."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.frames import is_frame
from amgcn.data.graphs import Edges, build_graphs, cast_weights
from amgcn.data.readers.tables.edge_times import resolve_node_times
from amgcn.data.readers.tables.formats import convert_frame_to_arrow
from amgcn.data.readers.tables.leakage import exclude_leaking_inputs
from amgcn.data.readers.tables.schemas import (
    DEFAULT_TYPE,
    SCHEMA_KEY,
    get_node_schema,
    get_table_schema,
    make_unique_names,
    reduce_graph,
)
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.times import Times, is_date_kind, read_times
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.runtime.errors import InputError, format_examples
from amgcn.settings.source import DataSource


def build_graph_fields(
    named_edges: Sequence[tuple[str, Edges]],
    node_count: int,
    directed: bool,
    column_times: Times | None,
    is_training: bool,
    unused_times: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the result of `build_graphs` with the `times`, `has_dates` and `type_schema`.

    Parameters
    ----------
    named_edges : sequence of (str, Edges)
        The graphs, with row indices as their pairs.
    node_count : int
    directed : bool
    column_times : Times or None
        The time column of the nodes.
    is_training : bool
    unused_times : sequence of str
        The columns of the nodes that appear to hold times.
    """
    ends = [(edges, end) for _, edges in named_edges for end in (0, 1)]
    times = resolve_node_times(column_times, node_count, ends, is_training)
    fields: dict[str, Any] = {}
    if times:
        fields = {"times": times.values, "has_dates": is_date_kind(times.kind)}
    fields |= build_graphs(named_edges, node_count, directed, fields.get("times"))
    has_edge_columns = any(
        edges.inputs or edges.schema.get("unused_times") for _, edges in named_edges
    )
    if times or unused_times or has_edge_columns:
        time_kind = column_times.kind if column_times else None
        schema = {
            "nodes": {DEFAULT_TYPE: {"time_kind": time_kind, "unused_times": list(unused_times)}},
            "edges": [{**edges.schema, "name": name} for name, edges in _name_edges(named_edges)],
        }
        fields["type_schema"] = {SCHEMA_KEY: schema}
    return fields


def _name_edges(named_edges: Sequence[tuple[str, Edges]]) -> list[tuple[str, Edges]]:
    """Return `named_edges` with unique names, which are those of a saved model if it has any."""
    names = make_unique_names([name for name, _ in named_edges])
    return [
        (edges.schema.get("name", name), edges)
        for name, (_, edges) in zip(names, named_edges, strict=True)
    ]


def exclude_label_leaks(
    named_edges: Sequence[tuple[str, Edges]], labels: NDArray
) -> list[tuple[str, Edges]]:
    """Apply `exclude_leaking_inputs` to each of `named_edges`, whose pairs index `labels`."""
    return [(name, exclude_leaking_inputs(edges, labels, (0, 1))) for name, edges in named_edges]


def add_edge_inputs(
    dataset: Dataset,
    named_edges: Sequence[tuple[str, Edges]],
    type_schema: Mapping[str, Any] | None,
) -> Dataset:
    """Return `dataset` with summaries of the edges' columns among its features, if they have any.

    Parameters
    ----------
    dataset : Dataset
        It has the result of `build_graph_fields` for `named_edges`.
    named_edges : sequence of (str, Edges)
    type_schema : mapping or None
        The `Dataset.type_schema` of a saved model's training data.
    """
    stored_edges = get_table_schema(type_schema).get("edges", ())
    if not any(edges.inputs for _, edges in named_edges):
        if names := [name for schema in stored_edges for name in schema.get("kinds", ())]:
            raise InputError(
                f"the model requires an edge table with the column(s) {format_examples(names)}",
                parameter="edges",
            )
        return dataset
    schema = dict(get_table_schema(type_schema or dataset.type_schema))
    edge_sets = []
    for name, edges in _name_edges(named_edges):
        edge_schema = {"name": name, "types": [DEFAULT_TYPE] * 2}
        weights = edges.weights if edges.weight else None
        if weights is not None:
            weights = cast_weights(weights, edges.origin)
        edge_sets.append(EdgeSet.from_edges(edges._replace(weights=weights, schema=edge_schema)))
    nodes = {DEFAULT_TYPE: replace(dataset, graphs={}, weights={})}
    graph = TypedGraph(nodes, edge_sets, DEFAULT_TYPE, dataset.directed, schema=schema)
    return reduce_graph(graph, (), type_schema)


def attach_frame_edges(
    dataset: Dataset,
    frame: Any,
    named_edges: Sequence[tuple[str, Edges]],
    source: DataSource,
    labels: NDArray | None,
    type_schema: Mapping[str, Any] | None,
) -> Dataset:
    """Return `dataset`, the conversion of an estimator's X, with graphs, times and edge inputs.

    Parameters
    ----------
    dataset : Dataset
        It has no graphs.
    frame : object
        X, which must be a DataFrame if `source.time` is set.
    named_edges : sequence of (str, Edges)
    source : DataSource
    labels : ndarray or None
        The labels that no edge column may copy.
    type_schema : mapping or None
        That of a fitted model, which may be empty. None at training.
    """
    times = None
    if source.time:
        if not is_frame(frame):
            raise InputError(
                f"time={source.time!r} requires X to be a DataFrame with that column, got "
                f"{type(frame).__name__}",
                parameter="time",
                value=source.time,
            )
        table = Table.from_arrow(convert_frame_to_arrow(frame), "X")
        name = table.require_column(source.time, "time")
        kind = get_node_schema(get_table_schema(type_schema), DEFAULT_TYPE).get("time_kind")
        times = read_times(table, table.read(()), name, "time", kind)
    if source.edge_time and all(edges.times is None for _, edges in named_edges):
        raise InputError(
            f"edge_time={source.edge_time!r} requires graph to be a DataFrame with that column",
            parameter="edge_time",
            value=source.edge_time,
        )
    if labels is not None:
        named_edges = exclude_label_leaks(named_edges, labels)
    is_training = type_schema is None
    fields = build_graph_fields(
        named_edges, dataset.node_count, dataset.directed, times, is_training
    )
    return add_edge_inputs(replace(dataset, **fields), named_edges, type_schema)
