"""Lookup of the `Method` class for a model name, a FILE.py:CLASS specification or a class."""

from importlib import import_module
from typing import Any, cast

from amgcn.methods import CLUSTERING_METHODS, LINK_METHODS, METHODS
from amgcn.methods.base import Method
from amgcn.methods.user_code import is_user_code
from amgcn.runtime.code_digest import collect_modules, digest_modules
from amgcn.runtime.errors import InputError, format_option, format_suggestion
from amgcn.settings.keys import get_model_name
from amgcn.settings.source import LINK_TASK


def is_custom_model(model: Any) -> bool:
    """Return whether `model` is a user's class or a FILE.py:CLASS specification."""
    return isinstance(model, type) or ":" in str(model)


def get_method_class(model: Any, task: str | None = None) -> type[Method]:
    """Return the class that implements `model`: a built-in name, FILE.py:CLASS or a class.

    With a `task`, it is the class for that task, and `InputError` is raised if there is none.
    """
    task_paths = {"clustering": CLUSTERING_METHODS, LINK_TASK: LINK_METHODS}.get(task or "", {})
    paths = LINK_METHODS | CLUSTERING_METHODS | METHODS | task_paths
    if is_custom_model(model):
        from amgcn.methods.custom import load_class, wrap_model_class

        method_class = wrap_model_class(model if isinstance(model, type) else load_class(model))
    elif model in paths:
        module_name, _, class_name = paths[model].rpartition(".")
        method_class = getattr(import_module(f"amgcn.methods.{module_name}"), class_name)
    else:
        raise InputError(
            f"model must be FILE.py:CLASS or one of {', '.join(METHODS | paths)}, "
            f"got {model!r}{format_suggestion(str(model), paths)}",
            parameter="model",
            value=model,
        )
    method_class = method_class.select_implementation()
    if task == LINK_TASK:
        return _to_link_class(method_class, model)
    if task:
        _require_node_model(method_class, model)
    if task is None or method_class.is_clustering == (task == "clustering"):
        return method_class
    if task == "clustering" and hasattr(method_class, "model_class"):
        from amgcn.methods.clustering.amgcn import build_clustering_class

        return build_clustering_class(cast(Any, method_class))
    if task == "clustering":
        names = ", ".join(["amgcn", *CLUSTERING_METHODS])
        rule = f"clustering requires one of {names}, or a class like SFGCN"
    else:
        rule = f"a clustering model requires {format_option('task', 'clustering')}"
    raise InputError(f"{rule}; got model {get_model_name(model)}", parameter="model", value=model)


def _predicts_links(method_class: type[Method]) -> bool:
    return hasattr(method_class, "compute_member_scores")


def _require_node_model(method_class: type[Method], model: Any) -> None:
    if _predicts_links(method_class):
        raise InputError(
            f"{get_model_name(model)} requires {format_option('task', LINK_TASK)}",
            parameter="model",
            value=model,
        )


def _to_link_class(method_class: type[Method], model: Any) -> type[Method]:
    """Return `method_class` if it predicts links, or else the link predictor built on it."""
    if _predicts_links(method_class):
        return method_class
    if hasattr(method_class, "model_class"):
        from amgcn.methods.links.amgcn import build_link_class

        return build_link_class(cast(Any, method_class))
    raise InputError(
        f"link prediction requires one of amgcn, {', '.join(LINK_METHODS)}, or a class like SFGCN; "
        f"got model {get_model_name(model)}",
        parameter="model",
        value=model,
    )


def get_task_class(model: Any, task: str | None) -> type[Method]:
    """Return the class that declares the keys and the user's code of `model` for `task`.

    Only link prediction has classes with other keys than those of the model's name alone.
    """
    if task == LINK_TASK:
        return get_method_class(model, task)
    method_class = get_method_class(model)
    _require_node_model(method_class, model)
    return method_class


def digest_user_code(model: Any, task: str | None = None) -> str | None:
    """Return the digest of the user's code that `model` runs for `task`, or None without any."""
    modules = collect_modules(get_task_class(model, task).list_modules())
    user_modules = [module for module in modules if is_user_code(module)]
    return digest_modules(user_modules) if user_modules else None
