"""Generators of large seeded graphs for the benchmarks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.scratch import iterate_row_blocks

CLASS_COUNT = 10
LATENT_SIZE = 12
EDGES_PER_NODE = 10


class Graph(NamedTuple):
    """A generated dataset. The field names are array names that the readers recognise."""

    features: NDArray  # of shape (n_nodes, n_features)
    labels: NDArray  # of shape (n_nodes,)
    edges: NDArray  # of shape (n_edges, 2)


def generate_low_rank_graph(node_count: int, feature_count: int = 128) -> Graph:
    """Return a graph whose classes require both the features and the edges.

    The class is 2 × community + bit. Edges mostly join nodes of the same community (of 5), and are
    independent of the bit. Features predict the bit, and the community only weakly. Like learned
    embeddings, they lie near a subspace of `LATENT_SIZE` dimensions. Nodes are in random order,
    which is the worst case for memory locality.
    """
    rng = np.random.default_rng(0)
    projection = rng.normal(size=(LATENT_SIZE, feature_count)).astype(np.float32)
    labels = rng.integers(CLASS_COUNT, size=node_count)
    communities, bits = np.divmod(labels, 2)
    latent = rng.standard_normal((node_count, LATENT_SIZE), dtype=np.float32)
    latent[:, 0] += 3 * bits - 1.5
    latent[np.arange(node_count), 1 + communities] += 1
    features = rng.standard_normal((node_count, feature_count), dtype=np.float32)
    features *= 0.5
    for block in iterate_row_blocks(features):
        features[block] += latent[block] @ projection

    sources = np.arange(node_count).repeat(EDGES_PER_NODE)
    offsets = rng.integers(np.bincount(communities)[communities[sources]])
    targets = np.where(
        rng.random(len(sources)) < 0.8,
        get_community_members(communities, communities[sources], offsets),
        rng.integers(node_count, size=len(sources)),
    )
    return Graph(features, labels, np.column_stack([sources, targets]))


def generate_power_law_graph(node_count: int, feature_count: int = 128) -> Graph:
    """Return the task of `generate_low_rank_graph` with hub nodes and full-rank features."""
    rng = np.random.default_rng(1)
    labels = rng.integers(CLASS_COUNT, size=node_count)
    communities, bits = np.divmod(labels, 2)
    features = rng.standard_normal((node_count, feature_count), dtype=np.float32)
    features += (3 * bits[:, None] - 1.5) * np.float32(feature_count**-0.5)
    features[np.arange(node_count), communities] += 1

    sources = np.arange(node_count).repeat(EDGES_PER_NODE)
    sizes = np.bincount(communities)
    target_communities = np.where(
        rng.random(len(sources)) < 0.8,
        communities[sources],
        rng.integers(len(sizes), size=len(sources)),
    )
    # Cubing favours small offsets, so that the degrees follow a power law.
    offsets = (rng.random(len(sources)) ** 3 * sizes[target_communities]).astype(int)
    targets = get_community_members(communities, target_communities, offsets)
    return Graph(features, labels, np.column_stack([sources, targets]))


def generate_many_class_graph(node_count: int, class_count: int, feature_count: int = 64) -> Graph:
    """Return a graph with a Gaussian for each class, and a third of its edges within classes."""
    rng = np.random.default_rng(2)
    labels = rng.integers(class_count, size=node_count)
    features = rng.standard_normal((node_count, feature_count), dtype=np.float32)
    features += 0.15 * rng.normal(size=(class_count, feature_count))[labels]

    sources = np.arange(node_count).repeat(EDGES_PER_NODE // 2)
    offsets = rng.integers(np.bincount(labels)[labels[sources]])
    targets = np.where(
        rng.random(len(sources)) < 1 / 3,
        get_community_members(labels, labels[sources], offsets),
        rng.integers(node_count, size=len(sources)),
    )
    return Graph(features, labels, np.column_stack([sources, targets]))


def get_community_members(communities: NDArray, selected: NDArray, offsets: NDArray) -> NDArray:
    """Return, for each i, the node at position `offsets[i]` within community `selected[i]`.

    `communities` holds the community of each node.
    """
    sizes = np.bincount(communities)
    starts = sizes.cumsum() - sizes
    return np.argsort(communities)[starts[selected] + offsets]
