"""AM-GCN (Wang et al., KDD 2020), with the names of the authors' code.

Each graph has a specific GCN, one common GCN runs on all graphs, and per-node attention fuses
these channels. The paper has two graphs: the topology graph and the kNN graph of the features.

Every command runs this file, so edits to it change the trained model.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amgcn.kernels.shortcuts import fast
from amgcn.layers import GraphConvolution
from amgcn.utils import common_loss, loss_dependence, similarity_gap


class GCN(nn.Module):
    """Two-layer graph convolutional network: Z = P dropout(ReLU(P X W₁ + b₁)) W₂ + b₂.

    Parameters
    ----------
    nfeat, nhid, out : int
        Number of input, hidden and output columns.
    dropout : float
        Dropout probability of the hidden layer.
    last_relu : bool, default=False
        Whether to apply ReLU to Z.
    init : {"uniform", "kaiming"}, default="uniform"
        Initialisation of both layers; see `GraphConvolution`.
    """

    def __init__(
        self,
        nfeat: int,
        nhid: int,
        out: int,
        dropout: float,
        *,
        last_relu: bool = False,
        init: str = "uniform",
    ) -> None:
        super().__init__()
        self.gc1 = GraphConvolution(nfeat, nhid, init=init)
        self.gc2 = GraphConvolution(nhid, out, init=init)
        self.dropout = dropout
        self.last_relu = last_relu

    @fast
    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        """Return Z, of shape (n_nodes, out), for features `x` and the normalised graph `adj`."""
        hidden = F.relu(self.gc1(x, adj))
        hidden = F.dropout(hidden, self.dropout, self.training)
        output = self.gc2(hidden, adj)
        return F.relu(output) if self.last_relu else output


class Attention(nn.Module):
    """Per-node attention over channels: α = softmax(qᵀ tanh(W z + b)).

    Parameters
    ----------
    in_size : int
        Width of each channel's embedding z.
    hidden_size : int, default=16
        Length of the query vector q.
    """

    def __init__(self, in_size: int, hidden_size: int = 16) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.Linear(in_size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 1, bias=False)
        )

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Fuse the channels' embeddings.

        Parameters
        ----------
        z : Tensor of shape (n_nodes, n_channels, in_size)

        Returns
        -------
        embedding : Tensor of shape (n_nodes, in_size)
            The weighted sum Σ α z.
        weights : Tensor of shape (n_nodes, n_channels, 1)
            The attention weights α.
        """
        weights = torch.softmax(self.project(z), dim=1)
        return (weights * z).sum(dim=1), weights


class SFGCN(nn.Module):
    """AM-GCN, the adaptive multi-channel graph convolutional network.

    A keyword added to this constructor becomes an ini key if its default is a number, a Boolean
    or a string.

    Parameters
    ----------
    nfeat : int
        Number of input features.
    nclass : int
        Number of classes. With 0, the model has no classifier.
    nhid1, nhid2 : int
        Width of the first and of the second layer of each GCN.
    n : int
        Number of nodes. Unused, as in the authors' code.
    dropout : float
        Dropout probability after the first layer.
    graphs : int, default=2
        Number of graphs that `forward` takes. Each has a specific GCN.
    shared_attention : bool, default=True
        Whether all channels share the W and b of the attention.
    last_relu : bool, default=False
        Whether to apply ReLU after the second layer.
    init : {"uniform", "kaiming"}, default="uniform"
        Initialisation of the graph convolutions; see `GraphConvolution`.
    disabled_channels : collection of int, default=()
        The channels that `forward` skips: i is the specific channel of graph i, counted from 0,
        and `graphs` is the common channel. The ini key `channels` sets this.
    """

    disabled_channels: frozenset[int] = frozenset()

    def __init__(
        self,
        nfeat: int,
        nclass: int,
        nhid1: int,
        nhid2: int,
        n: int,
        dropout: float,
        *,
        graphs: int = 2,
        shared_attention: bool = True,
        last_relu: bool = False,
        init: str = "uniform",
        disabled_channels: Collection[int] = (),
    ) -> None:
        super().__init__()
        self.disabled_channels = frozenset(disabled_channels)
        if not self.disabled_channels < set(range(graphs + 1)):
            raise ValueError(
                f"disabled_channels must be a proper subset of 0..{graphs}, got {disabled_channels}"
            )

        def build_gcn() -> GCN:
            return GCN(nfeat, nhid1, nhid2, dropout, last_relu=last_relu, init=init)

        # The order of construction is the authors', so that a seed gives their initial weights.
        self.SGCN1 = build_gcn()  # specific to the topology graph
        self.SGCN2 = build_gcn()  # specific to the feature graph
        for number in range(3, graphs + 1):
            self.add_module(f"SGCN{number}", build_gcn())
        self.CGCN = build_gcn()  # common to all graphs
        # `a` is unused, but it advances the random generator and is in the authors' state dicts.
        self.a = nn.Parameter(nn.init.xavier_uniform_(torch.empty(nhid2, 1), gain=1.414))
        if shared_attention:
            self.attention = Attention(nhid2)
        else:
            self.attention = ChannelAttention(nhid2, graphs - len(self.disabled_channels))
        if nclass:
            self.MLP = nn.Sequential(nn.Linear(nhid2, nclass), nn.LogSoftmax(dim=1))
        else:
            self.MLP = nn.Sequential()

    @fast
    def forward(self, x: Tensor, sadj: Tensor, fadj: Tensor, *extra_adjs: Tensor) -> Any:
        """Classify every node.

        Parameters
        ----------
        x : Tensor of shape (n_nodes, nfeat)
            Node features.
        sadj, fadj : Tensor of shape (n_nodes, n_nodes)
            Normalised adjacency matrices of the topology graph and of the feature graph.
        *extra_adjs : Tensor of shape (n_nodes, n_nodes)
            Further graphs, if `graphs` > 2. Each adds a common embedding after `com2` and a
            specific embedding after `emb2`.

        Returns
        -------
        output : Tensor of shape (n_nodes, nclass)
            Log-probabilities.
        att : Tensor of shape (n_nodes, n_enabled_channels, 1)
            Attention weights of each specific channel, then of the common channel.
        emb1, com1, com2, emb2 : Tensor of shape (n_nodes, nhid2), or None for a disabled channel
            Specific (emb) and common (com) embeddings of the topology (1) and feature (2) graphs.
        emb : Tensor of shape (n_nodes, nhid2)
            The fused embedding.
        """
        adjs = sadj, fadj, *extra_adjs

        def run_channel(channel: int, gcn: GCN, adj: Tensor) -> Any:
            return None if channel in self.disabled_channels else gcn(x, adj)

        emb1 = run_channel(0, self.SGCN1, sadj)
        common = [run_channel(len(adjs), self.CGCN, adj) for adj in adjs]
        emb2 = run_channel(1, self.SGCN2, fadj)
        extra_embs = [
            run_channel(i, getattr(self, f"SGCN{i + 1}"), adjs[i]) for i in range(2, len(adjs))
        ]
        channels = [z for z in (emb1, emb2, *extra_embs) if z is not None]
        if common[0] is not None:
            channels.append(average_tensors(common))
        emb, att = self.attention(torch.stack(channels, dim=1))
        return self.MLP(emb), att, emb1, *common, emb2, *extra_embs, emb

    def objective(self, outputs: Any, nll: Callable[[Tensor], Tensor], settings: Any) -> Tensor:
        """Compute the training loss: NLL + theta · consistency + beta · disparity.

        Parameters
        ----------
        outputs : tuple of Tensor
            The result of `forward`. `Outputs` adds named values to it.
        nll : callable
            Maps the log-probabilities `outputs[0]` to the task's loss on the training nodes.
        settings : namespace
            Every ini key, as an attribute.

        Returns
        -------
        Tensor of shape ()
        """
        specific, common = Channels.from_outputs(outputs)
        loss = nll(outputs[0])
        if common[0] is None:  # Both constraints require the common channel.
            return loss
        if settings.theta:
            consistency_loss = similarity_gap if settings.loss_scaling == "paper" else common_loss
            consistencies = [consistency_loss(*pair) for pair in combinations(common, 2)]
            loss = loss + settings.theta * average_tensors(consistencies)
        pairs = [pair for pair in zip(specific, common, strict=True) if pair[0] is not None]
        if settings.beta and pairs:
            disparities = [loss_dependence(*pair) for pair in pairs]
            loss = loss + settings.beta * average_tensors(disparities)
        return loss

    def unsupervised_loss(self, outputs: Any, context: Tensor, settings: Any) -> Tensor:
        """Compute the loss that replaces the NLL in `objective` for `--task clustering`.

        The embedding of a node must predict its context, and so discard what distinguishes the node
        from its surroundings. The clusters are then found in that embedding.

        Parameters
        ----------
        outputs : tuple of Tensor
            The result of `forward`. To reconstruct features or edges, add them with `Outputs`.
        context : Tensor of shape (n_nodes, at most nhid2)
            The principal components of the features, averaged over each node's surroundings in all
            graphs. The mean squared length of a row is 1.
        settings : namespace
            Every ini key, as an attribute.

        Returns
        -------
        Tensor of shape ()
        """
        emb = outputs[-1]
        target = F.pad(context, (0, emb.shape[1] - context.shape[1]))
        return (emb - target).square().sum(dim=1).mean()


def average_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return the element-wise mean of `tensors`, which have one shape."""
    return sum(tensors[1:], start=tensors[0]) / len(tensors)


class Outputs(tuple):
    """The tuple that `SFGCN.forward` returns, with further named outputs as attributes.

    If `forward` returns `Outputs(outputs, reconstruction=z)`, `objective` can read
    `outputs.reconstruction`. Indexing and unpacking see only the positional outputs.

    Parameters
    ----------
    outputs : iterable of Tensor
        The positional outputs. If it is an `Outputs`, its named outputs are kept.
    **named : object
        Further outputs. In a mini-batch, those with one row per node keep the batch's rows.
    """

    def __new__(cls, outputs: Iterable[Any], /, **named: Any) -> Self:
        """Create the tuple of `outputs`, and set its attributes."""
        result = super().__new__(cls, outputs)
        vars(result).update(getattr(outputs, "__dict__", {}), **named)
        return result


class Channels(NamedTuple):
    """The embeddings before attention, one per graph in each list. A disabled channel's are None.

    Attributes
    ----------
    specific : list of Tensor of shape (n_nodes, nhid2)
        Output of each graph's specific GCN.
    common : list of Tensor of shape (n_nodes, nhid2)
        Output of the common GCN on each graph.
    """

    specific: list[Tensor]
    common: list[Tensor]

    @classmethod
    def from_outputs(cls, outputs: Sequence[Tensor]) -> Channels:
        """Extract the channels from `outputs`, the result of `SFGCN.forward`."""
        _output, _att, emb1, *embeddings, _emb = outputs
        graph_count = len(embeddings) // 2 + 1
        return cls(specific=[emb1, *embeddings[graph_count:]], common=embeddings[:graph_count])


class Encoder(SFGCN):
    """AM-GCN without its classifier, for use inside another model.

    Parameters
    ----------
    nfeat, nhid1, nhid2, dropout
        As in `SFGCN`.
    **options
        Keyword arguments of `SFGCN`.
    """

    def __init__(self, nfeat: int, nhid1: int, nhid2: int, dropout: float, **options: Any) -> None:
        super().__init__(nfeat, nclass=0, nhid1=nhid1, nhid2=nhid2, n=0, dropout=dropout, **options)

    def forward(self, x: Tensor, *graphs: Tensor) -> tuple[Tensor, Tensor, Channels]:
        """Embed every node.

        Parameters
        ----------
        x : Tensor of shape (n_nodes, nfeat)
            Node features.
        *graphs : Tensor of shape (n_nodes, n_nodes)
            Normalised adjacency matrices, at least two.

        Returns
        -------
        emb : Tensor of shape (n_nodes, nhid2)
            The fused embedding.
        att : Tensor of shape (n_nodes, n_enabled_channels, 1)
            Attention weights.
        channels : Channels
            The specific and common embeddings, which the constraints compare.
        """
        outputs = super().forward(x, *graphs)
        return outputs[-1], outputs[1], Channels.from_outputs(outputs)


class ChannelAttention(Attention):
    """Attention with a separate W and b for each channel, as in the paper's first version.

    Parameters
    ----------
    in_size, hidden_size : int
        As in `Attention`.
    graphs : int
        Number of graphs. There are `graphs` + 1 channels.
    """

    def __init__(self, in_size: int, graphs: int, hidden_size: int = 16) -> None:
        super().__init__(in_size, hidden_size)
        # The first channel uses the linear layer of `project`.
        self.others = nn.ModuleList(nn.Linear(in_size, hidden_size) for _ in range(graphs))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Fuse the channels' embeddings `z`; see `Attention.forward`."""
        first_linear, tanh, query = self.project
        hidden = [linear(z[:, i]) for i, linear in enumerate([first_linear, *self.others])]
        weights = torch.softmax(query(tanh(torch.stack(hidden, dim=1))), dim=1)
        return (weights * z).sum(dim=1), weights


class LinkDecoder(nn.Module):
    """The decoder of `--task link-prediction`: a weighted cosine, plus each node's popularity.

    It scores pairs of embeddings, the last output of `SFGCN.forward`. It starts as the cosine,
    which already measures the overlap of two neighbourhoods, so few links suffice to train it.
    A subclass of `SFGCN` selects another decoder with the class attribute `link_decoder`.

    Parameters
    ----------
    in_size : int
        Width of an embedding.
    directed : bool
        Whether (u, v) and (v, u) are different pairs of one node type.
    """

    def __init__(self, in_size: int, directed: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(in_size))
        self.source_bias = nn.Linear(in_size, 1)
        self.target_bias = nn.Linear(in_size, 1) if directed else self.source_bias
        self.mixing = nn.Parameter(torch.eye(in_size)) if directed else None

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Score pairs of nodes.

        Parameters
        ----------
        source, target : Tensor of shape (n_pairs, in_size)
            The embeddings of both ends. If the code also broadcasts the shapes
            (n_sources, 1, in_size) and (1, n_targets, in_size), training and search are faster.

        Returns
        -------
        Tensor of shape (n_pairs,)
            Logits.
        """
        u = 8 * self.weight * F.normalize(source, dim=-1)
        v = F.normalize(target, dim=-1)
        if self.mixing is not None:
            u = u @ self.mixing
        similarity = torch.einsum("...i,...i->...", u, v)
        return similarity + self.source_bias(source)[..., 0] + self.target_bias(target)[..., 0]

    def compute_loss(self, links: Tensor, non_links: Tensor) -> Tensor:
        """Compute the loss that replaces the NLL in `SFGCN.objective`: a balanced cross-entropy.

        Parameters
        ----------
        links : Tensor of shape (n_links,)
            The logits of training links, which are absent from the graph in this step.
        non_links : Tensor of shape (n_non_links,)
            The logits of uniformly sampled other pairs.
        """
        return F.softplus(-links).mean() + F.softplus(non_links).mean()
