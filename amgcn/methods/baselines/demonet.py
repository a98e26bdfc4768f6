"""DEMO-Net (Wu, He and Xu, KDD 2019), with degree-specific feature hashing."""

import numpy as np
import torch
from torch import Tensor, nn

from amgcn.kernels.products import mm
from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.base import Rows, make_glorot_parameter
from amgcn.methods.baselines.two_layers import TwoLayerMethod, project_stacked
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import Index
from amgcn.utils import normalize


class DegreeLayer(nn.Module):
    """Degree-specific layer X W₀ + M + φ_d(M) W_h + b, where M is the neighbours' mean of X W_g.

    The hash φ_d adds each column of M to a bucket with a sign, both of which depend only on the
    node's degree d. The paper hashes the inputs; hashing M keeps sparse features sparse.

    Parameters
    ----------
    in_features, out_features : int
    degrees : ndarray of shape (n_nodes,)
    """

    def __init__(self, in_features: int, out_features: int, degrees: Index) -> None:
        super().__init__()
        self.weight = make_glorot_parameter(2, in_features, out_features)  # W₀ and W_g
        self.hashed = make_glorot_parameter(out_features, out_features)  # W_h
        self.bias = nn.Parameter(torch.zeros(out_features))
        unique_degrees, inverse = np.unique(degrees, return_inverse=True)
        codes_by_degree = [
            np.random.RandomState(degree).randint(2 * out_features, size=out_features)
            for degree in unique_degrees
        ]
        codes = torch.as_tensor(np.array(codes_by_degree, dtype=np.int64)[inverse])
        self.buckets = nn.Buffer(codes // 2, persistent=False)
        self.signs = nn.Buffer(codes % 2 * 2.0 - 1, persistent=False)

    def forward(self, x: Operand, graph: SparseMatrix, rows: Rows) -> Tensor:
        """Return `rows` of the output, for the row-normalised adjacency matrix `graph`."""
        self_term, messages = project_stacked(x, self.weight)
        neighbour_mean = rows.slice_matrix(graph) @ messages
        signed = neighbour_mean * rows.take(self.signs)
        hashed = torch.zeros_like(signed).scatter_add(1, rows.take(self.buckets), signed)
        return rows.take(self_term) + neighbour_mean + mm(hashed, self.hashed) + self.bias


class DemoNet(TwoLayerMethod):
    """Two degree-specific layers."""

    title = "DEMO-Net"
    space = TwoLayerMethod.space | {"nhid1": [32, 64]}
    activation = nn.ELU

    @classmethod
    def estimate_memory(cls, problem: Problem) -> float:
        """Return three times the estimate for a GCN on `problem`."""
        return 3 * super().estimate_memory(problem)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        degrees = np.diff(problem.topology.indptr)
        self.graph = problem.prepared(normalize(problem.topology))
        self.first = DegreeLayer(problem.features.shape[1], self.settings.nhid1, degrees)
        self.second = DegreeLayer(self.settings.nhid1, problem.outputs, degrees)
