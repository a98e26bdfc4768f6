"""The meta-estimator whose samples are nodes, for scikit-learn's model selection."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from amgcn.data.alignment import to_label_array
from amgcn.data.conversion import convert_to_dataset, encode_y
from amgcn.data.dataset import UNLABELLED, Dataset, is_labelled
from amgcn.data.frames import is_frame
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.pyg import is_pyg, unpack_data
from amgcn.data.readers.section import is_anndata
from amgcn.data.values import factorize_values, match_values
from amgcn.estimators.inputs import convert_typed_data, has_node_types
from amgcn.runtime.diagnostics import collect_messages, warn_messages
from amgcn.runtime.errors import InputError, format_examples
from amgcn.settings.source import DataSource


class OnGraph(MetaEstimatorMixin, BaseEstimator):
    """An estimator whose samples are the nodes of one fixed graph.

    ``fit(nodes, y)`` trains `estimator` on the entire graph with only the labels of `nodes`, so
    cross-validation, parameter search and calibration can split nodes as they split samples.
    Nodes are identified by the index of `X` if it has one, and otherwise by row number. Clones
    share `X` and `graph`, with their preprocessed features and kNN graphs.

    Parameters
    ----------
    estimator : AMGCNClassifier or AMGCNRegressor
        The estimator to clone and fit.
    X : {array-like, sparse matrix, DataFrame} of shape (n_nodes, n_features), Data or None
        The features of all nodes. The labels and masks of a PyG ``Data`` object are ignored.
    graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
        The edges, as in `AMGCNClassifier.fit`.
    node_type : str, default=None
        If `X` has several node types, the type whose nodes are the samples.

    Attributes
    ----------
    estimator_ : AMGCNClassifier or AMGCNRegressor
        The fitted clone of `estimator`.
    classes_ : ndarray of shape (n_classes,)
        The classes. Defined only if `estimator` is a classifier.

    Examples
    --------
    >>> import networkx as nx
    >>> import numpy as np
    >>> from sklearn.model_selection import cross_val_score
    >>> from amgcn import AMGCNClassifier, OnGraph
    >>> graph = nx.planted_partition_graph(3, 40, 0.2, 0.01, seed=0)
    >>> community = np.arange(120) // 40
    >>> X = np.random.default_rng(0).normal(size=(120, 6)) + 3 * np.eye(6)[community]
    >>> nodes = np.arange(0, 120, 2)
    >>> on_graph = OnGraph(AMGCNClassifier(epochs=30, random_state=0), X, graph)
    >>> cross_val_score(on_graph, nodes, community[nodes], cv=2) > 0.8
    array([ True,  True])
    """

    node_type: str | None = None  # older pickles lack the parameter

    def __init__(
        self, estimator: Any, X: Any, graph: Any = None, node_type: str | None = None
    ) -> None:
        self.estimator = estimator
        self.X = X
        self.graph = graph
        self.node_type = node_type

    @warn_messages()
    def fit(self, nodes: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the entire graph, with the labels of `nodes`.

        Parameters
        ----------
        nodes : array-like of shape (n_samples,)
            Row numbers, or values of the index of `X`.
        y : array-like of shape (n_samples,) or (n_samples, n_labels)
            The labels of `nodes`.
        sample_weight : array-like of shape (n_samples,), default=None
            The weights of `nodes` in the training loss.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_consistent_length(nodes, y, sample_weight)
        self.estimator_ = clone(self.estimator)
        # A DataFrame is converted again below, with the labels, which repeats its messages.
        has_frames = is_frame(self.X) or is_frame(self.graph) or isinstance(self.X, Mapping)
        with collect_messages(propagate=not has_frames):
            dataset = self._convert_inputs()
        self._node_ids = dataset.nodes
        self._node_count = dataset.node_count
        rows = self._find_rows(nodes)
        if sample_weight is not None:
            sample_weight = np.bincount(rows, sample_weight, minlength=dataset.node_count)

        y = to_label_array(y)
        task = self.estimator_._task
        if task is None and y.ndim == 2 and y.shape[1] > 1:  # even if this fold's rows are one-hot
            task = "multi-label"
        options = LabelOptions(task, self.estimator_._get_placeholder())
        (encoded, classes), task = encode_y(y, options, len(rows))
        fill_value = np.nan if encoded.dtype.kind == "f" else UNLABELLED
        labels = np.full((dataset.node_count, *encoded.shape[1:]), fill_value, encoded.dtype)
        has_label = is_labelled(encoded)
        labels[rows[has_label]] = encoded[has_label]
        if has_frames:
            dataset = self._convert_inputs(labels)

        checksum = dataset.compute_checksum()
        caches = self.__dict__.setdefault("_caches", {})
        if checksum not in caches:
            caches.clear()
        self.estimator_._fit_dataset(
            replace(dataset, labels=labels, classes=classes, task=task),
            y,
            sample_weight=sample_weight,
            data_cache=caches.setdefault(checksum, {}),
        )
        if is_classifier(self.estimator):
            self.classes_ = self.estimator_.classes_
        return self

    def predict(self, nodes: Any) -> NDArray:
        """Return the predictions for `nodes`.

        Parameters
        ----------
        nodes : array-like of shape (n_samples,)
            Row numbers, or values of the index of `X`.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,) or (n_samples, n_labels)
            The predicted classes, label indicators or values.
        """
        check_is_fitted(self)
        return self.estimator_.transduction_[self._find_rows(nodes)]

    @available_if(lambda self: is_classifier(self.estimator))
    def predict_proba(self, nodes: Any) -> NDArray:
        """Return the calibrated class probabilities of `nodes`.

        Parameters
        ----------
        nodes : array-like of shape (n_samples,)
            Row numbers, or values of the index of `X`.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.
        """
        check_is_fitted(self)
        return self.estimator_.label_distributions_[self._find_rows(nodes)]

    def score(self, nodes: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy or R² on those of `nodes` that have a label in `y`.

        Parameters
        ----------
        nodes : array-like of shape (n_samples,)
            Row numbers, or values of the index of `X`.
        y : array-like of shape (n_samples,) or (n_samples, n_labels)
            The true labels of `nodes`.
        sample_weight : array-like of shape (n_samples,), default=None
            The weights of `nodes` in the score.

        Returns
        -------
        score : float
            The accuracy of a classifier, or the R² of a regressor.
        """
        predicted = self.predict(nodes)
        y = to_label_array(y)
        model = self.estimator_.model_
        options = LabelOptions(model.task.name, model.source.get("unlabelled"), model.classes)
        with collect_messages(propagate=False):
            (encoded, classes), task = encode_y(y, options, len(predicted))
        has_label = is_labelled(encoded)
        if sample_weight is not None:
            sample_weight = np.asarray(sample_weight)[has_label]
        expected = encoded[has_label]
        predicted = predicted[has_label]
        if task == "regression":
            return r2_score(expected, predicted, sample_weight=sample_weight)
        if task == "classification":
            codes, names = factorize_values(predicted)
            predicted = match_values(names, classes)[codes]
        else:
            expected = model.task.encode_labels(expected, classes)
        return accuracy_score(expected, predicted, sample_weight=sample_weight)

    def _convert_inputs(self, labels: NDArray | None = None) -> Dataset:
        """Return `X` and `graph` as an unlabelled dataset, without columns that leak `labels`."""
        X = self.X
        graph = self.graph
        groups = None
        if is_anndata(X):
            return self.estimator_._convert_training_data(X, None, graph, None).with_splits([])
        source = self.estimator_._build_source(None)
        if has_node_types(X, graph, source):
            return self._convert_typed_inputs(source, labels)
        if is_pyg(X):  # no fold may see its labels and masks
            data = unpack_data(X, is_strict=graph is None)
            X = data.x
            graph = data.graph if graph is None else graph
            groups = data.groups
        return convert_to_dataset(
            X,
            None,
            graph,
            directed=self.estimator_.directed,
            groups=groups,
            encoded_labels=labels,
            source=source,
        )

    def _convert_typed_inputs(self, source: DataSource, labels: NDArray | None) -> Dataset:
        """Return `_convert_inputs` of data with node types or relations."""
        node_types = (
            list(self.X) if isinstance(self.X, Mapping) else getattr(self.X, "node_types", ["node"])
        )
        if self.node_type is None and len(node_types) != 1:
            raise InputError(
                f"node_type must be one of {format_examples(node_types)}, got None",
                parameter="node_type",
            )
        y = {self.node_type or node_types[0]: None}
        return convert_typed_data(self.X, y, self.graph, source, encoded_labels=labels).with_splits(
            []
        )

    def _find_rows(self, nodes: Any) -> NDArray:
        """Return the row numbers of `nodes`, of shape (n_samples,)."""
        nodes = np.asarray(nodes)
        if nodes.size != len(nodes) or nodes.dtype == bool:
            raise InputError(
                "OnGraph's samples are nodes, so they must be row numbers or values of X's index; "
                f"got an array of shape {nodes.shape} and dtype {nodes.dtype}",
                parameter="nodes",
            )
        nodes = nodes.ravel()
        ids = np.arange(self._node_count).astype(str) if self._node_ids is None else self._node_ids
        rows = match_values(nodes.astype(str).tolist(), ids.tolist())
        if (rows < 0).any():
            raise InputError(
                f"these values are not nodes of the graph: {format_examples(nodes[rows < 0])}",
                parameter="nodes",
                value=nodes[rows < 0],
            )
        return rows

    def __sklearn_clone__(self) -> Self:
        cloned = type(self)(clone(self.estimator), self.X, self.graph, self.node_type)
        cloned._caches = self.__dict__.setdefault("_caches", {})  # by dataset checksum
        if hasattr(self, "_metadata_request"):  # set by set_fit_request and similar methods
            cloned._metadata_request = clone(self._metadata_request)
        return cloned

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_caches"}

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)
