"""Permissions, integrity checks and clean-up of the cache, scratch files and checkpoints."""

import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from amgcn.runtime import cache, files, scratch
from amgcn.runtime.errors import InputError
from amgcn.training.checkpoint import Checkpoint

ROOT = Path(__file__).parent.parent
DENSE = np.random.default_rng(0).random((200, 50))
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and signals")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AMGCN_CACHE", str(tmp_path / "cache"))
    previous_umask = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(previous_umask)


def list_shared_paths(directory):
    """Return the paths under `directory` that other users can access."""
    paths = [directory, *directory.rglob("*")]
    return [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


def overwrite_with_zeros(path, offset, count):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(count))


def save_checkpoint(path):
    checkpoint = Checkpoint(path, lambda: "identity")
    checkpoint.next_save_time = 0
    checkpoint.save_if_due(
        lambda: {"history": [], "weights": torch.ones(10_000)}, is_finished=False
    )
    return checkpoint


@posix_only
def test_new_cache_entries_and_checkpoints_are_private(cache_directory):
    cache.get_cached_matrix("dense", lambda: DENSE)
    cache.get_cached_matrix("sparse", lambda: sp.csr_array(DENSE))
    save_checkpoint(Path("run.checkpoints/0.pt"))
    assert len(list(cache_directory.rglob("*.npy"))) == 4
    assert list_shared_paths(cache_directory) == []
    assert list_shared_paths(Path("run.checkpoints")) == []


@posix_only
def test_entries_of_earlier_releases_become_private(cache_directory):
    for name in "matrices-1/a.npz", "matrices-2/b/dense.npy", "unrelated/file":
        (cache_directory / name).parent.mkdir(parents=True)
        (cache_directory / name).touch()
    cache.get_cached_matrix("key", lambda: DENSE)
    shared_names = {path.name for path in list_shared_paths(cache_directory)}
    assert shared_names == {"cache", "unrelated", "file"}


@pytest.mark.parametrize("name", ["dense.npy", "data.npy", "indices.npy", "indptr.npy"])
@pytest.mark.parametrize("offset", [16, 200])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_damaged_cache_entry_is_recomputed_once(name, offset, is_mapped, monkeypatch):
    if is_mapped:
        monkeypatch.setattr(scratch, "MIN_MAPPED_BYTES", 1)
    convert = np.array if name == "dense.npy" else sp.csr_array
    cache.get_cached_matrix("key", lambda: convert(DENSE))
    overwrite_with_zeros(next(Path("cache").rglob(name)), offset, 64)
    recomputed = cache.get_cached_matrix("key", lambda: convert(DENSE))
    assert np.array_equal(sp.csr_array(recomputed).toarray(), DENSE)
    reloaded = cache.get_cached_matrix("key", lambda: pytest.fail("the entry was not replaced"))
    assert np.array_equal(sp.csr_array(reloaded).toarray(), DENSE)


def test_checkpoint_with_zeroed_block_is_not_loaded():
    checkpoint = save_checkpoint(Path("run.checkpoints/0.pt"))
    content = checkpoint.path.read_bytes()
    assert checkpoint.load()["weights"].all()
    for offset in range(0, len(content), 4096):
        checkpoint.path.write_bytes(content)
        overwrite_with_zeros(checkpoint.path, offset, min(4096, len(content) - offset))
        assert checkpoint.load() is None


@pytest.mark.parametrize("has_temporary_directory", [True, False])
def test_unwritable_cache_falls_back_to_temporary_directory_or_memory(
    has_temporary_directory, monkeypatch
):
    Path("cache").touch()
    monkeypatch.setattr(scratch, "MIN_MAPPED_BYTES", 1)
    if not has_temporary_directory:
        monkeypatch.setattr(tempfile, "tempdir", "cache/tmp")
    array = scratch.allocate_array(DENSE.shape, DENSE.dtype)
    array[:] = DENSE
    assert array.flags.owndata != has_temporary_directory
    assert np.array_equal(cache.get_cached_matrix("key", lambda: array), DENSE)


def test_oversized_array_error_names_the_cache_variable():
    with pytest.raises(InputError, match="AMGCN_CACHE"):
        scratch.allocate_array((2**30, 2**20))


WRITER_SCRIPT = """import time
from pathlib import Path
from amgcn.cli import _exit_on_signals
from amgcn.runtime.files import write_atomically
with _exit_on_signals(), write_atomically(Path("other")) as draft:
    draft.mkdir()
    (draft / "model.pt").touch()
    print(draft, flush=True)
    for _ in range(1200):  # a blocking read could begin just after the signal, and never return
        time.sleep(0.05)"""


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGHUP", "SIGKILL"])
def test_draft_is_removed_only_after_its_writer_exits(signal_name):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT],
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as writer:
        draft = Path(writer.stdout.readline().strip())
        files.write_text(Path("result.txt"), "")
        assert (draft / "model.pt").exists()
        writer.send_signal(getattr(signal, signal_name))
        writer.wait(timeout=60)
    assert draft.exists() == (signal_name == "SIGKILL")
    files.require_new_directory(Path("run"))
    assert os.listdir() == ["result.txt"]


def test_cleanup_removes_only_names_that_match_the_draft_pattern():
    Path("run").mkdir()
    Path("run/.draft-0123456789ab.json").touch()
    Path(".draft-thesis.tex").touch()
    files.require_new_directory(Path("run"))
    assert sorted(os.listdir()) == [".draft-thesis.tex", "run"]


def test_eviction_skips_a_draft_in_progress(cache_directory, monkeypatch):
    cache.get_cached_matrix("first", lambda: DENSE)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1.5 * DENSE.nbytes)
    with files.write_atomically(cache_directory / "matrices-2/entry") as draft:
        draft.mkdir()
        np.save(draft / "dense.npy", DENSE)
        cache.get_cached_matrix("second", lambda: DENSE)
        assert (draft / "dense.npy").exists()


def test_tune_rejects_a_locked_directory(cli):
    options = "tune", "--model", "mlp", "--set", "epochs=1", "--out", "search", "--trials"
    for trial_count in 1, 2:  # a new search, then a resumed one
        with files.lock_directory(Path("search")):
            assert "in use" in cli(*options, trial_count).error
        assert len(cli(*options, trial_count, "--json").json["trials"]) == trial_count
    assert sorted(os.listdir("search")) == ["best.ini", "trials.json"]


def test_model_with_undecodable_zip_member_name_is_reported_as_damaged(cli):
    cli("--model", "mlp", "--set", "epochs=1", "--out", "run")
    path = Path("run/model.pt")
    content = path.read_bytes()
    for index in content.index(b"byteorder"), content.rindex(b"byteorder"):
        path.write_bytes(content[:index] + b"\xff" + content[index + 1 :])
        assert "damaged" in cli("predict", "run").error
