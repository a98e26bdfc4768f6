"""Labels that become inputs after training: validation labels, and `predict --known-labels`."""

import io

import numpy as np
import pandas as pd
import pytest
from samples import write_tables

pytestmark = pytest.mark.usefixtures("no_report")

COUNT = 300


def write_pairs(labelled_parts):
    """Write pairs of linked nodes with equal labels and uninformative features.

    The first 100 pairs are for training. `labelled_parts` has the parts of each later pair's nodes.
    """
    rng = np.random.default_rng(0)
    truth = rng.choice(["no", "yes"], COUNT).repeat(2)
    parts = np.concatenate(
        [["train"] * 200, ["train", "validation"] * 50, np.resize(labelled_parts, 300)]
    )
    nodes = pd.DataFrame({"id": range(2 * COUNT), "x": rng.normal(size=2 * COUNT), "split": parts})
    nodes["label"] = np.where(parts == "", "", truth)
    edges = pd.DataFrame({"source": range(0, 2 * COUNT, 2), "target": range(1, 2 * COUNT, 2)})
    return write_tables(nodes, edges), truth


def read_predictions(cli, *options):
    result = cli("predict", "run", *options)
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))


def test_validation_labels_reach_unlabelled_nodes_but_no_test_node(cli):
    tables, truth = write_pairs(["validation", "", "validation", "test"])
    document = cli(*tables, "--model", "trees", "--out", "run", "--json").json
    table = pd.read_csv("run/predictions.csv")
    is_unlabelled = table.label.isna()
    assert (table.prediction == truth)[is_unlabelled].mean() > 0.9
    assert document["accuracy"] < 0.7
    np.testing.assert_allclose(
        read_predictions(cli).probability_yes, table.probability_yes, atol=1e-6
    )


@pytest.mark.parametrize("model", ["trees", "propagation"])
def test_known_labels_are_inputs_and_are_not_scored(model, cli):
    tables, truth = write_pairs(["test"])
    assert cli(*tables, "--model", model, "--out", "run", "--json").json["accuracy"] < 0.7
    known = np.arange(COUNT, 2 * COUNT, 2)
    pd.DataFrame({"id": known, "label": truth[known]})[::-1].to_csv(
        "known.csv", index=False, sep=";"
    )
    document = cli("predict", "run", "--known-labels", "known.csv", "--json").json
    assert document["scored_nodes"] == len(known)
    assert document["accuracy"] > 0.9
    assert set(read_predictions(cli, "--known-labels", "known.csv").split[known]) == {"known"}


def test_known_labels_reach_no_earlier_node(cli):
    tables, truth = write_pairs(["test"])
    nodes = pd.read_csv("nodes.csv").drop(columns="split")
    nodes.assign(time=nodes.id).to_csv("nodes.csv", index=False)
    assert cli(*tables, "--time", "time", "--model", "propagation", "--out", "run").status == 0
    expected = read_predictions(cli)
    pd.DataFrame({"id": [551, 560], "label": truth[[551, 560]]}).to_csv("known.csv", index=False)
    actual = read_predictions(cli, "--known-labels", "known.csv")
    assert np.flatnonzero(actual.probability_yes != expected.probability_yes).tolist() == [
        551,
        560,
        561,
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,verdict\n301,yes\n302,no\n", "a column named 'label'"),
        ("id,label\nnobody,yes\nnothing,no\n", "unknown node id"),
    ],
)
def test_unusable_known_labels_are_rejected(text, expected, cli, tmp_path):
    cli(*write_pairs(["test"])[0], "--model", "propagation", "--out", "run")
    (tmp_path / "known.csv").write_text(text)
    assert expected in cli("predict", "run", "--known-labels", "known.csv").error


def test_model_that_reads_no_labels_says_so(cli, tmp_path):
    cli(*write_pairs(["test"])[0], "--model", "mlp", "--set", "epochs=1", "--out", "run")
    (tmp_path / "known.csv").write_text("id,label\n301,yes\n")
    assert "reads no labels" in cli("predict", "run", "--known-labels", "known.csv").err
