"""Pair features that compare a node with all nodes of its type. They suit small graphs only.

An *affinity* relates a node u to each node w of its type. The features of a pair (u, v) summarise
u's affinities to the nodes that link to v, and likewise v's to those that u links to.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray

from amgcn.data.tfidf import normalise_rows
from amgcn.methods.links.matrices import multiply_dense, scale_matrix
from amgcn.methods.links.problem import LinkProblem, add_graphs
from amgcn.runtime.arrays import Index, Matrix, to_dense
from amgcn.runtime.memory import require_memory
from amgcn.runtime.scratch import iterate_slices

MAX_NODE_COUNT = 5000  # of either end's type
MAX_WORK = 2 * 10**8  # The nodes of a type times the links: the cost of one product for all nodes.
MAX_KERNEL_SIZE = 1500  # Kernel ridge regression inverts a dense matrix of this order.
AFFINITIES_PER_BLOCK = 2**19
DIFFUSION_STEPS = 6


def is_affordable(problem: LinkProblem) -> bool:
    """Return whether `problem` is small enough for these features."""
    size = max(len(problem.space.sources), len(problem.space.targets))
    return size <= MAX_NODE_COUNT and size * len(problem.links) <= MAX_WORK


def allows_kernels(problem: LinkProblem) -> bool:
    """Return whether `problem` is small enough for kernel ridge regression."""
    return max(len(problem.space.sources), len(problem.space.targets)) <= MAX_KERNEL_SIZE


class GlobalFeatures:
    """The global features of `problem`; those of kernel ridge regression only if `uses_kernels`."""

    def __init__(self, problem: LinkProblem, uses_kernels: bool) -> None:
        space = problem.space
        self.forward = _Affinities(problem, space.sources, space.targets, False, uses_kernels)
        self.backward = self.forward
        if not space.is_symmetric:
            self.backward = _Affinities(problem, space.targets, space.sources, True, uses_kernels)

    def compute_columns(self, pairs: Index) -> dict[str, NDArray]:
        """Return each feature of `pairs`, by name."""
        if self.backward is self.forward:
            columns = self.forward.compute_columns(np.concatenate([pairs, pairs[:, ::-1]]))
            forward = {name: values[: len(pairs)] for name, values in columns.items()}
            backward = {name: values[len(pairs) :] for name, values in columns.items()}
        else:
            forward = self.forward.compute_columns(pairs)
            backward = self.backward.compute_columns(pairs[:, ::-1])
        return {
            f"{end} {name}": values
            for end, columns in (("source", forward), ("target", backward))
            for name, values in columns.items()
        }


def _slice_matrix(matrix: sp.csr_array, rows: range, columns: range) -> sp.csr_array:
    return matrix[rows.start : rows.stop, columns.start : columns.stop]


class _Affinities:
    """The features from the side of `query_nodes`, whose links lead to `other_nodes`."""

    def __init__(
        self,
        problem: LinkProblem,
        query_nodes: range,
        other_nodes: range,
        is_reversed: bool,
        uses_kernels: bool,
    ) -> None:
        self.problem = problem
        self.query_nodes = query_nodes
        self.other_nodes = other_nodes
        self.uses_kernels = uses_kernels
        self.links = _slice_matrix(
            problem.incoming if is_reversed else problem.outgoing, query_nodes, other_nodes
        )
        self.predecessors = self.links.T.tocsr()
        self.profiles = normalise_rows(self.links)
        self.inverse_degrees = 1 / np.diff(self.predecessors.indptr).clip(min=1).astype(np.float32)
        query_scale = np.diff(self.links.indptr).clip(min=1) ** -0.5
        self.normalised = scale_matrix(self.links, query_scale, np.sqrt(self.inverse_degrees))
        self.normalised_transpose = self.normalised.T.tocsr()

    @cached_property
    def side(self) -> sp.csr_array:
        """The mean of the side graphs, each with weights in (0, 1], between all nodes."""
        graphs = self.problem.side_graphs
        scaled = [
            graph / np.float32((graph.data.max(initial=0) or 1) * len(graphs)) for graph in graphs
        ]
        side = add_graphs(scaled, self.problem.node_count)
        return side.maximum(side.T)

    @cached_property
    def similarity(self) -> sp.csr_array:
        """`side` among the query nodes."""
        return _slice_matrix(self.side, self.query_nodes, self.query_nodes)

    @cached_property
    def side_profiles(self) -> sp.csr_array:
        """Each query node's side neighbours of any type, and itself, as a row of unit length."""
        identity = sp.eye_array(self.problem.node_count, dtype=np.float32, format="csr")
        return normalise_rows(
            (self.side.power(2) + identity)[self.query_nodes.start : self.query_nodes.stop]
        )

    @cached_property
    def other_steps(self) -> sp.csr_array:
        """The transition matrix of `side` among the other nodes."""
        return normalise_rows(
            _slice_matrix(self.side, self.other_nodes, self.other_nodes).power(4), 1
        )

    @cached_property
    def attributes(self) -> Matrix | None:
        """The prepared columns of the query nodes, in rows of unit length."""
        for block in self.problem.nodes.blocks:
            if block.rows == self.query_nodes:
                return normalise_rows(block.select_entries(self.problem.nodes.features))
        return None

    @cached_property
    def ridge_weights(self) -> dict[str, NDArray]:
        """For each kernel, the weight of w's links in the leave-one-out estimate of u's."""
        size = len(self.query_nodes)
        require_memory(24 * size**2, "kernel ridge regression", "train on a graph of this size")
        profiles = self.profiles.toarray()
        link_kernel = profiles @ profiles.T
        kernels = {"link ridge": link_kernel}
        if self.problem.side_graphs:
            side_kernel = (self.side_profiles @ self.side_profiles.T).toarray()
            smoothed = normalise_rows(self.links + 0.5 * self.links @ self.other_steps).toarray()
            kernels["side ridge"] = side_kernel
            kernels["joint ridge"] = (link_kernel + side_kernel) / 2
            kernels["smoothed ridge"] = (smoothed @ smoothed.T + side_kernel / 2) / 1.5
        weights = {}
        for name, kernel in kernels.items():
            factor = torch.linalg.cholesky(torch.from_numpy(kernel).float() + torch.eye(size))
            inverse = torch.cholesky_inverse(factor).numpy()
            weights[name] = -inverse / inverse.diagonal()
        return weights

    def compute_columns(self, pairs: Index) -> dict[str, NDArray]:
        """Return the features of `pairs`, whose first nodes are query nodes, by name."""
        order = np.argsort(pairs[:, 0], kind="stable")
        nodes, starts = np.unique(pairs[order, 0] - self.query_nodes.start, return_index=True)
        starts = np.append(starts, len(pairs))
        columns: dict[str, NDArray] = {}
        block_size = AFFINITIES_PER_BLOCK // max(len(self.query_nodes), len(self.other_nodes)) + 1
        for block in iterate_slices(len(nodes), block_size):
            rows = order[starts[block.start] : starts[block.stop]]
            queries = nodes[block].searchsorted(pairs[rows, 0] - self.query_nodes.start)
            others = pairs[rows, 1] - self.other_nodes.start
            for name, values in self._iterate_features(nodes[block], queries, others):
                columns.setdefault(name, np.empty(len(pairs), np.float32))[rows] = values
        return columns

    def _iterate_features(
        self, nodes: Index, queries: Index, others: Index
    ) -> Iterator[tuple[str, NDArray]]:
        """Yield the features of the pairs (`nodes[queries]`, `others`).

        Each dense matrix has a column for each of `nodes`.
        """
        diagonal = nodes, np.arange(len(nodes))
        linked = self.links[nodes].tocoo()
        # The predecessors of each pair's other node, as flat indices into an affinity matrix.
        predecessors = self.predecessors[others]
        counts = np.diff(predecessors.indptr)
        entries = predecessors.indices * np.int64(len(nodes)) + queries.repeat(counts)

        def select_maxima(affinity: NDArray) -> NDArray:
            maxima = np.zeros(len(others), np.float32)
            starts = predecessors.indptr[:-1][counts > 0]
            maxima[counts > 0] = np.maximum.reduceat(affinity.take(entries), starts)
            return maxima

        def describe_scores(name: str, scores: NDArray) -> Iterator[tuple[str, NDArray]]:
            """Yield each pair's score, and its ratio to the best among the node's non-links."""
            values = scores[others, queries]
            scores[linked.col, linked.row] = 0
            if self.query_nodes == self.other_nodes:
                scores[diagonal] = 0
            yield name, values
            yield (
                f"{name} ratio",
                (values / (scores.max(axis=0)[queries].clip(min=0) + 1e-6)).clip(-1, 2),
            )

        def describe_affinity(name: str, affinity: NDArray) -> Iterator[tuple[str, NDArray]]:
            affinity[diagonal] = 0
            yield f"{name} maximum", select_maxima(affinity)
            sums = multiply_dense(self.predecessors, affinity)
            yield f"{name} mean", sums[others, queries] * self.inverse_degrees[others]
            yield from describe_scores(
                f"{name} cubes", multiply_dense(self.predecessors, affinity * affinity * affinity)
            )
            if self.query_nodes == self.other_nodes:
                yield from describe_scores(name, affinity)

        def to_columns(matrix: Matrix) -> NDArray:
            return np.ascontiguousarray(to_dense(matrix[nodes].T), np.float32)

        def compute_cosines(unit_rows: Matrix) -> NDArray:
            return multiply_dense(unit_rows, to_columns(unit_rows))

        yield from describe_affinity("link cosine", compute_cosines(self.profiles))
        walks = to_columns(self.normalised)
        for length in 3, 5:
            walks = multiply_dense(
                self.normalised_transpose, multiply_dense(self.normalised, walks)
            )
            yield from describe_scores(f"walks of {length}", walks.copy())
            if length == 3 and self.problem.side_graphs:
                yield "walks then side", multiply_dense(self.other_steps, walks)[others, queries]
        if self.problem.side_graphs:
            similarity = to_columns(self.similarity)
            weights = normalise_rows(self.similarity[nodes].power(6), 1).T.toarray(order="C")
            votes = multiply_dense(self.predecessors, weights)
            yield "nearest votes", votes[others, queries]
            yield "side link side", multiply_dense(self.other_steps, votes)[others, queries]
            yield from describe_affinity("side weight", similarity)
            yield from describe_affinity("side cosine", compute_cosines(self.side_profiles))
        if self.attributes is not None:
            yield from describe_affinity("feature cosine", compute_cosines(self.attributes))
        if self.query_nodes == self.other_nodes:
            for name, steps in self.diffusion_steps.items():
                yield from describe_scores(name, self._diffuse_nodes(steps, nodes))
        if self.uses_kernels:
            for name, weights in self.ridge_weights.items():
                affinity = weights[:, nodes]
                affinity[diagonal] = 0
                yield from describe_scores(name, multiply_dense(self.predecessors, affinity))

    @cached_property
    def diffusion_steps(self) -> dict[str, sp.csr_array]:
        """The symmetrically normalised graphs on which personalised PageRank runs."""
        adjacency = _slice_matrix(self.problem.adjacency, self.query_nodes, self.query_nodes)
        graphs = {"diffusion": adjacency}
        if self.problem.side_graphs:
            graphs["joint diffusion"] = adjacency + 0.5 * self.similarity
        scales = {name: graph.sum(axis=1).clip(min=1e-6) ** -0.5 for name, graph in graphs.items()}
        return {name: scale_matrix(graphs[name], scale, scale) for name, scale in scales.items()}

    @staticmethod
    def _diffuse_nodes(steps: sp.csr_array, nodes: Index) -> NDArray:
        current = steps[nodes].T.toarray(order="C")
        total = current.copy()
        for _ in range(DIFFUSION_STEPS - 1):
            current = multiply_dense(steps, current)
            total += current
        return total
