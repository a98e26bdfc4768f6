"""Progress reporting. Library code names a stage; the interface chooses how to display it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from amgcn.runtime.deadline import check_deadline

# Wraps the steps of a named stage in a progress bar. None displays nothing.
PROGRESS_DISPLAY: ContextVar[Callable[[str, Sequence], Iterable] | None] = ContextVar(
    "progress_display", default=None
)


def track_progress[Step](stage: str, steps: Iterable[Step]) -> Iterator[Step]:
    """Yield `steps` through `PROGRESS_DISPLAY` with the label `stage`, checking the deadline."""
    display = PROGRESS_DISPLAY.get()
    for step in display(stage, list(steps)) if display else steps:
        check_deadline()
        yield step
