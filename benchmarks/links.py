"""Link prediction on two drug-disease datasets, on Citeseer, and on a large generated graph.

It requires links/gdataset.zip, links/cdataset.zip, links/citeseer-train.npz and
links/citeseer-heart.npz in the data directory; docs/links.md describes them.
"""

import argparse
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from amgcn.tasks.links import compute_ranks
from benchmarks.generated import generate_low_rank_graph
from benchmarks.timing import DATA_DIRECTORY, ProcessResult, print_header, print_row, run_amgcn

LINK_DIRECTORY = DATA_DIRECTORY / "links"
MODELS = "auto", "amgcn", "gae", "adamic-adar", "similarity"
FOLD_COUNT = 10
SEEDS = 0, 1, 2


def train_links(model: str, *arguments: object, **environment: str) -> tuple[ProcessResult, float]:
    """Train `model` in a new process, and return its result and its CPU seconds."""
    before = os.times()
    result = run_amgcn("--task", "link-prediction", "--model", model, *arguments, **environment)
    after = os.times()
    user_seconds = after.children_user - before.children_user
    return result, user_seconds + after.children_system - before.children_system


def measure_drugs(name: str, model: str, directory: Path) -> None:
    """Print the scores of `model` over ten folds of all pairs of the dataset `name`."""
    with zipfile.ZipFile(LINK_DIRECTORY / f"{name}.zip") as archive:
        archive.extractall(directory)
    tables = next(directory.rglob("treats.csv")).parent
    options: list[object] = ["--links", tables / "treats.csv", "--folds", FOLD_COUNT]
    for node_type in "drug", "disease":
        options += ["--nodes", f"{node_type}={tables / f'{node_type}s.csv'}"]
        options += ["--edges", tables / f"{node_type}_similarity.csv"]
    result, cpu_seconds = train_links(model, *options)
    scores = (
        f"{result.json[metric]:.3f} ± {result.json[f'{metric}_std']:.3f}"
        for metric in ("average_precision", "roc_auc", "mrr")
    )
    print_row(name, model, *scores, result.seconds / FOLD_COUNT, cpu_seconds / FOLD_COUNT)


def measure_citeseer(model: str, part: str, directory: Path) -> None:
    """Print the mean reciprocal rank of `model` among HeaRT's negatives of `part`, by seed."""
    with np.load(LINK_DIRECTORY / "citeseer-heart.npz") as arrays:
        links = arrays[f"{part}_positive"]
        negatives = arrays[f"{part}_negative"]
    pairs = np.concatenate([links, negatives.reshape(-1, 2)])
    np.savetxt(directory / "pairs.csv", pairs, "%d", ",", header="source,target", comments="")
    queries = np.arange(len(links))
    scores = []
    cpu_seconds = []
    for seed in SEEDS:
        run = directory / f"run-{seed}"
        options = "-d", LINK_DIRECTORY / "citeseer-train.npz", "--seed", seed, "--out", run
        cpu_seconds.append(train_links(model, *options, "--set", "candidates=0")[1])
        document = run_amgcn("predict", run, "--pairs", directory / "pairs.csv").json
        link_scores, other_scores = np.split(
            np.array(document["predictions"]["score"]), [len(links)]
        )
        ranks = compute_ranks(
            link_scores, queries, other_scores, queries.repeat(negatives.shape[1])
        )
        scores.append((1 / ranks).mean())
    by_seed = ", ".join(f"{score:.3f}" for score in scores)
    print_row(model, f"{np.mean(scores):.3f}", by_seed, float(np.mean(cpu_seconds)))


def measure_scale(node_count: int, model: str, directory: Path) -> None:
    """Print the cost of `model` from a generated graph's file to links.csv, with an empty cache."""
    np.savez(directory / "graph.npz", **generate_low_rank_graph(node_count)._asdict())
    options = "-d", directory / "graph.npz", "--out", directory / "run"
    result, cpu_seconds = train_links(model, *options, AMGCN_CACHE=str(directory / "cache"))
    document = result.json
    print_row(
        f"{node_count:,}",
        model,
        round(result.seconds),
        round(cpu_seconds),
        result.peak_gigabytes,
        document["roc_auc"],
        f"{document['candidates']['recall']:.2f} ({document['candidates']['recall_nodes']} nodes)",
    )


def main() -> None:
    """Print a Markdown table for each benchmark on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["gdataset", "cdataset", "citeseer", "scale"])
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--part", default="test", choices=["validation", "test"], help="of HeaRT")
    parser.add_argument("--nodes", type=int, default=1_000_000, help="of the generated graph")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name == "citeseer":
            print_header(
                f"Citeseer, {arguments.part} pairs", "Model", "MRR", "Seeds", "CPU seconds"
            )
        elif name == "scale":
            columns = "Seconds", "CPU seconds", "Peak GB", "ROC-AUC", "Recall"
            print_header("From file to candidates", "Nodes", "Model", *columns)
        else:
            columns = "Average precision", "ROC-AUC", "MRR", "Seconds", "CPU seconds"
            print_header("Ten folds; the times are per fold", "Data", "Model", *columns)
        for model in arguments.models:
            with tempfile.TemporaryDirectory() as directory:
                if name == "citeseer":
                    measure_citeseer(model, arguments.part, Path(directory))
                elif name == "scale":
                    measure_scale(arguments.nodes, model, Path(directory))
                else:
                    measure_drugs(name, model, Path(directory))


if __name__ == "__main__":
    main()
