"""The application of a decoder, which may be a user's, to lists and to blocks of pairs."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amgcn.runtime.errors import InputError


class LinkBatch(NamedTuple):
    """The pairs of one training step, as rows of the embedding.

    Attributes
    ----------
    links : Tensor of shape (n_links, 2)
    sources : Tensor of shape (n_sources,)
    targets : Tensor of shape (n_targets,)
    is_negative : bool Tensor of shape (n_sources, n_targets)
        Which pairs of `sources` and `targets` are non-links.
    """

    links: Tensor
    sources: Tensor
    targets: Tensor
    is_negative: Tensor


class PairScorer(nn.Module):
    """Scores pairs of embeddings of width `in_size` with `decoder`."""

    def __init__(self, decoder: nn.Module, in_size: int, is_symmetric: bool) -> None:
        super().__init__()
        self.decoder = decoder
        self.in_size = in_size
        self.is_symmetric = is_symmetric

    @cached_property
    @torch.no_grad()
    def _traits(self) -> tuple[bool, bool]:
        """Whether the decoder broadcasts its arguments, and whether it is commutative."""
        device = next(self.parameters(), torch.empty(0)).device
        generator = torch.Generator().manual_seed(0)
        sources, targets = torch.randn(2, 3, self.in_size, generator=generator).to(device)
        pairs = sources.repeat_interleave(3, dim=0), targets.repeat(3, 1)
        was_training = self.decoder.training
        expected = self.decoder.eval()(*pairs)
        if not isinstance(expected, Tensor) or expected.shape != (9,):
            raise InputError(
                f"{type(self.decoder).__name__}.forward must return a tensor of shape (n_pairs,), "
                f"got {tuple(getattr(expected, 'shape', ()))} for 9 pairs"
            )
        try:
            block = self.decoder(sources[:, None], targets[None])
            broadcasts = block.shape == (3, 3) and (block.flatten() - expected).abs().max() < 1e-3
        except RuntimeError, ValueError, IndexError:
            broadcasts = False
        is_commutative = (self.decoder(*pairs[::-1]) - expected).abs().max() < 1e-4
        self.decoder.train(was_training)
        return bool(broadcasts), bool(is_commutative)

    @property
    def broadcasts(self) -> bool:
        """Whether `score_block` is much cheaper than scoring its pairs as a list."""
        return self._traits[0]

    def score_pairs(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the logits of pairs of embeddings; for undirected links, the same both ways."""
        is_commutative = self._traits[1]
        logits = self.decoder(sources, targets)
        if self.is_symmetric and not is_commutative:
            return (logits + self.decoder(targets, sources)) / 2
        return logits

    def score_block(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the logits of every source with every target, in shape (n_sources, n_targets)."""
        if self.broadcasts:
            return self.score_pairs(sources[:, None], targets[None])
        logits = self.score_pairs(
            sources.repeat_interleave(len(targets), dim=0), targets.repeat(len(sources), 1)
        )
        return logits.view(len(sources), len(targets))

    def score_batch(self, embedding: Tensor, batch: LinkBatch) -> tuple[Tensor, Tensor]:
        """Return the logits of the links and of the non-links of `batch`."""
        links = self.score_pairs(*(embedding.index_select(0, ends) for ends in batch.links.T))
        block = self.score_block(
            embedding.index_select(0, batch.sources), embedding.index_select(0, batch.targets)
        )
        return links, block.masked_select(batch.is_negative)
