"""Matrices that reside on the device if they fit, and otherwise in host memory or on disk.

No function here downloads from the device, except where a result does not fit on it.
"""

from collections.abc import Callable

import scipy.sparse as sp
import torch
from torch import Tensor

from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.kernels.tensors import view_as_tensor
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.blockwise import build_array_in_blocks
from amgcn.runtime.distributed import all_agree, get_world_size
from amgcn.runtime.memory import get_available_memory
from amgcn.runtime.progress import track_progress
from amgcn.runtime.scratch import get_byte_count, iterate_slices

# Of the device's free memory, for one matrix. The rest is left for other matrices and activations.
MAX_RESIDENT_FRACTION = 0.25


def get_device_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on `device`."""
    if device.type != "cuda":
        return get_available_memory()
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def select_storage_device(byte_count: float, device: torch.device) -> torch.device:
    """Return `device` if a matrix of `byte_count` bytes may reside on it, and otherwise the CPU.

    All ranks must call this function. They get one answer, since it decides how they divide work.
    """
    if device.type == "cpu":
        return device
    fits = byte_count <= MAX_RESIDENT_FRACTION * get_device_memory(device)
    return device if all_agree(fits) else torch.device("cpu")


def upload_if_fits(matrix: Matrix, device: torch.device, workspace_bytes: int = 0) -> Operand:
    """Return the dense or CSR `matrix` on `device` if it fits, and otherwise as a CPU view.

    `workspace_bytes` more must fit there too. The caller must not write to the result.
    """
    is_sparse = sp.issparse(matrix)
    arrays = [matrix.data, matrix.indices, matrix.indptr] if is_sparse else [matrix]
    device = select_storage_device(sum(array.nbytes for array in arrays) + workspace_bytes, device)
    return SparseMatrix(matrix, device) if is_sparse else view_as_tensor(matrix, device)


def gather_rows(matrix: Operand, index: Index, device: torch.device) -> Operand:
    """Return the rows `index` of `matrix` on `device`. They are selected where `matrix` resides."""
    if isinstance(matrix, SparseMatrix):
        return matrix.select_rows(index).to(device)
    return matrix.index_select(0, torch.as_tensor(index, device=matrix.device)).to(device)


def build_tensor_in_blocks(
    stage: str,
    shape: tuple[int, ...],
    block_size: int,
    compute_block: Callable[[slice], Tensor],
    device: torch.device,
) -> Tensor:
    """Build a float32 tensor `block_size` rows at a time, as `build_array_in_blocks` does.

    Returns
    -------
    Tensor of shape `shape`
        On `device` if it fits. Otherwise on the CPU, where it is memory-mapped if it is large.
    """
    storage_device = select_storage_device(get_byte_count(shape, "float32"), device)
    if storage_device.type == "cpu" or get_world_size() > 1:  # ranks exchange rows on the host
        array = build_array_in_blocks(
            stage, shape, block_size, lambda block: compute_block(block).cpu().numpy()
        )
        return view_as_tensor(array, storage_device)
    tensor = torch.empty(shape, dtype=torch.float32, device=device)
    for block in track_progress(stage, iterate_slices(shape[0], block_size)):
        tensor[block] = compute_block(block)
    return tensor
