"""The reduction of a `TypedGraph` to a `Dataset`: each path yields input columns and a graph."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from amgcn.data.dataset import Dataset
from amgcn.data.graphs import Edges, GraphFields, build_graphs
from amgcn.data.typed.blocks import Block, PathColumns
from amgcn.data.typed.columns import UNNAMED_COLUMN, get_column_names
from amgcn.data.typed.graph import TypedGraph
from amgcn.data.typed.paths import is_direct_graph, load_path
from amgcn.data.typed.planning import plan_reduction
from amgcn.data.typed.scaling import DENSE_ROLES, MAX_NARROW_COLUMNS
from amgcn.data.typed.traversal import Traversal
from amgcn.data.typed.walks import Members, link_to_ends
from amgcn.kernels.matrices import stack_columns, to_fastest_layout
from amgcn.runtime.arrays import build_csr, to_dense
from amgcn.runtime.heap import trim_heap

logger = logging.getLogger(__name__)

MIN_TRIMMED_NODE_COUNT = 50_000  # the walks of a million nodes leave 0.7 GB of free pages


def reduce_to_dataset(
    graph: TypedGraph, paths: Sequence[str], type_schema: Mapping[str, Any] | None
) -> Dataset:
    """Return the predicted type of `graph`, with the columns and the graph of each path.

    No label is read. If the predicted type has times, row i of the result depends on no node or
    edge that is later than node i.

    Parameters
    ----------
    graph : TypedGraph
    paths : sequence of str
        Paths such as "author-paper-venue". If there are none, the short paths are found.
    type_schema : mapping or None
        The `Dataset.type_schema` of a saved model's training data. If it is given, `paths` is
        ignored, and the result has the derived columns and the graphs of that data.
    """
    schema = plan_reduction(graph, paths) if type_schema is None else deepcopy(dict(type_schema))
    if type_schema is None and (paths or len(graph.nodes) > 1):
        names = ", ".join(plan["name"] for plan in schema["paths"])
        logger.info(f"paths from {schema['predicted_type']}: {names or 'none'}")
    dataset = _apply_schema(graph, schema)
    if dataset.node_count >= MIN_TRIMMED_NODE_COUNT:
        trim_heap()
    return dataset


def _apply_schema(graph: TypedGraph, schema: dict[str, Any]) -> Dataset:
    """Compute the paths of `schema`, and add its "blocks" and any missing "end_ids"."""
    traversal = Traversal(graph, schema)
    needs_float64 = any(
        graph.nodes[name].features.dtype == np.float64 for name in schema["columns"]
    )
    float_type = np.float64 if needs_float64 else np.float32
    graph_fields = _build_direct_graphs(traversal)
    relations = {}
    blocks = []
    schema["blocks"] = []
    for plan in schema["paths"]:
        name = plan["name"]
        columns = PathColumns(traversal, plan, float_type)
        if "end_ids" not in plan:
            plan["end_ids"] = columns.select_end_ids()
        path_blocks = [*columns.iterate_edge_blocks(), *columns.iterate_end_blocks()]
        if not is_direct_graph(columns.path):
            ends = columns.walks.ends
            ranks = traversal.ranks[schema["predicted_type"]]
            if columns.path[-1].target == schema["predicted_type"]:
                similarities = link_to_ends(ends, schema["limits"]["neighbours"], ranks)
            else:
                members = Members(ends, traversal.times, ranks)
                similarities = members.build_graph(schema["limits"]["neighbours"])
                path_blocks += columns.iterate_member_blocks(members)
            graph_fields["graphs"][name] = _to_adjacency(similarities, traversal.is_timed)
            relations[name] = ends.astype(np.float32)
        blocks += path_blocks
        schema["blocks"] += [
            {"name": block.name, "role": block.role, "path": name, "width": block.values.shape[1]}
            for block in path_blocks
        ]
    return replace(
        traversal.nodes,
        **_append_columns(traversal.nodes, blocks, float_type),
        **graph_fields,
        relations=relations,
        type_schema=schema,
    )


def _to_adjacency(similarities: sp.csr_array, is_timed: bool) -> sp.csr_array:
    """Return the 0/1 pattern of `similarities`: symmetrised, unless that would add later nodes."""
    adjacency = similarities.astype(bool).astype(np.float32)
    return build_csr(adjacency if is_timed else adjacency.maximum(adjacency.T)).sorted_indices()


def _build_direct_graphs(traversal: Traversal) -> GraphFields:
    """Return the graphs of the edges within the predicted type, under their paths' names."""
    paths = {plan["name"]: load_path(plan["steps"]) for plan in traversal.schema["paths"]}
    steps = {name: path[0] for name, path in paths.items() if is_direct_graph(path)}
    edge_lists = {}
    for step in steps.values():
        edges = traversal.edge_sets[step.edge_set]
        edge_lists[edges.name] = Edges(edges.name, edges.pairs, edges.weights, times=edges.times)
    is_directed = any(step.direction != "both" for step in steps.values())
    nodes = traversal.nodes
    graphs = build_graphs(edge_lists, nodes.node_count, is_directed, nodes.times)["graphs"]
    weighted_names = traversal.schema["weighted_edges"]
    return GraphFields(
        graphs=dict(zip(steps, graphs.values(), strict=True)),
        weights={name: "weights" for name in steps if steps[name].edge_set in weighted_names},
        directed=is_directed,
    )


def _append_columns(nodes: Dataset, blocks: list[Block], float_type: type) -> dict[str, Any]:
    """Return the `features`, `columns` and `kinds` of `nodes`, followed by those of `blocks`."""
    if not blocks:
        return {}
    columns = list(get_column_names(nodes))
    kinds = dict(nodes.kinds)
    if not kinds:  # arrays have none
        kinds = dict.fromkeys(nodes.columns or [], "number")
        if columns and not nodes.columns:
            kinds[UNNAMED_COLUMN] = f"vector {len(columns)}"
        kinds |= dict.fromkeys(nodes.categories, "category") | dict.fromkeys(nodes.texts, "text")
    for name, role, _, labels in blocks:
        if labels is None:
            columns.append(name)
            kinds[name] = "number"
        else:
            columns += [f"{name}[{label}]" for label in labels]
            kinds[name] = f"vector {len(labels)}" if role in DENSE_ROLES else "items"
    matrices = [nodes.features, *(block.values for block in blocks)]
    if len(columns) <= MAX_NARROW_COLUMNS:  # stacking as CSR would double the dense columns' memory
        matrices = list(map(to_dense, matrices))
    features = stack_columns(matrices, nodes.node_count, float_type)
    return {"features": to_fastest_layout(features), "columns": columns, "kinds": kinds}
