"""The time of `--model auto` against one training of each published best model in PyG.

The configurations are from "Classic GNNs are Strong Baselines" (NeurIPS 2024), LUOyk1999/tunedGNN.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amgcn.data.dataset import Dataset
from amgcn.kernels.matrices import to_csr
from benchmarks.features import load_dataset
from benchmarks.suite import GRAPHS, SUITE_DIRECTORY
from benchmarks.timing import print_header, print_row, run_amgcn, time_epochs


class GnnConfig(NamedTuple):
    """The architecture and training length of a published model."""

    layer_name: str  # a class in torch_geometric.nn
    layer_count: int
    hidden_size: int
    dropout: float
    has_skip_connections: bool
    norm_class: type[nn.Module]
    epoch_count: int


PUBLISHED_BEST_CONFIGS = {
    "photo": GnnConfig("SAGEConv", 6, 64, 0.2, True, nn.LayerNorm, 1000),
    "computers": GnnConfig("GATConv", 2, 64, 0.5, False, nn.LayerNorm, 1000),
    "coauthor-cs": GnnConfig("SAGEConv", 2, 512, 0.5, True, nn.LayerNorm, 1500),
    "minesweeper": GnnConfig("GCNConv", 12, 64, 0.2, True, nn.BatchNorm1d, 2000),
    "squirrel": GnnConfig("GCNConv", 4, 256, 0.7, True, nn.BatchNorm1d, 500),
    "chameleon": GnnConfig("GCNConv", 5, 512, 0.2, False, nn.Identity, 200),
}


class TunedGnn(nn.Module):
    """The network that `config` describes."""

    def __init__(self, config: GnnConfig, feature_count: int, class_count: int) -> None:
        import torch_geometric.nn

        super().__init__()
        input_sizes = [feature_count] + [config.hidden_size] * (config.layer_count - 1)
        layer_class = getattr(torch_geometric.nn, config.layer_name)
        self.dropout = config.dropout
        self.layers = nn.ModuleList(layer_class(size, config.hidden_size) for size in input_sizes)
        self.skips = nn.ModuleList(
            [nn.Linear(size, config.hidden_size) for size in input_sizes]
            if config.has_skip_connections
            else []
        )
        self.norms = nn.ModuleList(config.norm_class(config.hidden_size) for _ in input_sizes)
        self.head = nn.Linear(config.hidden_size, class_count)

    @override
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            x = layer(x, edge_index) + self.skips[index](x) if self.skips else layer(x, edge_index)
            x = F.dropout(norm(x).relu(), self.dropout)
        return self.head(x)


def iterate_training_steps(config: GnnConfig, dataset: Dataset, device: str) -> Iterator[float]:
    """Yield the loss of each training step. The evaluation after each step is omitted."""
    (graph,) = dataset.graphs.values()
    train_nodes = dataset.splits[0].train
    features = torch.as_tensor(to_csr(dataset.features).toarray(), device=device)
    edge_index = torch.as_tensor(np.stack(graph.nonzero()), dtype=torch.int64, device=device)
    labels = torch.as_tensor(dataset.labels[train_nodes], device=device)
    model = TunedGnn(config, features.shape[1], len(dataset.classes)).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.001)
    while True:
        optimiser.zero_grad()
        loss = F.cross_entropy(model(features, edge_index)[train_nodes], labels)
        loss.backward()
        optimiser.step()
        yield loss.item()


def benchmark_published_best(device: str, scratch_directory: Path) -> None:
    """Time `auto` on the suite, at default and fast effort, against the published best in PyG."""
    print_header(
        "Seconds of `--model auto`, and of the published best model's training steps.",
        "graph",
        "whole process",
        "its fit",
        "fit with effort = fast",
        "published best",
        "published best / process",
    )
    ratios = []
    durations = []
    for name in GRAPHS:
        path = SUITE_DIRECTORY / f"{name}.npz"
        if not path.is_file():
            print_row(name, f"{path} is missing")
            continue
        options = "-d", path, "--model", "auto", "--device", device
        default = run_amgcn(*options)
        fast = run_amgcn(*options, "--set", "effort=fast")
        durations.append((default.seconds, default.json["seconds"], fast.json["seconds"]))
        if config := PUBLISHED_BEST_CONFIGS.get(name):
            steps = iterate_training_steps(config, load_dataset(dataset=str(path)), device)
            seconds = config.epoch_count * time_epochs(steps, epoch_count=3, warm_up_count=1)
            ratios.append(seconds / default.seconds)
            print_row(name, *durations[-1], round(seconds), round(ratios[-1], 1))
        else:
            print_row(name, *durations[-1], "", "")
    if ratios:
        totals = np.sum(durations, axis=0).tolist()
        print_row("sum; geometric mean", *totals, "", statistics.geometric_mean(ratios))
