"""LINE (Tang et al., WWW 2015): first- and second-order proximity, by sampling edges."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.methods.baselines.embedding import (
    NEGATIVES_PER_PAIR,
    EmbeddingMethod,
    build_noise_sampler,
    initialize_vectors,
    update_vectors,
)
from amgcn.settings.keys import WIDTH_KEYS
from amgcn.settings.kinds import Whole

INITIAL_LR = 0.025  # decays linearly to 0
MAX_BATCH_SIZE = 512  # edges


class Line(EmbeddingMethod):
    """First- and second-order LINE embeddings, each with half of the `nhid1` columns."""

    title = "LINE"
    options = WIDTH_KEYS | {"samples": Whole(1000, "number of sampled edges per node")}

    def embed_graph(self, graph: sp.csr_array, rng: np.random.Generator) -> NDArray:
        """Train each order on `samples` sampled edges per node of `graph`."""
        width = self.settings.nhid1
        first_order = self._embed_order(graph, width // 2, rng, second_order=False)
        second_order = self._embed_order(graph, width - width // 2, rng, second_order=True)
        return torch.cat([F.normalize(first_order), F.normalize(second_order)], dim=1).numpy()

    def _embed_order(
        self, graph: sp.csr_array, width: int, rng: np.random.Generator, second_order: bool
    ) -> Tensor:
        from scipy.stats.sampling import DiscreteAliasUrn  # Slow to import.

        edges = graph.tocoo()
        sample_edges = DiscreteAliasUrn(edges.data, random_state=rng).rvs
        sample_noise = build_noise_sampler(graph, rng)
        vertex = initialize_vectors(graph.shape[0], width, rng)
        context = torch.zeros_like(vertex) if second_order else vertex
        positive = torch.eye(1, 1 + NEGATIVES_PER_PAIR)  # The true neighbour is the first target.
        negative = 1 - positive
        # Updates within a batch add up, so even the largest hub must occur only a few times.
        degrees = graph.sum(axis=1, dtype=np.float64)
        batch_size = int(np.clip(8 * degrees.sum() / degrees.max(), 1, MAX_BATCH_SIZE))
        step_count = max(1, self.settings.samples * graph.shape[0] // batch_size)
        for step in range(step_count):
            edge_indices = sample_edges(batch_size)
            noise = sample_noise((batch_size, NEGATIVES_PER_PAIR))
            sources = torch.from_numpy(edges.row[edge_indices, None]).long()
            targets = torch.from_numpy(np.column_stack([edges.col[edge_indices], noise])).long()
            lr = INITIAL_LR * (1 - step / step_count)
            update_vectors(vertex, context, sources, targets, positive, negative, lr)
        return vertex
