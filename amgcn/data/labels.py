"""Encoding of raw labels as class indices, multi-label indicator rows or regression targets."""

import logging
import re
from collections import Counter
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.dataset import MAX_CLASSES, UNLABELLED
from amgcn.data.placeholders import (
    PLACEHOLDER_WORDS,
    SMALL_CLASS_COUNT,
    LabelOptions,
    find_class_placeholders,
    find_target_sentinels,
)
from amgcn.data.values import (
    MISSING_VALUES,
    factorize_canonical,
    factorize_values,
    make_index_names,
    normalize_text,
    parse_number,
)
from amgcn.runtime.errors import IS_COMMAND_LINE, InputError, format_examples, format_option
from amgcn.runtime.memory import require_memory

logger = logging.getLogger(__name__)

QUOTED_ITEM_PATTERN = re.compile(r"""'([^']*)'|"([^"]*)\"""")


def encode_labels(
    labels: Any,
    origin: str,
    options: LabelOptions,
    node_count: int | None = None,
    separator: str | None = None,
) -> tuple[NDArray, list[str]]:
    """Encode raw labels for `options.task`.

    Parameters
    ----------
    labels : ndarray or sparse array of shape (n_nodes,) or (n_nodes, n_classes)
        One cell per node, or a 0/1 matrix.
    origin : str
        Names the labels in messages.
    options : LabelOptions
    node_count : int, optional
        If it is 1, a matrix of one row is that node's indicator row, and not a row vector.
    separator : str, optional
        The delimiter within a multi-label cell. By default, it is inferred from all cells.

    Returns
    -------
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_classes)
        In the format of `Dataset.labels`.
    classes : list of str
        The sorted class names.
    """
    if labels.ndim == 2 and (labels.shape[1] == 1 or (labels.shape[0] == 1 and node_count != 1)):
        labels = (labels.toarray() if sp.issparse(labels) else labels).ravel()
    if labels.ndim != 1:
        return _encode_matrix(labels, origin, options)
    if options.task == "regression":
        return _parse_targets(labels, origin, options), []
    if options.task == "multi-label":
        return _encode_label_lists(labels, origin, options, separator)
    codes, names = factorize_canonical(labels)
    class_indices, classes = _index_classes(names, origin, options)
    if not options.is_prediction:
        _validate_classes(classes, int((class_indices[codes] >= 0).sum()), origin, options)
    return class_indices[codes], classes


def _encode_label_lists(
    labels: NDArray, origin: str, options: LabelOptions, separator: str | None
) -> tuple[NDArray, list[str]]:
    codes, cells = factorize_canonical(labels)
    if labels.dtype == object and any(
        isinstance(cell, list | tuple | set | np.ndarray) for cell in labels
    ):
        separator = ";"  # `to_text` has joined their items with it
    model_classes = set(options.model_classes or ())
    separator = separator or _infer_separator(cells, model_classes)
    item_lists = [
        [cell] if cell in model_classes else _split_items(cell, separator) for cell in cells
    ]
    item_codes, names = factorize_canonical([item for items in item_lists for item in items])
    class_indices, classes = _index_classes(names, origin, options)
    _validate_matrix_size(len(codes), len(classes), origin)
    rows = np.repeat(np.arange(len(cells)), list(map(len, item_lists)))
    # Placeholders have the index -1, so they set an extra last column.
    matrix = np.zeros((len(cells), len(classes) + 1), np.float32)
    matrix[rows, class_indices[item_codes]] = 1
    matrix[matrix[:, -1] > matrix[:, :-1].sum(axis=1)] = np.nan
    return matrix[codes, :-1], classes


def _find_delimiter(text: str, default: str) -> str:
    return next((delimiter for delimiter in ";|," if delimiter in text), default)


def _infer_separator(cells: list[str], model_classes: set[str]) -> str:
    """Return one separator for all `cells`; other delimiters are then part of the label names."""
    cells = [cell for cell in cells if cell not in model_classes]
    if delimiter := _find_delimiter("".join(cells), default=""):
        return delimiter
    # Spaces separate numbers, and words that also occur alone or in other combinations.
    counts = Counter(word for cell in cells for word in set(cell.split()))
    words = {word for cell in cells if " " in cell for word in cell.split()}
    is_list = all(word.isdecimal() or counts[word] > 1 or word in model_classes for word in words)
    return " " if words and is_list else ";"


def _split_items(cell: str, separator: str) -> list[str]:
    """Return the labels in `a;b`, `['a', 'b']` or `[1 2]`. A blank `cell` has one blank label."""
    if not cell:
        return [""]
    if cell[0] + cell[-1] in ("[]", "{}"):
        cell = cell[1:-1]
        if not QUOTED_ITEM_PATTERN.sub("", cell).strip(" ,;\n"):
            return [item for groups in QUOTED_ITEM_PATTERN.findall(cell) for item in groups if item]
        separator = _find_delimiter(cell, default=" ")
    return list(filter(None, (item.strip(" '\"") for item in cell.split(separator))))


def _index_classes(
    names: list[str], origin: str, options: LabelOptions
) -> tuple[NDArray, list[str]]:
    """Return the class index (or `UNLABELLED`) of each of the distinct `names`, and the classes."""
    placeholders = find_class_placeholders(list(filter(None, names)), origin, options)
    classes = sorted(set(names) - {"", *placeholders}, key=_get_sort_key)
    index_by_class = {name: index for index, name in enumerate(classes)}
    return np.array([index_by_class.get(name, UNLABELLED) for name in names], np.int64), classes


def _get_sort_key(name: str) -> tuple[bool, float, str]:
    """Order numeric class names by value, before the other names in lexical order."""
    number = float(name) if name.isdecimal() else parse_number(name)
    return number is None, number or 0, name


def _validate_classes(
    classes: list[str], labelled_count: int, origin: str, options: LabelOptions
) -> None:
    """Reject `classes` that look like measurements, label lists or ids.

    If `options.task` is set, only fractional measurements are rejected.
    """
    parsed = (parse_number(name.replace(",", ".")) for name in classes)
    numbers = [number for number in parsed if number is not None]
    is_mostly_unique = len(classes) > max(SMALL_CLASS_COUNT, labelled_count / 2)
    suggests_flags = IS_COMMAND_LINE.get() and not options.task
    task_hint = " (--task classification accepts them as classes)" if suggests_flags else ""
    column_hint = "; select the class column with --label" if suggests_flags else ""
    if len(numbers) == len(classes) > SMALL_CLASS_COUNT:
        is_enumeration = 0 <= numbers[0] <= 1 and numbers[-1] < 1.1 * len(numbers)
        is_categorical = options.task or (is_enumeration and not is_mostly_unique)
        if any(number % 1 for number in numbers) or not is_categorical:
            raise InputError(
                f"{origin} holds continuous measurements, not classes: {len(classes):,} numbers "
                f"from {classes[0]} to {classes[-1]}; "
                f"use {format_option('task', 'regression')}{task_hint}{column_hint}",
                parameter="task",
                value=options.task,
            )
        if suggests_flags:
            logger.info(
                f"{origin}: {len(classes)} distinct numbers are read as classes; "
                f"use {format_option('task', 'regression')} if they are quantities"
            )
    if options.task:
        return
    item_lists = {name: _split_items(name, _find_delimiter(name, ";")) for name in classes}
    item_counts = Counter(item for items in item_lists.values() for item in set(items))
    for name, items in item_lists.items():
        if len(items) > 1 and (
            re.search(r"[;|]|^\[", name) or all(item_counts[item] > 1 for item in items)
        ):
            raise InputError(
                f"{origin} gives a node several labels, such as {format_examples([name])}; "
                f"use {format_option('task', 'multi-label')}{task_hint}",
                parameter="task",
            )
    if len({tuple(sorted(re.split(r"\b[ +/&]+\b", name))) for name in classes}) < len(classes):
        raise InputError(
            f"{origin} has labels that differ only in word order; if each word is a label, "
            f"join them with ; and use {format_option('task', 'multi-label')}{task_hint}",
            parameter="task",
        )
    if is_mostly_unique:
        raise InputError(
            f"{origin} has {len(classes):,} distinct labels for {labelled_count:,} nodes "
            f"({format_examples(classes, 3)}), so they look like ids{column_hint}{task_hint}",
            parameter="task",
        )


def _parse_targets(labels: NDArray, origin: str, options: LabelOptions) -> NDArray:
    """Return float64 regression targets of shape (n_nodes,), with NaN for unlabelled nodes."""
    codes, cells = factorize_values(labels)
    placeholders = MISSING_VALUES | {normalize_text(options.unlabelled or "")}
    if options.is_prediction:
        placeholders |= PLACEHOLDER_WORDS
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        try:
            values[index] = np.nan if normalize_text(cell) in placeholders else float(cell)
        except ValueError:
            raise InputError(
                f"{origin}: regression targets must be numbers, got {cell[:40]!r}; if that "
                f"means unlabelled, pass {format_option('unlabelled', cell[:40])}",
                parameter="unlabelled",
                value=options.unlabelled,
            ) from None
    if np.isinf(values).any():
        raise InputError(f"{origin}: regression targets must be finite, but one is infinite")
    targets = values[codes]
    sentinels = find_target_sentinels(targets) if options.unlabelled is None else []
    for sentinel in sentinels:
        if not options.is_prediction:
            raise options.build_placeholder_error(origin, f"{sentinel:.12g}")
        targets[targets == sentinel] = np.nan
        logger.info(
            f"{origin}: {sentinel:.12g} means unlabelled "
            f"({format_option('unlabelled', '')} keeps it as a target)"
        )
    return targets


def _validate_matrix_size(node_count: int, class_count: int, origin: str) -> None:
    if class_count > MAX_CLASSES:
        raise InputError(f"{origin} has {class_count:,} labels, over the limit of {MAX_CLASSES:,}")
    byte_count = 8 * node_count * class_count
    require_memory(byte_count, f"the label matrix of {origin}", "use fewer labels")


def _encode_matrix(matrix: Any, origin: str, options: LabelOptions) -> tuple[NDArray, list[str]]:
    """Encode a 0/1 `matrix` of shape (n_nodes, n_classes).

    A row of NaN, -1 or `options.unlabelled` is unlabelled, as is a row of zeros in classification.
    """
    if matrix.ndim != 2 or options.task == "regression":
        raise InputError(f"{origin} must have one label per node, got shape {matrix.shape}")
    _validate_matrix_size(matrix.shape[0], matrix.shape[1], origin)
    try:
        matrix = (matrix.toarray() if sp.issparse(matrix) else matrix).astype(np.float32)
    except ValueError, TypeError:
        raise InputError(f"{origin} has several columns, which must hold 0 and 1") from None
    placeholder = parse_number(options.unlabelled or "") or -1
    is_unlabelled = (np.isnan(matrix) | (matrix == -1) | (matrix == placeholder)).all(axis=1)
    if not np.isin(matrix[~is_unlabelled], (0, 1)).all():
        raise InputError(
            f"{origin} has several columns, so each row must hold only 0 and 1, or only missing "
            f"values; {format_option('unlabelled', 'VALUE')} sets the value that means missing",
            parameter="unlabelled",
            value=options.unlabelled,
        )
    matrix[is_unlabelled] = np.nan
    if options.task == "multi-label":
        return matrix, make_index_names(matrix.shape[1])
    if (matrix.sum(axis=1) > 1).any():
        raise InputError(
            f"{origin} gives a node several labels; use {format_option('task', 'multi-label')}",
            parameter="task",
            value=options.task,
        )
    class_indices = np.where(matrix.sum(axis=1) == 1, matrix.argmax(axis=1), np.nan)
    return encode_labels(class_indices, origin, LabelOptions("classification", unlabelled=""))
