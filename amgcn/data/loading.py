"""Loading of a `DataSource`: selection of the reader, validation, and completion of the splits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from amgcn.data import catalog
from amgcn.data.dataset import Dataset
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.arrays import read_arrays
from amgcn.data.readers.authors import Files, find_files, read_files
from amgcn.data.readers.directories import ArrayDirectory
from amgcn.data.readers.ogb import find_ogb_root, read_ogb
from amgcn.data.readers.section import Section, read_anndata
from amgcn.data.readers.tenx import find_matrix_file, read_tenx
from amgcn.data.splits import (
    draw_split,
    ensure_validation,
    limit_training_nodes,
    make_scoring_split,
    validate_group_separation,
)
from amgcn.data.synthetic import GENERATORS
from amgcn.data.text import File
from amgcn.runtime.errors import InputError, format_option, format_suggestion
from amgcn.settings.source import DataSource, format_spatial_option, get_graph_format

logger = logging.getLogger(__name__)


def load_dataset(
    source: DataSource,
    data_dir: str | None = None,
    stored_k: int | None = None,
    needs_validation: bool = True,
) -> Dataset:
    """Read a dataset for training, and draw a split if it has none.

    Parameters
    ----------
    source : DataSource
    data_dir : str, optional
        The first directory to search for named datasets.
    stored_k : int, optional
        The k of the stored kNN file to read.
    needs_validation : bool
        Whether to draw validation nodes for each split that has none.
    """
    dataset = read_dataset(source, data_dir, stored_k)
    _validate_for_training(dataset, source)
    if dataset.task == "clustering":
        return dataset.with_splits([make_scoring_split(dataset)])
    per_class = source.labels_per_class
    seed = source.split_seed
    if not dataset.splits:
        dataset = dataset.with_splits([draw_split(dataset, per_class, seed)], drawn=True)
    elif per_class and not len(dataset.reserved_nodes) and not source.train_path:
        # The authors' layout is exempt: there, `labels_per_class` has selected the split file.
        dataset = dataset.with_splits(
            [limit_training_nodes(dataset, split, per_class, seed) for split in dataset.splits]
        )
        logger.info(f"-l selects {per_class} nodes per class from the dataset's training set")
    if not needs_validation:
        return dataset
    return dataset.with_splits(
        [ensure_validation(dataset, split, seed) for split in dataset.splits]
    )


def _validate_for_training(dataset: Dataset, source: DataSource) -> None:
    is_spatial = dataset.coordinates is not None or dataset.expression
    lacks_labels = dataset.task != "clustering" and not dataset.labelled.any()
    if is_spatial and lacks_labels:
        raise InputError(
            f"{dataset.name} has no labels; select their column with {format_option('label')}, "
            f"pass {format_option('labels', 'FILE')}, or use {format_option('task', 'clustering')}",
            parameter="label",
            value=source.label,
        )
    if dataset.task != "classification":
        if lacks_labels:
            raise InputError(f"{dataset.name} has no labels")
        if source.labels_per_class:
            raise InputError(
                f"labels_per_class (-l {source.labels_per_class}) requires a classification task, "
                f"got {dataset.task}",
                parameter="labels_per_class",
                value=source.labels_per_class,
            )
    elif len(dataset.classes) < 2:
        raise InputError(
            f"{dataset.name} has labels of {len(dataset.classes)} class(es); "
            "at least 2 are required"
        )
    for key, expected, actual in (
        ("n", source.n, dataset.node_count),
        ("fdim", source.fdim, dataset.features.shape[1]),
        ("class_num", source.class_num, len(dataset.classes)),
    ):
        if expected not in (None, actual):
            raise InputError(
                f"{key} is set to {expected}, but the data has {actual}",
                parameter=key,
                value=expected,
            )
    if dataset.task != "clustering":
        validate_group_separation(dataset)


def read_dataset(
    source: DataSource,
    data_dir: str | None = None,
    stored_k: int | None = None,
    schema: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    type_schema: Mapping[str, Any] | None = None,
) -> Dataset:
    """Read a dataset as it is stored, with the reader for its format.

    Parameters
    ----------
    source, data_dir, stored_k
        See `load_dataset`.
    schema : mapping of str to str, optional
        The column kinds of a saved model that will score the data. If it is not None, the checks
        that only training requires are skipped.
    classes : sequence of str
        The classes of that model.
    type_schema : mapping, optional
        The `Dataset.type_schema` of that model's training data.
    """
    options = LabelOptions(source.task, source.unlabelled, None if schema is None else classes)
    if source.label_path:
        files = _resolve_files(source, source.label_path, stored_k, data_dir)
        return read_files(files, source, options)
    if source.nodes or source.edges or source.link_table:
        from amgcn.data.readers.tables import join, schemas, typed_files  # Arrow is slow to import

        if not typed_files.has_node_types(source, type_schema):
            return join.read_tables(source, options, schema, type_schema=type_schema)
        graph = typed_files.read_typed_graph(source, options, schema, type_schema)
        return schemas.reduce_graph(graph, source.path, type_schema)
    if source.dataset is None:
        raise InputError(
            f"no data is specified: pass {format_option('dataset')}, or {format_option('nodes')} "
            f"and {format_option('edges')}, or set label_path in an ini file",
            parameter="dataset",
        )
    if source.dataset in GENERATORS:
        has_other_task = source.task not in (None, "classification", "clustering")
        if source.directed or has_other_task or source.unlabelled:
            raise InputError(
                f"{format_option('directed')}, {format_option('task')} and "
                f"{format_option('unlabelled')} do not apply to the dataset {source.dataset}",
                parameter="dataset",
                value=source.dataset,
            )
        return replace(GENERATORS[source.dataset](), task=source.task or "classification")
    if source.dataset.startswith(catalog.PYG_PREFIX):
        from amgcn.data.readers.pyg_datasets import read_pyg_dataset

        return read_pyg_dataset(source, options, data_dir)
    path = Path(source.dataset)
    if not path.exists():
        names = [*catalog.DATASETS, *GENERATORS]
        raise InputError(
            f"{path} is neither a file nor a known dataset{format_suggestion(path.name, names)}; "
            f"the known datasets are {', '.join(names)}",
            parameter="dataset",
            value=source.dataset,
        )
    if is_section_path(path):
        from amgcn.data.readers.tables.join import read_tables

        section = read_section(path, source.expression_layer)
        return read_tables(source, options, schema, section, type_schema)
    if path.is_file() and get_graph_format(path.name):
        table_source = replace(source, nodes=str(path), edges=(str(path),))
        return read_dataset(table_source, schema=schema, classes=classes, type_schema=type_schema)
    if (path / "nodes.parquet").exists():
        table_source = replace(
            source,
            nodes=str(path / "nodes.parquet"),
            edges=tuple(map(str, sorted(path.glob("edges*.parquet")))),
            labels=next(map(str, path.glob("labels.parquet")), None),
        )
        return read_dataset(table_source, schema=schema, classes=classes, type_schema=type_schema)
    if (ogb_root := find_ogb_root(path)) is not None:
        return read_ogb(ogb_root, source, options)
    if path.is_dir() and not any(path.glob("*.label*")) and ArrayDirectory(path):
        return read_arrays(path, source, options)
    if path.is_dir() or path.suffix.lower() == ".zip":
        return read_files(find_files(path, source.labels_per_class, stored_k), source, options)
    if path.suffix.lower() in (".npz", ".mat"):
        return read_arrays(path, source, options)
    raise InputError(
        f"{path}: {format_option('dataset')} reads .npz, .mat, .h5ad, GraphML, GML, GEXF, Pajek, a "
        "directory of .npy or Parquet files, a 10x matrix, and the authors' layout, never a "
        f"pickle; for tables, use {format_option('nodes')} and {format_option('edges')}",
        parameter="dataset",
        value=source.dataset,
    )


def is_section_path(path: Path) -> bool:
    """Return whether `path` is an .h5ad file, or holds a 10x Genomics matrix."""
    return path.suffix.lower() == ".h5ad" or find_matrix_file(path) is not None


def read_section(path: Path, layer: str | None = None) -> Section:
    """Read a `path` for which `is_section_path` holds. `layer` replaces the X of an .h5ad file."""
    if path.suffix.lower() == ".h5ad":
        section = Section.from_anndata(read_anndata(path), path.name, layer)
        return replace(section, files=[str(path)], path=str(path))
    if layer:
        raise InputError(
            f"{format_spatial_option('expression_layer', layer)} has no effect on a 10x matrix",
            parameter="expression_layer",
            value=layer,
        )
    return read_tenx(path)


def _resolve_files(
    source: DataSource, label_path: str, stored_k: int | None, data_dir: str | None
) -> Files:
    """Resolve the `*_path` keys of `source`.

    A path inside a missing directory that is named after one of the paper's datasets resolves to
    the same file in that dataset, which is downloaded if necessary.
    """
    locate_dataset = cache(catalog.locate_dataset)

    def resolve_path(path: Path) -> File:
        directory = catalog.find_dataset_directory(path)
        if directory is None or directory.exists():
            return path
        return locate_dataset(directory.name, data_dir) / path.relative_to(directory).as_posix()

    if source.test_path and not source.train_path:
        raise InputError(
            "test_path requires train_path, which is not set",
            parameter="test_path",
            value=source.test_path,
        )
    has_stored_knn = stored_k and source.featuregraph_path
    optional_paths = (
        source.feature_path,
        source.structgraph_path,
        f"{source.featuregraph_path}{stored_k}.txt" if has_stored_knn else None,
        source.train_path,
        source.val_path,
        source.test_path,
    )
    return Files(
        resolve_path(Path(label_path)),
        *(resolve_path(Path(path)) if path else None for path in optional_paths),
    )
