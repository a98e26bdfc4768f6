"""The multi-label classification task."""

from dataclasses import replace
from typing import Self, override

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.data.dataset import Dataset, Split, is_labelled
from amgcn.runtime.errors import InputError
from amgcn.tasks import metrics, verdicts
from amgcn.tasks.base import compute_weighted_mean, get_non_test_labels
from amgcn.tasks.probabilities import ClassTask


class MultiLabel(ClassTask):
    """Any number of classes per node.

    Labels are 0/1 floats of shape (n_nodes, n_classes). The row of an unlabelled node is NaN.
    """

    name = "multi-label"
    logged_metrics = "average_precision", "macro_f1"
    selection_metrics = "average_precision", "macro_f1", "roc_auc", "accuracy"

    @classmethod
    @override
    def fit(cls, dataset: Dataset, split: Split, class_balance: float = 0) -> Self:
        class_indices = np.flatnonzero(get_non_test_labels(dataset, split).any(axis=0))
        if not len(class_indices):
            raise InputError(f"{dataset.name} has no positive label outside its test set")
        support = dataset.labels[split.train].sum(axis=0, dtype=np.float64)[class_indices]
        odds = (len(split.train) - support).clip(min=1) / support.clip(min=1)
        weights = (odds**class_balance).tolist() if class_balance else None
        return cls([dataset.classes[index] for index in class_indices], class_weights=weights)

    @override
    def encode_labels(self, labels: NDArray, classes: list[str]) -> NDArray:
        encoded = self.with_classes(classes).align_estimates(self.classes, labels)
        return np.where(is_labelled(labels)[:, None], encoded, np.nan).astype(np.float32)

    @override
    def means_to_scores(self, means: Tensor) -> Tensor:
        return means.logit(1e-4)

    @override
    def compute_loss(
        self, scores: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        class_weights = scores.new_tensor(self.class_weights) if self.class_weights else None
        losses = F.binary_cross_entropy_with_logits(
            scores, targets, reduction="none", pos_weight=class_weights
        )
        # Summed over the classes, so that a class's gradient does not depend on their number.
        return compute_weighted_mean(losses.sum(dim=1), weights)

    @override
    def apply_link(self, logits: NDArray) -> NDArray:
        # The sigmoid. `scipy.special.expit` would add 0.1 s of imports to a run.
        return np.exp(-np.logaddexp(0, -logits))

    @override
    def compute_log_partition(self, logits: NDArray) -> float:
        return np.logaddexp(0, logits).sum()

    @override
    def decode_estimates(self, estimates: NDArray) -> NDArray:
        thresholds = np.array([self.thresholds.get(name, 0.5) for name in self.classes])
        return (estimates > thresholds).astype(np.int64)

    @override
    def with_threshold(self, threshold: float) -> Self:
        return replace(self, thresholds=dict.fromkeys(self.classes, threshold))

    @override
    def format_labels(self, labels: NDArray) -> list[str]:
        names = np.array(self.classes, dtype=object)
        return [";".join(names[row]) for row in self.to_indicators(labels)]

    @override
    def get_confidence(self, estimates: NDArray) -> NDArray:
        return np.where(self.decode_estimates(estimates), estimates, 1 - estimates).prod(axis=1)

    @override
    def to_indicators(self, labels: NDArray) -> NDArray:
        return labels == 1

    @override
    def get_confidence_outcomes(
        self, labels: NDArray, estimates: NDArray
    ) -> tuple[NDArray, NDArray]:
        return self.to_indicators(labels).ravel(), estimates.ravel()

    @property
    @override
    def reported_metrics(self) -> tuple[str, ...]:
        return "average_precision", "roc_auc", "macro_f1", "accuracy", "calibration_error"

    def compute_accuracy(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the subset accuracy: the fraction of nodes whose labels are all correct."""
        return float((self.decode_estimates(estimates) == labels).all(axis=1).mean())

    def compute_macro_f1(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the mean F1 of all classes."""
        y_pred = self.to_indicators(self.decode_estimates(estimates))
        table = metrics.compute_per_class_metrics(self.to_indicators(labels), y_pred)
        return float(table["f1"].mean())

    @override
    def describe_failure(self, labels: NDArray, estimates: NDArray) -> str | None:
        return verdicts.CHANCE_RANKING if self._is_ranking_random(labels, estimates) else None
