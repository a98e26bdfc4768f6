"""The scikit-learn estimator for node clustering."""

from collections.abc import Mapping
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClusterMixin

from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.dataset import Dataset, Split
from amgcn.data.splits import make_scoring_split
from amgcn.estimators.base import NodeEstimator
from amgcn.runtime.diagnostics import warn_messages
from amgcn.settings.keys import Settings
from amgcn.training.prediction import Prediction


class AMGCNClusterer(ClusterMixin, NodeEstimator):
    """Node clustering without labels, with AM-GCN or another model of this package.

    Parameters
    ----------
    model : str or type, default="amgcn"
        "amgcn", "auto", "kmeans", "leiden", or a module class with the constructor and outputs of
        `SFGCN`.
    n_clusters : int, default=None
        The number of clusters. None selects it from the data.
    k, epochs, lr, weight_decay, nhid1, nhid2, dropout, beta, theta : number, default=None
        AM-GCN's keys, as in `AMGCNClassifier`. None selects the default for clustering.
    settings : dict, default=None
        Any other [Model_Setup] keys and, for an ``AnnData`` object, the spatial options.
    unlabelled : scalar, None or "auto", default="auto"
        The value of `y` that marks an unlabelled node; see `AMGCNClassifier`.
    directed : bool, default=False
        Whether each edge direction is a separate graph.
    device : str, default="auto"
        "cpu", "cuda", "cuda:N", or "auto" for CUDA if it is available.
    random_state : int, RandomState instance or None, default=None
        The seed of the initial weights and of the mixtures.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    labels_ : ndarray of shape (n_nodes,)
        The cluster of each node of the training graph. Cluster 0 is the largest.
    n_clusters_ : int
        The number of clusters.
    clusters_ : list of dict
        The `size`, `stability` and `markers` of each cluster, as in run.json.
    stability_ : float
        The mean adjusted Rand index between `labels_` and partitions from other seeds.
    scores_ : dict of str to float
        The agreement of `labels_` with `y`, by metric. Empty without `y`.
    embedding_ : ndarray of shape (n_nodes, n_dimensions)
        The embedding of each node of the training graph.
    attention_ : ndarray of shape (n_nodes, n_channels) or None
        Each node's attention weights, or None for a model without attention.
    channels_ : list of str
        The names of the columns of `attention_`.
    history_ : list of dict
        The loss of each epoch.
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

    Examples
    --------
    >>> import networkx as nx
    >>> import numpy as np
    >>> from amgcn import AMGCNClusterer
    >>> graph = nx.planted_partition_graph(3, 40, 0.2, 0.01, seed=0)
    >>> community = np.arange(120) // 40
    >>> X = np.random.default_rng(0).normal(size=(120, 6)) + 3 * np.eye(6)[community]
    >>> clusterer = AMGCNClusterer("auto", n_clusters=3, random_state=0)
    >>> np.bincount(clusterer.fit_predict(X, graph=graph))
    array([40, 40, 40])
    """

    _task = "clustering"

    def __init__(
        self,
        model: Any = "amgcn",
        n_clusters: int | None = None,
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
        unlabelled: Any = "auto",
        directed: bool = False,
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.n_clusters = n_clusters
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
        self.unlabelled = unlabelled
        self.directed = directed
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @warn_messages()
    def fit(self, X: Any, y: Any = None, graph: Any = None, groups: Any = None) -> Self:  # type: ignore[override]
        """Cluster the nodes.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame} of shape (n_nodes, n_features), Data or None
            The node features, as in `AMGCNClassifier.fit`, or an ``AnnData`` object.
        y : array-like of shape (n_nodes,) or str, default=None
            Known classes, or their column of ``obs``. They only fill `scores_` and the report.
        graph : sparse matrix, array-like, DataFrame, NetworkX graph, list or dict, default=None
            The edges, as in `AMGCNClassifier.fit`.
        groups : array-like of shape (n_nodes,) or str, default=None
            For an ``AnnData`` object, the section of each cell, or their column of ``obs``.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._fit_inputs(X, y, graph, groups=groups)
        run = self._result.document.runs[0]
        self.labels_ = self.transduction_
        self.clusters_ = run["clusters"]
        self.stability_ = run["stability"]
        metrics = self.model_.task.reported_metrics
        self.scores_ = {name: run[name] for name in metrics if run[name] is not None}
        return self

    def fit_predict(self, X: Any, y: Any = None, graph: Any = None, groups: Any = None) -> NDArray:
        """Call `fit` with these arguments, and return `labels_`, of shape (n_nodes,)."""
        return self.fit(X, y, graph, groups).labels_

    @warn_messages()
    def predict_proba(
        self, X: Any, graph: Any = None, *, same_graph: bool | None = None
    ) -> NDArray:
        """Return the clusters' posterior, of shape (n_nodes, n_clusters). It is not calibrated.

        The parameters are those of `predict`.
        """
        return self._run_inference(X, None, graph, same_graph)[1].estimates

    @override
    def _get_overrides(self) -> dict[str, Any]:
        cluster_count = {} if self.n_clusters is None else {"clusters": self.n_clusters}
        return super()._get_overrides() | cluster_count

    @override
    def _build_split(self, dataset: Dataset, settings: Settings, validation: Any) -> Split:
        return make_scoring_split(dataset)

    @override
    def _set_model(self, model: TrainedModel) -> None:
        super()._set_model(model)
        self.n_clusters_ = len(model.classes)

    @override
    def _decode_prediction(self, prediction: Prediction) -> NDArray:
        return super()._decode_prediction(prediction).astype(np.int64, copy=False)
