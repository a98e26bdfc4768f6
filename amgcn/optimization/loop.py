"""The epoch loop through which every gradient-trained model trains."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch

from amgcn.kernels.adam import Adam
from amgcn.optimization.early_stopping import EarlyStopping

MIN_LR_RATIO = 0.02  # to the initial learning rate; below it, further epochs gain nothing


@dataclass
class TrainingLoop:
    """Run epochs with a learning-rate schedule and early stopping, and keep the best weights.

    Parameters
    ----------
    module : torch.nn.Module
        The module that is validated, and whose best weights are kept.
    optimiser : Adam or torch.optim.Optimizer
        The loop sets its learning rate before each epoch. The caller steps it.
    epochs : int
        Maximum number of epochs.
    lr : float
        Initial learning rate.
    early_stopping : EarlyStopping, optional
        Selects the best epoch and ends training. By default, all `epochs` run.
    validation_epochs : container of int, optional
        The epochs, counted from 0, after which to validate. By default, all.
    lr_schedule : callable, optional
        Maps an epoch to a factor on its learning rate, as in `LambdaLR`.
    plateau_decay : callable, optional
        Maps the number of validations without improvement to a factor on the learning rate of
        all later epochs. Training ends when that rate falls below `MIN_LR_RATIO * lr`.
    restore_best : bool, default=True
        Whether `module` ends with the weights of the best epoch instead of the last.

    Attributes
    ----------
    epoch : int
        Number of completed epochs.
    best_weights : dict of str to Tensor
        State dict of the best epoch. It is empty until there is one, and without `restore_best`.
    """

    module: torch.nn.Module
    optimiser: Adam | torch.optim.Optimizer
    epochs: int
    lr: float
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    validation_epochs: Container[int] | None = None
    lr_schedule: Callable[[int], float] = lambda epoch: 1
    plateau_decay: Callable[[int], float] | None = None
    restore_best: bool = True

    def __post_init__(self) -> None:
        self.epoch = 0
        self.decayed_lr = self.lr
        self.best_weights: dict[str, torch.Tensor] = {}

    @property
    def is_finished(self) -> bool:
        """Whether the epoch limit, early stopping or the minimum learning rate ends training."""
        return (
            self.epoch >= self.epochs
            or self.early_stopping.should_stop
            or self.decayed_lr < MIN_LR_RATIO * self.lr
        )

    def run_epochs[Result](
        self,
        train_epoch: Callable[[int], Result],
        validate_epoch: Callable[[int, Result], float],
        on_epoch_end: Callable[[], object] = lambda: None,
    ) -> None:
        """Train until `is_finished`, then load the best weights into `module`.

        Parameters
        ----------
        train_epoch : callable
            Takes the epoch's index, and performs its optimiser steps.
        validate_epoch : callable
            Takes the epoch's index and the result of `train_epoch`, and returns the validation
            score. Higher is better; NaN means that training diverged, and ends it.
        on_epoch_end : callable, optional
            Called after each epoch, when `state_dict` is a valid checkpoint.
        """
        while not self.is_finished:
            self._set_lr(self.decayed_lr * self.lr_schedule(self.epoch))
            result = train_epoch(self.epoch)
            if self.validation_epochs is None or self.epoch in self.validation_epochs:
                score = validate_epoch(self.epoch, result)
                if math.isnan(score):
                    break
                self._record_score(score)
            del result  # it may hold large tensors, which the next epoch must not keep alive
            self.epoch += 1
            on_epoch_end()
        if self.best_weights:
            self.module.load_state_dict(self.best_weights)

    def _set_lr(self, lr: float) -> None:
        if isinstance(self.optimiser, Adam):
            self.optimiser.lr = lr
        else:
            for group in self.optimiser.param_groups:
                group["lr"] = lr

    def _record_score(self, score: float) -> None:
        is_best = self.early_stopping.record_score(score)
        if is_best and self.restore_best:
            for name, value in self.module.state_dict().items():
                if name in self.best_weights:
                    self.best_weights[name].copy_(value)  # in place, to avoid an allocation
                else:
                    self.best_weights[name] = value.clone()
        if self.plateau_decay and self.early_stopping.stall_count:
            self.decayed_lr *= self.plateau_decay(self.early_stopping.stall_count)

    @property
    def _rng_module(self) -> Any:
        return torch.cuda if next(self.module.parameters()).is_cuda else torch

    def state_dict(self) -> dict[str, Any]:
        """Return the state from which training resumes exactly, as tensors and plain values."""
        return {
            "weights": self.module.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "rng_state": self._rng_module.get_rng_state(),
            "epoch": self.epoch,
            "decayed_lr": self.decayed_lr,
            "best_weights": self.best_weights,
            "best_score": self.early_stopping.best_score,
            "stall_count": self.early_stopping.stall_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`, which `state_dict` returned."""
        self.module.load_state_dict(state["weights"])
        self.optimiser.load_state_dict(state["optimiser"])
        self._rng_module.set_rng_state(state["rng_state"])
        self.epoch = state["epoch"]
        self.decayed_lr = state["decayed_lr"]
        self.best_weights = state["best_weights"]
        self.early_stopping.best_score = state["best_score"]
        self.early_stopping.stall_count = state["stall_count"]
