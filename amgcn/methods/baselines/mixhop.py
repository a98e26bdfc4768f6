"""MixHop (Abu-El-Haija et al., ICML 2019)."""

import torch
from torch import Tensor, nn

from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.base import Rows, make_glorot_parameter
from amgcn.methods.baselines.two_layers import TwoLayerMethod, project_stacked
from amgcn.methods.problem import Problem
from amgcn.settings.keys import NORMALIZATION_KEYS
from amgcn.settings.kinds import Whole


class MixHopLayer(nn.Module):
    """The concatenation [X W₀ | P X W₁ | ... | Pʰ X Wₕ] + b, for h = `hops`."""

    def __init__(self, in_features: int, out_features: int, hops: int) -> None:
        super().__init__()
        self.weight = make_glorot_parameter(hops + 1, in_features, out_features)
        self.bias = nn.Parameter(torch.zeros((hops + 1) * out_features))

    def forward(self, x: Operand, graph: SparseMatrix, rows: Rows) -> Tensor:
        """Return `rows` of the output, for the propagation matrix P = `graph`."""
        self_term, *terms = project_stacked(x, self.weight)
        for hop in range(1, len(terms)):
            terms[hop:] = [graph @ term for term in terms[hop:]]
        # The last multiplication by P is shared by all terms, and needs only the selected rows.
        propagated = rows.slice_matrix(graph) @ torch.cat(terms, dim=1)
        return torch.cat([rows.take(self_term), propagated], dim=1) + self.bias


class MixHop(TwoLayerMethod):
    """Two MixHop layers. The second outputs logits for each power of P."""

    title = "MixHop"
    options = {
        **TwoLayerMethod.options,
        "hops": Whole(2, "highest power of the propagation matrix", maximum=64),
        **NORMALIZATION_KEYS,
    }
    space = TwoLayerMethod.space | {"nhid1": [20, 32]}

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        hops = self.settings.hops
        self.graph = problem.prepare_propagation(problem.topology)
        self.first = MixHopLayer(problem.features.shape[1], self.settings.nhid1, hops)
        self.second = MixHopLayer((hops + 1) * self.settings.nhid1, problem.outputs, hops)
        self.mixture = nn.Parameter(torch.zeros(hops + 1, 1))

    def compute_logits(self, output: Tensor) -> Tensor:
        """Average the powers' logits in `output`, with learned softmax weights."""
        return (output.unflatten(1, (len(self.mixture), -1)) * self.mixture.softmax(0)).sum(dim=1)
