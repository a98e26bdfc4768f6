"""The generic training loop and early stopping."""

import copy
import math

import pytest
import torch

from amgcn.kernels.adam import Adam
from amgcn.optimization.early_stopping import EarlyStopping
from amgcn.optimization.loop import TrainingLoop


def build_loop(epochs, **options):
    module = torch.nn.Linear(1, 1)
    return TrainingLoop(module, Adam(module.parameters(), 1.0, 0), epochs, 1.0, **options)


def run_with_scores(loop, scores, on_epoch_end=lambda: None):
    """Run `loop` with the validation `scores`; return each epoch's learning rate.

    Each epoch writes its index into the bias, which thereby identifies the selected epoch.
    """
    learning_rates = []

    def train_epoch(epoch):
        torch.nn.init.constant_(loop.module.bias, epoch)
        learning_rates.append(loop.optimiser.lr)

    loop.run_epochs(train_epoch, lambda epoch, result: scores[epoch], on_epoch_end)
    return learning_rates


@pytest.mark.parametrize(
    ("options", "epoch_count", "selected_epoch"),
    [
        ({}, 6, 4),
        ({"restore_best": False}, 6, 5),
        ({"validation_epochs": {0, 3}}, 6, 3),
        ({"early_stopping": EarlyStopping(patience=2)}, 4, 1),
        ({"early_stopping": EarlyStopping(patience=2, prefer_later=True)}, 4, 2),
    ],
)
def test_stopping_and_epoch_selection(options, epoch_count, selected_epoch):
    loop = build_loop(6, **copy.deepcopy(options))
    run_with_scores(loop, [0, 2, 2, 1, 3, 0])
    assert loop.epoch == epoch_count
    assert loop.module.bias.item() == selected_epoch


def test_nan_score_ends_training_with_the_best_weights():
    loop = build_loop(4)
    assert len(run_with_scores(loop, [1, 2, math.nan, 5])) == 3
    assert loop.module.bias.item() == 1


def test_plateau_decay_compounds_and_ends_training():
    loop = build_loop(9, lr_schedule=lambda epoch: 0.5, plateau_decay=lambda stall_count: 0.25)
    assert run_with_scores(loop, [1, 0, 2, 0, 0, 9]) == [0.5, 0.5, 0.125, 0.125, 0.03125]


def test_resumed_loop_equals_uninterrupted_loop():
    scores = [1, 3, 2, 2, 2, 9]
    uninterrupted, resumed = (
        build_loop(6, early_stopping=EarlyStopping(3), plateau_decay=lambda stall_count: 0.5)
        for _ in range(2)
    )
    states = []
    expected_rates = run_with_scores(
        uninterrupted, scores, lambda: states.append(copy.deepcopy(uninterrupted.state_dict()))
    )
    resumed.load_state_dict(states[2])
    assert run_with_scores(resumed, scores) == expected_rates[3:]
    assert resumed.module.bias.item() == uninterrupted.module.bias.item() == 1
