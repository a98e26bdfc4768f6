"""`predict` accepts any batch that matches the saved schema, including a single row."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import CLASS_NAMES, PAIRS, N, X, Y

from amgcn import AMGCNClassifier
from amgcn.cli import main
from amgcn.data import loading
from amgcn.settings.source import DataSource

pytestmark = pytest.mark.usefixtures("no_report")

ROW_INDICES = np.arange(N)
TABLE = pd.DataFrame(
    {
        "user": ROW_INDICES + 100,
        "size": X[:, 0],
        "vector": X[:, 1:4].tolist(),
        "items": [["a", "b", "c"][: 1 + row % 7 % 3] for row in ROW_INDICES],
        "day": pd.date_range("2020-01-01", periods=N).strftime("%d/%m/%Y"),
        "title": [
            f"the {CLASS_NAMES[row % 3]} ate word{row} and word{row + 1}" for row in ROW_INDICES
        ],
        "city": np.array(["Oslo", "[none]", "12"])[ROW_INDICES // 30],
        "topic": Y,
    }
)
FEATURES = list(TABLE.columns[1:-1])
EDGES = pd.DataFrame(PAIRS + 100, columns=["a", "b"]).assign(score=1 + PAIRS[:, 0] % 3, year=2001)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batches")
    TABLE.to_csv(directory / "n.csv", index=False)
    EDGES.to_csv(directory / "e.csv", index=False)
    paths = f"--nodes={directory}/n.csv", f"--edges={directory}/e.csv", f"--out={directory}/run"
    options = "--id=user", "--label=topic", "--weight=score", "--model=gcn", "--set=epochs=2"
    assert main([*paths, *options]) == 0
    return directory / "run"


@pytest.fixture(scope="module")
def estimator():
    return AMGCNClassifier("gcn", epochs=2, random_state=0).fit(TABLE[FEATURES], Y, PAIRS)


def predict_batch(cli, run_directory, nodes, edges="a,b,score,year\n", suffix="csv"):
    write_nodes = nodes.to_csv if suffix == "csv" else nodes.to_parquet
    write_nodes(f"n.{suffix}", index=False)
    Path("e.csv").write_text(edges)
    return cli("predict", run_directory, f"--nodes=n.{suffix}", "--edges=e.csv", "--json").json


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "blank_columns", [[], *([name] for name in FEATURES), [*FEATURES, "topic"]]
)
def test_one_row_with_blank_cells(blank_columns, suffix, cli, run_directory):
    row = TABLE[40:41].assign(user=7, **dict.fromkeys(blank_columns))
    assert list(predict_batch(cli, run_directory, row, suffix=suffix)["predictions"]) == ["7"]


@pytest.mark.parametrize(
    ("label", "scored_count"), [(2, 1), (-1, 0), (-100, 0), ("unknown", 0), ("NA", 0)]
)
def test_one_row_with_label(label, scored_count, cli, run_directory):
    row = TABLE[:1].assign(user=7, topic=label)
    assert predict_batch(cli, run_directory, row, "")["scored_nodes"] == scored_count


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("value", [None, np.nan])
def test_one_row_dataframe(value, estimator):
    for blank_columns in [], *([name] for name in FEATURES), FEATURES:
        row = TABLE[FEATURES][40:41].assign(**dict.fromkeys(blank_columns, value))
        assert estimator.predict(row, []).shape == (1,)
    assert estimator.score(row, [2], graph=pd.DataFrame({"source": [], "target": []})) in (0, 1)


def read_batch(nodes, edges, schema, **options):
    Path("n.csv").write_text(nodes)
    Path("e.csv").write_text(edges)
    return loading.read_dataset(
        DataSource(nodes="n.csv", edges=("e.csv",), **options), schema=schema
    )


@pytest.mark.parametrize(
    "edges",
    ["source,target,weight,time\n" + "1,2,1,7\n" * 4, "1 2 0\n1 2 1\n1 2 0.5\n1 2 2.5\n"],
)
def test_square_edge_list_is_not_read_as_matrix(edges, cli):
    dataset = read_batch("id,x\n1,0.5\n2,0.7\n", edges, {"x": "number"}, id="id")
    assert dataset.graphs["topology"].toarray().tolist() == [[0, 4], [4, 0]]


def test_one_row_without_header(cli):
    dataset = read_batch("ann,Oslo\n", "", {"1": "category"}, id="0", label="2")
    assert dataset.ids.tolist() == ["ann"]
    assert dataset.categories["1"].tolist() == ["Oslo"]


def test_saved_classes_disambiguate_label_with_comma(cli):
    Path("n.csv").write_text('id,x,label\nann,1,"a, b"\n')
    source = DataSource(nodes="n.csv", label="label", task="multi-label")
    dataset = loading.read_dataset(source, schema={"x": "number"}, classes=["a, b", "c"])
    assert dataset.classes == ["a, b"]


def test_one_row_of_arrays(cli):
    np.savez("g.npz", x=X[:1], y=[[1, 0, 1]], edge_index=np.empty((2, 0)), test_mask=[True])
    dataset = loading.read_dataset(DataSource("g.npz", "multi-label"), schema={})
    assert dataset.labels.tolist() == [[1, 0, 1]]
