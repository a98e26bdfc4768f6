"""The product and dropout kernels, compared with torch's own operations."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from amgcn import InputError, prepare
from amgcn.kernels.dropout import (
    apply_dropout,
    apply_relu_dropout,
    apply_relu_dropout_to_each,
    drop_entries,
)
from amgcn.kernels.mt19937 import sample_bits
from amgcn.kernels.products import compute_gram, mm
from layers import GraphConvolution


def test_sparse_gradients_of_asymmetric_matrix_with_empty_row(device):
    torch.manual_seed(0)
    dense = (torch.rand(7, 5).double() * (torch.rand(7, 5) < 0.4)).to(device)
    dense[2] = 0
    matrix = prepare(dense.to_sparse())
    x = torch.rand(5, 3).double().to(device).requires_grad_()
    assert_close(torch.spmm(matrix, x), dense @ x)
    assert torch.autograd.gradcheck(lambda x: torch.mm(matrix, x), x)
    assert torch.autograd.gradgradcheck(lambda x: (matrix @ x).square(), x)
    values = matrix.values.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda values, x: matrix.with_values(values) @ x, (values, x))


@pytest.mark.parametrize("density", [0, 0.01, 0.7])  # the last is multiplied in column blocks
def test_sparse_product_matches_dense_product(density, device):
    matrix = sp.random_array(
        (300, 280), density=density, format="csr", dtype=np.float32, random_state=0
    )
    x = torch.randn(280, 150)
    actual = prepare(matrix, device) @ x.to(device)
    assert_close(actual.cpu(), torch.from_numpy(matrix.toarray()) @ x, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(2000, 300, 140), (2000, 130, 260), (9000, 64, 32), (9, 4, 2)])
def test_dense_products_and_gradients_match_torch(shape, device, monkeypatch):
    monkeypatch.setattr("amgcn.kernels.products.HAS_AVX512", True)
    row_count, inner_size, column_count = shape
    torch.manual_seed(0)
    left = torch.randn(row_count, inner_size, device=device, requires_grad=True)
    right = torch.randn(inner_size, column_count, device=device, requires_grad=True)
    for product, reference in [
        (mm(left, right), left @ right),
        (compute_gram(mm(left, right)), (left @ right).T @ (left @ right)),
    ]:
        grad_output = torch.randn_like(reference)
        gradients = torch.autograd.grad(product, (left, right), grad_output)
        reference_gradients = torch.autograd.grad(reference, (left, right), grad_output)
        for actual, expected in zip(
            [product, *gradients], [reference, *reference_gradients], strict=True
        ):
            assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.6, 1])
@pytest.mark.parametrize("shape", [(5, 3), (700, 400), (1001, 701), (0, 4)])
def test_dropout_matches_torch_values_and_random_stream(p, shape, device):
    x = torch.randn(shape, device=device)

    def run_dropout(dropout):
        torch.manual_seed(3)
        return dropout(x, p), dropout(x.T, p), torch.rand(3, device=device)

    assert_close(run_dropout(apply_dropout), run_dropout(F.dropout), rtol=0, atol=0)


def test_sample_bits_matches_torch_values_and_generator_state():
    generator = torch.Generator().manual_seed(5)
    reference = torch.Generator().manual_seed(5)
    counts = 20_000, 312 * 70, 312 * 70 + 1, *np.random.default_rng(0).integers(2e4, 3e6, 6)
    for offset, count in enumerate(map(int, counts)):
        # A float consumes one word, so that the word pair of a bit may straddle a twist.
        torch.rand(offset, generator=generator)
        torch.rand(offset, generator=reference)
        expected = torch.empty(count).bernoulli_(0.5, generator=reference)
        assert np.array_equal(sample_bits(count, generator), expected.numpy())
        assert torch.equal(generator.get_state(), reference.get_state())


def test_relu_dropout_matches_torch_values_and_gradient(device):
    x = torch.randn(300, 200, device=device, requires_grad=True)

    def compute_output_and_gradient(function):
        torch.manual_seed(0)
        output = function()
        return output, *torch.autograd.grad(output.cos().sum() + output.sum(), x)

    assert_close(
        compute_output_and_gradient(lambda: apply_relu_dropout(x, 0.3)),
        compute_output_and_gradient(lambda: F.dropout(x.relu(), 0.3)),
    )


def test_transpose_has_the_same_dropped_entries():
    matrix = drop_entries(prepare(sp.random_array((20, 30), density=0.2, random_state=0)), 0.5)
    assert_close((matrix @ torch.eye(30)).T, matrix.T @ torch.eye(20))


@pytest.mark.parametrize("index", [3, -1])
def test_out_of_range_index_raises(index):
    coo = torch.sparse_coo_tensor([[0], [index]], [1.0], (3, 3), check_invariants=False)
    csr = torch.sparse_csr_tensor([0, 1, 1, 1], [index], [1.0], (3, 3), check_invariants=False)
    for graph in coo, csr:
        with pytest.raises(InputError):
            GraphConvolution(2, 2)(torch.ones(3, 2), graph)
    with pytest.raises(InputError):
        prepare(sp.csr_array(([1.0], [index], [0, 1, 1, 1]), (3, 3)))


def test_learned_dense_graph_receives_gradients():
    graph = torch.eye(3, requires_grad=True)
    layer = GraphConvolution(2, 1, bias=False)
    layer(torch.ones(3, 2), graph).sum().backward()
    assert_close(graph.grad, layer.weight.sum().expand(3, 3))


def test_inexact_dropout_is_unbiased_in_every_column():
    torch.manual_seed(0)
    x = torch.ones(20_000, 8, requires_grad=True)
    output = next(apply_relu_dropout_to_each([x], 0.3, exact=False))
    assert_close(output.mean(dim=0), torch.ones(8), atol=0.02, rtol=0)
    assert_close(torch.autograd.grad(output.sum(), x)[0], output)
