"""Loading LightGBM in a process that also runs torch. macOS is simulated with mocks."""

import ctypes
from unittest import mock

import pytest
import torch

from amgcn.runtime import lightgbm_loader
from amgcn.runtime.errors import InputError


def get_thread_limit(library):
    limit = ctypes.c_int()
    library.LGBM_GetMaxThreads(ctypes.byref(limit))
    return limit.value


@pytest.mark.parametrize(("is_macos", "thread_count", "limit"), [(True, 1, 1), (False, 8, -1)])
def test_lightgbm_has_one_thread_only_on_macos(is_macos, thread_count, limit, monkeypatch):
    monkeypatch.setattr(lightgbm_loader, "_is_macos", lambda: is_macos)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    library = lightgbm_loader.import_lightgbm().basic._LIB
    try:
        assert lightgbm_loader.get_lightgbm_thread_count() == thread_count
        assert get_thread_limit(library) == limit
    finally:
        library.LGBM_SetMaxThreads(-1)


@pytest.mark.parametrize(
    ("message", "error_type", "expected"),
    [
        ("Library not loaded: @rpath/libomp.dylib", InputError, "brew install libomp"),
        ("incompatible architecture", OSError, "architecture"),
    ],
)
def test_only_missing_openmp_runtime_reports_the_install_command(
    message, error_type, expected, monkeypatch
):
    monkeypatch.setattr(lightgbm_loader, "_is_macos", lambda: True)
    failing_importer = mock.Mock(**{"import_module.side_effect": OSError(message)})
    monkeypatch.setattr(lightgbm_loader, "importlib", failing_importer)
    with pytest.raises(error_type, match=expected):
        lightgbm_loader.import_lightgbm()
