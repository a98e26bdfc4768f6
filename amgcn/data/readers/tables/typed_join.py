"""Join of the tables of several node types, their relations and their edges into a `TypedGraph`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.graphs import Edges
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.tables.edge_times import require_one_time_unit, resolve_node_times
from amgcn.data.readers.tables.end_types import EndTypes
from amgcn.data.readers.tables.leakage import exclude_leaking_inputs
from amgcn.data.readers.tables.matrices import SIMILARITY_NEIGHBOUR_COUNT
from amgcn.data.readers.tables.node_ids import NodeIds, get_type_words, match_type_name
from amgcn.data.readers.tables.node_join import (
    NodeColumns,
    encode_groups,
    format_split_origins,
    format_summaries,
    join_label_ids,
    join_node_columns,
    read_node_features,
    select_node_ids,
)
from amgcn.data.readers.tables.nodes import ID_COLUMN_NAMES, NodeTable, is_index_name
from amgcn.data.readers.tables.options import find_ignored_columns
from amgcn.data.readers.tables.predicted_type import find_label_table_type, find_labelled_type
from amgcn.data.readers.tables.relations import read_relation
from amgcn.data.readers.tables.schemas import DEFAULT_TYPE, get_node_schema, match_edge_schemas
from amgcn.data.readers.tables.table import Table
from amgcn.data.readers.tables.times import find_time_columns, is_date_kind
from amgcn.data.readers.tables.typed_edges import EdgeReader
from amgcn.data.readers.tables.typed_inputs import COLUMN_KEYS, EdgeInput, TableOptions, TypedInputs
from amgcn.data.splits import build_predefined_splits
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.runtime.errors import InputError, format_examples, format_option, format_suggestion
from amgcn.settings.source import LINK_TASK, NODE_KEYS, DataSource

logger = logging.getLogger(__name__)


class TypedJoin:
    """Joins `TypedInputs` by id. The constructor reads ids and edges, and `build_graph` the rest.

    Parameters
    ----------
    inputs : TypedInputs
    source : DataSource
        Supplies the task and the options that name columns.
    stored : mapping or None
        The `TypedGraph.schema` of a saved model's training data. None at training.
    similarity_k : int
        The number of entries to keep in each row of a similarity matrix.

    Attributes
    ----------
    ids : NodeIds
    predicted_type : str or None
    tables : dict of str to dict of str to NodeTable
        For each type, those of its "nodes" and "labels" tables that exist.
    """

    def __init__(
        self,
        inputs: TypedInputs,
        source: DataSource,
        stored: Mapping[str, Any] | None,
        similarity_k: int = SIMILARITY_NEIGHBOUR_COUNT,
    ) -> None:
        self.inputs = inputs if stored is None else _match_stored_types(inputs, stored)
        self.source = source
        self.stored = stored
        self.similarity_k = similarity_k
        self.edge_inputs = [*filter(None, [inputs.links]), *inputs.edges]
        names = [*self.inputs.nodes, *(edge_input.name for edge_input in self.edge_inputs)]
        self.options = TableOptions(source, names)
        self.predicted_type = (stored or {}).get("predicted_type") or inputs.predicted_type
        self.tables: dict[str, dict[str, NodeTable]] = {}
        self.relation_types: dict[str, dict[str, str]] = {}
        self.edge_summaries: list[str] = []
        self._open_node_tables()
        self.ids = NodeIds({name: tables["nodes"].ids for name, tables in self.tables.items()})
        relations = self._read_relations()
        self.edges, self.links = self._read_edge_inputs()
        self.relations = _name_relations(relations, names[len(self.inputs.nodes) :])
        if inputs.labels:
            self._open_label_table(inputs.labels)
        if stored is None:
            self.options.require_used([*COLUMN_KEYS, "ignore"])
            self._check_unlinked_types()

    def has_row_ids(self, node_type: str) -> bool:
        """Return whether the ids of `node_type` are the row numbers of its table."""
        nodes = self.tables.get(node_type, {}).get("nodes")
        return nodes is not None and "id" not in nodes.roles

    def _open_node_tables(self) -> None:
        tables = {name: node_input.table for name, node_input in self.inputs.nodes.items()}
        sources = {
            name: self.options.select_columns(name, "nodes", table, self.stored is None)
            for name, table in tables.items()
        }
        has_label_column = not (
            self.inputs.labels or self.inputs.has_given_labels or self.source.task == LINK_TASK
        )
        if has_label_column and self.predicted_type is None:
            self.predicted_type = find_labelled_type(tables, sources, self.options)
        contents = [edge_input.content for edge_input in self.edge_inputs]
        edge_tables = [table for table in contents if isinstance(table, Table) and table.names]
        for name, table in tables.items():
            source = self._complete_node_options(name, table, sources[name])
            index_column = self.inputs.nodes[name].index_column
            if index_column and not (source.id and is_index_name(index_column)):
                source = replace(source, id=index_column)
            stored = get_node_schema(self.stored, name)
            nodes = NodeTable(
                table,
                "nodes",
                source,
                find_ignored_columns(table, "nodes", source),
                None if self.stored is None else stored["kinds"],
                reads_labels=has_label_column and name == self.predicted_type,
            )
            infers_ids = self.inputs.files and (self.stored is None or stored["id"])
            if not (source.id or infers_ids):
                nodes.id_candidates = {}
            select_node_ids(nodes, None, edge_tables)
            self.tables[name] = {"nodes": nodes}

    def _complete_node_options(
        self, node_type: str, table: Table, source: DataSource
    ) -> DataSource:
        """Add the columns of a saved model to `source`, or else an id column with a clear name."""
        if self.stored is None:
            names = [name for name in table.names if name not in source.relation]
            own_names = [
                name
                for name in names
                if table.has_header
                and len(get_type_words(name)) <= len(get_type_words(node_type))
                and match_type_name(name, [node_type])
                and name not in (source.label, *source.text, *source.categorical)
            ]
            # Of author and author_id, the second is the id, and the first a name.
            own_names.sort(key=lambda name: not name.lower().endswith("id"))
            id_names = [*table.match_columns(ID_COLUMN_NAMES), *own_names]
            ignored = find_ignored_columns(table, "nodes", source)
            id_name = next((name for name in id_names if name not in ignored), None)
            return replace(source, id=source.id or id_name)
        stored = get_node_schema(self.stored, node_type)
        time = None
        if stored["time"]:
            time = table.find_column(stored["time"]) or source.time
            time = time or table.require_column(stored["time"], "time")
        return replace(
            source,
            id=(table.find_column(stored["id"]) or source.id) if stored["id"] else None,
            time=time,
            relation=tuple(table.require_column(name, "relation") for name in stored["relations"]),
        )

    def _read_relations(self) -> list[tuple[str, Edges]]:
        """Return the name and the edges of each relation column."""
        relations = []
        for node_type, tables in self.tables.items():
            nodes = tables["nodes"]
            stored = get_node_schema(self.stored, node_type).get("relations")
            stored = stored or dict.fromkeys(nodes.relation_columns)
            self.relation_types[node_type] = {}
            for column, (name, stored_type) in zip(
                nodes.relation_columns, stored.items(), strict=True
            ):
                edges = read_relation(nodes, node_type, column, self.ids, stored_type)
                self.relation_types[node_type][name] = edges.schema["types"][1]
                relations.append((name, edges))
        return relations

    def _read_edge_inputs(self) -> tuple[list[Edges], Edges | None]:
        """Return the edges of each input, and the links if they are a separate input."""
        inputs = self.inputs
        stated_types = [name for edge_input in self.edge_inputs for name in edge_input.types]
        for node_type in *stated_types, *(self.stored or {}).get("nodes", ()):
            self.ids.add_type(node_type)
        has_named_types = DEFAULT_TYPE not in inputs.nodes and bool(inputs.nodes or stated_types)
        id_columns = {
            name: tables["nodes"].roles["id"]
            for name, tables in self.tables.items()
            if not self.has_row_ids(name)
        }
        end_types = EndTypes(self.ids, id_columns, has_named_types)
        links = None
        stored = self.stored
        if inputs.links:
            stored_links = None if stored is None else stored["links"] or {}
            links = self._read_edge_input(inputs.links, "links", end_types, stored_links)
        elif stored is not None and stored["links"]:  # the links may be one of the edge inputs
            stored = {"edges": [*stored["edges"], stored["links"]]}
        names = [edge_input.name for edge_input in inputs.edges]
        schemas = match_edge_schemas(stored, names, [item.content for item in inputs.edges])
        if stored is not None and len(names) != len(stored["edges"]):
            expected = format_examples(schema["name"] for schema in stored["edges"])
            raise InputError(
                f"the model was trained with {len(stored['edges'])} edge table(s) ({expected}), "
                f"got {len(names)}; pass each with {format_option('edges', python='graph')}",
                parameter="edges",
            )
        edges = [
            self._read_edge_input(edge_input, "edges", end_types, schema)
            for edge_input, schema in zip(inputs.edges, schemas, strict=True)
        ]
        if stored is not None:
            order = [schema["name"] for schema in stored["edges"]]
            edges.sort(key=lambda item: order.index(item.schema["name"]))
        if self.source.task == LINK_TASK and links is None:
            links = edges.pop(self._find_links(edges))
        return edges, links

    def _read_edge_input(
        self, edge_input: EdgeInput, key: str, end_types: EndTypes, stored: Mapping[str, Any] | None
    ) -> Edges:
        source = self.source
        if isinstance(table := edge_input.content, Table):
            source = self.options.select_columns(edge_input.name, "edges", table, stored is None)
            # Another table's `edge_time` also makes an obvious time column of this one its time.
            source = replace(source, time=self.source.time or self.source.edge_time)
        reader = EdgeReader(edge_input, key, end_types, source, stored, self.similarity_k)
        edges = reader.read_edges()
        self.edge_summaries.append(f"{edge_input.origin}: {reader.summary}")
        return edges

    def _find_links(self, edges: list[Edges]) -> int:
        """Return the index of the edges to predict, which must be the only graph among `edges`."""
        if self.stored is not None:
            return len(edges) - 1
        indices = [
            index for index, item in enumerate(edges) if not item.schema.get("is_similarity")
        ]
        if len(edges) == 1:
            indices = [0]
        if len(indices) != 1:
            origins = format_examples(edges[index].origin for index in indices)
            raise InputError(
                f"link prediction requires one set of edges to predict, got {origins or 'none'}; "
                f"select it with {format_option('links')}",
                parameter="links",
            )
        return indices[0]

    def _check_unlinked_types(self) -> None:
        """Log a node table that no edge refers to, or raise if its type appears to be misspelt."""
        all_edges = [*self.edges, *self.relations, *filter(None, [self.links])]
        linked_types = {name for edges in all_edges for name in edges.schema["types"]}
        unlinked_types = [name for name in self.inputs.nodes if name not in linked_types]
        for node_type in sorted(linked_types - self.inputs.nodes.keys()):
            is_stated = any(node_type in edge_input.types for edge_input in self.edge_inputs)
            if is_stated and (suggestion := format_suggestion(node_type, unlinked_types)):
                raise InputError(
                    f"the edges' type {node_type} has no node table{suggestion}",
                    parameter="edges",
                    value=node_type,
                )
        if unlinked_types and len(self.ids.by_type) > 1:
            logger.info(
                f"no edge or relation refers to the type(s) {format_examples(unlinked_types)}"
            )

    def _open_label_table(self, table: Table) -> None:
        node_type = self.predicted_type or find_label_table_type(table, self.ids)
        if node_type not in self.ids.by_type:
            raise InputError(
                f"{format_option('labels')} must refer to one of the types "
                f"{format_examples(self.ids.by_type)}, got {node_type!r}",
                parameter="labels",
                value=node_type,
            )
        self.predicted_type = node_type
        source = self.options.select_columns(node_type, "labels", table, is_strict=False)
        ignored = find_ignored_columns(table, "labels", source)
        labels = NodeTable(table, "labels", source, ignored, None if self.stored is None else {})
        tables = self.tables.setdefault(node_type, {})
        ids = self.ids.by_type
        ids[node_type] = join_label_ids(labels, tables.get("nodes"), ids[node_type])
        tables["labels"] = labels

    def build_graph(
        self, options: LabelOptions, given_labels: tuple[NDArray, list[str]] | None = None
    ) -> TypedGraph:
        """Read the columns of the nodes, and return the graph.

        Parameters
        ----------
        options : LabelOptions
        given_labels : tuple, optional
            The result of `encode_labels` for the nodes of `predicted_type`.
        """
        nodes = {}
        schemas = {}
        for node_type, ids in self.ids.by_type.items():
            is_predicted = node_type == self.predicted_type
            columns = join_node_columns(
                self.tables.get(node_type, {}),
                ids or [""],  # a `Dataset` has at least one node
                options if is_predicted else LabelOptions("clustering"),
                given_labels if is_predicted else None,
                get_node_schema(self.stored, node_type).get("time_kind"),
            )
            time_kind = columns.times.kind if columns.times else None
            if is_predicted:
                columns = self._resolve_predicted_columns(node_type, columns)
            nodes[node_type] = self._build_dataset(node_type, columns, options.task)
            schemas[node_type] = self._build_node_schema(node_type, nodes[node_type], time_kind)
        for summary in self.edge_summaries if self.inputs.files else ():
            logger.info(summary)
        self._check_times(schemas)
        schema = self.stored or {
            "is_typed": True,
            "predicted_type": self.predicted_type,
            "nodes": schemas,
            "edges": [dict(edges.schema) for edges in self.edges],
            "links": dict(self.links.schema) if self.links else None,
        }
        return TypedGraph(
            nodes,
            [EdgeSet.from_edges(edges) for edges in (*self.edges, *self.relations)],
            self.predicted_type,
            self.source.directed,
            EdgeSet.from_edges(self.links) if self.links else None,
            dict(schema),
        )

    def _resolve_predicted_columns(self, node_type: str, columns: NodeColumns) -> NodeColumns:
        """Complete the times of the predicted type, and drop edge columns that leak its labels."""
        if self.stored is None:
            self.edges = [
                exclude_leaking_inputs(edges, columns.visible_labels, _list_ends(edges, node_type))
                for edges in self.edges
            ]
        ends = [(edges, end) for edges in self.edges for end in _list_ends(edges, node_type)]
        times = resolve_node_times(columns.times, len(columns.labels), ends, self.stored is None)
        if times is None and self.stored is None and (self.source.time or self.source.edge_time):
            raise InputError(
                f"the predicted type, {node_type}, has no times; select its time column with "
                f"{format_option('time', f'{node_type}:COLUMN')}, or that of its edges with "
                f"{format_option('edge_time')}",
                parameter="time",
                value=self.source.time,
            )
        return columns._replace(times=times)

    def _build_dataset(self, node_type: str, columns: NodeColumns, task: str | None) -> Dataset:
        tables = self.tables.get(node_type, {})
        node_input = self.inputs.nodes.get(node_type)
        fields: dict[str, Any]
        if node_input and node_input.features is not None:
            fields = {"features": node_input.features, "kinds": {}}
        else:
            fields = read_node_features(tables, columns)
        is_predicted = node_type == self.predicted_type
        if self.inputs.files:
            split_origins = format_split_origins(tables) if is_predicted else []
            for message in *format_summaries(tables, fields["kinds"]), *split_origins:
                logger.info(message)
        name = node_input.table.origin if node_input else node_type
        if is_predicted:
            fields["task"] = task or "classification"
            fields["splits"] = build_predefined_splits(columns.split_masks, columns.labels)
            if columns.group_names is not None:
                fields["groups"] = encode_groups(columns.group_names)
                fields["group_names"] = columns.group_names
        if columns.times:
            fields |= {"times": columns.times.values, "has_dates": is_date_kind(columns.times.kind)}
        roles = tables["nodes"].roles if "nodes" in tables else {}
        ids = self.ids.by_type[node_type] or [""]
        return Dataset(
            Path(name).name,
            graphs={},
            labels=columns.labels,
            classes=columns.classes,
            nodes=None if self.has_row_ids(node_type) else np.array(ids, dtype=object),
            roles={role: column for role, column in roles.items() if role in NODE_KEYS},
            files=self.inputs.files,
            **fields,
        )

    def _build_node_schema(
        self, node_type: str, dataset: Dataset, time_kind: str | None
    ) -> dict[str, Any]:
        nodes = self.tables.get(node_type, {}).get("nodes")
        return {
            "unused_times": nodes.find_unused_times(dataset.kinds) if nodes else [],
            "has_table": node_type in self.inputs.nodes,
            "id": dataset.roles.get("id"),
            "time": dataset.roles.get("time"),
            "time_kind": time_kind,
            "kinds": dict(dataset.kinds),
            "relations": self.relation_types.get(node_type, {}),
        }

    def _check_times(self, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        """Require one unit for all times, and log a node table whose times are not used."""
        kinds = {f"the time column of {name}": item["time_kind"] for name, item in schemas.items()}
        for edges in *self.edges, *filter(None, [self.links]):
            kinds[f"the time column of {edges.origin}"] = edges.schema.get("time_kind")
        kinds = {origin: kind for origin, kind in kinds.items() if kind}
        require_one_time_unit(kinds)
        if not kinds or self.stored is not None:
            return
        for node_type, (table, *_) in self.inputs.nodes.items():
            names = find_time_columns(table, schemas[node_type]["kinds"])
            if names and not schemas[node_type]["time"] and node_type != self.predicted_type:
                option = format_option("time", f"{node_type}:{names[0]}")
                logger.info(
                    f"the rows of {table.origin} have no time, so they are read at any time; if "
                    f"column {names[0]} is their time, add {option}"
                )


def _list_ends(edges: Edges, node_type: str) -> list[int]:
    """Return the columns of `edges.pairs` that refer to `node_type`."""
    return [end for end, name in enumerate(edges.schema["types"]) if name == node_type]


def _name_relations(relations: list[tuple[str, Edges]], edge_names: list[str]) -> list[Edges]:
    """Name each relation after its column, preceded by its type if that name is not unique."""
    names = [*edge_names, *(name for name, _ in relations)]
    named_relations = []
    for name, edges in relations:
        if names.count(name) > 1:
            name = f"{edges.schema['types'][0]}_{name}"
        named_relations.append(edges._replace(schema={**edges.schema, "name": name}))
    return named_relations


def _match_stored_types(inputs: TypedInputs, stored: Mapping[str, Any]) -> TypedInputs:
    """Return `inputs` with the node tables of a saved model, in its order."""
    expected = [name for name, schema in stored["nodes"].items() if schema["has_table"]]
    nodes = inputs.nodes
    if len(expected) == 1 and list(nodes) == [DEFAULT_TYPE]:
        nodes = {expected[0]: nodes[DEFAULT_TYPE]}
    if set(nodes) != set(expected):
        raise InputError(
            f"the model was trained with node tables of the types "
            f"{format_examples(expected, 12) or '(none)'}, "
            f"got {format_examples(nodes, 12) or 'none'}; pass each with "
            f"{format_option('nodes', 'TYPE=FILE', python='its type as a key of X')}",
            parameter="nodes",
            value=list(nodes),
        )
    return replace(inputs, nodes={name: nodes[name] for name in expected})
