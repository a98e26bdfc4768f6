"""The regression task."""

from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from amgcn.data.dataset import Dataset, Split
from amgcn.tasks import verdicts
from amgcn.tasks.base import Task, compute_weighted_mean


class Regression(Task):
    """One value per node. Labels have shape (n_nodes,), with NaN for an unlabelled node.

    Models are trained on standardised targets, which `scale` and `shift` convert back.
    """

    name = "regression"
    logged_metrics = "r2", "mae"
    selection_metrics = ("r2",)

    @classmethod
    @override
    def fit(cls, dataset: Dataset, split: Split, class_balance: float = 0) -> Self:
        values = dataset.labels[split.train]
        return cls([], scale=float(values.std()) or 1.0, shift=float(values.mean()))

    @property
    @override
    def score_count(self) -> int:
        return 1

    @override
    def to_targets(self, labels: NDArray) -> NDArray:
        return ((labels[:, None] - np.array(self.shift)) / self.scale).astype(np.float32)

    @override
    def compute_loss(
        self, scores: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        return compute_weighted_mean((scores - targets).square()[:, 0], weights)

    @override
    def decode_estimates(self, estimates: NDArray) -> NDArray:
        return estimates[:, 0]

    @override
    def format_labels(self, labels: NDArray) -> list[Any]:
        return np.where(np.isnan(labels), "", labels.astype(object)).tolist()

    # `sklearn.metrics` has both metrics, but would add 0.9 s of imports to a run.

    def compute_r2(self, labels: NDArray, estimates: NDArray) -> float | None:
        """Compute the coefficient of determination, or None if `labels` are constant."""
        variance = labels.var()
        return float(1 - np.mean((estimates[:, 0] - labels) ** 2) / variance) if variance else None

    def compute_mae(self, labels: NDArray, estimates: NDArray) -> float:
        """Compute the mean absolute error, in the unit of `labels`."""
        return float(np.mean(abs(estimates[:, 0] - labels)))

    @override
    def compute_details(self, labels: NDArray, estimates: NDArray) -> dict[str, Any]:
        constant_estimates = np.full_like(estimates, labels.mean())
        return {"majority": self.compute_metrics(self.logged_metrics, labels, constant_estimates)}

    @override
    def describe_failure(self, labels: NDArray, estimates: NDArray) -> str | None:
        r2 = self.compute_r2(labels, estimates)
        return verdicts.MEAN_LEVEL if r2 is not None and r2 <= 0.01 else None
