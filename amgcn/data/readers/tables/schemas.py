"""The decisions of the table readers, which a saved model stores and new data reuses.

They are the value of the key "tables" in `Dataset.type_schema`, a dict with these keys:

- "is_typed": whether `TypedJoin` read the data.
- "predicted_type"
- "nodes": for each type, its "id" and "time" columns, the "time_kind", the "kinds" of its features,
  the type of each of its "relations", its "unused_times", and whether it "has_table".
- "edges": for each edge table or matrix, its `EdgeColumns.schema`, its "name", the "types" of its
  ends, and whether it "is_similarity".
- "links": the same for the edges to predict.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from amgcn.data.dataset import Dataset
from amgcn.data.readers.tables.table import Table
from amgcn.data.typed.graph import TypedGraph
from amgcn.data.typed.reduction import reduce_to_dataset

SCHEMA_KEY = "tables"
DEFAULT_TYPE = "node"  # the type of a node table that is given without one


def get_table_schema(type_schema: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Return the readers' part of `type_schema`, which is empty for most data of one type."""
    return (type_schema or {}).get(SCHEMA_KEY, {})


def get_node_schema(stored: Mapping[str, Any] | None, node_type: str) -> Mapping[str, Any]:
    """Return the decisions for `node_type` in `stored`, a result of `get_table_schema`."""
    return (stored or {}).get("nodes", {}).get(node_type, {})


def get_file_stem(path: str) -> str:
    """Return the name of the file `path` without any of its suffixes."""
    return Path(path).name.split(".")[0]


def make_unique_names(names: Sequence[str]) -> list[str]:
    """Return `names`, with its position from 1 appended to each one that is repeated."""
    return [
        f"{name}{position}" if names.count(name) > 1 else name
        for position, name in enumerate(names, 1)
    ]


def reduce_graph(
    graph: TypedGraph, paths: Sequence[str], type_schema: Mapping[str, Any] | None
) -> Dataset:
    """Return `reduce_to_dataset` of these arguments, with `graph.schema` in its `type_schema`."""
    dataset = reduce_to_dataset(graph, paths, type_schema)
    assert dataset.type_schema is not None
    dataset.type_schema[SCHEMA_KEY] = graph.schema
    return dataset


def match_edge_schemas(
    stored: Mapping[str, Any] | None, names: Sequence[str], inputs: Sequence[Any]
) -> list[Mapping[str, Any] | None]:
    """Find the stored schema of each edge input: by name, by its endpoint columns, or by position.

    Parameters
    ----------
    stored : mapping or None
        A result of `get_table_schema`, or None at training.
    names : sequence of str
    inputs : sequence of Table or matrix

    Returns
    -------
    list
        None for each input at training. An input without a stored schema gets an empty one.
    """
    if stored is None:
        return [None] * len(names)

    def has_name(index: int, schema: Mapping[str, Any]) -> bool:
        return names[index] == schema["name"]

    def has_endpoints(index: int, schema: Mapping[str, Any]) -> bool:
        table = inputs[index]
        endpoints = schema.get("endpoints", ())
        return isinstance(table, Table) and len(table.match_columns(endpoints)) == 2

    remaining = list(stored.get("edges", ()))
    matches: dict[int, Mapping[str, Any]] = {}
    for is_match in has_name, has_endpoints, lambda index, schema: True:
        for index in range(len(names)):
            candidates = [schema for schema in remaining if is_match(index, schema)]
            if candidates and index not in matches:
                matches[index] = candidates[0]
                remaining.remove(candidates[0])
    return [matches.get(index, {}) for index in range(len(names))]
