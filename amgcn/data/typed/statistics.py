"""Statistics of a node's edges, and of the nodes that share an end with it."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.typed.walks import Members, average_entries, get_entry_rows
from amgcn.runtime.arrays import Index

BURST_SIZE = 5  # the number of earlier members whose time span measures a burst
BURST_STATISTIC = f"time since {BURST_SIZE}th previous"
PATH_STATISTICS = "log distinct count", "equal share"  # of the ends on another path


def compute_edge_statistic(statistic: str, last_arcs: sp.csr_array, values: NDArray) -> NDArray:
    """Summarise a numeric edge column over each node's edges, ignoring missing values.

    Parameters
    ----------
    statistic : {"mean", "sum", "minimum", "maximum", "negative share"}
    last_arcs : csr_array of shape (n_nodes, n_arcs)
        The weight of each arc in a node's mean and share.
    values : ndarray of shape (n_arcs,)

    Returns
    -------
    ndarray of shape (n_nodes,)
        For a node without values, the sum is 0 and any other statistic is NaN.
    """
    values = values[last_arcs.indices].astype(np.float64)
    if statistic == "mean":
        return average_entries(last_arcs, values)
    if statistic == "negative share":
        return average_entries(last_arcs, np.where(np.isnan(values), np.nan, values < 0))
    rows = get_entry_rows(last_arcs)
    if statistic == "sum":
        return np.bincount(rows, np.nan_to_num(values), last_arcs.shape[0])
    extremes = np.full(last_arcs.shape[0], np.nan)
    (np.fmin if statistic == "minimum" else np.fmax).at(extremes, rows, values)
    return extremes


def _accumulate_groups(values: NDArray, starts: Index) -> NDArray:
    """Return cumulative sums of `values` that restart wherever `starts`, which is sorted, changes.

    Differences of one cumulative sum would carry the rounding errors of other groups, and thus of
    later rows. Groups of similar size are therefore padded into the rows of a matrix.
    """
    group_starts = np.flatnonzero(starts == np.arange(len(starts)))
    sizes = np.diff(group_starts, append=len(starts))
    size_classes = np.ceil(np.log2(sizes))
    sums = np.empty(len(values))
    for size_class in np.unique(size_classes):
        is_selected = size_classes == size_class
        offsets = np.arange(sizes[is_selected].max())
        is_member = offsets < sizes[is_selected, None]
        positions = (group_starts[is_selected, None] + offsets)[is_member]
        padded = np.zeros(is_member.shape)
        padded[is_member] = values[positions]
        sums[positions] = padded.cumsum(axis=1)[is_member]
    return sums


def _sum_members(members: Members, values: NDArray) -> NDArray:
    """Return, for each arc, the sum of `values` over its end's arcs that are not later."""
    return _accumulate_groups(values, members.starts)[members.stops - 1]


def _compute_moments(members: Members, values: NDArray) -> tuple[NDArray, NDArray]:
    """Return the mean and the standard deviation that correspond to `_sum_members`."""
    is_known = ~np.isnan(values)
    # Centring on each end's first value avoids cancellation in a column with a large offset.
    known_positions = np.append(np.flatnonzero(is_known), len(values))
    centres = np.append(values, 0)[
        known_positions[np.searchsorted(known_positions, members.starts)]
    ]
    deviations = np.where(is_known, values - centres, 0)
    counts = _sum_members(members, is_known)
    with np.errstate(invalid="ignore"):
        means = _sum_members(members, deviations) / counts
        variances = _sum_members(members, deviations**2) / counts - means**2
    return centres + means, np.sqrt(np.maximum(variances, 0))


def _compute_z_scores(members: Members, values: NDArray) -> NDArray:
    means, deviations = _compute_moments(members, values)
    return (values - means) / np.where(deviations > 0, deviations, 1)


def _compute_nearest_differences(members: Members, values: NDArray) -> NDArray:
    """Return each arc's distance to the nearest other value of its end, whatever its time."""
    order = np.lexsort([values, members.starts])
    differences = np.diff(values[order], prepend=np.nan, append=np.nan)
    differences[members.starts] = np.nan
    nearest = np.empty(len(values))
    nearest[order] = np.fmin(differences[:-1], differences[1:])
    return nearest


def _compute_time_gaps(members: Members, lag: int | None) -> NDArray:
    """Return the time since the `lag`-th latest other member or, if None, since the first."""
    times = members.arcs.times
    positions = members.starts if lag is None else members.stops - 1 - lag
    return np.where(positions >= members.starts, times - times[positions.clip(min=0)], np.nan)


def _count_distinct(members: Members, codes: Index) -> NDArray:
    """Count the distinct `codes`, other than -1, among the members that are not later."""
    _, first_positions = np.unique(members.starts << 32 | codes + 1, return_index=True)
    is_first = np.zeros(len(codes))
    is_first[first_positions] = codes[first_positions] >= 0
    return _sum_members(members, is_first)


def _compute_equal_shares(members: Members, codes: Index) -> NDArray:
    """Return the fraction of the members that are not later whose code equals the arc's."""
    _, groups = np.unique(members.starts << 32 | codes + 1, return_inverse=True)
    keys = groups << 32 | np.arange(len(codes))
    keys.sort()
    counts = np.searchsorted(keys, groups << 32 | members.stops)
    counts -= np.searchsorted(keys, groups << 32)
    return np.where(codes >= 0, counts / (members.stops - members.starts), np.nan)


# model.pt stores these keys. A function takes the members and a value for each of their arcs.
MEMBER_STATISTICS: dict[str, Callable[[Members, NDArray], NDArray]] = {
    "log size": lambda members, _: np.log(members.stops - members.starts),
    "time since previous": lambda members, _: _compute_time_gaps(members, 1),
    BURST_STATISTIC: lambda members, _: _compute_time_gaps(members, BURST_SIZE),
    "time since first": lambda members, _: _compute_time_gaps(members, None),
    "mean": lambda members, values: _compute_moments(members, values)[0],
    "standard deviation": lambda members, values: _compute_moments(members, values)[1],
    "z-score": _compute_z_scores,
    "nearest difference": _compute_nearest_differences,
    "log distinct count": lambda members, codes: np.log1p(_count_distinct(members, codes)),
    "equal share": _compute_equal_shares,
}


def compute_member_statistic(statistic: str, members: Members, values: NDArray) -> NDArray:
    """Summarise the nodes that share an end with each node and are not later, itself included.

    Parameters
    ----------
    statistic : str
        A key of `MEMBER_STATISTICS`.
    members : Members
    values : ndarray of shape (n_nodes,)
        A float64 column or, for `PATH_STATISTICS`, int64 codes of the ends, with -1 for none.

    Returns
    -------
    ndarray of shape (n_nodes,)
        The weighted mean over a node's ends, or NaN where the statistic is undefined.
    """
    arc_values = MEMBER_STATISTICS[statistic](members, values[members.arcs.targets])
    return members.average_by_node(arc_values)
