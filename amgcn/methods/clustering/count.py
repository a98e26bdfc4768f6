"""Selection of the number of clusters, without labels."""

import logging

import numpy as np

from amgcn.methods.clustering.agreement import compute_modularity, count_edges, sample_edges
from amgcn.methods.clustering.base import sample_nodes
from amgcn.methods.clustering.mixture import Discriminant, reduce_points, run_kmeans
from amgcn.methods.clustering.smoothing import Smoother
from amgcn.methods.problem import Problem
from amgcn.runtime.errors import format_option

logger = logging.getLogger(__name__)

MAX_CLUSTER_COUNT = 20
MIN_MEAN_CLUSTER_SIZE = 5
SEPARATED_SILHOUETTE = 0.6  # from which the clusters count as well separated
SILHOUETTE_SAMPLE_SIZE = 1500
MODULARITY_TOLERANCE = 0.02
MIN_KNN_MODULARITY = 0.2  # below which the given graphs select the number instead


def select_cluster_count(problem: Problem) -> int:
    """Select the number of clusters for the data of `problem`, and log the criterion.

    k-means partitions the smoothed components into each number of clusters. The silhouette selects
    among well-separated partitions. Where clusters overlap it favours extreme numbers, so the
    modularity on the kNN graph selects instead. The result depends on no model and no seed.
    """
    from sklearn.metrics import pairwise_distances, silhouette_score  # Slow to import.

    rng = np.random.default_rng(0)
    smoother = Smoother.from_problem(problem)
    smoothed = smoother.smooth_components()
    max_count = int(np.clip(problem.node_count // MIN_MEAN_CLUSTER_SIZE, 2, MAX_CLUSTER_COUNT))
    nodes = sample_nodes(problem.node_count, max_count, rng)
    points = smoothed[nodes]
    silhouette_rows = rng.permutation(len(nodes))[:SILHOUETTE_SAMPLE_SIZE]
    distances = pairwise_distances(points[silhouette_rows])
    graphs = {"the kNN graph": smoother.knn, "the given edges": problem.topology}
    edges = {name: sample_edges(graph, rng) for name, graph in graphs.items() if graph.nnz}
    silhouettes = {}
    modularities: dict[str, dict[int, float]] = {name: {} for name in edges}
    for count in range(2, max_count + 1):
        reduced = reduce_points(points, count, bool(smoother.projection.is_angular))
        clusters = run_kmeans(reduced, count, rng, restart_count=3)
        sampled_clusters = clusters[silhouette_rows]
        if not (1 < len(np.unique(sampled_clusters)) < len(sampled_clusters) and edges):
            continue
        silhouettes[count] = silhouette_score(distances, sampled_clusters, metric="precomputed")
        all_clusters = Discriminant.fit(points, clusters, count).predict_clusters(smoothed)
        for name, values in modularities.items():
            values[count] = compute_modularity(count_edges(all_clusters, edges[name]))

    if not silhouettes:
        count = 2
        reason = "the data has too few distinct nodes to compare numbers"
    elif max(silhouettes.values()) >= SEPARATED_SILHOUETTE:
        count = max(silhouettes, key=lambda count: silhouettes[count])
        reason = f"of 2 to {max_count}, it has the highest silhouette ({silhouettes[count]:.2f})"
    else:
        best_values = {name: max(values.values()) for name, values in modularities.items()}
        name = next(iter(best_values))
        if best_values[name] < MIN_KNN_MODULARITY:
            name = max(best_values, key=lambda name: best_values[name])
        threshold = best_values[name] - MODULARITY_TOLERANCE * abs(best_values[name])
        count = min(count for count, value in modularities[name].items() if value >= threshold)
        reason = (
            f"of 2 to {max_count}, it is the smallest number whose modularity on {name} "
            f"({modularities[name][count]:.2f}) is within {MODULARITY_TOLERANCE:.0%} of the highest"
        )
    option = format_option("clusters", python="n_clusters")
    logger.info(f"selected {count} clusters: {reason}; {option} sets another")
    return count
