"""Reader of 10x Genomics' feature-barcode matrices, with Visium's or Xenium's cell positions."""

import codecs
import logging
import re
from itertools import compress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse as sp

from amgcn.data.readers.section import (
    Section,
    import_hdf5_module,
    make_unique,
    to_expression_matrix,
)
from amgcn.data.text import open_bytes, open_text
from amgcn.data.values import match_values, normalize_text
from amgcn.runtime.errors import InputError, format_examples
from amgcn.runtime.memory import require_memory

logger = logging.getLogger(__name__)

MATRIX_NAMES = "filtered_feature_bc_matrix", "cell_feature_matrix"  # in a pipeline's output
GENE_FEATURE_TYPE = "gene expression"
POSITION_PATTERNS = (
    "spatial/*tissue_positions*",
    "*tissue_positions*",
    "cells.parquet",
    "cells.csv*",
)
# The columns of Space Ranger's position file, which has no header before version 2.
VISIUM_COLUMNS = (
    "barcode",
    "in_tissue",
    "array_row",
    "array_col",
    "pxl_row_in_fullres",
    "pxl_col_in_fullres",
)
COORDINATE_COLUMNS = ("pxl_col_in_fullres", "pxl_row_in_fullres"), ("x_centroid", "y_centroid")
BYTES_PER_ENTRY = 28  # the peak while a Matrix Market entry is parsed and converted to CSR


def find_matrix_file(path: Path) -> Path | None:
    """Return the 10x matrix that `path` is or contains: matrix.mtx(.gz) or an .h5 file, or None."""
    if not path.is_dir():
        return path if path.suffix.lower() == ".h5" else None
    for directory in path, *(path / name for name in MATRIX_NAMES):
        files = sorted([*directory.glob("*matrix.mtx"), *directory.glob("*matrix.mtx.gz")])
        if not any(directory.glob("*barcodes.tsv*")):  # adjacency_matrix.mtx is not a sample
            files = [file for file in files if file.name.startswith("matrix.")]
        if len({file.name.removesuffix(".gz") for file in files}) > 1:
            raise InputError(
                f"{directory} has several matrices ({format_examples(f.name for f in files)}); "
                "put each sample in its own directory"
            )
        if files:
            return files[0]
    return next((file for name in MATRIX_NAMES for file in path.glob(f"*{name}.h5")), None)


def read_tenx(path: Path) -> Section:
    """Read the 10x data at `path`, for which `find_matrix_file` finds a matrix."""
    import pandas as pd

    matrix_file = find_matrix_file(path)
    assert matrix_file
    files = [matrix_file]
    if matrix_file.suffix.lower() == ".h5":
        matrix, barcodes, features = _read_hdf5(matrix_file)
    else:
        barcode_file = _find_sibling(matrix_file, ["barcodes"])
        feature_file = _find_sibling(matrix_file, ["features", "genes"])
        files += [barcode_file, feature_file]
        barcodes = [row[0] for row in _read_rows(barcode_file)]
        features = _read_rows(feature_file)
        matrix = _read_matrix_market(matrix_file)
    if matrix.shape != (len(barcodes), len(features)):
        raise InputError(
            f"{matrix_file} has {matrix.shape[1]:,} features and {matrix.shape[0]:,} cells, but "
            f"{len(features):,} features and {len(barcodes):,} barcodes are listed; the lists "
            "must have one line for each, and no header"
        )
    name = path.resolve().name
    matrix = to_expression_matrix(matrix, name)
    genes = [row[1] if len(row) > 1 else row[0] for row in features]
    is_gene = np.array([normalize_text("".join(row[2:3])) == GENE_FEATURE_TYPE for row in features])
    if is_gene.any() and not is_gene.all():
        logger.info(f"{name}: dropped {(~is_gene).sum():,} features that are not gene expression")
        matrix = matrix[:, is_gene]
        genes = list(compress(genes, is_gene))
    ids = make_unique(barcodes, f"{name}: barcodes")
    obs = pd.DataFrame(index=ids)
    obsm = {}
    if position_file := _find_position_file(path, matrix_file):
        files.append(position_file)
        obs, obsm["spatial"] = _read_positions(position_file, ids)
    return Section(
        name,
        matrix,
        make_unique(genes, f"{name}: gene names"),
        ids,
        obs,
        obsm,
        files=list(map(str, files)),
        path=str(path),
        requires_coordinates=False,  # a dissociated sample has none
    )


def _find_sibling(matrix_file: Path, stems: list[str]) -> Path:
    """Return the .tsv(.gz) file with one of `stems` and the sample prefix of `matrix_file`."""
    prefix = matrix_file.name.rpartition("matrix.mtx")[0]
    for stem in stems:
        for suffix in ".tsv", ".tsv.gz":
            file = matrix_file.with_name(f"{prefix}{stem}{suffix}")
            if file.is_file():
                return file
    raise InputError(f"{matrix_file.parent} has {matrix_file.name}, but no {prefix}{stems[0]}.tsv")


def _read_rows(file: Path) -> list[list[str]]:
    """Return the tab-separated cells of each non-empty line, without the quotes that R adds."""
    with open_text(file) as text:
        lines = [line for line in text if line.strip()]
    if lines and all(re.fullmatch(r"[^\t]*[,;][^\t]*", line) for line in lines):
        raise InputError(f"{file} must be separated by tabs, got {lines[0].strip()[:60]!r}")
    return [[cell.strip().strip('"') for cell in line.split("\t")] for line in lines]


def _read_matrix_market(file: Path) -> sp.coo_array:
    """Read a genes × cells `file` as a float32 matrix of cells × genes."""
    from scipy.io import mmread

    with open_bytes(file) as stream:
        size_line = next((line for line in stream if re.match(rb"\s*\d", line)), b"")
        sizes = list(map(int, re.findall(rb"\d+", size_line))) or [0]
        entry_count = sizes[2] if len(sizes) > 2 else sizes[0] * sizes[-1]
        require_memory(BYTES_PER_ENTRY * entry_count, str(file), "check its size line")
    with open_bytes(file) as stream:
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        try:
            # After an error, SciPy seeks in a stream that allows it, and aborts if that fails.
            matrix = sp.coo_array(mmread(SimpleNamespace(read=stream.read), spmatrix=False))
        except (ValueError, RuntimeError, OverflowError) as error:
            raise InputError(f"{file} is not a valid Matrix Market file: {error}") from error
    if matrix.dtype.kind in "iuf":
        matrix.data = matrix.data.astype(np.float32)
    return matrix.T


def _read_hdf5(file: Path) -> tuple[sp.csr_array, list[str], list[list[str]]]:
    """Return the cells × features matrix, the barcodes, and each feature's id, name and type."""
    h5py = import_hdf5_module("h5py")
    try:
        with h5py.File(file) as root:
            group = root["matrix"]
            arrays = tuple(group[key][:] for key in ("data", "indices", "indptr"))
            matrix = sp.csr_array(arrays, shape=tuple(group["shape"][:][::-1]))
            columns = [group["features"][key].asstr()[:] for key in ("id", "name", "feature_type")]
            return matrix, group["barcodes"].asstr()[:].tolist(), np.column_stack(columns).tolist()
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{file} is not a feature-barcode matrix of Cell Ranger 3 or later: {error}"
        ) from error


def _find_position_file(path: Path, matrix_file: Path) -> Path | None:
    """Search the directory of the matrix and, if that has 10x's name for it, its parent."""
    directories = [matrix_file.parent]
    if path.is_dir() and matrix_file.parent.resolve().name in MATRIX_NAMES:
        directories.append(matrix_file.parent.resolve().parent)
    for directory in directories:
        for pattern in POSITION_PATTERNS:
            if files := sorted(directory.glob(pattern)):
                return files[0]
    return None


def _read_positions(file: Path, ids: list[str]) -> tuple[Any, np.ndarray]:
    """Return the rows of `file` as a DataFrame in the order of `ids`, and their x and y."""
    from amgcn.data.readers.tables.columns import parse_numbers, require_numbers
    from amgcn.data.readers.tables.layout import LayoutHints
    from amgcn.data.readers.tables.table import open_table

    known_names = {"cell_id", *VISIUM_COLUMNS, *COORDINATE_COLUMNS[1]}
    table = open_table(file, LayoutHints(is_column_name=lambda cell: cell.lower() in known_names))
    names = [name.lower() for name in table.names]
    if not table.has_header and len(names) == len(VISIUM_COLUMNS):
        names = list(VISIUM_COLUMNS)
    id_name = next((name for name in names if name in ("barcode", "cell_id")), None)
    axes = next((axes for axes in COORDINATE_COLUMNS if set(axes) <= set(names)), None)
    if not id_name or not axes:
        raise InputError(
            f"{file} must have the columns of Space Ranger's tissue_positions.csv or of Xenium's "
            f"cells.csv, got {format_examples(table.names, 12)}"
        )
    rows = table.read([table.names[names.index(id_name)]]).rename_columns(names)
    indices = match_values(ids, list(map(str, rows[id_name].to_pylist())))
    if (indices < 0).any():
        raise InputError(
            f"{file} has no coordinates for {(indices < 0).sum():,} of the {len(ids):,} barcodes "
            f"({format_examples(compress(ids, indices < 0))})",
            parameter="coordinates",
        )
    rows = rows.drop_columns(id_name).take(indices)
    coordinates = [require_numbers(table, rows, name, "coordinates") for name in axes]
    obs = rows.to_pandas(ignore_metadata=True).set_axis(ids)
    for name in obs.select_dtypes("str"):
        numbers = parse_numbers(rows[name], f"{file}: column {name}", table.decimal)
        if numbers is not None:
            obs[name] = numbers
    return obs, np.column_stack(coordinates)
