"""The deep member: a residual graph network whose input includes other nodes' training labels."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from amgcn.kernels.adam import Adam
from amgcn.kernels.products import mm
from amgcn.kernels.sampling import FanoutLimit, sample_neighbourhood
from amgcn.kernels.sparse import SparseMatrix
from amgcn.methods.base import Rows, Target
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import (
    EnsembleMember,
    FitTargets,
    State,
    compute_loss,
    select_targets,
)
from amgcn.methods.ensemble.neural import CachedDropout, train_network
from amgcn.methods.ensemble.streaming import ALL_NODES
from amgcn.optimization.early_stopping import EarlyStopping
from amgcn.optimization.loop import TrainingLoop

VALIDATION_INTERVAL = 4  # epochs
EMA_DECAY = 0.7  # of the weight average, for each validation


def _make_weight(fan_in: int, fan_out: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(fan_in, fan_out).uniform_(-(fan_in**-0.5), fan_in**-0.5))


def _apply_batch_norm(norm: Any, h: Tensor, batch_rows: Rows | None) -> Tensor:
    """Apply the BatchNorm layer `norm` to `h`, with the statistics of `batch_rows` if given.

    The other nodes of a sampled subgraph lack neighbours, so they would bias the statistics.
    """
    if batch_rows is None:
        return norm(h)
    batch = batch_rows.take(h)
    norm(batch.detach())  # updates the running statistics
    return (h - batch.mean(dim=0)) * (batch.var(dim=0) + norm.eps).rsqrt() * norm.weight + norm.bias


class ResidualNetwork(nn.Module):
    """Layers h ← h + W [z, P z], with z = dropout(ReLU(BatchNorm(h))) and one P for each graph.

    Parameters
    ----------
    member : Deep
        The hyperparameters.
    features : LabelFeatures
        Determines the input and output sizes, and the device.
    input_size : int
        Number of input columns, without the labels.
    """

    def __init__(self, member: Deep, features: LabelFeatures, input_size: int) -> None:
        super().__init__()
        size = member.hidden_size
        fan_in = size * (1 + len(features.inputs.mean_operators))
        # These attribute names are the keys of the state dict in model.pt.
        self.first = _make_weight(input_size, size)
        self.labels = nn.Parameter(0.3 * torch.randn(features.label_matrix.shape[1], size))
        self.weights = nn.ParameterList(_make_weight(fan_in, size) for _ in range(member.layers))
        self.norms = nn.ModuleList(nn.BatchNorm1d(size, momentum=0.3) for _ in range(member.layers))
        self.last_norm = nn.BatchNorm1d(size, momentum=0.3)
        self.last = nn.Linear(size, features.task.score_count)
        self.input_dropout = CachedDropout(0.2 if features.inputs.is_wide else 0)
        self.dropout = CachedDropout(member.dropout)
        self.to(features.inputs.device)

    def forward(
        self,
        x: Tensor,
        label_matrix: Tensor,
        operators: list[SparseMatrix],
        rows: Rows,
        is_subgraph: bool = False,
    ) -> Tensor:
        """Compute the scores of `rows`.

        Parameters
        ----------
        x : Tensor of shape (n_nodes, input_size)
            Node features.
        label_matrix : Tensor of shape (n_nodes, n_scores + 1)
            The input labels, as in `LabelFeatures`.
        operators : list of SparseMatrix of shape (n_nodes, n_nodes)
            The propagation matrix P of each graph.
        rows : Rows
            The nodes to score.
        is_subgraph : bool, default=False
            Whether the nodes are a sampled neighbourhood of `rows` instead of the whole graph.

        Returns
        -------
        scores : Tensor of shape (n_rows, n_scores)
        """
        batch_rows = rows if is_subgraph else None
        h = torch.addmm(mm(self.input_dropout(x), self.first), label_matrix, self.labels)
        for norm, weight in zip(self.norms, self.weights, strict=True):
            z = self.dropout(_apply_batch_norm(norm, h, batch_rows).relu_())
            h = h + mm(torch.cat([z, *(operator @ z for operator in operators)], dim=1), weight)
        h = rows.take(_apply_batch_norm(self.last_norm, h, batch_rows))
        return self.last(self.dropout(h.relu()))


@dataclass(frozen=True)
class Deep(EnsembleMember):
    """A `ResidualNetwork`, trained to predict masked training labels from the unmasked ones.

    Parameters
    ----------
    layers : int, default=3
        Number of residual layers.
    hidden_size : int, default=64
        Width of each layer.
    dropout : float, default=0.3
        Dropout probability before each layer.
    epochs : int, default=150
        Maximum number of Adam steps.
    lr : float, default=0.01
        Peak learning rate, between a linear warm-up and a linear decay.
    input_label_fraction : float, default=0.6
        Fraction of the training labels that a step has as input. It predicts the others.
    batch_size : int, default=0
        Maximum number of nodes that a step predicts from their sampled neighbourhood.
        0 uses the whole graph.
    neighbours : int, default=32
        Maximum number of sampled neighbours of a node in a batch.
    """

    stops_if_redundant = True

    layers: int = 3
    hidden_size: int = 64
    dropout: float = 0.3
    epochs: int = 150
    lr: float = 0.01
    input_label_fraction: float = 0.6
    batch_size: int = 0
    neighbours: int = 32

    @override
    def estimate_memory(self, features: LabelFeatures) -> float:
        floats_per_layer = self.hidden_size * (5 + len(features.inputs.graphs))
        stored_layer_count = 1 if self.batch_size else self.layers + 1
        return features.inputs.node_count * (floats_per_layer * stored_layer_count + 600)

    def _build_input(self, features: LabelFeatures) -> Tensor:
        inputs = features.inputs
        x = inputs.latent[ALL_NODES]
        if inputs.is_wide:
            std = inputs.get_or_fit("latent spread", lambda: float(x.std()) or 1.0)
            x = x * ((0.15 if inputs.is_featureless else 0.5) / std)
        return torch.cat([x, inputs.nonzero_counts, inputs.structural_features], dim=1)

    def _compute_masked_loss(
        self, network: nn.Module, x: Tensor, features: LabelFeatures, train: Target, seed: int
    ) -> Tensor:
        """Mask a random subset of the labels of `train`, and return the loss of predicting them."""
        operators = features.inputs.mean_operators
        input_count = int(self.input_label_fraction * len(train.labels)) if operators else 0
        masked_positions = torch.randperm(len(train.labels))[input_count:].numpy()
        batch_positions = masked_positions[: self.batch_size or None]
        batch = select_targets(train, np.sort(batch_positions))
        label_matrix = features.label_matrix.clone()
        label_matrix[features.labels["nodes"][masked_positions]] = 0
        if not (self.batch_size and len(batch_positions) > 1 and operators):
            return compute_loss(batch, network(x, label_matrix, operators, batch.rows))
        assert batch.rows.index is not None
        nodes, subgraphs = sample_neighbourhood(
            [operator.csr for operator in operators],
            batch.rows.index,
            self.layers,
            FanoutLimit(self.neighbours, seed),
        )
        scores = network(
            x[nodes],
            label_matrix[nodes],
            [features.problem.prepared(subgraph) for subgraph in subgraphs],
            Rows.select_first(batch_positions, features.problem),
            is_subgraph=True,
        )
        return compute_loss(batch, scores)

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        x = self._build_input(features)
        network = ResidualNetwork(self, features, x.shape[1])
        average = AveragedModel(
            network, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY), use_buffers=True
        ).eval()
        optimiser = Adam(network.parameters(), self.lr, weight_decay=0)
        # A validation passes over the whole graph, which costs as much as many batches.
        interval = max(VALIDATION_INTERVAL, self.epochs // 6 if self.batch_size else 0)
        validation_epochs = {*range(interval - 1, self.epochs, interval), self.epochs - 1}

        def train_epoch(epoch: int) -> None:
            self._compute_masked_loss(network, x, features, targets.train, epoch + 1).backward()
            optimiser.step()

        def predict_validation() -> Tensor:
            # Averaging starts after two validations, and is not used with batches.
            if self.batch_size or loop.epoch < 2 * interval:
                average.n_averaged.zero_()
            average.update_parameters(network)
            operators = features.inputs.mean_operators
            return average(x, features.label_matrix, operators, targets.validation.rows)

        loop = TrainingLoop(
            average.module,
            optimiser,
            self.epochs,
            self.lr,
            EarlyStopping(patience=10),
            validation_epochs=validation_epochs,
            lr_schedule=lambda epoch: min(
                1, (epoch + 1) / 5, (self.epochs - epoch) / (0.4 * self.epochs)
            ),
        )
        return train_network(loop, train_epoch, predict_validation, targets)

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        x = self._build_input(features)
        network = ResidualNetwork(self, features, x.shape[1]).eval()
        network.load_state_dict(state)
        return features.compute_out_of_fold(
            lambda label_matrix: network(x, label_matrix, features.inputs.mean_operators, Rows())
        )
