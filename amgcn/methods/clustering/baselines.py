"""The clustering baselines: k-means on the features, and Leiden on the graph."""

import math
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from amgcn.methods.base import Output, ProgressCallback, Rows
from amgcn.methods.clustering.auto import SmoothedClustering
from amgcn.methods.clustering.base import ClusteringMethod, Stability, sample_nodes
from amgcn.methods.clustering.mixture import EPSILON, Discriminant, run_kmeans
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError
from amgcn.settings.keys import PROTOCOL_KEYS, SEED_KEYS
from amgcn.settings.kinds import Key

RESTART_COUNT = 10
REPETITION_COUNT = 2  # further seeds, from which the stability is measured
RESOLUTION_RANGE = 0.005, 5.0
BISECTION_STEP_COUNT = 6
MIN_COMMUNITY_FRACTION = 0.1  # of the mean cluster size; the search does not count a smaller one


class KMeans(SmoothedClustering):
    """k-means on the principal components of the features. It reads no graph."""

    title = "k-means"

    @override
    def fit_clusters(self, rng: np.random.Generator, progress: ProgressCallback) -> None:
        self._fit_smoother()
        nodes = sample_nodes(self.problem.node_count, self.cluster_count, rng)
        points = self._get_embedding()[nodes]
        clusters, *repetitions = (
            run_kmeans(points, self.cluster_count, rng, RESTART_COUNT)
            for _ in range(1 + REPETITION_COUNT)
        )
        indicators = np.eye(self.cluster_count)[clusters]
        sizes = indicators.sum(axis=0)
        centres = points.T @ indicators / sizes.clip(min=1)
        # The posterior of spherical Gaussians with equal weights selects the nearest centre.
        variance = np.square(points - centres.T[clusters]).mean() + EPSILON
        bias = np.where(sizes, np.square(centres).sum(axis=0) / -2, -1 / EPSILON)
        clusters = self.head.set_discriminant(
            Discriminant(centres / variance, bias / variance), points
        )
        self.stability = Stability.from_partitions(clusters, repetitions, self.cluster_count)


class Leiden(ClusteringMethod):
    """Leiden communities (Traag et al., 2019) of the sum of the graphs. It reads no features.

    Bisection searches for the resolution that gives the requested number of communities. Any
    further ones, such as small connected components, join the last cluster.
    """

    title = "Leiden"
    transductive = True
    options = {}
    space = {}

    @classmethod
    @override
    def get_keys(cls) -> dict[str, Key]:
        return PROTOCOL_KEYS | SEED_KEYS

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.clusters: Tensor = nn.Buffer(torch.zeros(problem.node_count, dtype=torch.int64))

    @override
    def fit_clusters(self, rng: np.random.Generator, progress: ProgressCallback) -> None:
        import networkx as nx  # Slow to import.

        adjacency = self.problem.topology
        if not adjacency.nnz:
            raise InputError(
                "leiden reads only edges, but the data has 0 edges",
                parameter="model",
                value="leiden",
            )
        graph = nx.from_scipy_sparse_array(adjacency.astype(np.float64))

        def find_communities(resolution: float) -> Index:
            """Return each node's community, numbered by decreasing size."""
            communities = nx.community.leiden_communities(
                graph, resolution=resolution, metric="modularity", seed=int(rng.integers(2**31))
            )
            numbers = np.empty(len(graph), np.int64)
            for number, members in enumerate(sorted(communities, key=len, reverse=True)):
                numbers[list(members)] = number
            return numbers

        low, high = RESOLUTION_RANGE
        min_size = MIN_COMMUNITY_FRACTION * len(graph) / self.cluster_count
        trials = []
        for step in range(1, BISECTION_STEP_COUNT + 1):
            resolution = math.sqrt(low * high)
            stage = f"resolution {resolution:.3g}"
            progress({"stage": stage, "done": step, "of": BISECTION_STEP_COUNT})
            communities = find_communities(resolution)
            excess = np.sum(np.bincount(communities) >= min_size) - self.cluster_count
            trials.append((abs(excess), resolution, communities))
            if not excess:
                break
            low, high = (low, resolution) if excess > 0 else (resolution, high)
        _, resolution, communities = min(trials, key=lambda trial: trial[0])
        clusters = communities.clip(max=self.cluster_count - 1)
        repetition = find_communities(resolution).clip(max=self.cluster_count - 1)
        self.clusters.copy_(torch.from_numpy(clusters))
        self.stability = Stability.from_partitions(clusters, [repetition], self.cluster_count)
        self.resolution = resolution

    @override
    def summary(self) -> dict[str, Any]:
        return super().summary() | {"resolution": self.resolution}

    @override
    def forward(self, shared: None, rows: Rows) -> Output:
        indicators = nn.functional.one_hot(rows.take(self.clusters), self.cluster_count).float()
        return Output(indicators.clamp(min=1e-30).log(), indicators)
