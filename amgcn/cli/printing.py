"""Output helpers. Results go to stdout, and status messages to stderr."""

import json
import os
import sys
from typing import Any

import numpy as np

from amgcn.data.dataset import Dataset
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.time_splits import get_cutoff
from amgcn.data.times import format_time
from amgcn.runtime.terminal import escape_controls
from amgcn.settings.keys import Settings
from amgcn.settings.kinds import Subset

SPLIT_TITLES = {"random": "at random", "time": "by time", "column": "by the column split"}


def print_status(text: str) -> None:
    """Print `text` to stderr, with its control characters escaped."""
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_lines(*lines: str) -> None:
    """Print `lines` to stdout, with their control characters escaped."""
    print(*map(escape_controls, lines), sep="\n", flush=True)


def print_json(document: Any) -> None:
    """Print `document` to stdout as one line of strict JSON."""
    print(json.dumps(document, allow_nan=False))


def print_progress(event: dict[str, Any], show_validation: bool) -> None:
    """Print a stage or epoch `event` as one line, with validation scores if `show_validation`."""
    if "stage" in event:
        print_lines(f"stage {event['done']}/{event['of']}  {event['stage']}")
    else:
        columns = "  ".join(
            f"{key} {value:.4f}"
            for key, value in event.items()
            if isinstance(value, float) and (show_validation or not key.startswith("validation_"))
        )
        print_lines(f"epoch {event['epoch']:>3}  {columns}")


def describe_data(
    dataset: Dataset | LinkDataset, settings: Settings | None = None, fold_count: int | None = None
) -> str:
    """Return a one-line summary of the size, the task and the split of `dataset`.

    Parameters
    ----------
    dataset : Dataset or LinkDataset
    settings : Settings, optional
        If the model uses a kNN graph, the summary describes it.
    fold_count : int, optional
        The number of cross-validation folds that replace the dataset's split.
    """
    if isinstance(dataset, LinkDataset):
        return _describe_link_data(dataset, fold_count)
    # Every edge has two matrix entries, except for a self-loop in an undirected graph.
    entry_count = sum(graph.nnz for graph in dataset.graphs.values())
    if dataset.times is not None:  # only the later end of an edge has its entry
        entry_count = sum(graph.maximum(graph.T).nnz for graph in dataset.graphs.values())
    elif not dataset.directed:
        entry_count += sum(np.count_nonzero(graph.diagonal()) for graph in dataset.graphs.values())
    task = f"{len(dataset.classes)} classes" if dataset.task == "classification" else dataset.task
    text = (
        f"{dataset.name}: {dataset.node_count:,} nodes, {entry_count // 2:,} edges, "
        f"{dataset.column_count:,} features, {task}; "
    )
    if fold_count and dataset.times is not None:
        text += f"a rolling backtest with {fold_count} folds"
    elif fold_count:
        text += f"{fold_count} folds of all labelled nodes"
        if not dataset.has_drawn_splits:
            text += ", instead of the data's own split"
    elif dataset.task == "clustering":
        label_count = int(dataset.labelled.sum())
        text += (
            f"{label_count:,} labels, which only score the result" if label_count else "no labels"
        )
    else:
        sizes = "/".join(str(len(nodes)) for nodes in dataset.splits[0].get_parts().values())
        text += f"train/validation/test {sizes}"
        if dataset.times is not None:
            cutoff = format_time(get_cutoff(dataset, dataset.splits[0]), dataset.has_dates)
            text += f", by time (training and validation up to {cutoff})"
    channels = (
        settings.channels
        if settings and isinstance(settings.keys.get("channels"), Subset)
        else "all"
    )
    uses_knn_graph = {"all", "feature", "common"}.intersection(channels.split("+"))
    if settings and "k" in settings.values and uses_knn_graph:
        origin = f"built by the {settings.knn} rule" if dataset.stored_knn is None else "stored"
        if dataset.times is not None:
            origin = "of earlier nodes"
        text += f"; kNN graph (k = {settings.k}) {origin}"
    return text


def _describe_link_data(dataset: LinkDataset, fold_count: int | None) -> str:
    """Return a one-line summary of the nodes, the links and their split."""
    sizes = ", ".join(f"{nodes.node_count:,} {name}" for name, nodes in dataset.nodes.items())
    nodes = f"{dataset.node_count:,} nodes" + (f" ({sizes})" if len(dataset.nodes) > 1 else "")
    links = f"{len(dataset.links):,} {'directed ' if dataset.directed else ''}links"
    if len(dataset.nodes) > 1:
        links += f" from {dataset.source_type} to {dataset.target_type}"
    split = f"{fold_count} folds"
    if not fold_count:
        parts = dataset.splits[0].get_parts().values()
        split = "train/validation/test " + "/".join(str(len(links)) for links in parts)
    return (
        f"{dataset.name}: {nodes}, {links}, {dataset.column_count:,} features; "
        f"{split}, {SPLIT_TITLES[dataset.get_split_kind(bool(fold_count))]}"
    )


def describe_files(paths: list[str]) -> str:
    """Return a line that lists `paths`, relative to the directory of the first."""
    directory = os.path.dirname(paths[0]) + os.sep
    return f"read from {directory}: " + ", ".join(path.removeprefix(directory) for path in paths)
