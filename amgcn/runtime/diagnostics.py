"""Collection of the messages that modules log with `logging.getLogger(__name__).info(...)`.

The command line prints them and the estimators issue them as warnings. They reach the root
logger's handlers only if the application has set its level to INFO or lower.
"""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from amgcn.runtime.terminal import escape_controls

logger = logging.getLogger("amgcn")


class _Collector(NamedTuple):
    messages: list[str]
    callback: Callable[[str], object] | None
    propagate: bool


_COLLECTORS = ContextVar[tuple[_Collector, ...]]("collectors", default=())  # innermost first


class _CollectingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        for messages, callback, propagate in _COLLECTORS.get():
            if message not in messages:
                messages.append(message)
                if callback:
                    callback(message)
            if not propagate:
                return
        if logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)


logger.addHandler(_CollectingHandler())
logger.setLevel(logging.INFO)
logger.propagate = False  # propagation would ignore the root logger's level


@contextmanager
def collect_messages(
    callback: Callable[[str], object] | None = None, *, propagate: bool = True
) -> Iterator[list[str]]:
    """Yield a list that receives the distinct messages logged by the current thread, in order.

    Parameters
    ----------
    callback : callable, optional
        Called with each distinct message when it is logged.
    propagate : bool, default=True
        Whether the enclosing blocks receive the messages too.
    """
    collector = _Collector([], callback, propagate)
    with _COLLECTORS.set((collector, *_COLLECTORS.get())):
        yield collector.messages


def get_messages() -> list[str]:
    """Return a copy of the messages of the innermost `collect_messages` block, if there is one."""
    collectors = _COLLECTORS.get()
    return list(collectors[0].messages) if collectors else []


def log_messages(messages: Iterable[str]) -> None:
    """Log `messages` that were collected earlier, or in another process."""
    for message in messages:
        logger.info(message)


@contextmanager
def defer_messages() -> Iterator[list[str]]:
    """Yield the block's messages as an editable list, and log it unless the block raises."""
    with collect_messages(propagate=False) as messages:
        yield messages
    log_messages(messages)


@contextmanager
def warn_messages() -> Iterator[None]:
    """Decorate a public function, whose messages become warnings at its caller when it returns."""
    with collect_messages() as messages:
        yield
    for message in messages:
        warnings.warn(escape_controls(message), stacklevel=4)
