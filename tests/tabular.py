"""Helpers that write variants of the sample tables to the working directory and load them."""

import numpy as np
from samples import (
    CLASS_NAMES,
    IDS,
    PAIRS,
    N,
    X,
    Y,
    build_edge_table,
    build_node_table,
    write_tables,
)

from amgcn.data.loading import load_dataset
from amgcn.runtime.errors import IS_COMMAND_LINE
from amgcn.settings.source import DataSource

NODES = build_node_table()
EDGES = build_edge_table()
ADJACENCY = np.zeros((N, N))
ADJACENCY[PAIRS[:, 0], PAIRS[:, 1]] = 1
ADJACENCY[PAIRS[:, 1], PAIRS[:, 0]] = 1


def format_csv(frame, index=False, **options):
    """Return `frame` as CSV text, by default without its index."""
    return frame.to_csv(index=index, **options)


def load_source(**options):
    """Load the `DataSource` with these `options`, with messages worded for the command line."""
    values = {key: value for key, value in options.items() if value is not None}
    with IS_COMMAND_LINE.set(True):
        return load_dataset(DataSource().with_values(values))


def load_tables(nodes=None, edges=None, **options):
    """Write `nodes` and `edges` (frames or text; by default, the samples) and load them."""
    write_tables(nodes, edges)
    return load_source(**{"nodes": "nodes.csv", "edges": ["edges.csv"]} | options)


def assert_equals_sample(dataset, ids=IDS):
    """Assert that `dataset` equals the sample graph, with these node `ids`."""
    assert dataset.ids.tolist() == list(map(str, ids))
    assert np.array(dataset.classes)[dataset.labels].tolist() == CLASS_NAMES[Y].tolist()
    assert np.array_equal(dataset.features, X.astype(np.float32))
    assert not dataset.categories
    assert np.array_equal(dataset.graphs["topology"].toarray(), ADJACENCY)
