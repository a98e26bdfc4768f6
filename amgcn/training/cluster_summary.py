"""The description of each cluster in run.json: its size, its stability and its marker columns."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.column_statistics import map_values, sum_columns
from amgcn.runtime.arrays import Index, Matrix, build_csr
from amgcn.runtime.scratch import iterate_row_blocks

logger = logging.getLogger(__name__)

MARKER_COUNT = 10
MIN_EFFECT = 0.1  # standard deviations


def describe_clusters(
    clusters: Index, stabilities: Sequence[float], features: Matrix, column_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Describe each cluster.

    Parameters
    ----------
    clusters : ndarray of shape (n_nodes,)
    stabilities : sequence of float of length n_clusters
    features : {ndarray, csr_array} of shape (n_nodes, n_features)
        The preprocessed features.
    column_names : sequence of str of length n_features

    Returns
    -------
    list of dict
        `cluster`, `size`, `stability` and `markers` for each cluster. The markers are the columns
        whose mean in the cluster is furthest above their mean elsewhere, each with that `effect`
        in standard deviations.
    """
    sizes = np.bincount(clusters, minlength=len(stabilities))
    if not sizes.all():
        logger.info(f"only {np.count_nonzero(sizes)} of the {len(sizes)} clusters have nodes")
    return [
        {
            "cluster": str(cluster),
            "size": int(sizes[cluster]),
            "stability": stabilities[cluster],
            "markers": [
                {"column": column_names[column], "effect": round(float(effects[column]), 3)}
                for column in np.argsort(-effects, kind="stable")[:MARKER_COUNT]
                if effects[column] >= MIN_EFFECT
            ],
        }
        for cluster, effects in enumerate(_compute_effects(clusters, sizes, features))
    ]


def _compute_effects(clusters: Index, sizes: NDArray, features: Matrix) -> NDArray:
    """Return each cluster's mean minus the other nodes' mean, in each column's standard deviations.

    The result has shape (n_clusters, n_features). It is 0 for a cluster of no or of all nodes.
    """
    node_count, feature_count = features.shape
    sums = np.zeros((len(sizes), feature_count))
    square_sums = np.zeros(feature_count)
    for rows in iterate_row_blocks(features):
        block = features[rows].astype(np.float64)
        row_count = block.shape[0]
        indicators = build_csr(
            (np.ones(row_count), (clusters[rows], np.arange(row_count))), (len(sizes), row_count)
        )
        product = indicators @ block
        sums += product.toarray() if sp.issparse(product) else product
        square_sums += sum_columns(map_values(block, np.square))
    totals = sums.sum(axis=0)
    stds = np.sqrt((square_sums / node_count - (totals / node_count) ** 2).clip(min=1e-12))
    inside_counts = sizes[:, None]
    outside_counts = node_count - inside_counts
    differences = sums / inside_counts.clip(min=1) - (totals - sums) / outside_counts.clip(min=1)
    return np.where(inside_counts * outside_counts > 0, differences / stds, 0)
