"""ChebNet (Defferrard, Bresson and Vandergheynst, NeurIPS 2016)."""

from functools import cached_property

import scipy.sparse as sp
import torch
from torch import Tensor, nn

from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.base import Rows, Target, make_glorot_parameter
from amgcn.methods.baselines.two_layers import TwoLayerMethod, project_stacked
from amgcn.methods.problem import Problem
from amgcn.settings.kinds import Whole
from amgcn.utils import compute_lambda_max, scaled_laplacian


class ChebyshevLayer(nn.Module):
    """Chebyshev convolution Σₖ Tₖ(L) X Wₖ + b, for k from 0 to `order`."""

    def __init__(self, in_features: int, out_features: int, order: int) -> None:
        super().__init__()
        self.weight = make_glorot_parameter(order + 1, in_features, out_features)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Operand, laplacian: SparseMatrix, rows: Rows) -> Tensor:
        """Return `rows` of the output, by Clenshaw's recurrence on the scaled `laplacian` L."""
        terms = project_stacked(x, self.weight)
        current = terms[-1]
        previous = torch.zeros_like(current)
        for term in reversed(terms[1:-1]):
            current, previous = term + 2 * (laplacian @ current) - previous, current
        return rows.take(terms[0] - previous) + rows.slice_matrix(laplacian) @ current + self.bias


class ChebNet(TwoLayerMethod):
    """Two Chebyshev layers. The training graph's `lambda_max` scales the Laplacian of any graph."""

    title = "ChebNet"
    options = TwoLayerMethod.options | {
        "hops": Whole(2, "order of the Chebyshev polynomials", maximum=64)
    }

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.lambda_max = nn.Buffer(torch.zeros(()))
        width = self.settings.nhid1
        self.first = ChebyshevLayer(problem.features.shape[1], width, self.settings.hops)
        self.second = ChebyshevLayer(width, problem.outputs, self.settings.hops)

    def start(self, target: Target) -> None:
        """Compute `lambda_max` of the training graph."""
        # With times, the Laplacian is nearly triangular, so its spectrum has no useful maximum.
        has_times = self.problem.times is not None
        self.lambda_max.fill_(2 if has_times else compute_lambda_max(self.problem.topology))

    @cached_property
    def graph(self) -> SparseMatrix:  # type: ignore[override]
        """The scaled Laplacian. It is built on first use, after `start` or `restore`."""
        graph = self.problem.topology
        if self.problem.times is not None:  # a node of degree 0 could send no message
            graph = graph + sp.eye_array(graph.shape[0], dtype=graph.dtype, format="csr")
        laplacian = scaled_laplacian(graph, self.lambda_max.item())
        return self.problem.prepared(laplacian)
