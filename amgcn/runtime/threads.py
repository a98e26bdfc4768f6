"""Threads for work that torch does not parallelise: NumPy, SciPy, Arrow and small operations."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray

MAX_WORKER_COUNT = 4  # the workers contend for the interpreter lock between operations


def get_worker_count() -> int:
    """Return the number of worker threads, which follows `torch.get_num_threads`."""
    return min(torch.get_num_threads(), MAX_WORKER_COUNT)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for each of `items`. The workers divide torch's threads."""
    worker_count = min(get_worker_count(), len(items))
    if worker_count <= 1:
        return [function(item) for item in items]
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count // worker_count)
    try:
        with ThreadPoolExecutor(worker_count) as executor:
            futures = [executor.submit(copy_context().run, function, item) for item in items]
            return [future.result() for future in futures]
    finally:
        torch.set_num_threads(thread_count)


def compute_in_threads(compute_block: Callable[[slice], NDArray], block: slice) -> NDArray:
    """Return `compute_block(block)`, of whose rows each worker computes a shard."""
    shard_size = ceil((block.stop - block.start) / get_worker_count())
    shards = [
        slice(start, min(start + shard_size, block.stop))
        for start in range(block.start, block.stop, shard_size)
    ]
    results = map_in_threads(compute_block, shards)
    return results[0] if len(results) == 1 else np.concatenate(results)
