"""The ensemble `auto`, and its members that are also standalone models."""

from dataclasses import fields, replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from amgcn.artifacts.inference import run_inference
from amgcn.artifacts.trained_model import FittedWeights, TrainedModel
from amgcn.cli.ensemble_table import format_member_table
from amgcn.configuration.resolution import get_default_settings
from amgcn.data.dataset import UNLABELLED, Dataset, Split
from amgcn.methods.base import Target
from amgcn.methods.ensemble import model, plan, serialization, structure
from amgcn.methods.ensemble.deep import Deep
from amgcn.methods.ensemble.forest import Forest
from amgcn.methods.ensemble.fusion import Fusion
from amgcn.methods.ensemble.inputs import GraphFeatures
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import FitTargets
from amgcn.methods.ensemble.trees import Trees
from amgcn.runtime import memory
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import InputError
from amgcn.training import devices
from amgcn.training.document import build_run_record
from amgcn.training.experiment import Experiment

pytestmark = pytest.mark.slow

NODE_COUNT = 300
CLASS_COUNT = 3
LABELS = np.arange(NODE_COUNT) % CLASS_COUNT
SPLIT = Split(np.arange(60), np.arange(60, 150), np.arange(150, NODE_COUNT))


def sample_features_and_graph():
    """Return narrow dense features, wide sparse features and a graph that all reflect `LABELS`."""
    rng = np.random.default_rng(0)
    narrow = rng.normal(size=(NODE_COUNT, 6)) + 1.5 * (LABELS[:, None] == np.arange(6) % 3)
    word_probabilities = np.where(LABELS[:, None] == np.arange(150) % 3, 0.12, 0.04)
    words = rng.random((NODE_COUNT, 150)) < word_probabilities
    edge_probabilities = np.where(LABELS[:, None] == LABELS, 0.05, 0.005)
    upper = np.triu(rng.random((NODE_COUNT, NODE_COUNT)) < edge_probabilities, 1)
    return (
        narrow.astype(np.float32),
        sp.csr_array(words, dtype=np.float32),
        sp.csr_array(upper | upper.T, dtype=np.float32),
    )


NARROW_FEATURES, WORD_FEATURES, GRAPH = sample_features_and_graph()


def build_dataset(features=WORD_FEATURES, labels=LABELS, graphs=None, split=SPLIT, **overrides):
    defaults = {"classes": list("abc"), "nodes": np.array([f"n{i}" for i in range(NODE_COUNT)])}
    graphs = {"topology": GRAPH} if graphs is None else graphs
    return Dataset("sample", features, graphs, labels, splits=[split], **(defaults | overrides))


def train_model(dataset, model_name="auto", device="cpu", **overrides):
    experiment = Experiment(dataset, get_default_settings(model_name, overrides), str(device))
    return experiment, experiment.run()


def save_and_load(experiment, run, directory):
    trained = TrainedModel.from_experiment(experiment, [FittedWeights.from_run(run)], run.split, {})
    trained.save(directory / "model.pt")
    return TrainedModel.load(directory / "model.pt")


def build_features_and_targets(dataset):
    problem = Experiment(dataset, get_default_settings("auto", {}), "cpu").build_problem()
    split = dataset.splits[0]
    train = Target.from_nodes(problem, split.train, dataset.labels)
    validation = Target.from_nodes(problem, split.validation, dataset.labels)
    inputs = GraphFeatures(problem, use_costly_inputs=True)
    features = LabelFeatures.from_target(problem, inputs, train)
    return features, FitTargets.from_targets(train, validation)


@pytest.fixture(autouse=True, scope="module")
def short_ensemble():
    """Use the real plan, with short trainings and without prerequisites."""

    def shorten_member(member):
        limits = {"repeats": 1, "epochs": 24, "trees": 20, "rounds": 40}
        overrides = {
            name: min(limit, getattr(member, name))
            for name, limit in limits.items()
            if hasattr(member, name)
        }
        return replace(member, prerequisite="", **overrides)

    def plan_short_members(features, effort):
        return [shorten_member(member) for member in plan.plan_members(features, effort)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "plan_members", plan_short_members)
        yield


@pytest.fixture(scope="module")
def default_training(short_ensemble):
    """The experiment and the run of `auto` on the default dataset."""
    with collect_messages() as messages:
        experiment, run = train_model(build_dataset())
    assert messages == []
    return experiment, run


def test_every_member_kind_learns_and_is_weighted(default_training):
    _, run = default_training
    record = build_run_record(run)
    # One kind is only in saved models, and one is for many classes.
    kinds = {serialization.KINDS_BY_CLASS[type(member)] for member, _ in run.method.members}
    assert kinds == serialization.MEMBER_KINDS.keys() - {"Consistent", "Ranker"}
    assert min(member["validation"]["accuracy"] for member in record["channels"]) > 0.55
    assert sum(member["weight"] for member in record["channels"]) == pytest.approx(1)
    assert record["accuracy"] > 0.95


@pytest.mark.parametrize("kind", serialization.MEMBER_KINDS)
def test_every_member_field_has_a_stored_key(kind):
    member_class, fields_by_key = serialization.MEMBER_KINDS[kind]
    assert sorted(fields_by_key.values()) == sorted(field.name for field in fields(member_class))


def test_member_table_lists_every_member(default_training):
    _, run = default_training
    record = build_run_record(run)
    header, *rows, footer = format_member_table([record, record])
    assert "validation accuracy" in header and "weight" in header
    assert [row.split()[0] for row in rows] == [member["name"] for member in record["channels"]]
    assert "features alone" in footer and "the graph alone" in footer
    assert format_member_table([{"seed": 0}]) == []


def test_predictions_are_deterministic_and_independent_of_test_labels(default_training):
    _, expected_run = default_training
    labels = LABELS.copy()
    labels[SPLIT.test] = np.random.default_rng(0).permutation(LABELS[SPLIT.test])
    _, run = train_model(build_dataset(labels=labels))
    assert np.array_equal(run.prediction.estimates, expected_run.prediction.estimates)


def test_every_member_is_at_chance_with_shuffled_training_labels():
    """Each true class has each label equally often, so only a leak could separate the classes."""
    labels = LABELS.copy()
    labels[:63] = np.arange(63) // CLASS_COUNT % CLASS_COUNT
    split = Split(np.arange(63), np.arange(63, 180), np.arange(180, NODE_COUNT))
    _, run = train_model(build_dataset(labels=labels, split=split))
    assert len(run.method.members) >= 10
    for name, scores in run.method.features.member_scores.items():
        is_correct = scores.argmax(dim=1).numpy() == LABELS
        assert is_correct[63:].mean() < 0.6, name


def test_validation_labels_are_never_an_input():
    features, _ = build_features_and_targets(build_dataset())
    assert features.label_matrix[:, -1].nonzero().ravel().tolist() == SPLIT.train.tolist()


def test_inputs_of_a_training_node_exclude_its_label():
    features, targets = build_features_and_targets(build_dataset())
    deep = Deep("deep", epochs=4)
    state = deep.fit(features, targets)
    relabelled = LabelFeatures(features.problem, features.inputs, features.labels)
    relabelled.label_matrix[0, :-1] = relabelled.label_matrix[0, :-1].roll(1)
    with torch.no_grad():
        output_pairs = [
            (features.label_means, relabelled.label_means),
            (deep.compute_scores(features, state), deep.compute_scores(relabelled, state)),
        ]
    for original, changed in output_pairs:
        assert torch.equal(original[0], changed[0])
        assert not torch.equal(original, changed)


def test_saved_members_score_reordered_added_and_removed_nodes(default_training, tmp_path):
    experiment, run = default_training
    # Every member gets a coefficient, because one without it is not saved.
    fusion = run.method.fusion._replace(coefficients=dict.fromkeys(run.method.fusion.weights, 0.1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run.method, "fusion", fusion)
        loaded = save_and_load(experiment, run, tmp_path)
    expected = fusion(run.method.features.member_scores).softmax(dim=1).numpy()
    assert run_inference(loaded, build_dataset(), "cpu").prediction.estimates == pytest.approx(
        expected, abs=1e-5
    )

    def predict_nodes(nodes):
        ids = [f"n{node}" if row < NODE_COUNT else f"new{node}" for row, node in enumerate(nodes)]
        dataset = build_dataset(
            WORD_FEATURES[nodes],
            np.full(len(nodes), UNLABELLED),
            {"topology": GRAPH[nodes][:, nodes]},
            nodes=np.array(ids),
        )
        return run_inference(loaded, dataset, "cpu").prediction.estimates

    reversed_nodes = np.arange(NODE_COUNT)[::-1]
    assert abs(predict_nodes(reversed_nodes) - expected[reversed_nodes]).mean() < 5e-3
    superset = np.r_[np.arange(NODE_COUNT), 200:230]
    subset = np.arange(20, NODE_COUNT)
    for nodes in superset, subset:
        assert np.mean(predict_nodes(nodes).argmax(axis=1)[-30:] == LABELS[nodes][-30:]) > 0.9


def test_knn_member_runs_at_every_effort_and_finds_feature_clusters():
    rng = np.random.default_rng(0)
    clusters = np.arange(NODE_COUNT) % 15
    features = rng.normal(size=(15, 32))[clusters] + 1.2 * rng.normal(size=(NODE_COUNT, 32))
    _, run = train_model(build_dataset(features.astype(np.float32), graphs={}), effort="fast")
    weights = run.method.fusion.weights
    assert max(weights, key=weights.get) == "knn"
    assert build_run_record(run)["accuracy"] > 0.93
    for effort in "default", "best":
        assert "knn" in [member.name for member in plan.plan_members(run.method.features, effort)]


DATASET_VARIANTS = {
    "narrow features": {"features": NARROW_FEATURES},
    "no features": {"features": np.empty((NODE_COUNT, 0), np.float32)},
    "no edges": {"features": NARROW_FEATURES, "graphs": {}},
    "two graphs": {"graphs": {"one": sp.triu(GRAPH, format="csr"), "other": 0.5 * GRAPH}},
    "no validation nodes": {"split": Split(np.arange(150), test=SPLIT.test)},
    "two validation nodes": {"split": Split(SPLIT.train, np.arange(60, 62), SPLIT.test)},
    "one node per class": {"split": Split(np.arange(3), test=SPLIT.test)},
}


@pytest.mark.parametrize("variant", DATASET_VARIANTS)
def test_trains_and_reloads_on_every_dataset_variant(variant, tmp_path, messages):
    dataset = build_dataset(**DATASET_VARIANTS[variant])
    select = "validation" if len(dataset.splits[0].validation) else "last"
    experiment, run = train_model(dataset, select=select)
    assert not [message for message in messages if "dropped" in message]
    assert build_run_record(run)["accuracy"] > (0.5 if variant == "one node per class" else 0.75)
    prediction = run_inference(save_and_load(experiment, run, tmp_path), dataset, "cpu").prediction
    assert prediction.estimates == pytest.approx(run.prediction.estimates, abs=1e-5)


def test_class_without_training_nodes_does_not_affect_other_classes():
    split = replace(SPLIT, train=np.flatnonzero(LABELS[:60] != 2))
    _, run = train_model(build_dataset(split=split), effort="fast")
    nodes = SPLIT.test[LABELS[SPLIT.test] != 2]
    assert np.mean(run.prediction.estimates[nodes].argmax(axis=1) == LABELS[nodes]) > 0.9


TASK_CASES = {
    "classification": ({}, "accuracy"),
    "multi-label": ({"labels": (LABELS[:, None] != np.arange(3)).astype(np.float32)}, "roc_auc"),
    "regression": ({"labels": 100.0 + 5 * LABELS, "classes": []}, "r2"),
}


@pytest.mark.parametrize("model_name", ["auto", "deep", "trees", "boosting"])
@pytest.mark.parametrize("task", TASK_CASES)
def test_trains_and_reloads_on_every_task(task, model_name, tmp_path, device, messages):
    dataset_fields, metric = TASK_CASES[task]
    dataset = build_dataset(NARROW_FEATURES, task=task, **dataset_fields)
    overrides = {"epochs": 40} if model_name == "deep" else {}
    experiment, run = train_model(dataset, model_name, device, **overrides)
    assert not [message for message in messages if "dropped" in message]
    assert build_run_record(run)[metric] > (0.4 if model_name == "boosting" else 0.65)
    prediction = run_inference(
        save_and_load(experiment, run, tmp_path), dataset, str(device)
    ).prediction
    assert prediction.estimates == pytest.approx(run.prediction.estimates, abs=1e-3)


def test_deep_network_learns_in_batches(tmp_path):
    dataset = build_dataset(NARROW_FEATURES)
    experiment, run = train_model(dataset, "deep", batch_size=16, neighbours=4, epochs=60)
    assert build_run_record(run)["accuracy"] > 0.9
    loaded = save_and_load(experiment, run, tmp_path)
    prediction = run_inference(loaded, build_dataset(NARROW_FEATURES), "cpu").prediction
    assert prediction.estimates == pytest.approx(run.prediction.estimates, abs=1e-5)


def test_boosting_ignores_edges():
    _, with_edges = train_model(build_dataset(NARROW_FEATURES), "boosting")
    _, without_edges = train_model(build_dataset(NARROW_FEATURES, graphs={}), "boosting")
    assert np.array_equal(with_edges.prediction.estimates, without_edges.prediction.estimates)


def test_failing_member_is_dropped_with_a_message(monkeypatch, messages):
    def raise_memory_error(*arguments):
        raise MemoryError("out of memory")

    monkeypatch.setattr(Trees, "fit", raise_memory_error)
    _, run = train_model(build_dataset(NARROW_FEATURES), effort="fast")
    assert any("trees is dropped" in message and "out of memory" in message for message in messages)
    assert build_run_record(run)["accuracy"] > 0.9
    with pytest.raises(InputError, match="out of memory"):
        train_model(build_dataset(NARROW_FEATURES), "trees")


@pytest.mark.parametrize("model_name", ["auto", "deep", "trees"])
def test_insufficient_memory_raises_before_inputs_are_computed(model_name, monkeypatch):
    for name in "latent", "mean_operators":
        monkeypatch.setattr(GraphFeatures, name, property(lambda self: pytest.fail("computed")))
    monkeypatch.setattr(memory, "get_available_memory", lambda: 0)
    with pytest.raises(InputError, match="no member left"):
        train_model(build_dataset(NARROW_FEATURES), model_name)
    monkeypatch.setattr(devices, "get_available_memory", lambda: 0)
    with pytest.raises(InputError, match="a model that trains in batches"):
        train_model(build_dataset(NARROW_FEATURES), model_name)


def test_stored_forest_matches_scikit_learn(monkeypatch):
    from sklearn.ensemble import ExtraTreesClassifier

    classifiers = []
    original_fit = ExtraTreesClassifier.fit

    def fit_and_record(classifier, *arguments):
        classifiers.append(classifier)
        return original_fit(classifier, *arguments)

    monkeypatch.setattr(ExtraTreesClassifier, "fit", fit_and_record)
    monkeypatch.setattr("amgcn.methods.ensemble.forest.PRIOR_WEIGHT", 0.0)
    features, targets = build_features_and_targets(build_dataset(NARROW_FEATURES))
    forest = Forest("forest", trees=10)
    state = forest.fit(features, targets)
    expected = classifiers[0].predict_proba(
        forest.build_table(features, state["picked"])(np.arange(NODE_COUNT)).numpy()
    )
    assert forest.compute_scores(features, state).exp().numpy() == pytest.approx(expected, abs=2e-4)


def test_fusion_selects_the_informative_member_and_corrects_class_priors():
    """The labelled nodes have balanced classes, and all other nodes are of one class."""
    _, targets = build_features_and_targets(build_dataset())
    labels = torch.as_tensor(np.r_[LABELS[:150], np.zeros(1000, int)])
    noise = torch.randn(2, len(labels), CLASS_COUNT, generator=torch.Generator().manual_seed(0))
    scores = {"informative": 1.5 * torch.eye(CLASS_COUNT)[labels] + noise[0], "noise": 5 * noise[1]}
    fusion = Fusion.fit(scores, targets)
    assert fusion.coefficients["informative"] > 20 * fusion.coefficients.get("noise", 0)
    assert (fusion(scores).argmax(dim=1) == labels)[150:].float().mean() > 0.9


def test_common_neighbours_are_counted_in_blocks_and_without_hubs(monkeypatch):
    adjacency = GRAPH.toarray()
    monkeypatch.setattr(structure, "BLOCK_PATH_COUNT", 500)
    expected = (adjacency @ adjacency + 1) * adjacency
    assert np.array_equal(structure.count_common_neighbours(GRAPH).toarray(), expected)

    degrees = adjacency.sum(axis=0)
    is_counted = degrees < 7
    monkeypatch.setattr(structure, "MAX_PATH_COUNT", (degrees[is_counted] ** 2).sum())
    expected = ((adjacency * is_counted) @ adjacency + 1) * adjacency
    assert np.array_equal(structure.count_common_neighbours(GRAPH).toarray(), expected)
