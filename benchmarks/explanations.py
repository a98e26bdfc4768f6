"""The quality and speed of explanations: `python -m benchmarks.explanations NAME`.

planted   how often the cause that was planted in a generated graph ranks first
deletion  the change of a GCN's prediction when its top inputs are deleted, beside GNNExplainer's
million   the time to explain a node of a million-node graph with AM-GCN
"""

import argparse
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

from amgcn import AMGCNClassifier
from amgcn.artifacts.inference import run_inference
from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.explanations.explainer import Explainer
from amgcn.runtime.arrays import to_dense
from amgcn.studies.tables import Table
from benchmarks.generated import generate_low_rank_graph

NODE_COUNT = 3000
EXPLAINED_NODE_COUNT = 30
TOP = 5


class PlantedGraph(NamedTuple):
    """A generated graph. `causes` maps each node that has one cause to its kind and name."""

    features: pd.DataFrame
    labels: np.ndarray
    is_labelled: np.ndarray
    graph: sp.csr_array
    causes: dict[int, tuple[str, str]]


def generate_graph(cause: str, node_count: int = NODE_COUNT, seed: int = 0) -> PlantedGraph:
    """Return a random graph whose labels follow `cause`: "column", "neighbor" or "label"."""
    generator = np.random.default_rng(seed)
    features = pd.DataFrame(generator.normal(size=(node_count, 6))).add_prefix("c")
    is_labelled = generator.random(node_count) < 0.6
    pairs = generator.integers(node_count, size=(2 * node_count, 2))
    if cause == "label":  # each node has one partner, whose label it shares
        pairs = np.vstack([pairs[: node_count // 4], np.arange(node_count).reshape(-1, 2)])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    graph = sp.coo_array((np.ones(len(pairs)), pairs.T), (node_count, node_count)).tocsr()
    graph = (graph + graph.T).sign()
    nodes = np.flatnonzero(~is_labelled).tolist()
    if cause == "column":
        labels = features["c3"].to_numpy() > 0
        causes = dict.fromkeys(nodes, ("column", "c3"))
    elif cause == "neighbor":
        is_flagged = generator.random(node_count) < 0.08
        features["flag"] = is_flagged.astype(int)
        flagged_counts = graph @ is_flagged
        labels = flagged_counts > 0
        flagged_neighbours = (graph @ (is_flagged * np.arange(node_count))).astype(int)
        nodes = [node for node in nodes if flagged_counts[node] == 1 and not is_flagged[node]]
        causes = {node: ("neighbor", str(flagged_neighbours[node])) for node in nodes}
    else:
        labels = generator.integers(4, size=node_count // 2).repeat(2)
        causes = {node: ("label", str(node ^ 1)) for node in nodes if is_labelled[node ^ 1]}
    return PlantedGraph(features, labels.astype(int), is_labelled, graph, causes)


def measure_planted_causes() -> Table:
    """Explain correctly predicted unlabelled nodes, for each model and kind of cause."""
    rows = []
    for model in "amgcn", "auto":
        for cause in "column", "neighbor", "label":
            data = generate_graph(cause)
            estimator = AMGCNClassifier(model, random_state=0)
            estimator.fit(data.features, np.where(data.is_labelled, data.labels, -1), data.graph)
            is_correct = estimator.transduction_ == data.labels
            nodes = [node for node in data.causes if is_correct[node]][:EXPLAINED_NODE_COUNT]
            noise = abs(estimator.feature_importances_[[0, 1, 2, 4, 5]]).max()
            start = time.process_time()
            first = estimator.explain(nodes).groupby("node").first()
            seconds = (time.process_time() - start) / len(nodes)
            hits = [
                data.causes[int(node)] == (kind, name) for node, kind, name, _ in first.itertuples()
            ]
            accuracy = is_correct[~data.is_labelled].mean()
            figures = f"{accuracy:.0%}", f"{sum(hits) / len(nodes):.0%}", f"{noise:.3f}"
            rows.append([model, cause, *figures, f"{seconds:.2f}"])
            print(rows[-1], flush=True)
    header = ["Model", "Cause", "Accuracy", "Ranked first", "Noise importance", "Seconds per node"]
    return Table("Planted causes", header, rows)


class PygGcn(torch.nn.Module):
    """Our trained GCN, as PyG layers that take normalised edge weights."""

    def __init__(self, weights: dict[str, torch.Tensor], head: Callable) -> None:
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.head = head
        self.layers = torch.nn.ModuleList()
        for name in "first", "second":
            layer = GCNConv(*weights[f"{name}.weight"].shape, normalize=False)
            layer.load_state_dict(
                {"lin.weight": weights[f"{name}.weight"].T, "bias": weights[f"{name}.bias"]}
            )
            self.layers.append(layer.requires_grad_(False))

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, weight: torch.Tensor) -> Any:
        """Return each node's scores."""
        hidden = self.layers[0](x, edge_index, weight).relu()
        return self.head(self.layers[1](hidden, edge_index, weight).log_softmax(dim=1))


def run_gnn_explainer(explainer: Explainer, node: int) -> tuple[dict[str, list[int]], float]:
    """Return GNNExplainer's ranking of the node's columns and neighbours, and its CPU seconds.

    It runs for its default 100 epochs, on the node's two-hop subgraph only.
    """
    from torch_geometric import explain
    from torch_geometric.utils import from_scipy_sparse_matrix, k_hop_subgraph

    predictor = explainer.predictor
    problem = predictor.problem
    matrix = sp.coo_array(problem.get_propagation(problem.topology).T)
    edge_index, weight = from_scipy_sparse_matrix(matrix)
    start = time.process_time()
    nodes, edges, target, edge_mask = k_hop_subgraph(node, 2, edge_index, relabel_nodes=True)
    mode = "regression" if problem.task.name == "regression" else "multiclass_classification"
    peer = explain.Explainer(
        PygGcn(predictor.model.fitted_weights[0].weights, problem.task.apply_head),
        explain.GNNExplainer(),
        explanation_type="model",
        model_config={"mode": mode, "task_level": "node", "return_type": "raw"},
        node_mask_type="attributes",
        edge_mask_type="object",
    )
    x = torch.tensor(to_dense(problem.features[nodes.numpy()]))
    result = peer(x, edges, index=int(target), weight=weight[edge_mask])
    seconds = time.process_time() - start
    is_incoming = (edges[1] == target) & (edges[0] != target)
    order = result.edge_mask[is_incoming].argsort(descending=True)
    columns = result.node_mask[int(target)].argsort(descending=True).numpy()
    return {
        "column": predictor.inputs.preparation.retained_columns[columns].tolist(),
        "neighbor": nodes[edges[0][is_incoming][order]].tolist(),
    }, seconds


def compute_change(explainer: Explainer, node: int, items: dict[str, list[int]]) -> float:
    """Return the absolute change of the prediction, on the full graph, when `items` are deleted.

    A column's value becomes 0 in sparse data and the mean otherwise. A node loses all its edges.
    """
    predictor = explainer.predictor
    dataset = predictor.inputs.dataset
    features = dataset.features.copy()
    if sp.issparse(features):
        entries = slice(*features.indptr[node : node + 2])
        features.data[entries] *= ~np.isin(features.indices[entries], items["column"])
    else:
        features[node, items["column"]] = np.nanmean(features[:, items["column"]], axis=0)
    mask = sp.diags_array(~np.isin(range(dataset.node_count), items["neighbor"]), dtype=np.float32)
    graphs = {name: sp.csr_array(mask @ graph @ mask) for name, graph in dataset.graphs.items()}
    modified = replace(dataset, features=features, graphs=graphs)
    estimates = run_inference(
        predictor.model, modified, "cpu", same_graph=True
    ).prediction.estimates[node]
    output = predictor.estimates[node].argmax()
    return float(abs(estimates[output] - predictor.estimates[node, output]))


def compare_rankings(explainer: Explainer, node: int) -> list[float]:
    """Return the changes for our, GNNExplainer's and random items, and the two explainers' times.

    The other two delete as many items of each kind as ours. Random nodes are within two hops.
    """
    predictor = explainer.predictor
    start = time.process_time()
    effects = explainer.explain_node(int(np.argmax(predictor.input_rows == node))).effects
    seconds = time.process_time() - start
    names = {"column": predictor.columns.names, "neighbor": predictor.node_ids.tolist()}
    # A predicted number has no side to support, so the larger of its two sides is deleted.
    sides = effects[:TOP], effects[-TOP:]
    is_regression = predictor.task.name == "regression"
    top = max(sides[: 1 + is_regression], key=lambda side: abs(sum(e.effect for e in side)))
    ours = {kind: [names[kind].index(e.name) for e in top if e.kind == kind] for kind in names}
    ranking, peer_seconds = run_gnn_explainer(explainer, node)
    nearby = predictor.extract_subgraph(np.array([node]), 0).nodes[1:]
    generator = np.random.default_rng(node)
    shuffled = {
        "column": generator.permutation(len(names["column"])).tolist(),
        "neighbor": generator.permutation(nearby).tolist(),
    }
    changes = [
        compute_change(explainer, node, {kind: items[kind][: len(ours[kind])] for kind in names})
        for items in (ours, ranking, shuffled)
    ]
    return [*changes, seconds, peer_seconds]


def list_sources(directory: Path) -> dict[str, dict[str, Any]]:
    """Unpack the datasets into `directory`, and return the data keys of each."""
    data_directory = Path(os.environ.get("AMGCN_DATA", "data"), "other")
    for name in "genes_brca", "counties":
        shutil.unpack_archive(data_directory / f"{name}.zip", directory)
    genes = directory / "genes_brca"
    return {
        "Cora": {"dataset": str(data_directory / "cora.npz")},
        "genes_brca": {
            "nodes": str(genes / "features_for_BRCA.csv"),
            "edges": [str(genes / "ppi_BRCA_plus_knn3.csv")],
            "labels": str(genes / "BRCA_labels(0_1).csv"),
        },
        "counties": {
            "nodes": str(directory / "counties/nodes.csv"),
            "edges": [str(directory / "counties/edges.csv")],
            "label": "margin",
            "task": "regression",
        },
    }


def measure_deletion() -> Table:
    """Compare the explanations of a GCN on random test nodes of each dataset."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, keys in list_sources(Path(directory)).items():
            pipeline = TrainingPipeline.from_config(None, keys | {"model": "gcn"}, "cpu")
            dataset = pipeline.load_data()
            explainer = Explainer(pipeline.train_model(dataset).model, dataset, "cpu", True)
            predictor = explainer.predictor
            has_neighbours = np.diff(predictor.graphs[0].indptr) > 0
            candidates = np.flatnonzero((predictor.parts == "test") & has_neighbours)
            nodes = np.random.default_rng(0).permutation(candidates)[:EXPLAINED_NODE_COUNT].tolist()
            means = np.array([compare_rankings(explainer, node) for node in nodes]).mean(axis=0)
            ours, _, random, seconds, peer_seconds = means
            cells = [f"{mean:.3f}" for mean in means]
            ratios = f"{ours / random:.1f}×", f"{peer_seconds / seconds:.0f}×"
            rows.append([name, *cells[:3], ratios[0], *cells[3:], ratios[1]])
            print(rows[-1], flush=True)
    header = ["Graph", "Ours", "GNNExplainer", "Random", "Ours / random"]
    header += ["Our seconds", "GNNExplainer's", "Speed-up"]
    return Table("Mean change of the prediction after five deletions", header, rows)


def measure_million_nodes() -> Table:
    """Time the explanations of AM-GCN on a generated graph with 1% labelled nodes."""
    graph = generate_low_rank_graph(10**6)
    labels = np.where(np.arange(len(graph.labels)) % 100 == 0, graph.labels, -1)
    estimator = AMGCNClassifier(random_state=0).fit(graph.features, labels, graph.edges)
    seconds = []
    for nodes in *([node] for node in range(1, 12)), None:
        start = time.process_time()
        estimator.explain(nodes)
        seconds.append(time.process_time() - start)
    first, *others, importance = seconds
    row = [f"{value:.2f}" for value in (first, np.median(others), max(others), importance)]
    header = ["Loading and the first node", "Median node", "Slowest node", "Importance"]
    return Table("CPU seconds on a million nodes", header, [row])


if __name__ == "__main__":
    benchmarks = {
        "planted": measure_planted_causes,
        "deletion": measure_deletion,
        "million": measure_million_nodes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    warnings.simplefilter("ignore")
    print(benchmarks[parser.parse_args().benchmark]().to_markdown())
