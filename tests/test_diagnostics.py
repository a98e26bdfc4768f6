"""Logged messages, and the wording of options in each interface."""

import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from amgcn.runtime.cache import get_cached_matrix
from amgcn.runtime.diagnostics import collect_messages, defer_messages, warn_messages
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError, format_option
from amgcn.settings.kinds import Whole, parse_values

logger = logging.getLogger("amgcn.test")


def test_distinct_messages_of_this_thread_are_collected_in_order(messages):
    logger.info("b")
    with collect_messages() as inner_messages, ThreadPoolExecutor(1) as executor:
        executor.submit(logger.info, "other thread").result()
        logger.info("a")
        logger.info("b")
    with collect_messages(propagate=False):
        logger.info("not propagated")
    with defer_messages() as deferred:
        logger.info("d")
        deferred.insert(0, "c")
    assert inner_messages == ["a", "b"]
    assert messages == ["b", "a", "c", "d"]


@pytest.mark.parametrize(("level", "expected"), [(logging.WARNING, []), (logging.INFO, ["a"])])
def test_root_handlers_follow_the_root_level(level, expected, monkeypatch, caplog):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    caplog.set_level(level)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    logger.info("a")
    assert [record.getMessage() for record in records] == expected


def test_warning_is_attributed_to_the_caller():
    with pytest.warns(UserWarning, match="message") as warning_records:
        warn_messages()(logger.info)("message")
    assert warning_records[0].filename == __file__


def test_cache_entry_replays_its_messages():
    def compute_matrix():
        logger.info("computed")
        return np.zeros((1, 1))

    get_cached_matrix("messages", compute_matrix)
    with collect_messages() as messages:
        get_cached_matrix("messages", pytest.fail)
    assert messages == ["computed"]


@pytest.mark.parametrize(
    ("parameter", "value", "is_setting", "command_line", "python"),
    [
        ("device", "cpu", False, "--device cpu", "device='cpu'"),
        ("same_graph", True, False, "--same-graph", "same_graph=True"),
        ("same_graph", False, False, "--new-graph", "same_graph=False"),
        ("unlabelled", "-1", False, "--unlabelled=-1", "unlabelled=-1"),
        ("unlabelled", "", False, "--unlabelled=", "unlabelled=None"),
        ("task", "regression", False, "--task regression", "AMGCNRegressor"),
        ("k", 3, True, "--set k=3", 'settings={"k": 3}'),
        ("seed", 3, True, "--seed 3", 'settings={"seed": 3}'),
    ],
)
def test_format_option(parameter, value, is_setting, command_line, python):
    assert format_option(parameter, value, is_setting=is_setting) == python
    with IS_COMMAND_LINE.set(True):
        assert format_option(parameter, value, is_setting=is_setting) == command_line


def test_pickled_error_keeps_its_parameter_and_value():
    with pytest.raises(InputError) as error_info:
        parse_values({"k": Whole(5)}, {"k": "many"})
    error = pickle.loads(pickle.dumps(error_info.value))
    assert str(error) == str(error_info.value)
    assert (error.parameter, error.value) == ("k", "many")
