"""What DeepWalk and LINE share: a classifier on embeddings, and the updates that learn them.

Those are skip-gram with negative sampling (Mikolov et al., NeurIPS 2013).
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.methods.base import Method, Output, Rows, Target
from amgcn.methods.problem import Problem
from amgcn.runtime.arrays import digest_arrays
from amgcn.runtime.cache import get_cached_matrix
from amgcn.runtime.code_digest import collect_modules, digest_modules
from amgcn.runtime.errors import InputError

NEGATIVES_PER_PAIR = 5
EXTENSION_HOPS = 8  # the distance over which embeddings reach nodes that are later than training


class EmbeddingMethod(Method):
    """Logistic regression on fixed node embeddings, which a subclass learns in `embed_graph`."""

    transductive = True
    in_table2 = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.embedding = nn.Buffer(torch.zeros(problem.node_count, self.settings.nhid1))
        self.classifier = nn.Linear(self.settings.nhid1, problem.outputs)

    def embed_graph(self, graph: sp.csr_array, rng: np.random.Generator) -> NDArray:
        """Return embeddings of shape (n_nodes, nhid1) for the adjacency matrix `graph`."""
        raise NotImplementedError

    def start(self, target: Target) -> None:
        """Compute the embeddings, which are cached on disk by graph, settings, seed and code."""
        graph = self.problem.topology
        if not graph.nnz:
            raise InputError(
                f"{self.settings.name} learns only from edges, but the data has 0 edges",
                parameter="model",
                value=self.settings.name,
            )
        if self.problem.times is not None:  # all of these nodes precede the test nodes
            graph = graph.maximum(graph.T).tocsr()
        seed = torch.initial_seed()
        option_values = [self.settings.values[name] for name in self.options]
        code_digest = digest_modules(collect_modules(self.list_modules()))
        key = repr((self.settings.name, digest_arrays(graph), option_values, seed, code_digest))
        vectors = get_cached_matrix(
            key, lambda: self.embed_graph(graph, np.random.default_rng(seed))
        )
        self.embedding.copy_(F.normalize(torch.tensor(vectors)))

    def restore(self, weights: dict[str, Tensor]) -> None:
        """Load `weights`. With times, a later node takes its earlier neighbours' embeddings."""
        problem = self.problem
        if problem.times is not None and problem.training_rows is not None:
            rows = torch.as_tensor(problem.training_rows, device=problem.device)
            is_later = rows[:, None] < 0
            embedding = weights["embedding"].to(problem.device)[rows] * ~is_later
            graph = problem.prepared(problem.topology)
            for _ in range(EXTENSION_HOPS):
                embedding = torch.where(is_later, F.normalize(graph @ embedding), embedding)
            weights = {**weights, "embedding": embedding}
        super().restore(weights)

    def forward(self, shared: None, rows: Rows) -> Output:
        """Classify the embeddings of `rows`."""
        embedding = rows.take(self.embedding)
        return Output(self.classifier(embedding).log_softmax(dim=1), embedding)


def initialize_vectors(node_count: int, width: int, rng: np.random.Generator) -> Tensor:
    """Return vectors of shape (node_count, width), uniform in ±0.5 / width as in word2vec."""
    values = rng.random((node_count, width), dtype=np.float32)
    return torch.from_numpy((values - 0.5) / max(width, 1))


def build_noise_sampler(
    graph: sp.csr_array, rng: np.random.Generator
) -> Callable[[tuple[int, int]], NDArray]:
    """Return a function from a shape to nodes of `graph`, sampled in proportion to degree^0.75."""
    from scipy.stats.sampling import DiscreteAliasUrn  # Slow to import.

    return DiscreteAliasUrn(graph.sum(axis=1, dtype=np.float64) ** 0.75, random_state=rng).rvs


def update_vectors(
    vertex: Tensor,
    context: Tensor,
    sources: Tensor,
    targets: Tensor,
    positive: Tensor,
    negative: Tensor,
    lr: float,
    average: bool = False,
) -> None:
    """Take a gradient ascent step on Σᵢⱼ posᵢⱼ log σ(uᵢ·cⱼ) + negᵢⱼ log σ(−uᵢ·cⱼ), in place.

    Parameters
    ----------
    vertex, context : Tensor of shape (n_nodes, width)
        The vectors u and c. They may be the same tensor.
    sources : Tensor of shape (batch_size, n_sources)
        The nodes i.
    targets : Tensor of shape (batch_size, n_targets)
        The nodes j. The sum is over the pairs within each row of the batch.
    positive, negative : Tensor of shape (n_sources, n_targets)
        The weights pos and neg of those pairs.
    lr : float
        Learning rate.
    average : bool, default=False
        Whether a node that occurs several times takes the mean of its gradients, not their sum.
    """
    u = F.embedding(sources, vertex)
    c = F.embedding(targets, context)
    errors = lr * (positive - (positive + negative) * (u @ c.mT).sigmoid_())
    updates = (vertex, sources, errors @ c), (context, targets, errors.mT @ u)
    for vectors, nodes, gradients in updates:
        if average:
            _, inverse, counts = nodes.unique(return_inverse=True, return_counts=True)
            gradients /= counts[inverse, None]
        vectors.index_add_(0, nodes.flatten(), gradients.flatten(0, 1))
