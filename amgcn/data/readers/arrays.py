"""Reader for graphs stored as named arrays: .npz, MATLAB .mat, or a directory of array files.

Pickled objects are never loaded.
"""

import logging
import zipfile
import zlib
from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.conversion import build_dataset, to_feature_matrix
from amgcn.data.dataset import Dataset
from amgcn.data.edge_forms import to_edges
from amgcn.data.graphs import Edges
from amgcn.data.labels import encode_labels
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.directories import ArrayDirectory
from amgcn.data.readers.matlab import read_mat
from amgcn.data.splits import PART_NAMES, build_predefined_splits
from amgcn.data.values import decode_values, factorize_values
from amgcn.kernels.matrices import to_csr
from amgcn.runtime.errors import InputError, format_examples
from amgcn.runtime.memory import open_zip
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)

# The conventional keys of each role, in order of precedence. Matching ignores letter case.
ROLE_KEYS = {
    "features": (
        *("attr", "attr_matrix", "node_features", "attributes", "features", "x"),
        *("node_feat", "node_feats", "node_attr", "feat", "feats", "feature"),
    ),
    "graph": (
        *("adj", "adj_matrix", "edges", "edge_index", "network", "a"),
        *("adjacency", "adjacency_matrix", "edge_list", "edgelist", "graph"),
    ),
    "labels": (
        *("labels", "node_labels", "label", "y", "group", "gnd"),
        *("node_label", "target", "targets"),
    ),
    "weights": ("edge_weight", "edge_weights"),
    "ids": ("node_names", "node_ids"),
    "columns": ("attr_names", "feature_names"),
    "classes": ("class_names",),
    "groups": ("groups", "batch"),
    **PART_NAMES,
}
# A sparse matrix may be stored as four arrays: KEY_data, KEY_indices, KEY_indptr and KEY_shape.
CSR_SUFFIXES = "data", "indices", "indptr", "shape"
READ_ERRORS = OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile, zlib.error


def read_arrays(
    path: Path, source: DataSource, options: LabelOptions, extra_paths: tuple[Path, ...] = ()
) -> Dataset:
    """Read a dataset from named arrays.

    Parameters
    ----------
    path : Path
        An .npz file, a .mat file, or a directory of .npy or Parquet files.
    source : DataSource
        The task, the direction and the explicit ``ROLE=KEY`` assignments.
    options : LabelOptions
        How labels are encoded.
    extra_paths : tuple of Path
        Further files, whose keys are added to those of `path`.
    """
    try:
        with ExitStack() as stack:
            arrays = ChainMap(*(_open_arrays(part, stack) for part in (path, *extra_paths)))
            return _assemble_dataset(_ArrayRoles(arrays, source), path, source, options)
    except InputError as error:
        message = str(error) if path.name in str(error) else f"{path}: {error}"
        raise InputError(message, parameter=error.parameter, value=error.value) from error
    except READ_ERRORS as error:
        cause = str(error)
        if "pickle" in cause:
            cause = "it holds pickled objects, which are never loaded"
        raise InputError(f"{path} cannot be read: {cause}") from error


def _open_arrays(path: Path, stack: ExitStack) -> Any:
    if path.is_dir():
        return ArrayDirectory(path)
    if path.suffix.lower() == ".mat":
        return read_mat(path)
    open_zip(path, in_memory=True).close()  # enforces the limit on the uncompressed size
    return stack.enter_context(np.load(path, allow_pickle=False))


class _ArrayRoles:
    """A file's arrays by role: those that `--array` assigns, then those with conventional keys."""

    def __init__(self, arrays: Mapping[str, Any], source: DataSource) -> None:
        self.arrays = arrays
        self.stored_keys = {key.lower().replace(".", "_"): key for key in arrays}
        csr_keys = [k.removesuffix("_indptr") for k in self.stored_keys if k.endswith("_indptr")]
        components = {f"{key}_{suffix}" for key in csr_keys for suffix in CSR_SUFFIXES}
        # Normalised key → its spelling in messages. A CSR matrix counts as one key.
        self.display_names = {
            key: name for key, name in self.stored_keys.items() if key not in components
        } | {key: key for key in csr_keys}
        self.role_keys: dict[str, list[str]] = {}
        for assignment in source.array:
            self._assign_role(assignment)
        for role, conventional_keys in ROLE_KEYS.items():
            candidates = [key for key in conventional_keys if key in self.list_unused_keys()]
            if candidates:
                self.role_keys.setdefault(role, candidates[:1])

    def _assign_role(self, assignment: str) -> None:
        """Apply one ``ROLE=KEY``. An empty key states that no array has the role."""
        role, _, key = assignment.partition("=")
        if role not in ROLE_KEYS or (key and key.lower() not in self.display_names):
            raise InputError(
                f"--array {role}={key} must be ROLE=KEY; the roles are {', '.join(ROLE_KEYS)}, "
                f"and the keys are {self.format_keys()}",
                parameter="array",
                value=assignment,
            )
        keys = self.role_keys.setdefault(role, [])
        if key:
            keys.append(key.lower())
        if role != "graph" and len(set(keys)) > 1:
            raise InputError(
                f"--array {role} is given twice: {format_examples(keys)}",
                parameter="array",
                value=assignment,
            )

    def format_keys(self) -> str:
        """Return the file's keys, for an error message."""
        return format_examples(self.display_names.values(), 20)

    def list_unused_keys(self) -> list[str]:
        """Return the normalised keys that have no role."""
        used_keys = {key for keys in self.role_keys.values() for key in keys}
        return [key for key in self.display_names if key not in used_keys]

    def load_key(self, key: str) -> Any:
        """Return the array or CSR matrix with the normalised `key`."""
        if key in self.stored_keys:
            return self.arrays[self.stored_keys[key]]
        *components, shape = (self.load_key(f"{key}_{suffix}") for suffix in CSR_SUFFIXES)
        return to_csr(sp.csr_array(tuple(components), shape=tuple(shape)))

    def load_role(self, role: str) -> Any:
        """Return the first array of `role`, or None."""
        keys = self.role_keys.get(role)
        return self.load_key(keys[0]) if keys else None

    def load_strings(self, role: str) -> NDArray | None:
        """Return the array of `role` as strings, or None if it is absent or pickled."""
        with suppress(ValueError):
            array = self.load_role(role)
            if array is not None:
                return decode_values(*factorize_values(array.ravel()))
        return None


def _check_missing_roles(arrays: _ArrayRoles, node_count: int | None) -> None:
    """Raise if a main role is unassigned while an unused key has a shape that fits it."""
    missing_roles = [r for r in ("features", "graph", "labels") if r not in arrays.role_keys]
    if not missing_roles:
        return
    for key in arrays.list_unused_keys():
        shape: tuple[int, ...] = ()
        with suppress(ValueError):  # pickled
            shape = np.shape(arrays.load_key(key))
        is_matrix = len(shape) == 2 and min(shape) > 1
        fits_role = {
            "features": is_matrix and node_count in shape,
            "graph": is_matrix and (shape == (node_count, node_count) or 2 in shape),
            "labels": node_count in shape,
        }
        for role in missing_roles:
            if node_count is None or fits_role[role]:
                raise InputError(
                    f"which key holds the {role}? Pass --array {role}=KEY, or --array {role}= if "
                    f"none does; its keys are {arrays.format_keys()}",
                    parameter="array",
                )


def _check_weight_keys(arrays: _ArrayRoles, graph: Any) -> None:
    """Raise if an unused key may hold the weights of the edge list `graph`."""
    if "weights" in arrays.role_keys or sp.issparse(graph) or 2 not in graph.shape:
        return
    for key in ("weight", "weights", "edge_attr", "w"):
        if key in arrays.list_unused_keys() and 2 * np.size(arrays.load_key(key)) == graph.size:
            name = arrays.display_names[key]
            raise InputError(
                f"does the key {name} hold edge weights? Pass --array weights={name}, or "
                "--array weights= if no key does",
                parameter="array",
            )


def _load_graphs(arrays: _ArrayRoles, node_count: int | None) -> dict[str, Edges]:
    weights = arrays.load_role("weights")
    graphs = {}
    for key in arrays.role_keys.get("graph", ()):
        graph = arrays.load_key(key)
        # Under these keys a 2 × 2 array is two edges, not the adjacency matrix of two nodes.
        is_two_edges = key in ("edge_index", "edges") and graph.shape == (2, 2)
        if is_two_edges and key == "edges":
            graph = graph.T
        if weights is not None:
            graph = (graph, weights)
        elif is_two_edges:
            graph = tuple(graph)
        else:
            _check_weight_keys(arrays, graph)
        graphs[key] = to_edges(graph, node_count, key)
    return graphs


def _apply_class_names(classes: list[str], class_names: NDArray | None) -> list[str]:
    """Replace integer `classes`, zero-based or one-based, by the names that they index."""
    if class_names is None or not all(name.isdigit() for name in classes):
        return classes
    indices = np.array(classes, dtype=np.int64)
    if indices.min(initial=1) == 1 and indices.max(initial=0) == len(class_names):
        indices -= 1
    if indices.max(initial=0) < len(class_names) and len(set(class_names)) == len(class_names):
        return class_names[indices].tolist()
    return classes


def _to_zero_based(parts: dict[str, NDArray], node_count: int) -> dict[str, NDArray]:
    """Return a .mat file's split with zero-based indices. MATLAB's are one-based, SciPy's not."""
    indices = {part: array for part, array in parts.items() if array.max(initial=0) > 1}
    if not indices or min(array.min() for array in indices.values()) == 0:
        return parts
    if max(array.max() for array in indices.values()) < node_count:
        raise InputError("its split may count nodes from 0 or from 1; store it as masks")
    return parts | {part: array - 1 for part, array in indices.items()}


def _assemble_dataset(
    arrays: _ArrayRoles, path: Path, source: DataSource, options: LabelOptions
) -> Dataset:
    node_count = None
    features = arrays.load_role("features")
    if features is not None:
        features = to_feature_matrix(features, "the features")
        node_count = features.shape[0]
    labels = arrays.load_role("labels")
    if labels is not None:
        codes, classes = encode_labels(labels, str(path), options, node_count)
        labels = (codes, _apply_class_names(classes, arrays.load_strings("classes")))
        node_count = node_count or len(codes)
    graphs = _load_graphs(arrays, node_count)
    _check_missing_roles(arrays, node_count or next((e.size for e in graphs.values()), None))
    if unused_names := [arrays.display_names[key] for key in arrays.list_unused_keys()]:
        logger.info(f"{path.name}: left out {format_examples(unused_names)}")

    columns = arrays.load_strings("columns")
    if features is None or columns is None or len(set(columns)) != features.shape[1]:
        columns = None
    groups = arrays.load_role("groups")
    # PyG's `batch` numbers the graphs of one file, so it does not name groups across files.
    has_group_names = arrays.role_keys.get("groups") != ["batch"]
    dataset = build_dataset(
        path.name,
        features,
        labels,
        graphs,
        source.task,
        source.directed,
        nodes=arrays.load_strings("ids"),
        columns=None if columns is None else columns.tolist(),
        groups=None if groups is None else factorize_values(groups.ravel())[0],
        group_names=arrays.load_strings("groups") if has_group_names else None,
        files=[str(path)],
    )
    if labels is None or options.is_prediction:
        return dataset
    parts = {part: arrays.load_role(part) for part in PART_NAMES if arrays.role_keys.get(part)}
    if path.suffix.lower() == ".mat":
        parts = _to_zero_based(parts, dataset.node_count)
    return replace(dataset, splits=build_predefined_splits(parts, dataset.labels))
