"""The division of an ensemble's members among the ranks that `torchrun` starts."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from amgcn.methods.ensemble.serialization import move_tensors
from amgcn.runtime import distributed
from amgcn.runtime.diagnostics import collect_messages, log_messages


def map_among_ranks[Item](
    function: Callable[[Item], Any], items: Sequence[Item], device: torch.device
) -> Iterator[Any]:
    """Yield `function(item)` for each of `items` on every rank. Only one rank computes each.

    A rank takes consecutive items, since consecutive members share most of their inputs.

    Parameters
    ----------
    function : callable
        Runs as in a single process. Its result must be picklable, and must not depend on the calls
        for other items. Its messages are logged on every rank.
    items : sequence
        The same on every rank.
    device : torch.device
        Device of the tensors in the results, which may be in nested dicts, lists and tuples.
    """
    if distributed.get_world_size() == 1:
        yield from [function(item) for item in items]
        return
    indices = np.arange(len(items))
    shards = [shard.tolist() for shard in np.array_split(indices, distributed.get_world_size())]
    local_indices = shards[distributed.get_rank()]
    cuda_index = torch.cuda.current_device() if device.type == "cuda" else -1  # is thread-local

    def compute_results() -> dict[int, Any]:
        results = {}
        for index in local_indices:
            with (
                distributed.isolate_rank(),
                torch.cuda.device(cuda_index),
                collect_messages(propagate=False) as messages,
            ):
                results[index] = move_tensors(function(items[index]), "cpu"), messages
        return results

    context = contextvars.copy_context()
    local_results = distributed.run_with_heartbeat(lambda: context.run(compute_results))
    for rank, shard in enumerate(shards):
        for index in shard:
            buffer: list[Any] = [local_results.pop(index, None)]
            dist.broadcast_object_list(buffer, src=rank)
            result, messages = buffer[0]
            log_messages(messages)
            yield move_tensors(result, device)
