"""GAT, the graph attention network (Veličković et al., ICLR 2018)."""

import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amgcn.kernels.dropout import apply_dropout
from amgcn.kernels.products import mm
from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.base import Rows, make_glorot_parameter
from amgcn.methods.baselines.two_layers import TwoLayerMethod
from amgcn.methods.problem import Problem
from amgcn.settings.kinds import Whole

NEGATIVE_SLOPE = 0.2  # of LeakyReLU


class AttentionLayer(nn.Module):
    """Multi-head attention Σⱼ αᵢⱼ W xⱼ, with αᵢⱼ ∝ Aᵢⱼ exp(LeakyReLU(a·W xᵢ + a'·W xⱼ)).

    Parameters
    ----------
    in_features : int
    out_features : int
        Width of each head. The heads' outputs are concatenated.
    head_count : int
    dropout : float
        Dropout probability of the attention weights α.
    """

    def __init__(
        self, in_features: int, out_features: int, head_count: int, dropout: float
    ) -> None:
        super().__init__()
        self.weight = make_glorot_parameter(in_features, head_count * out_features)
        # The vectors a and a'. Saved models hold them under these names.
        self.own = make_glorot_parameter(head_count, out_features)
        self.other = make_glorot_parameter(head_count, out_features)
        self.bias = nn.Parameter(torch.zeros(head_count * out_features))
        self.dropout = dropout

    def forward(self, x: Operand, graph: SparseMatrix, rows: Rows) -> Tensor:
        """Return `rows` of the output, for the adjacency matrix with self-loops `graph`."""
        graph = rows.slice_matrix(graph)
        support = mm(x, self.weight).unflatten(1, self.own.shape)  # (n_nodes, n_heads, width)
        target_scores = (rows.take(support) * self.own).sum(2)
        source_scores = (support * self.other).sum(2)
        with torch.no_grad():  # Subtracting each row's maximum logit keeps exp finite.
            max_source_scores = F.embedding_bag(
                graph.indices,
                source_scores.detach(),
                graph.indptr,
                mode="max",
                include_last_offset=True,
            )
            max_logits = F.leaky_relu(target_scores + max_source_scores, NEGATIVE_SLOPE)
        targets = torch.repeat_interleave(
            graph.indptr.diff(), output_size=len(graph.indices)
        ).long()
        sources = graph.indices.long()

        # One head at a time, so that the per-edge values stay in the CPU cache.
        head_outputs = []
        for values, target_score, source_score, max_logit in zip(
            support.unbind(1),
            target_scores.T.contiguous(),
            source_scores.T.contiguous(),
            max_logits.T.contiguous(),
            strict=True,
        ):
            logits = F.leaky_relu_(
                target_score.index_select(0, targets) + source_score.index_select(0, sources),
                NEGATIVE_SLOPE,
            )
            weights = (logits - max_logit.index_select(0, targets)).exp_() * graph.values
            row_sums = torch.zeros_like(target_score).index_add(0, targets, weights)
            attention = graph.with_values(apply_dropout(weights, self.dropout, self.training))
            head_outputs.append(attention @ values / row_sums[:, None])
        return torch.cat(head_outputs, dim=1) + self.bias


class Gat(TwoLayerMethod):
    """An attention layer with `heads` heads of width `nhid1`, then one with a single head."""

    title = "GAT"
    options = TwoLayerMethod.options | {
        "heads": Whole(8, "number of attention heads in the first layer", maximum=256)
    }
    space = TwoLayerMethod.space | {"nhid1": [8, 16]}
    activation = nn.ELU

    @classmethod
    def estimate_memory(cls, problem: Problem) -> float:
        """Return, for each head, the estimate for a GCN on `problem` plus the per-edge values."""
        return problem.settings.heads * (
            super().estimate_memory(problem) + 6 * problem.topology.nnz
        )

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        settings = self.settings
        self.graph = problem.prepared(
            problem.topology.maximum(sp.eye_array(problem.node_count, format="csr"))
        )
        self.first = AttentionLayer(
            problem.features.shape[1], settings.nhid1, settings.heads, settings.dropout
        )
        self.second = AttentionLayer(
            settings.heads * settings.nhid1, problem.outputs, 1, settings.dropout
        )
