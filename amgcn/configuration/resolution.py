"""Merging of the defaults, the ini files and the user's overrides into settings and a data source.

docs/settings.md gives the order of precedence.
"""

import logging
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from os.path import exists, isdir, join
from pathlib import Path
from typing import Any

from amgcn.configuration.ini import PATH_KEYS, read_ini, resolve_paths
from amgcn.data import catalog
from amgcn.data.loading import is_section_path
from amgcn.data.synthetic import GENERATORS
from amgcn.methods import LINK_METHODS, METHODS
from amgcn.methods.registry import get_method_class, get_task_class, is_custom_model
from amgcn.runtime.errors import InputError, format_option
from amgcn.runtime.files import CONFIG_DIRECTORY
from amgcn.settings.keys import KNN_KEYS, OPTIMISER_KEYS, PROTOCOL_KEYS, Settings, get_model_name
from amgcn.settings.kinds import parse_values
from amgcn.settings.source import (
    DATASET_KEYS,
    EDGE_KEYS,
    LINK_TASK,
    TABLE_KEYS,
    DataSource,
    get_graph_format,
)

logger = logging.getLogger(__name__)

type Values = Mapping[str, Any]  # by ini key, typed or as text


def resolve_settings(
    config: Path | None = None, overrides: Values | None = None, tuned: bool = True
) -> tuple[Settings, DataSource]:
    """Merge the shipped defaults, an ini file and `overrides`, in increasing precedence.

    Parameters
    ----------
    config : Path, optional
        The user's ini file.
    overrides : mapping, optional
        Values by ini key, from the command line or the caller.
    tuned : bool, default=True
        Whether a model other than AM-GCN uses its tuned ini on a dataset of the paper. It never
        does if there is a `config`.

    Returns
    -------
    settings : Settings
    source : DataSource
    """
    overrides = dict(overrides or {})
    if config is None and (config := _find_dataset_ini(overrides)):
        overrides = _omit_keys(overrides, {"dataset", "labels_per_class"})
    ini = read_ini(config) if config else {}
    model = overrides.pop("model", None)
    ini_model = ini.pop("model", None)
    if model is None and is_custom_model(ini_model):
        raise InputError(
            f"{config} sets model = {ini_model}, but an ini file never selects code to run; "
            f"pass {format_option('model', ini_model)} to use it",
            parameter="model",
            value=ini_model,
        )
    model = _normalise_model(model, default=ini_model or "amgcn")
    settings = get_base_settings(model, get_task_name(ini | overrides))

    # Each layer is first validated alone, so that an error names the layer that caused it.
    _require_read(settings, overrides)
    _apply_values(settings, overrides)
    ignored_keys = [key for key in ini if _is_unread(settings, key) and _list_readers(key)]
    if ignored_keys:
        logger.info(f"{settings.name} does not read {', '.join(ignored_keys)}, which {config} sets")
        ini = _omit_keys(ini, ignored_keys)
    _apply_values(settings, ini, origin=str(config))

    user_values = _merge_data_keys(ini, resolve_paths(overrides, Path.cwd()), config)
    _, source = _apply_values(settings, user_values)
    if paper_name := catalog.get_paper_name(source.dataset):
        user_values["dataset"] = paper_name
    defaults = _read_shipped_values(settings, source, tuned and config is None)
    settings, source = _apply_values(settings, defaults | user_values)
    settings = replace(settings, explicit_keys=frozenset(user_values))
    return _resolve_knn(settings, source, is_explicit="knn" in user_values), source


def get_task_name(values: Values) -> str:
    """Return the task that `values` sets, before they are validated, or an empty string."""
    return str(values.get("task") or "").strip().lower()


def get_base_settings(model: Any, task: str | None = None) -> Settings:
    """Return the settings of `model` for `task` at the defaults in its code, without any ini."""
    keys = get_task_class(model, task).get_keys()
    if reserved_keys := set(keys) & {"model", *DataSource.list_keys()}:
        raise InputError(
            f"{get_model_name(model)} declares the key {min(reserved_keys)}, whose name is "
            "reserved; rename it",
            parameter=min(reserved_keys),
        )
    return Settings(model, keys, {name: key.default for name, key in keys.items()})


def get_default_settings(model: Any, changes: Values, task: str | None = None) -> Settings:
    """Return the default settings of `model` for a user's data and `task`, with `changes`."""
    settings = get_base_settings(_normalise_model(model), task)
    _require_read(settings, changes)
    defaults = _read_shipped_values(settings, DataSource(task=task), tuned=False)
    return replace(settings.with_values({**defaults, **changes}), explicit_keys=frozenset(changes))


def filter_model_keys(model: Any, changes: Values, task: str | None = None) -> dict[str, Any]:
    """Return those of `changes` that are data keys or keys of `model` for `task`."""
    settings = get_base_settings(model, task)
    return {key: value for key, value in changes.items() if not _is_unread(settings, key)}


def require_read_by_any(models: Iterable[Any], changes: Values, task: str | None = None) -> None:
    """Raise InputError if `changes` has a key that none of `models` reads."""
    read_keys = {key for model in models for key in filter_model_keys(model, changes, task)}
    for key in changes.keys() - read_keys:
        if readers := _list_readers(key):
            raise InputError(
                f"none of the selected models reads {key}, which is a key of {', '.join(readers)}",
                parameter=key,
                value=changes[key],
            )
        known_keys = [known for name in METHODS for known in get_method_class(name).get_keys()]
        parse_values({}, {key: changes[key]}, extra_suggestions=known_keys)  # Raises "unknown key".


def _require_read(settings: Settings, values: Values) -> None:
    """Raise InputError if `values` has a key of another model than that of `settings`."""
    for key, value in values.items():
        if _is_unread(settings, key) and (readers := _list_readers(key)):
            scope = " in this task" if settings.name in readers else ""
            raise InputError(
                f"{settings.name} does not read {key}{scope}, "
                f"which is a key of {', '.join(readers)}",
                parameter=key,
                value=value,
            )


def _is_unread(settings: Settings, key: str) -> bool:
    return key not in settings.keys and key not in DataSource.list_keys()


def _list_readers(key: str) -> list[str]:
    """Return the names of the built-in models that read `key`. This imports all of them."""
    readers = [name for name in METHODS if key in get_method_class(name).get_keys()]
    if readers:
        return readers
    is_link_key = any(key in get_method_class(name, LINK_TASK).get_keys() for name in LINK_METHODS)
    return [format_option("task", LINK_TASK)] if is_link_key else []


def _omit_keys(values: Values, keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _apply_values(
    settings: Settings, values: Values, origin: str = ""
) -> tuple[Settings, DataSource]:
    """Parse `values` into a copy of `settings` and a data source. Errors name `origin`."""
    data_keys = DataSource.list_keys()
    data_values = {key: value for key, value in values.items() if key in data_keys}
    model_values = parse_values(
        settings.keys, _omit_keys(values, data_keys), origin, extra_suggestions=data_keys
    )
    return settings.with_values(model_values), DataSource().with_values(data_values, origin)


def _normalise_model(model: Any, default: str = "amgcn") -> Any:
    """Return a model name in lower case, FILE.py:CLASS with an absolute path, or a class as is."""
    if isinstance(model, type):
        return model
    file_name, _, name = str(default if model is None else model).rpartition(":")
    return f"{Path(file_name).expanduser().resolve()}:{name}" if file_name else name.lower()


def _find_dataset_ini(overrides: Values) -> Path | None:
    """Return the user's config/20mine.ini for `-d mine -l 20`, as the authors' code finds it."""
    dataset = overrides.get("dataset")
    if not dataset or dataset in GENERATORS or catalog.get_paper_name(dataset):
        return None
    file_name = f"{overrides.get('labels_per_class', 20)}{dataset}.ini"
    candidates = Path("config") / file_name, CONFIG_DIRECTORY / file_name
    return next(filter(Path.is_file, candidates), None)


def _merge_data_keys(ini: dict[str, Any], overrides: Values, config: Path | None) -> dict[str, Any]:
    """Merge `overrides` into `ini`, the values of `config`, and validate the data keys.

    If `overrides` names other data, the ini's data keys are dropped, except that one table
    replaces only the same table. If neither names any data, the dataset is "demo".
    """
    involves_dataset = "dataset" in overrides or "dataset" in ini or "label_path" in ini
    if involves_dataset and {"dataset", "nodes", "edges"} & set(overrides):
        label_rate = re.search(r"train(\d+)\.txt$", ini.get("train_path", ""))
        ini = _omit_keys(ini, {*PATH_KEYS, *TABLE_KEYS, "n", "fdim", "class_num"})
        if label_rate and catalog.get_paper_name(overrides.get("dataset")):
            ini.setdefault("labels_per_class", label_rate[1])
    if "labels_per_class" in overrides and "train_path" in ini:
        raise InputError(
            f"{format_option('labelrate', python='labels_per_class')} has no effect, because "
            f"{config} sets train_path",
            parameter="labels_per_class",
            value=overrides["labels_per_class"],
        )
    values = {**ini, **overrides}
    _check_data_keys(values)
    if not DATASET_KEYS & set(values):
        values["dataset"] = "demo"
    return values


def _check_data_keys(values: Values) -> None:
    """Raise InputError if `values` has a data key that the reader of its data would ignore."""
    nodes_option = format_option("nodes")
    edges_option = format_option("edges")
    has_edges = "edges" in values or "link_table" in values
    has_tables = "nodes" in values or has_edges
    if has_tables and ("dataset" in values or "label_path" in values):
        raise InputError(
            f"specify either a dataset or {nodes_option} and {edges_option}, not both",
            parameter="dataset",
            value=values.get("dataset"),
        )
    dataset = str(values.get("dataset"))
    has_authors_layout = "label_path" in values or catalog.get_paper_name(values.get("dataset"))
    is_read_as_tables = get_graph_format(dataset) or exists(join(dataset, "nodes.parquet"))
    is_section = is_section_path(Path(dataset))
    for key, value in values.items():
        if is_section and key in TABLE_KEYS:
            continue
        if is_read_as_tables and key in TABLE_KEYS and (key != "labels" or not isdir(dataset)):
            continue
        if key in TABLE_KEYS and not has_tables:
            reason = (
                f"applies only to tables: pass {nodes_option} or {edges_option} "
                f"({format_option('array')} selects the arrays of a .npz or .mat file)"
            )
        elif key in {*EDGE_KEYS, "directed"} and has_tables and not has_edges:
            reason = f"has no effect without {edges_option}"
        elif key in ("text", "relation") and "nodes" not in values:
            reason = f"has no effect without {nodes_option}"
        elif key == "array" and not (dataset.lower().endswith((".npz", ".mat")) or isdir(dataset)):
            reason = f"applies only if {format_option('dataset')} is a .npz or .mat file"
        elif key.endswith("_path") and not has_authors_layout:
            reason = "is set, but label_path is not"
        else:
            continue
        raise InputError(f"{key} {reason}", parameter=key, value=value)


def _read_shipped_values(settings: Settings, source: DataSource, tuned: bool) -> dict[str, Any]:
    """Merge the ini files under config/ that apply to the model and to `source`."""
    # A user's class with the constructor of SFGCN also uses AM-GCN's files.
    is_amgcn = hasattr(get_method_class(settings.model), "model_class")
    directory = CONFIG_DIRECTORY / ("amgcn" if is_amgcn else str(settings.name))
    paper_name = catalog.get_paper_name(source.dataset)
    is_case_study = source.dataset in ("case1", "case2")
    use_published = (paper_name or is_case_study) and (directory / "published.ini").is_file()

    # Settings that were tuned with a dataset's labels never apply to a task that reads none.
    is_unsupervised = source.task in ("clustering", LINK_TASK)
    has_own_settings = (paper_name or source.label_path) and not is_unsupervised
    paths = [] if has_own_settings else [CONFIG_DIRECTORY / "own-data.ini"]
    if is_case_study and not is_unsupervised:
        paths.append(CONFIG_DIRECTORY / "case-studies.ini")
    if source.task != LINK_TASK:  # Its models share only their names with those of other tasks.
        paths.append(directory / ("published.ini" if use_published else "default.ini"))
    paths += [CONFIG_DIRECTORY / f"{source.task}.ini", directory / f"{source.task}.ini"]
    values: dict[str, Any] = {} if source.task in (None, "classification") else {"metric": "auto"}
    for path in filter(Path.is_file, paths):
        values |= read_ini(path)

    if paper_name:
        authors_values = _read_authors_ini(paper_name, source.labels_per_class or 20)
        # Other models take only the data keys from the authors' file, and kNN-GCN also takes k.
        values |= {
            key: value
            for key, value in authors_values.items()
            if (is_amgcn and not is_unsupervised)
            or key in DataSource.list_keys()
            or (key == "k" and settings.model == "knn-gcn")
        }
        if is_unsupervised:
            del values["labels_per_class"]
        elif tuned and (directory / f"{paper_name}.ini").is_file():
            values |= read_ini(directory / f"{paper_name}.ini")
    elif source.dataset in GENERATORS and not is_unsupervised:
        values["labels_per_class"] = 20

    # Keys of other models are dropped; the common ones are tested first, to avoid importing every
    # model. A key that no model reads is a mistake, and remains so that parsing reports it.
    values = _omit_keys(values, ["model"])
    common_keys = KNN_KEYS | OPTIMISER_KEYS | PROTOCOL_KEYS
    other_keys = [
        key
        for key in values
        if _is_unread(settings, key) and (key in common_keys or _list_readers(key))
    ]
    return _omit_keys(values, other_keys)


def _read_authors_ini(dataset: str, label_rate: int) -> dict[str, Any]:
    if label_rate not in catalog.LABEL_RATES:
        raise InputError(
            f"{dataset} has splits with 20, 40 and 60 labels per class, got {label_rate}; to draw "
            f"another split, pass the path of {dataset}.zip as {format_option('dataset')}",
            parameter="labels_per_class",
            value=label_rate,
        )
    values = read_ini(CONFIG_DIRECTORY / f"{label_rate}{dataset}.ini")
    return values | {"labels_per_class": label_rate}


def _resolve_knn(settings: Settings, source: DataSource, is_explicit: bool) -> Settings:
    """Replace knn = stored by paper if `source` has no kNN files, unless the user set it."""
    if settings.stored_k and not source.featuregraph_path:
        if not is_explicit:
            return settings.with_values({"knn": "paper"})
        path = Path(source.dataset or "")
        if not (source.dataset and (path.is_dir() or path.suffix.lower() == ".zip")):
            raise InputError(
                "knn = stored requires featuregraph_path; to build the graph, use "
                + format_option("knn", "paper", is_setting=True),
                parameter="knn",
                value="stored",
            )
    if settings.stored_k and settings.knn_metric == "heat":
        raise InputError(
            f"knn_metric = heat requires {format_option('knn', 'paper', is_setting=True)}, because "
            "the stored kNN files use cosine similarity",
            parameter="knn_metric",
            value="heat",
        )
    return settings
