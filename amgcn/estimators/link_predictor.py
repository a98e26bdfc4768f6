"""`AMGCNLinkPredictor`, the scikit-learn interface of link prediction."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from amgcn.artifacts.link_model import LinkModel, LinkScorer
from amgcn.artifacts.link_tables import PairRows
from amgcn.artifacts.model_file import read_model_file
from amgcn.data.conversion import convert_to_dataset, is_pyg
from amgcn.data.edge_forms import to_graph_dict
from amgcn.data.frames import get_column_names, is_frame, materialize_stream
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.loading import (
    DEFAULT_TYPE,
    get_reader_schema,
    select_pair_columns,
    wrap_dataset,
)
from amgcn.data.links.splits import draw_link_split
from amgcn.estimators.base import PARAMETER_KEYS, build_pipeline
from amgcn.estimators.inputs import has_node_types, parse_names
from amgcn.estimators.saving import save_estimator
from amgcn.experiments.links import train_link_model
from amgcn.explanations.pairs import explain_pair
from amgcn.kernels.matrices import to_matrix
from amgcn.runtime.arrays import Index
from amgcn.runtime.diagnostics import warn_messages
from amgcn.runtime.errors import InputError
from amgcn.settings.source import DATASET_KEYS, DataSource
from amgcn.tasks.links import LINK_METRICS, ScoredPairs


class AMGCNLinkPredictor(BaseEstimator):
    """Link prediction within one node type or between two, with AM-GCN or another model.

    Parameters
    ----------
    model : str or type, default="amgcn"
        "amgcn", "auto", "gae", "adamic-adar", "similarity", or a module class with the constructor
        and outputs of `SFGCN`.
    k, epochs, lr, weight_decay, nhid1, nhid2, dropout, beta, theta : number, default=None
        AM-GCN's keys, as in `AMGCNClassifier`. None selects the default for link prediction.
    settings : dict, default=None
        Any other [Model_Setup] keys.
    validation_fraction : float, default=0.1
        The fraction of the links that selects the epoch and calibrates the scores.
    test_fraction : float, default=0
        The fraction of the links that `fit` holds out to measure `scores_`. Predictions read them.
    directed : bool, default=False
        Whether links within one type keep their direction.
    edge_time : str, list or dict, default=None
        The time column of the edge tables. The held-out links are then the latest.
    device : str, default="auto"
        "cpu", "cuda", "cuda:N", or "auto" for CUDA if it is available.
    random_state : int, RandomState instance or None, default=None
        The seed of the split and of training.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        0 for a non-link and 1 for a link: the columns of `predict_proba`.
    validation_scores_ : dict of str to float
        The average precision and the ROC-AUC on the validation links.
    scores_ : dict
        The test metrics and their "negatives", as in run.json. Empty without test links.
    history_ : list of dict
        The loss and the validation scores of each epoch.
    best_epoch_ : int
        The selected epoch.
    n_features_in_ : int
        The number of features of all node types.
    model_ : LinkModel
        The weights, the preprocessing and the resolved settings.

    Examples
    --------
    >>> import networkx as nx
    >>> from amgcn import AMGCNLinkPredictor
    >>> graph = nx.planted_partition_graph(3, 20, 0.6, 0.01, seed=0)
    >>> graph.remove_edges_from([(0, 1), (0, 59)])
    >>> predictor = AMGCNLinkPredictor("adamic-adar", random_state=0)
    >>> predictor = predictor.fit(None, graph=nx.to_scipy_sparse_array(graph))
    >>> within, between = predictor.predict_proba([(0, 1), (0, 59)])[:, 1]
    >>> bool(within > between)
    True
    """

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
        validation_fraction: float = 0.1,
        test_fraction: float = 0,
        directed: bool = False,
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
        self.test_fraction = test_fraction
        self.directed = directed
        self.edge_time = edge_time
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @warn_messages()
    def fit(self, X: Any, y: None = None, graph: Any = None, links: Any = None) -> Self:
        """Train on the nodes and the known links.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame}, dict, Data, HeteroData or None
            The node features, or a dict of them by node type, as in `AMGCNClassifier.fit`.
        y : None
            There are no labels.
        graph : graph, or dict of graphs, default=None
            The links, in any form of `AMGCNClassifier.fit`, and any other edges or similarity
            matrices. A key may be ``(source type, name, target type)``.
        links : key or graph, default=None
            The edges to predict, or their key in `graph`. The default is the only graph.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        if y is not None:
            raise InputError("y must be None; pass the links as graph=", parameter="y")
        for name, lower_bound in ("validation_fraction", "(0"), ("test_fraction", "[0"):
            value = getattr(self, name)
            if not 0 <= value < 1 or (lower_bound == "(0" and not value):
                raise InputError(
                    f"{name} must be in {lower_bound}, 1), got {value}", parameter=name, value=value
                )
        source = DataSource(task=LinkDataset.task, directed=self.directed)
        if names := parse_names("edge_time", self.edge_time):
            source = source.with_values({"edge_time": names})
        parameters = {key: getattr(self, key) for key in PARAMETER_KEYS}
        overrides = {key: value for key, value in parameters.items() if value is not None}
        pipeline = build_pipeline(self, {**(self.settings or {}), **overrides}, source)
        dataset = _convert_data(X, graph, links, source)
        if not dataset.splits:
            positions = dataset.compute_positions(pipeline.settings.seed)
            split = draw_link_split(positions, self.test_fraction, self.validation_fraction)
            dataset.splits = [split]
            dataset.has_drawn_splits = dataset.times is None

        self._result = train_link_model(pipeline, dataset)
        self._set_model(self._result.model)
        self._dataset = dataset
        self._scorer = self._result.scorer
        (run,) = self._result.document["runs"]
        self.validation_scores_ = self._result.methods[0].validation_scores
        keys = *LINK_METRICS, "negatives"
        self.scores_ = {key: run[key] for key in keys if run.get(key) is not None}
        self.history_ = run["history"]
        self.best_epoch_ = run["epoch"]
        self.n_features_in_ = dataset.column_count
        return self

    @warn_messages()
    def predict_proba(
        self, pairs: Any, X: Any = None, graph: Any = None, links: Any = None
    ) -> NDArray:
        """Score pairs of nodes, with every given link as an input.

        Parameters
        ----------
        pairs : array-like or DataFrame of shape (n_pairs, 2)
            The ids of each source and target, or their row numbers if the nodes have no ids. An
            ``edge_index`` of shape (2, n_pairs) is accepted too, unless it has 2 pairs.
        X, graph, links : default=None
            New data, as in `fit`; it may have new nodes. The default is the data of `fit`.

        Returns
        -------
        probabilities : ndarray of shape (n_pairs, 2)
            The second column is the score of pairs.csv, and the first is 1 minus it.
        """
        scorer = self._get_scorer(X, graph, links)
        scores = scorer.predict_scores(_convert_pairs(pairs, scorer.dataset))
        return np.column_stack([1 - scores, scores])

    @warn_messages()
    def decision_function(
        self, pairs: Any, X: Any = None, graph: Any = None, links: Any = None
    ) -> NDArray:
        """Return the logit of each score of `predict_proba`, in shape (n_pairs,)."""
        scorer = self._get_scorer(X, graph, links)
        return scorer.predict_logits(_convert_pairs(pairs, scorer.dataset))

    def predict(self, pairs: Any, X: Any = None, graph: Any = None, links: Any = None) -> NDArray:
        """Return 1 for each pair whose score in `predict_proba` exceeds 0.5, and otherwise 0."""
        return (self.decision_function(pairs, X, graph, links) > 0).astype(np.int64)

    def score(self, pairs: Any, y: Any) -> float:
        """Return the average precision among `pairs`, of which `y` marks the links with 1."""
        logits = self.decision_function(pairs)
        is_link = np.asarray(y).astype(bool)
        if is_link.shape != logits.shape or is_link.all() or not is_link.any():
            raise InputError(
                f"y must have shape {logits.shape} and both 0 and 1, got shape {is_link.shape} "
                f"with {is_link.sum()} link(s)",
                parameter="y",
            )
        return float(ScoredPairs(logits[is_link], logits[~is_link]).compute_precisions().mean())

    @warn_messages()
    def predict_links(
        self, count: int = 10, X: Any = None, graph: Any = None, links: Any = None
    ) -> dict[str, NDArray]:
        """Find each source node's best candidates that are not yet links.

        Parameters
        ----------
        count : int, default=10
            The number of candidates for each node.
        X, graph, links : default=None
            New data, as in `predict_proba`.

        Returns
        -------
        columns : dict of str to ndarray
            The columns of links.csv, which ``pandas.DataFrame`` accepts. Ids are strings, and row
            numbers are integers. `candidate_search_` is set to the search's summary and recall.
        """
        if not isinstance(count, int | np.integer) or count < 1:
            raise InputError(
                f"count must be a positive integer, got {count!r}", parameter="count", value=count
            )
        scorer = self._get_scorer(X, graph, links)
        candidates = scorer.find_candidates(int(count))
        self.candidate_search_ = candidates.summary
        ids = [
            np.arange(nodes.node_count) if nodes.nodes is None else nodes.nodes
            for nodes in scorer.dataset.nodes.values()
        ]
        return PairRows.from_candidates(np.concatenate(ids), candidates).to_columns()

    @warn_messages()
    def explain(
        self, pairs: Any, X: Any = None, graph: Any = None, links: Any = None, top: int = 10
    ) -> list[dict[str, Any]]:
        """Measure how much each link, similarity and column of a pair's nodes adds to its score.

        Parameters
        ----------
        pairs, X, graph, links
            As in `predict_proba`.
        top : int, default=10
            The number of inputs of each kind to try, for each node.

        Returns
        -------
        rows : list of dict
            The rows of explanations.csv, which ``pandas.DataFrame`` accepts.
        """
        scorer = self._get_scorer(X, graph, links)
        explanations = [
            explain_pair(self.model_, scorer, pair, top)
            for pair in _convert_pairs(pairs, scorer.dataset)
        ]
        return [
            {"source": item.source, "target": item.target, **effect._asdict()}
            for item in explanations
            for effect in item.effects
        ]

    @warn_messages()
    def save(self, folder: str | os.PathLike) -> Path:
        """Save the run in the format of ``--out``, and return the directory.

        `folder` must be new or empty. A loaded or unpickled estimator writes only model.pt.
        """
        check_is_fitted(self, "model_")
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
            The file holds no data. Pass it to each prediction, unless it was trained from files.
        """
        path = Path(path, "model.pt") if Path(path).is_dir() else Path(path)
        stored = read_model_file(path)
        if stored.get("task") != LinkDataset.task:
            raise InputError(
                f"{path} holds a model of nodes, which {cls.__name__} cannot load",
                parameter="path",
                value=path,
            )
        link_model = LinkModel.from_stored(stored, path, model)
        source = DataSource().with_values(link_model.source)
        settings = dict(link_model.settings.values)
        parameters = {key: settings.pop(key) for key in PARAMETER_KEYS if key in settings}
        estimator = cls(
            link_model.settings.model,
            random_state=settings.pop("seed"),
            settings=settings,
            directed=source.directed,
            edge_time=source.get_lines("edge_time") or None,
            **parameters,
        )
        estimator._set_model(link_model)
        return estimator

    def _set_model(self, model: LinkModel) -> None:
        self.model_ = model
        self.classes_ = np.array([0, 1])

    def _get_scorer(self, X: Any, graph: Any, links: Any) -> LinkScorer:
        """Return the model on this data or, if there is none, on the training data."""
        check_is_fitted(self, "model_")
        model = self.model_
        if not (X is None and graph is None and links is None):
            keys = {"task", "directed", "edge_time"} & model.source.keys()
            source = DataSource().with_values({key: model.source[key] for key in keys})
            dataset = _convert_data(X, graph, links, source, model.schema)
            return model.bind_data(dataset, str(self.device))
        if not hasattr(self, "_scorer"):
            if not hasattr(self, "_dataset") and DATASET_KEYS.isdisjoint(model.source):
                raise InputError("a loaded model holds no data: pass X and graph", parameter="X")
            self._dataset = getattr(self, "_dataset", None) or model.read_data({})
            self._scorer = model.bind_data(self._dataset, str(self.device))
        return self._scorer

    def __getstate__(self) -> dict[str, Any]:
        # These hold modules of derived classes, which `model_` and `_dataset` rebuild.
        omitted_names = "_result", "_scorer"
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in omitted_names}


def _convert_data(
    X: Any, graph: Any, links: Any, source: DataSource, schema: Mapping[str, Any] | None = None
) -> LinkDataset:
    """Convert the arguments of `fit`. For a fitted model, `schema` is that of its training data."""
    X = materialize_stream(X)
    type_schema = get_reader_schema(schema)
    is_typed = type_schema or source.edge_time or is_pyg(X) or has_node_types(X, graph, source)
    if is_typed or links is not None or len(to_graph_dict(graph)) > 1:
        from amgcn.data.typed_conversion import convert_to_typed_graph  # Arrow is slow to import

        typed_graph = convert_to_typed_graph(X, None, graph, source, type_schema, links=links)
        return LinkDataset.from_typed_graph(typed_graph, "the data", schema)
    if graph is None:
        raise InputError("link prediction requires the known links: pass graph=", parameter="graph")
    dataset = convert_to_dataset(
        X,
        None,
        graph,
        task=source.task,
        directed=source.directed,
        kinds=None if schema is None else schema["kinds"].get(DEFAULT_TYPE),
        model_classes=None if schema is None else (),
    )
    return LinkDataset.from_typed_graph(wrap_dataset(dataset), dataset.name, schema)


def _convert_pairs(pairs: Any, dataset: LinkDataset) -> Index:
    """Return the nodes of `dataset` that `pairs` names, in shape (n_pairs, 2)."""
    if is_frame(pairs):
        names = get_column_names(pairs)
        keys = getattr(pairs, "column_names", None) or list(pairs.columns)
        columns = select_pair_columns(names, dataset, "pairs")
        sources, targets = (np.asarray(pairs[keys[names.index(name)]]) for name in columns)
        return dataset.find_pairs(sources, targets, "pairs")
    array = to_matrix(pairs) if hasattr(pairs, "shape") else np.array(list(pairs), dtype=object)
    if not array.size:
        return np.empty((0, 2), np.int64)
    if array.ndim != 2 or 2 not in array.shape:
        raise InputError(
            f"pairs must have shape (n_pairs, 2), got {array.shape}", parameter="pairs"
        )
    sources, targets = array.T if array.shape[1] == 2 else array
    return dataset.find_pairs(sources, targets, "pairs")
