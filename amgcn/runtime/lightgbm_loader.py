"""Import of LightGBM into a process that also runs torch.

On macOS, torch's wheel bundles an OpenMP runtime and LightGBM's loads Homebrew's. With both in
one process, LightGBM's worker threads crash, so it is limited to one thread there. This is tested
with mocks, and has not been run on macOS.
"""

import importlib
import sys
from types import ModuleType

import torch  # before LightGBM, so that torch's threads are bound to torch's own runtime

from amgcn.runtime.errors import InputError


def get_lightgbm_thread_count() -> int:
    """Return the value for LightGBM's `num_threads`: 1 on macOS, and otherwise torch's count."""
    return 1 if _is_macos() else torch.get_num_threads()


def import_lightgbm() -> ModuleType:
    """Return the `lightgbm` module. Raise `InputError` if its OpenMP runtime is missing."""
    try:
        lightgbm = importlib.import_module("lightgbm")
    except OSError as error:  # from ctypes, with the name of the missing library
        if "libomp" not in str(error) and "libgomp" not in str(error):
            raise
        command = "brew install libomp" if _is_macos() else "apt install libgomp1"
        raise InputError(
            f"LightGBM cannot load its OpenMP runtime; install it, for example with `{command}`"
        ) from error
    if _is_macos():
        # Loading a model takes no `num_threads`; only this process-wide limit applies to it.
        lightgbm.basic._LIB.LGBM_SetMaxThreads(1)
    return lightgbm


def _is_macos() -> bool:
    return sys.platform == "darwin"
