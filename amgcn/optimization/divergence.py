"""The error for a training run that reached NaN or infinity."""

from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.keys import Settings


class DivergenceError(InputError):
    """The loss or the output became NaN or infinite."""


def build_divergence_error(settings: Settings, epoch: int, is_loss_finite: bool) -> DivergenceError:
    """Return the error for a NaN or infinity at `epoch`, which names its probable cause."""
    summary = f"training reached NaN or infinity at epoch {epoch}"
    # A non-finite loss in epoch 0 precedes the first step, so `lr` cannot be its cause.
    if (epoch or is_loss_finite) and "lr" in settings.values:
        lr = settings.lr
        return DivergenceError(
            f"{summary}: lr = {lr:g} is probably too high", parameter="lr", value=lr
        )
    return DivergenceError(
        f"{summary}: the features may be too large "
        f"(use {format_option('features', 'auto', is_setting=True)}), or beta or theta too high"
    )
