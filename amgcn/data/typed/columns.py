"""The columns of node and edge tables as matrices, and their means over the ends of walks."""

from collections import Counter
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.column_statistics import MIN_COUNT_COLUMNS, ColumnStatistics, find_count_columns
from amgcn.data.dataset import Dataset
from amgcn.data.encoding import encode_one_hot, match_columns
from amgcn.data.tfidf import MAX_VOCABULARY_SIZE, fit_vocabulary, transform_tfidf
from amgcn.data.typed.ranks import hash_strings
from amgcn.data.typed.walks import keep_largest
from amgcn.kernels.matrices import stack_columns, to_csr
from amgcn.runtime.arrays import Matrix, to_dense
from amgcn.runtime.scratch import iterate_slices

# A column as plain values: its "name", its "kind", and its "components" unless it is a "number".
# The components of a "vector" or of "items" are names in `Dataset.columns`, and those of a
# "category" or a "text" are values and terms.
type ColumnSpec = dict[str, Any]

DENSE_KINDS = "number", "vector"
ENTRIES_PER_BLOCK = 2**22
UNNAMED_COLUMN = "x"


def get_column_names(nodes: Dataset) -> list[str]:
    """Return the names of the numeric columns of `nodes`; by default x[0], x[1] and so on."""
    return nodes.columns or [
        f"{UNNAMED_COLUMN}[{index}]" for index in range(nodes.features.shape[1])
    ]


def describe_category(name: str, cells: NDArray) -> ColumnSpec:
    """Return the specification of the categorical column `name`, with its most frequent values."""
    counts = Counter(cells.tolist())
    values = sorted(counts.keys() - {""}, key=lambda value: (-counts[value], value))
    return {"name": name, "kind": "category", "components": sorted(values[:MAX_VOCABULARY_SIZE])}


def describe_numeric_columns(nodes: Dataset) -> list[ColumnSpec]:
    """Group the numeric columns of `nodes` into numbers, dense vectors and sparse sets of items."""
    names = np.array(get_column_names(nodes), dtype=object)
    sources = np.array([_get_source_name(name, nodes.kinds) for name in names], dtype=object)
    is_item = np.array([nodes.kinds.get(source) == "items" for source in sources], bool)
    if (~is_item).sum() >= MIN_COUNT_COLUMNS:
        statistics = ColumnStatistics.from_matrix(nodes.features)
        is_sparse = (find_count_columns(statistics) | ~statistics.is_dense) & ~is_item
        if is_sparse.sum() >= MIN_COUNT_COLUMNS:
            is_item |= is_sparse
            sources[is_sparse & (sources == names)] = "counts"
    components: dict[tuple[str, str], list[str]] = {}
    for name, source, is_sparse_column in zip(names, sources, is_item, strict=True):
        kind = "items" if is_sparse_column else "number" if name == source else "vector"
        components.setdefault((source, kind), []).append(name)
    return [
        {"name": source, "kind": kind, "components": members}
        for (source, kind), members in components.items()
    ]


def _get_source_name(name: str, kinds: dict[str, str]) -> str:
    """Return the table column that the numeric column `name`, such as ``tags[red]``, encodes."""
    if name in kinds:
        return name
    default = name.partition("[")[0] if name.endswith("]") else name
    return next((source for source in kinds if name.startswith(f"{source}[")), default or name)


def describe_columns(nodes: Dataset) -> list[ColumnSpec]:
    """Return the specification of every usable column of `nodes`."""
    specs = describe_numeric_columns(nodes)
    specs += [describe_category(name, cells) for name, cells in nodes.categories.items()]
    specs += [
        {"name": name, "kind": "text", "components": sorted(fit_vocabulary(list(cells)))}
        for name, cells in nodes.texts.items()
    ]
    return [spec for spec in specs if spec["components"]]


def list_component_labels(spec: ColumnSpec) -> list[str]:
    """Return the components of `spec` without the name of their column: "red" for tags[red]."""
    prefix = f"{spec['name']}["
    return [
        name[len(prefix) : -1] if name.startswith(prefix) and name.endswith("]") else name
        for name in spec["components"]
    ]


def encode_column(nodes: Dataset, spec: ColumnSpec) -> Matrix:
    """Return the column `spec` of `nodes`, of shape (n_nodes, n_components).

    It is a float64 array for `DENSE_KINDS`, and otherwise sparse. Unknown items are ignored.
    """
    components = spec["components"]
    if spec["kind"] in ("category", "text"):
        strings = nodes.categories | nodes.texts
        (index,) = match_columns([spec["name"]], list(strings), nodes.name)
        cells = list(strings.values())[index]
        if spec["kind"] == "category":
            return encode_one_hot(cells, components)
        return transform_tfidf(cells, dict.fromkeys(components, 1.0)).sign()
    prefixes = tuple(f"{name}[" for name, kind in nodes.kinds.items() if kind == "items")
    indices = match_columns(components, get_column_names(nodes), nodes.name, prefixes)
    if spec["kind"] in DENSE_KINDS:
        return to_dense(nodes.features[:, indices]).astype(np.float64)
    # An item that no node has any more has the index -1: the appended column of zeros.
    matrix = stack_columns([to_csr(nodes.features), np.zeros(nodes.node_count)], nodes.node_count)
    matrix = matrix[:, indices]
    matrix.data = np.nan_to_num(matrix.data)
    matrix.eliminate_zeros()
    return matrix


def average_dense(weights: sp.csr_array, values: NDArray) -> NDArray:
    """Return the means of the rows of `values` under each row of `weights`, ignoring NaN."""
    is_missing = np.isnan(values)
    if is_missing.any():
        sums = weights @ np.where(is_missing, 0, values)
        totals = weights @ (~is_missing).astype(np.float64)
    else:
        sums = weights @ values
        totals = weights.sum(axis=1)[:, None]
    with np.errstate(invalid="ignore"):
        sums /= totals
    return sums


def average_sparse(
    weights: sp.csr_array, values: sp.csr_array, labels: list[str], item_limit: int
) -> sp.csr_array:
    """Return `weights @ values`, with the `item_limit` largest entries of each row of both.

    Otherwise, all items of a hub would be copied to each of its neighbours. `labels`, the names of
    the columns of `values`, break ties.
    """
    column_ranks = hash_strings(labels)
    values = keep_largest(values, item_limit, column_ranks).astype(np.float64)
    row_size = np.minimum(weights.astype(bool) @ np.diff(values.indptr), values.shape[1]).mean()
    blocks = [
        keep_largest(weights[rows] @ values, item_limit, column_ranks).astype(np.float32)
        for rows in iterate_slices(weights.shape[0], int(ENTRIES_PER_BLOCK / (row_size + 1)) + 1)
    ]
    return sp.vstack(blocks, format="csr")
