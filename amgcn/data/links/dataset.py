"""`LinkDataset`: typed nodes, the links to predict, and the other edges as context."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split
from amgcn.data.links.pairs import PairSet, PairSpace
from amgcn.data.links.splits import compute_positions, draw_link_split, hold_out_links
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.data.values import factorize_values, match_values
from amgcn.runtime.arrays import Index, digest_arrays
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import LINK_TASK

logger = logging.getLogger(__name__)

# An edge set that holds at least this fraction of the links is a copy of them.
MIN_COPIED_FRACTION = 0.9
MIN_REPORTED_FRACTION = 0.3
PART_NAMES = {"train": 0, "training": 0, "validation": 1, "valid": 1, "val": 1, "test": 2}


@dataclass
class LinkDataset:
    """The data of link prediction. The nodes of all types share one index, in the order of `nodes`.

    Attributes
    ----------
    name : str
    nodes : dict of str to Dataset
        The ids and columns of each type.
    source_type, target_type : str
    directed : bool
        Whether links within one type keep their direction.
    links : ndarray of shape (n_links, 2)
        Distinct pairs of distinct nodes, sorted by time and then by node.
    times : ndarray of shape (n_links,) or None
        The time at which each link first occurs.
    context : list of EdgeSet
        The other edges and the similarities, with pairs in the shared index.
    splits : list of Split
        Indices into `links`.
    has_drawn_splits : bool
        Whether `splits` are random, and not determined by `times` or by a column.
    files : list of str
    schema : dict
        What was decided at training, as plain values. A saved model applies it to new data.
    """

    task: ClassVar[str] = LINK_TASK
    stored_knn: ClassVar[None] = None

    name: str
    nodes: dict[str, Dataset]
    source_type: str
    target_type: str
    directed: bool
    links: Index
    times: NDArray | None = None
    context: list[EdgeSet] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)
    has_drawn_splits: bool = False
    files: list[str] = field(default_factory=list)
    schema: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_typed_graph(
        cls, graph: TypedGraph, name: str, schema: Mapping[str, Any] | None = None
    ) -> Self:
        """Create the dataset `name` from `graph`. For a saved model, `schema` is its dataset's."""
        link_set = graph.links
        assert link_set is not None
        node_types = list(graph.nodes if schema is None else schema["kinds"])
        structure = {
            "ends": [link_set.source_type, link_set.target_type],
            "context": [[edges.name, edges.is_similarity] for edges in graph.edges],
            "has_times": link_set.times is not None,
        }
        if schema is not None:
            _require_structure(structure, list(graph.nodes), schema, name)
        dataset = cls(
            name,
            {node_type: graph.nodes[node_type] for node_type in node_types},
            link_set.source_type,
            link_set.target_type,
            graph.directed and link_set.source_type == link_set.target_type,
            np.empty((0, 2), np.int64),
            files=next(iter(graph.nodes.values())).files,
        )
        pairs = dataset._index_pairs(link_set)
        rows = _select_distinct_links(pairs, link_set, dataset.space)
        dataset.links = np.sort(pairs[rows], axis=1) if dataset.space.is_symmetric else pairs[rows]
        dataset.times = None if link_set.times is None else link_set.times[rows]
        dataset.context = [
            replace(edges, pairs=dataset._index_pairs(edges)) for edges in graph.edges
        ]
        copied_sets = dataset._remove_copied_links(schema and schema["copied_sets"])
        dataset.schema = structure | {
            "kinds": {node_type: dict(graph.nodes[node_type].kinds) for node_type in node_types},
            "copied_sets": copied_sets,
            "tables": graph.schema,
        }
        if schema is None:
            dataset._read_split_column(link_set, rows)
            if link_set.weights is not None:
                logger.info(f"the weights of {link_set.name} are ignored: each link counts once")
        return dataset

    @cached_property
    def ranges(self) -> dict[str, range]:
        """The indices of the nodes of each type."""
        bounds = accumulate((nodes.node_count for nodes in self.nodes.values()), initial=0)
        return {name: range(*pair) for name, pair in zip(self.nodes, pairwise(bounds), strict=True)}

    @property
    def space(self) -> PairSpace:
        """The pairs that may be links."""
        is_symmetric = self.source_type == self.target_type and not self.directed
        return PairSpace(self.ranges[self.source_type], self.ranges[self.target_type], is_symmetric)

    @property
    def node_count(self) -> int:
        """The number of nodes of all types."""
        return sum(nodes.node_count for nodes in self.nodes.values())

    @property
    def column_count(self) -> int:
        """The number of columns of all types."""
        return sum(nodes.column_count for nodes in self.nodes.values())

    @cached_property
    def ids(self) -> NDArray:
        """The id of each node. Nodes of different types may share one."""
        return np.concatenate([nodes.ids.astype(object) for nodes in self.nodes.values()])

    def compute_positions(self, seed: int) -> NDArray:
        """Return each link's position in the order in which `seed`, or time, splits the links."""
        return compute_positions(self.links, self.space, self.times, np.random.default_rng(seed))

    def get_split(self, seed: int) -> Split:
        """Return the split that the data determines, or else the random one with `seed`."""
        if self.splits and not self.has_drawn_splits:
            return self.splits[0]
        return draw_link_split(self.compute_positions(seed))

    def get_cutoff(self, held_out: Index) -> float:
        """Return the time from which no edge may be read to score the links `held_out`."""
        return np.inf if self.times is None else float(self.times[held_out].min(initial=np.inf))

    def get_split_kind(self, has_folds: bool = False) -> str:
        """Return what determines the test links: "random", "time" or "column"."""
        if self.times is not None:
            return "time"
        return "random" if has_folds or self.has_drawn_splits else "column"

    def compute_checksum(self) -> str:
        """Return the SHA-256 digest of every array that can affect a result."""
        parts = (links for split in self.splits for links in split.get_parts().values())
        return digest_arrays(np.array([self.content_checksum]), *parts)

    @cached_property
    def content_checksum(self) -> str:
        """The SHA-256 digest of the nodes, the links and the context."""
        node_checksums = [nodes.compute_checksum() for nodes in self.nodes.values()]
        arrays = [
            np.array([*node_checksums, self.source_type, self.target_type, str(self.directed)]),
            self.links,
            self.times,
        ]
        for edges in self.context:
            arrays += [edges.pairs, edges.weights, edges.times]
        return digest_arrays(*(array for array in arrays if array is not None))

    def find_pairs(self, source_ids: Any, target_ids: Any, origin: str) -> Index:
        """Return the nodes that two sequences of ids name, in shape (n_pairs, 2).

        Raises
        ------
        InputError
            If an id is unknown or belongs to another type. The message names `origin`.
        """
        sources = self._find_nodes(source_ids, "source", self.source_type, origin)
        targets = self._find_nodes(target_ids, "target", self.target_type, origin)
        return np.column_stack([sources, targets])

    def _find_nodes(self, cells: Any, end: str, node_type: str, origin: str) -> Index:
        codes, ids = factorize_values(cells)
        rows = match_values(ids, self.nodes[node_type].ids.tolist())
        unknown_ids = [node for node, row in zip(ids, rows, strict=True) if row < 0]
        if not unknown_ids:
            return self.ranges[node_type].start + rows[codes]
        for other_type, nodes in self.nodes.items():
            is_other = match_values(unknown_ids, nodes.ids.tolist()) >= 0
            if other_type != node_type and is_other.any():
                raise InputError(
                    f"{origin} has a pair of the wrong types: the model links {self.source_type} "
                    f"to {self.target_type}, in that order, but the {end} "
                    f"{format_examples([unknown_ids[is_other.argmax()]])} has the "
                    f"type {other_type}",
                    parameter="pairs",
                    value=unknown_ids[is_other.argmax()],
                )
        raise InputError(
            f"{origin}: {np.count_nonzero(rows[codes] < 0):,} of {len(codes):,} pairs have an "
            f"unknown {node_type} id as their {end} ({format_examples(unknown_ids)}); a new node "
            f"must be in {format_option('nodes', python='X')}",
            parameter="pairs",
            value=unknown_ids[0],
        )

    def _index_pairs(self, edges: EdgeSet) -> NDArray:
        starts = [self.ranges[edges.source_type].start, self.ranges[edges.target_type].start]
        return (edges.pairs + starts).astype(np.int32)

    def _remove_copied_links(self, names: Any) -> list[str]:
        """Remove the links from the context sets that repeat them, and so would reveal them all.

        Return the names of those sets. They are `names`, or are detected if that is None.
        """
        unordered = self.space._replace(is_symmetric=True)
        copied_sets = []
        for index, edges in enumerate(self.context):
            if edges.is_similarity or (names is not None and edges.name not in names):
                continue
            is_link = PairSet.from_pairs(unordered, edges.pairs).contains_pairs(self.links)
            fraction = is_link.sum() / max(len(is_link), 1)
            if names is None and fraction < MIN_COPIED_FRACTION:
                if fraction >= MIN_REPORTED_FRACTION:
                    logger.info(
                        f"{fraction:.0%} of the links are also edges of {edges.name}, which the "
                        "model reads; if those are the same facts, the scores are optimistic"
                    )
                continue
            link_set = PairSet.from_pairs(unordered, self.links)
            self.context[index] = select_edges(edges, ~link_set.contains_pairs(edges.pairs))
            copied_sets.append(edges.name)
            logger.info(f"{edges.name} repeats the links, so they are removed from it")
        return copied_sets

    def _read_split_column(self, link_set: EdgeSet, rows: Index) -> None:
        """Set `splits` from the column of `link_set` that is named split, if it has one."""
        columns = [cells for name, cells in link_set.categories.items() if name.lower() == "split"]
        if not columns:
            return
        if self.times is not None:
            logger.info(f"the split follows time, and not the column split of {link_set.name}")
            return
        codes, values = factorize_values(columns[0])
        if unknown := [value for value in values if value.lower() not in PART_NAMES]:
            raise InputError(
                f"the column split of {link_set.name} must hold train, validation or test, "
                f"got {format_examples(unknown)}",
                parameter="split",
                value=unknown[0],
            )
        # A pair that is listed twice, in either direction, takes the later of its parts.
        keys = self.space._replace(is_symmetric=True).encode_pairs(self._index_pairs(link_set))
        groups = np.unique(keys, return_inverse=True)[1]
        group_parts = np.zeros(len(keys), np.int64)
        row_parts = np.array([PART_NAMES[value.lower()] for value in values])[codes]
        np.maximum.at(group_parts, groups, row_parts)
        split = Split(*(np.flatnonzero(group_parts[groups[rows]] == part) for part in range(3)))
        if not len(split.validation):
            positions = np.zeros(len(rows))
            rng = np.random.default_rng(0)
            positions[split.train] = compute_positions(
                self.links[split.train], self.space, None, rng
            )
            split = hold_out_links(positions, split.train, split.test)
        self.splits = [split]


def _require_structure(
    structure: Mapping[str, Any], node_types: list[str], schema: Mapping[str, Any], name: str
) -> None:
    """Raise InputError unless the data `name` has the kinds of input that `schema` describes."""
    for subject, expected, actual in (
        ("node types", sorted(schema["kinds"]), sorted(node_types)),
        ("links between the types", schema["ends"], structure["ends"]),
        ("other edge sets", schema["context"], structure["context"]),
        ("link times", [schema["has_times"]], [structure["has_times"]]),
    ):
        if expected != actual:
            raise InputError(
                f"the model was trained with the {subject} {format_examples(expected) or 'none'}, "
                f"but {name} has {format_examples(actual) or 'none'}"
            )


def _select_distinct_links(pairs: Index, link_set: EdgeSet, space: PairSpace) -> Index:
    """Return the row of each link's first occurrence in `pairs`, sorted by time and by node."""
    is_loop = pairs[:, 0] == pairs[:, 1]
    if is_loop.any():
        logger.info(f"{is_loop.sum():,} self-loop(s) of {link_set.name} are not links, and ignored")
    rows = np.flatnonzero(~is_loop)
    if link_set.weights is not None:
        rows = rows[link_set.weights[rows] > 0]
    times = link_set.times
    if times is not None:
        rows = rows[np.argsort(times[rows], kind="stable")]
    rows = rows[np.unique(space.encode_pairs(pairs[rows]), return_index=True)[1]]
    return rows if times is None else rows[np.argsort(times[rows], kind="stable")]


def select_edges(edges: EdgeSet, mask: NDArray) -> EdgeSet:
    """Return the pairs, weights and times of the `edges` in `mask`."""
    return EdgeSet(
        edges.name,
        edges.source_type,
        edges.target_type,
        edges.pairs[mask],
        weights=None if edges.weights is None else edges.weights[mask],
        times=None if edges.times is None else edges.times[mask],
    )
