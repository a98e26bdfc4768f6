"""Properties of every saved model on new data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from new_data import make_graph, read_probabilities, short_ensemble  # noqa: F401
from samples import write_tables
from torch.utils._pytree import tree_leaves

from amgcn import AMGCNClassifier
from amgcn.configuration.resolution import filter_model_keys
from amgcn.methods import METHODS
from amgcn.methods.registry import get_method_class

pytestmark = pytest.mark.usefixtures("no_report")

INDUCTIVE_MODELS = [name for name in METHODS if not get_method_class(name).transductive]
SHORT_SETTINGS = {"epochs": 15, "nhid1": 16, "heads": 2, "walks": 2, "samples": 20, "rounds": 10}
NODES, EDGES = make_graph(0)
WEIGHTED_EDGES = EDGES.assign(weight=np.random.default_rng(0).integers(50, 150, len(EDGES)))


def train_model(cli, model, nodes=NODES, **settings):
    """Train `model` briefly on `nodes` and the weighted edges, into the directory `run`."""
    settings = filter_model_keys(model, SHORT_SETTINGS) | settings
    options = [f"--set={key}={value}" for key, value in settings.items()]
    tables = write_tables(nodes, WEIGHTED_EDGES)
    assert cli(*tables, "--model", model, *options, "--out", "run", "--json").json


def predict_probabilities(cli, nodes, edges):
    output_directory = f"scored{len(list(Path().glob('scored*')))}"
    result = cli("predict", "run", *write_tables(nodes, edges, "new_"), "--out", output_directory)
    assert result.status == 0, result.err
    return read_probabilities(output_directory)


def assert_distant_component_has_no_effect(cli, nodes, tolerance):
    added_nodes, added_edges = make_graph(1, "m", 300)
    added_nodes = added_nodes.assign(position=0.0, a=added_nodes.a + 500)[nodes.columns]
    actual = predict_probabilities(
        cli,
        pd.concat([added_nodes, nodes]),
        pd.concat([added_edges.assign(weight=10_000), WEIGHTED_EDGES]),
    )
    pd.testing.assert_frame_equal(actual[300:], read_probabilities("run"), atol=tolerance)


def assert_ids_of_a_new_graph_have_no_effect(cli, columns):
    probabilities = []
    for prefix in "m", "n":  # "n" reuses the ids of the training graph
        nodes, edges = make_graph(2, prefix)
        nodes = nodes.round(0).assign(position=0.0)[columns]  # rounding causes many kNN ties
        if prefix == "m":
            reversed_ids = dict(zip(nodes.id, nodes.id[::-1], strict=True))
            nodes = nodes.replace(reversed_ids)
            edges = edges.replace(reversed_ids)
        probabilities.append(predict_probabilities(cli, nodes, edges.assign(weight=90)).to_numpy())
    np.testing.assert_array_equal(*probabilities)


def assert_small_batches_are_predicted(cli, nodes):
    for batch in nodes[:1], nodes[:1].assign(id="other", a=np.nan), nodes[:3]:
        probabilities = predict_probabilities(cli, batch, WEIGHTED_EDGES[:0])
        np.testing.assert_allclose(probabilities.sum(axis=1), np.ones(len(batch)), atol=1e-4)


@pytest.mark.parametrize("model", METHODS)
def test_predictions_on_reversed_training_data_equal_those_of_the_run(model, cli):
    train_model(cli, model)
    actual = predict_probabilities(cli, NODES[::-1], WEIGHTED_EDGES[::-1])
    pd.testing.assert_frame_equal(actual[::-1], read_probabilities("run"), atol=1e-5)


@pytest.mark.parametrize("model", INDUCTIVE_MODELS)
def test_saved_model_fits_no_statistic_to_new_data(model, cli):
    # The added component differs in one column that is constant within each component, so no
    # distance-based kNN edge joins the two.
    nodes = NODES.assign(position=np.resize([0, 0.01], len(NODES)) + np.arange(len(NODES)) * 1e-9)
    knn_settings = filter_model_keys(model, {"knn_metric": "heat"})
    if not knn_settings:
        nodes = nodes.drop(columns=["c", "d"])  # with up to 4 columns, kNN uses distances
    train_model(cli, model, nodes, **knn_settings)
    tolerance = 5e-3 if model == "auto" else 1e-4  # rounding can move a node across a tree's split
    assert_distant_component_has_no_effect(cli, nodes, tolerance)
    assert_ids_of_a_new_graph_have_no_effect(cli, nodes.columns)
    assert_small_batches_are_predicted(cli, nodes)


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus", "auto", "boosting"])
def test_saved_model_has_no_tensor_that_correlates_with_node_features(model, cli):
    train_model(cli, model, NODES.assign(label=np.random.default_rng(0).permutation(NODES.label)))
    stored = torch.load("run/model.pt", weights_only=True)
    tensors = [leaf for leaf in tree_leaves(stored) if isinstance(leaf, torch.Tensor)]
    for nodes in NODES, NODES[NODES.id.isin(stored["split"]["train"])]:
        features = nodes[list("abcde")].reset_index(drop=True)
        for tensor in tensors:
            if tensor.shape[:1] == (len(nodes),):
                values = tensor.reshape(len(nodes), -1).double().numpy()
                correlations = pd.DataFrame(values).apply(features.corrwith)
                assert not (correlations.abs() > 0.5).any(axis=None)
    assert len(stored["schema"]["feature_sketch"]["sums"]) <= len(NODES) / 16
    if model in ("auto", "boosting"):
        label_state = stored["members"][0]["weights"]["_extra_state"]["labels"]
        assert ("targets" in label_state) == (model == "auto")


def make_income_table(variant):
    """Return features and labels. Only `income` is informative: the label is income > 50,000."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"income": rng.normal(50_000, 15_000, 600).round()})
    labels = (table.income > 50_000).to_numpy(int)
    if variant == "constants":
        table[[f"constant{index}" for index in range(60)]] = np.resize([0, 1, 7, 1e9], 60)
    elif variant == "dummies":
        table = table.join(pd.get_dummies(rng.integers(60, size=600), prefix="city", dtype=int))
    elif variant == "offset":
        table["income"] += 1e13
    return table, labels


@pytest.mark.filterwarnings("ignore:.*counts or indicators")
@pytest.mark.parametrize("model", INDUCTIVE_MODELS)
@pytest.mark.slow
def test_accuracy_is_robust_to_constant_columns_dummy_columns_and_offsets(model):
    settings = filter_model_keys(model, {"epochs": 80, "heads": 2})
    accuracy = {}
    for variant in "plain", "constants", "dummies", "offset":
        table, labels = make_income_table(variant)
        classifier = AMGCNClassifier(model, settings=settings, device="cpu", random_state=0)
        classifier.fit(table, np.where(np.arange(600) < 400, labels, -1))
        accuracy[variant] = np.mean(classifier.transduction_[400:] == labels[400:])
    assert accuracy["plain"] > 0.95
    assert accuracy["constants"] == accuracy["plain"]
    assert accuracy["offset"] >= accuracy["plain"] - 0.01
    assert accuracy["dummies"] >= accuracy["plain"] - (0.04 if model == "demonet" else 0.03)
