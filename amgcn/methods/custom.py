"""Loading of a user's model class, from `--model FILE.py:CLASS` or an estimator's `model`."""

import importlib.util
import inspect
import sys
import traceback
from functools import cache
from pathlib import Path

from torch import nn

from amgcn.methods.amgcn import PlainAmGcn
from amgcn.methods.base import Method
from amgcn.methods.keywords import POSITIONAL_PARAMETERS
from amgcn.methods.staged import StagedAmGcn
from amgcn.runtime.code_digest import get_source
from amgcn.runtime.errors import InputError, format_option, format_suggestion


def load_class(specification: str) -> type:
    """Execute the file of `specification`, which is FILE.py:CLASS, and return the class.

    This runs arbitrary code: `specification` must come from the user, never from a stored file.
    """
    file_name, _, class_name = specification.rpartition(":")
    path = Path(file_name).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(
            f"{format_option('model', specification)}: {file_name} is not a Python file",
            parameter="model",
            value=specification,
        )
    namespace = _execute_file(path, path.read_bytes())
    classes = {name: value for name, value in namespace.items() if isinstance(value, type)}
    if class_name not in classes:
        raise InputError(
            f"{file_name} has no class {class_name}{format_suggestion(class_name, classes)}",
            parameter="model",
            value=specification,
        )
    return classes[class_name]


@cache
def _execute_file(path: Path, source: bytes) -> dict:
    """Run `source` as a new module, once per version of the file, and return its namespace."""
    module_name = f"_own_model_{_execute_file.cache_info().misses}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script, so that it can import its siblings.
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else str(path)
        raise InputError(f"{location}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    get_source(module)  # Caches the source for the code digest, before the file can change.
    return vars(module)


@cache
def wrap_model_class(model_class: type) -> type[Method]:
    """Return a `Method` for `model_class`: a `Method` itself, or a module that is like `SFGCN`."""
    if issubclass(model_class, Method):
        return model_class
    if model_class is StagedAmGcn.model_class:
        return StagedAmGcn
    try:
        if not issubclass(model_class, nn.Module):
            raise TypeError("it is not a subclass of torch.nn.Module")
        inspect.signature(model_class.__init__).bind("self", *POSITIONAL_PARAMETERS)
    except TypeError as error:
        raise InputError(
            f"{model_class.__name__} must be a module whose constructor takes "
            f"({', '.join(POSITIONAL_PARAMETERS)}), as SFGCN's does, with a default for any other "
            f"parameter: {error}",
            parameter="model",
            value=model_class,
        ) from None
    return type(model_class.__name__, (PlainAmGcn,), {"model_class": model_class})
