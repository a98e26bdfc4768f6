"""The edited model that the benchmarks time: AM-GCN with a residual connection in each GCN."""

from typing import Any, override

import torch.nn.functional as F
from torch import Tensor

from amgcn.models import GCN, SFGCN


class ResidualGCN(GCN):
    """A two-layer GCN that adds the leading columns of its hidden layer to its output."""

    @override
    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        hidden = F.dropout(F.relu(self.gc1(x, adj)), self.dropout, self.training)
        output = self.gc2(hidden, adj)
        return output + hidden[:, : output.shape[1]]


class Residual(SFGCN):
    """AM-GCN with a `ResidualGCN` in every channel."""

    def __init__(
        self, nfeat: int, nclass: int, nhid1: int, nhid2: int, n: int, dropout: float, **kwargs: Any
    ) -> None:
        super().__init__(nfeat, nclass, nhid1, nhid2, n, dropout, **kwargs)
        self.SGCN1, self.SGCN2, self.CGCN = (
            ResidualGCN(nfeat, nhid1, nhid2, dropout) for _ in range(3)
        )
