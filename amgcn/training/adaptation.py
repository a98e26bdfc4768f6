"""Adapting the settings to a dataset, and validating them against its task."""

import logging
from typing import Any

from amgcn.configuration.resolution import get_default_settings
from amgcn.data.dataset import Dataset
from amgcn.methods.base import MiniBatchMethod
from amgcn.methods.registry import get_method_class
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.keys import BATCH_KEYS, PROTOCOL_KEYS, Settings
from amgcn.tasks import TASKS

logger = logging.getLogger(__name__)

MAX_CLUSTERS = 200  # A search takes time in proportion to at least the square of their number.
# AM-GCN has two GCNs for each path, so from this number of nodes × graphs its defaults shrink.
MIN_NARROWED_ROWS = 2 * 10**6
NARROW_WIDTHS = {"nhid1": 32, "nhid2": 16}
NARROW_SAMPLE_COUNT = 4 * 10**6  # epochs × training nodes
MIN_NARROW_EPOCHS = 3


def adapt_settings(settings: Settings, dataset: Dataset) -> Settings:
    """Resolve `select`, `metric`, and the default `k` and `neighbours`, for `dataset`."""
    metrics = TASKS[dataset.task].selection_metrics
    changes: dict[str, Any] = {}
    if settings.select == "auto":
        has_validation = all(len(split.validation) for split in dataset.splits)
        changes["select"] = "validation" if has_validation else "last"
    if dataset.task == "clustering":
        changes["select"] = "last"
    if settings.metric == "auto":
        changes["metric"] = metrics[0]
    elif settings.metric not in metrics:
        raise InputError(
            f"for {dataset.task}, metric must be one of {', '.join(metrics)}, "
            f"got {settings.metric!r}",
            parameter="metric",
            value=settings.metric,
        )
    if dataset.node_count < 2:
        raise InputError(f"{dataset.name} has 1 sample (node), but training requires at least 2")
    _validate_clustering(settings, dataset)
    if dataset.times is not None:
        _validate_times(settings, dataset)
    k = settings.values.get("k", 0)
    if k >= dataset.node_count and k == get_default_settings(settings.model, {}, dataset.task).k:
        changes["k"] = max(1, dataset.node_count // 4)
        logger.info(f"k is {changes['k']}, since the default of {k} requires more than {k} nodes")
    if fanout := _select_fanout(settings, dataset):
        changes["neighbours"] = fanout
        logger.info(f"neighbours is {fanout}, the default for a graph of this size and density")
    return settings.with_values(changes | _narrow_amgcn(settings, dataset))


def _narrow_amgcn(settings: Settings, dataset: Dataset) -> dict[str, int]:
    """Return smaller widths and epochs for AM-GCN on large data with paths, unless they are set."""
    row_count = dataset.node_count * len(dataset.graphs)
    if settings.model != "amgcn" or not dataset.relations or row_count < MIN_NARROWED_ROWS:
        return {}
    train_count = max([1, *(len(split.train) for split in dataset.splits)])
    limits = NARROW_WIDTHS | {"epochs": max(MIN_NARROW_EPOCHS, NARROW_SAMPLE_COUNT // train_count)}
    changes = {
        key: limit
        for key, limit in limits.items()
        if key not in settings.explicit_keys and limit < settings.values[key]
    }
    if changes:
        values = ", ".join(f"{key} = {value}" for key, value in changes.items())
        logger.info(f"{values}, since {len(dataset.graphs)} graphs of this size are slow to train")
    return changes


def _select_fanout(settings: Settings, dataset: Dataset) -> int | None:
    """Return the model's `neighbours` for `dataset`, unless the user has configured the batches."""
    method_class = get_method_class(settings.model, dataset.task)
    is_default = settings.explicit_keys.isdisjoint(BATCH_KEYS)
    is_classification = dataset.task == "classification"
    if not (is_default and is_classification and issubclass(method_class, MiniBatchMethod)):
        return None
    entry_count = max((graph.nnz for graph in dataset.graphs.values()), default=0)
    fanout = method_class.get_default_fanout(dataset.node_count, entry_count / dataset.node_count)
    return fanout if fanout and fanout < settings.neighbours else None


def _validate_times(settings: Settings, dataset: Dataset) -> None:
    """Raise InputError for an option that contradicts a split by time."""
    has_groups = dataset.groups is not None and dataset.coordinates is None
    for is_set, option, reason in (
        (dataset.task == "clustering", format_option("task", "clustering"), "has no split"),
        (has_groups, format_option("group"), "splits by group instead"),
        (
            settings.select == "test",
            format_option("select", "test", is_setting=True),
            "reads the test nodes in training",
        ),
    ):
        if is_set:
            raise InputError(
                f"{format_option('time')} cannot be combined with {option}, which {reason}",
                parameter="time",
            )


def _validate_clustering(settings: Settings, dataset: Dataset) -> None:
    """Raise InputError if the model, `clusters` or `select` does not suit the task of `dataset`."""
    get_method_class(settings.model, dataset.task)
    count = settings.clusters
    option = format_option("clusters", python="n_clusters")
    if dataset.task != "clustering":
        # A user's model may declare a key of the same name.
        if count != "auto" and settings.keys["clusters"] == PROTOCOL_KEYS["clusters"]:
            raise InputError(
                f"{option} requires {format_option('task', 'clustering')}, got {dataset.task}",
                parameter="clusters",
                value=count,
            )
        return
    if settings.select == "test":
        raise InputError(
            "clustering never selects an epoch by the labels, got "
            + format_option("select", "test", is_setting=True),
            parameter="select",
            value="test",
        )
    max_count = min(dataset.node_count, MAX_CLUSTERS)
    if count != "auto" and count > max_count:
        raise InputError(
            f"{option} must be from 2 to {max_count:,} for {dataset.node_count:,} nodes, "
            f"got {count}",
            parameter="clusters",
            value=count,
        )
