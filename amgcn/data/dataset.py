"""`Dataset`, the validated container that every reader returns, `Split`, and label helpers."""

import json
from collections import Counter
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index, Matrix, digest_arrays, get_stored_values
from amgcn.runtime.errors import InputError, format_examples
from amgcn.runtime.scratch import iterate_row_blocks

UNLABELLED = -1
MAX_CLASSES = 10_000
MAX_PADDED_LENGTH = 100  # characters; a string array pads every cell to the longest


def make_empty_index() -> Index:
    """Return an empty int64 array."""
    return np.empty(0, dtype=np.int64)


def make_empty_labels(node_count: int, task: str | None) -> NDArray:
    """Return the `Dataset.labels` of `task` for `node_count` unlabelled nodes."""
    if task == "multi-label":
        return np.empty((node_count, 0), np.float32)
    return np.full(node_count, np.nan if task == "regression" else UNLABELLED)


def is_labelled(labels: NDArray) -> NDArray:
    """Return a mask of shape (n_nodes,) of the nodes that have a label in `labels`."""
    if labels.dtype.kind != "f":
        return labels != UNLABELLED
    return ~(np.isnan(labels) if labels.ndim == 1 else np.isnan(labels[:, :1]).all(axis=1))


def mask_labels(labels: NDArray, nodes: Index) -> NDArray:
    """Return a copy of `labels` in which `nodes` are unlabelled."""
    labels = labels.copy()
    labels[nodes] = np.nan if labels.dtype.kind == "f" else UNLABELLED
    return labels


def _overflows_float32(values: NDArray) -> NDArray:
    with np.errstate(over="ignore"):
        return np.isinf(values.astype(np.float32, copy=False))


def _serialise_strings(cells: NDArray) -> NDArray:
    """Convert an object array of strings to an array with a buffer that can be hashed."""
    if max(map(len, cells)) <= MAX_PADDED_LENGTH:
        return cells.astype(str)
    return np.frombuffer(json.dumps(cells.tolist()).encode(), np.uint8)


class ExpressionOptions(NamedTuple):
    """The keys of `DataSource` that control the preprocessing of gene expression."""

    raw_counts: str
    max_genes: int


@dataclass(frozen=True)
class Split:
    """Row indices of the training, validation and test nodes."""

    train: Index
    validation: Index = field(default_factory=make_empty_index)
    test: Index = field(default_factory=make_empty_index)

    def get_parts(self) -> dict[str, Index]:
        """Return the three index arrays by name."""
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def get_mask(self, node_count: int) -> NDArray:
        """Return a mask of shape (node_count,) of the nodes that are in any part."""
        mask = np.zeros(node_count, bool)
        mask[np.concatenate([self.train, self.validation, self.test])] = True
        return mask


@dataclass
class Dataset:
    """An attributed graph as it was read, before preprocessing.

    The constructor validates the fields, so derive a new dataset with `dataclasses.replace` or
    `with_splits` instead of assigning to them.

    Attributes
    ----------
    name : str
        Identifies the data in messages and reports.
    features : ndarray or csr_array of shape (n_nodes, n_features)
        The numeric columns, of which there may be none. NaN is a missing value. The dtype is
        float32, or float64 where `amgcn.data.precision` requires it.
    graphs : dict of str to csr_array of shape (n_nodes, n_nodes)
        Adjacency matrices by channel name, symmetric unless `directed`.
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_classes)
        Classification and clustering: indices into `classes`, or `UNLABELLED`. Multi-label: float32
        rows of 0 and 1, or of NaN if unlabelled. Regression: float64 targets, or NaN.
    classes : list of str
        Class names; empty for regression.
    nodes : ndarray of shape (n_nodes,) or None
        Node ids as written in the input. If None, the ids are the row indices.
    columns : list of str or None
        Names of the columns of `features`.
    categories : dict of str to ndarray of shape (n_nodes,)
        Categorical columns by name. "" is a missing value.
    texts : dict of str to ndarray of shape (n_nodes,)
        Free-text columns by name.
    kinds : dict of str to str
        The type that each feature column of a table was parsed as, such as "number".
    weights : dict of str to str
        The name of the edge weights of each weighted graph, by channel name.
    splits : list of Split
        The splits that the input supplies, or else one that was drawn at random.
    stored_knn : csr_array of shape (n_nodes, n_nodes) or None
        The feature graph, if it was read from a kNN file.
    reserved_nodes : ndarray of int
        Nodes that a drawn validation set excludes: those in the authors' other split files.
    excluded_nodes : ndarray of int
        Nodes that every drawn split excludes.
    roles : dict of str to str
        The node table's column name for each of the roles "id", "label", "split" and "group",
        and the columns or the key of `obsm` for "coordinates".
    files : list of str
        Paths of the files that were read.
    task : {"classification", "multi-label", "regression", "clustering"}
    groups : ndarray of shape (n_nodes,) or None
        Group indices. All nodes of a group are in the same part of every split.
    group_names : ndarray of shape (n_nodes,) or None
        The group of each node as written in the input, if a file names it.
    directed : bool
        Whether `graphs` holds both A and Aᵀ for each input graph.
    has_drawn_splits : bool
        Whether `splits` were drawn at random instead of supplied by the input.
    coordinates : ndarray of shape (n_nodes, 2) or (n_nodes, 3), or None
        The position of each node. They are not features.
    sections : ndarray of shape (n_nodes,) or None
        The name of each node's tissue section, if there are `coordinates` and a group column.
    expression : ExpressionOptions or None
        Set if the columns of `features` are genes.
    section_path : str or None
        The .h5ad file or the 10x data that was read.
    times : ndarray of shape (n_nodes,) or None
        Finite float64 times. If set, row i of `graphs`, `relations` and `features` holds nothing
        that is later than node i, so the graphs are not symmetric.
    has_dates : bool
        Whether `times` are seconds since 1970 in UTC, instead of plain numbers.
    relations : dict of str to csr_array of shape (n_nodes, n_ends)
        For each path from the predicted type, the nodes at which it ends. Nodes that share an end
        are related, however many they are.
    type_schema : dict or None
        The node types, edge sets and paths that were chosen at training, as plain values. A saved
        model passes it to the reader of new data.
    """

    name: str
    features: Matrix
    graphs: dict[str, sp.csr_array]
    labels: NDArray
    classes: list[str]
    nodes: NDArray | None = None
    columns: list[str] | None = None
    categories: dict[str, NDArray] = field(default_factory=dict)
    texts: dict[str, NDArray] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    splits: list[Split] = field(default_factory=list)
    stored_knn: sp.csr_array | None = None
    reserved_nodes: Index = field(default_factory=make_empty_index)
    excluded_nodes: Index = field(default_factory=make_empty_index)
    roles: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    task: str = "classification"
    groups: Index | None = None
    group_names: NDArray | None = None
    directed: bool = False
    has_drawn_splits: bool = False
    coordinates: NDArray | None = None
    sections: NDArray | None = None
    expression: ExpressionOptions | None = None
    section_path: str | None = None
    times: NDArray | None = None
    has_dates: bool = False
    relations: dict[str, sp.csr_array] = field(default_factory=dict)
    type_schema: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not self.node_count:
            raise InputError(f"{self.name} has 0 sample(s) (nodes); at least 1 is required")
        for name, array in ("labels", self.labels), ("ids", self.nodes), ("groups", self.groups):
            if array is not None and len(array) != self.node_count:
                raise InputError(f"{self.name} has {len(array)} {name} for {self.node_count} nodes")
        if self.nodes is not None and len(set(self.nodes)) < self.node_count:
            duplicates = (node for node, count in Counter(self.nodes).items() if count > 1)
            raise InputError(
                f"{self.name}: node ids must be unique, but these repeat: "
                f"{format_examples(duplicates)}"
            )
        if len(self.classes) > MAX_CLASSES:
            raise InputError(
                f"{self.name} has {len(self.classes):,} classes, over the limit of "
                f"{MAX_CLASSES:,}; check that its labels are classes"
            )
        for name, graph in self.graphs.items():
            if graph.shape != (self.node_count, self.node_count):
                raise InputError(
                    f"{self.name}: graph {name} has shape {graph.shape} for {self.node_count} nodes"
                )
        values = get_stored_values(self.features)
        if any(_overflows_float32(values[block]).any() for block in iterate_row_blocks(values)):
            entries = sp.coo_array(self.features)
            index = _overflows_float32(entries.data).argmax()
            column = self.columns[entries.col[index]] if self.columns else entries.col[index]
            raise InputError(
                f"{self.name}: column {column} of node "
                f"{format_examples([self.ids[entries.row[index]]])} "
                "is infinite, or too large for float32"
            )

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return self.features.shape[0]

    @property
    def column_count(self) -> int:
        """The total number of numeric, categorical and text columns."""
        return self.features.shape[1] + len(self.categories) + len(self.texts)

    @property
    def labelled(self) -> NDArray:
        """A mask of shape (n_nodes,) of the nodes that have a label."""
        return is_labelled(self.labels)

    @property
    def ids(self) -> NDArray:
        """The id of each node as a string: `nodes`, or else the row index."""
        if self.nodes is not None:
            return self.nodes
        return np.arange(self.node_count).astype(f"U{len(str(self.node_count))}")

    def with_splits(self, splits: list[Split], *, drawn: bool = False) -> Self:
        """Return a shallow copy with `splits`, and with `has_drawn_splits` set if `drawn`.

        Unlike `dataclasses.replace`, this skips validation, which reads the whole feature matrix.
        """
        is_random = drawn and self.times is None  # a split by time is the same for every seed
        dataset = copy(self)
        vars(dataset).update(splits=splits, has_drawn_splits=is_random or self.has_drawn_splits)
        return dataset

    def reorder_nodes(self, order: Index) -> Self:
        """Return a copy without splits or groups whose row i is `order[i]`, which may omit rows."""

        def permute_graph(graph: sp.csr_array) -> sp.csr_array:
            return graph[order][:, order].sorted_indices()

        return replace(
            self,
            features=self.features[order],
            graphs={name: permute_graph(graph) for name, graph in self.graphs.items()},
            labels=self.labels[order],
            nodes=None if self.nodes is None else self.nodes[order],
            categories={name: cells[order] for name, cells in self.categories.items()},
            texts={name: cells[order] for name, cells in self.texts.items()},
            stored_knn=None if self.stored_knn is None else permute_graph(self.stored_knn),
            splits=[],
            groups=None,
            group_names=None,
            coordinates=None if self.coordinates is None else self.coordinates[order],
            sections=None if self.sections is None else self.sections[order],
            times=None if self.times is None else self.times[order],
            relations={name: ends[order] for name, ends in self.relations.items()},
        )

    def compute_checksum(self) -> str:
        """Return the SHA-256 digest of every array that can affect a result."""
        arrays = [
            self.features.astype(np.float32, copy=False),  # stored checksums are of float32
            *self.graphs.values(),
            self.stored_knn,
            self.labels,
            *(nodes for split in self.splits for nodes in split.get_parts().values()),
            self.groups,
            self.times,
            *self.relations.values(),
            *map(_serialise_strings, [*self.categories.values(), *self.texts.values()]),
        ]
        if self.expression:
            arrays.append(np.array([*self.expression, *(self.columns or [])], dtype=str))
        return digest_arrays(*(array for array in arrays if array is not None))
