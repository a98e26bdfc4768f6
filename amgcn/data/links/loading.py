"""Loading of a `LinkDataset`, and of a table of pairs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from amgcn.data.dataset import Dataset, make_empty_labels
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.splits import require_enough_links
from amgcn.data.loading import read_dataset
from amgcn.data.placeholders import LabelOptions
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.runtime.arrays import Index
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import DataSource

DEFAULT_TYPE = "node"


def load_link_dataset(source: DataSource, data_dir: str | None = None) -> LinkDataset:
    """Read the data of `source` for training, and split its links unless a column does."""
    for key in "time", "path", "labels_per_class":
        if value := getattr(source, key):
            option = format_option("labelrate" if key == "labels_per_class" else key)
            hint = (
                f"; {format_option('edge_time')} selects the links' times" if key == "time" else ""
            )
            raise InputError(
                f"{option} does not apply to link prediction{hint}", parameter=key, value=value
            )
    dataset = read_link_dataset(source, data_dir)
    if source.edge_time and dataset.times is None:
        raise InputError(
            f"{format_option('edge_time', source.edge_time)} must name a column of the links",
            parameter="edge_time",
            value=source.edge_time,
        )
    if not dataset.splits:
        dataset.splits = [dataset.get_split(source.split_seed)]
        dataset.has_drawn_splits = dataset.times is None
    require_enough_links(dataset.splits[0], dataset.name, dataset.times is not None)
    return dataset


def read_link_dataset(
    source: DataSource, data_dir: str | None = None, schema: Mapping[str, Any] | None = None
) -> LinkDataset:
    """Read the data of `source`. For a saved model, `schema` is its `LinkDataset.schema`."""
    if not (source.nodes or source.edges or source.link_table):
        kinds = None if schema is None else schema["kinds"].get(DEFAULT_TYPE, {})
        dataset = _read_single_type(source, data_dir, kinds)
        return LinkDataset.from_typed_graph(wrap_dataset(dataset), dataset.name, schema)
    from amgcn.data.readers.tables.typed_files import read_typed_graph  # Arrow is slow to import

    type_schema = get_reader_schema(schema)
    options = LabelOptions(source.task, None, None if schema is None else ())
    graph = read_typed_graph(source, options, None if type_schema is None else {}, type_schema)
    assert graph.links is not None
    return LinkDataset.from_typed_graph(graph, graph.links.name, schema)


def get_reader_schema(schema: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return `schema` as the readers' `type_schema`, or None if no table reader wrote it."""
    return schema if schema and schema["tables"] else None


def _read_single_type(
    source: DataSource, data_dir: str | None, kinds: Mapping[str, str] | None
) -> Dataset:
    """Read a format whose reader also parses labels, as the first task that accepts them."""
    errors = []
    for task in "clustering", "regression", "multi-label":
        try:
            return read_dataset(replace(source, task=task), data_dir, schema=kinds)
        except InputError as error:
            errors.append(error)
            if errors[0].parameter not in ("task", "unlabelled"):
                break
    raise errors[0]


def wrap_dataset(dataset: Dataset) -> TypedGraph:
    """Return `dataset` as a graph with one node type, whose only graph holds the links."""
    channels = list(dataset.graphs)[:: 1 + dataset.directed]
    if len(channels) != 1:
        raise InputError(
            f"link prediction requires one graph to predict, but {dataset.name} has "
            f"{format_examples(channels) or 'none'}; select it with "
            f"{format_option('array', 'graph=KEY')}, or pass tables with {format_option('links')}",
            parameter="links",
        )
    adjacency = dataset.graphs[channels[0]]
    entries = sp.coo_array(adjacency) if dataset.directed else sp.triu(adjacency, format="coo")
    links = EdgeSet(
        dataset.name,
        DEFAULT_TYPE,
        DEFAULT_TYPE,
        np.column_stack([entries.row, entries.col]),
        entries.data if dataset.weights else None,
    )
    nodes = replace(
        dataset,
        graphs={},
        weights={},
        directed=False,
        labels=make_empty_labels(dataset.node_count, None),
        classes=[],
        splits=[],
        stored_knn=None,
    )
    return TypedGraph({DEFAULT_TYPE: nodes}, [], directed=dataset.directed, links=links)


def select_pair_columns(names: list[str], dataset: LinkDataset, origin: str) -> list[str]:
    """Return the source and the target column among `names`: by name, or else the first two."""
    from amgcn.data.readers.tables.table import normalise_column_name

    names = [name for name in names if not name.startswith("Unnamed: ")]
    by_key = {normalise_column_name(name): name for name in names}
    trained_names = (dataset.schema["tables"].get("links") or {}).get("endpoints", ())
    for pair in ("source", "target"), trained_names, (dataset.source_type, dataset.target_type):
        columns = [by_key.get(normalise_column_name(str(name))) for name in pair]
        if len(set(columns) - {None}) == 2:
            return list(filter(None, columns))
    if len(names) < 2:
        raise InputError(
            f"{origin} must have two columns of ids, got {format_examples(names) or 'none'}",
            parameter="pairs",
        )
    return names[:2]


def read_pairs(path: Path, dataset: LinkDataset) -> Index:
    """Read the table of ids at `path`, and return its nodes in `dataset`, in shape (n_pairs, 2)."""
    from amgcn.data.readers.tables.sources import open_source_table
    from amgcn.data.readers.tables.table import Table

    ids = set(dataset.ids)
    trained_names = (dataset.schema["tables"].get("links") or {}).get("endpoints", ())
    names = {str(name).lower() for name in (*dataset.nodes, *trained_names)}
    with collect_messages(propagate=False):  # They would refer to options of the training data.
        table = open_source_table(
            path,
            "edges",
            DataSource(),
            None,
            ids.__contains__,
            lambda cell: cell.lower() in names and cell not in ids and not cell.isdigit(),
        )
    if not isinstance(table, Table):
        raise InputError(
            f"{format_option('pairs')} must be a table, got the matrix {path}", parameter="pairs"
        )
    columns = select_pair_columns(table.names, dataset, path.name)
    if not table.head:
        return np.empty((0, 2), np.int64)
    rows = table.read(columns)
    return dataset.find_pairs(rows[columns[0]], rows[columns[1]], path.name)
