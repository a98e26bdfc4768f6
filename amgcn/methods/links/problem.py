"""`LinkProblem`: the nodes, and only those links and edges that a method may read."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray

from amgcn.data.encoding import compute_weight_unit
from amgcn.data.graphs import RESERVED_CHANNELS, build_adjacency
from amgcn.data.links.dataset import LinkDataset, select_edges
from amgcn.data.links.encoding import ColumnBlock, NodeEncoder
from amgcn.data.links.pairs import PairSet, PairSpace
from amgcn.data.tfidf import normalise_rows
from amgcn.data.typed.graph import EdgeSet
from amgcn.kernels.matrices import to_fastest_layout
from amgcn.methods.clustering.smoothing import Projection
from amgcn.methods.links.matrices import (
    compute_similarities,
    list_entry_rows,
    select_largest_entries,
)
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import Index, Matrix, build_csr
from amgcn.settings.keys import KNN_KEYS, Settings
from amgcn.tasks.classification import Classification

# A pair is classified, but by a decoder: the classifier of an encoder is never used.
PAIR_TASK = Classification(["non-link", "link"])
FEATURE_SIMILARITY = "feature similarity"
SIMILAR_NODE_COUNT = 32  # of each node in a similarity matrix, unless k is greater
DEGREE_SCALE = 0.3  # of the log-degree column, beside rows of about unit length
MIN_SIMILARITY = 1e-3


@dataclass
class NodeInputs:
    """What a method reads about the nodes. Nothing in it depends on a link.

    Attributes
    ----------
    features : {ndarray, csr_array} of shape (n_nodes, n_features)
        The result of `NodeEncoder.transform`.
    blocks : list of ColumnBlock
    projections : list of Projection
        The map from each of `blocks` to its principal components.
    similarities : dict of str to csr_array of shape (n_nodes, n_nodes)
        Each node's similarities to its nearest nodes, in (0, 1]: one entry for each similarity
        matrix and, if there are `blocks`, one for the kNN graph of their columns.
    knn : csr_array of shape (n_nodes, n_nodes)
        The feature graph, which joins each node to its k nearest in each of `similarities`.
    neighbour_codes : csr_array of shape (n_nodes, n_identities) or None
        The result of `NodeEncoder.encode_neighbours`.
    """

    features: Matrix
    blocks: list[ColumnBlock]
    projections: list[Projection]
    similarities: dict[str, sp.csr_array]
    knn: sp.csr_array
    neighbour_codes: sp.csr_array | None

    @classmethod
    def from_dataset(cls, dataset: LinkDataset, encoder: NodeEncoder, settings: Settings) -> Self:
        """Preprocess the nodes of `dataset` with `encoder`, and find their nearest nodes."""
        node_count = dataset.node_count
        similarities = {
            edges.name: _build_similarity(edges, node_count, max(settings.k, SIMILAR_NODE_COUNT))
            for edges in dataset.context
            if edges.is_similarity
        }
        features, blocks = encoder.transform(dataset, add_graphs(similarities.values(), node_count))
        nearest = [select_largest_entries(graph, settings.k) for graph in similarities.values()]
        graphs = [graph + graph.T for graph in nearest]
        if blocks:
            neighbours = [_find_similar_rows(features, block, settings) for block in blocks]
            similarities[FEATURE_SIMILARITY] = add_graphs(neighbours, node_count)
            graphs.append(similarities[FEATURE_SIMILARITY])
        projections = [Projection().fit(block.select_entries(features)) for block in blocks]
        knn = add_graphs(graphs, node_count)
        pattern = build_csr((np.ones_like(knn.data), knn.indices, knn.indptr), knn.shape)
        return cls(
            features, blocks, projections, similarities, pattern, encoder.encode_neighbours(dataset)
        )

    def compute_components(self) -> NDArray:
        """Return each node's principal components within its type, padded with zeros."""
        parts = [
            projection.transform(block.select_entries(self.features))
            for block, projection in zip(self.blocks, self.projections, strict=True)
        ]
        node_count = self.features.shape[0]
        if len(parts) == 1 and len(parts[0]) == node_count:
            return parts[0]
        components = np.zeros((node_count, max(part.shape[1] for part in parts)), np.float32)
        for block, part in zip(self.blocks, parts, strict=True):
            components[block.rows.start : block.rows.stop, : part.shape[1]] = part
        return components


def add_graphs(graphs: Any, node_count: int) -> sp.csr_array:
    """Return the sum of `graphs`, of which there may be none. A single graph is not copied."""
    first, *others = [*graphs] or [sp.csr_array((node_count, node_count), dtype=np.float32)]
    return build_csr(sum(others, start=first))


def _build_similarity(edges: EdgeSet, node_count: int, count: int) -> sp.csr_array:
    """Return each node's `count` highest similarities in `edges`, divided by the highest of all."""
    is_kept = edges.pairs[:, 0] != edges.pairs[:, 1]
    weights = None if edges.weights is None else edges.weights[is_kept]
    graph = build_adjacency(edges.pairs[is_kept], node_count, weights, edges.name, directed=True)
    graph = select_largest_entries(graph, count)
    graph.data /= graph.data.max(initial=0) or 1
    return graph


def _find_similar_rows(features: Matrix, block: ColumnBlock, settings: Settings) -> sp.csr_array:
    """Return the kNN graph of one type's columns, weighted by similarity, among all nodes."""
    columns = block.select_entries(features)
    settings = settings.with_values({"k": max(1, min(settings.k, len(block.rows) - 1))})
    graph = Problem(columns, {}, None, PAIR_TASK, settings, torch.device("cpu")).knn
    pairs = np.column_stack([list_entry_rows(graph), graph.indices])
    weights = compute_similarities(columns, pairs).clip(MIN_SIMILARITY, 1).astype(np.float32)
    node_count = features.shape[0]
    indptr = np.pad(graph.indptr, (block.rows.start, node_count - block.rows.stop), mode="edge")
    return build_csr((weights, graph.indices + block.rows.start, indptr), (node_count, node_count))


def get_node_key(settings: Settings) -> Hashable:
    """Return the values of `settings` on which `NodeInputs` depend."""
    return tuple(settings.values[key] for key in ("features", "preparation", *KNN_KEYS))


@dataclass(kw_only=True)
class LinkProblem(Problem):
    """A `Problem` whose graphs hold one set of links, and the context before one time.

    Everything that is derived from links is derived from `links`, and is cached in this object. A
    link that it lacks therefore reaches no score.

    Attributes
    ----------
    nodes : NodeInputs
    space : PairSpace
    links : ndarray of shape (n_links, 2)
    link_times : ndarray of shape (n_links,) or None
        The times of `links`, which are then sorted.
    context : list of EdgeSet
        The edges that are neither links nor similarities.
    """

    nodes: NodeInputs
    space: PairSpace
    links: Index
    link_times: NDArray | None
    context: list[EdgeSet]

    @classmethod
    def from_dataset(
        cls,
        dataset: LinkDataset,
        nodes: NodeInputs,
        settings: Settings,
        device: torch.device,
        link_indices: Index | slice = slice(None),
        cutoff: float = np.inf,
    ) -> Self:
        """Return the problem with the links at `link_indices`, and the context before `cutoff`."""
        problem = cls(
            nodes.features,
            {},
            nodes.knn,
            PAIR_TASK,
            settings,
            device,
            nodes=nodes,
            space=dataset.space,
            links=dataset.links,
            link_times=dataset.times,
            context=[edges for edges in dataset.context if not edges.is_similarity],
        )
        return problem.select_links(link_indices, cutoff)

    def select_links(self, indices: NDArray | slice, cutoff: float = np.inf) -> Self:
        """Return the problem with the links at `indices`, and the context edges before `cutoff`."""
        context = [
            edges if edges.times is None else select_edges(edges, edges.times < cutoff)
            for edges in self.context
        ]
        times = None if self.link_times is None else self.link_times[indices]
        return self.with_inputs(links=self.links[indices], link_times=times, context=context)

    def with_inputs(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its attributes, its graphs rebuilt and an empty cache."""
        nodes = changes.get("nodes", self.nodes)
        problem = replace(self, features=nodes.features, stored_knn=nodes.knn, cache={}, **changes)
        is_directed = problem.space.is_directed
        links = build_adjacency(problem.links, problem.node_count, directed=is_directed)
        problem.graphs = {"topology": links}
        if is_directed:
            problem.graphs = {"outgoing": links, "incoming": links.T.tocsr()}
        for edges in problem.context:
            graph = build_adjacency(edges.pairs, problem.node_count, edges.weights, edges.name)
            graph.data /= compute_weight_unit(graph)
            is_reserved = edges.name in (*RESERVED_CHANNELS, "topology", "outgoing", "incoming")
            problem.graphs[f"{edges.name}_edges" if is_reserved else edges.name] = graph
        if nodes.neighbour_codes is not None:
            problem.features = problem._append_link_columns(nodes.neighbour_codes)
        return problem

    def _append_link_columns(self, neighbour_codes: sp.csr_array) -> Matrix:
        """Return the features with each node's links and degree.

        The feature graph then propagates the links of similar nodes, even to a node without any.
        """
        log_degrees = DEGREE_SCALE * np.log1p(self.degrees)[:, None]
        if not (neighbour_codes.shape[1] or sp.issparse(self.features)):
            return np.hstack([self.features, log_degrees])
        blocks = self.features, normalise_rows(self.adjacency @ neighbour_codes), log_degrees
        return to_fastest_layout(sp.hstack(list(map(build_csr, blocks)), format="csr"))

    @property
    def outgoing(self) -> sp.csr_array:
        """The adjacency matrix of the links. It is symmetric unless the links are directed."""
        return self.graphs["outgoing" if self.space.is_directed else "topology"]

    @property
    def incoming(self) -> sp.csr_array:
        """The transpose of `outgoing`."""
        return self.graphs["incoming" if self.space.is_directed else "topology"]

    @property
    def adjacency(self) -> sp.csr_array:
        """The symmetric 0/1 adjacency matrix of the links."""
        if not self.space.is_directed:
            return self.outgoing
        return self.get_or_compute("adjacency", lambda: self.outgoing.maximum(self.incoming))

    @property
    def degrees(self) -> NDArray:
        """Each node's number of neighbours in `adjacency`, as floats."""
        return np.diff(self.adjacency.indptr).astype(np.float32)

    @property
    def link_set(self) -> PairSet:
        """The set of the links."""
        return self.get_or_compute("link set", lambda: PairSet.from_pairs(self.space, self.links))

    @property
    def side_graphs(self) -> list[sp.csr_array]:
        """The similarities and the context graphs, in an order that new data keeps."""
        context_graphs = list(self.graphs.values())[1 + self.space.is_directed :]
        return [*self.nodes.similarities.values(), *context_graphs]
