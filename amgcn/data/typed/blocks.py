"""The input columns that a path yields for the predicted type."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.encoding import encode_one_hot, match_columns
from amgcn.data.typed.columns import (
    DENSE_KINDS,
    ColumnSpec,
    average_dense,
    average_sparse,
    encode_column,
    list_component_labels,
)
from amgcn.data.typed.paths import is_direct_graph, load_path, reverse_path
from amgcn.data.typed.statistics import (
    PATH_STATISTICS,
    compute_edge_statistic,
    compute_member_statistic,
)
from amgcn.data.typed.traversal import Traversal
from amgcn.data.typed.walks import Members
from amgcn.data.values import match_values
from amgcn.runtime.arrays import Matrix, build_csr

FLOAT32_MAX = float(np.finfo(np.float32).max)


class Block(NamedTuple):
    """A derived column, which may have several components.

    Attributes
    ----------
    name : str
    role : {"numbers", "structure", "items", "categories", "ids"}
        It decides how `Preparation` scales the column. The first two are dense.
    values : ndarray or csr_array of shape (n_nodes, n_components)
    labels : list of str or None
        The names of the components, unless the column is a single number.
    """

    name: str
    role: str
    values: Matrix
    labels: list[str] | None = None


class PathColumns:
    """The columns of the path `plan`, which is one of the "paths" of `traversal.schema`.

    Attributes
    ----------
    path : tuple of Step
    walks : Walks
    """

    def __init__(self, traversal: Traversal, plan: dict[str, Any], float_type: type) -> None:
        self.traversal = traversal
        self.schema = traversal.schema
        self.plan = plan
        self.float_type = float_type
        self.name = plan["name"]
        self.path = load_path(plan["steps"])
        self.walks = traversal.follow_path(self.path)
        self.end_nodes = traversal.graph.nodes[self.path[-1].target]
        self.own_columns: list[ColumnSpec] = self.schema["columns"][self.path[0].source]

    def select_end_ids(self) -> list[str]:
        """Return the ids of the most frequent ends that two nodes share, up to the plan's limit.

        With times, the frequencies are those among the earlier half of the nodes.
        """
        if not self.plan["id_limit"]:
            return []
        ends = self.walks.ends
        times = self.traversal.times
        counts = np.bincount(ends.indices, minlength=ends.shape[1])
        early_counts = np.bincount(ends[times <= np.median(times)].indices, minlength=len(counts))
        order = np.lexsort([self.traversal.ranks[self.path[-1].target], -early_counts])
        is_shared = counts[order] > 1
        selected = order[is_shared][: self.plan["id_limit"]]
        return self.end_nodes.ids[selected].tolist()

    def iterate_edge_blocks(self) -> Iterator[Block]:
        """Yield the summaries of the edges of the last step."""
        edges = self.traversal.edge_sets[self.path[-1].edge_set]
        edge_rows = self.traversal.get_index(self.path).arcs.edge_rows
        last_arcs = self.walks.last_arcs

        def get_column(columns: dict[str, NDArray], name: str) -> NDArray:
            (index,) = match_columns([name], list(columns), f"the edge table {edges.name}")
            return list(columns.values())[index]

        if self.plan["counts_edges"]:
            counts = np.log1p(np.diff(last_arcs.indptr))
            yield self._make_dense_block(f"{self.name}: log edge count", "structure", counts)
        for statistic, column in self.plan["edge_statistics"]:
            values = get_column(edges.numbers, column)[edge_rows]
            yield self._make_dense_block(
                f"{self.name}: edge {statistic} of {column}",
                "numbers",
                compute_edge_statistic(statistic, last_arcs, values),
            )
        for spec in self.plan["edge_categories"]:
            labels = spec["components"]
            one_hot = encode_one_hot(get_column(edges.categories, spec["name"]), labels)[edge_rows]
            shares = average_sparse(last_arcs, one_hot, labels, self.schema["limits"]["items"])
            yield Block(f"{self.name}: edge {spec['name']}", "items", shares, labels)

    def iterate_end_blocks(self) -> Iterator[Block]:
        """Yield the means of the ends' columns, and the shares of the ends in `plan["end_ids"]`.

        Ends without columns may instead pass on the columns of the nodes that reach them.
        """
        ends = self.walks.ends
        if not is_direct_graph(self.path):
            for spec in self.schema["columns"][self.path[-1].target]:
                yield self._average_column(self.name, ends, self.end_nodes, spec)
        if end_ids := self.plan["end_ids"]:
            end_rows = match_values(end_ids, self.end_nodes.ids.tolist())
            columns = np.flatnonzero(end_rows >= 0)
            entries = np.ones(len(columns)), (end_rows[columns], columns)
            shares = ends @ build_csr(entries, (ends.shape[1], len(end_ids)))
            yield Block(self.name, "ids", shares.astype(np.float32), end_ids)
        if round_trip_name := self.plan["round_trip"]:
            ends = self.traversal.follow_path(self.path + reverse_path(self.path)).ends
            for spec in self.own_columns:
                if spec["kind"] not in ("number", "category"):
                    yield self._average_column(round_trip_name, ends, self.traversal.nodes, spec)

    def iterate_member_blocks(self, members: Members) -> Iterator[Block]:
        """Yield the summaries of the nodes that share an end with each node."""
        specs = {spec["name"]: spec for spec in self.own_columns if spec["kind"] == "number"}
        first_steps = {plan["name"]: load_path(plan["steps"])[0] for plan in self.schema["paths"]}
        for statistic, argument in self.plan["member_statistics"]:
            values = self.traversal.times
            if statistic in PATH_STATISTICS:
                values = self.traversal.find_single_ends(first_steps[argument])
            elif argument:
                values = encode_column(self.traversal.nodes, specs[argument])[:, 0]
            yield self._make_dense_block(
                f"{self.name}: {statistic}" + (f" of {argument}" if argument else ""),
                "numbers" if statistic == "mean" else "structure",
                compute_member_statistic(statistic, members, values),
            )

    def _average_column(
        self, path_name: str, weights: sp.csr_array, nodes: Dataset, spec: ColumnSpec
    ) -> Block:
        name = f"{path_name}.{spec['name']}"
        values = encode_column(nodes, spec)
        labels = list_component_labels(spec)
        if spec["kind"] in DENSE_KINDS:
            block = self._make_dense_block(name, "numbers", average_dense(weights, values))
            return block._replace(labels=labels) if spec["kind"] == "vector" else block
        means = average_sparse(weights, values, labels, self.schema["limits"]["items"])
        return Block(name, "categories" if spec["kind"] == "category" else "items", means, labels)

    def _make_dense_block(self, name: str, role: str, values: NDArray) -> Block:
        values = values.reshape(len(values), -1).clip(-FLOAT32_MAX, FLOAT32_MAX)
        return Block(name, role, values.astype(self.float_type))
