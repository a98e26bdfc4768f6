"""Explanations, compared with predictions of modified data and with planted causes."""

import pickle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from samples import (
    CLASS_NAMES,
    IDS,
    PAIRS,
    N,
    X,
    Y,
    build_edge_table,
    build_node_table,
    write_tables,
)

from amgcn import AMGCNClassifier, AMGCNRegressor, InputError
from amgcn.explanations import effects, importance
from amgcn.explanations.screening import screen_effects
from amgcn.methods import METHODS, problem
from amgcn.methods.ensemble import inputs
from amgcn.methods.problem import Problem
from benchmarks.explanations import generate_graph

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.filterwarnings("ignore")]

SHORT_SETTINGS = {"auto": {"effort": "fast"}, "propagation": {}, "deepwalk": {"walks": 2}}
SHORT_SETTINGS |= {name: {"rounds": 20} for name in ("trees", "boosting")}


def get_effects(estimator, node, kind):
    table = estimator.explain([node], top=100)
    return table[table["kind"] == kind].set_index("name")["effect"].to_dict()


def delete_edge(node, neighbour):
    return PAIRS[(np.sort([node, neighbour]) != PAIRS).any(axis=1)]


@pytest.mark.parametrize(
    ("model", "settings"),
    [("amgcn", {}), ("amgcn", {"normalization": "symmetric"}), ("gcn", {}), ("gat", {})],
)
def test_neighbour_effect_equals_the_change_after_deleting_the_edge(model, settings):
    estimator = AMGCNClassifier(model, epochs=10, settings=settings, random_state=0)
    estimator.fit(X, Y, graph=PAIRS)
    node = 40
    predicted = estimator.transduction_[node]
    expected = {}
    for neighbour in np.setdiff1d(PAIRS[(node == PAIRS).any(axis=1)], node):
        modified = estimator.predict_proba(X, delete_edge(node, neighbour), same_graph=True)
        change = estimator.label_distributions_[node] - modified[node]
        expected[str(neighbour)] = change[predicted]
    assert get_effects(estimator, node, "neighbor") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("to_matrix", [np.array, sp.csr_array])
def test_column_effect_equals_the_mean_change_over_the_quantiles(to_matrix):
    estimator = AMGCNRegressor("gcn", epochs=20, random_state=0)
    estimator.fit(to_matrix(X), 3 * X[:, 1] - X[:, 2], graph=PAIRS)
    expected = {}
    for column in 1, 2:
        predictions = []
        for value in np.sort(X[:, column])[[11, 33, 56, 78]]:
            modified = X.copy()
            modified[7, column] = value
            predictions.append(estimator.predict(to_matrix(modified), PAIRS, same_graph=True)[7])
        expected[str(column)] = estimator.transduction_[7] - np.mean(predictions)
    actual = get_effects(estimator, 7, "column")
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_effects_do_not_depend_on_the_batch_size(monkeypatch):
    estimator = AMGCNClassifier(epochs=5, random_state=0).fit(X, Y, graph=PAIRS)
    expected = estimator.explain([3])
    monkeypatch.setattr(effects, "MAX_BATCH_EDGES", 1)
    pd.testing.assert_frame_equal(estimator.explain([3]), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "cause"), [("amgcn", "column"), ("gcn", "neighbor"), ("trees", "label")]
)
@pytest.mark.slow
def test_planted_cause_ranks_first(model, cause, monkeypatch):
    monkeypatch.setattr(effects, "CONTEXT_NODE_LIMIT", 400)
    data = generate_graph(cause, node_count=1000)
    estimator = AMGCNClassifier(model, settings=SHORT_SETTINGS.get(model), random_state=0)
    estimator.fit(data.features, np.where(data.is_labelled, data.labels, -1), data.graph)
    nodes = [node for node in data.causes if estimator.transduction_[node] == data.labels[node]][:5]
    first = estimator.explain(nodes).groupby("node").first()
    hits = [data.causes[int(node)] == (kind, name) for node, kind, name, _ in first.itertuples()]
    assert sum(hits) >= 4


@pytest.mark.parametrize(("noise_count", "node_limit"), [(3, 10**4), (100, 10**4), (3, 500)])
def test_importance_separates_interacting_columns_from_noise(noise_count, node_limit, monkeypatch):
    monkeypatch.setattr(importance, "NODE_LIMIT", node_limit)
    features = np.random.default_rng(0).normal(size=(1500, noise_count + 2))
    features[:, 1] += 0.5
    labels = features[:, 1] * features[:, -1] > 0
    estimator = AMGCNClassifier("boosting", settings={"rounds": 40}, random_state=0)
    importances = estimator.fit(features, labels).feature_importances_
    assert importances[[1, -1]].min() > 0.1
    assert abs(np.delete(importances, [1, -1])).max() < 0.03


@pytest.mark.slow
def test_importance_with_a_partial_knn_search_identifies_the_cause(monkeypatch):
    data = generate_graph("column", node_count=900)
    estimator = AMGCNClassifier("auto", random_state=0)
    estimator.fit(data.features, np.where(data.is_labelled, data.labels, -1), data.graph)
    monkeypatch.setattr(importance, "NODE_LIMIT", 800)
    monkeypatch.setattr(importance, "REPEAT_COUNT", 1)
    monkeypatch.setattr(inputs, "SUBGRAPH_SEARCH_SIZE", 100)
    with patch.object(problem, "knn_graph", wraps=problem.knn_graph) as search:
        importances = estimator.feature_importances_
    searched_counts = [call.args[0].shape[0] for call in search.call_args_list]
    assert 0 < max(searched_counts[1:]) < 500  # the first search is that of the whole graph
    assert importances[3] > 0.5
    assert abs(np.delete(importances, 3)).max() < 0.05


def test_screening_measures_the_largest_effects_in_few_evaluations():
    true_effects = np.zeros(5000)
    true_effects[[17, 2900, 4999]] = 3, -2, 1
    group_counts = []

    def measure_groups(groups):
        group_counts.append(len(groups))
        return np.array([true_effects[group].sum() for group in groups])

    estimates, is_measured = screen_effects(np.arange(5000), measure_groups, 32)
    assert np.array_equal(estimates, true_effects)
    assert is_measured[[17, 2900, 4999]].all()
    assert sum(group_counts) <= 5 * 32


def test_screening_is_skipped_where_it_would_save_nothing():
    true_effects = np.arange(48.0)
    estimates, is_measured = screen_effects(
        np.arange(48), lambda groups: np.array([true_effects[group].sum() for group in groups]), 32
    )
    assert np.array_equal(estimates, true_effects)
    assert is_measured.all()


@pytest.mark.slow
def test_explanations_do_not_depend_on_the_reuse_of_inputs(monkeypatch):
    estimator = AMGCNClassifier("auto", random_state=0).fit(X[:, :2], Y, graph=PAIRS)
    expected = estimator.explain([5])
    monkeypatch.setattr(Problem, "reuse_in_subgraphs", lambda self, key, inputs, compute: compute())
    assert {"column", "neighbor"} <= set(expected["kind"])
    pd.testing.assert_frame_equal(estimator.explain([5]), expected)


@pytest.mark.parametrize("model", METHODS)
@pytest.mark.slow
def test_every_model_is_explained(model):
    settings = SHORT_SETTINGS.get(model, {"epochs": 2})
    estimator = AMGCNClassifier(model, settings=settings, random_state=0)
    table = estimator.fit(X[:, :2], Y, graph=PAIRS).explain([5])
    expected_kinds = {"column", "neighbor", "label"}
    if model in ("mlp", "boosting", "knn-gcn"):
        expected_kinds = {"column"}
    elif model in ("deepwalk", "line", "propagation"):
        expected_kinds = {"neighbor"}
    assert set() < set(table["kind"]) <= expected_kinds
    assert table["effect"].is_monotonic_decreasing
    assert np.isfinite(estimator.feature_importances_).sum() == 2


def test_graph_without_features_has_only_neighbour_effects():
    estimator = AMGCNClassifier(epochs=5, random_state=0).fit(None, Y, graph=PAIRS)
    assert set(estimator.explain([5])["kind"]) == {"neighbor"}
    assert set(estimator.explain()["name"]) == {"topology", "feature"}


def test_estimator_pickles_importances_but_not_its_data():
    frame = pd.DataFrame(X, index=IDS).add_prefix("f").assign(constant="same")
    estimator = AMGCNClassifier(epochs=5, random_state=0).fit(frame, Y, graph=build_edge_table())
    expected = estimator.explain(["n05"])
    importances = estimator.feature_importances_
    assert len(importances) == len(estimator.feature_names_in_)
    restored = pickle.loads(pickle.dumps(estimator))
    assert np.array_equal(restored.feature_importances_, importances)
    with pytest.raises(InputError, match="pass X and graph"):
        restored.explain(["n05"])
    pd.testing.assert_frame_equal(restored.explain(["n05"], frame, build_edge_table()), expected)
    with pytest.raises(InputError, match="unknown node id '5'"):
        estimator.explain([5])
    assert not np.array_equal(estimator.fit(X, Y[::-1]).feature_importances_, importances[:-1])


def test_command_reports_the_columns_as_the_user_wrote_them(cli):
    nodes = build_node_table()[["id", "f0", "label"]]
    nodes["=town"] = np.where(np.arange(N) % 7, CLASS_NAMES[(Y + 1) % 3], "other")
    nodes["vector"] = [str(row) for row in X[:, 1:4].tolist()]
    nodes.loc[::9, "f0"] = np.nan
    options = "--set=epochs=30", "--categorical", "=town", "--directed", "--out=run"
    assert cli(*write_tables(nodes), *options).status == 0
    result = cli("explain", "run", "--node", "n04", "--node", "n09", "--out", "explained")
    assert result.status == 0, result.err
    table = pd.read_csv("explained/importance.csv")
    assert list(table) == ["kind", "name", "importance"]
    assert table["importance"].is_monotonic_decreasing
    assert set(table["name"][table["kind"] == "column"]) == {"f0", "'=town", "vector"}
    assert set(table["name"][table["kind"] == "graph"]) == {"outgoing", "incoming", "feature"}
    table = pd.read_csv("explained/explanations.csv")
    assert list(table) == ["node", "kind", "name", "effect"]
    assert set(table["node"]) == {"n04", "n09"}
    pictures = sorted(path.name for path in Path("explained").glob("*.png"))
    assert pictures == ["importance.png", "node-1-n04.png", "node-2-n09.png"]

    expected = cli("explain", "run", "--node=n04", "--json").json["nodes"]
    shuffled = write_tables(nodes[::-1].drop(columns="label"), prefix="new-")
    assert cli("explain", "run", *shuffled, "--node=n04", "--json").json["nodes"] == expected
    assert "unknown node id 'n90'" in cli("explain", "run", "--node=n90", "--out=other").error
    assert not Path("other").exists()
    assert "requires at least one --node" in cli("explain", "run", "--no-importance").error


@pytest.mark.parametrize("options", [["--task=multi-label"], ["--folds=3"]])
def test_explained_output_is_the_saved_prediction(options, cli):
    labels = np.eye(3, dtype=int)[Y] if "--folds=3" not in options else Y
    np.savez("graph.npz", x=X, y=labels, edges=PAIRS)
    assert cli("-d", "graph.npz", *options, "--set=epochs=30", "--out=run").status == 0
    (node,) = cli("explain", "run", "--node=8", "--json").json["nodes"]
    row = pd.read_csv("run/predictions.csv", dtype={"prediction": str}).iloc[8]
    assert node["prediction"] == row["prediction"]
    assert node["output"] == pytest.approx(row[f"probability_{node['prediction']}"], abs=1e-5)
    assert node["effects"]


@pytest.mark.parametrize("model", ["amgcn", "trees"])
def test_accelerator_gives_the_effects_of_the_cpu(model, accelerator):
    settings = SHORT_SETTINGS.get(model, {"epochs": 2})
    estimator = AMGCNClassifier(model, settings=settings, device="cpu", random_state=0)
    expected = estimator.fit(X[:, :2], Y, graph=PAIRS).explain([5], top=1)
    actual = estimator.set_params(device=str(accelerator)).explain([5], X[:, :2], PAIRS, top=1)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
