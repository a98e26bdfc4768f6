"""A trained model, bound to a dataset, that predicts on modified subgraphs of it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.inference import predict_problem, run_inference
from amgcn.artifacts.trained_model import TrainedModel
from amgcn.data.dataset import Dataset
from amgcn.explanations.columns import SourceColumns
from amgcn.explanations.subgraphs import Subgraph, collect_context
from amgcn.methods.base import MiniBatchMethod
from amgcn.methods.ensemble.model import Ensemble
from amgcn.methods.registry import get_method_class
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.diagnostics import collect_messages
from amgcn.training.devices import isolate_torch_state

# For models without a finite receptive field: the nodes that a subgraph has beside its context.
# They stand in for the rest of the graph when the model builds a kNN graph.
SIMILAR_NODE_COUNT = 100
RANDOM_NODE_COUNT = 200
MAX_SEARCHED_NODES = 50_000


class SubgraphPredictor:
    """Predict `dataset` with `model` once, and then any number of its modified subgraphs.

    Parameters
    ----------
    model : TrainedModel
    dataset : Dataset
    device : str
    same_graph : bool or None
        As in `run_inference`.

    Attributes
    ----------
    inputs : PreparedData
        The data, in the node order that the model predicts in.
    input_rows : ndarray of shape (n_nodes,)
        For each node of `dataset`, its index in `inputs`. All other attributes follow `inputs`.
    node_ids : ndarray of shape (n_nodes,)
    estimates : ndarray of shape (n_nodes, n_outputs)
        The probabilities or numbers for the unmodified data.
    parts : ndarray of shape (n_nodes,)
        Each node's part in the model's split, or "".
    columns : SourceColumns
    graph_names : list of str
        The user's graphs, then "feature" if the model has a fixed kNN graph.
    user_graphs : range
        The indices of the user's graphs in `graph_names`.
    hops : int or None
        The depth of the model's receptive field, or None if it has no limit.
    reads_labels : bool
        Whether training labels are inputs of the model.
    """

    def __init__(
        self, model: TrainedModel, dataset: Dataset, device: str, same_graph: bool | None = None
    ) -> None:
        self.model = model
        result = run_inference(model, dataset, device, same_graph)
        self.inputs = result.inputs
        self.problem = result.problem
        self.task = result.prediction.task
        self.estimates = result.prediction.estimates[result.order]
        self.parts = np.array(result.parts)[result.order]
        self.node_ids = dataset.ids[result.order]
        self.input_rows = np.argsort(result.order)
        self.columns = SourceColumns(self.inputs)

        method_class = get_method_class(model.settings.model)
        self.is_transductive = method_class.transductive
        self.hops = 1 if self.is_transductive else None
        if issubclass(method_class, MiniBatchMethod):
            with isolate_torch_state(self.problem.device), collect_messages(propagate=False):
                self.hops = method_class(self.problem).to(self.problem.device).hop_count
        # A user's model may have parameters for each node, which no subgraph would fit.
        self.needs_full_graph = self.hops is None and model.code_digest is not None
        self.reads_labels = issubclass(method_class, Ensemble) and model.depends_on_node_identity()
        self.graph_names = list(self.problem.graphs)
        self.graphs = list(self.problem.graphs.values())
        self.user_graphs = range(len(self.graphs))
        # Other models search for neighbours again in each subgraph.
        if "k" in model.settings.values and (self.hops is not None or self.needs_full_graph):
            self.graph_names.append("feature")
            self.graphs.append(self.problem.knn)

    def extract_subgraph(self, targets: Index, node_limit: int) -> Subgraph:
        """Return a subgraph whose first nodes are `targets`, and from which to predict them.

        A finite receptive field is extracted exactly. Otherwise, a graph of more than `node_limit`
        nodes is approximated by that many.
        """
        if self.hops is not None:
            return Subgraph.from_receptive_field(self.graphs, targets, max(self.hops, 2))
        node_count = self.problem.node_count
        if self.needs_full_graph or node_count <= node_limit:
            others = np.delete(np.arange(node_count), targets)
            return Subgraph.from_nodes(self.graphs, np.concatenate([targets, others]))
        context_limit = node_limit - SIMILAR_NODE_COUNT - RANDOM_NODE_COUNT
        context = collect_context(self.graphs, targets, context_limit)
        others = np.setdiff1d(self._sample_reference_nodes(targets[0]), context)
        return Subgraph.from_nodes(self.graphs, np.concatenate([context, others]))

    def _sample_reference_nodes(self, node: int) -> Index:
        """Return random nodes, and those whose features are the most similar to `node`'s."""
        from sklearn.metrics.pairwise import cosine_similarity

        node_count = self.problem.node_count
        sample_size = min(node_count, MAX_SEARCHED_NODES)
        sample = np.random.default_rng(0).choice(node_count, sample_size, replace=False)
        features = self.problem.features
        similarities = cosine_similarity(features[sample], features[[node]]).ravel()
        most_similar = sample[np.argsort(-similarities, kind="stable")[:SIMILAR_NODE_COUNT]]
        return np.union1d(most_similar, sample[:RANDOM_NODE_COUNT])

    def predict_subgraph(
        self, subgraph: Subgraph, features: Matrix, rows: Index, hidden_labels: Index | None = None
    ) -> NDArray:
        """Predict some nodes of `subgraph`.

        Parameters
        ----------
        subgraph : Subgraph
        features : array or sparse array of shape (n_nodes, n_features)
            The model's input for the subgraph's nodes.
        rows : ndarray of shape (n_rows,)
            The nodes to predict, as indices into the subgraph.
        hidden_labels : ndarray or None
            Nodes to treat as new, so that the model does not know their labels.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            Probabilities, or predicted numbers.
        """
        if self.is_transductive:
            return self._average_neighbours(subgraph, rows)
        assert self.inputs.training_rows is not None
        training_rows = self.inputs.training_rows[subgraph.nodes]
        nodes = subgraph.nodes
        if hidden_labels is not None:
            training_rows[hidden_labels] = -1
        has_knn_graph = len(self.graphs) > len(self.user_graphs)
        if self.needs_full_graph:  # restore the order of the nodes
            order = np.argsort(subgraph.nodes)
            rows = subgraph.nodes[rows]
            nodes = nodes[order]
            subgraph = Subgraph.from_nodes(subgraph.graphs, order)
            features = features[order]
            training_rows = training_rows[order]
        times = self.problem.times
        is_in_split = self.problem.is_in_split
        problem = replace(
            self.problem,
            features=features,
            graphs=dict(zip(self.problem.graphs, subgraph.graphs, strict=False)),
            stored_knn=subgraph.graphs[-1] if has_knn_graph else None,
            training_rows=training_rows,
            cache={},
            scored_rows=rows,
            times=None if times is None else times[nodes],
            is_in_split=None if is_in_split is None else is_in_split[nodes],
            origin=(self.problem, nodes),
        )
        with collect_messages(propagate=False):  # they were logged for the full graph
            return predict_problem(self.model, problem).estimates

    def _average_neighbours(self, subgraph: Subgraph, rows: Index) -> NDArray:
        """Stand in for a model that stores its outputs, by the mean output of the neighbours."""
        estimates = self.estimates
        edges = subgraph.sum_graphs(self.user_graphs)[rows]
        totals = edges @ estimates[subgraph.nodes] + estimates[:MAX_SEARCHED_NODES].mean(axis=0)
        return totals / (edges.sum(axis=1)[:, None] + 1)
