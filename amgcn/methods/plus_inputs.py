"""What AM-GCN+ computes before training: latent features, link features and channel skill."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.kernels.sparse import Operand
from amgcn.methods.base import Target
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import build_csr

FOLD_COUNT = 5
MIN_SKILL = 0.02


def compute_singular_vectors(x: Operand, count: int) -> Tensor:
    """Compute leading right singular vectors by subspace iteration, from a fixed seed.

    For 32 vectors of a sparse matrix of Citeseer's size and density, it takes 14 ms on one core,
    against 60 ms for `torch.svd_lowrank` and 37 ms for scikit-learn's `randomized_svd`.

    Parameters
    ----------
    x : {Tensor, SparseMatrix} of shape (n_nodes, n_features)
    count : int
        Number of vectors.

    Returns
    -------
    Tensor of shape (n_features, count)
        In order of increasing singular value.
    """
    if not count:
        return torch.empty(x.shape[1], 0, device=x.device)
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(x.shape[1], count + 10, generator=generator).to(x.device)
    for _ in range(4):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q
    projected = x @ basis
    return basis @ torch.linalg.eigh(projected.T @ projected).eigenvectors[:, -count:]


def estimate_centroid_skill(
    target: Target, class_count: int, x: Operand, propagate: Callable[[Tensor], Tensor]
) -> Tensor:
    """Estimate a channel's skill by cross-validating a nearest-centroid classifier.

    The trained channel cannot be scored instead, because even an uninformative one memorises the
    training labels.

    Parameters
    ----------
    target : Target
        The training nodes.
    class_count : int
    x : {Tensor, SparseMatrix} of shape (n_nodes, n_features)
        Input of the channel.
    propagate : callable
        The channel's linear propagation. The classifier's features are `propagate(x)`.

    Returns
    -------
    Tensor of shape ()
        Balanced accuracy, rescaled so that chance is 0, in [MIN_SKILL, 1].
    """
    node_count = x.shape[0]
    labels = target.labels
    nodes = target.rows.take(torch.arange(node_count, device=x.device))
    folds = labels.argsort(stable=True).argsort() % FOLD_COUNT  # stratified
    predicted = torch.empty_like(labels)
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        one_hot = torch.zeros(node_count, class_count, device=x.device)
        one_hot[nodes[~is_held_out], labels[~is_held_out]] = 1
        # These node weights yield each class's centroid minus the overall mean.
        node_weights = one_hot / one_hot.sum(dim=0).clamp(min=1) - 1 / node_count
        scores = propagate(x @ F.normalize(x.T @ propagate(node_weights), dim=0))
        predicted[is_held_out] = (scores[nodes[is_held_out]] - scores.mean(dim=0)).argmax(dim=1)
    class_sizes = labels.bincount()
    recall = ((predicted == labels) / class_sizes[labels]).sum() / class_sizes.count_nonzero()
    chance = 1 / class_count
    return ((recall - chance) / (1 - chance)).clamp(min=MIN_SKILL)


def build_link_pattern(problem: Problem, training_node_count: int) -> tuple[sp.csr_array, NDArray]:
    """Build each node's links to the `training_node_count` nodes of the training graph.

    Returns
    -------
    pattern : csr_array of shape (n_nodes, training_node_count)
        The 0/1 entries of A + I in those nodes' columns.
    has_links : ndarray of shape (n_nodes,)
        Whether the node has an entry other than its self-loop.
    """
    training_rows = problem.training_rows
    if training_rows is None:
        training_rows = np.arange(problem.node_count)
    matched_nodes = np.flatnonzero(training_rows >= 0)
    selection = build_csr(
        (np.ones(len(matched_nodes), np.float32), (matched_nodes, training_rows[matched_nodes])),
        (problem.node_count, training_node_count),
    )
    self_loops = sp.eye_array(problem.node_count, dtype=np.float32, format="csr")
    pattern = (problem.topology + self_loops).sign() @ selection
    return pattern, np.diff(pattern.indptr) > np.diff(selection.indptr)


def apply_tfidf(pattern: sp.csr_array, idf: NDArray) -> sp.csr_array:
    """Return `pattern` with its columns weighted by `idf`, and with rows of unit length."""
    weighted = pattern @ sp.diags_array(idf)
    row_norms = np.sqrt(weighted.power(2) @ np.ones(len(idf), np.float32))
    return (sp.diags_array(1 / row_norms.clip(min=1e-12)) @ weighted).tocsr()
