"""Checkpoint files, from which the same command resumes an interrupted run."""

import logging
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from amgcn.runtime import distributed
from amgcn.runtime.directories import create_private_file, make_private_directory
from amgcn.runtime.files import write_atomically

logger = logging.getLogger(__name__)

FORMAT = 2
MIN_INTERVAL_SECONDS = 5  # minimum interval between two saves
MAX_TIME_FRACTION = 0.05  # maximum fraction of the run time that saving takes


class Checkpoint:
    """A file that holds a run's training state, and is rewritten periodically.

    Parameters
    ----------
    path : Path
        The file.
    get_identity : callable
        Returns a digest of everything that determines the run. A file with another digest is
        ignored. It is called only when a file is read or written.
    """

    def __init__(self, path: Path, get_identity: Callable[[], str]) -> None:
        self.path = path
        self.get_identity = get_identity
        self.next_save_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def _read_state(self) -> dict[str, Any] | None:
        """Return the stored state, or None if it is absent, damaged or from another run."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                if archive.testzip():  # torch writes a CRC-32 for each tensor, but verifies none
                    return None
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            stored_identity = state["format"], state["identity"]
        except Exception:  # zipfile and the unpickler raise a dozen types on a damaged file
            return None
        return state if stored_identity == (FORMAT, self.get_identity()) else None

    def load(self) -> dict[str, Any] | None:
        """Return the stored state, or None unless every rank can resume from it."""
        state = self._read_state()
        if distributed.all_agree(state is not None) and state:
            logger.info(f"resuming from epoch {len(state['history'])} of checkpoint {self.path}")
            return state
        if self.path.exists():
            logger.info(f"{self.path} is damaged or from another run; training starts at epoch 0")
        return None

    def save_if_due(self, get_state: Callable[[], dict[str, Any]], is_finished: bool) -> None:
        """Save the state on rank 0, if the interval since the previous save has elapsed.

        Parameters
        ----------
        get_state : callable
            Returns the state, with the records of its epochs under "history".
        is_finished : bool
            Whether training has finished. An existing file is then updated at once.
        """
        start = time.monotonic()
        is_due = start >= self.next_save_time or (is_finished and self.path.exists())
        if distributed.get_rank() or not is_due:
            return
        try:
            make_private_directory(self.path.parent)
            with (
                write_atomically(self.path) as temporary_path,
                create_private_file(temporary_path).open("wb") as file,
            ):
                torch.save(get_state() | {"format": FORMAT, "identity": self.get_identity()}, file)
        except (OSError, RuntimeError) as error:  # a full disk must not end the training
            logger.info(f"the checkpoint could not be saved: {error}")
        self.next_save_time = start + max(
            MIN_INTERVAL_SECONDS, (time.monotonic() - start) / MAX_TIME_FRACTION
        )
