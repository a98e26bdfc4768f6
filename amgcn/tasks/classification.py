"""The single-label classification task."""

from dataclasses import replace
from typing import Any, Self, override

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.data.dataset import UNLABELLED, Dataset, Split
from amgcn.data.values import match_values
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.tasks import metrics, verdicts
from amgcn.tasks.base import compute_weighted_mean, get_non_test_labels
from amgcn.tasks.probabilities import RARE_CLASS_FRACTION, WIDE_PRIOR_STD, ClassTask

NARROW_PRIOR_STD = 0.03  # of the shift of a frequent class among more than two


class Classification(ClassTask):
    """One class per node. Labels are class indices of shape (n_nodes,), or `UNLABELLED`."""

    name = "classification"
    is_single_label = True
    logged_metrics = "accuracy", "macro_f1"
    selection_metrics = "f1_and_precision", "average_precision", "accuracy", "macro_f1", "roc_auc"

    @classmethod
    @override
    def fit(cls, dataset: Dataset, split: Split, class_balance: float = 0) -> Self:
        class_indices = np.unique(get_non_test_labels(dataset, split))
        if len(class_indices) < 2:
            raise InputError(
                f"{dataset.name} must have labels of at least 2 classes outside its test set, "
                f"got {len(class_indices)} class"
            )
        counts = np.bincount(dataset.labels[split.train], minlength=class_indices[-1] + 1)
        weights = counts[class_indices].clip(min=1) ** -float(class_balance)
        return cls(
            [dataset.classes[index] for index in class_indices],
            class_weights=weights.tolist() if class_balance else None,
        )

    @override
    def encode_labels(self, labels: NDArray, classes: list[str]) -> NDArray:
        # An unknown class gets a new index, which is never predicted, so it counts as an error.
        index_by_name = {name: index for index, name in enumerate(self.classes)}
        indices = [index_by_name.setdefault(name, len(index_by_name)) for name in classes]
        return np.array([*indices, UNLABELLED])[labels]

    @property
    @override
    def output_count(self) -> int:
        return self.score_count

    @override
    def apply_head(self, output: Tensor) -> Tensor:
        return output

    @override
    def scores_to_output(self, scores: Tensor) -> Tensor:
        return scores.log_softmax(dim=1)

    @override
    def to_target_matrix(self, targets: Tensor) -> Tensor:
        return F.one_hot(targets, self.score_count).float()

    @override
    def means_to_scores(self, means: Tensor) -> Tensor:
        return means.clamp(min=1e-4).log()

    @override
    def compute_loss(
        self, scores: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        class_weights = scores.new_tensor(self.class_weights) if self.class_weights else None
        if weights is None:
            return F.nll_loss(scores, targets, class_weights)
        if class_weights is not None:
            weights = weights * class_weights[targets]
        return compute_weighted_mean(F.nll_loss(scores, targets, reduction="none"), weights)

    @override
    def apply_link(self, logits: NDArray) -> NDArray:
        # `scipy.special.softmax` would add 0.1 s of imports to a run.
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    @override
    def compute_log_partition(self, logits: NDArray) -> float:
        return (logits.max(axis=1) - np.log(self.apply_link(logits).max(axis=1))).sum()

    @override
    def fit_calibration(self, scores: NDArray, labels: NDArray, fit_shift: bool) -> Self:
        task = super().fit_calibration(scores, labels, fit_shift)
        if fit_shift and self.score_count > 2:
            # Discard the shifts if they lower accuracy by over 3 standard errors (McNemar's test).
            was_correct = self.decode_estimates(scores) == labels
            is_correct = self.decode_estimates(task.compute_estimates(scores)) == labels
            if was_correct.sum() - is_correct.sum() > 3 * np.sum(was_correct != is_correct) ** 0.5:
                return super().fit_calibration(scores, labels, fit_shift=False)
        return task

    @override
    def _get_shift_prior_std(self, labels: NDArray) -> NDArray:
        # With more than two classes, free shifts lower accuracy, so only a rare class gets one.
        is_rare = self.to_indicators(labels).mean(axis=0) * self.score_count < RARE_CLASS_FRACTION
        return np.where(is_rare | (self.score_count == 2), WIDE_PRIOR_STD, NARROW_PRIOR_STD)

    @override
    def decode_estimates(self, estimates: NDArray) -> NDArray:
        if not self.thresholds:
            return estimates.argmax(axis=1)
        name, threshold = next(iter(self.thresholds.items()))  # a binary task has one threshold
        index = self.classes.index(name)
        other_index = np.where(np.arange(self.score_count) == index, -1, estimates).argmax(axis=1)
        return np.where(estimates[:, index] > threshold, index, other_index)

    @override
    def format_labels(self, labels: NDArray) -> list[str]:
        return np.array([*self.classes, ""], dtype=object)[labels].tolist()

    @override
    def get_confidence(self, estimates: NDArray) -> NDArray:
        return estimates[np.arange(len(estimates)), self.decode_estimates(estimates)]

    @override
    def to_indicators(self, labels: NDArray) -> NDArray:
        return labels[:, None] == np.arange(self.score_count)

    @override
    def get_confidence_outcomes(
        self, labels: NDArray, estimates: NDArray
    ) -> tuple[NDArray, NDArray]:
        return estimates.argmax(axis=1) == labels, estimates.max(axis=1)

    @override
    def _select_ranked_columns(
        self, labels: NDArray, estimates: NDArray
    ) -> tuple[NDArray, NDArray]:
        columns = [self.positive_index] if self.score_count == 2 else slice(None)
        return self.to_indicators(labels)[:, columns], estimates[:, columns]

    @property
    def positive_index(self) -> int:
        """The index of the positive class of a binary task."""
        return self.classes.index(self.positive) if self.positive in self.classes else 1

    @override
    def with_positive(self, dataset: Dataset, name: str) -> Self:
        """Default to the second class, as scikit-learn does, unless the first is rare.

        Rarity is measured on the first split of `dataset`, so that all runs and folds agree.
        """
        if self.score_count != 2:
            return super().with_positive(dataset, name)
        if name:
            (index,) = match_values([name.strip()], self.classes)
            if index < 0:
                raise InputError(
                    f"{format_option('positive', is_setting=True)} must be one of "
                    f"{format_examples(self.classes)}, got {name!r}",
                    parameter="positive",
                    value=name,
                )
        else:
            labels = self.encode_labels(
                get_non_test_labels(dataset, dataset.splits[0]), dataset.classes
            )
            index = 1 if np.mean(labels[labels < 2] == 0) >= RARE_CLASS_FRACTION else 0
        return replace(self, positive=self.classes[index])

    @override
    def with_threshold(self, threshold: float) -> Self:
        if self.score_count != 2:
            return super().with_threshold(threshold)
        return replace(self, thresholds={self.classes[self.positive_index]: threshold})

    @property
    @override
    def reported_metrics(self) -> tuple[str, ...]:
        ranking_metrics = ("roc_auc", "average_precision") if self.score_count == 2 else ()
        return *self.logged_metrics, *ranking_metrics, "calibration_error"

    def compute_accuracy(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the fraction of nodes whose predicted class equals their label."""
        return float(np.mean(self.decode_estimates(estimates) == labels))

    def compute_macro_f1(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the mean F1 of the classes that occur in `labels` or in the predictions."""
        predictions = self.decode_estimates(estimates)
        class_count = max(self.score_count, labels.max() + 1)
        true_positives, support, predicted_counts = (
            np.bincount(values, minlength=class_count)
            for values in (labels[labels == predictions], labels, predictions)
        )
        f1 = metrics.compute_f1(true_positives, support, predicted_counts)
        return float(f1[support + predicted_counts > 0].mean())

    def compute_f1_and_precision(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the mean of macro-F1 and average precision, to select an epoch.

        Macro-F1 is flat until a rare class is first predicted. Average precision is not, but
        alone it peaks too early.
        """
        average_precision = self.compute_average_precision(labels, estimates) or 0
        return (self.compute_macro_f1(labels, estimates) + average_precision) / 2

    @override
    def compute_details(self, labels: NDArray, estimates: NDArray) -> dict[str, Any]:
        positive = (
            {"positive_class": self.classes[self.positive_index]} if self.score_count == 2 else {}
        )
        return super().compute_details(labels, estimates) | positive

    @override
    def compute_interval(
        self, name: str, labels: NDArray, estimates: NDArray
    ) -> list[float] | None:
        if name == "accuracy":  # a bootstrap interval has zero width at 100%
            return metrics.compute_wilson_interval(
                self.compute_accuracy(labels, estimates), len(labels)
            )
        return super().compute_interval(name, labels, estimates)

    @override
    def describe_failure(self, labels: NDArray, estimates: NDArray) -> str | None:
        is_ranking_random = self._is_ranking_random(labels, estimates)
        if self.compute_accuracy(labels, estimates) > np.bincount(labels).max() / len(labels):
            return verdicts.CHANCE_LEVEL if is_ranking_random else None
        if is_ranking_random:
            return verdicts.MAJORITY_ACCURACY_AND_CHANCE_RANKING
        return verdicts.MAJORITY_ACCURACY
