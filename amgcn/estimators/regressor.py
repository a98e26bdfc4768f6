"""The scikit-learn estimator for node regression."""

from typing import Any

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from amgcn.estimators.base import NodeEstimator
from amgcn.runtime.diagnostics import warn_messages


class AMGCNRegressor(RegressorMixin, NodeEstimator):
    """Semi-supervised node regression with AM-GCN or another model of this package.

    `y` holds one number for each node, and NaN for an unlabelled node.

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
        no such value. "auto" applies the command line's checks for likely placeholders.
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
    transduction_ : ndarray of shape (n_nodes,)
        The predicted value of each node of the training graph.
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
    AMGCNClassifier : Node classification.
    OnGraph : Cross-validation and parameter search over the nodes of one graph.

    Examples
    --------
    >>> import networkx as nx
    >>> import numpy as np
    >>> from amgcn import AMGCNRegressor
    >>> graph = nx.planted_partition_graph(3, 40, 0.2, 0.01, seed=0)
    >>> community = np.arange(120) // 40
    >>> X = np.random.default_rng(0).normal(size=(120, 6)) + 3 * np.eye(6)[community]
    >>> y = np.where(np.arange(120) % 2 == 0, 1.5 * community, np.nan)
    >>> regressor = AMGCNRegressor(epochs=40, random_state=0).fit(X, y, graph=graph)
    >>> regressor.transduction_.shape
    (120,)
    >>> regressor.score(X, 1.5 * community, graph=graph) > 0.7
    True
    """

    _task = "regression"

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
        """Return the coefficient of determination on the labelled nodes.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame} of shape (n_nodes, n_features), Data or None
            The node features, as in `fit`.
        y : array-like of shape (n_nodes,)
            The true values. Unlabelled nodes are not scored.
        sample_weight : array-like of shape (n_nodes,), default=None
            Each node's weight in the score.
        graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
            The edges, as in `fit`.
        same_graph : bool, default=None
            Whether nodes with equal ids are the same nodes; see `predict`.

        Returns
        -------
        score : float
            R² of the predictions.
        """
        dataset, prediction = self._run_inference(X, y, graph, same_graph)
        return r2_score(
            dataset.labels[dataset.labelled],
            prediction.estimates[dataset.labelled, 0],
            sample_weight=self._get_labelled_weights(dataset, sample_weight),
        )
