"""Evaluation by time: nothing later than a node reaches its prediction."""

import io
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from samples import SHORT_SETTINGS, write_tables
from sklearn.metrics import accuracy_score
from sklearn.metrics.pairwise import cosine_similarity, euclidean_distances
from sklearn.model_selection import TimeSeriesSplit

from amgcn.configuration.resolution import filter_model_keys
from amgcn.data.time_splits import partition_by_time
from amgcn.methods import METHODS
from amgcn.methods.ensemble.relations import RelationLabels
from amgcn.neighbors import temporal

pytestmark = pytest.mark.usefixtures("no_report", "short_ensemble")


def generate_tables(seed=0, node_count=200):
    """Return shuffled nodes with tied times, and edges with times and weights."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=node_count)
    nodes = pd.DataFrame(
        {
            "id": [f"n{index}" for index in range(node_count)],
            "time": rng.integers(100, size=node_count),
            **{f"x{index}": rng.normal(labels / 2).round(4) for index in range(5)},
            "colour": rng.choice(["red", "green", "blue"], node_count),
            "label": np.array(["no", "yes"])[labels],
        }
    )
    pairs = rng.integers(node_count, size=(12 * node_count, 2))
    pairs = pairs[(labels[pairs[:, 0]] == labels[pairs[:, 1]]) | (rng.random(len(pairs)) < 0.2)]
    edges = pd.DataFrame(nodes.id.to_numpy()[pairs], columns=["source", "target"])
    delays = rng.choice([0, 0, 0, 5], len(pairs))
    edges["time"] = nodes.time.to_numpy()[pairs].max(axis=1) + delays
    edges["weight"] = rng.integers(1, 4, len(pairs))
    return nodes, edges


def rewrite_future(nodes, edges, time, seed):
    """Change, delete and add the nodes, edges and labels that are later than `time`."""
    rng = np.random.default_rng(seed)
    new_nodes, new_edges = generate_tables(seed + 1, 2 * len(nodes))
    new_nodes["time"] = rng.integers(time + 1, time + 30, len(new_nodes))
    new_nodes["x0"] *= 3
    earlier = nodes[nodes.time <= time]
    new_nodes = new_nodes[~new_nodes.id.isin(earlier.id)].sample(frac=0.4, random_state=seed)
    nodes = pd.concat([earlier, new_nodes])
    new_edges["time"] = rng.integers(time + 1, time + 30, len(new_edges))
    edges = pd.concat([edges[edges.time <= time], new_edges])
    return nodes, edges[edges.source.isin(nodes.id) & edges.target.isin(nodes.id)]


def train_model(cli, model, *options):
    flags = [
        f"--set={key}={value}" for key, value in filter_model_keys(model, SHORT_SETTINGS).items()
    ]
    return cli(*options, *flags, "--model", model, "--out", "run", "--json").json


def predict_probabilities(cli, *options):
    result = cli("predict", "run", *options)
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out), index_col="node").probability_yes


@pytest.mark.parametrize("model", METHODS)
def test_later_data_changes_no_prediction(model, cli):
    nodes, edges = generate_tables()
    train_model(cli, model, *write_tables(nodes, edges), "--time", "time", "--edge-time", "time")
    expected = pd.read_csv("run/predictions.csv", index_col="node")
    for seed, time in enumerate([85, 93]):
        future_nodes, future_edges = rewrite_future(nodes, edges, time, seed)
        tables = write_tables(future_nodes.sample(frac=1, random_state=0), future_edges, "new-")
        ids = nodes.id[nodes.time <= time]
        assert (expected.split[ids] == "test").sum() >= 5
        actual = predict_probabilities(cli, *tables)
        np.testing.assert_allclose(actual[ids], expected.probability_yes[ids], atol=2e-5)


@pytest.mark.parametrize("model", ["amgcn", "auto"])
def test_later_data_changes_no_training(model, cli):
    nodes, edges = generate_tables()
    probabilities = []
    for tables in (nodes, edges), rewrite_future(nodes, edges, 90, seed=0):
        split = pd.cut(tables[0].time, [-1, 60, 80, 200], labels=["train", "validation", "test"])
        options = write_tables(tables[0].assign(split=split), tables[1])
        train_model(cli, model, *options, "--time", "time", "--edge-time", "time")
        table = pd.read_csv("run/predictions.csv", index_col="node")
        probabilities.append(table.probability_yes[nodes.id[nodes.time <= 90]])
        Path("run").rename(f"run{len(probabilities)}")
    np.testing.assert_allclose(*probabilities, atol=2e-5)


@pytest.mark.parametrize("model", ["amgcn", "trees"])
def test_label_that_only_later_edges_reveal_is_at_chance(model, cli):
    rng = np.random.default_rng(0)
    count = 1000
    labels = rng.integers(2, size=count)
    # Each labelled node links to a later, unlabelled node whose feature is its label.
    nodes = pd.DataFrame(
        {
            "id": range(2 * count),
            "moment": np.append(np.arange(count), np.arange(count) + 0.5),
            "x": np.append(np.zeros(count), 2 * labels - 1) + rng.normal(0, 0.1, 2 * count),
            "label": [*np.array(["no", "yes"])[labels], *[""] * count],
        }
    )
    edges = pd.DataFrame({"source": range(count), "target": range(count, 2 * count)})
    options = *write_tables(nodes, edges), "--model", model, "--json"
    if model == "amgcn":
        options += "--set", "epochs=25", "--set", "nhid1=16", "--set", "lr=0.03"
    assert cli(*options, "--ignore", "moment").json["roc_auc"] > 0.95
    assert cli(*options, "--time", "moment").json["roc_auc"] == pytest.approx(0.5, abs=0.12)


def test_backtest_has_the_folds_of_scikit_learn(cli):
    nodes, edges = generate_tables(node_count=120)
    nodes["time"] = pd.date_range("2020-01-01", periods=len(nodes))
    tables = write_tables(nodes, edges[["source", "target"]])
    result = cli(*tables, "--time", "time", "--folds", 3, "--set", "epochs=3", "--out", "run")
    table = pd.read_csv("run/predictions.csv")
    for fold, (_, test) in enumerate(TimeSeriesSplit(3).split(nodes), 1):
        np.testing.assert_array_equal(np.flatnonzero(table.fold == fold), test)
        first, last = nodes.time.dt.date[test[[0, -1]]]
        (line,) = (line for line in result.out.splitlines() if f"{first} to {last}" in line)
        assert f"{100 * accuracy_score(table.label[test], table.prediction[test]):.2f}" in line
    # The saved model is that of the last fold.
    np.testing.assert_allclose(
        predict_probabilities(cli)[90:], table.probability_yes[90:], atol=1e-5
    )


def test_random_split_of_dated_data_is_reported_beside_the_score(cli):
    nodes, _ = generate_tables()
    nodes["joined"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(nodes.pop("time"), "D")
    nodes.to_csv("nodes.csv", index=False)
    options = "--nodes", "nodes.csv", "--model", "mlp", "--set", "epochs=2"
    assert "random split, although 'joined'" in cli(*options).out.splitlines()[-1]
    assert "random" not in cli(*options, "--time", "joined").out


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"split": ["train", "test"] * 100}, [], "does not follow time"),
        ({"time": [1, 2] * 100}, [], "as many distinct times"),
        ({}, ["--group", "colour"], "cannot be combined with --group"),
        ({}, ["--select", "test"], "--time cannot be combined"),
    ],
)
def test_contradictions_are_rejected(columns, options, expected, cli):
    generate_tables()[0].assign(**columns).to_csv("nodes.csv", index=False)
    assert expected in cli("--nodes", "nodes.csv", "--time", "time", *options).error


def test_rows_without_ids_are_recognised_by_their_past(cli):
    nodes, _ = generate_tables()
    nodes = nodes.drop(columns="id")
    nodes.to_csv("nodes.csv", index=False)
    train_model(cli, "auto", "--nodes", "nodes.csv", "--relation", "colour", "--time", "time")
    expected = pd.read_csv("run/predictions.csv")[nodes.time <= 90]
    later = generate_tables(1, 30)[0].drop(columns="id").assign(time=150)
    pd.concat([later, nodes[nodes.time <= 90]]).to_csv("today.csv", index=False)
    document = cli("predict", "run", "--nodes", "today.csv", "--out", "scored", "--json").json
    actual = pd.read_csv("scored/predictions.csv")[len(later) :]
    np.testing.assert_allclose(actual.probability_yes, expected.probability_yes, atol=2e-5)
    assert actual.split.tolist() == expected.split.tolist()
    assert document["by_origin"]["new"]["scored_nodes"] == len(later)
    assert document["by_origin"]["old"]["scored_nodes"] == (expected.split == "test").sum()


@pytest.mark.parametrize("seed", range(5))
def test_periods_are_consecutive_and_keep_ties_together(seed):
    rng = np.random.default_rng(seed)
    times = np.append(rng.zipf(1.5, 60).clip(max=9), [1, 2, 3, 4]).astype(float)
    periods = partition_by_time(np.arange(len(times)), times, rng.random(4) + 0.1)
    assert sorted(np.concatenate(periods)) == list(range(len(times)))
    assert all(times[a].max() < times[b].min() for a, b in pairwise(periods))


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("cosine", [True, False])
def test_earlier_neighbours_match_scikit_learn(layout, cosine, monkeypatch):
    monkeypatch.setattr(temporal, "BLOCK_SIZE", 64)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 6)).astype(np.float32)
    times = rng.permutation(300).astype(float)
    scores = cosine_similarity(features) if cosine else -euclidean_distances(features)
    scores[times[:, None] <= times] = -np.inf
    expected = {
        (node, other)
        for node, row in enumerate(scores)
        for other in np.argsort(-row)[:3]
        if np.isfinite(row[other])
    }
    pairs = temporal.find_earlier_neighbours(layout(features), times, 3, cosine)
    assert set(map(tuple, pairs)) == expected


@pytest.mark.parametrize("has_times", [True, False])
def test_relation_labels_match_the_dense_equation(has_times):
    rng = np.random.default_rng(0)
    incidence = (rng.random((40, 6)) < 0.3).astype(np.float32)
    times = rng.integers(10, size=40).astype(float)
    labels = np.column_stack([rng.integers(2, size=40), np.ones(40)]) * (rng.random((40, 1)) < 0.6)
    is_visible = times[:, None] > times if has_times else np.ones((40, 40))
    positives, counts = np.einsum("ij,je,jc->cie", is_visible, incidence, labels)
    weights = incidence / incidence.sum(axis=1, keepdims=True).clip(min=1)
    expected = [(positives + 0.3) / (counts + 1) - 0.3, np.log1p(counts)]
    relation = RelationLabels(sp.csr_array(incidence), times if has_times else None)
    np.testing.assert_allclose(
        relation.summarise_labels(labels, np.array([0.3])), (weights * expected).sum(2).T, atol=1e-5
    )
