"""CSR matrix whose product with a dense tensor is fast in the forward and backward passes."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from amgcn.kernels.matrices import to_csr, to_fastest_layout, to_matrix
from amgcn.kernels.tensors import view_as_tensor
from amgcn.runtime.arrays import build_csr

# Above this mean row length, the product is bound by reading the dense operand, which is then
# split into blocks of columns that stay in the CPU cache.
BLOCKING_ROW_LENGTH = 40
BLOCK_COLUMNS = 64
# torch gives each thread equally many consecutive rows. Rows are interleaved if one thread would
# get this multiple of its share of the entries, and if they are long enough to repay one copy.
MAX_THREAD_IMBALANCE = 1.25
INTERLEAVING_ROW_LENGTH = 12


class SparseMatrix:
    """CSR matrix with a fixed sparsity pattern, accepted by `torch.spmm`, `torch.mm` and `@`.

    Parameters
    ----------
    csr : csr_array of shape (n_rows, n_columns)
        Not copied on the CPU, and not validated; `prepare` validates its input.
    device : torch.device or str, default="cpu"
        Device of the tensors.

    Attributes
    ----------
    indptr : Tensor of shape (n_rows + 1,)
        Offset of each row in `indices` and `values`.
    indices : Tensor of shape (n_entries,)
        Column index of each stored entry.
    values : Tensor of shape (n_entries,)
        Value of each stored entry.
    """

    def __init__(self, csr: sp.csr_array, device: torch.device | str = "cpu") -> None:
        self.csr = csr
        self.shape = torch.Size(csr.shape)
        self.indptr = view_as_tensor(csr.indptr, device)
        self.indices = view_as_tensor(csr.indices, device)
        self.values = view_as_tensor(csr.data, device)
        self._base: SparseMatrix | None = None  # the matrix from which `with_values` derived this

    @classmethod
    def _from_tensors(
        cls, indptr: Tensor, indices: Tensor, values: Tensor, column_count: int
    ) -> SparseMatrix:
        """Wrap CSR components that were computed on the device, without downloading them."""
        matrix = cls.__new__(cls)
        matrix.shape = torch.Size((len(indptr) - 1, column_count))
        matrix.indptr = indptr
        matrix.indices = indices
        matrix.values = values
        matrix._base = None
        return matrix

    @cached_property
    def csr(self) -> sp.csr_array:
        """The constructor's argument, or a download. `with_values` does not replace its values."""
        base = self._base or self
        tensors = base.values, base.indices, base.indptr
        return sp.csr_array(tuple(tensor.cpu().numpy() for tensor in tensors), tuple(self.shape))

    @property
    def device(self) -> torch.device:
        """The device of the tensors."""
        return self.values.device

    @cached_property
    def T(self) -> SparseMatrix:
        """The transpose, which is cached."""
        if self._base is not None:
            order = self._base._transpose_order
            return self._base.T.with_values(self.values.index_select(0, order))
        if self.values.is_cpu:  # SciPy's counting sort is faster than torch's sort
            return SparseMatrix(self.csr.T.tocsr())
        order = self._transpose_order
        columns = torch.arange(self.shape[1] + 1, dtype=self.indices.dtype, device=self.device)
        return SparseMatrix._from_tensors(
            torch.searchsorted(self.indices.index_select(0, order), columns).to(columns.dtype),
            self._compute_row_indices().index_select(0, order),
            self.values.index_select(0, order),
            column_count=self.shape[0],
        )

    def to(self, device: torch.device | str) -> SparseMatrix:
        """Return this matrix on `device`."""
        if self.values.new_empty(0, device=device).device == self.device:  # "cuda" has no index
            return self
        moved = SparseMatrix(self.csr, device)
        return moved if self._base is None else moved.with_values(self.values.to(device))

    def cuda(self, device: int | None = None) -> SparseMatrix:
        """Return this matrix on the CUDA device with index `device`, or on the current one."""
        return self.to("cuda" if device is None else f"cuda:{device}")

    def to_coo(self) -> Tensor:
        """Return a copy as a coalesced COO tensor."""
        indices = torch.stack([self._compute_row_indices().long(), self.indices.long()])
        return torch.sparse_coo_tensor(
            indices, self.values.clone(), self.shape, check_invariants=False
        ).coalesce()

    def select_rows(self, index: np.ndarray) -> SparseMatrix:
        """Return the matrix of the rows in `index`, which may contain duplicates."""
        if self._base is not None:
            positions = self._compute_entry_positions(index)[1]
            return self._base.select_rows(index).with_values(self.values.index_select(0, positions))
        if self.values.is_cpu:
            return SparseMatrix(self.csr[index])
        indptr, positions = self._compute_entry_positions(index)
        return SparseMatrix._from_tensors(
            indptr,
            self.indices.index_select(0, positions),
            self.values.index_select(0, positions),
            column_count=self.shape[1],
        )

    def with_values(self, values: Tensor) -> SparseMatrix:
        """Return a matrix with this sparsity pattern and `values`, which may require gradients."""
        matrix = copy.copy(self)
        matrix.values = values
        matrix._base = self._base or self
        vars(matrix).pop("T", None)  # the cached transpose has the previous values
        return matrix

    def multiply(self, dense: Tensor, cached_product: Tensor | None = None) -> Tensor:
        """Return the matrix product `self @ dense`, differentiable in `values` and `dense`.

        Parameters
        ----------
        dense : Tensor of shape (n_columns, n_outputs)
        cached_product : Tensor of shape (n_rows, n_outputs), optional
            The value of the product. If passed, the result is an alias of it that autograd records.

        Returns
        -------
        Tensor of shape (n_rows, n_outputs)
        """
        if dense.dim() != 2 or len(dense) != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {tuple(self.shape)} and {tuple(dense.shape)}")
        return _SparseProduct.apply(self, self.values, dense, cached_product)

    __matmul__ = multiply

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        product_functions = torch.spmm, torch.mm, torch.matmul, torch.sparse.mm
        if function in product_functions and isinstance(args[0], cls) and not kwargs:
            return args[0] @ args[1]
        return NotImplemented

    @cached_property
    def _transpose_order(self) -> Tensor:
        """For each entry of the transpose, its position in `values`."""
        if not self.values.is_cpu:
            return self.indices.argsort(stable=True)
        positions = np.arange(self.csr.nnz, dtype=self.csr.indices.dtype)
        pattern = build_csr((positions, self.csr.indices, self.csr.indptr), shape=self.csr.shape)
        return torch.from_numpy(pattern.T.tocsr().data)

    @cached_property
    def _interleaved(self) -> tuple[SparseMatrix, Tensor] | None:
        """The rows in an order that balances the threads, and its inverse; None if not used."""
        row_count = self.shape[0]
        entry_count = len(self.values)
        if not self.values.is_cpu or entry_count < INTERLEAVING_ROW_LENGTH * row_count:
            return None
        thread_count = torch.get_num_threads()
        loads = np.diff(self.csr.indptr[np.linspace(0, row_count, thread_count + 1, dtype=int)])
        if loads.max() <= MAX_THREAD_IMBALANCE * entry_count / thread_count:
            return None
        order = np.argsort(np.arange(row_count) % thread_count, kind="stable")
        return self.select_rows(order), torch.from_numpy(np.argsort(order, kind="stable"))

    def _compute_row_indices(self) -> Tensor:
        """Return the row index of each stored entry."""
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices))

    def _compute_entry_positions(self, index: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the `indptr` of the rows in `index`, and their entries' positions in `values`.

        The number of entries is computed on the host, so that nothing waits for the device.
        """
        starts = self.csr.indptr[:-1][index].astype(np.int64)
        offsets = np.append(0, np.cumsum(self.csr.indptr[1:][index] - starts))
        entry_count = int(offsets[-1])
        indptr = torch.as_tensor(offsets, device=self.device)
        shifts = torch.as_tensor(starts - offsets[:-1], device=self.device)
        positions = torch.arange(entry_count, device=self.device)
        positions += shifts.repeat_interleave(indptr.diff(), output_size=entry_count)
        return indptr.to(self.indices.dtype), positions

    def _compute_product(self, dense: Tensor, values: Tensor) -> Tensor:
        """Compute each row of the product as an embedding bag: a weighted sum of `dense`'s rows."""
        is_blocked = dense.is_cpu and len(values) > BLOCKING_ROW_LENGTH * max(self.shape)
        products = [
            F.embedding_bag(
                self.indices,
                block.contiguous(),
                self.indptr,
                mode="sum",
                per_sample_weights=values.to(dense.dtype),
                include_last_offset=True,
            )
            for block in (dense.split(BLOCK_COLUMNS, dim=1) if is_blocked else [dense])
        ]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: SparseMatrix, values: Tensor, dense: Tensor, cached_product: Tensor | None
    ) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(dense if values.requires_grad else None)
        if cached_product is not None:
            return cached_product.detach()
        if matrix._base is None and matrix._interleaved:
            reordered, inverse_order = matrix._interleaved
            product = reordered._compute_product(dense.detach(), reordered.values)
            return product.index_select(0, inverse_order)
        return matrix._compute_product(dense.detach(), values.detach())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_values = None
        if ctx.needs_input_grad[1]:
            with torch.enable_grad():
                values = ctx.matrix.values.detach().requires_grad_()
                product = ctx.matrix._compute_product(ctx.saved_tensors[0].detach(), values)
            (grad_values,) = torch.autograd.grad(product, values, grad_output)
        grad_dense = ctx.matrix.T @ grad_output if ctx.needs_input_grad[2] else None
        return None, grad_values, grad_dense, None


type Operand = Tensor | SparseMatrix


def prepare(matrix: Any, device: torch.device | str | None = None) -> Operand:
    """Convert a constant matrix to the representation that multiplies fastest.

    Call it once for the features and for each graph, and pass the results to the model in every
    epoch.

    Parameters
    ----------
    matrix : ndarray, SciPy sparse matrix or Tensor of shape (n_rows, n_columns)
        A tensor may be dense, COO or CSR, and must not require gradients.
    device : torch.device or str, optional
        Device of the result. By default a tensor keeps its device, and other inputs use the CPU.

    Returns
    -------
    SparseMatrix or Tensor of shape (n_rows, n_columns)
        A dense tensor if `matrix` is dense and at least about 20% of its entries are non-zero.
        Otherwise a `SparseMatrix`, which `torch.spmm`, `torch.mm` and `@` accept as the left
        operand. The dtype is float64 for a float64 tensor, and float32 for any other input.
    """
    if isinstance(matrix, SparseMatrix):
        return matrix if device is None else matrix.to(device)
    is_double = isinstance(matrix, Tensor) and matrix.dtype == torch.float64
    if isinstance(matrix, Tensor):
        if matrix.requires_grad:
            raise ValueError(
                "matrix must be constant, got a tensor with requires_grad=True; "
                "pass it to the layer without calling prepare"
            )
        device = device or matrix.device
    matrix = to_matrix(matrix).astype(np.float64 if is_double else np.float32, copy=False)
    if not sp.issparse(matrix):
        # `to_csr` raises the error for any other number of dimensions.
        matrix = to_fastest_layout(matrix) if matrix.ndim == 2 else to_csr(matrix)
    if sp.issparse(matrix):
        return SparseMatrix(matrix, device or "cpu")
    # The caller may write to the result, which would crash on a read-only mapping.
    return torch.as_tensor(np.require(matrix, requirements="W"), device=device)


def prepare_learned(matrix: Tensor) -> SparseMatrix:
    """Convert the COO or CSR tensor `matrix`, which requires gradients, for one product."""
    coo = (matrix if matrix.is_sparse else matrix.to_sparse_coo()).coalesce()
    return SparseMatrix(to_csr(coo), matrix.device).with_values(coo.values())
