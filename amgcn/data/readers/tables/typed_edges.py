"""Reader of one edge table or matrix whose ends may have different node types."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from amgcn.data.graphs import (
    Edges,
    cast_weights,
    check_id_base,
    report_unknown_ids,
    validate_node_indices,
)
from amgcn.data.readers.tables.edge_columns import make_empty_columns, read_edge_columns
from amgcn.data.readers.tables.edges import build_edges, concatenate_columns, find_named_endpoints
from amgcn.data.readers.tables.end_types import EndTypes, format_type_advice
from amgcn.data.readers.tables.matrices import (
    MAX_UNREFERENCED_NODES,
    IdMatrix,
    list_entries,
    list_largest_entries,
    number_matrix_rows,
    parse_matrix,
    read_labelled_matrix,
    read_square_matrix,
    resembles_similarity,
)
from amgcn.data.readers.tables.node_ids import match_type_name
from amgcn.data.readers.tables.nodes import is_row_counter
from amgcn.data.readers.tables.options import find_ignored_columns
from amgcn.data.readers.tables.schemas import DEFAULT_TYPE
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.typed_inputs import EdgeInput
from amgcn.data.values import (
    factorize_canonical,
    factorize_values,
    make_index_names,
)
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)

MIN_MATRIX_WIDTH = 6  # a narrower table that is not square is an edge list
MIN_UNKNOWN_MATRIX_WIDTH = 20  # the same limit if its header has no known ids


class EdgeReader:
    """Reads one `EdgeInput` as `Edges` whose pairs are rows of the source and target types.

    The `schema` of the result has the "name" and the "types" of the edges.

    Parameters
    ----------
    edge_input : EdgeInput
    key : {"edges", "links"}
        The option that names it.
    end_types : EndTypes
    source : DataSource
        The options that apply to it.
    stored : mapping or None
        Its schema in a saved model, or None at training.
    similarity_k : int
        The number of entries to keep in each row of a similarity matrix.
    """

    def __init__(
        self,
        edge_input: EdgeInput,
        key: str,
        end_types: EndTypes,
        source: DataSource,
        stored: Mapping[str, Any] | None,
        similarity_k: int,
    ) -> None:
        self.input = edge_input
        self.origin = edge_input.origin
        self.key = key
        self.end_types = end_types
        self.ids = end_types.ids
        self.source = source
        self.stored = stored
        self.similarity_k = similarity_k
        self.types: Sequence[str] = (stored or {}).get("types") or edge_input.types
        self.summary = ""

    def read_edges(self) -> Edges:
        """Read the edges, and set `types` and `summary`."""
        content = self.input.content
        if isinstance(content, Table):
            edges = self._read_table(content)
        elif isinstance(content, IdMatrix):
            edges = self._read_matrix(content)
        else:
            edges = self._join_converted_edges(content)
        if edges.weights is not None:
            edges = edges._replace(weights=cast_weights(edges.weights, self.origin))
        if self.stored and self.stored.get("weight") and edges.weights is None:
            raise InputError(
                f"the model requires edge weights ({self.stored['weight']}), but {self.origin} "
                "has none",
                parameter="weight",
            )
        if self.stored and not self.stored.get("weight"):
            edges = edges._replace(weights=None)
        name = (self.stored or {}).get("name", self.input.name)
        schema = {"weight": edges.weight, **edges.schema, "name": name, "types": list(self.types)}
        return edges._replace(schema=schema)

    def _read_table(self, table: Table) -> Edges:
        if not table.names and self.stored:
            return build_edges(self.origin, np.empty((0, 2), int), make_empty_columns(self.stored))
        rows = table.read(table.names) if table.names else pa.table({})
        if not len(rows) and self.stored is None:
            raise InputError(f"{self.origin} is empty", parameter=self.key, value=self.origin)
        if matrix := self._find_matrix(table, rows):
            return self._read_matrix(matrix)
        ignored = find_ignored_columns(table, "edges", self.source)
        endpoints = self.end_types.select_endpoints(table, rows, self.source, ignored, self.stored)
        if not self.types:
            self.types = self.end_types.infer_types(table, rows, endpoints, self.key)
        elif not (self.source.source or self.source.target):
            endpoints = self.end_types.order_endpoints(table, endpoints, self.types)
        columns = read_edge_columns(table, rows, endpoints, self.source, ignored, self.stored)
        ends = [
            f"{node_type} (column {name})"
            for node_type, name in zip(self.types, endpoints, strict=True)
        ]
        self.summary = f"{len(rows):,} edges from {ends[0]} to {ends[1]}, {columns.summary}"
        if self.types[0] == self.types[1]:
            cells = concatenate_columns(rows[endpoints[0]], rows[endpoints[1]])
            codes, values = self._factorize_ids(cells, self.types[0])
            return self._join_ids(
                build_edges(self.origin, codes.reshape(2, -1).T, columns), [values]
            )
        source_codes, source_ids = self._factorize_ids(rows[endpoints[0]], self.types[0])
        target_codes, target_ids = self._factorize_ids(rows[endpoints[1]], self.types[1])
        edges = build_edges(self.origin, np.column_stack([source_codes, target_codes]), columns)
        return self._join_ids(edges, [source_ids, target_ids])

    def _factorize_ids(self, cells: pa.ChunkedArray, node_type: str) -> tuple[Index, list[str]]:
        """Encode `cells`. Where they define the ids of `node_type`, 1 and 1.0 are one node."""
        has_table = node_type in self.ids.table_types
        return factorize_values(cells) if has_table else factorize_canonical(cells)

    def _join_ids(self, edges: Edges, end_ids: Sequence[list[str]]) -> Edges:
        """Replace the pairs, which index the ids of each end or of both, by rows of `types`."""
        end_rows = []
        unknown_ids = []
        for node_type, values in zip(self.types, end_ids, strict=False):
            rows = self.ids.encode_ids(node_type, values)
            unknown = [values[index] for index in np.flatnonzero(rows < 0)]
            check_id_base(self.origin, unknown, self.ids.by_type[node_type], rows)
            end_rows.append(rows)
            unknown_ids += unknown
        sources, targets = edges.pairs.T
        pairs = np.column_stack([end_rows[0][sources], end_rows[-1][targets]])
        edges = edges._replace(pairs=pairs, ids=None, size=None)
        if not unknown_ids:
            return edges
        is_unmatched = (pairs < 0).any(axis=1)
        origin = f"{self.origin} ({self.types[0]} to {self.types[1]})"
        report_unknown_ids(origin, is_unmatched, unknown_ids, "edges")
        return edges.select_rows(~is_unmatched)

    def _join_converted_edges(self, edges: Edges) -> Edges:
        """Join an in-memory edge list, whose pairs are row indices unless it has ids."""
        self.types = self.types or self._require_single_type()
        if edges.ids is not None and self.types[0] == self.types[1]:
            return self._join_ids(edges, [edges.ids])
        if edges.ids is not None:
            ends = [np.unique(codes, return_inverse=True) for codes in edges.pairs.T]
            end_ids = [[edges.ids[code] for code in used_codes] for used_codes, _ in ends]
            pairs = np.column_stack([codes for _, codes in ends])
            return self._join_ids(edges._replace(pairs=pairs), end_ids)
        pairs = np.empty(edges.pairs.shape, np.int64)
        for end, node_type in enumerate(self.types):
            indices = edges.pairs[:, end]
            count = len(self.ids.by_type.get(node_type, ()))
            rows = np.arange(count)
            if node_type not in self.ids.table_types:
                count = edges.size or int(indices.max(initial=-1)) + 1
                rows = self.ids.encode_ids(node_type, make_index_names(count))
            validate_node_indices(indices, count, f"{self.origin}, for the type {node_type},")
            pairs[:, end] = rows[indices.astype(np.int64)]
        return edges._replace(pairs=pairs, size=None)

    def _require_single_type(self) -> list[str]:
        """Return the end types of an input that shows none, if there is only one candidate."""
        if not self.end_types.has_named_types:
            return [DEFAULT_TYPE] * 2
        types = self.ids.table_types or list(self.ids.by_type)
        if len(types) > 1:
            raise InputError(
                f"{self.origin} does not show the types of its ends; "
                f"{format_type_advice(self.key, self.origin, types)}",
                parameter=self.key,
            )
        return types * 2

    def _find_matrix(self, table: Table, rows: pa.Table) -> IdMatrix | None:
        """Return `table` as a matrix, or None if it is an edge list."""
        names = table.names
        if (self.stored or {}).get("endpoints") or self.source.source:
            return None
        is_wide = len(names) >= MIN_MATRIX_WIDTH
        has_id_header = table.has_header and self.ids.find_types(names[1:], self.ids.by_type)
        is_edge_list = not is_wide or find_named_endpoints(table, names)
        if table.has_header and is_edge_list and not has_id_header:
            return None
        if matrix := read_square_matrix(table, rows):
            return matrix
        if not is_wide:
            return None
        if {len(rows), len(names)} <= set(map(len, self.ids.by_type.values())):
            values = parse_matrix(table, rows, names)
            if values is not None:
                return IdMatrix(values)
        has_index = names[0].startswith("Unnamed: ") and not is_row_counter(rows[0])
        if has_id_header or (has_index and len(names) >= MIN_UNKNOWN_MATRIX_WIDTH):
            return read_labelled_matrix(table, rows)
        return None

    def _read_matrix(self, matrix: IdMatrix) -> Edges:
        values = matrix.values
        if values.dtype.kind not in "biuf" or 0 in values.shape:
            raise InputError(f"{self.origin} must be a non-empty matrix of real numbers")
        self.types = self.types or [self._infer_axis_type(matrix, axis) for axis in (0, 1)]
        end_ids = [self._get_axis_ids(matrix, axis) for axis in (0, 1)]
        is_square = self.types[0] == self.types[1] and end_ids[0] == end_ids[1]
        if self.types[0] == self.types[1] and not is_square:
            self._require_disjoint_ids(*end_ids)
        if self.stored:
            is_similarity = is_square and self.stored.get("is_similarity", False)
        else:
            is_context = bool(self.source.link_table)
            is_similarity = (
                is_square and self.key != "links" and resembles_similarity(values, is_context)
            )
        if is_similarity:
            pairs, weights = list_largest_entries(values, self.similarity_k)
            self.summary = f"similarities of {self.types[0]}"
        else:
            pairs, weights = list_entries(values)
            self.summary = (
                f"a matrix of {len(pairs):,} edges from {self.types[0]} to {self.types[1]}"
            )
        is_weighted = is_similarity or (weights != weights[:1]).any() or bool(self.stored)
        edges = Edges(
            self.origin,
            pairs,
            weights if is_weighted else None,
            weight="weights" if is_weighted else None,
            schema={"is_similarity": bool(is_similarity)},
        )
        return self._join_ids(edges, end_ids)

    def _require_disjoint_ids(self, row_ids: list[str], column_ids: list[str]) -> None:
        """Raise if the axes of a matrix within one type share some ids, but not all of them."""
        if not set(row_ids).isdisjoint(column_ids):
            raise InputError(
                f"{self.origin}: the rows and the columns of a matrix within one node type must "
                "have the same ids, but only one axis has "
                f"{format_examples(sorted(set(row_ids) ^ set(column_ids)))}",
                parameter=self.key,
            )

    def _infer_axis_type(self, matrix: IdMatrix, axis: int) -> str:
        """Return the type of the rows or columns: by their ids, their count and the file name."""
        if not self.end_types.has_named_types:
            return DEFAULT_TYPE
        ids = matrix.column_ids if axis else matrix.row_ids
        size = matrix.values.shape[axis]
        all_types = list(self.ids.by_type)
        sized_types = [name for name in all_types if len(self.ids.by_type[name]) == size]
        types = sized_types if ids is None else self.ids.find_types(ids, all_types)
        if len(types) != 1:
            is_square = matrix.values.shape[0] == matrix.values.shape[1]
            named_type = match_type_name(self.input.name, types or all_types) if is_square else None
            types = [named_type] if named_type else [name for name in types if name in sized_types]
        if len(types) != 1:
            example = [(types or all_types)[0]] * 2
            raise InputError(
                f"{self.origin}: the type of its {size:,} {'columns' if axis else 'rows'} is "
                f"{'ambiguous' if types else 'unknown'}; "
                f"{format_type_advice(self.key, self.origin, example)}",
                parameter=self.key,
                value=self.origin,
            )
        return types[0]

    def _get_axis_ids(self, matrix: IdMatrix, axis: int) -> list[str]:
        """Return the ids of the rows or columns. Without any, they follow the type's table."""
        ids = matrix.column_ids if axis else matrix.row_ids
        if ids is not None:
            return ids
        node_type = self.types[axis]
        size = matrix.values.shape[axis]
        known_ids = self.ids.by_type.get(node_type, [])
        has_table = node_type in self.ids.table_types
        if has_table and len(known_ids) != size:
            raise InputError(
                f"{self.origin} has shape {matrix.values.shape}, but the type {node_type} has "
                f"{len(known_ids):,} nodes",
                parameter=self.key,
            )
        if (
            sp.issparse(matrix.values)
            and size > len(known_ids) + 2 * matrix.values.nnz + MAX_UNREFERENCED_NODES
        ):
            raise InputError(
                f"{self.origin} states {size:,} nodes, but has few entries; check its size line"
            )
        if has_table and (matrix.follows_rows or known_ids == make_index_names(size)):
            return known_ids
        if not known_ids:
            return make_index_names(size)
        ids = number_matrix_rows(self.origin, size, known_ids)
        if ids is None and not has_table:
            raise InputError(
                f"{self.origin} has no ids, so its rows require a table of {node_type} in the same "
                f"order; pass {format_option('nodes', python='it in X')}",
                parameter="nodes",
            )
        return ids or known_ids
