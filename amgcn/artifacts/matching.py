"""The result of matching the nodes of new data to the training graph, and the node order."""

from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.identity import MIN_CORRELATION, Similarity, project_features
from amgcn.data.dataset import Dataset
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.errors import InputError, format_option


class MatchStatus(Enum):
    """Whether nodes with the training graph's ids or row numbers are its nodes."""

    SAME = "same"
    DIFFERENT = "different"
    SAME_EDGES_ONLY = "the edges match but the features differ"
    UNKNOWN = "the test of their features and degrees is inconclusive"


def classify_match(features: Similarity, degrees: Similarity) -> MatchStatus:
    """Derive the match status from the similarity of the `features` and of the `degrees`.

    Equal edges alone are not sufficient, since two simulations on one mesh also have them.
    """
    if features.is_similar(z_score=2):
        return MatchStatus.SAME
    if degrees.is_similar(z_score=2):
        is_correlated = features.correlation > max(MIN_CORRELATION, 3 * features.standard_error)
        return MatchStatus.SAME if is_correlated else MatchStatus.SAME_EDGES_ONLY
    if features.is_unrelated and not degrees.is_similar(z_score=1):
        return MatchStatus.DIFFERENT
    return MatchStatus.UNKNOWN


def classify_section_match(features: Similarity) -> MatchStatus:
    """Derive the match status of a tissue section from the similarity of its `features`.

    Sections of one platform share their barcodes and their grid, and adjacent ones have correlated
    expression. The nodes are therefore the same only if the features are consistent with equality.
    """
    if features.is_nearly_equal:
        return MatchStatus.SAME
    if features.correlation < 1 - 3 * features.standard_error:
        return MatchStatus.DIFFERENT
    return MatchStatus.SAME if features.is_similar(z_score=2) else MatchStatus.UNKNOWN


class NodeMatch(NamedTuple):
    """The result of `Schema.match_nodes`.

    Attributes
    ----------
    status : MatchStatus
    candidate_rows : ndarray of shape (n_nodes,)
        The training row that has each node's id or row number, or -1.
    by_id : bool
        Whether the candidates were found by id instead of by row number.
    """

    status: MatchStatus
    candidate_rows: Index
    by_id: bool

    @property
    def training_rows(self) -> Index:
        """Each node's row in the training graph, or -1 unless the match is confirmed."""
        return np.where(self.status is MatchStatus.SAME, self.candidate_rows, -1)

    @property
    def is_uncertain(self) -> NDArray:
        """The mask of the nodes that are neither confirmed nor excluded as training nodes."""
        if self.status in (MatchStatus.SAME, MatchStatus.DIFFERENT):
            return np.zeros(len(self.candidate_rows), bool)
        return (self.candidate_rows >= 0) | (not self.by_id)

    @property
    def candidate_count(self) -> int:
        """The number of nodes that have a candidate row."""
        return int((self.candidate_rows >= 0).sum())

    @property
    def is_ambiguous(self) -> bool:
        """Whether equal ids or edges suggest an unconfirmed match. Equal row numbers do not."""
        has_unconfirmed_ids = self.status is MatchStatus.UNKNOWN and self.by_id
        return has_unconfirmed_ids or self.status is MatchStatus.SAME_EDGES_ONLY

    def require_unambiguous(self, training_node_count: int) -> None:
        """Raise `InputError` if an ambiguous match covers half of `training_node_count` or more.

        A smaller match would gain little, so its nodes are treated as new.
        """
        if self.is_ambiguous and 2 * self.candidate_count >= training_node_count:
            key_name = "ids" if self.by_id else "row numbers"
            raise InputError(
                f"{self.candidate_count:,} nodes have the {key_name} of the training graph, and "
                f"{self.status.value}. Pass {format_option('same_graph', True)} if this is the "
                f"training graph or an extension of it, or {format_option('same_graph', False)} "
                "if it is a new graph",
                parameter="same_graph",
            )

    def require_mostly_known(self) -> None:
        """Raise `InputError` if most nodes are new, for a model with adjacency rows as features."""
        is_possible_match = self.status is MatchStatus.SAME or self.is_ambiguous
        known_count = self.candidate_count if is_possible_match else 0
        if 2 * known_count < max(len(self.candidate_rows), 1):
            raise InputError(
                "the model was trained without features, so at least half of the nodes must be "
                f"nodes of the training graph, got {known_count:,} of {len(self.candidate_rows):,}"
            )


def compute_canonical_order(dataset: Dataset, features: Matrix, training_rows: Index) -> Index:
    """Compute a node order in which kNN ties depend on neither the ids nor the row order.

    The nodes of the training graph come first, in its order. New nodes follow, sorted by their
    features and then by their neighbours' features.

    Parameters
    ----------
    dataset : Dataset
    features : matrix of shape (n_nodes, n_features)
        The prepared features.
    training_rows : ndarray of shape (n_nodes,)
        Each node's row in the training graph, or -1.

    Returns
    -------
    ndarray of shape (n_nodes,)
    """
    is_new = training_rows < 0
    if not is_new.any():
        return np.argsort(training_rows, kind="stable")
    keys = project_features(features)[:, 0].astype(np.float64)
    neighbour_keys = [graph @ (keys + np.pi) for graph in dataset.graphs.values()]
    return np.lexsort([*np.float32(neighbour_keys), keys, training_rows, is_new])
