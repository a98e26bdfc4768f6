"""Model and file names that distinguish an edited model's results from the shipped model's."""

from collections.abc import Iterable
from importlib import import_module

from amgcn.methods import METHODS
from amgcn.methods.registry import digest_user_code
from amgcn.methods.user_code import list_edited_files
from amgcn.runtime.code_digest import digest_modules

SHORT_DIGEST_LENGTH = 6


def digest_edits(model: str, task: str | None = None) -> str | None:
    """Return the digest of the edited files that the built-in `model` runs for `task`, or None.

    A user's class gives None, and is never imported here: its name already distinguishes it.
    """
    return digest_user_code(model, task) if model in METHODS and list_edited_files() else None


def format_model_name(name: str, edits: str | None) -> str:
    """Return `name`, followed by a prefix of the digest `edits` if there is one."""
    return f"{name} (edited {edits[:SHORT_DIGEST_LENGTH]})" if edits else name


def get_file_suffix(models: Iterable[str], task: str | None = None) -> str:
    """Return "-edited-DIGEST" for the stem of a results file if any of `models` is edited."""
    if not any(digest_edits(model, task) for model in set(models)):
        return ""
    modules = (import_module(f"amgcn.{name.removesuffix('.py')}") for name in list_edited_files())
    return f"-edited-{digest_modules(modules)[:SHORT_DIGEST_LENGTH]}"
