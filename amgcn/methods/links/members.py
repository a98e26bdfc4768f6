"""The members of `auto` that read the pair table: boosted trees and a perceptron."""

from typing import Any, override

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.kernels.adam import Adam
from amgcn.methods.clustering.base import FittedBuffers
from amgcn.methods.links.sampling import PairSample
from amgcn.optimization.loop import TrainingLoop
from amgcn.runtime.lightgbm_loader import get_lightgbm_thread_count, import_lightgbm
from amgcn.runtime.scratch import iterate_slices

TREE_PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 15,
    "feature_fraction": 0.2,
    "min_data_in_leaf": 20,
    "lambda_l2": 5,
    "max_delta_step": 4,  # Offsets far from 0 would otherwise cause huge Newton steps.
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "feature_pre_filter": False,
    "verbose": -1,
}
TREE_PATIENCE = 30  # rounds
MIN_LOSS_GAIN = 1e-4  # relative; smaller gains do not reset the patience
PERCEPTRON_LR = 0.005
PERCEPTRON_WEIGHT_DECAY = 1e-5
PERCEPTRON_BATCH_SIZE = 256
PERCEPTRON_EPOCHS = 20
STEPS_PER_EPOCH = 40
MAX_STANDARD_SCORE = 8
ROW_BLOCK_SIZE = 8192


class PairTrees(nn.Module):
    """Gradient-boosted trees from LightGBM, stored in its text format."""

    def __init__(self) -> None:
        super().__init__()
        self.text = ""
        self.round_count = 0
        self._booster: Any = None

    def fit(
        self,
        table: NDArray,
        sample: PairSample,
        rounds: int,
        validation: tuple[NDArray, PairSample] | None = None,
    ) -> None:
        """Fit `rounds` trees to the rows of `sample`, or stop early on those of `validation`."""
        lightgbm = import_lightgbm()
        parameters = TREE_PARAMETERS | {
            "seed": int(torch.randint(2**31, ())),
            "num_threads": get_lightgbm_thread_count(),
        }
        train_set = lightgbm.Dataset(table, sample.labels, init_score=sample.offsets)
        validation_sets = []
        if validation:
            rows, (_, labels, offsets) = validation
            validation_sets.append(train_set.create_valid(rows, labels, init_score=offsets))
            parameters["early_stopping_round"] = TREE_PATIENCE
            parameters["early_stopping_min_delta"] = MIN_LOSS_GAIN * labels.mean()
        booster = lightgbm.train(parameters, train_set, rounds, validation_sets)
        self.round_count = booster.best_iteration or rounds
        self.set_extra_state(booster.model_to_string())

    def compute_scores(self, table: NDArray) -> NDArray:
        """Return the score of each row of `table`."""
        self._booster = self._booster or import_lightgbm().Booster(model_str=self.text)
        return self._booster.predict(table, raw_score=True, num_threads=get_lightgbm_thread_count())

    @override
    def get_extra_state(self) -> str:
        return self.text

    @override
    def set_extra_state(self, state: str) -> None:
        self.text = state
        self._booster = None


class PairPerceptron(FittedBuffers):
    """A perceptron with two hidden layers, on standardised asinh transforms of the columns."""

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.unit: Tensor = nn.Buffer(torch.ones(column_count))
        self.mean: Tensor = nn.Buffer(torch.zeros(column_count))
        self.std: Tensor = nn.Buffer(torch.ones(column_count))
        self.layers = nn.Sequential(
            nn.Linear(column_count, 128),
            nn.SiLU(),
            nn.Dropout(0.2),
            nn.Linear(128, 32),
            nn.SiLU(),
            nn.Linear(32, 1),
        )

    def _transform_rows(self, table: NDArray) -> Tensor:
        rows = torch.as_tensor(np.arcsinh(table / self.unit.cpu().numpy()), device=self.unit.device)
        return ((rows - self.mean) / self.std).clamp_(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)

    def fit(self, table: NDArray, sample: PairSample) -> None:
        """Fit the perceptron to the rows of `sample`, with a learning rate that falls linearly."""
        unit = abs(table).mean(axis=0).clip(min=1e-12) / 2
        transformed = np.arcsinh(table / unit)
        std = transformed.std(axis=0).clip(min=1e-3)
        self.set_buffers(unit=unit, mean=transformed.mean(axis=0), std=std)
        rows = self._transform_rows(table).contiguous()
        labels = torch.as_tensor(sample.labels, device=rows.device).float()
        offsets = torch.as_tensor(sample.offsets, device=rows.device)
        optimiser = Adam(self.parameters(), PERCEPTRON_LR, PERCEPTRON_WEIGHT_DECAY)
        # About 6 passes over a small sample; more would overfit it.
        step_count = min(
            STEPS_PER_EPOCH, 6 * len(rows) // PERCEPTRON_BATCH_SIZE // PERCEPTRON_EPOCHS + 2
        )
        batch_size = PERCEPTRON_BATCH_SIZE * (1 + len(rows) // 50_000)

        def train_epoch(epoch: int) -> None:
            for batch in torch.randint(len(rows), (step_count, batch_size)).to(rows.device):
                logits = self.layers(rows[batch])[:, 0] + offsets[batch]
                F.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
                optimiser.step()

        loop = TrainingLoop(
            self.train(),
            optimiser,
            PERCEPTRON_EPOCHS,
            PERCEPTRON_LR,
            validation_epochs=(),
            lr_schedule=lambda epoch: 1 - epoch / PERCEPTRON_EPOCHS,
        )
        loop.run_epochs(train_epoch, lambda epoch, result: 0)

    @torch.no_grad()
    def compute_scores(self, table: NDArray) -> NDArray:
        """Return the score of each row of `table`."""
        layers = self.layers.eval()
        blocks = iterate_slices(len(table), ROW_BLOCK_SIZE)
        scores = [layers(self._transform_rows(table[block]))[:, 0] for block in blocks]
        return torch.cat(scores).cpu().numpy()
