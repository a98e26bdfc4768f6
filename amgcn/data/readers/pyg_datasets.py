"""PyTorch Geometric's datasets by name: pyg:Class[/Name][/parameter=value ...]."""

import ast
import contextlib
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from amgcn.data import catalog
from amgcn.data.conversion import build_dataset, to_feature_matrix
from amgcn.data.dataset import Dataset
from amgcn.data.edge_forms import to_edges
from amgcn.data.labels import encode_labels
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.pyg import unpack_data
from amgcn.data.splits import build_predefined_splits
from amgcn.runtime.directories import get_download_directory
from amgcn.runtime.errors import InputError, format_suggestion, import_extra
from amgcn.settings.source import DataSource

SPLIT_NAMES = "train", "val", "test"


def read_pyg_dataset(source: DataSource, options: LabelOptions, data_dir: str | None) -> Dataset:
    """Load `source.dataset` through PyG, which downloads it unless a data directory has it."""
    name = source.dataset or ""
    class_name, *parts = name.removeprefix(catalog.PYG_PREFIX).split("/")
    arguments = [part for part in parts if "=" not in part]
    keywords = dict(_parse_keyword(part) for part in parts if "=" in part)
    datasets = import_extra("torch_geometric.datasets", "pyg")
    if not isinstance(dataset_class := getattr(datasets, class_name, None), type):
        hint = format_suggestion(class_name, datasets.__all__)
        raise InputError(f"PyG has no dataset {class_name}{hint}")
    root = _find_root(class_name, arguments[0] if arguments else "", data_dir)
    signature = inspect.signature(dataset_class)
    if "root" in signature.parameters:
        arguments.insert(0, str(root))
    try:
        bound_arguments = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(f"{name}: {error}; write pyg:Class/Name/parameter=value") from error
    try:
        with contextlib.redirect_stdout(sys.stderr):
            graphs = _load_graphs(dataset_class, bound_arguments)
    except Exception as error:  # each dataset fails in its own way
        raise InputError(
            f"{name} could not be loaded into {root}: {type(error).__name__}: {error}"
        ) from error
    data = unpack_data(graphs, is_strict=False)
    x = None if data.x is None else to_feature_matrix(data.x, name)
    if data.y is None:
        raise InputError(f"{name} has no node labels")
    labels = encode_labels(data.y, name, options)
    edges = {} if data.graph is None else {"topology": to_edges(data.graph, len(data.y), name)}
    dataset = build_dataset(name, x, labels, edges, source.task, source.directed)
    splits = build_predefined_splits(data.split_masks, dataset.labels)
    return replace(dataset, splits=splits, groups=None if splits else data.groups)


def _parse_keyword(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except ValueError, SyntaxError:
        return name, value


def _find_root(class_name: str, name: str, data_dir: str | None) -> Path:
    for directory in catalog.list_data_directories(data_dir):
        for root in directory / "pyg" / class_name, directory / class_name, directory:
            if not name and root.name != class_name:
                continue
            for spelling in name, name.lower():
                # WikipediaNetwork keeps its files one level deeper, in geom_gcn/raw.
                if (root / spelling / "raw").is_dir() or any((root / spelling).glob("*/raw")):
                    return root
    return get_download_directory("pyg") / class_name


def _load_graphs(dataset_class: type, bound: inspect.BoundArguments) -> list[Any]:
    """Return all graphs. Where whole graphs form the split, as in PPI, each is given masks."""
    parameter = bound.signature.parameters.get("split")
    if parameter and parameter.default == "train" and "split" not in bound.arguments:
        split_graphs = [
            list(dataset_class(*bound.args, **bound.kwargs, split=split)) for split in SPLIT_NAMES
        ]
    elif bound.arguments.get("split") == "THI":  # GraphLand: a snapshot and a mask for each part
        split_graphs = [[graph] for graph in dataset_class(*bound.args, **bound.kwargs)]
    else:
        return list(dataset_class(*bound.args, **bound.kwargs))
    for split, graphs in zip(SPLIT_NAMES, split_graphs, strict=True):
        for graph in graphs:
            mask = (
                graph.pop("mask")
                if "mask" in graph
                else torch.ones(graph.num_nodes, dtype=torch.bool)
            )
            for name in SPLIT_NAMES:
                graph[f"{name}_mask"] = mask & (name == split)
    return [graph for graphs in split_graphs for graph in graphs]
