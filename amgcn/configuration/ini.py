"""Reading and writing of ini files, and resolution of the paths in them."""

import configparser
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from amgcn.data import catalog
from amgcn.data.synthetic import GENERATORS
from amgcn.data.text import open_text
from amgcn.runtime.errors import InputError
from amgcn.settings.kinds import Names
from amgcn.settings.source import DataSource, split_type_prefix

PATH_KEYS = {"dataset", "nodes", "edges", "labels", "link_table"} | {
    key for key in DataSource.list_keys() if key.endswith("_path")
}
TYPED_PATH_KEYS = {"nodes", "edges", "labels", "link_table"}  # they accept TYPES=FILE
LIST_KEYS = {name for name, key in DataSource.get_keys().items() if isinstance(key, Names)}
VALUE_PATTERN = re.compile(
    r"""
    (?: json (?P<json> ".*?(?<!\\)(?:\\\\)*" )      # json"...", with JSON's escapes
      | (?P<quote>["']) (?P<quoted>.*?) (?P=quote)  # quoted, so that # and ; are literal
      | [#;]\s.*                                    # only a comment
      | (?P<plain>.*?)                              # anything else
    ) (?:\s+[#;].*)?                                # a trailing comment
    """,
    re.VERBOSE,
)


def read_ini(path: Path) -> dict[str, Any]:
    """Read the keys of both sections of the ini file `path`.

    Returns
    -------
    dict
        Each value is a string, or a tuple of strings for a key in `LIST_KEYS`. Paths are absolute.
    """
    parser = configparser.ConfigParser(interpolation=None)
    try:
        with open_text(path) as file:
            parser.read_file(_normalise_lines(file), str(path))
    except configparser.Error as error:
        raise InputError(f"{path} is not a valid ini file: {error.message}") from error
    values: dict[str, Any] = {}
    for section in parser.sections():
        if section.strip().lower() not in ("model_setup", "data_setting"):
            raise InputError(
                f"{path}: unknown section [{section}]; expected [Model_Setup] or [Data_Setting]"
            )
        for key, value in parser.items(section):
            if key in values and key not in parser.defaults():
                raise InputError(f"{path}: {key} is set twice", parameter=key, value=value)
            lines = tuple(_parse_value(line, path) for line in value.split("\n"))
            values[key] = lines if key in LIST_KEYS else "\n".join(lines)
    if not values:
        raise InputError(f"{path} has no settings under [Model_Setup] or [Data_Setting]")
    return resolve_paths(values, path.parent)


def format_ini(model: Mapping[str, Any], data: Mapping[str, Any], comment: str) -> str:
    """Return the text of an ini file that `read_ini` reads back.

    Parameters
    ----------
    model, data : mapping
        The values of [Model_Setup] and of [Data_Setting]. An empty section is omitted.
    comment : str
        Text to place above them as comment lines.
    """
    parser = configparser.ConfigParser(interpolation=None)
    for section, values in ("Model_Setup", model), ("Data_Setting", data):
        if values:
            parser[section] = {key: _format_value(value) for key, value in values.items()}
    buffer = io.StringIO()
    parser.write(buffer)
    header = "".join(f"# {line}\n" for line in comment.splitlines())
    return header + buffer.getvalue().rstrip() + "\n"


def resolve_paths(values: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return a copy of `values` in which the values of `PATH_KEYS` are absolute.

    A relative path is looked up in `base_directory`, and then in the working directory.
    """
    resolved = dict(values)
    for key in PATH_KEYS & set(values):
        names = values[key]
        if isinstance(names, str):
            names = names.splitlines() if key in {*LIST_KEYS, "nodes"} else [names]
        if key == "featuregraph_path":  # The value is a prefix, which "{k}.txt" completes.
            path = _resolve_path(names[0] + "0.txt", base_directory, match_parent=True)
            resolved[key] = path.removesuffix("0.txt")
        elif key != "dataset" or not _is_dataset_name(names[0]):
            resolve = _resolve_typed_path if key in TYPED_PATH_KEYS else _resolve_path
            paths = tuple(resolve(name, base_directory) for name in names if name)
            resolved[key] = paths if key in LIST_KEYS else "\n".join(paths)
    return resolved


def _resolve_typed_path(value: str, base_directory: Path) -> str:
    """Return FILE or TYPES=FILE with an absolute path. An existing file's name may contain "="."""
    prefix, name = split_type_prefix(value)
    if not prefix or (base_directory / value).exists():
        return _resolve_path(value, base_directory)
    return f"{prefix}={_resolve_path(name, base_directory)}"


def _resolve_path(name: str, base_directory: Path, match_parent: bool = False) -> str:
    """Return `name` as an absolute path. With `match_parent`, only its directory need exist."""
    name = os.path.expanduser(name if Path(name).exists() else name.replace("\\", "/"))
    candidates = [directory.resolve() / name for directory in (base_directory, Path.cwd())]
    matches = [path for path in candidates if (path.parent if match_parent else path).exists()]
    # An existing directory of a paper dataset matches even if it lacks the file, so that files
    # from two copies of the dataset are never mixed.
    matches += [
        path
        for path in candidates
        if (directory := catalog.find_dataset_directory(path)) and directory.exists()
    ]
    return os.path.normpath((matches or candidates)[0])


def _is_dataset_name(dataset: str) -> bool:
    """Return whether `dataset` is a built-in or PyTorch Geometric name, and not a path."""
    return bool(
        dataset in GENERATORS
        or catalog.get_paper_name(dataset)
        or dataset.startswith(catalog.PYG_PREFIX)
    )


def _normalise_lines(lines: Iterable[str]) -> Iterator[str]:
    """Remove comments after section headers, and the indentation of headers and keys.

    configparser would read an indented key as a continuation of the preceding value. After the key
    nodes, an indented TYPE=FILE is such a continuation.
    """
    key = ""
    for line in lines:
        line = re.sub(r"^(\s*\[[^]]*\])\s*[#;].*", r"\1", line)
        match = re.match(r"\s*(\[|\w\w+(?=\s*:)|\w+(?=\s*=))", line)
        is_typed_path = key == "nodes" and re.match(r"\s+\w+=", line)
        if match and not (is_typed_path and match[1].lower() not in DataSource.list_keys()):
            key = match[1].lower()
            line = line.lstrip()
        yield line


def _parse_value(line: str, path: Path) -> str:
    """Return one `line` of a value without its quotes and comment. Errors name `path`."""
    match = VALUE_PATTERN.fullmatch(line)
    assert match is not None  # The last alternative matches any line.
    try:
        return (
            json.loads(match["json"]) if match["json"] else match["quoted"] or match["plain"] or ""
        )
    except ValueError as error:
        raise InputError(f"{path}: {line} is not a valid JSON string") from error


def _format_value(value: Any) -> str:
    """Return `value` in the simplest form that `_parse_value` reads back, one item per line."""
    if isinstance(value, tuple | list):
        return "\n".join(map(_format_value, value))
    text = str(value)
    if not text.isprintable() or '"' in text:
        return f"json{json.dumps(text)}"
    # Plain text must not resemble a key, contain a comment character or end with a space.
    is_plain = re.fullmatch(r"(?!\w\w+\s*:|\w+\s*=)[\w./\\+-][^#;]*(?<! )", text)
    return text if is_plain else f'"{text}"'
