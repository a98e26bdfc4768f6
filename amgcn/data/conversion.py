"""Conversion of in-memory inputs (NumPy, SciPy, pandas, torch, NetworkX, PyG) to a `Dataset`.

Inputs that carry node ids are aligned by those ids, or else raise `InputError`.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amgcn.data.alignment import NodeIndex, get_index_ids, to_label_array
from amgcn.data.dataset import Dataset, Split, make_empty_labels
from amgcn.data.edge_forms import find_unused_attributes, to_edges, to_graph_dict
from amgcn.data.frames import get_column_names, is_frame, is_pandas, materialize_stream
from amgcn.data.graphs import Edges, build_graphs, list_edge_node_ids, validate_node_indices
from amgcn.data.labels import encode_labels
from amgcn.data.placeholders import LabelOptions
from amgcn.data.precision import select_float_type
from amgcn.data.readers.pyg import is_pyg, unpack_data
from amgcn.data.splits import parse_node_sets, validate_split
from amgcn.data.values import factorize_canonical, factorize_values, make_index_names, match_values
from amgcn.kernels.matrices import to_fastest_layout, to_matrix
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.blockwise import map_rows
from amgcn.runtime.diagnostics import warn_messages
from amgcn.runtime.errors import InputError, format_examples
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)


def to_feature_matrix(features: Any, origin: str = "X") -> Matrix:
    """Convert `features` to the format of `Dataset.features`; errors name it as `origin`."""
    matrix = to_matrix(features)
    if matrix.dtype.kind == "c":
        raise InputError(f"Complex data not supported, but {origin} is complex")
    try:
        with np.errstate(over="ignore"):
            dtype = select_float_type(matrix)
            if isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.dtype != dtype:
                matrix = map_rows("features", lambda rows: rows.astype(dtype), matrix)
            matrix = matrix.astype(dtype, copy=False)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{origin} must be numeric (only a DataFrame may hold text): {error}"
        ) from error
    if matrix.ndim != 2:
        raise InputError(
            f"{origin} must be nodes × features, got shape {matrix.shape}. Reshape your data; "
            "pass several graphs as a list of PyG Data, or as one graph with groups"
        )
    return to_fastest_layout(matrix)


def build_dataset(
    name: str,
    features: Matrix | None,
    labels: tuple[NDArray, list[str]] | None,
    graphs: Mapping[str, Edges],
    task: str | None,
    directed: bool,
    **fields: Any,
) -> Dataset:
    """Build a `Dataset` from components that are already aligned by row.

    Parameters
    ----------
    name : str
    features : ndarray or csr_array of shape (n_nodes, n_features), or None
    labels : tuple or None
        The result of `encode_labels`.
    graphs : mapping of str to Edges
        May be empty.
    task : str or None
        None means classification.
    directed : bool
    **fields
        Further fields of `Dataset`.
    """
    if features is not None:
        node_count = features.shape[0]
    elif labels:
        node_count = len(labels[0])
    elif fields.get("nodes") is not None:
        node_count = len(fields["nodes"])
    else:
        sizes = (edges.size or int(edges.pairs.max(initial=0)) + 1 for edges in graphs.values())
        node_count = max(sizes, default=0)
    encoded_labels, classes = labels or (make_empty_labels(node_count, task), [])
    return Dataset(
        name,
        np.empty((node_count, 0), np.float32) if features is None else features,
        labels=encoded_labels,
        classes=classes,
        task=task or "classification",
        **build_graphs(graphs, node_count, directed),
        **fields,
    )


def convert_to_dataset(
    x: Any,
    y: Any,
    graph: Any,
    *,
    task: str | None = "classification",
    directed: bool = False,
    groups: Any = None,
    kinds: Mapping[str, str] | None = None,
    unlabelled: str | None = None,
    model_classes: Sequence[str] | None = None,
    encoded_labels: NDArray | None = None,
    source: DataSource | None = None,
    type_schema: Mapping[str, Any] | None = None,
) -> Dataset:
    """Convert the arguments of an estimator to a `Dataset`.

    Parameters
    ----------
    x : array-like or DataFrame of shape (n_nodes, n_features), PyG Data, list of Data, or None
        A `Data` supplies whichever of `y`, `graph` and `groups` is None, and its `val_mask`
        defines the dataset's only split.
    y : array-like of shape (n_nodes,) or (n_nodes, n_classes), or None
    graph : graph, list or dict of graphs, or None
        See `to_edges` for the formats.
    task : str or None
        None infers multi-label or classification from `y`.
    directed : bool
    groups : array-like of shape (n_nodes,), optional
    kinds : mapping of str to str, optional
        The column kinds of a fitted model, with which to parse a DataFrame.
    unlabelled, model_classes
        See `LabelOptions`.
    encoded_labels : ndarray, optional
        Labels that are not passed as `y`. Columns of `x` that duplicate them are dropped too.
    source : DataSource, optional
        Its `time`, `edge_time` and `weight` name columns of the DataFrames.
    type_schema : mapping, optional
        The `Dataset.type_schema` of a fitted model's training data.
    """
    is_prediction = model_classes is not None
    source = source or DataSource()
    stored = (type_schema or {}).get("tables", {}) if is_prediction else None
    x, y = map(materialize_stream, (x, y))
    validation_mask = None
    if is_pyg(x):
        data = unpack_data(x, is_strict=not is_prediction and graph is None)
        x = data.x
        y = data.select_visible_labels(np.nan) if y is None else y
        graph = data.graph if graph is None else graph
        groups = data.groups if groups is None else groups
        validation_mask = data.masks.get("validation")
    features = None if x is None or is_frame(x) else to_feature_matrix(x)
    graphs = to_graph_dict(graph)
    if x is None and not graphs:
        raise InputError("X and graph must not both be None")
    if features is not None and not (features.shape[1] or graphs):
        raise InputError(
            f"X has 0 feature(s) (shape={features.shape}) while a minimum of 1 is required."
        )
    if x is None:
        edge_lists = convert_graphs(graphs, None, source, stored)
        index = _infer_node_index(list(edge_lists.values()), y)
    else:
        node_count = len(x) if features is None else features.shape[0]
        index = NodeIndex(node_count, get_index_ids(x), has_index=is_pandas(x))
        edge_lists = convert_graphs(graphs, index, source, stored)
    labels = None
    if y is not None:
        options = LabelOptions(task, unlabelled, model_classes)
        labels, task = encode_aligned_labels(y, index, options)
        encoded_labels = labels[0]
    fields = {}
    visible_labels = None if is_prediction or task == "clustering" else encoded_labels
    if is_frame(x):
        fields = _parse_frame_columns(x, kinds, visible_labels, source.time)
        features = fields.pop("features")
    if groups is not None:
        groups, _ = factorize_canonical(index.align_values(groups, "groups").ravel())
    edge_lists = {name: index.align_edges(edges) for name, edges in edge_lists.items()}
    has_columns = bool(source.time or source.edge_time or stored) or any(
        edges.inputs or edges.schema.get("unused_times") for edges in edge_lists.values()
    )
    dataset = build_dataset(
        "the data",
        np.empty((index.node_count, 0), np.float32) if features is None else features,
        labels,
        {} if has_columns else edge_lists,
        task,
        directed,
        nodes=None if index.explicit_ids is None else np.array(index.explicit_ids, dtype=object),
        groups=groups,
        **fields,
    )
    if has_columns:
        from amgcn.data.readers.tables.one_type import attach_frame_edges

        named_edges = list(edge_lists.items())
        dataset = attach_frame_edges(
            dataset,
            x,
            named_edges,
            source,
            visible_labels,
            (type_schema or {}) if is_prediction else None,
        )
    if validation_mask is None or labels is None or is_prediction:
        return dataset
    return add_validation_split(dataset, validation_mask)


def add_validation_split(dataset: Dataset, validation_mask: NDArray) -> Dataset:
    """Return `dataset` with one split, which trains on the labels outside `validation_mask`."""
    validation = resolve_node_rows(dataset, validation_mask)
    train = np.setdiff1d(np.flatnonzero(dataset.labelled), validation)
    split = Split(train, validation[dataset.labelled[validation]])
    return dataset.with_splits([validate_split(split, dataset.labels)])


def convert_graphs(
    graphs: dict[str, Any],
    index: NodeIndex | None,
    source: DataSource,
    stored: Mapping[str, Any] | None,
) -> dict[str, Edges]:
    """Convert each of `graphs` to `Edges`.

    Parameters
    ----------
    graphs : dict
        A result of `to_graph_dict`.
    index : NodeIndex or None
        That of X, or None if X is None.
    source : DataSource
        The options that name the columns of a DataFrame.
    stored : mapping or None
        None at training, and otherwise the readers' part of the model's type schema.
    """
    schemas: Sequence[Mapping[str, Any] | None] = [stored] * len(graphs)
    if stored:
        from amgcn.data.readers.tables.schemas import match_edge_schemas

        schemas = match_edge_schemas(stored, list(graphs), list(graphs.values()))
    node_count = index.node_count if index else None
    ids = index.explicit_ids if index else None
    edge_lists = {}
    for (name, graph), schema in zip(graphs.items(), schemas, strict=True):
        edge_lists[name] = to_edges(graph, node_count, "the graph", ids, source, schema)
        unused = find_unused_attributes(graph, index is not None) if stored is None else []
        if unused:
            logger.info(
                f"the graph's attributes {format_examples(unused)} are not used; features are read "
                "from X, and edge weights from the attribute 'weight'"
            )
    return edge_lists


def _parse_frame_columns(
    frame: Any, kinds: Mapping[str, str] | None, labels: NDArray | None, time: str | None
) -> dict[str, Any]:
    """Return the feature fields of a `Dataset`, without the `time` or any copy of `labels`."""
    from amgcn.data.readers.tables.columns import parse_feature_columns
    from amgcn.data.readers.tables.formats import convert_frame_to_arrow
    from amgcn.data.readers.tables.leakage import exclude_label_copies
    from amgcn.data.readers.tables.table import Table

    if is_pandas(frame) and any(dtype.kind == "c" for dtype in frame.dtypes):
        raise InputError("Complex data not supported, but X is complex")
    table = Table.from_arrow(convert_frame_to_arrow(frame), "X")
    fitted_kinds = table.match_schema(kinds or {})
    rows = table.read(())
    names = list(fitted_kinds) or [name for name in table.names if name != table.find_column(time)]
    if labels is not None:
        names = exclude_label_copies(rows, names, labels, "X")
    fields = parse_feature_columns(
        rows.select(names), "X", fitted_kinds, is_prediction=bool(fitted_kinds)
    )
    dropped_names = [name for name in names if name not in fields["kinds"]]
    if dropped_names and not fitted_kinds:
        logger.info(
            f"X: dropped the column(s) {format_examples(dropped_names)}, "
            "which are constant or unique to each row"
        )
    return fields


def _infer_node_index(edge_lists: list[Edges], y: Any) -> NodeIndex:
    """Return the nodes of `edge_lists` and `y`, if X is None. Ids 0, 1, ... are row indices."""
    ids = list_edge_node_ids(edge_lists)
    label_ids = get_index_ids(y)
    if label_ids and all(edges.ids is None for edges in edge_lists):
        explicit_ids = label_ids if len(label_ids) >= len(ids) else None
        return NodeIndex(len(explicit_ids or ids), explicit_ids, has_index=True)
    if label_ids:
        ids += compress(label_ids, match_values(label_ids, ids) < 0)
    node_count = max(len(ids), 0 if label_ids or y is None else np.shape(y)[0])
    is_row_index = (match_values(ids, make_index_names(node_count)) >= 0).all()
    return NodeIndex(node_count, None if is_row_index else ids, has_index=True)


def encode_y(
    y: Any, options: LabelOptions, node_count: int
) -> tuple[tuple[NDArray, list[str]], str]:
    """Encode an estimator's `y`, an array of `node_count` rows.

    Returns
    -------
    labels : tuple
        The result of `encode_labels`.
    task : str
        `options.task`, or the task inferred from `y` if that is None.
    """
    if not y.ndim or y.dtype.kind == "c":
        raise InputError("y must hold one label per node. Complex data not supported")
    task = options.task
    if task is None:
        is_matrix = y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biufO"
        has_lists = y.dtype == object and any(
            isinstance(cell, list | set | tuple) for cell in y.flat
        )
        has_multi_hot_row = is_matrix and ((y == 1).sum(axis=1) > 1).any()
        task = "multi-label" if has_lists or has_multi_hot_row else "classification"
    # As in scikit-learn, integers are classes, however many distinct values they have.
    is_task_certain = task != "classification" or y.dtype.kind in "biuf"
    options = replace(options, task=task if is_task_certain else None, expects_minus_one=True)
    return encode_labels(y, "y", options, node_count), task


def encode_aligned_labels(
    y: Any, index: NodeIndex, options: LabelOptions
) -> tuple[tuple[NDArray, list[str]], str]:
    """Align `y` with `index`, and return `encode_y` of it. A label frame names the classes."""
    aligned_y = index.align_values(y, "labels", np.nan)
    (labels, classes), task = encode_y(aligned_y, options, index.node_count)
    has_class_columns = task == "multi-label" and is_frame(y) and y.shape[1] > 1
    return (labels, get_column_names(y) if has_class_columns else classes), task


def build_node_index(dataset: Dataset) -> NodeIndex:
    """Return the nodes of `dataset`, which an estimator's arguments were converted to."""
    ids = None if dataset.nodes is None else dataset.nodes.tolist()
    has_index = dataset.columns is not None or not dataset.column_count
    return NodeIndex(dataset.node_count, ids, has_index)


def align_to_nodes(dataset: Dataset, values: Any, name: str, fill_value: Any = None) -> NDArray:
    """Order `values` like the nodes of `dataset`; see `NodeIndex.align_values`."""
    return build_node_index(dataset).align_values(values, name, fill_value)


def read_sample_weights(dataset: Dataset, sample_weight: Any) -> NDArray:
    """Return `sample_weight` in shape (n_nodes,), scaled to a mean of 1 over the training nodes."""
    weights = np.asarray(
        align_to_nodes(dataset, sample_weight, "sample_weight", np.nan), np.float64
    )
    if weights.shape != (dataset.node_count,):
        raise InputError(
            f"sample_weight must have shape ({dataset.node_count},), got {weights.shape}",
            parameter="sample_weight",
            value=sample_weight,
        )
    train_weights = weights[dataset.splits[0].train]
    if not (
        np.isfinite(train_weights).all() and (train_weights >= 0).all() and train_weights.any()
    ):
        raise InputError(
            "sample_weight must be finite, non-negative and not all zero on the training nodes",
            parameter="sample_weight",
            value=sample_weight,
        )
    return weights / train_weights.mean()


def resolve_node_rows(dataset: Dataset, nodes: Any, name: str = "validation") -> Index:
    """Convert a node selection to sorted, distinct row indices of `dataset`.

    Parameters
    ----------
    dataset : Dataset
    nodes : array-like
        A 0/1 mask of any dtype, row indices or node ids. Numbers are ids if all of them match one.
    name : str
        The parameter that received `nodes`, for messages.
    """
    if is_pandas(nodes) and np.isin(nodes, (0, 1)).all():
        nodes = align_to_nodes(dataset, nodes, f"{name} flags", False).astype(bool)
    array = to_label_array(list(nodes) if isinstance(nodes, set) else nodes).ravel()
    is_numeric = array.dtype.kind in "biuf"
    if is_numeric:
        (rows,) = parse_node_sets(array, dataset.node_count, name)
        is_mask = len(rows) != len(array) or array.dtype == bool
        if is_mask or dataset.nodes is None:
            validate_node_indices(rows, dataset.node_count, name)
            return np.unique(rows).astype(np.int64)
    _, ids = factorize_values(array)
    rows = match_values(ids, dataset.ids.tolist())
    if (rows < 0).any():
        if is_numeric:  # they are not ids, so they are row indices
            return resolve_node_rows(replace(dataset, nodes=None), array, name)
        raise InputError(
            f"{name} has unknown node ids: {format_examples(compress(ids, rows < 0))}",
            parameter=name,
            value=nodes,
        )
    may_be_row_indices = is_numeric and array.max(initial=0) < dataset.node_count
    if may_be_row_indices and not np.array_equal(np.sort(rows), np.unique(array)):
        logger.info(f"{name} is interpreted as ids in X's index, not as row indices")
    return np.unique(rows)


@warn_messages()
def from_pyg(data: Any) -> dict[str, Any]:
    """Convert PyTorch Geometric data to the arguments of `AMGCNClassifier.fit`.

    Parameters
    ----------
    data : torch_geometric.data.Data or list of Data
        If it has a `train_mask`, the labels outside that and its `val_mask` are replaced by -1.
        Of several stacked masks, the first is used.

    Returns
    -------
    dict
        `X`, `y` and `graph`, and also `validation` and `groups` if `data` defines them.
    """
    unpacked = unpack_data(data)
    arguments = {"X": unpacked.x, "y": unpacked.select_visible_labels(-1), "graph": unpacked.graph}
    optional = {"validation": unpacked.masks.get("validation"), "groups": unpacked.groups}
    return arguments | {name: value for name, value in optional.items() if value is not None}
