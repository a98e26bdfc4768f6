"""What each node of new data was in the training data: its row, and its part of the split."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.matching import MatchStatus, NodeMatch
from amgcn.artifacts.training_period import TrainingPeriod, list_temporal_ids
from amgcn.data.dataset import Dataset, is_labelled
from amgcn.data.values import match_values
from amgcn.runtime.arrays import Index

type SplitIds = dict[str, list[str]]  # the node ids of each part


class NodeOrigins(NamedTuple):
    """Each node's row in the training graph or -1, and three fields of `InferenceResult`."""

    rows: Index
    parts: list[str]
    is_uncertain: NDArray
    is_new: NDArray

    @classmethod
    def from_match(cls, match: NodeMatch, ids: list[str] | None, split_ids: SplitIds) -> Self:
        """Return the origins of the nodes in `match`. `ids` are the training graph's, if any."""
        rows = match.training_rows
        ids = ids or [str(row) for row in range(rows.max(initial=0) + 1)]
        return cls(rows, get_parts(split_ids, ids, rows), match.is_uncertain, rows < 0)

    def add_later_nodes(
        self, dataset: Dataset, period: TrainingPeriod, status: MatchStatus, split_ids: SplitIds
    ) -> NodeOrigins:
        """Extend the origins of the nodes up to the cutoff, matched with `status`, to `dataset`."""
        times = period.get_times(dataset)
        is_past = times <= period.cutoff
        rows = np.full(dataset.node_count, -1)
        rows[is_past] = self.rows
        is_uncertain = is_past.copy()
        is_uncertain[is_past] = self.is_uncertain
        parts = np.full(dataset.node_count, "", object)
        parts[is_past] = self.parts
        parts[parts == "test"] = ""  # without ids, test nodes are numbered by time instead
        is_old = (times <= period.end) & (status is MatchStatus.SAME)
        is_test = match_values(list_temporal_ids(dataset).tolist(), split_ids["test"]) >= 0
        parts[is_old & is_test & (parts == "")] = "test"
        return NodeOrigins(rows, parts.tolist(), is_uncertain, (rows < 0) & (is_past | ~is_old))


def get_parts(split_ids: SplitIds, ids: list[str], rows: Index) -> list[str]:
    """Return the part in `split_ids` of the node `ids[row]` for each of `rows`, or "" for -1."""
    part_by_id = {node: part for part, nodes in split_ids.items() for node in nodes}
    return [part_by_id.get(ids[row], "") if row >= 0 else "" for row in rows.tolist()]


def mark_known_nodes(parts: list[str], known_labels: NDArray | None) -> list[str]:
    """Return `parts` with "known" for the held-out nodes that have one of `known_labels`."""
    if known_labels is None:
        return parts
    return [
        "known" if is_known and part in ("test", "") else part
        for part, is_known in zip(parts, is_labelled(known_labels), strict=True)
    ]
