"""Graph construction and normalisation, AM-GCN's two constraints, and the authors' loaders.

Every command runs this file, so edits to it change the trained model.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from amgcn.data.graphs import build_adjacency
from amgcn.kernels.matrices import sparse_mx_to_torch_sparse_tensor, to_csr, to_matrix
from amgcn.kernels.products import compute_gram, mm
from amgcn.kernels.sparse import prepare
from amgcn.neighbors.search import find_nearest_neighbours
from amgcn.runtime.arrays import Matrix, get_stored_values
from amgcn.runtime.diagnostics import collect_messages
from amgcn.runtime.errors import InputError

if TYPE_CHECKING:  # At run time, `__getattr__` provides these.
    from amgcn.experiments.scripts import Config, load_data, load_graph

__all__ = [
    "Config",
    "accuracy",
    "centre_columns",
    "chebyshev_polynomials",
    "common_loss",
    "compute_lambda_max",
    "knn_graph",
    "load_data",
    "load_graph",
    "loss_dependence",
    "normalize",
    "normalize_adj",
    "normalize_adj_torch",
    "prepare",
    "preprocess_adj",
    "propagation",
    "scaled_laplacian",
    "similarity_gap",
    "sparse_mx_to_torch_sparse_tensor",
]

# Graph construction and normalisation.


def propagation(adj: Matrix, normalization: str = "row") -> sp.csr_array:
    """Compute the propagation matrix P, the normalised adjacency matrix with self-loops.

    Parameters
    ----------
    adj : {ndarray, sparse matrix} of shape (n_nodes, n_nodes)
        Adjacency matrix A.
    normalization : {"row", "symmetric"}, default="row"
        "row" is D⁻¹ (A + I), as in the authors' code. "symmetric" is D^-1/2 (A + I) D^-1/2, as in
        the paper. D holds the row sums of A + I.

    Returns
    -------
    csr_array of shape (n_nodes, n_nodes)
    """
    _check_choice("normalization", normalization, ("row", "symmetric"))
    matrix = _to_float_csr(adj)
    self_loops = sp.eye_array(matrix.shape[0], dtype=matrix.dtype, format="csr")
    return _normalize_in_place(matrix + self_loops, symmetric=normalization == "symmetric")


def normalize(mx: Matrix) -> Matrix:
    """Divide each row of `mx` by its sum. The result is sparse if and only if `mx` is."""
    result = _normalize_in_place(_to_float_csr(mx), symmetric=False)
    return result if sp.issparse(mx) else result.toarray()


def normalize_adj(adj: Matrix) -> sp.csr_array:
    """Return D^-1/2 A D^-1/2, where A is `adj` and D holds its row sums."""
    return _normalize_in_place(_to_float_csr(adj), symmetric=True)


def preprocess_adj(adj: Matrix) -> sp.csr_array:
    """Return D^-1/2 (A + I) D^-1/2, Kipf and Welling's propagation matrix for A = `adj`."""
    return propagation(adj, "symmetric")


def knn_graph(
    features: Any,
    k: int,
    metric: str = "cosine",
    *,
    rule: str = "paper",
    search: str = "auto",
    block_size: int | None = None,
    notes: list[str] | None = None,
) -> sp.csr_array:
    """Build the k-nearest-neighbour graph of the nodes' features.

    Parameters
    ----------
    features : {ndarray, sparse matrix, Tensor} of shape (n_nodes, n_features)
        Finite feature values.
    k : int
        Number of neighbours per node, from 1 to n_nodes − 1. Ties go to the lower node index.
    metric : {"cosine", "heat"}, default="cosine"
        Cosine similarity, or the heat kernel exp(−‖xᵢ − xⱼ‖²/2). "cosine" never links nodes of
        similarity 0, so a zero row has no neighbours. A single feature defines no angles, and
        always uses "heat".
    rule : {"paper", "released"}, default="paper"
        "paper" links each node i to each of its neighbours j. "released" does so only if i < j,
        as the authors' stored files do.
    search : {"auto", "exact", "approximate"}, default="auto"
        Search algorithm. "auto" selects one by the size of `features`.
    block_size : int, optional
        Number of nodes to search at a time. It does not affect the result.
    notes : list of str, optional
        Receives a message with the measured recall of an approximate search.

    Returns
    -------
    csr_array of shape (n_nodes, n_nodes)
        Symmetric 0/1 adjacency matrix without self-loops.
    """
    matrix = to_matrix(features)
    values = get_stored_values(matrix)
    # NaN and infinity reach the extremes, which need no temporary array of the matrix's size.
    if matrix.ndim != 2 or not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        raise InputError(
            "features must be a 2-D matrix of finite numbers for the kNN graph",
            parameter="features",
        )
    node_count, feature_count = matrix.shape
    if not 0 < k < node_count:
        raise InputError(
            f"k must be from 1 to {node_count - 1} for {node_count} nodes, got {k}",
            parameter="k",
            value=k,
        )
    _check_choice("metric", metric, ("cosine", "heat"))
    _check_choice("rule", rule, ("paper", "released"))
    _check_choice("search", search, ("auto", "exact", "approximate"))

    use_cosine = metric == "cosine" and feature_count > 1
    with collect_messages() as messages:
        pairs = find_nearest_neighbours(matrix, k, use_cosine, search, block_size)
    if notes is not None:
        notes.extend(messages)
    if rule == "released":
        pairs = pairs[pairs[:, 0] < pairs[:, 1]]
    return build_adjacency(pairs, node_count)


# The constraints. They use (width, width) products in place of the paper's (n_nodes, n_nodes).


def common_loss(emb1: Tensor, emb2: Tensor) -> Tensor:
    """Compute the consistency constraint as in the authors' code: the mean of (UUᵀ − VVᵀ)².

    Parameters
    ----------
    emb1, emb2 : Tensor of shape (n_nodes, width)
        Common embeddings of two graphs. U and V are these with centred columns and then rows of
        unit length.

    Returns
    -------
    Tensor of shape ()
    """
    return similarity_gap(centre_columns(emb1), centre_columns(emb2)) / len(emb1) ** 2


def loss_dependence(emb1: Tensor, emb2: Tensor, dim: int | None = None) -> Tensor:
    """Compute the disparity constraint (HSIC) as in the authors' code.

    It is tr(R UUᵀ R VVᵀ) = ‖(RU)ᵀ(RV)‖²_F, with the centring matrix R = I − 11ᵀ/n_nodes.

    Parameters
    ----------
    emb1, emb2 : Tensor of shape (n_nodes, width)
        The specific embedding U and the common embedding V of one graph.
    dim : int, optional
        Number of nodes, as in the authors' signature. It is only validated.

    Returns
    -------
    Tensor of shape ()
    """
    if dim is not None and dim != len(emb1):
        raise ValueError(f"dim must be the number of nodes, {len(emb1)}, got {dim}")
    return mm(centre_columns(emb1).T, centre_columns(emb2)).square().sum()


def centre_columns(embedding: Tensor) -> Tensor:
    """Subtract its mean from each column of `embedding`."""
    return embedding - embedding.mean(dim=0, keepdim=True)


def similarity_gap(a: Tensor, b: Tensor) -> Tensor:
    """Compute ‖UUᵀ − VVᵀ‖²_F, the consistency constraint as in the paper.

    With S = U + V and D = U − V, it equals ½(⟨SᵀS, DᵀD⟩ + tr((DᵀS)²)). Unlike
    ‖UᵀU‖² + ‖VᵀV‖² − 2‖UᵀV‖², this form has no float32 cancellation as U approaches V.

    Parameters
    ----------
    a, b : Tensor of shape (n_nodes, width)
        Embeddings. U and V are these with rows of unit length.

    Returns
    -------
    Tensor of shape ()
    """
    u = F.normalize(a, dim=1)
    v = F.normalize(b, dim=1)
    s = u + v
    d = u - v
    cross = mm(d.T, s)
    return ((compute_gram(s) * compute_gram(d)).sum() + (cross * cross.T).sum()) / 2


# Functions for baselines and scripts.


def accuracy(output: Tensor, labels: Tensor) -> Tensor:
    """Return the fraction of rows of `output` whose argmax is the label, as a float64 scalar."""
    return (output.argmax(dim=1) == labels).double().mean()


def normalize_adj_torch(adj: Tensor) -> Tensor:
    """Compute `normalize_adj` of a tensor, differentiably.

    Parameters
    ----------
    adj : Tensor of shape (n_nodes, n_nodes)
        Dense, COO or CSR adjacency matrix.

    Returns
    -------
    Tensor of shape (n_nodes, n_nodes)
        With the layout and device of `adj`.
    """

    def compute_inverse_sqrt(degrees: Tensor) -> Tensor:
        is_zero = degrees == 0  # Also masked before `rsqrt`, whose gradient would be NaN.
        return degrees.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)

    if adj.layout == torch.strided:
        scale = compute_inverse_sqrt(adj.sum(dim=1))
        return scale[:, None] * adj * scale

    to_csr(adj)  # Raises if an index is out of bounds.
    coo = (adj if adj.is_sparse else adj.to_sparse_coo()).coalesce()
    rows, columns = coo.indices()
    values = coo.values()
    scale = compute_inverse_sqrt(values.new_zeros(adj.shape[0]).index_add(0, rows, values))
    result = torch.sparse_coo_tensor(
        coo.indices(),
        scale[rows] * values * scale[columns],
        adj.shape,
        is_coalesced=True,
        check_invariants=False,
    )
    return result if adj.is_sparse else result.to_sparse_csr()


def scaled_laplacian(adj: Matrix, lambda_max: float | None = None) -> sp.csr_array:
    """Compute 2L/λmax − I, for the normalised Laplacian L = I − normalize_adj(adj).

    Parameters
    ----------
    adj : {ndarray, sparse matrix} of shape (n_nodes, n_nodes)
    lambda_max : float, optional
        By default, `compute_lambda_max(adj)`.

    Returns
    -------
    csr_array of shape (n_nodes, n_nodes)
    """
    scale = 2 / (lambda_max or compute_lambda_max(adj))
    return (_build_laplacian(adj) * scale - sp.eye_array(adj.shape[0], format="csr")).tocsr()


def compute_lambda_max(adj: Matrix) -> float:
    """Return the largest eigenvalue of L = I − normalize_adj(adj), or 2 if L is zero."""
    from scipy.sparse.linalg import eigs, eigsh  # Slow to import, and rarely needed.

    laplacian = _build_laplacian(adj)
    if abs(laplacian).max() < 1e-12:  # The graph has only self-loops.
        return 2.0
    if adj.shape[0] < 3:  # Too small for ARPACK.
        return float(np.linalg.eigvals(laplacian.toarray()).real.max())
    # A fixed initial vector makes the result deterministic.
    initial_vector = np.random.default_rng(0).normal(size=adj.shape[0])
    if abs(laplacian - laplacian.T).max() < 1e-12:
        eigenvalues, _ = eigsh(laplacian, 1, which="LA", v0=initial_vector, tol=1e-8)
    else:
        eigenvalues, _ = eigs(laplacian, 1, which="LR", v0=initial_vector, tol=1e-8)
    return float(eigenvalues[0].real)


def chebyshev_polynomials(adj: Matrix, k: int) -> list[sp.csr_array]:
    """Return the Chebyshev polynomials T₀, ..., Tₖ of `scaled_laplacian(adj)`.

    They become dense as `k` grows, so the ChebNet baseline never forms them.
    """
    if k < 0:
        raise InputError(f"k must be at least 0, got {k}", parameter="k", value=k)
    laplacian = scaled_laplacian(adj)
    polynomials = [sp.eye_array(adj.shape[0], format="csr"), laplacian]
    while len(polynomials) <= k:
        polynomials.append(2 * laplacian @ polynomials[-1] - polynomials[-2])
    return polynomials[: k + 1]


def _build_laplacian(adj: Matrix) -> sp.csr_array:
    identity = sp.eye_array(adj.shape[0], format="csr")
    return identity - normalize_adj(to_csr(adj).astype(np.float64))


def _to_float_csr(matrix: Any) -> sp.csr_array:
    """Return a CSR copy of `matrix`, in float64 unless it already has a floating dtype."""
    matrix = to_csr(matrix)
    return matrix if matrix.dtype.kind == "f" else matrix.astype(np.float64)


def _normalize_in_place(matrix: sp.csr_array, symmetric: bool) -> sp.csr_array:
    """Scale `matrix` to D^-1/2 M D^-1/2 if `symmetric`, else D⁻¹ M. A row of sum 0 becomes 0."""
    if symmetric and ((matrix.data < 0).any() or not np.isfinite(matrix.data).all()):
        raise InputError("edge weights must be finite and not negative")
    row_sums = matrix.sum(axis=1, dtype=np.float64)
    exponent = -0.5 if symmetric else -1
    scale = np.power(row_sums, exponent, out=np.zeros_like(row_sums), where=row_sums != 0)
    scale = scale.astype(matrix.dtype)
    matrix.data *= scale.repeat(np.diff(matrix.indptr))
    if symmetric:
        matrix.data *= scale[matrix.indices]
    return matrix


def _check_choice(parameter: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(
            f"{parameter} must be one of {', '.join(choices)}, got {value!r}",
            parameter=parameter,
            value=value,
        )


def __getattr__(name: str) -> Any:
    """Import the authors' loaders on first use, since they depend on this module."""
    if name not in ("Config", "load_data", "load_graph"):
        raise AttributeError(f"module 'utils' has no attribute {name!r}")
    from amgcn.experiments import scripts

    return getattr(scripts, name)
