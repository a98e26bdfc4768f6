"""The part of a graph that some nodes' predictions depend on, and modified copies of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.kernels.sampling import FanoutLimit, sample_neighbourhood
from amgcn.runtime.arrays import Index, build_csr

# In a graph with more nodes than this, the neighbours of hubs are sampled.
MAX_EXACT_NODES = 50_000
HUB_FANOUT = 1024


@dataclass(frozen=True)
class Subgraph:
    """Some nodes of a graph, with the nodes of interest first.

    Attributes
    ----------
    nodes : ndarray of shape (n_nodes,)
        The index of each node in the full graph.
    graphs : list of sparse array of shape (n_nodes, n_nodes)
    inner_count : int
        The first `inner_count` nodes have their edges. The others form the boundary: only their
        features and degrees matter, so each has a single self-loop that weighs its degree.
    """

    nodes: Index
    graphs: list[sp.csr_array]
    inner_count: int

    @classmethod
    def from_receptive_field(cls, graphs: list[sp.csr_array], targets: Index, hops: int) -> Self:
        """Extract all that a model with `hops` propagation steps reads to predict `targets`."""
        limit = FanoutLimit(HUB_FANOUT if graphs[0].shape[0] > MAX_EXACT_NODES else 0)
        nodes, subgraphs = sample_neighbourhood(graphs, targets, hops, limit)
        inner_count = len(sample_neighbourhood(graphs, targets, hops - 1, limit)[0])
        boundary = nodes[inner_count:]
        for index, graph in enumerate(graphs):
            degrees = np.pad(graph[boundary].sum(axis=1), (inner_count, 0)).astype(graph.dtype)
            subgraphs[index] = build_csr(subgraphs[index] + sp.diags_array(degrees))
        return cls(nodes, subgraphs, inner_count)

    @classmethod
    def from_nodes(cls, graphs: list[sp.csr_array], nodes: Index) -> Self:
        """Extract the subgraph that `nodes` induce."""
        return cls(nodes, [graph[nodes][:, nodes].sorted_indices() for graph in graphs], len(nodes))

    def list_neighbours(self, graph_indices: range, hops: int = 1) -> Index:
        """Return the indices of the nodes within `hops` of node 0 in the selected graphs."""
        graphs = [self.graphs[index] for index in graph_indices]
        return sample_neighbourhood(graphs, np.arange(1), hops, FanoutLimit())[0][1:]

    def sum_graphs(self, graph_indices: range) -> sp.csr_array:
        """Return the sum of the selected graphs."""
        first, *others = (self.graphs[index] for index in graph_indices)
        return sum(others, start=first)

    def get_copy_indices(self, copy_count: int) -> Index:
        """Return, for each node of `replicate(copy_count)`, the index of the node it copies."""
        inner = np.tile(np.arange(self.inner_count), copy_count)
        return np.concatenate([inner, np.arange(self.inner_count, len(self.nodes))])

    def replicate(self, copy_count: int, is_deleted: NDArray, graph_indices: range) -> Self:
        """Return `copy_count` copies of the inner nodes, followed by the boundary that they share.

        Parameters
        ----------
        copy_count : int
        is_deleted : ndarray of shape (copy_count, n_nodes)
            In each copy, the nodes whose edges to and from node 0 are deleted.
        graph_indices : range
            The graphs from which they are deleted.
        """
        nodes = self.nodes[self.get_copy_indices(copy_count)]
        inner_count = self.inner_count
        offsets = inner_count * np.arange(copy_count)[:, None]
        boundary_offset = inner_count * (copy_count - 1)
        graphs = []
        for index, graph in enumerate(self.graphs):
            edges = graph[:inner_count].tocoo()
            is_retained = np.ones((copy_count, edges.nnz), bool)
            if index in graph_indices:
                incident = np.flatnonzero((edges.row == 0) | (edges.col == 0))
                is_retained[:, incident] = ~is_deleted[:, edges.row[incident] + edges.col[incident]]
            loops = graph[inner_count:].tocoo()
            columns = edges.col + np.where(edges.col < inner_count, offsets, boundary_offset)
            weights = np.broadcast_to(edges.data, is_retained.shape)
            entries = (
                np.append(weights[is_retained], loops.data),
                (
                    np.append((edges.row + offsets)[is_retained], loops.col + boundary_offset),
                    np.append(columns[is_retained], loops.col + boundary_offset),
                ),
            )
            graphs.append(build_csr(entries, (len(nodes), len(nodes))))
        return replace(self, nodes=nodes, graphs=graphs, inner_count=inner_count * copy_count)


def collect_context(graphs: list[sp.csr_array], targets: Index, node_limit: int) -> Index:
    """Return `targets`, then the nodes nearest to them in `graphs`, up to `node_limit` in all."""
    nodes = frontier = targets
    generator = np.random.default_rng(0)
    while len(frontier) and len(nodes) < node_limit:
        reached = np.concatenate([graph[frontier].indices for graph in graphs])
        frontier = generator.permutation(np.setdiff1d(reached, nodes))[: node_limit - len(nodes)]
        nodes = np.concatenate([nodes, frontier])
    return nodes
