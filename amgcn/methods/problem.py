"""`Problem`: the data that a method may read, without labels, and values derived from it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.data.dataset import is_labelled
from amgcn.data.graphs import build_adjacency
from amgcn.kernels.residency import upload_if_fits
from amgcn.kernels.sparse import Operand, SparseMatrix, prepare
from amgcn.neighbors.search import SEARCH_DEVICE
from amgcn.neighbors.temporal import find_earlier_neighbours
from amgcn.runtime.arrays import Matrix, digest_arrays
from amgcn.runtime.blockwise import build_array_in_blocks
from amgcn.runtime.cache import get_cached_matrix
from amgcn.runtime.code_digest import collect_modules, digest_modules
from amgcn.runtime.scratch import get_block_size
from amgcn.settings.keys import KNN_KEYS, Settings
from amgcn.tasks import Task
from amgcn.utils import knn_graph, propagation

MIN_CACHED_NODE_COUNT = 50_000  # number of nodes from which derived matrices are cached on disk
MAX_PROPAGATED_ENTRY_COUNT = 2 * 10**8  # limit on the stored entries of a sparse P X
# With at most this many features, angles are uninformative and knn_metric = auto uses distances.
MAX_HEAT_FEATURE_COUNT = 4


@dataclass
class Problem:
    """The inputs of a method. It holds no label of the dataset.

    Attributes
    ----------
    features : {ndarray, csr_array} of shape (n_nodes, n_features)
        Preprocessed features.
    graphs : dict of str to csr_array of shape (n_nodes, n_nodes)
        Adjacency matrices by name. There is at least one, which may have no edges.
    stored_knn : csr_array of shape (n_nodes, n_nodes) or None
        The kNN graph that the dataset provides.
    task : Task
    settings : Settings
    device : torch.device
    cache : dict
        Storage of `get_or_compute`.
    training_rows : ndarray of shape (n_nodes,) or None
        For a saved model, each node's index in the training graph, or −1 for a new node.
    scored_rows : ndarray or None
        For a temporary subgraph of a larger problem, the only nodes whose outputs will be read.
    times : ndarray of shape (n_nodes,) or None
        If set, `graphs` and `knn` link no node to a later one, and a method must not transpose
        them, or pool over all nodes, to predict.
    relations : dict of str to csr_array of shape (n_nodes, n_ends)
        See `Dataset`.
    known_labels : ndarray of shape (n_nodes,) or (n_nodes, n_labels), or None
        For a saved model, the labels that were confirmed since training, encoded for `task`.
    is_in_split : ndarray of shape (n_nodes,) or None
        For a trained model, the mask of its training, validation and test nodes. Only the other
        nodes may have the validation labels as inputs.
    origin : (Problem, ndarray of shape (n_nodes,)) or None
        For a subgraph, the larger problem and each node's index in it.
    """

    features: Matrix
    graphs: dict[str, sp.csr_array]
    stored_knn: sp.csr_array | None
    task: Task
    settings: Settings
    device: torch.device
    cache: dict[Hashable, Any] = field(default_factory=dict)
    training_rows: NDArray | None = None
    scored_rows: NDArray | None = None
    times: NDArray | None = None
    relations: dict[str, sp.csr_array] = field(default_factory=dict)
    known_labels: NDArray | None = None
    is_in_split: NDArray | None = None
    origin: tuple[Problem, NDArray] | None = None

    @property
    def node_count(self) -> int:
        """Number of nodes."""
        return self.features.shape[0]

    @property
    def is_subgraph(self) -> bool:
        """Whether this is a temporary subgraph, as an explanation builds."""
        return self.scored_rows is not None

    @property
    def outputs(self) -> int:
        """Number of columns of a model's log-probabilities."""
        return self.task.output_count

    @property
    def x(self) -> Operand:
        """The features on the device, as a tensor or a sparse matrix that supports `x @ weight`."""
        return self.get_or_compute(("x", self.device), lambda: prepare(self.features, self.device))

    @property
    def topology(self) -> sp.csr_array:
        """The sum of the adjacency matrices, for a method that takes a single graph."""
        first_graph, *other_graphs = self.graphs.values()
        return self.get_or_compute("topology", lambda: sum(other_graphs, start=first_graph))

    @property
    def knn(self) -> sp.csr_array:
        """Adjacency matrix of the features' kNN graph: the stored one, or else a computed one."""
        if self.stored_knn is not None:
            return self.stored_knn
        knn_settings = (self.settings.values[key] for key in KNN_KEYS)
        return self.get_or_compute(("knn", *knn_settings), self._build_knn_graph)

    def select_known_labels(self) -> tuple[NDArray, Tensor]:
        """Return the nodes of `known_labels` whose class the task has, and their target matrix."""
        if self.known_labels is None:
            return np.empty(0, np.int64), torch.empty(0, self.task.score_count, device=self.device)
        nodes = np.flatnonzero(is_labelled(self.known_labels))
        if self.task.is_single_label:
            nodes = nodes[self.known_labels[nodes] < self.task.score_count]
        targets = torch.as_tensor(
            self.task.to_targets(self.known_labels[nodes]), device=self.device
        )
        return nodes, self.task.to_target_matrix(targets)

    def prepared(self, graph: sp.csr_array) -> SparseMatrix:
        """Convert `graph` to a float32 sparse matrix on the device that supports `@ tensor`."""
        return SparseMatrix(graph.astype("float32", copy=False), self.device)

    def get_or_compute(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, memoised under `key`.

        All seeds, folds, trials and models on these features and graphs share the result. `key`
        must therefore hold every setting that `compute` reads, and `compute` must read no label.
        """
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]

    def reuse_in_subgraphs[T](
        self, key: Hashable, inputs: Iterable[Matrix], compute: Callable[[], T]
    ) -> T:
        """Return `compute()`, or the previous subgraph's value of `key` if it had equal `inputs`.

        Each change that an explanation makes leaves the features or the graphs as they were.
        """
        if self.origin is None:
            return compute()
        previous = self.origin[0].get_or_compute(("previous subgraph", key), dict)
        digests = tuple(self._digest_matrix(matrix) for matrix in inputs)
        if digests not in previous:
            previous.clear()
            previous[digests] = compute()
        return previous[digests]

    def with_features(self, key: Hashable, features: Matrix) -> Self:
        """Return a copy with other `features`, and with a nested cache that `key` identifies."""
        return replace(
            self, features=features, stored_knn=None, cache=self.get_or_compute(key, dict)
        )

    def get_propagation(self, graph: sp.csr_array) -> sp.csr_array:
        """Return the float32 propagation matrix P of the adjacency matrix `graph`."""
        normalization = self.settings.normalization
        return self._cache_on_disk(
            (normalization,),
            [graph],
            lambda: propagation(graph, normalization).astype("float32", copy=False),
        )

    def prepare_propagation(self, graph: sp.csr_array) -> SparseMatrix:
        """Return the propagation matrix of `graph` as a sparse matrix on the device."""
        return self.prepared(self.get_propagation(graph))

    def get_propagated_features(self, matrix: sp.csr_array) -> Matrix | None:
        """Return P X for P = `matrix`, or None if X is sparse and P X could be too large."""
        x = self.features
        if sp.issparse(x):
            max_entry_count = np.minimum(matrix.astype(bool) @ np.diff(x.indptr), x.shape[1]).sum()
            if max_entry_count >= MAX_PROPAGATED_ENTRY_COUNT:
                return None
            return self._cache_on_disk(("PX",), [matrix, x], lambda: matrix @ x)

        # A dense product is not cached: it takes about as long to store as to compute.
        operand = cast(Tensor, upload_if_fits(x, self.device))

        def multiply_block(block: slice) -> NDArray:
            return (SparseMatrix(matrix[block], operand.device) @ operand).cpu().numpy()

        return build_array_in_blocks("P X", x.shape, get_block_size(x), multiply_block)

    def _build_knn_graph(self) -> sp.csr_array:
        if self.node_count == 1:
            return sp.csr_array((1, 1), dtype=np.float32)
        settings = self.settings
        metric = settings.knn_metric
        if metric == "auto":
            metric = "heat" if self.features.shape[1] <= MAX_HEAT_FEATURE_COUNT else "cosine"
        if self.times is not None:
            is_cosine = metric == "cosine" and self.features.shape[1] > 1
            pairs = find_earlier_neighbours(self.features, self.times, settings.k, is_cosine)
            return build_adjacency(pairs, self.node_count, directed=True)
        rule = "released" if settings.knn == "released" else "paper"
        key = settings.k, metric, rule, settings.knn_search
        search = partial(
            knn_graph, self.features, settings.k, metric, rule=rule, search=settings.knn_search
        )
        cache = self.reuse_in_subgraphs if self.is_subgraph else self._cache_on_disk
        with SEARCH_DEVICE.set(self.device):
            return cache(key, [self.features], search)

    def _cache_on_disk(
        self, key: tuple, inputs: list[Matrix], compute: Callable[[], Matrix]
    ) -> Matrix:
        """Return `compute()`, cached for a large graph by `key`, `inputs` and the code."""
        if self.node_count < MIN_CACHED_NODE_COUNT or self.is_subgraph:
            return compute()
        input_digests = [self._digest_matrix(matrix) for matrix in inputs]
        code_digest = digest_modules(collect_modules([__name__]))
        return get_cached_matrix(repr((key, input_digests, code_digest)), compute, collective=True)

    def _digest_matrix(self, matrix: Matrix) -> str:
        # The cache entry references `matrix`, so that no other object can reuse its id.
        key = "digest", id(matrix)
        return self.get_or_compute(key, lambda: (digest_arrays(matrix), matrix))[0]
