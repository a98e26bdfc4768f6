"""Parsing of node, edge and label tables in many CSV dialects, and their join by id."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import CLASS_NAMES, IDS, PAIRS, N, X, Y, write_tables
from tabular import ADJACENCY, EDGES, NODES, assert_equals_sample, format_csv, load_tables

from amgcn import InputError
from amgcn.data.loading import load_dataset
from amgcn.settings.source import DataSource

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working directory


CSV_WRITERS = {
    "clean": format_csv,
    **{f"separator {sep!r}": lambda frame, sep=sep: format_csv(frame, sep=sep) for sep in "\t;| "},
    "decimal commas": lambda frame: format_csv(frame, sep=";", decimal=","),
    "aligned": lambda frame: frame.to_string(index=False),
    "spaces around cells": lambda frame: format_csv(frame).replace(",", " , "),
    "quoted": lambda frame: format_csv(frame, quoting=1),
    "windows": lambda frame: "\ufeff" + format_csv(frame, lineterminator="\r\n"),
    "upper-case header": lambda frame: format_csv(frame.rename(columns=str.upper)),
    "fenced": lambda frame: f"```csv\n{format_csv(frame)}```\n",
    "no header": lambda frame: format_csv(frame, header=False),
    "commented header": lambda frame: "# " + format_csv(frame),
    "title": lambda frame: "Exported from the lab, May\n\n" + format_csv(frame),
    "padded title": lambda frame: "Export" + "," * (frame.shape[1] - 1) + "\n" + format_csv(frame),
    "empty rows": lambda frame: format_csv(frame).replace(
        "\n", "\n" + "," * (frame.shape[1] - 1) + "\n\n", 3
    ),
    "trailing separators": lambda frame: format_csv(frame).replace("\n", ",\n"),
    "pandas index": lambda frame: format_csv(frame, index=True),
    "R row names": lambda frame: format_csv(frame, index=True, index_label=False),
    "spaces before quotes": lambda frame: format_csv(frame, quoting=1).replace(",", ", "),
    "carriage returns": lambda frame: format_csv(frame, lineterminator="\r"),
    "comments among the rows": lambda frame: format_csv(frame).replace("\n", "\n# checked\n", 3),
    "columns reversed": lambda frame: format_csv(
        frame[[frame.columns[-1], *frame.columns[1:-1], frame.columns[0]]]
    ),
}


@pytest.mark.parametrize("name", CSV_WRITERS)
def test_csv_dialects_give_same_dataset(name):
    assert_equals_sample(load_tables(CSV_WRITERS[name](NODES), CSV_WRITERS[name](EDGES)))


def test_gzipped_and_shuffled_label_table():
    labels = (
        NODES[["id", "label"]].sample(frac=1, random_state=0).set_axis(["gene", "kind"], axis=1)
    )
    Path("labels.tsv.gz").write_bytes(gzip.compress(format_csv(labels, sep="\t").encode()))
    assert_equals_sample(
        load_tables(NODES.rename(columns={"label": "kind"}), labels="labels.tsv.gz")
    )


@pytest.mark.parametrize("header", [False, ["who", "what"]])
def test_unknown_headers_without_node_table(header, cli):
    Path("e.csv").write_text(format_csv(EDGES, header=header))
    Path("l.csv").write_text(format_csv(NODES[["id", "label"]], header=header))
    dataset = load_dataset(DataSource(edges=("e.csv",), labels="l.csv"))
    assert sorted(dataset.ids) == list(IDS)
    assert dataset.classes == list(CLASS_NAMES)
    assert dataset.graphs["topology"].nnz == 2 * len(PAIRS)


@pytest.mark.parametrize("long_id", ["8 bytes.", "x" * 100])
def test_ids_are_preserved_verbatim(long_id):
    ids = ["007", "7", "NA", "1e3", "#tag", "source", long_id, "名", "9007199254740993", *IDS[9:]]
    dataset = load_tables(NODES.assign(id=ids), EDGES.replace(dict(zip(IDS, ids, strict=True))))
    assert dataset.ids.tolist() == ids
    assert np.array_equal(dataset.graphs["topology"].toarray(), ADJACENCY)


def test_only_a_named_or_selected_column_is_the_weight():
    assert load_tables(edges=EDGES.assign(Weight=2.5)).graphs["topology"].max() == 2.5
    assert (
        load_tables(edges=format_csv(EDGES.assign(w=3), header=False)).graphs["topology"].max() == 3
    )
    assert_equals_sample(load_tables(edges=EDGES.assign(score=4)))
    assert load_tables(edges=EDGES.assign(score=4), weight="score").graphs["topology"].max() == 4
    assert_equals_sample(load_tables(edges=EDGES.assign(score=4), ignore=["score"]))


def test_few_edges_with_unknown_ids_are_dropped_and_logged(messages):
    dataset = load_tables(edges=format_csv(EDGES) + "n01,ghost\nn01,n02" + "0" * 40 + "\n")
    assert_equals_sample(dataset)
    assert any("2 of" in message and "ghost" in message for message in messages)


@pytest.mark.parametrize(
    ("nodes", "edges", "options", "message"),
    [
        (None, EDGES + "x", {}, "belong together"),
        (NODES.assign(id=[IDS[1], *IDS[1:]]), None, {}, "repeats 'n01'"),
        (NODES.assign(id=["", *IDS[1:]]), None, {}, "blank"),
        (NODES.assign(f1=["1,5 kg", *X[1:, 1]]), None, {}, "column f1 holds numbers, but also"),
        (NODES.assign(f1="1,234"), None, {}, "thousands or decimals"),
        (NODES.assign(f1=np.inf), None, {}, "f1 .* infinite"),
        (NODES.assign(label=["NA", *CLASS_NAMES[Y][1:]]), None, {}, "--unlabelled=NA"),
        (NODES.assign(label=["Ant", *CLASS_NAMES[Y][1:]]), None, {}, "letter case"),
        (NODES.assign(label=X[:, 0]), None, {}, "measurements"),
        (NODES.assign(label="ant"), None, {}, "1 class"),
        (NODES.assign(split="holdout"), None, {}, "holdout"),
        (NODES.rename(columns={"label": "topic"}), None, {}, "--label"),
        (None, None, {"label": "lable"}, "did you mean label"),
        (None, None, {"ignore": ["f99"]}, "f99"),
        (format_csv(NODES) + "a" + ",1" * 12, None, {}, "row 91 has"),
        (format_csv(NODES, sep=" ") + "a 1 2 cat", None, {}, "row 91 has"),
        ("", None, {}, "no rows"),
        (None, "", {}, "is empty"),
        (NODES.assign(id=range(1, N + 1)), pd.DataFrame(PAIRS, columns=["a", "b"]), {}, "from 0"),
        (NODES.assign(id=range(N)), pd.DataFrame(PAIRS + 1, columns=["a", "b"]), {}, "from 0"),
        (NODES.assign(label=["ａnt.", *CLASS_NAMES[Y][1:]]), None, {}, "Unicode form"),
        (format_csv(NODES) + "Total" + ",1" * 8 + ",", None, {}, "totals"),
        (None, EDGES.assign(weight=-1), {}, "weight"),
    ],
)
def test_invalid_table_error_names_cause(nodes, edges, options, message):
    with pytest.raises(InputError, match=message):
        load_tables(nodes, edges, **options)


def test_unlabelled_placeholders():
    def read_classes(labels, **options):
        return load_tables(NODES.assign(label=np.resize(labels, N)), **options).classes

    assert read_classes(["0", "1.0", "1", "", "-1"]) == ["0", "1"]
    assert read_classes(["-1", "+1", ""]) == ["-1", "+1"]
    assert read_classes(["-1", "0", "1"], unlabelled="0") == ["-1", "1"]
    assert read_classes(["EU", "NA"], unlabelled="") == ["EU", "NA"]


def test_labels_per_class_samples_within_split_column():
    nodes = NODES.assign(Split=["Train"] * 30 + ["val"] * 20 + [""] * 10 + ["TEST"] * 30)
    dataset = load_tables(nodes)
    assert_equals_sample(dataset)
    assert dataset.splits[0].validation.tolist() == list(range(30, 50))
    (split,) = load_tables(nodes, labels_per_class=4).splits
    assert len(split.train) == 12
    assert split.train.max() < 30
    assert split.test.tolist() == list(range(60, N))


def test_class_smaller_than_labels_per_class(messages):
    dataset = load_tables(NODES.assign(label=["rare"] * 9 + ["usual"] * 81), labels_per_class=20)
    parts = dataset.splits[0].get_parts().values()
    assert sorted(np.concatenate(list(parts))) == list(range(N))
    assert all((nodes < 9).any() for nodes in parts)
    assert any("rare" in message for message in messages)


SPECIAL_CELLS = {
    "line break": "first line\nsecond, and last",
    "hash sign": "# 1 in sales",
    "quotes": 'a 5" disk',
    "larger than a block": "long " * 100_000,
}


@pytest.mark.parametrize("name", SPECIAL_CELLS)
@pytest.mark.parametrize("sep", ",\t")
def test_cells_with_special_content(name, sep, monkeypatch):
    monkeypatch.setattr("amgcn.data.readers.tables.delimited.BLOCK_BYTES", 2**16)
    nodes = NODES.copy()
    row_step = N if len(SPECIAL_CELLS[name]) > 99 else 1  # a long cell occurs only once
    nodes.insert(
        0, "a\nremark", np.where(np.arange(N) % row_step, "", np.array(SPECIAL_CELLS[name], object))
    )
    assert_equals_sample(load_tables(format_csv(nodes, sep=sep), ignore=["a\nremark"]))


@pytest.mark.parametrize("column", [0, 4, 10])
@pytest.mark.parametrize("is_closed", [True, False])
def test_unescaped_quotes_are_rejected(column, is_closed):
    nodes = NODES.copy()
    nodes.insert(
        column, "size", ["x"] * 70 + ["<3"] + ["x"] * 5 + ["4>" if is_closed else "x"] * 14
    )
    with pytest.raises(InputError, match="quote"):
        load_tables(format_csv(nodes).replace("<", '"').replace(">", '"', 1), id="id")


def test_sep_and_header_override_detection(messages):
    edges = format_csv(EDGES, sep=":", header=[1, 2])
    assert_equals_sample(load_tables(edges=edges, sep=["edges::"], header=["edges:yes"]))
    edges_with_unknown_ids = "ghost,spirit\n" + format_csv(EDGES, header=False)
    load_tables(edges=edges_with_unknown_ids)
    assert any("'ghost', 'spirit' as the header" in message for message in messages)
    messages.clear()
    load_tables(edges=edges_with_unknown_ids, header=["edges:no"])
    assert any("were dropped" in message for message in messages)


def test_column_roles_and_kinds_are_logged(cli):
    nodes = NODES.assign(
        day="2024-05-01", kind=np.resize(["a", "b"], N), code=np.char.add(IDS[::-1], "x")
    )
    stderr = cli(*write_tables(nodes, EDGES.assign(w=2)), "--set", "epochs=1").err
    for expected in (
        "id from column id",
        "number: 8",
        "date: 1",
        "category: 1",
        "unused: 1 ('code')",
    ):
        assert expected in stderr
    assert "from column source to column target, weight from column w" in stderr


def test_each_table_combination_trains(cli):
    node_options = write_tables()[:2]
    edge_options = write_tables()[2:]
    Path("labels.csv").write_text(format_csv(NODES[["id", "label"]]))
    Path("common.csv").write_text(format_csv(EDGES[::2]))
    for options, channel_count in (
        (node_options, 3),
        ([*edge_options, "--labels", "labels.csv"], 3),
        ([*node_options, *edge_options, "--edges", "common.csv"], 4),
    ):
        (run,) = cli(*options, "--json").json["runs"]
        assert run["accuracy"] > 0.85
        assert len(run["attention"]) == channel_count
        assert run["majority"]["accuracy"] == pytest.approx(1 / 3)
