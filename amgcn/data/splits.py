"""Validation of a dataset's predefined splits, and random splits and folds.

Random splits use NumPy's frozen `RandomState` with a separate seed. They are therefore the same for
every run seed, method and NumPy version, and a search never validates on a later test node.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split, is_labelled, make_empty_index
from amgcn.data.graphs import validate_node_indices
from amgcn.data.time_splits import partition_by_time
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_examples, format_option
from amgcn.settings.source import DataSource

logger = logging.getLogger(__name__)

MAX_VALIDATION_SIZE = 500
HOLDOUT_FRACTION = 0.2
MIN_STRATUM_SIZE = 5  # the smallest that can be divided 60/20/20
# The accepted spellings of each part of a split.
PART_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
# The accepted names of an array or column that holds one part, as a mask or as row indices.
PART_NAMES = {
    part: [
        form.format(spelling)
        for form in ("{}_mask", "{}_masks", "{}_idx", "{}_index", "idx_{}", "is_{}", "{}_ids", "{}")
        for spelling in spellings
    ]
    for part, spellings in PART_SPELLINGS.items()
}


def validate_split(split: Split, labels: NDArray, origins: dict[str, str] | None = None) -> Split:
    """Validate `split`, and return it sorted and with each node only in the first of its parts.

    Parameters
    ----------
    split : Split
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_classes)
    origins : dict of str to str, optional
        The file of each part, for messages.
    """
    parts: dict[str, Index] = {}
    for part, nodes in split.get_parts().items():
        origin = (origins or {}).get(part, f"the {part} set")
        validate_node_indices(nodes, len(labels), origin)
        nodes = np.unique(nodes).astype(np.int64)
        for earlier_part, earlier_nodes in parts.items():
            if overlap := np.isin(nodes, earlier_nodes).sum():
                logger.info(f"{origin}: {overlap} {earlier_part} node(s) are left out of its score")
                nodes = np.setdiff1d(nodes, earlier_nodes)
        unlabelled = nodes[~is_labelled(labels[nodes])]
        if len(unlabelled) and not (part == "test" and len(unlabelled) == len(nodes)):
            raise InputError(
                f"{origin} has {len(unlabelled)} node(s) without a label (rows "
                f"{format_examples(unlabelled)}); only a test set may be unlabelled, and only "
                "in its entirety"
            )
        if part == "train" and not len(nodes):
            raise InputError(f"{origin} has no nodes")
        parts[part] = nodes
    return Split(**parts)


def parse_node_sets(array: NDArray, node_count: int, origin: str) -> list[NDArray]:
    """Return one array of row indices for each node set in `array`.

    Parameters
    ----------
    array : ndarray
        A 0/1 mask of any dtype, or row indices. A 2-D array is a stack of several sets.
    node_count : int
    origin : str
        Names `array` in error messages.
    """
    array = np.atleast_2d(array)
    if array.shape[1] != node_count and (len(array) == node_count or array.shape[1] == 1):
        array = array.T
    is_binary = np.isin(array, (0, 1)).all()
    if is_binary and array.shape[1] == node_count:
        return [np.flatnonzero(mask) for mask in array]
    if array.dtype == bool or (is_binary and array.shape[1] > 2):
        raise InputError(f"the {origin} mask has {array.shape[1]} entries for {node_count} nodes")
    return list(array)


def build_predefined_splits(parts: Mapping[str, NDArray], labels: NDArray) -> list[Split]:
    """Build validated splits from the masks or row indices in `parts`; see `parse_node_sets`.

    Without a "train" entry, the training set is the labelled nodes that are in no other part.
    """
    stacks = {part: parse_node_sets(array, len(labels), part) for part, array in parts.items()}
    split_count = max(map(len, stacks.values()), default=0)
    if any(len(stack) not in (1, split_count) for stack in stacks.values()):
        raise InputError("the train, validation and test masks differ in their number of splits")
    splits = []
    for index in range(split_count):
        nodes = {part: stack[index % len(stack)] for part, stack in stacks.items()}
        unused = np.setdiff1d(np.flatnonzero(is_labelled(labels)), np.hstack(list(nodes.values())))
        splits.append(validate_split(Split(**{"train": unused} | nodes), labels))
    return splits


def validate_group_separation(dataset: Dataset) -> None:
    """Raise `InputError` if a group of `dataset` has nodes in more than one part of a split."""
    groups = dataset.groups
    if groups is not None and any(_divides_groups(split, groups) for split in dataset.splits):
        raise InputError(
            "the dataset's split has a group in more than one part; omit "
            f"{format_option('group')} to keep the split, or pass its column to "
            f"{format_option('ignore')} to draw a new split",
            parameter="group",
        )


def _divides_groups(split: Split, groups: Index) -> bool:
    codes = np.concatenate([np.unique(groups[nodes]) for nodes in split.get_parts().values()])
    return len(np.unique(codes)) < len(codes)


def can_split_by_group(sections: Index, labels: NDArray, splits: list[Split]) -> bool:
    """Return whether the splits can keep each tissue section in one part, and log if not.

    The spatial graph requires the sections even then, so this is not an error as for other groups.

    Parameters
    ----------
    sections : ndarray of shape (n_nodes,)
        The section code of each node.
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_classes)
    splits : list of Split
        The predefined splits, if any.
    """
    section_count = len(np.unique(sections[is_labelled(labels)]))
    if any(_divides_groups(split, sections) for split in splits):
        reason = "the dataset's split divides a section"
    elif not splits and 0 < section_count < len(PART_SPELLINGS):
        reason = f"only {section_count} section(s) have labels"
    elif any(not len(split.validation) and np.ptp(sections[split.train]) == 0 for split in splits):
        reason = "all training nodes are in one section"
    else:
        return True
    logger.info(f"{reason}, so nodes are held out individually instead of by section")
    return False


def _list_eligible_nodes(dataset: Dataset) -> Index:
    return np.setdiff1d(
        np.flatnonzero(dataset.labelled), dataset.excluded_nodes, assume_unique=True
    )


def _permute_with_seed(items: Index | int, seed: int) -> Index:
    return np.random.RandomState(seed % 2**32).permutation(items)


def _concatenate_sorted(arrays: Sequence[Index]) -> Index:
    return np.sort(np.concatenate([make_empty_index(), *arrays]))


def _assign_strata(labels: NDArray) -> Index:
    """Return each node's stratum: its class, its rarest label, or its target's quantile bin."""
    if labels.dtype.kind != "f":
        return labels
    if labels.ndim == 2:
        strata = np.where(labels == 1, labels.sum(axis=0), np.inf).argmin(axis=1)
        # Many small strata would skew the proportions, so they are then merged.
        is_small = np.bincount(strata)[strata] < MIN_STRATUM_SIZE
        return np.where(is_small, -1, strata) if is_small.mean() > 0.1 else strata
    ranks = labels.argsort(kind="stable").argsort()
    return ranks * np.clip(len(labels) // 20, 1, 10) // len(labels)


def _partition_by_stratum(nodes: Index, labels: NDArray, seed: int) -> list[Index]:
    """Return the `nodes` of each stratum, shuffled."""
    shuffled = _permute_with_seed(nodes, seed)
    strata = _assign_strata(labels[shuffled])
    order = np.argsort(strata, kind="stable")
    return np.split(shuffled[order], np.flatnonzero(np.diff(strata[order])) + 1)


def _partition_by_group(
    nodes: Index, labels: NDArray, groups: Index, fractions: Sequence[float], seed: int
) -> list[Index]:
    """Partition `nodes` in proportion to `fractions`, assigning entire groups greedily."""
    shuffled = _permute_with_seed(nodes, seed)
    _, first_positions, group_codes, sizes = np.unique(
        groups[shuffled], return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < len(fractions):
        raise InputError(
            f"a split into {len(fractions)} parts requires as many groups, but the labelled nodes "
            f"are in {len(sizes)} group(s)"
        )
    order = _permute_with_seed(len(sizes), seed)
    # A group has the stratum of its first node, which is exact if all its nodes share a stratum.
    strata = _assign_strata(labels[shuffled])[first_positions[order]]
    order = order[np.argsort(strata, kind="stable")]
    loads = np.zeros(len(fractions))  # each part's node count, divided by its fraction
    assignments = np.zeros(len(sizes), dtype=np.int64)
    # A large group could overfill a small part, so those go first, to the largest deficit.
    target_sizes = len(nodes) * np.array(fractions) / sum(fractions)
    is_large = sizes[order] > max(2 * np.median(sizes), target_sizes.min() / 10)
    for group in sorted(order[is_large], key=lambda group: -sizes[group]):
        assignments[group] = np.argmax(target_sizes - loads * fractions)
        loads[assignments[group]] += sizes[group] / fractions[assignments[group]]
    for group in order[~is_large]:
        assignments[group] = np.argmin(loads)
        loads[assignments[group]] += sizes[group] / fractions[assignments[group]]
    return [np.sort(shuffled[assignments[group_codes] == part]) for part in range(len(fractions))]


def _get_holdout_count(size: int, fraction: float) -> int:
    """Return `fraction` of a stratum's `size`: at least 1 if `size` >= 3, and otherwise 0."""
    return min(size - 1, max(1, round(size * fraction))) if size >= 3 and fraction else 0


def _log_small_classes(dataset: Dataset, train: Sequence[Index], per_class: int | None) -> None:
    descriptions = [
        f"{dataset.classes[dataset.labels[nodes[0]]]} ({len(nodes)})"
        for nodes in train
        if 0 < len(nodes) < (per_class or 0)
    ]
    if descriptions:
        logger.info(
            f"{len(descriptions)} class(es) have fewer than {per_class} training nodes: "
            f"{format_examples(descriptions)}"
        )


def limit_training_nodes(dataset: Dataset, split: Split, per_class: int | None, seed: int) -> Split:
    """Return `split` with at most `per_class` training nodes in each class, drawn with `seed`."""
    strata = _partition_by_stratum(split.train, dataset.labels, seed)
    train = [nodes[:per_class] for nodes in strata]
    _log_small_classes(dataset, train, per_class)
    return replace(split, train=_concatenate_sorted(train))


def draw_split(dataset: Dataset, per_class: int | None, seed: int) -> Split:
    """Draw a stratified split of the labelled nodes that keeps each group in one part.

    If `dataset` has times, the parts are consecutive periods instead, in the proportions 60/20/20.

    Parameters
    ----------
    dataset : Dataset
    per_class : int or None
        If None, the proportions are 60/20/20. Otherwise, the number of training nodes per class;
        without groups, up to 500 nodes are then for validation and the remainder for testing.
    seed : int
    """
    nodes = _list_eligible_nodes(dataset)
    fractions = 1 - 2 * HOLDOUT_FRACTION, HOLDOUT_FRACTION, HOLDOUT_FRACTION
    if dataset.times is not None:
        split = Split(*partition_by_time(nodes, dataset.times, fractions))
        return limit_training_nodes(dataset, split, per_class, seed)
    if dataset.groups is not None:
        split = Split(*_partition_by_group(nodes, dataset.labels, dataset.groups, fractions, seed))
        return limit_training_nodes(dataset, split, per_class, seed)
    fraction = (
        min(HOLDOUT_FRACTION, MAX_VALIDATION_SIZE / len(nodes)) if per_class else HOLDOUT_FRACTION
    )
    partitions = []
    for stratum in _partition_by_stratum(nodes, dataset.labels, seed):
        validation_count = _get_holdout_count(len(stratum), fraction)
        remaining_count = len(stratum) - validation_count
        if not per_class:
            test_count = validation_count
        elif per_class < remaining_count:
            test_count = remaining_count - per_class
        else:
            test_count = _get_holdout_count(remaining_count, 0.25)
        partitions.append(np.split(stratum, [validation_count, len(stratum) - test_count]))
    validation, train, test = zip(*partitions, strict=True)
    _log_small_classes(dataset, train, per_class)
    return Split(*map(_concatenate_sorted, (train, validation, test)))


def hold_out_validation(
    split: Split,
    labels: NDArray,
    fraction: float,
    seed: int,
    groups: Index | None = None,
    times: NDArray | None = None,
) -> Split:
    """Return `split` with a `fraction` of its training nodes as the validation set.

    The nodes are stratified by `labels`. With `groups`, only entire groups are moved. With
    `times`, they are the latest nodes.
    """
    fractions = 1 - fraction, fraction
    if times is not None and fraction:
        _, validation = partition_by_time(split.train, times, fractions)
    elif groups is not None and fraction:
        _, validation = _partition_by_group(split.train, labels, groups, fractions, seed)
    else:
        strata = _partition_by_stratum(split.train, labels, seed)
        validation = _concatenate_sorted(
            [nodes[: _get_holdout_count(len(nodes), fraction)] for nodes in strata]
        )
    return Split(np.setdiff1d(split.train, validation), validation, split.test)


def make_scoring_split(dataset: Dataset) -> Split:
    """Return the split of a clustering, in which every labelled node is a test node."""
    return Split(make_empty_index(), test=np.flatnonzero(dataset.labelled))


def ensure_validation(dataset: Dataset, split: Split, seed: int) -> Split:
    """Return `split` with a validation set, drawn with `seed` if it has none.

    The set is up to 500 labelled nodes that no split of `dataset` uses. If there are too few of
    those, or if `dataset` has times, it is held out from the training nodes.
    """
    if len(split.validation) or dataset.task == "clustering":
        return split
    parts = (nodes for other in (split, *dataset.splits) for nodes in (other.train, other.test))
    used_nodes = np.concatenate([dataset.reserved_nodes, *parts])
    groups = np.arange(dataset.node_count) if dataset.groups is None else dataset.groups
    candidates = _list_eligible_nodes(dataset)
    candidates = candidates[~np.isin(groups[candidates], groups[used_nodes])]
    # A class without training nodes cannot inform model selection. The authors' splits are exempt,
    # because all their label rates share one validation set.
    if dataset.task == "classification" and not len(dataset.reserved_nodes):
        candidates = candidates[np.isin(dataset.labels[candidates], dataset.labels[split.train])]
    if dataset.times is None and len(candidates) >= (len(dataset.classes) or len(split.train) / 10):
        validation = _permute_with_seed(candidates, seed)[:MAX_VALIDATION_SIZE]
        return replace(split, validation=np.sort(validation))
    split = hold_out_validation(
        split, dataset.labels, HOLDOUT_FRACTION, seed, dataset.groups, dataset.times
    )
    if not len(split.validation):
        raise InputError(
            f"{len(split.train)} training node(s) are too few to hold out a validation set; "
            f"use {format_option('select', 'last', is_setting=True)}",
            parameter="select",
        )
    logger.info(f"{len(split.validation)} training nodes are held out for validation")
    return split


def get_run_split(dataset: Dataset, source: DataSource, run_index: int) -> Split:
    """Return the split for `run_index`: a predefined one in rotation, or else a new random one.

    Run 0 has the same split as a single run.
    """
    if dataset.splits and not dataset.has_drawn_splits:
        split = dataset.splits[run_index % len(dataset.splits)]
    else:
        split = draw_split(dataset, source.labels_per_class, source.split_seed + run_index)
    return ensure_validation(dataset, split, source.split_seed)


def make_folds(dataset: Dataset, fold_count: int, seed: int) -> list[Split]:
    """Return `fold_count` splits with validation sets, which test each labelled node once.

    If `dataset` has times, they are a rolling backtest instead: of `fold_count` + 1 periods, each
    but the first is tested by a split that trains and validates on all the earlier ones.
    """
    nodes = _list_eligible_nodes(dataset)
    if not 2 <= fold_count <= len(nodes):
        raise InputError(
            f"{format_option('folds')} must be from 2 to the {len(nodes)} labelled nodes, "
            f"got {fold_count}",
            parameter="folds",
            value=fold_count,
        )
    if dataset.times is not None:
        periods = partition_by_time(nodes, dataset.times, [1] * (fold_count + 1))
        return [
            hold_out_validation(
                Split(_concatenate_sorted(periods[:index]), test=periods[index]),
                dataset.labels,
                HOLDOUT_FRACTION,
                seed,
                times=dataset.times,
            )
            for index in range(1, fold_count + 1)
        ]
    if dataset.groups is None:
        order = np.concatenate(_partition_by_stratum(nodes, dataset.labels, seed))
        tests = [np.sort(order[fold::fold_count]) for fold in range(fold_count)]
    else:
        tests = _partition_by_group(nodes, dataset.labels, dataset.groups, [1] * fold_count, seed)
    splits = [Split(np.setdiff1d(nodes, test), test=test) for test in tests]
    splits = [
        hold_out_validation(split, dataset.labels, HOLDOUT_FRACTION, seed, dataset.groups)
        for split in splits
    ]
    if not all(len(split.validation) for split in splits):
        raise InputError(
            f"{len(nodes)} labelled nodes are too few for {fold_count} folds with validation sets",
            parameter="folds",
            value=fold_count,
        )
    return splits
