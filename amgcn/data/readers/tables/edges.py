"""Reader of edge tables: two endpoint columns and optional others, or an adjacency matrix."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from amgcn.data.graphs import Edges
from amgcn.data.readers.tables.edge_columns import (
    WEIGHT_NAMES,
    EdgeColumns,
    find_edge_time_column,
    find_weight_column,
    make_empty_columns,
    read_edge_columns,
)
from amgcn.data.readers.tables.matrices import read_square_matrix
from amgcn.data.readers.tables.node_ids import are_numeric
from amgcn.data.readers.tables.nodes import is_index_name, is_row_counter
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.times import has_time_name
from amgcn.data.values import (
    decode_values,
    factorize_values,
    match_values,
)
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError, format_examples, format_option
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)

ENDPOINT_NAMES = (
    ("source", "target"),
    ("src", "dst"),
    ("from", "to"),
    ("u", "v"),
    ("head", "tail"),
    ("start_id", "end_id"),
    ("source_id", "target_id"),
    ("from_id", "to_id"),
    *(
        (stem + first, stem + second)
        for stem in ("node", "id", "gene", "protein")
        for first, second in (("1", "2"), ("a", "b"))
    ),
)
EDGE_COLUMN_NAMES = *WEIGHT_NAMES, *(name for pair in ENDPOINT_NAMES for name in pair)


def read_edges(
    table: Table,
    source: DataSource,
    ignored: Collection[str],
    node_ids: list[str] | None,
    stored: Mapping[str, Any] | None = None,
) -> Edges:
    """Read a table as an edge list or as an adjacency matrix.

    Parameters
    ----------
    table : Table
        The edge table.
    source : DataSource
        Supplies the column options.
    ignored : collection of str
        Columns that are not assigned a role automatically.
    node_ids : list of str or None
        The ids in the node table, if there is one.
    stored : mapping, optional
        Given if the edges are the input of a saved model, which may have few edges or none; see
        `read_edge_columns`.

    Returns
    -------
    Edges
        The graph, whose ids are not yet matched with `node_ids`.
    """
    origin = table.origin
    if not table.names and stored is not None:
        no_edges = build_edges(origin, np.empty((0, 2), np.int64), make_empty_columns(stored))
        return no_edges._replace(ids=[], weight="weights")
    if not table.names:
        raise InputError(
            f"{origin} is empty; to use features without a graph, omit {format_option('edges')}"
        )
    rows = table.read(table.names)
    has_endpoints = source.source or find_named_endpoints(table, table.names)
    is_edge_list = has_endpoints and not set(table.names[1:]) <= set(node_ids or ())
    if not is_edge_list and (matrix := read_square_matrix(table, rows)):
        logger.info(f"{origin}: an adjacency matrix")
        return Edges.from_matrix(origin, matrix.values, matrix.row_ids)
    candidates = list_endpoint_candidates(table, source, ignored)
    endpoints = select_endpoints(table, rows, source, candidates, node_ids, stored is not None)
    columns = read_edge_columns(table, rows, endpoints, source, ignored, stored)
    codes, ids = factorize_values(concatenate_columns(rows[endpoints[0]], rows[endpoints[1]]))
    if node_ids is None and "" in ids:
        raise InputError(f"{origin}: an edge has a blank source or target id")
    logger.info(
        f"{origin}: {len(rows):,} edges from column {endpoints[0]} to column {endpoints[1]}, "
        + columns.summary
    )
    return build_edges(origin, codes.reshape(2, -1).T, columns)._replace(ids=ids)


def build_edges(origin: str, pairs: NDArray, columns: EdgeColumns) -> Edges:
    """Combine `pairs`, of shape (n_edges, 2), with the other `columns` of the table `origin`."""
    return Edges(
        origin,
        pairs,
        columns.weights,
        weight=columns.schema.get("weight"),
        times=columns.times,
        inputs=columns.inputs,
        schema=columns.schema,
    )


def list_endpoint_candidates(
    table: Table, source: DataSource, ignored: Collection[str]
) -> list[str]:
    """Return the columns that are neither `ignored` nor the weight or the time."""
    if any(cell.startswith("{") and "weight" in cell for row in table.head for cell in row):
        raise InputError(
            f"{table.origin} stores its weights in dictionaries; write it with NetworkX's "
            "write_weighted_edgelist, or with data=False"
        )
    reserved = find_weight_column(table, source, ignored), find_edge_time_column(table, source)
    return [name for name in table.names if name not in (*ignored, *reserved)]


def concatenate_columns(first: pa.ChunkedArray, second: pa.ChunkedArray) -> pa.ChunkedArray:
    """Concatenate two columns, as strings unless they share a plain type."""
    if first.type != second.type or first.type == pa.null() or pa.types.is_dictionary(first.type):
        chunks = [decode_values(*factorize_values(column)) for column in (first, second)]
        return pa.chunked_array(chunks, pa.string())
    return pa.chunked_array(first.chunks + second.chunks, first.type)


def find_named_endpoints(table: Table, candidates: list[str]) -> list[str]:
    """Return the first pair of `candidates` that matches `ENDPOINT_NAMES`, or an empty list."""
    for source_name, target_name in ENDPOINT_NAMES:
        pair = table.match_columns([source_name])[:1] + table.match_columns([target_name])[:1]
        if len(pair) == 2 and set(pair) <= set(candidates):
            return pair
    return []


def select_endpoints(
    table: Table,
    rows: pa.Table,
    source: DataSource,
    candidates: list[str],
    node_ids: list[str] | None,
    is_prediction: bool,
) -> list[str]:
    """Return the source and target columns: by option, by name, by content, or by position."""
    specified = [table.find_column(source.source), table.find_column(source.target)]
    named_pair = find_named_endpoints(table, candidates)
    for parameter, name in ("source", source.source), ("target", source.target):
        if name and not named_pair:
            table.require_column(name, parameter)
    advice = (
        "select them with --source and --target, or check --sep"
        if IS_COMMAND_LINE.get()
        else "name them source and target"
    )
    candidates = named_pair or [name for name in candidates if not is_index_name(name)]
    if len(candidates) > 2 and not all(specified):
        id_columns = [
            name for name in candidates if _has_node_ids(table, rows, name, candidates, node_ids)
        ]
        trusts_order = any(specified) or (is_prediction and not (table.has_header and len(rows)))
        if len(id_columns) > 2 and not trusts_order and _is_ambiguous(table, rows, id_columns):
            raise InputError(
                f"{table.origin}: any two of the columns {format_examples(id_columns)} may be the "
                f"edge endpoints; {advice}",
                parameter="source",
            )
        candidates = id_columns if len(id_columns) > 1 else candidates
    remaining = (name for name in candidates if name not in specified)
    endpoints = [name or next(remaining, "") for name in specified]
    if not all(endpoints) or endpoints[0] == endpoints[1]:
        raise InputError(
            f"{table.origin} must have two columns of node ids, got the columns "
            f"{format_examples(table.names)}; {advice}",
            parameter="source",
            value=source.source,
        )
    return endpoints


def _has_node_ids(
    table: Table, rows: pa.Table, name: str, candidates: list[str], node_ids: list[str] | None
) -> bool:
    """Return whether column `name` holds mostly `node_ids`, or else overlaps another candidate."""
    known_ids = node_ids or [
        value for other in candidates if other != name for value in factorize_values(rows[other])[1]
    ]
    is_known = match_values(table.get_head_cells(name), known_ids, strict=False) >= 0
    return not table.head or bool(is_known.mean() > (0.5 if node_ids else 0))


def _is_ambiguous(table: Table, rows: pa.Table, id_columns: list[str]) -> bool:
    """Return whether the endpoints may be other than the first two of `id_columns`.

    Without a header they come first, unless a row counter or a small count appears to. With one,
    they do only if their ids repeat, and the others hold times or few numbers, as ratings do.
    """
    counts = [len(rows[name].unique()) for name in id_columns]
    if not table.has_header:
        return is_row_counter(rows[id_columns[0]]) or counts[2] > 3 * min(counts[:2])
    if not all(are_numeric(table.get_head_cells(name)) for name in id_columns[2:]):
        return True
    other_counts = [
        count
        for name, count in zip(id_columns[2:], counts[2:], strict=True)
        if not has_time_name(name)
    ]
    return max(counts[:2]) == len(rows) or 3 * max(other_counts, default=0) > min(counts[:2])
