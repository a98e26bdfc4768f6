"""Matrix products, dispatched to the fastest available kernel.

torch sends float32 products to MKL, which does not use AVX-512 on AMD processors. oneDNN, which
torch also ships, does, and has the same precision. Without AVX-512, MKL is about 10% faster.
"""

from typing import Any

import torch
from torch import Tensor

from amgcn.kernels.self_checks import make_test_tensor, self_check
from amgcn.kernels.sparse import Operand, SparseMatrix

# Below either threshold, oneDNN's set-up time outweighs its gain.
MIN_ONEDNN_DIMENSION = 32
MIN_ONEDNN_MULTIPLICATIONS = 2**24
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def mm(left: Operand, right: Tensor) -> Tensor:
    """Return `torch.mm(left, right)`, where `left` is a dense or sparse tensor, or prepared."""
    if isinstance(left, SparseMatrix):
        return left @ right
    if _should_use_onednn(left, right):
        return _OnednnProduct.apply(left, right)
    return torch.mm(left, right)


def apply_affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `x @ weight.T + bias` in one pass.

    Parameters
    ----------
    x : Tensor of shape (n_rows, n_inputs)
    weight : Tensor of shape (n_outputs, n_inputs)
    bias : Tensor of shape (n_outputs,)
        All three must be contiguous float32 tensors that do not require gradients.

    Returns
    -------
    Tensor of shape (n_rows, n_outputs)
    """
    if HAS_AVX512 and x.is_cpu and torch.backends.mkldnn.enabled and check_onednn_product():
        return _multiply_onednn(x, weight.T, bias)
    return torch.addmm(bias, x, weight.T)


def compute_gram(x: Tensor) -> Tensor:
    """Return `x.T @ x`, with a backward pass that needs one product instead of two."""
    return _GramProduct.apply(x)


class _OnednnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        if left.T.is_contiguous():
            return _multiply_transposed_onednn(left.T, right.contiguous())
        return _multiply_onednn(
            left.contiguous(), right if right.T.is_contiguous() else right.contiguous()
        )

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        return (
            mm(grad_output.contiguous(), right.T) if ctx.needs_input_grad[0] else None,
            mm(left.T, grad_output) if ctx.needs_input_grad[1] else None,
        )


class _GramProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return mm(x.T, x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return mm(x, (grad_output + grad_output.T).to(x.dtype))


def _should_use_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        HAS_AVX512
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and all(x.is_cpu and x.dtype == torch.float32 and x.dim() == 2 for x in (left, right))
        and left.layout == right.layout == torch.strided
        and left.shape[1] == right.shape[0]
        and min(*left.shape, right.shape[1]) >= MIN_ONEDNN_DIMENSION
        and left.numel() * right.shape[1] >= MIN_ONEDNN_MULTIPLICATIONS
        and (left.is_contiguous() or min(len(left), right.shape[1]) >= 2 * MIN_ONEDNN_DIMENSION)
        and check_onednn_product()
    )


def _multiply_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias`, with the private operator that torch's compiler uses."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _multiply_transposed_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right` without a transposed copy, as a linear layer's weight gradient."""
    weight = left.new_empty(left.shape[1], right.shape[1])
    return torch.ops.aten.mkldnn_linear_backward_weights(
        left.to_mkldnn(), right.to_mkldnn(), weight, False
    )[0]


@self_check
def check_onednn_product() -> bool:
    """Check that both oneDNN operators agree with `torch.mm`, in each supported memory layout."""
    if not torch.backends.mkl.is_available():  # not x86
        return False
    left = make_test_tensor(9, 5)
    right = make_test_tensor(5, 7)
    bias = right[0]
    products = [
        _multiply_onednn(left, right, bias) - bias,
        _multiply_onednn(left, right.T.contiguous().T, bias) - bias,
        _multiply_transposed_onednn(left.T.contiguous(), right),
    ]
    return all(torch.allclose(product, left @ right, atol=1e-5) for product in products)
