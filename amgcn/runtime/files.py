"""Atomic writes, directory locks, and the locations of the configuration and the cache."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from amgcn.runtime.errors import InputError, format_option

PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
# A wheel has config/ inside the package; a checkout has it beside the package.
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "config"
    if (PACKAGE_DIRECTORY / "config").is_dir()
    else PACKAGE_DIRECTORY.parent / "config"
)
DRAFT_NAME = re.compile(r"(\.draft-[0-9a-f]{12})(\.[^.]*|-lock)?")
DIRECTORY_LOCK = ".lock"


def get_cache_directory() -> Path:
    """Return `$AMGCN_CACHE` or the user's cache directory. Its contents can be deleted safely."""
    return Path(os.environ.get("AMGCN_CACHE") or platformdirs.user_cache_dir("amgcn"))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, the draft, which is renamed to `path` if the block succeeds.

    The caller creates a file or a directory there. A lock file shows `remove_stale_drafts` that
    the draft's writer is still running.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_drafts(path.parent)
    stem = f".draft-{uuid.uuid4().hex[:12]}"
    draft = path.with_name(f"{stem}{path.suffix}")
    try:
        with _hold_lock(path.with_name(f"{stem}-lock"), blocking=True):
            try:
                yield draft
                if draft.is_dir() and path.is_dir():
                    path.rmdir()  # fails unless empty, so the user's files are never replaced
                os.replace(draft, path)
            finally:
                _remove_path(draft)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def remove_stale_drafts(directory: Path) -> None:
    """Remove the drafts in `directory` whose writers were killed."""
    for path in list(directory.glob(".draft-*")):
        if match := DRAFT_NAME.fullmatch(path.name):
            lock_path = directory / f"{match[1]}-lock"
            # OSError: its writer holds the lock, or it belongs to another user.
            with suppress(OSError), _hold_lock(lock_path, blocking=False):
                if path != lock_path:
                    _remove_path(path)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Raise `InputError` if another process holds the lock."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(_hold_lock(directory / DIRECTORY_LOCK, blocking=False))
            except TimeoutError:
                raise InputError(
                    f"{directory} is in use by another process; wait for it to finish, or choose "
                    f"another {format_option('out', python='directory')}",
                    parameter="out",
                    value=directory,
                ) from None
            yield
    finally:
        if is_new:
            with suppress(OSError):  # raised unless it is empty
                directory.rmdir()


@contextmanager
def _hold_lock(path: Path, blocking: bool) -> Iterator[None]:
    """Lock the file `path`, and remove it afterwards. A killed process releases the lock.

    If it is already locked and `blocking` is False, raise `TimeoutError`.
    """
    from filelock import FileLock

    with FileLock(path, blocking=blocking):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, the release removes it
                path.unlink()


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with write_atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def read_json(path: Path, max_version: int) -> dict[str, Any]:
    """Return the JSON document at `path`, whose `format` must be from 1 to `max_version`."""
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
        version = document["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by AM-GCN") from error
    if version not in range(1, max_version + 1):
        raise InputError(f"{path} has format {version}, but this release reads up to {max_version}")
    return document


def require_new_directory(path: Path, ignored_names: Collection[str] = ()) -> None:
    """Check, before any work starts, that the output directory `path` can be written.

    Parameters
    ----------
    path : Path
        Must be absent or an empty directory.
    ignored_names : collection of str, default=()
        Names of files that an existing directory may contain.

    Raises
    ------
    InputError
        If `path` is not empty, is the working directory, or cannot be created.
    """
    remove_stale_drafts(path)
    remove_stale_drafts(path.resolve().parent)
    option = format_option("out", python="directory")
    if path.exists() and (not path.is_dir() or set(os.listdir(path)) - set(ignored_names)):
        raise InputError(
            f"{path} already exists; choose another {option}, or remove it first",
            parameter="out",
            value=path,
        )
    if path.resolve() == Path.cwd():
        raise InputError(
            f"{option} must not be the current working directory, got {path}",
            parameter="out",
            value=path,
        )
    parent = next(ancestor for ancestor in path.resolve().parents if ancestor.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(
            f"cannot create {path}: {parent} is not a writable directory",
            parameter="out",
            value=path,
        )
