"""A model's predictions for all nodes, and the combination of several models' predictions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from amgcn.methods.base import Rows
from amgcn.runtime.arrays import Index
from amgcn.runtime.blockwise import map_rows
from amgcn.tasks import Task
from amgcn.training.trainers import FullBatchTrainer, to_arrays


class Prediction(NamedTuple):
    """A model's outputs for all nodes.

    Attributes
    ----------
    task : Task
        The task that decodes `estimates`.
    estimates : ndarray of shape (n_nodes, n_classes) or (n_nodes, 1)
        Class probabilities, or regression values.
    embedding : ndarray of shape (n_nodes, n_dimensions)
    attention : dict of str to ndarray of shape (n_nodes,)
        The attention weights by channel. Empty for a model without attention.
    """

    task: Task
    estimates: NDArray
    embedding: NDArray
    attention: dict[str, NDArray]

    @classmethod
    def from_scores(
        cls, task: Task, scores: NDArray, embedding: NDArray, attention: dict[str, NDArray]
    ) -> Self:
        """Build a prediction from uncalibrated `scores`, which `task` converts to estimates."""
        estimates = map_rows("estimates", task.compute_estimates, scores)
        return cls(task, estimates, embedding, attention)


def compute_outputs(
    trainer: FullBatchTrainer, rows: Index | None = None
) -> tuple[NDArray, NDArray, dict[str, NDArray]]:
    """Run the method of `trainer` on the nodes `rows`, or on all nodes.

    Returns
    -------
    scores : ndarray of shape (n_nodes, n_classes) or (n_nodes, 1)
        The uncalibrated scores.
    embedding : ndarray of shape (n_nodes, n_dimensions)
    attention : dict of str to ndarray of shape (n_nodes,)
        The attention weights by channel.
    """
    if rows is None:
        output, embedding, attention = trainer.predict_all()
    else:
        outputs = trainer.predict_rows(Rows(rows, trainer.method.problem.device))
        output, embedding, attention = to_arrays(outputs)
    assert embedding is not None
    scores = trainer.method.problem.task.apply_head(torch.from_numpy(output)).numpy()
    columns = [] if attention is None else list(attention.T)
    return scores, embedding, dict(zip(trainer.method.channels, columns, strict=True))


def predict(trainer: FullBatchTrainer, rows: Index | None = None) -> Prediction:
    """Predict `rows`, or all nodes, with the method of `trainer` and its task's calibration."""
    return Prediction.from_scores(trainer.method.problem.task, *compute_outputs(trainer, rows))


def merge_tasks(tasks: Sequence[Task], classes: list[str]) -> Task:
    """Return the task that decodes the mean of several models' estimates for `classes`."""
    thresholds = {}
    for name in classes:
        if values := [task.thresholds[name] for task in tasks if name in task.thresholds]:
            thresholds[name] = float(np.mean(values))
    return replace(tasks[0].with_classes(classes), thresholds=thresholds)


def combine_predictions(
    predictions: Sequence[Prediction], classes: list[str], test_rows: Sequence[Index] = ()
) -> Prediction:
    """Average the estimates and the attention of several models.

    Parameters
    ----------
    predictions : sequence of Prediction
        One prediction for each model.
    classes : list of str
        The columns of the result. A model's estimate for a class that it lacks is 0.
    test_rows : sequence of ndarray, optional
        For each model, the nodes that take its values instead of the mean.

    Returns
    -------
    Prediction
        Its embedding is the first model's.
    """

    def average_arrays(arrays: list[NDArray]) -> NDArray:
        mean = sum(arrays[1:], arrays[0]) / len(arrays)
        for array, rows in zip(arrays, test_rows, strict=False):
            mean[rows] = array[rows]
        return np.asarray(mean)

    first = predictions[0]
    if len(predictions) == 1 and first.task.classes == classes:
        return first
    return Prediction(
        task=merge_tasks([prediction.task for prediction in predictions], classes),
        estimates=average_arrays(
            [task.align_estimates(classes, estimates) for task, estimates, *_ in predictions]
        ),
        embedding=first.embedding,
        attention={
            channel: average_arrays([prediction.attention[channel] for prediction in predictions])
            for channel in first.attention
        },
    )
