"""Large arrays as memory-mapped files, whose pages the operating system can reclaim."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike, NDArray

from amgcn.runtime.directories import ensure_writable
from amgcn.runtime.files import get_cache_directory
from amgcn.runtime.memory import require_memory

MIN_MAPPED_BYTES = 2**26  # the size in bytes from which an array is memory-mapped
BLOCK_ENTRIES = 2**22  # array elements processed at a time
_MAPPINGS: WeakSet[mmap.mmap] = WeakSet()


def get_byte_count(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """Return the size in bytes of an array of `shape` and `dtype`."""
    return math.prod(map(int, shape)) * np.dtype(dtype).itemsize


def is_large(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> bool:
    """Return whether an array of `shape` and `dtype` is large enough to be memory-mapped."""
    return get_byte_count(shape, dtype) >= MIN_MAPPED_BYTES


def find_scratch_directory(byte_count: int) -> Path | None:
    """Return a writable directory with space for `byte_count` bytes, or None.

    The cache comes first, since the system's temporary directory may be in memory.
    """
    directories = [get_cache_directory()]
    with suppress(FileNotFoundError):
        directories.append(Path(tempfile.gettempdir()))
    for directory in directories:
        # Writing to a mapping on a full disk would end the process with SIGBUS.
        if ensure_writable(directory) and shutil.disk_usage(directory).free >= 1.1 * byte_count:
            return directory
    return None


def allocate_array(
    shape: tuple[int, ...], dtype: DTypeLike = np.float32, path: Path | None = None
) -> NDArray:
    """Return an uninitialised array, which is memory-mapped if it is large.

    Parameters
    ----------
    shape : tuple of int
    dtype : dtype, default=np.float32
    path : Path, optional
        Existing file to map. The default is an unnamed temporary file, deleted with the array.

    Raises
    ------
    InputError
        If the array fits neither in a scratch directory nor in memory.
    """
    if not is_large(shape, dtype):
        return np.empty(shape, dtype)
    byte_count = get_byte_count(shape, dtype)
    directory = path.parent if path else find_scratch_directory(byte_count)
    if directory is None:
        require_memory(
            byte_count,
            f"an array of shape {shape}",
            f"{get_cache_directory()} is full or unwritable, "
            "so set $AMGCN_CACHE to another directory",
        )
        return np.empty(shape, dtype)
    with path.open("r+b") if path else tempfile.TemporaryFile(dir=directory) as file:
        return _register_mapping(np.memmap(file, dtype, "r+", shape=shape))


def map_npy(path: Path) -> NDArray:
    """Return the array of a .npy file: a read-only mapping if it is large, and otherwise a copy.

    A copy-on-write mapping would count as committed memory, and so be limited to the machine's.
    """
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    return _register_mapping(array) if is_large(array.shape, array.dtype) else np.array(array)


def _register_mapping(array: np.memmap) -> NDArray:
    """Register `array` for `release_pages`, and return it as a plain ndarray."""
    _MAPPINGS.add(array.base)  # type: ignore[arg-type]
    return np.asarray(array)


def release_pages() -> None:
    """Remove the mapped arrays' pages from the resident set. They are reloaded on access."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_MAPPINGS):
            mapping.madvise(mmap.MADV_DONTNEED)


def iterate_slices(count: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` items that cover `range(count)`."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def get_block_size(array: Any) -> int:
    """Return the number of rows of `array` that hold about `BLOCK_ENTRIES` elements."""
    return max(1, BLOCK_ENTRIES // max(1, int(np.prod(array.shape[1:]))))


def iterate_row_blocks(array: Any) -> Iterator[slice]:
    """Yield slices of `get_block_size(array)` rows that cover `array`."""
    return iterate_slices(array.shape[0], get_block_size(array))
