"""Clustering scores on public graphs and tissue sections, and the cost of a generated section.

The sections and `scale` require the spatial extra.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.tasks import format_score
from benchmarks.timing import DATA_DIRECTORY, ROOT

# The methods were designed on the first six graphs and on all the sections.
GRAPHS = {
    "acm": "acm",
    "citeseer": "citeseer",
    "cora": DATA_DIRECTORY / "other/cora.npz",
    "photo": DATA_DIRECTORY / "suite/photo.npz",
    "dblp-authors": DATA_DIRECTORY / "other/dblp-authors.npz",
    "flickr": "flickr",
    "uai": "uai",
    "BlogCatalog": "BlogCatalog",
    "computers": DATA_DIRECTORY / "suite/computers.npz",
    "coauthor-cs": DATA_DIRECTORY / "suite/coauthor-cs.npz",
}
SECTIONS = "dlpfc151510", "starmap_bz5", "starmap_bz9", "osmfish"
MODELS = "auto", "amgcn", "kmeans", "leiden"
DOMAIN_COUNT = 8
CELL_TYPE_COUNT = 12
GENE_COUNT = 300


def score_dataset(name: str, model: str, run_count: int) -> str:
    """Return the score of `model` on the dataset `name` with the true number of clusters."""
    if name in SECTIONS:
        metric = "adjusted_rand_index"
        overrides = {"dataset": str(DATA_DIRECTORY / f"spatial/{name}.h5ad"), "label": "domain"}
    else:
        metric = "accuracy"
        overrides = {"dataset": str(GRAPHS[name])}
    overrides |= {"task": "clustering", "model": model}
    pipeline = TrainingPipeline.from_config(None, overrides, run_count=run_count)
    dataset = pipeline.load_data()
    pipeline.settings = pipeline.settings.with_values({"clusters": len(dataset.classes)})
    start_time = time.process_time()
    scores = pipeline.train_model(dataset).document.scores
    seconds = (time.process_time() - start_time) / run_count
    mean, std = (format_score(metric, scores[key]) for key in (metric, f"{metric}_std"))
    return f"{mean} ± {std} ({seconds:.0f} CPU seconds per run)"


def write_section(path: Path, cell_count: int) -> None:
    """Write a section of wavy layers, which differ only in their mixtures of cell types."""
    import anndata

    rng = np.random.default_rng(0)
    type_means = rng.gamma(0.3, 1, (CELL_TYPE_COUNT, GENE_COUNT))
    type_shares = rng.dirichlet(np.full(CELL_TYPE_COUNT, 0.5), DOMAIN_COUNT)
    positions = rng.random((cell_count, 2))
    depths = (positions[:, 1] + 0.05 * np.sin(8 * positions[:, 0])) % 1
    domains = (DOMAIN_COUNT * depths).astype(int)
    types = (rng.random((cell_count, 1)) > type_shares.cumsum(axis=1)[domains, :-1]).sum(axis=1)
    blocks = [
        sp.csr_matrix(rng.poisson(type_means[block]).astype(np.float32))
        for block in np.array_split(types, cell_count // 10_000 + 1)
    ]
    adata = anndata.AnnData(sp.vstack(blocks), obsm={"spatial": positions})
    adata.obs["domain"] = domains
    adata.write_h5ad(path)


def measure_scale(cell_count: int, model: str) -> str:
    """Return the output and the cost of a process that clusters and saves a generated section."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "section.h5ad")
        write_section(path, cell_count)
        command = [sys.executable, str(ROOT / "main.py"), "-d", str(path), "--label", "domain"]
        command += ["--task", "clustering", "--clusters", str(DOMAIN_COUNT), "--model", model]
        environment = os.environ | {"AMGCN_CACHE": str(Path(directory, "cache"))}
        start_time = time.perf_counter()
        with subprocess.Popen(
            [*command, "--out", str(Path(directory, "run"))],
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        ) as process:
            last_line = "".join(list(process.stdout or ())[-1:]).strip()
            _, _, usage = os.wait4(process.pid, 0)
        return (
            f"{time.perf_counter() - start_time:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU "
            f"seconds, {usage.ru_maxrss * 1024 / 1e9:.2f} GB; {last_line}"
        )


def main() -> None:
    """Print one line for each dataset and model on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*GRAPHS, *SECTIONS], metavar="DATASET")
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--scale", nargs="+", type=int, metavar="CELLS", help="generate sections")
    arguments = parser.parse_args()
    for model in arguments.models:
        for cell_count in arguments.scale or ():
            print(f"{model}, {cell_count:,} cells: {measure_scale(cell_count, model)}", flush=True)
        for name in arguments.names or ([] if arguments.scale else [*GRAPHS, *SECTIONS]):
            print(f"{model}, {name}: {score_dataset(name, model, arguments.runs)}", flush=True)


if __name__ == "__main__":
    main()
