"""A node dataset of the Open Graph Benchmark: raw/ with CSV or .npz files, and split/."""

import logging
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split
from amgcn.data.graphs import build_graphs
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers import authors
from amgcn.data.readers.arrays import read_arrays
from amgcn.data.splits import validate_split
from amgcn.data.text import File
from amgcn.kernels.matrices import stack_columns, to_fastest_layout
from amgcn.runtime.arrays import build_csr
from amgcn.runtime.errors import InputError, format_examples
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)


PART_KEYS = {"train": "train", "validation": "valid", "test": "test"}


def find_ogb_root(path: Path) -> File | None:
    """Return the dataset's directory, if `path` is that, a zip of it, or its raw/data.npz."""
    if path.name == "data.npz" and path.with_name("node-label.npz").is_file():
        raw_directory = path.absolute().parent
        return raw_directory.parent if raw_directory.name == "raw" else raw_directory
    if not (path.is_dir() or path.suffix.lower() == ".zip"):
        return None
    root = authors.open_root(path)
    names = "node-label.csv.gz", "node-label.csv", "node-label.npz"
    return root if authors.find_first_file(_get_raw_directory(root), *names) else None


def _get_raw_directory(root: File) -> File:
    return root / "raw" if (root / "raw").exists() else root


def _find_csv(directory: File, name: str) -> File | None:
    return authors.find_first_file(directory, f"{name}.csv.gz", f"{name}.csv")


def read_ogb(root: File, source: DataSource, options: LabelOptions) -> Dataset:
    """Read the dataset in the directory `root`, with the first of its splits."""
    raw = _get_raw_directory(root)
    if label_file := _find_csv(raw, "node-label"):
        files = authors.Files(label_file, _find_csv(raw, "node-feat"), _find_csv(raw, "edge"))
        dataset = authors.read_files(files, source, options)
        if files.edge and (feature_file := _find_csv(raw, "edge-feat")):
            dataset = _add_edge_features(dataset, files.edge, feature_file)
    elif isinstance(raw, Path):
        # The unzipped members of data.npz are mapped, and so may exceed the memory.
        arrays = raw if (raw / "edge_index.npy").is_file() else raw / "data.npz"
        dataset = read_arrays(arrays, source, options, (raw / "node-label.npz",))
    else:
        raise InputError(f"{raw} holds .npz files inside a zip; unpack the zip")
    if (root / "split").exists() and not options.is_prediction:
        directories = [child for child in authors.list_children(root / "split") if child.is_dir()]
        if directories:
            dataset = _add_split(dataset, directories[0])
        if len(directories) > 1:
            names = format_examples(directory.name for directory in directories)
            logger.info(f"{root}: the first of the splits {names} is used")
    return dataset


def _add_edge_features(dataset: Dataset, edge_file: File, feature_file: File) -> Dataset:
    """Add one positive column as edge weights, or any others as means over each node's edges."""
    edges = authors.read_edge_list(edge_file)
    values = authors.read_dense_matrix(feature_file, 1)
    if len(values) != len(edges.pairs):
        raise InputError(f"{feature_file} has {len(values)} rows for {len(edges.pairs)} edges")
    dataset = replace(dataset, files=[*dataset.files, str(feature_file)])
    if values.shape[1] == 1 and (values > 0).all():
        logger.info(f"{feature_file.name}: read as edge weights")
        edges = edges._replace(weights=values[:, 0], weight="weights")
        return replace(
            dataset, **build_graphs({"topology": edges}, dataset.node_count, dataset.directed)
        )
    endpoints = edges.pairs.ravel().astype(np.int64)
    inverse_degrees = 1 / np.bincount(endpoints)[endpoints]
    incidence = build_csr(
        (inverse_degrees, (endpoints, np.arange(len(endpoints)) // 2)),
        (dataset.node_count, len(values)),
    )
    logger.info(f"{feature_file.name}: the mean over each node's edges is added to its features")
    features = stack_columns([dataset.features, incidence @ values], dataset.node_count)
    return replace(dataset, features=to_fastest_layout(features))


def _add_split(dataset: Dataset, directory: File) -> Dataset:
    if (directory / "split_dict.pt").is_file() and not _find_csv(directory, "train"):
        files = dict.fromkeys(PART_KEYS, directory / "split_dict.pt")
        parts = _load_split_dict(directory / "split_dict.pt")
    else:
        files = {part: f for part, key in PART_KEYS.items() if (f := _find_csv(directory, key))}
        parts = {part: authors.read_node_indices(file) for part, file in files.items()}
    if "train" not in parts:
        raise InputError(f"{directory} has no training nodes in train.csv.gz or split_dict.pt")
    origins = {part: str(file) for part, file in files.items()}
    split = validate_split(Split(**parts), dataset.labels, origins)
    return replace(
        dataset, splits=[split], files=[*dataset.files, *dict.fromkeys(origins.values())]
    )


def _load_split_dict(file: File) -> dict[str, NDArray]:
    """Load `file` with torch's restricted loader: tensors, containers and integer arrays only."""
    reconstruct = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [reconstruct, (reconstruct, "numpy.core.multiarray._reconstruct")]
    allowed += [np.ndarray, np.dtype, np.dtypes.Int64DType, np.dtypes.Int32DType]
    try:
        with file.open("rb") as stream, torch.serialization.safe_globals(allowed):
            split_dict = torch.load(stream, map_location="cpu", weights_only=True)
        keys = {part: key for part, key in PART_KEYS.items() if key in split_dict}
        return {part: np.array(split_dict[key].tolist(), np.int64) for part, key in keys.items()}
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
    ) as error:
        raise InputError(
            f"{file} must hold a dict of index arrays, and other objects are never unpickled; "
            "save the split as train.csv, valid.csv and test.csv beside it"
        ) from error
