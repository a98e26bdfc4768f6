"""The [Data_Setting] keys, which say where a dataset is and how to read it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from os.path import exists, splitext
from typing import Any, Self, override

from amgcn.runtime.errors import format_option
from amgcn.settings.kinds import Choice, Flag, Key, Name, Names, Whole, parse_values

LINK_TASK = "link-prediction"
DATASET_KEYS = {"dataset", "nodes", "edges", "link_table", "label_path"}  # each identifies data
NODE_KEYS = {"id", "label", "split", "group", "time"}  # columns of a node or label table
EDGE_KEYS = {"source", "target", "weight", "edge_time"}  # columns of an edge table
SPATIAL_KEYS = {"coordinates", "spatial_k", "expression_layer", "raw_counts", "max_genes"}
TABLE_KEYS = {"labels", "ignore", "categorical", "text", "sep", "header", "relation", "path"}
TABLE_KEYS |= NODE_KEYS | EDGE_KEYS | SPATIAL_KEYS
DEFAULT_COORDINATES = "spatial"  # the key of obsm that scanpy and squidpy use
TABLE_ROLES = "nodes", "edges", "labels"
GRAPH_FORMATS = {
    ".graphml": "GraphML",
    ".gml": "GML",
    ".gexf": "GEXF",
    ".net": "Pajek",
    ".pajek": "Pajek",
    ".adjlist": "adjacency list",
}
PREFIXED_PATH = re.compile(r"([^=/\\]+)=(.+)")


class Lines(Name):
    """A key that accepts one non-empty string, or several, which it joins with line breaks."""

    expected = "one non-empty string per line"

    @override
    def parse(self, value: Any) -> str:
        lines = value if isinstance(value, list | tuple) else str(value).splitlines()
        return super().parse("\n".join(filter(None, map(str, lines))))


def split_type_prefix(value: str) -> tuple[str, str]:
    """Split TYPES=FILE into its two parts. For a plain path, the first is "".

    A path that contains "=" is plain if it exists, or if a directory precedes the "=".
    """
    match = PREFIXED_PATH.fullmatch(value)
    return (match[1].strip(), match[2].strip()) if match and not exists(value) else ("", value)


def get_graph_format(file_name: str) -> str | None:
    """Return the name of the graph file format with the suffix of `file_name`, or None."""
    return GRAPH_FORMATS.get(splitext(file_name.lower().removesuffix(".gz"))[1])


def format_spatial_option(key: str, value: object = ...) -> str:
    """Like `format_option`, for one of `SPATIAL_KEYS`, which estimators accept in `settings`."""
    python = f'settings["{key}"]' if value is ... else f'settings={{"{key}": {value!r}}}'
    return format_option(key, value, python=python)


def _make_field(key: Key) -> Any:
    return field(default=key.default, metadata={"key": key})


@dataclass(frozen=True)
class DataSource:
    """The values of the [Data_Setting] keys. Each field is one key."""

    dataset: str | None = _make_field(Name(None, "name or path of a dataset (`-d`)"))
    task: str | None = _make_field(
        Choice(
            None,
            "the prediction task (`--task`). If unset, it is classification, and labels that "
            "appear to belong to another task raise an error",
            ("classification", "multi-label", "regression", "clustering", LINK_TASK),
        )
    )
    directed: bool = _make_field(Flag(False, "preserve edge directions (`--directed`)"))
    labels_per_class: int | None = _make_field(Whole(None, "training nodes per class (`-l`)"))
    split_seed: int = _make_field(Whole(0, "random seed of generated splits", minimum=0))
    unlabelled: str | None = _make_field(Key(None, "label of unlabelled nodes (`--unlabelled`)"))
    array: tuple[str, ...] = _make_field(Names((), "`ROLE=KEY` in a .npz or .mat file (`--array`)"))

    # Tables.
    nodes: str | None = _make_field(
        Lines(None, "path of the node table, or one `TYPE=FILE` per line (`--nodes`)")
    )
    edges: tuple[str, ...] = _make_field(Names((), "edge tables or graph files (`--edges`)"))
    labels: str | None = _make_field(Name(None, "path of a separate label table (`--labels`)"))
    id: str | None = _make_field(Lines(None, "column of node ids (`--id`)"))
    label: str | None = _make_field(Name(None, "column of labels (`--label`)"))
    split: str | None = _make_field(Name(None, "column that assigns nodes to a split (`--split`)"))
    group: str | None = _make_field(
        Name(None, "column of groups that no split divides (`--group`)")
    )
    source: str | None = _make_field(Name(None, "column of edge sources (`--source`)"))
    target: str | None = _make_field(Name(None, "column of edge targets (`--target`)"))
    weight: str | None = _make_field(Name(None, "column of edge weights (`--weight`)"))
    ignore: tuple[str, ...] = _make_field(Names((), "columns to exclude (`--ignore`)"))
    categorical: tuple[str, ...] = _make_field(
        Names((), "numeric columns to encode as categories (`--categorical`)")
    )
    text: tuple[str, ...] = _make_field(Names((), "columns of free text (`--text`)"))
    sep: tuple[str, ...] = _make_field(Names((), "field separator (`--sep`)"))
    header: tuple[str, ...] = _make_field(Names((), "whether there is a header row (`--header`)"))

    # Node types, time and links.
    relation: tuple[str, ...] = _make_field(
        Names((), "columns whose values link the rows that share them (`--relation`)")
    )
    path: tuple[str, ...] = _make_field(Names((), "paths from the predicted type (`--path`)"))
    time: str | None = _make_field(Lines(None, "column of node times (`--time`)"))
    edge_time: str | None = _make_field(Lines(None, "column of edge times (`--edge-time`)"))
    link_table: str | None = _make_field(Name(None, "path of the edges to predict (`--links`)"))

    # Spatial data and gene expression.
    coordinates: str | None = _make_field(
        Name(None, "columns such as `x,y`, a key of `obsm`, or `none` (`--coordinates`)")
    )
    spatial_k: int = _make_field(Whole(6, "nearest nodes in space to link (`--spatial-k`)"))
    expression_layer: str | None = _make_field(
        Name(None, "layer of an AnnData to read instead of X (`--expression-layer`)")
    )
    raw_counts: str = _make_field(
        Choice(
            "auto",
            "whether expression values are counts to normalise (`--raw-counts`)",
            ("yes", "no"),
        )
    )
    max_genes: int = _make_field(
        Whole(3000, "number of variable genes to select; 0 keeps all (`--max-genes`)", minimum=0)
    )

    # The keys of the authors' ini files.
    n: int | None = _make_field(Whole(None, "number of nodes, checked against the data"))
    fdim: int | None = _make_field(Whole(None, "number of features, checked against the data"))
    class_num: int | None = _make_field(Whole(None, "number of classes, checked against the data"))
    structgraph_path: str | None = _make_field(Name(None, "edge list, with optional weights"))
    featuregraph_path: str | None = _make_field(
        Name(None, "path prefix of the stored kNN graphs, to which `{k}.txt` is appended")
    )
    feature_path: str | None = _make_field(Name(None, "file of features, one row per node"))
    label_path: str | None = _make_field(Name(None, "file of labels, one row per node"))
    test_path: str | None = _make_field(Name(None, "file of test node indices"))
    train_path: str | None = _make_field(Name(None, "file of training node indices"))
    val_path: str | None = _make_field(Name(None, "file of validation node indices"))

    @property
    def coordinate_names(self) -> list[str]:
        """The columns or the key of `obsm` in `coordinates`; empty if it is unset or "none"."""
        if not self.coordinates or self.coordinates.lower() == "none":
            return []
        return [name.strip() for name in self.coordinates.split(",")]

    @classmethod
    def get_keys(cls) -> dict[str, Key]:
        """Return the declaration of each key, by name."""
        return {key_field.name: key_field.metadata["key"] for key_field in fields(cls)}

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return the names of the keys."""
        return list(cls.get_keys())

    def with_values(self, values: Mapping[str, Any], origin: str = "") -> Self:
        """Return a copy updated with `values`, strings or typed. `origin` prefixes errors."""
        return replace(self, **parse_values(self.get_keys(), values, origin))

    def get_lines(self, key: str) -> list[str]:
        """Return the values of `key`, whether it holds one, several lines, or a tuple."""
        value = getattr(self, key) or ""
        return value.splitlines() if isinstance(value, str) else list(value)

    def get_table_values(self, key: str, table: str) -> list[str]:
        """Return the values of the repeatable `key` that apply to `table`, one of `TABLE_ROLES`.

        A value with a prefix, such as "edges:tab", applies to that table only. Those values come
        last, without their prefix.
        """
        common_values = []
        table_values = []
        for value in getattr(self, key):
            prefix, _, remainder = value.partition(":")
            if prefix not in TABLE_ROLES or not remainder:
                common_values.append(value)
            elif prefix == table:
                table_values.append(remainder)
        return common_values + table_values

    def get_overrides(self) -> dict[str, Any]:
        """Return the values that differ from their defaults, by key name."""
        keys = self.get_keys()
        return {name: value for name, value in asdict(self).items() if value != keys[name].default}
