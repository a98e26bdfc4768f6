"""Run-time checks of private torch APIs. A kernel is used only if its check passes."""

from collections.abc import Callable
from functools import cache, wraps

import torch
from torch import Tensor

SELF_CHECKS: dict[str, Callable[[], bool]] = {}


def self_check(check: Callable[[], bool]) -> Callable[[], bool]:
    """Decorate `check` to run once, on first use, and register it in `SELF_CHECKS`.

    A check that raises returns False, so that callers fall back to torch's public API.
    """

    @cache
    @wraps(check)
    def run_check() -> bool:
        try:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                return bool(check())
        except AttributeError, ImportError, RuntimeError, TypeError, ValueError:
            return False

    SELF_CHECKS[check.__name__] = run_check
    return run_check


def make_test_tensor(*shape: int) -> Tensor:
    """Return a fixed float32 CPU tensor of `shape`, without advancing the global generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
