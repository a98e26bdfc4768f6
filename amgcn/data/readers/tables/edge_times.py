"""Consistency of edge times with node times, and the times of nodes that have only edges."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from amgcn.data.graphs import Edges
from amgcn.data.readers.tables.times import Times
from amgcn.data.times import format_time
from amgcn.runtime.errors import InputError, format_option

logger = logging.getLogger(__name__)


def resolve_node_times(
    times: Times | None, node_count: int, ends: Sequence[tuple[Edges, int]], is_training: bool
) -> Times | None:
    """Return the time of each node to predict, or None if neither nodes nor edges have times.

    Parameters
    ----------
    times : Times or None
        The time column of the nodes, with NaN for a node that its table omits.
    node_count : int
    ends : sequence of (Edges, int)
        The edges at these nodes, each with the column of `Edges.pairs` that refers to them.
    is_training : bool
    """
    ends = [(edges, end) for edges, end in ends if edges.times is not None]
    kinds = {_describe_column(edges): edges.schema["time_kind"] for edges, _ in ends}
    if times is None and not ends:
        return None
    if times is None:
        times = Times(np.full(node_count, np.nan), next(iter(kinds.values())))
    require_one_time_unit(kinds | {"the nodes' time column": times.kind})
    missing_count = np.isnan(times.values).sum()
    if missing_count and not ends:
        raise InputError(
            f"{format_option('time')} requires a time for every node, but its table omits "
            f"{missing_count:,} of {node_count:,}; add them, or pass {format_option('edge_time')}",
            parameter="time",
        )
    if missing_count:
        return times._replace(values=_fill_node_times(times.values, ends))
    if is_training:  # new data may cover any period
        for edges, _ in ends:
            _validate_overlap(edges, times.values)
    return times


def _describe_column(edges: Edges) -> str:
    return f"column {edges.schema['time']} of {edges.origin}"


def _validate_overlap(edges: Edges, node_times: NDArray) -> None:
    """Report edge times whose unit appears to differ from that of `node_times`."""
    times = edges.times
    schema = edges.schema
    if times is None or not len(times):
        return
    is_date = schema["time_kind"] != "number"
    is_later = times.min() > node_times.max()
    if not (is_later or (times.max() < node_times.min() and not is_date)):
        return
    ranges = [
        f"{format_time(values.min(), is_date)} to {format_time(values.max(), is_date)}"
        for values in (times, node_times)
    ]
    message = (
        f"the times in {_describe_column(edges)}, {ranges[0]}, are all "
        f"{'later' if is_later else 'earlier'} than the nodes' times, {ranges[1]}"
    )
    if schema["is_inferred"]:
        raise InputError(
            f"{message}; confirm the column with {format_option('edge_time', schema['time'])}, or "
            f"exclude it with {format_option('ignore', schema['time'], python='drop()')}",
            parameter="edge_time",
            value=schema["time"],
        )
    logger.info(f"{message}; check that both have the same unit")


def require_one_time_unit(kinds: Mapping[str, str]) -> None:
    """Raise `InputError` if some time columns hold dates and others hold numbers.

    `kinds` maps the name of each column in messages to its kind.
    """
    numeric = [origin for origin, kind in kinds.items() if kind == "number"]
    dates = [origin for origin, kind in kinds.items() if kind != "number"]
    if numeric and dates:
        raise InputError(
            f"{format_option('time')} and {format_option('edge_time')} require one unit, but "
            f"{dates[0]} holds dates and {numeric[0]} holds numbers; convert one, or exclude it "
            f"with {format_option('ignore', python='drop()')}",
            parameter="edge_time",
        )


def _fill_node_times(times: NDArray, ends: Sequence[tuple[Edges, int]]) -> NDArray:
    """Give each node without a time that of its first edge or, without one, the latest time.

    A later edge therefore never moves a node into the past of another.
    """
    first_times = np.full(len(times), np.inf)
    latest_time = np.fmax.reduce(times, initial=-np.inf)
    for edges, end in ends:
        assert edges.times is not None
        np.minimum.at(first_times, edges.pairs[:, end], edges.times)
        latest_time = edges.times.max(initial=latest_time)
    is_missing = np.isnan(times)
    is_isolated = is_missing & np.isinf(first_times)
    first_times[is_isolated] = latest_time if np.isfinite(latest_time) else 0
    message = f"the time of {is_missing.sum():,} node(s) is that of their first edge"
    if is_isolated.any():
        message += f", or the latest time for the {is_isolated.sum():,} without one"
    logger.info(f"{message}; {format_option('time')} selects a column of node times")
    return np.where(is_missing, first_times, times)
