"""`ClassTask`: the calibration, thresholds and ranking metrics of the tasks with classes."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from amgcn.tasks import metrics
from amgcn.tasks.base import Task

MIN_SCALE = 0.01
RARE_CLASS_FRACTION = 0.25
MIN_VALIDATION_POSITIVES = 3  # to fit a threshold
WIDE_PRIOR_STD = 1.0  # of a class's shift; the prior dominates if validation nodes are few


class ClassTask(Task):
    """Base class of the tasks whose estimates are class probabilities."""

    @abstractmethod
    def to_indicators(self, labels: NDArray) -> NDArray:
        """Convert `labels` or predictions to a boolean array of shape (n_nodes, n_classes)."""

    @abstractmethod
    def apply_link(self, logits: NDArray) -> NDArray:
        """Convert `logits` of shape (n_nodes, n_classes) to probabilities."""

    @abstractmethod
    def compute_log_partition(self, logits: NDArray) -> float:
        """Compute the log-partition function, summed over nodes. Its gradient is `apply_link`."""

    @abstractmethod
    def get_confidence_outcomes(
        self, labels: NDArray, estimates: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return the `outcomes` and `probabilities` of `metrics.compute_calibration_curve`."""

    def _get_shift_prior_std(self, labels: NDArray) -> NDArray:
        """Return the standard deviation of the Gaussian prior on each class's shift."""
        return np.full(self.score_count, WIDE_PRIOR_STD)

    def _select_ranked_columns(
        self, labels: NDArray, estimates: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return the indicator and probability columns over which ranking metrics average."""
        return self.to_indicators(labels), estimates

    @override
    def compute_estimates(self, scores: NDArray) -> NDArray:
        return self.apply_link(super().compute_estimates(scores))

    @override
    def fit_calibration(self, scores: NDArray, labels: NDArray, fit_shift: bool) -> Self:
        correction = np.zeros(self.score_count)
        if fit_shift and self.class_weights:
            correction = -np.log(self.class_weights)
        if not len(labels):
            return replace(self, scale=1.0, shift=correction.tolist())
        corrected_scores = scores.astype(np.float64) + correction
        scale, shift = self._maximise_posterior(corrected_scores, labels, fit_shift)
        return replace(self, scale=scale, shift=(scale * correction + shift).tolist())

    def _maximise_posterior(
        self, scores: NDArray, labels: NDArray, fit_shift: bool
    ) -> tuple[float, NDArray]:
        """Return the scale and per-class shift that maximise the posterior given `labels`."""
        n = len(scores)
        # As in Platt scaling, one pseudo-observation keeps separable data from giving certainty.
        uniform = self.apply_link(np.zeros((1, self.score_count)))
        targets = (n * self.to_indicators(labels) + uniform) / (n + 1)
        # The search runs on standardised scores, where it is well conditioned. Its parameters are
        # a slope, followed by one intercept per class.
        centre = scores.mean(axis=0) if fit_shift else np.zeros(self.score_count)
        std = max((scores - scores.mean(axis=0)).std(), 1e-6)
        precision = self._get_shift_prior_std(labels) ** -2.0

        def compute_loss_and_gradient(parameters: NDArray) -> tuple[float, NDArray]:
            logits = parameters[0] * (scores - centre) / std + parameters[1:]
            shift = parameters[1:] - parameters[0] * centre / std
            prior_gradient = precision * shift
            residuals = self.apply_link(logits) - targets
            loss = self.compute_log_partition(logits) - (targets * logits).sum()
            slope_gradient = ((residuals * (scores - centre)).sum() - prior_gradient @ centre) / std
            gradient = np.append(slope_gradient, residuals.sum(axis=0) + prior_gradient)
            return (loss + prior_gradient @ shift / 2) / n, gradient / n

        if not fit_shift:
            # Bisection suffices for one parameter, and saves the 0.2 s import of scipy.optimize.
            low, high = MIN_SCALE * std, 1 / MIN_SCALE**2
            for _ in range(24):
                middle = (low * high) ** 0.5
                _, gradient = compute_loss_and_gradient(np.append(middle, centre))
                low, high = (low, middle) if gradient[0] > 0 else (middle, high)
            return float(high / std), np.zeros(self.score_count)

        from scipy.optimize import minimize

        optimum = minimize(
            compute_loss_and_gradient,
            x0=np.append(std, centre),
            jac=True,
            bounds=[(MIN_SCALE * std, None), *[(None, None)] * self.score_count],
            options={"maxiter": 100},
        ).x
        return float(optimum[0] / std), optimum[1:] - optimum[0] * centre / std

    @override
    def fit_thresholds(self, estimates: NDArray, labels: NDArray, train_labels: NDArray) -> Self:
        if self.is_single_label and self.score_count != 2:
            return self
        y_true = self.to_indicators(labels)
        frequencies = self.to_indicators(np.concatenate([train_labels, labels])).mean(axis=0)
        has_enough_positives = y_true.sum(axis=0) >= MIN_VALIDATION_POSITIVES
        thresholds = {
            self.classes[column]: metrics.find_f1_threshold(y_true[:, column], estimates[:, column])
            for column in np.flatnonzero((frequencies < RARE_CLASS_FRACTION) & has_enough_positives)
        }
        return replace(self, thresholds=thresholds)

    def compute_average_precision(self, labels: NDArray, estimates: NDArray) -> float | None:
        """Compute the macro-averaged average precision, or None if no class has a positive."""
        return metrics.compute_macro_average(
            metrics.compute_average_precisions(*self._select_ranked_columns(labels, estimates))
        )

    def compute_roc_auc(self, labels: NDArray, estimates: NDArray) -> float | None:
        """Compute the macro-averaged ROC-AUC, or None if it is undefined for every class."""
        return metrics.compute_macro_average(
            metrics.compute_roc_aucs(*self._select_ranked_columns(labels, estimates))
        )

    def compute_calibration_error(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the expected calibration error over equal-width probability bins."""
        mean_probabilities, frequencies, bin_sizes = metrics.compute_calibration_curve(
            *self.get_confidence_outcomes(labels, estimates)
        )
        return float(np.average(abs(mean_probabilities - frequencies), weights=bin_sizes))

    @override
    def compute_details(self, labels: NDArray, estimates: NDArray) -> dict[str, Any]:
        y_true = self.to_indicators(labels)
        y_pred = self.to_indicators(self.decode_estimates(estimates))
        table = metrics.compute_per_class_metrics(y_true, y_pred)
        table["average_precision"] = np.nan_to_num(
            metrics.compute_average_precisions(y_true, estimates)
        )
        constant_estimates = np.broadcast_to(y_true.mean(axis=0), y_true.shape)
        details: dict[str, Any] = {
            "per_class": {
                name: {metric: values[index].item() for metric, values in table.items()}
                for index, name in enumerate(self.classes)
            },
            "majority": replace(self, thresholds={}).compute_metrics(
                self.logged_metrics, labels, constant_estimates
            ),
        }
        if self.thresholds:
            details["thresholds"] = self.thresholds
        return details

    def _is_ranking_random(self, labels: NDArray, estimates: NDArray) -> bool:
        """Return whether the mean ROC-AUC is within the 95% interval of a random ranking."""
        y_true, probabilities = self._select_ranked_columns(labels, estimates)
        aucs = metrics.compute_roc_aucs(y_true, probabilities)
        support = y_true.sum(axis=0)[~np.isnan(aucs)]
        if not len(support):
            return False
        variances = (len(y_true) + 1) / (12.0 * support * (len(y_true) - support))
        return np.nanmean(aucs) <= 0.5 + metrics.Z_95 * variances.sum() ** 0.5 / len(support)
