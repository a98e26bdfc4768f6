"""The base class of the ensemble's members, and the targets that they are fitted to."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from torch import Tensor

from amgcn.methods.base import Rows, Target
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.runtime.arrays import Index
from amgcn.tasks import MultiLabel

type State = dict[str, Any]  # tensors and plain values, so that it loads without pickle

MIN_VALIDATION_COUNT = 15  # below it, training nodes are held out as validation nodes
MAX_HOLDOUT_FRACTION = 0.2  # of the training nodes
MAX_VALIDATION_COUNT = 50_000  # above it, a sample validates
MAX_TRAINING_ENTRIES = 2**27  # nodes × input columns; above it, a member trains on a sample

# A member is redundant if, mixed in with any of these weights, it lowers the fused validation loss
# by less than this fraction.
MIXING_WEIGHTS = 0.05, 0.15, 0.4
MIN_GAIN = 5e-4
# From each fraction of its epochs, its own loss must also exceed this multiple of the fused loss.
REDUNDANT_LOSS_RATIOS = (0.3, 1.2), (0.5, 1.0)


def select_targets(target: Target, positions: NDArray) -> Target:
    """Return the subset of `target` at `positions`, with the nodes' indices in the graph."""
    rows = Rows(get_nodes(target)[positions], target.labels.device)
    return target.select_batch(positions)._replace(rows=rows)


def sample_targets(target: Target, max_count: int) -> Target:
    """Return `target`, or a random subset if it has more than `max_count` nodes."""
    if len(target.labels) <= max_count:
        return target
    return select_targets(target, np.sort(torch.randperm(len(target.labels))[:max_count].numpy()))


def get_nodes(target: Target) -> Index:
    """Return the indices of the nodes of `target` in the graph."""
    assert target.rows.index is not None
    return target.rows.index


def compute_loss(target: Target, scores: Tensor) -> Tensor:
    """Return the task's loss for the `scores` of the nodes in `target`."""
    return target.loss(target.task.scores_to_output(scores))


def _sample_holdout(train: Target, validation: Target | None) -> NDArray:
    """Return the positions in `train` of the nodes to use for validation."""
    holdout_count = MAX_HOLDOUT_FRACTION * len(train.raw_labels)
    if validation is not None:
        holdout_count = min(holdout_count, MIN_VALIDATION_COUNT - len(validation.raw_labels))
    if holdout_count <= 0:
        return np.empty(0, np.int64)
    order = torch.randperm(len(train.raw_labels)).numpy()
    classes = train.raw_labels if train.task.is_single_label else np.zeros(len(order))
    for _ in range(2):  # each class keeps two training nodes
        order = np.delete(order, np.unique(classes[order], return_index=True)[1])
    return np.sort(order[: math.ceil(holdout_count)])


def _concatenate_targets(first: Target, second: Target | None) -> Target:
    """Return the nodes of `first` and `second`, without weights."""
    if second is None:
        return first._replace(weights=None)
    return Target(
        Rows(np.concatenate([get_nodes(first), get_nodes(second)]), first.labels.device),
        torch.cat([first.labels, second.labels]),
        first.task,
        np.concatenate([first.raw_labels, second.raw_labels]),
    )


@dataclass
class FitTargets:
    """The labelled nodes on which the members are trained and validated.

    Parameters
    ----------
    train, validation : Target
        Training and validation nodes.
    holdout_count : int, default=0
        Number of validation nodes that were taken from the training nodes.
    fused_scores : Tensor of shape (n_validation, n_scores), optional
        The fused scores of the earlier stages' members, on the CPU.
    """

    train: Target
    validation: Target
    holdout_count: int = 0
    fused_scores: Tensor | None = None

    @classmethod
    def from_targets(cls, train: Target, validation: Target | None) -> Self:
        """Build the targets, holding out part of `train` if `validation` is small or None."""
        if train.weights is not None:  # a label with zero weight must not be an input either
            train = select_targets(train, np.flatnonzero(train.weights.cpu()))
        holdout = _sample_holdout(train, validation)
        if len(holdout):
            validation = _concatenate_targets(select_targets(train, holdout), validation)
            train = select_targets(train, np.setdiff1d(np.arange(len(train.raw_labels)), holdout))
        validation = validation or train  # with two labels in each class, none can be held out
        if train.task.is_single_label:
            # A validation node whose class has no training node is uninformative.
            is_learnable = np.isin(validation.raw_labels, train.raw_labels)
            if is_learnable.any():
                validation = select_targets(validation, np.flatnonzero(is_learnable))
        return cls(train, sample_targets(validation, MAX_VALIDATION_COUNT), len(holdout))

    @cached_property
    def _cpu_validation(self) -> Target:
        """`validation` on the CPU, where a scalar search does not wait for the device each step."""
        weights = self.validation.weights
        return self.validation._replace(
            labels=self.validation.labels.cpu(), weights=None if weights is None else weights.cpu()
        )

    @cached_property
    def _label_frequencies(self) -> Tensor:
        return self.train.labels.mean(dim=0).cpu()

    def compute_validation_loss(self, scores: Tensor) -> Tensor:
        """Return the validation loss of `scores`, a CPU tensor of shape (n_validation, n_scores).

        In a multi-label task, each label is weighted by its inverse frequency.
        """
        if not isinstance(self.validation.task, MultiLabel):
            return compute_loss(self._cpu_validation, scores)
        labels = self._cpu_validation.labels
        weights = (self._label_frequencies + 5 / len(labels)).reciprocal()
        losses = F.binary_cross_entropy_with_logits(scores, labels, reduction="none")
        return losses.mean(dim=0) @ weights / weights.mean()

    def fit_temperature(self, scores: Tensor) -> tuple[float, float]:
        """Fit temperature scaling to `scores`, of shape (n_validation, n_scores).

        Returns
        -------
        scale : float
            The inverse temperature.
        loss : float
            The validation loss of `scale * scores`, with the prior's penalty.
        """
        scores = scores.detach().cpu()

        def compute_objective(log_scale: float) -> float:
            loss = float(self.compute_validation_loss(math.exp(log_scale) * scores))
            # The prior keeps the scale moderate if a few nodes are all classified correctly.
            return loss + log_scale**2 / (2 * len(scores))

        result = minimize_scalar(compute_objective, bounds=(-4, 3), options={"xatol": 0.03})
        return math.exp(result.x), float(result.fun)

    def is_redundant(self, scores: Tensor, progress: float) -> bool:
        """Return whether a member in training is unlikely to improve `fused_scores`.

        Parameters
        ----------
        scores : Tensor of shape (n_validation, n_scores)
            Its current scores, on the CPU.
        progress : float
            The fraction of its epochs that is complete.
        """
        loss_ratios = [ratio for start, ratio in REDUNDANT_LOSS_RATIOS if progress >= start]
        if self.fused_scores is None or not loss_ratios:
            return False
        scale, loss = self.fit_temperature(scores)
        fused_loss = float(self.compute_validation_loss(self.fused_scores))
        mixed_loss = min(
            float(self.compute_validation_loss(self.fused_scores.lerp(scale * scores, weight)))
            for weight in MIXING_WEIGHTS
        )
        return mixed_loss > (1 - MIN_GAIN) * fused_loss and loss > min(loss_ratios) * fused_loss

    def compute_calibrated_loss(self, scores: Tensor) -> float:
        """Return the validation loss of `scores` after temperature scaling.

        Overconfidence is not penalised, because the fusion rescales each member's scores.
        """
        return self.fit_temperature(scores)[1]


@dataclass(frozen=True)
class EnsembleMember:
    """A model in the ensemble. Its fields are hyperparameters; `fit` returns what it learns.

    Parameters
    ----------
    name : str
        Unique name in the ensemble.
    input_scope : {"both", "features", "graph"}, default="both"
        Whether it reads the node features, the graph or both.
    stage : int, default=0
        A member may depend only on members of lower stages. Ranks share the members of a stage.
    repeats : int, default=1
        Maximum number of fits whose scores are averaged.
    prerequisite : str, default=""
        Name of an earlier member. If it is set, this member is fitted only if that one's loss is
        at most `prerequisite_loss_ratio` times the best loss of the lower stages.
    prerequisite_loss_ratio : float, default=1.0
        See `prerequisite`.
    stacked_members : tuple of str, default=()
        Names of the earlier members whose scores are inputs of this one.
    """

    #: Whether its training ends early if `FitTargets.is_redundant`.
    stops_if_redundant: ClassVar[bool] = False

    name: str
    input_scope: Literal["both", "features", "graph"] = "both"
    stage: int = 0
    repeats: int = 1
    prerequisite: str = ""
    prerequisite_loss_ratio: float = 1.0
    stacked_members: tuple[str, ...] = ()

    @property
    def reads_identity(self) -> bool:
        """Whether its inputs include training labels, or links to the training graph's nodes."""
        return self.input_scope != "features"

    def estimate_memory(self, features: LabelFeatures) -> float:
        """Return the approximate peak number of floats that fitting to `features` allocates."""
        raise NotImplementedError

    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        """Fit the member to `targets`, and return the state that `compute_scores` requires."""
        raise NotImplementedError

    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        """Score every node of the training graph, or of another graph.

        Parameters
        ----------
        features : LabelFeatures
            The inputs on that graph.
        state : dict
            The result of `fit`.

        Returns
        -------
        scores : Tensor of shape (n_nodes, n_scores)
            Logits or regression values, as `Task.apply_head` returns them.
        """
        raise NotImplementedError
