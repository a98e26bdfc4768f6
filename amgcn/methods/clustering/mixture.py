"""Gaussian mixtures with a tied covariance, and the consensus of several of them.

`sklearn.mixture.GaussianMixture` is not used because it cannot start from a given partition, and
because `auto` fits about a hundred mixtures, in which a tied covariance needs only one Gram matrix.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.data.tfidf import normalise_rows
from amgcn.runtime.arrays import Index

COMPONENTS_PER_CLUSTER = 2
SHRINKAGE = 0.2  # fraction of the median variance that is added to the covariance's diagonal
EM_ITERATION_COUNT = 12
OVERCLUSTERING_FACTORS = 1.25, 1.5
EPSILON = 1e-6


class Discriminant(NamedTuple):
    """The posterior of a Gaussian mixture with a tied covariance: softmax(x W + b).

    Attributes
    ----------
    weight : ndarray of shape (n_columns, n_clusters)
    bias : ndarray of shape (n_clusters,)
    """

    weight: NDArray
    bias: NDArray

    @classmethod
    def fit(cls, points: NDArray, clusters: Index, cluster_count: int, iterations: int = 1) -> Self:
        """Run EM from a partition. A single iteration is linear discriminant analysis.

        Parameters
        ----------
        points : ndarray of shape (n_points, n_columns)
        clusters : ndarray of shape (n_points,)
            The initial cluster of each point.
        cluster_count : int
        iterations : int, default=1
        """
        centre = points.mean(axis=0, dtype=np.float64)
        centred = points - centre
        gram = centred.T @ centred
        memberships = np.eye(cluster_count)[clusters]
        for _ in range(iterations):
            sizes = memberships.sum(axis=0) + EPSILON
            means = centred.T @ memberships / sizes
            covariance = (gram - (means * sizes) @ means.T) / len(points)
            # The second term keeps the matrix invertible if no cluster has any variance.
            ridge = SHRINKAGE * np.median(covariance.diagonal())
            ridge += EPSILON * (gram.diagonal().mean() / len(points) or 1)
            weight = np.linalg.solve(covariance + ridge * np.eye(len(gram)), means)
            bias = np.log(sizes / len(points)) - (means * weight).sum(axis=0) / 2
            memberships = cls(weight, bias).predict_probabilities(centred)
        return cls(weight, bias - centre @ weight)

    def predict_clusters(self, points: NDArray) -> Index:
        """Return the most probable cluster of each row of `points`."""
        return (points @ self.weight.astype(points.dtype) + self.bias).argmax(axis=1)

    def predict_probabilities(self, points: NDArray) -> NDArray:
        """Return the posterior of each row of `points`, of shape (n_points, n_clusters)."""
        logits = points @ self.weight + self.bias
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)


def compute_principal_axes(points: NDArray, count: int) -> NDArray:
    """Return at most `count` principal axes of `points` as columns, by decreasing variance."""
    centred = points - points.mean(axis=0, dtype=np.float64)
    return np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1][:, :count]


def reduce_points(points: NDArray, cluster_count: int, is_angular: bool = False) -> NDArray:
    """Project `points` on the principal axes in which `cluster_count` clusters are searched.

    If `is_angular`, the rows of the result have unit length.
    """
    axes = compute_principal_axes(points, COMPONENTS_PER_CLUSTER * cluster_count)
    reduced = (points - points.mean(axis=0)) @ axes
    return normalise_rows(reduced) if is_angular else reduced


def run_kmeans(
    points: NDArray, cluster_count: int, rng: np.random.Generator, restart_count: int = 1
) -> Index:
    """Return the cluster of each row of `points`, from the best of `restart_count` k-means runs."""
    from sklearn.cluster import KMeans  # Slow to import.
    from sklearn.exceptions import ConvergenceWarning

    kmeans = KMeans(
        min(cluster_count, len(points)),
        n_init=restart_count,
        max_iter=30,
        tol=1e-3,
        random_state=int(rng.integers(2**31)),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct points than clusters
        return kmeans.fit(points).labels_


def fit_mixtures(
    points: NDArray, cluster_count: int, mixture_count: int, rng: np.random.Generator
) -> list[Discriminant]:
    """Fit `mixture_count` mixtures of `cluster_count` Gaussians to `points`, from different seeds.

    Each starts with too many clusters and merges the closest. Unlike a start from k-means, which
    favours equal sizes, this keeps a small cluster and leaves a large one undivided.
    """
    mixtures = []
    for index in range(mixture_count):
        factor = OVERCLUSTERING_FACTORS[index % len(OVERCLUSTERING_FACTORS)]
        initial_count = math.ceil(factor * cluster_count)
        clusters = run_kmeans(points, initial_count, rng)
        mixture = Discriminant.fit(points, clusters, initial_count, EM_ITERATION_COUNT)
        clusters = _merge_clusters(points, mixture.predict_clusters(points), cluster_count)
        mixtures.append(Discriminant.fit(points, clusters, cluster_count, EM_ITERATION_COUNT))
    return mixtures


def _merge_clusters(points: NDArray, clusters: Index, cluster_count: int) -> Index:
    """Merge pairs of `clusters` until at most `cluster_count` remain, and renumber them from 0.

    The cost of a merge is the squared distance of the means times the square root of Ward's size
    factor, which is the geometric mean of Ward's and the centroid linkage.
    """
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    sums = np.eye(len(sizes))[clusters].T @ points
    while len(sizes) > cluster_count:
        means = sums / sizes[:, None]
        squared_norms = np.square(means).sum(axis=1)
        squared_distances = squared_norms[:, None] + squared_norms - 2 * means @ means.T
        costs = squared_distances * np.sqrt(np.outer(sizes, sizes) / (sizes[:, None] + sizes))
        costs[np.tril_indices(len(sizes))] = np.inf
        target, source = np.unravel_index(costs.argmin(), costs.shape)
        sums[target] += sums[source]
        sizes[target] += sizes[source]
        sums = np.delete(sums, source, axis=0)
        sizes = np.delete(sizes, source)
        clusters[clusters == source] = target
        clusters[clusters > source] -= 1
    return clusters


def find_consensus(memberships: Sequence[NDArray], rng: np.random.Generator) -> Index:
    """Return the partition that agrees best with several soft partitions of the same points.

    Parameters
    ----------
    memberships : sequence of ndarray of shape (n_points, n_clusters)
        Their clusters need not be in the same order.
    rng : Generator
    """
    cluster_count = memberships[0].shape[1]
    points = reduce_points(np.hstack(memberships), cluster_count)
    return run_kmeans(points, cluster_count, rng, restart_count=10)
