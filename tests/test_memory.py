"""Memory limits, and features that exceed them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import PAIRS, X, Y

from amgcn.data import graphs
from amgcn.methods import problem
from amgcn.neighbors import search
from amgcn.runtime import memory, scratch
from amgcn.training import devices, trainers

ROOT = Path(__file__).parent.parent
MB = 10**6


@pytest.mark.parametrize(
    ("membership", "directory", "limit_name", "usage_name", "key_prefix"),
    [
        ("0::/job", "job", "memory.max", "memory.current", ""),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_headroom_is_divided_among_local_ranks(
    membership, directory, limit_name, usage_name, key_prefix, tmp_path, monkeypatch
):
    group = tmp_path / directory
    group.mkdir(parents=True)
    (tmp_path / "membership").write_text(membership)
    (group / limit_name).write_text(f"{100 * MB}\n")
    (group / usage_name).write_text(f"{90 * MB}\n")
    statistics = {"active_file": 10 * MB, "inactive_file": 20 * MB, "shmem": 5 * MB}
    (group / "memory.stat").write_text(
        "".join(f"{key_prefix}{key} {value}\n" for key, value in statistics.items())
    )
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_available_memory() == 40 * MB
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.get_available_memory() == 10 * MB


@pytest.mark.parametrize("batch_size", ["auto", 0, 64])
def test_too_many_classes_raise_before_training(batch_size, cli, monkeypatch):
    features = np.random.default_rng(0).normal(size=(30_000, 4))
    np.savez("graph.npz", x=features, y=np.arange(30_000) % 10_000)
    monkeypatch.setattr(devices, "get_available_memory", lambda: 6 * memory.GB)
    monkeypatch.setattr(
        trainers.FullBatchTrainer, "__init__", lambda *_: pytest.fail("training has started")
    )
    result = cli(
        "-d", "graph.npz", "--model", "mlp", "--device=cpu", f"--set=batch_size={batch_size}"
    )
    assert "10,000 classes" in result.error
    assert "GB of memory" in result.error


@pytest.mark.parametrize(
    "options",
    [
        ["--model=amgcn", "--set=epochs=1", "--set=features=raw", "--set=batch_size=16"],
        ["--model=amgcn", "--set=epochs=1", "--directed"],
        ["--model=gcn", "--set=epochs=1", "--folds=2"],
        ["--model=amgcn-plus", "--set=epochs=1"],
        ["--model=gat", "--set=epochs=1"],
        ["--model=chebnet", "--set=epochs=1"],
        ["--model=propagation"],
    ],
    ids=" ".join,
)
def test_read_only_mappings_match_in_memory_losses(options, cli, monkeypatch):
    Path("arrays").mkdir()
    for name, array in {"x": X.astype(np.float32), "y": Y, "edges": PAIRS}.items():
        np.save(f"arrays/{name}", array)
    expected = cli("-d", "arrays", *options, "--json").history
    monkeypatch.setattr(scratch, "MIN_MAPPED_BYTES", 100)
    monkeypatch.setattr(graphs, "MIN_CACHED_EDGE_COUNT", 0)
    monkeypatch.setattr(problem, "MIN_CACHED_NODE_COUNT", 0)
    assert not scratch.map_npy(Path("arrays/x.npy")).flags.writeable
    history = cli("-d", "arrays", *options, "--json").history
    assert history[0]["loss"] == pytest.approx(expected[0]["loss"])


def test_dense_features_above_the_entry_limit_use_approximate_search(monkeypatch, messages):
    monkeypatch.setattr(search, "MAX_EXACT_ENTRIES", 1000)
    features = np.random.default_rng(0).normal(size=(5000, 4)).astype(np.float32)
    search.find_nearest_neighbours(features, k=3, cosine=True, search="auto", block_size=None)
    assert "approximate search, recall" in messages[0]


MEMORY_LIMITED_SCRIPT = """import resource, sys, psutil
from amgcn.cli import main, train
from amgcn.data import preparation_fitting
from amgcn.runtime import scratch
preparation_fitting.SAMPLE_ROW_COUNT = 1000
scratch.BLOCK_ENTRIES = 2**20
limit = psutil.Process().memory_info().data + 250_000_000
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
sys.exit(main(sys.argv[1:]))"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
@pytest.mark.slow
def test_training_succeeds_with_features_larger_than_the_data_limit(tmp_path):
    rng = np.random.default_rng(0)
    shape = 128_000, 640  # 328 MB
    (tmp_path / "arrays").mkdir()
    features = np.lib.format.open_memmap(tmp_path / "arrays/features.npy", "w+", np.float32, shape)
    labels = np.full(shape[0], -1)
    labels[::200] = rng.integers(2, size=640)
    features[::200] = rng.normal(size=(640, shape[1])) + labels[::200, None]
    features.flush()
    np.save(tmp_path / "arrays/labels.npy", labels)
    options = ["--model=mlp", "--set=epochs=3", "--set=nhid1=8", "--set=batch_size=64", "--json"]
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, "-d", "arrays", "--device=cpu", *options],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert "Warning" not in process.stderr, process.stderr
    assert json.loads(process.stdout)["accuracy"] > 0.9
