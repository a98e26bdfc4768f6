"""Every model and task on the GPU or, without one, on a simulated device."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from samples import CLASS_NAMES, IDS, PAIRS, SHORT_SETTINGS, N, X, Y, build_node_table, write_tables

from amgcn import AMGCNClassifier
from amgcn.configuration.resolution import filter_model_keys
from amgcn.methods import METHODS

pytestmark = [pytest.mark.usefixtures("no_report", "short_ensemble"), pytest.mark.slow]

LABELS_BY_TASK = {
    "classification": CLASS_NAMES[Y],
    "multi-label": np.array(["a", "b", "a;b"])[Y],
    "regression": 10 * Y + X[:, 0],
}
EDITED_MODEL = """
import torch.nn.functional as F
from torch import nn
from amgcn import SFGCN

class Edited(SFGCN):
    def __init__(self, nfeat, nclass, *sizes):
        super().__init__(nfeat, nclass, *sizes)
        self.skip = nn.Linear(nfeat, nclass)

    def forward(self, x, sadj, fadj):
        assert x.device == sadj.device == self.skip.weight.device
        output, *others = super().forward(F.dropout(x, 0.2, self.training), sadj, fadj)
        return (output + self.skip(x)).log_softmax(dim=1), *others
"""
WORD_IDS = np.random.default_rng(0).integers(200, size=(N, 12))
TEXT_NODES = pd.DataFrame(
    {
        "id": IDS,
        "title": [" ".join(f"w{word}" for word in row) for row in 3 * WORD_IDS + Y[:, None]],
        "label": np.where(np.arange(N) < 48, CLASS_NAMES[Y], ""),
    }
)


def read_estimates(file):
    table = pd.read_csv(file)
    probabilities = table.filter(like="probability_")
    return table[["prediction"]] if probabilities.empty else probabilities


def train_and_predict(cli, device, model, *options):
    """Train on `device`; require the same predictions from the saved model there and on the CPU."""
    settings = filter_model_keys(model, SHORT_SETTINGS)
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    result = cli(*flags, *options, "--model", model, "--device", device, "--out", "run", "--json")
    assert result.json["device"] == str(device)
    assert "dropped" not in result.err, result.err
    expected = read_estimates("run/predictions.csv")
    for scoring_device in device, "cpu":
        scored = cli("predict", "run", "--model", model, "--device", scoring_device)
        assert scored.status == 0, scored.err
        pd.testing.assert_frame_equal(read_estimates(io.StringIO(scored.out)), expected, atol=2e-3)
    return result.json


def test_device_rejects_tensors_on_another_device(accelerator):
    on_device = torch.ones(3, device=accelerator)
    with pytest.raises(RuntimeError, match="device"):
        on_device + torch.ones(3)
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(3)[on_device.long()]
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(on_device)


@pytest.mark.parametrize("model", METHODS)
@pytest.mark.parametrize("task", LABELS_BY_TASK)
def test_every_model_trains_on_every_task(task, model, cli, accelerator):
    tables = write_tables(build_node_table().assign(label=LABELS_BY_TASK[task]))
    train_and_predict(cli, accelerator, model, *tables, "--task", task)


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus", "gat", "auto"])
def test_sparse_features_and_directed_edges(model, cli, accelerator):
    options = *write_tables(TEXT_NODES), "--text", "title", "--directed"
    (run,) = train_and_predict(cli, accelerator, model, *options)["runs"]
    if model == "auto":
        assert {"student", "amgcn-plus"} <= {member["name"] for member in run["channels"]}


def test_saved_consistent_member_predicts_on_the_device(cli, accelerator):
    directory = Path(__file__).with_name("stored") / "format-2"
    tables = "--nodes", directory / "text.csv", "--edges", directory / "edges.csv"
    result = cli("predict", directory / "auto-text.pt", *tables, "--device", accelerator)
    assert result.status == 0, result.err
    expected = read_estimates(directory / "auto-text.expected.csv")
    pd.testing.assert_frame_equal(read_estimates(io.StringIO(result.out)), expected, atol=2e-3)


@pytest.mark.parametrize("model", ["amgcn", "gcn", "knn-gcn", "mlp", "deep"])
@pytest.mark.parametrize("nodes", [build_node_table(), TEXT_NODES], ids=["dense", "sparse"])
def test_mini_batch_training(nodes, model, cli, accelerator):
    train_and_predict(cli, accelerator, model, *write_tables(nodes), "--set", "batch_size=8")


@pytest.mark.parametrize("batch_size", [0, 8])
@pytest.mark.parametrize("nodes", [build_node_table(), TEXT_NODES], ids=["dense", "sparse"])
def test_edited_model_trains(nodes, batch_size, cli, accelerator):
    Path("mine.py").write_text(EDITED_MODEL)
    options = *write_tables(nodes), "--set", f"batch_size={batch_size}"
    train_and_predict(cli, accelerator, "mine.py:Edited", *options)


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus", "propagation", "auto"])
def test_estimator_accepts_device_tensors_and_sample_weights(model, accelerator):
    features = torch.tensor(X, device=accelerator)
    edge_index = torch.tensor(PAIRS.T, device=accelerator)
    settings = filter_model_keys(model, SHORT_SETTINGS)
    classifier = AMGCNClassifier(model, settings=settings, device=str(accelerator), random_state=0)
    classifier.fit(features, Y, graph=edge_index, sample_weight=np.arange(N) % 4)
    probabilities = classifier.predict_proba(features, edge_index)
    np.testing.assert_allclose(probabilities, classifier.label_distributions_, atol=2e-3)
