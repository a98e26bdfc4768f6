"""The validation of new data against the training data in `predict`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from new_data import read_probabilities
from samples import IDS, PAIRS, N, X, Y, write_tables
from tabular import EDGES, NODES

pytestmark = pytest.mark.usefixtures("no_report")

TRAIN_OPTIONS = "--set", "epochs=8", "--out", "run", "--json"
CATEGORICAL_NODES = NODES.assign(
    zone=np.resize([10, 20], N), member=np.resize(["yes", "no", "no", "no"], N)
)


def read_sorted_probabilities(output_directory):
    return read_probabilities(output_directory).sort_index()


def run_predict(cli, nodes=None, edges=None, options=()):
    return cli("predict", "run", *write_tables(nodes, edges, "new_"), "--json", *options)


def test_equivalent_values_match_and_unexpected_values_are_reported(cli):
    nodes = CATEGORICAL_NODES
    document = cli(
        *write_tables(nodes.assign(label=Y)), "--categorical", "zone", *TRAIN_OPTIONS
    ).json

    reformatted = nodes.assign(
        zone=nodes.zone * 1.0, member=nodes.member.str.title(), label=Y * 1.0
    )
    result = run_predict(cli, reformatted, options=["--out", "new"])
    assert result.json["accuracy"] == document["accuracy"]
    pd.testing.assert_frame_equal(
        read_sorted_probabilities("new"), read_sorted_probabilities("run")
    )

    partly_unseen = nodes.assign(zone=[30, 30, *nodes.zone[2:]])
    assert "2 of the 90 values of zone are new" in run_predict(cli, partly_unseen).err
    assert "values of member are new" in run_predict(cli, nodes.assign(member="ja")).error
    assert "'f2' has no values" in run_predict(cli, nodes.assign(f2=np.nan)).error
    assert "'f2' has a mean more than" in run_predict(cli, nodes.assign(f2=1000 * X[:, 2])).err
    assert "no effect" in run_predict(cli, nodes, options=["--categorical", "f1"]).error
    assert "no effect" in run_predict(cli, nodes, options=["--label", "lable"]).error


def test_featureless_model_rejects_new_ids(cli):
    assert cli(*write_tables(NODES[["id", "label"]]), *TRAIN_OPTIONS).status == 0
    assert "ids are new" in run_predict(cli, NODES[["id"]] + "x", EDGES + "x").error


def test_amgcn_plus_matches_nodes_by_id(cli):
    assert cli(*write_tables(), "--model", "amgcn-plus", *TRAIN_OPTIONS).status == 0
    assert run_predict(cli, NODES.round(3)[::-1], options=["--out", "new"]).status == 0
    assert (pd.read_csv("new/predictions.csv").attention_links > 0).all()
    np.testing.assert_allclose(
        read_sorted_probabilities("new"), read_sorted_probabilities("run"), atol=0.02
    )


def test_unrelated_graph_may_reuse_integer_ids(cli):
    edges = pd.DataFrame(PAIRS, columns=["source", "target"])
    assert cli(*write_tables(NODES.assign(id=range(N)), edges), *TRAIN_OPTIONS).status == 0
    rng = np.random.RandomState(0)
    new_nodes = NODES.assign(id=rng.permutation(N), **{f"f{i}": rng.rand(N) for i in range(8)})
    new_edges = pd.DataFrame(rng.randint(N, size=(300, 2)), columns=["u", "v"])
    result = run_predict(cli, new_nodes, new_edges)
    assert result.json["scored_nodes"] == N
    assert "other nodes" in result.err


def test_missing_edge_weights_are_rejected(cli):
    options = write_tables(None, EDGES.assign(score=1 + PAIRS[:, 0]))
    assert cli(*options, "--weight=score", *TRAIN_OPTIONS).json
    assert "score" in run_predict(cli).error


def test_swapped_graphs_are_rejected(cli):
    for name, edges in ("cites", EDGES), ("likes", EDGES[:40]), ("a", EDGES), ("b", EDGES[:40]):
        Path(f"{name}.csv").write_text(edges.to_csv(index=False))
    node_options = write_tables()[:2]
    assert cli(*node_options, "--edges=cites.csv", "--edges=likes.csv", *TRAIN_OPTIONS).status == 0

    command = "predict", "run", *node_options
    for first, second in ("likes", "cites"), ("a", "b"):  # matched by name, then by position
        options = f"--edges={first}.csv", f"--edges={second}.csv", "--out", first
        assert cli(*command, *options).status == 0
        pd.testing.assert_frame_equal(
            read_sorted_probabilities(first), read_sorted_probabilities("run")
        )
    assert "swapped" in cli(*command, "--edges=b.csv", "--edges=a.csv").error
    assert "2 graph(s)" in cli(*command).error


def test_modified_training_file_is_reported(cli):
    assert cli(*write_tables(CATEGORICAL_NODES), *TRAIN_OPTIONS).status == 0
    assert "changed" not in cli("predict", "run").err
    write_tables(CATEGORICAL_NODES.assign(f1=X[::-1, 1]))
    assert "changed" in cli("predict", "run").err


@pytest.mark.parametrize("has_graph", [True, False])
def test_only_held_out_nodes_are_scored_in_any_row_order(has_graph, cli):
    def write_arrays(path, order):
        edges = {"edges": np.argsort(order)[PAIRS]} if has_graph else {}
        np.savez(path, x=X[order], y=Y[order], **edges)

    write_arrays("original.npz", np.arange(N))
    write_arrays("reversed.npz", np.arange(N)[::-1])
    expected_accuracy = cli("-d", "original.npz", *TRAIN_OPTIONS).json["accuracy"]
    for path in "original.npz", "reversed.npz":
        document = cli("predict", "run", "-d", path, "--json").json
        assert document["scored_nodes"] == 18
        assert document["accuracy"] == expected_accuracy


def test_indistinguishable_nodes_are_not_scored(cli):
    np.savez("original.npz", x=np.eye(3)[Y], y=Y)
    np.savez("reversed.npz", x=np.eye(3)[Y[::-1]], y=Y[::-1])
    assert cli("-d", "original.npz", *TRAIN_OPTIONS).status == 0
    assert cli("predict", "run", "-d", "reversed.npz", "--json").json["scored_nodes"] == 0


def test_text_and_list_columns_keep_their_training_types(cli):
    nodes = NODES.assign(
        about=[f"of {IDS[i]} and {IDS[i - 1]}" for i in range(N)],
        tags=[[f"t{i % 5}", f"u{i % 7}"][: 1 + i % 2] for i in range(N)],
    )
    assert cli(*write_tables(nodes), *TRAIN_OPTIONS).status == 0
    batch = pd.concat([nodes[:4].assign(tags="['t1', 'new']"), nodes[4:12]])
    assert len(run_predict(cli, batch, EDGES[:0]).json["predictions"]) == 12
