"""The graph convolution of Kipf and Welling (ICLR 2017).

Every command runs this file, so edits to it change the trained model.
"""

import math

import torch
from torch import Tensor, nn

from amgcn.kernels.shortcuts import fast


class GraphConvolution(nn.Module):
    """Graph convolution P X W + b, for node features X and a normalised adjacency matrix P.

    Parameters
    ----------
    in_features, out_features : int
        Number of input and of output columns.
    bias : bool, default=True
        Whether to add the bias b.
    init : {"uniform", "kaiming"}, default="uniform"
        "uniform" draws W and b from ±1/√out_features, as the authors' code does.
        "kaiming" draws W from the Kaiming uniform distribution and sets b to zero.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, init: str = "uniform"
    ) -> None:
        super().__init__()
        if init not in ("uniform", "kaiming"):
            raise ValueError(f"init must be uniform or kaiming, got {init!r}")
        self.in_features = in_features
        self.out_features = out_features
        self.init = init
        self.weight = nn.Parameter(torch.empty(in_features, out_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    @fast  # Dispatches the torch calls in the body to faster kernels, with the same results.
    def forward(self, input: Tensor, adj: Tensor) -> Tensor:
        """Compute P X W + b.

        Parameters
        ----------
        input : Tensor of shape (n_nodes, in_features)
            Node features X: a dense, COO or CSR tensor, or the result of `prepare`.
        adj : Tensor of shape (n_nodes, n_nodes)
            Normalised adjacency matrix P, in any of the same formats.

        Returns
        -------
        Tensor of shape (n_nodes, out_features)
        """
        support = torch.mm(input, self.weight)
        output = torch.spmm(adj, support)
        return output if self.bias is None else output + self.bias

    def reset_parameters(self) -> None:
        """Initialise `weight` and `bias` according to `init`."""
        if self.init == "kaiming":
            bound = math.sqrt(6 / self.in_features)
        else:
            bound = 1 / math.sqrt(self.out_features)
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            if self.init == "kaiming":
                nn.init.zeros_(self.bias)
            else:
                nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        """Return the layer's sizes, for `repr`."""
        return f"{self.in_features} -> {self.out_features}"
