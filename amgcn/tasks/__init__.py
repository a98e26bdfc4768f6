"""The prediction tasks, their registry `TASKS`, and the display format of their metrics."""

from amgcn.tasks.base import Task
from amgcn.tasks.classification import Classification
from amgcn.tasks.clustering import Clustering
from amgcn.tasks.multilabel import MultiLabel
from amgcn.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, MultiLabel, Regression, Clustering)
}
SCORE_TITLES = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "roc_auc": "ROC-AUC",
    "average_precision": "average precision",
    "mrr": "MRR",
    "r2": "R²",
    "mae": "MAE",
    "calibration_error": "calibration error",
    "adjusted_rand_index": "ARI",
    "normalized_mutual_information": "NMI",
}
LOWER_IS_BETTER = "mae", "calibration_error"


def format_score(name: str, value: float | None, digits: int = 2) -> str:
    """Format `value` of the metric `name` as a percentage with `digits` decimals.

    MAE stays in the unit of the labels, with `digits + 2` significant digits.
    """
    if value is None:
        return "undefined"
    return f"{value:.{digits + 2}g}" if name == "mae" else f"{100 * value:.{digits}f}"
