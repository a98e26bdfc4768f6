"""The scikit-learn estimator for single-label and multi-label node classification."""

import re
from typing import Any, override

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from amgcn.artifacts.scoring import align_classes
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.alignment import to_label_array
from amgcn.data.dataset import Dataset
from amgcn.data.values import match_values
from amgcn.estimators.base import NodeEstimator
from amgcn.runtime.diagnostics import warn_messages
from amgcn.runtime.errors import InputError
from amgcn.training.prediction import Prediction


class AMGCNClassifier(ClassifierMixin, NodeEstimator):
    """Semi-supervised node classification with AM-GCN or another model of this package.

    `y` holds one class for each node, and -1 for an unlabelled node, as in scikit-learn's
    ``LabelSpreading``. For multi-label data, `y` is a 0/1 matrix of shape (n_nodes, n_labels), with
    a row of -1 or NaN for an unlabelled node.

    Parameters
    ----------
    model : str or type, default="amgcn"
        A model name, such as "amgcn", "amgcn-plus", "gcn" or "auto"; a ``Method`` subclass; or a
        module class with the constructor and outputs of `SFGCN`. The parameters from `k` to
        `theta` set the ini keys of the same names, which the model must read. None selects the
        model's default.
    k : int, default=None
        The number of neighbours of each node in the kNN graph of the features.
    epochs : int, default=None
        The maximum number of training epochs.
    lr : float, default=None
        The learning rate.
    weight_decay : float, default=None
        The L2 penalty on the weights.
    nhid1 : int, default=None
        The width of the first hidden layer.
    nhid2 : int, default=None
        The width of the second hidden layer, which is AM-GCN's embedding.
    dropout : float, default=None
        The dropout probability.
    beta : float, default=None
        The weight of the disparity (HSIC) loss.
    theta : float, default=None
        The weight of the consistency loss.
    settings : dict, default=None
        Any other [Model_Setup] keys, such as ``{"patience": 10}``. For an ``AnnData`` object, also
        the keys of spatial data, such as ``{"coordinates": "x,y"}``.
    validation_fraction : float, default=0.2
        The fraction of the labelled nodes that is held out for epoch selection and calibration.
        With 0, all of them are used for training, and the last epoch is kept.
    unlabelled : scalar, None or "auto", default="auto"
        The value of `y` that marks an unlabelled node, besides NaN and None, or None if there is
        no such value. "auto" uses -1, unless that would remove one of two classes, and raises
        `InputError` on other likely placeholders, such as -100 or "unknown".
    directed : bool, default=False
        Whether each edge direction has a separate channel.
    relations : str or list of str, default=None
        Columns of `X` whose values link the rows that share them.
    paths : str or list of str, default=None
        Paths from the predicted type, such as "author-paper-venue", instead of the automatic ones.
    time : str or dict, default=None
        The column of `X` with the nodes' times, or that column by node type. The validation nodes
        are then the latest, and no node reads anything later than itself.
    edge_time : str or dict, default=None
        The column of the edge tables with the edges' times, or that column by table.
    device : str, default="auto"
        "cpu", "cuda", "cuda:N", or "auto" for CUDA if it is available.
    random_state : int, RandomState instance or None, default=None
        The seed of the initial weights, the dropout and the validation split.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted classes or, for multi-label data, the labels in the order of the columns of `y`.
    transduction_ : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
        The prediction for each node of the training graph.
    label_distributions_ : ndarray of shape (n_nodes, n_classes)
        The calibrated probabilities of `classes_` for each node of the training graph.
    embedding_ : ndarray of shape (n_nodes, n_dimensions)
        The embedding of each node of the training graph.
    attention_ : ndarray of shape (n_nodes, n_channels) or None
        Each node's attention weights, or None for a model without attention.
    channels_ : list of str
        The names of the columns of `attention_`.
    paths_ : list of str
        The paths from the predicted type that the model reads, if the data has any.
    history_ : list of dict
        The loss and the scores of each epoch.
    best_epoch_ : int
        The selected epoch, counted from 0.
    n_iter_ : int
        The number of epochs that were trained.
    n_features_in_ : int
        The number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of those features. Defined only if `X` is a DataFrame.
    model_ : TrainedModel
        The weights, the preprocessing and the resolved settings.

    See Also
    --------
    AMGCNRegressor : Node regression.
    OnGraph : Cross-validation and parameter search over the nodes of one graph.

    References
    ----------
    X. Wang, M. Zhu, D. Bo, P. Cui, C. Shi and J. Pei, "AM-GCN: Adaptive Multi-channel Graph
    Convolutional Networks", KDD 2020.

    Examples
    --------
    >>> import networkx as nx
    >>> import numpy as np
    >>> from amgcn import AMGCNClassifier
    >>> graph = nx.planted_partition_graph(3, 40, 0.2, 0.01, seed=0)
    >>> community = np.arange(120) // 40
    >>> X = np.random.default_rng(0).normal(size=(120, 6)) + 3 * np.eye(6)[community]
    >>> y = np.where(np.arange(120) % 4 == 0, community, -1)
    >>> classifier = AMGCNClassifier(epochs=40, random_state=0).fit(X, y, graph=graph)
    >>> classifier.transduction_[[1, 41, 81]]
    array([0, 1, 2])
    >>> classifier.predict_proba(X, graph=graph).shape
    (120, 3)
    """

    _task = None

    @warn_messages()
    def predict_proba(
        self, X: Any, graph: Any = None, *, same_graph: bool | None = None, known_labels: Any = None
    ) -> NDArray:
        """Predict calibrated class probabilities.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame} of shape (n_nodes, n_features), Data or None
            The node features, as in `fit`.
        graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
            The edges, as in `fit`.
        same_graph : bool, default=None
            Whether nodes with equal ids are the same nodes; see `predict`.
        known_labels : array-like of shape (n_nodes,), Series or dict, default=None
            Labels confirmed since training, in the form of `y` or by node id. A model that reads
            labels, such as "auto", uses them as inputs for the other nodes.

        Returns
        -------
        probabilities : ndarray of shape (n_nodes, n_classes)
            The columns are in the order of `classes_`.
        """
        _, prediction = self._run_inference(X, None, graph, same_graph, known_labels)
        return prediction.estimates[:, self._class_order]

    @warn_messages()
    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        graph: Any = None,
        same_graph: bool | None = None,
    ) -> float:
        """Return the accuracy on the labelled nodes.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame} of shape (n_nodes, n_features), Data or None
            The node features, as in `fit`.
        y : array-like of shape (n_nodes,) or (n_nodes, n_labels)
            The true labels. Unlabelled nodes are not scored.
        sample_weight : array-like of shape (n_nodes,), default=None
            Each node's weight in the score.
        graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
            The edges, as in `fit`.
        same_graph : bool, default=None
            Whether nodes with equal ids are the same nodes; see `predict`.

        Returns
        -------
        score : float
            The accuracy. For multi-label data, a node counts only if all its labels are correct.
        """
        dataset, prediction = self._run_inference(X, y, graph, same_graph)
        weights = self._get_labelled_weights(dataset, sample_weight)
        dataset = align_classes(self.model_, dataset)
        expected = prediction.task.encode_labels(dataset.labels, dataset.classes)
        predicted = prediction.task.decode_estimates(prediction.estimates)
        is_correct = (predicted == expected).reshape(dataset.node_count, -1).all(axis=1)
        return float(np.average(is_correct[dataset.labelled], weights=weights))

    @override
    def _find_class_values(self, y: Any, dataset: Dataset) -> list[Any] | None:
        if dataset.task != "classification":
            return None
        if len(dataset.classes) < 2:
            raise InputError(
                f"y has {len(dataset.classes)} class(es), but at least 2 are required; "
                f"unlabelled={self.unlabelled!r} determines which value marks an unlabelled node",
                parameter="y",
            )
        labels = to_label_array(y)
        if not labels.ndim or labels.shape[1:] not in ((), (1,)):  # from a PyG object, or one-hot
            return None
        values = [
            value.item() if isinstance(value, np.generic) else value
            for value in dict.fromkeys(labels.ravel().tolist())
        ]
        class_indices = match_values(list(map(str, values)), dataset.classes).tolist()
        if not set(class_indices).issuperset(range(len(dataset.classes))):
            return None
        return [values[class_indices.index(index)] for index in range(len(dataset.classes))]

    @override
    def _set_model(self, model: TrainedModel) -> None:
        super()._set_model(model)
        are_integers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in model.classes)
        values = model.class_values or [
            int(name) if are_integers else name for name in model.classes
        ]
        has_mixed_types = len({isinstance(value, str) for value in values}) > 1
        classes = np.array(values, dtype=object if has_mixed_types else None)
        # scikit-learn expects sorted classes, but a label matrix's columns in their input order.
        should_sort = model.task.is_single_label and not has_mixed_types
        self._class_order = np.argsort(classes) if should_sort else np.arange(len(classes))
        self.classes_ = classes[self._class_order]

    @override
    def _set_prediction(self, prediction: Prediction) -> None:
        super()._set_prediction(prediction)
        self.label_distributions_ = prediction.estimates[:, self._class_order]

    @override
    def _decode_prediction(self, prediction: Prediction) -> NDArray:
        task = prediction.task.with_classes(
            [prediction.task.classes[index] for index in self._class_order]
        )
        decoded = task.decode_estimates(prediction.estimates[:, self._class_order])
        return self.classes_[decoded] if task.is_single_label else decoded

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
