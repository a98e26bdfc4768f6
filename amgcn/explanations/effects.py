"""The columns, neighbours and known labels that moved one node's prediction."""

from collections.abc import Callable
from itertools import batched
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.explanations.columns import BACKGROUND_QUANTILES
from amgcn.explanations.predictor import SubgraphPredictor
from amgcn.explanations.screening import screen_effects
from amgcn.runtime.arrays import Index, Matrix, to_dense
from amgcn.tasks import Task

CONTEXT_NODE_LIMIT = 1000
LABEL_HOPS = 2  # the known labels within this distance are candidates
# The size of one forward pass over copies of a neighbourhood.
MAX_BATCH_EDGES = 10**6
MAX_BATCH_ENTRIES = 2**23  # of the features
MIN_GROUP_COUNT = 32
MAX_GROUP_COUNT = 256
SCORE_TOLERANCE = 1e-5  # a smaller change of the model's float32 scores is rounding error


type EffectKind = Literal["column", "neighbor", "label"]


class Effect(NamedTuple):
    """The change of a prediction that is due to one input. Positive supports the prediction."""

    kind: EffectKind
    name: str  # a column's name or a node's id
    effect: float


class _Intervention(NamedTuple):
    """One modification of the neighbourhood. Nodes are indices into its subgraph."""

    columns: Index = np.empty(0, np.int64)
    quantile: int = 0  # the background row that replaces `columns`
    deleted_neighbours: Index = np.empty(0, np.int64)
    hidden_labels: Index | None = None


class NodeExplainer:
    """Explain the prediction of `node`, an index into `predictor.inputs`.

    An effect is the explained output minus that output without the input. The output is the
    probability of the predicted class, the mean probability of the predicted labels, or the
    predicted number.
    """

    def __init__(self, predictor: SubgraphPredictor, node: int) -> None:
        self.predictor = predictor
        self.node = node
        self.subgraph = predictor.extract_subgraph(np.array([node]), CONTEXT_NODE_LIMIT)
        self.features = predictor.problem.features[self.subgraph.nodes]
        self.output_weights = _get_output_weights(predictor.task, predictor.estimates[[node]])
        # A node's kNN neighbours are chosen for having its values, so a change of those values
        # applies to them too. That stands in for a new search.
        knn_graphs = range(len(predictor.user_graphs), len(predictor.graphs))
        self.replaced_nodes = np.arange(1)
        if knn_graphs:
            self.replaced_nodes = np.append(0, self.subgraph.list_neighbours(knn_graphs))
        self.batch_size = self._compute_batch_size()
        self.group_count = int(np.clip(self.batch_size, MIN_GROUP_COUNT, MAX_GROUP_COUNT))
        self.baseline = self._compute_outputs([_Intervention()])[0]

    def _compute_batch_size(self) -> int:
        """Return the number of copies of the neighbourhood that one forward pass takes."""
        if self.predictor.hops is None:  # such a model could link the copies to each other
            return 1
        inner_count = self.subgraph.inner_count
        edge_count = sum(graph.indptr[inner_count] for graph in self.subgraph.graphs)
        entry_count = self.features[:inner_count].size
        return max(
            1, min(MAX_BATCH_EDGES // (edge_count + 1), MAX_BATCH_ENTRIES // (entry_count + 1))
        )

    def compute_effects(self, top: int) -> list[Effect]:
        """Return the `top` largest effects of each kind, from most supportive to most opposed."""
        predictor = self.predictor
        subgraph = self.subgraph
        is_different = predictor.columns.compare_with_background(self.node)
        columns = self._screen_candidates(
            np.flatnonzero(is_different.any(axis=0)),
            lambda groups: self._measure_columns(groups, is_different),
        )
        neighbours = self._screen_candidates(
            subgraph.list_neighbours(predictor.user_graphs), self._measure_neighbours
        )
        labels: dict[int, float] = {}
        if predictor.reads_labels:
            is_labelled = predictor.parts[subgraph.nodes] == "train"
            adjacent = [index for index in neighbours if is_labelled[index]]
            nearby = subgraph.list_neighbours(predictor.user_graphs, LABEL_HOPS)
            others = nearby[is_labelled[nearby] & ~np.isin(nearby, adjacent)]
            labels = self._screen_candidates(others, self._measure_labels)
            for index in adjacent:  # a neighbour's effect excludes that of its label
                labels[index] = self._measure_labels([np.array([index])])[0]
                neighbours[index] -= labels[index]

        node_ids = predictor.node_ids[subgraph.nodes].tolist()
        effects = [
            *_select_largest("column", columns, predictor.columns.names, top),
            *_select_largest("neighbor", neighbours, node_ids, top),
            *_select_largest("label", labels, node_ids, top),
        ]
        estimates = predictor.estimates[self.node]
        slopes = estimates * (1 - estimates)  # of a probability, with respect to its score
        if predictor.task.name == "regression":
            slopes = np.array([predictor.task.scale])
        tolerance = SCORE_TOLERANCE * abs(self.output_weights) @ abs(slopes)
        effects = [item for item in effects if abs(item.effect) > tolerance]
        return sorted(effects, key=lambda item: -item.effect)

    def list_edges(self, effects: list[Effect]) -> list[tuple[str, str]]:
        """Return the edges among the node, the nodes of `effects`, and those that connect them."""
        ids = self.predictor.node_ids[self.subgraph.nodes]
        graph = self.subgraph.sum_graphs(self.predictor.user_graphs)
        is_neighbour = to_dense(graph[[0]])[0] != 0
        is_shown = np.isin(ids, [item.name for item in effects if item.kind != "column"])
        for index in np.flatnonzero(is_shown & ~is_neighbour):
            connectors = np.flatnonzero((to_dense(graph[:, [index]])[:, 0] != 0) & is_neighbour)
            is_shown[connectors[np.argmax(is_shown[connectors])]] = True
        is_shown[0] = True
        edges = sp.triu(graph[is_shown][:, is_shown], 1, format="coo")
        return list(
            zip(ids[is_shown][edges.row].tolist(), ids[is_shown][edges.col].tolist(), strict=True)
        )

    def _screen_candidates(
        self, candidates: Index, measure_groups: Callable[[list[Index]], NDArray]
    ) -> dict[int, float]:
        """Return the effects of those `candidates` that screening measures on their own."""
        effects, is_measured = screen_effects(candidates, measure_groups, self.group_count)
        return dict(zip(candidates[is_measured].tolist(), effects[is_measured], strict=True))

    def _measure_neighbours(self, groups: list[Index]) -> NDArray:
        interventions = [_Intervention(deleted_neighbours=group) for group in groups]
        return self.baseline - self._compute_outputs(interventions)

    def _measure_labels(self, groups: list[Index]) -> NDArray:
        interventions = [_Intervention(hidden_labels=group) for group in groups]
        return self.baseline - self._compute_outputs(interventions)

    def _measure_columns(self, groups: list[Index], is_different: NDArray) -> NDArray:
        """Average over the background rows. One that equals the node's values has no effect."""
        interventions = []
        weights = []
        for index, group in enumerate(groups):
            for quantile, count in self.predictor.columns.count_distinct_quantiles(group).items():
                if is_different[quantile, group].any():
                    interventions.append(_Intervention(group, quantile))
                    weights.append((index, count / len(BACKGROUND_QUANTILES)))
        group_indices, fractions = map(np.array, zip(*weights, strict=True))
        changes = self.baseline - self._compute_outputs(interventions)
        return np.bincount(group_indices, fractions * changes, len(groups))

    def _compute_outputs(self, interventions: list[_Intervention]) -> NDArray:
        """Return the explained output after each of `interventions`."""
        outputs = []
        for batch in batched(interventions, self.batch_size, strict=False):
            is_deleted = np.zeros((len(batch), len(self.subgraph.nodes)), bool)
            for mask, intervention in zip(is_deleted, batch, strict=True):
                mask[intervention.deleted_neighbours] = True
            copies = self.subgraph.replicate(len(batch), is_deleted, self.predictor.user_graphs)
            rows = self.subgraph.inner_count * np.arange(len(batch))
            estimates = self.predictor.predict_subgraph(
                copies, self._build_features(batch), rows, batch[0].hidden_labels
            )
            outputs.append(estimates @ self.output_weights)
        return np.concatenate(outputs)

    def _build_features(self, batch: tuple[_Intervention, ...]) -> Matrix:
        """Return the features of the copies, with each intervention's columns replaced."""
        indices = self.subgraph.get_copy_indices(len(batch))
        if not len(batch[0].columns):
            return self.features[indices]
        columns = self.predictor.columns
        copy_indices = np.repeat(np.arange(len(batch)), len(self.replaced_nodes))
        nodes = np.tile(self.replaced_nodes, len(batch))
        quantiles = np.array([intervention.quantile for intervention in batch])
        replaced = columns.transform_replaced(
            self.subgraph.nodes[nodes],
            columns.background.select_rows(quantiles[copy_indices]),
            [intervention.columns for intervention in batch],
            copy_indices,
        )
        positions = copy_indices * self.subgraph.inner_count + nodes
        indices[positions] = len(self.subgraph.nodes) + np.arange(len(nodes))
        if sp.issparse(self.features):
            return sp.vstack([self.features, sp.csr_array(replaced)], format="csr")[indices]
        return np.vstack([self.features, to_dense(replaced)])[indices]


def _select_largest(
    kind: EffectKind, effects: dict[int, float], names: list[str], top: int
) -> list[Effect]:
    indices = sorted(effects, key=lambda index: -abs(effects[index]))[:top]
    return [Effect(kind, names[index], float(effects[index])) for index in indices]


def _get_output_weights(task: Task, estimates: NDArray) -> NDArray:
    """Return the weights of the explained output, given one node's `estimates` as a row."""
    if task.name == "regression":
        return np.ones(1)
    prediction = task.decode_estimates(estimates)[0]
    if task.is_single_label:
        return (np.arange(task.score_count) == prediction).astype(float)
    if not prediction.any():  # what lowers the labels' probabilities supports having no label
        return np.full(task.score_count, -1 / task.score_count)
    return prediction / prediction.sum()
