"""AM-GCN on a large graph with faiss and PyTorch Geometric, from a file to all predictions.

Usage: python -m benchmarks.peer_pipeline DATA.npz OUTPUT_DIRECTORY DEVICE

It is a tuned pipeline: P X is precomputed, and the second layer samples its neighbours. It omits
the two constraints, calibration and the report, which favours it. The sampler is written in NumPy,
because PyG's `NeighborLoader` requires pyg-lib, which is not on PyPI.
"""

import copy
import json
import sys
import warnings
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.csv
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

import amgcn  # noqa: F401 (its workarounds make PyG importable)

# isort: split
from torch_geometric.nn import Linear, SAGEConv
from torch_geometric.utils import spmm

NEIGHBOUR_COUNT = 7
FANOUT = 8
BATCH_SIZE = 1024
HIDDEN_SIZE = 128
EMBEDDING_SIZE = 64
MAX_EPOCH_COUNT = 200
PATIENCE = 30  # divided by the root of the steps per epoch, as in the package
PROBE_COUNT = 4  # of √n cells: on a million nodes, about as many candidates as the package has
SVD_SIZE = 256  # faiss requires dense vectors, so sparse features are projected

type Block = tuple[Tensor, Tensor]  # rows of P X, and the (n_targets, n_rows) adjacency matrix


def to_tensor(matrix: NDArray | sp.csr_array) -> Tensor:
    """Return `matrix` as a dense or CSR tensor."""
    if isinstance(matrix, np.ndarray):
        return torch.from_numpy(matrix)
    indptr = torch.from_numpy(matrix.indptr).long()
    indices = torch.from_numpy(matrix.indices).long()
    return torch.sparse_csr_tensor(indptr, indices, torch.from_numpy(matrix.data), matrix.shape)


def find_knn_edges(features: NDArray | sp.csr_array) -> NDArray:
    """Return the (n_edges, 2) edges to each node's approximate cosine nearest neighbours."""
    if sp.issparse(features):
        from sklearn.decomposition import TruncatedSVD

        vectors = TruncatedSVD(SVD_SIZE, n_iter=2, random_state=0).fit_transform(features)
    else:
        vectors = features.copy()
    vectors = np.ascontiguousarray(vectors, np.float32)
    faiss.normalize_L2(vectors)
    cell_count = round(len(vectors) ** 0.5)
    index = faiss.index_factory(
        vectors.shape[1], f"IVF{cell_count},Flat", faiss.METRIC_INNER_PRODUCT
    )
    index.train(vectors[:: max(len(vectors) // (40 * cell_count), 1)])
    index.add(vectors)
    faiss.extract_index_ivf(index).nprobe = PROBE_COUNT
    _, neighbours = index.search(vectors, NEIGHBOUR_COUNT + 1)
    nodes = np.arange(len(vectors)).repeat(NEIGHBOUR_COUNT + 1)
    return np.column_stack([nodes, neighbours.ravel()])[neighbours.ravel() >= 0]


class Graph:
    """An undirected graph with self-loops, and the mean of each node's neighbours' features."""

    def __init__(self, edges: NDArray, features: NDArray | sp.csr_array) -> None:
        node_count = features.shape[0]
        shape = node_count, node_count
        directed = sp.csr_array((np.ones(len(edges), bool), edges.T.astype(np.int32)), shape)
        adjacency = directed + directed.T + sp.eye_array(node_count, dtype=bool)
        self.adjacency = adjacency.astype(np.float32)
        self.degrees = np.diff(self.adjacency.indptr)
        if sp.issparse(features):
            scaling = sp.diags_array(1 / self.degrees.astype(np.float32))
            self.propagated = scaling @ self.adjacency @ features
        else:
            self.propagated = spmm(to_tensor(self.adjacency), to_tensor(features), "mean").numpy()

    def get_block(self, nodes: NDArray | None, rng: np.random.Generator | None = None) -> Block:
        """Return the inputs of `nodes` (None is all). With `rng`, neighbours are sampled."""
        if nodes is None:
            return to_tensor(self.propagated), to_tensor(self.adjacency)
        rows = self.adjacency[nodes]
        if rng:
            lengths = np.diff(rows.indptr)
            rows.data *= rng.random(rows.nnz) < (FANOUT / lengths).repeat(lengths)
            rows.eliminate_zeros()
        sources, indices = np.unique(rows.indices, return_inverse=True)
        block = sp.csr_array((rows.data, indices, rows.indptr), (len(nodes), len(sources)))
        return to_tensor(self.propagated[sources]), to_tensor(block)


class Channel(nn.Module):
    """A two-layer GCN whose first aggregation is precomputed."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        bound = HIDDEN_SIZE**-0.5
        self.weight = nn.Parameter(torch.empty(feature_count, HIDDEN_SIZE).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(HIDDEN_SIZE))
        self.convolution = SAGEConv(HIDDEN_SIZE, EMBEDDING_SIZE, root_weight=False)

    def forward(self, propagated: Tensor, adjacency: Tensor) -> Tensor:
        """Return the embeddings of the targets of a `Block`."""
        hidden = (propagated @ self.weight + self.bias).relu_()
        return self.convolution((F.dropout(hidden, 0.5, self.training), None), adjacency)


class Model(nn.Module):
    """Two specific channels and a common one, fused by attention."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.channels = nn.ModuleList(Channel(feature_count) for _ in range(3))
        self.attention = nn.Sequential(Linear(EMBEDDING_SIZE, 16), nn.Tanh(), Linear(16, 1, False))
        self.classifier = Linear(EMBEDDING_SIZE, class_count)

    def forward(self, topology: Block, knn: Block) -> tuple[Tensor, Tensor]:
        """Return the logits and the embeddings."""
        first, second, common = self.channels
        mean = (common(*topology) + common(*knn)) / 2
        stacked = torch.stack([first(*topology), second(*knn), mean], dim=1)
        embedding = (self.attention(stacked).softmax(dim=1) * stacked).sum(dim=1)
        return self.classifier(embedding), embedding


def main(path: Path, output_directory: Path, device: str) -> None:
    """Train on the arrays in `path`, write the predictions, and print the scores as JSON."""
    arrays = dict(np.load(path))
    features = arrays["features"]
    if "indptr" in arrays:
        features = sp.csr_array((features, arrays["indices"], arrays["indptr"]))
    labels = torch.from_numpy(arrays["labels"]).to(device)
    graphs = Graph(arrays["edges"], features), Graph(find_knn_edges(features), features)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = Model(features.shape[1], int(labels.max()) + 1).to(device)
    optimiser = torch.optim.Adam(model.parameters(), 0.005, weight_decay=5e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, "max", 0.4, patience=0)

    def load_blocks(nodes: NDArray | None, is_sampled: bool = False) -> list[list[Tensor]]:
        blocks = (graph.get_block(nodes, rng if is_sampled else None) for graph in graphs)
        return [[tensor.to(device) for tensor in block] for block in blocks]

    def compute_accuracy(logits: Tensor, nodes: NDArray) -> float:
        return (logits.argmax(dim=1) == labels[nodes]).float().mean().item()

    validation_blocks = load_blocks(arrays["validation"])
    batch_count = -(-len(arrays["train"]) // BATCH_SIZE)
    accuracies: list[float] = []
    for epoch in range(MAX_EPOCH_COUNT):
        for nodes in np.array_split(rng.permutation(arrays["train"]), batch_count):
            logits, _ = model.train()(*load_blocks(nodes, is_sampled=True))
            optimiser.zero_grad()
            F.cross_entropy(logits, labels[nodes]).backward()
            optimiser.step()
        with torch.no_grad():
            logits, _ = model.eval()(*validation_blocks)
        accuracies.append(compute_accuracy(logits, arrays["validation"]))
        if batch_count >= 16:  # as in the package, few steps are too noisy to detect a plateau
            scheduler.step(accuracies[-1])
        if np.argmax(accuracies) == epoch:
            best_weights = copy.deepcopy(model.state_dict())
        is_converged = optimiser.param_groups[0]["lr"] < 1e-4
        if is_converged or epoch - np.argmax(accuracies) >= round(PATIENCE / batch_count**0.5):
            break

    model.load_state_dict(best_weights)
    with torch.no_grad():
        logits, embedding = model.eval()(*load_blocks(None))
    probabilities = logits.softmax(dim=1).T.cpu().numpy().astype(np.float64).round(6)
    table = pa.table({f"probability_{i}": column for i, column in enumerate(probabilities)})
    pyarrow.csv.write_csv(table, output_directory / "predictions.csv")
    np.save(output_directory / "embeddings.npy", embedding.cpu().numpy())
    scores = {
        "epochs": len(accuracies),
        "validation_accuracy": max(accuracies),
        "accuracy": compute_accuracy(logits[arrays["test"]], arrays["test"]),
    }
    print(json.dumps(scores))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
