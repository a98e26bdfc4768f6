"""Benchmark of every command and estimator, for each task, with default settings."""

import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import amgcn
from benchmarks.generated import generate_low_rank_graph
from benchmarks.timing import print_header, print_row, run_amgcn, time_function

# The large size, and its training period, are above the thresholds for batches and for the cache.
NODE_COUNTS = 3_000, 70_000
FEATURE_COUNT = 40
LABELLED_FRACTION = 0.1
MODELS = "amgcn", "auto"


class Job(NamedTuple):
    """A task's options on the command line, and the estimator with its keywords."""

    options: tuple[str, ...]
    estimator: str
    keywords: dict[str, Any]
    label: str | None = None


JOBS = {
    "classification": Job((), "AMGCNClassifier", {}, "topic"),
    "regression": Job(("--task", "regression"), "AMGCNRegressor", {}, "price"),
    "relation and time": Job(
        ("--relation", "shop", "--time", "day"),
        "AMGCNClassifier",
        {"relations": "shop", "time": "day"},
        "topic",
    ),
    "clustering": Job(("--task", "clustering"), "AMGCNClusterer", {}),
    "links": Job(("--task", "link-prediction"), "AMGCNLinkPredictor", {}),
}


def benchmark_interfaces(device: str, scratch_directory: Path) -> None:
    """Time training, `predict`, `explain` and the estimator on tables, for each task."""
    print_header(
        "Seconds.", "Nodes", "Task", "Model", "Training", "`fit`", "`predict`", "`explain`"
    )
    for node_count in NODE_COUNTS:
        for task in JOBS:
            for model in MODELS:
                durations = time_job(JOBS[task], model, node_count, device, scratch_directory)
                print_row(f"{node_count:,}", task, model, *durations)


def time_job(job: Job, model: str, node_count: int, device: str, directory: Path) -> list[float]:
    """Return the seconds of each interface. Training has a cold cache, and the others its cache."""
    nodes, edges = generate_tables(job, node_count)
    directory = directory / "job"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    data_options = _write_tables(nodes, edges, directory)
    label_options = ("--label", job.label) if job.label else ()
    training_options = *data_options, *label_options, *job.options, "--model", model
    is_link_task = job.estimator == "AMGCNLinkPredictor"
    subject = ("--pair", 0, 1) if is_link_task else ("--node", node_count - 1)

    def time_command(name: str, *arguments: object) -> float:
        options = "--device", device, "--out", directory / name
        return run_amgcn(*arguments, *options, AMGCN_CACHE=str(directory / "cache")).seconds

    training_seconds = time_command("run", *training_options)
    estimator = getattr(amgcn, job.estimator)(model, device=device, **job.keywords)
    labels = nodes.pop(job.label) if job.label else None
    with patch.dict(os.environ, AMGCN_CACHE=str(directory / "cache")):
        fit_seconds = time_function(lambda: estimator.fit(nodes, labels, graph=edges.T), 1)
    return [
        training_seconds,
        fit_seconds,
        time_command("scored", "predict", directory / "run"),
        time_command("explained", "explain", directory / "run", *subject),
    ]


def benchmark_studies(device: str, scratch_directory: Path) -> None:
    """Time `compare` and `tune` on the small tables, and their resumption when finished."""
    print_header("Seconds.", "Command", "First call", "Second call")
    job = JOBS["classification"]
    data_options = _write_tables(*generate_tables(job, NODE_COUNTS[0]), scratch_directory)
    for command in "compare", "tune":
        options = "--label", job.label, "--device", device, "--out", scratch_directory / command
        print_row(command, *(run_amgcn(command, *data_options, *options).seconds for _ in range(2)))


def generate_tables(job: Job, node_count: int) -> tuple[pd.DataFrame, NDArray]:
    """Return the node table of `job`, with numbers and a category, and the (n_edges, 2) edges."""
    features, classes, edges = generate_low_rank_graph(node_count, FEATURE_COUNT)
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame(features.round(4)).add_prefix("x").rename_axis("id")
    nodes["colour"] = rng.choice(["red", "green", "blue"], node_count)
    if "relations" in job.keywords:
        nodes["shop"] = np.char.add(
            "s", rng.integers(node_count // 20, size=node_count).astype(str)
        )
        nodes["day"] = np.sort(rng.integers(365, size=node_count))
    if job.label:
        labels = {"topic": np.char.add("t", classes.astype(str)), "price": classes + features[:, 0]}
        is_labelled = rng.random(node_count) < LABELLED_FRACTION
        nodes[job.label] = pd.Series(labels[job.label]).where(is_labelled)
    return nodes, edges


def _write_tables(nodes: pd.DataFrame, edges: NDArray, directory: Path) -> tuple[object, ...]:
    """Write two CSV files to `directory`, and return the options that name them."""
    nodes.to_csv(directory / "nodes.csv")
    pd.DataFrame(edges, columns=["source", "target"]).to_csv(directory / "edges.csv", index=False)
    return "--nodes", directory / "nodes.csv", "--edges", directory / "edges.csv"
