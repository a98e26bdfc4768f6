"""Accuracy on generated graphs that each have one source of class signal.

Usage: python -m benchmarks.signals run|render

run     trains the runs that have no record in results/signals/, and renders
render  writes results/signals.md from those records
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import chain, product
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from amgcn.cli import main as run_command
from amgcn.runtime.files import write_text
from amgcn.studies.records import RecordStore
from amgcn.studies.tables import Table
from benchmarks.generated import Graph, get_community_members
from benchmarks.timing import ROOT

RESULTS_DIRECTORY = ROOT / "results" / "signals"
BASELINES = "amgcn", "gcn", "mlp", "boosting"
FEATURE_COUNT = 16
EDGES_PER_NODE = 3
# The numbers of training, validation and test nodes, by node count and label budget.
SPLIT_SIZES = {
    (3000, "few"): (150, 150, 2700),
    (3000, "many"): (1200, 400, 1400),
    (400_000, "few"): (1000, 500, 20_000),
    (400_000, "many"): (20_000, 5000, 20_000),
}


def draw_noise(rng: Generator, node_count: int) -> NDArray:
    """Return standard normal features for `node_count` nodes."""
    return rng.standard_normal((node_count, FEATURE_COUNT), dtype=np.float32)


def draw_edges(rng: Generator, communities: NDArray, homophily: float = 0) -> NDArray:
    """Return edges that are drawn within one of `communities` with probability `homophily`."""
    sources = np.arange(len(communities)).repeat(EDGES_PER_NODE)
    offsets = rng.integers(np.bincount(communities)[communities[sources]])
    community_targets = get_community_members(communities, communities[sources], offsets)
    uniform_targets = rng.integers(len(communities), size=len(sources))
    targets = np.where(rng.random(len(sources)) < homophily, community_targets, uniform_targets)
    return np.column_stack([sources, targets])


def generate_feature_clusters(rng: Generator, node_count: int) -> Graph:
    """Return a graph whose classes are unions of clusters in feature space."""
    clusters = rng.integers(30, size=node_count)
    features = 1.2 * draw_noise(rng, 30)[clusters] + draw_noise(rng, node_count)
    return Graph(features, clusters % 3, draw_edges(rng, clusters))


def generate_column_interaction(rng: Generator, node_count: int) -> Graph:
    """Return a graph whose class is the sign of the product of two features."""
    features = draw_noise(rng, node_count)
    labels = (features[:, 0] * features[:, 1] > 0).astype(int)
    return Graph(features, labels, draw_edges(rng, labels))


def generate_neighbour_features(rng: Generator, node_count: int) -> Graph:
    """Return a graph whose class is the feature, of three, with the largest sum over neighbours."""
    features = draw_noise(rng, node_count)
    edges = draw_edges(rng, np.zeros(node_count, int))
    sums = np.zeros((node_count, 3))
    np.add.at(sums, edges.ravel(), features[edges[:, ::-1].ravel(), :3])
    return Graph(features, sums.argmax(axis=1), edges)


def generate_neighbour_labels(rng: Generator, node_count: int) -> Graph:
    """Return a homophilous graph with uninformative features."""
    labels = rng.integers(3, size=node_count)
    return Graph(draw_noise(rng, node_count), labels, draw_edges(rng, labels, 0.85))


def generate_degree(rng: Generator, node_count: int) -> Graph:
    """Return a graph whose class is the node's binned degree."""
    edges = draw_edges(rng, np.zeros(node_count, int))
    labels = np.digitize(np.bincount(edges.ravel()), [5, 7])
    return Graph(draw_noise(rng, node_count), labels, edges)


def generate_direction(rng: Generator, node_count: int) -> Graph:
    """Return a graph in which an edge between the two classes nearly always points to class 1."""
    labels = rng.integers(2, size=node_count)
    edges = rng.permuted(draw_edges(rng, labels), axis=1)
    is_reversed = (labels[edges[:, 0]] > labels[edges[:, 1]]) & (rng.random(len(edges)) < 0.95)
    edges[is_reversed] = edges[is_reversed, ::-1]
    return Graph(draw_noise(rng, node_count), labels, edges)


def generate_both_graphs(rng: Generator, node_count: int) -> Graph:
    """Return a graph whose classes require both the feature graph and the topology.

    One bit of the class is a union of feature clusters. The other is a community, which the
    features predict only weakly.
    """
    clusters = rng.integers(12, size=node_count)
    communities = rng.integers(2, size=node_count)
    features = draw_noise(rng, node_count)
    features[:, 4:] += 1.2 * draw_noise(rng, 12)[clusters, 4:]
    features[:, :4] += 0.6 * communities[:, None]
    return Graph(features, 2 * communities + clusters % 2, draw_edges(rng, communities, 0.85))


GENERATORS: dict[str, Callable[[Generator, int], Graph]] = {
    "feature-clusters": generate_feature_clusters,
    "column-interaction": generate_column_interaction,
    "neighbour-features": generate_neighbour_features,
    "neighbour-labels": generate_neighbour_labels,
    "degree": generate_degree,
    "direction": generate_direction,
    "both-graphs": generate_both_graphs,
}


def write_graph(path: Path, signal: str, node_count: int, split_sizes: tuple[int, ...]) -> None:
    """Write the graph of `signal`, with a split of `split_sizes`, to the .npz file `path`."""
    graph = GENERATORS[signal](np.random.default_rng(0), node_count)
    train, validation, test, unlabelled = np.split(np.arange(node_count), np.cumsum(split_sizes))
    graph.labels[unlabelled] = -1
    np.savez(path, **graph._asdict(), train_idx=train, val_idx=validation, test_idx=test)


def run_models(
    models: list[str], node_counts: list[int], signals: list[str], process_count: int
) -> None:
    """Store a record of each of `models` on each graph with one of `node_counts` and `signals`."""
    for (node_count, label_budget), signal in product(SPLIT_SIZES, signals):
        if node_count not in node_counts:
            continue
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, get_file_name(signal, node_count, label_budget))
            write_graph(path, signal, node_count, SPLIT_SIZES[node_count, label_budget])
            options = ["-d", str(path), "--models", *models, "--runs=1", f"--jobs={process_count}"]
            if signal == "direction":
                options.append("--directed")
            output_directory = RESULTS_DIRECTORY / path.stem
            if status := run_command(["compare", *options, "--out", str(output_directory)]):
                raise SystemExit(status)
    for path in RESULTS_DIRECTORY.glob("*/compare.*"):
        path.unlink()


def get_file_name(signal: str, node_count: int, label_budget: str) -> str:
    """Return the name of a graph's file, which is also its name in records."""
    return f"{signal}-{node_count}-{label_budget}.npz"


def render_table() -> None:
    """Write results/signals.md from the newest record of each graph and model."""
    records = chain.from_iterable(map(RecordStore, RESULTS_DIRECTORY.glob("*")))
    accuracies = {
        (record["dataset"], record["settings"]["model"]): 100 * record["accuracy"]
        for record in sorted(records, key=lambda record: record["time"])
    }
    rows = []
    for (node_count, label_budget), signal in product(SPLIT_SIZES, GENERATORS):
        dataset = get_file_name(signal, node_count, label_budget)
        scores = [accuracies.get((dataset, model), np.nan) for model in (*BASELINES, "auto")]
        margin = scores[-1] - np.max(scores[:-1])
        rows.append(
            [
                f"{node_count:,}",
                label_budget,
                signal.replace("-", " "),
                *("" if np.isnan(score) else f"{score:.1f}" for score in scores),
                "" if np.isnan(margin) else f"{margin:+.1f}",
            ]
        )
    table = Table(
        "Test accuracy (%) of one run at default settings. An empty cell is not measured.",
        ["Nodes", "Labels", "Signal", *BASELINES, "auto", "auto minus the best"],
        rows,
    )
    write_text(RESULTS_DIRECTORY.with_suffix(".md"), table.to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(epilog=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["run", "render"])
    parser.add_argument("--models", nargs="+", default=[*BASELINES, "auto"])
    parser.add_argument("--nodes", nargs="+", type=int, default=[3000, 400_000])
    parser.add_argument("--signals", nargs="+", choices=GENERATORS, default=list(GENERATORS))
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.command == "run":
        run_models(arguments.models, arguments.nodes, arguments.signals, arguments.jobs)
    render_table()
