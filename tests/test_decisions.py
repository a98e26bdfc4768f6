"""What training fixes for later use: the positive class, thresholds, formats, k and splits."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from new_data import read_probabilities
from samples import PAIRS, N, X, Y, build_node_table, write_tables
from sklearn.metrics import average_precision_score, f1_score

from amgcn import AMGCNClassifier, InputError
from amgcn.data.conversion import convert_to_dataset
from amgcn.data.dataset import Split
from amgcn.data.splits import draw_split, ensure_validation, make_folds
from amgcn.tasks.metrics import find_f1_threshold
from amgcn.utils import propagation

pytestmark = pytest.mark.usefixtures("no_report")

TRAIN_OPTIONS = "--set", "epochs=30", "--json"
CUSTOM_MODELS = """
import torch
from amgcn import SFGCN

class ExtraOutput(SFGCN):
    def forward(self, x, sadj, fadj):
        return *super().forward(x, sadj, fadj), x

class UnregisteredState(SFGCN):
    shift = torch.zeros(())
    def forward(self, x, sadj, fadj):
        if self.training:
            self.shift = self.shift + 0.05
        return super().forward(x + self.shift, sadj, fadj)

class RegisteredState(UnregisteredState):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("offset", torch.zeros(()))
    shift = property(lambda self: self.offset, lambda self, value: self.offset.copy_(value))
"""


def write_binary_table(churn_fraction, row_count=400, effect_size=0.8):
    """Write nodes.csv with the classes "churn" and "stay", and return the options that read it."""
    rng = np.random.default_rng(0)
    is_churn = rng.permutation(row_count) < churn_fraction * row_count
    nodes = pd.DataFrame(rng.normal(size=(row_count, 5)) + effect_size * is_churn[:, None])
    nodes = nodes.add_prefix("f").assign(label=np.where(is_churn, "churn", "stay"))
    nodes.to_csv("nodes.csv", index_label="id")
    return "--nodes", "nodes.csv"


def write_node_table(nodes, prefix=""):
    """Write `nodes`, and return the options that read them without edges."""
    return write_tables(nodes, prefix=prefix)[:2]


def test_all_folds_have_the_same_positive_class(cli):
    """The fraction of churn is just under 0.25 in some folds, and just over it in others."""
    runs = cli(*write_binary_table(0.2475), "--folds", 4, *TRAIN_OPTIONS).json["runs"]
    assert len({run["positive_class"] for run in runs}) == 1


@pytest.mark.parametrize(("options", "expected"), [([], "churn"), (["--positive=Stay"], "stay")])
def test_positive_class_is_printed_saved_and_scored(options, expected, cli):
    result = cli(*write_binary_table(0.1), *options, "--out", "run")
    assert f"positive class is '{expected}'" in result.out

    nodes = pd.read_csv("nodes.csv")
    batch = pd.concat([nodes[nodes.label == "churn"], nodes[nodes.label == "stay"][:10]])
    batch.assign(id=batch.id + 1000).to_csv("batch.csv", index=False)  # churn is the majority here
    document = cli("predict", "run", "--nodes", "batch.csv", "--out", "scored", "--json").json
    predictions = pd.read_csv("scored/predictions.csv")
    average_precision = average_precision_score(
        predictions.label == expected, predictions[f"probability_{expected}"]
    )
    assert document["average_precision"] == pytest.approx(average_precision, abs=1e-3)


def test_inapplicable_positive_class_or_threshold_is_rejected(cli):
    assert "'churn', 'stay'" in cli(*write_binary_table(0.1), "--positive", "left").error
    assert "2 classes" in cli(*write_tables(), "--positive", "ant").error
    assert "2 classes" in cli(*write_tables(), "--set", "threshold=0.3").error


def test_threshold_maximises_f1():
    rng = np.random.default_rng(0)
    y_true = np.arange(40) < 6
    for _ in range(10):
        probabilities = (0.3 * rng.random(40) + 0.1 * y_true).round(2)
        max_f1 = max(f1_score(y_true, probabilities >= level) for level in probabilities)
        threshold = find_f1_threshold(y_true, probabilities)
        assert f1_score(y_true, probabilities > threshold) == pytest.approx(max_f1)
    assert find_f1_threshold(np.array([True, False]), np.array([0.9, 0.05])) == 0.5


@pytest.mark.parametrize("model", ["amgcn", "boosting"])
def test_rare_class_is_predicted_with_the_saved_threshold(model, cli):
    data_options = write_binary_table(0.04, row_count=1000, effect_size=0.5)
    options = *data_options, "--model", model, "--json"
    threshold = cli(*options, "--out", "run").json["runs"][0]["thresholds"]["churn"]
    predictions = pd.read_csv("run/predictions.csv")
    is_predicted = predictions.prediction == "churn"
    assert threshold < 0.5
    assert is_predicted.equals(predictions.probability_churn > threshold)
    assert is_predicted.sum() >= 10
    assert cli("predict", "run").out == Path("run/predictions.csv").read_text()
    assert cli(*options, "--set", "threshold=0.5", "--out", "fixed").status == 0
    pd.testing.assert_frame_equal(read_probabilities("fixed"), read_probabilities("run"))


def test_estimator_applies_thresholds_in_any_class_order_and_to_multi_label_data():
    rng = np.random.default_rng(0)
    is_rare = rng.random(500) < 0.08
    features = rng.normal(size=(500, 5)) + 0.5 * is_rare[:, None]
    classifier = AMGCNClassifier("mlp", epochs=30, random_state=0)

    classifier.fit(features, np.where(is_rare, "10", "9"))  # NumPy sorts "10" before "9"
    threshold = classifier.model_.task.thresholds["10"]
    expected = classifier.predict_proba(features)[:, 0] > threshold
    assert expected.any()
    assert np.array_equal(classifier.predict(features) == "10", expected)

    classifier.fit(features, np.column_stack([features[:, 0] > 0, is_rare]).astype(int))
    assert list(classifier.model_.task.thresholds) == ["1"]
    assert classifier.predict(features)[:, 1].any()


def test_dates_are_parsed_with_the_training_format(cli):
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(110 * Y + np.arange(N), "D")
    nodes = build_node_table()[["id", "f7", "label"]].assign(day=dates.strftime("%d/%m/%Y"))
    result = cli(*write_node_table(nodes), "--model", "mlp", *TRAIN_OPTIONS, "--out", "run")
    assert result.status == 0
    is_ambiguous = dates.day <= 12
    expected = read_probabilities("run")[is_ambiguous]
    for directory, date_format in ("day_first", "%d/%m/%Y"), ("iso", "%Y-%m-%d"):
        batch = nodes.assign(day=dates.strftime(date_format))[is_ambiguous]
        options = write_node_table(batch, prefix="new_")
        assert cli("predict", "run", *options, "--out", directory).status == 0
        pd.testing.assert_frame_equal(read_probabilities(directory), expected, atol=1e-5)


def test_timestamps_keep_their_precision_in_training_and_in_a_single_row(cli):
    nodes = build_node_table()[["id", "label"]].assign(
        time=1_700_000_000 + 10 * Y + X[:, 7].round(2)
    )
    document = cli(*write_node_table(nodes), "--model", "mlp", "--json", "--out", "run").json
    assert document["accuracy"] == 1
    assert cli("predict", "run", *write_node_table(nodes[1:2]), "--out", "scored").status == 0
    expected = read_probabilities("run")[1:2]
    pd.testing.assert_frame_equal(read_probabilities("scored"), expected, atol=1e-5)


def test_small_graph_reduces_the_default_k_but_rejects_an_explicit_k(cli):
    nodes = build_node_table()[:30].assign(label=np.resize(["a", "b", "a;b"], 30))
    options = *write_node_table(nodes), "--task", "multi-label"
    assert cli(*options, *TRAIN_OPTIONS).json["settings"]["k"] == 7
    assert "k must be" in cli(*options, "--set", "k=35").error


@pytest.mark.parametrize("seed", range(5))
def test_split_keeps_its_proportions_with_unequal_groups(seed):
    group_sizes = [450, 120, *np.random.default_rng(seed).integers(1, 20, 43)]
    groups = np.arange(len(group_sizes)).repeat(group_sizes)
    dataset = convert_to_dataset(groups[:, None], np.arange(len(groups)) % 2, None, groups=groups)
    parts = draw_split(dataset, None, seed).get_parts().values()
    assert [len(part) / len(groups) for part in parts] == pytest.approx([0.6, 0.2, 0.2], abs=0.04)
    assert min(len(split.test) for split in make_folds(dataset, 3, seed)) > 0.2 * len(groups)


def test_split_keeps_its_proportions_with_many_rare_labels():
    labels = np.hstack([np.eye(3)[Y], np.eye(N // 2).repeat(2, axis=0)])
    dataset = convert_to_dataset(X, labels, None, task="multi-label")
    parts = draw_split(dataset, None, 0).get_parts().values()
    assert [len(part) for part in parts] == [54, 18, 18]


def test_validation_nodes_are_drawn_from_the_training_classes():
    dataset = convert_to_dataset(X, np.where(np.arange(N) < 60, Y, 3), PAIRS)
    split = ensure_validation(dataset, Split(np.arange(20), test=np.arange(20, 40)), 0)
    assert split.validation.tolist() == list(range(40, 60))


def test_unknown_normalization_is_rejected():
    with pytest.raises(InputError, match="one of row, symmetric, got 'rows'"):
        propagation(np.eye(2), "rows")


def test_custom_model_must_return_the_documented_outputs_and_register_its_state(cli):
    Path("custom.py").write_text(CUSTOM_MODELS)
    options = *write_tables(), *TRAIN_OPTIONS
    assert "8 outputs" in cli(*write_tables(), "--model", "custom.py:ExtraOutput").error
    assert "register_buffer" in cli(*options, "--model", "custom.py:UnregisteredState").error
    assert cli(*options, "--model", "custom.py:RegisteredState").status == 0
