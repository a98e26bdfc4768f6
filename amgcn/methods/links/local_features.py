"""Pair features from the two nodes' neighbourhoods. Their cost per pair is independent of n."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray

from amgcn.data.tfidf import normalise_rows
from amgcn.kernels.sparse import SparseMatrix
from amgcn.methods.links.matrices import (
    count_three_step_walks,
    get_entries,
    multiply_rows,
    scale_matrix,
    select_largest_entries,
)
from amgcn.methods.links.problem import LinkProblem, add_graphs
from amgcn.runtime.arrays import Index, Matrix

RECENT_FRACTION = 0.15  # of the links, which count as recent
WALK_FANOUT = 64  # Walks of three steps follow only this many of a hub's links.

# Maps pairs of shape (n_pairs, 2) to one value for each.
type Feature = Callable[[Index], NDArray]


class LocalFeatures:
    """The local features of `problem`. A saved model refers to them by name.

    Attributes
    ----------
    features : dict of str to callable
        Their names depend only on the kinds of input, and never on its values.
    """

    def __init__(self, problem: LinkProblem) -> None:
        self.problem = problem
        self.features: dict[str, Feature] = {}
        self._add_node_statistics()
        self._add_link_walks()
        self._add_side_walks()
        if problem.nodes.blocks:
            self._add_component_similarities()

    def orient_pairs(self, pairs: Index) -> Index:
        """Put the node with the lower degree first in undirected `pairs`."""
        if not self.problem.space.is_symmetric:
            return pairs
        ranks = self._node_ranks[pairs]
        return np.where(ranks[:, :1] < ranks[:, 1:], pairs, pairs[:, ::-1])

    @cached_property
    def _node_ranks(self) -> Index:
        """Each node's position by degree. The index decides only between indistinguishable ones."""
        degrees = self.problem.degrees
        strength = sum(graph.sum(axis=1) for graph in self.problem.side_graphs) + 0 * degrees
        return np.lexsort((strength, self.problem.adjacency @ degrees, degrees)).argsort()

    def _add_node_values(self, name: str, values: NDArray) -> None:
        self.features[f"source {name}"] = lambda pairs: values[pairs[:, 0]]
        self.features[f"target {name}"] = lambda pairs: values[pairs[:, 1]]

    def _add_product(self, name: str, left: Matrix, right: Matrix) -> None:
        self.features[name] = partial(multiply_rows, left, right)

    def _add_node_statistics(self) -> None:
        from scipy.sparse.csgraph import connected_components

        problem = self.problem
        degrees = problem.degrees
        self._add_node_values("degree", degrees)
        self._add_node_values("neighbour degree", problem.adjacency @ degrees / degrees.clip(min=1))
        # On a symmetric matrix, the strong components are the same, and need no transpose.
        labels = connected_components(problem.adjacency, connection="strong")[1]
        self._add_node_values("component size", np.bincount(labels)[labels])
        self.features["same component"] = lambda pairs: labels[pairs[:, 0]] == labels[pairs[:, 1]]
        if problem.space.is_directed:
            self._add_node_values("out-degree", np.diff(problem.outgoing.indptr))
            self._add_node_values("in-degree", np.diff(problem.incoming.indptr))
        if problem.link_times is not None:
            # Ages are fractions of the links, which unlike times keep their scale in new data.
            ages = 1 - problem.link_times.searchsorted(problem.link_times, "right") / len(
                problem.link_times
            )
            recent_ends = problem.links[ages < RECENT_FRACTION].ravel()
            self._add_node_values("recent degree", np.bincount(recent_ends, minlength=len(degrees)))
            last_ages = np.full(len(degrees), 2.0)
            np.minimum.at(last_ages, problem.links.ravel(), ages.repeat(2))
            self._add_node_values("age of last link", last_ages)

    def _add_link_walks(self) -> None:
        problem = self.problem
        adjacency = problem.adjacency
        inverse_degrees = 1 / problem.degrees.clip(min=1)
        weighted = scale_matrix(adjacency, None, inverse_degrees)
        if not problem.space.is_bipartite:
            self._add_product("common neighbours", adjacency, adjacency)
            self._add_product("resource allocation", weighted, adjacency)
        if problem.space.is_directed:
            self.features["reverse link"] = partial(get_entries, problem.incoming)
            self._add_product("forward walks", problem.outgoing, problem.incoming)
            self._add_product("backward walks", problem.incoming, problem.outgoing)
            self._add_product("common successors", problem.outgoing, problem.outgoing)
        outer = select_largest_entries(weighted, WALK_FANOUT)
        inner = adjacency
        if outer.nnz < adjacency.nnz:
            inner = outer.minimum(outer.T).sign()
        self.features["three-step walks"] = partial(count_three_step_walks, outer, inner)

    def _add_side_walks(self) -> None:
        problem = self.problem
        transitions = [normalise_rows(graph, 1).sorted_indices() for graph in problem.side_graphs]
        for number, (graph, steps) in enumerate(zip(problem.side_graphs, transitions, strict=True)):
            name = f"side graph {number}"
            self._add_node_values(f"{name} strength", graph.sum(axis=1))
            self._add_node_values(f"{name} neighbour degree", steps @ problem.degrees)
            self.features[f"{name} weight"] = partial(get_entries, graph)
            self._add_product(f"{name} then link", steps, problem.incoming)
            self._add_product(f"link then {name}", problem.outgoing, steps)
        if transitions:
            steps = add_graphs(transitions, problem.node_count)
            self._add_product("common side neighbours", steps, steps)

    def _add_component_similarities(self) -> None:
        """Compare each node's components, and their means over its neighbours, to the other's."""
        problem = self.problem
        transition = SparseMatrix(normalise_rows(problem.adjacency, 1))
        hops = [torch.from_numpy(problem.nodes.compute_components())]
        for _ in range(2):
            hops.append(transition @ hops[-1])
        if problem.space.is_bipartite:  # An odd number of steps leads to the other end's type.
            orders = [(0, 1), (1, 0), (1, 2), (2, 1)]
        else:
            components = hops[0].numpy()
            self.features["distance"] = partial(_compute_distances, components)
            hops[2] += hops[0] + hops[1]
            orders = [(0, 0), (0, 1), (1, 0), (1, 1), (2, 2)]
        directions = [torch.nn.functional.normalize(hop).numpy() for hop in hops]
        for left, right in orders:
            self._add_product(f"cosine of hops {left} {right}", directions[left], directions[right])


def _compute_distances(points: NDArray, pairs: Index) -> NDArray:
    return np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
