"""Distributed runs under torchrun and other launchers, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
OPTIONS = ["--model=gcn", "--set=epochs=6", "--set=batch_size=32", "--device=cpu", "--json"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="gloo on the loopback interface")

# On the first attempt, rank 1 is killed after three epochs.
FAILING_RANK_SCRIPT = """import os, signal, sys
from amgcn.cli import main
from amgcn.runtime import distributed
from amgcn.training import checkpoint
checkpoint.MIN_INTERVAL_SECONDS, checkpoint.MAX_TIME_FRACTION = 0, 1e9
save_if_due = checkpoint.Checkpoint.save_if_due
def save_then_fail(self, state, last):
    save_if_due(self, state, last)
    distributed.synchronize_ranks()
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_first_attempt and distributed.get_rank() and len(state()["history"]) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
checkpoint.Checkpoint.save_if_due = save_then_fail
sys.exit(main(sys.argv[1:]))"""

# Rank 0's first cache write exceeds the timeout, which is lowered once the ranks are synchronised.
SLOW_CACHE_SCRIPT = """import sys, time
from datetime import timedelta
import torch.distributed as dist
from amgcn.cli import main
from amgcn.methods import problem
from amgcn.runtime import cache
from amgcn.runtime import distributed
write, get_cached_matrix = cache._write_entry, problem.get_cached_matrix
def write_slowly(*arguments):
    time.sleep(0 if distributed.get_rank() else 3)
    write(*arguments)
def cache_with_short_timeout(*arguments, **options):
    distributed.synchronize_ranks()
    dist.set_timeout(timedelta(seconds=2))
    matrix = get_cached_matrix(*arguments, **options)
    dist.set_timeout(timedelta(minutes=5))
    problem.get_cached_matrix, cache._write_entry = get_cached_matrix, write
    return matrix
problem.MIN_CACHED_NODE_COUNT, distributed.HEARTBEAT_SECONDS = 0, 0.05
problem.get_cached_matrix, cache._write_entry = cache_with_short_timeout, write_slowly
sys.exit(main(sys.argv[1:]))"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def build_environment(directory, **variables):
    defaults = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return os.environ | defaults | {"AMGCN_CACHE": str(directory / "cache")} | variables


@pytest.fixture(scope="module")
def manual_launch(tmp_path_factory):
    """Return the exit status, stdout and stderr of two ranks that were started without torchrun."""
    directory = tmp_path_factory.mktemp("launch")
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SLOW_CACHE_SCRIPT, *OPTIONS],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=directory,
            env=build_environment(directory, RANK=rank, **variables),
        )
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.wait(), *output) for process, output in zip(processes, outputs, strict=True)]


@linux_only
def test_manual_launch_prints_one_result_despite_a_slow_cache_write(manual_launch):
    (status, stdout, stderr), second_rank = manual_launch
    assert status == 0 and json.loads(stdout)["model"] == "gcn", stderr
    assert second_rank[:2] == (0, "")


@linux_only
def test_torchrun_restarts_from_the_checkpoint(manual_launch, tmp_path):
    (tmp_path / "start.py").write_text(FAILING_RANK_SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    process = subprocess.run(
        [*command, "start.py", *OPTIONS, "--out", "run"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=build_environment(tmp_path),
        timeout=200,
    )
    assert process.returncode == 0 and "resuming from epoch 3" in process.stderr, process.stderr
    expected = json.loads(manual_launch[0][1])["runs"][0]["history"]
    assert json.loads(process.stdout)["runs"][0]["history"] == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"MASTER_ADDR": ""}, "requires MASTER_ADDR"),
        ({"RANK": ""}, "requires RANK"),
        ({"RANK": "2"}, "RANK must be below WORLD_SIZE=2"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be"),
        ({"GLOO_SOCKET_IFNAME": "absent0"}, "GLOO_SOCKET_IFNAME must name"),
    ],
)
def test_invalid_launcher_variable_is_named_in_the_error(changes, expected, cli, monkeypatch):
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    for name, value in (variables | {"MASTER_PORT": find_free_port()} | changes).items():
        monkeypatch.setenv(name, value)
    assert expected in cli().error
