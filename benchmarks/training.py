"""Benchmarks of training, against the literal implementation and PyTorch Geometric."""

import shutil
import statistics
from pathlib import Path

from amgcn.data import catalog
from benchmarks.timing import ROOT, print_header, print_row, run_amgcn, run_python

DATASETS = "citeseer", "uai", "acm", "BlogCatalog", "flickr"


def benchmark_process(device: str, scratch_directory: Path) -> None:
    """Time a complete process on Citeseer, against the literal implementation."""
    options = "-d", "citeseer", "-l", 20, "--device", device
    cold_result, *warm_results = (
        run_amgcn(*options, AMGCN_CACHE=str(scratch_directory / "cache")) for _ in range(4)
    )
    warm_result = sorted(warm_results, key=lambda result: result.seconds)[1]
    path = catalog.find_local_dataset("citeseer", None) or catalog.download_dataset(
        "citeseer", None
    )
    if path.is_file():
        shutil.unpack_archive(path, scratch_directory)
        path = scratch_directory / "citeseer"
    literal = run_python("-m", "benchmarks.authors_process", path, device)
    print_header("Citeseer as a whole process.", "", "Seconds", "Peak GB", "Last loss", "Speed-up")
    print_row("Literal", literal.seconds, literal.peak_gigabytes, f"{literal.json[-1][0]:.4f}", 1)
    for title, result in ("Ours, cold cache", cold_result), ("Ours, warm cache", warm_result):
        print_row(
            title,
            result.seconds,
            result.peak_gigabytes,
            f"{result.json['runs'][0]['history'][-1]['loss']:.4f}",
            literal.seconds / result.seconds,
        )


def benchmark_epochs(device: str, scratch_directory: Path) -> None:
    """Time an epoch of AM-GCN in each implementation, and of an edited AM-GCN."""
    print_header("Seconds per epoch.", "", "Ours", "Edited", "Tuned PyG", "Usual PyG", "Literal")
    rows = []
    for dataset in DATASETS:
        durations = [
            _time_epoch("ours", dataset, device, 15),
            _time_epoch("ours", dataset, device, 9, f"{ROOT}/benchmarks/edited.py:Residual"),
            _time_tuned_epoch(dataset, device),
            _time_epoch("usual", dataset, device, 3),
            _time_epoch("literal", dataset, device, 1),
        ]
        print_row(dataset, *durations)
        rows.append(durations)
    means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
    print_row("Geometric mean, over ours", *(f"{mean / means[0]:.1f}×" for mean in means))


def benchmark_baselines(device: str, scratch_directory: Path) -> None:
    """Time an epoch of GCN, ChebNet, GAT and MixHop, against PyG."""
    print_header("Milliseconds per epoch.", "Data", "Model", "Ours", "PyG", "Speed-up")
    for dataset, pyg_epoch_count in ("citeseer", 9), ("flickr", 3):
        for model in "gcn", "chebnet", "gat", "mixhop":
            our_ms = 1000 * _time_epoch("ours", dataset, device, 15, model)
            pyg_ms = 1000 * _time_epoch("pyg", dataset, device, pyg_epoch_count, model)
            print_row(dataset, model, f"{our_ms:.1f}", f"{pyg_ms:.1f}", pyg_ms / our_ms)


def benchmark_plus(device: str, scratch_directory: Path) -> None:
    """Time a process of AM-GCN+ with its default settings, against one of AM-GCN."""
    print_header("Seconds as a whole process.", "", "AM-GCN", "AM-GCN+, default setting", "Ratio")
    for dataset in DATASETS:
        options = "-d", dataset, "--device", device
        amgcn = run_amgcn(*options)
        plus = run_amgcn(*options, "--config", ROOT / "config/amgcn-plus/default.ini")
        print_row(dataset, amgcn.seconds, plus.seconds, plus.seconds / amgcn.seconds)


def _time_epoch(
    implementation: str, dataset: str, device: str, epoch_count: int, model: str = "amgcn"
) -> float:
    """Return the seconds per epoch of `implementation`, measured in a new process."""
    return run_python(
        "-m", "benchmarks.implementations", implementation, dataset, model, device, epoch_count
    ).json


def _time_tuned_epoch(dataset: str, device: str) -> float:
    """Return the seconds per epoch of tuned PyG, with the faster layout of the features."""
    seconds = _time_epoch("tuned-sparse", dataset, device, 5)
    if dataset in ("uai", "acm") or device != "cpu":  # otherwise dense features are far slower
        seconds = min(seconds, _time_epoch("tuned-dense", dataset, device, 3))
    return seconds
