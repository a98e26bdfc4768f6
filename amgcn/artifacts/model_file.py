"""Reading and writing model.pt.

The file holds only tensors and built-in values, so it loads with `weights_only=True`. Its keys are
string literals in `TrainedModel.save` and in each `to_dict`, so renaming a class or field cannot
change them. A change needs a new `MODEL_FORMAT` and a migration in migrations.py.
"""

import pickle
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from amgcn.artifacts.migrations import MODEL_FORMAT
from amgcn.runtime.errors import InputError
from amgcn.runtime.memory import open_zip

FILE_KIND = "amgcn model"
INVALID_FILE_MESSAGE = "{path} is damaged, or is not a model saved by AM-GCN"
# What zipfile and torch's restricted unpickler raise on a corrupt file.
CORRUPT_FILE_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    AttributeError,
)


def write_model_file(path: Path, contents: dict[str, Any]) -> None:
    """Write `contents` to `path`, together with the file's kind and format."""
    with path.open("wb") as file:
        try:
            torch.save({"kind": FILE_KIND, "format": MODEL_FORMAT, **contents}, file)
        except RuntimeError as error:  # torch's clean-up raises this on top of the failed write
            raise error.__context__ or error from None


def read_model_file(path: Path) -> dict[str, Any]:
    """Return the contents of the model file at `path`, before any migration.

    Raise `InputError` if the file is corrupt, is not a model, or has an unsupported format.
    """
    try:
        with open_zip(path, in_memory=True) as archive:
            if archive.testzip():  # torch does not verify the checksums
                raise zipfile.BadZipFile("CRC mismatch")
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except InputError:  # a ValueError, which already names its cause
        raise
    except CORRUPT_FILE_ERRORS as error:
        raise InputError(INVALID_FILE_MESSAGE.format(path=path)) from error
    if not isinstance(stored, dict) or stored.get("kind") != FILE_KIND:
        raise InputError(INVALID_FILE_MESSAGE.format(path=path))
    if stored.get("format") not in range(1, MODEL_FORMAT + 1):
        raise InputError(
            f"{path} has format {stored.get('format')}, "
            f"but this release reads formats 1 to {MODEL_FORMAT}"
        )
    return stored
