"""PyTorch Geometric's `Data` objects as arrays."""

import logging
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.splits import PART_NAMES, PART_SPELLINGS, parse_node_sets
from amgcn.kernels.matrices import to_matrix
from amgcn.runtime.errors import InputError, format_examples

logger = logging.getLogger(__name__)


# The attributes that fill each role, in order of precedence.
ROLE_NAMES = {
    "x": ("x", "node_feat", "node_features", "node_attr", "feat", "features", "feature", "pos"),
    "y": ("y", "label", "labels", "node_label", "node_labels"),
    "edge_weight": ("edge_weight", "edge_weights", "weight", "weights"),
    **PART_NAMES,
}
INTERNAL_NAMES = "edge_index", "adj", "adj_t", "batch", "ptr", "n_id", "e_id", "node_id", "id"
SPLIT_DICTS = "split_idx", "split_dict", "split"


class PygArrays(NamedTuple):
    """The contents of a `Data` object, or of several that were concatenated.

    Attributes
    ----------
    x : array or sparse array of shape (n_nodes, n_features), or None
    y : ndarray of shape (n_nodes,) or (n_nodes, n_labels), or None
    graph : edge index, (edge index, weights), adjacency matrix, or None
    groups : ndarray of shape (n_nodes,), or None
        The index of each node's graph.
    split_masks : dict of ndarray of shape (n_nodes, n_splits)
        The masks of "train", "validation" and "test", where matches.
    """

    x: Any
    y: NDArray | None
    graph: Any
    groups: NDArray | None
    split_masks: dict[str, NDArray]

    @property
    def masks(self) -> dict[str, NDArray]:
        """The masks of the first split, by part."""
        return {part: masks[:, 0] for part, masks in self.split_masks.items()}

    def select_visible_labels(self, fill: float) -> NDArray | None:
        """Return `y` with held-out labels replaced: by NaN, None or, for integers, `fill`."""
        masks = self.masks
        if self.y is None or not masks.keys() & {"train", "test"}:
            return self.y
        if "train" in masks:
            is_visible = masks["train"] | masks.get("validation", False)
        else:
            is_visible = ~masks["test"]
        missing_value: Any = np.nan
        if self.y.dtype.kind != "f":
            missing_value = np.array(fill if self.y.dtype.kind in "biu" else None)
        return np.where(is_visible.reshape(-1, *[1] * (self.y.ndim - 1)), self.y, missing_value)


def is_pyg(data: Any) -> bool:
    """Return whether `data` is a PyG object or a sequence of them, without importing PyG."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    return any(base.__module__.startswith("torch_geometric") for base in type(first).__mro__)


def unpack_data(data: Any, is_strict: bool = True) -> PygArrays:
    """Convert PyG data to arrays.

    Parameters
    ----------
    data : Data, or a sequence or dataset of them
        Several graphs are concatenated, and each becomes a group.
    is_strict : bool
        Whether to raise on an unused attribute that may be the missing features or weights.
    """
    graphs = list(data) if isinstance(data, list | tuple) or not hasattr(data, "stores") else [data]
    if any(hasattr(graph, "edge_types") for graph in graphs):
        raise InputError("a HeteroData must be passed to an estimator directly, and not in a list")
    extracted = [_extract_arrays(graph, is_strict) for graph in graphs]
    node_counts = [node_count for node_count, _ in extracted]
    if len(graphs) == 1:
        arrays = extracted[0][1]
        groups = to_matrix(graphs[0].batch) if getattr(graphs[0], "num_graphs", 1) > 1 else None
    else:
        arrays = _concatenate_graphs([arrays for _, arrays in extracted], node_counts)
        groups = np.repeat(np.arange(len(graphs)), node_counts)
    weights = arrays.get("edge_weight")
    attributes = arrays.get("edge_attr")
    if attributes is not None:
        # Integer or non-positive values may be edge types, so they are not taken as weights.
        is_float_column = attributes.size == len(attributes) and attributes.dtype.kind == "f"
        if weights is None and is_float_column and (attributes > 0).all():
            weights = attributes
        else:
            logger.info("edge_attr is not used; if it holds weights, set data.edge_weight")
    graph = arrays.get("edge_index", arrays.get("adjacency"))
    if "edge_index" in arrays and (weights is not None or arrays["edge_index"].shape == (2, 2)):
        graph = (graph, weights)  # a bare 2 × 2 array would be ambiguous
    y = arrays.get("y")
    if y is not None and y.size == sum(node_counts):
        y = y.ravel()
    split_masks = {part: arrays[part] for part in PART_SPELLINGS if part in arrays}
    return PygArrays(arrays.get("x"), y, graph, groups, split_masks)


def _extract_arrays(data: Any, is_strict: bool) -> tuple[int, dict[str, Any]]:
    """Return the node count of one graph, and its arrays by role."""
    attributes = {name: value for name, value in data.to_dict().items() if value is not None}
    for name in SPLIT_DICTS:
        if isinstance(attributes.get(name), dict):
            attributes = attributes.pop(name) | attributes
    arrays = {}
    for role, names in (ROLE_NAMES | {"edge_attr": ["edge_attr"]}).items():
        matches = [name for name in names if np.ndim(attributes.get(name, 0))]
        if matches:
            arrays[role] = to_matrix(attributes.pop(matches[0]))
    node_count = arrays["x"].shape[0] if "x" in arrays else data.num_nodes
    if "y" in attributes or ("y" in arrays and len(arrays["y"]) != node_count):
        raise InputError(
            f"data.y has {np.size(arrays.get('y', 0))} entries for {node_count} nodes; it must "
            "label nodes"
        )
    for part in PART_SPELLINGS.keys() & arrays.keys():
        arrays[part] = _build_masks(arrays[part], node_count, part)
    if "edge_index" in attributes:
        arrays["edge_index"] = to_matrix(attributes["edge_index"])
    elif "adj_t" in attributes:
        arrays["adjacency"] = to_matrix(attributes["adj_t"]).T
    elif "adj" in attributes:
        arrays["adjacency"] = to_matrix(attributes["adj"])
    unused = {name: value for name, value in attributes.items() if name not in INTERNAL_NAMES}
    _report_unused(unused, arrays, node_count, is_strict)
    return node_count, arrays


def _build_masks(array: NDArray, node_count: int, part: str) -> NDArray:
    """Convert masks or node indices to a boolean array of shape (n_nodes, n_splits)."""
    node_sets = parse_node_sets(array, node_count, part)
    masks = np.zeros((node_count, len(node_sets)), bool)
    for column, nodes in enumerate(node_sets):
        is_invalid = (nodes < 0) | (nodes >= node_count) | (nodes % 1 != 0)
        if is_invalid.any():
            raise InputError(
                f"the {part} set names node {nodes[is_invalid][0]}, but the graph's nodes run "
                f"from 0 to {node_count - 1}"
            )
        masks[nodes.astype(np.int64), column] = True
    return masks


def _report_unused(
    unused: dict[str, Any],
    arrays: dict[str, Any],
    node_count: int,
    is_strict: bool,
) -> None:
    edge_count = arrays["edge_index"].shape[-1] if "edge_index" in arrays else None
    for name, value in unused.items():
        shape = tuple(getattr(value, "shape", ()))
        if not shape or shape[0] not in (node_count, edge_count):
            continue
        is_float = "float" in str(value.dtype)
        role = "x" if shape[0] == node_count else "edge_weight"
        may_fill_role = is_float and (role == "x" or np.prod(shape) == edge_count)
        if is_strict and may_fill_role and role not in arrays:
            raise InputError(
                f"data has no {role}, but has {name} of shape {shape}; set data.{role} to use it, "
                f"or del data.{name}"
            )
        logger.info(f"data.{name} is not used")


def _concatenate_graphs(graphs: list[dict[str, Any]], node_counts: list[int]) -> dict[str, Any]:
    for index, (arrays, node_count) in enumerate(zip(graphs, node_counts, strict=True)):
        if difference := arrays.keys() ^ graphs[0].keys():
            raise InputError(
                f"the graphs must have the same attributes, but graphs 0 and {index} differ in "
                f"{format_examples(sorted(difference))}"
            )
        endpoints = arrays.get("edge_index", np.empty(0))
        is_invalid = (endpoints < 0) | (endpoints >= node_count)
        if is_invalid.any():
            raise InputError(
                f"edge_index of graph {index} names node {endpoints[is_invalid][0]}, but that "
                f"graph's nodes run from 0 to {node_count - 1}"
            )
    offsets = np.cumsum([0, *node_counts[:-1]])
    combined = {}
    for role in graphs[0]:
        blocks = [arrays[role] for arrays in graphs]
        try:
            if role == "edge_index":
                combined[role] = np.hstack(list(map(np.add, blocks, offsets, strict=True)))
            elif role == "adjacency":
                combined[role] = sp.block_diag(list(map(sp.coo_array, blocks)), format="csr")
            elif any(map(sp.issparse, blocks)):
                combined[role] = sp.vstack(list(map(sp.coo_array, blocks)), format="csr")
            else:
                combined[role] = np.concatenate(blocks)
        except ValueError as error:
            raise InputError(
                f"the graphs must have the same attributes; {role}: {error}"
            ) from error
    return combined
