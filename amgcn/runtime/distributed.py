"""Collective operations between the ranks that `torchrun` starts.

Each function also works in a single process, without a process group.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

HEARTBEAT_SECONDS = 1
_IS_ISOLATED = ContextVar("is_isolated", default=False)


def isolate_rank() -> AbstractContextManager:
    """Return a context in which this thread computes alone, as if it had no process group."""
    return _IS_ISOLATED.set(True)


def get_world_size() -> int:
    """Return the number of ranks, which is 1 without a process group."""
    has_group = dist.is_available() and dist.is_initialized() and not _IS_ISOLATED.get()
    return dist.get_world_size() if has_group else 1


def get_rank() -> int:
    """Return the rank of this process, which is 0 without a process group."""
    return dist.get_rank() if get_world_size() > 1 else 0


def get_rank_shard(items: NDArray) -> NDArray:
    """Return this rank's contiguous shard of `items`."""
    return np.array_split(items, get_world_size())[get_rank()]


def synchronize_ranks() -> None:
    """Block until every rank has called this function."""
    all_agree(True)


def all_agree(condition: bool) -> bool:
    """Return whether `condition` is true on every rank."""
    vote = torch.tensor([int(condition)], device="cpu")
    if get_world_size() > 1:
        dist.all_reduce(vote, dist.ReduceOp.MIN)
    return bool(vote)


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` on every rank with their values on rank 0."""
    if get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def run_with_heartbeat[Result](function: Callable[[], Result]) -> Result:
    """Return `function()` once it has finished on every rank, however long that takes.

    The ranks keep exchanging messages meanwhile, so the process group's timeout still detects a
    lost rank. `function` runs in a thread, and must not communicate.
    """
    if get_world_size() == 1:
        return function()
    with futures.ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        while not all_agree(bool(futures.wait([future], HEARTBEAT_SECONDS).done)):
            pass
        return future.result()


def all_gather_rows(tensors: Sequence[Tensor], row_count: int) -> list[Tensor]:
    """Concatenate the rows that the ranks have computed for their shards.

    Every rank then computes the same loss, and gradients flow only through its local rows. They
    are multiplied by the world size, because DistributedDataParallel averages them and the loss
    requires their sum.

    Parameters
    ----------
    tensors : sequence of Tensor of shape (n_local_rows, ...)
        The results for `get_rank_shard` of `row_count` items.
    row_count : int
        Total number of rows over all ranks.

    Returns
    -------
    list of Tensor of shape (row_count, ...)
    """
    if get_world_size() == 1:
        return list(tensors)
    sizes = [len(shard) for shard in np.array_split(np.empty(row_count), get_world_size())]
    matrices = [tensor.reshape(len(tensor), -1) for tensor in tensors]
    rows = torch.cat(matrices, dim=1)  # so that one collective operation serves all tensors
    shards = list(rows.new_zeros(get_world_size(), sizes[0], rows.shape[1]))
    shards[get_rank()][: len(rows)] = rows.detach()
    dist.all_gather(shards, shards[get_rank()].clone())
    shards = [shard[:size] for shard, size in zip(shards, sizes, strict=True)]
    shards[get_rank()] = rows.detach() + get_world_size() * (rows - rows.detach())
    gathered = torch.cat(shards).split([matrix.shape[1] for matrix in matrices], dim=1)
    return [
        matrix.reshape(row_count, *tensor.shape[1:])
        for matrix, tensor in zip(gathered, tensors, strict=True)
    ]
