"""The order in which ties between nodes are broken, which is independent of the row order."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.typed.arcs import Arcs, get_node_times
from amgcn.data.typed.paths import Step
from amgcn.data.values import factorize_values, make_index_names
from amgcn.runtime.arrays import Index
from amgcn.runtime.scratch import iterate_row_blocks

REFINEMENT_ROUNDS = 2


def _mix_bits(keys: NDArray) -> NDArray:
    """Apply the finaliser of SplitMix64 to uint64 `keys`."""
    keys = (keys ^ keys >> 30) * 0xBF58476D1CE4E5B9
    keys = (keys ^ keys >> 27) * 0x94D049BB133111EB
    return keys ^ keys >> 31


def hash_strings(strings: Iterable[str]) -> NDArray:
    """Return a uint64 hash of each of `strings`, which is the same in every process."""
    checksums = (zlib.crc32(text.encode(errors="replace")) + 1 for text in strings)
    return _mix_bits(np.fromiter(checksums, np.uint64))


def _hash_numbers(values: NDArray, column_keys: NDArray) -> NDArray:
    """Hash each of `values` with the key of its column. A zero, stored or not, has the hash 0."""
    with np.errstate(over="ignore"):
        bits = np.where(np.isnan(values), np.inf, values).astype(np.float32).view(np.uint32)
    return _mix_bits(bits + column_keys) * (values != 0)


def hash_rows(row_count: int, columns: Mapping[str, NDArray]) -> NDArray:
    """Return a uint64 hash of each row of the numeric or string `columns`."""
    keys = np.zeros(row_count, np.uint64)
    for cells, column_key in zip(columns.values(), hash_strings(columns), strict=True):
        if cells.dtype.kind in "biuf":
            keys += _hash_numbers(cells, column_key)
        else:
            codes, values = factorize_values(cells)
            keys += _mix_bits(hash_strings(values) + column_key)[codes]
    return keys


def _hash_columns(nodes: Dataset) -> NDArray:
    keys = hash_rows(nodes.node_count, nodes.categories | nodes.texts)
    features = nodes.features
    column_keys = hash_strings(nodes.columns or make_index_names(features.shape[1]))
    if sp.issparse(features):
        entries = features.tocoo()
        np.add.at(keys, entries.row, _hash_numbers(entries.data, column_keys[entries.col]))
    else:
        for rows in iterate_row_blocks(features):
            keys[rows] += _hash_numbers(features[rows], column_keys).sum(axis=1)
    return keys


def _refine_keys(keys: dict[str, NDArray], arcs: Mapping[Step, Arcs]) -> dict[str, NDArray]:
    """Combine each node's key with its neighbours', as the Weisfeiler-Lehman test does."""
    step_keys = hash_strings(step.explicit_name for step in arcs)
    for _ in range(REFINEMENT_ROUNDS):
        refined = {name: _mix_bits(values) for name, values in keys.items()}
        for (step, step_arcs), step_key in zip(arcs.items(), step_keys, strict=True):
            neighbour_keys = _mix_bits(keys[step.target] + step_key)[step_arcs.targets]
            np.add.at(refined[step.source], step_arcs.sources, neighbour_keys)
        keys = refined
    return keys


def rank_nodes(
    nodes: Mapping[str, Dataset], arcs: Mapping[Step, Arcs], is_timed: bool
) -> dict[str, Index]:
    """Rank the nodes of each type by time, and then pseudo-randomly.

    The pseudo-random order is that of a hash of the node's columns, then of its neighbourhood, and
    only then of the ids. Ids and row numbers often correlate with the label, so neither is sorted.

    Parameters
    ----------
    nodes : mapping of str to Dataset
    arcs : mapping of Step to Arcs
    is_timed : bool
        If True, the relative order of two nodes depends on nothing later than they are.

    Returns
    -------
    dict of str to ndarray of shape (n_nodes,)
        A permutation for each type.
    """
    times = {name: get_node_times(table, is_timed) for name, table in nodes.items()}
    arcs = {
        step: rows.select_rows(rows.times <= times[step.source][rows.sources])
        for step, rows in arcs.items()
    }
    column_keys = {name: _hash_columns(table) for name, table in nodes.items()}
    structure_keys = _refine_keys(column_keys, arcs)
    id_keys = {
        # Deleting a later row would change the row numbers, which are the default ids.
        name: column_keys[name] if is_timed and table.nodes is None else hash_strings(table.ids)
        for name, table in nodes.items()
    }
    id_keys = _refine_keys(id_keys, arcs)
    return {
        name: np.argsort(
            np.lexsort([id_keys[name], structure_keys[name], column_keys[name], times[name]])
        )
        for name in nodes
    }
