"""The types of ini key. Each holds a default and a description, and validates values."""

import math
from collections.abc import Iterable, Mapping
from configparser import ConfigParser
from dataclasses import dataclass
from typing import Any, override

from amgcn.runtime.errors import InputError, format_suggestion


@dataclass(frozen=True)
class Key:
    """A key that accepts any string, and the base class of the other key types.

    Parameters
    ----------
    default : object
        The value if no ini file or option sets the key.
    description : str
        The key's entry in the settings reference, in Markdown.
    """

    default: Any = None
    description: str = ""

    @property
    def expected(self) -> str:
        """The valid values, as a phrase that completes "KEY must be ..."."""
        return "a string"

    def parse(self, value: Any) -> Any:
        """Convert `value`, a string or a typed value, to the key's type. Raise if it is invalid."""
        return str(value)


class Name(Key):
    """A key that accepts a non-empty string."""

    expected = "a non-empty string"

    @override
    def parse(self, value: Any) -> str:
        if value == "":
            raise ValueError(value)
        return str(value)


class Names(Key):
    """A key that accepts a sequence of strings, written one per line in an ini file."""

    expected = "one name per line"

    @override
    def parse(self, value: Any) -> tuple[str, ...]:
        names = value.splitlines() if isinstance(value, str) else value
        return tuple(name for name in names if name)


class Flag(Key):
    """A Boolean key, in any spelling that `ConfigParser` accepts."""

    expected = "True or False"

    @override
    def parse(self, value: Any) -> bool:
        return ConfigParser.BOOLEAN_STATES[str(value).lower()]


@dataclass(frozen=True)
class Choice(Key):
    """A case-insensitive key that accepts its `default`, unless None, and its `alternatives`."""

    alternatives: tuple[str, ...] = ()

    @property
    def choices(self) -> list[str]:
        """The valid values."""
        return [choice for choice in (self.default, *self.alternatives) if choice is not None]

    @property
    @override
    def expected(self) -> str:
        return "one of " + ", ".join(self.choices)

    @override
    def parse(self, value: Any) -> str:
        if str(value).lower() not in self.choices:
            raise ValueError(value)
        return str(value).lower()


@dataclass(frozen=True)
class Subset(Key):
    """A key that accepts its `default`, or names joined by "+".

    Equal sets parse to equal strings: any other names in sorted order, then `standard_names` in
    their order. Only `default` and `standard_names` are case-insensitive.
    """

    standard_names: tuple[str, ...] = ()

    @property
    @override
    def expected(self) -> str:
        return f"{self.default}, or names joined by +, such as {'+'.join(self.standard_names[:2])}"

    @override
    def parse(self, value: Any) -> str:
        parts = value.split("+") if isinstance(value, str) else value
        names = {str.strip(part) for part in parts}
        if not names or "" in names:
            raise ValueError(value)
        lowercase_names = {name.lower() for name in names}
        if lowercase_names == {self.default}:
            return self.default
        other_names = sorted(name for name in names if name.lower() not in self.standard_names)
        standard_names = [name for name in self.standard_names if name in lowercase_names]
        return "+".join(other_names + standard_names)


@dataclass(frozen=True)
class Whole(Key):
    """An integer key.

    Parameters
    ----------
    default : int, str or None
        The value if no ini file or option sets the key. A string, such as ``"auto"``, is then a
        valid value too.
    description : str
        The key's entry in the settings reference, in Markdown.
    minimum, maximum : int
        The inclusive bounds.
    """

    minimum: int = 1
    maximum: int = 2**32 - 1

    @property
    @override
    def expected(self) -> str:
        prefix = f"{self.default} or " if isinstance(self.default, str) else ""
        return f"{prefix}an integer in the range [{self.minimum}, {self.maximum}]"

    @override
    def parse(self, value: Any) -> int | str:
        if str(value).lower() == self.default:
            return self.default
        number = float(value)
        if not (number.is_integer() and self.minimum <= number <= self.maximum):
            raise ValueError(value)
        return int(number)


@dataclass(frozen=True)
class Number(Key):
    """A key that accepts a finite float from `minimum` to `maximum`.

    A string `default`, such as ``"auto"``, is a valid value too.
    """

    minimum: float = 0
    maximum: float = math.inf
    excluded: float | None = None  # the bound that is exclusive, if any

    @property
    @override
    def expected(self) -> str:
        prefix = f"{self.default} or " if isinstance(self.default, str) else ""
        left = "(" if self.minimum in (self.excluded, -math.inf) else "["
        right = ")" if self.maximum in (self.excluded, math.inf) else "]"
        return f"{prefix}a number in the range {left}{self.minimum:g}, {self.maximum:g}{right}"

    @override
    def parse(self, value: Any) -> float | str:
        if str(value).lower() == self.default:
            return self.default
        number = float(value)
        is_in_range = self.minimum <= number <= self.maximum and number != self.excluded
        if not (math.isfinite(number) and is_in_range):
            raise ValueError(value)
        return number


@dataclass(frozen=True)
class Proportion(Number):
    """A key that accepts a proportion in the range [0, 1)."""

    maximum: float = 1
    excluded: float | None = 1


def parse_values(
    keys: Mapping[str, Key],
    values: Mapping[str, Any],
    origin: str = "",
    extra_suggestions: Iterable[str] = (),
) -> dict[str, Any]:
    """Validate `values` and convert each to the type of its key.

    Parameters
    ----------
    keys : mapping of str to Key
        The valid keys, by name.
    values : mapping of str to object
        Strings or typed values, by key name.
    origin : str
        The source of the values, such as a file name, which prefixes error messages.
    extra_suggestions : iterable of str
        Names besides those of `keys` to suggest for a misspelt key.

    Raises
    ------
    InputError
        If a key is unknown or a value is invalid.
    """
    prefix = f"{origin}: " if origin else ""
    parsed_values = {}
    for name, value in values.items():
        if name not in keys:
            raise InputError(
                f"{prefix}unknown key {name}{format_suggestion(name, [*keys, *extra_suggestions])}",
                parameter=name,
                value=value,
            )
        try:
            parsed_values[name] = keys[name].parse(value)
        except ValueError, KeyError, TypeError, OverflowError:
            raise InputError(
                f"{prefix}{name} must be {keys[name].expected}, got {value!r}",
                parameter=name,
                value=value,
            ) from None
    return parsed_values
