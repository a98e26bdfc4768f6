"""Named outputs reach `objective`, and the manual's example models do what it states."""

import pickle
import re
from pathlib import Path

import literal
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from samples import CLASSES, COLUMNS, KNN_PAIRS, PAIRS, N, X, Y, write_layout, write_tables
from sklearn.neighbors import kneighbors_graph
from torch.testing import assert_close

from amgcn import SFGCN, AMGCNClassifier, InputError, knn_graph
from amgcn.kernels.shortcuts import FastKernelMode
from amgcn.methods.custom import load_class
from amgcn.models import Outputs
from amgcn.utils import propagation, sparse_mx_to_torch_sparse_tensor

pytestmark = [
    pytest.mark.usefixtures("no_report"),
    pytest.mark.filterwarnings("ignore:.*is a custom class"),
]

MANUAL_PATH = Path(__file__).parent.parent / "docs/changing-the-model.md"
SIZES = COLUMNS, CLASSES, 12, 6, N, 0.5
FEATURES = torch.tensor(X).float()
GRAPHS = [literal.build_propagation(pairs, N) for pairs in (PAIRS, KNN_PAIRS)]


@pytest.fixture
def load_example(cli):
    """Write the manual's examples to my_models.py, and return a function that loads a class."""
    blocks = re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text("utf-8"), re.DOTALL)
    Path("my_models.py").write_text("\n".join(blocks), "utf-8")
    torch.manual_seed(0)
    return lambda name: load_class(f"my_models.py:{name}")


def fit_model(model_class, features=X, epochs=2, **settings):
    settings = {"nhid1": 12, "nhid2": 6, "features": "raw"} | settings
    classifier = AMGCNClassifier(model_class, epochs=epochs, settings=settings, random_state=0)
    return classifier.fit(features, Y, graph=PAIRS)


def test_named_outputs_leave_the_tuple_unchanged():
    outputs = Outputs(Outputs((1, 2, 3), first=4), outputs=5)
    for candidate in outputs, pickle.loads(pickle.dumps(outputs)):
        assert candidate == (1, 2, 3)
        assert (candidate.first, candidate.outputs) == (4, 5)


@pytest.mark.parametrize("batch_size", [0, 16])
@pytest.mark.parametrize("zero_column_count", [0, 200], ids=["dense", "sparse"])
def test_named_outputs_reach_the_objective_with_matching_rows(batch_size, zero_column_count):
    features = np.column_stack([np.arange(N) / N, X, np.zeros((N, zero_column_count))])
    adjacency = GRAPHS[0].to_dense()
    row_counts = set()

    class Probe(SFGCN):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, x, sadj, fadj):
            outputs = super().forward(x, sadj, fadj)
            return Outputs(
                outputs,
                features=x,
                graph=sadj,
                learned_graph=sadj * self.scale,
                # Three hops, which is more than any positional output reads.
                smoothed=sadj @ (sadj @ (sadj @ x.clone())),
                is_positive=outputs[-1] > 0,
                penalty=self.scale.square(),
                title="text",
            )

        def objective(self, outputs, nll, settings):
            _output, _att, _emb1, _com1, _com2, _emb2, emb = outputs
            nodes = (outputs.features[:, 0] * N).round().long()
            row_counts.add(len(nodes))
            smoothed = adjacency.matrix_power(3) @ torch.tensor(features).float()
            assert_close(outputs.smoothed, smoothed[nodes])
            assert_close(outputs.graph.to_dense(), adjacency[nodes][:, nodes])
            assert_close(outputs.is_positive, emb > 0)
            assert_close(outputs.penalty, self.scale.square())
            assert outputs.title == "text"
            total_weight = outputs.learned_graph.to_dense().sum()
            (gradient,) = torch.autograd.grad(total_weight, self.scale)
            assert_close(gradient, adjacency[nodes][:, nodes].sum())
            return super().objective(outputs, nll, settings) + outputs.penalty

    fit_model(Probe, features, batch_size=batch_size, neighbours=0)
    assert max(row_counts) in (range(1, 2 * batch_size) if batch_size else [N])


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("Autoencoding", "batch_size=0"),
        ("Autoencoding", "batch_size=16"),
        ("Autoencoding", "channels=feature"),
        ("Attending", "batch_size=0"),
        ("Attending", "batch_size=16"),
        ("Rewiring", "k=4"),
    ],
)
def test_saved_example_reproduces_its_predictions(name, setting, load_example, cli):
    model = "--model", f"my_models.py:{name}"
    options = f"--set={setting}", "--set=epochs=3", "--set=nhid1=12", "--out", "run", "--json"
    history = cli(*write_tables(), *model, *options).history
    assert history[-1]["loss"] < history[0]["loss"]
    assert cli("predict", "run", *model, "--out", "scored").status == 0
    pd.testing.assert_frame_equal(
        pd.read_csv("scored/predictions.csv"), pd.read_csv("run/predictions.csv"), atol=1e-5
    )


@pytest.mark.parametrize("batch_size", [0, N])
def test_decoder_learns_to_reconstruct_the_features(batch_size, load_example):
    errors = []

    class Recording(load_example("Autoencoding")):
        def objective(self, outputs, nll, settings):
            errors.append((outputs.reconstruction - outputs.features).square().mean().item())
            return super().objective(outputs, nll, settings)

    # The mean of each column has the error `variance`.
    variance = X.var(axis=0).mean()
    settings = {"epochs": 30, "lr": 0.03, "dropout": 0, "batch_size": batch_size, "select": "last"}
    fit_model(Recording, **settings)
    assert errors[-1] < 0.7 * variance
    fit_model(Recording, decoder_weight=0, **settings)
    assert errors[-1] > variance


def test_attention_layer_matches_a_dense_masked_softmax(load_example):
    layer = load_example("Attending")(*SIZES).SGCN1.gc2
    hidden = torch.randn(N, 12)
    support = hidden @ layer.weight
    node_vector, neighbour_vector = layer.score.weight
    scores = F.leaky_relu((support @ node_vector)[:, None] + support @ neighbour_vector, 0.2)
    weights = scores.masked_fill(GRAPHS[0].to_dense() == 0, -torch.inf).softmax(dim=1)
    expected = weights @ support + layer.bias
    actual = FastKernelMode().run(layer, hidden, GRAPHS[0])
    assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(output.square().mean(), list(layer.parameters()))
        for output in (actual, expected)
    ]
    assert_close(*gradients)


def test_rewiring_runs_on_the_knn_graph_of_its_embeddings(load_example):
    model = load_example("Rewiring")(*SIZES, k=4)
    # The larger weights separate the similarities by more than the rounding error.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(0 if name.endswith("bias") else 3)
    embedding = SFGCN.forward(model.eval(), FEATURES, *GRAPHS)[-1].detach().double().numpy()
    pairs = np.argwhere(kneighbors_graph(embedding, 4, metric="cosine").toarray())
    graph = literal.build_propagation(pairs, N)
    assert_close(model(FEATURES, *GRAPHS), SFGCN.forward(model, FEATURES, GRAPHS[0], graph))
    assert_close(model.train().build_graph(FEATURES, *GRAPHS).to_coo().to_dense(), graph.to_dense())
    assert model.training


def test_rewiring_changes_the_graph_in_training_and_predicts_on_a_new_one(load_example):
    edge_sets = []

    class Recording(load_example("Rewiring")):
        def build_graph(self, *inputs):
            graph = super().build_graph(*inputs)
            if self.training:
                edge_sets.append(frozenset(zip(*graph.csr.nonzero(), strict=True)))
            return graph

    classifier = fit_model(Recording, epochs=15, lr=0.03)
    assert len(edge_sets) == 15
    assert edge_sets[0] != edge_sets[1] != edge_sets[-1]
    subgraph = PAIRS[(PAIRS < 60).all(axis=1)]
    assert (classifier.predict(X[:60], graph=subgraph) == Y[:60]).mean() > 0.9
    with pytest.raises(InputError, match="batch_size must be 0"):
        fit_model(Recording, batch_size=16)


class PeriodicRewiring(SFGCN):
    """Rebuilds the feature graph in every second step, and stores it in a sparse buffer."""

    receptive_field_radius = None

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.register_buffer("graph", torch.eye(N).to_sparse())
        self.register_buffer("step_count", torch.tensor(0))

    def forward(self, x, sadj, fadj):
        if self.training:
            if self.step_count % 2 == 0:
                embedding = super().forward(x, sadj, fadj)[-1].detach()
                self.graph = sparse_mx_to_torch_sparse_tensor(propagation(knn_graph(embedding, 4)))
            self.step_count += 1
        return super().forward(x, sadj, self.graph)


@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")
def test_graph_in_a_sparse_buffer_is_saved(cli):
    model = "--model", f"{__file__}:PeriodicRewiring"
    assert cli("--config", write_layout("data"), *model, "--out", "run").status == 0
    assert cli("predict", "run", *model).out == Path("run/predictions.csv").read_text()


def test_buffer_that_the_constructor_does_not_register_is_an_error():
    class LateBuffer(SFGCN):
        def forward(self, x, sadj, fadj):
            self.register_buffer("edges", sadj.indices())
            return super().forward(x, sadj, fadj)

    with pytest.raises(InputError, match=r"cannot load the trained state dict.*edges"):
        fit_model(LateBuffer)
