"""Join of the node table and the label table of one node type by id."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import make_empty_labels, mask_labels
from amgcn.data.graphs import report_unknown_ids
from amgcn.data.labels import encode_labels
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.tables.columns import parse_numbers, require_numbers
from amgcn.data.readers.tables.nodes import NodeTable
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.times import Times, read_times
from amgcn.data.values import (
    decode_values,
    factorize_canonical,
    factorize_values,
    match_values,
    to_text,
)
from amgcn.runtime.errors import InputError, format_examples, format_option


class NodeColumns(NamedTuple):
    """The columns of the nodes other than their ids and features, in the order of the ids.

    Attributes
    ----------
    labels, classes
        As in `Dataset`.
    split_masks : dict of str to ndarray of shape (n_nodes,)
        The mask of each part of the split that the tables define.
    group_names : ndarray of shape (n_nodes,) or None
    times : Times or None
        NaN for a node that the table of times omits.
    visible_labels : ndarray
        `labels` without those that must not influence the selection of the features.
    """

    labels: NDArray
    classes: list[str]
    split_masks: dict[str, NDArray]
    group_names: NDArray | None
    times: Times | None
    visible_labels: NDArray


def join_node_columns(
    tables: Mapping[str, NodeTable],
    ids: list[str],
    options: LabelOptions,
    given_labels: tuple[NDArray, list[str]] | None = None,
    time_kind: str | None = None,
) -> NodeColumns:
    """Read the labels, split, groups and times of the nodes `ids`.

    Parameters
    ----------
    tables : mapping of str to NodeTable
        The "nodes" and "labels" tables that exist. The columns of the last take precedence.
    ids : list of str of length n_nodes
    options : LabelOptions
    given_labels : tuple, optional
        A result of `encode_labels` that replaces the label column.
    time_kind : str, optional
        The kind of the time column of a saved model.
    """
    is_clustering = options.task == "clustering"  # Labels must then select no split and no column.
    joined = [(table, _find_node_indices(table, ids)) for table in tables.values()]
    labels, classes = given_labels or _read_labels(joined, len(ids), options)
    split_masks: dict[str, NDArray] = {}
    group_names = None
    times = None
    for table, indices in joined:
        if table.schema is None and not is_clustering and (masks := table.read_split_masks()):
            split_masks = {
                part: _scatter_rows(mask, indices, len(ids), False) for part, mask in masks.items()
            }
        if "group" in table.roles:
            cells = table.read_strings(table.roles["group"])
            group_names = _scatter_rows(cells, indices, len(ids), "")
        if "time" in table.roles:
            values, kind = read_times(
                table.table, table.rows, table.roles["time"], "time", time_kind
            )
            times = Times(_scatter_rows(values, indices, len(ids), np.nan), kind)
    hidden_nodes = np.flatnonzero(split_masks.get("test", np.full(len(ids), is_clustering)))
    visible_labels = mask_labels(labels, hidden_nodes)
    return NodeColumns(labels, classes, split_masks, group_names, times, visible_labels)


def read_node_features(tables: Mapping[str, NodeTable], columns: NodeColumns) -> dict[str, Any]:
    """Return the feature fields of a `Dataset` from `tables`, as in `join_node_columns`."""
    if "nodes" not in tables:
        return {"features": np.empty((len(columns.labels), 0), np.float32), "kinds": {}}
    label_table = tables.get("labels", tables["nodes"])
    label_names = label_table.label_columns or [label_table.roles.get("label", "label")]
    return tables["nodes"].read_features(label_names, columns.visible_labels)


def format_summaries(tables: Mapping[str, NodeTable], kinds: Mapping[str, str]) -> list[str]:
    """Return a line with the column roles of each of `tables`, whose features have `kinds`."""
    return [
        table.format_summary(kinds if role == "nodes" else {}) for role, table in tables.items()
    ]


def format_split_origins(tables: Mapping[str, NodeTable]) -> list[str]:
    """Return a separate message for each split column, which cross-validation omits."""
    return [
        f"{table.table.origin}: split from column {table.roles['split']}"
        for table in tables.values()
        if "split" in table.roles
    ]


def select_node_ids(
    nodes: NodeTable, label_table: NodeTable | None, edge_tables: list[Table]
) -> None:
    """Select the column of `nodes` that the other tables refer to as its id column."""
    tables = [*edge_tables, label_table.table] if label_table else edge_tables
    samples = [
        list(set(table.get_head_cells(name))) for table in tables for name in table.names[:5]
    ]
    # A column with few distinct values holds classes or edge types, not ids.
    samples = [sample for sample in samples if 4 * len(sample) >= max(1, *map(len, samples))]
    is_joined_by_row = label_table and not label_table.id_candidates
    if is_joined_by_row and not nodes.table.has_header and "id" not in nodes.roles:
        nodes.id_candidates = {}  # as in OGB's files, every column is a feature
    nodes.select_id_column(
        (lambda ids: max(compute_coverage(sample, ids) for sample in samples)) if samples else None
    )


def compute_coverage(cells: list[str], ids: list[str]) -> float:
    """Return the fraction of `cells` that occur in `ids`."""
    return float((match_values(cells, ids, strict=False) >= 0).sum() / max(len(cells), 1))


def join_label_ids(label_table: NodeTable, nodes: NodeTable | None, ids: list[str]) -> list[str]:
    """Select the id column of `label_table`, and return the ids of all nodes.

    Without a node table, `ids` come from the edges, and the labelled isolated nodes are appended.
    """
    origin = label_table.table.origin
    label_table.select_id_column(lambda cells: compute_coverage(cells[:50], ids))
    if nodes:
        if "id" not in label_table.roles and ("id" in nodes.roles or label_table.ids != ids):
            raise InputError(
                f"{origin} must have a column of ids in addition to its labels; see "
                f"{format_option('id')}",
                parameter="id",
            )
        return ids
    label_ids = factorize_canonical(label_table.ids)[1]
    isolated_ids = [label_ids[index] for index in np.flatnonzero(match_values(label_ids, ids) < 0)]
    if 2 * len(isolated_ids) > len(label_ids):
        raise InputError(f"most ids of {origin} are in no edge: {format_examples(isolated_ids)}")
    return ids + isolated_ids


def _find_node_indices(table: NodeTable, ids: list[str]) -> NDArray:
    """Return the index in `ids` of each row of `table`, or −1 for an unknown id."""
    if table.ids is ids:
        return np.arange(len(ids))
    codes, values = factorize_values(table.ids)
    indices = match_values(values, ids)[codes]
    unknown_ids = decode_values(codes, values)[indices < 0]
    report_unknown_ids(table.table.origin, indices < 0, unknown_ids, "labels")
    return indices


def _scatter_rows(values: NDArray, indices: NDArray, node_count: int, fill_value: Any) -> NDArray:
    """Return `node_count` rows with `values` at the non-negative `indices`, else `fill_value`."""
    result = np.full((node_count, *values.shape[1:]), fill_value, dtype=values.dtype)
    result[indices[indices >= 0]] = values[indices >= 0]
    return result


def encode_groups(group_names: NDArray) -> NDArray:
    """Return a group code for each node. A node with a blank name forms a separate group."""
    codes, values = factorize_canonical(group_names)
    return np.where(group_names == "", len(values) + np.arange(len(group_names)), codes)


def _read_labels(
    joined: list[tuple[NodeTable, NDArray]], node_count: int, options: LabelOptions
) -> tuple[NDArray, list[str]]:
    """Return the encoded labels and the class names, from the last of the `joined` tables."""
    if not joined or not ("label" in joined[-1][0].roles or joined[-1][0].label_columns):
        return make_empty_labels(node_count, options.task), []
    table, indices = joined[-1]
    origin = table.table.origin
    if names := table.label_columns:
        columns = [require_numbers(table.table, table.rows, name, "label") for name in names]
        matrix = _scatter_rows(np.array(columns, dtype=np.float32).T, indices, node_count, np.nan)
        return encode_labels(matrix, origin, options, node_count)[0], names
    name = table.roles["label"]
    row_labels = table.read_strings(name)
    if options.task == "regression":
        numbers = parse_numbers(table.rows[name], f"{origin}: column {name}", table.table.decimal)
        if numbers is not None:
            row_labels = np.array(list(map(to_text, numbers)), dtype=object)
    labels = _scatter_rows(row_labels, indices, node_count, "")
    # The rows whose label was overwritten by a later row with the same id.
    repeats = np.flatnonzero((indices >= 0) & (labels[indices] != row_labels) & (row_labels != ""))
    if options.task != "multi-label" and (labels[indices[repeats]] != "").any():
        raise InputError(
            f"{origin} repeats {format_examples(table.ids[row] for row in repeats)} with another "
            f"label; if a node may have several labels, use {format_option('task', 'multi-label')}",
            parameter="task",
            value=options.task,
        )
    for row in repeats:
        labels[indices[row]] = f"{labels[indices[row]]};{row_labels[row]}".lstrip(";")
    # `read_strings` joins the items of a list with ";".
    separator = ";" if table.rows[name].type.num_fields else None
    return encode_labels(labels, f"{origin}: column {name}", options, node_count, separator)
