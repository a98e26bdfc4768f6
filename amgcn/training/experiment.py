"""Training runs of one model on one dataset, and the data that they share."""

import secrets
import time
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split, make_empty_index, mask_labels
from amgcn.data.preparation import Preparation
from amgcn.data.preparation_fitting import fit_preparation
from amgcn.data.time_splits import get_cutoff, select_past
from amgcn.methods.base import Method, ProgressCallback, Target
from amgcn.methods.clustering.base import ClusteringMethod
from amgcn.methods.clustering.count import select_cluster_count
from amgcn.methods.problem import Problem
from amgcn.methods.registry import digest_user_code, get_method_class
from amgcn.runtime import distributed
from amgcn.runtime.arrays import Index, Matrix, digest_arrays
from amgcn.runtime.code_digest import collect_modules, digest_modules
from amgcn.runtime.errors import InputError, format_option
from amgcn.runtime.heap import trim_heap
from amgcn.runtime.memory import prefer_huge_pages
from amgcn.settings.keys import Settings
from amgcn.tasks import TASKS, Task
from amgcn.tasks.clustering import Clustering
from amgcn.training.adaptation import adapt_settings
from amgcn.training.checkpoint import Checkpoint
from amgcn.training.cluster_summary import describe_clusters
from amgcn.training.clustering import train_clustering
from amgcn.training.devices import isolate_torch_state, select_device
from amgcn.training.loop import EpochRecord, get_selection_key, select_epoch, train_method
from amgcn.training.periods import score_periods
from amgcn.training.prediction import Prediction, compute_outputs, predict
from amgcn.training.restoring import require_restorable
from amgcn.training.trainers import build_trainer

MIN_LARGE_NODE_COUNT = 50_000


def select_seed(settings: Settings, index: int) -> int:
    """Return the seed of the run at `index`, which is random with `no_seed`."""
    if not settings.no_seed:
        return (settings.seed + index) % 2**32
    if distributed.get_world_size() > 1:
        raise InputError(
            f"{format_option('no_seed', True, is_setting=True)} requires world_size=1, since "
            f"all ranks need the same seed; got world_size={distributed.get_world_size()}",
            parameter="no_seed",
            value=True,
        )
    return secrets.randbits(31)


@dataclass
class PreparedData:
    """A dataset's preprocessed features and graphs, computed once for all the runs on it.

    Attributes
    ----------
    dataset : Dataset
        The data before preprocessing.
    preparation : Preparation
        The fitted preprocessing.
    training_rows : ndarray of shape (n_nodes,) or None
        For inference, each node's row in the training graph; see `Problem`.
    cache : dict
        Matrices that methods derive from the data, such as kNN graphs.
    """

    dataset: Dataset
    preparation: Preparation
    training_rows: NDArray | None = None
    cache: dict = field(default_factory=dict)

    @cached_property
    def features(self) -> Matrix:
        """The preprocessed features, of shape (n_nodes, n_features)."""
        return self.preparation.transform(self.dataset)

    @cached_property
    def graphs(self) -> dict[str, sp.csr_array]:
        """The adjacency matrices by channel. Without a graph, "topology" has no edges."""
        shape = (self.dataset.node_count, self.dataset.node_count)
        graphs = self.preparation.transform_graphs(self.dataset)
        return graphs or {"topology": sp.csr_array(shape, dtype=np.float32)}

    def build_problem(self, task: Task, settings: Settings, device: torch.device) -> Problem:
        """Return the inputs of a method that solves `task` with `settings` on `device`."""
        if self.dataset.node_count >= MIN_LARGE_NODE_COUNT:
            prefer_huge_pages()
        return Problem(
            self.features,
            self.graphs,
            self.dataset.stored_knn,
            task,
            settings,
            device,
            self.cache,
            self.training_rows,
            times=self.dataset.times,
            relations=self.dataset.relations,
        )


@dataclass
class Run:
    """The result of training with one seed on one split.

    Attributes
    ----------
    seed : int
    split : Split
    method : Method
        The trained method, with the weights of the selected epoch.
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_labels)
        The labels, encoded by the classes of the run's task.
    history : list of dict
        The loss and the scores of each epoch.
    prediction : Prediction
        The calibrated predictions for all nodes.
    seconds : float
        The duration of training and prediction.
    clusters : list of dict or None
        For clustering, the result of `describe_clusters`.
    periods : list of dict or None
        With times, the result of `score_periods`.
    """

    seed: int
    split: Split
    method: Method
    labels: NDArray
    history: list[EpochRecord]
    prediction: Prediction
    seconds: float
    clusters: list[dict[str, Any]] | None = None
    periods: list[dict[str, Any]] | None = None

    def get_outcome(self, rule: str | None = None) -> dict[str, Any]:
        """Return the epoch that `rule` selects, with its logged test and validation scores.

        Parameters
        ----------
        rule : {"last", "validation", "test"}, optional
            The selection rule. The default is the run's `select` setting.
        """
        selection_key = get_selection_key(self.method, rule or self.method.settings.select)
        epoch = select_epoch(self.history, selection_key)
        return {
            "epoch": epoch["epoch"],
            **{name: epoch.get(f"test_{name}") for name in self.prediction.task.logged_metrics},
            **{key: value for key, value in epoch.items() if key.startswith("validation_")},
        }


class Experiment:
    """A dataset and a model's settings, from which runs are trained.

    Parameters
    ----------
    dataset : Dataset
        The data, with at least one split.
    settings : Settings
        The model and its keys. Values that depend on the data are resolved here.
    device : str, default="auto"
        "auto", "cpu", "cuda" or "cuda:N".
    data_cache : dict of str to PreparedData, optional
        Experiments on the same features and graphs may share one, to preprocess them only once.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        device: str = "auto",
        data_cache: dict[str, PreparedData] | None = None,
    ) -> None:
        self.dataset = dataset
        self.settings = adapt_settings(settings, dataset)
        self.device = select_device(device, settings.no_cuda)
        self._data_cache = {} if data_cache is None else data_cache

    def with_settings(self, values: dict[str, Any]) -> Self:
        """Return an experiment on the same data and cache, with the settings in `values`."""
        settings = self.settings.with_values(values)
        return type(self)(self.dataset, settings, str(self.device), self._data_cache)

    @property
    def inputs(self) -> PreparedData:
        """The dataset, preprocessed as the `features` and `preparation` settings specify."""
        return self.get_training_inputs(self.dataset.splits[0])

    def get_training_inputs(self, split: Split) -> PreparedData:
        """Return the preprocessed data on which `split` trains: with times, up to its cutoff."""
        dataset = self.dataset
        is_robust = self.settings.preparation == "robust"
        key = f"{self.settings.features} {is_robust}"
        if dataset.times is not None:
            key += f" {get_cutoff(dataset, split)}"
            for other_key in self._data_cache.keys() - {key}:  # a backtest would keep every fold's
                del self._data_cache[other_key]
        if key not in self._data_cache:
            dataset = dataset if dataset.times is None else select_past(dataset, split)
            preparation = fit_preparation(dataset, self.settings.features, is_robust)
            self._data_cache[key] = PreparedData(dataset, preparation)
        return self._data_cache[key]

    @cached_property
    def checksum(self) -> str:
        """The checksum of the dataset."""
        return self.dataset.compute_checksum()

    def build_problem(self, split: Split | None = None) -> Problem:
        """Return a method's inputs, with the task fitted to `split` (by default, the first)."""
        split = split or self.dataset.splits[0]
        excluded = split.test
        if self.dataset.times is not None:  # a backtest has later labels outside its test set
            excluded = np.union1d(
                excluded, np.flatnonzero(self.dataset.times > get_cutoff(self.dataset, split))
            )
        task = TASKS[self.dataset.task].fit(
            self.dataset, replace(split, test=excluded), self.settings.class_balance
        )
        task = task.with_positive(self.dataset, self.settings.positive)
        if self.settings.threshold != "auto":
            task = task.with_threshold(self.settings.threshold)
        problem = self.get_training_inputs(split).build_problem(task, self.settings, self.device)
        if self.dataset.task != "clustering":
            return problem
        cluster_count = self.settings.clusters
        if cluster_count == "auto":
            cluster_count = problem.get_or_compute(
                "cluster count", partial(select_cluster_count, problem)
            )
        return replace(problem, task=Clustering.from_count(cluster_count))

    def run(
        self,
        index: int = 0,
        split: Split | None = None,
        progress: ProgressCallback = lambda event: None,
        sample_weights: NDArray | None = None,
        mask_test_labels: bool = False,
        checkpoint_path: Path | None = None,
    ) -> Run:
        """Train the model, calibrate it, and predict every node.

        With times, it is trained on the nodes up to the last training or validation node only.

        Parameters
        ----------
        index : int, default=0
            The index of the run. Its seed is ``settings.seed + index``.
        split : Split, optional
            The default is the dataset's split at `index`, modulo the number of splits.
        progress : callable, optional
            Called with an event after each epoch or stage.
        sample_weights : ndarray of shape (n_nodes,), optional
            Each node's weight in the training loss.
        mask_test_labels : bool, default=False
            Whether to remove the test labels before training. The run then has no test scores.
        checkpoint_path : Path, optional
            The file in which training saves its state, and from which it resumes.

        Returns
        -------
        Run
        """
        seed = select_seed(self.settings, index)
        split = split or self.dataset.splits[index % len(self.dataset.splits)]
        problem = self.build_problem(split)
        labels = problem.task.encode_labels(self.dataset.labels, self.dataset.classes)
        start_time = time.perf_counter()
        if mask_test_labels:
            labels = mask_labels(labels, split.test)
            split = replace(split, test=make_empty_index())
        if self.dataset.task == "clustering":
            with isolate_torch_state(self.device, seed):
                trainer = build_trainer(problem, split=split)
                history = train_clustering(trainer, seed, progress)
                prediction = predict(trainer)
            clusters = describe_clusters(
                problem.task.decode_estimates(prediction.estimates),
                cast(ClusteringMethod, trainer.method).stability.by_cluster,
                problem.features,
                self.inputs.preparation.list_output_names(),
            )
            seconds = time.perf_counter() - start_time
            return Run(seed, split, trainer.method, labels, history, prediction, seconds, clusters)
        # The identity hashes the data, so it is computed only if a checkpoint is read or written.
        get_identity = cache(partial(self._compute_run_identity, seed, split))
        checkpoint = Checkpoint(checkpoint_path, get_identity) if checkpoint_path else None
        train = partial(self._train_method, problem, seed, progress=progress, checkpoint=checkpoint)
        is_in_split = split.get_mask(self.dataset.node_count)
        periods = None
        if self.dataset.times is None:
            method, history, prediction = train(labels, split, sample_weights, is_in_split)
        else:
            rows = np.flatnonzero(self.dataset.times <= get_cutoff(self.dataset, split))
            method, history, prediction = train(
                mask_labels(labels, split.test)[rows],
                Split(np.searchsorted(rows, split.train), np.searchsorted(rows, split.validation)),
                None if sample_weights is None else sample_weights[rows],
                np.ones(len(rows), bool),  # the other nodes are predicted next
            )
            prediction = self._predict_later_nodes(method, prediction.task, seed, split, rows)
            periods = score_periods(self.dataset, split.test, labels, prediction)
        seconds = time.perf_counter() - start_time
        return Run(seed, split, method, labels, history, prediction, seconds, periods=periods)

    def _train_method(
        self,
        problem: Problem,
        seed: int,
        labels: NDArray,
        split: Split,
        sample_weights: NDArray | None,
        is_in_split: NDArray,
        progress: ProgressCallback,
        checkpoint: Checkpoint | None,
    ) -> tuple[Method, list[EpochRecord], Prediction]:
        """Return the trained method, its history, and its calibrated prediction for `problem`."""
        with isolate_torch_state(self.device, seed):
            trainer = build_trainer(problem, split=split)
            history = train_method(trainer, labels, split, sample_weights, progress, checkpoint)
            if digest_user_code(self.settings.model):
                require_restorable(trainer, history, labels, split, seed)
            if len(split.validation):
                validation = Target.from_nodes(problem, split.validation, labels, sample_weights)
                trainer.method.add_validation_labels(validation, is_in_split)
            scores, embedding, attention = compute_outputs(trainer)
        task = self._calibrate_task(problem.task, scores, labels, split)
        return trainer.method, history, Prediction.from_scores(task, scores, embedding, attention)

    def _predict_later_nodes(
        self, method: Method, task: Task, seed: int, split: Split, past_rows: Index
    ) -> Prediction:
        """Predict all nodes as a saved model would, with `method` trained on `past_rows`."""
        if self.dataset.node_count >= MIN_LARGE_NODE_COUNT:  # the inputs would be held twice
            method.release_inputs()
            trim_heap()
        training_rows = np.full(self.dataset.node_count, -1)
        training_rows[past_rows] = np.arange(len(past_rows))
        preparation = self.get_training_inputs(split).preparation
        problem = replace(
            PreparedData(self.dataset, preparation, training_rows).build_problem(
                task, self.settings, self.device
            ),
            is_in_split=split.get_mask(self.dataset.node_count),
        )
        with isolate_torch_state(self.device, seed):
            trainer = build_trainer(problem, memory_fraction=0.5)
            trainer.method.restore(method.state_dict())
            return predict(trainer)

    def _calibrate_task(self, task: Task, scores: NDArray, labels: NDArray, split: Split) -> Task:
        """Return `task` with its calibration and thresholds fitted to the validation nodes."""
        rows = split.validation
        if self.settings.calibration != "none":
            is_full = self.settings.calibration == "full"
            task = task.fit_calibration(scores[rows], labels[rows], is_full)
        if self.settings.threshold == "auto" and len(rows):
            estimates = task.compute_estimates(scores[rows])
            task = task.fit_thresholds(estimates, labels[rows], labels[split.train])
        return task

    def _compute_run_identity(self, seed: int, split: Split) -> str:
        """Return everything that must be unchanged for a run to resume from its checkpoint."""
        module_names = [*get_method_class(self.settings.model).list_modules(), __name__]
        return repr(
            (
                self.settings.to_dict(),
                seed,
                distributed.get_world_size(),
                self.device.type,
                digest_modules(collect_modules(module_names)),
                self.checksum,
                digest_arrays(*split.get_parts().values()),
            )
        )
