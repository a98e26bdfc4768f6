"""`Traversal`, which follows the stored paths through a typed graph."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from amgcn.data.typed.arcs import ArcIndex, Arcs, build_arcs, get_node_times
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.data.typed.paths import Path, Step, load_path
from amgcn.data.typed.ranks import hash_rows, rank_nodes
from amgcn.data.typed.walks import Walks, compute_walks
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option


class Traversal:
    """The edges of `graph` that `schema` uses, indexed on first use.

    Parameters
    ----------
    graph : TypedGraph
    schema : mapping
        A result of `plan_reduction`, for `graph` or for a saved model's training data.

    Attributes
    ----------
    nodes : Dataset
        The nodes of the predicted type.
    times : ndarray of shape (n_nodes,)
        Their times, or -inf for each.
    edge_sets : dict of str to EdgeSet
    """

    def __init__(self, graph: TypedGraph, schema: Mapping[str, Any]) -> None:
        self.graph = graph
        self.schema = schema
        self.steps = load_path(schema["steps"])
        self.edge_sets = {
            step.edge_set: _match_edge_set(graph, step, step.edge_set in schema["weighted_edges"])
            for step in self.steps
            if step.direction != "incoming"
        }
        self.nodes = graph.nodes[schema["predicted_type"]]
        self.is_timed = self.nodes.times is not None
        self.times = get_node_times(self.nodes, self.is_timed)
        self._indices: dict[tuple[Step, bool], ArcIndex] = {}

    def _build_arcs(self, step: Step) -> Arcs:
        return build_arcs(self.graph, self.edge_sets[step.edge_set], step, self.is_timed)

    @cached_property
    def ranks(self) -> dict[str, Index]:
        """The result of `rank_nodes` for each type that a path visits."""
        nodes = {step.source: self.graph.nodes[step.source] for step in self.steps}
        arcs = {step: self._build_arcs(step) for step in self.steps}
        return rank_nodes(nodes, arcs, self.is_timed)

    def get_index(self, path: Path) -> ArcIndex:
        """Return the arcs of the last step of `path`."""
        step = path[-1]
        may_be_truncated = len(path) > 1
        key = step, may_be_truncated
        if key not in self._indices:
            arcs = self._build_arcs(step)
            tie_keys = []
            if may_be_truncated:
                edges = self.edge_sets[step.edge_set]
                edge_keys = hash_rows(len(edges.pairs), edges.numbers | edges.categories)
                target_ranks = self.ranks[step.target][arcs.targets]
                tie_keys = [edge_keys[arcs.edge_rows], target_ranks, arcs.weights]
            self._indices[key] = ArcIndex(arcs, self.graph.nodes[step.source].node_count, tie_keys)
        return self._indices[key]

    def follow_path(self, path: Path) -> Walks:
        """Return the walks along `path` from each node of the predicted type."""
        return compute_walks(
            [self.get_index(path[:length]) for length in range(1, len(path) + 1)],
            [self.graph.nodes[step.target].node_count for step in path],
            self.times,
            self.schema["limits"]["walks"],
        )

    def find_single_ends(self, step: Step) -> Index:
        """Return the rank of each node's end of `step`: the highest if it has several, or -1."""
        arcs = self._build_arcs(step)
        arcs = arcs.select(arcs.times <= self.times[arcs.sources])
        ranks = np.full(self.nodes.node_count, -1)
        np.maximum.at(ranks, arcs.sources, self.ranks[step.target][arcs.targets])
        return ranks


def _match_edge_set(graph: TypedGraph, step: Step, is_weighted: bool) -> EdgeSet:
    """Return the edges along which `step` leads, with weights only if `is_weighted`."""
    for edges in graph.edges:
        types = {edges.source_type, edges.target_type}
        if edges.name != step.edge_set or types != {step.source, step.target}:
            continue
        if is_weighted and edges.weights is None:
            raise InputError(
                f"the model requires edge weights, but the edges {edges.name} have none",
                parameter="weight",
            )
        return replace(
            edges,
            source_type=step.source,
            target_type=step.target,
            pairs=edges.pairs if edges.source_type == step.source else edges.pairs[:, ::-1],
            weights=edges.weights if is_weighted else None,
        )
    raise InputError(
        f"the model requires the edges {step.edge_set}, from {step.source} to {step.target}, but "
        f"{format_option('edges', python='graph')} has "
        f"{', '.join(edges.name for edges in graph.edges) or 'none'}",
        parameter="edges",
        value=step.edge_set,
    )
