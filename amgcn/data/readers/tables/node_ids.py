"""The ids of each node type, and the type that a column's name or its ids refer to."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from amgcn.data.readers.tables.table import split_column_name
from amgcn.data.values import match_values, parse_number
from amgcn.runtime.arrays import Index

# Words of a column name that describe the column's role in an edge table, and no type.
ROLE_WORDS = {
    *("id", "ids", "idx", "index", "key", "name", "node", "vertex", "a", "b", "i", "j", "u", "v"),
    *("source", "src", "target", "tgt", "dst", "dest", "destination", "from", "to"),
    *("head", "tail", "start", "end", "left", "right", "first", "second"),
}
IRREGULAR_PLURALS = {"people": "person", "children": "child", "men": "man", "women": "woman"}
# The fraction of a column's distinct values that must be ids of a type. Numbers match by chance.
MIN_NUMERIC_COVERAGE = 0.95
MIN_TEXT_COVERAGE = 0.5
MAX_SAMPLE_SIZE = 2000


def get_type_words(column_name: str) -> list[str]:
    """Return the words of `column_name` that may name a type: author for src_author_id_2."""
    words = split_column_name(column_name)
    return [word for word in words if word not in ROLE_WORDS and not word.isdigit()]


def _list_singular_forms(word: str) -> set[str]:
    """Return `word`, and each singular of which it may be the English plural."""
    forms = {word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word)}
    return forms | {IRREGULAR_PLURALS.get(word, word)}


def match_type_name(column_name: str, node_types: Iterable[str]) -> str | None:
    """Return the only one of `node_types` that `column_name` names, or None.

    Letter case, separators, plurals and the `ROLE_WORDS` are ignored. A match of the whole name
    takes precedence over one of a single word, as in citing_paper.
    """
    forms = {name: _list_singular_forms("".join(split_column_name(name))) for name in node_types}
    if column_name in forms:
        return column_name
    all_words = split_column_name(column_name)
    words = get_type_words(column_name)
    whole_name = "".join(all_words)
    for spellings in (
        [whole_name, whole_name.removesuffix("id")],
        ["".join(words)],
        words,
    ):
        column_forms = set().union(*map(_list_singular_forms, spellings)) - {""}
        matches = [name for name in forms if forms[name] & column_forms]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


class NodeIds:
    """The ids of the nodes of each type.

    A type without a table has the ids that edges and relations have referred to so far.

    Attributes
    ----------
    by_type : dict of str to list of str
    table_types : list of str
        The types whose ids are fixed by a table.
    """

    def __init__(self, table_ids: dict[str, list[str]]) -> None:
        self.by_type = dict(table_ids)
        self.table_types = list(table_ids)

    def add_type(self, node_type: str) -> None:
        """Add `node_type` without any node, unless it exists."""
        self.by_type.setdefault(node_type, [])

    def encode_ids(self, node_type: str, values: Sequence[str]) -> Index:
        """Return the row of each of the distinct `values` in `node_type`, or −1.

        A type without a table gains a node for each unknown value that is not blank.
        """
        ids = self.by_type.setdefault(node_type, [])
        rows = match_values(values, ids) if ids else np.full(len(values), -1)
        if node_type not in self.table_types:
            new_indices = [index for index in np.flatnonzero(rows < 0).tolist() if values[index]]
            rows[new_indices] = len(ids) + np.arange(len(new_indices))
            ids += [values[index] for index in new_indices]
        return rows

    def find_types(self, values: Sequence[str], node_types: Collection[str]) -> list[str]:
        """Return those of `node_types` whose ids include most of the distinct `values`."""
        sample = [value for value in values[:: 1 + len(values) // MAX_SAMPLE_SIZE] if value]
        minimum = MIN_NUMERIC_COVERAGE if are_numeric(sample) else MIN_TEXT_COVERAGE
        return [
            node_type
            for node_type in node_types
            if sample
            and (match_values(sample, self.by_type[node_type], strict=False) >= 0).mean() >= minimum
        ]


def are_numeric(values: Sequence[str]) -> bool:
    """Return whether the first `MAX_SAMPLE_SIZE` of `values` are numbers or blank."""
    return all(parse_number(value) is not None for value in values[:MAX_SAMPLE_SIZE] if value)
