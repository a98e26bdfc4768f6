"""The architecture of the neural baselines: dropout, layer, activation, dropout, layer."""

from typing import Any

import torch
from torch import Tensor, nn

from amgcn.kernels.dropout import apply_dropout, drop_entries
from amgcn.kernels.products import mm
from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.base import ALL_ROWS, Method, Output, Rows
from amgcn.settings.keys import HIDDEN_LAYER_KEYS
from amgcn.settings.kinds import Proportion


class TwoLayerMethod(Method):
    """Base class of the two-layer networks. A subclass sets the attributes below.

    Attributes
    ----------
    graph : SparseMatrix of shape (n_nodes, n_nodes) or None
        The matrix that both layers receive.
    first, second : nn.Module
        The layers. `layer(x, graph, rows)` maps `x` of shape (n_nodes, in_features) to the
        selected `rows` of the output.
    """

    in_table2 = True
    options = HIDDEN_LAYER_KEYS | {
        "input_dropout": Proportion(
            "same", "dropout probability of the features; `same` is `dropout`"
        )
    }
    space = Method.space | {
        "dropout": [0.2, 0.5, 0.7],
        "features": ["rows", "raw"],
        "nhid1": [16, 32, 64],
    }
    activation: type[nn.Module] = nn.ReLU
    graph: SparseMatrix | None
    first: nn.Module
    second: nn.Module

    def forward(self, shared: Any, rows: Rows) -> Output:
        """Run both layers on the batch `shared` from `sample_inputs`, or else on the full graph."""
        x, *graphs = shared or (self.problem.x, self.graph)
        graph = graphs[0] if graphs else None
        dropout = self.settings.dropout
        input_dropout = self.settings.input_dropout
        x = drop_entries(x, dropout if input_dropout == "same" else input_dropout, self.training)
        hidden = self.activation()(self.first(x, graph, ALL_ROWS))
        output = self.second(apply_dropout(hidden, dropout, self.training), graph, rows)
        return Output(self.compute_logits(output).log_softmax(dim=1), rows.take(hidden))

    def compute_logits(self, output: Tensor) -> Tensor:
        """Map the second layer's `output` to logits of shape (n_rows, n_outputs)."""
        return output


def project_stacked(x: Operand, weights: Tensor) -> tuple[Tensor, ...]:
    """Return X W for each W in `weights`, of shape (count, in, out), using one product."""
    return mm(x, torch.cat(weights.unbind(), dim=1)).chunk(len(weights), dim=1)
