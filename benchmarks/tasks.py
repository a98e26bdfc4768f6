"""Print the test scores of several models, at default settings, on graphs of each task.

Usage: python -m benchmarks.tasks
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import DATA_DIRECTORY, print_header, print_row, run_amgcn

MODELS = "auto", "amgcn-plus", "amgcn", "gcn", "mlp"
RUN_COUNT = 3
TABLES = "--nodes {0}/nodes.csv --edges {0}/edges.csv"
GENES = (
    "--nodes {0}/features_for_BRCA.csv --labels {0}/BRCA_labels(0_1).csv "
    "--edges {0}/ppi_BRCA_plus_knn3.csv"
)
# By file: the options, with the path of its contents as {0}, and the metric.
CASES = {
    "cora.npz": ("-d {0} -l 20", "accuracy"),
    "genes_brca.zip": (GENES, "macro_f1"),
    "titles.zip": (f"{TABLES} --label field", "accuracy"),
    "humloc.zip": (f"{TABLES} --label locations --task multi-label", "average_precision"),
    "counties.zip": (f"{TABLES} --label margin --task regression", "r2"),
}


def print_scores(file_name: str, directory: Path) -> None:
    """Print the row of `file_name`. An archive is unpacked in `directory`."""
    template, metric = CASES[file_name]
    path = DATA_DIRECTORY / "other" / file_name
    if path.suffix == ".zip":
        shutil.unpack_archive(path, directory)
        path = directory / path.stem
    options = [option.format(path) for option in template.split()]
    cells = []
    for model in MODELS:
        runs = run_amgcn(*options, "--model", model, "--runs", RUN_COUNT).json["runs"]
        scores = [100 * run[metric] for run in runs]
        cells.append(f"{np.mean(scores):.1f} ± {np.std(scores):.1f}")
    print_row(path.stem, metric, *cells)


if __name__ == "__main__":
    print_header(f"Test scores (%) of {RUN_COUNT} seeds.", "Data", "Metric", *MODELS)
    with tempfile.TemporaryDirectory() as scratch_directory:
        for name in CASES:
            print_scores(name, Path(scratch_directory))
