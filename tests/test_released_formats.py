"""The files of earlier releases load completely, and give the same probabilities."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from samples import N, build_node_table, write_tables
from torch.utils._pytree import tree_leaves_with_path

from amgcn import AMGCNClassifier
from amgcn.methods import METHODS, user_code
from amgcn.runtime.diagnostics import collect_messages
from amgcn.studies.records import RecordStore

FORMAT_1 = Path(__file__).with_name("stored") / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")
FORMAT_2_MODELS = json.loads((FORMAT_2 / "models.json").read_text())
CUSTOM_MODEL_OPTIONS = "--model", "own_model.py:Damped"
TABLE_OPTIONS = "--nodes", "nodes.csv", "--edges", "edges.csv"


@pytest.fixture
def format_2_files(cli):
    """Copy the files of format 2 into the working directory."""
    shutil.copytree(FORMAT_2, ".", dirs_exist_ok=True)


def assert_stored_predictions(cli, model_path, *options):
    result = cli("predict", model_path, *options, "--out", "scored")
    assert result.status == 0, result.err
    assert "has changed" not in result.err
    actual = pd.read_csv("scored/predictions.csv", keep_default_na=False)
    expected = pd.read_csv(model_path.with_suffix(".expected.csv"), keep_default_na=False)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-4)


def copy_search(path):
    """Copy the trials file at `path` into the directory `search`, and return its trials."""
    Path("search").mkdir()
    shutil.copy(path, "search/trials.json")
    return json.loads(Path(path).read_text())["trials"]


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*.pt")), ids=lambda path: path.stem)
def test_format_1_model_reproduces_its_predictions(path, cli):
    nodes = build_node_table().assign(colour=np.resize(["red", "blue", "7"], N))
    assert_stored_predictions(cli, path, *write_tables(nodes))


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_model_reproduces_its_predictions(name, format_2_files, cli):
    assert_stored_predictions(cli, Path(f"{name}.pt"), *FORMAT_2_MODELS[name].split())


def test_every_method_has_a_format_2_model():
    assert set(METHODS) <= set(FORMAT_2_MODELS)


def test_release_1_search_resumes_with_its_stored_settings(cli):
    trials = copy_search(FORMAT_1 / "trials-gcn.json")
    options = "tune", *write_tables(), "--model", "gcn", "--set", "epochs=4", "--json"
    assert cli(*options, "--trials", 3, "--out", "search").json["trials"] == trials
    (run,) = cli("--config", "search/best.ini", "--json").json["runs"]
    assert run["validation_macro_f1"] == max(trial["score"] for trial in trials)
    resumed = cli(*options, "--trials", 4, "--out", "search")
    assert resumed.json["trials"][:3] == trials
    assert "uses its stored values" in resumed.err


@pytest.mark.parametrize("suffix", ["", "-python-3.15"])
@pytest.mark.parametrize("name", ["amgcn", "own-class"])
def test_release_2_search_resumes(name, suffix, format_2_files, cli):
    trials = copy_search(f"trials-{name}{suffix}.json")
    model_options = CUSTOM_MODEL_OPTIONS if name == "own-class" else ()
    command = "tune", *TABLE_OPTIONS, *model_options, "--out", "search", "--json"
    for trial_count in 4, 5:  # the second call reads the upgraded file
        resumed_trials = cli(*command, "--trials", trial_count).json["trials"]
        assert resumed_trials[:3] == trials
        assert len(resumed_trials) == trial_count


@pytest.mark.parametrize("suffix", ["", "-python-3.15"])
def test_change_of_a_custom_class_since_release_2_is_detected(suffix, format_2_files, cli):
    path = Path("own_model.py")
    path.write_text(path.read_text().replace("Dropout(damping)", "Dropout(damping / 2)"))
    options = *TABLE_OPTIONS, *CUSTOM_MODEL_OPTIONS
    assert "code has changed" in cli("predict", f"own-class{suffix}.pt", *options).err
    copy_search(f"trials-own-class{suffix}.json")
    assert "other code" in cli("tune", *options, "--out", "search").error


def test_search_from_an_edited_clone_resumes_only_while_the_clone_is_edited(
    format_2_files, cli, monkeypatch
):
    copy_search("trials-amgcn.json")
    path = Path("search/trials.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"edits": "0123456789ab"}))
    command = "tune", *TABLE_OPTIONS, "--trials", 4, "--out", "search"
    assert "other code" in cli(*command).error
    monkeypatch.setitem(user_code.SHIPPED_DIGESTS, "amgcn.models", "another digest")
    assert cli(*command).status == 0


def test_format_2_records_are_read(format_2_files, cli):
    expected = Path("reproduce/case-studies.csv").read_text().splitlines()
    options = "--render-only", "--set", "epochs=5", "-d", "case2", "--out", "reproduce"
    assert cli("reproduce", "case-studies", *options, "--models", "amgcn", "gcn").status == 0
    assert Path("reproduce/case-studies.csv").read_text().splitlines() == expected
    with collect_messages() as messages:
        records = RecordStore(Path("compare"))
    assert len(list(records)) == 4
    assert not messages


@pytest.mark.parametrize("name", ["amgcn", "amgcn-plus", "auto", "boosting"])
def test_saving_a_format_2_model_removes_its_per_node_values(name, format_2_files, cli):
    AMGCNClassifier.load(f"{name}.pt").save("rewritten")
    stored = torch.load("rewritten/model.pt", weights_only=True)
    keys = {getattr(path[-1], "key", None) for path, _ in tree_leaves_with_path(stored)}
    assert stored["format"] == 3
    assert keys.isdisjoint({"sketch", "known", "unseen"})
    assert "degrees" not in stored["schema"]
    assert ("targets" in keys) == (name == "auto")

    assert cli("predict", "rewritten", *TABLE_OPTIONS, "--out", "scored").status == 0
    expected = pd.read_csv(f"{name}.expected.csv")
    actual = pd.read_csv("scored/predictions.csv")[expected.columns]
    assert actual.split.equals(expected.split)
    if name == "auto":  # its predictions of training nodes used the removed out-of-fold scores
        is_test = expected.split == "test"
        pd.testing.assert_frame_equal(actual[is_test], expected[is_test], atol=0.02)
    else:
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
