"""`Task`, the interface between a prediction task and the models, training loop and outputs.

    model output --apply_head--> scores --compute_estimates--> estimates
                 --decode_estimates--> predictions

Estimates are probabilities, or values in regression. Predictions have the format of labels.

Every model ends in a log-softmax over `Task.outputs` columns, so no model depends on its task. A
task that needs unconstrained scores requests one more column and subtracts it from the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.data.dataset import Dataset, Split
from amgcn.runtime.errors import InputError, format_option
from amgcn.tasks.metrics import compute_bootstrap_interval


@dataclass(frozen=True)
class Task(ABC):
    """Base class of the tasks: an output head, a loss, a calibration and metrics.

    A subclass defines a method `compute_NAME(labels, estimates)` for each metric that it lists.

    Parameters
    ----------
    classes : list of str
        The class names, in column order. Empty in regression.
    scale : float
    shift : float or list of float
        Estimates are computed from `scale * scores + shift`.
    class_weights : list of float or None
        The weight of each class in the loss.
    positive : str or None
        The positive class of a binary classification. None means the second class.
    thresholds : dict of str to float
        The decision threshold by class name, where it is not 0.5.

    Attributes
    ----------
    is_single_label : bool
        Whether each node has exactly one class.
    logged_metrics : tuple of str
        The metrics of each epoch. The first is the primary metric.
    selection_metrics : tuple of str
        The metrics that may select the epoch. The first is used for `metric = auto`.
    """

    name: ClassVar[str]
    is_single_label: ClassVar[bool] = False
    logged_metrics: ClassVar[tuple[str, ...]]
    selection_metrics: ClassVar[tuple[str, ...]]

    # Lists instead of arrays, which `torch.load(weights_only=True)` would reject.
    classes: list[str]
    scale: float = 1.0
    shift: list[float] | float = 0.0
    class_weights: list[float] | None = None
    positive: str | None = None
    thresholds: dict[str, float] = field(default_factory=dict)

    @classmethod
    @abstractmethod
    def fit(cls, dataset: Dataset, split: Split, class_balance: float = 0) -> Self:
        """Create the task from the labels of `dataset` outside `split.test`.

        `class_balance` is the exponent of the inverse-frequency class weights; 0 disables them.
        """

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        return {
            "classes": self.classes,
            "scale": self.scale,
            "shift": self.shift,
            "class_weights": self.class_weights,
            "positive": self.positive,
            "thresholds": self.thresholds,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Create the task from `stored`, a result of `to_dict`."""
        return cls(
            classes=stored["classes"],
            scale=stored["scale"],
            shift=stored["shift"],
            class_weights=stored["class_weights"],
            positive=stored["positive"],
            thresholds=stored["thresholds"],
        )

    def encode_labels(self, labels: NDArray, classes: list[str]) -> NDArray:
        """Convert `labels`, which index `classes`, to labels that index `self.classes`."""
        return labels

    # Training

    @property
    def score_count(self) -> int:
        """The number of scores per node."""
        return len(self.classes)

    @property
    def output_count(self) -> int:
        """The number of columns of the model's output."""
        return self.score_count + 1

    def apply_head(self, output: Tensor) -> Tensor:
        """Convert a model's `output` of shape (..., outputs) to scores of shape (..., width)."""
        return output[..., :-1] - output[..., -1:]

    def scores_to_output(self, scores: Tensor) -> Tensor:
        """Invert `apply_head`, for a method that computes `scores` directly."""
        return F.pad(scores, (0, 1))

    def to_targets(self, labels: NDArray) -> NDArray:
        """Convert `labels` to the targets of `compute_loss`."""
        return labels

    def to_target_matrix(self, targets: Tensor) -> Tensor:
        """Convert `targets` to a float tensor of shape (n_nodes, n_scores)."""
        return targets

    def means_to_scores(self, means: Tensor) -> Tensor:
        """Convert `means`, the expected rows of `to_target_matrix`, to scores."""
        return means

    @abstractmethod
    def compute_loss(
        self, scores: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Compute the mean loss over the nodes.

        Parameters
        ----------
        scores : Tensor of shape (n_nodes, n_scores)
        targets : Tensor of shape (n_nodes,) or (n_nodes, n_scores)
            The result of `to_targets`.
        weights : Tensor of shape (n_nodes,), optional
            The weight of each node in the mean.
        """

    # Calibration and prediction

    def fit_calibration(self, scores: NDArray, labels: NDArray, fit_shift: bool) -> Self:
        """Return a copy whose `scale` and `shift` are fitted to the validation nodes.

        Parameters
        ----------
        scores : ndarray of shape (n_nodes, n_scores)
        labels : ndarray of shape (n_nodes,) or (n_nodes, n_scores)
            Those of the validation nodes. `n_nodes` may be 0.
        fit_shift : bool
            Whether to undo the class weights and fit a shift per class, besides the scale.
        """
        return self

    def with_positive(self, dataset: Dataset, name: str) -> Self:
        """Return a copy whose positive class is `name`, or the default if `name` is empty."""
        if name:
            raise InputError(
                f"{format_option('positive', name, is_setting=True)} requires a classification "
                f"with 2 classes, got task {self.name} with {len(self.classes)} classes",
                parameter="positive",
                value=name,
            )
        return self

    def with_threshold(self, threshold: float) -> Self:
        """Return a copy that predicts the positive class, or each label, above `threshold`."""
        raise InputError(
            f"{format_option('threshold', threshold, is_setting=True)} requires 2 classes or "
            f"multi-label data, got task {self.name} with {len(self.classes)} classes",
            parameter="threshold",
            value=threshold,
        )

    def fit_thresholds(self, estimates: NDArray, labels: NDArray, train_labels: NDArray) -> Self:
        """Return a copy with the F1-optimal threshold of each rare class that supports one.

        Parameters
        ----------
        estimates : ndarray of shape (n_nodes, n_scores)
        labels : ndarray of shape (n_nodes,) or (n_nodes, n_scores)
            Those of the validation nodes.
        train_labels : ndarray of shape (n_train_nodes,) or (n_train_nodes, n_scores)
            Used together with `labels` to find the rare classes.
        """
        return self

    def compute_estimates(self, scores: NDArray) -> NDArray:
        """Convert `scores` to float64 probabilities or values, of shape (n_nodes, n_scores)."""
        return self.scale * scores.astype(np.float64) + np.array(self.shift)

    @abstractmethod
    def decode_estimates(self, estimates: NDArray) -> NDArray:
        """Convert `estimates` to predictions, which have the format of labels."""

    @abstractmethod
    def format_labels(self, labels: NDArray) -> list[Any]:
        """Convert `labels` or predictions to table cells, with "" for a missing label."""

    def get_confidence(self, estimates: NDArray) -> NDArray | None:
        """Return the probability of each node's prediction, or None in regression."""
        return None

    def align_estimates(self, classes: list[str], estimates: NDArray) -> NDArray:
        """Return `estimates` with one column per name in `classes`, 0 for an unknown class."""
        if classes == self.classes:
            return estimates
        column_by_name = {name: column for column, name in enumerate(self.classes)}
        padded = np.pad(estimates, ((0, 0), (0, 1)))
        return padded[:, [column_by_name.get(name, -1) for name in classes]]

    def with_classes(self, classes: list[str]) -> Self:
        """Return a copy that decodes estimates whose columns are `classes`."""
        return replace(self, classes=classes)

    # Evaluation

    @property
    def reported_metrics(self) -> tuple[str, ...]:
        """The names of the metrics that are computed on the test nodes."""
        return self.logged_metrics

    def compute_metric(self, name: str, labels: NDArray, estimates: NDArray) -> float | None:
        """Compute the metric `name`, or return None if it is undefined for `labels`."""
        return getattr(self, f"compute_{name}")(labels, estimates)

    def compute_metrics(
        self, names: Iterable[str], labels: NDArray, estimates: NDArray
    ) -> dict[str, Any]:
        """Compute each distinct metric in `names`, and return the values by name."""
        return {name: self.compute_metric(name, labels, estimates) for name in dict.fromkeys(names)}

    @abstractmethod
    def compute_details(self, labels: NDArray, estimates: NDArray) -> dict[str, Any]:
        """Compute the task's other entries of run.json.

        `majority` holds the metrics of the best constant predictor. Tasks with classes add
        `per_class` and, where they apply, `thresholds` and `positive_class`.
        """

    def compute_interval(
        self, name: str, labels: NDArray, estimates: NDArray
    ) -> list[float] | None:
        """Compute the 95% confidence interval of the metric `name`, or None if it is undefined."""
        return compute_bootstrap_interval(
            lambda rows: self.compute_metric(name, labels[rows], estimates[rows]), len(labels)
        )

    @abstractmethod
    def describe_failure(self, labels: NDArray, estimates: NDArray) -> str | None:
        """Return a constant of `verdicts` if `estimates` do not beat a trivial baseline."""


def get_non_test_labels(dataset: Dataset, split: Split) -> NDArray:
    """Return the labels of the labelled nodes of `dataset` outside `split.test`."""
    mask = dataset.labelled
    mask[split.test] = False
    return dataset.labels[mask]


def compute_weighted_mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    """Compute the mean of `losses`, weighted by `weights` unless that is None."""
    return losses.mean() if weights is None else (losses * weights).sum() / weights.sum()
