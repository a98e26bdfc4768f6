"""The principal components of the features, and their smoothing over a mixture of graphs."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.data.column_statistics import map_values, sum_columns
from amgcn.data.tfidf import normalise_rows
from amgcn.kernels.sparse import SparseMatrix, prepare
from amgcn.methods.clustering.base import FittedBuffers
from amgcn.methods.clustering.mixture import compute_principal_axes
from amgcn.methods.plus_inputs import compute_singular_vectors
from amgcn.methods.problem import MAX_HEAT_FEATURE_COUNT, Problem
from amgcn.runtime.arrays import Matrix
from amgcn.runtime.blockwise import build_array_in_blocks
from amgcn.runtime.scratch import get_block_size
from amgcn.utils import knn_graph, propagation

COMPONENT_COUNT = 128
# From this number of nodes, there are fewer components, and the kNN search is approximate.
LARGE_NODE_COUNT = 30_000
LARGE_COMPONENT_COUNT = 32
PROJECTION_SAMPLE_SIZE = 20_000
WHITENING = 0.25  # Each component is divided by this power of its standard deviation.
MIN_RELATIVE_STD = 0.25  # lower bound on a column's divisor, relative to the median
NEIGHBOUR_COUNT = 15
# The smoothing of AM-GCN's targets, and that on which the number of clusters is selected.
DEFAULT_KNN_WEIGHT = 0.1
DEFAULT_HOP_COUNT = 24


class Projection(FittedBuffers):
    """The affine map from preprocessed features to their partly whitened principal components.

    If all rows of the features have one length, as TF-IDF rows do, only their directions carry
    information. `is_angular` is then true, and rows are normalised after every step. Otherwise, the
    columns are standardised first.
    """

    def __init__(self) -> None:
        super().__init__()
        self.basis: Tensor = nn.Buffer(torch.empty(0, 0))
        self.offset: Tensor = nn.Buffer(torch.empty(0))
        self.is_angular: Tensor = nn.Buffer(torch.tensor(False))

    def fit(self, features: Matrix) -> Self:
        """Fit the map to `features`, of shape (n_nodes, n_features), from a fixed seed."""
        node_count, feature_count = features.shape
        rows = np.random.default_rng(0).permutation(node_count)[:PROJECTION_SAMPLE_SIZE]
        sample = features[np.sort(rows)]
        squares = map_values(sample, np.square)
        squared_norms = sum_columns(squares.T)
        is_unit = np.isclose(squared_norms, 1, atol=1e-3) | (squared_norms == 0)
        is_angular = feature_count > MAX_HEAT_FEATURE_COUNT and is_unit.all()
        means = sum_columns(sample) / len(rows)
        scales = np.ones(feature_count)
        stds = np.sqrt((sum_columns(squares) / len(rows) - means**2).clip(min=0))
        if not is_angular and stds.any():
            scales = 1 / stds.clip(min=MIN_RELATIVE_STD * np.median(stds[stds > 0]))
        sample = sample @ sp.diags_array(scales.astype(np.float32))
        count = COMPONENT_COUNT if node_count < LARGE_NODE_COUNT else LARGE_COMPONENT_COUNT
        # The decomposition is not centred, to keep `sample` sparse; the mean takes one direction.
        basis = compute_singular_vectors(prepare(sample), min(count + 1, feature_count)).numpy()
        projected = sample @ basis
        axes = compute_principal_axes(projected, count)
        component_stds = (projected @ axes).std(axis=0)
        axes = axes / component_stds.clip(min=1e-3 * component_stds.max() or 1) ** WHITENING
        basis = scales[:, None] * (basis @ axes)
        self.set_buffers(basis=basis, offset=means @ basis, is_angular=is_angular)
        return self

    def transform(self, features: Matrix) -> NDArray:
        """Return the components of `features`, of shape (n_nodes, n_components)."""
        basis = self.basis.cpu().numpy()
        offset = self.offset.cpu().numpy()
        return build_array_in_blocks(
            "components",
            (features.shape[0], len(offset)),
            get_block_size(features),
            lambda block: self.normalise_points(features[block] @ basis - offset),
        )

    def normalise_points(self, points: NDArray) -> NDArray:
        """Return `points`, with rows of unit length if `is_angular`."""
        return normalise_rows(points) if self.is_angular else points


class Smoother:
    """Averages the components of `problem.features` over its graphs and their own kNN graph.

    With the row-normalised matrices Pᵢ of those graphs and weights wᵢ that sum to 1, smoothing for
    h hops is the mean of Z, Q Z, ..., Qʰ Z, where Q = Σ wᵢ Pᵢ.

    Parameters
    ----------
    problem : Problem
    projection : Projection
        A fitted projection.

    Attributes
    ----------
    components : ndarray of shape (n_nodes, n_components)
        The matrix Z.
    """

    def __init__(self, problem: Problem, projection: Projection) -> None:
        self.projection = projection
        self.graphs = list(problem.graphs.values())
        self.components = projection.transform(problem.features)

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        """Return the smoother whose projection is fitted to `problem`. All runs share it."""
        return problem.get_or_compute(
            "smoother", lambda: cls(problem, Projection().fit(problem.features))
        )

    @cached_property
    def knn(self) -> sp.csr_array:
        """The adjacency matrix of the kNN graph of the components."""
        node_count, component_count = self.components.shape
        if node_count == 1:
            return sp.csr_array((1, 1), dtype=np.float32)
        return knn_graph(
            self.components,
            min(NEIGHBOUR_COUNT, max(1, node_count // 10)),
            "cosine" if component_count > MAX_HEAT_FEATURE_COUNT else "heat",
            search="exact" if node_count < LARGE_NODE_COUNT else "approximate",
        )

    @cached_property
    def graph_shares(self) -> NDArray:
        """Each given graph's share of their total weight; all are 0 if no graph has an edge.

        It is proportional to the covariance of the components of linked nodes.
        """
        has_edges = np.array([graph.nnz > 0 for graph in self.graphs])
        if has_edges.sum() < 2:
            return has_edges.astype(np.float64)
        centred = self.components - self.components.mean(axis=0)
        covariances = np.array(
            [np.vdot(centred, normalise_rows(graph, 1) @ centred) for graph in self.graphs],
            np.float64,
        )
        shares = covariances.clip(min=0) if covariances.max() > 0 else has_edges
        return shares / shares.sum()

    def compute_graph_weights(self, knn_weight: float) -> NDArray:
        """Return the weight of each given graph and, last, that of the kNN graph.

        Without given edges, the kNN graph has weight 1 instead of `knn_weight`.
        """
        if not self.graph_shares.any():
            knn_weight = 1
        return np.append((1 - knn_weight) * self.graph_shares, knn_weight)

    def iterate_hops(self, weights: NDArray, hop_counts: Sequence[int]) -> Iterator[NDArray]:
        """Yield the components smoothed with `weights`, for each of the sorted `hop_counts`."""
        current = torch.tensor(self.components)
        total = current.clone()
        operator = self._build_operator(weights) if hop_counts[-1] else None
        for hop in range(hop_counts[-1] + 1):
            if hop and operator:
                current = operator @ current
                total += current
            if hop in hop_counts:
                yield self.projection.normalise_points(total.numpy() / (hop + 1))

    def smooth_components(
        self, weights: NDArray | None = None, hop_count: int = DEFAULT_HOP_COUNT
    ) -> NDArray:
        """Return the smoothed components. By default, the kNN graph has `DEFAULT_KNN_WEIGHT`."""
        if weights is None:
            weights = self.compute_graph_weights(DEFAULT_KNN_WEIGHT)
        return next(self.iterate_hops(weights, [hop_count]))

    def _build_operator(self, weights: NDArray) -> SparseMatrix:
        """Return Q. The kNN graph is built only if it has a weight."""
        graphs = [*self.graphs, self.knn if weights[-1] else None]
        terms = [
            float(weight) * propagation(graph)
            for weight, graph in zip(weights, graphs, strict=True)
            if weight
        ]
        return SparseMatrix(sum(terms[1:], start=terms[0]).astype(np.float32, copy=False))
