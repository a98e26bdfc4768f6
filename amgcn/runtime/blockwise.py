"""Computation of arrays in blocks of rows. Under torchrun, the ranks divide the blocks."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import DTypeLike, NDArray

from amgcn.runtime.directories import create_private_file
from amgcn.runtime.distributed import (
    all_agree,
    broadcast_tensors,
    get_rank,
    get_world_size,
    synchronize_ranks,
)
from amgcn.runtime.progress import track_progress
from amgcn.runtime.scratch import (
    allocate_array,
    find_scratch_directory,
    get_block_size,
    get_byte_count,
    is_large,
    iterate_slices,
    release_pages,
)
from amgcn.runtime.threads import compute_in_threads


def map_blocks(
    stage: str, blocks: Iterable[slice], compute_block: Callable[[slice], NDArray]
) -> Iterator[tuple[slice, NDArray]]:
    """Apply `compute_block` to each block. The ranks divide the work, and all get every result.

    Parameters
    ----------
    stage : str
        Label of the progress bar.
    blocks : iterable of slice
        The same on every rank.
    compute_block : callable
        Maps a block to an ndarray of shape (block.stop - block.start, ...).

    Yields
    ------
    block : slice
    rows : ndarray
        The result of `compute_block(block)`.
    """
    world_size = get_world_size()
    for batch in track_progress(stage, batched(blocks, world_size, strict=False)):
        local_rows = compute_block(batch[get_rank() % len(batch)])
        if len(batch) == 1:
            if world_size > 1:  # every rank has computed it, but perhaps with different rounding
                local_rows = np.ascontiguousarray(local_rows)
                dist.broadcast(torch.from_numpy(local_rows), src=0)
            yield batch[0], local_rows
        else:
            max_size = max(block.stop - block.start for block in batch)
            gathered = np.empty((world_size, max_size, *local_rows.shape[1:]), local_rows.dtype)
            gathered[get_rank(), : len(local_rows)] = local_rows
            dist.all_gather(
                list(torch.from_numpy(gathered)), torch.from_numpy(gathered[get_rank()]).clone()
            )
            for block, rows in zip(batch, gathered, strict=False):
                yield block, rows[: block.stop - block.start]


def build_array_in_blocks(
    stage: str,
    shape: tuple[int, ...],
    block_size: int,
    compute_block: Callable[[slice], NDArray],
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Build an array `block_size` rows at a time.

    Parameters
    ----------
    stage : str
        Label of the progress bar.
    shape : tuple of int
        Shape of the result.
    block_size : int
        Number of rows in a block.
    compute_block : callable
        Maps a slice of rows to their values.
    dtype : dtype, default=np.float32
        Type of the result.

    Returns
    -------
    ndarray of shape `shape`
        Memory-mapped if it is large. Ranks on one machine then share one file.
    """
    blocks = list(iterate_slices(shape[0], block_size))
    array = _allocate_shared_array(shape, dtype)
    if array is None:
        array = allocate_array(shape, dtype)
        for block, rows in map_blocks(stage, blocks, compute_block):
            array[block] = rows
    else:
        for block in track_progress(stage, blocks[get_rank() :: get_world_size()]):
            array[block] = compute_block(block)
        synchronize_ranks()
    if is_large(shape, dtype):
        release_pages()
    return array


def map_rows(stage: str, function: Callable[[NDArray], NDArray], array: NDArray) -> NDArray:
    """Return `function(array)`, computed in blocks if `array` is large, to limit temporaries.

    `function` must transform each row independently. `stage` labels the progress bar.
    """
    if not is_large(array.shape, np.float64):
        return function(array)
    example = function(array[:2])
    return build_array_in_blocks(
        stage,
        (len(array), *example.shape[1:]),
        get_block_size(array),
        partial(compute_in_threads, lambda block: function(array[block])),
        example.dtype,
    )


def _allocate_shared_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray | None:
    """Map one scratch file in every rank, and unlink it.

    Return None unless the array is large and there are several ranks, all on one POSIX machine.
    """
    if get_world_size() == 1 or not is_large(shape, dtype) or os.name != "posix":
        return None
    if not all_agree(os.environ.get("LOCAL_WORLD_SIZE") == str(get_world_size())):
        return None
    token = torch.tensor(secrets.randbits(62), device="cpu")
    broadcast_tensors([token])
    directory = find_scratch_directory(get_byte_count(shape, dtype))
    if not all_agree(directory is not None) or directory is None:  # every rank must vote
        return None
    path = directory / f".shared-{token:x}"
    try:
        if get_rank() == 0:
            create_private_file(path)
        synchronize_ranks()
        array = allocate_array(shape, dtype, path) if all_agree(path.exists()) else None
        synchronize_ranks()
    finally:
        path.unlink(missing_ok=True)
    return array
