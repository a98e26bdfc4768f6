"""Conversion of in-memory data with node types or relations (dicts of frames, `HeteroData`).

The inputs become the `TypedInputs` that files become, so both interfaces follow the same rules.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.alignment import NodeIndex, drop_shared_index, get_index_ids
from amgcn.data.conversion import add_validation_split, encode_aligned_labels, to_feature_matrix
from amgcn.data.edge_forms import to_edges, to_graph_dict
from amgcn.data.frames import is_frame, is_pandas, materialize_stream
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers import pyg_hetero
from amgcn.data.readers.pyg import is_pyg
from amgcn.data.readers.tables.formats import convert_frame_to_arrow
from amgcn.data.readers.tables.matrices import SIMILARITY_NEIGHBOUR_COUNT, IdMatrix
from amgcn.data.readers.tables.schemas import DEFAULT_TYPE, get_table_schema
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.typed_inputs import EdgeInput, NodeInput, TypedInputs
from amgcn.data.readers.tables.typed_join import TypedJoin
from amgcn.data.typed.graph import TypedGraph
from amgcn.data.values import factorize_canonical, make_index_names
from amgcn.kernels.matrices import to_matrix
from amgcn.runtime.errors import InputError, format_examples
from amgcn.settings.source import LINK_TASK, DataSource

INDEX_COLUMN = "Unnamed: 0"  # a column with this name is never a feature


def convert_to_typed_graph(
    x: Any,
    y: Any,
    graph: Any,
    source: DataSource,
    type_schema: Mapping[str, Any] | None = None,
    *,
    model_classes: Sequence[str] | None = None,
    groups: Any = None,
    encoded_labels: NDArray | None = None,
    links: Any = None,
    similarity_k: int = SIMILARITY_NEIGHBOUR_COUNT,
) -> TypedGraph:
    """Convert the arguments of an estimator to a `TypedGraph`.

    Parameters
    ----------
    x : dict, DataFrame, array-like, HeteroData, Data or None
        The nodes of each type, as a DataFrame or a feature matrix, or those of a single type. A
        frame's ids are a column named id or after its type, or else its index.
    y : str, array-like, dict or None
        The label column as COLUMN or TYPE:COLUMN, or the labels. A dict maps the predicted type to
        either of those, or to None for no labels. None selects a column named label or class.
    graph : graph, list or dict of graphs, or None
        See `to_edges`; a matrix may also be rectangular, or hold similarities. A key of a dict is a
        name, or (source type, name, target type).
    source : DataSource
        The task, and the options `relation`, `time`, `edge_time`, `directed` and `unlabelled`.
    type_schema : mapping, optional
        For a fitted model, a dict with the `TypedGraph.schema` of its training data as "tables".
    model_classes : sequence of str, optional
        The classes of that model.
    groups : array-like of shape (n_nodes,), optional
        The group of each node of the predicted type.
    encoded_labels : ndarray, optional
        Labels that are not passed as `y`. Columns that duplicate them are dropped too.
    links : key, graph, or dict of one graph, optional
        For link prediction, the edges to predict, or their key in `graph` or in a `HeteroData`.
        The default is the only graph.
    similarity_k : int, default=64
        The number of entries to keep in each row of a similarity matrix.
    """
    stored = None if type_schema is None else get_table_schema(type_schema)
    if stored is not None and not stored.get("is_typed"):
        raise InputError(
            f"the model was fitted on one node type, so X must not be a {type(x).__name__}",
            parameter="X",
        )
    predicted_type, y = split_labels(y)
    is_unlabelled = predicted_type is not None and y is None
    predicted_type = (stored or {}).get("predicted_type") or predicted_type
    edge_values = dict(graph) if isinstance(graph, Mapping) else to_graph_dict(graph)
    validation_mask = None
    node_values: dict[str, Any] = {}
    if is_pyg(x):
        stores = _unpack_node_stores(x, source)
        nodes = {name: _convert_node_store(name, store) for name, store in stores.items()}
        edge_values = edge_values or _unpack_edge_stores(x, source, stored, links)
        if source.task != LINK_TASK:
            predicted_type = predicted_type or pyg_hetero.find_labelled_store(stores)
        if predicted_type in stores and not is_unlabelled:
            arrays = stores[predicted_type].arrays
            y = arrays.select_visible_labels(np.nan) if y is None else y
            validation_mask = arrays.masks.get("validation")
    else:
        node_values = get_node_values(x)
        nodes = {name: _convert_nodes(name, value) for name, value in node_values.items()}
    inputs = _build_inputs(nodes, edge_values, links)
    if isinstance(y, str):
        source = replace(source, label=f"{predicted_type}:{y}" if predicted_type else y)
        y = None
    elif y is not None:
        predicted_type = predicted_type or _infer_predicted_type(nodes, y)
    inputs.predicted_type = predicted_type
    inputs.has_given_labels = y is not None or is_unlabelled
    join = TypedJoin(inputs, source, stored, similarity_k)
    options = LabelOptions(source.task, source.unlabelled, model_classes)
    if join.predicted_type is None:
        return join.build_graph(options)
    frame = node_values.get(join.predicted_type, node_values.get(DEFAULT_TYPE))
    index = _build_node_index(join, frame)
    labels: tuple[NDArray, list[str]] | None = None
    if encoded_labels is not None:
        labels = encoded_labels, []
    if y is not None:
        labels, task = encode_aligned_labels(drop_shared_index(y, frame), index, options)
        options = replace(options, task=task)
    typed_graph = join.build_graph(options, labels)
    dataset = typed_graph.nodes[join.predicted_type]
    if groups is not None:
        cells = index.align_values(drop_shared_index(groups, frame), "groups")
        dataset = replace(dataset, groups=factorize_canonical(cells.ravel())[0])
    if validation_mask is not None and labels is not None and stored is None:
        dataset = add_validation_split(dataset, validation_mask)
    typed_graph.nodes[join.predicted_type] = dataset
    return typed_graph


def split_labels(y: Any) -> tuple[str | None, Any]:
    """Return the type that `y` states, if it is a dict, and its labels."""
    if not isinstance(y, Mapping):
        return None, materialize_stream(y)
    if len(y) != 1:
        raise InputError(
            f"y must have the labels of one node type, got the keys {format_examples(y) or 'none'}",
            parameter="y",
        )
    ((node_type, labels),) = y.items()
    return str(node_type), materialize_stream(labels)


def get_node_values(x: Any) -> dict[str, Any]:
    """Return the frame or matrix of each type in `x`. A type with the value None has no table."""
    values = x if isinstance(x, Mapping) else {DEFAULT_TYPE: x}
    return {
        str(name): materialize_stream(value) for name, value in values.items() if value is not None
    }


def _build_node_index(join: TypedJoin, frame: Any) -> NodeIndex:
    """Return the nodes of the predicted type, whose table in X is `frame`, if it has one."""
    node_type = join.predicted_type
    if node_type not in join.ids.by_type:
        raise InputError(
            f"y must refer to one of the types {format_examples(join.ids.by_type)}, got "
            f"{node_type!r}",
            parameter="y",
            value=node_type,
        )
    ids = join.ids.by_type[node_type]
    if join.has_row_ids(node_type):
        return NodeIndex(len(ids), None, has_index=is_pandas(frame))
    return NodeIndex(len(ids), ids, has_index=True)


def _infer_predicted_type(nodes: Mapping[str, NodeInput], labels: Any) -> str:
    """Return the only type, or the only one with as many nodes as there are `labels`."""
    types = list(nodes) or [DEFAULT_TYPE]
    if len(types) > 1:
        types = [name for name in types if len(nodes[name].table.read(())) == np.shape(labels)[0]]
    if len(types) != 1:
        raise InputError(
            "the node type of y cannot be inferred from its length; pass it as in "
            f"y={{{next(iter(types or nodes))!r}: labels}}",
            parameter="y",
        )
    return types[0]


def _convert_nodes(node_type: str, value: Any) -> NodeInput:
    origin = "X" if node_type == DEFAULT_TYPE else f"X[{node_type!r}]"
    if not is_frame(value):
        features = to_feature_matrix(value, origin)
        rows = pa.table({INDEX_COLUMN: np.arange(features.shape[0])})
        return NodeInput(Table.from_arrow(rows, origin), features)
    ids = get_index_ids(value)
    index_name = str(value.index.name or INDEX_COLUMN) if is_pandas(value) else INDEX_COLUMN
    has_index = ids is not None or index_name != INDEX_COLUMN
    rows = convert_frame_to_arrow(value)
    if index_name in rows.column_names:
        index_name = f"{INDEX_COLUMN}.index"
    if has_index or not rows.num_columns:
        cells = pa.array(ids or make_index_names(len(value)), pa.string())
        rows = pa.table([cells, *rows.columns], [index_name, *rows.column_names])
    table = Table.from_arrow(rows, origin)
    return NodeInput(table, index_column=table.names[0] if has_index else None)


def _build_inputs(
    nodes: dict[str, NodeInput], edge_values: dict[Any, Any], links: Any
) -> TypedInputs:
    """Convert `edge_values`, of which `links` may be a key, or to which it may add one graph."""
    link_key = links
    if links is not None and not _is_edge_key(links):
        link_values = dict(links) if isinstance(links, Mapping) else {"links": links}
        if len(link_values) != 1:
            raise InputError(f"links must be one graph, got {len(link_values)}", parameter="links")
        (link_key,) = link_values
        edge_values = edge_values | link_values
    inputs = TypedInputs(nodes, [])
    for key, name in _name_edge_keys(list(edge_values)).items():
        types = [str(key[0]), str(key[2])] if isinstance(key, tuple) else []
        edge_input = EdgeInput(name, name, _convert_edges(edge_values[key], name), types)
        if link_key in (key, name):
            inputs.links = edge_input
        else:
            inputs.edges.append(edge_input)
    if links is not None and inputs.links is None:
        raise InputError(
            f"links must be one of {format_examples(edge_values)}, got {links!r}",
            parameter="links",
            value=links,
        )
    return inputs


def _is_edge_key(value: Any) -> bool:
    parts = value if isinstance(value, tuple) else [value]
    return all(isinstance(part, str) for part in parts)


def _name_edge_keys(keys: Sequence[Any]) -> dict[Any, str]:
    """Name each key. (source type, name, target type) keeps its types if the name is repeated."""
    for key in keys:
        if isinstance(key, tuple) and len(key) != 3:
            raise InputError(
                f"a key of graph must be a name or (source type, name, target type), got {key!r}",
                parameter="graph",
                value=key,
            )
    names = [str(key[1] if isinstance(key, tuple) else key) for key in keys]
    return {
        key: "_".join(map(str, key)) if isinstance(key, tuple) and names.count(name) > 1 else name
        for key, name in zip(keys, names, strict=True)
    }


def _convert_edges(value: Any, origin: str) -> Any:
    """Return one graph as the `EdgeInput.content`."""
    value = materialize_stream(value)
    if is_frame(value):
        return _convert_edge_frame(value, origin)
    is_array = hasattr(value, "shape") and len(value.shape) == 2
    if is_array and (sp.issparse(matrix := to_matrix(value)) or min(matrix.shape) > 3):
        return IdMatrix(matrix, follows_rows=True)
    return to_edges(value, None, origin)


def _convert_edge_frame(frame: Any, origin: str) -> Table:
    """Convert an edge table, or a matrix whose index holds the ids of its rows."""
    rows = convert_frame_to_arrow(frame)
    ids = get_index_ids(frame)
    if ids and (frame.index.dtype.kind not in "iu" or frame.shape[0] == frame.shape[1]):
        rows = pa.table([pa.array(ids), *rows.columns], [INDEX_COLUMN, *rows.column_names])
    table = Table.from_arrow(rows, origin)
    table.has_header = table.names != make_index_names(len(table.names))
    return table


def _list_time_names(source: DataSource) -> list[str]:
    """Return the attributes that may hold times: those that `source` names, and PyG's own."""
    values = [*source.get_lines("time"), *source.get_lines("edge_time")]
    names = [value.rpartition(":")[2] for value in values]
    return list(dict.fromkeys([*names, "time", "edge_time"])) if names else []


def _unpack_node_stores(data: Any, source: DataSource) -> dict[str, pyg_hetero.NodeStore]:
    if not hasattr(data, "stores") or getattr(data, "num_graphs", 1) > 1:
        raise InputError(
            "node types, relations and times require one PyG object, got several", parameter="X"
        )
    stores = dict(data.node_items()) if pyg_hetero.is_heterogeneous(data) else {DEFAULT_TYPE: data}
    time_names = _list_time_names(source)
    return {name: pyg_hetero.unpack_node_store(store, time_names) for name, store in stores.items()}


def _convert_node_store(node_type: str, store: pyg_hetero.NodeStore) -> NodeInput:
    origin = f"data[{node_type!r}]"
    rows = pa.table({INDEX_COLUMN: np.arange(store.node_count), **store.times})
    features = np.empty((store.node_count, 0), np.float32)
    x = store.arrays.x
    return NodeInput(
        Table.from_arrow(rows, origin),
        features if x is None else to_feature_matrix(x, f"{origin}.x"),
    )


def _unpack_edge_stores(
    data: Any, source: DataSource, stored: Mapping[str, Any] | None, links: Any
) -> dict[Any, pa.Table]:
    """Return a table for each edge type of `data` that does not reverse another."""
    if pyg_hetero.is_heterogeneous(data):
        stores = dict(data.edge_items())
    else:
        stores = {(DEFAULT_TYPE, "topology", DEFAULT_TYPE): data} if "edge_index" in data else {}
    time_names = _list_time_names(source)
    edges = {
        key: pyg_hetero.unpack_edge_store(store, str(key), time_names)
        for key, store in stores.items()
    }
    if stored is None:
        link_key = links if _is_edge_key(links) else None
        keys = sorted(edges, key=lambda key: link_key not in (key, key[1]))
        edges = pyg_hetero.drop_reversed_edges({key: edges[key] for key in keys})
    else:
        schemas = [*stored["edges"], *filter(None, [stored["links"]])]
        used = {(schema["name"], *schema["types"]) for schema in schemas}
        edges = {
            key: columns
            for key, columns in edges.items()
            if used & {(key[1], *key[::2]), ("_".join(key), *key[::2])}
        }
    return {key: pa.table(columns) for key, columns in edges.items()}
