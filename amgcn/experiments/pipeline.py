"""The training pipeline of the command line and the estimators: settings, data, runs, results."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.artifacts.annotation import add_h5ad
from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.saving import add_report, save_run
from amgcn.artifacts.trained_model import FittedWeights, TrainedModel
from amgcn.configuration.resolution import get_default_settings, resolve_settings
from amgcn.data.dataset import Dataset, Split, make_empty_index
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.loading import load_link_dataset
from amgcn.data.splits import make_folds
from amgcn.data.time_splits import get_cutoff
from amgcn.methods.base import ProgressCallback
from amgcn.runtime.diagnostics import defer_messages
from amgcn.runtime.errors import InputError, format_option
from amgcn.runtime.files import remove_stale_drafts, require_new_directory
from amgcn.runtime.memory import require_memory
from amgcn.settings.keys import Settings
from amgcn.settings.source import DataSource
from amgcn.training.devices import select_device
from amgcn.training.document import RunDocument, build_run_record
from amgcn.training.experiment import Experiment, PreparedData, Run
from amgcn.training.loading import load_training_data
from amgcn.training.prediction import combine_predictions

# These identify the log messages about the dataset's split, which cross-validation does not use.
SPLIT_MESSAGE_PHRASES = ("split from column", "held out for validation", "left out of its score")


class TrainingResult(NamedTuple):
    """The trained model, its predictions for every node, and the run document."""

    model: TrainedModel
    node_results: NodeResults
    document: RunDocument

    def save(self, directory: Path, on_saved: Callable[[Path], object] = lambda path: None) -> Path:
        """Write the run directory, then add results.h5ad for spatial data, and the report.

        Parameters
        ----------
        directory : Path
            A new or empty directory.
        on_saved : callable, optional
            Called with the directory once the run is saved, before the slow drawing starts.

        Returns
        -------
        Path
            `directory`, or a numbered sibling if `directory` is no longer empty.
        """
        document = self.document.to_dict()
        directory = save_run(directory, self.node_results, document, self.model)
        on_saved(directory)
        add_h5ad(directory, self.node_results)
        add_report(directory, self.node_results, document)
        return directory


@dataclass
class TrainingPipeline:
    """Resolved settings, and the steps from a dataset to a `TrainingResult`.

    Attributes
    ----------
    settings : Settings
        The model and its [Model_Setup] keys.
    source : DataSource
        The [Data_Setting] keys.
    device : str
        The name of the torch device.
    run_count : int
        The number of runs, with consecutive seeds.
    fold_count : int or None
        The number of cross-validation folds, which replace the dataset's splits.
    checkpoint_directory : Path or None
        The directory in which each run saves its state, and from which it resumes.
    predicts_all_classes : bool
        Whether a class that only test nodes have gets a probability column, of zeros.
    monitor : callable or None
        Called with each run's title. Returns a context manager that yields the run's progress
        callback. With None, progress is not reported.

    Examples
    --------
    >>> pipeline = TrainingPipeline.from_config(None, {"dataset": "demo", "epochs": 2})
    >>> result = pipeline.train_model(pipeline.load_data())
    >>> result.document.model
    'amgcn'
    """

    settings: Settings
    source: DataSource
    device: str = "auto"
    run_count: int = 1
    fold_count: int | None = None
    checkpoint_directory: Path | None = None
    predicts_all_classes: bool = False
    monitor: Callable[[str], AbstractContextManager[ProgressCallback]] | None = None

    @classmethod
    def from_config(
        cls,
        config_path: Path | None,
        overrides: Mapping[str, Any],
        device: str = "auto",
        *,
        run_count: int = 1,
        fold_count: int | None = None,
        output_directory: Path | None = None,
        use_tuned_settings: bool = True,
    ) -> Self:
        """Resolve and check the settings for data in files, before any data is read.

        Parameters
        ----------
        config_path : Path or None
            An ini file.
        overrides : mapping
            Ini keys of either section, which take precedence over the file's.
        device, run_count, fold_count
            See the attributes of the class.
        output_directory : Path, optional
            The new or empty directory in which the result will be saved. It enables checkpoints,
            in a sibling with the suffix ".checkpoints".
        use_tuned_settings : bool, default=True
            Whether a model other than AM-GCN uses its tuned ini on a dataset of the paper.
        """
        settings, source = resolve_settings(config_path, overrides, use_tuned_settings)
        if fold_count and (run_count > 1 or settings.select == "test"):
            raise InputError(
                f"{format_option('folds', fold_count)} cannot be combined with "
                f"{format_option('runs')} or {format_option('select', 'test', is_setting=True)}",
                parameter="folds",
                value=fold_count,
            )
        if fold_count and source.task == "clustering":
            raise InputError(
                f"{format_option('folds', fold_count)} has no effect on a clustering, which trains "
                f"on no label; use {format_option('runs')}",
                parameter="folds",
                value=fold_count,
            )
        device = str(select_device(device, settings.no_cuda))
        checkpoint_directory = None
        if output_directory:
            require_new_directory(output_directory)
            checkpoint_directory = Path(f"{output_directory.resolve()}.checkpoints")
        return cls(settings, source, device, run_count, fold_count, checkpoint_directory)

    @classmethod
    def from_defaults(
        cls, model: Any, overrides: Mapping[str, Any], source: DataSource, device: str = "auto"
    ) -> Self:
        """Resolve the settings for data in memory, starting from the model's defaults.

        Parameters
        ----------
        model : str or type
            A model name, or a user's class.
        overrides : mapping
            [Model_Setup] keys.
        source : DataSource
            The task, and the options with which the data was converted.
        device : str, default="auto"
        """
        settings = get_default_settings(model, overrides, source.task)
        if settings.stored_k:
            raise InputError(
                f"{format_option('knn', 'stored', is_setting=True)} requires the authors' kNN "
                "files; use 'paper' or 'released'",
                parameter="knn",
                value="stored",
            )
        return cls(settings, source, device, predicts_all_classes=source.task != "clustering")

    def load_task_data(self, data_dir: str | None = None) -> Dataset | LinkDataset:
        """Return the result of `load_data` or, for link prediction, the `LinkDataset`."""
        if self.source.task == LinkDataset.task:
            return load_link_dataset(self.source, data_dir)
        return self.load_data(data_dir)

    def load_data(self, data_dir: str | None = None) -> Dataset:
        """Load the dataset of `source`. Named datasets are looked up in `data_dir`."""
        with defer_messages() as messages:
            dataset = load_training_data(self.source, self.settings, data_dir)
            if self.fold_count:
                _require_memory_for_folds(dataset, self.fold_count)
                messages[:] = [
                    message
                    for message in messages
                    if not any(phrase in message for phrase in SPLIT_MESSAGE_PHRASES)
                ]
        return dataset

    def build_experiment(
        self, dataset: Dataset, data_cache: dict[str, PreparedData] | None = None
    ) -> Experiment:
        """Return the experiment on `dataset`. Without validation nodes, it keeps the last epoch."""
        settings = self.settings
        if settings.select == "validation" and not len(dataset.splits[0].validation):
            settings = settings.with_values({"select": "last"})
        return Experiment(dataset, settings, self.device, data_cache)

    def train_model(
        self,
        dataset: Dataset,
        sample_weights: NDArray | None = None,
        data_cache: dict[str, PreparedData] | None = None,
    ) -> TrainingResult:
        """Train all runs or folds, and predict every node.

        Parameters
        ----------
        dataset : Dataset
            The data, with at least one split.
        sample_weights : ndarray of shape (n_nodes,), optional
            Each node's weight in the training loss.
        data_cache : dict of str to PreparedData, optional
            Preprocessed data to share between calls on the same features and graphs.

        Returns
        -------
        TrainingResult
            With several runs, the model and the predictions are the first run's, since keeping
            the best would be a selection on test scores. With folds, a labelled node is predicted
            by the model that was tested on it, and any other node by the mean of all the models.
            A backtest predicts each period with its fold's model, and keeps the last model.
        """
        experiment = self.build_experiment(dataset, data_cache)
        if self.fold_count and dataset.times is not None:
            return self._train_backtest(experiment, self.fold_count, sample_weights)
        if self.fold_count:
            return self._train_folds(experiment, self.fold_count, sample_weights)
        return self._train_seeds(experiment, sample_weights)

    def remove_checkpoints(self) -> None:
        """Delete the runs' checkpoints, and their directory unless it holds other files."""
        if self.checkpoint_directory:
            with suppress(OSError):
                remove_stale_drafts(self.checkpoint_directory)
                for index in range(self.fold_count or self.run_count):
                    (self.checkpoint_directory / f"{index}.pt").unlink(missing_ok=True)
                self.checkpoint_directory.rmdir()

    def _train_run(
        self,
        experiment: Experiment,
        index: int,
        sample_weights: NDArray | None,
        split: Split | None = None,
    ) -> Run:
        unit = "fold" if self.fold_count else "run"
        path = self.checkpoint_directory / f"{index}.pt" if self.checkpoint_directory else None
        title = f"{unit} {index + 1}/{self.fold_count or self.run_count}"
        with self.monitor(title) if self.monitor else nullcontext(lambda event: None) as progress:
            return experiment.run(index, split, progress, sample_weights, checkpoint_path=path)

    def _train_seeds(
        self, experiment: Experiment, sample_weights: NDArray | None
    ) -> TrainingResult:
        dataset = experiment.dataset
        first_run = self._train_run(experiment, 0, sample_weights)
        records = [build_run_record(first_run)]
        for index in range(1, self.run_count):
            run = self._train_run(experiment, index, sample_weights)
            records.append(build_run_record(run))
            if run.clusters:
                task, estimates, _, _ = first_run.prediction
                records[-1]["agreement_with_first_run"] = task.compute_metric(
                    "adjusted_rand_index",
                    task.decode_estimates(estimates),
                    run.prediction.estimates,
                )
            del run  # The next run needs its memory.
        weights = [FittedWeights.from_run(first_run)]
        model = TrainedModel.from_experiment(
            experiment, weights, first_run.split, self.source.get_overrides()
        )
        prediction = first_run.prediction
        if self.predicts_all_classes:
            model.classes = dataset.classes
            prediction = combine_predictions([prediction], dataset.classes)
        return TrainingResult(
            model,
            NodeResults.from_dataset(dataset, first_run.split, prediction),
            RunDocument.from_runs(
                experiment,
                self.source,
                prediction.task,
                records,
                varied="splits" if len(dataset.splits) > 1 else "seeds",
            ),
        )

    def _train_folds(
        self, experiment: Experiment, fold_count: int, sample_weights: NDArray | None
    ) -> TrainingResult:
        dataset = experiment.dataset
        splits = make_folds(dataset, fold_count, self.source.split_seed)
        records = []
        weights = []
        predictions = []
        fold_numbers = np.full(dataset.node_count, "", dtype=object)
        for index, split in enumerate(splits):
            run = self._train_run(experiment, index, sample_weights, split)
            records.append(build_run_record(run))
            weights.append(FittedWeights.from_run(run, is_fold=True))
            predictions.append(run.prediction)
            fold_numbers[split.test] = index + 1
        test_rows = [split.test for split in splits]
        prediction = combine_predictions(predictions, dataset.classes, test_rows)
        labelled_rows = np.concatenate(test_rows)
        # Every labelled node is a test node in the results, but a training node for the model.
        node_results = NodeResults.from_dataset(
            dataset, Split(make_empty_index(), test=labelled_rows), prediction
        )
        return TrainingResult(
            TrainedModel.from_experiment(
                experiment, weights, Split(labelled_rows), self.source.get_overrides()
            ),
            node_results._replace(fold=fold_numbers),
            RunDocument.from_runs(experiment, self.source, prediction.task, records, "folds"),
        )

    def _train_backtest(
        self, experiment: Experiment, fold_count: int, sample_weights: NDArray | None
    ) -> TrainingResult:
        dataset = experiment.dataset
        assert dataset.times is not None
        splits = make_folds(dataset, fold_count, self.source.split_seed)
        records = []
        predictions = []
        fold_numbers = np.full(dataset.node_count, "", dtype=object)
        for index, split in enumerate(splits):
            run = self._train_run(experiment, index, sample_weights, split)
            records.append(build_run_record(run))
            predictions.append(run.prediction)
            weights = FittedWeights.from_run(run)
            fold_numbers[split.test] = index + 1
            del run  # The next run needs its memory.
        # A node takes the last model whose cutoff precedes it, or else the first.
        cutoffs = [get_cutoff(dataset, split) for split in splits[1:]]
        fold_indices = np.searchsorted(cutoffs, dataset.times)
        period_rows = [np.flatnonzero(fold_indices == index) for index in range(fold_count)]
        prediction = combine_predictions(predictions, dataset.classes, period_rows)
        tested = replace(splits[0], test=np.flatnonzero(fold_numbers != ""))
        return TrainingResult(
            TrainedModel.from_experiment(
                experiment, [weights], splits[-1], self.source.get_overrides()
            ),
            NodeResults.from_dataset(dataset, tested, prediction)._replace(fold=fold_numbers),
            RunDocument.from_runs(experiment, self.source, prediction.task, records, "folds"),
        )


def _require_memory_for_folds(dataset: Dataset, fold_count: int) -> None:
    """Raise InputError if the folds' float64 predictions could not be averaged after training."""
    array_count = 3
    if dataset.task == "classification":
        class_sizes = np.bincount(dataset.labels[dataset.labelled])
        if class_sizes.min() < 2:  # a fold then lacks a class, so its predictions are padded
            array_count += fold_count
    require_memory(
        8 * array_count * dataset.node_count * len(dataset.classes),
        format_option("folds", fold_count),
        f"train without {format_option('folds')}",
    )
