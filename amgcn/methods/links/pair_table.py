"""`PairTable`, the features that the trees and the perceptron of `auto` read for each pair."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.methods.links import global_features
from amgcn.methods.links.global_features import GlobalFeatures
from amgcn.methods.links.local_features import WALKS, LocalFeatures
from amgcn.methods.links.problem import LinkProblem
from amgcn.runtime.arrays import Index
from amgcn.runtime.threads import map_in_threads

MAX_WALK_NODE_COUNT = 200_000


@dataclass
class PairTable:
    """A selection of pair features, which is made at training and saved.

    Attributes
    ----------
    is_global : bool
        Whether there are `GlobalFeatures` besides the `LocalFeatures`.
    uses_kernels : bool
    names : list of str
        The columns. If it is empty, the first call of `compute_rows` sets it to all features.
    """

    is_global: bool
    uses_kernels: bool
    names: list[str]

    @classmethod
    def from_problem(cls, problem: LinkProblem) -> Self:
        """Select the kinds of features that the size of `problem` allows."""
        is_global = global_features.is_affordable(problem)
        return cls(is_global, is_global and global_features.allows_kernels(problem), [])

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        return {"global": self.is_global, "kernels": self.uses_kernels, "names": self.names}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(stored["global"], stored["kernels"], stored["names"])

    def compute_rows(self, problem: LinkProblem, pairs: Index) -> NDArray:
        """Return the features of `pairs` in `problem`, in shape (n_pairs, len(names))."""
        # The models of all folds score the same array in turn, and share its columns.
        key = "pair columns", self.is_global, self.uses_kernels
        cached_pairs, columns = problem.cache.get(key, (None, {}))
        local = problem.get_or_compute("local features", partial(LocalFeatures, problem))
        oriented = local.orient_pairs(pairs)
        if cached_pairs is not pairs:
            columns = {}
            if self.is_global:
                build_features = partial(GlobalFeatures, problem, self.uses_kernels)
                features = problem.get_or_compute(("global", self.uses_kernels), build_features)
                columns = features.compute_columns(oriented)
            problem.cache[key] = pairs, columns
        if not self.names:
            # Within one type, they take half of the time, and add least to the common neighbours.
            omits_walks = (
                problem.node_count > MAX_WALK_NODE_COUNT and not problem.space.is_bipartite
            )
            self.names = [name for name in local.features if name != WALKS or not omits_walks]
            self.names += columns

        def compute_column(name: str) -> NDArray:
            # The walks are symmetric, and faster if consecutive pairs share their source.
            return local.features[name](pairs if name == WALKS else oriented)

        missing_names = [name for name in self.names if name not in columns]
        columns |= zip(missing_names, map_in_threads(compute_column, missing_names), strict=True)
        return np.array([columns[name] for name in self.names], np.float32).T
