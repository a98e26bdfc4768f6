"""A small seeded graph, and functions that write it in each supported file format."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd

N = 90  # nodes
CLASSES = 3
COLUMNS = 8
CLASS_NAMES = np.array(["ant", "bee", "cat"])  # of the classes
IDS = np.array([f"n{row:02}" for row in range(N)])

_rng = np.random.RandomState(1)
Y = np.arange(N) % CLASSES
X = np.round(_rng.rand(N, COLUMNS) + 0.8 * (Y[:, None] == np.arange(COLUMNS) % CLASSES), 4)
_adjacency = _rng.rand(N, N) < np.where(Y[:, None] == Y, 0.15, 0.01)
_adjacency[np.arange(N - CLASSES), np.arange(CLASSES, N)] = True  # no isolated nodes
PAIRS = np.argwhere(np.triu(_adjacency, 1))  # the topology graph
KNN_PAIRS = np.array(
    [(row, row + step) for row in range(N - 6) for step in (3, 6)]
)  # the kNN graph
TRAIN = np.arange(18)
TEST = np.arange(45, N)
# Keys that make each model train quickly.
SHORT_SETTINGS = {
    "epochs": 4,
    "nhid1": 8,
    "heads": 2,
    "walks": 2,
    "samples": 20,
    "rounds": 3,
    "hops": 2,
}

INI = f"""[Model_Setup]
epochs = 4
lr = 0.01
weight_decay = 5e-4
k = 2
nhid1 = 12
nhid2 = 6
dropout = 0.5
beta = 1e-6
theta = 0.01
seed = 7

[Data_Setting]
n = {N}
fdim = {COLUMNS}
class_num = {CLASSES}
structgraph_path = g.edge
featuregraph_path = knn/c
feature_path = g.feature
label_path = g.label
train_path = train6.txt
test_path = test6.txt
"""


def _format_rows(array):
    return "".join(" ".join(map(str, np.atleast_1d(row))) + "\n" for row in array)


def write_layout(directory, **edits):
    """Write the authors' file layout into `directory`, and return the path of its ini file.

    Each of `edits` is a function from a file's text to its new text, or to None to omit the file.
    """
    files = {
        "feature": ("g.feature", _format_rows(X)),
        "label": ("g.label", _format_rows(Y)),
        "edge": ("g.edge", _format_rows(PAIRS)),
        "knn": ("knn/c2.txt", _format_rows(KNN_PAIRS)),
        "train": ("train6.txt", _format_rows(TRAIN)),
        "test": ("test6.txt", _format_rows(TEST)),
        "ini": ("g.ini", INI),
    }
    for key, (name, text) in files.items():
        if key in edits:
            text = edits[key](text)
        if text is not None:
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
    return Path(directory, "g.ini")


def build_node_table():
    """Return a DataFrame with the columns id, f0 to f7, and label."""
    features = {f"f{index}": column for index, column in enumerate(X.T)}
    return pd.DataFrame({"id": IDS, **features, "label": CLASS_NAMES[Y]})


def build_edge_table():
    """Return a DataFrame with the columns source and target."""
    return pd.DataFrame(IDS[PAIRS], columns=["source", "target"])


def write_tables(nodes=None, edges=None, prefix=""):
    """Write DataFrames or text as CSV files in the working directory, and return their options."""
    tables = {
        "nodes": build_node_table() if nodes is None else nodes,
        "edges": build_edge_table() if edges is None else edges,
    }
    options = []
    for name, table in tables.items():
        path = Path(f"{prefix}{name}.csv")
        text = table if isinstance(table, str) else table.to_csv(index=False)
        path.write_bytes(text.encode())
        options += [f"--{name}", str(path)]
    return options


def copy_project():
    """Copy the package and its editable files into the working directory."""
    root = Path(__file__).parent.parent
    for directory in "amgcn", "config":
        shutil.copytree(root / directory, directory)
    for path in root.glob("*.py"):
        shutil.copy(path, ".")
