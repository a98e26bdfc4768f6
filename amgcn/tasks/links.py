"""The metrics of link prediction, which rank held-out links among non-links."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index

LINK_METRICS = "average_precision", "roc_auc", "mrr"
SELECTION_METRICS = LINK_METRICS[:2]


class ScoredPairs(NamedTuple):
    """The scores of held-out links, and of the non-links to which they are compared.

    Attributes
    ----------
    positives : ndarray of shape (n_links,)
    negatives : ndarray of shape (n_non_links,)
    weights : float or ndarray of shape (n_non_links,)
        The number of pairs for which each non-link counts, where a link counts for 1.
    unseen_weight : float
        Added to the false positives at every threshold. In a sample, the non-links above the
        highest sampled score are unobserved, and counting none would give a precision of 1.
    """

    positives: NDArray
    negatives: NDArray
    weights: float | NDArray = 1.0
    unseen_weight: float = 0.0

    def compute_precisions(self) -> NDArray:
        """Return the precision at each link's score, from the highest. A tie counts against it."""
        positives = np.sort(self.positives)
        true_positives = len(positives) - positives.searchsorted(positives)
        negatives, weights_below = self._accumulate_weights()
        false_positives = weights_below[-1] - weights_below[negatives.searchsorted(positives)]
        return (true_positives / (true_positives + false_positives + self.unseen_weight))[::-1]

    def compute_metric(self, name: str) -> float | None:
        """Return `average_precision` or `roc_auc`, or None without links or without non-links."""
        if not (len(self.positives) and len(self.negatives)):
            return None
        if name == "average_precision":
            return float(self.compute_precisions().mean())
        negatives, weights_below = self._accumulate_weights()
        lower = weights_below[negatives.searchsorted(self.positives)]
        upper = weights_below[negatives.searchsorted(self.positives, "right")]
        return float((lower + upper).mean() / 2 / weights_below[-1])

    def _accumulate_weights(self) -> tuple[NDArray, NDArray]:
        """Return the sorted `negatives`, and the total weight of the first 0, 1, ... of them."""
        if isinstance(self.weights, np.ndarray):
            order = np.argsort(self.negatives)
            return self.negatives[order], np.append(0, self.weights[order].cumsum())
        return np.sort(self.negatives), self.weights * np.arange(len(self.negatives) + 1.0)


def compute_ranks(
    positives: NDArray, positive_queries: Index, negatives: NDArray, negative_queries: Index
) -> NDArray:
    """Return each link's rank, from 1, among the non-links of its query. Ties take their mean rank.

    Parameters
    ----------
    positives, positive_queries : ndarray of shape (n_links,)
        The score of each link, and a non-negative integer that identifies its query.
    negatives, negative_queries : ndarray of shape (n_non_links,)
        The same for the non-links.
    """
    levels = np.unique(positives)
    positive_queries = positive_queries.astype(np.int64)

    def encode_scores(scores: NDArray, queries: Index) -> Index:
        """Return keys that sort by query, and then by the position of a score among `levels`."""
        positions = levels.searchsorted(scores) + levels.searchsorted(scores, "right")
        return queries.astype(np.int64) << 32 | positions

    negative_keys = np.sort(encode_scores(negatives, negative_queries))
    keys = encode_scores(positives, positive_queries)
    query_ends = negative_keys.searchsorted((positive_queries + 1) << 32)
    mean_position = (
        negative_keys.searchsorted(keys) + negative_keys.searchsorted(keys, "right")
    ) / 2
    return 1 + query_ends - mean_position
