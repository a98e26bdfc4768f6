"""Fused Adam through torch's functional API.

Constructing `torch.optim.Adam` imports torch's compiler, which delays the start of training.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from amgcn.kernels.self_checks import make_test_tensor, self_check


class Adam:
    """Equivalent of `torch.optim.Adam` with its default `betas` and `eps`.

    Parameters
    ----------
    parameters : iterable of Tensor
        Tensors to optimise.
    lr : float
        Learning rate. The attribute of this name may be reassigned between steps.
    weight_decay : float
        Coefficient of the L2 penalty, which is added to the gradient (not decoupled).
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        self.parameters = list(parameters)
        self.lr = lr
        self.weight_decay = weight_decay
        # For each parameter: the first moment, the second moment and the step count.
        self.state: dict[Tensor, list[Tensor]] = {}
        self.fallback = (
            None
            if check_functional_adam()
            else torch.optim.Adam(self.parameters, lr, weight_decay=weight_decay)
        )

    def state_dict(self) -> dict:
        """Return the moments and step counts, keyed by parameter index."""
        if self.fallback:
            return self.fallback.state_dict()
        return {
            index: list(self.state[parameter])
            for index, parameter in enumerate(self.parameters)
            if parameter in self.state
        }

    def load_state_dict(self, state_dict: dict) -> None:
        """Restore `state_dict`, moving each tensor to the device of its parameter."""
        if self.fallback:
            self.fallback.load_state_dict(state_dict)
        else:
            for index, tensors in state_dict.items():
                parameter = self.parameters[index]
                self.state[parameter] = [tensor.to(parameter.device) for tensor in tensors]

    def step(self) -> None:
        """Update the parameters that have a gradient, and set their gradients to None."""
        parameters = [parameter for parameter in self.parameters if parameter.grad is not None]
        if self.fallback:
            self.fallback.param_groups[0]["lr"] = self.lr
            self.fallback.step()
        elif parameters:
            _run_fused_step(parameters, self.state, self.lr, self.weight_decay)
        for parameter in parameters:
            parameter.grad = None


@torch.no_grad()
def _run_fused_step(
    parameters: list[Tensor], state: dict[Tensor, list[Tensor]], lr: float, weight_decay: float
) -> None:
    from torch.optim.adam import adam  # here, so that the self-check catches an ImportError

    for parameter in parameters:
        if parameter not in state:
            state[parameter] = [
                torch.zeros_like(parameter),
                torch.zeros_like(parameter),
                parameter.new_zeros(()).float(),
            ]
    adam(
        params=parameters,
        # Autograd gives each gradient its parameter's layout, which the fused kernel relies on.
        grads=[parameter.grad for parameter in parameters],  # type: ignore[misc]
        exp_avgs=[state[parameter][0] for parameter in parameters],
        exp_avg_sqs=[state[parameter][1] for parameter in parameters],
        max_exp_avg_sqs=[],
        state_steps=[state[parameter][2] for parameter in parameters],
        fused=True,
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=lr,
        weight_decay=weight_decay,
        eps=1e-8,
        maximize=False,
    )


@self_check
def check_functional_adam() -> bool:
    """Check that the first step moves each weight by `lr`, against the sign of its gradient."""
    weight = make_test_tensor(40)
    weight.grad = make_test_tensor(40).flip(0)
    expected = weight - 0.1 * (weight.grad + 0.5 * weight).sign()
    _run_fused_step([weight], {}, lr=0.1, weight_decay=0.5)
    return torch.allclose(weight, expected, atol=1e-5)
