"""Label propagation (Zhou et al., NeurIPS 2003), which uses the graph but no features."""

import math
from functools import cached_property
from typing import Any, override

import torch
from torch import Tensor, nn

from amgcn.kernels.sparse import SparseMatrix
from amgcn.methods.base import Output, ProgressCallback, Rows, SelfFitting, Target
from amgcn.methods.problem import Problem
from amgcn.settings.kinds import Whole
from amgcn.utils import normalize_adj, preprocess_adj

ALPHAS = 0.9, 0.5, 0.99, 0.1  # The first is the default, and wins ties.
# Weight of the mean training label, which determines the output for nodes that no label reaches.
PRIOR_WEIGHT = 1e-6


class LabelPropagation(SelfFitting):
    """The iteration F ← α S F + (1 − α) Y, divided by the same iteration on the label mask."""

    title = "Label propagation"
    transductive = True
    options = {"hops": Whole(20, "number of propagation steps", maximum=1000)}
    space = {"hops": [1, 2, 5, 20, 50]}

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.output: Tensor = nn.Buffer(
            torch.zeros(problem.node_count, problem.outputs), persistent=False
        )
        # Y, with the label mask as its last column.
        self.initial: Tensor = nn.Buffer(
            torch.zeros(problem.node_count, problem.task.score_count + 1)
        )
        self.prior: Tensor = nn.Buffer(torch.zeros(problem.task.score_count))
        self.alpha: Tensor = nn.Buffer(torch.tensor(ALPHAS[0], dtype=torch.float64))

    @classmethod
    @override
    def reads_labels(cls, weights: dict[str, Any]) -> bool:
        return "initial" in weights

    @cached_property
    def graph(self) -> SparseMatrix:
        """S, the normalised adjacency matrix."""
        problem = self.problem
        # With times, a node without earlier neighbours has degree 0 unless it gets a self-loop.
        normalise = normalize_adj if problem.times is None else preprocess_adj
        return problem.prepared(normalise(problem.topology))

    def fit(self, target: Target, validation: Target | None, progress: ProgressCallback) -> None:
        """Propagate the labels of `target`, with the α that scores best on `validation`."""
        labels = self.problem.task.to_target_matrix(target.labels)
        self.prior = labels.mean(dim=0)
        self.initial[target.rows.index] = nn.functional.pad(labels, (0, 1), value=1)
        if target.weights is not None:
            self.initial[target.rows.index] *= target.weights[:, None]
        best_score = -math.inf
        for alpha in ALPHAS if validation else ALPHAS[:1]:
            output = self._propagate_labels(alpha)
            score = (
                validation.score(self.settings.metric, validation.rows.take(output))
                if validation
                else 0
            )
            if score > best_score:
                best_score = score
                self.output = output
                self.alpha.fill_(alpha)

    @override
    def restore(self, weights: dict[str, Tensor]) -> None:
        problem = self.problem
        if not self.reads_labels(weights):  # formats 1 and 2 stored only the output
            self.output.copy_(weights["output"])
            return
        rows = torch.arange(problem.node_count)
        if problem.training_rows is not None:
            rows = torch.as_tensor(problem.training_rows)
        initial = weights["initial"].cpu()[rows] * (rows >= 0)[:, None]
        super().restore({**weights, "initial": initial})
        nodes, targets = problem.select_known_labels()
        self.initial[nodes] = nn.functional.pad(targets, (0, 1), value=1)
        self.output = self._propagate_labels(float(self.alpha))

    def _propagate_labels(self, alpha: float) -> Tensor:
        task = self.problem.task
        state = self.initial
        for _ in range(self.settings.hops):
            state = torch.lerp(self.initial, self.graph @ state, alpha)
        totals = state[:, :-1] + PRIOR_WEIGHT * self.prior
        return task.scores_to_output(task.means_to_scores(totals / (state[:, -1:] + PRIOR_WEIGHT)))

    def forward(self, shared: None, rows: Rows) -> Output:
        """Return the stored output for `rows`, which also serves as their embedding."""
        return Output(rows.take(self.output), rows.take(self.output))
