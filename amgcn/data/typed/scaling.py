"""The relative scale of a node's own columns and of those that its paths yield."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.column_statistics import map_values
from amgcn.data.dataset import Dataset
from amgcn.runtime.arrays import Matrix, build_csr

MAX_NARROW_COLUMNS = 128
DENSE_ROLES = "numbers", "structure"
# The norms of the rows of a group of columns. Those below `BLOCK_NORM` stop one-hot columns and
# counts from deciding the kNN graph. They were chosen by validation scores on DBLP and ACM.
BLOCK_NORM = 3.0
SHARE_NORM = 1.6  # of the shares of a few categories or ids
ONE_HOT_NORM = 1.2  # the same, if a node has one end
RARE_ID_NORM = 0.6
STRUCTURE_NORM = 0.5


class ColumnLayout(NamedTuple):
    """The groups in which the numeric columns of a typed dataset are scaled.

    Attributes
    ----------
    item_blocks : list of dict
        The "columns" of each sparse block, and the "norm" of its rows.
    factors : ndarray of shape (n_features,)
        The factor on each other column after standardisation.
    """

    item_blocks: list[dict[str, Any]]
    factors: NDArray


def count_derived_columns(type_schema: Mapping[str, Any] | None) -> int:
    """Return the number of numeric columns that the paths yield. They are the last ones."""
    return sum(block["width"] for block in (type_schema or {}).get("blocks", []))


def count_components(specs: Sequence[Mapping[str, Any]]) -> int:
    """Return the total width of the columns `specs` when they are encoded."""
    return sum(len(spec["components"]) for spec in specs)


def is_narrow(specs: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the columns `specs` are a plain table: some, but not a wide embedding."""
    return 0 < count_components(specs) <= MAX_NARROW_COLUMNS


def _select_norm(schema: Mapping[str, Any], path: str, role: str, width: int) -> float:
    """Return the row norm of `width` columns of `path` that have the given `Block.role`."""
    if not any(schema["columns"].values()):
        return STRUCTURE_NORM if role == "structure" else BLOCK_NORM
    if role == "structure" and not is_narrow(schema["columns"][schema["predicted_type"]]):
        return STRUCTURE_NORM
    if role not in ("categories", "ids"):
        return BLOCK_NORM
    if width > MAX_NARROW_COLUMNS:
        return RARE_ID_NORM
    return ONE_HOT_NORM if path in schema["single_ended_paths"] else SHARE_NORM


def plan_column_layout(dataset: Dataset) -> ColumnLayout:
    """Give each group of the numeric columns of `dataset` a norm by its role, not by its width."""
    assert dataset.type_schema is not None and dataset.columns is not None
    schema = dataset.type_schema
    start = len(dataset.columns) - count_derived_columns(schema)
    indices = {name: index for index, name in enumerate(dataset.columns[:start])}
    item_blocks = []
    dense_groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for spec in schema["columns"][schema["predicted_type"]]:
        if spec["kind"] in ("category", "text"):
            continue
        columns = [indices[name] for name in spec["components"]]
        if spec["kind"] == "items":
            item_blocks.append({"columns": columns, "norm": BLOCK_NORM})
        else:
            dense_groups["", "numbers"] += columns
    for block in schema["blocks"]:
        columns = list(range(start, start + block["width"]))
        start += block["width"]
        if block["role"] in DENSE_ROLES:
            dense_groups[block["path"], block["role"]] += columns
        else:
            norm = _select_norm(schema, block["path"], block["role"], len(columns))
            item_blocks.append({"columns": columns, "norm": norm})
    factors = np.ones(len(dataset.columns))
    for (path, role), columns in dense_groups.items():
        norm = _select_norm(schema, path, role, len(columns))
        factors[columns] = min(1, norm / len(columns) ** 0.5)
    return ColumnLayout(item_blocks, factors)


def normalise_blocks(matrix: Matrix, blocks: list[dict[str, Any]]) -> Matrix:
    """Scale each row of each of `blocks` of a dense or CSR `matrix` to that block's norm."""
    block_indices = np.full(matrix.shape[1], len(blocks))
    for index, block in enumerate(blocks):
        block_indices[block["columns"]] = index
    membership = build_csr(sp.eye_array(len(blocks) + 1, format="csr")[block_indices])
    squares = map_values(matrix, lambda values: np.square(values, dtype=np.float64)) @ membership
    norms = np.sqrt(squares.toarray() if sp.issparse(squares) else squares)
    factors = np.array([*(block["norm"] for block in blocks), 1]) / np.where(norms > 0, norms, 1)
    factors[:, -1] = 1
    factors = factors.astype(np.float32)
    if not sp.issparse(matrix):
        return matrix * factors[:, block_indices]
    rows = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
    return map_values(matrix, lambda values: values * factors[rows, block_indices[matrix.indices]])
