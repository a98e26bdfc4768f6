"""Matching the nodes of new data to those of the training graph."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from new_data import make_graph, short_ensemble  # noqa: F401
from samples import write_tables

from amgcn import AMGCNClassifier, InputError
from amgcn.artifacts.identity import Sketch, compute_keyed_order
from amgcn.artifacts.matching import MatchStatus, classify_match

pytestmark = pytest.mark.usefixtures("no_report")

NODES, EDGES = make_graph(0)
TRAIN_OPTIONS = "--set", "epochs=10", "--out", "run", "--json"


def run_predict(cli, nodes, edges, *options):
    return cli("predict", "run", *write_tables(nodes, edges, "new_"), "--json", *options)


def classify_arrays(training_arrays, new_arrays, rows):
    """Return the match status of `rows`. Both arguments are (features, degrees) pairs."""
    features, degrees = (
        Sketch.fit(training_values).compute_similarity(new_values[rows], rows)
        for training_values, new_values in zip(training_arrays, new_arrays, strict=True)
    )
    return classify_match(features, degrees)


@pytest.mark.parametrize("node_count", [20, 100, 1000])
@pytest.mark.parametrize("rank", [1, 8])
def test_match_status_has_no_false_positives_or_false_negatives(rank, node_count):
    rng = np.random.default_rng(0)
    rows = np.arange(node_count)
    unrelated_statuses = []
    related_statuses = []
    for _ in range(100):
        mixing_matrix = rng.normal(size=(rank, 8))
        training, unrelated = (
            (rng.normal(size=(node_count, rank)) @ mixing_matrix, rng.normal(size=(node_count, 1)))
            for _ in range(2)
        )
        noisy = training[0] + 0.01 * unrelated[0], training[1]
        unrelated_statuses.append(classify_arrays(training, unrelated, rows))
        related_statuses.append(classify_arrays(training, noisy, rows))
        related_statuses.append(classify_arrays(training, training, rows[: node_count * 6 // 10]))
    assert unrelated_statuses.count(MatchStatus.SAME) == 0
    assert related_statuses.count(MatchStatus.DIFFERENT) == 0
    if node_count == 1000:
        assert unrelated_statuses.count(MatchStatus.DIFFERENT) >= 95
        assert related_statuses.count(MatchStatus.SAME) >= 190


def test_keyed_order_depends_only_on_the_set_of_rows():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 1)).astype(np.float32)
    shuffled = features[rng.permutation(500)]
    digest, order = compute_keyed_order(features)
    shuffled_digest, shuffled_order = compute_keyed_order(sp.csr_array(shuffled))
    assert digest == shuffled_digest
    assert np.array_equal(features[order], shuffled[shuffled_order])
    assert abs(np.corrcoef(features[order, 0], np.arange(500))[0, 1]) < 0.15
    assert compute_keyed_order(np.vstack([features, features[:1]])) is None


@pytest.mark.slow
def test_reused_ids_are_new_nodes_and_auto_keeps_the_accuracy_of_amgcn(cli):
    accuracy = {}
    for model in "amgcn", "auto":
        assert cli(*write_tables(NODES, EDGES), "--model", model, "--out", model).status == 0
        for prefix in "n", "m":  # "n" reuses the ids of the training graph
            options = write_tables(*make_graph(1, prefix), "new_")
            document = cli("predict", model, *options, "--json").json
            assert document["new_nodes"] == document["scored_nodes"] == len(NODES)
            accuracy[model, prefix] = document["accuracy"]
    assert accuracy["auto", "n"] == accuracy["auto", "m"] >= accuracy["amgcn", "n"] - 0.03


@pytest.mark.parametrize("model", ["amgcn-plus", "propagation"])
def test_equal_edges_with_different_features_require_an_option(model, cli):
    assert cli(*write_tables(NODES, EDGES), "--model", model, "--out", "run").status == 0
    new_nodes, _ = make_graph(1)
    message = run_predict(cli, new_nodes, EDGES).error
    assert "--same-graph" in message
    assert "--new-graph" in message
    assert run_predict(cli, new_nodes, EDGES, "--same-graph").json["scored_nodes"] == 48
    result = run_predict(cli, new_nodes, EDGES, "--new-graph")
    if model == "propagation":
        assert "only score the graph it was trained on" in result.error
    else:
        assert result.json["scored_nodes"] == len(NODES)


def test_ambiguous_nodes_are_predicted_but_not_scored_if_the_model_ignores_identity(cli):
    assert cli(*write_tables(NODES, EDGES), *TRAIN_OPTIONS).status == 0
    result = run_predict(cli, make_graph(1)[0], EDGES, "--out", "scored")
    assert result.json["scored_nodes"] == 0
    assert "--same-graph" in result.err
    assert pd.read_csv("scored/predictions.csv").split.isna().all()


def test_new_ids_are_new_nodes_even_with_equal_features(cli):
    assert cli(*write_tables(NODES, EDGES), *TRAIN_OPTIONS).status == 0
    result = run_predict(cli, NODES.assign(id=NODES.id + "x"), EDGES + "x", "--out", "scored")
    assert result.json["new_nodes"] == len(NODES)
    assert pd.read_csv("scored/predictions.csv").split.isna().all()


def test_estimator_accepts_same_graph():
    features, new_features = (make_graph(seed)[0][list("abcde")].to_numpy() for seed in (0, 1))
    edge_index = EDGES.map(lambda node_id: int(node_id[1:])).to_numpy().T
    classifier = AMGCNClassifier("amgcn-plus", epochs=10, random_state=0)
    classifier.fit(features, NODES.label.to_numpy(), graph=edge_index)
    with pytest.raises(InputError, match="same_graph"):
        classifier.predict(new_features, edge_index)
    assert not np.allclose(
        classifier.predict_proba(new_features, edge_index, same_graph=True),
        classifier.predict_proba(new_features, edge_index, same_graph=False),
    )


def test_new_nodes_of_a_training_group_are_not_scored(cli):
    nodes = NODES.assign(patient=[f"p{index // 8}" for index in range(len(NODES))])
    document = cli(*write_tables(nodes, EDGES), "--group", "patient", *TRAIN_OPTIONS).json
    test_count = document["runs"][0]["nodes"]["test"]
    extended_nodes = pd.concat([nodes, nodes.assign(id=nodes.id + "b")])
    assert run_predict(cli, extended_nodes, EDGES).json["scored_nodes"] == 2 * test_count
    ungrouped_nodes = extended_nodes.drop(columns="patient")
    assert run_predict(cli, ungrouped_nodes, EDGES).json["scored_nodes"] == test_count
