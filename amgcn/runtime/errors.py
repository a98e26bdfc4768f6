"""The exception for invalid user input, and helpers that format its messages."""

import difflib
import importlib
import re
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import islice
from types import ModuleType

from amgcn.runtime.terminal import escape_controls

# True while the command line runs. Read it only where whole sentences differ between the
# interfaces; to name an option, call `format_option`.
IS_COMMAND_LINE = ContextVar("is_command_line", default=False)
SETTINGS_WITH_FLAGS = {"clusters", "positive", "seed", "select"}
# The options that `format_option` cannot derive: (parameter, value) → (command line, Python).
IRREGULAR_OPTIONS = {
    ("task", "classification"): ("--task classification", "AMGCNClassifier"),
    ("task", "regression"): ("--task regression", "AMGCNRegressor"),
    ("task", "clustering"): ("--task clustering", "AMGCNClusterer"),
    ("task", "link-prediction"): ("--task link-prediction", "AMGCNLinkPredictor"),
    ("task", "multi-label"): ("--task multi-label", "a multi-label y (a 0/1 matrix or lists)"),
    ("same_graph", "False"): ("--new-graph", "same_graph=False"),
}


class InputError(ValueError):
    """Raised for an invalid file, setting or argument. The message names it and the cause.

    Parameters
    ----------
    *args : object
        The message, as for `ValueError`.
    parameter : str, optional
        Python name of the invalid parameter or ini key, if there is one.
    value : object, optional
        The value that `parameter` received.
    """

    def __init__(self, *args: object, parameter: str | None = None, value: object = None) -> None:
        super().__init__(*args)
        self.parameter = parameter
        self.value = value

    def __str__(self) -> str:
        return escape_controls(super().__str__())


class MissingExtraError(InputError):
    """Raised when an optional dependency is not installed."""


def format_option(
    parameter: str, value: object = ..., *, is_setting: bool = False, python: str | None = None
) -> str:
    """Return an option as the user of the running interface writes it, for an error or log message.

    Call it when the message is built: at import time, no command line is running.

    Parameters
    ----------
    parameter : str
        Python name of the option.
    value : object, optional
        Omit it to name the option alone.
    is_setting : bool, default=False
        Whether the option is a [Model_Setup] key.
    python : str, optional
        Text to return outside the command line, for a flag that has no equivalent there.

    Examples
    --------
    ::

        Arguments                       Command line        Python
        "device", "cpu"                 --device cpu        device='cpu'
        "directed", True                --directed          directed=True
        "unlabelled", -1                --unlabelled=-1     unlabelled=-1
        "task", "regression"            --task regression   AMGCNRegressor
        "k", 3, is_setting=True         --set k=3           settings={"k": 3}
        "out", python="directory"       --out               directory
    """
    irregular = IRREGULAR_OPTIONS.get((parameter, str(value)))
    if IS_COMMAND_LINE.get():
        return irregular[0] if irregular else _format_flag(parameter, value, is_setting)
    return python or (irregular[1] if irregular else _format_keyword(parameter, value, is_setting))


def _format_flag(parameter: str, value: object, is_setting: bool) -> str:
    if is_setting and parameter not in SETTINGS_WITH_FLAGS:
        return f"--set {parameter}" if value is ... else f"--set {parameter}={value}"
    flag = "--" + parameter.replace("_", "-")
    if value is ... or value is True:
        return flag
    separator = "=" if parameter == "unlabelled" else " "  # its value may be empty or negative
    return f"{flag}{separator}{value}"


def _format_keyword(parameter: str, value: object, is_setting: bool) -> str:
    if value is ...:
        return f'settings["{parameter}"]' if is_setting else parameter
    # Values read from files are text: a number loses its quotes, and "" stands for None.
    is_number = re.fullmatch(r"-?\d+(\.\d+)?", str(value))
    literal = str(value) if is_number else repr(None if value == "" else value)
    return f'settings={{"{parameter}": {literal}}}' if is_setting else f"{parameter}={literal}"


def format_examples(items: Iterable[object], max_count: int = 5) -> str:
    """Return the first `max_count` of `items`, each quoted and truncated to 40 characters."""
    examples = [repr(str(item)[:40]) for item in islice(items, max_count + 1)]
    return ", ".join(examples[:max_count]) + (", ..." if len(examples) > max_count else "")


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" clause with the closest match for `word` in `candidates`, or ''."""
    matches = difflib.get_close_matches(word, list(candidates), n=1)
    return f" (did you mean {matches[0]}?)" if matches else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional `module`, or raise `MissingExtraError` naming the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{module} is not installed: run pip install ".[{extra}]" in the AM-GCN checkout'
        ) from error
