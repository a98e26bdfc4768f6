"""Benchmarks of time and memory on large graphs, from reading files to writing predictions."""

import json
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse as sp

from amgcn.configuration.resolution import resolve_settings
from amgcn.training.experiment import Experiment
from amgcn.training.loading import load_training_data
from benchmarks.generated import (
    Graph,
    generate_low_rank_graph,
    generate_many_class_graph,
    generate_power_law_graph,
)
from benchmarks.timing import DATA_DIRECTORY, ROOT, print_header, print_row, run_amgcn, run_python

COLUMNS = (
    "Data",
    "Model",
    "Seconds",
    "Peak GB",
    "Unreclaimable GB",
    "Epochs",
    "Validation accuracy",
    "Test accuracy",
    "kNN recall",
)
TORCHRUN = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"


def benchmark_corafull(device: str, scratch_directory: Path) -> None:
    """Time CoraFull's graph and released settings, with generated features of 0.5% density."""
    shutil.unpack_archive(DATA_DIRECTORY / "other/coraml-without-features.zip", scratch_directory)
    rng = np.random.default_rng(0)
    with (scratch_directory / "coraml/coraml.feature").open("w") as file:
        for _ in range(19_793):
            digits = np.where(rng.random(8_710) < 0.005, "1", "0")
            print(" ".join(digits.tolist()), file=file)
    options = "-d", "coraml", "-l", 40, "--data-dir", scratch_directory, "--device", device
    result = run_amgcn(*options, AMGCN_CACHE=str(scratch_directory / "cache"))
    print_header(
        "CoraFull's graph with generated features, cold cache.", "Epochs", "Minutes", "Peak GB"
    )
    print_row(len(result.json["runs"][0]["history"]), result.seconds / 60, result.peak_gigabytes)


def benchmark_wordnet(device: str, scratch_directory: Path) -> None:
    """Time WordNet's 117,659 nodes with default settings."""
    print_header("WordNet, from file to predictions.", *COLUMNS)
    for model in "amgcn", "amgcn-plus", "gcn", "mlp":
        _measure_run(DATA_DIRECTORY / "other/wordnet.npz", model, device)


def benchmark_million_nodes(device: str, scratch_directory: Path) -> None:
    """Time a million generated nodes: AM-GCN with a cold cache, then each model with a warm one."""
    print_header("Generated graphs, from file to predictions.", *COLUMNS)
    _measure_run(_write_graph(scratch_directory, 10**6, generate_power_law_graph), "amgcn", device)
    path = _write_graph(scratch_directory, 10**6)
    for model in "amgcn", "amgcn", "gcn", "mlp", "auto":
        _measure_run(path, model, device, cache_directory=scratch_directory / "cache")


def benchmark_large_graphs(device: str, scratch_directory: Path) -> None:
    """Time AM-GCN alone on WordNet and on the million nodes with hubs."""
    print_header("From file to predictions.", *COLUMNS)
    for path in _list_large_graphs(scratch_directory):
        _measure_run(path, "amgcn", device)


def benchmark_peer(device: str, scratch_directory: Path) -> None:
    """Time faiss and PyTorch Geometric on the graphs of `large`. Requires faiss-cpu."""
    if not find_spec("faiss"):
        raise SystemExit("the peer benchmark requires faiss: pip install faiss-cpu")
    columns = "Data", "Seconds", "Peak GB", "Epochs", "Validation accuracy", "Test accuracy"
    print_header("faiss and PyTorch Geometric, from preprocessed arrays to predictions.", *columns)
    for path in _list_large_graphs(scratch_directory):
        archive = scratch_directory / "peer.npz"
        _write_peer_input(path, archive)
        result = run_python("-m", "benchmarks.peer_pipeline", archive, scratch_directory, device)
        accuracies = (
            f"{100 * result.json[key]:.1f}" for key in ("validation_accuracy", "accuracy")
        )
        seconds = round(result.seconds)
        print_row(path.stem, seconds, result.peak_gigabytes, result.json["epochs"], *accuracies)


def _list_large_graphs(scratch_directory: Path) -> list[Path]:
    """Return the path of WordNet, and that of a new graph of a million nodes with hubs."""
    generated = _write_graph(scratch_directory, 10**6, generate_power_law_graph)
    return [DATA_DIRECTORY / "other/wordnet.npz", generated]


def _write_peer_input(path: Path, archive: Path) -> None:
    """Write the dataset at `path` to `archive`, with the package's preprocessing and split."""
    settings, source = resolve_settings(None, {"dataset": str(path)})
    dataset = load_training_data(source, settings)
    problem = Experiment(dataset, settings, "cpu").build_problem()
    features = problem.features
    arrays = {"features": features, "labels": dataset.labels, **dataset.splits[0].get_parts()}
    if sp.issparse(features):
        arrays.update(features=features.data, indices=features.indices, indptr=features.indptr)
    np.savez(archive, edges=np.column_stack(sp.triu(problem.topology).coords), **arrays)


def benchmark_ranks(device: str, scratch_directory: Path) -> None:
    """Time one and two single-threaded ranks on a million nodes."""
    print_header("One rank, then two.", *COLUMNS)
    path = _write_graph(scratch_directory, 10**6)
    one_rank_seconds, two_rank_seconds = (
        _measure_run(path, "amgcn", device, launcher=launcher, OMP_NUM_THREADS="1")
        for launcher in ((), TORCHRUN)
    )
    print(f"\nTwo ranks are {one_rank_seconds / two_rank_seconds:.2f} times as fast.")


def benchmark_growth(device: str, scratch_directory: Path) -> None:
    """Time 100,000, one million and ten million nodes. Requires 50 GB of disk space."""
    print_header("From file to predictions.", *COLUMNS)
    durations = [
        _measure_run(_write_graph(scratch_directory, node_count), "amgcn", device)
        for node_count in (10**5, 10**6, 10**7)
    ]
    ratios = (f"{larger / smaller:.1f}×" for smaller, larger in pairwise(durations))
    print("\nGrowth per tenfold step:", *ratios)


def benchmark_class_counts(device: str, scratch_directory: Path) -> None:
    """Time `auto` on 20,000 labelled nodes of 5, 10, 50 and 100 classes."""
    print_header("From file to predictions.", *COLUMNS)
    for class_count in 5, 10, 50, 100:
        path = scratch_directory / f"{class_count} classes.npz"
        np.savez(path, **generate_many_class_graph(20_000, class_count)._asdict())
        _measure_run(path, "auto", device)


def _write_graph(
    parent: Path, node_count: int, generate: Callable[[int], Graph] = generate_low_rank_graph
) -> Path:
    """Write a graph with 1% of its nodes labelled as .npy files, and return their directory."""
    graph = generate(node_count)
    graph.labels[node_count // 100 :] = -1
    directory = parent / f"{node_count:,} nodes ({generate.__name__.removeprefix('generate_')})"
    directory.mkdir()
    for name, array in graph._asdict().items():
        np.save(directory / name, array)
    return directory


def _measure_run(
    path: Path,
    model: str,
    device: str,
    *,
    cache_directory: Path | None = None,
    launcher: Sequence[str] = (),
    **environment: str,
) -> float:
    """Train `model` on `path` in a new process, print its row, and return its seconds.

    Without `cache_directory`, the cache is cold.
    """
    with tempfile.TemporaryDirectory() as directory, _sample_unreclaimable_memory() as samples:
        output_directory = Path(directory, "run")
        options = "-d", path, "--model", model, "--device", device, "--out", output_directory
        environment["AMGCN_CACHE"] = str(cache_directory or Path(directory, "cache"))
        result = run_python(*launcher, ROOT / "main.py", *options, **environment)
        document = json.loads((output_directory / "run.json").read_text(encoding="utf-8"))
    run = document["runs"][0]
    print_row(
        path.stem,
        model,
        round(result.seconds),
        result.peak_gigabytes,
        max(samples),
        len(run["history"]),
        f"{100 * run['validation_accuracy']:.1f}",
        f"{100 * document['accuracy']:.1f}",
        "".join(re.findall(r"search, recall ([\d.]+)", " ".join(document["notes"]))),
    )
    return result.seconds


@contextmanager
def _sample_unreclaimable_memory() -> Iterator[list[float]]:
    """Yield a list that receives the child processes' anonymous memory in GB, every 0.1 seconds.

    Linux only.
    """
    samples = [0.0]
    stop_event = threading.Event()

    def collect_samples() -> None:
        while not stop_event.wait(0.1):
            with suppress(psutil.Error):
                usages = (
                    child.memory_info() for child in psutil.Process().children(recursive=True)
                )
                samples.append(sum(usage.rss - usage.shared for usage in usages) / 1e9)

    threading.Thread(target=collect_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()
