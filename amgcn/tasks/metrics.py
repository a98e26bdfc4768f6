"""Classification metrics and confidence intervals, in NumPy.

The metrics equal those of `sklearn.metrics`, which adds 0.9 s of imports to a run and is too slow
for the epoch loop. The timings below are per call, for 500 nodes and 6 classes on one core.

Unless stated otherwise, `y_true` and `y_pred` are boolean and `probabilities` are floats, all of
shape (n_nodes, n_classes). A per-class result has shape (n_classes,).
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

CALIBRATION_BIN_COUNT = 15
Z_95 = 1.96  # the two-sided 95% quantile of the standard normal distribution


def compute_per_class_metrics(y_true: NDArray, y_pred: NDArray) -> dict[str, NDArray]:
    """Compute `precision`, `recall`, `f1` and `support` per class; 0 where one is undefined."""
    true_positives = np.count_nonzero(y_true & y_pred, axis=0)
    support = np.count_nonzero(y_true, axis=0)
    predicted_counts = np.count_nonzero(y_pred, axis=0)
    return {
        "precision": true_positives / np.maximum(predicted_counts, 1),
        "recall": true_positives / np.maximum(support, 1),
        "f1": compute_f1(true_positives, support, predicted_counts),
        "support": support,
    }


def compute_f1(true_positives: NDArray, support: NDArray, predicted_counts: NDArray) -> NDArray:
    """Compute F1 per class from its counts; 0 for a class that never occurs."""
    # Macro-F1 takes 0.06 ms this way, against 2.7 ms with `f1_score`.
    return 2 * true_positives / np.maximum(support + predicted_counts, 1)


def _iterate_sorted_probabilities(
    y_true: NDArray, probabilities: NDArray
) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield, for each class, the sorted probabilities of its positive and its negative nodes."""
    for is_positive, column in zip(y_true.T, np.ascontiguousarray(probabilities.T), strict=True):
        yield np.sort(column[is_positive]), np.sort(column[~is_positive])


def compute_average_precisions(y_true: NDArray, probabilities: NDArray) -> NDArray:
    """Compute the average precision per class; NaN for a class without positive nodes."""
    # 0.5 ms, against 7.2 ms for `average_precision_score`.
    values = []
    for positives, negatives in _iterate_sorted_probabilities(y_true, probabilities):
        true_positives = len(positives) - np.searchsorted(positives, positives)
        false_positives = len(negatives) - np.searchsorted(negatives, positives)
        precisions = true_positives / (true_positives + false_positives)
        values.append(precisions.mean() if len(positives) else np.nan)
    return np.array(values)


def compute_roc_aucs(y_true: NDArray, probabilities: NDArray) -> NDArray:
    """Compute ROC-AUC per class; NaN for a class without positive or without negative nodes."""
    # 0.3 ms, against 9.3 ms for `roc_auc_score`.
    values = []
    for positives, negatives in _iterate_sorted_probabilities(y_true, probabilities):
        # The number of negatives below each positive. A tie counts as a half.
        ranks = (negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")) / 2
        values.append(
            ranks.mean() / len(negatives) if len(positives) and len(negatives) else np.nan
        )
    return np.array(values)


def find_f1_threshold(y_true: NDArray, probabilities: NDArray) -> float:
    """Find the threshold that maximises the F1 of one class; among ties, the nearest to 0.5.

    Parameters
    ----------
    y_true : bool ndarray of shape (n_nodes,)
    probabilities : ndarray of shape (n_nodes,)
        A node is predicted as positive if its probability exceeds the threshold.
    """
    levels = np.unique(probabilities)
    candidates = np.append((levels[1:] + levels[:-1]) / 2, 0.5)
    candidates = candidates[np.argsort(abs(candidates - 0.5))]
    true_positives, predicted_counts = (
        len(values) - np.searchsorted(np.sort(values), candidates, side="right")
        for values in (probabilities[y_true], probabilities)
    )
    return float(candidates[np.argmax(compute_f1(true_positives, y_true.sum(), predicted_counts))])


def compute_macro_average(values: NDArray) -> float | None:
    """Compute the mean of the per-class `values` that are not NaN, or None if all are."""
    return None if np.isnan(values).all() else float(np.nanmean(values))


def assign_calibration_bins(probabilities: NDArray) -> NDArray:
    """Return the index of the right-closed, equal-width bin of each of `probabilities`."""
    bins = np.ceil(probabilities * CALIBRATION_BIN_COUNT).astype(int) - 1
    return np.clip(bins, 0, CALIBRATION_BIN_COUNT - 1)


def compute_calibration_curve(
    outcomes: NDArray, probabilities: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """Compute the reliability diagram. Unlike scikit-learn's, it includes the bin sizes.

    Parameters
    ----------
    outcomes : bool ndarray of shape (n_predictions,)
        Whether each predicted event occurred.
    probabilities : ndarray of shape (n_predictions,)

    Returns
    -------
    mean_probabilities, frequencies, bin_sizes : ndarray of shape (n_nonempty_bins,)
    """
    bins = assign_calibration_bins(probabilities)
    totals = np.array([np.bincount(bins, weights) for weights in (probabilities, outcomes, None)])
    probability_sums, outcome_sums, bin_sizes = totals[:, totals[2] > 0]
    return probability_sums / bin_sizes, outcome_sums / bin_sizes, bin_sizes


def compute_wilson_interval(proportion: float, n: int) -> list[float]:
    """Compute Wilson's 95% confidence interval of a `proportion` of `n` trials."""
    # `scipy.stats.binomtest` gives the same, but adds 0.7 s of imports to a run.
    centre = proportion + Z_95**2 / 2 / n
    half_width = Z_95 * (proportion * (1 - proportion) / n + (Z_95 / 2 / n) ** 2) ** 0.5
    bounds = np.array([centre - half_width, centre + half_width]) / (1 + Z_95**2 / n)
    return bounds.clip(0, 1).tolist()


def compute_bootstrap_interval(
    statistic: Callable[[NDArray], float | None], row_count: int
) -> list[float] | None:
    """Compute the 95% percentile interval of `statistic(rows)` over 200 resamples of the rows.

    Resamples for which `statistic` returns None are skipped. Return None if all are.
    """
    # `scipy.stats.bootstrap` would add 0.7 s of imports to a run.
    resamples = np.random.RandomState(0).randint(row_count, size=(200, row_count))
    values = [value for value in map(statistic, resamples) if value is not None]
    return np.percentile(values, (2.5, 97.5)).tolist() if values else None
