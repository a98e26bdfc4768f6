"""The deadlines through which a member of `auto` keeps to `time_limit`.

Optimisers poll `should_stop_training`, and keep their best result so far. Computations that have
no partial result call `check_deadline` between blocks, which abandons the member.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TRAINING_FRACTION = 0.7  # of the remaining time; the rest is for scoring, and for later members

# Values of `time.perf_counter`.
_TRAINING_DEADLINE = ContextVar("training_deadline", default=math.inf)
_DEADLINE = ContextVar("deadline", default=math.inf)


@contextmanager
def enforce_deadline(deadline: float, is_required: bool) -> Iterator[None]:
    """Limit the fit of one member.

    Parameters
    ----------
    deadline : float
        The value of `time.perf_counter` by which the member must have scored all nodes.
    is_required : bool
        Whether the member must return a result, even after `deadline`.
    """
    now = time.perf_counter()
    with (
        _TRAINING_DEADLINE.set(now + TRAINING_FRACTION * (deadline - now)),
        _DEADLINE.set(math.inf if is_required else deadline),
    ):
        check_deadline()
        yield


def should_stop_training() -> bool:
    """Return whether the current member has used its time for training."""
    return time.perf_counter() > _TRAINING_DEADLINE.get()


def check_deadline() -> None:
    """Raise `TimeoutError` if the current member's deadline has passed."""
    if time.perf_counter() > _DEADLINE.get():
        raise TimeoutError("time_limit is reached")
