"""Neighbour sampling for mini-batches, with a limit on the neighbours of each node."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from amgcn.runtime.arrays import Index, build_csr

MIN_FANOUT = 3  # `get_next_hop` does not reduce a limit below this


class FanoutLimit(NamedTuple):
    """Limit on the number of neighbours sampled for each node.

    Attributes
    ----------
    size : int, default=0
        Maximum number of entries sampled from a row; 0 means no limit.
    seed : int, default=0
        The same seed selects the same entries.
    """

    size: int = 0
    seed: int = 0

    def split_among(self, graph_count: int) -> FanoutLimit:
        """Return the limit for each of `graph_count` graphs, rounded up.

        The limit is divided because a node sampled in one graph is expanded in all of them.
        """
        return FanoutLimit(-(-self.size // max(graph_count, 1)), self.seed)

    def get_next_hop(self) -> FanoutLimit:
        """Return the limit for the next hop, which has many more nodes, each of less influence."""
        return FanoutLimit(min(self.size, max(self.size // 4, MIN_FANOUT)), self.seed + 1)


def sample_rows(matrix: sp.csr_array, nodes: Index, limit: FanoutLimit) -> sp.csr_array:
    """Return `matrix[nodes]` with at most `limit.size` entries in each row.

    A longer row is sampled systematically: evenly spaced entries from a random offset, rescaled so
    that the result is an unbiased estimate of the row.

    Parameters
    ----------
    matrix : csr_array of shape (n_nodes, n_columns)
    nodes : ndarray of shape (n_rows,)
        Row indices.
    limit : FanoutLimit

    Returns
    -------
    csr_array of shape (n_rows, n_columns)
    """
    starts = matrix.indptr[nodes]
    lengths = matrix.indptr[nodes + 1] - starts
    if not limit.size or lengths.max(initial=0) <= limit.size:
        return matrix[nodes]
    sample_sizes = np.minimum(lengths, limit.size)
    indptr = np.append(0, sample_sizes.cumsum())
    strides = lengths / np.maximum(sample_sizes, 1)
    # A golden-ratio hash of the node and the seed, so that every rank samples a node alike.
    phases = (nodes * 0.6180339887498949 + np.random.default_rng(limit.seed).random()) % 1 * 0.999
    rows = np.repeat(np.arange(len(nodes)), sample_sizes)
    offsets = (np.arange(len(rows)) - indptr[rows] + phases[rows]) * strides[rows]
    entries = starts[rows] + offsets.astype(int)
    values = matrix.data[entries] * strides[rows].astype(matrix.dtype)
    return build_csr((values, matrix.indices[entries], indptr), (len(nodes), matrix.shape[1]))


def compact_columns(matrix: sp.csr_array) -> tuple[Index, sp.csr_array]:
    """Remove the empty columns of `matrix`.

    Returns
    -------
    columns : ndarray of shape (n_selected,)
        Indices of the non-empty columns. The last is repeated until `n_selected` has at most five
        significant bits, because oneDNN compiles a kernel for each new shape.
    compacted : csr_array of shape (n_rows, n_selected)
        The entries of `matrix`, indexed by position in `columns`. The padding columns are empty.
    """
    columns, indices = np.unique(matrix.indices, return_inverse=True)
    multiple = 2 ** max(len(columns).bit_length() - 5, 0)
    columns = np.pad(columns, (0, -len(columns) % multiple), mode="edge")
    components = matrix.data, indices.astype(matrix.indices.dtype), matrix.indptr
    return columns.astype(np.int64), build_csr(components, (matrix.shape[0], len(columns)))


def sample_neighbourhood(
    graphs: Sequence[sp.csr_array], nodes: Index, hop_count: int, limit: FanoutLimit
) -> tuple[Index, list[sp.csr_array]]:
    """Sample the subgraphs within `hop_count` hops of `nodes`.

    Parameters
    ----------
    graphs : sequence of csr_array of shape (n_nodes, n_nodes)
        A node reached in one graph is expanded in all of them.
    nodes : ndarray of shape (n_batch,)
        Indices of the nodes to start from.
    hop_count : int
        Number of hops.
    limit : FanoutLimit
        Limit for the first hop, in each graph.

    Returns
    -------
    subset : ndarray of shape (n_sampled,)
        `nodes`, followed by the nodes first reached at each hop.
    subgraphs : list of csr_array of shape (n_sampled, n_sampled)
        The sampled edges of each graph, indexed by position in `subset`. The rows of the last
        hop's nodes are empty, since `hop_count` layers never read them.
    """
    if not graphs:
        return nodes.copy(), []
    # Counted from 1, so that `np.zeros` marks every node as unvisited without touching its pages.
    positions = np.zeros(graphs[0].shape[0], np.int32)
    node_count = len(nodes)
    positions[nodes] = np.arange(node_count) + 1
    frontiers = [nodes]
    row_blocks = [[graph[:0]] for graph in graphs]  # for each graph, one block per hop
    for _ in range(hop_count):
        for blocks, graph in zip(row_blocks, graphs, strict=True):
            blocks.append(sample_rows(graph, frontiers[-1], limit))
        reached = np.concatenate([blocks[-1].indices for blocks in row_blocks])
        unvisited = np.sort(reached[positions[reached] == 0]).astype(np.int64)
        frontier = unvisited[np.diff(unvisited, prepend=-1) > 0]
        frontiers.append(frontier)
        positions[frontier] = node_count + np.arange(len(frontier)) + 1
        node_count += len(frontier)
        limit = limit.get_next_hop()

    def build_subgraph(blocks: list[sp.csr_array]) -> sp.csr_array:
        rows = sp.vstack(blocks, format="csr")
        indptr = np.pad(rows.indptr, (0, node_count - rows.shape[0]), mode="edge")
        return build_csr((rows.data, positions[rows.indices] - 1, indptr), (node_count, node_count))

    return np.concatenate(frontiers), [build_subgraph(blocks) for blocks in row_blocks]
