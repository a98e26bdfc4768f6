"""`TrainingPeriod`, the span of time that a model with node times was trained and tested on."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.matching import MatchStatus, NodeMatch
from amgcn.artifacts.schema import Schema
from amgcn.data.dataset import Dataset, Split
from amgcn.data.time_splits import get_cutoff
from amgcn.data.times import format_time
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.errors import InputError, format_option

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingPeriod:
    """The times that delimit the training data.

    Only the nodes up to `cutoff` are matched to the training graph, so that no later node can
    change the result of the match.

    Attributes
    ----------
    cutoff : float
        The time of the last training or validation node.
    end : float
        The time of the last node of the training data.
    has_dates : bool
        See `Dataset`.
    """

    cutoff: float
    end: float
    has_dates: bool

    @classmethod
    def from_split(cls, dataset: Dataset, split: Split) -> Self | None:
        """Return the period of a model that is trained on `split`, or None without times."""
        if dataset.times is None:
            return None
        return cls(get_cutoff(dataset, split), float(dataset.times.max()), dataset.has_dates)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        return {"cutoff": self.cutoff, "end": self.end, "dates": self.has_dates}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Create the period from `stored`, a result of `to_dict`."""
        return cls(stored["cutoff"], stored["end"], stored["dates"])

    def get_times(self, dataset: Dataset) -> NDArray:
        """Return the times of `dataset`, which must be of the same kind as in training."""
        if dataset.times is None or dataset.has_dates != self.has_dates:
            raise InputError(
                f"the model requires {format_option('time')} with a "
                f"{'date' if self.has_dates else 'number'} for each node, such as "
                f"{format_time(self.end, self.has_dates)}",
                parameter="time",
            )
        return dataset.times

    def find_past_rows(self, dataset: Dataset) -> Index:
        """Return the rows of `dataset` up to `cutoff`."""
        return np.flatnonzero(self.get_times(dataset) <= self.cutoff)

    def match_nodes(
        self, schema: Schema, dataset: Dataset, features: Matrix, same_graph: bool | None
    ) -> NodeMatch:
        """Return the match of `Schema.match_nodes` for the rows of `find_past_rows`."""
        rows = self.find_past_rows(dataset)
        if len(rows):
            return schema.match_nodes(dataset.reorder_nodes(rows), features[rows], same_graph)
        logger.info(
            "no node is as early as the training data, which ends at "
            f"{format_time(self.cutoff, self.has_dates)}; a node reads only the earlier rows that "
            "are passed with it"
        )
        return NodeMatch(MatchStatus.DIFFERENT, rows, by_id=True)


def list_temporal_ids(dataset: Dataset) -> NDArray:
    """Return the node ids or, without any, each node's rank in time, which later rows preserve."""
    assert dataset.times is not None
    if dataset.nodes is not None:
        return dataset.nodes
    return dataset.ids[np.argsort(np.argsort(dataset.times, kind="stable"))]
