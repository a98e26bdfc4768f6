"""Owner-only directories and files for data derived from the user's input."""

import atexit
import errno
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from amgcn.runtime.files import get_cache_directory

PRIVATE_DIRECTORY_MODE = 0o700
PRIVATE_FILE_MODE = 0o600


def make_private_directory(directory: Path) -> None:
    """Create `directory`, or revoke other users' access to it and to all that it contains.

    Raises OSError if it cannot be created or belongs to another user.
    """
    directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    if os.name != "posix":  # Windows has access control lists, which `mkdir` sets for this mode
        return
    status = directory.stat()
    if not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "the directory belongs to another user", str(directory))
    for path in [directory, *directory.rglob("*")]:
        with suppress(OSError):  # removed meanwhile, or on a file system without modes
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & stat.S_IRWXU)


def create_private_file(path: Path) -> Path:
    """Create the empty file `path`, which only its owner can read, and return it."""
    path.touch(PRIVATE_FILE_MODE, exist_ok=False)
    return path


def ensure_writable(directory: Path) -> bool:
    """Create `directory` if necessary, and return whether a file can be created in it."""
    try:
        directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def get_download_directory(name: str) -> Path:
    """Return the cache's subdirectory `name`, or a temporary directory if that is unwritable."""
    directory = get_cache_directory() / name
    return directory if ensure_writable(directory) else _get_temporary_directory(name)


@cache
def _get_temporary_directory(name: str) -> Path:
    """Return this process's private directory for `name`, which is removed at exit."""
    directory = tempfile.mkdtemp(prefix=f"amgcn-{name}-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
