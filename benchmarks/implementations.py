"""Print the seconds per epoch, including evaluation, of one implementation of a model.

Usage: python -m benchmarks.implementations IMPLEMENTATION DATASET MODEL DEVICE EPOCH_COUNT

ours          this package's training loop, for any model
pyg           a baseline built from PyTorch Geometric's layers

The others are AM-GCN in a training loop like the authors':

literal       the literal implementation of the released code
usual         PyG's layers, with d × d losses
tuned-dense   the same with fused Adam
tuned-sparse  the same with fused Adam and sparse features
"""

import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amgcn.configuration.resolution import resolve_settings
from amgcn.kernels.matrices import sparse_mx_to_torch_sparse_tensor
from amgcn.runtime.memory import keep_freed_memory
from amgcn.training.experiment import Experiment
from amgcn.training.loading import load_training_data
from amgcn.utils import propagation
from benchmarks.timing import time_epochs
from tests import literal


def compute_consistency(u: Tensor, v: Tensor) -> Tensor:
    """Return the consistency loss of the n × d embeddings `u` and `v`, from d × d products."""
    u, v = (F.normalize(z - z.mean(0)) for z in (u, v))
    total = (u.T @ u).square().sum() + (v.T @ v).square().sum() - 2 * (u.T @ v).square().sum()
    return total / len(u) ** 2


def compute_hsic(u: Tensor, v: Tensor) -> Tensor:
    """Return the HSIC of the n × d embeddings `u` and `v`, from a d × d product."""
    return ((u - u.mean(0)).T @ (v - v.mean(0))).square().sum()


class EpochBenchmark:
    """The data and untuned settings that all implementations of `model` on `dataset` share."""

    def __init__(self, dataset: str, model: str, device: str) -> None:
        overrides = {"dataset": dataset, "model": model, "epochs": 1000}
        settings, source = resolve_settings(None, overrides, tuned=False)
        self.experiment = Experiment(load_training_data(source, settings), settings, device)
        self.problem = self.experiment.build_problem()
        self.split = self.experiment.dataset.splits[0]
        self.labels = torch.as_tensor(self.experiment.dataset.labels, device=self.problem.device)

    def _to_tensor(self, matrix: sp.csr_array, layout: torch.layout) -> Tensor:
        tensor = sparse_mx_to_torch_sparse_tensor(matrix).to(self.problem.device)
        return tensor.to_dense() if layout == torch.strided else tensor.to_sparse(layout=layout)

    def _build_optimiser(self, model: nn.Module, fused: bool | None) -> torch.optim.Adam:
        settings = self.experiment.settings
        return torch.optim.Adam(
            model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=fused
        )

    def time_package(self, epoch_count: int) -> float:
        """Return the median epoch of the package's loop, which scores and copies best weights."""
        end_times: list[float] = []
        experiment = self.experiment.with_settings({"epochs": epoch_count + 3, "patience": 0})
        experiment.run(progress=lambda entry: end_times.append(time.perf_counter()))
        return float(np.median(np.diff(end_times[2:])))

    def iterate_amgcn_epochs(self, implementation: str) -> Iterator[object]:
        """Return an iterator that trains the `implementation` of AM-GCN for an epoch per item."""
        settings = self.experiment.settings
        problem = self.problem
        sizes = problem.features.shape[1], problem.outputs, settings.nhid1, settings.nhid2
        model: nn.Module
        if implementation == "literal":
            model = literal.Model(*sizes, settings.dropout)
            constraints = literal.compute_consistency, literal.compute_hsic
        else:
            from torch_geometric.nn import GCNConv

            model = literal.Model(*sizes, settings.dropout, partial(GCNConv, normalize=False))
            constraints = compute_consistency, (compute_hsic if settings.beta else lambda u, v: 0)
        feature_layout = torch.sparse_csr if implementation == "tuned-sparse" else torch.strided
        graph_layout = torch.sparse_coo if implementation == "literal" else torch.sparse_csr
        inputs = [
            self._to_tensor(problem.features, feature_layout),
            self._to_tensor(propagation(problem.topology), graph_layout),
            self._to_tensor(propagation(problem.knn), graph_layout),
        ]
        return literal.iterate_epochs(
            model.to(problem.device),
            self._build_optimiser(model, True if implementation.startswith("tuned") else None),
            inputs,
            self.labels,
            self.split.train,
            self.split.test,
            settings.beta,
            settings.theta,
            constraints=constraints,
        )

    def _build_pyg_baseline(self) -> tuple[list[nn.Module], Tensor]:
        """Return the baseline's two layers, and the graph in the fastest form that they accept."""
        from torch_geometric.nn import ChebConv, GATConv, GCNConv, MixHopConv

        settings = self.experiment.settings
        topology = self.problem.topology
        input_size = self.problem.features.shape[1]
        output_size = self.problem.outputs
        if settings.model == "gcn":
            return [
                GCNConv(input_size, settings.nhid1, normalize=False),
                GCNConv(settings.nhid1, output_size, normalize=False),
            ], self._to_tensor(propagation(topology, "symmetric"), torch.sparse_csr)
        if settings.model == "mixhop":
            return [
                MixHopConv(input_size, settings.nhid1),
                MixHopConv(3 * settings.nhid1, output_size),
            ], self._to_tensor(topology, torch.sparse_csr)
        edge_index = self._to_tensor(topology, torch.sparse_coo).indices()
        if settings.model == "gat":
            return [
                GATConv(input_size, settings.nhid1, settings.heads, dropout=settings.dropout),
                GATConv(settings.heads * settings.nhid1, output_size, dropout=settings.dropout),
            ], edge_index
        if edge_index.shape[1] * input_size > 10**9:
            # ChebConv copies every input column to every edge, which would exceed the memory. It
            # receives only the first edges, so its time is a lower bound.
            edge_index = edge_index[:, : 2 * 10**8 // input_size]
        return [
            ChebConv(input_size, settings.nhid1, 3),
            ChebConv(settings.nhid1, output_size, 3),
        ], edge_index

    def iterate_baseline_epochs(self) -> Iterator[object]:
        """Train the baseline in PyG for an epoch per item, with sparse inputs where supported."""
        settings = self.experiment.settings
        layers, graph = self._build_pyg_baseline()
        model = nn.ModuleList(layers).to(self.problem.device)
        layout = torch.sparse_csr if settings.model in ("gcn", "gat") else torch.strided
        features = self._to_tensor(self.problem.features, layout)
        optimiser = self._build_optimiser(model, fused=True)

        def forward(is_training: bool) -> Tensor:
            # Unlike our baselines, this applies no input dropout, which favours PyG.
            model.train(is_training)
            hidden = F.dropout(model[0](features, graph).relu(), settings.dropout, is_training)
            return model[1](hidden, graph)

        while True:
            optimiser.zero_grad()
            logits = forward(is_training=True)[self.split.train]
            F.cross_entropy(logits, self.labels[self.split.train]).backward()
            optimiser.step()
            with torch.no_grad():
                yield forward(is_training=False)[self.split.test].argmax(1).cpu()


def time_implementation(
    implementation: str, dataset: str, model: str, device: str, epoch_count: int
) -> float:
    """Return the median seconds per epoch of `implementation` over `epoch_count` epochs."""
    if implementation == "ours":
        keep_freed_memory()  # as the command line does
        return EpochBenchmark(dataset, model, device).time_package(epoch_count)
    benchmark = EpochBenchmark(dataset, model, device)
    epochs = (
        benchmark.iterate_amgcn_epochs(implementation)
        if model == "amgcn"
        else benchmark.iterate_baseline_epochs()
    )
    return time_epochs(epochs, epoch_count, warm_up_count=min(3, epoch_count // 3))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    implementation, dataset, model, device, epoch_count = sys.argv[1:]
    print(time_implementation(implementation, dataset, model, device, int(epoch_count)))
