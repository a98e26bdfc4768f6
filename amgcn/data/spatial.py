"""The topology graph of nodes that have coordinates, built within each tissue section."""

import logging

import numpy as np
from numpy.typing import NDArray

from amgcn.data.graphs import Edges
from amgcn.data.values import factorize_canonical
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_examples, format_option

logger = logging.getLogger(__name__)

MAX_COINCIDENT_FRACTION = 0.1  # of the nodes; more suggests several sections on one grid


def validate_coordinates(coordinates: NDArray, ids: list[str], origin: str) -> None:
    """Raise `InputError` unless `coordinates` is finite and of shape (n_nodes, 2) or (n_nodes, 3).

    `ids` are the node ids, and `origin` names the coordinates in messages.
    """
    if coordinates.ndim != 2 or coordinates.shape[1] not in (2, 3):
        raise InputError(
            f"{origin} must have 2 or 3 coordinates for each node, got shape {coordinates.shape}",
            parameter="coordinates",
        )
    invalid_rows = np.flatnonzero(~np.isfinite(coordinates).all(axis=1))
    if len(invalid_rows):
        raise InputError(
            f"{origin}: {len(invalid_rows):,} of {len(ids):,} nodes have missing or infinite "
            f"coordinates ({format_examples(ids[row] for row in invalid_rows)}); "
            "supply them, or remove those nodes",
            parameter="coordinates",
        )
    if len(coordinates) > 1 and (coordinates == coordinates[0]).all():
        raise InputError(
            f"{origin}: every node has the same coordinates, {coordinates[0].tolist()}",
            parameter="coordinates",
        )


def list_section_rows(sections: NDArray | None, node_count: int) -> dict[str, Index]:
    """Return the row indices of each section by name. Without `sections`, the only name is ""."""
    if sections is None:
        return {"": np.arange(node_count)}
    codes, names = factorize_canonical(sections)
    boundaries = np.cumsum(np.bincount(codes, minlength=len(names)))[:-1]
    return dict(zip(names, np.split(np.argsort(codes, kind="stable"), boundaries), strict=True))


def build_spatial_edges(coordinates: NDArray, sections: NDArray | None, k: int) -> Edges:
    """Link each node to its `k` nearest nodes in the same section, by Euclidean distance.

    Parameters
    ----------
    coordinates : ndarray of shape (n_nodes, n_dimensions)
    sections : ndarray of shape (n_nodes,) or None
        The name of each node's section. None means a single section.
    k : int
        In a section of `k` nodes or fewer, all nodes are linked.
    """
    from scipy.spatial import KDTree

    pair_blocks = [np.empty((0, 2), np.int32)]
    coincident_count = 0
    for rows in list_section_rows(sections, len(coordinates)).values():
        neighbour_count = min(k, len(rows) - 1)
        if neighbour_count < 1:
            continue
        # A regular grid has tied distances. Sorting makes their resolution independent of the
        # row order.
        rows = rows[np.lexsort(coordinates[rows].T)].astype(np.int32)
        points = coordinates[rows]
        coincident_count += int((points[1:] == points[:-1]).all(axis=1).sum())
        _, neighbours = KDTree(points).query(points, neighbour_count + 1)
        is_self = neighbours == np.arange(len(rows))[:, None]
        is_self[~is_self.any(axis=1), -1] = True  # coincident nodes may displace the query node
        sources = np.repeat(rows, neighbour_count)
        pair_blocks.append(np.column_stack([sources, rows[neighbours[~is_self]]]))
    if coincident_count > MAX_COINCIDENT_FRACTION * len(coordinates):
        logger.info(
            f"{coincident_count:,} nodes have the coordinates of another node; if the data has "
            f"several sections, name their column with {format_option('group', python='groups')}"
        )
    return Edges("the coordinates", np.concatenate(pair_blocks))
