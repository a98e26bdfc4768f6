"""Run speed benchmarks and print Markdown tables. Use an otherwise idle machine."""

import argparse
import platform
import tempfile
from pathlib import Path

import torch

from amgcn.training.devices import select_device
from benchmarks import approximate_knn, features, interfaces, published_best, scale, training

# Each benchmark takes the name of a device and a temporary directory.
DEFAULT_BENCHMARKS = {
    "process": training.benchmark_process,
    "epochs": training.benchmark_epochs,
    "baselines": training.benchmark_baselines,
    "plus": training.benchmark_plus,
    "knn": features.benchmark_knn,
    "readers": features.benchmark_readers,
}
BENCHMARKS = DEFAULT_BENCHMARKS | {
    "interfaces": interfaces.benchmark_interfaces,
    "studies": interfaces.benchmark_studies,
    "corafull": scale.benchmark_corafull,
    "wordnet": scale.benchmark_wordnet,
    "million": scale.benchmark_million_nodes,
    "large": scale.benchmark_large_graphs,
    "peer": scale.benchmark_peer,
    "approximate_knn": approximate_knn.benchmark_approximate_knn,
    "classes": scale.benchmark_class_counts,
    "ranks": scale.benchmark_ranks,
    "growth": scale.benchmark_growth,
    "published_best": published_best.benchmark_published_best,
}


def main() -> None:
    """Run the benchmarks named on the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"  {name:<15} {run.__doc__}" for name, run in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="*",
        choices=BENCHMARKS,
        metavar="NAME",
        help=f"benchmarks to run (default: {', '.join(DEFAULT_BENCHMARKS)})",
    )
    parser.add_argument("--device", default="auto", help="torch device (default: auto)")
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in arguments.names or DEFAULT_BENCHMARKS:
        with tempfile.TemporaryDirectory() as scratch_directory:
            BENCHMARKS[name](str(device), Path(scratch_directory))


if __name__ == "__main__":
    main()
