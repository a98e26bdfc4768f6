"""Splits that follow time, and the part of a dataset that a model may be trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split
from amgcn.data.times import format_time
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option

# The names of numeric columns that probably hold times, in lower case.
TIME_COLUMN_NAMES = {"time", "timestamp", "date", "datetime", "time_step", "timestep", "year"}
EDGE_PREFIX = "edges:"  # marks a column of an edge table


def partition_by_time(nodes: Index, times: NDArray, fractions: Sequence[float]) -> list[Index]:
    """Partition `nodes` into consecutive periods, in proportion to `fractions`.

    Nodes with equal times stay together, and each period has at least one node.

    Parameters
    ----------
    nodes : ndarray of shape (n_selected,)
    times : ndarray of shape (n_nodes,)
    fractions : sequence of float

    Returns
    -------
    list of ndarray
        The nodes of each period, in the order of `nodes`.
    """
    _, ranks, counts = np.unique(times[nodes], return_inverse=True, return_counts=True)
    if len(counts) < len(fractions):
        raise InputError(
            f"a split into {len(fractions)} periods requires as many distinct times, but "
            f"{format_option('time')} gives {len(counts)} for the {len(nodes):,} labelled node(s) "
            "to be split",
            parameter="time",
        )
    cumulative_fractions = counts.cumsum() / len(nodes)
    stops = [0]  # the rank that follows each period
    for index, fraction in enumerate(np.cumsum(fractions) / sum(fractions), 1):
        nearest_stop = int(abs(cumulative_fractions - fraction).argmin()) + 1
        stops.append(min(max(nearest_stop, stops[-1] + 1), len(counts) - len(fractions) + index))
    periods = np.searchsorted(stops[1:], ranks, side="right")
    return [nodes[periods == index] for index in range(len(fractions))]


def get_cutoff(dataset: Dataset, split: Split) -> float:
    """Return the latest time of a training or validation node. No test node may precede it."""
    times = dataset.times
    assert times is not None
    cutoff = float(times[np.concatenate([split.train, split.validation])].max())
    if early_count := int((times[split.test] < cutoff).sum()):
        raise InputError(
            f"the dataset's split does not follow time: {early_count:,} test node(s) precede its "
            f"last training or validation node, at {format_time(cutoff, dataset.has_dates)}; pass "
            f"the split's column to {format_option('ignore')} for a split by time, or omit "
            f"{format_option('time')}",
            parameter="time",
        )
    return cutoff


def select_past(dataset: Dataset, split: Split) -> Dataset:
    """Return the nodes of `dataset` up to the cutoff of `split`, in their order."""
    assert dataset.times is not None
    past = dataset.reorder_nodes(np.flatnonzero(dataset.times <= get_cutoff(dataset, split)))
    # An item that only later nodes have must not widen the model.
    prefixes = tuple(f"{name}[" for name, kind in past.kinds.items() if kind == "items")
    if past.columns is None or not prefixes:
        return past
    is_item = np.array([name.startswith(prefixes) for name in past.columns], bool)
    indices = np.flatnonzero(~is_item | ((past.features != 0).sum(axis=0) > 0))
    columns = [past.columns[index] for index in indices]
    return replace(past, features=past.features[:, indices], columns=columns)


def find_time_column(dataset: Dataset) -> str | None:
    """Return the name of a column of `dataset` that appears to hold times, if any."""
    if dataset.times is not None or dataset.task == "clustering":
        return None
    names = (
        name
        for name, kind in dataset.kinds.items()
        if kind.startswith("date") or name.lower() in TIME_COLUMN_NAMES
    )
    return next(names, None) or next(_iterate_unused_times(dataset), None)


def _iterate_unused_times(dataset: Dataset) -> Iterator[str]:
    """Yield the time columns that the reader found: in edge tables, in other types, or as ids."""
    tables = (dataset.type_schema or {}).get("tables", {})
    for node_type, schema in tables.get("nodes", {}).items():
        is_predicted = tables.get("predicted_type") in (None, node_type)
        for name in schema.get("unused_times", ()):
            yield name if is_predicted else f"{node_type}:{name}"
    for schema in tables.get("edges", ()):
        yield from (EDGE_PREFIX + name for name in schema.get("unused_times", ()))


def describe_random_split(column: str) -> str:
    """Return the caveat for the score of a random split of data that has times in `column`."""
    key = "edge_time" if column.startswith(EDGE_PREFIX) else "time"
    option = format_option(key, column.removeprefix(EDGE_PREFIX))
    return f"random split, although {column!r} holds times: {option} tests on the future"
