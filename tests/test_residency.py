"""Work stays on the device and gives the CPU's result. The device is always the simulated one."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from simulated_device import DEVICE, DOWNLOADS, OPERATOR_COUNTS, simulate_device
from torch.testing import assert_close

from amgcn import SFGCN, knn_graph
from amgcn.configuration.resolution import filter_model_keys, resolve_settings
from amgcn.kernels import residency
from amgcn.kernels.sparse import SparseMatrix
from amgcn.neighbors.search import SEARCH_DEVICE
from amgcn.training import trainers
from amgcn.training.experiment import Experiment
from amgcn.training.loading import load_training_data

NODE_COUNT = 80
RNG = np.random.default_rng(0)
FEATURES = {
    "dense": RNG.normal(size=(NODE_COUNT, 6)),
    "sparse": RNG.random((NODE_COUNT, 300)) * (RNG.random((NODE_COUNT, 300)) < 0.1),
}
EDGES = RNG.integers(NODE_COUNT, size=(300, 2))


class Custom(SFGCN):
    """Runs `forward` instead of the staged forward pass."""


@pytest.fixture(autouse=True)
def simulated_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "amgcn.training.experiment.select_device", lambda name, _: torch.device(name)
    )
    monkeypatch.setattr(trainers, "PREDICTION_BLOCK_SIZE", 12)


def build_experiment(device, layout, model="amgcn", **overrides):
    np.savez("g.npz", x=FEATURES[layout], y=np.arange(NODE_COUNT) % 3, edges=EDGES)
    overrides = filter_model_keys(model, {"epochs": 3, "nhid1": 8, "dropout": 0} | overrides)
    settings, source = resolve_settings(None, {"dataset": "g.npz", "model": model} | overrides)
    return Experiment(load_training_data(source, settings), settings, str(device))


@pytest.mark.parametrize(
    ("model", "layout", "batch_size"),
    [
        ("amgcn", "dense", 0),
        ("amgcn", "dense", 32),
        ("amgcn", "sparse", 32),
        (Custom, "sparse", 0),
        ("gcn", "sparse", 32),
    ],
)
def test_epoch_has_one_download_and_the_cpu_result(model, layout, batch_size):
    weights = 1.0 + np.arange(NODE_COUNT) % 2
    experiment = build_experiment("cpu", layout, model, batch_size=batch_size)
    expected = experiment.run(sample_weights=weights)
    totals = []
    with simulate_device():
        actual = build_experiment(DEVICE, layout, model, batch_size=batch_size).run(
            progress=lambda record: totals.append(DOWNLOADS.total()), sample_weights=weights
        )
    assert [after - before for before, after in pairwise(totals)] == [1, 1]
    for actual_record, record in zip(actual.history, expected.history, strict=True):
        assert actual_record.keys() == record.keys()
        for key, value in record.items():
            assert actual_record[key] == pytest.approx(value, abs=1e-4)
    np.testing.assert_allclose(
        actual.prediction.embedding, expected.prediction.embedding, atol=1e-4
    )


@pytest.mark.parametrize("layout", FEATURES)
def test_matrices_that_do_not_fit_stay_on_the_host(layout, monkeypatch):
    expected = build_experiment("cpu", layout, batch_size=32, epochs=1).run().prediction
    monkeypatch.setattr(residency, "MAX_RESIDENT_FRACTION", 0)
    with simulate_device():
        assert residency.upload_if_fits(FEATURES[layout], DEVICE).is_cpu
        actual = build_experiment(DEVICE, layout, batch_size=32, epochs=1).run().prediction
    np.testing.assert_allclose(actual.embedding, expected.embedding, atol=1e-4)


def test_knn_graph_and_propagated_features_are_computed_on_the_device():
    expected = build_experiment("cpu", "dense").build_problem()
    matrix = expected.get_propagation(expected.knn)
    with simulate_device():
        problem = build_experiment(DEVICE, "dense").build_problem()
        counts = Counter(OPERATOR_COUNTS)
        assert (problem.knn != expected.knn).nnz == 0
        assert {"mm", "topk"} <= set(OPERATOR_COUNTS - counts)
        propagated = problem.get_propagated_features(matrix)
        assert any("embedding_bag" in name for name in OPERATOR_COUNTS - counts)
    np.testing.assert_allclose(propagated, matrix @ expected.features, atol=1e-6)


@pytest.mark.parametrize("metric", ["cosine", "heat"])
@pytest.mark.parametrize("density", [0.1, 0.6])
def test_device_search_breaks_ties_as_the_cpu_does(metric, density):
    rng = np.random.default_rng(0)
    features = rng.choice([-1.0, 1, 1], (200, 12)) * (rng.random((200, 12)) < density)
    features[::9] = 0
    expected = knn_graph(features, 4, metric)
    with simulate_device(), SEARCH_DEVICE.set(DEVICE):
        assert (knn_graph(features, 4, metric) != expected).nnz == 0


@pytest.mark.parametrize("index", [[7, 0, 7, 29, 3], [3], []])
def test_rows_are_selected_and_transposed_without_a_download(index):
    dense = sp.random_array((30, 20), density=0.2, dtype=np.float32, random_state=0).toarray()
    dense[3] = 0
    index = np.array(index, np.int64)
    with simulate_device():
        matrix = SparseMatrix(sp.csr_array(dense), DEVICE)
        download_count = DOWNLOADS.total()
        transposed = matrix.select_rows(index).T
        doubled = matrix.with_values(2 * matrix.values).select_rows(index).T
        assert DOWNLOADS.total() == download_count
        np.testing.assert_array_equal(transposed.csr.toarray(), dense[index].T)
        assert_close(doubled.values.cpu(), 2 * transposed.values.cpu())
