"""`Section`, an expression matrix with its cell annotations, and its conversion from AnnData."""

import importlib
import logging
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.graphs import Edges
from amgcn.runtime.arrays import Matrix, build_csr, get_stored_values
from amgcn.runtime.errors import (
    InputError,
    MissingExtraError,
    format_examples,
    format_suggestion,
)
from amgcn.runtime.scratch import iterate_row_blocks
from amgcn.settings.source import format_spatial_option

logger = logging.getLogger(__name__)


@dataclass
class Section:
    """The cells of one or more tissue sections, before their annotations are assigned roles.

    Attributes
    ----------
    name : str
        Identifies the data in messages.
    matrix : ndarray or csr_array of shape (n_cells, n_genes)
        The expression values, as float32.
    genes : list of str
        The unique gene names.
    ids : list of str
        The unique cell ids.
    obs : DataFrame of shape (n_cells, n_annotations)
    obsm : mapping of str to array-like of shape (n_cells, n_dimensions)
    files : list of str
        The files that were read.
    path : str or None
        The .h5ad file or the 10x data, from which the section can be read again.
    requires_coordinates : bool
        Whether it is an error if the default coordinates are absent.
    labels : tuple or None
        A result of `encode_labels`, which replaces the label column of `obs`.
    graphs : dict of str to Edges
        Graphs on row indices, which replace the graph of the default coordinates.
    """

    name: str
    matrix: Matrix
    genes: list[str]
    ids: list[str]
    obs: Any
    obsm: Mapping[str, Any]
    files: list[str] = field(default_factory=list)
    path: str | None = None
    requires_coordinates: bool = True
    labels: tuple[NDArray, list[str]] | None = None
    graphs: dict[str, Edges] = field(default_factory=dict)

    @classmethod
    def from_anndata(cls, adata: Any, name: str, layer: str | None = None) -> Self:
        """Wrap the AnnData `adata`, which is not modified. `layer` replaces X; "raw" is `.raw`."""
        layer_names = [key for key in adata.layers if key]
        if layer in layer_names:
            matrix = adata.layers[layer]
            genes = adata.var_names
        elif layer == "raw" and adata.raw is not None:
            matrix = adata.raw.X
            genes = adata.raw.var_names
        elif layer not in (None, "X") or adata.X is None:
            absent = f"layer {layer}{format_suggestion(layer, layer_names)}" if layer else "X"
            raise InputError(
                f"{name} has no {absent}; the layers for "
                f"{format_spatial_option('expression_layer')} are "
                f"{format_examples(layer_names, 12) or 'none'}",
                parameter="expression_layer",
                value=layer,
            )
        else:
            matrix = adata.X
            genes = adata.var_names
        return cls(
            name,
            to_expression_matrix(matrix, name),
            make_unique(genes, f"{name}: gene names"),
            make_unique(adata.obs_names, f"{name}: cell ids"),
            adata.obs,
            dict(adata.obsm),
        )


def is_anndata(value: Any) -> bool:
    """Return whether `value` is an AnnData object, without importing anndata."""
    return hasattr(value, "obs_names") and hasattr(value, "var_names")


def import_hdf5_module(name: str) -> ModuleType:
    """Import anndata or h5py, or raise a `MissingExtraError` that says how to obtain it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        advice = 'run pip install ".[spatial]" in the AM-GCN checkout'
        if sys.version_info >= (3, 15):
            advice = (
                f"h5py has no build for Python 3.15, so use Python 3.14 and {advice}. Tables with "
                "coordinates and 10x matrix directories can be read without it"
            )
        raise MissingExtraError(f"{name} is not installed: {advice}") from error


def read_anndata(path: Path) -> Any:
    """Read the .h5ad file at `path` as an AnnData object."""
    anndata = import_hdf5_module("anndata")
    try:
        with warnings.catch_warnings(action="ignore"):  # about old formats and repeated names
            return anndata.read_h5ad(path)
    except MemoryError:
        raise
    except Exception as error:  # anndata's own exception classes are private
        raise InputError(f"{path} is damaged, or is not an .h5ad file: {error}") from error


def to_expression_matrix(matrix: Any, origin: str) -> Matrix:
    """Return `matrix` as float32: CSR if it is sparse, and without a copy if it is already so."""
    if hasattr(matrix, "to_memory"):  # a sparse matrix of a backed AnnData
        matrix = matrix.to_memory()
    if np.dtype(matrix.dtype).kind not in "biuf":
        raise InputError(f"{origin}: expression values must be real numbers, got {matrix.dtype}")
    if not matrix.shape[0] or not matrix.shape[1]:
        raise InputError(f"{origin} has {matrix.shape[0]} cells and {matrix.shape[1]} genes")
    if sp.issparse(matrix):
        try:
            if hasattr(matrix, "check_format"):  # an invalid index would be read out of bounds
                matrix.check_format(full_check=True)
        except ValueError as error:
            raise InputError(f"{origin} has an invalid sparse matrix: {error}") from error
        matrix = build_csr(matrix)
        matrix.data = matrix.data.astype(np.float32, copy=False)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
    else:
        matrix = np.ascontiguousarray(matrix, np.float32)
    values = get_stored_values(matrix)
    missing_count = sum(np.isnan(values[rows]).sum() for rows in iterate_row_blocks(values))
    if missing_count:
        raise InputError(
            f"{origin} has {missing_count:,} missing (NaN) expression value(s); remove the genes "
            "that were not measured in every cell"
        )
    return matrix


def make_unique(names: Iterable[Any], description: str) -> list[str]:
    """Append -1, -2, ... to repeated `names`, as anndata does. `description` is for the log."""
    unique_names = list(map(str, names))
    reserved_names = set(unique_names)
    repeat_count = len(unique_names) - len(reserved_names)
    if not repeat_count:
        return unique_names
    last_suffixes: dict[str, int] = {}
    for index, name in enumerate(unique_names):
        if name not in last_suffixes:
            last_suffixes[name] = 0
            continue
        while unique_names[index] in reserved_names:
            last_suffixes[name] += 1
            unique_names[index] = f"{name}-{last_suffixes[name]}"
        reserved_names.add(unique_names[index])
    logger.info(f"{description} repeat {repeat_count:,} time(s), and get the suffixes -1, -2, ...")
    return unique_names
