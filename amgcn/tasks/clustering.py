"""The clustering task, and measures of the agreement between two partitions.

The measures equal those of `sklearn.metrics`. They share one contingency table, and take 0.2 ms
for 5,000 nodes against 3 ms there, which matters to the search of `auto`.
"""

from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split
from amgcn.runtime.arrays import Index
from amgcn.tasks.classification import Classification


class Clustering(Classification):
    """One cluster per node, found without labels. `classes` holds the cluster numbers.

    Labels are optional, and index the dataset's classes. Only the metrics read them.
    """

    name = "clustering"
    logged_metrics = "adjusted_rand_index", "normalized_mutual_information", "accuracy"  # type: ignore[assignment]
    selection_metrics = ("accuracy",)  # type: ignore[assignment]

    @classmethod
    @override
    def fit(cls, dataset: Dataset, split: Split, class_balance: float = 0) -> Self:
        """Create the task without clusters. `from_count` creates it once their number is known."""
        return cls.from_count(0)

    @classmethod
    def from_count(cls, cluster_count: int) -> Self:
        """Create the task with `cluster_count` clusters, numbered from 0."""
        return cls([str(number) for number in range(cluster_count)])

    @override
    def encode_labels(self, labels: NDArray, classes: list[str]) -> NDArray:
        return labels

    @property
    @override
    def reported_metrics(self) -> tuple[str, ...]:
        return self.logged_metrics

    def compute_adjusted_rand_index(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the adjusted Rand index between `labels` and the clusters."""
        return compute_adjusted_rand_index(count_pairs(labels, self.decode_estimates(estimates)))

    def compute_normalized_mutual_information(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the mutual information of `labels` and the clusters, over their mean entropy."""
        table = count_pairs(labels, self.decode_estimates(estimates))
        entropies = [compute_entropy(table.sum(axis=axis)) for axis in (0, 1)]
        if not any(entropies):  # one class and one cluster
            return 1.0
        return 2 * compute_mutual_information(table) / sum(entropies)

    @override
    def compute_accuracy(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the accuracy under the best one-to-one matching of clusters to classes."""
        from scipy.optimize import linear_sum_assignment  # Slow to import.

        table = count_pairs(labels, self.decode_estimates(estimates))
        return float(table[linear_sum_assignment(table, maximize=True)].sum() / len(labels))

    @override
    def compute_details(self, labels: NDArray, estimates: NDArray) -> dict[str, Any]:
        one_cluster = np.ones((len(labels), 1))
        return {"majority": self.compute_metrics(self.logged_metrics, labels, one_cluster)}

    @override
    def describe_failure(self, labels: NDArray, estimates: NDArray) -> str | None:
        return None  # Clusters that differ from the labels are not a failure.


def count_pairs(first: Index, second: Index) -> NDArray:
    """Return the contingency table of two arrays of non-negative integers of one length."""
    shape = int(first.max()) + 1, int(second.max()) + 1
    cells = np.ravel_multi_index((first, second), shape)
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def compute_mutual_information(table: NDArray) -> float:
    """Compute the mutual information, in nats, of the rows and columns of a contingency `table`."""
    joint = table / table.sum()
    independent = np.outer(joint.sum(axis=1), joint.sum(axis=0))
    is_positive = joint > 0
    return max(
        0.0, float(joint[is_positive] @ np.log(joint[is_positive] / independent[is_positive]))
    )


def compute_entropy(sizes: NDArray) -> float:
    """Compute the entropy, in nats, of a partition whose parts have `sizes`."""
    return compute_mutual_information(np.diag(sizes))


def compute_adjusted_rand_index(table: NDArray) -> float:
    """Compute the adjusted Rand index (Hubert and Arabie, 1985) of a contingency `table`."""

    def count_node_pairs(sizes: NDArray) -> float:
        return float(np.sum(sizes * (sizes - 1.0) / 2))

    row_pairs = count_node_pairs(table.sum(axis=1))
    column_pairs = count_node_pairs(table.sum(axis=0))
    expected = row_pairs * column_pairs / max(count_node_pairs(table.sum()), 1)
    maximum = (row_pairs + column_pairs) / 2
    if maximum == expected:  # both partitions are trivial, and equal
        return 1.0
    return (count_node_pairs(table) - expected) / (maximum - expected)
