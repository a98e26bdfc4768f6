"""The key `channels` disables channels of AM-GCN, in both implementations and in saved models."""

import subprocess
import sys
from pathlib import Path

import literal
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from samples import (
    CLASSES,
    COLUMNS,
    KNN_PAIRS,
    PAIRS,
    TRAIN,
    N,
    X,
    Y,
    build_edge_table,
    copy_project,
    write_layout,
    write_tables,
)

from amgcn import SFGCN, AMGCNClassifier
from amgcn.artifacts.migrations import FORMAT_2_SOURCES
from amgcn.methods.channels import CHANNELS_KEY

pytestmark = pytest.mark.usefixtures("no_report")

SUBSETS = ["topology", "feature", "common", "topology+feature", "topology+common", "feature+common"]
SMALL_MODEL = "--set=epochs=3", "--set=nhid1=6", "--set=nhid2=4", "--json"
CUSTOM_MODELS_SOURCE = """
from amgcn import SFGCN

class Unchanged(SFGCN):
    pass

class FixedConstructor(SFGCN):
    def __init__(self, nfeat, nclass, nhid1, nhid2, n, dropout):
        super().__init__(nfeat, nclass, nhid1, nhid2, n, dropout)

class DiscardedOptions(SFGCN):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes)

class OwnWidth(SFGCN):
    def __init__(self, *sizes, channels=16, **options):
        super().__init__(*sizes, **options)
        assert channels == 5

class OwnTuple(SFGCN):
    def __init__(self, *sizes, channels=(8, 4), **options):
        super().__init__(*sizes, **options)
        assert channels == (8, 4)

class GraphReader(SFGCN):
    def forward(self, x, sadj, fadj):
        assert fadj.to_dense().sum() > 0
        return super().forward(x, sadj, fadj)
"""


@pytest.fixture(autouse=True)
def write_custom_models(cli):
    Path("custom.py").write_text(CUSTOM_MODELS_SOURCE)


def write_two_graphs():
    """Write a node table and the graphs `cites` and `likes`, and return their options."""
    build_edge_table().to_csv("cites.csv", index=False)
    build_edge_table()[::2].to_csv("likes.csv", index=False)
    return *write_tables()[:2], "--edges", "cites.csv", "--edges", "likes.csv"


def compute_reference_losses(names, epoch_count):
    """Train the channels `names` with dense matrices and the settings of `samples.INI`."""
    torch.manual_seed(7)
    model = SFGCN(COLUMNS, CLASSES, 12, 6, N, 0.5)  # supplies only the initial weights
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    x = torch.tensor(X).float()
    graphs = {
        "topology": literal.build_propagation(PAIRS, N).to_dense(),
        "feature": literal.build_propagation(KNN_PAIRS, N).to_dense(),
    }

    def apply_gcn(gcn, graph):
        hidden = F.dropout((graph @ x @ gcn.gc1.weight + gcn.gc1.bias).relu(), 0.5)
        return graph @ hidden @ gcn.gc2.weight + gcn.gc2.bias

    losses = []
    for _ in range(epoch_count):
        specific = {}
        common = {}
        if "topology" in names:
            specific["topology"] = apply_gcn(model.SGCN1, graphs["topology"])
        if "common" in names:
            common = {name: apply_gcn(model.CGCN, graph) for name, graph in graphs.items()}
        if "feature" in names:
            specific["feature"] = apply_gcn(model.SGCN2, graphs["feature"])
        channels = list(specific.values())
        loss = 0
        if common:
            channels.append(sum(common.values()) / 2)
            loss += 0.5 * literal.compute_consistency(*common.values())
            for name, embedding in specific.items():
                loss += 1e-3 * literal.compute_hsic(embedding, common[name]) / len(specific)
        z = torch.stack(channels, dim=1)
        output = model.MLP((model.attention.project(z).softmax(dim=1) * z).sum(dim=1))
        loss += F.nll_loss(output[TRAIN], torch.tensor(Y)[TRAIN])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("model", ["amgcn", "custom.py:Unchanged"])
@pytest.mark.parametrize("channels", SUBSETS)
def test_training_matches_a_dense_reference(channels, model, cli):
    options = "--config", write_layout("data"), "--set=beta=1e-3", "--set=theta=0.5", "--json"
    (run,) = cli(*options, "--model", model, f"--set=channels={channels}").json["runs"]
    expected = compute_reference_losses(channels.split("+"), 4)
    np.testing.assert_allclose([epoch["loss"] for epoch in run["history"]], expected, rtol=1e-4)
    assert list(run["attention"]) == channels.split("+")
    assert sum(run["attention"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("channels", "settings"),
    [
        ("likes_incoming+common", ["attention=per-channel", "loss_scaling=paper"]),
        ("cites+feature", ["attention=per-channel"]),
        ("outgoing+common", ["batch_size=16", "neighbours=0", "dropout=0"]),
        ("feature", ["batch_size=16", "neighbours=0", "dropout=0"]),
    ],
)
def test_implementations_and_saved_models_agree_on_directed_graphs(channels, settings, cli):
    options = [*write_two_graphs(), "--directed", *SMALL_MODEL, f"--set=channels={channels}"]
    options += [f"--set={setting}" for setting in settings]
    staged = cli(*options, "--out", "staged").history
    plain = cli(*options, "--model", "custom.py:Unchanged", "--out", "plain").history
    np.testing.assert_allclose(*([e["loss"] for e in run] for run in (staged, plain)), rtol=1e-4)
    assert cli("predict", "staged", "--out", "scored").status == 0
    expected = pd.read_csv("staged/predictions.csv")
    for directory in "plain", "scored":
        actual = pd.read_csv(f"{directory}/predictions.csv")
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("channels", "options", "expected"),
    [
        ("topology", [], ["cites", "likes"]),
        ("common+likes", [], ["likes", "common"]),
        ("likes", ["--directed"], ["likes_outgoing", "likes_incoming"]),
        ("incoming", ["--directed"], ["cites_incoming", "likes_incoming"]),
    ],
)
def test_name_selects_its_channels(channels, options, expected, cli):
    result = cli(*write_two_graphs(), *options, *SMALL_MODEL, f"--set=channels={channels}")
    assert list(result.json["runs"][0]["attention"]) == expected


def test_listing_every_channel_equals_all(cli):
    listed = cli(*SMALL_MODEL, "--set=channels=topology+feature+common")
    assert listed.history == cli(*SMALL_MODEL).history


def test_equal_sets_parse_to_one_value():
    values = (
        "topology+common",
        "Common + TOPOLOGY",
        "common+topology+common",
        ["common", "topology"],
    )
    assert set(map(CHANNELS_KEY.parse, values)) == {"topology+common"}
    assert CHANNELS_KEY.parse("feature+b+A") == "A+b+feature"
    assert CHANNELS_KEY.parse("ALL") == "all"


@pytest.mark.parametrize("model", ["amgcn", "custom.py:Unchanged"])
@pytest.mark.parametrize("batch_size", [0, 16])
def test_topology_channel_builds_no_knn_graph(model, batch_size, cli, monkeypatch):
    monkeypatch.setattr("amgcn.methods.problem.knn_graph", lambda *_, **__: pytest.fail("built"))
    options = "--model", model, "--set=channels=topology", f"--set=batch_size={batch_size}"
    assert cli(*write_tables(), *SMALL_MODEL, *options).status == 0


def test_feature_channel_does_not_depend_on_the_edges():
    def fit_probabilities(graph):
        classifier = AMGCNClassifier(epochs=3, settings={"channels": "feature"}, random_state=0)
        classifier.fit(X, Y, graph=graph)
        assert classifier.channels_ == ["feature"]
        return classifier.predict_proba(X, graph=graph)

    np.testing.assert_array_equal(fit_probabilities(PAIRS), fit_probabilities(PAIRS[::3]))


@pytest.mark.parametrize(
    ("model", "channels", "message"),
    [
        ("amgcn", "topolgy", "did you mean topology"),
        ("amgcn", "outgoing", "any of topology, feature, common"),
        ("amgcn", "feature,common", "joined by +"),
        ("amgcn", "feature+", "joined by +"),
        ("gcn", "feature", "does not read channels"),
        ("custom.py:FixedConstructor", "feature", "no `disabled_channels` keyword"),
        ("custom.py:DiscardedOptions", "feature", "computes the disabled channels"),
    ],
)
def test_invalid_or_unsupported_value_is_an_error(model, channels, message, cli):
    assert message in cli("--model", model, f"--set=channels={channels}").error


@pytest.mark.parametrize(
    ("class_name", "channels"), [("OwnWidth", 5), ("OwnTuple", "all"), ("GraphReader", "topology")]
)
def test_custom_class_receives_its_own_keyword_and_every_graph(class_name, channels, cli):
    result = cli("--model", f"custom.py:{class_name}", *SMALL_MODEL, f"--set=channels={channels}")
    assert result.json["settings"]["channels"] == channels


@pytest.mark.parametrize("disabled", [(0, 1, 2), (3,)])
def test_constructor_rejects_invalid_indices(disabled):
    with pytest.raises(ValueError, match="disabled_channels"):
        SFGCN(COLUMNS, CLASSES, 12, 6, N, 0.5, disabled_channels=disabled)


def test_released_models_file_trains_and_rejects_the_key():
    copy_project()
    Path("models.py").write_bytes(FORMAT_2_SOURCES["amgcn.models"].read_bytes())
    script = """import main
for setting, expected_status in ("batch_size=16", 0), ("channels=feature", 2):
    assert main.main(["--set", "epochs=1", "--set", setting]) == expected_status
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    assert "channels must be all for SFGCN in models.py, got feature" in process.stderr
