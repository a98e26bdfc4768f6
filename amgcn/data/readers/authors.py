"""Reader for the authors' layout: text files of features, labels, edges, splits and kNN edges.

Row i of the feature and label files describes node i.
"""

import hashlib
import re
import warnings
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split, make_empty_index
from amgcn.data.graphs import Edges, build_adjacency, build_graphs
from amgcn.data.labels import encode_labels
from amgcn.data.placeholders import LabelOptions
from amgcn.data.splits import validate_split
from amgcn.data.text import COMMENT_PATTERN, File, open_text
from amgcn.data.values import normalize_text
from amgcn.kernels.matrices import to_fastest_layout
from amgcn.runtime.arrays import Matrix, build_csr, get_stored_values
from amgcn.runtime.cache import get_cached_matrix
from amgcn.runtime.errors import InputError, format_examples
from amgcn.runtime.memory import open_zip
from amgcn.settings.source import DataSource

CHUNK_CHARACTERS = 2**23
MIN_CACHED_BYTES = 2**20
LABEL_HEADERS = "label", "labels", "class", "y"
INDICATOR_ROW = re.compile(r"[01](\.0*(e\+00)?)?([\s,;]+[01](\.0*(e\+00)?)?)+")
NUMERIC_ROW = re.compile(r"[-+.\de]+([\s,;]+[-+.\de]+)+")
SPLIT_FILE = re.compile(r"(?P<part>train|test)(?P<rate>\d*)\.txt")


@dataclass
class Files:
    """The files of one dataset. `label` is required, and at least one of `feature` and `edge`."""

    label: File
    feature: File | None = None
    edge: File | None = None
    knn: File | None = None
    train: File | None = None
    validation: File | None = None
    test: File | None = None


def list_children(directory: File) -> list[File]:
    """Return the entries of `directory` that are not hidden, sorted by name."""
    visible = (child for child in directory.iterdir() if not child.name.startswith((".", "__")))
    return sorted(visible, key=lambda child: child.name)


def open_root(path: Path) -> File:
    """Return the directory or zip at `path`, below any directories that only wrap another."""
    root: File = path if path.is_dir() else zipfile.Path(open_zip(path))
    while len(children := list_children(root)) == 1 and children[0].is_dir():
        root = children[0]
    return root


def find_first_file(directory: File, *names: str) -> File | None:
    """Return the first of `names` that is a file in `directory`, or None."""
    return next((directory / name for name in names if (directory / name).is_file()), None)


def find_files(path: Path, labels_per_class: int | None, stored_k: int | None) -> Files:
    """Locate a dataset's files by their suffixes.

    Parameters
    ----------
    path : Path
        A directory or a zip file.
    labels_per_class : int or None
        Selects ``train{labels_per_class}.txt``, or else ``train.txt``; None, the lowest rate.
    stored_k : int or None
        Selects the stored kNN graph ``knn/c{stored_k}.txt``. None selects no file.
    """
    root = open_root(path)
    children = list_children(root)

    def find_by_suffix(suffix: str) -> File | None:
        matches = [c for c in children if c.name.lower().removesuffix(".gz").endswith(suffix)]
        if len(matches) > 1:
            names = format_examples(child.name for child in matches)
            raise InputError(f"{path} has several *{suffix} files ({names}); name one in an ini")
        return matches[0] if matches else None

    label_file = find_by_suffix(".label")
    if label_file is None:
        raise InputError(
            f"{path} has no *.label file, so it is not in the authors' layout; "
            "for tables, use --nodes and --edges"
        )
    files = Files(label_file, find_by_suffix(".feature"), find_by_suffix(".edge"))
    if stored_k is not None:
        files.knn = root / "knn" / f"c{stored_k}.txt"
    split_names = filter(None, (SPLIT_FILE.fullmatch(child.name) for child in children))
    rates = [match["rate"] for match in split_names if match["part"] == "train"]
    if labels_per_class is None:
        rate = min(rates, key=lambda text: int(text or 0), default="")
    else:
        rate = str(labels_per_class) if str(labels_per_class) in rates else ""
    if rate in rates:
        files.train = root / f"train{rate}.txt"
        files.test = find_first_file(root, f"test{rate}.txt", "test.txt")
    return files


def read_files(files: Files, source: DataSource, options: LabelOptions) -> Dataset:
    """Read `files` as a dataset with the task and direction of `source`."""
    features = None if files.feature is None else read_features(files.feature)
    row_count = None if features is None else features.shape[0]
    raw_labels = _read_labels(files.label, row_count, source.task)
    labels, classes = encode_labels(raw_labels, str(files.label), options, row_count)
    node_count = len(labels)
    graphs = {} if files.edge is None else {"topology": read_edge_list(files.edge)}
    dataset = Dataset(
        files.label.name.split(".")[0],
        np.empty((node_count, 0), np.float32) if features is None else features,
        labels=labels,
        classes=classes,
        task=source.task or "classification",
        **build_graphs(graphs, node_count, source.directed),
    )
    if files.knn is not None:
        dataset = replace(dataset, stored_knn=_read_knn_graph(files.knn, node_count))
    if normalize_text(dataset.name) == "citeseer" and features is not None:
        # In this dataset, the nodes without features carry an artificial label.
        row_sums = abs(features) @ np.ones(features.shape[1])
        dataset = replace(dataset, excluded_nodes=np.flatnonzero(row_sums == 0))
    if files.train is not None and not options.is_prediction:
        dataset = _add_split(dataset, files, files.train)
    return replace(dataset, files=[str(file) for file in vars(files).values() if file is not None])


def _read_knn_graph(file: File, node_count: int) -> sp.csr_array:
    if not file.is_file():
        raise InputError(
            f"{file}: no stored kNN file for this k; --set knn=paper (or knn=released, "
            "the rule of the authors' files) builds the graph instead",
            parameter="knn",
        )
    edges = read_edge_list(file)
    return build_adjacency(edges.pairs, node_count, edges.weights, edges.origin)


def _add_split(dataset: Dataset, files: Files, train_file: File) -> Dataset:
    """Add the split of `files`, and reserve the nodes of every label rate's split files."""
    directory = cast(File, train_file.parent)
    match = SPLIT_FILE.fullmatch(train_file.name)
    if files.validation is None and match:
        rates = match["rate"], ""
        names = (f"{prefix}{rate}.txt" for rate in rates for prefix in ("val", "validation"))
        files.validation = find_first_file(directory, *names)
    part_files = {"train": train_file, "validation": files.validation, "test": files.test}
    parts = {part: read_node_indices(file) for part, file in part_files.items() if file is not None}
    origins = {part: str(file) for part, file in part_files.items()}
    split = validate_split(Split(**parts), dataset.labels, origins)
    reserved = [
        read_node_indices(file)
        for file in list_children(directory)
        if (match := SPLIT_FILE.fullmatch(file.name)) and match["rate"]
    ]
    reserved_nodes = np.concatenate([make_empty_index(), *reserved]).astype(np.int64)
    return replace(dataset, splits=[split], reserved_nodes=reserved_nodes)


def _read_row_blocks(file: File, dtype: type) -> list[Matrix]:
    """Return a table of finite numbers as blocks of rows.

    A file of bare numbers is parsed by NumPy one block at a time, so that a sparse matrix is never
    dense in memory. Any other file goes through the table reader.
    """
    blocks: list[Matrix] = []
    with open_text(file) as text, warnings.catch_warnings(action="ignore"), suppress(ValueError):
        while lines := text.readlines(CHUNK_CHARACTERS):
            block: Matrix = np.loadtxt(lines, dtype=dtype, ndmin=2)
            if block.size:
                blocks.append(to_fastest_layout(block) if block.shape[1] > 3 else block)
        is_finite = all(np.isfinite(get_stored_values(block)).all() for block in blocks)
        if is_finite and len({block.shape[1] for block in blocks}) <= 1:
            return blocks
    from amgcn.data.readers.tables.columns import read_number_table

    table: NDArray = read_number_table(file).astype(dtype)
    return [table] if table.size else []


def read_features(file: File) -> Matrix:
    """Return the float32 features, of shape (n_nodes, n_features). Large files are cached."""

    def parse_file() -> Matrix:
        blocks = [to_fastest_layout(block) for block in _read_row_blocks(file, np.float32)]
        if not blocks:
            raise InputError(f"{file} has no rows")
        if not any(map(sp.issparse, blocks)):
            return np.concatenate(blocks)
        return to_fastest_layout(sp.vstack([build_csr(block) for block in blocks], format="csr"))

    if not file.is_file() or (isinstance(file, Path) and file.stat().st_size < MIN_CACHED_BYTES):
        return parse_file()
    container, member = (file, "") if isinstance(file, Path) else (file.root.filename, file.at)
    with open(str(container), "rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return get_cached_matrix(digest + member, parse_file)


def read_dense_matrix(file: File, empty_width: int) -> NDArray:
    """Return `file` as a float64 matrix, of shape (0, `empty_width`) if it has no rows."""
    blocks = [b.toarray() if sp.issparse(b) else b for b in _read_row_blocks(file, np.float64)]
    return np.concatenate(blocks) if blocks else np.empty((0, empty_width))


def read_edge_list(file: File) -> Edges:
    """Read `file`, whose rows are two node indices and an optional weight."""
    table = read_dense_matrix(file, 2)
    if table.shape[1] not in (2, 3):
        raise InputError(
            f"{file} must have two node numbers per line and an optional weight, "
            f"got {table.shape[1]} columns"
        )
    if table.shape[1] == 2:
        return Edges(str(file), table)
    return Edges(str(file), table[:, :2], table[:, 2], weight="weights")


def read_node_indices(file: File) -> NDArray:
    """Return the node indices in `file`, which has one row or one column."""
    table = read_dense_matrix(file, 1)
    if 1 not in table.shape:
        raise InputError(f"{file} must have one node number per line, got {table.shape[1]}")
    return table.ravel()


def _read_labels(file: File, node_count: int | None, task: str | None) -> NDArray:
    """Read one label per line, which may contain spaces, or rows of 0/1 indicators."""
    with open_text(file) as text:
        lines = [line.strip(' \t\n,;"') for line in text if not COMMENT_PATTERN.match(line)]
    labels = [line for line in lines if line]
    if labels and normalize_text(labels[0]) in LABEL_HEADERS and labels.count(labels[0]) == 1:
        header = labels.pop(0)
        lines = lines[lines.index(header) + 1 :]
    if node_count is not None and len(labels) != node_count:
        # Blank lines between labels are unlabelled nodes if that gives the expected line count.
        has_gaps = labels != lines[: len(labels)]
        if not has_gaps or not len(labels) < node_count <= len(lines) or any(lines[node_count:]):
            raise InputError(
                f"{file} has {len(labels)} labels, but there are {node_count} rows of features"
            )
        labels = lines[:node_count]
    if labels and all(map(INDICATOR_ROW.fullmatch, labels)):
        return read_dense_matrix(file, 1)
    if task == "multi-label":
        labels = [re.sub(r"(?<=\d)\s+(?=\d)", ";", label) for label in labels]
    elif labels and all(map(NUMERIC_ROW.fullmatch, labels)):
        raise InputError(
            f"{file} has several labels on each line; see --task multi-label",
            parameter="task",
            value=task,
        )
    return np.array(labels, dtype=object)
