"""The perceptron member: a two-layer network on features that are propagated beforehand.

As in SIGN (Frasca et al., 2020), a step reads only the rows of its own nodes, so it trains in
batches at any graph size. It reads neither labels nor node identities, so it also suits new graphs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from amgcn.kernels.adam import Adam
from amgcn.methods.ensemble.inputs import GraphFeatures
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import (
    MAX_TRAINING_ENTRIES,
    EnsembleMember,
    FitTargets,
    State,
    compute_loss,
    get_nodes,
    sample_targets,
)
from amgcn.methods.ensemble.neural import CachedDropout, train_network
from amgcn.methods.ensemble.streaming import NodeMatrix, RowIndex, RowReader, map_row_blocks
from amgcn.optimization.early_stopping import EarlyStopping
from amgcn.optimization.loop import TrainingLoop

BATCH_SIZE = 1024
VALIDATION_COUNT = 20  # in a training that does not stop early

# model.pt stores these keys.
BLOCK_BUILDERS: dict[str, Callable[[GraphFeatures], list[NodeMatrix]]] = {
    "features": lambda inputs: [inputs.scaled_features],
    "knn": lambda inputs: [inputs.knn_smoothed],
    "neighbours": lambda inputs: inputs.get_neighbour_means("scaled", inputs.scaled_features),
    "convolved": lambda inputs: [inputs.convolved],
}


@dataclass(frozen=True)
class Perceptron(EnsembleMember):
    """A multilayer perceptron with one hidden layer.

    Parameters
    ----------
    blocks : tuple of str, default=("features",)
        The inputs, as keys of `BLOCK_BUILDERS`.
    hidden_size : int, default=128
        Width of the hidden layer.
    dropout : float, default=0.3
        Dropout probability after the hidden layer.
    steps : int, default=200
        Adam steps for each 10,000 training nodes. The total is between 1 and 5 times this.
    lr : float, default=0.01
        Learning rate. It decays linearly in the second half of training.
    weight_decay : float, default=2e-3
        L2 penalty. Above 2,000 training nodes, it is reduced in proportion.
    """

    blocks: tuple[str, ...] = ("features",)
    hidden_size: int = 128
    dropout: float = 0.3
    steps: int = 200
    lr: float = 0.01
    weight_decay: float = 2e-3

    @property
    @override
    def reads_identity(self) -> bool:
        return False

    @override
    def estimate_memory(self, features: LabelFeatures) -> float:
        return features.inputs.node_count * (4 * features.task.score_count + 100)

    def _build_reader(self, inputs: GraphFeatures) -> RowReader:
        """Return the function from nodes to inputs, in which each block has a mean square of 1."""
        blocks = [block for name in self.blocks for block in BLOCK_BUILDERS[name](inputs)]

        def compute_divisors() -> Tensor:
            norms = [
                block[inputs.sample].square().mean().sqrt().expand(block.shape[1])
                for block in blocks
            ]
            return torch.cat(norms) + 1e-12

        def read_rows(rows: RowIndex) -> Tensor:
            return torch.cat([block[rows] for block in blocks], dim=1).div_(divisors)

        divisors = inputs.get_or_fit(f"divisors of {' '.join(self.blocks)}", compute_divisors)
        return read_rows

    def _build_network(self, input_size: int, features: LabelFeatures) -> nn.Sequential:
        return nn.Sequential(
            nn.Linear(input_size, self.hidden_size),
            nn.ReLU(),
            CachedDropout(self.dropout),
            nn.Linear(self.hidden_size, features.task.score_count),
        ).to(features.inputs.device)

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        read_rows = self._build_reader(features.inputs)
        validation_rows = map_row_blocks(read_rows, get_nodes(targets.validation))
        train = sample_targets(targets.train, MAX_TRAINING_ENTRIES // validation_rows.shape[1])
        train_rows = map_row_blocks(read_rows, get_nodes(train))
        network = self._build_network(train_rows.shape[1], features)
        row_count = len(train_rows)
        step_count = int(self.steps * np.clip(row_count / 10_000, 1, 5))
        interval = max(1, step_count // VALIDATION_COUNT)
        optimiser = Adam(
            network.parameters(), self.lr, self.weight_decay * min(1, 2000 / row_count)
        )

        def train_step(step: int) -> None:
            if row_count > BATCH_SIZE:
                index = torch.randint(row_count, (BATCH_SIZE,))
                batch = train.select_batch(index.numpy())
                compute_loss(batch, network.train()(train_rows[index])).backward()
            else:
                compute_loss(train, network.train()(train_rows)).backward()
            optimiser.step()

        loop = TrainingLoop(
            network,
            optimiser,
            step_count,
            self.lr,
            EarlyStopping(patience=5),
            validation_epochs=range(interval - 1, step_count, interval),
            lr_schedule=lambda step: min(1, 2 * (step_count - step) / step_count),
        )
        return train_network(loop, train_step, lambda: network.eval()(validation_rows), targets)

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        read_rows = self._build_reader(features.inputs)
        network = self._build_network(state["0.weight"].shape[1], features).eval()
        network.load_state_dict(state)
        return features.score_rows(lambda rows: network(read_rows(rows)))
