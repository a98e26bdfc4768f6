"""`Schema`, the summary of the training data with which a saved model checks and matches nodes."""

import logging
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.artifacts.identity import Sketch, compute_keyed_order, project_features
from amgcn.artifacts.matching import MatchStatus, NodeMatch, classify_match, classify_section_match
from amgcn.data.dataset import Dataset, Split
from amgcn.data.preparation import Preparation
from amgcn.data.values import match_values
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.errors import InputError, format_examples, format_option

logger = logging.getLogger(__name__)

MIN_CHECKED_ROWS = 20  # in a smaller batch, a column may be empty, new or atypical by chance
MAX_MEAN_SHIFT = 10  # standard deviations; a larger shift suggests a change of unit


@dataclass
class Schema:
    """A summary of the training data that contains no feature values of individual nodes.

    Parameters
    ----------
    ids : list of str or None
        The node ids, if the data had any.
    feature_sketch : Sketch
        The sketch of `project_features`.
    degree_sketch : Sketch
        The sketch of the log degree in each graph.
    edge_weights : dict of str to str
        `Dataset.weights`: the source of the weights of each weighted graph.
    coverage : dict of str to float
        For each categorical or text column, the fraction of its non-empty cells that were encoded.
    checksum : str
        The digest of everything that predictions depend on.
    groups : list of str or None
        The groups of the training and validation nodes.
    row_set_digest : str or None
    row_order : Tensor of shape (n_nodes,) or None
        For data without ids, the result of `compute_keyed_order`, which matches permuted rows.
    """

    ids: list[str] | None
    feature_sketch: Sketch
    degree_sketch: Sketch
    edge_weights: dict[str, str]
    coverage: dict[str, float]
    checksum: str
    groups: list[str] | None
    row_set_digest: str | None
    row_order: Tensor | None

    @classmethod
    def fit(
        cls, dataset: Dataset, split: Split, preparation: Preparation, features: Matrix
    ) -> Self:
        """Summarise `dataset`. `features` are the output of `preparation` for it."""
        groups = None
        if dataset.group_names is not None:
            names = dataset.group_names[np.concatenate([split.train, split.validation])]
            groups = sorted(set(names.tolist()) - {""})
        keyed_order = compute_keyed_order(features) if dataset.nodes is None else None
        all_nodes = np.ones(dataset.node_count, bool)
        return cls(
            ids=None if dataset.nodes is None else dataset.nodes.tolist(),
            feature_sketch=Sketch.fit(project_features(features)),
            degree_sketch=Sketch.fit(_compute_log_degrees(dataset, all_nodes)),
            edge_weights=dataset.weights,
            coverage={
                name: _compute_coverage(unseen, cell_count)
                for name, (unseen, cell_count) in preparation.find_unseen_values(dataset).items()
            },
            checksum=_compute_checksum(dataset),
            groups=groups,
            row_set_digest=keyed_order[0] if keyed_order else None,
            row_order=torch.from_numpy(keyed_order[1]).int() if keyed_order else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        return {
            "ids": self.ids,
            "feature_sketch": self.feature_sketch.to_dict(),
            "degree_sketch": self.degree_sketch.to_dict(),
            "weights": self.edge_weights,
            "usable": self.coverage,
            "checksum": self.checksum,
            "groups": self.groups,
            "row_set_digest": self.row_set_digest,
            "row_order": self.row_order,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Create the schema from `stored`, a result of `to_dict`."""
        return cls(
            ids=stored["ids"],
            feature_sketch=Sketch.from_dict(stored["feature_sketch"]),
            degree_sketch=Sketch.from_dict(stored["degree_sketch"]),
            edge_weights=stored["weights"],
            coverage=stored["usable"],
            checksum=stored["checksum"],
            groups=stored["groups"],
            row_set_digest=stored["row_set_digest"],
            row_order=stored["row_order"],
        )

    def has_changed(self, dataset: Dataset) -> bool:
        """Return whether `dataset` differs from the training data in any input of the model."""
        return _compute_checksum(dataset) != self.checksum

    def match_nodes(self, dataset: Dataset, features: Matrix, same_graph: bool | None) -> NodeMatch:
        """Match nodes to the training graph by id or, if either side has no ids, by row number.

        Parameters
        ----------
        dataset : Dataset
        features : matrix of shape (n_nodes, n_features)
            The prepared features of `dataset`.
        same_graph : bool or None
            Whether equal ids denote the same nodes. None tests that against the sketches.
        """
        by_id = self.ids is not None and dataset.nodes is not None
        if by_id:
            rows = match_values(dataset.ids.tolist(), self.ids or [])
        else:
            permuted_rows = None if same_graph is False else self._match_permuted_rows(features)
            if permuted_rows is not None:
                return NodeMatch(MatchStatus.SAME, permuted_rows, by_id)
            rows = np.arange(dataset.node_count)
            rows[self.feature_sketch.node_count :] = -1
        is_shared = rows >= 0
        if same_graph is not None or not is_shared.any():
            return NodeMatch(MatchStatus.SAME if same_graph else MatchStatus.DIFFERENT, rows, by_id)
        feature_similarity = self.feature_sketch.compute_similarity(
            project_features(features)[is_shared], rows[is_shared]
        )
        is_section = dataset.coordinates is not None and dataset.expression is not None
        if is_section:
            status = classify_section_match(feature_similarity)
        else:
            degree_similarity = self.degree_sketch.compute_similarity(
                _compute_log_degrees(dataset, is_shared), rows[is_shared]
            )
            status = classify_match(feature_similarity, degree_similarity)
        if status is not MatchStatus.SAME and not self.has_changed(dataset):
            status = MatchStatus.SAME
        elif status is MatchStatus.DIFFERENT and is_section:
            if not feature_similarity.is_unrelated:  # shared barcodes alone are usual
                logger.info(
                    "the cells have the ids of the training data and correlated, but unequal, "
                    "expression, so they are treated as another section; pass "
                    f"{format_option('same_graph', True)} to override"
                )
        elif status is MatchStatus.DIFFERENT and not by_id:  # the rows may be permuted
            status = MatchStatus.UNKNOWN
        elif status is MatchStatus.DIFFERENT:
            logger.info(
                "the ids equal those of the training graph, but the features and edges are "
                "unrelated, so these are treated as other nodes; "
                f"pass {format_option('same_graph', True)} to override"
            )
        return NodeMatch(status, rows, by_id)

    def _match_permuted_rows(self, features: Matrix) -> Index | None:
        """Return each node's training row, if `features` are a permutation of the training rows."""
        if self.row_order is None or len(self.row_order) != features.shape[0]:
            return None
        keyed_order = compute_keyed_order(features)
        if keyed_order is None or keyed_order[0] != self.row_set_digest:
            return None
        return self.row_order.long().numpy()[np.argsort(keyed_order[1])]

    def check_graph_order(self, dataset: Dataset, rows: Index, input_names: list[str]) -> None:
        """Raise `InputError` if the degrees show that two graphs of `dataset` are swapped.

        Parameters
        ----------
        dataset : Dataset
            The new data, whose graphs already have the model's names and order.
        rows : ndarray of shape (n_nodes,)
            Each node's row in the training graph, or -1.
        input_names : list of str
            The names of the graphs in the user's files.
        """
        names = list(dataset.graphs)
        is_shared = rows >= 0
        if not 1 < len(names) <= 8 or is_shared.sum() < 10:
            return
        degrees = _compute_log_degrees(dataset, is_shared)

        def is_match(input_index: int, training_index: int) -> bool:
            repeated_degrees = degrees[:, [input_index] * len(names)]
            similarity = self.degree_sketch.compute_similarity(
                repeated_degrees, rows[is_shared], columns=[training_index]
            )
            return similarity.is_similar(z_score=3)

        for i, j in permutations(range(len(names)), 2):
            if is_match(i, j) and not (is_match(i, i) or is_match(j, j)):
                raise InputError(
                    f"graph {input_names[i]} is used as the model's {names[i]}, but its degrees "
                    f"match {names[j]}, so the graphs appear to be swapped; "
                    f"the order in training was {', '.join(names)}"
                )


def check_unseen_values(dataset: Dataset, preparation: Preparation, schema: Schema | None) -> None:
    """Log the categories and words of `dataset` that `preparation` cannot encode.

    Raise `InputError` if a column of a large batch has under half of its coverage in training,
    unless the nodes have times: new values are then expected to accumulate.
    """
    for name, (unseen, cell_count) in preparation.find_unseen_values(dataset).items():
        training_coverage = schema.coverage.get(name, 1) if schema else 1
        coverage = _compute_coverage(unseen, cell_count)
        if coverage >= training_coverage - 1e-9:
            continue
        message = (
            f"{len(unseen):,} of the {cell_count:,} values of {name} are new to the model "
            f"({format_examples(dict.fromkeys(unseen), 3)})"
        )
        is_testable = dataset.times is None and cell_count * training_coverage >= MIN_CHECKED_ROWS
        if is_testable and coverage < training_coverage / 2:
            raise InputError(f"{dataset.name}: {message}, so it cannot score this data")
        logger.info(message)


def check_numeric_columns(dataset: Dataset, preparation: Preparation, features: Matrix) -> None:
    """Log the columns whose mean in the prepared `features` is far from that in training.

    Raise `InputError` if a column is empty in a large batch but had no missing value in training.
    """
    if preparation.uses_adjacency_features or not len(preparation.scale):
        return
    if preparation.expression:
        preparation.expression.check_values(dataset)
    names = np.array(preparation.columns or range(len(preparation.scale)), dtype=object)
    empty_columns = np.setdiff1d(
        preparation.find_blank_columns(dataset), preparation.missing_indicator_columns
    )
    # Only the robust preparation, which also normalises edge weights, records missing values.
    if (
        preparation.normalises_edge_weights
        and len(empty_columns)
        and dataset.node_count >= MIN_CHECKED_ROWS
    ):
        raise InputError(
            f"{dataset.name}: column {format_examples(names[empty_columns])} has no values, "
            "but had no missing value in training"
        )
    names = names[preparation.retained_columns]
    means = np.ones(dataset.node_count, np.float32) @ features / dataset.node_count
    is_shifted = abs(means[: len(names)]) > MAX_MEAN_SHIFT
    if preparation.mode != "raw" and is_shifted.any():
        logger.info(
            f"column {format_examples(names[is_shifted])} has a mean more than {MAX_MEAN_SHIFT} "
            "standard deviations from that in training; check that its unit is unchanged"
        )


def _compute_coverage(unseen: NDArray, cell_count: int) -> float:
    """Compute the fraction of `cell_count` non-empty cells that are not in `unseen`."""
    return (cell_count - len(unseen)) / cell_count if cell_count else 1


def _compute_log_degrees(dataset: Dataset, mask: NDArray) -> NDArray:
    """Compute the log degrees in the subgraph that `mask` induces, as (n_selected, n_graphs)."""
    graphs = list(dataset.graphs.values())
    if not mask.all():
        graphs = [graph[mask][:, mask] for graph in graphs]
    degrees = np.array([np.diff(graph.indptr) for graph in graphs])
    return np.log1p(degrees.reshape(len(graphs), mask.sum()).T)


def _compute_checksum(dataset: Dataset) -> str:
    """Compute a digest of the parts of `dataset` that predictions depend on."""
    constant_labels = np.zeros(dataset.node_count, np.int64)
    return replace(
        dataset, labels=constant_labels, splits=[], groups=None, stored_knn=None
    ).compute_checksum()
