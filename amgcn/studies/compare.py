"""Comparison of models on the same splits, with significance tests, a table and a figure."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast, override

import numpy as np
from scipy.special import stdtr

from amgcn.data.dataset import Dataset, Split
from amgcn.data.noise import Noise
from amgcn.data.splits import get_run_split, limit_training_nodes
from amgcn.runtime.csv_writer import format_csv_rows
from amgcn.runtime.files import write_text
from amgcn.studies.jobs import Job
from amgcn.studies.schema import JobIdentity, Measurements
from amgcn.studies.tables import Table
from amgcn.studies.tune import get_best_trial, run_trials
from amgcn.studies.variants import get_file_stem, get_row_titles
from amgcn.tasks import LOWER_IS_BETTER, SCORE_TITLES, format_score
from amgcn.training.document import average_scores, build_run_record
from amgcn.training.experiment import Experiment
from amgcn.training.link_experiment import LinkExperiment

# A row for each model. Its keys depend on the task's metrics: see `summarise_runs`.
type Summary = dict[str, dict[str, Any]]

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True, eq=False)
class SplitJob(Job):
    """One training run on a split, or one hyperparameter search on its validation nodes.

    Parameters
    ----------
    split_index : int
    trials : int
        The number of trials of the search; 0 selects a training run.
    fixed_keys : tuple of str
        The keys that the search must not change.
    drawn_label_rate : int or None
        For a label rate that the authors have no split for, the training nodes per class to draw.
    noise : Noise
    noise_seed : int
        It is independent of the model and its seed, so that all models get the same noise.
    description : str
        Names the job in messages.
    """

    split_index: int = 0
    trials: int = 0
    fixed_keys: tuple[str, ...] = ()
    drawn_label_rate: int | None = None
    noise: Noise = field(default_factory=Noise)
    noise_seed: int = 0
    description: str = ""

    @property
    def label_rate(self) -> int | None:
        """The number of training nodes per class, if it is limited."""
        return self.drawn_label_rate or self.source.labels_per_class

    @property
    @override
    def identity(self) -> JobIdentity:
        identity: JobIdentity = {
            **super().identity,
            "labels_per_class": self.label_rate,
            "split": self.split_index,
            "trials": self.trials,
        }
        if self.noise:
            identity["noise"] = asdict(self.noise) | {"seed": self.noise_seed}
        if self.trials and self.fixed_keys:
            identity["fixed_keys"] = list(self.fixed_keys)
        return identity

    @override
    def list_modules(self) -> list[str]:
        return super().list_modules() + ([Noise.__module__] if self.noise else [])

    @override
    def __str__(self) -> str:
        return f"{self.description}, seed {self.settings.seed}"

    def get_split(self, dataset: Dataset) -> Split:
        """Return the job's split of `dataset`, which is the same for all models."""
        split = get_run_split(dataset, self.source, self.split_index)
        if not self.drawn_label_rate:
            return split
        if self.drawn_label_rate > (self.source.labels_per_class or 0):
            held_out_nodes = np.concatenate([split.validation, split.test])
            split = replace(
                split, train=np.setdiff1d(np.flatnonzero(dataset.labelled), held_out_nodes)
            )
        seed = self.source.split_seed + self.split_index
        return limit_training_nodes(dataset, split, self.drawn_label_rate, seed)

    @override
    def measure_experiment(self, experiment: Experiment) -> Measurements:
        split = self.get_split(experiment.dataset)
        if self.noise:
            dataset = self.noise.corrupt_dataset(experiment.dataset, split.train, self.noise_seed)
            # The new experiment does not share the preprocessed forms of the clean data.
            experiment = Experiment(dataset, experiment.settings, str(experiment.device))
        if self.trials:
            trials = run_trials(experiment, [split], self.trials, fixed_keys=self.fixed_keys)
            return {"best": get_best_trial(list(trials))}
        results = build_run_record(experiment.run(split=split))
        omitted_keys = "history", "per_class", "by_rule"
        return cast(
            Measurements, {key: value for key, value in results.items() if key not in omitted_keys}
        )

    def with_settings(self, values: dict[str, Any]) -> Self:
        """Return a copy whose settings are updated with `values`."""
        return replace(self, settings=self.settings.with_values(values))

    def with_seed_offset(self, offset: int) -> Self:
        """Return a copy whose model's seed is greater by `offset`."""
        return self.with_settings({"seed": (self.settings.seed + offset) % 2**32})


@dataclass(frozen=True, eq=False)
class LinkJob(SplitJob):
    """A `SplitJob` of link prediction."""

    @override
    def list_modules(self) -> list[str]:
        return [*super().list_modules(), LinkExperiment.__module__]

    @override
    def measure_experiment(self, experiment: Any) -> Measurements:
        split = experiment.dataset.get_split(self.source.split_seed + self.split_index)
        if self.trials:
            trials = run_trials(experiment, [split], self.trials, fixed_keys=self.fixed_keys)
            return {"best": get_best_trial(list(trials))}
        record = experiment.run(split=split).build_record()
        omitted_keys = "history", "precisions"
        return cast(Measurements, {key: record[key] for key in record if key not in omitted_keys})


def compute_paired_p_value(
    differences: Sequence[float], test_size: int, train_size: int, resolution: float
) -> float:
    """Return the two-sided p-value of the corrected resampled t-test.

    Splits of one graph share most of their nodes, so their scores vary less than those of
    independent samples. The correction is from Nadeau and Bengio (Machine Learning, 2003).

    Parameters
    ----------
    differences : sequence of float of shape (n_runs,)
        The difference between two models' scores on each split.
    test_size, train_size : int
        The number of test nodes, and of training and validation nodes together. With 0 of the
        latter, as in clustering, there is no correction.
    resolution : float
        The smallest possible change of the score. A smaller spread is not observable, so this
        sets a lower bound on the variance.
    """
    run_count = len(differences)
    variance = np.var(differences, ddof=1) + resolution**2 / 4
    correction = test_size / train_size if train_size else 0
    standard_error = np.sqrt(variance * (1 / run_count + correction))
    t_statistic = np.mean(differences) / max(standard_error, 1e-300)
    return float(2 * stdtr(run_count - 1, -abs(t_statistic)))


def adjust_p_values(p_values: dict[str, float]) -> dict[str, float]:
    """Return `p_values` with Holm's correction, which controls the family-wise error rate."""
    names = sorted(p_values, key=lambda name: p_values[name])
    scaled = [p_values[name] * (len(names) - rank) for rank, name in enumerate(names)]
    adjusted = np.maximum.accumulate(scaled).clip(max=1)
    return dict(zip(names, adjusted.tolist(), strict=True))


def get_sort_key(score: float | None, metric: str) -> float:
    """Return a key that sorts `score` of `metric` best first, and None last.

    It is rounded, so that the order of summation of a mean cannot break a tie.
    """
    if score is None:
        return np.inf
    return float(f"{score if metric in LOWER_IS_BETTER else -score:.12g}")


def summarise_runs(runs: Mapping[str, list[Any]], metric: str) -> Summary:
    """Aggregate each model's runs, and test each model against the best.

    Parameters
    ----------
    runs : mapping of str to list of Record
        The records of each model, on the same splits in the same order.
    metric : str
        The metric that ranks the models.

    Returns
    -------
    dict of str to dict
        A row for each model, best first, with these keys:

        - METRIC and METRIC_std: the mean and standard deviation of every recorded metric.
        - scores: `metric` in each run.
        - run_counts: by metric, the number of runs in which it is defined.
        - negatives: in link prediction, those of the first run.
        - seconds: the mean duration of a run.
        - p: the adjusted p-value against the best model, or None without a test.
        - different: whether `p` is below `SIGNIFICANCE_LEVEL`.
    """
    recorded_keys = set().union(*chain(*runs.values()))
    metrics = [name for name in SCORE_TITLES if name in recorded_keys]
    rows: Summary = {
        model: {
            **average_scores(metrics, records),
            "scores": [record.get(metric) for record in records],
            "run_counts": {
                name: sum(record.get(name) is not None for record in records) for name in metrics
            },
            "seconds": float(np.mean([record["seconds"] for record in records])),
        }
        for model, records in runs.items()
    }
    for model, records in runs.items():
        if "negatives" in records[0]:
            rows[model]["negatives"] = records[0]["negatives"]
    best_model, *other_models = sorted(
        rows, key=lambda model: get_sort_key(rows[model][metric], metric)
    )

    first_run = runs[best_model][0]
    sizes = first_run.get("links") or first_run["nodes"]
    resolution = 0 if metric == "mae" else 1 / sizes["test"]
    p_values = {}
    for model in other_models:
        pairs = zip(rows[best_model]["scores"], rows[model]["scores"], strict=True)
        differences = [best - other for best, other in pairs if None not in (best, other)]
        if len(differences) > 1:
            p_values[model] = compute_paired_p_value(
                differences, sizes["test"], sizes["train"] + sizes["validation"], resolution
            )
    p_values = adjust_p_values(p_values)
    for model, row in rows.items():
        row["p"] = p_values.get(model)
        row["different"] = row["p"] is not None and row["p"] < SIGNIFICANCE_LEVEL
    return {model: rows[model] for model in (best_model, *other_models)}


def build_table(summary: Summary, metric: str, caption: str, task: str | None = None) -> Table:
    """Return `summary` as a table whose first column of scores is `metric`."""
    metrics = list(dict.fromkeys([metric, *_list_defined_metrics(summary)]))
    header = ["model", *(SCORE_TITLES[name] for name in metrics), "seconds", "against the best"]
    titles = get_row_titles(summary, task)
    rows = [
        [
            titles[model],
            *(format_scores(row, name) for name in metrics),
            f"{row['seconds']:.1f}",
            "best" if rank == 0 else _format_significance(row),
        ]
        for rank, (model, row) in enumerate(summary.items())
    ]
    return Table(caption, header, rows)


def write_comparison(
    output_directory: Path,
    summary: Summary,
    metric: str,
    table: Table,
    dataset_name: str,
    task: str | None = None,
) -> list[Path]:
    """Write `summary` as CSV, `table` as Markdown and LaTeX, and a plot of `metric` as PNG.

    Returns
    -------
    list of Path
        The four files in `output_directory`.
    """
    columns = list_csv_columns(summary)
    rows = ([model, len(row["scores"]), *map(row.get, columns)] for model, row in summary.items())
    stem = get_file_stem(summary, task)
    csv_text = format_csv_rows([["model", "runs", *columns], *rows])
    paths = write_tables(output_directory, stem, csv_text, table)
    figure_path = output_directory / f"{stem}.png"
    _plot_scores(figure_path, summary, metric, dataset_name, task)
    return [*paths, figure_path]


def list_csv_columns(*summaries: Summary) -> list[str]:
    """Return the keys of the rows of `summaries` that a CSV file holds."""
    metrics = _list_defined_metrics(*summaries)
    return [*(name + suffix for name in metrics for suffix in ("", "_std")), "seconds", "p"]


def write_tables(output_directory: Path, stem: str, csv_text: str, table: Table) -> list[Path]:
    """Write `csv_text`, and `table` as Markdown and LaTeX, and return the three paths."""
    texts = {
        output_directory / f"{stem}.csv": csv_text,
        output_directory / f"{stem}.md": table.to_markdown(),
        output_directory / f"{stem}.tex": table.to_latex(),
    }
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)


def _plot_scores(
    path: Path, summary: Summary, metric: str, dataset_name: str, task: str | None
) -> None:
    from amgcn.artifacts.plots import COLOURS, create_figure, get_drawable_text

    scale, unit = (1, "") if metric == "mae" else (100, " (%)")
    with create_figure([path], 1, 1, (6.5, 1.55 + 0.35 * len(summary))) as grid:
        axes = grid[0, 0]
        for index, row in enumerate(summary.values()):
            scores = [scale * score for score in row["scores"] if score is not None]
            colour = "grey" if row["different"] else COLOURS[0]
            if scores:
                axes.plot(scores, [index] * len(scores), "o", c=colour, alpha=0.45, markersize=5)
                axes.plot(np.mean(scores), index, "k|", markersize=14)
        labels = [
            textwrap.fill(get_drawable_text(title, f"model {index + 1}", 72), 40)
            for index, title in enumerate(get_row_titles(summary, task).values())
        ]
        axes.set_yticks(range(len(summary)), labels)
        axes.set(
            title=get_drawable_text(dataset_name, "The data", 60),
            xlabel=f"test {SCORE_TITLES[metric]}{unit} of each run, and the mean\n"
            "grey: worse than the best",
            ylim=(len(summary) - 0.5, -0.5),
        )


def _list_defined_metrics(*summaries: Summary) -> list[str]:
    rows = [row for summary in summaries for row in summary.values()]
    return [name for name in SCORE_TITLES if any(row.get(name) is not None for row in rows)]


def format_scores(row: dict[str, Any], metric: str) -> str:
    """Return the mean of `metric` in a summary's `row`, ± its standard deviation over the runs."""
    if row[metric] is None:
        return ""
    keys = [metric, f"{metric}_std"] if row["run_counts"][metric] > 1 else [metric]
    return " ± ".join(format_score(metric, row[key], 1) for key in keys)


def _format_significance(row: dict[str, Any]) -> str:
    if row["p"] is None:
        return ""
    p_value = "p < 0.001" if row["p"] < 0.001 else f"p = {row['p']:.3f}"
    return f"worse ({p_value})" if row["different"] else f"not significant ({p_value})"
