"""The fast kernels are dispatched to, match torch's results, and have working fallbacks."""

import operator
import platform
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from amgcn import prepare
from amgcn.kernels import adam, dropout, lazy_tensor, products
from amgcn.kernels.matrices import to_csr
from amgcn.kernels.self_checks import SELF_CHECKS, self_check
from amgcn.kernels.shortcuts import FastKernelMode, wrap_constant
from amgcn.kernels.sparse import SparseMatrix
from layers import GraphConvolution

MATRIX = sp.random_array((60, 50), density=0.3, format="csr", dtype=np.float32, random_state=0)
DENSE = torch.from_numpy(MATRIX.toarray())
IS_X86 = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkl.is_available()
# For each self-check: the module that calls it, and the owner and name of the kernel it guards.
GUARDED_KERNELS = {
    "check_functional_adam": (adam, adam, "_run_fused_step"),
    "check_onednn_product": (products, products, "_multiply_onednn"),
    "check_dropout_masks": (dropout, dropout, "_draw_chunks"),
    "check_bit_sampling": (dropout, dropout, "sample_bits"),
    "check_threshold_backward": (dropout, dropout._ReluDropout, "apply"),
    "check_version_counter": (lazy_tensor, lazy_tensor, "_get_version"),
}
WIDE_MODEL_OPTIONS = "--set", "nhid1=512", "--set", "epochs=3", "--device", "cpu", "--json"


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call of `owner.name`."""
    calls = []
    original = getattr(owner, name)

    def record_call(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.skipif(not IS_X86, reason="other builds may use the fallbacks")
@pytest.mark.parametrize("check_name", GUARDED_KERNELS)
def test_each_guarded_kernel_is_used_and_matches_its_fallback(check_name, cli, monkeypatch):
    assert set(GUARDED_KERNELS) == set(SELF_CHECKS)
    assert SELF_CHECKS[check_name]()
    module, kernel_owner, kernel_name = GUARDED_KERNELS[check_name]
    calls = record_calls(monkeypatch, kernel_owner, kernel_name)
    options = list(WIDE_MODEL_OPTIONS)
    if check_name == "check_version_counter":
        options += ["--model", "models.py:SFGCN"]
    monkeypatch.chdir(Path(__file__).parent.parent)
    min_size = 20_000 if check_name == "check_bit_sampling" else 10**9
    monkeypatch.setattr(dropout, "MIN_BIT_SAMPLING_SIZE", min_size)
    monkeypatch.setattr(products, "HAS_AVX512", True)
    kernel_losses = [epoch["loss"] for epoch in cli(*options).history]
    assert calls
    monkeypatch.setattr(module, check_name, lambda: False)
    fallback_losses = [epoch["loss"] for epoch in cli(*options).history]
    assert fallback_losses == pytest.approx(kernel_losses, rel=1e-4)


def test_self_check_that_raises_returns_false(monkeypatch):
    monkeypatch.setitem(SELF_CHECKS, "<lambda>", None)  # so that the registration is undone
    assert self_check(lambda: torch.ops.aten.no_such_operator())() is False


def test_evaluation_product_is_reused_until_the_weights_change(monkeypatch):
    calls = record_calls(monkeypatch, SparseMatrix, "_compute_product")
    x = wrap_constant(prepare(MATRIX), dense=True)
    weight = torch.randn(50, 4, requires_grad=True)
    mode = FastKernelMode(cache_products=True)
    with torch.no_grad():
        mode.run(lambda: torch.mm(x, weight).zero_())
    product = mode.run(lambda: x @ weight)
    assert len(calls) == 1
    assert_close(product, DENSE @ weight)
    assert_close(torch.autograd.grad(product.sum(), weight)[0], DENSE.T @ torch.ones(60, 4))
    weight.data[3] = 0  # a modification that torch's version counter does not detect
    assert_close(mode.run(lambda: x @ weight), DENSE @ weight)


def test_shared_weight_has_one_backward_product_and_independent_outputs(monkeypatch):
    x = wrap_constant(prepare(MATRIX), dense=True)
    weight = torch.randn(50, 4, requires_grad=True)
    mode = FastKernelMode(cache_products=True)
    with torch.no_grad():
        mode.run(lambda: x @ weight)
    calls = record_calls(monkeypatch, SparseMatrix, "_compute_product")

    def compute_loss(features):
        return ((features @ weight).mul_(3) * (features @ weight).relu_()).sum()

    for call_count in 1, 2:
        (gradient,) = torch.autograd.grad(mode.run(compute_loss, x), weight)
        assert len(calls) == call_count
        assert_close(gradient, torch.autograd.grad(compute_loss(DENSE), weight)[0])


@pytest.mark.parametrize("thread_count", [2, 3])
def test_rows_of_uneven_length_are_interleaved_without_changing_the_product(
    monkeypatch, thread_count
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    dense = torch.randn(201, 150, generator=torch.Generator().manual_seed(0)).flip(0).tril().flip(0)
    dense[120:] = 0
    matrix = SparseMatrix(to_csr(dense))
    weight = torch.randn(150, 130, requires_grad=True)
    product = matrix @ weight
    lengths = matrix._interleaved[0].indptr.diff()
    loads = [part.sum() for part in lengths.chunk(thread_count)]
    assert max(loads) < 1.05 * min(loads)
    assert_close(product, dense @ weight, atol=1e-4, rtol=1e-4)
    assert_close(torch.autograd.grad(product.sum(), weight)[0], dense.T @ torch.ones(201, 130))
    assert_close(matrix.with_values(2 * matrix.values) @ weight, 2 * product)


def multiply_after_scaling_in_place(x, weight):
    x.mul_(3)
    return x @ weight


@pytest.mark.parametrize(
    ("stays_sparse", "forward"),
    [
        (True, lambda x, w: x @ w),
        (True, lambda x, w: F.linear(x, w.T, w[0])),
        (True, lambda x, w: F.dropout(x, 0.4).mm(w) * x.shape[1] / x.size(0) + torch.rand(1)),
        (False, lambda x, w: torch.cat([x, 2 * x[:, :3] + 1], dim=1).mean(0) + x.T.sum() * w.sum()),
        (False, lambda x, w: F.normalize(F.dropout(x, 0.4)) @ w),
        (False, multiply_after_scaling_in_place),
    ],
)
def test_lazy_tensor_matches_dense_tensor(stays_sparse, forward):
    x = wrap_constant(prepare(MATRIX), dense=True)
    weight = torch.randn(50, 4, requires_grad=True)

    def compute_output_and_gradient(run, features):
        torch.manual_seed(0)
        output = run(forward, features, weight)
        return output, *torch.autograd.grad(output.square().sum(), weight)

    actual = compute_output_and_gradient(FastKernelMode().run, x)
    expected = compute_output_and_gradient(operator.call, DENSE.clone())
    assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    if stays_sparse:
        assert x.materialised is None


def test_replaced_values_survive_device_transfer_and_row_selection():
    matrix = prepare(MATRIX)
    rows = np.array([7, 0, 7, 59])
    doubled = matrix.with_values(2 * matrix.values)
    assert_close(doubled.to("cpu") @ torch.eye(50), 2 * DENSE)
    assert_close(doubled.select_rows(rows) @ torch.eye(50), 2 * DENSE[rows])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_learned_sparse_graph_has_no_dense_gradient(layout):
    node_count = 400_000  # a dense gradient would need 640 GB
    layer = GraphConvolution(2, 1, bias=False)
    edge_weight = torch.rand(node_count, requires_grad=True)
    x = torch.rand(node_count, 2)
    edge_index = torch.stack([torch.arange(node_count), torch.arange(node_count).roll(1)])
    graph = torch.sparse_coo_tensor(edge_index, edge_weight, (node_count, node_count)).coalesce()
    layer(x, graph if layout == torch.sparse_coo else graph.to_sparse_csr()).sum().backward()
    assert_close(edge_weight.grad, (x @ layer.weight)[edge_index[1], 0])
