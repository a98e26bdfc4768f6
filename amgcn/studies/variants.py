"""`Variant`, a model with some keys changed, and the names and titles of a comparison's rows."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from amgcn.runtime.errors import InputError, format_option
from amgcn.settings.source import DataSource
from amgcn.studies.tables import get_model_title
from amgcn.training.edits import get_file_suffix

# The lookahead excludes a FILE.py:CLASS whose path contains "=".
ASSIGNMENT = re.compile(r"(?!.*\.py:\w+$)\s*(?P<key>[\w-]*)\s*=(?P<value>.*)")
ROW_NAME = re.compile(r"(?P<variant>.*?)(?P<repetition> #\d+)?", re.DOTALL)


@dataclass
class Variant:
    """A model, written as `MODEL` or `MODEL,KEY=VALUE,...`.

    Parameters
    ----------
    model : str
        A registered name, or FILE.py:CLASS.
    values : dict of str to str
        The [Model_Setup] keys that override every other setting.
    """

    model: str
    values: dict[str, str] = field(default_factory=dict)

    def list_assignments(self) -> list[str]:
        """Return KEY=VALUE for each of `values`."""
        return [f"{key}={value}" for key, value in self.values.items()]

    def format_name(self, model_name: str) -> str:
        """Return the variant as it is written, with `model_name` as the name of its model."""
        return ",".join([model_name, *self.list_assignments()])


def parse_variants(items: Iterable[str]) -> list[Variant]:
    """Parse `items`, in which each KEY=VALUE belongs to the model that precedes it."""
    variants: list[Variant] = []
    for item in items:
        match = ASSIGNMENT.fullmatch(item)
        if match is None:
            variants.append(Variant(item))
            continue
        key = match["key"].lower()
        if not variants or not key:
            reason = "is not of the form MODEL,KEY=VALUE"
        elif key in variants[-1].values:
            reason = f"sets {key} of {variants[-1].model} a second time"
        elif key == "model":
            reason = "is not allowed, since a variant begins with its model"
        elif key in DataSource.list_keys():
            reason = "sets a data key, but all models share the data; use --set"
        else:
            variants[-1].values[key] = match["value"].strip()
            continue
        raise InputError(
            f"{format_option('models')}: {item} {reason}", parameter="models", value=item
        )
    return variants


def get_row_titles(names: Iterable[str], task: str | None = None) -> dict[str, str]:
    """Return the title of each of `names`, such as "GCN (lr=0.1) #2", or the name if ambiguous."""
    titles = {}
    for name in names:
        variant, repetition = _parse_row_name(name)
        changes = f" ({', '.join(variant.list_assignments())})" if variant.values else ""
        titles[name] = get_model_title(variant.model, task) + changes + repetition
    title_counts = Counter(titles.values())
    return {name: title if title_counts[title] == 1 else name for name, title in titles.items()}


def get_file_stem(names: Iterable[str], task: str | None = None) -> str:
    """Return the stem of the output files of a comparison whose rows have `names`."""
    return "compare" + get_file_suffix((_parse_row_name(name)[0].model for name in names), task)


def _parse_row_name(name: str) -> tuple[Variant, str]:
    """Return the variant in `name`, and its suffix such as " #2"."""
    match = ROW_NAME.fullmatch(name)
    assert match is not None  # The pattern matches any text.
    return parse_variants(match["variant"].split(","))[0], match["repetition"] or ""
