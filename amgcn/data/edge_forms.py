"""Conversion of in-memory graphs (matrices, edge lists, DataFrames, NetworkX) to `Edges`."""

import logging
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.alignment import get_index_ids, to_label_array
from amgcn.data.frames import is_frame, is_pandas, materialize_stream
from amgcn.data.graphs import Edges
from amgcn.data.values import factorize_values, make_index_names, match_values, to_text
from amgcn.kernels.matrices import to_csr, to_matrix
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import InputError, format_examples
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)


def _is_networkx(graph: Any) -> bool:
    return hasattr(graph, "adj") and hasattr(graph, "edges")


def _is_graph(item: Any) -> bool:
    """Return whether a list's `item` is an entire graph, as opposed to an edge or a matrix row."""
    if isinstance(item, tuple | list):
        return bool(item) and np.ndim(item[0]) > 0
    return _is_networkx(item) or is_frame(item) or np.ndim(item) == 2


def to_graph_dict(graph: Any) -> dict[str, Any]:
    """Convert `graph` (None, one graph, or a list or dict of graphs) to a dict by channel name."""
    if type(graph).__module__ == "networkx.classes.reportviews":  # G.edges
        return {"topology": list(graph)}
    if isinstance(graph, list) and all(map(_is_graph, graph)):
        return {f"graph{position}": item for position, item in enumerate(graph, 1)}
    if isinstance(graph, Mapping):
        return {str(name): item for name, item in graph.items()}
    return {} if graph is None else {"topology": graph}


def to_edges(
    graph: Any,
    node_count: int | None,
    origin: str,
    ids: list[str] | None = None,
    source: DataSource | None = None,
    stored: Mapping[str, Any] | None = None,
) -> Edges:
    """Convert one in-memory graph to `Edges`.

    Parameters
    ----------
    graph : adjacency matrix, edge list, tuple of arrays, DataFrame or NetworkX graph
    node_count : int or None
        If known, it distinguishes a small adjacency matrix from an edge list.
    origin : str
        Names `graph` in messages.
    ids : list of str, optional
        The node ids, which identify the source and target columns of a DataFrame.
    source : DataSource, optional
        The options that name the columns of a DataFrame.
    stored : mapping, optional
        Given if the graph is input to a fitted model; see `read_edges`.
    """
    graph = materialize_stream(graph)
    if _is_networkx(graph):
        return _convert_networkx(graph, origin)
    if is_frame(graph):
        return _convert_frame(graph, node_count, origin, ids, source or DataSource(), stored)
    if isinstance(graph, tuple):
        if not _is_list_of_edges(list(graph), None):
            return _convert_tuple(graph, origin)
        if len(graph) <= 3:
            raise InputError(
                f"{origin} is ambiguous: {graph} may be a tuple of edges or (sources, targets); "
                "pass a list of edges, or a tuple of arrays"
            )
        graph = list(graph)
    if _is_list_of_edges(graph, node_count):
        return _convert_tuple(tuple(zip(*graph, strict=True)), origin)
    array = _to_edge_array(graph, origin)
    row_count, column_count = array.shape
    # A 2 × 2 or 3 × 3 array may be an edge list. Without `node_count`, 3 × 3 is a matrix.
    is_matrix_size = (
        row_count == node_count or row_count not in (2, 3) or (row_count, node_count) == (3, None)
    )
    if sp.issparse(array) or (row_count == column_count and is_matrix_size):
        return Edges.from_matrix(origin, to_csr(array))
    if column_count == 3 and row_count != 2:
        return _build_edges(array[:, :2], array[:, 2], origin)
    return _convert_tuple((array, None), origin)


def _is_list_of_edges(graph: Any, node_count: int | None) -> bool:
    """Return whether `graph` is a list of (source, target) or (source, target, weight) tuples."""
    if not (isinstance(graph, list) and graph and all(isinstance(row, tuple) for row in graph)):
        return False
    return set(map(len, graph)) in ({2}, {3}) and not len(graph) == len(graph[0]) == node_count


def _to_edge_array(graph: Any, origin: str) -> Any:
    try:
        array = to_matrix(graph)
    except ValueError as error:
        raise InputError(f"{origin} must be a matrix or an edge list: {error}") from error
    if array.ndim != 2 or array.dtype.kind == "c":
        raise InputError(
            f"{origin} must be a real matrix or an edge_index, "
            f"got shape {array.shape} and dtype {array.dtype}"
        )
    return array


def _convert_tuple(arrays: tuple, origin: str) -> Edges:
    """Convert (edge_index, weights), (sources, targets) or (sources, targets, weights)."""
    if len(arrays) == 2 and np.ndim(arrays[0]) == 2:
        edge_index = _to_edge_array(arrays[0], origin)
        if sp.issparse(edge_index) or 2 not in edge_index.shape:
            raise InputError(
                f"{origin} must be a square matrix or a dense edge_index of shape (2, n_edges), "
                f"got shape {edge_index.shape}"
            )
        return _build_edges(edge_index.T if len(edge_index) == 2 else edge_index, arrays[1], origin)
    columns = [to_label_array(array) for array in arrays[:2]]
    if len(arrays) not in (2, 3) or columns[0].ndim != 1 or columns[0].shape != columns[1].shape:
        raise InputError(
            f"{origin}, as a tuple, must be (edge_index, weights), (sources, targets) or "
            f"(sources, targets, weights) of equal lengths; got {len(arrays)} item(s)"
        )
    return _build_edges(np.column_stack(columns), arrays[2] if len(arrays) == 3 else None, origin)


def _build_edges(pairs: NDArray, weights: Any, origin: str) -> Edges:
    if weights is not None:
        weights = to_matrix(weights).ravel()
        if weights.size != len(pairs):
            raise InputError(f"{origin} has {weights.size} weights for {len(pairs)} edges")
        if weights.dtype.kind not in "biuf":  # G.edges(data=True) yields dicts
            cells = [cell.get("weight", 1) if isinstance(cell, dict) else cell for cell in weights]
            try:
                weights = np.array(cells, np.float64)
            except (ValueError, TypeError) as error:
                raise InputError(f"{origin}: edge weights must be numbers: {error}") from error
    edges = Edges(origin, pairs, weights, weight=None if weights is None else "weights")
    if pairs.dtype.kind in "biuf":
        return edges
    codes, ids = factorize_values(pairs.ravel())
    return edges._replace(pairs=codes.reshape(-1, 2), ids=ids)


def find_unused_attributes(graph: Any, has_features: bool) -> list[str]:
    """Return the numeric attributes of a NetworkX `graph` that may be unread weights or features.

    Edge attributes are listed if none is named "weight", and node attributes unless `has_features`.
    """
    if not _is_networkx(graph):
        return []
    attribute_dicts = [attributes for *_, attributes in graph.edges(data=True)]
    if any("weight" in attributes for attributes in attribute_dicts):
        attribute_dicts = []
    if not has_features:
        attribute_dicts += graph.nodes.values()
    items = (item for attributes in attribute_dicts for item in attributes.items())
    return sorted({str(name) for name, value in items if isinstance(value, Real | np.ndarray)})


def _convert_networkx(graph: Any, origin: str) -> Edges:
    index_by_node = {node: index for index, node in enumerate(graph)}
    triples = [
        (index_by_node[source], index_by_node[target], weight)
        for source, target, weight in graph.edges(data="weight", default=1)
    ]
    if not graph.is_directed():
        triples += [(j, i, weight) for i, j, weight in triples if i != j]
    table = np.array(triples, dtype=np.float64).reshape(-1, 3)
    return Edges(
        origin,
        pairs=table[:, :2].astype(np.int64),
        weights=table[:, 2],
        ids=list(map(to_text, graph)),
        size=len(index_by_node),
        weight="weight" if (table[:, 2] != 1).any() else None,
    )


def _convert_frame(
    frame: Any,
    node_count: int | None,
    origin: str,
    ids: list[str] | None,
    source: DataSource,
    stored: Mapping[str, Any] | None,
) -> Edges:
    """Convert an edge table, or a pandas adjacency matrix whose columns match its index."""
    from amgcn.data.readers.tables.edges import read_edges
    from amgcn.data.readers.tables.formats import convert_frame_to_arrow
    from amgcn.data.readers.tables.table import Table

    if is_pandas(frame) and frame.shape[0] == frame.shape[1] > 2:
        row_ids, column_ids = (list(map(to_text, axis)) for axis in frame.axes)
        column_order = match_values(row_ids, column_ids)
        index_ids = get_index_ids(frame)
        is_weighted_edge_list = len(frame) == 3 and node_count not in (None, 3) and not index_ids
        if column_order.min() >= 0 and not is_weighted_edge_list:
            matrix = frame.iloc[:, column_order].fillna(0).to_numpy()
            return Edges.from_matrix(origin, matrix, index_ids)
    table = Table.from_arrow(convert_frame_to_arrow(frame), origin)
    table.has_header = table.names != make_index_names(len(table.names))
    with collect_messages(propagate=False):
        edges = read_edges(table, source, (), ids, stored)
    if stored is None and edges.inputs:
        names = format_examples(edges.schema["kinds"])
        logger.info(f"{origin}: the column(s) {names} are inputs of the edges' ends")
    if edges.schema.get("is_inferred") and stored is None:
        logger.info(f"{origin}: the edges' times are read from column {edges.schema['time']}")
    return edges
