"""The text summary of a run document."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from amgcn.cli.cluster_table import iterate_cluster_lines
from amgcn.cli.ensemble_table import format_member_table
from amgcn.data import catalog
from amgcn.data.time_splits import describe_random_split
from amgcn.runtime.errors import format_examples
from amgcn.runtime.terminal import escape_controls
from amgcn.settings.source import DataSource
from amgcn.tasks import SCORE_TITLES, TASKS, format_score
from amgcn.training.document import (
    TEST_SELECTION_WARNING,
    RunDocument,
    RunRecord,
    average_scores,
    list_periods,
)
from amgcn.training.edits import format_model_name
from amgcn.training.periods import format_period

MAX_CLASS_ROWS = 20
CLASS_COLUMNS = ("precision", "recall", "f1", "average_precision", "support")
RULE_TITLES = {
    "last": "last epoch",
    "validation": "best validation epoch",
    "test": TEST_SELECTION_WARNING,
}
DEVIATION_NOTES = {
    "seeds": "± is over seeds on one split. `compare` also varies the split, which matters more.",
    "splits": "± is over the file's splits, with one seed for each.",
    "folds": "± is over the folds.",
}


def format_scores(
    scores: dict[str, Any], runs: Sequence[RunRecord] = (), leading_metrics: Sequence[str] = ()
) -> str:
    """Format the defined metrics of `scores` as a comma-separated list.

    Parameters
    ----------
    scores : dict
        The scores by metric, with standard deviations as ``METRIC_std``.
    runs : sequence of dict, optional
        The runs that were averaged. A metric that several of them define shows its deviation.
    leading_metrics : sequence of str, optional
        The metrics to list first.
    """
    items = []
    for name in dict.fromkeys([*leading_metrics, *SCORE_TITLES]):
        if scores.get(name) is not None:
            items.append(f"{SCORE_TITLES[name]} {format_score(name, scores[name])}")
            if sum(run.get(name) is not None for run in runs) > 1:
                items[-1] += f" ± {format_score(name, scores[f'{name}_std'])}"
    return ", ".join(items)


def format_result(document: RunDocument, source: DataSource) -> list[str]:
    """Return the lines that summarise `document`, a run on `source`. The last has the scores."""
    runs = document.runs
    task = TASKS[document.task]
    title = _format_title(document)
    if document.task == "clustering":
        scores = format_scores(document.scores, runs, task.logged_metrics) or "no labels to score"
        return [
            *iterate_cluster_lines(runs),
            f"{title}: {len(runs[0]['clusters'])} clusters; {scores}",
        ]
    if "majority" not in runs[0]:
        return [f"{title}: no test labels to score"]
    scores = format_scores(document.scores | {"calibration_error": None}, runs, task.logged_metrics)
    if reference := _format_paper_scores(document, source):
        details = [*_iterate_remarks(document), *_iterate_other_rules(document)]
    else:
        details = [*_format_class_table(runs), *_iterate_remarks(document)]
        baseline = "majority class" if task.is_single_label else "constant predictor"
        baseline_scores = average_scores(task.logged_metrics, [run["majority"] for run in runs])
        reference = f"{baseline}: {format_scores(baseline_scores, (), task.logged_metrics)}"
    if document.time_column:
        reference += f"; {describe_random_split(document.time_column)}"
    return [*details, *_format_period_table(document), f"{title}: {scores}; {reference}"]


def _format_period_table(document: RunDocument) -> list[str]:
    """Return the test scores of each period of time, if there are several."""
    periods = list_periods(document.runs, document.varied)
    if len(periods) < 2:
        return []
    logged_metrics = TASKS[document.task].logged_metrics
    names = [name for name in (*logged_metrics, "roc_auc") if name in periods[0]]
    names = list(dict.fromkeys(names))
    is_first_run = len(document.runs) > 1 and document.varied != "folds"
    rows = [
        [
            "period, first run" if is_first_run else "period",
            "test nodes",
            *map(SCORE_TITLES.__getitem__, names),
        ]
    ]
    for period in periods:
        scores = [
            "" if period[name] is None else format_score(name, period[name]) for name in names
        ]
        rows.append([format_period(period), f"{period['nodes']:,}", *scores])
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(first_width), *map(str.rjust, cells, widths, strict=True)])
        for label, *cells in rows
    ]


def _format_title(document: RunDocument) -> str:
    """Return, for example, "amgcn on acm (seed 1, epoch 20; best validation epoch)"."""
    runs = document.runs
    if len(runs) > 1:
        details = f"{len(runs)} {'folds' if document.varied == 'folds' else 'runs'}"
    elif "epochs" in document.settings:
        details = f"seed {runs[0]['seed']}, epoch {runs[0]['epoch']}"
    else:
        details = f"seed {runs[0]['seed']}"
    if "epochs" in document.settings:
        details += f"; {RULE_TITLES[document.select]}"
    model = format_model_name(document.model, document.edits)
    return f"{model} on {document.data['name']} ({details})"


def _format_paper_scores(document: RunDocument, source: DataSource) -> str | None:
    """Return the paper's scores on this split, of the same model or else of AM-GCN, if any."""
    paper_scores = catalog.load_paper_scores()
    for model in (document.model, "amgcn"):
        scores = paper_scores.get((source.dataset or "", source.labels_per_class or 0, model))
        if scores and document.varied != "folds":
            return f"paper's {model}: accuracy {scores[0]:.2f}, macro-F1 {scores[1]:.2f}"
    return None


def _iterate_other_rules(document: RunDocument) -> Iterator[str]:
    """Yield the scores at the epochs that the other selection rules would select."""
    titles = RULE_TITLES | {"test": "best test epoch (the authors' rule; optimistic)"}
    for rule in document.runs[0]["by_rule"]:
        if rule != document.select and "epochs" in document.settings:
            outcomes = [run["by_rule"][rule] for run in document.runs]
            scores = average_scores(["accuracy", "macro_f1"], outcomes)
            yield f"at the {titles[rule]}: {format_scores(scores, outcomes)}"


def _iterate_decision_rule(runs: list[RunRecord]) -> Iterator[str]:
    """Yield the positive class and the thresholds of the first run, if it has them."""
    if positive := runs[0].get("positive_class"):
        yield f"The positive class is {format_examples([positive])}; --positive selects another."
    if thresholds := runs[0].get("thresholds"):
        rules = [
            f"{format_examples([name])} above {value:.3g}" for name, value in thresholds.items()
        ]
        remainder = f" and {len(rules) - 5} more" if len(rules) > 5 else ""
        subject = "The first run" if len(runs) > 1 else "The model"
        yield f"{subject} predicts {', '.join(rules[:5])}{remainder} (see the key threshold)."


def _iterate_remarks(document: RunDocument) -> Iterator[str]:
    """Yield the lines that help to interpret the scores."""
    runs = document.runs
    yield from format_member_table(runs)
    yield from _iterate_decision_rule(runs)
    if len(runs) > 1 and document.varied == "seeds" and "periods" in runs[0]:
        yield "± is over seeds on one period. --folds also varies the period, which matters more."
    elif len(runs) > 1:
        yield DEVIATION_NOTES[document.varied]
    intervals = ", ".join(
        f"{SCORE_TITLES[name]} {format_score(name, bounds[0])} to {format_score(name, bounds[1])}"
        for name, bounds in runs[0].get("intervals", {}).items()
        if bounds
    )
    if intervals and document.varied != "folds":
        subject = "the first run's 95% interval" if len(runs) > 1 else "the 95% interval"
        yield f"With {runs[0]['nodes']['test']} test nodes, {subject} is: {intervals}."
    logged_accuracy = runs[0]["by_rule"][document.select].get("accuracy")
    if len(runs) == 1 and logged_accuracy not in (None, runs[0]["accuracy"]):
        steps = "calibration and the threshold" if runs[0].get("thresholds") else "calibration"
        yield f"Before {steps}, as in the log, accuracy was {100 * logged_accuracy:.2f}."
    verdicts = [run["verdict"] for run in runs if run.get("verdict")]
    if len(verdicts) >= len(runs) / 2:
        yield verdicts[0]


def _format_class_table(runs: list[RunRecord]) -> list[str]:
    """Return each class's mean scores over `runs`; of many classes, the 5 with the lowest F1."""
    rows_by_class = defaultdict(list)
    for run in runs:
        for name, scores in run.get("per_class", {}).items():
            label = escape_controls(" ".join(name.split()))[:60]
            rows_by_class[label].append([scores[column] for column in CLASS_COLUMNS])
    if not rows_by_class:
        return []
    means = {name: np.mean(rows, axis=0) for name, rows in rows_by_class.items()}
    title = "class"
    if len(means) > MAX_CLASS_ROWS:
        title = "weakest classes"
        means = dict(sorted(means.items(), key=lambda item: item[1][CLASS_COLUMNS.index("f1")])[:5])
    width = max(map(len, [title, *means]))
    return [f"{title:<{width}}  precision  recall      F1  avg. precision  test nodes"] + [
        f"{name:<{width}}{100 * precision:11.1f}{100 * recall:8.1f}{100 * f1:8.1f}"
        f"{100 * average_precision:16.1f}{support:12.0f}"
        for name, (precision, recall, f1, average_precision, support) in means.items()
    ]
