"""Edges in the direction of one step, and their lookup by source and time."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.data.typed.paths import Step
from amgcn.runtime.arrays import Index


class Arcs(NamedTuple):
    """Directed edges, as arrays of shape (n_arcs,).

    Attributes
    ----------
    sources, targets : ndarray
        Rows in the node tables of the two types.
    weights : ndarray
        Positive.
    times : ndarray
        The time from which an arc exists; -inf if it always does.
    edge_rows : ndarray
        Rows in the `EdgeSet`.
    """

    sources: Index
    targets: Index
    weights: NDArray
    times: NDArray
    edge_rows: Index

    def select(self, index: NDArray) -> Arcs:
        """Return the arcs at `index`, which is a mask or an array of positions."""
        if index.dtype == bool and index.all():
            return self
        return Arcs(*(values[index] for values in self))


def get_node_times(nodes: Dataset, is_timed: bool) -> NDArray:
    """Return the times of `nodes`, or -inf for each if they have none or not `is_timed`."""
    if is_timed and nodes.times is not None:
        return nodes.times
    return np.broadcast_to(-np.inf, nodes.node_count)


def build_arcs(graph: TypedGraph, edges: EdgeSet, step: Step, is_timed: bool) -> Arcs:
    """Return the arcs of `step` over `edges`. None is earlier than either of its ends."""
    sources, targets = edges.pairs.T
    times = np.maximum(
        get_node_times(graph.nodes[edges.source_type], is_timed)[sources],
        get_node_times(graph.nodes[edges.target_type], is_timed)[targets],
    )
    if is_timed and edges.times is not None:
        times = np.fmax(times, edges.times)
    weights = np.broadcast_to(1.0, len(times)) if edges.weights is None else edges.weights
    arcs = Arcs(sources, targets, weights, times, np.arange(len(times), dtype=np.int32))
    arcs = arcs.select(weights > 0)
    if step.direction == "outgoing":
        return arcs
    reverse = arcs._replace(sources=arcs.targets, targets=arcs.sources)
    if step.direction == "incoming":
        return reverse
    reverse = reverse.select(arcs.sources != arcs.targets)
    return Arcs(*map(np.concatenate, zip(arcs, reverse, strict=True)))


class ArcIndex:
    """Arcs sorted by source and then by time, so that those up to any time are a contiguous range.

    Parameters
    ----------
    arcs : Arcs
    source_count : int
        The number of nodes of the source type.
    tie_keys : list of ndarray of shape (n_arcs,)
        They order arcs of one source and time. The last is the most significant.

    Attributes
    ----------
    arcs : Arcs
        The sorted arcs.
    indptr : ndarray of shape (source_count + 1,)
        The position of each source's first arc.
    """

    def __init__(self, arcs: Arcs, source_count: int, tie_keys: list[NDArray]) -> None:
        keys = [key for key in (*tie_keys, arcs.times) if (key != key[:1]).any()]
        self.arcs = arcs.select(np.lexsort([*keys, arcs.sources]))
        self.indptr = np.append(0, np.bincount(arcs.sources, minlength=source_count).cumsum())

    @cached_property
    def _search_keys(self) -> tuple[NDArray, Index]:
        distinct_times, time_ranks = np.unique(self.arcs.times, return_inverse=True)
        return distinct_times, self.arcs.sources.astype(np.int64) * len(distinct_times) + time_ranks

    def find_ranges(self, sources: Index, times: NDArray) -> tuple[Index, Index]:
        """Return the start and stop of the arcs of each of `sources` up to each of `times`."""
        if self.arcs.times.max(initial=-np.inf) == -np.inf:
            return self.indptr[sources], self.indptr[sources + 1]
        distinct_times, keys = self._search_keys
        bounds = sources.astype(np.int64) * len(distinct_times)
        bounds += np.searchsorted(distinct_times, times, side="right")
        return self.indptr[sources], np.searchsorted(keys, bounds)
