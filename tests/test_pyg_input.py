"""PyG attributes under other names, lists of graphs, and datasets by name."""

from pathlib import Path

import numpy as np
import pytest
import torch
from samples import PAIRS, N, X, Y
from tabular import load_source

from amgcn import InputError
from amgcn.data.conversion import convert_to_dataset

ROWS = np.arange(N)
WEIGHTS = 1.5 + PAIRS[:, 0] % 3


def build_data(**arrays):
    from torch_geometric.data import Data

    arrays = {"x": X, "y": Y, "edge_index": PAIRS.T} | arrays
    return Data(**{key: torch.tensor(array) for key, array in arrays.items() if array is not None})


def compute_checksum(data):
    return convert_to_dataset(data, None, None).compute_checksum()


@pytest.mark.parametrize("graph_count", [1, 2])
@pytest.mark.parametrize(
    ("aliased", "expected"),
    [
        ({"weight": WEIGHTS}, {"edge_weight": WEIGHTS}),
        ({"x": None, "pos": X}, {}),
        ({"y": None, "label": Y}, {}),
        ({"train_mask": ROWS[:30]}, {"train_mask": ROWS < 30}),
        (
            {"idx_train": ROWS[:30], "valid_index": ROWS[60:]},
            {"train_mask": ROWS < 30, "val_mask": ROWS >= 60},
        ),
    ],
)
def test_attribute_aliases(aliased, expected, graph_count):
    checksums = (
        compute_checksum([build_data(**arrays)] * graph_count) for arrays in (aliased, expected)
    )
    assert len(set(checksums)) == 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": None, "embedding": X, "num_nodes": N}, r"set data\.x"),
        ({"distance": WEIGHTS}, r"set data\.edge_weight"),
        ({"edge_index": PAIRS.T + N}, "edge_index of graph 0"),
        ({"train_idx": ROWS[:9] - 1}, "names node -1"),
    ],
)
def test_ambiguous_or_invalid_attributes_raise(arrays, message):
    with pytest.raises(InputError, match=message):
        compute_checksum([build_data(**arrays), build_data()])


def test_unused_attribute_is_reported(messages):
    convert_to_dataset(build_data(pos=X[:, :2]), None, None)
    assert messages == ["data.pos is not used"]


def test_dataset_split_by_graph_yields_every_graph(monkeypatch):
    class ByGraph(list):
        def __init__(self, root, split="train"):
            super().__init__(build_data() for _ in range(2 if split == "train" else 1))

    monkeypatch.setattr("torch_geometric.datasets.PPI", ByGraph)
    parts = load_source(dataset="pyg:PPI").splits[0].get_parts()
    assert [(nodes[0], len(nodes)) for nodes in parts.values()] == [(0, 180), (180, N), (270, N)]


def test_dataset_parameters_and_nested_raw_directory(monkeypatch, cli):
    calls = []

    class WithSplit(list):
        def __init__(self, root, name, split, to_undirected=True):
            calls.append((Path(root).resolve(), name, split, to_undirected))
            super().__init__([build_data()])

    monkeypatch.setattr("torch_geometric.datasets.GraphLandDataset", WithSplit)
    Path("data/roads/geom_gcn/raw").mkdir(parents=True)
    load_source(dataset="pyg:GraphLandDataset/Roads/split=RL/to_undirected=False")
    assert calls == [(Path("data").resolve(), "Roads", "RL", False)]
    with pytest.raises(InputError, match=r"'split'.*parameter=value"):
        load_source(dataset="pyg:GraphLandDataset/Roads")
