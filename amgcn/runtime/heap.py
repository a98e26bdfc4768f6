"""Returning the freed memory of the C heap to the operating system."""

import ctypes
import gc
import sys


def trim_heap() -> None:
    """Release the free pages of glibc's heap, which large arrays, being mapped, cannot reuse."""
    gc.collect()  # reference cycles may hold arrays
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
