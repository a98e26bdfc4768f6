"""DeepWalk (Perozzi, Al-Rfou and Skiena, KDD 2014): skip-gram on random walks."""

from functools import cache

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.methods.baselines.embedding import (
    NEGATIVES_PER_PAIR,
    EmbeddingMethod,
    build_noise_sampler,
    initialize_vectors,
    update_vectors,
)
from amgcn.settings.keys import WIDTH_KEYS
from amgcn.settings.kinds import Whole

# The learning rate decays linearly to 0. With word2vec's 0.025, validation accuracy is 5 to 9
# points lower on the denser graphs.
INITIAL_LR = 0.01
MAX_BATCH_SIZE = 64  # walks
# All pairs of a walk share this many negative samples, so that their scores are one matrix product.
NEGATIVES_PER_WALK = 16
# Longer walks are split into segments, because the cost is quadratic in their length.
MAX_WINDOWS_PER_SEGMENT = 16


def sample_walks(graph: sp.csr_array, length: int, rng: np.random.Generator) -> NDArray:
    """Sample one random walk from each node that has an edge, in random order.

    Parameters
    ----------
    graph : csr_array of shape (n_nodes, n_nodes)
        A step takes each edge with a probability proportional to its weight.
    length : int
        Number of nodes in a walk.
    rng : numpy.random.Generator

    Returns
    -------
    ndarray of shape (n_walks, length)
    """
    cumulative_weights = np.cumulative_sum(graph.data, dtype=np.float64, include_initial=True)
    steps = [rng.permutation(np.flatnonzero(np.diff(graph.indptr)))]
    while len(steps) < length:
        row_starts = graph.indptr[steps[-1]]
        row_ends = graph.indptr[steps[-1] + 1]
        draws = rng.uniform(cumulative_weights[row_starts], cumulative_weights[row_ends])
        edges = np.searchsorted(cumulative_weights, draws, side="right") - 1
        steps.append(graph.indices[edges.clip(row_starts, row_ends - 1)])
    return np.column_stack(steps)


@cache
def build_pair_weights(length: int, window: int) -> tuple[Tensor, Tensor]:
    """Build the weights of the node pairs in a walk of `length` nodes, for `update_vectors`.

    A pair's positive weight is the probability that word2vec's window, whose size is uniform from
    1 to `window`, includes it.

    Returns
    -------
    positive, negative : Tensor of shape (length, length + NEGATIVES_PER_WALK)
    """
    positions = torch.arange(length)
    distances = (positions[:, None] - positions).abs()
    positive = ((window + 1 - distances) / window).clamp(min=0).fill_diagonal_(0)
    per_negative = positive.sum(dim=1, keepdim=True) * NEGATIVES_PER_PAIR / NEGATIVES_PER_WALK
    negative = per_negative.expand(length, NEGATIVES_PER_WALK)
    return F.pad(positive, (0, NEGATIVES_PER_WALK)), F.pad(negative, (length, 0))


class DeepWalk(EmbeddingMethod):
    """Skip-gram embeddings, for which each random walk is a sentence."""

    title = "DeepWalk"
    options = WIDTH_KEYS | {
        "walks": Whole(80, "number of random walks per node"),
        "walk_length": Whole(40, "number of nodes in a walk", minimum=2, maximum=10_000),
        "window": Whole(10, "context size on each side of a node"),
    }

    def embed_graph(self, graph: sp.csr_array, rng: np.random.Generator) -> NDArray:
        """Train on `walks` random walks from each node of `graph`."""
        settings = self.settings
        sample_noise = build_noise_sampler(graph, rng)
        vertex = initialize_vectors(graph.shape[0], settings.nhid1, rng)
        context = torch.zeros_like(vertex)
        segment_length = MAX_WINDOWS_PER_SEGMENT * settings.window
        for walk_index in range(settings.walks):
            walks = torch.from_numpy(sample_walks(graph, settings.walk_length, rng)).long()
            batch_size = int(np.clip(len(walks) // settings.walk_length // 2, 1, MAX_BATCH_SIZE))
            for start in range(0, len(walks), batch_size):
                progress = (walk_index + start / len(walks)) / settings.walks
                lr = INITIAL_LR * (1 - progress)
                for sources in walks[start : start + batch_size].split(segment_length, dim=1):
                    noise = torch.from_numpy(sample_noise((len(sources), NEGATIVES_PER_WALK)))
                    targets = torch.cat([sources, noise], dim=1)
                    weights = build_pair_weights(sources.shape[1], settings.window)
                    update_vectors(vertex, context, sources, targets, *weights, lr, average=True)
        vertex[np.diff(graph.indptr) == 0] = 0  # An isolated node is in no walk.
        return vertex.numpy()
