"""Seeded corruption of a dataset's edges, features and training labels, for robustness studies.

Each kind has a separate `RandomState` stream, so it does not depend on the other kinds. With equal
seeds, a higher level contains the corruption of a lower one.
"""

from dataclasses import asdict, dataclass, replace

import numpy as np
import scipy.sparse as sp
from numpy.random import RandomState
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.times import drop_later_neighbours
from amgcn.runtime.arrays import Index, Matrix, build_csr
from amgcn.runtime.errors import InputError, format_option
from amgcn.runtime.scratch import BLOCK_ENTRIES, allocate_array, iterate_row_blocks

EDGE_STREAM, WEIGHT_STREAM, FEATURE_STREAM, LABEL_STREAM = range(4)


@dataclass(frozen=True)
class Noise:
    """The levels of the three kinds of noise. An instance is false if they are all 0.

    Parameters
    ----------
    edge_noise : float
        The number of random edges to add to each graph, as a multiple of its number of edges.
    feature_noise : float
        The fraction of feature entries to mask.
    label_noise : float
        The fraction of training nodes whose label is replaced.
    """

    edge_noise: float = 0.0
    feature_noise: float = 0.0
    label_noise: float = 0.0

    def __bool__(self) -> bool:
        return any(asdict(self).values())

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise InputError if `dataset` lacks what a level would corrupt."""
        if self.feature_noise and not dataset.column_count:
            raise self._build_error("feature_noise", f"{dataset.name} has no features")
        if self.label_noise and any(
            len(np.unique(dataset.labels[split.train], axis=0)) < 2 for split in dataset.splits
        ):
            raise self._build_error("label_noise", f"{dataset.name} has only one training label")
        if not self.edge_noise:
            return
        edge_counts = [_count_edges(graph, dataset.directed) for graph in dataset.graphs.values()]
        edge_count = max(edge_counts, default=0)
        if not edge_count:
            raise self._build_error("edge_noise", f"{dataset.name} has no edges")
        free_count = _count_pairs(dataset.node_count, dataset.directed) - edge_count
        if self.edge_noise * edge_count > free_count:
            raise self._build_error(
                "edge_noise",
                f"{dataset.name} has {edge_count:,} edges, but only {free_count:,} unlinked pairs "
                "of nodes",
            )

    def corrupt_dataset(self, dataset: Dataset, training_nodes: Index, seed: int) -> Dataset:
        """Return a noisy copy of `dataset`, which must have passed `validate_dataset`.

        Parameters
        ----------
        dataset : Dataset
        training_nodes : ndarray of shape (n_training_nodes,)
            The only nodes whose labels may change.
        seed : int

        Returns
        -------
        Dataset
            With feature noise it has no stored kNN graph, which describes the clean features.
        """
        if self.edge_noise:
            dataset = replace(dataset, graphs=_corrupt_graphs(dataset, self.edge_noise, seed))
        if self.feature_noise:
            dataset = _mask_features(dataset, self.feature_noise, seed)
        if self.label_noise:
            labels = _replace_labels(dataset.labels, training_nodes, self.label_noise, seed)
            dataset = replace(dataset, labels=labels)
        return dataset

    def _build_error(self, parameter: str, reason: str) -> InputError:
        value = getattr(self, parameter)
        return InputError(
            f"{format_option(parameter, value)} cannot be applied: {reason}",
            parameter=parameter,
            value=value,
        )


def _make_generator(seed: int, stream: int, index: int = 0) -> RandomState:
    return RandomState([seed % 2**32, stream, index])


def _count_edges(graph: sp.csr_array, directed: bool) -> int:
    """Return the number of edges of `graph`, without self-loops."""
    entry_count = graph.nnz - int(np.count_nonzero(graph.diagonal()))
    return entry_count if directed else entry_count // 2


def _count_pairs(node_count: int, directed: bool) -> int:
    return node_count * (node_count - 1) // (1 if directed else 2)


def _corrupt_graphs(dataset: Dataset, ratio: float, seed: int) -> dict[str, sp.csr_array]:
    """Add edges to each graph. A directed graph's second channel stays the first's transpose."""
    graphs: list[sp.csr_array] = []
    for index, graph in enumerate(dataset.graphs.values()):
        if dataset.times is not None:  # only the later end of an edge reads the other
            generator = _make_generator(seed, EDGE_STREAM, index)
            linked = build_csr(graph.maximum(graph.T))
            edge_count = _count_edges(linked, False)
            count = min(
                round(ratio * edge_count), _count_pairs(dataset.node_count, False) - edge_count
            )
            pairs = _draw_unlinked_pairs(linked, count, False, generator)
            added = build_csr((generator.choice(graph.data, count), pairs), graph.shape)
            graphs.append(drop_later_neighbours(build_csr(graph + added + added.T), dataset.times))
            continue
        if dataset.directed and index % 2:
            graphs.append(build_csr(graphs[-1].T))
            continue
        count = round(ratio * _count_edges(graph, dataset.directed))
        generator = _make_generator(seed, EDGE_STREAM, index)
        pairs = _draw_unlinked_pairs(graph, count, dataset.directed, generator)
        weights = _make_generator(seed, WEIGHT_STREAM, index).choice(graph.data, count)
        added = build_csr((weights, pairs), graph.shape)
        graphs.append(build_csr(graph + (added if dataset.directed else added + added.T)))
    return dict(zip(dataset.graphs, graphs, strict=True))


def _draw_unlinked_pairs(
    graph: sp.csr_array, count: int, directed: bool, generator: RandomState
) -> tuple[Index, Index]:
    """Return the sources and targets of `count` distinct, uniformly drawn, unlinked pairs.

    This is rejection sampling on the keys `source * n_nodes + target`.
    """
    node_count = graph.shape[0]
    pair_count = _count_pairs(node_count, directed)
    free_count = pair_count - _count_edges(graph, directed)
    keys = np.empty(0, np.int64)
    while len(keys) < count:
        acceptance_rate = (free_count - len(keys)) / pair_count
        draw_count = min(int(1.1 * (count - len(keys)) / acceptance_rate), count + BLOCK_ENTRIES)
        pairs = generator.randint(node_count, size=(draw_count, 2), dtype=np.int64)
        if not directed:
            pairs.sort(axis=1)
        sources, targets = pairs.T
        is_free = (sources != targets) & (graph[sources, targets] == 0)
        keys = np.concatenate([keys, (sources * node_count + targets)[is_free]])
        _, first_positions = np.unique(keys, return_index=True)
        keys = keys[np.sort(first_positions)]
    return np.divmod(keys[:count], node_count)


def _mask_features(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Set `fraction` of the numbers to 0, and of the categories and texts to missing."""
    generator = _make_generator(seed, FEATURE_STREAM)

    def mask_entries(values: NDArray, fill_value: float | str) -> NDArray:
        is_numeric = values.dtype.kind == "f"
        masked = allocate_array(values.shape, values.dtype) if is_numeric else values.copy()
        for rows in iterate_row_blocks(values):
            masked[rows] = values[rows]
            size = masked[rows].size
            masked[rows].flat[generator.permutation(size)[: round(fraction * size)]] = fill_value
        return masked

    features: Matrix = dataset.features
    if sp.issparse(features):  # masking an implicit zero has no effect
        features = features.copy()
        features.data = mask_entries(features.data, 0)
        features.eliminate_zeros()
    else:
        features = mask_entries(features, 0)
    return replace(
        dataset,
        features=features,
        categories={name: mask_entries(cells, "") for name, cells in dataset.categories.items()},
        texts={name: mask_entries(cells, "") for name, cells in dataset.texts.items()},
        stored_knn=None,
    )


def _replace_labels(labels: NDArray, nodes: Index, fraction: float, seed: int) -> NDArray:
    """Give `fraction` of `nodes` another of the distinct labels of `nodes`, drawn uniformly.

    A label is a class, a regression target, or the entire row of a multi-label task.
    """
    generator = _make_generator(seed, LABEL_STREAM)
    distinct_labels, codes = np.unique(labels[nodes], axis=0, return_inverse=True)
    offsets = generator.randint(1, len(distinct_labels), len(nodes), dtype=np.int64)
    new_codes = (codes + offsets) % len(distinct_labels)
    positions = generator.permutation(len(nodes))[: round(fraction * len(nodes))]
    labels = labels.copy()
    labels[nodes[positions]] = distinct_labels[new_codes[positions]]
    return labels
