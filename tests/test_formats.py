"""Readers of Parquet, Excel, JSON, Matrix Market, pipes, OGB, MATLAB and PyG datasets."""

import json
import os
import shutil
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from samples import CLASS_NAMES, IDS, PAIRS, N, X, Y, write_layout
from tabular import (
    ADJACENCY,
    EDGES,
    NODES,
    assert_equals_sample,
    format_csv,
    load_source,
    load_tables,
)

from amgcn import InputError
from amgcn.runtime import memory

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working directory

LABELS = NODES[["id", "label"]]


@pytest.mark.parametrize(
    "nodes",
    [
        NODES,
        NODES.set_index("id"),
        NODES.set_index(IDS).drop(columns="id").astype({"label": "category"}),
        LABELS.assign(x=list(X)),
    ],
    ids=["plain", "index", "unnamed index", "arrays"],
)
def test_parquet(nodes):
    nodes.to_parquet("n.parquet")
    EDGES.astype("category").to_parquet("e.parquet")
    assert_equals_sample(load_source(nodes="n.parquet", edges=["e.parquet"]))


def test_excel_workbook_with_one_sheet_per_table(monkeypatch):
    with pd.ExcelWriter("g.xlsx") as workbook:
        EDGES.to_excel(workbook, sheet_name="Edges", index=False)
        NODES.to_excel(workbook, sheet_name="Nodes", index=False, startrow=2, startcol=1)
    assert_equals_sample(load_source(nodes="g.xlsx", edges=["g.xlsx"]))
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"\[excel\]"):
        load_source(nodes="g.xlsx")


@pytest.mark.parametrize("format_row", [",".join, " ".join, lambda row: f"[{', '.join(row)}]"])
def test_feature_vector_in_one_cell(format_row):
    cells = [format_row(list(map(str, row))) for row in X]
    assert_equals_sample(load_tables(format_csv(LABELS.assign(x=cells), sep="\t")))


def test_json_index_lists_and_objects():
    indicators = X > 0.9
    indices_by_id = {
        node_id: np.flatnonzero(row).tolist() for node_id, row in zip(IDS, indicators, strict=True)
    }
    Path("labels.csv").write_text(format_csv(LABELS))
    assert np.array_equal(
        load_tables(json.dumps(indices_by_id), labels="labels.csv").features, indicators
    )
    assert np.array_equal(
        load_tables(LABELS.assign(x=list(indices_by_id.values()))).features, indicators
    )
    for is_json_lines in True, False:
        assert_equals_sample(load_tables(NODES.to_json(orient="records", lines=is_json_lines)))


@pytest.mark.parametrize("ids", [IDS, np.arange(N), np.arange(N) + 1])
def test_matrix_market(ids):
    scipy.io.mmwrite("g.mtx", sp.coo_array(ADJACENCY), symmetry="symmetric")
    Path("n.csv").write_text(format_csv(NODES.assign(id=ids)))
    assert_equals_sample(load_source(nodes="n.csv", edges=["g.mtx"]), ids)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_named_pipe():
    os.mkfifo("pipe")
    Path("e.csv").write_text(format_csv(EDGES))
    threading.Thread(target=Path("pipe").write_text, args=[format_csv(NODES)], daemon=True).start()
    assert_equals_sample(load_source(nodes="pipe", edges=["e.csv"]))


def test_ogb_files():
    files = {"raw/node-feat": X, "raw/node-label": Y, "raw/edge": PAIRS}
    for index, part in enumerate(["train", "valid", "test"]):
        files[f"split/time/{part}"] = np.arange(30) + 30 * index
    for name, table in files.items():
        Path("g", name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(table).to_csv(f"g/{name}.csv.gz", header=False, index=False)
    from_tables = load_source(
        nodes="g/raw/node-feat.csv.gz",
        labels="g/raw/node-label.csv.gz",
        edges=["g/raw/edge.csv.gz"],
    )
    from_directory = load_source(dataset="g")
    for dataset in from_tables, from_directory:
        dataset.classes = list(CLASS_NAMES)
        assert_equals_sample(dataset, range(N))
    assert from_directory.splits[0].validation.tolist() == list(range(30, 60))


def test_mat_file_with_custom_keys():
    node_names = np.array(list(IDS), dtype=object)
    arrays = {"fea": X, "W": sp.csr_array(ADJACENCY), "kind": Y + 1, "node_names": node_names}
    scipy.io.savemat("g.mat", arrays | {"class_names": ["ant", "bee ", "cat"], "test_idx": [60, N]})
    with pytest.raises(InputError, match=r"--array features=KEY.*'fea', 'W', 'kind'"):
        load_source(dataset="g.mat")
    with pytest.raises(InputError, match="--array graph=KEY"):
        load_source(dataset="g.mat", array=["features=fea", "labels=kind"])
    dataset = load_source(dataset="g.mat", array=["features=fea", "graph=W", "labels=kind"])
    assert_equals_sample(dataset)
    assert dataset.splits[0].test.tolist() == [59, N - 1]


def test_npz_split_as_node_indices():
    parts = {"idx_train": np.arange(20), "valid_idx": np.arange(20, 30), "test_idx": [40, 41]}
    np.savez("g.npz", x=X, y=Y, edge_index=PAIRS.T, **parts)
    assert list(map(len, load_source(dataset="g.npz").splits[0].get_parts().values())) == [
        20,
        10,
        2,
    ]


def test_pyg_dataset_by_name(require_dataset, cli):
    shutil.unpack_archive(require_dataset("planetoid-cora-raw.zip"), "datasets")
    result = cli(
        "-d", "pyg:Planetoid/Cora", "--data-dir", "datasets", "--set", "epochs=1", "--json"
    )
    assert result.json["runs"][0]["nodes"] == {"train": 140, "validation": 500, "test": 1000}


def test_pyg_dataset_without_files(cli):
    assert load_source(dataset="pyg:KarateClub").node_count == 34
    assert "did you mean Planetoid" in cli("-d", "pyg:Planetiod/Cora").error


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "compressed")])
def test_unsupported_zip_is_rejected(offset, value, cause, cli):
    write_layout("g")
    with zipfile.ZipFile("g.zip", "w") as archive:
        archive.write("g/g.label")
    content = bytearray(Path("g.zip").read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = value
    Path("g.zip").write_bytes(content)
    assert cause in cli("-d", "g.zip").error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PAR1\x15 cut", "truncated"),
        (b"\x80\x04N.", "pickle"),
        (b'{"a": [1', "JSON"),
        (b"%%MatrixMarket matrix\n", "Matrix Market"),
        ("id,label\né,1".encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_file_error_names_cause(content, cause, cli):
    Path("file").write_bytes(content)
    assert cause in cli("--nodes", "file").error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
def test_memory_limit_of_nested_cgroup(monkeypatch):
    Path("cgroup").write_text("0::/slurm/job/step\n")
    Path("groups/slurm/job/step").mkdir(parents=True)
    Path("groups/slurm/job/step/memory.max").write_text("max\n")
    Path("groups/slurm/job/memory.max").write_text("1000\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", Path("cgroup"))
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path("groups"))
    assert memory.get_available_memory() < 1000
    Path("groups/slurm/job/memory.max").write_text(f"{10**8}\n")
    np.save("mapped.npy", np.ones(10**7))
    available_before = memory.get_available_memory()
    mapped = np.load("mapped.npy", mmap_mode="c")
    assert mapped.all()
    assert memory.get_available_memory() > available_before - mapped.nbytes / 2
