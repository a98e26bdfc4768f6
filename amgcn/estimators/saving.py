"""Saving a fitted estimator of any task."""

from pathlib import Path
from typing import Any

from amgcn.runtime.files import require_new_directory, write_atomically


def save_estimator(estimator: Any, directory: Path) -> Path:
    """Write the run of `estimator` to the new or empty `directory`, and return the one written.

    A loaded or unpickled estimator has no training result, so only its model.pt is written.
    """
    require_new_directory(directory)
    if hasattr(estimator, "_result"):
        return estimator._result.save(directory)
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        estimator.model_.save(temporary_directory / "model.pt")
    return directory
