"""The members' inputs that need no labels. Each is computed on first use."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.data.column_statistics import MIN_SCALED_INDICATOR_COUNT
from amgcn.kernels.matrices import to_csr
from amgcn.kernels.products import mm
from amgcn.kernels.sparse import SparseMatrix, prepare
from amgcn.methods.ensemble import structure
from amgcn.methods.ensemble.streaming import (
    ALL_NODES,
    MatrixCache,
    NodeMatrix,
    RowIndex,
    finish_block,
    map_row_blocks,
    store_graph,
    store_tensor,
)
from amgcn.methods.plus import propagate_pagerank
from amgcn.methods.plus_inputs import apply_tfidf, compute_singular_vectors
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import Index, Matrix, build_csr, get_stored_values
from amgcn.settings.keys import KNN_KEYS, Settings
from amgcn.utils import normalize, preprocess_adj, propagation

LATENT_SIZE = 128  # features with more columns are "wide", and get this many SVD components
MAX_UNNORMALISED_COLUMNS = 16
SMOOTHING_HOPS = 16
KNN_SIZE = 7  # AM-GCN's default, so that the two models share a cached graph
SUBGRAPH_SEARCH_SIZE = 8000  # nodes, besides the scored ones
MAX_Z_SCORE = 6
SAMPLE_SIZE = 2**16  # nodes on which the statistics of the inputs are fitted


def _graph_property[T](compute: Callable[[GraphFeatures], T]) -> cached_property[T]:
    """Return a `cached_property` that reads only the graphs, so that subgraphs can share it."""

    @wraps(compute)
    def get_value(inputs: GraphFeatures) -> T:
        problem = inputs.problem
        return problem.reuse_in_subgraphs(
            compute, problem.graphs.values(), partial(compute, inputs)
        )

    return cached_property(get_value)


class GraphFeatures:
    """Transforms of the node features, graph operators and structural features.

    Parameters
    ----------
    problem : Problem
        The features and graphs.
    use_costly_inputs : bool
        Whether to include the inputs that cost more than one pass over the edges.
    statistics : dict, optional
        The values that were fitted on the training graph, with which another graph is transformed
        in the same way. model.pt stores them under the keys passed to `get_or_fit`, so those keys
        must not change.
    """

    def __init__(
        self, problem: Problem, use_costly_inputs: bool, statistics: dict[str, Any] | None = None
    ) -> None:
        self.problem = problem
        self.use_costly_inputs = use_costly_inputs
        self.statistics = dict(statistics or {})
        self.node_count = problem.node_count
        self.device = problem.device
        self.has_times = problem.times is not None
        self.is_wide = problem.features.shape[1] > LATENT_SIZE
        self.matrices = MatrixCache()
        self.graphs = [_remove_self_loops(graph) for graph in problem.graphs.values()]
        self.has_edges = self.get_or_fit("linked", lambda: any(graph.nnz for graph in self.graphs))
        self.is_featureless = self.get_or_fit("featureless", self._has_adjacency_features)

    def get_or_fit(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the statistic `key`, after storing `compute()` if it is not yet fitted."""
        if key not in self.statistics:
            self.statistics[key] = compute()
        return self.statistics[key]

    def to_tensor(self, matrix: Matrix) -> Tensor:
        """Return `matrix` as a dense float32 tensor on the problem's device."""
        array: NDArray = matrix.toarray() if sp.issparse(matrix) else matrix
        return torch.as_tensor(np.require(array, np.float32, "W"), device=self.device)

    @cached_property
    def nodes(self) -> Index:
        """The indices of all nodes."""
        return np.arange(self.node_count)

    @cached_property
    def sample(self) -> RowIndex:
        """All nodes, or `SAMPLE_SIZE` of them."""
        if self.node_count <= SAMPLE_SIZE:
            return ALL_NODES
        return np.sort(np.random.default_rng(0).choice(self.node_count, SAMPLE_SIZE, replace=False))

    def standardise_columns(self, key: str, columns: Tensor) -> Tensor:
        """Return the clipped z-scores of `columns`, with the means and deviations under `key`."""
        mean, std = self.get_or_fit(key, lambda: (columns.mean(dim=0), columns.std(dim=0) + 1e-4))
        return (columns - mean).div_(std).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)

    @cached_property
    def current_rows(self) -> Index:
        """For each node of the training graph, its row in this graph, or −1 if it is absent."""
        rows = np.full(self.get_or_fit("nodes", lambda: self.node_count), -1)
        training_rows = self.problem.training_rows
        if training_rows is None:
            training_rows = np.arange(self.node_count)
        rows[training_rows[training_rows >= 0]] = np.flatnonzero(training_rows >= 0)
        return rows

    def as_new_graph(self) -> GraphFeatures:
        """Return the inputs as they would be if no node belonged to the training graph."""
        inputs = copy.copy(self)
        inputs.problem = replace(
            self.problem, training_rows=np.full(self.node_count, -1), is_in_split=None
        )
        for cached_name in "current_rows", "link_features":
            vars(inputs).pop(cached_name, None)
        return inputs

    # Node features.

    def _has_adjacency_features(self) -> bool:
        """Return whether the features are the rows of A + I, which replace missing features."""
        x = self.problem.features
        if x.shape != (self.node_count, self.node_count):
            return False
        adjacency = self.union.sign() + sp.eye_array(self.node_count)
        return ((to_csr(x) != 0) != (adjacency != 0)).nnz == 0

    @cached_property
    def is_count_data(self) -> bool:
        """Whether the features are wide and mostly zero, like a bag of words."""

        def is_mostly_zero() -> bool:
            return bool((self.problem.features[self.sample] != 0).mean() < 0.5)

        return self.get_or_fit(
            "counts", lambda: self.is_wide and not self.is_featureless and is_mostly_zero()
        )

    @cached_property
    def row_norm(self) -> float:
        """Root mean square of the L2 norms of the feature rows."""

        def compute_norm() -> float:
            x = self.problem.features[self.sample]
            return float(np.linalg.norm(get_stored_values(x))) / x.shape[0] ** 0.5 or 1.0

        return self.get_or_fit("length", compute_norm)

    @cached_property
    def _components(self) -> Tensor:
        """The centred leading SVD components of the features."""
        x = self.problem.features

        def fit_basis() -> Tensor:
            sampled = prepare(x[self.sample], self.device)
            return compute_singular_vectors(sampled, min(LATENT_SIZE, self.node_count)).flip(1)

        def project_rows(rows: RowIndex) -> Tensor:
            return mm(prepare(x[rows], self.device), basis)

        basis = self.get_or_fit("basis", fit_basis)
        centre = self.get_or_fit("centre", lambda: project_rows(self.sample).mean(dim=0))
        return map_row_blocks(lambda rows: project_rows(rows) - centre, self.nodes)

    def _read_unscaled(self, columns: slice, rows: RowIndex) -> Tensor:
        if self.is_wide:
            return self._components[rows, columns]
        return self.to_tensor(self.problem.features[rows, columns])

    def get_unscaled_features(self, component_count: int = LATENT_SIZE) -> NodeMatrix:
        """Return `component_count` centred SVD components of wide features, or else all columns."""
        width = self.problem.features.shape[1]
        if self.is_wide:
            width = min(component_count, self._components.shape[1])
        return NodeMatrix.from_reader(self._read_unscaled, (self.node_count, width))

    @cached_property
    def latent(self) -> NodeMatrix:
        """Centred SVD components of wide features, or else the standardised features."""
        x = self.get_unscaled_features()
        if self.is_wide:
            return x
        mean, std = self.get_or_fit("columns", lambda: _fit_column_scaling(x[self.sample]))

        def read_z_scores(columns: slice, rows: RowIndex) -> Tensor:
            z_scores = (self._read_unscaled(columns, rows) - mean[columns]).div_(std[columns])
            return z_scores.clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)

        return NodeMatrix.from_reader(read_z_scores, x.shape)

    @cached_property
    def nonzero_counts(self) -> Tensor:
        """Standardised log number of non-zero features of a node, then of its neighbours.

        Row normalisation removes this information. There are no columns unless `is_count_data`.
        """
        if not self.is_count_data:
            return torch.empty(self.node_count, 0, device=self.device)
        x = self.problem.features
        counts = map_row_blocks(
            lambda rows: self.to_tensor(np.log1p((x[rows] != 0).sum(axis=1))), self.nodes
        ).reshape(-1, 1)
        columns = [counts, *(operator @ counts for operator in self.mean_operators)]
        return self.standardise_columns("sizes", torch.cat(columns, dim=1))

    @cached_property
    def scaled_features(self) -> NodeMatrix:
        """At most `LATENT_SIZE` columns, centred, and scaled together to a mean square of 1."""
        x = self.get_unscaled_features()

        def fit_scaling() -> tuple[Tensor, Tensor]:
            sampled = x[self.sample]
            return sampled.mean(dim=0), sampled.var(dim=0).mean().sqrt()

        def read_scaled(columns: slice, rows: RowIndex) -> Tensor:
            return (self._read_unscaled(columns, rows) - mean[columns]).div_(scale + 1e-12)

        mean, scale = self.get_or_fit("scaled features", fit_scaling)
        return NodeMatrix.from_reader(read_scaled, x.shape)

    # Graph operators.

    @_graph_property
    def union(self) -> sp.csr_array:
        """The sum of all graphs, symmetrised unless that would link nodes to later ones."""
        total = sum(self.graphs[1:], self.graphs[0])
        if not self.has_times:
            total = total.maximum(total.T).tocsr()
        elif len(self.graphs) == 1:
            return total
        return store_graph(total)

    def _prepare_operator(self, graph: sp.csr_array) -> SparseMatrix:
        operator = self.problem.prepared(store_graph(graph))
        finish_block()
        return operator

    @_graph_property
    def mean_operators(self) -> list[SparseMatrix]:
        """For each graph, the matrix that averages over neighbours. Empty unless `has_edges`."""
        return [self._prepare_operator(normalize(graph)) for graph in self.graphs if self.has_edges]

    @cached_property
    def union_mean(self) -> SparseMatrix:
        """The matrix that averages over a node's neighbours in all graphs."""
        if len(self.mean_operators) == 1:
            return self.mean_operators[0]
        return self._prepare_operator(normalize(self.union))

    @_graph_property
    def symmetric_operator(self) -> SparseMatrix:
        """D^-1/2 (A + I) D^-1/2 of `union`."""
        return self._prepare_operator(preprocess_adj(self.union))

    @_graph_property
    def common_neighbours(self) -> sp.csr_array:
        """For each edge of `union`, 1 plus the number of common neighbours of its endpoints."""
        return structure.count_common_neighbours(self.union.sign(), self.has_times)

    @_graph_property
    def similarity_operators(self) -> list[SparseMatrix]:
        """The mean that weights neighbours by neighbourhood overlap, if `use_costly_inputs`."""
        if not self.use_costly_inputs:
            return []
        return [self.problem.prepared(structure.build_similarity_graph(self.common_neighbours))]

    # Propagated and structural features.

    def get_neighbour_means(self, key: Hashable, x: NodeMatrix) -> list[NodeMatrix]:
        """Return the mean of `x` over the neighbours in each graph. `key` identifies `x`."""
        return [
            self.matrices.get_or_map(("mean", index, key), x, operator.multiply)
            for index, operator in enumerate(self.mean_operators)
        ]

    def get_two_hop_mean(self, key: Hashable, x: NodeMatrix) -> NodeMatrix:
        """Return `union_mean` applied twice to `x`, which `key` identifies."""
        if len(self.graphs) == 1:
            (mean,) = self.get_neighbour_means(key, x)
            return self.matrices.get_or_map(("two hops", key), mean, self.union_mean.multiply)
        return self._propagate_twice(("two hops", key), self.union_mean, x)

    def _propagate_twice(self, key: Hashable, operator: SparseMatrix, x: NodeMatrix) -> NodeMatrix:
        return self.matrices.get_or_map(key, x, lambda columns: operator @ (operator @ columns))

    @cached_property
    def community_means(self) -> list[Tensor]:
        """The standardised `latent`, averaged by each of `similarity_operators`."""
        if not self.similarity_operators:
            return []
        whitened = self.standardise_columns("latent", self.latent[ALL_NODES])
        return [operator @ whitened for operator in self.similarity_operators]

    @cached_property
    def neighbour_structure(self) -> Tensor:
        """The mean of `structural_features` over each node's neighbours."""
        return self.union_mean @ self.structural_features

    @cached_property
    def knn_operator(self) -> SparseMatrix:
        """The propagation matrix of the features' kNN graph."""
        k = max(1, min(KNN_SIZE, self.node_count - 1))
        settings = Settings("auto", KNN_KEYS, {}).with_stored_values(
            {"k": k, "knn": "paper", "knn_metric": "auto"}
        )
        problem = replace(self.problem, settings=settings, stored_knn=None)
        if self.is_wide:
            x = map_row_blocks(self.scaled_features.__getitem__, self.nodes)
            problem = problem.with_features("auto's kNN", x.cpu().numpy())
        searched_count = self._count_searched_nodes()
        if searched_count == self.node_count:
            return self._prepare_operator(propagation(problem.knn))
        times = None if problem.times is None else problem.times[:searched_count]
        sample = replace(problem, features=problem.features[:searched_count], times=times, cache={})
        graph = sample.knn.copy()
        graph.resize(self.node_count, self.node_count)
        return self._prepare_operator(propagation(graph))

    def _count_searched_nodes(self) -> int:
        """Return the number of leading nodes among which the kNN graph is built.

        In a part of a larger graph, the search only approximates the true neighbours. The members
        read them for the scored nodes alone, so a smaller sample suffices.
        """
        problem = self.problem
        if problem.origin is None or problem.origin[0].node_count == self.node_count:
            return self.node_count
        assert problem.scored_rows is not None
        return min(self.node_count, int(problem.scored_rows.max()) + SUBGRAPH_SEARCH_SIZE)

    @_graph_property
    def convolution_operator(self) -> SparseMatrix:
        """The propagation matrix of `union`, as in a GCN."""
        return self._prepare_operator(propagation(self.union))

    @property
    def knn_smoothed(self) -> NodeMatrix:
        """`scaled_features` after two steps of `knn_operator`."""
        return self._propagate_twice("knn", self.knn_operator, self.scaled_features)

    @property
    def convolved(self) -> NodeMatrix:
        """`scaled_features` after two steps of `convolution_operator`."""
        return self._propagate_twice("convolved", self.convolution_operator, self.scaled_features)

    @cached_property
    def _latent_norms(self) -> Tensor:
        """The divisors with which `normalise_rows` normalises `latent`."""
        if self.latent.shape[1] <= MAX_UNNORMALISED_COLUMNS:
            return torch.ones(1, device=self.device)
        norms = map_row_blocks(lambda rows: self.latent[rows].norm(dim=1), self.nodes)
        return norms.clamp(min=1e-12)[:, None]

    def read_smoothed(self, rows: RowIndex) -> Tensor:
        """Return `rows` of `latent` after personalised PageRank, centred and row-normalised."""

        def smooth_columns(x: Tensor) -> Tensor:
            normalised = x / self._latent_norms
            return propagate_pagerank(self.symmetric_operator, SMOOTHING_HOPS, normalised)

        x = self.matrices.get_or_map("smoothed", self.latent, smooth_columns)
        centre = self.get_or_fit("smoothed", lambda: x[self.sample].mean(dim=0))
        return normalise_rows(x[rows] - centre)

    def _compute_structure_columns(self) -> list[NDArray]:
        weighted_flags = self.get_or_fit(
            "weighted", lambda: [bool((graph.data != 1).any()) for graph in self.graphs]
        )
        columns = []
        for graph, is_weighted in zip(self.graphs, weighted_flags, strict=True):
            columns += structure.compute_degree_columns(graph, is_weighted, self.has_times)
            finish_block()
        if self.use_costly_inputs:
            columns += structure.compute_triangle_columns(self.common_neighbours)
        return columns

    @cached_property
    def structural_features(self) -> Tensor:
        """Standardised degree and triangle statistics. There are no columns unless `has_edges`."""
        if not self.has_edges:
            return torch.empty(self.node_count, 0, device=self.device)
        columns = self.problem.reuse_in_subgraphs(
            "structure", self.problem.graphs.values(), self._compute_structure_columns
        )
        values = self.to_tensor(np.column_stack(columns))
        del columns
        centre = self.get_or_fit("usual structure", lambda: values.mean(dim=0))
        present_rows = self.current_rows[self.current_rows >= 0]
        is_format_2 = self.statistics.get("recentres structure")
        if is_format_2 and 2 * len(present_rows) > len(self.current_rows):
            centre = values[present_rows].mean(dim=0)
        return store_tensor(self.standardise_columns("structure", values.sub_(centre)))

    @cached_property
    def neighbour_extremes(self) -> Tensor:
        """Maxima and negated minima of a few leading columns over each node's neighbours."""
        leading = map_row_blocks(lambda rows: self.latent[rows][:, :8], self.nodes)
        columns = torch.cat([leading, self.nonzero_counts[:, :1]], dim=1).T.cpu().numpy()
        maxima = [
            structure.compute_neighbour_maximum(self.union, column)
            for column in np.concatenate([columns, -columns])
        ]
        return self.to_tensor(np.stack(maxima, axis=1))

    @cached_property
    def link_features(self) -> sp.csr_array:
        """Unit TF-IDF rows of each graph's A + I, with a column for each training graph's node."""
        columns = np.flatnonzero(self.current_rows >= 0)
        entries = np.ones(len(columns), np.float32), (self.current_rows[columns], columns)
        identity = build_csr(entries, (self.node_count, len(self.current_rows)))
        rows = sp.hstack(
            [graph.sign() @ identity + identity for graph in self.graphs], format="csr"
        )
        idf = self.get_or_fit(
            "rarity", lambda: self.to_tensor(np.log(self.node_count / rows.count_nonzero(axis=0)))
        )
        return apply_tfidf(rows, idf.cpu().numpy())


def _remove_self_loops(graph: sp.csr_array) -> sp.csr_array:
    """Return `graph` in float32, without diagonal or zero entries, and uncopied if it has none."""
    diagonal = graph.diagonal()
    if graph.dtype == np.float32 and graph.data.all() and not diagonal.any():
        return graph
    return store_graph((graph - sp.diags_array(diagonal)).astype(np.float32).tocsr())


def _fit_column_scaling(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means and divisors. Many rare indicators are not magnified beside numbers."""
    deviations = columns.std(dim=0) + 1e-4
    is_small = deviations < 0.2 * deviations.max()
    if is_small.sum() >= MIN_SCALED_INDICATOR_COUNT:
        deviations[is_small] = deviations.max()
    return columns.mean(dim=0), deviations


def normalise_rows(rows: Tensor) -> Tensor:
    """Return `rows` with unit L2 norm, unless they have so few columns that the norm matters."""
    return F.normalize(rows) if rows.shape[1] > MAX_UNNORMALISED_COLUMNS else rows
