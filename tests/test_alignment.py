"""In-memory inputs are aligned by node id, or raise `InputError`."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from samples import CLASS_NAMES, IDS, PAIRS, N, X, Y
from tabular import ADJACENCY, EDGES, assert_equals_sample
from torch_geometric.data import Batch, Data

from amgcn import InputError
from amgcn.data.conversion import align_to_nodes, convert_to_dataset, resolve_node_rows

FEATURE_FRAME = pd.DataFrame(X, index=IDS)
LABEL_SERIES = pd.Series(CLASS_NAMES[Y], index=IDS)
ADJACENCY_FRAME = pd.DataFrame(ADJACENCY, index=IDS, columns=IDS)


def build_pyg_data(**attributes):
    tensors = {name: torch.tensor(value) for name, value in attributes.items()}
    return Data(torch.tensor(X), torch.tensor(PAIRS.T), **tensors)


@pytest.mark.parametrize(
    "graph",
    [
        pytest.param(ADJACENCY_FRAME.iloc[::-1, np.roll(np.arange(N), 7)], id="adjacency frame"),
        pytest.param(EDGES[::-1], id="edge frame"),
        pytest.param(pd.DataFrame(IDS[PAIRS]), id="edge frame without header"),
        pytest.param(nx.Graph(IDS[PAIRS[::-1]].tolist()), id="NetworkX"),
        pytest.param(IDS[PAIRS].tolist(), id="pairs"),
        pytest.param(ADJACENCY, id="matrix"),
    ],
)
def test_labels_and_graph_are_aligned_with_the_index_of_x(graph):
    assert_equals_sample(convert_to_dataset(FEATURE_FRAME, LABEL_SERIES[::-1], graph))


def test_shuffled_integer_index_holds_node_ids():
    ids = np.random.RandomState(0).permutation(N)
    y = LABEL_SERIES.set_axis(ids).sort_index()
    edges = pd.DataFrame(ids[PAIRS], columns=["from", "to"])
    assert_equals_sample(convert_to_dataset(FEATURE_FRAME.set_axis(ids), y, edges), ids)


@pytest.mark.parametrize(("x", "y"), [(FEATURE_FRAME, LABEL_SERIES), (X, pd.Series(Y))])
def test_nodes_absent_from_a_label_series_are_unlabelled(x, y):
    dataset = convert_to_dataset(x, y[10:40], None)
    assert np.flatnonzero(dataset.labelled).tolist() == list(range(10, 40))


def test_graph_and_y_define_the_node_ids_without_x():
    dataset = convert_to_dataset(None, LABEL_SERIES[::-2], nx.Graph(IDS[PAIRS].tolist()))
    actual = dict(zip(dataset.ids[dataset.labelled], dataset.labels[dataset.labelled], strict=True))
    assert actual == dict(zip(IDS[::-2], Y[::-2], strict=True))


@pytest.mark.parametrize(
    ("x", "y", "graph", "message"),
    [
        (X, LABEL_SERIES, None, "Pipeline"),
        (X, Y, nx.Graph((PAIRS + 1).tolist()), "not among X's rows"),
        (X, Y, nx.Graph(IDS[PAIRS].tolist()), "DataFrame"),
        (X, Y, ADJACENCY_FRAME, "DataFrame"),
        (FEATURE_FRAME, LABEL_SERIES.set_axis(np.char.add(IDS, "x")), None, "unknown node id"),
        (FEATURE_FRAME, pd.concat([LABEL_SERIES, LABEL_SERIES]), None, "once"),
        (FEATURE_FRAME.set_axis([IDS[1], *IDS[1:]]), Y, None, "repeat"),
        (FEATURE_FRAME, Y, EDGES.assign(weight=-1), "weight"),
        (X[:, 0], Y, None, "Reshape"),
        (X + 1j, Y, None, "Complex"),
        (X[:0], Y[:0], None, "0 sample"),
        (X, X[:, 0], None, "continuous"),
    ],
)
def test_invalid_or_unalignable_input_raises(x, y, graph, message):
    with pytest.raises(InputError, match=message):
        convert_to_dataset(x, y, graph)


def test_array_cells_are_expanded_to_columns():
    for cells in list(X), X.tolist(), list(torch.tensor(X)):
        frame = pd.DataFrame({"x": pd.Series(cells, index=IDS, dtype=object)})
        assert_equals_sample(convert_to_dataset(frame, LABEL_SERIES, EDGES))


def test_node_selections_and_weights_are_aligned():
    dataset = convert_to_dataset(FEATURE_FRAME, LABEL_SERIES, None)
    mask = np.arange(N) % 9 == 4
    rows = np.flatnonzero(mask)
    mask_series = pd.Series(mask, index=IDS)[::-1]
    selections = mask, mask.astype(float), torch.tensor(mask).byte(), rows, IDS[mask], mask_series
    for selection in selections:
        assert resolve_node_rows(dataset, selection).tolist() == rows.tolist()
    weights = align_to_nodes(dataset, pd.Series(2.0, index=IDS[mask][::-1]), "weights", 0)
    assert weights.tolist() == np.where(mask, 2, 0).tolist()
    with pytest.raises(InputError, match="89 entries"):
        resolve_node_rows(dataset, mask[1:].astype(int))


@pytest.mark.parametrize("edge_attr", [np.arange(len(PAIRS)) % 3, np.ones((len(PAIRS), 2))])
def test_ambiguous_edge_attr_is_ignored_and_logged(edge_attr, messages):
    dataset = convert_to_dataset(build_pyg_data(edge_attr=edge_attr), None, None)
    assert np.array_equal(dataset.graphs["topology"].toarray(), ADJACENCY)
    assert "edge_attr" in messages[0]
    assert not dataset.labelled.any()


def test_graph_argument_overrides_edge_index():
    assert convert_to_dataset(build_pyg_data(), None, PAIRS[:5]).graphs["topology"].nnz == 10


def test_each_graph_of_a_batch_is_a_group():
    graphs = [build_pyg_data(y=Y, train_mask=np.arange(N) < 9)] * 3
    for batch in graphs, Batch.from_data_list(graphs):
        dataset = convert_to_dataset(batch, None, None)
        assert np.array_equal(dataset.graphs["topology"].toarray(), np.kron(np.eye(3), ADJACENCY))
        assert np.array_equal(dataset.groups, np.repeat(range(3), N))
        assert dataset.labelled.sum() == 27


def test_task_is_inferred_from_y():
    assert convert_to_dataset(X, np.eye(3)[Y], None, task=None).task == "classification"
    indicators = pd.DataFrame(X[:, :3] > 0.5, index=IDS, columns=CLASS_NAMES)
    dataset = convert_to_dataset(FEATURE_FRAME, indicators[::-1], None, task=None)
    assert dataset.classes == list(CLASS_NAMES)
    assert np.array_equal(dataset.labels, indicators)
