"""`auto` for clustering: it selects the weights of the graphs and the amount of smoothing.

docs/clustering.md describes the steps.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.methods.base import Output, ProgressCallback, Rows
from amgcn.methods.clustering.agreement import count_edges, sample_edges
from amgcn.methods.clustering.base import (
    ClusterHead,
    ClusteringMethod,
    FittedBuffers,
    Stability,
    sample_nodes,
)
from amgcn.methods.clustering.mixture import (
    Discriminant,
    find_consensus,
    fit_mixtures,
    reduce_points,
)
from amgcn.methods.clustering.smoothing import COMPONENT_COUNT, Projection, Smoother
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import Index
from amgcn.settings.keys import PROTOCOL_KEYS, SEED_KEYS
from amgcn.settings.kinds import Key
from amgcn.tasks.clustering import compute_entropy, compute_mutual_information

# The numbers of hops to try, by the weight of the kNN graph.
HOP_COUNTS = {
    0.0: (0, 3, 6, 12),
    0.1: (6, 12, 24, 48),
    0.25: (6, 12, 24),
    0.5: (6, 12),
    1.0: (3,),
}
HOP_COUNTS_WITHOUT_EDGES = {1.0: (0, 1, 2, 3, 6, 12)}
MIXTURES_PER_SMOOTHING = 8
SELECTED_MIXTURE_COUNT = 6
KNN_IMPORTANCE = 2  # factor on the kNN graph's term in the criterion
MIN_COHERENCE = 0.25
MIN_RELATIVE_COHERENCE = 0.7
RIDGE = 3  # of the refinement's regression, relative to the mean variance of the components
REFINEMENT_HOP_FRACTION = 0.25
REFINEMENT_ITERATION_COUNT = 2


class Candidate(NamedTuple):
    """One mixture, fitted to one smoothing of the components.

    A graph's information is the mutual information between the clusters at the ends of its edges.

    Attributes
    ----------
    weights : tuple of float
        The weight of each given graph, then that of the kNN graph.
    hop_count : int
    memberships : ndarray of shape (n_sampled_nodes, n_clusters)
        The mixture's posterior.
    criterion : float
        The weighted sum of all graphs' information, minus the entropy of the clusters.
    coherence : float
        The given graphs' information, as a fraction of that entropy.
    """

    weights: tuple[float, ...]
    hop_count: int
    memberships: NDArray
    criterion: float
    coherence: float

    @property
    def smoothing(self) -> tuple[tuple[float, ...], int]:
        """The weights and the number of hops."""
        return self.weights, self.hop_count


def select_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Return the best `candidates` by their criterion.

    If the given graphs have coherent clusters, a partition that ignores them is not eligible. In a
    tissue, the kNN graph would otherwise select the cell types instead of the domains.
    """
    best_coherence = max(candidate.coherence for candidate in candidates)
    if best_coherence >= MIN_COHERENCE:
        threshold = MIN_RELATIVE_COHERENCE * best_coherence
        candidates = [candidate for candidate in candidates if candidate.coherence >= threshold]
    return sorted(candidates, key=lambda candidate: -candidate.criterion)[:SELECTED_MIXTURE_COUNT]


class SmoothedClustering(ClusteringMethod, FittedBuffers):
    """A method that applies a `ClusterHead` to smoothed components, and so can score new nodes."""

    options = {}
    space = {}

    @classmethod
    @override
    def get_keys(cls) -> dict[str, Key]:
        return PROTOCOL_KEYS | SEED_KEYS

    @classmethod
    @override
    def estimate_memory(cls, problem: Problem) -> float:
        component_count = min(problem.features.shape[1], COMPONENT_COUNT)
        return problem.node_count * (2 * component_count + 4 * problem.outputs)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.projection = Projection()
        self.head = ClusterHead(self.cluster_count)
        self.graph_weights: Tensor = nn.Buffer(torch.empty(0, dtype=torch.float64))
        self.hop_count: Tensor = nn.Buffer(torch.tensor(0))
        self._smoother: Smoother | None = None
        self._embedding: NDArray | None = None

    def _fit_smoother(self) -> Smoother:
        """Return the smoother of the training data, and store its projection."""
        self._smoother = Smoother.from_problem(self.problem)
        self.projection.load_state_dict(self._smoother.projection.state_dict())
        return self._smoother

    def _get_embedding(self) -> NDArray:
        """Return the components, smoothed with `graph_weights` for `hop_count` hops."""
        if self._embedding is None:
            smoother = self._smoother or Smoother(self.problem, self.projection)
            weights = self.graph_weights.cpu().numpy()
            self._embedding = smoother.smooth_components(weights, int(self.hop_count))
        return self._embedding

    def _get_head_input(self, embedding: Tensor) -> Tensor:
        """Return the points that `head` assigns, given rows of the `embedding`."""
        return embedding

    @override
    def forward(self, shared: None, rows: Rows) -> Output:
        embedding = rows.take(torch.as_tensor(self._get_embedding(), device=self.problem.device))
        return Output(self.head(self._get_head_input(embedding)), embedding)


class AutoClustering(SmoothedClustering):
    """The consensus of Gaussian mixtures on the smoothings that agree best with the graphs."""

    title = "Auto"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.regression_weight: Tensor = nn.Buffer(torch.empty(0, 0))
        self.regression_bias: Tensor = nn.Buffer(torch.empty(0))

    @override
    def _get_head_input(self, embedding: Tensor) -> Tensor:
        if not len(self.regression_bias):
            return embedding
        return nn.functional.normalize(embedding @ self.regression_weight + self.regression_bias)

    @override
    def fit_clusters(self, rng: np.random.Generator, progress: ProgressCallback) -> None:
        smoother = self._fit_smoother()
        nodes = sample_nodes(self.problem.node_count, self.cluster_count, rng)
        candidates = list(self._iterate_candidates(smoother, nodes, rng, progress))
        selected = select_candidates(candidates)
        consensus = find_consensus([candidate.memberships for candidate in selected], rng)
        self.set_buffers(
            graph_weights=np.mean([candidate.weights for candidate in selected], axis=0),
            hop_count=round(np.mean([candidate.hop_count for candidate in selected])),
        )
        if self.projection.is_angular:
            clusters = self._refine_clusters(smoother, nodes, consensus)
        else:
            points = self._get_embedding()[nodes]
            discriminant = Discriminant.fit(points, consensus, self.cluster_count)
            clusters = self.head.set_discriminant(discriminant, points)
        # Every seed of a selected smoothing counts, including those that were not selected.
        smoothings = {candidate.smoothing for candidate in selected}
        repetitions = [
            candidate.memberships.argmax(axis=1)
            for candidate in candidates
            if candidate.smoothing in smoothings
        ]
        best_candidates = {
            candidate.smoothing: candidate
            for candidate in sorted(candidates, key=lambda candidate: candidate.criterion)
        }
        self.stability = Stability.from_partitions(clusters, repetitions, self.cluster_count)
        self._search_summary = {
            "smoothing": self._describe_smoothing(self.graph_weights.tolist(), int(self.hop_count)),
            "candidates": [
                self._describe_smoothing(*smoothing)
                | {"criterion": candidate.criterion, "is_selected": smoothing in smoothings}
                for smoothing, candidate in sorted(best_candidates.items())
            ],
        }

    @override
    def summary(self) -> dict[str, Any]:
        return super().summary() | self._search_summary

    def _iterate_candidates(
        self, smoother: Smoother, nodes: Index, rng: np.random.Generator, progress: ProgressCallback
    ) -> Iterator[Candidate]:
        """Yield the candidates of every smoothing, fitted to `nodes`."""
        edge_samples = [sample_edges(graph, rng) for graph in (*smoother.graphs, smoother.knn)]
        # Only the nodes that are fitted or that end a sampled edge are assigned to clusters.
        scored_nodes = np.unique(np.concatenate([nodes, *map(np.ravel, edge_samples)]))
        edge_samples = [np.searchsorted(scored_nodes, edges) for edges in edge_samples]
        rows = np.searchsorted(scored_nodes, nodes)

        def score_clusters(clusters: Index) -> tuple[float, float]:
            """Return the criterion and the coherence of `clusters`."""
            *informations, knn_information = (
                compute_mutual_information(count_edges(clusters, edges)) if edges.size else 0
                for edges in edge_samples
            )
            information = float(smoother.graph_shares @ informations)
            entropy = compute_entropy(np.bincount(clusters[rows]))
            criterion = information + KNN_IMPORTANCE * knn_information - entropy
            return criterion, information / entropy if entropy else 0

        grid = HOP_COUNTS if smoother.graph_shares.any() else HOP_COUNTS_WITHOUT_EDGES
        for stage, (knn_weight, hop_counts) in enumerate(grid.items(), start=1):
            progress({"stage": f"kNN weight {knn_weight:g}", "done": stage, "of": len(grid)})
            weights = smoother.compute_graph_weights(knn_weight)
            smoothings = smoother.iterate_hops(weights, hop_counts)
            for hop_count, smoothed in zip(hop_counts, smoothings, strict=True):
                points = reduce_points(
                    smoothed[scored_nodes], self.cluster_count, bool(self.projection.is_angular)
                )
                sample = points[rows]
                for mixture in fit_mixtures(
                    sample, self.cluster_count, MIXTURES_PER_SMOOTHING, rng
                ):
                    memberships = mixture.predict_probabilities(sample).astype(np.float32)
                    scores = score_clusters(mixture.predict_clusters(points))
                    yield Candidate(tuple(weights.tolist()), hop_count, memberships, *scores)

    def _refine_clusters(self, smoother: Smoother, nodes: Index, clusters: Index) -> Index:
        """Fit the head for word counts, and return the refined `clusters` of `nodes`.

        A document's own words say more about it than one cell's genes about its tissue. A ridge
        regression therefore learns the clusters from the unsmoothed components, and its output is
        smoothed for only a fraction of the hops.
        """
        self.set_buffers(hop_count=math.ceil(REFINEMENT_HOP_FRACTION * int(self.hop_count)))
        centred = smoother.components[nodes] - smoother.components[nodes].mean(axis=0)
        gram = centred.T @ centred
        gram += RIDGE * (gram.diagonal().mean() or 1) * np.eye(len(gram))
        weight = np.linalg.solve(gram, centred.T @ np.eye(self.cluster_count)[clusters])
        embedding = self._get_embedding()[nodes]
        self.set_buffers(regression_weight=weight, regression_bias=-embedding.mean(axis=0) @ weight)
        inputs = torch.as_tensor(embedding, device=self.problem.device)
        points = self._get_head_input(inputs).cpu().numpy()
        discriminant = Discriminant.fit(
            points, clusters, self.cluster_count, REFINEMENT_ITERATION_COUNT
        )
        return self.head.set_discriminant(discriminant, points)

    def _describe_smoothing(self, weights: Sequence[float], hop_count: int) -> dict[str, Any]:
        """Return the `weights` by graph name and `hop_count`, under their keys in run.json."""
        names = *self.problem.graphs, "feature"
        return {"weights": dict(zip(names, weights, strict=True)), "hops": hop_count}
