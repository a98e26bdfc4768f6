"""The fusion of the members' scores: a weighted sum, plus a bias for each class."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from amgcn.methods.ensemble.member import FitTargets
from amgcn.methods.ensemble.streaming import RowIndex

# L2 penalties, relative to the loss summed over the validation nodes.
WEIGHT_PENALTY = 3.0  # towards equal weights
BIAS_PENALTY = 1.0  # towards zero
EM_ITERATIONS = 3


class Fusion(NamedTuple):
    """A non-negative linear combination of the members' scores.

    Attributes
    ----------
    weights : dict of str to float
        Each member's relative contribution to the spread of the fused scores. They sum to 1.
    coefficients : dict of str to float
        The factor on each member's scores. Members with a factor of 0 are omitted.
    bias : Tensor of shape (n_scores,)
        Added to the sum.
    """

    weights: dict[str, float]
    coefficients: dict[str, float]
    bias: Tensor

    def __call__(self, member_scores: dict[str, Tensor]) -> Tensor:
        """Return the fused `member_scores`, each of shape (n_nodes, n_scores)."""
        terms = (factor * member_scores[name] for name, factor in self.coefficients.items())
        return sum(terms, self.bias)

    def fuse_rows(self, member_scores: dict[str, Tensor], rows: RowIndex) -> Tensor:
        """Return the fused `member_scores` of the nodes in `rows`."""
        return self({name: member_scores[name][rows] for name in self.coefficients})

    @classmethod
    def fit(
        cls, member_scores: dict[str, Tensor], targets: FitTargets, corrects_priors: bool = True
    ) -> Self:
        """Minimise the validation loss of the fused, temperature-scaled scores.

        Parameters
        ----------
        member_scores : dict of str to Tensor of shape (n_nodes, n_scores)
            Each member's scores of all nodes.
        targets : FitTargets
            The training and validation labels.
        corrects_priors : bool, default=True
            Whether to adapt the bias to the class priors of all nodes, if `is_sampled_per_class`.
        """
        validation_scores = [
            targets.validation.rows.take(scores).cpu() for scores in member_scores.values()
        ]
        scales = np.array([targets.fit_temperature(scores)[0] for scores in validation_scores])
        calibrated = torch.stack(
            [scale * scores for scale, scores in zip(scales, validation_scores, strict=True)], dim=2
        )
        weights, bias = _fit_weights_and_bias(calibrated, targets)
        coefficients = zip(member_scores, (weights * scales).tolist(), strict=True)
        spreads = (calibrated - calibrated.mean(dim=0)).square().mean(dim=(0, 1)).sqrt()
        contributions = weights * (spreads.numpy() + 1e-9)
        fusion = cls(
            dict(zip(member_scores, (contributions / contributions.sum()).tolist(), strict=True)),
            {name: factor for name, factor in coefficients if factor},
            torch.tensor(bias, dtype=torch.float32, device=targets.train.labels.device),
        )
        if corrects_priors and is_sampled_per_class(targets):
            prior_shift = _estimate_prior_shift(fusion(member_scores), targets)
            return fusion._replace(bias=fusion.bias + prior_shift)
        return fusion


def _fit_weights_and_bias(scores: Tensor, targets: FitTargets) -> tuple[NDArray, NDArray]:
    """Return the weights and bias for `scores` of shape (n_validation, n_scores, n_members)."""
    node_count, score_count, member_count = scores.shape

    @torch.enable_grad()
    def compute_objective(values: NDArray) -> tuple[float, NDArray]:
        parameters = scores.new_tensor(values).requires_grad_()
        weights, bias = parameters.split([member_count, score_count])
        loss = node_count * targets.compute_validation_loss(scores @ weights + bias)
        loss += (
            WEIGHT_PENALTY * (weights - 1 / member_count).square().sum()
            + BIAS_PENALTY * bias @ bias
        )
        return loss.item(), torch.autograd.grad(loss, parameters)[0].double().numpy()

    equal_weights = np.full(member_count, 1 / member_count)
    result = minimize(
        compute_objective,
        np.append(equal_weights, np.zeros(score_count)),
        jac=True,
        bounds=[(0, None)] * member_count + [(None, None)] * score_count,
        options={"maxiter": 60},
    )
    weights, bias = np.split(result.x, [member_count])
    return (weights if weights.any() else equal_weights / 100), bias


def is_sampled_per_class(targets: FitTargets) -> bool:
    """Return whether most classes in `targets` have the same number of training nodes."""
    if not targets.train.task.is_single_label:
        return False
    class_sizes = np.unique_counts(targets.train.raw_labels).counts
    return bool(np.mean(class_sizes == class_sizes.max()) > 0.5)


def _estimate_prior_shift(scores: Tensor, targets: FitTargets) -> Tensor:
    """Return the log-ratio of the class priors among all nodes to those among validation nodes.

    This is the EM algorithm of Saerens, Latinne and Decaestecker (Neural Computation, 2002).
    """
    validation_priors = targets.validation.rows.take(scores).softmax(dim=1).mean(dim=0) + 1e-6
    shift = torch.zeros_like(validation_priors)
    for _ in range(EM_ITERATIONS):
        shift = (((scores + shift).softmax(dim=1).mean(dim=0) + 1e-6) / validation_priors).log()
    # Shrink towards 0, since few validation nodes give uncertain priors.
    validation_count = len(targets.validation.raw_labels)
    return shift * validation_count / (validation_count + 5 * len(shift))
