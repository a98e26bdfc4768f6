"""Reading the data for a saved model, and evaluating the model on the labels of that data."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.inference import InferenceResult
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.configuration.resolution import resolve_settings
from amgcn.data import catalog
from amgcn.data.dataset import UNLABELLED, Dataset
from amgcn.data.loading import read_dataset
from amgcn.data.values import factorize_values, match_values, parse_number
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import EDGE_KEYS, NODE_KEYS, SPATIAL_KEYS, DataSource
from amgcn.training.document import score_test_nodes

logger = logging.getLogger(__name__)

# The [Data_Setting] keys that new files inherit from the training data by default.
INHERITED_KEYS: tuple[str, ...] = *NODE_KEYS, *EDGE_KEYS, *SPATIAL_KEYS, "ignore", "unlabelled"
INHERITED_KEYS += "array", "time", "edge_time", "relation", "path"
# The keys that cannot differ from their values in training.
FIXED_KEYS: tuple[str, ...] = "task", "directed", "categorical", "text", "split", "group"
FIXED_KEYS += "spatial_k", "raw_counts", "max_genes", "relation", "path"
LOCATION_KEYS = {"dataset", "nodes", "edges"}


def read_prediction_data(
    model: TrainedModel, overrides: dict[str, Any], data_dir: str | None
) -> Dataset:
    """Read the data to predict, with the options that were used for the training data.

    Parameters
    ----------
    model : TrainedModel
    overrides : dict
        The [Data_Setting] keys that the user passed. If they name no data, the training data is
        read again.
    data_dir : str or None
        The directory of the named datasets.
    """
    source = _resolve_source(model, overrides)
    if model.preparation.columns is None and source.nodes:
        raise InputError(
            f"{format_option('nodes')} requires a model with named feature columns, but this "
            f"model's are matched by position; pass the data with {format_option('dataset')}",
            parameter="nodes",
            value=source.nodes,
        )
    dataset = read_dataset(
        source,
        data_dir,
        model.settings.stored_k,
        model.preparation.kinds,
        model.classes,
        model.type_schema,
    )
    for key, has_values in (
        ("label", dataset.labelled.any()),
        ("weight", dataset.weights),
        ("group", dataset.coordinates is None or dataset.sections is not None),
    ):
        if key in overrides and not has_values:
            raise InputError(
                f"{format_option(key, overrides[key])} has no effect: "
                "the column is missing or empty",
                parameter=key,
                value=overrides[key],
            )
    if LOCATION_KEYS.isdisjoint(overrides) and not model.is_training_data(dataset):
        logger.info("the training data's files have changed since the model was trained")
    return dataset


def require_fixed_keys(training_source: DataSource, overrides: Mapping[str, Any]) -> None:
    """Raise InputError if `overrides` changes a key of `training_source` that training fixed."""
    fixed_keys = set(FIXED_KEYS)
    if training_source.coordinate_names:  # new data may have other sections
        fixed_keys.remove("group")
    for key in overrides.keys() & fixed_keys:
        value = getattr(DataSource().with_values({key: overrides[key]}), key)
        if value != getattr(training_source, key):
            raise InputError(
                f"{format_option(key)} has no effect on a saved model: it was fixed at "
                f"{getattr(training_source, key)!r} in training, got {value!r}",
                parameter=key,
                value=value,
            )


def _resolve_source(model: TrainedModel, overrides: dict[str, Any]) -> DataSource:
    """Merge `overrides` with the data source on which `model` was trained."""
    training_source = DataSource().with_values(model.source | {"task": model.task.name})
    require_fixed_keys(training_source, overrides)
    if catalog.get_paper_name(overrides.get("dataset")):
        values = resolve_settings(None, overrides)[1].get_overrides()
    elif LOCATION_KEYS.isdisjoint(overrides):
        values = model.source | overrides
    elif "nodes" in model.source and "edges" in overrides and "nodes" not in overrides:
        raise InputError(
            f"{format_option('edges')} requires {format_option('nodes')}, "
            "since the model was trained with a node table",
            parameter="nodes",
        )
    else:
        values = {key: model.source[key] for key in INHERITED_KEYS if key in model.source}
        if not overrides.get("dataset", "").lower().endswith(".h5ad"):
            values.pop("expression_layer", None)
        if not model.graph_names:  # the new data's default coordinates would add a graph
            values.setdefault("coordinates", "none")
        values |= overrides
    source = DataSource().with_values(values)
    return replace(source, task=training_source.task, directed=training_source.directed)


def align_classes(model: TrainedModel, dataset: Dataset) -> Dataset:
    """Return `dataset` with its class names in the spelling of `model`, such as "1" for "1.0".

    In single-label data, equivalent classes are merged and an unknown class -1 becomes unlabelled.
    """
    if model.task.name == "clustering":  # Labels and clusters are unrelated.
        return dataset
    indices = match_values(dataset.classes, model.classes, strict=False)
    names = [
        model.classes[index] if index >= 0 else name
        for name, index in zip(dataset.classes, indices, strict=True)
    ]
    unknown = [name for name in names if name not in model.classes and parse_number(name) != -1]
    if unknown:
        logger.info(f"the label(s) {format_examples(unknown)} did not occur in training")
    if not model.task.is_single_label:
        return replace(dataset, classes=names)
    classes = [name for name in dict.fromkeys(names) if name in (*model.classes, *unknown)]
    index_by_name = {name: index for index, name in enumerate(classes)}
    new_labels = np.array([*(index_by_name.get(name, UNLABELLED) for name in names), UNLABELLED])
    return replace(dataset, labels=new_labels[dataset.labels], classes=classes)


def score_held_out_nodes(
    model: TrainedModel, dataset: Dataset, result: InferenceResult
) -> dict[str, Any]:
    """Evaluate `result` on the labelled nodes that are confirmed to be held out.

    Training and validation nodes are excluded, as are nodes that may be among them, nodes of their
    groups, and nodes whose labels were passed as known.

    Returns
    -------
    dict
        `scored_nodes`, the number of evaluated nodes, and the task's reported metrics. The same
        for the new nodes and the other nodes separately are under `by_origin`, if there are both.
    """
    task, estimates, _, _ = result.prediction
    if task.name == "clustering":  # Training read no label.
        labels = dataset.labels[dataset.labelled]
        scores = score_test_nodes(task, labels, estimates[dataset.labelled])
        return {"scored_nodes": len(labels)} | scores
    parts = np.array(result.parts)
    is_scored = dataset.labelled & ~np.isin(parts, ["train", "validation", "known"])
    if uncertain_count := int((is_scored & result.is_uncertain).sum()):
        logger.info(
            f"{uncertain_count:,} labelled node(s) are not scored, since they may be training "
            f"nodes; pass {format_option('same_graph', True)} or "
            f"{format_option('same_graph', False)}"
        )
        is_scored &= ~result.is_uncertain
    is_single_section = dataset.coordinates is not None and dataset.sections is None
    if model.schema and model.schema.groups is not None and not is_single_section:
        if dataset.group_names is None:
            is_excluded = parts != "test"
            reason = "the data has no group column"
        else:
            codes, names = factorize_values(dataset.group_names)
            is_excluded = (match_values(names, model.schema.groups, strict=False) >= 0)[codes]
            reason = "their groups were used in training"
        if excluded_count := int((is_scored & is_excluded).sum()):
            logger.info(f"{excluded_count:,} labelled node(s) are not scored, since {reason}")
            is_scored &= ~is_excluded

    def score_nodes(mask: NDArray) -> dict[str, Any]:
        labels = dataset.labels[mask]
        if mask.any():
            labels = task.encode_labels(labels, dataset.classes)
        return {"scored_nodes": len(labels)} | score_test_nodes(task, labels, estimates[mask])

    scores = score_nodes(is_scored)
    if result.is_new is not None and 0 < (is_scored & result.is_new).sum() < is_scored.sum():
        scores["by_origin"] = {
            "new": score_nodes(is_scored & result.is_new),
            "old": score_nodes(is_scored & ~result.is_new),
        }
    return scores
