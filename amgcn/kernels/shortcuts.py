"""Dispatch of the torch calls in an ordinary `forward` to faster, equivalent kernels.

While `FastKernelMode` is active, matrix products go to sparse.py and products.py, and `F.dropout`
to dropout.py. The mode intercepts calls and never inspects the model, so an edited model gets the
same speed-up.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amgcn.kernels.dropout import apply_dense_dropout, apply_dropout
from amgcn.kernels.lazy_tensor import LazyTensor
from amgcn.kernels.products import mm
from amgcn.kernels.sparse import SparseMatrix, prepare, prepare_learned

PRODUCT_FUNCTIONS = {
    torch.mm,
    torch.spmm,
    torch.matmul,
    torch.sparse.mm,
    Tensor.mm,
    Tensor.matmul,
    Tensor.__matmul__,
}
# From this ratio of stored entries to rows plus columns, a product costs more than caching it.
MIN_CACHED_ENTRY_RATIO = 6
MAX_CACHE_ELEMENTS = 2**28
_IS_MODE_ACTIVE = ContextVar("is_mode_active", default=False)


class FastKernelMode(TorchFunctionMode):
    """Torch function mode that replaces matrix products and dropout with this package's kernels.

    Parameters
    ----------
    cache_products : bool, default=False
        Whether to cache the sparse products computed without gradients, so that the first layer
        of an evaluation is reused by the next training step. Operands are compared by value, so
        no modification of the weights can make a cached product stale.
    """

    def __init__(self, cache_products: bool = False) -> None:
        super().__init__()
        self.cache_products = cache_products
        self.cache: list[tuple[SparseMatrix, Tensor, Tensor]] = []  # left, right, product
        # By the ids of a cached product and of a parameter: the product, attached to autograd.
        self._attached: dict[tuple[int, int], Tensor] = {}

    def run(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        """Return `function(*args, **kwargs)`, evaluated with this mode active."""
        if not torch.is_grad_enabled():  # a new evaluation
            self.cache.clear()
        self._attached.clear()
        with _IS_MODE_ACTIVE.set(True), self:
            return function(*args, **kwargs)

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = None
        if function in PRODUCT_FUNCTIONS and len(args) == 2 and not kwargs:
            result = self._dispatch_product(*args)
        elif function is F.linear and len(args) == 3 and isinstance(args[0], LazyTensor):
            x, weight, bias = args
            result = self._dispatch_product(x, weight.t())
            if result is not None and bias is not None:
                result = result + bias
        elif function is F.dropout:
            result = _dispatch_dropout(*args, **kwargs)
        return function(*args, **kwargs) if result is None else result

    def _dispatch_product(self, left: Any, right: Any) -> Tensor | None:
        """Return `left @ right`, or None if no kernel supports the operands."""
        if not (
            _is_ordinary_matrix(right)
            and right.layout == torch.strided
            and left.shape[1:] == right.shape[:1]
        ):
            return None
        if _is_ordinary_matrix(left) and left.layout == torch.strided:
            return mm(left, right)
        if _is_ordinary_matrix(left) and left.requires_grad:  # torch's gradient would be dense
            return prepare_learned(left) @ right
        wrapped = left if isinstance(left, LazyTensor) else wrap_constant(left)
        matrix = wrapped.matrix if isinstance(wrapped, LazyTensor) else wrapped
        return self._multiply_sparse(matrix, right) if isinstance(matrix, SparseMatrix) else None

    def _multiply_sparse(self, matrix: SparseMatrix, dense: Tensor) -> Tensor:
        is_costly = len(matrix.values) >= MIN_CACHED_ENTRY_RATIO * sum(matrix.shape)
        # On another device, each comparison of operands would wait for its result.
        if not (self.cache_products and is_costly and dense.is_cpu):
            return matrix @ dense
        for left, right, product in self.cache:
            if left is matrix and right.dtype == dense.dtype and torch.equal(right, dense):
                if not (dense.is_leaf and dense.requires_grad and torch.is_grad_enabled()):
                    return matrix.multiply(dense, cached_product=product).clone()
                # A parameter that several channels share then needs one backward product.
                key = id(product), id(dense)
                if key not in self._attached:
                    self._attached[key] = matrix.multiply(dense, cached_product=product)
                return self._attached[key].clone()
        product = matrix @ dense
        cache_size = sum(right.numel() + cached.numel() for _, right, cached in self.cache)
        if (
            not torch.is_grad_enabled()
            and cache_size + dense.numel() + product.numel() < MAX_CACHE_ELEMENTS
        ):
            self.cache.append((matrix, dense.clone(), product.clone()))
        return product


def wrap_constant(x: Any, dense: bool = False) -> Any:
    """Wrap a constant sparse matrix in a `LazyTensor`.

    Parameters
    ----------
    x : object
        Wrapped if it does not require gradients and is a `SparseMatrix`, or a float32 or float64
        CPU matrix that is sparse or mostly zero.
    dense : bool, default=False
        Whether a `SparseMatrix` stands for a dense tensor or a COO tensor.

    Returns
    -------
    LazyTensor or object
        The wrapper, or `x` itself if it is not such a matrix.
    """
    if isinstance(x, SparseMatrix):
        return x if x.values.requires_grad else LazyTensor.from_matrix(x, dense)
    is_float_matrix = _is_ordinary_matrix(x) and x.dtype in (torch.float32, torch.float64)
    if not (is_float_matrix and x.is_cpu and not x.requires_grad):
        return x
    matrix = prepare(x)
    if not isinstance(matrix, SparseMatrix):
        return x
    return LazyTensor.from_matrix(
        matrix, is_dense=x.layout == torch.strided and x.is_contiguous(), materialised=x
    )


def fast[Forward: Callable](forward: Forward) -> Forward:
    """Decorate `forward(self, features, *graphs)` to run under `FastKernelMode`.

    The decorator has no effect while the mode is already active, or under `torch.compile`.
    """

    @wraps(forward)
    def run_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler would record the prepared values as constants.
        if torch.compiler.is_compiling() or _IS_MODE_ACTIVE.get():
            return forward(self, *args, **kwargs)
        inputs = [wrap_constant(x, dense=index == 0) for index, x in enumerate(args)]
        return FastKernelMode().run(forward, self, *inputs, **kwargs)

    return cast(Forward, run_forward)


def _is_ordinary_matrix(x: Any) -> bool:
    """Return whether `x` is a 2-D tensor or parameter, and not of another subclass."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.dim() == 2


def _dispatch_dropout(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Return the result of `F.dropout`, or None if no kernel supports the arguments."""
    if inplace or not 0 <= p < 1:
        return None
    if not training or p == 0:
        return x
    if not isinstance(x, LazyTensor):
        return apply_dropout(x, p) if x.layout == torch.strided else None
    dropped = apply_dense_dropout(x.matrix, p) if x.is_dense and x.matrix else None
    return None if dropped is None else LazyTensor.from_matrix(dropped, is_dense=True)
