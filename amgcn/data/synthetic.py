"""Synthetic datasets: the demo, and the paper's two case studies."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.graphs import build_adjacency
from amgcn.runtime.arrays import Index

INTRA_BLOCK_PROBABILITY = 0.03


def _sample_block_model(
    blocks: Index, inter_block_probability: float, rng: np.random.RandomState
) -> sp.csr_array:
    """Sample an undirected stochastic block model; `blocks` holds the block of each node."""
    pairs = []
    for node, block in enumerate(blocks):
        is_same_block = blocks[node + 1 :] == block
        probabilities = np.where(is_same_block, INTRA_BLOCK_PROBABILITY, inter_block_probability)
        offsets = np.flatnonzero(rng.rand(len(probabilities)) < probabilities)
        pairs += [(node, node + 1 + offset) for offset in offsets]
    return build_adjacency(np.array(pairs), len(blocks))


def _sample_gaussian_dataset(
    name: str, labels: Index, means: NDArray, graph: sp.csr_array, rng: np.random.RandomState
) -> Dataset:
    features = (means + rng.randn(*means.shape)).astype(np.float32)
    classes = [str(label) for label in np.unique(labels)]
    return Dataset(name, features, {"topology": graph}, labels, classes)


def generate_demo() -> Dataset:
    """Generate 1,200 nodes whose 4 classes can be separated only by edges and features together."""
    rng = np.random.RandomState(0)
    labels = np.arange(1200) % 4
    # The edges depend only on the high bit of the label, and the features mostly on the low bit.
    high_bits, low_bits = np.divmod(labels, 2)
    means = 0.4 * rng.randn(2, 32)[low_bits] + 0.12 * rng.randn(2, 32)[high_bits]
    graph = _sample_block_model(high_bits, 0.001, rng)
    return _sample_gaussian_dataset("demo", labels, means, graph, rng)


def generate_case_study(name: str, centre_count: int, inter_block_probability: float) -> Dataset:
    """Generate 900 nodes in 3 classes, with 50 Gaussian features around `centre_count` centres."""
    rng = np.random.RandomState(0)
    labels = np.repeat(np.arange(3), 300)
    means = rng.uniform(-1, 1.5, (centre_count, 50))[labels % centre_count]
    graph = _sample_block_model(labels, inter_block_probability, rng)
    return _sample_gaussian_dataset(name, labels, means, graph, rng)


GENERATORS: dict[str, Callable[[], Dataset]] = {
    "demo": generate_demo,
    # The class determines only the features in case 1, and only the edges in case 2.
    "case1": partial(generate_case_study, "case1", centre_count=3, inter_block_probability=0.03),
    "case2": partial(generate_case_study, "case2", centre_count=1, inter_block_probability=0.0015),
}
