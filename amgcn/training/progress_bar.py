"""The progress bar of a training run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from amgcn.methods.base import ProgressCallback
from amgcn.runtime.terminal import escape_controls


@contextmanager
def show_progress_bar(
    title: str, epoch_count: int | None, leave: bool = False
) -> Iterator[ProgressCallback]:
    """Show a progress bar on stderr, and yield the callback that updates it.

    Parameters
    ----------
    title : str
    epoch_count : int or None
        The maximum number of epochs, or None for a model that reports stages instead.
    leave : bool, default=False
        Whether the bar stays on the screen afterwards.
    """
    from tqdm import tqdm

    unit = "epoch" if epoch_count else "stage"
    with tqdm(total=epoch_count, desc=escape_controls(title), unit=unit, leave=leave) as bar:

        def update_bar(event: dict[str, Any]) -> None:
            if "stage" in event:
                bar.total = event["of"]
                bar.n = event["done"]
                bar.set_postfix_str(escape_controls(event["stage"]))
            else:
                bar.set_postfix(loss=f"{event['loss']:.4f}", refresh=False)
                bar.update()

        yield update_bar
