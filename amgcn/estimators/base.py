"""The base class that adapts the training pipeline to scikit-learn's estimator interface."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from amgcn.artifacts.annotation import RESULT_KEY, annotate_anndata
from amgcn.artifacts.inference import run_inference
from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.anndata_input import select_obs_values
from amgcn.data.conversion import (
    align_to_nodes,
    is_pyg,
    read_sample_weights,
    resolve_node_rows,
)
from amgcn.data.dataset import Dataset, Split
from amgcn.data.frames import get_column_names, is_frame, materialize_stream
from amgcn.data.readers.section import is_anndata
from amgcn.data.splits import hold_out_validation, validate_split
from amgcn.estimators.explanation import ExplanationMixin
from amgcn.estimators.inputs import (
    ANNDATA_KEYS,
    KEY_BY_PARAMETER,
    InputMixin,
    has_node_types,
    to_node_order,
)
from amgcn.estimators.saving import save_estimator
from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.runtime.diagnostics import warn_messages
from amgcn.runtime.errors import InputError
from amgcn.settings.keys import Settings
from amgcn.settings.source import SPATIAL_KEYS, DataSource
from amgcn.training.experiment import PreparedData
from amgcn.training.prediction import Prediction
from amgcn.training.progress_bar import show_progress_bar

# The ini keys that are also parameters of the constructor.
PARAMETER_KEYS = ("k", "epochs", "lr", "weight_decay", "nhid1", "nhid2", "dropout", "beta", "theta")
CLASSIFIER_TASKS = "classification", "multi-label"


def build_pipeline(
    estimator: Any, overrides: Mapping[str, Any], source: DataSource
) -> TrainingPipeline:
    """Return the pipeline for the model, seed, device and verbosity of `estimator`."""
    seed = estimator.random_state
    if not isinstance(seed, Integral):
        seed = check_random_state(seed).randint(2**31)
    pipeline = TrainingPipeline.from_defaults(
        estimator.model, {"seed": seed, **overrides}, source, str(estimator.device)
    )
    if estimator.verbose:
        pipeline.monitor = lambda title: show_progress_bar(
            pipeline.settings.name, pipeline.settings.values.get("epochs"), leave=True
        )
    return pipeline


class NodeEstimator(InputMixin, ExplanationMixin, BaseEstimator):
    """Base class of the estimators, which document its parameters."""

    def __init__(
        self,
        model: Any = "amgcn",
        *,
        k: int | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        nhid1: int | None = None,
        nhid2: int | None = None,
        dropout: float | None = None,
        beta: float | None = None,
        theta: float | None = None,
        settings: Mapping[str, Any] | None = None,
        validation_fraction: float = 0.2,
        unlabelled: Any = "auto",
        directed: bool = False,
        relations: str | Sequence[str] | None = None,
        paths: str | Sequence[str] | None = None,
        time: str | Sequence[str] | Mapping[str, str] | None = None,
        edge_time: str | Sequence[str] | Mapping[str, str] | None = None,
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.k = k
        self.epochs = epochs
        self.lr = lr
        self.weight_decay = weight_decay
        self.nhid1 = nhid1
        self.nhid2 = nhid2
        self.dropout = dropout
        self.beta = beta
        self.theta = theta
        self.settings = settings
        self.validation_fraction = validation_fraction
        self.unlabelled = unlabelled
        self.directed = directed
        self.relations = relations
        self.paths = paths
        self.time = time
        self.edge_time = edge_time
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @warn_messages()
    def fit(
        self,
        X: Any,
        y: Any = None,
        graph: Any = None,
        validation: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train on the features and edges of all nodes, and the labels of the labelled ones.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame} of shape (n_nodes, n_features), Data or None
            The node features, or None for a graph without features. A PyG ``Data`` object, or a
            list of them, also supplies `y`, `graph` and the validation nodes. An ``AnnData``
            object supplies its genes, the graph of its coordinates and a split column; `y`,
            `validation` and `groups` may then name columns of its ``obs``. Several node types are
            a dict of frames or matrices by type, or a ``HeteroData`` object.
        y : array-like of shape (n_nodes,) or (n_nodes, n_labels), default=None
            The labels; see the class for unlabelled nodes. Required unless `X` is a PyG object, or
            an ``AnnData`` object with a column named label or class. With node types or
            `relations`, it may be a column name, or a dict from the predicted type to its labels.
        graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
            An adjacency matrix of shape (n_nodes, n_nodes), an ``edge_index`` of shape
            (2, n_edges), ``(edge_index, weights)``, ``(sources, targets)``, a list of pairs or
            weighted triples, an edge table or a NetworkX graph. A list or dict of these gives
            several graphs; a key may be ``(source type, name, target type)``.
        validation : array-like, default=None
            The validation nodes, which must be labelled, as a boolean mask, row numbers or ids.
            By default, `validation_fraction` of the labelled nodes are drawn at random or, with
            times, are the latest.
        sample_weight : array-like of shape (n_nodes,), default=None
            Each node's weight in the training loss.
        groups : array-like of shape (n_nodes,), default=None
            Each node's group. A drawn validation set never splits a group.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        has_own_labels = is_pyg(X) or is_anndata(X)
        if y is None and not (has_own_labels or has_node_types(X, graph, self._build_source(None))):
            raise InputError("fit requires y to be passed, but the target y is None", parameter="y")
        self._fit_inputs(X, y, graph, validation, sample_weight, groups)
        return self

    def _fit_inputs(
        self,
        X: Any,
        y: Any,
        graph: Any,
        validation: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> None:
        """Convert the arguments of `fit`, and train on them."""
        X = materialize_stream(X)
        y = materialize_stream(y)
        dataset = self._convert_training_data(X, y, graph, groups)
        if is_anndata(X):
            y = select_obs_values(X, y, "y")
            validation = select_obs_values(X, validation, "validation")
        if isinstance(y, Mapping) and not hasattr(y, "shape"):
            (y,) = y.values()
        validation = to_node_order(validation, X, dataset)
        self._fit_dataset(dataset, y, validation, to_node_order(sample_weight, X, dataset))
        self.__dict__.pop("feature_names_in_", None)
        if is_frame(X):
            self.feature_names_in_ = np.array(get_column_names(X), dtype=object)

    @warn_messages()
    def predict(
        self, X: Any, graph: Any = None, *, same_graph: bool | None = None, known_labels: Any = None
    ) -> NDArray:
        """Predict the nodes of the training graph, of a grown version of it, or of a new graph.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame} of shape (n_nodes, n_features), Data or None
            The node features, as in `fit`.
        graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
            The edges, as in `fit`. Required if the model was fitted with a graph that `X` lacks.
        same_graph : bool, default=None
            Whether a node with a training node's id (or, without ids, its row number) is that
            node. None infers this from the data, and raises `InputError` if it is ambiguous and
            affects the predictions.
        known_labels : array-like of shape (n_nodes,), Series or dict, default=None
            Labels confirmed since training, in the form of `y` or by node id. A model that reads
            labels, such as "auto", uses them as inputs for the other nodes.

        Returns
        -------
        y_pred : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
            The predicted classes, label indicators or values.
        """
        _, prediction = self._run_inference(X, None, graph, same_graph, known_labels)
        return self._decode_prediction(prediction)

    @warn_messages()
    def annotate_cells(
        self,
        adata: Any,
        graph: Any = None,
        *,
        key_added: str = RESULT_KEY,
        same_graph: bool | None = None,
    ) -> None:
        """Predict the cells of `adata`, and store the results in it for scanpy's plots.

        Parameters
        ----------
        adata : AnnData
            The training section or another. It gains the prediction in ``obs[key_added]``, the
            embedding in ``obsm[f"X_{key_added}"]``, and the other keys of results.h5ad.
        graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
            The edges, if they were passed to `fit`.
        key_added : str, default="amgcn"
            The name under which the results are stored.
        same_graph : bool, default=None
            Whether cells with equal ids are the same cells; see `predict`.
        """
        if not is_anndata(adata):
            raise InputError(
                f"adata must be an AnnData object, got {type(adata).__name__}", parameter="adata"
            )
        dataset = self._convert_new_data(adata, None, graph)
        inference = run_inference(self.model_, dataset, str(self.device), same_graph)
        results = NodeResults.from_dataset(dataset, inference.parts, inference.prediction)
        annotate_anndata(adata, results, key_added)

    @warn_messages()
    def save(self, folder: str | os.PathLike) -> Path:
        """Save the model, its predictions and its report, in the format of ``--out``.

        Parameters
        ----------
        folder : str or path-like
            A new or empty directory. An estimator from `load` writes only model.pt.

        Returns
        -------
        directory : Path
            The directory that was written.
        """
        check_is_fitted(self)
        return save_estimator(self, Path(folder))

    @classmethod
    def load(cls, path: str | os.PathLike, model: Any = None) -> Self:
        """Load a model that `save` or ``--out`` wrote.

        Parameters
        ----------
        path : str or path-like
            The run directory, or its model.pt.
        model : type or str, default=None
            Your own class, if the model was trained with one.

        Returns
        -------
        estimator : object
            An estimator that can predict. It lacks the attributes that describe the training
            nodes, such as `transduction_`.
        """
        path = Path(path, "model.pt") if Path(path).is_dir() else Path(path)
        trained_model = TrainedModel.load(path, model)
        if trained_model.task.name not in ([cls._task] if cls._task else CLASSIFIER_TASKS):
            raise InputError(
                f"{path} holds a {trained_model.task.name} model, which {cls.__name__} cannot load",
                parameter="path",
                value=path,
            )
        settings = dict(trained_model.settings.values)
        parameters = {key: settings.pop(key) for key in PARAMETER_KEYS if key in settings}
        settings |= {
            key: value for key, value in trained_model.source.items() if key in SPATIAL_KEYS
        }
        for parameter, key in KEY_BY_PARAMETER.items():
            if key in trained_model.source and parameter in cls._get_param_names():
                names = DataSource().with_values({key: trained_model.source[key]}).get_lines(key)
                parameters[parameter] = names[0] if "time" in key and len(names) == 1 else names
        estimator = cls(
            trained_model.settings.model,
            random_state=settings.pop("seed"),
            settings=settings,
            directed=bool(trained_model.source.get("directed")),
            unlabelled=trained_model.source.get("unlabelled", "auto") or None,
            **parameters,
        )
        estimator._set_model(trained_model)
        return estimator

    def _fit_dataset(
        self,
        dataset: Dataset,
        y: Any,
        validation: Any = None,
        sample_weight: Any = None,
        data_cache: dict[str, PreparedData] | None = None,
    ) -> None:
        """Train on `dataset`, which was converted from `y`, and set the fitted attributes."""
        pipeline = self._build_pipeline(dataset.task)
        class_values = self._find_class_values(y, dataset)
        dataset.splits = [self._build_split(dataset, pipeline.settings, validation)]
        weights = None if sample_weight is None else read_sample_weights(dataset, sample_weight)
        self._result = pipeline.train_model(dataset, weights, data_cache)
        self._result.model.class_values = class_values
        self._set_model(self._result.model)
        self._set_training_data(dataset)
        self._set_prediction(self._result.node_results.prediction)
        self.history_ = self._result.document.runs[0]["history"]
        self.best_epoch_ = self._result.document.runs[0]["epoch"]
        self.n_iter_ = len(self.history_)
        self.n_features_in_ = dataset.column_count

    def _build_pipeline(self, task: str) -> TrainingPipeline:
        return build_pipeline(self, self._get_overrides(), self._build_source(task))

    def _get_overrides(self) -> dict[str, Any]:
        """Return the [Model_Setup] keys that the parameters set."""
        settings = self.settings or {}
        parameters = {key: getattr(self, key) for key in PARAMETER_KEYS}
        return {key: value for key, value in settings.items() if key not in ANNDATA_KEYS} | {
            key: value for key, value in parameters.items() if value is not None
        }

    def _build_split(self, dataset: Dataset, settings: Settings, validation: Any) -> Split:
        """Split the labelled nodes into training and validation nodes."""
        labelled_rows = np.flatnonzero(dataset.labelled)
        if not len(labelled_rows):
            raise InputError("y has no labels, but at least 1 is required", parameter="y")
        split = dataset.splits[0] if dataset.splits else Split(labelled_rows)  # PyG or obs
        if validation is not None:
            rows = resolve_node_rows(dataset, validation)
            train_rows = np.setdiff1d(np.union1d(split.train, split.validation), rows)
            split = replace(split, train=train_rows, validation=rows)
            return validate_split(split, dataset.labels)
        if len(split.validation):
            return split
        if not 0 <= self.validation_fraction < 1:
            raise InputError(
                f"validation_fraction must be in [0, 1), got {self.validation_fraction}",
                parameter="validation_fraction",
                value=self.validation_fraction,
            )
        fraction = 0 if settings.select == "last" else self.validation_fraction
        return hold_out_validation(
            split, dataset.labels, fraction, settings.seed, dataset.groups, dataset.times
        )

    def _run_inference(
        self, X: Any, y: Any, graph: Any, same_graph: bool | None, known_labels: Any = None
    ) -> tuple[Dataset, Prediction]:
        """Convert the inputs as the training data was converted, and predict their nodes."""
        dataset = self._convert_new_data(X, y, graph)
        labels = self._encode_known_labels(known_labels, X, dataset)
        result = run_inference(self.model_, dataset, str(self.device), same_graph, labels)
        return dataset, result.prediction

    @staticmethod
    def _get_labelled_weights(dataset: Dataset, sample_weight: Any) -> NDArray | None:
        """Return the `sample_weight` of the labelled nodes, or None if it is None."""
        if sample_weight is None:
            return None
        return align_to_nodes(dataset, sample_weight, "sample_weight", 0)[dataset.labelled]

    def _find_class_values(self, y: Any, dataset: Dataset) -> list[Any] | None:
        """Return the classes of `dataset` with the types that they have in `y`, if possible."""
        return None

    def _set_model(self, model: TrainedModel) -> None:
        """Set the attributes that both a fitted and a loaded estimator have."""
        self.model_ = model
        self.paths_ = [plan["name"] for plan in (model.type_schema or {}).get("paths", ())]

    def _set_prediction(self, prediction: Prediction) -> None:
        """Set the attributes that describe the nodes of the training graph."""
        self.transduction_ = self._decode_prediction(prediction)
        self.embedding_ = prediction.embedding
        self.channels_ = list(prediction.attention)
        attention = list(prediction.attention.values())
        self.attention_ = np.column_stack(attention) if attention else None

    def _decode_prediction(self, prediction: Prediction) -> NDArray:
        """Return `prediction` in the form of `y`."""
        return prediction.task.decode_estimates(prediction.estimates)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"unlabelled": "auto"} | state)  # older pickles lack the parameter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags
