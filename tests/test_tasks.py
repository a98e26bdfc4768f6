"""The three tasks: their metrics against scikit-learn's, their calibration, and every model."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from new_data import read_probabilities
from samples import CLASS_NAMES, IDS, N, X, Y, build_node_table, write_tables
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from amgcn.configuration.resolution import filter_model_keys
from amgcn.data.conversion import convert_to_dataset
from amgcn.data.dataset import Split
from amgcn.methods import METHODS
from amgcn.tasks import Classification, MultiLabel, Regression
from amgcn.tasks.metrics import compute_wilson_interval

INDICATORS = np.column_stack([Y == 0, Y != 1, X[:, 0] + X[:, 1] > 1.7])
LABELS_BY_TASK = {
    "classification": CLASS_NAMES[Y],
    "multi-label": [";".join(["any", *CLASS_NAMES[row]]) for row in INDICATORS],
    "regression": 1000 + 50 * Y + 10 * X[:, 3],
}
NON_DEFAULT_TASKS = "multi-label", "regression"
MIN_SCORES = {"multi-label": ("roc_auc", 0.6), "regression": ("r2", 0.4)}
SHORT_SETTINGS = {"samples": 300, "walks": 20, "epochs": 60, "effort": "fast"}


def write_task_tables(task, labels=None):
    """Write the sample graph with the labels of `task`, and return the options that read it."""
    labels = LABELS_BY_TASK[task] if labels is None else labels
    return *write_tables(build_node_table().assign(label=labels)), "--task", task


def compute_calibrated_estimates(task, scores, labels, fit_shift=True):
    return task.fit_calibration(scores, labels, fit_shift).compute_estimates(scores)


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize("seed", range(12))
def test_classification_metrics_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    class_count = 2 + seed % 3 * 4
    y_true = np.r_[0, 0, 0, 0, 1, rng.integers(class_count, size=9)]
    probabilities = softmax(rng.integers(3, size=(14, class_count)), axis=1)  # with ties
    y_pred = probabilities.argmax(axis=1)
    task = Classification([str(label) for label in range(class_count)])

    assert task.compute_accuracy(y_true, probabilities) == metrics.accuracy_score(y_true, y_pred)
    assert task.compute_macro_f1(y_true, probabilities) == pytest.approx(
        metrics.f1_score(y_true, y_pred, average="macro")
    )
    expected_columns = metrics.precision_recall_fscore_support(
        y_true, y_pred, labels=range(class_count), average=None, zero_division=0
    )
    average_precisions = [
        metrics.average_precision_score(y_true == label, probabilities[:, label])
        for label in range(class_count)
    ]
    per_class = pd.DataFrame(task.compute_details(y_true, probabilities)["per_class"])
    np.testing.assert_allclose(per_class, [*expected_columns, average_precisions])
    if class_count == 2:
        assert task.compute_roc_auc(y_true, probabilities) == pytest.approx(
            metrics.roc_auc_score(y_true, probabilities[:, 1])
        )
        assert task.compute_average_precision(y_true, probabilities) == pytest.approx(
            average_precisions[1]
        )


@pytest.mark.parametrize("seed", range(5))
def test_multi_label_metrics_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    y_true = (rng.random((80, 3)) < 0.3).astype(float)
    probabilities = rng.random((80, 3)).round(2) * 0.98 + 0.003
    frequencies, bin_means = calibration_curve(
        y_true.ravel(), probabilities.ravel(), n_bins=15, strategy="uniform"
    )
    bin_sizes, _ = np.histogram(probabilities, 15, (0, 1))
    calibration_error = np.average(abs(frequencies - bin_means), weights=bin_sizes[bin_sizes > 0])
    task = MultiLabel(list("abc"))
    assert task.compute_metrics(task.reported_metrics, y_true, probabilities) == pytest.approx(
        {
            "average_precision": metrics.average_precision_score(y_true, probabilities),
            "roc_auc": metrics.roc_auc_score(y_true, probabilities),
            "macro_f1": metrics.f1_score(y_true, probabilities > 0.5, average="macro"),
            "accuracy": metrics.accuracy_score(y_true, probabilities > 0.5),
            "calibration_error": calibration_error,
        }
    )


@pytest.mark.parametrize("seed", range(5))
def test_regression_metrics_equal_scikit_learn(seed):
    y_true, y_pred = np.random.default_rng(seed).normal(size=(2, 30))
    assert Regression([]).compute_metrics(("r2", "mae"), y_true, y_pred[:, None]) == pytest.approx(
        {"r2": metrics.r2_score(y_true, y_pred), "mae": metrics.mean_absolute_error(y_true, y_pred)}
    )


@pytest.mark.parametrize("success_count", [0, 13, 20])
def test_wilson_interval_equals_scipy(success_count):
    expected = binomtest(success_count, 20).proportion_ci(method="wilson")
    assert compute_wilson_interval(success_count / 20, 20) == pytest.approx(expected, abs=1e-4)


def test_class_weights_are_a_power_of_the_class_size_and_node_weights_equal_repetition():
    labels = np.repeat([0, 1], [81, 9])
    dataset = convert_to_dataset(X, labels, None)
    task = Classification.fit(dataset, Split(np.arange(N)), class_balance=0.5)
    scores = torch.randn(N, 2).log_softmax(dim=1)
    targets = torch.tensor(labels)
    expected = F.cross_entropy(scores, targets, weight=torch.tensor([1 / 9, 1 / 3]))
    torch.testing.assert_close(task.compute_loss(scores, targets), expected)

    repeats = torch.arange(N) % 3
    expected = task.compute_loss(
        scores.repeat_interleave(repeats, dim=0), targets.repeat_interleave(repeats)
    )
    torch.testing.assert_close(task.compute_loss(scores, targets, repeats.float()), expected)


def test_calibration_recovers_a_known_scale_and_shift():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 3)) * 2 + [0, 0, -5]
    scores = (logits + np.array([0, 0, 2])) / 5  # underconfident, and biased to the rare class
    single_labels = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1)
    multi_labels = (rng.random(logits.shape) < expit(logits)).astype(float)
    for task, labels, expected in (
        (Classification(list("abc")), single_labels, softmax(logits, axis=1)),
        (MultiLabel(list("abc")), multi_labels, expit(logits)),
    ):
        assert abs(compute_calibrated_estimates(task, scores, labels) - expected).max() < 0.03
        scaled = compute_calibrated_estimates(task, scores, labels, fit_shift=False)
        assert np.array_equal(
            task.decode_estimates(scaled), task.decode_estimates(task.compute_estimates(scores))
        )


def test_calibration_preserves_correct_predictions():
    labels = np.arange(3000) % 3
    task = Classification(list("abc"), class_weights=[0.01, 0.1, 1.0])
    # As after label smoothing, the margins are smaller than the correction for the class weights.
    scores = np.eye(3)[labels]
    assert task.compute_accuracy(labels, compute_calibrated_estimates(task, scores, labels)) == 1


def test_calibration_with_separable_or_empty_validation_set():
    task = Classification(["a", "b"], class_weights=[0.1, 0.4])
    scores = np.tile(np.eye(2), (5, 1))
    assert 0.9 < compute_calibrated_estimates(task, scores, scores.argmax(axis=1)).max() < 0.99
    corrected_task = task.fit_calibration(scores[:0], np.empty(0), fit_shift=True)
    np.testing.assert_allclose(corrected_task.compute_estimates(np.zeros((1, 2))), [[0.8, 0.2]])


@pytest.mark.slow
def test_mean_probability_of_a_rare_class_equals_its_frequency(cli):
    rng = np.random.default_rng(0)
    is_fraud = rng.random(3000) < 0.02
    nodes = pd.DataFrame(rng.normal(size=(3000, 5)) + 0.7 * is_fraud[:, None]).add_prefix("f")
    nodes.assign(label=np.where(is_fraud, "fraud", "ok")).to_csv("nodes.csv", index_label="id")
    document = cli("--nodes", "nodes.csv", "--out", "run", "--json").json
    predictions = pd.read_csv("run/predictions.csv")
    assert 0.01 < predictions.probability_fraud.mean() < 0.03
    test = predictions[predictions.split == "test"]
    expected = metrics.average_precision_score(test.label == "fraud", test.probability_fraud)
    assert document["average_precision"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus"])
@pytest.mark.slow
def test_citeseer_is_calibrated(model, require_dataset, cli):
    require_dataset("citeseer")
    assert cli("-d", "citeseer", "--model", model, "--json").json["calibration_error"] <= 0.06


@pytest.mark.parametrize("model", METHODS)
@pytest.mark.parametrize("task", NON_DEFAULT_TASKS)
def test_every_model_supports_every_task(task, model, cli):
    options = [*write_task_tables(task), "--model", model, "--json"]
    for key, value in filter_model_keys(model, SHORT_SETTINGS).items():
        options.append(f"--set={key}={value}")
    is_saved = model in ("amgcn", "auto", "propagation")  # drawing the report is slow
    if is_saved:
        options += ["--out", "run"]
    document = cli(*options).json
    metric, minimum = MIN_SCORES[task]
    assert document["task"] == task
    assert document[metric] > minimum
    if not is_saved:
        return

    assert Path("run/report.png").is_file()
    predictions = pd.read_csv("run/predictions.csv")
    reloaded_predictions = pd.read_csv(io.StringIO(cli("predict", "run").out))
    pd.testing.assert_frame_equal(reloaded_predictions, predictions, atol=2e-6)
    test = predictions[predictions.split == "test"]
    if task == "regression":
        assert document["mae"] == pytest.approx((test.prediction - test.label).abs().mean())
    else:
        y_true = test.label.str.get_dummies(";")
        expected = metrics.average_precision_score(y_true, test["probability_" + y_true.columns])
        assert document["average_precision"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("task", NON_DEFAULT_TASKS)
def test_tune_supports_every_task(task, cli):
    options = "--trials", 2, "--set", "epochs=5", "--out", "search", "--json"
    search = cli("tune", *write_task_tables(task), *options).json
    (run,) = cli("--config", "search/best.ini", "--json").json["runs"]
    assert run[f"validation_{search['metric']}"] == search["best"]["score"]


@pytest.mark.parametrize("task", LABELS_BY_TASK)
def test_test_labels_do_not_affect_predictions(task, cli):
    split = np.repeat(["train", "validation", "test"], N // 3)
    original_labels = pd.Series(LABELS_BY_TASK[task])
    modified_labels = original_labels.mask(split == "test", original_labels[0] * 2)
    predictions = []
    for directory, labels in ("original", original_labels), ("modified", modified_labels):
        options = write_tables(build_node_table().assign(label=labels, split=split))
        assert cli(*options, "--task", task, "--set", "epochs=9", "--out", directory).status == 0
        predictions.append(pd.read_csv(f"{directory}/predictions.csv").drop(columns="label"))
    pd.testing.assert_frame_equal(*predictions)


@pytest.mark.parametrize(
    ("task", "expected_warning"),
    [
        ("classification", "no better than"),
        ("multi-label", "than chance"),
        ("regression", "the mean"),
    ],
)
def test_model_at_chance_level_gets_a_warning(task, expected_warning, cli):
    shuffled_labels = np.random.RandomState(0).permutation(LABELS_BY_TASK[task])
    assert expected_warning in cli(*write_task_tables(task, shuffled_labels)).out
    output = cli(*write_task_tables(task)).out
    assert expected_warning not in output
    assert "95% interval" in output


def test_majority_baseline_uses_the_test_labels(cli):
    nodes = build_node_table().assign(label=np.repeat(CLASS_NAMES, [15, 15, 60]))
    (run,) = cli(*write_tables(nodes), "-l", 5, "--set", "epochs=1", "--json").json["runs"]
    assert run["majority"]["accuracy"] == run["per_class"]["cat"]["support"] / run["nodes"]["test"]


def test_directed_option_learns_from_edge_direction(cli):
    """Every edge runs from an even node to an odd one, and the features are noise."""
    rng = np.random.default_rng(0)
    pairs = 2 * rng.integers(150, size=(1200, 2)) + [0, 1]
    nodes = pd.DataFrame(rng.normal(size=(300, 6))).add_prefix("f").assign(label=np.arange(300) % 2)
    edges = pd.DataFrame(pairs, columns=["source", "target"])
    options = write_tables(nodes.reset_index(names="id"), edges)
    assert cli(*options, "--json").json["accuracy"] < 0.8
    assert cli(*options, "--directed", "--json").json["accuracy"] > 0.95


def test_folds_test_each_labelled_node_once_and_average_over_unlabelled_nodes(cli):
    nodes = build_node_table().assign(label=np.where(np.arange(N) < 60, CLASS_NAMES[Y], ""))
    options = "--folds", 3, "--set", "epochs=20", "--out", "run", "--json"
    runs = cli(*write_tables(nodes), *options).json["runs"]
    predictions = pd.read_csv("run/predictions.csv")
    assert predictions.node.tolist() == IDS.tolist()
    assert predictions.split[:60].eq("test").all()
    accuracies = (predictions.prediction == predictions.label).groupby(predictions.fold).mean()
    assert accuracies.tolist() == pytest.approx([run["accuracy"] for run in runs])

    out_of_fold = read_probabilities("run")
    assert cli("predict", "run", "--out", "same", "--json").json["scored_nodes"] == 0
    np.testing.assert_allclose(out_of_fold, read_probabilities("same"), atol=1e-5)

    assert cli("predict", "run", "--new-graph", "--out", "new").status == 0
    fold_mean = read_probabilities("new")
    np.testing.assert_allclose(out_of_fold[60:], fold_mean[60:], atol=1e-5)
    assert not np.allclose(out_of_fold[:60], fold_mean[:60], atol=1e-3)
    assert "--runs" in cli("--folds", 3, "--runs", 2).error
