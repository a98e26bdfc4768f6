"""PyTorch Geometric's `HeteroData`, and `Data` with times, as the columns of each type."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.data.readers.pyg import ROLE_NAMES, PygArrays, is_pyg, unpack_data
from amgcn.kernels.matrices import to_matrix
from amgcn.runtime.errors import InputError, format_examples

type EdgeType = tuple[str, str, str]
type Columns = dict[str, NDArray]


class NodeStore(NamedTuple):
    """The nodes of one type: their count, their arrays, and their time attributes by name."""

    node_count: int
    arrays: PygArrays
    times: Columns


def is_heterogeneous(data: Any) -> bool:
    """Return whether `data` is a `HeteroData`, without importing PyG."""
    return is_pyg(data) and hasattr(data, "edge_types")


def unpack_node_store(store: Any, time_names: Collection[str]) -> NodeStore:
    """Convert the node attributes of `store`, of which those in `time_names` are times."""
    from torch_geometric.data import Data

    node_count = store.num_nodes or 0
    attributes = {
        name: value for name, value in store.to_dict().items() if not name.startswith("edge_")
    }
    times = {name: to_matrix(attributes.pop(name)) for name in time_names if name in attributes}
    times = {name: values.ravel() for name, values in times.items() if values.size == node_count}
    arrays = unpack_data(Data.from_dict(attributes | {"num_nodes": node_count}), is_strict=False)
    return NodeStore(node_count, arrays, times)


def unpack_edge_store(store: Any, name: str, time_names: Collection[str]) -> Columns:
    """Return the edges of `store`, which messages call `name`, as the columns of an edge table."""
    if "edge_index" not in store:
        raise InputError(f"the edge type {name} must have an edge_index", parameter="X")
    sources, targets = to_matrix(store["edge_index"])
    columns = {"source": sources, "target": targets}
    weight_name = next((key for key in ROLE_NAMES["edge_weight"] if key in store), None)
    for key in filter(None, (weight_name, "edge_attr", *time_names)):
        if key not in store or len(store[key]) != len(sources):
            continue
        values = to_matrix(store[key])
        if values.size == len(sources):
            columns["weight" if key == weight_name else key] = values.ravel()
        else:
            components = values.reshape(len(values), -1).T
            columns |= {f"{key}_{index}": column for index, column in enumerate(components)}
    return columns


def drop_reversed_edges(edges: dict[EdgeType, Columns]) -> dict[EdgeType, Columns]:
    """Return `edges` without each type that reverses an earlier one, as `ToUndirected` adds."""

    def sort_pairs(sources: NDArray, targets: NDArray) -> NDArray:
        return np.stack([sources, targets])[:, np.lexsort([targets, sources])]

    def is_reverse(edge_type: EdgeType, other_type: EdgeType) -> bool:
        columns = edges[edge_type]
        other = edges[other_type]
        return (
            edge_type[::2] == other_type[::-2]
            and len(columns["source"]) == len(other["source"])
            and np.array_equal(
                sort_pairs(columns["source"], columns["target"]),
                sort_pairs(other["target"], other["source"]),
            )
        )

    distinct_edges: dict[EdgeType, Columns] = {}
    for edge_type, columns in edges.items():
        if not any(is_reverse(edge_type, other_type) for other_type in distinct_edges):
            distinct_edges[edge_type] = columns
    return distinct_edges


def find_labelled_store(stores: dict[str, NodeStore]) -> str | None:
    """Return the type that has `y` or, of several, the one that also has a split."""
    types = [name for name, store in stores.items() if store.arrays.y is not None]
    if len(types) > 1:
        types = [name for name in types if stores[name].arrays.split_masks] or types
    if len(types) > 1:
        raise InputError(
            f"the node types {format_examples(types)} each have labels, but one type is predicted; "
            f"select it with y={{{types[0]!r}: labels}}",
            parameter="y",
        )
    return next(iter(types), None)
