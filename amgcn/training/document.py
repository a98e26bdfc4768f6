"""The run document, which `--json` prints and `--out` saves as run.json.

docs/outputs.md has its schema.
"""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self, TypedDict

import numpy as np
import scipy
import torch
from numpy.typing import NDArray

from amgcn import __version__
from amgcn.data.dataset import is_labelled
from amgcn.data.time_splits import describe_random_split, find_time_column
from amgcn.runtime.diagnostics import get_messages
from amgcn.settings.keys import SELECTION_RULES
from amgcn.settings.source import DataSource
from amgcn.tasks import Task
from amgcn.training.edits import digest_edits
from amgcn.training.experiment import Experiment, Run
from amgcn.training.loop import get_selection_key

DOCUMENT_FORMAT = 1
TEST_SELECTION_WARNING = "optimistic: the epoch was chosen on the test labels"
INTERVAL_NODE_LIMIT = 1000  # smaller test sets get confidence intervals
REQUIRED_METRICS = ("accuracy", "macro_f1")  # null for a task that does not define them

# One entry of "runs". Its keys depend on the task's metrics and on `Method.summary`.
type RunRecord = dict[str, Any]


def get_versions() -> dict[str, str]:
    """Return the versions of this package, Python and the numerical libraries."""
    libraries = {module.__name__: str(module.__version__) for module in (torch, np, scipy)}
    return {"amgcn": __version__, "python": platform.python_version(), **libraries}


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class DataSummary(TypedDict):
    """The "data" object of the run document."""

    name: str
    nodes: int
    graphs: list[str]
    classes: list[str]
    checksum: str
    files: list[str]
    source: dict[str, Any]  # the [Data_Setting] keys that differ from their defaults


@dataclass(frozen=True)
class RunDocument:
    """The configuration and the results of an experiment's runs.

    Attributes
    ----------
    model, task, select : str
        The names of the model, the task and the epoch selection rule.
    scores : dict of str to float or None
        Each test metric's mean over the runs and, as ``METRIC_std``, its standard deviation.
    varied : {"seeds", "splits", "folds"}
        What differs between the runs.
    edits : str or None
        The digest of the model's code, if the user has edited it.
    settings : dict
        The resolved [Model_Setup] keys.
    data : DataSummary
    device : str
    runs : list of dict
        One record for each run; see `build_run_record`.
    time_column : str or None
        If the split is random, a column that appears to hold times.
    notes : list of str
        The messages that were logged before the document was created.
    time : str
        The creation time.
    """

    model: str
    task: str
    select: str
    scores: dict[str, float | None]
    varied: Literal["seeds", "splits", "folds"]
    edits: str | None
    settings: dict[str, Any]
    data: DataSummary
    device: str
    runs: list[RunRecord]
    time_column: str | None = None
    notes: list[str] = field(default_factory=get_messages)
    time: str = field(default_factory=get_timestamp)

    @classmethod
    def from_runs(
        cls,
        experiment: Experiment,
        source: DataSource,
        task: Task,
        runs: list[RunRecord],
        varied: Literal["seeds", "splits", "folds"],
    ) -> Self:
        """Summarise the `runs` of `experiment` on `source`, with the metrics of `task`."""
        dataset = experiment.dataset
        is_random = dataset.has_drawn_splits or varied == "folds"
        return cls(
            model=experiment.settings.name,
            task=task.name,
            select=experiment.settings.select,
            scores=average_scores([*REQUIRED_METRICS, *task.reported_metrics], runs),
            varied=varied,
            edits=digest_edits(experiment.settings.name),
            settings=experiment.settings.to_dict() | {"seed": runs[0]["seed"]},
            data=DataSummary(
                name=dataset.name,
                nodes=dataset.node_count,
                graphs=list(dataset.graphs),
                classes=dataset.classes,
                checksum=experiment.checksum,
                files=dataset.files,
                source=source.get_overrides(),
            ),
            device=str(experiment.device),
            runs=runs,
            time_column=find_time_column(dataset) if is_random else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the document as a JSON object."""
        header = {
            "format": DOCUMENT_FORMAT,
            "model": self.model,
            "task": self.task,
            **self.scores,
            "select": self.select,
            "varied": self.varied,
        }
        if self.edits:
            header["edits"] = self.edits
        if self.time_column:
            header["warning"] = describe_random_split(self.time_column)
        if self.select == "test":
            header["warning"] = TEST_SELECTION_WARNING
        return header | {
            "settings": self.settings,
            "data": self.data,
            "notes": self.notes,
            "versions": get_versions(),
            "device": self.device,
            "time": self.time,
            "seconds": round(sum(run["seconds"] for run in self.runs), 3),
            "runs": self.runs,
        }


def score_test_nodes(task: Task, labels: NDArray, estimates: NDArray) -> dict[str, Any]:
    """Compute the metrics that `task` reports.

    Parameters
    ----------
    task : Task
    labels : ndarray of shape (n_test_nodes,) or (n_test_nodes, n_labels)
    estimates : ndarray of shape (n_test_nodes, n_outputs)

    Returns
    -------
    dict of str to float or None
        The scores by metric. All are None if no node is labelled.
    """
    if not is_labelled(labels).any():
        return dict.fromkeys((*REQUIRED_METRICS, *task.logged_metrics))
    scores = task.compute_metrics(task.reported_metrics, labels, estimates)
    return dict.fromkeys(REQUIRED_METRICS) | scores


def _evaluate_test_nodes(task: Task, labels: NDArray, estimates: NDArray) -> dict[str, Any]:
    """Return the test scores, with per-class scores, the constant baseline and intervals."""
    evaluation = score_test_nodes(task, labels, estimates)
    if is_labelled(labels).any():
        evaluation |= task.compute_details(labels, estimates)
        evaluation["verdict"] = task.describe_failure(labels, estimates)
        if len(labels) < INTERVAL_NODE_LIMIT:
            evaluation["intervals"] = {
                name: task.compute_interval(name, labels, estimates)
                for name in task.reported_metrics
                if name in (task.logged_metrics[0], "roc_auc")
            }
    return evaluation


def build_run_record(run: Run) -> RunRecord:
    """Return the scores, the history and the method's summary of `run` as a JSON object."""
    task, estimates, _, attention = run.prediction
    record = {
        "seed": run.seed,
        **run.get_outcome(),
        "seconds": round(run.seconds, 3),
        "nodes": {part: len(nodes) for part, nodes in run.split.get_parts().items()},
        **_evaluate_test_nodes(task, run.labels[run.split.test], estimates[run.split.test]),
        "by_rule": {
            rule: run.get_outcome(rule)
            for rule in SELECTION_RULES
            if get_selection_key(run.method, rule) in run.history[0]
        },
    }
    if run.clusters:
        record["clusters"] = run.clusters
    if run.periods:
        record["periods"] = run.periods
    if attention:
        record["attention"] = {name: float(weights.mean()) for name, weights in attention.items()}
    return record | run.method.summary() | {"history": run.history}


def list_periods(runs: Sequence[RunRecord], varied: str) -> list[dict[str, Any]]:
    """Return the scores by period: of each fold of a backtest, or else of the first of `runs`."""
    if varied != "folds" or "periods" not in runs[0]:
        return runs[0].get("periods", [])
    return [
        {name: run.get(name) for name in run["periods"][0]}
        | {
            "start": run["periods"][0]["start"],
            "end": run["periods"][-1]["end"],
            "nodes": run["nodes"]["test"],
        }
        for run in runs
    ]


def average_scores(names: Iterable[str], runs: Sequence[RunRecord]) -> dict[str, float | None]:
    """Average the metrics in `names` over those of `runs` that define them.

    Returns
    -------
    dict of str to float or None
        Each metric's mean and, as ``METRIC_std``, its population standard deviation. Both are
        None if no run defines the metric.
    """
    averages: dict[str, float | None] = {}
    for name in names:
        values = [run[name] for run in runs if run.get(name) is not None]
        averages[name] = float(np.mean(values)) if values else None
        averages[f"{name}_std"] = float(np.std(values)) if values else None
    return averages
