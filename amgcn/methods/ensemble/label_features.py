"""The members' inputs that depend on training labels: label features and earlier scores."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.methods.base import Target
from amgcn.methods.ensemble.inputs import GraphFeatures
from amgcn.methods.ensemble.relations import RelationLabels
from amgcn.methods.ensemble.streaming import (
    RowReader,
    finish_block,
    map_row_blocks,
    store_tensor,
)
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import Index, digest_arrays

FOLD_COUNT = 10
# Each fold costs several passes over the edges, so a graph with more entries has half as many.
MAX_FINELY_FOLDED_ENTRIES = 5 * 10**6
DISTANT_HOPS = 4  # beyond the second hop


class LabelFeatures:
    """Everything that a member may read: `inputs`, the training labels and earlier scores.

    Parameters
    ----------
    problem : Problem
        The graph to score.
    inputs : GraphFeatures
        Its label-free inputs.
    labels : dict of str to Tensor
        The training nodes' indices in the training graph ("nodes"), their "folds", their mean
        target ("prior") and, if any member reads them, their "targets", and then also
        "validation_nodes" and "validation_targets". model.pt stores it.

    Attributes
    ----------
    label_matrix : Tensor of shape (n_nodes, n_scores + 1)
        A training node's target followed by 1, and zeros for any other node.
    folds : ndarray of shape (n_nodes,)
        A training node's fold, and −1 for any other node.
    member_scores : dict of str to Tensor of shape (n_nodes, n_scores)
        The scores of the members so far, by name.
    scored_rows : ndarray or slice
        The nodes whose scores will be read. A member may skip the others.
    """

    def __init__(self, problem: Problem, inputs: GraphFeatures, labels: dict[str, Tensor]) -> None:
        self.problem = problem
        self.task = problem.task
        self.inputs = inputs
        self.labels = labels
        self.prior = labels["prior"]
        self.member_scores: dict[str, Tensor] = {}
        self.scored_rows: Index | slice = slice(None)
        if problem.scored_rows is not None:
            self.scored_rows = problem.scored_rows
        rows, is_present = self._find_rows(labels["nodes"])
        self.label_matrix = self.prior.new_zeros(inputs.node_count, self.task.score_count + 1)
        if "targets" in labels:
            self.label_matrix[rows] = F.pad(labels["targets"][is_present], (0, 1), value=1)
        self.label_matrix = store_tensor(self.label_matrix)
        self.folds = np.full(inputs.node_count, -1, np.int8)
        self.folds[rows] = labels["folds"].cpu().numpy()[is_present]

    def _find_rows(self, nodes: Tensor) -> tuple[Index, NDArray]:
        """Return the current rows of the training graph's `nodes`, and which nodes have one."""
        rows = self.inputs.current_rows[nodes.cpu().numpy()]
        return rows[rows >= 0], rows >= 0

    @classmethod
    def from_target(cls, problem: Problem, inputs: GraphFeatures, target: Target) -> Self:
        """Build the features of the training nodes in `target`, and assign them to folds.

        The folds are random or, with times, consecutive periods.
        """
        targets = problem.task.to_target_matrix(target.labels)
        is_large = sum(graph.nnz for graph in inputs.graphs) > MAX_FINELY_FOLDED_ENTRIES
        fold_count = FOLD_COUNT // 2 if is_large else FOLD_COUNT
        folds = torch.randperm(len(targets)) % fold_count
        if problem.times is not None:
            times = problem.times[target.rows.index]
            folds = torch.as_tensor(
                np.searchsorted(np.sort(times), times) * fold_count // len(times)
            )
        labels = {
            "nodes": torch.as_tensor(target.rows.index, device=problem.device),
            "folds": folds.to(problem.device),
            "targets": targets,
            "prior": targets.mean(dim=0),
        }
        return cls(problem, inputs, labels)

    def as_new_graph(self) -> LabelFeatures:
        """Return the features as on a new graph, where the label and link inputs are empty."""
        inputs = self.inputs.as_new_graph()
        return LabelFeatures(inputs.problem, inputs, self.labels)

    def score_rows(self, read_rows: RowReader) -> Tensor:
        """Return scores of shape (n_nodes, n_scores): `read_rows` for `scored_rows`, and else 0."""
        rows = self.inputs.nodes[self.scored_rows]
        if isinstance(self.scored_rows, slice):
            return map_row_blocks(read_rows, rows)
        scores = self.prior.new_zeros(self.inputs.node_count, self.task.score_count)
        scores[rows] = map_row_blocks(read_rows, rows)
        return scores

    def compute_out_of_fold(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return, for each of `scored_rows`, its row of `function` of the labels that it may read.

        No node reads its own label. `function` maps a matrix like `label_matrix` to one row per
        node.
        """
        is_scored = np.zeros(len(self.folds), bool)
        is_scored[self.scored_rows] = True
        result = None
        for is_reader, label_matrix in self._iterate_label_matrices():
            rows = torch.from_numpy(np.flatnonzero(is_scored & is_reader))
            if len(rows) and result is None:
                result = store_tensor(function(label_matrix))
            elif len(rows) and result is not None:
                result[rows] = function(label_matrix)[rows]
            finish_block()
        return function(self.label_matrix) if result is None else result

    def _iterate_label_matrices(self) -> Iterator[tuple[NDArray, Tensor]]:
        """Yield masks that partition the nodes, each with the labels that its nodes may read."""
        if "targets" not in self.labels:
            yield np.ones(len(self.folds), bool), self.label_matrix
            return
        is_remaining = self.folds < 0
        for fold in np.setdiff1d(self.folds[self.scored_rows], -1):
            is_reader = self.folds == fold
            # A test node's labelled neighbours are all from an earlier period, so these must be.
            is_masked = self.folds >= fold if self.inputs.has_times else is_reader
            yield is_reader, self.label_matrix * self.inputs.to_tensor(~is_masked[:, None])

        label_matrix = self.label_matrix
        known_nodes, known_targets = self.problem.select_known_labels()
        if len(known_nodes):
            is_known = np.zeros_like(is_remaining)
            is_known[known_nodes] = True
            yield is_remaining & is_known, label_matrix
            is_remaining = is_remaining & ~is_known
            label_matrix = label_matrix.clone()
            label_matrix[known_nodes] = F.pad(known_targets, (0, 1), value=1)
        if self.problem.is_in_split is not None and "validation_nodes" in self.labels:
            is_in_split = self.problem.is_in_split
            yield is_remaining & is_in_split, label_matrix
            is_remaining = is_remaining & ~is_in_split
            rows, is_present = self._find_rows(self.labels["validation_nodes"])
            targets = F.pad(self.labels["validation_targets"][is_present], (0, 1), value=1)
            label_matrix = label_matrix.clone()
            label_matrix[rows] += targets * (1 - label_matrix[rows, -1:])  # a known label prevails
        yield is_remaining, label_matrix

    @cached_property
    def relation_labels(self) -> Tensor:
        """`RelationLabels`' summary for each relation, as (n_nodes, n_relations, n_scores + 1)."""
        problem = self.problem
        if not problem.relations:
            return self.prior.new_empty(self.inputs.node_count, 0, self.task.score_count + 1)
        if problem.origin:  # a relation joins nodes that no subgraph could hold
            origin, nodes = problem.origin
            key = "relation labels", digest_arrays(self.labels["nodes"].cpu().numpy())
            return origin.get_or_compute(key, lambda: self._bind_problem(origin).relation_labels)[
                nodes
            ]
        prior = self.prior.cpu().numpy()

        def summarise_relation(incidence: sp.csr_array) -> Tensor:
            relation = RelationLabels(incidence, problem.times)
            return self.compute_out_of_fold(
                lambda labels: self.inputs.to_tensor(
                    relation.summarise_labels(labels.cpu().numpy(), prior)
                )
            )

        summaries = [summarise_relation(incidence) for incidence in problem.relations.values()]
        return store_tensor(torch.stack(summaries, dim=1))

    def _bind_problem(self, problem: Problem) -> LabelFeatures:
        inputs = GraphFeatures(problem, self.inputs.use_costly_inputs, self.inputs.statistics)
        return LabelFeatures(replace(problem, task=self.task), inputs, self.labels)

    @cached_property
    def knn_label_means(self) -> Tensor:
        """Mean training label at one and two hops in the kNN graph, as (n_nodes, 2, n_scores)."""
        operator = self.inputs.knn_operator

        def average_labels(labels: Tensor) -> Tensor:
            one_hop = operator @ labels
            return self._divide_by_counts([10 * one_hop, 100 * (operator @ one_hop)])

        return self.compute_out_of_fold(average_labels)

    def _divide_by_counts(self, sums: list[Tensor]) -> Tensor:
        """Stack the means of `sums` of `label_matrix`, with one pseudo-count of the prior each."""
        means = [total[:, :-1].add_(self.prior).div_(total[:, -1:] + 1) for total in sums]
        return torch.stack(means, dim=1)

    @cached_property
    def label_means(self) -> Tensor:
        """Mean training label at one, two and more hops, of shape (n_nodes, n_means, n_scores)."""
        inputs = self.inputs
        degrees = inputs.to_tensor(np.diff(inputs.union.indptr))[:, None]

        def average_labels(labels: Tensor) -> Tensor:
            one_hop = [operator @ labels for operator in inputs.mean_operators]
            union_hop = one_hop[0] if len(one_hop) == 1 else inputs.union_mean @ labels
            two_hop = propagated = inputs.union_mean @ union_hop
            distant = torch.zeros_like(two_hop)
            for _ in range(DISTANT_HOPS):
                finish_block()
                propagated = inputs.union_mean @ propagated
                distant += propagated
            # Each factor weights a sum against one pseudo-count of the prior.
            sums = [
                *(mean.mul_(degrees) for mean in one_hop),
                *((operator @ labels).mul_(100) for operator in inputs.similarity_operators),
                two_hop.mul_(1000),
                distant.mul_(1000),
            ]
            return self._divide_by_counts(sums)

        return self.compute_out_of_fold(average_labels)
