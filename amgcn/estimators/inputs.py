"""Conversion of the arguments of `fit` and `predict` to datasets, for each kind of input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from amgcn.artifacts.scoring import align_classes
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.alignment import drop_shared_index
from amgcn.data.anndata_input import convert_anndata
from amgcn.data.conversion import build_node_index, convert_to_dataset, encode_aligned_labels
from amgcn.data.dataset import Dataset, mask_labels
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.pyg import is_pyg
from amgcn.data.readers.pyg_hetero import is_heterogeneous
from amgcn.data.readers.section import is_anndata
from amgcn.data.values import to_text
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError
from amgcn.settings.source import SPATIAL_KEYS, DataSource

# The [Data_Setting] keys that `settings` accepts, for an AnnData object.
ANNDATA_KEYS = {*SPATIAL_KEYS, "split", "ignore"}
# The [Data_Setting] key of each parameter that names columns or paths.
KEY_BY_PARAMETER = {
    "relations": "relation",
    "paths": "path",
    "time": "time",
    "edge_time": "edge_time",
}
# The keys that new data in memory inherits from the training data.
INHERITED_KEYS = {"directed", "unlabelled", "weight", *KEY_BY_PARAMETER.values()}


def has_node_types(X: Any, graph: Any, source: DataSource) -> bool:
    """Return whether these arguments require `convert_to_typed_graph`."""
    has_edge_types = isinstance(graph, Mapping) and any(
        isinstance(key, tuple) and len(key) == 3 for key in graph
    )
    return bool(
        (isinstance(X, Mapping) and not hasattr(X, "shape"))  # SciPy's DOK format is a dict
        or is_heterogeneous(X)
        or has_edge_types
        or source.relation
        or source.path
        or (is_pyg(X) and (source.time or source.edge_time))
    )


def convert_typed_data(
    X: Any,
    y: Any,
    graph: Any,
    source: DataSource,
    groups: Any = None,
    model: TrainedModel | None = None,
    encoded_labels: NDArray | None = None,
) -> Dataset:
    """Return the predicted type of `convert_to_typed_graph`, for training or for `model`."""
    from amgcn.data.readers.tables.schemas import reduce_graph  # Arrow is slow to import
    from amgcn.data.typed_conversion import convert_to_typed_graph

    type_schema = None if model is None else model.type_schema or {}
    classes = None if model is None else model.classes
    typed_graph = convert_to_typed_graph(
        X,
        y,
        graph,
        source,
        type_schema,
        model_classes=classes,
        groups=groups,
        encoded_labels=encoded_labels,
    )
    with defer_messages() as messages:
        dataset = reduce_graph(typed_graph, source.path, type_schema)
        # Every message becomes a warning, so the routine list of paths is `paths_` instead.
        messages[:] = [message for message in messages if not message.startswith("paths from ")]
    return dataset


def to_node_order(values: Any, X: Any, dataset: Dataset) -> Any:
    """Return `values` as an array if `dataset` has types, and they have the index of its frame.

    The ids of such a frame may be a column, which the index of `values` must not be matched with.
    """
    predicted_type = (dataset.type_schema or {}).get("tables", {}).get("predicted_type")
    if predicted_type is None:
        return values
    return drop_shared_index(values, X.get(predicted_type) if isinstance(X, Mapping) else X)


class InputMixin:
    """The conversion of the inputs of a `NodeEstimator`."""

    _task: ClassVar[str | None]  # None infers the task from the form of y
    model_: TrainedModel
    settings: Mapping[str, Any] | None
    unlabelled: Any
    directed: bool
    # The values in a subclass without these parameters, and in older pickles.
    relations: str | Sequence[str] | None = None
    paths: str | Sequence[str] | None = None
    time: str | Sequence[str] | Mapping[str, str] | None = None
    edge_time: str | Sequence[str] | Mapping[str, str] | None = None

    def _convert_training_data(self, X: Any, y: Any, graph: Any, groups: Any) -> Dataset:
        """Convert the arguments of `fit` to a dataset."""
        source = self._build_source(self._task)
        if is_anndata(X):
            return convert_anndata(X, y, graph, groups, source)
        if keys := sorted(ANNDATA_KEYS.intersection(self.settings or {})):
            raise InputError(
                f'settings["{keys[0]}"] requires X to be an AnnData object, got {type(X).__name__}',
                parameter=keys[0],
            )
        if has_node_types(X, graph, source):
            return convert_typed_data(X, y, graph, source, groups)
        return convert_to_dataset(
            X,
            y,
            graph,
            task=self._task,
            directed=self.directed,
            groups=groups,
            unlabelled=source.unlabelled,
            source=source,
        )

    def _build_source(self, task: str | None) -> DataSource:
        """Return the data options in the parameters of the estimator, for `task`."""
        values = {key: value for key, value in (self.settings or {}).items() if key in ANNDATA_KEYS}
        if isinstance(values.get("coordinates"), list | tuple):
            values["coordinates"] = ",".join(values["coordinates"])
        for parameter, key in KEY_BY_PARAMETER.items():
            if names := parse_names(parameter, getattr(self, parameter)):
                values[key] = names
        source = DataSource(task=task, directed=self.directed, unlabelled=self._get_placeholder())
        return source.with_values(values)

    def _get_placeholder(self) -> str | None:
        """Return `unlabelled` in the form of `DataSource.unlabelled`: text, or None for "auto"."""
        if np.ndim(self.unlabelled):
            raise InputError(
                f"unlabelled must be one value, None or 'auto', got {self.unlabelled}",
                parameter="unlabelled",
                value=self.unlabelled,
            )
        return None if self.unlabelled == "auto" else to_text(self.unlabelled)

    def _convert_new_data(self, X: Any, y: Any, graph: Any) -> Dataset:
        """Convert the arguments of `predict` or `score` as the training data was converted."""
        check_is_fitted(self)
        model = self.model_
        if model.graph_names and isinstance(graph, list) and not graph:
            graph = np.empty((2, 0), np.int64)  # a batch without edges
        values = {key: model.source[key] for key in INHERITED_KEYS & model.source.keys()}
        source = DataSource(task=model.task.name).with_values(values)
        is_typed = (model.type_schema or {}).get("tables", {}).get("is_typed")
        if is_anndata(X):
            values = {"coordinates": "none"} | model.source
            keys = {*SPATIAL_KEYS, "label", "group"} & values.keys()
            source = replace(source, weight=None).with_values({key: values[key] for key in keys})
            dataset = convert_anndata(
                X, y, graph, None, source, {}, model.classes, model.type_schema
            )
        elif is_typed or has_node_types(X, graph, source):
            dataset = convert_typed_data(X, y, graph, source, model=model)
        else:
            dataset = convert_to_dataset(
                X,
                y,
                graph,
                task=model.task.name,
                directed=source.directed,
                kinds=model.preparation.kinds,
                unlabelled=source.unlabelled,
                model_classes=model.classes,
                source=source,
                type_schema=model.type_schema,
            )
        expected_count = getattr(self, "n_features_in_", dataset.column_count)
        if dataset.columns is None and dataset.column_count != expected_count:
            raise InputError(
                f"X has {dataset.column_count} features, but {type(self).__name__} is expecting "
                f"{expected_count} features as input",
                parameter="X",
            )
        if model.graph_names and not dataset.graphs:
            raise InputError(
                "the model was fitted with a graph: pass graph=, or read transduction_",
                parameter="graph",
            )
        return dataset

    def _encode_known_labels(self, known_labels: Any, X: Any, dataset: Dataset) -> NDArray | None:
        """Return `known_labels` for the nodes of `dataset`, encoded with the model's classes."""
        if known_labels is None:
            return None
        model = self.model_
        if model.task.name == "clustering":
            raise InputError("known_labels has no effect on a clustering", parameter="known_labels")
        if isinstance(known_labels, Mapping):
            import pandas as pd

            labels_by_id = {to_text(node): label for node, label in known_labels.items()}
            known_labels = pd.Series(labels_by_id, dtype=object)
        options = LabelOptions(model.task.name, model.source.get("unlabelled"), model.classes)
        known_labels = to_node_order(known_labels, X, dataset)
        index = build_node_index(dataset)._replace(has_index=True)
        try:
            (labels, classes), _ = encode_aligned_labels(known_labels, index, options)
        except InputError as error:
            raise InputError(f"known_labels: {error}", parameter="known_labels") from error
        known = align_classes(model, replace(dataset, labels=labels, classes=classes))
        labels = model.task.encode_labels(known.labels, known.classes)
        if model.task.is_single_label:  # a class that training lacked cannot be an input
            labels = mask_labels(labels, np.flatnonzero(labels >= len(model.classes)))
        return labels


def parse_names(parameter: str, value: Any) -> list[str]:
    """Return `value`, a string, several, or a dict by table, as values of a [Data_Setting] key."""
    if value is None:
        return []
    if isinstance(value, Mapping):
        return [
            f"{table[1] if isinstance(table, tuple) else table}:{name}"
            for table, names in value.items()
            for name in parse_names(parameter, names)
        ]
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(
            f"{parameter} must be a name or a list of names, got {repr(value)[:60]}",
            parameter=parameter,
            value=value,
        )
    return names
