"""The outputs of a model's `forward`, positional and named, restricted to a mini-batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from amgcn import models
from amgcn.kernels.lazy_tensor import LazyTensor
from amgcn.runtime import distributed
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError


def get_named_node_outputs(outputs: Any) -> dict[str, Tensor]:
    """Return the named outputs in `outputs`, a result of `forward`, that have a row per node."""
    return {
        name: value
        for name, value in getattr(outputs, "__dict__", {}).items()
        if isinstance(value, Tensor) and value.shape[:1] == outputs[0].shape[:1]
    }


def gather_batch_outputs(local_outputs: Any, nodes: Index) -> tuple[Any, ...]:
    """Restrict the outputs on a sampled neighbourhood to the batch, and join the ranks' shards.

    Parameters
    ----------
    local_outputs : tuple or Outputs
        The result of `forward`. Its first rows are this rank's shard of `nodes`.
    nodes : ndarray of shape (batch_size,)
        The batch.

    Returns
    -------
    tuple or Outputs
        Each output with a row per node has `batch_size` rows, and a sparse graph is the subgraph
        that the batch induces. Other named outputs are unchanged.
    """
    shard_size = len(distributed.get_rank_shard(nodes))
    positional = [output[:shard_size] for output in local_outputs if output is not None]
    dense_outputs = {}
    sparse_outputs = {}
    for name, tensor in get_named_node_outputs(local_outputs).items():
        if _is_dense(tensor):
            dense_outputs[name] = _slice_dense(tensor, shard_size)
        else:
            sparse_outputs[name] = _slice_sparse(name, tensor, shard_size)

    # The constraints couple all nodes of the batch, so each rank needs every shard's outputs.
    gathered = iter(distributed.all_gather_rows([*positional, *dense_outputs.values()], len(nodes)))
    outputs = tuple(None if output is None else next(gathered) for output in local_outputs)
    named = getattr(local_outputs, "__dict__", {}) | sparse_outputs
    for name, tensor in dense_outputs.items():
        named[name] = next(gathered).to(tensor.dtype)
    # An earlier release's models.py has no `Outputs`, and no named outputs.
    return models.Outputs(outputs, **named) if named else outputs


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_dense if isinstance(tensor, LazyTensor) else tensor.layout == torch.strided


def _slice_dense(tensor: Tensor, row_count: int) -> Tensor:
    """Return the first `row_count` rows of `tensor`, without materialising its other rows."""
    if isinstance(tensor, LazyTensor) and tensor.matrix is not None:
        return tensor.matrix.select_rows(np.arange(row_count)).to_coo().to_dense()
    return tensor[:row_count]


def _slice_sparse(name: str, tensor: Tensor, row_count: int) -> Tensor:
    """Return the first `row_count` rows of the output `name`, and as many columns if square."""
    if distributed.get_world_size() > 1:
        raise InputError(
            f"the named output {name} is sparse, which requires world_size=1, got "
            f"{distributed.get_world_size()}; return a dense tensor or a scalar instead"
        )
    coo = tensor.to_sparse_coo().coalesce()
    is_square = coo.shape[1:] == coo.shape[:1]
    node_axis_count = 2 if is_square else 1
    # Unlike `index_select` on a sparse tensor, masking its values is differentiable.
    is_in_batch = (coo.indices()[:node_axis_count] < row_count).all(dim=0)
    result = torch.sparse_coo_tensor(
        coo.indices()[:, is_in_batch],
        coo.values()[is_in_batch],
        (row_count,) * node_axis_count + coo.shape[node_axis_count:],
        check_invariants=False,
    )
    return result.coalesce()
