"""`LinkMethod`, the base class of the models that score pairs of nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, override

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, logit
from torch import Tensor, nn

from amgcn.methods.base import Method, ProgressCallback, SearchSpace
from amgcn.methods.links.problem import LinkProblem
from amgcn.methods.links.sampling import PairSample, Supervision, find_nearby_pairs
from amgcn.runtime.arrays import Index
from amgcn.settings.keys import KNN_KEYS, PROTOCOL_KEYS, SEED_KEYS
from amgcn.settings.kinds import Choice, Key, Whole
from amgcn.tasks.links import SELECTION_METRICS, ScoredPairs

LINK_KEYS: dict[str, Key] = {
    "features": PROTOCOL_KEYS["features"],
    "preparation": PROTOCOL_KEYS["preparation"],
    "select": Choice("validation", "the rule that selects the epoch", ("last",)),
    "metric": Choice(
        "average_precision", "the validation metric that selects the epoch", SELECTION_METRICS[1:]
    ),
    "candidates": Whole(10, "number of candidates for each node in links.csv", minimum=0),
    "max_pairs": Whole(
        2_000_000,
        "number of pairs up to which all are scored; above it, test scores use a sample of "
        "non-links, and candidates are searched",
    ),
}
MIN_WEIGHT = 1e-3  # of the sum of the members' weights, so that calibration keeps the ranking

# Maps sorted source nodes to pairs of shape (n_pairs, 2), among which are their best candidates.
type Proposer = Callable[[Index], Index]


class LinkMethod(Method):
    """A model of links. A subclass implements `fit_members` and `compute_member_scores`.

    A pair's logit is a weighted sum of its members' scores, fitted on the validation links. With
    one member, that is Platt scaling. The model holds no graph: each call receives a problem.

    Parameters
    ----------
    problem : LinkProblem
        Determines the sizes of the weights.
    """

    options: ClassVar[dict[str, Key]] = {}
    space: ClassVar[SearchSpace] = {}
    #: Each member's weight before validation, by name.
    prior_weights: ClassVar[dict[str, float]] = {"model": 1.0}
    #: The L2 penalty on the deviation from `prior_weights`, against the summed cross-entropy.
    weight_penalty: ClassVar[float] = 0.1
    #: The number of pairs that may be scored to measure the recall of the candidate search.
    recall_budget: ClassVar[int] = 10**7

    def __init__(self, problem: LinkProblem) -> None:
        nn.Module.__init__(self)
        self.settings = problem.settings
        self.weights: Tensor = nn.Buffer(torch.tensor(list(self.prior_weights.values())).double())
        self.intercept: Tensor = nn.Buffer(torch.tensor(0.0).double())
        #: One record for each epoch, and the selected one, if the model has epochs.
        self.history: list[dict[str, Any]] = []
        self.best_epoch = 0
        self.validation_scores: dict[str, float | None] = {}

    @classmethod
    @override
    def get_keys(cls) -> dict[str, Key]:
        return LINK_KEYS | KNN_KEYS | cls.options | SEED_KEYS

    def fit_members(self, supervision: Supervision, progress: ProgressCallback) -> None:
        """Train the members on `supervision`, and report epochs or stages to `progress`."""

    def compute_member_scores(self, problem: LinkProblem, pairs: Index) -> NDArray:
        """Return the scores of `pairs`, in shape (n_pairs, n_members), given `problem`."""
        raise NotImplementedError

    def build_proposer(self, problem: LinkProblem, count: int) -> Proposer:
        """Return a function that proposes about `count` pairs for each source in `problem`."""
        return partial(find_nearby_pairs, problem, count=count)

    def fit(self, supervision: Supervision, progress: ProgressCallback) -> None:
        """Train the members, then fit their weights and set `validation_scores`."""
        self.fit_members(supervision, progress)
        sample = supervision.validation_sample
        scores = self.compute_member_scores(supervision.problem, sample.pairs).astype(np.float64)
        prior_weights = np.array(list(self.prior_weights.values()))
        weights, bias = _fit_weights(scores, sample, prior_weights, self.weight_penalty)
        self.weights.copy_(torch.from_numpy(weights))
        self.intercept.fill_(bias + logit(supervision.base_rate))
        self.validation_scores = evaluate_sample(scores @ weights, sample, supervision.base_rate)
        self.member_validation_scores = [
            evaluate_sample(column, sample, supervision.base_rate) for column in scores.T
        ]

    def refit_members(self, problem: LinkProblem, rng: np.random.Generator) -> None:
        """Optionally learn from `problem`, whose links are the training and validation links."""

    def predict_logits(self, problem: LinkProblem, pairs: Index) -> NDArray:
        """Return the calibrated logit of each of `pairs`, given `problem`."""
        scores = self.compute_member_scores(problem, pairs)
        # Unlike a matrix product, this rounds every row alike, so that equal scores stay tied.
        return (scores * self.weights.cpu().numpy()).sum(axis=1) + self.intercept.item()


def evaluate_sample(
    scores: NDArray, sample: PairSample, base_rate: float
) -> dict[str, float | None]:
    """Return the selection metrics of the `scores` of `sample`, corrected to `base_rate`."""
    weights = np.exp(sample.offsets[~sample.labels].astype(np.float64))
    weights *= sample.labels.sum() * (1 - base_rate) / base_rate / (weights.sum() or 1)
    unseen_weight = weights.min() / 2 if len(weights) else 0
    scored = ScoredPairs(scores[sample.labels], scores[~sample.labels], weights, unseen_weight)
    return {name: scored.compute_metric(name) for name in SELECTION_METRICS}


def _fit_weights(
    scores: NDArray, sample: PairSample, prior_weights: NDArray, penalty: float
) -> tuple[NDArray, float]:
    """Return the positive weights and the bias of a logistic regression on `scores`."""
    from scipy.optimize import minimize  # Slow to import.

    def compute_loss(parameters: NDArray) -> tuple[float, NDArray]:
        logits = scores @ parameters[1:] + parameters[0] + sample.offsets
        residuals = expit(logits) - sample.labels
        # The common scale of the weights is penalised least, since calibration must find it.
        deviation = parameters[1:] - prior_weights * parameters[1:].sum()
        drift = parameters[1:].sum() - 1
        loss = (np.logaddexp(0, logits) - sample.labels * logits).sum()
        loss += penalty * deviation @ deviation + 0.01 * drift**2
        gradient = residuals @ scores + 0.02 * drift
        gradient += 2 * penalty * (deviation - deviation @ prior_weights)
        return loss, np.append(residuals.sum(), gradient)

    bounds = [(-50, 50), *((MIN_WEIGHT * weight, None) for weight in prior_weights)]
    initial = np.append(0, prior_weights)
    parameters = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds).x
    return parameters[1:], float(parameters[0])
