"""The decisions about a typed graph that are made once, at training, and stored with the model.

They are `Dataset.type_schema`, a dict of plain values whose keys must not change:

- "predicted_type"
- "steps": the fields of each `Step` over the edge sets that are used.
- "weighted_edges": the names of those that have weights.
- "columns": the `ColumnSpec`s of the predicted type and of each type at which a path ends.
- "single_ended_paths": the names of the one-step paths on which a node has at most one end.
- "limits": a value for each key of `LIMITS`.
- "paths": the result of `_plan_path` for each, with the "id_limit" and the "end_ids".
- "blocks": the "name", "role", "path" and "width" of each derived column, in order.
"""

import logging
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from amgcn.data.graphs import Edges, build_graphs
from amgcn.data.tfidf import MAX_VOCABULARY_SIZE
from amgcn.data.typed.columns import ColumnSpec, describe_category, describe_columns
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.data.typed.paths import (
    Path,
    Step,
    find_paths,
    fold_path,
    format_path,
    is_direct_graph,
    list_steps,
    load_path,
    parse_path,
    reverse_path,
)
from amgcn.data.typed.scaling import MAX_NARROW_COLUMNS, count_components, is_narrow
from amgcn.data.typed.statistics import BURST_STATISTIC, PATH_STATISTICS

logger = logging.getLogger(__name__)

# For each limit on one node and one path: the total over all of them, the minimum and the maximum.
LIMITS = {
    "neighbours": (4 * 10**6, 4, 30),
    "walks": (2 * 10**7, 16, 512),
    "items": (10**7, 16, 1024),
    "statistics": (24 * 10**6, 6, 24),
    "narrow_ids": (5 * 10**6, 1, MAX_NARROW_COLUMNS),
}
MAX_COMPARED_COLUMNS = 16  # a table with more numeric columns gets fewer statistics of each


def plan_reduction(graph: TypedGraph, path_names: Sequence[str]) -> dict[str, Any]:
    """Choose the paths of `graph` and the columns that each yields, without reading a label.

    Parameters
    ----------
    graph : TypedGraph
    path_names : sequence of str
        The paths that replace the automatic ones. Edges within the predicted type always remain.

    Returns
    -------
    dict
        The schema, to which `reduce_to_dataset` adds "end_ids" and "blocks".
    """
    assert graph.predicted_type is not None
    steps = list_steps(graph)
    names = _select_paths(graph, steps, path_names)
    used_names = {step.edge_set for path in names for step in path}
    if unused_names := {step.edge_set for step in steps} - used_names:
        logger.info(f"no path uses the edges {', '.join(sorted(unused_names))}")
    edge_sets = {edges.name: edges for edges in graph.edges if edges.name in used_names}
    end_types = {graph.predicted_type, *(path[-1].target for path in names)}
    row_count = graph.nodes[graph.predicted_type].node_count * max(1, len(names))
    schema: dict[str, Any] = {
        "predicted_type": graph.predicted_type,
        "steps": [list(step) for step in steps if step.edge_set in used_names],
        "weighted_edges": [name for name, edges in edge_sets.items() if edges.weights is not None],
        "columns": {name: describe_columns(graph.nodes[name]) for name in sorted(end_types)},
        "single_ended_paths": [
            name for path, name in names.items() if _has_single_ends(path, edge_sets)
        ],
        "limits": {
            key: int(np.clip(total // row_count, minimum, maximum))
            for key, (total, minimum, maximum) in LIMITS.items()
        },
    }
    schema["paths"] = [_plan_path(graph, schema, path, name) for path, name in names.items()]
    _set_id_limits(schema)
    return schema


def _select_paths(
    graph: TypedGraph, steps: list[Step], path_names: Sequence[str]
) -> dict[Path, str]:
    """Return the name of each path. With one type, the edges keep the names of `build_graphs`."""
    assert graph.predicted_type is not None
    paths = find_paths(steps, graph.predicted_type)
    direct_paths = list(filter(is_direct_graph, paths))
    if path_names:
        paths = direct_paths + [
            parse_path(text, steps, graph.predicted_type) for text in path_names
        ]
    names: dict[Path, str] = {}
    for path in paths:
        names.setdefault(fold_path(path), format_path(path, steps))
    if len(graph.nodes) == 1:
        no_edges = Edges("", np.empty((0, 2), np.int64))
        edge_lists = {edges.name: no_edges for edges in graph.edges}
        channels = build_graphs(edge_lists, 1, graph.directed)["graphs"]
        names.update(zip(direct_paths, channels, strict=True))
    return names


def _has_single_ends(path: Path, edge_sets: dict[str, EdgeSet]) -> bool:
    """Return whether `path` is one step to another type on which no node has several edges."""
    if len(path) > 1 or is_direct_graph(path):
        return False
    sources = edge_sets[path[0].edge_set].pairs[:, int(path[0].direction == "incoming")]
    return bool(np.bincount(sources).max(initial=0) <= 1)


def _plan_path(graph: TypedGraph, schema: dict[str, Any], path: Path, name: str) -> dict[str, Any]:
    """Return the decisions for `path`."""
    single_names = schema["single_ended_paths"]
    edges = next(edges for edges in graph.edges if edges.name == path[-1].edge_set)
    end_type = path[-1].target
    own_columns = schema["columns"][path[0].source]
    has_several_edges = len(path) == 1 and name not in single_names
    has_edge_columns = bool(edges.numbers or edges.categories)
    categories = [describe_category(column, cells) for column, cells in edges.categories.items()]
    member_statistics = []
    if len(path) == 1 and not is_direct_graph(path):
        is_timed = graph.nodes[path[0].source].times is not None
        member_statistics = _list_member_statistics(own_columns, name, single_names, is_timed)
    # The ids of a few ends say as much as their members' columns, with far fewer entries.
    has_round_trip = (
        not schema["columns"][end_type]
        and graph.nodes[end_type].node_count > MAX_NARROW_COLUMNS
        and count_components(own_columns) > MAX_NARROW_COLUMNS
    )
    round_trip = format_path(path + reverse_path(path), load_path(schema["steps"]))
    return {
        "name": name,
        "steps": [list(step) for step in path],
        "counts_edges": has_several_edges and (has_edge_columns or not is_direct_graph(path)),
        "edge_statistics": _list_edge_statistics(edges, has_several_edges),
        "edge_categories": [spec for spec in categories if spec["components"]],
        "member_statistics": member_statistics[: schema["limits"]["statistics"]],
        "round_trip": round_trip if has_round_trip else None,
    }


def _list_edge_statistics(edges: EdgeSet, has_several_edges: bool) -> list[list[str]]:
    """Return the [statistic, column] pairs that summarise the numeric columns of `edges`."""
    statistics = []
    for column, values in edges.numbers.items():
        names = ["mean"]
        if has_several_edges and len(edges.numbers) <= MAX_COMPARED_COLUMNS:
            names += ["sum", "minimum", "maximum"]
            if (values < 0).any():
                names.append("negative share")
        statistics += [[name, column] for name in names]
    return statistics


def _list_member_statistics(
    columns: list[ColumnSpec], name: str, single_names: list[str], is_timed: bool
) -> list[list[str]]:
    """Return the [statistic, argument] pairs of the one-step path `name`, the most useful first.

    An argument is a numeric column, another of `single_names`, or "".
    """
    numbers = [spec["name"] for spec in columns if spec["kind"] == "number"]
    if len(numbers) > MAX_COMPARED_COLUMNS:
        numbers = []
    other_names = [other for other in single_names if other != name]
    distinct_count, equal_share = PATH_STATISTICS
    groups = [(["log size"], [""])]
    if is_timed:
        groups.append((["time since previous"], [""]))
    groups.append((["mean"], numbers))
    if name in single_names:
        groups += [(["z-score"], numbers), ([distinct_count], other_names)]
        if is_timed:
            groups.append(([BURST_STATISTIC, "time since first"], [""]))
        else:
            groups.append((["nearest difference"], numbers))
        groups += [([equal_share], other_names), (["standard deviation"], numbers)]
    return [list(pair) for names, arguments in groups for pair in product(names, arguments)]


def _set_id_limits(schema: dict[str, Any]) -> None:
    """Set the "id_limit" of each path: the number of its ends whose ids may become columns.

    Ids stand in for the columns that the ends, or the predicted nodes, lack. They do not make a
    narrow table wide, since trees and the kNN search do best on narrow ones.
    """
    own_columns = schema["columns"][schema["predicted_type"]]
    plans = schema["paths"]
    limit = MAX_VOCABULARY_SIZE
    if is_narrow(own_columns) and plans:
        width = count_components(own_columns) + sum(
            plan["counts_edges"] + len(plan["edge_statistics"]) + len(plan["member_statistics"])
            for plan in plans
        )
        free_width = MAX_NARROW_COLUMNS - width if width < MAX_NARROW_COLUMNS else width
        limit = min(schema["limits"]["narrow_ids"], free_width // len(plans))
    for plan in plans:
        end_columns = schema["columns"][load_path(plan["steps"])[-1].target]
        plan["id_limit"] = 0 if own_columns and end_columns else limit
