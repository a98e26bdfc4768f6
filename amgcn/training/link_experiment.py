"""Training runs of one link predictor on one dataset."""

import logging
import time
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np

from amgcn.data.dataset import Split
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.encoding import NodeEncoder
from amgcn.data.links.pairs import PairSet
from amgcn.data.links.splits import require_enough_links
from amgcn.methods.base import ProgressCallback
from amgcn.methods.links.base import LinkMethod
from amgcn.methods.links.candidates import predict_logits
from amgcn.methods.links.embedding import MIN_BATCHED_NODE_COUNT
from amgcn.methods.links.problem import LinkProblem, NodeInputs, get_node_key
from amgcn.methods.links.sampling import Supervision
from amgcn.methods.registry import get_method_class
from amgcn.runtime import distributed
from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.keys import Settings
from amgcn.tasks.links import LINK_METRICS
from amgcn.training.devices import isolate_torch_state, select_device
from amgcn.training.experiment import select_seed
from amgcn.training.link_evaluation import LinkEvaluation, evaluate_links

logger = logging.getLogger(__name__)

# For AM-GCN on a large graph, where the embeddings bound the memory, and no link is seen twice.
LARGE_GRAPH_VALUES = {"nhid1": 128, "nhid2": 64, "lr": 0.003}


@dataclass
class LinkRun:
    """The result of training with one seed on one split.

    Attributes
    ----------
    seed : int
    split : Split
    method : LinkMethod
    evaluation : LinkEvaluation or None
        None without test links.
    seconds : float
        The duration of training and evaluation.
    """

    seed: int
    split: Split
    method: LinkMethod
    evaluation: LinkEvaluation | None
    seconds: float

    def get_outcome(self) -> dict[str, Any]:
        """Return the selected epoch, and the validation scores."""
        scores = self.method.validation_scores
        return {"epoch": self.method.best_epoch} | {
            f"validation_{name}": score for name, score in scores.items()
        }

    def build_record(self) -> dict[str, Any]:
        """Return the run's entry in run.json."""
        return {
            "seed": self.seed,
            **self.get_outcome(),
            "seconds": round(self.seconds, 3),
            "links": {part: len(links) for part, links in self.split.get_parts().items()},
            **(self.evaluation.scores if self.evaluation else dict.fromkeys(LINK_METRICS)),
            **self.method.summary(),
            "history": self.method.history,
        }


def get_link_class(model: Any) -> type[LinkMethod]:
    """Return the link predictor of `model`: a built-in name, FILE.py:CLASS or a class."""
    return cast(type[LinkMethod], get_method_class(model, LinkDataset.task))


def _adapt_settings(settings: Settings, dataset: LinkDataset) -> Settings:
    """On a large graph, replace those keys of `LARGE_GRAPH_VALUES` that the user has not set."""
    if dataset.node_count < MIN_BATCHED_NODE_COUNT or "theta" not in settings.values:
        return settings
    changes = {
        key: value
        for key, value in LARGE_GRAPH_VALUES.items()
        if key not in settings.explicit_keys and settings.values[key] != value
    }
    if changes:
        values = ", ".join(f"{key} = {value}" for key, value in changes.items())
        logger.info(f"from {MIN_BATCHED_NODE_COUNT:,} nodes, the defaults are {values}")
    return settings.with_values(changes)


class LinkExperiment:
    """A dataset and a model's settings, from which runs are trained.

    It has the parameters of `Experiment`, and those of its methods that the studies call.
    """

    def __init__(
        self,
        dataset: LinkDataset,
        settings: Settings,
        device: str = "auto",
        data_cache: dict[Any, Any] | None = None,
    ) -> None:
        if distributed.get_world_size() > 1:
            raise InputError(
                "link prediction runs in one process, and requires world_size=1, got "
                f"{distributed.get_world_size()}"
            )
        if settings.stored_k:
            raise InputError(
                f"{format_option('knn', 'stored', is_setting=True)} does not apply to link "
                "prediction; use paper or released",
                parameter="knn",
                value="stored",
            )
        self.dataset = dataset
        self.settings = _adapt_settings(settings, dataset)
        self.device = select_device(device, settings.no_cuda)
        self._data_cache = {} if data_cache is None else data_cache

    def with_settings(self, values: dict[str, Any]) -> Self:
        """Return an experiment on the same data and cache, with the settings in `values`."""
        settings = self.settings.with_values(values)
        return type(self)(self.dataset, settings, str(self.device), self._data_cache)

    @property
    def inputs(self) -> tuple[NodeEncoder, NodeInputs]:
        """The fitted preprocessing of the nodes, and its result."""
        settings = self.settings
        key = get_node_key(settings)
        if key not in self._data_cache:
            is_robust = settings.preparation == "robust"
            encoder = NodeEncoder.fit(self.dataset, settings.features, is_robust)
            self._data_cache[key] = (
                encoder,
                NodeInputs.from_dataset(self.dataset, encoder, settings),
            )
        return self._data_cache[key]

    @cached_property
    def checksum(self) -> str:
        """The checksum of the dataset."""
        return self.dataset.compute_checksum()

    def build_problem(self, links: Any = slice(None), cutoff: float = np.inf) -> LinkProblem:
        """Return the problem with the `links` at these indices, and the context before `cutoff`."""
        _, nodes = self.inputs
        return LinkProblem.from_dataset(
            self.dataset, nodes, self.settings, self.device, links, cutoff
        )

    def run(
        self,
        index: int = 0,
        split: Split | None = None,
        progress: ProgressCallback = lambda event: None,
        mask_test_labels: bool = False,
        fold: tuple[int, int] | None = None,
    ) -> LinkRun:
        """Train the model on the training links, select it on the validation links, and test it.

        Parameters
        ----------
        index : int, default=0
            The index of the run. Its seed is ``settings.seed + index``.
        split : Split, optional
            The default is the dataset's.
        progress : callable, optional
            Called with an event after each epoch or stage.
        mask_test_labels : bool, default=False
            Whether to stop after validation, so that the run has no test scores.
        fold : (int, int), optional
            The index of `split` among the folds, and their number.
        """
        dataset = self.dataset
        seed = select_seed(self.settings, index)
        split = split or dataset.splits[0]
        require_enough_links(split, dataset.name, dataset.times is not None)
        start_time = time.perf_counter()
        evaluation = None
        with isolate_torch_state(self.device, seed):
            method = self._train_method(split, seed, progress)
            if not mask_test_labels:
                inputs = np.sort(np.concatenate([split.train, split.validation]))
                problem = self.build_problem(inputs, dataset.get_cutoff(split.test))
                method.refit_members(problem, np.random.default_rng([seed, 1]))
                if len(split.test):
                    evaluation = self._test_method(method, problem, split, fold)
                problem.cache.clear()
        return LinkRun(seed, split, method, evaluation, time.perf_counter() - start_time)

    def _train_method(self, split: Split, seed: int, progress: ProgressCallback) -> LinkMethod:
        problem = self.build_problem(split.train, self.dataset.get_cutoff(split.validation))
        supervision = Supervision(problem, self.dataset.links[split.validation], seed)
        if supervision.base_rate >= 1:
            raise InputError(f"{self.dataset.name} has no non-links: every pair is a link")
        method = get_link_class(self.settings.model)(problem).to(self.device)
        method.fit(supervision, progress)
        problem.cache.clear()  # Its values refer to it, so only the garbage collector would.
        return method

    def _test_method(
        self, method: LinkMethod, problem: LinkProblem, split: Split, fold: tuple[int, int] | None
    ) -> LinkEvaluation:
        """Score the test links, given `problem`, which has the training and validation links."""
        dataset = self.dataset
        known = np.concatenate(list(split.get_parts().values()))
        # A split by time holds out every pair that is not yet a link; a random one, a fraction.
        is_temporal = dataset.times is not None
        return evaluate_links(
            partial(predict_logits, [method], problem),
            dataset.links[split.test],
            PairSet.from_pairs(dataset.space, dataset.links[known]),
            1 if is_temporal else len(split.test) / len(known),
            self.settings.max_pairs,
            None if is_temporal else fold,
        )
