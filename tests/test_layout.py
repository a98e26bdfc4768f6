"""The authors' file layout and ini files: equivalent variants, edge cases and invalid input."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import CLASS_NAMES, TEST, N, write_layout

from amgcn.configuration.resolution import resolve_settings
from amgcn.data.readers import authors
from amgcn.runtime.files import CONFIG_DIRECTORY
from amgcn.training.loading import load_training_data

pytestmark = pytest.mark.usefixtures("no_report")

DATA_FILES = "feature", "label", "edge", "knn", "train", "test"


# An edit maps a file's text to new text, or to None to omit the file; see `write_layout`.
def map_lines(transform):
    return lambda text: "".join(f"{transform(line)}\n" for line in text.splitlines())


def map_labels(transform):
    return lambda text: "".join(
        f"{transform(node, label)}\n" for node, label in enumerate(text.split())
    )


def replace_text(old, new):
    return lambda text: text.replace(old, new)


def edit_data_files(edit):
    return dict.fromkeys(DATA_FILES, edit)


def add_reverse_edges(text):
    return text + map_lines(lambda line: " ".join(line.split()[::-1]))(text)


def format_as_floats(line):
    return " ".join(f"{float(value):e}" for value in line.split())


def format_one_hot(node, label):
    return " ".join("1" if name == label else "0" for name in "012")


EQUIVALENT_EDITS = {
    "windows": dict.fromkeys(
        [*DATA_FILES, "ini"], lambda text: "\ufeff" + text.replace("\n", "\r\n")
    ),
    **{
        f"separator {separator!r}": edit_data_files(replace_text(" ", separator))
        for separator in ("\t", ",", ";", ", ", "   ")
    },
    "blank lines": edit_data_files(lambda text: "\n" + text.replace("\n", "\n\n", 2) + " \n\n"),
    "comments": edit_data_files(lambda text: "# made by the lab\n" + text),
    "headers": {
        "edge": lambda text: "Edge list\nfrom to\n" + text,
        "feature": lambda text: "a b c d e f g h\n" + text,
        "label": lambda text: "label\n" + text,
        "train": lambda text: "node\n" + text,
    },
    "both directions": {"edge": add_reverse_edges},
    "float ids": {"edge": map_lines(format_as_floats)},
    "training nodes in the test set": {"test": lambda text: "0\n1\n" + text},
    "labels from 1 as floats": {"label": map_labels(lambda node, label: int(label) + 1.0)},
    "class names": {"label": map_labels(lambda node, label: f"the {CLASS_NAMES[int(label)]}")},
    "one-hot labels": {"label": map_labels(format_one_hot)},
    "unused nodes unlabelled": {
        "label": map_labels(lambda node, label: -1 if 20 < node < 30 else label)
    },
    "unused nodes blank": {
        "label": map_labels(lambda node, label: "" if 20 < node < 30 else label)
    },
    "ini syntax variants": {
        "ini": lambda text: text.replace("lr = 0.01", "  LR: 1e-2 # tuned").replace(
            "Model_Setup", "model_setup"
        )
    },
}
# Each value is the word that the error must contain, and the edits.
INVALID_EDITS = {
    "node out of range": ("g.edge", {"edge": lambda text: text + f"0 {N}\n"}),
    "negative node": ("train6.txt", {"train": lambda text: text + "-1\n"}),
    "negative weight": ("g.edge", {"edge": map_lines(lambda line: line + " -1")}),
    "no training nodes": ("train6.txt", {"train": lambda text: ""}),
    "nan": ("g.feature", {"feature": lambda text: "nan" + text[text.index(" ") :]}),
    "text in the first row": ("g.edge", {"edge": lambda text: "0 x1\n" + text}),
    "ragged": ("row 1", {"feature": lambda text: text[text.index(" ") + 1 :]}),
    "too few labels": ("g.label", {"label": lambda text: text[2:]}),
    "several labels": ("task", {"label": map_lines(lambda line: line + " 2")}),
    "partly labelled test set": (
        "test6.txt",
        {"label": map_labels(lambda node, label: -1 if node == 50 else label)},
    ),
    "missing file": ("g.label", {"label": lambda text: None}),
    "no stored file for k": ("knn=paper", {"ini": replace_text("k = 2", "k = 3")}),
    "incorrect node count": ("n", {"ini": replace_text(f"n = {N}", "n = 5")}),
    "misspelt key": ("dropuot", {"ini": replace_text("dropout", "dropuot")}),
    "value out of range": ("dropout", {"ini": replace_text("dropout = 0.5", "dropout = 1")}),
    "fractional epochs": ("epochs", {"ini": replace_text("epochs = 4", "epochs = 4.5")}),
    "duplicate key": ("lr", {"ini": lambda text: text + "lr = 1\n"}),
    "divergence": ("lr", {"ini": replace_text("lr = 0.01", "lr = 1e12")}),
    "out of memory": ("nhid1", {"ini": replace_text("nhid1 = 12", "nhid1 = 4000000000")}),
}


def run_training(cli, directory, *options, **edits):
    return cli("--config", write_layout(directory, **edits), *options, "--json")


@pytest.mark.parametrize("name", EQUIVALENT_EDITS)
def test_equivalent_files_give_same_history(name, cli):
    options = "--select", "last"  # validation nodes would be drawn from the labelled nodes
    edited = run_training(cli, "edited", *options, **EQUIVALENT_EDITS[name])
    assert edited.history == run_training(cli, "clean", *options).history


@pytest.mark.parametrize("name", INVALID_EDITS)
def test_invalid_input_error_names_file_or_key(name, cli):
    expected_word, edits = INVALID_EDITS[name]
    assert re.search(rf"\b{expected_word}\b", run_training(cli, "g", **edits).error)


@pytest.mark.parametrize(
    "edits",
    [
        {"edge": lambda text: ""},
        {"edge": lambda text: "0 1\n"},
        {"edge": map_lines(lambda line: line + " 0.25"), "knn": lambda text: text + text},
        {"feature": lambda text: "0 0 0 0 0 0 0 0" + text[text.index("\n") :]},
        {"train": lambda text: "0\n1\n"},
    ],
)
def test_edge_case_input_trains_and_changes_loss(edits, cli):
    loss = run_training(cli, "edited", **edits).history[-1]["loss"]
    assert np.isfinite(loss)
    assert loss != run_training(cli, "clean").history[-1]["loss"]


def test_train_test_overlap_is_logged(cli):
    assert (
        "2 train node(s) are left out"
        in run_training(cli, "g", test=lambda text: "0\n1\n" + text).err
    )


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus", "gcn"])
@pytest.mark.parametrize("select", ["last", "validation"])
def test_test_labels_do_not_affect_training(model, select, cli):
    edits = {
        "clean": str,
        "shuffled": map_labels(
            lambda node, label: (int(label) + node % 2) % 3 if node in TEST else label
        ),
        "withheld": map_labels(lambda node, label: -1 if node in TEST else label),
    }
    results = []
    for name, edit in edits.items():
        options = "--model", model, "--select", select, "--set", "epochs=40", "--out", f"{name}/run"
        (run,) = run_training(cli, name, *options, label=edit).json["runs"]
        predictions = pd.read_csv(f"{name}/run/predictions.csv").drop(columns="label").to_csv()
        results.append(([epoch["loss"] for epoch in run["history"]], run["epoch"], predictions))
    assert results[0] == results[1] == results[2]


def test_minus_one_and_plus_one_are_two_classes(cli):
    edits = {
        "label": map_labels(lambda node, label: 1 if label == "0" else -1),
        "ini": replace_text("class_num = 3", ""),
    }
    assert run_training(cli, "g", **edits).json["data"]["classes"] == ["-1", "1"]


def test_validation_nodes_are_fixed_and_disjoint_from_every_split(tmp_path):
    ini = write_layout(tmp_path)
    (tmp_path / "train9.txt").write_text("\n".join(map(str, range(27))))

    def load_validation_nodes(**overrides):
        settings, source = resolve_settings(ini, {"select": "validation", **overrides})
        return load_training_data(source, settings).splits[0].validation.tolist()

    expected = list(range(27, 45))
    assert load_validation_nodes() == expected
    assert load_validation_nodes(seed=5, train_path=str(tmp_path / "train9.txt")) == expected
    (tmp_path / "val.txt").write_text("30\n31\n")
    assert load_validation_nodes() == [30, 31]


def test_citeseer_validation_nodes(require_dataset):
    require_dataset("citeseer")
    validation_sets = []
    for labels_per_class in (20, 60):
        settings, source = resolve_settings(
            None,
            {"dataset": "citeseer", "labels_per_class": labels_per_class, "select": "validation"},
        )
        dataset = load_training_data(source, settings)
        validation_sets.append(set(dataset.splits[0].validation))
    assert validation_sets[0] == validation_sets[1]
    assert len(validation_sets[0]) == 500
    assert len(dataset.excluded_nodes) == 15
    assert not validation_sets[0] & {
        *dataset.excluded_nodes,
        *dataset.splits[0].train,
        *dataset.splits[0].test,
    }


def test_feature_cache_is_used_until_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(authors, "MIN_CACHED_BYTES", 0)
    monkeypatch.setenv("AMGCN_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "x.feature"
    for text in "1 2\n3 4\n", "1 2\n3 5\n":
        path.write_text(text)
        assert np.array_equal(authors.read_features(path), np.loadtxt(path))
    with monkeypatch.context() as patch:
        patch.delattr(np, "loadtxt")
        assert authors.read_features(path)[1, 1] == 5
    for entry in (tmp_path / "cache").rglob("*.npy"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert authors.read_features(path)[1, 1] == 5


def test_directory_and_zip_require_no_ini_knn_or_split(cli):
    omitted_files = dict.fromkeys(["ini", "knn", "train", "test"], lambda text: None)
    write_layout("g", **omitted_files)
    shutil.make_archive("packed", "zip", base_dir="g")
    from_directory = cli("-d", "g", "-l", 5, "--json")
    from_zip = cli("-d", "packed.zip", "-l", 5, "--json")
    assert from_directory.history == from_zip.history
    assert from_directory.json["runs"][0]["nodes"] == {"train": 15, "validation": 18, "test": 57}


def test_paths_resolve_against_ini_then_working_directory(cli):
    expected = run_training(cli, ".").history
    Path("other").mkdir()
    assert cli("--config", shutil.copy("g.ini", "other"), "--json").history == expected


def test_user_ini_is_resolved_by_dataset_and_label_rate(cli):
    Path("config").mkdir()
    expected = run_training(cli, ".").history
    shutil.move("g.ini", "config/6mine.ini")
    assert cli("-d", "mine", "-l", 6, "--json").history == expected


def test_ini_label_rate_applies_to_overridden_dataset():
    _, source = resolve_settings(CONFIG_DIRECTORY / "40acm.ini", {"dataset": "uai"})
    assert source.train_path.endswith("train40.txt")


def test_shipped_ini_files_resolve():
    assert len(list(CONFIG_DIRECTORY.glob("[246]0*.ini"))) == 18
    for ini in CONFIG_DIRECTORY.glob("[246]0*.ini"):
        settings, source = resolve_settings(ini)
        assert (settings.select, settings.knn, settings.features) == ("auto", "stored", "raw")
        assert source.train_path.endswith(f"train{ini.name[:2]}.txt")
    for ini in CONFIG_DIRECTORY.glob("*/*.ini"):
        if ini.stem == "link-prediction":  # It holds only the model's differences from the task's.
            overrides = {"model": ini.parent.name, "task": ini.stem}
            assert resolve_settings(ini, overrides)[0] == resolve_settings(None, overrides)[0]
        else:
            assert resolve_settings(ini)[0].model == ini.parent.name
