"""AM-GCN+ against a dense implementation of the equations in docs/amgcn-plus.md."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from samples import CLASSES, PAIRS, TRAIN, N, X, Y
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestCentroid, kneighbors_graph
from sklearn.preprocessing import normalize
from torch.testing import assert_close

from amgcn.configuration.resolution import get_base_settings
from amgcn.data.graphs import build_adjacency
from amgcn.methods import plus
from amgcn.methods.base import Rows, Target
from amgcn.methods.plus import AmGcnPlus
from amgcn.methods.plus_inputs import estimate_centroid_skill
from amgcn.methods.problem import Problem
from amgcn.tasks import Classification

GRAPH = build_adjacency(PAIRS, N)
DIRECTED_KNN = kneighbors_graph(X, 3)
KNN = sp.csr_array((DIRECTED_KNN + DIRECTED_KNN.T).sign(), dtype=np.float32)
NO_DROPOUT = {"dropout": 0, "column_dropout": 0, "node_dropout": 0}


def build_model(device, **overrides):
    """Return a model that is ready to train, with random biases, and its training target."""
    torch.manual_seed(0)
    task = Classification(list("abc"))
    settings = get_base_settings("amgcn-plus").with_values(
        {"nhid1": 5, "hops": 3, "latent": 1} | NO_DROPOUT | overrides
    )
    problem = Problem(X.astype(np.float32), {"topology": GRAPH}, KNN, task, settings, device)
    model = AmGcnPlus(problem).to(device)
    target = Target.from_nodes(problem, TRAIN, Y)
    model.start(target)
    model.bias.data.normal_()
    model.class_bias.data.normal_()
    return model, target


def apply_pagerank(adjacency, hops, z):
    output = z
    for _ in range(hops):
        output = 0.9 * (adjacency / adjacency.sum(1, keepdim=True)) @ output + 0.1 * z
    return output


def compute_reference(model):
    """Return each channel's log-probabilities, their weights, and the fused log-probabilities."""
    state = {name: value.cpu() for name, value in model.state_dict(keep_vars=True).items()}
    assert not state["latent_knn"]
    x = torch.tensor(X, dtype=torch.float32)
    topology = torch.tensor(GRAPH.toarray()) + torch.eye(N)
    knn = torch.tensor(KNN.toarray()) + torch.eye(N)

    latent = F.normalize((x - x.mean(0)) @ state["basis"])
    hidden = state["scale"] * x @ state["weight"] + latent @ state["latent_weight"] + state["bias"]
    link_features = F.normalize(topology * (N / topology.sum(0)).log())
    classifiers = state["classifier"].split(CLASSES, dim=1)
    logits = [
        apply_pagerank(topology, 3, apply_pagerank(topology, 1, hidden).relu() @ classifiers[0]),
        apply_pagerank(knn, 2, hidden.relu() @ classifiers[1]),
        hidden.relu() @ classifiers[2],
        (link_features @ state["link_weight"]).relu() @ classifiers[3],
    ]
    channels = (torch.stack(logits) + state["class_bias"].mT).log_softmax(2)
    entropy = torch.distributions.Categorical(logits=channels).entropy().detach()
    alpha = F.normalize(state["skill"][:, None].sqrt() * (-entropy).exp(), p=1, dim=0)
    return channels, alpha, (alpha[..., None] * channels).sum(0).log_softmax(1)


def test_output_matches_the_equations(device):
    model, _ = build_model(device)
    output = model(model.shared(), Rows())
    _, alpha, fused = compute_reference(model)
    assert_close(output.log_probabilities, fused, check_device=False)
    assert_close(output.attention, alpha.T, check_device=False)


@pytest.mark.parametrize(("smoothing", "doubt"), [(0, 0), (0.3, 0), (0.1, 0.7)])
def test_loss_and_gradients_match_the_equations(smoothing, doubt, device):
    model, target = build_model(
        device, label_smoothing=smoothing, doubt=doubt, self_training=2, prior_strength=0
    )
    for _ in range(40):  # until the pseudo-labels have their full weight
        actual, _ = model.loss(model.shared(), target)
    channels, _, fused = compute_reference(model)
    pseudo_labels = F.normalize(fused.detach().exp() ** (1 / model.settings.temperature), p=1)

    def compute_loss(log_p):
        labels = torch.tensor(Y[TRAIN])
        supervised_loss = F.cross_entropy(log_p[TRAIN], labels, label_smoothing=smoothing)
        class_losses = -(log_p.exp() ** doubt) / doubt if doubt else -log_p
        return supervised_loss + 2 * (pseudo_labels * class_losses).sum(1).mean()

    expected = compute_loss(fused) + sum(map(compute_loss, channels)) / len(channels)
    assert_close(actual, expected, check_device=False)
    parameters = list(model.parameters())
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))


def test_node_dropout_affects_only_the_topology_channel_in_training(device):
    baseline, _ = build_model(device, node_dropout=0)
    model, _ = build_model(device, node_dropout=0.5)
    assert_close(model.shared(), baseline.shared())
    actual = model._run_channels(use_dropout=True).channels
    unchanged = baseline._run_channels(use_dropout=True).channels
    assert (actual == unchanged).flatten(1).all(dim=1).tolist() == [False, True, True, True]


def test_supervised_loss_scales_with_the_label_count(device, monkeypatch):
    model, target = build_model(device, self_training=0)
    unscaled_loss, _ = model.loss(model.shared(), target)
    monkeypatch.setattr(plus, "REFERENCE_LABEL_COUNT", len(TRAIN) / 3)
    assert_close(model.loss(model.shared(), target)[0], 3 * unscaled_loss)


def test_skill_is_the_cross_validated_recall_of_nearest_centroids():
    x = X + np.random.RandomState(0).normal(0, 0.7, X.shape)
    centred = x - x.mean(0)
    nodes = np.arange(60)
    folds = Y[nodes].argsort(kind="stable").argsort() % 5
    predicted = np.empty(60)
    for fold in range(5):
        train = nodes[folds != fold]
        test = nodes[folds == fold]
        centroids = NearestCentroid().fit(centred[train], Y[train]).centroids_
        predicted[test] = (centred[test] @ normalize(centroids).T).argmax(1)
    expected = balanced_accuracy_score(Y[nodes], predicted, adjusted=True)

    model, _ = build_model(torch.device("cpu"))
    target = Target.from_nodes(model.problem, nodes, Y)
    actual = estimate_centroid_skill(target, CLASSES, torch.tensor(x).float(), lambda z: z)
    assert 0.3 < expected < 0.95
    assert actual.item() == pytest.approx(expected, abs=1e-5)
