"""Benchmarks of the kNN search and of the file readers."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import scipy.io
from sklearn.neighbors import NearestNeighbors

from amgcn import knn_graph
from amgcn.configuration.resolution import resolve_settings
from amgcn.data.dataset import Dataset
from amgcn.training.loading import load_training_data
from benchmarks.generated import generate_low_rank_graph
from benchmarks.timing import print_header, print_row, time_function


def load_dataset(**data_keys: object) -> Dataset:
    """Load the dataset that `data_keys` describe, as the command line does."""
    settings, source = resolve_settings(None, data_keys)
    return load_training_data(source, settings)


def benchmark_knn(device: str, scratch_directory: Path) -> None:
    """Time exact cosine kNN against scikit-learn's brute-force search."""
    print_header(
        "Seconds for the exact 7 nearest neighbours.",
        "Features",
        "Ours",
        "scikit-learn",
        "Speed-up",
    )
    matrices = {
        f"{name} (sparse)": load_dataset(dataset=name).features
        for name in ("citeseer", "uai", "flickr")
    }
    for node_count, feature_count in (3000, 16), (20_000, 128):
        graph = generate_low_rank_graph(node_count, feature_count)
        matrices[f"{node_count:,} × {feature_count} dense"] = graph.features
    for name, features in matrices.items():
        our_seconds = time_function(partial(knn_graph, features, 7, search="exact"))
        search = NearestNeighbors(n_neighbors=7, metric="cosine", algorithm="brute", n_jobs=-1)
        sklearn_seconds = time_function(search.fit(features).kneighbors_graph, repeat_count=1)
        print_row(name, our_seconds, sklearn_seconds, sklearn_seconds / our_seconds)


def benchmark_readers(device: str, scratch_directory: Path) -> None:
    """Time loading and validating 100,000 × 100 features and a million edges."""
    features, labels, edges = generate_low_rank_graph(100_000, 100)
    ids = np.char.add("n", np.arange(len(features)).astype(str))
    nodes = pd.DataFrame(features.round(4), index=pd.Index(ids, name="id")).add_prefix("f")
    tables = {
        "nodes": nodes.assign(label=labels).reset_index(),
        "edges": pd.DataFrame(ids[edges], columns=["u", "v"]),
    }
    csv_paths = {name: scratch_directory / f"{name}.csv" for name in tables}
    parquet_paths = {name: scratch_directory / f"{name}.parquet" for name in tables}
    for name, table in tables.items():
        table.to_csv(csv_paths[name], index=False)
        table.to_parquet(parquet_paths[name])
    npz_path = scratch_directory / "graph.npz"
    np.savez_compressed(npz_path, x=features, y=labels, edges=edges)
    mat_path = scratch_directory / "graph.mat"
    scipy.io.savemat(mat_path, {"x": features, "y": labels, "edges": edges}, do_compression=True)

    print_header(
        "Seconds to read 100,000 × 100 features and a million edges.",
        "Format",
        "Ours",
        "The fastest library alone",
        "Ratio",
    )
    _compare_readers("csv (pandas or pyarrow)", csv_paths, [pd.read_csv, pyarrow.csv.read_csv])
    _compare_readers(
        "parquet (pandas or pyarrow)", parquet_paths, [pd.read_parquet, pyarrow.parquet.read_table]
    )
    _compare_readers("npz (numpy.load)", {"dataset": npz_path}, [lambda path: dict(np.load(path))])
    _compare_readers("mat (scipy.io.loadmat)", {"dataset": mat_path}, [scipy.io.loadmat])


def _compare_readers(
    title: str, paths: dict[str, Path], readers: Iterable[Callable[[Path], object]]
) -> None:
    """Print the seconds to load `paths`, by data key, with our code and the fastest reader."""
    data_keys = {key: str(path) for key, path in paths.items()}
    our_seconds = time_function(partial(load_dataset, **data_keys))
    library_seconds = min(
        sum(time_function(partial(reader, path)) for path in paths.values()) for reader in readers
    )
    print_row(title, our_seconds, library_seconds, our_seconds / library_seconds)
