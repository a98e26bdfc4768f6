"""Graph construction and normalisation, compared with dense arithmetic."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose

from amgcn import InputError
from amgcn.data.conversion import convert_to_dataset
from amgcn.data.graphs import build_adjacency
from amgcn.utils import propagation
from utils import (
    chebyshev_polynomials,
    normalize,
    normalize_adj,
    normalize_adj_torch,
    preprocess_adj,
)

ASYMMETRIC = np.array([[0, 2, 1, 0], [1, 0, 0, 0], [0, 5, 0, 1], [0, 0, 0, 0]])


@pytest.mark.parametrize("pairs", [[[0, 1], [1, 2]], [[0, 1], [1, 0], [1, 2], [2, 1]]])
def test_edges_in_one_or_both_directions_give_the_same_graph(pairs):
    graph = build_adjacency(np.array(pairs), 3)
    assert_allclose(propagation(graph).toarray()[0], [0.5, 0.5, 0])
    assert_allclose(preprocess_adj(graph).toarray()[0], [0.5, 0.408, 0], atol=1e-3)


def test_duplicate_edges_are_summed_and_directions_take_the_maximum():
    graph = build_adjacency(np.array([[0, 1], [1, 0], [1, 2], [1, 2]]), 3, np.array([2, 5, 1, 1]))
    assert graph.toarray().tolist() == [[0, 5, 0], [5, 0, 2], [0, 2, 0]]


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, 1e300])
def test_invalid_weight_raises(weight):
    with pytest.raises(InputError, match="weight"):
        build_adjacency(np.array([[0, 1]]), 2, np.array([weight]))


def test_normalisation_of_an_asymmetric_integer_matrix_with_an_empty_row():
    scale = np.array([3**-0.5, 1, 6**-0.5, 0])
    expected = scale[:, None] * ASYMMETRIC * scale
    assert_allclose(normalize_adj(sp.csr_array(ASYMMETRIC)).toarray(), expected)
    assert_allclose(normalize(sp.coo_array(ASYMMETRIC)).toarray(), ASYMMETRIC * scale[:, None] ** 2)
    assert_allclose(normalize(ASYMMETRIC).sum(1), [1, 1, 1, 0])


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr])
def test_normalize_adj_torch_keeps_the_layout_and_is_differentiable(layout, device):
    def normalise_in_layout(dense):
        adjacency = dense if layout == torch.strided else dense.to_sparse(layout=layout)
        result = normalize_adj_torch(adjacency)
        assert result.layout == layout
        assert result.device == dense.device
        return result.to_dense()

    matrix = torch.tensor(ASYMMETRIC, dtype=torch.float64, device=device, requires_grad=True)
    result = normalise_in_layout(matrix)
    assert_allclose(result.detach().cpu(), normalize_adj(sp.csr_array(ASYMMETRIC)).toarray())
    result.sum().backward()
    assert matrix.grad.isfinite().all()
    assert torch.autograd.gradcheck(normalise_in_layout, (matrix.detach() + 1).requires_grad_())


@pytest.mark.parametrize(
    "graph",
    [
        nx.path_graph(2),
        nx.empty_graph(4),
        nx.complete_graph(3),
        nx.gnp_random_graph(30, 0.05, seed=0),
    ],
)
def test_chebyshev_polynomials_match_the_dense_recurrence_deterministically(graph):
    adjacency = nx.to_numpy_array(graph)
    identity = np.eye(len(adjacency))
    scale = np.maximum(adjacency.sum(1), 1) ** -0.5
    laplacian = identity - scale[:, None] * adjacency * scale
    expected = [identity, 2 * laplacian / np.linalg.eigvalsh(laplacian)[-1] - identity]
    for _ in range(2):
        expected.append(2 * expected[1] @ expected[-1] - expected[-2])

    def compute_polynomials(order):
        return [term.toarray() for term in chebyshev_polynomials(sp.csr_array(adjacency), order)]

    assert_allclose(compute_polynomials(3), expected, atol=1e-7)
    assert np.array_equal(compute_polynomials(3), compute_polynomials(3))
    assert len(compute_polynomials(0)) == 1


def convert_graph(graph, node_count):
    return convert_to_dataset(np.eye(node_count), None, graph).graphs["topology"]


def test_every_input_format_gives_the_same_graph():
    edge_index = np.array(ASYMMETRIC.nonzero())
    weights = ASYMMETRIC[tuple(edge_index)]
    tensor = torch.tensor(ASYMMETRIC)
    for graph in (
        ASYMMETRIC,
        sp.csr_array(ASYMMETRIC),
        sp.csr_matrix(ASYMMETRIC),
        sp.lil_matrix(ASYMMETRIC),
        tensor,
        tensor.to_sparse(),
        tensor.to_sparse_csr(),
        (edge_index, weights),
        (torch.tensor(edge_index), torch.tensor(weights)),
        (edge_index.T, weights),
        nx.from_numpy_array(ASYMMETRIC, create_using=nx.DiGraph),
    ):
        assert_allclose(convert_graph(graph, 4).toarray(), np.maximum(ASYMMETRIC, ASYMMETRIC.T))


@pytest.mark.parametrize("node", [3, -1, 0.5])
def test_edge_index_outside_the_graph_raises(node):
    with pytest.raises(InputError, match="names node"):
        convert_graph(np.array([[0, 1, 2], [1, 2, node]]), 3)
