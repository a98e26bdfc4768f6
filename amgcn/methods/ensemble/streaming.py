"""Per-node matrices that are computed in blocks, and memory-mapped if they are large.

Graph products process a few columns of all nodes at a time, and members all columns of a few
nodes. On a small graph, or on an accelerator, the results are ordinary tensors.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.runtime.arrays import Index, build_csr
from amgcn.runtime.deadline import check_deadline
from amgcn.runtime.scratch import (
    allocate_array,
    get_byte_count,
    is_large,
    iterate_slices,
    release_pages,
)

type RowIndex = Index | slice
type RowReader = Callable[[RowIndex], Tensor]  # maps nodes to a tensor with a row for each

ALL_NODES = slice(None)
BLOCK_ROW_COUNT = 2**14
CHUNK_COLUMN_COUNT = 32
MAX_CACHED_BYTES = 16 * 10**9  # of the scratch files that `MatrixCache` retains


def finish_block() -> None:
    """Release the mapped pages that a block has read or written, and check the deadline."""
    release_pages()
    check_deadline()


def _store_array(array: NDArray) -> NDArray:
    if not is_large(array.shape, array.dtype):
        return array
    stored = allocate_array(array.shape, array.dtype)
    for rows in iterate_slices(len(array), max(1, len(array) // 4)):
        stored[rows] = array[rows]
        release_pages()
    return stored


def store_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a memory-mapped copy if it is large and in torch's CPU memory."""
    # Of the tensors here, only those that wrap a NumPy array, such as a mapping, are not resizable.
    if tensor.is_cpu and is_large(tensor.shape) and tensor.untyped_storage().resizable():
        return torch.from_numpy(_store_array(tensor.numpy()))
    return tensor


def store_graph(graph: sp.csr_array) -> sp.csr_array:
    """Return `graph`, or a memory-mapped copy if it is large."""
    arrays = _store_array(graph.data), _store_array(graph.indices), graph.indptr
    return build_csr(arrays, graph.shape)


def map_row_blocks(read_rows: RowReader, rows: Index) -> Tensor:
    """Return `read_rows(rows)`, computed `BLOCK_ROW_COUNT` rows at a time."""
    first_block = read_rows(rows[:BLOCK_ROW_COUNT])
    if len(rows) <= BLOCK_ROW_COUNT:
        return first_block
    shape = len(rows), *first_block.shape[1:]
    is_mapped = first_block.is_cpu and is_large(shape)
    result = torch.from_numpy(allocate_array(shape)) if is_mapped else first_block.new_empty(shape)
    for block in iterate_slices(len(rows), BLOCK_ROW_COUNT):
        result[block] = read_rows(rows[block]) if block.start else first_block
        finish_block()
    return result


@dataclass(frozen=True)
class NodeMatrix:
    """A float32 matrix with a row for each node. Indexing it returns rows as a tensor.

    Parameters
    ----------
    chunks : list of callable
        Each returns rows of some consecutive columns. The caller must not modify them.
    shape : tuple of int
    """

    chunks: list[RowReader]
    shape: tuple[int, int]

    @classmethod
    def from_reader(cls, read: Callable[[slice, RowIndex], Tensor], shape: tuple[int, int]) -> Self:
        """Wrap `read(columns, rows)`. It is called on each access if the matrix is large."""
        if not is_large(shape):
            return cls([read(slice(shape[1]), ALL_NODES).__getitem__], shape)
        column_slices = iterate_slices(shape[1], CHUNK_COLUMN_COUNT)
        return cls([partial(read, columns) for columns in column_slices], shape)

    def __getitem__(self, rows: RowIndex) -> Tensor:
        parts = []
        for read_chunk in self.chunks:
            parts.append(read_chunk(rows))
            release_pages()  # scattered rows map nearly all pages of a chunk
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def map_columns(self, function: Callable[[Tensor], Tensor]) -> NodeMatrix:
        """Return `function` of this matrix. It must transform each column independently."""
        chunks: list[RowReader] = []
        free_space = None  # of one file for all chunks, each of which may be too small to map
        for read_chunk in self.chunks:
            columns = read_chunk(ALL_NODES).contiguous()
            finish_block()
            result = function(columns)
            if result.is_cpu and is_large(self.shape):
                if free_space is None:
                    free_space = torch.from_numpy(allocate_array(self.shape)).ravel()
                result = free_space[: result.numel()].view_as(result).copy_(result)
                free_space = free_space[result.numel() :]
                release_pages()
            chunks.append(result.__getitem__)
        return NodeMatrix(chunks, self.shape)


class MatrixCache:
    """Memoises matrices, and evicts the least recently used beyond `MAX_CACHED_BYTES`."""

    def __init__(self) -> None:
        self.matrices: dict[Hashable, NodeMatrix] = {}

    def get_or_map(
        self, key: Hashable, source: NodeMatrix, function: Callable[[Tensor], Tensor]
    ) -> NodeMatrix:
        """Return `source.map_columns(function)`, memoised under `key`."""
        matrix = self.matrices.pop(key, None)
        if matrix is None:
            while self.matrices and self._count_bytes(source) > MAX_CACHED_BYTES:
                del self.matrices[next(iter(self.matrices))]
            matrix = source.map_columns(function)
        self.matrices[key] = matrix
        return matrix

    def _count_bytes(self, added: NodeMatrix) -> int:
        matrices = added, *self.matrices.values()
        return sum(get_byte_count(matrix.shape, np.float32) for matrix in matrices)
