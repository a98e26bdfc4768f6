"""Edge lists, their join with node ids, and the adjacency matrix of each channel."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from types import MappingProxyType
from typing import Any, NamedTuple, TypedDict

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.values import factorize_canonical, make_index_names, match_values
from amgcn.runtime.arrays import Index, build_csr, digest_arrays
from amgcn.runtime.cache import get_cached_matrix
from amgcn.runtime.errors import InputError, format_examples, format_option

logger = logging.getLogger(__name__)

RESERVED_CHANNELS = "feature", "common", "self", "links"
MIN_CACHED_EDGE_COUNT = 4_000_000  # the minimum edge count of an adjacency matrix that is cached
# A join fails if the rows with an unknown id exceed both of these limits.
MAX_UNMATCHED_COUNT = 3
MAX_UNMATCHED_FRACTION = 0.05


class Edges(NamedTuple):
    """The edge list of one input graph.

    Attributes
    ----------
    origin : str
        The file or argument that it came from, for messages.
    pairs : ndarray of shape (n_edges, 2)
        Source and target of each edge: indices into `ids`, or row indices if `ids` is None.
    weights : ndarray of shape (n_edges,) or None
    ids : list of str or None
    size : int or None
        The number of nodes, if the input states it, as an adjacency matrix does.
    weight : str or None
        The name of the weights. None if there are none, or a matrix has only one non-zero value.
    times : ndarray of shape (n_edges,) or None
    inputs : mapping of str to ndarray of shape (n_edges,)
        The numeric and categorical columns of an edge table.
    schema : mapping
        The roles of that table's columns; see `EdgeColumns`.
    """

    origin: str
    pairs: NDArray
    weights: NDArray | None = None
    ids: list[str] | None = None
    size: int | None = None
    weight: str | None = None
    times: NDArray | None = None
    inputs: Mapping[str, NDArray] = MappingProxyType({})
    schema: Mapping[str, Any] = MappingProxyType({})

    @classmethod
    def from_matrix(cls, origin: str, matrix: Any, ids: list[str] | None = None) -> Edges:
        """Convert a dense or sparse adjacency `matrix`, whose rows have the given `ids`."""
        if matrix.shape[0] != matrix.shape[1]:
            raise InputError(
                f"{origin}: an adjacency matrix must be square, got shape {matrix.shape}"
            )
        entries = sp.coo_array(matrix)
        return cls(
            origin,
            np.column_stack([entries.row, entries.col]),
            entries.data,
            ids,
            size=entries.shape[0],
            weight="weights" if (entries.data != entries.data[:1]).any() else None,
        )

    def select_rows(self, mask: NDArray) -> Edges:
        """Return the edges for which `mask`, of shape (n_edges,), is True."""
        return self._replace(
            pairs=self.pairs[mask],
            weights=None if self.weights is None else self.weights[mask],
            times=None if self.times is None else self.times[mask],
            inputs={name: values[mask] for name, values in self.inputs.items()},
        )


class GraphFields(TypedDict):
    """The keyword arguments of `Dataset` that describe its graphs."""

    graphs: dict[str, sp.csr_array]
    weights: dict[str, str]
    directed: bool


def validate_node_indices(indices: NDArray, node_count: int, origin: str) -> None:
    """Raise `InputError`, naming `origin`, unless all `indices` are integers in [0, node_count)."""
    is_invalid = (indices < 0) | (indices >= node_count)
    if indices.dtype.kind == "f":
        is_invalid |= indices != np.round(indices)
    if is_invalid.any():
        is_one_based = indices.min() >= 1 and indices.max() == node_count
        raise InputError(
            f"{origin} names node {indices[is_invalid][0]:.15g}, but node indices must be integers "
            f"from 0 to {node_count - 1}{'; its ids may count from 1' if is_one_based else ''}"
        )


def cast_weights(weights: NDArray, origin: str) -> NDArray:
    """Return `weights` as float32, or raise `InputError` if one is negative or not finite."""
    with np.errstate(over="ignore"):
        values = weights.astype(np.float32)
    is_invalid = ~np.isfinite(values) | (values < 0)
    if is_invalid.any():
        raise InputError(
            f"{origin}: edge weights must be finite and non-negative, got {values[is_invalid][0]:g}"
        )
    return values


def build_adjacency(
    pairs: NDArray,
    node_count: int,
    weights: NDArray | None = None,
    origin: str = "the graph",
    directed: bool = False,
) -> sp.csr_array:
    """Build an adjacency matrix from an edge list, summing the weights of duplicate edges.

    Parameters
    ----------
    pairs : ndarray of shape (n_edges, 2)
        Row indices of the source and target of each edge.
    node_count : int
    weights : ndarray of shape (n_edges,), optional
        Finite, non-negative weights. The default is 1.
    origin : str
        Names the edge list in error messages.
    directed : bool
        If False, the matrix A is symmetrised as max(A, Aᵀ).

    Returns
    -------
    csr_array of shape (node_count, node_count)
    """
    validate_node_indices(pairs, node_count, origin)
    values = np.ones(len(pairs), np.float32) if weights is None else cast_weights(weights, origin)
    graph = build_csr((values, tuple(pairs.T.astype(np.int32, order="C"))), (node_count,) * 2)
    graph.eliminate_zeros()
    return graph if directed else graph.maximum(graph.T).tocsr()


def _build_causal_adjacency(edges: Edges, times: NDArray, is_reversed: bool) -> sp.csr_array:
    """Return A, or Aᵀ if `is_reversed`, with only the edges and nodes up to time i in row i."""
    validate_node_indices(edges.pairs, len(times), edges.origin)
    pairs = (edges.pairs[:, ::-1] if is_reversed else edges.pairs).astype(np.int32)
    row_times = times[pairs[:, 0]]
    is_visible = times[pairs[:, 1]] <= row_times
    if edges.times is not None:
        is_visible &= edges.times <= row_times
    weights = None
    if edges.weights is not None:
        weights = cast_weights(edges.weights, edges.origin)[is_visible]
    return build_adjacency(pairs[is_visible], len(times), weights, edges.origin, directed=True)


def _build_channel_matrices(
    edges: Edges, node_count: int, directed: bool, times: NDArray | None
) -> list[sp.csr_array]:
    """Return the adjacency matrix of `edges` or, if `directed`, the matrix of each direction."""
    if edges.size not in (None, node_count):
        raise InputError(
            f"{edges.origin} has {edges.size} nodes, but the features or labels have {node_count}"
        )
    if times is None:
        graph = _build_cached_adjacency(edges, node_count, directed)
        return [graph, graph.T.tocsr()] if directed else [graph]
    outgoing = _build_causal_adjacency(edges, times, is_reversed=False)
    incoming = _build_causal_adjacency(edges, times, is_reversed=True)
    return [outgoing, incoming] if directed else [outgoing.maximum(incoming).tocsr()]


def _build_cached_adjacency(edges: Edges, node_count: int, directed: bool) -> sp.csr_array:
    build = partial(build_adjacency, edges.pairs, node_count, edges.weights, edges.origin, directed)
    if len(edges.pairs) < MIN_CACHED_EDGE_COUNT:
        return build()
    arrays = [edges.pairs] if edges.weights is None else [edges.pairs, edges.weights]
    cache_key = node_count, directed, [array.dtype for array in arrays], digest_arrays(*arrays)
    return get_cached_matrix(repr(cache_key), build)


def build_graphs(
    edge_lists: Mapping[str, Edges] | Sequence[tuple[str, Edges]],
    node_count: int,
    directed: bool,
    times: NDArray | None = None,
) -> GraphFields:
    """Build the adjacency matrix of each channel. Node i aggregates the nodes in row i.

    Parameters
    ----------
    edge_lists : mapping or sequence of (str, Edges)
        The graphs by name, with row indices as their pairs. A single graph is named "topology".
        If any name is duplicated or reserved, every name gets its position as a suffix.
    node_count : int
    directed : bool
        If True, each graph yields two channels: "outgoing" is A, and "incoming" is Aᵀ.
    times : ndarray of shape (node_count,), optional
        If given, row i omits the nodes and edges that are later than node i.
    """
    items = list(edge_lists.items() if isinstance(edge_lists, Mapping) else edge_lists)
    has_name_conflict = len(dict(items).keys() - RESERVED_CHANNELS) < len(items)
    fields = GraphFields(graphs={}, weights={}, directed=directed)
    for position, (name, edges) in enumerate(items, 1):
        matrices = _build_channel_matrices(edges, node_count, directed, times)
        if has_name_conflict:
            name = f"{name}{position}"
        if directed:
            prefix = f"{name}_" if len(items) > 1 else ""
            channels = {f"{prefix}outgoing": matrices[0], f"{prefix}incoming": matrices[1]}
        else:
            channels = {name if len(items) > 1 else "topology": matrices[0]}
        fields["graphs"] |= channels
        if edges.weight:
            fields["weights"] |= dict.fromkeys(channels, edges.weight)
    return fields


def list_edge_node_ids(edge_lists: Collection[Edges]) -> list[str]:
    """Return the distinct node ids in `edge_lists`, in order of first occurrence."""
    ids = []
    for edges in edge_lists:
        if edges.ids is None:
            ids += make_index_names(edges.size or int(edges.pairs.max(initial=-1)) + 1)
            continue
        if edges.size is None:
            codes, first_positions = np.unique(edges.pairs, return_index=True)
            ids += [edges.ids[code] for code in codes[np.argsort(first_positions)]]
        ids += edges.ids
    return factorize_canonical(ids)[1]


def join_edges(edges: Edges, ids: Sequence[str]) -> Edges:
    """Return `edges` with indices into `ids` as pairs, without the edges that have an unknown id.

    Raises `InputError` if there are too many of those; see `report_unknown_ids`.
    """
    if edges.ids is None:
        return edges
    rows = match_values(edges.ids, ids)
    joined = edges._replace(pairs=rows.astype(np.int32)[edges.pairs], ids=None, size=None)
    unknown_ids = list(compress(edges.ids, rows < 0))
    if not unknown_ids:
        return joined
    check_id_base(edges.origin, unknown_ids, ids, rows)
    is_unmatched = (joined.pairs < 0).any(axis=1)
    report_unknown_ids(edges.origin, is_unmatched, unknown_ids, "edges")
    return joined.select_rows(~is_unmatched)


def check_id_base(origin: str, unknown_ids: list[str], ids: Sequence[str], rows: Index) -> None:
    """Raise if the ids of `origin`, which match `rows` of `ids`, count from another number."""
    if len(unknown_ids) == 1 and _is_off_by_one(unknown_ids[0], ids, rows):
        raise InputError(
            f"{origin} names node {unknown_ids[0]}, just outside the range of the node ids, "
            "and never the id at the other end of that range; check whether one file counts "
            "from 0 and the other from 1"
        )


def _is_off_by_one(unknown_id: str, ids: Sequence[str], matched_rows: Index) -> bool:
    """Detect 0-based ids joined to 1-based ids: nearly all of them match, but the wrong nodes."""
    bounds = ["0", str(len(ids))]
    bound_index = match_values([unknown_id], bounds)[0]
    opposite_row = match_values([bounds[1 - bound_index]], ids)[0] if bound_index >= 0 else -1
    return opposite_row >= 0 and opposite_row not in matched_rows


def report_unknown_ids(
    origin: str, is_unmatched: NDArray, unknown_ids: Iterable[str], row_name: str
) -> None:
    """Log the rows that a join drops, or raise `InputError` if there are too many.

    Parameters
    ----------
    origin : str
        The file or argument that holds the rows.
    is_unmatched : ndarray of shape (n_rows,)
        A mask of the rows that have an unknown node id.
    unknown_ids : iterable of str
    row_name : str
        A plural noun for the rows, such as "edges".
    """
    row_count = len(is_unmatched)
    unmatched_count = int(is_unmatched.sum())
    message = (
        f"{origin}: {unmatched_count:,} of {row_count:,} {row_name} have an unknown node id "
        f"({format_examples(unknown_ids)})"
    )
    limit = min(max(MAX_UNMATCHED_COUNT, MAX_UNMATCHED_FRACTION * row_count), row_count / 2)
    if unmatched_count > limit:
        raise InputError(
            f"{message}; check that the inputs belong together, and check "
            f"{format_option('id', python='the index of X')}"
        )
    if unmatched_count:
        logger.info(f"{message}, and were dropped")
