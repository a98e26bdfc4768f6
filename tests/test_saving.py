"""The files that `--out` writes, and loading them with `predict`."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from samples import CLASS_NAMES, IDS, N, Y, build_edge_table, build_node_table, write_tables
from torch.utils._pytree import tree_map_only

from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.trained_model import TrainedModel

NODES = build_node_table().assign(colour=np.resize(["red", "blue", "7"], N))


def read_predictions(output_directory):
    return pd.read_csv(
        f"{output_directory}/predictions.csv",
        dtype={"node": str, "prediction": str},
        keep_default_na=False,
    )


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.fixture
def run_document(cli):
    """Train a model into the directory `run`, and return the printed JSON document."""
    options = "--categorical", "colour", "--set", "epochs=20", "--out", "run", "--json"
    return cli(*write_tables(NODES), *options).json


def test_output_files(run_document):
    assert json.loads(Path("run/run.json").read_text()) == run_document
    assert torch.load("run/model.pt", weights_only=True)["format"] == 3
    assert np.load("run/embeddings.npy").shape == (N, run_document["settings"]["nhid2"])
    assert Path("run/report.png").read_bytes().startswith(b"\x89PNG")

    predictions = read_predictions("run")
    attention_columns = ["attention_topology", "attention_feature", "attention_common"]
    assert list(predictions) == [
        *("node", "prediction", "confidence", "split"),
        *attention_columns,
        "label",
        *(f"probability_{name}" for name in CLASS_NAMES),
    ]
    assert predictions.node.tolist() == IDS.tolist()
    is_correct = predictions.prediction == CLASS_NAMES[Y]
    assert is_correct[predictions.split == "test"].mean() == run_document["accuracy"]
    np.testing.assert_allclose(predictions[attention_columns].sum(axis=1), 1, atol=1e-5)


def test_model_file_has_the_keys_of_format_3(run_document):
    """A change of these keys needs a new format number and a migration."""
    stored = torch.load("run/model.pt", weights_only=True)
    expected_keys = [
        (
            stored,
            "kind format settings preparation members classes graphs graph_digest source split "
            "named_nodes edits class_values schema task types period",
        ),
        (
            stored["preparation"],
            "mode columns fill shift scale categories row_norm by_adjacency kinds bends flagged "
            "words unitless degrees count_columns offsets constant_columns weight_units "
            "indicator_scale count_norm expression text_norm item_blocks derived_column_count",
        ),
        (stored["members"][0], "seed task weights test_rows"),
        (stored["members"][0]["task"], "classes scale shift class_weights positive thresholds"),
        (
            stored["schema"],
            "ids feature_sketch degree_sketch weights usable checksum groups row_set_digest "
            "row_order",
        ),
        (stored["schema"]["feature_sketch"], "node_count mean deviation sums"),
    ]
    for mapping, keys in expected_keys:
        assert set(mapping) == set(keys.split())


def test_load_and_save_preserve_the_model_file(run_document):
    TrainedModel.load(Path("run/model.pt")).save(Path("copy.pt"))
    actual, expected = (torch.load(path, weights_only=True) for path in ("copy.pt", "run/model.pt"))
    np.testing.assert_equal(
        *(tree_map_only(torch.Tensor, torch.Tensor.numpy, stored) for stored in (actual, expected))
    )


def test_predict_reproduces_the_run_with_columns_matched_by_name(run_document, cli):
    reordered = NODES[NODES.columns[::-1]].assign(extra="3 or 4").rename(columns=str.upper)
    options_by_directory = {"original": [], "reordered": write_tables(reordered, prefix="new_")}
    for output_directory, options in options_by_directory.items():
        assert cli("predict", "run", *options, "--out", output_directory).status == 0
        for name in "predictions.csv", "embeddings.npy":
            assert Path(output_directory, name).read_bytes() == Path("run", name).read_bytes()
    assert cli("predict", "run", "--json").json["accuracy"] == run_document["accuracy"]


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus"])
@pytest.mark.parametrize("has_features", [True, False])
def test_predict_accepts_new_nodes_and_edges_in_another_order(model, has_features, cli):
    nodes = NODES if has_features else NODES[["id", "label"]]
    edges = build_edge_table()
    training_options = write_tables(nodes[:75], edges[edges.target.isin(IDS[:75])])
    assert cli(*training_options, "--model", model, "--out", "run").status == 0

    prediction_options = write_tables(nodes[::-1].drop(columns="label"), prefix="new_")
    assert cli("predict", "run", *prediction_options, "--out", "scored").status == 0
    predictions = read_predictions("scored")[::-1]
    assert (predictions.prediction == CLASS_NAMES[Y])[75:].mean() > 0.85
    assert predictions.split.tolist() == [*read_predictions("run").split, *[""] * 15]


@pytest.mark.parametrize("column", ["f3", "colour"])
def test_error_names_a_missing_column(column, run_document, cli):
    options = write_tables(NODES.drop(columns=column), prefix="new_")
    assert column in cli("predict", "run", *options, "--out", "scored").error
    assert not Path("scored").exists()


def test_invalid_model_files_are_rejected(run_document, cli):
    contents = Path("run/model.pt").read_bytes()
    middle = len(contents) // 2
    Path("truncated.pt").write_bytes(contents[:middle])
    Path("corrupt.pt").write_bytes(contents[:middle] + bytes(200) + contents[middle + 200 :])
    torch.save({"weight": torch.ones(2)}, "state_dict.pt")
    torch.save(torch.nn.Linear(2, 2), "module.pt")
    torch.save(torch.load("run/model.pt", weights_only=True) | {"format": 99}, "newer.pt")
    for stem in "truncated", "corrupt", "state_dict", "module", "newer", "missing":
        assert f"{stem}.pt" in cli("predict", f"{stem}.pt").error


def test_existing_output_directory_is_not_modified(run_document, cli):
    expected = read_files("run")
    for command in ["--seed", 1], ["predict", "run"], ["tune"], ["reproduce", "case-studies"]:
        assert "already exists" in cli(*command, "--out", "run").error
    assert read_files("run") == expected


@pytest.mark.parametrize(
    ("exception", "expected_status", "expected_message"),
    [
        (OSError(errno.ENOSPC, "No space left"), 2, "run: No space left"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_failure_while_saving_leaves_no_files(
    exception, expected_status, expected_message, cli, monkeypatch
):
    def raise_exception(*_):
        raise exception

    monkeypatch.setattr(NodeResults, "write_csv", raise_exception)
    result = cli("--set", "epochs=1", "--out", "run")
    assert result.status == expected_status
    assert expected_message in result.err
    assert os.listdir() == []


def test_ids_and_labels_are_not_interpreted_as_formulas(cli):
    ids = ["=1+1", "-3", "@cmd", "+a", 'a,"b"', *IDS[5:]]
    nodes = NODES.assign(id=ids, label=np.array(["=A1", r"$\bad{$", "_名"])[Y])
    edges = build_edge_table().replace(dict(zip(IDS, ids, strict=True)))
    assert cli(*write_tables(nodes, edges), "--out", "run").status == 0
    predictions = read_predictions("run")
    assert predictions.node[:5].tolist() == ["'=1+1", "-3", "'@cmd", "'+a", 'a,"b"']
    assert set(predictions.prediction) == {"'=A1", r"$\bad{$", "_名"}
    assert json.loads(Path("run/nodes.json").read_text()) == ids
