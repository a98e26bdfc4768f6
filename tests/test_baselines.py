"""The baselines, with each layer compared to PyTorch Geometric's or to its equation."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_geometric import nn as pyg

from amgcn.configuration.resolution import filter_model_keys
from amgcn.data.graphs import build_adjacency
from amgcn.kernels.sparse import prepare
from amgcn.methods import METHODS
from amgcn.methods.base import Rows
from amgcn.methods.baselines.chebnet import ChebyshevLayer
from amgcn.methods.baselines.deepwalk import build_pair_weights, sample_walks
from amgcn.methods.baselines.demonet import DegreeLayer
from amgcn.methods.baselines.embedding import update_vectors
from amgcn.methods.baselines.gat import AttentionLayer
from amgcn.methods.baselines.gcn import GcnLayer
from amgcn.methods.baselines.mixhop import MixHopLayer
from amgcn.methods.registry import get_method_class
from amgcn.utils import normalize, preprocess_adj, scaled_laplacian

pytestmark = pytest.mark.usefixtures("no_report")

NODE_COUNT = 40
FEATURE_COUNT = 7
PAIRS = np.random.default_rng(0).integers(NODE_COUNT - 1, size=(90, 2))  # The last is isolated.
GRAPH = build_adjacency(PAIRS[PAIRS[:, 0] != PAIRS[:, 1]], NODE_COUNT).sign()
EDGE_INDEX = torch.from_numpy(np.vstack(GRAPH.nonzero())).long()


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def assert_layer_matches(layer, matrix, reference, device):
    """Assert that outputs and input gradients equal `reference`'s, on all rows and on a subset."""
    x = torch.randn(NODE_COUNT, FEATURE_COUNT, requires_grad=True)
    reference_output = reference(x)
    for index in None, np.array([3, NODE_COUNT - 1, 0, 17]):
        actual = layer.to(device)(x.to(device), prepare(matrix, device), Rows(index, device)).cpu()
        expected = reference_output if index is None else reference_output[index]
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        actual_gradient = torch.autograd.grad(actual.sin().sum(), x, retain_graph=True)
        expected_gradient = torch.autograd.grad(expected.sin().sum(), x, retain_graph=True)
        assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-4)


def test_gcn_layer_matches_pyg(device):
    layer = GcnLayer(FEATURE_COUNT, 5)
    reference = pyg.GCNConv(FEATURE_COUNT, 5)
    reference.load_state_dict({"lin.weight": layer.weight.T, "bias": layer.bias.data.normal_()})
    assert_layer_matches(layer, preprocess_adj(GRAPH), lambda x: reference(x, EDGE_INDEX), device)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_chebyshev_layer_matches_pyg(order, device):
    layer = ChebyshevLayer(FEATURE_COUNT, 5, order)
    reference = pyg.ChebConv(FEATURE_COUNT, 5, order + 1)
    weights = {f"lins.{k}.weight": weight.T for k, weight in enumerate(layer.weight)}
    reference.load_state_dict(weights | {"bias": layer.bias.data.normal_()})
    scale = np.maximum(GRAPH.toarray().sum(1), 1) ** -0.5
    laplacian = np.eye(NODE_COUNT) - scale[:, None] * GRAPH.toarray() * scale
    lambda_max = np.linalg.eigvalsh(laplacian)[-1]
    assert_layer_matches(
        layer,
        scaled_laplacian(GRAPH),
        lambda x: reference(x, EDGE_INDEX, lambda_max=lambda_max),
        device,
    )


@pytest.mark.parametrize("hops", [1, 2, 3])
def test_mixhop_layer_matches_pyg(hops, device):
    layer = MixHopLayer(FEATURE_COUNT, 5, hops)
    reference = pyg.MixHopConv(FEATURE_COUNT, 5, list(range(hops + 1)))
    weights = {f"lins.{k}.weight": weight.T for k, weight in enumerate(layer.weight)}
    reference.load_state_dict(weights | {"bias": layer.bias.data.normal_()})
    assert_layer_matches(layer, preprocess_adj(GRAPH), lambda x: reference(x, EDGE_INDEX), device)


@pytest.mark.parametrize("scale", [1, 60])  # At 60, exp of an unshifted logit overflows.
def test_attention_layer_matches_pyg(scale, device):
    layer = AttentionLayer(FEATURE_COUNT, 4, 3, dropout=0)
    reference = pyg.GATConv(FEATURE_COUNT, 4, heads=3)
    layer.other.data *= scale
    reference.load_state_dict(
        {
            "att_dst": layer.own[None],
            "att_src": layer.other[None],
            "lin.weight": layer.weight.T,
            "bias": layer.bias.data.normal_(),
        }
    )
    matrix = GRAPH + sp.eye_array(NODE_COUNT)
    assert_layer_matches(layer, matrix, lambda x: reference(x, EDGE_INDEX), device)


def test_degree_layer_matches_its_equation(device):
    degrees = np.diff(GRAPH.indptr)
    layer = DegreeLayer(FEATURE_COUNT, 5, degrees)
    hashes = F.one_hot(layer.buckets, 5) * layer.signs[:, :, None]  # a 5 × 5 matrix per node
    for node in range(NODE_COUNT):
        has_same_hash = [torch.equal(hashes[node], other_hash) for other_hash in hashes]
        assert has_same_hash == list(degrees == degrees[node])
    self_weight, neighbour_weight = layer.weight.detach().clone()
    hash_weight = layer.hashed.detach().clone()
    mean_operator = torch.from_numpy(GRAPH.toarray() / np.maximum(degrees, 1)[:, None]).float()

    def compute_reference(x):
        mean = mean_operator @ x @ neighbour_weight
        return x @ self_weight + mean + torch.einsum("ni,nij->nj", mean, hashes) @ hash_weight

    assert_layer_matches(layer, normalize(GRAPH), compute_reference, device)


def test_negative_sampling_step_is_the_gradient_of_its_objective():
    vertex, context = torch.randn(2, 9, 4).unbind()
    sources = torch.randint(9, (20, 3))
    targets = torch.randint(9, (20, 6))
    positive, negative = torch.rand(2, 3, 6)
    u = vertex.clone().requires_grad_()
    c = context.clone().requires_grad_()
    logits = torch.einsum("bsd,btd->bst", u[sources], c[targets])
    (positive * F.logsigmoid(logits) + negative * F.logsigmoid(-logits)).sum().backward()
    update_vectors(vertex, context, sources, targets, positive, negative, lr=0.1)
    assert_close(vertex, u + 0.1 * u.grad)
    assert_close(context, c + 0.1 * c.grad)


def test_pair_weights_are_the_mean_over_word2vec_window_sizes():
    length = 12
    window = 4
    expected = torch.zeros(length, length)
    for size, i, j in product(range(1, window + 1), range(length), range(length)):
        if 0 < abs(i - j) <= size:
            expected[i, j] += 1 / window
    positive, negative = build_pair_weights(length, window)
    assert_close(positive[:, :length], expected)
    assert_close(negative[:, length:].sum(dim=1), 5 * expected.sum(dim=1))
    assert not positive[:, length:].any()
    assert not negative[:, :length].any()


@pytest.mark.parametrize("walk_length", [40, 400])
def test_deepwalk_separates_tiny_components_and_ignores_isolated_nodes(walk_length, cli):
    """A walk in a component of 2 nodes repeats each so often that summed steps would diverge."""
    pairs = np.arange(40).reshape(20, 2)
    np.savez("g.npz", y=np.arange(44) // 2 % 2, edges=pairs)
    options = "--set", f"walk_length={walk_length}", "--set", f"walks={1600 // walk_length}"
    assert cli("-d", "g.npz", "--model", "deepwalk", *options, "--out", "run").status == 0
    vectors = np.load("run/embeddings.npy")
    similarities = vectors[:40] @ vectors[:40].T - 2 * np.eye(40)
    partners = np.arange(40) ^ 1
    assert (similarities.argmax(axis=1) == partners).all()
    assert not vectors[40:].any()


def test_walks_follow_edges_in_proportion_to_their_weights():
    star = build_adjacency(np.array([[0, 1], [0, 2]]), 4, np.array([1.0, 3.0]))
    walks = sample_walks(star, 4000, np.random.default_rng(0))
    assert sorted(walks[:, 0]) == [0, 1, 2]
    assert (star.toarray()[walks[:, :-1], walks[:, 1:]] > 0).all()
    assert (walks == 2).sum() / (walks > 0).sum() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("model", [name for name in METHODS if get_method_class(name).in_table2])
def test_every_model_learns_and_predicts_the_same_after_saving(model, cli):
    """The features determine the labels of case1, and the edges those of case2."""
    dataset = "case1" if model in ("mlp", "knn-gcn", "chebnet", "mixhop", "demonet") else "case2"
    settings = filter_model_keys(model, {"walks": 5, "samples": 300, "epochs": 60})
    options = [f"--set={key}={value}" for key, value in settings.items()]
    result = cli("-d", dataset, "--model", model, *options, "--out", "run", "--json").json
    assert result["model"] == model
    assert result["accuracy"] > 0.7
    actual_lines = cli("predict", "run").out.splitlines()
    expected_lines = Path("run/predictions.csv").read_text("utf-8-sig").splitlines()
    for actual, expected in zip(actual_lines, expected_lines, strict=True):
        assert actual.split(",")[:2] == expected.split(",")[:2]
