"""The test scores of a run by period of time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, is_labelled
from amgcn.data.time_splits import partition_by_time
from amgcn.data.times import format_time
from amgcn.runtime.arrays import Index
from amgcn.training.prediction import Prediction

MAX_PERIOD_COUNT = 5
MIN_PERIOD_SIZE = 50  # test nodes, on average


def score_periods(
    dataset: Dataset, nodes: Index, labels: NDArray, prediction: Prediction
) -> list[dict[str, Any]]:
    """Divide the labelled `nodes` into periods of about equal size, and score each.

    Parameters
    ----------
    dataset : Dataset
        It must have times.
    nodes : ndarray of shape (n_test_nodes,)
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
        Encoded for the task of `prediction`.
    prediction : Prediction

    Returns
    -------
    list of dict
        For each period: "start" and "end" as text, the number of "nodes", and the task's metrics.
    """
    times = dataset.times
    assert times is not None
    nodes = nodes[is_labelled(labels[nodes])]
    if not len(nodes):
        return []
    count = min(
        MAX_PERIOD_COUNT, len(np.unique(times[nodes])), max(len(nodes) // MIN_PERIOD_SIZE, 1)
    )
    task = prediction.task
    return [
        {
            "start": format_time(times[period].min(), dataset.has_dates),
            "end": format_time(times[period].max(), dataset.has_dates),
            "nodes": len(period),
            **task.compute_metrics(
                task.reported_metrics, labels[period], prediction.estimates[period]
            ),
        }
        for period in partition_by_time(nodes, times, [1] * count)
    ]


def format_period(period: dict[str, Any]) -> str:
    """Return the span of `period`, an item of `score_periods`, as text."""
    return " to ".join(dict.fromkeys([period["start"], period["end"]]))
