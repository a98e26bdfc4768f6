"""GCN (Kipf and Welling, ICLR 2017) on the topology graph or the kNN graph, and an MLP."""

from functools import cached_property

import scipy.sparse as sp
import torch
from torch import Tensor, nn

from amgcn.kernels.products import mm
from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.base import MiniBatchMethod, Rows, make_glorot_parameter
from amgcn.methods.baselines.two_layers import TwoLayerMethod
from amgcn.methods.problem import Problem
from amgcn.settings.keys import KNN_KEYS, NORMALIZATION_KEYS


class GcnLayer(nn.Module):
    """Graph convolution with Kipf and Welling's initialisation, which AM-GCN's does not use."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = make_glorot_parameter(in_features, out_features)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Operand, graph: SparseMatrix | None, rows: Rows) -> Tensor:
        """Return `rows` of P X W + b for P = `graph`, or of X W + b if `graph` is None."""
        support = mm(x, self.weight)
        output = rows.take(support) if graph is None else rows.slice_matrix(graph) @ support
        return output + self.bias


class Mlp(TwoLayerMethod, MiniBatchMethod):
    """Two-layer perceptron, which becomes a GCN if a subclass passes the adjacency `graph`."""

    title = "MLP"

    def __init__(self, problem: Problem, graph: sp.csr_array | None = None) -> None:
        super().__init__(problem)
        self.matrices = [] if graph is None else [problem.get_propagation(graph)]
        self.first = GcnLayer(problem.features.shape[1], self.settings.nhid1)
        self.second = GcnLayer(self.settings.nhid1, problem.outputs)

    @cached_property
    def graph(self) -> SparseMatrix | None:  # type: ignore[override]
        """The propagation matrix on the device. Mini-batch training never builds it."""
        return self.problem.prepared(self.matrices[0]) if self.matrices else None

    @property
    def hop_count(self) -> int:
        """Radius of the receptive field: one hop per layer, if there is a graph."""
        return 2 if self.matrices else 0


class Gcn(Mlp):
    """GCN on the topology graph."""

    title = "GCN"
    options = TwoLayerMethod.options | NORMALIZATION_KEYS

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, problem.topology)


class KnnGcn(Mlp):
    """GCN on the kNN graph of the features."""

    title = "kNN-GCN"
    options = Gcn.options | KNN_KEYS

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, problem.knn)
