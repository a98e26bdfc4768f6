"""The cells of a comparison, datasets × label rates × noise levels, and the jobs of each."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from amgcn.configuration.resolution import filter_model_keys, require_read_by_any, resolve_settings
from amgcn.data import catalog
from amgcn.data.dataset import Dataset
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.noise import Noise
from amgcn.methods.registry import get_method_class
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError
from amgcn.studies.compare import LinkJob, SplitJob
from amgcn.studies.variants import Variant
from amgcn.tasks import TASKS
from amgcn.tasks.links import LINK_METRICS

logger = logging.getLogger(__name__)

DUPLICATE_SEED_OFFSET = 1000  # added to the seeds of each repetition of a variant
AXIS_TITLES = {
    "dataset": "dataset",
    "labels_per_class": "labels per class",
    "edge_noise": "edge noise",
    "feature_noise": "feature noise",
    "label_noise": "label noise",
}


@dataclass(frozen=True, eq=False)
class Cell:
    """One dataset at one label rate and noise level, on which all the models are compared.

    Attributes
    ----------
    dataset : str
        The dataset's name, which is unique within the grid.
    labels_per_class : int or None
    noise : Noise
    task : str
    metric : str
        The metric that ranks the models.
    split_count : int or None
        The number of predefined splits, or None if each run draws one.
    jobs : dict of str to SplitJob
        The job of each model's first run, by the name of its row.
    """

    dataset: str
    labels_per_class: int | None
    noise: Noise
    task: str
    metric: str
    split_count: int | None
    jobs: dict[str, SplitJob]

    @property
    def coordinates(self) -> dict[str, Any]:
        """The cell's value on each axis in `AXIS_TITLES`."""
        return {
            "dataset": self.dataset,
            "labels_per_class": self.labels_per_class,
            **asdict(self.noise),
        }

    def list_run_jobs(self, name: str, run_count: int, context: str = "") -> list[SplitJob]:
        """Return the jobs of the row `name`, which have equal seeds. Messages include `context`."""
        job = replace(self.jobs[name], dataset=self.dataset, noise=self.noise)
        return [
            replace(
                job,
                description=f"{name} on {self.dataset}{context}",
                split_index=index % (self.split_count or run_count),
                noise_seed=job.source.split_seed + index,
            )
            for index in range(run_count)
        ]


@dataclass(frozen=True)
class Grid:
    """The specification of a comparison.

    Parameters
    ----------
    datasets : sequence of str
        Names or paths. If there are none, `overrides` or `config` names the data.
    label_rates : sequence of int
        The numbers of training nodes per class. If there are none, the data's default applies.
    noise_levels : sequence of Noise
    variants : sequence of Variant
    overrides : mapping
        Ini keys, each of which applies to the models that read it.
    config : Path or None
        An ini file.
    metric : str or None
        The metric that ranks the models. None selects the task's first.
    uses_tuned_settings : bool
        Whether a baseline uses its tuned ini on a dataset of the paper.
    skips_inapplicable_models : bool
        Whether to omit a features-only or graph-only baseline where the data lacks its input.
    task : str
        The task that `overrides` or `config` sets, or an empty string.
    """

    datasets: Sequence[str | None]
    label_rates: Sequence[int | None]
    noise_levels: Sequence[Noise]
    variants: Sequence[Variant]
    overrides: Mapping[str, Any]
    config: Path | None = None
    metric: str | None = None
    uses_tuned_settings: bool = True
    skips_inapplicable_models: bool = False
    task: str = ""

    def build_cells(self, data_dir: str | None, on_load: Callable[[Dataset], object]) -> list[Cell]:
        """Validate all settings, then each dataset in turn, and return the cells by dataset.

        Parameters
        ----------
        data_dir : str or None
            The directory of the named datasets.
        on_load : callable
            Called with each dataset at each label rate.
        """
        for values in (self.overrides, *(variant.values for variant in self.variants)):
            _require_fixed_protocol(values)
        require_read_by_any([variant.model for variant in self.variants], self.overrides, self.task)
        if self.task == LinkDataset.task and any(self.noise_levels):
            raise InputError("the noise options do not apply to link prediction", parameter="task")
        # Two spellings of one dataset resolve to the same source, and give the same cells.
        jobs_by_source = {}
        for dataset in self.datasets or [None]:
            for label_rate in self.label_rates or [None]:
                jobs = self._build_jobs(dataset, label_rate)
                first_job = next(iter(jobs.values()))
                jobs_by_source[first_job.source, first_job.label_rate] = jobs
        cells = [
            cell
            for jobs in jobs_by_source.values()
            for cell in self._build_noise_cells(jobs, data_dir, on_load)
        ]
        return _disambiguate_names(cells)

    def _build_jobs(self, dataset: str | None, label_rate: int | None) -> dict[str, SplitJob]:
        """Return the job of each variant, by the name of its row."""
        overrides = dict(self.overrides)
        if dataset is not None:
            overrides["dataset"] = dataset
        drawn_label_rate = None
        if label_rate:
            overrides["labels_per_class"] = label_rate
            is_paper_dataset = catalog.get_paper_name(overrides.get("dataset"))
            if is_paper_dataset and label_rate not in catalog.LABEL_RATES:
                higher_rates = [rate for rate in catalog.LABEL_RATES if rate > label_rate]
                overrides["labels_per_class"] = min(higher_rates, default=max(catalog.LABEL_RATES))
                drawn_label_rate = label_rate

        jobs: dict[str, SplitJob] = {}
        for index, variant in enumerate(self.variants):
            values = filter_model_keys(variant.model, overrides, self.task) | variant.values
            values |= {"model": variant.model, "select": "validation", "no_seed": False}
            settings, source = resolve_settings(self.config, values, self.uses_tuned_settings)
            job = (LinkJob if source.task == LinkDataset.task else SplitJob)(
                "",
                settings,
                source,
                drawn_label_rate=drawn_label_rate,
                fixed_keys=tuple(sorted(variant.values)),
            )
            repetition = self.variants[:index].count(variant)
            suffix = f" #{repetition + 1}" if repetition else ""
            name = variant.format_name(job.method) + suffix
            if name in jobs:  # files in different directories have the same name and class
                name = variant.format_name(variant.model) + suffix
            jobs[name] = job.with_seed_offset(DUPLICATE_SEED_OFFSET * repetition)
        return jobs

    def _build_noise_cells(
        self, jobs: dict[str, SplitJob], data_dir: str | None, on_load: Callable[[Dataset], object]
    ) -> list[Cell]:
        """Load and validate the data of `jobs`, and return its cell at each noise level."""
        first_job = next(iter(jobs.values()))
        with defer_messages():
            dataset, _, _ = first_job.load_data(data_dir)
            if first_job.drawn_label_rate:
                dataset = dataset.with_splits([first_job.get_split(dataset)], drawn=True)
            on_load(dataset)
        metric = _select_metric(dataset, self.metric)
        if self.skips_inapplicable_models:
            jobs = {name: job for name, job in jobs.items() if not _lacks_input(name, dataset)}
        for job in jobs.values():
            self._validate_settings(job, data_dir)
        split_count = None if dataset.has_drawn_splits else len(dataset.splits)
        cells = []
        for noise in self.noise_levels:
            if noise:
                noise.validate_dataset(dataset)
            cell_jobs = {name: _select_knn_rule(job, noise) for name, job in jobs.items()}
            for job in cell_jobs.values():
                job.get_checksum(data_dir)  # cached while the dataset is in memory
            label_rate = first_job.label_rate
            cells.append(
                Cell(dataset.name, label_rate, noise, dataset.task, metric, split_count, cell_jobs)
            )
        return cells

    def _validate_settings(self, job: SplitJob, data_dir: str | None) -> None:
        """Raise InputError if a value of `job` does not suit its data, such as its `metric`."""
        job.get_checksum(data_dir)
        experiment = job.build_experiment(data_dir, "cpu")
        dataset = experiment.dataset
        if isinstance(dataset, LinkDataset):
            return
        if job.fixed_keys or self.overrides.keys() & job.settings.keys.keys():
            # This resolves the values that name a class or a graph, without building the model.
            method_class = get_method_class(job.settings.model, dataset.task)
            method_class.estimate_memory(experiment.build_problem())


def list_varying_axes(cells: Sequence[Cell]) -> list[str]:
    """Return the axes on which `cells` differ. Datasets' default label rates do not count."""
    first_dataset_cells = [cell for cell in cells if cell.dataset == cells[0].dataset]
    axes = ["dataset"] if len(first_dataset_cells) < len(cells) else []
    return axes + [
        axis
        for axis in AXIS_TITLES
        if len({cell.coordinates[axis] for cell in first_dataset_cells}) > 1
    ]


def format_coordinate(cell: Cell, axis: str) -> str:
    """Return the value of `cell` on `axis`."""
    value = cell.coordinates[axis]
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def format_coordinates(cell: Cell, axes: Sequence[str]) -> list[str]:
    """Return the values of `cell` on `axes` as phrases, such as "edge noise 0.5"."""
    return [
        cell.dataset
        if axis == "dataset"
        else f"{AXIS_TITLES[axis]} {format_coordinate(cell, axis)}"
        for axis in axes
    ]


def _require_fixed_protocol(values: Mapping[str, Any]) -> None:
    if values.get("select", "validation") != "validation" or "no_seed" in values:
        key = "no_seed" if "no_seed" in values else "select"
        raise InputError(
            "compare always selects the epoch on validation nodes, with fixed seeds; "
            f"got {key}={values[key]}",
            parameter=key,
            value=values[key],
        )


def _lacks_input(model: str, dataset: Dataset | LinkDataset) -> bool:
    """Return whether `model` is a baseline that reads only an input that `dataset` lacks."""
    if isinstance(dataset, LinkDataset):
        has_similarities = any(edges.is_similarity for edges in dataset.context)
        return model == "similarity" and not (dataset.column_count or has_similarities)
    if model in ("boosting", "kmeans"):
        return not dataset.column_count
    return model in ("propagation", "leiden") and not dataset.graphs


def _select_metric(dataset: Dataset | LinkDataset, requested_metric: str | None) -> str:
    """Return the metric that ranks the models: `requested_metric`, or the task's first."""
    metrics: Sequence[str] = LINK_METRICS
    default_metric = metrics[0]
    if isinstance(dataset, LinkDataset):
        if not len(dataset.splits[0].test):
            raise InputError(f"{dataset.name} has no test links to compare models on")
    else:
        task = TASKS[dataset.task](dataset.classes)
        metrics = task.reported_metrics
        default_metric = task.logged_metrics[0]
        if not all(dataset.labelled[split.test].any() for split in dataset.splits):
            raise InputError(
                f"{dataset.name} has no labelled test nodes to compare models on; see --label"
            )
    if requested_metric not in (None, *metrics):
        raise InputError(
            f"on {dataset.name}, --score must be one of {', '.join(metrics)}, "
            f"got {requested_metric!r}",
            parameter="score",
            value=requested_metric,
        )
    return requested_metric or default_metric


def _select_knn_rule(job: SplitJob, noise: Noise) -> SplitJob:
    """Under feature noise, replace a stored kNN graph by one built with the same rule."""
    if not (noise.feature_noise and job.settings.stored_k):
        return job
    logger.info("with feature noise, the kNN graph is built from the noisy features (knn=released)")
    return job.with_settings({"knn": "released"})


def _disambiguate_names(cells: list[Cell]) -> list[Cell]:
    """Name a dataset by its path if another one has the same name."""
    locations = [next(iter(cell.jobs.values())).source.dataset for cell in cells]
    distinct_datasets = set(zip((cell.dataset for cell in cells), locations, strict=True))
    name_counts = Counter(name for name, _ in distinct_datasets)
    return [
        cell if name_counts[cell.dataset] == 1 else replace(cell, dataset=_shorten_path(location))
        for cell, location in zip(cells, map(str, locations), strict=True)
    ]


def _shorten_path(location: str) -> str:
    path = Path(location)
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else location
