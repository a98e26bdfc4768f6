"""Training of a `Method` through `TrainingLoop`: its history of metrics, and epoch selection.

Test labels influence training only under `select = test`.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.data.dataset import Split, is_labelled
from amgcn.kernels.adam import Adam
from amgcn.kernels.tensors import download_tensors
from amgcn.methods.base import Method, MiniBatchMethod, ProgressCallback, Rows, SelfFitting, Target
from amgcn.optimization.divergence import build_divergence_error
from amgcn.optimization.early_stopping import EarlyStopping
from amgcn.optimization.loop import TrainingLoop
from amgcn.runtime.errors import InputError, format_option
from amgcn.training.checkpoint import Checkpoint
from amgcn.training.trainers import FullBatchTrainer

# One entry of the history: "epoch", "loss", "attention", and "{part}_{metric}" for the task's
# metrics on each part of the split.
type EpochRecord = dict[str, Any]


def train_method(
    trainer: FullBatchTrainer,
    labels: NDArray,
    split: Split,
    weights: NDArray | None = None,
    progress: ProgressCallback = lambda event: None,
    checkpoint: Checkpoint | None = None,
) -> list[EpochRecord]:
    """Train `trainer.method`, and leave it with the weights of the selected epoch.

    Parameters
    ----------
    trainer : FullBatchTrainer
        Performs each epoch's steps.
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
        Labels, encoded for the method's task.
    split : Split
        Training, validation and test nodes.
    weights : ndarray of shape (n_nodes,), optional
        Weight of each node in the loss.
    progress : callable, optional
        Receives each epoch's record, or each stage of a self-fitting method.
    checkpoint : Checkpoint, optional
        Where to save the training state, and to resume from.

    Returns
    -------
    history : list of dict
        One record for each epoch. A self-fitting method has a single record.
    """
    method = trainer.method
    settings = method.settings
    if settings.select == "test" and not is_labelled(labels[split.test]).any():
        raise InputError(
            f"{format_option('select', 'test', is_setting=True)} requires labelled test nodes",
            parameter="select",
            value="test",
        )
    target = Target.from_nodes(method.problem, split.train, labels, weights)
    evaluator = _Evaluator(trainer, labels, split)
    if isinstance(method, SelfFitting):
        validation = Target.from_nodes(method.problem, split.validation, labels)
        method.fit(target, validation if len(split.validation) else None, progress)
        output = trainer.predict_rows(target.rows).log_probabilities
        return [evaluator.evaluate_epoch(0, target.loss(output), output)]

    method.start(target)
    optimiser = Adam(method.parameters(), settings.lr, settings.weight_decay)
    patience = trainer.get_patience(len(split.train)) if settings.select == "validation" else 0
    loop = TrainingLoop(
        method,
        optimiser,
        settings.epochs,
        settings.lr,
        EarlyStopping(patience, prefer_later=True),
        plateau_decay=partial(trainer.get_lr_decay, len(split.train)) if patience else None,
        restore_best=settings.select != "last",
    )
    selection_key = get_selection_key(method, settings.select)
    history: list[EpochRecord] = []
    # Only a mini-batch method guarantees that its state dict holds all of its training state.
    checkpoint = checkpoint if isinstance(method, MiniBatchMethod) else None
    if checkpoint and (state := checkpoint.load()):
        loop.load_state_dict(state)
        history = state["history"]

    def validate_epoch(epoch: int, result: tuple[Tensor, Tensor]) -> float:
        history.append(evaluator.evaluate_epoch(epoch, *result))
        return _get_selection_score(history[-1], selection_key)

    def finish_epoch() -> None:
        if checkpoint:
            checkpoint.save_if_due(
                lambda: loop.state_dict() | {"history": history}, loop.is_finished
            )
        progress(history[-1])

    train_epoch = partial(trainer.train_epoch, optimiser=optimiser, target=target)
    loop.run_epochs(train_epoch, validate_epoch, finish_epoch)
    trainer.clear_cache()
    return history


class _Evaluator:
    """Computes an epoch's metrics on each part of the split."""

    def __init__(self, trainer: FullBatchTrainer, labels: NDArray, split: Split) -> None:
        self.trainer = trainer
        self.labels_by_part = {
            part: labels[nodes] for part, nodes in split.get_parts().items() if len(nodes)
        }
        held_out = np.concatenate([split.validation, split.test])
        self.rows = Rows(held_out if len(held_out) else split.train, trainer.method.problem.device)

    @torch.no_grad()
    def evaluate_epoch(self, epoch: int, loss: Tensor, train_output: Tensor) -> EpochRecord:
        """Return the record of `epoch`, given the `loss` and output of its training pass."""
        method = self.trainer.method
        task = method.problem.task
        output = self.trainer.predict_rows(self.rows)
        log_probabilities = torch.cat([train_output, output.log_probabilities.to(loss.device)])
        attention = loss.new_empty(0) if output.attention is None else output.attention.mean(dim=0)
        loss_value, scores, mean_attention = download_tensors(
            [loss, task.apply_head(log_probabilities), attention.to(loss.device)]
        )
        record: EpochRecord = {"epoch": epoch, "loss": loss_value.item()}
        if not math.isfinite(record["loss"] + scores.max(axis=1).sum()):
            raise build_divergence_error(method.settings, epoch, math.isfinite(record["loss"]))
        metric_names = {
            "train": task.logged_metrics[:1],
            "validation": (*task.logged_metrics, method.settings.metric),
            "test": task.logged_metrics,
        }
        for part, labels in self.labels_by_part.items():
            if is_labelled(labels[:1]).all():
                estimates = task.compute_estimates(scores[: len(labels)])
                metrics = task.compute_metrics(metric_names[part], labels, estimates)
                record |= {f"{part}_{name}": value for name, value in metrics.items()}
            scores = scores[len(labels) :]
        if output.attention is not None:
            record["attention"] = mean_attention.tolist()
        return record


def get_selection_key(method: Method, rule: str) -> str:
    """Return the key of the epoch records that the selection `rule` maximises for `method`."""
    return {
        "last": "epoch",
        "validation": f"validation_{method.settings.metric}",
        "test": f"test_{method.problem.task.logged_metrics[0]}",
    }[rule]


def select_epoch(history: list[EpochRecord], key: str) -> EpochRecord:
    """Return the record in `history` with the highest value of `key`; the last, if several tie."""
    return max(reversed(history), key=lambda record: _get_selection_score(record, key))


def _get_selection_score(record: EpochRecord, key: str) -> float:
    """Return `record[key]`. If too few nodes leave it undefined, every epoch is an improvement."""
    return record["epoch"] if record[key] is None else record[key]
