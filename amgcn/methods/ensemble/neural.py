"""Dropout and training for the neural members."""

import math
from collections.abc import Callable
from typing import override

import torch
from torch import Tensor, nn

from amgcn.methods.ensemble.member import FitTargets, State
from amgcn.optimization.loop import TrainingLoop
from amgcn.runtime.deadline import should_stop_training

OFFSET_COUNT = 2**16


class CachedDropout(nn.Module):
    """Dropout with probability `p`, whose masks are random slices of one cached, longer mask.

    This is faster than `nn.Dropout`, which samples a new mask in each call.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p
        self.mask = torch.empty(0)

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        if len(self.mask) < x.numel() + OFFSET_COUNT:
            mask = x.new_empty(x.numel() + OFFSET_COUNT)
            self.mask = mask.bernoulli_(1 - self.p).div_(1 - self.p)
        offset = int(torch.randint(OFFSET_COUNT, ()))
        return x * self.mask.narrow(0, offset, x.numel()).view(x.shape)


def train_network(
    loop: TrainingLoop,
    train_epoch: Callable[[int], None],
    predict_validation: Callable[[], Tensor],
    targets: FitTargets,
) -> State:
    """Run `loop`, selecting the epoch with the lowest calibrated validation loss.

    Training ends early at the deadline, or if the network is redundant.

    Parameters
    ----------
    loop : TrainingLoop
        The loop to run.
    train_epoch : callable
        Takes the epoch's index, and performs its optimiser step.
    predict_validation : callable
        Returns the validation nodes' scores, of shape (n_validation, n_scores).
    targets : FitTargets
        Holds the validation labels.

    Returns
    -------
    state : dict
        The state dict of `loop.module` in the selected epoch.

    Raises
    ------
    FloatingPointError
        If training diverged before the first validation.
    """

    def run_epoch(epoch: int) -> None:
        train_epoch(epoch)
        if should_stop_training():
            loop.epochs = epoch + 1
            loop.validation_epochs = [epoch]

    @torch.no_grad()
    def validate_epoch(epoch: int, result: None) -> float:
        scores = predict_validation().cpu()
        if not scores.isfinite().all():
            return math.nan
        if targets.is_redundant(scores, (epoch + 1) / loop.epochs):
            loop.epochs = epoch + 1
        return -targets.compute_calibrated_loss(scores)

    loop.run_epochs(run_epoch, validate_epoch)
    if not loop.best_weights:
        raise FloatingPointError("training reached NaN or infinity")
    return loop.best_weights
