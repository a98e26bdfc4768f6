"""Reading the labels that were confirmed since a model was trained."""

import logging

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.scoring import align_classes
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.dataset import Dataset, mask_labels
from amgcn.data.graphs import report_unknown_ids
from amgcn.data.loading import read_dataset
from amgcn.data.values import match_values
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)


def read_known_labels(path: str, model: TrainedModel, dataset: Dataset) -> NDArray:
    """Read a table of ids and labels, and join it with the nodes of `dataset`.

    Parameters
    ----------
    path : str
        The table. If `dataset` has no ids, its ids are row numbers from 0.
    model : TrainedModel
    dataset : Dataset

    Returns
    -------
    ndarray of shape (n_nodes,) or (n_nodes, n_classes)
        Labels that index `model.classes`. The other nodes are unlabelled.
    """
    option = format_option("known_labels", path)
    if model.task.name == "clustering":
        raise InputError(f"{option} has no effect on a clustering", parameter="known_labels")
    values = {
        key: model.source[key] for key in ("id", "label", "unlabelled") if key in model.source
    }
    source = DataSource().with_values(values | {"nodes": path, "task": model.task.name})
    with collect_messages(propagate=False):  # they would describe it as a node table
        table = align_classes(model, read_dataset(source, schema={}, classes=model.classes))
    if table.nodes is None or not table.labelled.any():
        raise InputError(
            f"{option} requires a column of ids named {values.get('id', 'id')!r}, and a column "
            f"named {values.get('label', 'label')!r} with at least one label",
            parameter="known_labels",
            value=path,
        )
    ids = table.ids[table.labelled]
    rows = match_values(ids.tolist(), dataset.ids.tolist())
    report_unknown_ids(table.name, rows < 0, ids[rows < 0], "labels")
    if unknown_classes := [name for name in table.classes if name not in model.classes]:
        logger.info(
            f"{table.name}: the model cannot use the label(s) {format_examples(unknown_classes)}, "
            "which did not occur in training"
        )
    labels = model.task.encode_labels(table.labels[table.labelled], table.classes)
    if model.task.is_single_label:
        rows[labels >= len(model.classes)] = -1
    known_labels = mask_labels(
        np.zeros((dataset.node_count, *labels.shape[1:]), labels.dtype),
        np.arange(dataset.node_count),
    )
    known_labels[rows[rows >= 0]] = labels[rows >= 0]
    return known_labels
