"""Mini-batch training, memory-mapped inputs, checkpoints and torchrun."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from samples import PAIRS, N, X, Y, build_edge_table, build_node_table, write_tables
from torch.testing import assert_close

from amgcn import SFGCN
from amgcn.cli.launcher import select_backend
from amgcn.configuration.resolution import filter_model_keys, get_default_settings, resolve_settings
from amgcn.data import graphs, preparation_fitting
from amgcn.data.dataset import Dataset
from amgcn.kernels.sampling import FanoutLimit, sample_rows
from amgcn.methods import problem, staged
from amgcn.methods.base import Target
from amgcn.neighbors import search
from amgcn.runtime import cache, files, scratch
from amgcn.training import checkpoint, trainers
from amgcn.training.adaptation import adapt_settings
from amgcn.training.experiment import Experiment
from amgcn.training.loading import load_training_data

pytestmark = pytest.mark.usefixtures("no_report")

ROOT = Path(__file__).parent.parent
# No dropout and no neighbour sampling, with both of AM-GCN's constraints.
DETERMINISTIC_SETTINGS = {"dropout": 0, "neighbours": 0, "theta": 1, "beta": 1e-5}


class ThreeHopModel(SFGCN):
    """Has a larger receptive field than `SFGCN`."""

    def forward(self, x, sadj, fadj):
        return super().forward(torch.spmm(sadj, x), sadj, fadj)


class CentringModel(SFGCN):
    """Each output depends on all nodes, so it cannot train in batches."""

    def forward(self, x, sadj, fadj):
        return super().forward(x - x.mean(0), sadj, fadj)


class GradientRecorder:
    """An optimiser that records the gradients of `module` instead of applying them."""

    def __init__(self, module):
        self.module = module

    def step(self):
        self.gradients = {name: value.grad for name, value in self.module.named_parameters()}


def build_experiment(model, device="cpu", features="narrow", **overrides):
    wide = sp.random_array((N, 200), density=0.05, format="csr", random_state=0).toarray()
    np.savez("g.npz", x=X if features == "narrow" else wide, y=Y, edges=PAIRS[::4])
    settings, source = resolve_settings(
        None, {"dataset": "g.npz", "model": model} | filter_model_keys(model, overrides)
    )
    return Experiment(load_training_data(source, settings), settings, str(device))


def get_losses(history):
    return [record["loss"] for record in history]


@pytest.mark.parametrize("features", ["narrow", "sparse", "sparse, P X not cached"])
@pytest.mark.parametrize("model", ["amgcn", "gcn", "mlp", ThreeHopModel])
def test_one_batch_of_all_nodes_equals_full_batch(model, features, cli, device, monkeypatch):
    monkeypatch.setattr(
        problem, "MAX_PROPAGATED_ENTRY_COUNT", 0 if "not cached" in features else 10**9
    )
    results = []
    for batch_size in 0, N:
        experiment = build_experiment(
            model, device, features, batch_size=batch_size, **DETERMINISTIC_SETTINGS
        )
        torch.manual_seed(0)
        trainer = trainers.build_trainer(experiment.build_problem())
        target = Target.from_nodes(trainer.method.problem, experiment.dataset.splits[0].train, Y)
        trainer.method.start(target)
        recorder = GradientRecorder(trainer.method)
        loss, output = trainer.train_epoch(0, recorder, target)
        results.append({"gradients": recorder.gradients, "loss": loss, "output": output})
    assert isinstance(trainer, trainers.MiniBatchTrainer)
    assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("features", ["narrow", "sparse, P X not cached"])
@pytest.mark.parametrize("model", ["amgcn", "gcn", "mlp", ThreeHopModel])
def test_prediction_in_blocks_is_exact(model, features, cli, device, monkeypatch):
    monkeypatch.setattr(problem, "MAX_PROPAGATED_ENTRY_COUNT", 0)
    monkeypatch.setattr(staged, "INFERENCE_BLOCK_SIZE", 11)
    monkeypatch.setattr(trainers, "PREDICTION_BLOCK_SIZE", 7)
    monkeypatch.setattr(trainers, "fits_in_memory", lambda *arguments: False)
    run = build_experiment(model, device, features, batch_size=16, neighbours=3, epochs=8).run()
    _, expected_embedding, _ = trainers.FullBatchTrainer(run.method).predict_all()
    np.testing.assert_allclose(run.prediction.embedding, expected_embedding, atol=1e-5)
    if features == "narrow":
        assert run.get_outcome()["accuracy"] > 0.7


def test_hubs_are_truncated_in_training_but_not_in_prediction(cli, monkeypatch):
    def run_with_hub_degree(degree):
        monkeypatch.setattr(staged, "MIN_HUB_DEGREE", degree)
        monkeypatch.setattr(staged, "MIN_HUB_DEGREE_RATIO", 0)
        options = {"batch_size": 16, "neighbours": 3, "epochs": 1}
        return build_experiment("amgcn", features="sparse", **options).run()

    untruncated = run_with_hub_degree(N)
    run = run_with_hub_degree(3)
    assert get_losses(run.history) != get_losses(untruncated.history)
    _, expected_embedding, _ = trainers.FullBatchTrainer(run.method).predict_all()
    np.testing.assert_allclose(run.prediction.embedding, expected_embedding, atol=1e-5)


def test_large_graph_lowers_only_the_default_fanout(cli, monkeypatch):
    assert build_experiment("amgcn").settings.neighbours == 32
    monkeypatch.setattr(staged, "MIN_BATCHED_NODE_COUNT", N)
    assert build_experiment("amgcn").settings.neighbours == 4
    assert build_experiment("amgcn", neighbours=20).settings.neighbours == 20
    assert build_experiment("amgcn", batch_size=1024).settings.neighbours == 32
    assert build_experiment(ThreeHopModel).settings.neighbours == 32


def test_neighbour_sampling_is_unbiased():
    matrix = sp.random_array((5, 60), density=0.5, format="csr", random_state=0)
    nodes = np.array([3, 0, 4])
    samples = [sample_rows(matrix, nodes, FanoutLimit(6, seed)) for seed in range(1500)]
    assert {count for rows in samples for count in rows.count_nonzero(axis=1)} == {6}
    np.testing.assert_allclose(sum(samples).toarray() / 1500, matrix[nodes].toarray(), rtol=0.25)


def test_automatic_batch_size_selects_batches_when_memory_is_insufficient(cli, monkeypatch):
    assert "batches" not in cli("--set", "epochs=1").err
    monkeypatch.setattr(trainers, "fits_in_memory", lambda *arguments: False)
    assert "training in batches of 1,024" in cli("--set", "epochs=1").err
    trainer = trainers.build_trainer(build_experiment(ThreeHopModel).build_problem())
    assert isinstance(trainer, trainers.MiniBatchTrainer)
    trainer = trainers.build_trainer(build_experiment(CentringModel).build_problem())
    assert not isinstance(trainer, trainers.MiniBatchTrainer)
    with pytest.raises(ValueError, match="needs the whole graph"):
        build_experiment(CentringModel, batch_size=8).run()


def test_mapped_and_cached_inputs_equal_in_memory_inputs(cli, monkeypatch):
    np.savez("g.npz", x=X, y=Y, edges=PAIRS)
    options = "--set", "batch_size=16", "--set", "epochs=3", "--json"
    expected = cli("-d", "g.npz", *options, "--out", "memory").history
    for directory in "npy", "parquet":
        Path(directory).mkdir()
    for name, array in {"x": X, "y": Y, "edges": PAIRS}.items():
        np.save(f"npy/{name}", array)
        pd.DataFrame(array).add_prefix("c").to_parquet(f"parquet/{name}.parquet")
    monkeypatch.setattr(scratch, "MIN_MAPPED_BYTES", 1000)
    monkeypatch.setattr(scratch, "BLOCK_ENTRIES", 100)
    monkeypatch.setattr(graphs, "MIN_CACHED_EDGE_COUNT", 0)
    monkeypatch.setattr(problem, "MIN_CACHED_NODE_COUNT", 0)
    for directory in "npy", "parquet":
        actual = cli("-d", directory, *options, "--out", f"{directory}-run").history
        assert get_losses(actual) == pytest.approx(get_losses(expected))
        tables = (pd.read_csv(f"{name}/predictions.csv") for name in ("memory", f"{directory}-run"))
        pd.testing.assert_frame_equal(*tables, atol=1e-4)
        # The second iteration must read both graphs from the cache.
        monkeypatch.setattr(search, "_ExactSearch", lambda *_: pytest.fail("not cached"))
        monkeypatch.setattr(graphs, "build_adjacency", lambda *_: pytest.fail("not cached"))
    pd.DataFrame({"id": range(N), "a": Y}).to_parquet("parquet/x.parquet")
    assert "--nodes" in cli("-d", "parquet").error


def test_directory_of_parquet_tables_equals_csv_tables(cli):
    build_node_table().to_parquet("nodes.parquet")
    build_edge_table().to_parquet("edges.parquet")
    actual = cli("-d", ".", "--json", "--out", "run").history
    assert actual == cli(*write_tables(), "--json").history
    assert cli("predict", "run").out == Path("run/predictions.csv").read_text()


def test_cache_evicts_least_recently_used_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("AMGCN_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 20_000)
    missed_keys = []
    for timestamp, key in enumerate("abacab"):

        def build_matrix(key=key):
            missed_keys.append(key)
            return np.zeros((1, 1000))

        cache.get_cached_matrix(key, build_matrix)
        newest = max(tmp_path.glob("*/*"), key=lambda path: path.stat().st_mtime)
        os.utime(newest, (timestamp, timestamp))
    assert missed_keys == list("abcb")


def test_preparation_fitted_on_a_sample_imputes_all_missing_values(cli, monkeypatch):
    monkeypatch.setattr(preparation_fitting, "SAMPLE_ROW_COUNT", 20)
    np.savez("g.npz", x=np.where(np.eye(N, 8, -40), np.nan, X + 100), y=Y)
    assert cli("-d", "g.npz", "--json").json["accuracy"] > 0.8


@pytest.mark.parametrize("batch_size", [0, 16])
def test_resumed_run_equals_uninterrupted_run(batch_size, cli, monkeypatch):
    options = "--set", f"batch_size={batch_size}", "--set", "epochs=8", "--runs", 2, "--json"
    expected = cli(*options, "--out", "uninterrupted").json
    original_save = checkpoint.Checkpoint.save_if_due
    calls = []

    def save_then_interrupt(self, *arguments):
        original_save(self, *arguments)
        calls.append(self)
        if len(calls) == 11:  # the third epoch of the second run
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "MAX_TIME_FRACTION", 1e9)
    monkeypatch.setattr(checkpoint.Checkpoint, "save_if_due", save_then_interrupt)
    assert cli(*options, "--out", "run").status == 130
    assert not Path("run").exists()
    resumed = cli(*options, "--out", "run")
    assert "resuming from epoch 3" in resumed.err
    assert len(calls) == 16
    expected_histories = [run["history"] for run in expected["runs"]]
    assert [run["history"] for run in resumed.json["runs"]] == expected_histories
    expected_predictions = Path("uninterrupted/predictions.csv").read_text()
    assert Path("run/predictions.csv").read_text() == expected_predictions
    assert sorted(os.listdir()) == ["run", "uninterrupted"]


# With these thresholds, the ranks share some arrays as files and send the others.
LOW_THRESHOLD_SCRIPT = """import runpy
from amgcn.methods import problem
from amgcn.runtime import scratch
problem.MIN_CACHED_NODE_COUNT = 0
scratch.MIN_MAPPED_BYTES = 200_000
scratch.BLOCK_ENTRIES = 10_000
runpy.run_module("amgcn", run_name="__main__")"""


@pytest.mark.skipif(sys.platform != "linux", reason="gloo on the loopback interface")
@pytest.mark.parametrize("model", ["amgcn", "mine.py:Same", "gcn"])
@pytest.mark.slow
def test_two_ranks_equal_one_rank(model, cli):
    Path("mine.py").write_text("from amgcn import SFGCN\nclass Same(SFGCN): pass")
    Path("start.py").write_text(LOW_THRESHOLD_SCRIPT)
    rng = np.random.default_rng(0)
    labels = np.where(np.arange(6000) < 500, rng.integers(3, size=6000), -1)
    features = rng.normal(size=(6000, 12)) + np.eye(12)[labels]
    np.savez("g.npz", x=features, y=labels, edges=rng.integers(6000, size=(20_000, 2)))
    overrides = {"neighbours": 5, "batch_size": 101, "epochs": 3, "knn_search": "approximate"}
    settings = filter_model_keys(model, DETERMINISTIC_SETTINGS | overrides)
    options = ["-d", "g.npz", "--model", model, "--json"]
    options += [f"--set={key}={value}" for key, value in settings.items()]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "start.py", *options]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        [*command, "--out", "two"], capture_output=True, text=True, env=environment, timeout=200
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("saved the model") == 1, process.stderr
    actual = json.loads(process.stdout)["runs"][0]["history"]
    expected = cli(*options, "--out", "one").history
    assert get_losses(actual) == pytest.approx(get_losses(expected), 1e-4)
    tables = (
        pd.read_csv(f"{name}/predictions.csv").filter(like="probab") for name in ("one", "two")
    )
    pd.testing.assert_frame_equal(*tables, atol=2e-3)
    assert not list(files.get_cache_directory().glob(".shared*"))


@pytest.mark.parametrize(
    ("gpu_count", "device_name", "expected_devices", "expected_backend"),
    [
        (4, "auto", [1], "cpu:gloo,cuda:nccl"),
        (1, "auto", [0], "gloo"),
        (4, "cuda:2", [1], "gloo"),
        (4, "cpu", [], "gloo"),
        (0, "auto", [], "gloo"),
    ],
)
def test_nccl_is_selected_only_with_one_gpu_per_rank(
    gpu_count, device_name, expected_devices, expected_backend, monkeypatch
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    selected_devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    assert select_backend(device_name) == expected_backend
    assert selected_devices == expected_devices


@pytest.mark.parametrize(("overrides", "expected"), [({}, 4), ({"neighbours": 32}, 32)])
def test_only_the_default_fanout_is_adapted(overrides, expected):
    labels = np.arange(50_000) % 2
    graphs = {"topology": sp.eye_array(len(labels), k=1, format="csr")}
    dataset = Dataset("g", np.ones((len(labels), 1), np.float32), graphs, labels, ["a", "b"])
    settings = adapt_settings(get_default_settings("amgcn", overrides), dataset)
    assert settings.neighbours == expected
