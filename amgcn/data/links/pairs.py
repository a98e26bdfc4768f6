"""`PairSpace`, the node pairs that may be links, and sets of such pairs."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index


class PairSpace(NamedTuple):
    """The pairs that may be links. A node is never paired with itself.

    The nodes of all types share one index, in which each type is a range.

    Attributes
    ----------
    sources, targets : range
        The nodes at each end. The two ranges are equal or disjoint.
    is_symmetric : bool
        Whether (u, v) and (v, u) are the same pair.
    """

    sources: range
    targets: range
    is_symmetric: bool

    @property
    def is_bipartite(self) -> bool:
        """Whether the two ends have different types."""
        return self.sources != self.targets

    @property
    def is_directed(self) -> bool:
        """Whether (u, v) and (v, u) are both possible, and differ."""
        return not (self.is_bipartite or self.is_symmetric)

    @property
    def pair_count(self) -> int:
        """The number of distinct pairs."""
        count = len(self.sources) * (len(self.targets) - (not self.is_bipartite))
        return count // 2 if self.is_symmetric else count

    def encode_pairs(self, pairs: NDArray) -> Index:
        """Return an integer key for each row of `pairs`. Equal pairs have equal keys."""
        sources = pairs[:, 0].astype(np.int64)
        targets = pairs[:, 1].astype(np.int64)
        if self.is_symmetric:
            return np.minimum(sources, targets) << 32 | np.maximum(sources, targets)
        return sources << 32 | targets

    def list_pairs(self, sources: Index | None = None) -> Index:
        """Return each of `sources` with every target, or by default each distinct pair once."""
        rows = np.arange(self.sources.start, self.sources.stop) if sources is None else sources
        targets = np.arange(self.targets.start, self.targets.stop)
        pairs = np.column_stack([rows.repeat(len(targets)), np.tile(targets, len(rows))])
        if self.is_symmetric and sources is None:
            return pairs[pairs[:, 0] < pairs[:, 1]]
        return pairs[pairs[:, 0] != pairs[:, 1]]

    def sample_sources(self, count: int, rng: np.random.Generator) -> Index:
        """Return up to `count` distinct sources, sorted."""
        return _sample_range(self.sources, count, rng)

    def sample_targets(self, count: int, rng: np.random.Generator) -> Index:
        """Return up to `count` distinct targets, sorted."""
        return _sample_range(self.targets, count, rng)

    def draw_targets(self, sources: Index, rng: np.random.Generator) -> Index:
        """Return the pairs of each of `sources` with a uniform target, which may be the source."""
        targets = rng.integers(self.targets.start, self.targets.stop, len(sources))
        return np.column_stack([sources, targets])


def _sample_range(nodes: range, count: int, rng: np.random.Generator) -> Index:
    return nodes.start + np.sort(rng.choice(len(nodes), min(count, len(nodes)), replace=False))


class PairSet(NamedTuple):
    """A set of pairs of one `PairSpace`, as sorted keys."""

    space: PairSpace
    keys: Index

    @classmethod
    def from_pairs(cls, space: PairSpace, pairs: NDArray) -> Self:
        """Create the set of `pairs`, of shape (n_pairs, 2)."""
        return cls(space, np.sort(space.encode_pairs(pairs)))

    def contains_pairs(self, pairs: NDArray) -> NDArray:
        """Return a mask of the rows of `pairs` that are in the set."""
        if not len(self.keys):
            return np.zeros(len(pairs), bool)
        keys = self.space.encode_pairs(pairs)
        return self.keys.take(self.keys.searchsorted(keys), mode="clip") == keys

    def is_absent(self, pairs: NDArray) -> NDArray:
        """Return a mask of the rows of `pairs` that join two nodes and are not in the set."""
        return (pairs[:, 0] != pairs[:, 1]) & ~self.contains_pairs(pairs)
