"""Conversion between the keyword parameters of a model's constructor and ini keys."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from amgcn.settings.kinds import Choice, Flag, Key, Number, Whole

POSITIONAL_PARAMETERS = "nfeat", "nclass", "nhid1", "nhid2", "n", "dropout"
# The documented keys of SFGCN's keywords. `attention` stands for `shared_attention`.
SFGCN_KEYS = {
    "last_relu": Flag(False, "apply ReLU after the second layer"),
    "attention": Choice(
        "shared", "whether the channels share the attention's W and b", ("per-channel",)
    ),
    "init": Choice("uniform", "weight initialisation; `kaiming` has zero bias", ("kaiming",)),
}


def get_keyword_defaults(model_class: type) -> dict[str, Any]:
    """Return the default of each optional parameter of the constructor of `model_class`.

    A constructor that takes `**kwargs` also accepts the keywords of its base class.
    """
    defaults: dict[str, Any] = {}
    for base in model_class.__mro__[: model_class.__mro__.index(nn.Module)]:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            defaults = {
                parameter.name: parameter.default
                for parameter in parameters
                if parameter.default is not parameter.empty
                and parameter.name not in POSITIONAL_PARAMETERS
            } | defaults
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
    return defaults


def build_keys(model_class: type) -> dict[str, Key]:
    """Return a key for each keyword of `model_class` with a number, bool or str as its default."""
    keys = {}
    for name, default in get_keyword_defaults(model_class).items():
        if name == "shared_attention":
            name = "attention"
            default = "shared" if default is True else default
        key = SFGCN_KEYS.get(name)
        if key is None or key.default != default:
            key = _infer_key(default)
        if key and name != "graphs":  # The data determines the number of graphs.
            keys[name.lower()] = key
    return keys


def build_arguments(model_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for `model_class` from `values`, which are by ini key."""
    values = {**values, "shared_attention": values.get("attention") in ("shared", True)}
    keywords = get_keyword_defaults(model_class)
    return {name: values[name.lower()] for name in keywords if name.lower() in values}


def _infer_key(default: Any) -> Key | None:
    """Return a key that accepts any value of the type of `default`, if that type is supported."""
    keys_by_type = {
        bool: Flag(default),
        int: Whole(default, minimum=-(2**32)),
        float: Number(default, minimum=-float("inf")),
        str: Key(default),
    }
    return keys_by_type.get(type(default))
