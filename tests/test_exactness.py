"""AM-GCN against the logs of the authors' code, and against the reference in literal.py."""

import copy
import csv
import pickle
from itertools import islice
from pathlib import Path

import literal
import numpy as np
import pytest
import samples
import torch
import torch.nn.functional as F
from samples import CLASSES, COLUMNS, KNN_PAIRS, PAIRS, TEST, TRAIN, N, X, Y
from torch.testing import assert_close

from layers import GraphConvolution
from models import GCN, SFGCN, Encoder
from utils import Config, accuracy, common_loss, load_data, load_graph, loss_dependence, prepare

LOGGED_KEYS = "loss", "train_accuracy", "test_accuracy", "test_macro_f1"
INPUT_CONVERTERS = {
    "unchanged": lambda tensor: tensor,
    "dense": lambda tensor: tensor.to_dense(),
    "csr": lambda tensor: tensor.to_dense().to_sparse_csr(),
    "prepared": prepare,
}


def build_inputs(device="cpu", symmetric=False):
    """Return the sample's features, topology graph and feature graph as tensors."""
    graphs = [literal.build_propagation(pairs, N, symmetric) for pairs in (PAIRS, KNN_PAIRS)]
    return [tensor.to(device) for tensor in (torch.tensor(X).float(), *graphs)]


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("dataset", ["citeseer", "acm"])
def test_every_epoch_matches_the_authors_logs(dataset, require_dataset, cli):
    require_dataset(dataset)
    lines = Path(__file__).with_name("released_code_logs.csv").read_text().splitlines()
    expected_history = [row for row in csv.DictReader(lines) if row["dataset"] == dataset]
    history = cli("-d", dataset, "-l", 20, "--device", "cpu", "--json").history
    for actual, expected in zip(history, expected_history, strict=True):
        for key in LOGGED_KEYS:
            tolerance = 2e-4 if key == "loss" else 2e-3
            assert actual[key] == pytest.approx(float(expected[key]), abs=tolerance)


@pytest.mark.parametrize(("beta", "theta"), [(1e-6, 0.01), (0.01, 5), (0, 5), (0.01, 0), (0, 0)])
@pytest.mark.parametrize("normalization", ["row", "symmetric"])
@pytest.mark.parametrize("nhid1", [5, 12])  # narrower and wider than the features
def test_optimiser_steps_match_the_reference(beta, theta, normalization, nhid1, device, cli):
    settings = {"beta": beta, "theta": theta, "normalization": normalization, "nhid1": nhid1}
    options = [f"--set={key}={value}" for key, value in (settings | {"epochs": 8}).items()]
    ini_path = samples.write_layout("g")
    history = cli("--config", ini_path, *options, "--device", device, "--json").history
    actual = [[epoch[key] for key in LOGGED_KEYS] for epoch in history]

    torch.manual_seed(7)
    reference = literal.Model(COLUMNS, CLASSES, nhid1, 6, 0.5).to(device)
    optimiser = torch.optim.Adam(reference.parameters(), lr=0.01, weight_decay=5e-4)
    inputs = build_inputs(device, symmetric=normalization == "symmetric")
    labels = torch.tensor(Y, device=device)
    epochs = literal.iterate_epochs(reference, optimiser, inputs, labels, TRAIN, TEST, beta, theta)
    np.testing.assert_allclose(actual, list(islice(epochs, 8)), rtol=2e-4)


@pytest.mark.parametrize("input_format", INPUT_CONVERTERS)
def test_outputs_loss_and_gradients_match_the_reference(input_format, device):
    torch.manual_seed(0)
    reference = literal.Model(COLUMNS, CLASSES, 12, 6, 0.5).to(device)
    torch.manual_seed(0)
    model = SFGCN(COLUMNS, CLASSES, 12, 6, N, 0.5).to(device)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    model.load_state_dict(reference.state_dict())

    torch.manual_seed(1)
    expected = reference(*build_inputs(device))
    torch.manual_seed(1)
    actual = model(*map(INPUT_CONVERTERS[input_format], build_inputs(device)))
    assert_close(actual, expected)

    labels = torch.tensor(Y, device=device)
    loss = literal.compute_loss(actual, labels, TRAIN, 0.1, 10, (common_loss, loss_dependence))
    expected_loss = literal.compute_loss(expected, labels, TRAIN, 0.1, 10)
    assert_close(loss, expected_loss, rtol=1e-4, atol=0)

    loss.backward()
    expected_loss.backward()
    assert_close(get_gradients(model), get_gradients(reference), rtol=1e-3, atol=1e-5)


def test_common_loss_is_accurate_for_nearly_equal_embeddings():
    torch.manual_seed(0)
    u = torch.randn(300, 16)
    v = u + 1e-3 * torch.randn(300, 16)
    expected = literal.compute_consistency(u.double(), v.double()).item()
    assert common_loss(u, v).item() == pytest.approx(expected, rel=1e-2)


def test_paper_loss_scaling_matches_its_equation(cli):
    options = "--set", "loss_scaling=paper", "--set", "beta=50", "--device", "cpu"
    actual = cli("--config", samples.write_layout("g"), *options, "--json").history[0]["loss"]
    torch.manual_seed(7)
    reference = literal.Model(COLUMNS, CLASSES, 12, 6, 0.5)
    output, _, emb1, com1, com2, emb2, _ = reference(*build_inputs())
    u = F.normalize(com1)
    v = F.normalize(com2)
    expected = F.nll_loss(output[TRAIN], torch.tensor(Y[TRAIN]), reduction="sum")
    expected += 0.01 * (u @ u.T - v @ v.T).square().sum()
    expected += (
        50 * (literal.compute_hsic(emb1, com1) + literal.compute_hsic(emb2, com2)) / (N - 1) ** 2
    )
    assert actual == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "setting", ["last_relu=True", "attention=per-channel", "init=kaiming", "knn=paper"]
)
def test_each_variant_changes_the_loss(setting, cli):
    ini_path = samples.write_layout("g")
    default = cli("--config", ini_path, "--json")
    variant = cli("--config", ini_path, "--set", setting, "--json")
    assert default.history[-1]["loss"] != variant.history[-1]["loss"]


def test_last_relu_and_kaiming_initialisation_match_their_equations():
    x, graph, _ = build_inputs()
    gcn = GCN(COLUMNS, 12, 6, 0, last_relu=True, init="kaiming")
    hidden = (graph @ x @ gcn.gc1.weight).relu()
    assert_close(gcn(x, graph), (graph @ hidden @ gcn.gc2.weight).relu())
    assert 0.8 < gcn.gc1.weight.abs().max() / (6 / COLUMNS) ** 0.5 <= 1


def test_per_channel_attention_matches_its_equation():
    attention = Encoder(COLUMNS, 12, 6, 0, shared_attention=False).attention
    z = torch.randn(5, 3, 6)
    linears = [attention.project[0], *attention.others]
    query = attention.project[2].weight[0]
    scores = torch.stack([linears[i](z[:, i]).tanh() @ query for i in range(3)], dim=1)
    assert_close(attention(z)[1][:, :, 0], scores.softmax(1))


def test_each_of_three_graphs_has_a_channel():
    x, *graphs = build_inputs()
    graphs.append(literal.build_propagation(PAIRS[::2], N))
    encoder = Encoder(COLUMNS, 12, 6, 0.5, graphs=3).eval()
    embedding, attention, _ = encoder(x, *graphs)
    specific = [getattr(encoder, f"SGCN{i + 1}")(x, graph) for i, graph in enumerate(graphs)]
    common = sum(encoder.CGCN(x, graph) for graph in graphs) / 3
    assert_close(embedding, (attention * torch.stack([*specific, common], dim=1)).sum(1))


def test_script_written_for_the_authors_code_runs(cli):
    config = Config(samples.write_layout("g"))
    sadj, fadj = load_graph(20, config)
    features, labels, train, test = load_data(config)
    for actual, expected in zip((features, sadj, fadj), build_inputs(), strict=True):
        assert_close(actual.to_dense(), expected.to_dense())
    assert sadj.is_sparse
    assert features.layout == torch.strided
    assert labels.tolist() == list(Y)
    assert train.tolist() == list(TRAIN)
    assert test.tolist() == list(TEST)

    model = SFGCN(
        config.fdim, config.class_num, config.nhid1, config.nhid2, config.n, config.dropout
    )
    score = accuracy(model(features, sadj, fadj)[0], labels)
    assert score.dtype == torch.float64
    assert score.dim() == 0


def test_copied_and_pickled_models_work_and_hold_no_graph():
    model = SFGCN(COLUMNS, CLASSES, 12, 6, N, 0.5).eval()
    initial_size = len(pickle.dumps(model))
    expected = model(*map(prepare, build_inputs()))
    assert len(pickle.dumps(model)) == pytest.approx(initial_size, abs=100)
    for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(clone(*build_inputs()), expected)


def test_in_place_changes_to_input_tensors_take_effect():
    layer = GraphConvolution(COLUMNS, 4, bias=False)
    x, graph, _ = build_inputs()
    original_output = layer(x, graph)
    assert_close(layer(x.mul_(2), graph.mul_(3)), 6 * original_output)
