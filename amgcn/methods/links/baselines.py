"""The baselines of link prediction: Adamic-Adar, feature similarity and a GCN autoencoder."""

from functools import partial
from typing import Any, cast, override

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.data.tfidf import normalise_rows
from amgcn.kernels.dropout import apply_dropout
from amgcn.kernels.sampling import FanoutLimit
from amgcn.methods.base import ALL_ROWS, Output, Rows, Target
from amgcn.methods.baselines.gcn import Gcn, GcnLayer
from amgcn.methods.links.base import LinkMethod
from amgcn.methods.links.decoding import LinkBatch, PairScorer
from amgcn.methods.links.embedding import EmbeddingMethod
from amgcn.methods.links.matrices import (
    compute_similarities,
    count_three_step_walks,
    get_entries,
    multiply_rows,
    scale_matrix,
)
from amgcn.methods.links.problem import FEATURE_SIMILARITY, LinkProblem, add_graphs
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError
from amgcn.settings.keys import (
    BATCH_KEYS,
    HIDDEN_LAYER_KEYS,
    NORMALIZATION_KEYS,
    OPTIMISER_KEYS,
)
from amgcn.settings.kinds import Whole


class AdamicAdar(LinkMethod):
    """The sum of 1 / log(degree) over the common neighbours (Adamic and Adar, 2003).

    Nodes of two types have no common neighbour, so the sum is then over the paths of length 3, and
    each path's weight is the product of those of its two inner nodes.
    """

    title = "Adamic-Adar"

    @override
    def compute_member_scores(self, problem: LinkProblem, pairs: Index) -> NDArray:
        adjacency = problem.adjacency
        weights = 1 / np.log(problem.degrees.clip(min=2))
        weighted = problem.get_or_compute(
            "adamic-adar", partial(scale_matrix, adjacency, None, weights)
        )
        if problem.space.is_bipartite:
            scores = count_three_step_walks(weighted, adjacency, pairs)
        else:
            scores = multiply_rows(weighted, adjacency, pairs)
        return np.log(scores + 0.01)[:, None]


class FeatureSimilarity(LinkMethod):
    """The cosine of the two nodes' features, plus their entry in each similarity matrix.

    Nodes of two types cannot be compared. Each one's nearest nodes then vote, weighted by their
    similarity, on whether it links to the other.
    """

    title = "Feature similarity"

    def __init__(self, problem: LinkProblem) -> None:
        super().__init__(problem)
        if not problem.nodes.similarities:
            raise InputError(
                "the model similarity requires node features or a similarity matrix",
                parameter="model",
                value="similarity",
            )

    @override
    def compute_member_scores(self, problem: LinkProblem, pairs: Index) -> NDArray:
        nodes = problem.nodes
        if problem.space.is_bipartite:
            votes = normalise_rows(add_graphs(nodes.similarities.values(), problem.node_count), 1)
            scores = multiply_rows(votes, problem.adjacency, pairs)
            scores += multiply_rows(problem.adjacency, votes, pairs)
            return np.log(scores + 0.01)[:, None]
        scores = np.zeros(len(pairs), np.float32)
        for block in nodes.blocks:
            if block.rows == problem.space.sources:
                columns = block.select_entries(nodes.features)
                scores += compute_similarities(columns, pairs - block.rows.start)
        for name, graph in nodes.similarities.items():
            if name != FEATURE_SIMILARITY:
                scores += np.maximum(get_entries(graph, pairs), get_entries(graph, pairs[:, ::-1]))
        return scores[:, None]


class InnerProduct(nn.Module):
    """The decoder of a graph autoencoder, with a bias."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))

    @override
    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return torch.einsum("...i,...i->...", source, target) + self.bias


class GcnEncoder(Gcn):
    """The two-layer GCN of a graph autoencoder, on the sum of the links and the context."""

    def __init__(self, problem: LinkProblem) -> None:
        super().__init__(problem)
        self.second = GcnLayer(self.settings.nhid1, self.settings.nhid2)
        self.scorer = PairScorer(InnerProduct(), self.settings.nhid2, problem.space.is_symmetric)

    @override
    def forward(self, shared: Any, rows: Rows) -> Output:
        features, graph = shared or (self.problem.x, self.graph)
        hidden = F.relu(self.first(features, graph, ALL_ROWS))
        hidden = apply_dropout(hidden, self.settings.dropout, self.training)
        embedding = self.second(hidden, graph, rows)
        return Output(embedding[:, :0], embedding)

    @override
    def loss(self, shared: Any, target: Target) -> tuple[Tensor, Tensor]:
        embedding = self(shared, target.rows).embedding
        links, non_links = self.scorer.score_batch(embedding, cast(LinkBatch, target.labels))
        return F.softplus(-links).mean() + F.softplus(non_links).mean(), embedding

    @override
    def compute_batch_loss(
        self, nodes: Index, fanout: FanoutLimit, target: Target
    ) -> tuple[Tensor, Tensor]:
        rows = Rows.select_first(nodes, self.problem)
        return self.loss(self.sample_inputs(nodes, fanout), target._replace(rows=rows))


class GraphAutoencoder(EmbeddingMethod):
    """A graph autoencoder (Kipf and Welling, 2016), trained on hidden links as AM-GCN is."""

    title = "GCN autoencoder"
    encoder_class = GcnEncoder
    options = {
        **OPTIMISER_KEYS,
        **HIDDEN_LAYER_KEYS,
        "nhid2": Whole(64, "width of the second layer"),
        **NORMALIZATION_KEYS,
        **BATCH_KEYS,
    }
    space = {
        "lr": (1e-3, 3e-2),
        "weight_decay": (1e-6, 1e-3),
        "dropout": [0.0, 0.2, 0.5],
        "nhid1": [128, 256, 512],
        "nhid2": [32, 64, 128],
    }
