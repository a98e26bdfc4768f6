"""Detection of the code that the user has written or edited.

The rest of the package never counts as user code, so an upgrade does not change a model's digest.
"""

from importlib import import_module
from types import ModuleType

from amgcn.runtime.code_digest import digest_source, get_source

# `digest_source` of the editable files as shipped. staged.py reproduces exactly these versions.
SHIPPED_DIGESTS = {
    "amgcn.layers": "3a35508c0cd4",
    "amgcn.models": "70b55fa231df",
    "amgcn.utils": "e5d9d70bc9a0",
}


def list_edited_files() -> list[str]:
    """Return the names of those of layers.py, models.py and utils.py that are edited."""
    return [
        f"{name.removeprefix('amgcn.')}.py"
        for name in SHIPPED_DIGESTS
        if is_user_code(import_module(name))
    ]


def is_user_code(module: ModuleType) -> bool:
    """Return whether `module` is outside the package, or is an editable file with edits."""
    if module.__name__ in SHIPPED_DIGESTS:
        return digest_source(get_source(module)) != SHIPPED_DIGESTS[module.__name__]
    return not module.__name__.startswith("amgcn.")
