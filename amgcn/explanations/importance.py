"""Permutation importance (Breiman, 2001) of the columns and the graphs, on held-out nodes."""

import logging
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from amgcn.explanations.predictor import SubgraphPredictor
from amgcn.explanations.screening import screen_effects
from amgcn.explanations.subgraphs import Subgraph
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.progress import track_progress
from amgcn.utils import normalize

logger = logging.getLogger(__name__)

NODE_LIMIT = 30_000  # in the subgraph around the held-out nodes
MIN_SAMPLE_SIZE = 200  # held-out nodes
GROUP_COUNT = 32
REPEAT_COUNT = 3  # of each permutation, unless the columns need screening
MIN_PROBABILITY = 1e-7


class Importance(NamedTuple):
    """The increase of the held-out loss when one column or graph is permuted."""

    kind: Literal["column", "graph"]
    name: str
    importance: float


def compute_importances(predictor: SubgraphPredictor) -> list[Importance]:
    """Return the importance of each column, in the data's order, and then of each graph.

    The loss is the log loss or, for regression, the squared error divided by the variance.
    """
    nodes, targets = _select_held_out_nodes(predictor)
    subgraph, sample = _extract_sample(predictor, nodes)
    targets = targets[sample]
    features = predictor.problem.features[subgraph.nodes]
    columns = predictor.columns
    node_count = len(subgraph.nodes)
    repeat_count = REPEAT_COUNT if len(columns.names) <= GROUP_COUNT else 1
    generator = np.random.default_rng(0)
    permutations = [generator.permutation(node_count) for _ in range(repeat_count)]

    def compute_loss(graphs: Subgraph, inputs: Matrix) -> float:
        estimates = predictor.predict_subgraph(graphs, inputs, np.arange(len(sample)))
        return _compute_loss(predictor.task.name, targets, estimates)

    baseline = compute_loss(subgraph, features)

    def measure_groups(groups: list[Index]) -> NDArray:
        losses = np.zeros(len(groups))
        for order in permutations:
            donors = columns.table.select_rows(subgraph.nodes[order])
            for index, group in enumerate(track_progress("permuting columns", groups)):
                permuted = columns.transform_replaced(
                    subgraph.nodes, donors, [group], np.zeros(node_count, np.int64)
                )
                losses[index] += compute_loss(subgraph, permuted)
        return losses / repeat_count - baseline

    estimates = predictor.estimates[subgraph.nodes]
    neighbour_estimates = normalize(subgraph.sum_graphs(predictor.user_graphs)) @ estimates
    relevance = columns.compute_relevance(subgraph.nodes, estimates + neighbour_estimates)
    ranking = np.argsort(-relevance, kind="stable")
    values = screen_effects(ranking, measure_groups, GROUP_COUNT)[0][np.argsort(ranking)]
    importances = [
        Importance("column", name, float(value))
        for name, value in zip(columns.names, values, strict=True)
    ]
    for index, name in enumerate(predictor.graph_names):
        if index in predictor.user_graphs and not predictor.inputs.dataset.graphs:
            continue  # the data has no graph
        losses = [
            compute_loss(_permute_graph(subgraph, index, order), features) for order in permutations
        ]
        importances.append(Importance("graph", name, float(np.mean(losses) - baseline)))
    return importances


def _select_held_out_nodes(predictor: SubgraphPredictor) -> tuple[Index, NDArray]:
    """Return the nodes on which the loss is measured, and their targets as rows of estimates."""
    dataset = predictor.inputs.dataset
    task = predictor.task
    is_training = predictor.parts == "train"
    is_validation = predictor.parts == "validation"
    for description, is_selected in (
        ("outside the training and validation sets", ~is_training & ~is_validation),
        ("of the validation set", is_validation),
    ):
        nodes = np.flatnonzero(is_selected & dataset.labelled)
        if len(nodes):
            logger.info(f"importance is measured on the labelled nodes {description}")
            labels = task.encode_labels(dataset.labels[nodes], dataset.classes)
            if task.is_single_label:
                labels = labels[:, None] == np.arange(task.score_count)
            return nodes, labels.reshape(len(nodes), -1).astype(float)
    logger.info("no held-out node has a label, so importance is the change of the predictions")
    nodes = np.flatnonzero(~is_training | is_training.all())
    return nodes, predictor.estimates[nodes]


def _extract_sample(predictor: SubgraphPredictor, nodes: Index) -> tuple[Subgraph, Index]:
    """Return a subgraph of bounded size around a random sample of `nodes`, and the sample."""
    order = np.random.default_rng(0).permutation(len(nodes))
    if predictor.problem.node_count <= NODE_LIMIT:
        return predictor.extract_subgraph(nodes[order], NODE_LIMIT), order
    mean_degree = sum(graph.nnz for graph in predictor.graphs) / predictor.problem.node_count
    sample = order[: max(MIN_SAMPLE_SIZE, int(NODE_LIMIT / (1 + mean_degree) ** 2))]
    logger.info(f"importance is estimated from {len(sample):,} of those nodes")
    return predictor.extract_subgraph(nodes[sample], NODE_LIMIT), sample


def _permute_graph(subgraph: Subgraph, index: int, order: Index) -> Subgraph:
    """Return `subgraph` with the nodes of graph `index` relabelled, which keeps its structure."""
    # Boundary nodes have no edges, so only inner nodes are permuted among each other.
    inner_count = subgraph.inner_count
    order = np.concatenate([order[order < inner_count], order[order >= inner_count]])
    graphs = list(subgraph.graphs)
    graphs[index] = graphs[index][order][:, order].sorted_indices()
    return replace(subgraph, graphs=graphs)


def _compute_loss(task_name: str, targets: NDArray, estimates: NDArray) -> float:
    if task_name == "regression":
        return float(np.mean((estimates - targets) ** 2) / (targets.var() or 1))
    estimates = estimates.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    if task_name == "multi-label":
        return -float(np.mean(xlogy(targets, estimates) + xlogy(1 - targets, 1 - estimates)))
    return -float(xlogy(targets, estimates).sum(axis=1).mean())
