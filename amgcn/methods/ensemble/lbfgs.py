"""L-BFGS for linear models, which never waits for the device.

The scores are linear in the weights, so the line search needs no further product with the inputs.
`torch.optim.LBFGS` multiplies for each trial step, and reads several scalars in each iteration.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from amgcn.kernels.sparse import SparseMatrix
from amgcn.runtime.arrays import Index
from amgcn.runtime.deadline import should_stop_training

HISTORY_SIZE = 5
MAX_EXTRAPOLATION = 100  # ratio of a step to its trial step
EPSILON = 1e-20


class DesignMatrix(NamedTuple):
    """A matrix whose dense columns, which come first, and sparse columns are stored separately."""

    dense: Tensor
    sparse: SparseMatrix | None

    @property
    def column_count(self) -> int:
        """Number of dense and sparse columns."""
        return self.dense.shape[1] + (self.sparse.shape[1] if self.sparse else 0)

    def select_rows(self, index: Index) -> DesignMatrix:
        """Return the rows at `index`."""
        return DesignMatrix(
            self.dense[index], self.sparse.select_rows(index) if self.sparse else None
        )

    def __matmul__(self, weight: Tensor) -> Tensor:
        dense_count = self.dense.shape[1]
        product = self.dense @ weight[:dense_count]
        return product + self.sparse @ weight[dense_count:] if self.sparse else product

    def multiply_transposed(self, values: Tensor) -> Tensor:
        """Return `self.T @ values`."""
        product = (values.T @ self.dense).T
        return torch.cat([product, self.sparse.T @ values]) if self.sparse else product.contiguous()


class _Update(NamedTuple):
    """An iteration's flattened changes, with the reciprocal of their inner product."""

    weight_change: Tensor
    gradient_change: Tensor
    inverse_curvature: Tensor


def _apply_inverse_hessian(gradient: Tensor, history: Iterable[_Update], scale: Tensor) -> Tensor:
    """Apply the two-loop recursion to `gradient`, from `scale` times the identity matrix."""
    result = gradient.ravel().clone()
    factors = []
    for update in reversed(list(history)):
        factors.append(update.inverse_curvature * update.weight_change.dot(result))
        result.addcmul_(update.gradient_change, factors[-1], value=-1)
    result *= scale
    for update in history:
        correction = update.inverse_curvature * update.gradient_change.dot(result)
        result.addcmul_(update.weight_change, factors.pop() - correction)
    return result.view_as(gradient)


def _compute_dot(left: Tensor, right: Tensor) -> Tensor:
    return left.ravel().dot(right.ravel())


def minimise_loss(
    design: DesignMatrix,
    loss_function: Callable[[Tensor], Tensor],
    penalty: float,
    initial_weight: Tensor,
    iteration_count: int,
) -> Tensor:
    """Minimise `loss_function(design @ w) + penalty / (2 n_rows) · ‖w[1:]‖²`.

    Parameters
    ----------
    design : DesignMatrix of shape (n_rows, n_columns)
    loss_function : callable
        A convex, differentiable function of scores of shape (n_rows, n_scores).
    penalty : float
    initial_weight : Tensor of shape (n_columns, n_scores)
    iteration_count : int

    Returns
    -------
    weight : Tensor of shape (n_columns, n_scores)
    """
    decay = penalty / len(design.dense)

    @torch.enable_grad()
    def evaluate_loss(scores: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.detach().requires_grad_()
        loss = loss_function(scores)
        return loss.detach(), torch.autograd.grad(loss, scores)[0]

    def compute_gradient(weight: Tensor, score_gradient: Tensor) -> Tensor:
        gradient = design.multiply_transposed(score_gradient)
        gradient[1:].add_(weight[1:], alpha=decay)
        return gradient

    weight = initial_weight
    scores = design @ weight
    loss, score_gradient = evaluate_loss(scores)
    gradient = compute_gradient(weight, score_gradient)
    scale = (_compute_dot(gradient, gradient) + EPSILON).rsqrt()
    trial_step = torch.ones_like(scale)
    history: deque[_Update] = deque(maxlen=HISTORY_SIZE)
    for _ in range(iteration_count):
        direction = _apply_inverse_hessian(gradient, history, scale).neg_()
        score_direction = design @ direction
        penalty_slope = decay * _compute_dot(weight[1:], direction[1:])
        penalty_curvature = decay * _compute_dot(direction[1:], direction[1:])

        # The secant method finds where the slope along `direction` vanishes.
        slope = _compute_dot(gradient, direction)
        _, trial_gradient = evaluate_loss(scores + trial_step * score_direction)
        slope_change = _compute_dot(trial_gradient - score_gradient, score_direction)
        slope_change = (slope_change + trial_step * penalty_curvature).clamp(min=EPSILON)
        step = trial_step * (-slope / slope_change).clamp(0, MAX_EXTRAPOLATION)

        # A step that raises the objective is rejected, and the next trial step is shorter.
        new_loss, new_score_gradient = evaluate_loss(scores + step * score_direction)
        is_accepted = new_loss + step * (penalty_slope + step * penalty_curvature / 2) <= loss
        trial_step = torch.where(is_accepted, 1, trial_step / 10)
        step = torch.where(is_accepted, step, 0)
        loss = torch.where(is_accepted, new_loss, loss)
        score_gradient = torch.where(is_accepted, new_score_gradient, score_gradient)
        scores = scores + step * score_direction
        weight = weight + direction.mul_(step)

        previous_gradient = gradient
        gradient = compute_gradient(weight, score_gradient)
        change = (gradient - previous_gradient).ravel()
        curvature = _compute_dot(direction, change)
        is_convex = curvature > EPSILON
        history.append(_Update(direction.ravel(), change, torch.where(is_convex, 1 / curvature, 0)))
        scale = torch.where(is_convex, curvature / _compute_dot(change, change), scale)
        if should_stop_training():
            break
    return weight
