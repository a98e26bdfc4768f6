"""The columns of an edge table besides its endpoints: the weight, the time and the inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from amgcn.data.readers.tables.columns import (
    VECTOR_KIND,
    parse_feature_columns,
    parse_numbers,
    require_numbers,
)
from amgcn.data.readers.tables.nodes import ID_COLUMN_NAMES, is_index_name, is_row_counter
from amgcn.data.readers.tables.table import Table, split_column_name
from amgcn.data.readers.tables.times import MIN_TIMESTAMP, find_time_columns, read_times
from amgcn.data.values import match_values, normalize_text, parse_number
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError, format_examples, format_option
from amgcn.settings.source import LINK_TASK, DataSource

WEIGHT_NAMES = "weight", "weights", "edge_weight", "w"
EDGE_ID_NAMES = *ID_COLUMN_NAMES, "edge_id", "eid", "key"
INPUT_KINDS = "number", "category", VECTOR_KIND


class EdgeColumns(NamedTuple):
    """The parsed columns of an edge table.

    Attributes
    ----------
    weights, times : ndarray of shape (n_edges,) or None
    inputs : dict of str to ndarray of shape (n_edges,)
        Floats for a numeric column, and strings for a categorical one.
    schema : dict
        The decisions that a saved model stores: the columns "endpoints", "weight" and "time", the
        "time_kind", whether the time column "is_inferred", the "kinds" of the inputs, those that
        the user "declared" categorical, and the "unused_times".
    summary : str
        The role of each column, for the log.
    """

    weights: NDArray | None
    times: NDArray | None
    inputs: dict[str, NDArray]
    schema: dict[str, Any]
    summary: str


def find_weight_column(table: Table, source: DataSource, ignored: Collection[str]) -> str | None:
    """Return the column that `source.weight` names, or else the first with a weight's name."""
    return table.find_column(source.weight) or next(
        (name for name in table.match_columns(WEIGHT_NAMES) if name not in ignored), None
    )


def read_edge_columns(
    table: Table,
    rows: pa.Table,
    endpoints: Sequence[str],
    source: DataSource,
    ignored: Collection[str],
    stored: Mapping[str, Any] | None,
) -> EdgeColumns:
    """Assign a role to each column of an edge table other than its `endpoints`, and parse it.

    Parameters
    ----------
    table : Table
    rows : pyarrow.Table of shape (n_edges, n_columns)
        The rows of `table`.
    endpoints : sequence of str
        The source and target columns.
    source : DataSource
        Supplies `weight`, `edge_time`, `time`, `group` and `categorical`.
    ignored : collection of str
        Columns that are not assigned a role automatically.
    stored : mapping or None
        None at training. At prediction, the `EdgeColumns.schema` of the training data, which is
        empty if the model has none.
    """
    weight_name = find_weight_column(table, source, ignored)
    table.require_unique([*endpoints, weight_name], ignored)
    excluded = {*endpoints, *ignored, weight_name, table.find_column(source.group)}
    names = [name for name in table.names if name not in excluded]
    declared = list(filter(None, map(table.find_column, source.categorical)))
    kinds = dict.fromkeys((name for name in declared if name in names), "category")
    if stored is not None:
        kinds = _match_stored_kinds(table, stored.get("kinds", {}))
    names = [name for name in names if name not in kinds and not _is_edge_id(table, name)]
    node_time_names = table.match_columns(source.get_lines("time"))
    time_candidates = list(dict.fromkeys([*find_time_columns(table, names), *node_time_names]))
    time_candidates = [name for name in time_candidates if name in names]
    time_name = _select_time_column(table, source, time_candidates, stored)
    names = [name for name in names if name != time_name]
    if weight_name is None and not table.has_header:
        weight_name = _infer_weight_column(table, rows, names, stored)
    weights = require_numbers(table, rows, weight_name, "weight") if weight_name else None
    if weight_name and weights is not None and weight_name != table.find_column(source.weight):
        is_signed = stored is None and (weights < 0).any() and (weights > 0).any()
        if is_signed or weight_name in kinds:
            kinds[weight_name] = "number"
            weight_name = None
            weights = None
    unused_times = [name for name in time_candidates if name != time_name]
    if stored is not None:
        names = []
    names = [name for name in names if name not in (weight_name, *unused_times, *kinds)]
    inputs, kinds = _parse_inputs(table, rows, names, kinds, stored is not None)
    times = None
    if time_name:
        times = read_times(table, rows, time_name, "edge_time", (stored or {}).get("time_kind"))
    schema = {
        "endpoints": list(endpoints),
        "weight": weight_name,
        "time": time_name,
        "time_kind": times.kind if times else None,
        "is_inferred": bool(time_name) and time_name != find_edge_time_column(table, source),
        "kinds": kinds,
        "declared": declared,
        "unused_times": unused_times,
    }
    if stored and "name" in stored:
        schema["name"] = stored["name"]
    summary = _format_summary(table, schema, source.task != LINK_TASK)
    return EdgeColumns(weights, times.values if times else None, inputs, schema, summary)


def make_empty_columns(stored: Mapping[str, Any]) -> EdgeColumns:
    """Return the columns of the schema `stored` for a file that has neither header nor rows."""
    inputs: dict[str, NDArray] = {}
    for name, kind in stored.get("kinds", {}).items():
        if kind.startswith(VECTOR_KIND):
            inputs |= {f"{name}[{index}]": np.empty(0) for index in range(int(kind.split()[1]))}
        else:
            inputs[name] = np.empty(0, object if kind == "category" else float)
    times = np.empty(0) if stored.get("time") else None
    return EdgeColumns(np.empty(0), times, inputs, dict(stored), "")


def find_edge_time_column(table: Table, source: DataSource) -> str | None:
    """Return the column of `table` that `source.edge_time` names, or None."""
    return next(filter(None, map(table.find_column, source.get_lines("edge_time"))), None)


def _is_edge_id(table: Table, name: str) -> bool:
    """Return whether the column `name` identifies each edge, or holds numbers that are ids."""
    if name in table.match_columns(EDGE_ID_NAMES) or is_index_name(name):
        return True
    if split_column_name(name)[-1:] == ["id"]:
        return _is_mostly_numeric(table.get_head_cells(name))
    return False


def _match_stored_kinds(table: Table, stored_kinds: Mapping[str, str]) -> dict[str, str]:
    """Return `stored_kinds` by the column names of `table`, which must have all of them."""
    is_missing = match_values(list(stored_kinds), table.names) < 0
    if is_missing.any():
        names = (name for name, missing in zip(stored_kinds, is_missing, strict=True) if missing)
        raise InputError(
            f"{table.origin} lacks the column(s) {format_examples(names)}, which are inputs of "
            "the model",
            parameter="edges",
        )
    return table.match_schema(stored_kinds)


def _select_time_column(
    table: Table, source: DataSource, candidates: list[str], stored: Mapping[str, Any] | None
) -> str | None:
    """Return the stored or specified time column or, if other tables have times, the only one."""
    specified = find_edge_time_column(table, source)
    if stored is not None:
        if not stored.get("time"):
            return None
        if name := table.find_column(stored["time"]) or specified:
            return name
        return table.require_column(stored["time"], "edge_time")
    if specified or not (source.time or source.edge_time):
        return specified
    if len(candidates) > 1:
        raise InputError(
            f"{table.origin}: any of the columns {format_examples(candidates)} may hold the edges' "
            f"times; select one with {format_option('edge_time')}",
            parameter="edge_time",
        )
    return next(iter(candidates), None)


def _infer_weight_column(
    table: Table, rows: pa.Table, candidates: list[str], stored: Mapping[str, Any] | None
) -> str | None:
    """Return the only numeric column among `candidates` in a table without a header, or None.

    If that column resembles edge types or times, its role is ambiguous: raise an `InputError`.
    """
    if stored and "weight" in stored:
        return table.find_column(stored["weight"])
    is_weight_like = {}  # by numeric column
    for name in candidates:
        numbers = parse_numbers(rows[name], f"{table.origin}: column {name}", table.decimal)
        if numbers is None and _is_mostly_numeric(table.get_head_cells(name)):
            is_weight_like[name] = False
        elif numbers is not None and not np.isnan(numbers).all():
            is_weight_like[name] = not _is_type_or_time(numbers)
    if len(is_weight_like) != 1:
        return None
    (name,) = is_weight_like
    if is_weight_like[name] or stored is not None:
        return name
    advice = "name the columns, with the name weight for a weight"
    if IS_COMMAND_LINE.get():
        advice = f"pass --weight {name} or --ignore {name}, or add a header row"
    raise InputError(
        f"{table.origin}: column {name} may be an edge weight; {advice}", parameter="weight"
    )


def _is_mostly_numeric(cells: list[str]) -> bool:
    return 2 * sum(parse_number(normalize_text(cell)) is not None for cell in cells) > len(cells)


def _is_type_or_time(numbers: NDArray) -> bool:
    """Return whether `numbers` look like edge types counted from 0, years or timestamps."""
    minimum = numbers.min()
    is_type_or_year = minimum == 0 or 1800 < minimum <= numbers.max() < 2100
    return minimum > MIN_TIMESTAMP or (is_type_or_year and (numbers == numbers.round()).all())


def _parse_inputs(
    table: Table, rows: pa.Table, names: list[str], kinds: dict[str, str], is_prediction: bool
) -> tuple[dict[str, NDArray], dict[str, str]]:
    """Parse the columns in `kinds`, and those of `names` that vary and have one of `INPUT_KINDS`.

    Returns
    -------
    inputs : dict of str to ndarray of shape (n_edges,)
    kinds : dict of str to str
    """
    if not len(rows):
        return make_empty_columns({"kinds": kinds}).inputs, kinds
    inputs: dict[str, NDArray] = {}
    parsed_kinds = {}
    for name in table.names:
        if name not in kinds and (name not in names or is_row_counter(rows[name])):
            continue
        column = rows.select([name])
        fields = parse_feature_columns(column, table.origin, kinds, table.decimal, is_prediction)
        kind = fields["kinds"].get(name, "")
        if not kind.startswith(INPUT_KINDS):
            continue
        matrix = fields["features"]
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        if np.isinf(matrix).any():
            raise InputError(f"{table.origin}: column {name} must be finite, got infinity")
        if name in kinds or kind == "category" or (matrix != matrix[0]).any():
            parsed_kinds[name] = kind
            inputs |= dict(zip(fields["columns"], matrix.T, strict=True)) | fields["categories"]
    return inputs, parsed_kinds


def _format_summary(table: Table, schema: Mapping[str, Any], has_inputs: bool) -> str:
    """Return the roles in an `EdgeColumns.schema`, and the unused columns of `table`.

    Unless `has_inputs`, the task reads no column but the weights, the times and a split.
    """
    inputs = schema["kinds"] if has_inputs else {}
    summary = f"weight from column {schema['weight']}" if schema["weight"] else "no weights"
    if not schema["weight"] and "number" in inputs.values():
        summary += f" (see {format_option('weight')})"
    if schema["time"]:
        summary += f", time from column {schema['time']}"
    if inputs:
        summary += f"; inputs of their ends: {format_examples(inputs)}"
    used = {*schema["endpoints"], schema["weight"], schema["time"], *inputs}
    if not has_inputs:
        used.update(table.match_columns(["split"]))
    if unused := [name for name in table.names if name not in used]:
        summary += f"; unused: {format_examples(unused)}"
    return summary
