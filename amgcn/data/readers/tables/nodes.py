"""Column roles in a table with one row per node: id, label, split, group, time and features."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from amgcn.data.readers.tables.columns import parse_feature_columns
from amgcn.data.readers.tables.leakage import exclude_label_copies
from amgcn.data.readers.tables.table import Table, normalise_column_name
from amgcn.data.readers.tables.times import has_time_name, is_date_kind
from amgcn.data.splits import PART_NAMES, PART_SPELLINGS
from amgcn.data.values import (
    MISSING_VALUES,
    decode_values,
    factorize_values,
    normalize_text,
    parse_number,
)
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import DataSource

ID_COLUMN_NAMES = "id", "node", "node_id"
LABEL_NAMES = "label", "labels", "class", "target", "y"
NODE_COLUMN_NAMES = *ID_COLUMN_NAMES, *LABEL_NAMES, "split"
PART_BY_VALUE = {value: part for part, values in PART_SPELLINGS.items() for value in values}
PART_BY_MASK_NAME = {
    normalise_column_name(name): part for part, names in PART_NAMES.items() for name in names
}
SPLIT_VALUES = {*PART_BY_VALUE, *MISSING_VALUES, "unlabelled", "unlabeled", "unused"}
TRUE_VALUES = "1", "yes", "y", "t", "x"
MASK_VALUES = {*TRUE_VALUES, "0", "no", "n", "f", *MISSING_VALUES}
MIN_COUNTER_ROWS = 20  # with fewer, consecutive integers may be a coincidence


def is_index_name(name: str) -> bool:
    """Return whether `name` is one that pandas gives to an index column."""
    return name.startswith("Unnamed: ") or normalize_text(name) in ("index", "level_0")


def is_row_counter(column: pa.ChunkedArray) -> bool:
    """Return whether `column` is 0, 1, 2, ... or 1, 2, 3, ..."""
    if len(column) >= MIN_COUNTER_ROWS and str(column[0]) in ("0", "1"):
        with suppress(pa.ArrowException):
            return bool((np.diff(column.cast(pa.int64()).to_numpy()) == 1).all())
    return False


class NodeTable:
    """A node table or a label table, with the role of each column.

    The constructor assigns every role that the table alone determines. The id column may depend on
    the other tables, so `select_id_column` must be called afterwards.

    Parameters
    ----------
    table : Table
        The opened file.
    role : {"nodes", "labels", "obs"}
        The option that names the file, or "obs" for the annotations of a `Section`. A label table
        has no features, and may repeat ids.
    source : DataSource
        Supplies the options that name columns.
    ignored : collection of str
        Columns that are not features, and are not assigned a role automatically.
    schema : mapping of str to str or None
        The column kinds of a saved model. No other column is then a feature, and the label is
        optional.
    reads_labels : bool, default=True
        False if the labels are not in this table, or there are none.

    Attributes
    ----------
    roles : dict of str to str
        The column for each of id, label, split, group, time, train, validation and test that is
        present.
    label_columns : list of str
        The indicator columns of a multi-label table, which then has no label role.
    coordinate_columns : list of str
        The columns that `source.coordinates` names.
    relation_columns : list of str
        The columns that `source.relation` names.
    kinds : dict of str to str
        The declared or stored kinds, by column name.
    rows : pyarrow.Table of shape (n_rows, n_columns)
        All rows.
    id_candidates : dict of str to list of str
        The cells of each column that may hold the ids, in order of preference.
    ids : list of str of length n_rows
        The ids or row numbers, which `select_id_column` sets.
    """

    def __init__(
        self,
        table: Table,
        role: str,
        source: DataSource,
        ignored: Collection[str],
        schema: Mapping[str, str] | None,
        reads_labels: bool = True,
    ) -> None:
        if not table.names:
            raise InputError(f"{table.origin} has no rows")
        self.table = table
        self.is_label_table = role == "labels"
        self.ignored = set(ignored)
        self.schema = schema
        self.roles: dict[str, str] = {}
        self.label_columns: list[str] = []
        self.ids: list[str] = []
        if source.id and not self.is_label_table:
            table.require_column(source.id, "id")
        for key in "id", "split", "group", "time":
            self._assign_role(key, table.find_column(getattr(source, key)))
        self.coordinate_columns = [] if self.is_label_table else self._find_coordinates(source)
        self.is_spatial = role == "obs" or bool(self.coordinate_columns)
        self.relation_columns = [] if self.is_label_table else list(source.relation)
        if self.is_label_table or (reads_labels and not source.labels):
            self._assign_role("label", self._find_label_column(source))
        self._validate_relations()
        self.kinds = {} if self.is_label_table else self._collect_declared_kinds(source)
        if schema is None:
            self._assign_split_roles()
        table.require_unique([*self.roles.values(), *table.match_columns(ID_COLUMN_NAMES)], ignored)
        id_names = [self.roles["id"]] if "id" in self.roles else self._list_id_candidates()
        string_names = (name for name, kind in self.kinds.items() if kind != "number")
        self.rows = table.read(
            {*self.roles.values(), *id_names, *string_names, *self.relation_columns}
        )
        if not len(self.rows):
            raise InputError(f"{table.origin} has no rows")
        self.id_candidates = {name: self.read_strings(name).tolist() for name in id_names}

    def read_strings(self, name: str) -> NDArray:
        """Return the column `name` as an object array of strings, with "" for missing cells."""
        return decode_values(*factorize_values(self.rows[name]))

    def _filter_unassigned(self, names: list[str]) -> list[str]:
        """Return the `names` that have no role and are not ignored."""
        excluded = {*self.roles.values(), *self.label_columns, *self.ignored}
        excluded.update(self.coordinate_columns, self.relation_columns)
        return [name for name in names if name not in excluded]

    def _assign_role(self, role: str, name: str | None) -> None:
        for other_role, other_name in self.roles.items():
            if other_name == name and not {role, other_role} <= {"id", "group", "time"}:
                raise InputError(
                    f"{self.table.origin}: column {name} cannot be both {other_role} and {role}",
                    parameter=role,
                    value=name,
                )
        if name:
            self.roles[role] = name

    def _validate_relations(self) -> None:
        for name in self.relation_columns:
            roles = [role for role in ("id", "label", "split") if self.roles.get(role) == name]
            if roles or name in self.ignored:
                raise InputError(
                    f"{self.table.origin}: column {name} cannot be both a relation and "
                    f"{f'the {roles[0]}' if roles else 'ignored'}",
                    parameter="relation",
                    value=name,
                )

    def _find_coordinates(self, source: DataSource) -> list[str]:
        if len(source.coordinate_names) < 2:  # one name is a key of obsm
            return []
        names = [self.table.require_column(name, "coordinates") for name in source.coordinate_names]
        reserved_names = {*self.roles.values(), self.table.find_column(source.label)}
        if len(set(names) - reserved_names) < len(names):
            raise InputError(
                f"{format_option('coordinates')} must name distinct columns that have no other "
                f"role, got {source.coordinates!r}",
                parameter="coordinates",
                value=source.coordinates,
            )
        return names

    def _assign_split_roles(self) -> None:
        """Find a column of part names, under any header, or a mask column for each part."""
        names = [
            name for name in self._filter_unassigned(self.table.names) if name not in self.kinds
        ]
        if "split" not in self.roles:
            candidates = self._filter_unassigned(self.table.match_columns(["split"])) or (
                name for name in names if _has_only_part_names(self.table.get_head_cells(name))
            )
            self._assign_role("split", next(iter(candidates), None))
        masks = {}
        for name in self._filter_unassigned(names):
            part = PART_BY_MASK_NAME.get(re.sub(r"\d+$", "", normalise_column_name(name)))
            if part and set(map(normalize_text, self.table.get_head_cells(name))) <= MASK_VALUES:
                masks[name] = part
        # A single column needs an explicit name: "train" and "is_valid" may be features.
        if len(set(masks.values())) > 1 or any(
            re.search("mask|^is(train|test)", normalise_column_name(name)) for name in masks
        ):
            # Of several splits, the first is used.
            self.roles |= {part: name for name, part in reversed(masks.items())}
            self.ignored.update(masks)

    def _find_label_column(self, source: DataSource) -> str | None:
        """Return the label column, or set `label_columns` if there is one for each label."""
        specified = self.table.find_column(source.label)
        if specified or (self.schema is not None and not self.is_label_table):
            return specified
        if source.label and self.table.has_header and self.schema is None:
            return self.table.require_column(source.label, "label")
        names = self._filter_unassigned(self.table.match_columns(LABEL_NAMES))
        # y is often a coordinate, so the other names take precedence.
        other_names = [name for name in names if normalise_column_name(name) != "y"]
        # A clustering needs no labels, so no column is assumed to hold them.
        is_optional = self.is_spatial or (source.task == "clustering" and not self.is_label_table)
        if is_optional and not other_names:
            return None  # `load_dataset` reports this if the task requires labels
        names = other_names or names
        if not names and (self.is_label_table or not self.table.has_header):
            names = self._list_value_columns()
            if self.is_label_table and source.task == "multi-label" and len(names) > 1:
                self.label_columns = names
                return None
            names = (names if self.table.has_header else names[-1:]) or self.table.names[:1]
        if len(names) != 1:
            raise InputError(
                f"{self.table.origin}: no unique label column among "
                f"{format_examples(self.table.names, 12)}; select it with "
                f"{format_option('label')}, or pass {format_option('labels', 'FILE')}",
                parameter="label",
                value=source.label,
            )
        return names[0]

    def _list_value_columns(self) -> list[str]:
        """Return the unassigned columns other than an index, the split and the probable ids."""
        names = [name for name in self.table.names if not is_index_name(name)]
        if "id" in self.roles or len(self.table.names) == 2:
            id_names = [self.roles.get("id", self.table.names[0])]
        else:
            id_names = self.table.match_columns(ID_COLUMN_NAMES) or names[:1]
        excluded = {*id_names, *self.table.match_columns(["split"])}
        return [name for name in self._filter_unassigned(names) if name not in excluded]

    def _collect_declared_kinds(self, source: DataSource) -> dict[str, str]:
        if self.schema is not None:
            return self.table.match_schema(self.schema)
        kinds: dict[str, str] = {}
        for key, kind in ("categorical", "category"), ("text", "text"):
            for value in getattr(source, key):
                name = self.table.require_column(value, key)
                if kinds.setdefault(name, kind) != kind or not self._filter_unassigned([name]):
                    raise InputError(
                        f"{format_option(key, name)} has no effect: the column is ignored, or "
                        "already has another role or kind",
                        parameter=key,
                        value=value,
                    )
        return kinds

    def _list_id_candidates(self) -> list[str]:
        """Return the columns with an id's name, or else the first; then those with unique cells."""
        names = [
            name for name in self._filter_unassigned(self.table.names) if name not in self.kinds
        ]
        if preferred := self._filter_unassigned(self.table.match_columns(ID_COLUMN_NAMES)):
            others = [
                name
                for name in names
                if name not in preferred and normalise_column_name(name).endswith("id")
            ]
        else:
            preferred = [
                name
                for name in names[:1]
                if not (has_fractions(self.table.get_head_cells(name)) or self._is_event_time(name))
            ]
            others = names[1:]
        return preferred + [
            name for name in others if _has_unique_ids(self.table.get_head_cells(name))
        ]

    def _is_event_time(self, name: str) -> bool:
        """Return whether `name` holds the times of rows with relations, even as 0, 1, 2, ...

        Such a column is a feature and not an id, since gaps within a relation are computed from it.
        """
        return bool(self.relation_columns) and has_time_name(name)

    def select_id_column(self, score_ids: Callable[[list[str]], float] | None) -> None:
        """Assign the id role and set `ids`, which are row numbers if no column holds ids.

        Parameters
        ----------
        score_ids : callable or None
            Maps a column's cells to their agreement, from 0 to 1, with the ids in the other
            tables. None if there are no other tables.
        """
        names = self._rank_id_candidates(score_ids)
        if not names:
            self.ids = list(map(str, range(len(self.rows))))
            return
        name = self.roles["id"] = names[0]
        self.ids = self.id_candidates[name]
        prefix = f"{self.table.origin}: the id column, {name},"
        if self.schema is None and name in self.kinds:
            raise InputError(f"{prefix} is not a feature, so declaring its kind has no effect")
        if "" in self.ids:
            raise InputError(f"{prefix} is blank in data row {self.ids.index('') + 1}")
        if (
            len(self.ids) > 1
            and normalize_text(self.ids[-1]) in ("total", "totals", "grand total")
            and not ("label" in self.roles and self.read_strings(self.roles["label"])[-1])
        ):
            raise InputError(f"{prefix} ends in {self.ids[-1]!r}; remove that row of totals")
        if not self._is_valid_key(name):
            duplicates = (node_id for node_id, count in Counter(self.ids).items() if count > 1)
            raise InputError(
                f"{prefix} repeats {format_examples(duplicates)}; select a unique column with "
                f"{format_option('id')}",
                parameter="id",
                value=name,
            )

    def _rank_id_candidates(self, score_ids: Callable[[list[str]], float] | None) -> list[str]:
        """Return the candidates that may hold the ids, best first."""
        names = list(self.id_candidates)
        first_column = self._filter_unassigned(self.table.names)[:1]
        is_named = "id" in self.roles or self.table.match_columns(ID_COLUMN_NAMES)
        if not is_named and not score_ids:  # nothing is joined, so column 0 may be a feature
            names = list(filter(self._is_valid_key, names))
            names = names if names[:1] == first_column else []
        if (
            len(names) > 1
            and is_index_name(names[0])
            and (self.is_label_table or not score_ids)
            and is_row_counter(self.rows[names[0]])
        ):
            names = names[1:]
        if not score_ids or (len(names) == 1 and (is_named or names == first_column)):
            return names
        scores = {name: score_ids(self.id_candidates[name]) for name in names}
        best = [name for name in names if scores[name] >= max(0.5, 0.9 * max(scores.values()))]
        best = list(filter(self._is_valid_key, best)) or best[:1]
        if any(self.id_candidates[name] != self.id_candidates[best[0]] for name in best):
            raise InputError(
                f"{self.table.origin}: any of the columns {format_examples(best)} may hold the "
                f"ids; select one with {format_option('id')}",
                parameter="id",
            )
        return best or (names if is_named or names[:1] == first_column else [])

    def _is_valid_key(self, name: str) -> bool:
        return self.is_label_table or len(set(self.id_candidates[name])) == len(self.rows)

    def read_split_masks(self) -> dict[str, NDArray]:
        """Return a boolean mask of shape (n_rows,) for each part of the split in the table."""
        if "split" not in self.roles:
            return {
                part: _parse_mask(self.rows[self.roles[part]])
                for part in PART_SPELLINGS
                if part in self.roles
            }
        codes, values = factorize_values(self.rows[self.roles["split"]])
        if invalid := [value for value in values if normalize_text(value) not in SPLIT_VALUES]:
            raise InputError(
                f"{self.table.origin}: the split column must hold train, validation, test or a "
                f"blank, got {format_examples(invalid)}; correct it, or exclude it with "
                f"{format_option('ignore')}",
                parameter="split",
                value=self.roles["split"],
            )
        parts = decode_values(
            codes, [PART_BY_VALUE.get(normalize_text(value), "") for value in values]
        )
        return {part: parts == part for part in PART_SPELLINGS if (parts == part).any()}

    def read_features(self, label_names: list[str], labels: NDArray) -> dict[str, Any]:
        """Select the feature columns and parse them.

        Parameters
        ----------
        label_names : list of str
            The names of the label columns, which may be in another table.
        labels : ndarray of shape (n_rows,) or (n_rows, n_labels)
            The labels with those of the test nodes masked, to detect columns that copy them.

        Returns
        -------
        dict
            The result of `parse_feature_columns`.
        """
        names = [name for name in self.table.names if name in self.kinds]
        if self.schema is None:
            names = self._filter_unassigned(self.table.names)
            undeclared = [name for name in names if name not in self.kinds]
            reserved = set(
                self.table.match_columns(
                    [*ID_COLUMN_NAMES, "label", "labels", "class", *label_names]
                )
            )
            inferred = {
                name
                for name in exclude_label_copies(self.rows, undeclared, labels, self.table.origin)
                if not (name in reserved or is_index_name(name))
                and (self._is_event_time(name) or not is_row_counter(self.rows[name]))
            }
            names = [name for name in names if name in self.kinds or name in inferred]
        return parse_feature_columns(
            self.rows.select(names),
            self.table.origin,
            self.kinds,
            self.table.decimal,
            is_prediction=self.schema is not None,
        )

    def find_unused_times(self, kinds: Mapping[str, str]) -> list[str]:
        """Return the id and the unused columns that have a time's name, and the date features.

        `kinds` are those of the features.
        """
        names = [*filter(None, [self.roles.get("id")]), *self._filter_unassigned(self.table.names)]
        return [
            name
            for name in names
            if is_date_kind(kinds.get(name)) or (name not in kinds and has_time_name(name))
        ]

    def format_summary(self, kinds: Mapping[str, str]) -> str:
        """Return one line that lists the roles, and the other columns grouped by their `kinds`."""
        roles = [
            f"{role} from column {name}" for role, name in self.roles.items() if role != "split"
        ]
        if "id" not in self.roles:
            roles.append("ids are row numbers from 0")
        if self.coordinate_columns:
            roles.append(f"coordinates from {format_examples(self.coordinate_columns)}")
        if self.relation_columns:
            roles.append(f"relations from {format_examples(self.relation_columns)}")
        if self.label_columns:
            roles.append(f"labels from {format_examples(self.label_columns)}")
        names_by_kind: dict[str, list[str]] = {}
        assigned = {*self.label_columns, *self.coordinate_columns, *self.relation_columns}
        assigned.update(self.roles.values())
        for name in self.table.names:
            if name not in assigned:
                names_by_kind.setdefault(kinds.get(name, "unused").split()[0], []).append(name)
        counts = (
            f"{kind}: {len(names):,} ({format_examples(names, 3)})"
            for kind, names in names_by_kind.items()
        )
        return "; ".join([f"{self.table.origin}: {', '.join(roles)}", *counts])


def _has_only_part_names(cells: list[str]) -> bool:
    values = set(map(str.lower, cells))
    return values <= SPLIT_VALUES and not values.isdisjoint(PART_BY_VALUE)


def has_fractions(cells: list[str]) -> bool:
    """Return whether one of `cells` is a number that is not an integer."""
    return any("." in cell and (parse_number(cell) or 0) % 1 for cell in cells)


def _has_unique_ids(cells: list[str]) -> bool:
    return len(set(cells) - {""}) == len(cells) and not has_fractions(cells)


def _parse_mask(column: pa.ChunkedArray) -> NDArray:
    codes, values = factorize_values(column)
    return np.isin(list(map(normalize_text, values)), TRUE_VALUES)[codes]
