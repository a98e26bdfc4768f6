"""What the clustering methods share: their base class, and the head that assigns clusters."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.methods.base import Method, ProgressCallback
from amgcn.methods.clustering.mixture import Discriminant
from amgcn.runtime.arrays import Index
from amgcn.tasks.clustering import compute_adjusted_rand_index, count_pairs

SAMPLE_SIZE = 10_000  # nodes to which a mixture is fitted
MIN_SAMPLE_SIZE_PER_CLUSTER = 50
MAX_MEDIAN_ODDS = 100  # of a node's cluster against its second most probable


def sample_nodes(node_count: int, cluster_count: int, rng: np.random.Generator) -> Index:
    """Return the sorted indices of the nodes to which clusters are fitted: all, if they are few."""
    size = min(node_count, max(SAMPLE_SIZE, MIN_SAMPLE_SIZE_PER_CLUSTER * cluster_count))
    return np.sort(rng.choice(node_count, size, replace=False))


class FittedBuffers(nn.Module):
    """A module whose buffers take their shapes from fitting, or from a loaded state dict."""

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def set_buffers(self, **values: Any) -> None:
        """Replace each buffer that `values` names, and keep its dtype and device."""
        for name, value in values.items():
            setattr(self, name, torch.tensor(np.array(value)).to(self.get_buffer(name)))


class ClusterHead(FittedBuffers):
    """The linear map from an embedding to the log-probabilities of the clusters."""

    def __init__(self, cluster_count: int) -> None:
        super().__init__()
        self.weight: Tensor = nn.Buffer(torch.empty(0, cluster_count, dtype=torch.float64))
        self.bias: Tensor = nn.Buffer(torch.zeros(cluster_count, dtype=torch.float64))

    def set_discriminant(self, discriminant: Discriminant, points: NDArray) -> Index:
        """Store `discriminant`, with its clusters sorted by decreasing size among `points`.

        Return the cluster of each row of `points` in that order.
        """
        logits = points @ discriminant.weight + discriminant.bias
        sizes = np.bincount(logits.argmax(axis=1), minlength=len(self.bias))
        order = np.argsort(-sizes, kind="stable")
        # Without a temperature, most probabilities round to 1, and neither rank nor explain nodes.
        margin = np.median(np.diff(np.sort(logits, axis=1)[:, -2:]))
        temperature = max(1, margin / np.log(MAX_MEDIAN_ODDS))
        self.set_buffers(
            weight=discriminant.weight[:, order] / temperature,
            bias=discriminant.bias[order] / temperature,
        )
        return logits[:, order].argmax(axis=1)

    @override
    def forward(self, embedding: Tensor) -> Tensor:
        if not len(self.weight):  # AM-GCN computes the embedding before the head is fitted.
            return embedding.new_zeros(len(embedding), len(self.bias))
        return (embedding.double() @ self.weight + self.bias).log_softmax(dim=1).float()


class Stability(NamedTuple):
    """The agreement of a partition with partitions of the same nodes from other seeds.

    Attributes
    ----------
    overall : float
        The mean adjusted Rand index.
    by_cluster : list of float
        Each cluster's mean Jaccard index with its most similar cluster (Hennig, 2007).
    """

    overall: float
    by_cluster: list[float]

    @classmethod
    def from_partitions(
        cls, clusters: Index, repetitions: Sequence[Index], cluster_count: int
    ) -> Self:
        """Compare `clusters`, of shape (n_nodes,), with each of `repetitions`."""
        rand_indices = []
        jaccard_sums = np.zeros(cluster_count)
        for repetition in repetitions:
            table = count_pairs(clusters, repetition)
            rand_indices.append(compute_adjusted_rand_index(table))
            unions = table.sum(axis=1, keepdims=True) + table.sum(axis=0) - table
            jaccard_sums[: len(table)] += (table / unions.clip(min=1)).max(axis=1)
        return cls(float(np.mean(rand_indices)), (jaccard_sums / len(repetitions)).tolist())


class ClusteringMethod(Method):
    """A method that partitions the nodes. Fitting sets its `stability`."""

    is_clustering = True
    stability: Stability

    @property
    def cluster_count(self) -> int:
        """The number of clusters."""
        return self.problem.outputs

    def fit_clusters(self, rng: np.random.Generator, progress: ProgressCallback) -> None:
        """Find the clusters, with all randomness from `rng`, and report stages to `progress`."""
        raise NotImplementedError

    @override
    def summary(self) -> dict[str, Any]:
        return {"stability": self.stability.overall}
