"""How `auto` scales: streamed inputs, ranks, time limit, early stopping and the linear solver."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from test_launchers import build_environment, find_free_port, linux_only

from amgcn.configuration.resolution import get_default_settings
from amgcn.data.dataset import Dataset, Split
from amgcn.kernels.sparse import SparseMatrix
from amgcn.methods.ensemble import model, plan, streaming
from amgcn.methods.ensemble.deep import Deep
from amgcn.methods.ensemble.lbfgs import DesignMatrix, minimise_loss
from amgcn.methods.ensemble.linear import Linear
from amgcn.runtime import scratch
from amgcn.runtime.errors import InputError
from amgcn.training.experiment import Experiment

NODE_COUNT = 480


def build_dataset(class_count=3, feature_count=6, homophily=0.5, signal=0.5):
    rng = np.random.default_rng(0)
    labels = np.arange(NODE_COUNT) % class_count
    centres = signal * rng.normal(size=(class_count, feature_count))
    features = (centres[labels] + rng.normal(size=(NODE_COUNT, feature_count))).astype(np.float32)
    sources = np.arange(NODE_COUNT).repeat(4)
    steps = np.where(rng.random(len(sources)) < homophily, class_count, 1)
    targets = (sources + steps * rng.integers(NODE_COUNT, size=len(sources))) % NODE_COUNT
    graph = sp.csr_array((np.ones(len(sources), np.float32), (sources, targets)))
    return Dataset(
        "sample",
        features,
        {"topology": (graph + graph.T).sign()},
        labels,
        classes=list(map(str, range(class_count))),
        splits=[Split(np.arange(250), np.arange(250, 370), np.arange(370, NODE_COUNT))],
    )


def train_model(dataset, **overrides):
    return Experiment(dataset, get_default_settings("auto", overrides), "cpu").run()


def test_solver_matches_scikit_learn():
    dataset = build_dataset()
    x = torch.from_numpy(dataset.features)
    design = DesignMatrix(F.pad(x[:, :2], (1, 0), value=1), SparseMatrix(sp.csr_array(x[:, 2:])))
    labels = torch.from_numpy(dataset.labels)
    # From so far away, the first line searches overshoot.
    for initial_weight in torch.zeros(7, 3), 30 * torch.arange(21.0).cos().view(7, 3):
        weight = minimise_loss(
            design, lambda scores: F.cross_entropy(scores, labels), 5, initial_weight, 60
        )
        expected = LogisticRegression(alpha=5, tol=1e-7).fit(x, labels).predict_proba(x)
        np.testing.assert_allclose((design @ weight).softmax(dim=1), expected, atol=2e-3)


@pytest.mark.parametrize("feature_count", [6, 140])
def test_streamed_inputs_give_the_same_scores(feature_count, short_ensemble, monkeypatch):
    run = train_model(build_dataset(feature_count=feature_count, signal=0.2))
    weights = run.method.fusion.weights
    run.method.fusion = run.method.fusion._replace(coefficients=weights)  # saves every member
    monkeypatch.setattr(scratch, "MIN_MAPPED_BYTES", 4000)
    monkeypatch.setattr(streaming, "BLOCK_ROW_COUNT", 200)
    monkeypatch.setattr(streaming, "CHUNK_COLUMN_COUNT", feature_count // 3)
    monkeypatch.setattr(streaming, "MAX_CACHED_BYTES", 8 * NODE_COUNT * feature_count)
    streamed = model.Auto(run.method.problem)
    streamed.restore(run.method.state_dict())
    assert len(streamed.features.inputs.latent.chunks) >= 3
    assert len(streamed.features.inputs.matrices.matrices) == 2
    for name, expected in run.method.features.member_scores.items():
        errors = (streamed.features.member_scores[name] - expected).abs()
        assert errors.quantile(0.98) < 1e-4, name  # rounding can move a node across a tree's split


@linux_only
@pytest.mark.slow
def test_two_ranks_fit_the_same_ensemble_as_one(cli, tmp_path):
    dataset = build_dataset()
    labels = np.where(np.arange(NODE_COUNT) < 400, dataset.labels, -1)
    edges = np.argwhere(dataset.graphs["topology"].toarray())
    np.savez("g.npz", x=dataset.features, y=labels, edges=edges)
    options = "-d", "g.npz", "--model", "auto", "--set", "effort=fast", "--device", "cpu", "--json"
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    variables["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "amgcn", *options],
            stdout=subprocess.PIPE,
            env=build_environment(tmp_path, RANK=rank, **variables),
        )
        for rank in "01"
    ]
    try:
        output, _ = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    actual, expected = (
        document["runs"][0] for document in (json.loads(output), cli(*options).json)
    )
    assert len(expected["channels"]) == 10
    for member in *actual["channels"], *expected["channels"]:
        del member["seconds"]
    assert actual["channels"] == expected["channels"]
    assert actual["history"] == expected["history"]


@pytest.mark.parametrize("time_limit", [0.001, 50])
def test_time_limit_is_kept(time_limit, monkeypatch, messages):
    """Each reading of the clock advances it by 0.1 seconds."""
    ticks = count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks) / 10)
    run = train_model(build_dataset(), time_limit=time_limit)
    assert 0.5 * time_limit < run.seconds < max(1.2 * time_limit, 8)
    assert any("left no time for the member(s)" in message for message in messages)
    assert run.method.fused_metrics["accuracy"] > 0.55


@pytest.mark.parametrize("value", [0, -1, "soon"])
def test_invalid_time_limit_is_rejected(value):
    with pytest.raises(InputError, match="time_limit must be none or a number"):
        get_default_settings("auto", {"time_limit": value})


@pytest.mark.parametrize(("signal", "homophily", "is_redundant"), [(1, 0, True), (0, 0.9, False)])
def test_only_a_redundant_network_stops_early(signal, homophily, is_redundant, monkeypatch):
    members = [
        Linear("features", "features", candidate_blocks=({"features": 1},)),
        Deep("deep", stage=1, layers=1, epochs=36, lr=1e-5 if is_redundant else 0.01),
    ]
    monkeypatch.setattr(model, "plan_members", lambda features, effort: members)
    seeds = []
    compute_loss = Deep._compute_masked_loss

    def record_epoch(*arguments):
        seeds.append(arguments[-1])
        return compute_loss(*arguments)

    monkeypatch.setattr(Deep, "_compute_masked_loss", record_epoch)
    train_model(build_dataset(signal=signal, homophily=homophily))
    assert len(seeds) == (12 if is_redundant else 36)


def test_ranker_corrects_its_base_member_among_many_classes(monkeypatch):
    def plan_ranker(features, effort):
        members = {member.name: member for member in plan.plan_members(features, effort)}
        assert "trees" not in members
        return [members["features"], replace(members["ranker"], repeats=1, rounds=100)]

    monkeypatch.setattr(model, "plan_members", plan_ranker)
    run = train_model(build_dataset(class_count=12, homophily=0.8))
    base, ranker = (entry["validation"]["accuracy"] for entry in run.method.member_summaries)
    assert base < 0.5 and ranker > 0.8
    restored = model.Auto(run.method.problem)
    restored.restore(run.method.state_dict())
    expected = run.method.features.member_scores["ranker"]
    assert torch.equal(restored.features.member_scores["ranker"], expected)
