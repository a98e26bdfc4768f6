"""Disk cache of matrices that are slow to compute. Any entry can be deleted safely."""

import hashlib
import json
import operator
import os
import shutil
import tokenize
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import xxhash
from numpy.typing import NDArray

from amgcn.runtime import distributed
from amgcn.runtime.arrays import Matrix, build_csr
from amgcn.runtime.diagnostics import collect_messages, log_messages
from amgcn.runtime.directories import (
    PRIVATE_DIRECTORY_MODE,
    create_private_file,
    make_private_directory,
)
from amgcn.runtime.files import get_cache_directory, remove_stale_drafts, write_atomically
from amgcn.runtime.scratch import iterate_row_blocks, map_npy, release_pages

# Above either limit, the least recently used entries are evicted.
MAX_CACHE_BYTES = 32e9
MAX_DISK_FRACTION = 0.5
CSR_COMPONENTS = "data", "indices", "indptr"
# What reading a damaged entry raises. NumPy parses a header as Python source, hence the last two.
READ_ERRORS = OSError, ValueError, KeyError, TypeError, EOFError, SyntaxError, tokenize.TokenError


def get_cached_matrix(key: str, compute: Callable[[], Matrix], collective: bool = False) -> Matrix:
    """Return the cached matrix for `key`, computing and storing it if it is absent or damaged.

    Two processes may compute the same entry. Each writes it atomically, so neither reads a partial
    entry.

    Parameters
    ----------
    key : str
        Must identify the content, not the name, of every input of `compute`.
    compute : callable
        Returns a dense or CSR matrix. The messages that it logs are stored in the entry, and
        logged again on each cache hit.
    collective : bool, default=False
        Whether `compute` is a collective operation. If so, a miss on any rank makes all call it.

    Returns
    -------
    ndarray or csr_array
        Memory-mapped and read-only if it is large.
    """
    path = get_cache_directory() / "matrices-2" / hashlib.sha256(key.encode()).hexdigest()[:32]
    is_private = _prepare_directory(path.parent)
    run_io = distributed.run_with_heartbeat if collective else operator.call
    matrix, messages = run_io(lambda: _read_entry(path))
    is_hit = distributed.all_agree(matrix is not None) if collective else matrix is not None
    if is_hit:
        log_messages(messages)
        return matrix
    with collect_messages() as messages:
        matrix = compute()
    if sp.issparse(matrix):
        matrix.sum_duplicates()  # so that SciPy never sorts the read-only mapping in place

    def write_entry(is_writer: bool) -> None:
        if is_writer and is_private:
            _write_entry(path, matrix, messages)

    # Rank 0 writes first, so that the ranks that share its cache find the entry and skip it.
    run_io(lambda: write_entry(not collective or distributed.get_rank() == 0))
    if collective:
        run_io(lambda: write_entry(distributed.get_rank() > 0))
    release_pages()
    stored_matrix, _ = run_io(lambda: _read_entry(path))
    return matrix if stored_matrix is None else stored_matrix


def _prepare_directory(directory: Path) -> bool:
    """Return whether `directory` exists and is private, so that entries may be written to it."""
    try:
        directory.parent.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        for existing in directory.parent.glob("matrices*"):  # those of earlier releases too
            with suppress(OSError):
                make_private_directory(existing)
        make_private_directory(directory)
    except OSError:
        return False
    remove_stale_drafts(directory)
    return True


def _compute_checksum(arrays: Iterable[NDArray], shape: list[int], messages: list[str]) -> str:
    digest = xxhash.xxh3_128(json.dumps([shape, messages]).encode())
    for array in arrays:
        digest.update(repr((array.dtype.str, array.shape)).encode())
        for rows in iterate_row_blocks(array):
            digest.update(np.ascontiguousarray(array[rows]).data)
        release_pages()
    return digest.hexdigest()


def _write_entry(path: Path, matrix: Matrix, messages: list[str]) -> None:
    """Write the entry at `path`, unless it exists or the disk is full or read-only."""
    if path.exists():
        return
    arrays = (
        {name: getattr(matrix, name) for name in CSR_COMPONENTS}
        if sp.issparse(matrix)
        else {"dense": matrix}
    )
    with suppress(OSError), write_atomically(path) as draft:
        _evict_entries(path.parent, sum(array.nbytes for array in arrays.values()))
        make_private_directory(draft)
        for name, array in arrays.items():
            np.save(create_private_file(draft / f"{name}.npy"), array)
        shape = list(map(int, matrix.shape))
        checksum = _compute_checksum(arrays.values(), shape, messages)
        metadata = json.dumps({"shape": shape, "notes": messages, "checksum": checksum})
        create_private_file(draft / "about.json").write_text(metadata, encoding="utf-8")


def _read_entry(path: Path) -> tuple[Matrix | None, list[str]]:
    """Return the matrix at `path` and its messages, or `(None, [])`. A damaged entry is removed."""
    if path.exists():
        with suppress(*READ_ERRORS):
            metadata = json.loads((path / "about.json").read_text(encoding="utf-8"))
            shape = metadata["shape"]
            messages = metadata["notes"]
            is_dense = (path / "dense.npy").exists()
            arrays = tuple(
                map_npy(path / f"{name}.npy")
                for name in (["dense"] if is_dense else CSR_COMPONENTS)
            )
            if _compute_checksum(arrays, shape, messages) == metadata["checksum"]:
                with suppress(OSError):
                    os.utime(path)  # eviction orders the entries by modification time
                return (arrays[0] if is_dense else build_csr(arrays, tuple(shape))), messages
        shutil.rmtree(path, ignore_errors=True)
    return None, []


def _evict_entries(directory: Path, required_bytes: int) -> None:
    """Remove the least recently used entries until `required_bytes` more fit within the limits."""
    entries = sorted(directory.glob("[!.]*"), key=lambda entry: -entry.stat().st_mtime)
    sizes = [sum(file.stat().st_size for file in entry.glob("*")) for entry in entries]
    limit = min(
        MAX_CACHE_BYTES, MAX_DISK_FRACTION * (shutil.disk_usage(directory).free + sum(sizes))
    )
    if required_bytes > limit:
        raise OSError(f"an entry of {required_bytes} bytes exceeds the cache limit of {limit:.0f}")
    for entry, cumulative_size in zip(entries, np.cumsum(sizes), strict=True):
        if cumulative_size + required_bytes > limit:
            shutil.rmtree(entry, ignore_errors=True)
