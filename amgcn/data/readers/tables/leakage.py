"""Detection of feature columns that leak the label, in files and in DataFrames."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from amgcn.data.dataset import UNLABELLED, is_labelled
from amgcn.data.graphs import Edges
from amgcn.data.values import decode_values, factorize_values, parse_number
from amgcn.runtime.errors import format_examples, format_option

logger = logging.getLogger(__name__)

MIN_LABELLED_ROWS = 20  # with fewer, a column may match the label by chance
MIN_POSITIVES = 3  # the same limit for the positives and negatives of one label among several


def exclude_label_copies(
    rows: pa.Table, names: list[str], labels: NDArray, origin: str
) -> list[str]:
    """Exclude the columns that are copies of the label, and log those that partly reveal it.

    Parameters
    ----------
    rows : pyarrow.Table of shape (n_nodes, n_columns)
        The node table.
    names : list of str
        The columns to test.
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
        Encoded as in `Dataset.labels`. Unlabelled nodes are not compared.
    origin : str
        Name of the table in messages.

    Returns
    -------
    list of str
        `names` without the copies.
    """
    nodes = np.flatnonzero(is_labelled(labels))
    if len(nodes) < MIN_LABELLED_ROWS:
        return names
    if labels.ndim == 1:
        is_copy = _find_leaking_columns(rows, names, nodes, labels)
    else:
        is_copy = dict.fromkeys(_find_multi_label_copies(rows, names, nodes, labels), True)
    if copies := [name for name in is_copy if is_copy[name]]:
        logger.info(
            f"{origin}: {format_examples(copies)} duplicates the label, and is excluded from the "
            f"features ({format_option('categorical', python='passing an array')} keeps it)"
        )
    if partial_copies := [name for name in is_copy if not is_copy[name]]:
        logger.info(
            f"{origin}: the label determines {format_examples(partial_copies)}; "
            f"{format_option('ignore', python='drop')} such a column if it was derived from the "
            "label"
        )
    return [name for name in names if not is_copy.get(name)]


def exclude_leaking_inputs(edges: Edges, labels: NDArray, ends: Sequence[int]) -> Edges:
    """Drop the columns of `edges` that copy the label of an end, or whether both labels are equal.

    Parameters
    ----------
    edges : Edges
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
    ends : sequence of int
        The columns of `edges.pairs` that index `labels`.
    """
    kinds = edges.schema.get("kinds", {})
    candidates = [name for name in kinds if name in edges.inputs]
    candidates = [name for name in candidates if name not in edges.schema["declared"]]
    if not candidates:
        return edges
    rows = pa.table({name: pa.array(edges.inputs[name], from_pandas=True) for name in candidates})
    targets = [labels[edges.pairs[:, end]] for end in ends]
    if len(targets) == 2 and labels.dtype.kind != "f":
        has_labels = is_labelled(targets[0]) & is_labelled(targets[1])
        targets.append(np.where(has_labels, targets[0] == targets[1], UNLABELLED))
    names = candidates
    for target in targets:
        names = exclude_label_copies(rows, names, target, edges.origin)
    copies = set(candidates) - set(names)
    kinds = {name: kind for name, kind in kinds.items() if name not in copies}
    inputs = {name: values for name, values in edges.inputs.items() if name not in copies}
    return edges._replace(inputs=inputs, schema={**edges.schema, "kinds": kinds})


def _find_multi_label_copies(
    rows: pa.Table, names: list[str], nodes: NDArray, labels: NDArray
) -> list[str]:
    """Return the columns that encode one label, or the entire label set, of the `nodes`."""
    indicators = labels[nodes] > 0
    signatures = {
        (column == column[0]).tobytes()  # equal for a column and its complement
        for column in indicators.T
        if MIN_POSITIVES <= column.sum() <= len(column) - MIN_POSITIVES
    }
    set_codes = np.unique(np.packbits(indicators, axis=1), axis=0, return_inverse=True)[1].ravel()
    set_count = set_codes.max() + 1
    copies = []
    for name in names:
        column = rows[name].take(nodes)
        if pa.types.is_floating(column.type) and pc.count_distinct(column).as_py() > set_count:
            continue
        if (
            column.type.num_fields
            and len(factorize_values(column[:MIN_LABELLED_ROWS])[1][0]) > 20 * labels.shape[1]
        ):
            continue  # a long vector, which would be slow to compare
        codes, values = factorize_values(column)
        is_single_label = len(values) == 2 and (codes == codes[0]).tobytes() in signatures
        is_label_set = (
            1 < len(values) == set_count <= len(nodes) / 2
            and len(np.unique(codes.astype(np.int64) * set_count + set_codes)) == set_count
        )
        if is_single_label or is_label_set:
            copies.append(name)
    return copies


def _find_leaking_columns(
    rows: pa.Table, names: list[str], nodes: NDArray, labels: NDArray
) -> dict[str, bool]:
    """Map each column that is a function of the label of the `nodes` to whether it is a copy."""
    classes, first_indices = np.unique(labels[nodes], return_index=True)
    if labels.dtype.kind != "f" and not 1 < len(classes) <= len(nodes) / 5:
        return {}
    # A small sample eliminates most columns before they are read in full.
    sample_nodes = np.r_[
        nodes[first_indices[:MIN_LABELLED_ROWS]].repeat(3),
        nodes[:MIN_LABELLED_ROWS],
        nodes[:: len(nodes) // MIN_LABELLED_ROWS],
    ]
    sample = pa.concat_tables(rows.slice(node, 1) for node in sample_nodes).combine_chunks()
    value_counts = {
        name: _count_determined_values(rows[name].take(nodes), labels[nodes], len(classes))
        for name in names
        if _count_determined_values(sample[name], labels[sample_nodes], len(classes)) > 1
    }
    is_one_hot = 2 < len(classes) == list(value_counts.values()).count(2)
    return {
        name: count == len(classes) or is_one_hot
        for name, count in value_counts.items()
        if count > 1
    }


def _count_determined_values(column: pa.ChunkedArray, labels: NDArray, class_count: int) -> int:
    """Return the number of distinct values in `column` if `labels` determines them, and else 0.

    Regression targets, of which `class_count` are distinct, must equal the column.
    """
    codes, values = factorize_values(column)
    if labels.dtype.kind == "f":
        numbers = np.array(list(map(parse_number, values)), float)[codes]
        return class_count if np.allclose(numbers, labels, atol=0) else 0
    is_present = decode_values(codes, values) != ""
    pairs = set(zip(labels[is_present], codes[is_present], strict=True))
    is_function = len({label for label, _ in pairs}) == len(pairs)
    has_support = is_present.sum() >= 3 * len(pairs)
    return len({code for _, code in pairs}) if is_function and has_support else 0
