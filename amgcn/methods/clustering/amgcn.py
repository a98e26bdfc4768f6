"""AM-GCN for clustering: `SFGCN.unsupervised_loss` trains the embedding, and mixtures divide it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.methods.amgcn import AmGcn
from amgcn.methods.base import Output, Rows, Target
from amgcn.methods.clustering.base import ClusterHead, ClusteringMethod, Stability, sample_nodes
from amgcn.methods.clustering.mixture import (
    Discriminant,
    compute_principal_axes,
    find_consensus,
    fit_mixtures,
    reduce_points,
)
from amgcn.methods.clustering.smoothing import LARGE_NODE_COUNT, NEIGHBOUR_COUNT, Smoother
from amgcn.methods.problem import Problem
from amgcn.models import SFGCN
from amgcn.runtime.errors import InputError

logger = logging.getLogger(__name__)

MIXTURE_COUNT = 12


class AmGcnClustering(ClusteringMethod, AmGcn):
    """A mixin that turns either implementation of AM-GCN into a clusterer.

    The model's own classifier is unused: `head` replaces it.
    """

    def __init__(self, problem: Problem) -> None:
        is_large = problem.node_count >= LARGE_NODE_COUNT
        if is_large and problem.stored_knn is None and problem.settings.knn_search == "auto":
            logger.info(
                f"from {LARGE_NODE_COUNT:,} nodes, the feature graph links each node to the "
                f"{NEIGHBOUR_COUNT} nearest in the principal components, so k is not used"
            )
            problem = replace(problem, stored_knn=Smoother.from_problem(problem).knn)
        super().__init__(problem)
        self.uses_unlabelled_nodes = False  # Every node of a batch has a target.
        self.head = ClusterHead(self.cluster_count)

    def compute_context(self) -> NDArray:
        """Return the `context` of `unsupervised_loss`, of shape (n_nodes, at most nhid2)."""
        smoothed = Smoother.from_problem(self.problem).smooth_components()
        sample = smoothed[sample_nodes(len(smoothed), 0, np.random.default_rng(0))]
        axes = compute_principal_axes(sample, self.settings.nhid2).astype(np.float32)
        context = (smoothed - sample.mean(axis=0)) @ axes
        return context / (np.linalg.norm(context) / len(context) ** 0.5 or 1)

    @override
    def _compute_task_loss(self, outputs: Any, output: Tensor, target: Target) -> Tensor:
        loss_function = getattr(self.model_class, "unsupervised_loss", None)
        loss_function = loss_function or getattr(SFGCN, "unsupervised_loss", None)
        if loss_function is None:
            raise InputError(
                "clustering requires SFGCN.unsupervised_loss, which this models.py lacks; "
                "copy the method from this release's file"
            )
        return loss_function(self.model, outputs, target.labels, self.settings)

    def fit_head(self, embedding: NDArray, rng: np.random.Generator) -> None:
        """Fit `head` to the consensus of mixtures on `embedding`, of shape (n_nodes, width)."""
        is_angular = bool(Smoother.from_problem(self.problem).projection.is_angular)
        points = reduce_points(embedding, self.cluster_count, is_angular)
        mixtures = fit_mixtures(points, self.cluster_count, MIXTURE_COUNT, rng)
        memberships = [mixture.predict_probabilities(points) for mixture in mixtures]
        consensus = find_consensus(memberships, rng)
        clusters = self.head.set_discriminant(
            Discriminant.fit(embedding, consensus, self.cluster_count), embedding
        )
        repetitions = [posterior.argmax(axis=1) for posterior in memberships]
        self.stability = Stability.from_partitions(clusters, repetitions, self.cluster_count)

    @override
    def forward(self, shared: Any, rows: Rows) -> Output:
        return self._assign_clusters(super().forward(shared, rows))

    @override
    def build_predictor(self, all_nodes: bool) -> Callable[[NDArray], Output]:
        predict_nodes = super().build_predictor(all_nodes)
        return lambda nodes: self._assign_clusters(predict_nodes(nodes))

    @torch.no_grad()
    def _assign_clusters(self, output: Output) -> Output:
        return output._replace(log_probabilities=self.head(output.embedding))


@cache
def build_clustering_class(implementation: type[AmGcn]) -> type[AmGcnClustering]:
    """Return the clusterer whose forward pass is that of `implementation`."""
    return type(implementation.__name__, (AmGcnClustering, implementation), {})
