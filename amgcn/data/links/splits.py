"""Splits of the links into training, validation and test links. A `Split` holds link indices."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Split
from amgcn.data.links.pairs import PairSpace
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option

TEST_FRACTION = 0.1
VALIDATION_FRACTION = 0.1  # of the links that are not test links
MAX_VALIDATION_COUNT = 100_000
MIN_TRAINING_COUNT = 10


def compute_positions(
    links: Index, space: PairSpace, times: NDArray | None, rng: np.random.Generator
) -> NDArray:
    """Return each link's position in [0, 1) in the order in which links are split.

    That is the order of `times` or, without them, a random order. Links that must stay together
    share a position: those with one time, or else the two directions of a pair.
    """
    if times is not None:
        return np.sort(times).searchsorted(times) / max(len(links), 1)
    if not space.is_directed:
        return rng.permutation(len(links)) / max(len(links), 1)
    keys = space._replace(is_symmetric=True).encode_pairs(links)
    distinct_keys, groups = np.unique(keys, return_inverse=True)
    return rng.permutation(len(distinct_keys))[groups] / max(len(distinct_keys), 1)


def _select_last(positions: NDArray, fraction: float) -> NDArray:
    """Return a mask of about `fraction` of `positions`: the highest, but at least one value."""
    if not fraction or not len(positions):
        return np.zeros(len(positions), bool)
    index = len(positions) - max(1, round(fraction * len(positions)))
    threshold = np.partition(positions, index)[index]
    if threshold == positions.min():  # One time holds all the earlier links.
        return positions > threshold
    return positions >= threshold


def hold_out_links(
    positions: NDArray, known: Index, test: Index, fraction: float = VALIDATION_FRACTION
) -> Split:
    """Return the split whose validation links are the last `fraction` of the links `known`."""
    fraction = min(fraction, MAX_VALIDATION_COUNT / max(len(known), 1))
    is_validation = _select_last(positions[known], fraction)
    return Split(known[~is_validation], known[is_validation], test)


def draw_link_split(
    positions: NDArray,
    test_fraction: float = TEST_FRACTION,
    validation_fraction: float = VALIDATION_FRACTION,
) -> Split:
    """Return the split whose test links have the highest `positions`."""
    is_test = _select_last(positions, test_fraction)
    known = np.flatnonzero(~is_test)
    return hold_out_links(positions, known, np.flatnonzero(is_test), validation_fraction)


def make_link_folds(positions: NDArray, fold_count: int, is_temporal: bool) -> list[Split]:
    """Return `fold_count` splits, each with one interval of `positions` as its test links.

    Without times, every link is tested once. If `is_temporal`, the intervals cover the later half
    of the links, and each fold trains on the links before its own.
    """
    if not 2 <= fold_count <= len(positions):
        raise InputError(
            f"{format_option('folds')} must be from 2 to the number of links, {len(positions):,}, "
            f"got {fold_count}",
            parameter="folds",
            value=fold_count,
        )
    rng = np.random.default_rng(fold_count)
    splits = []
    for start, stop in pairwise(np.linspace(0.5 if is_temporal else 0, 1, fold_count + 1)):
        is_test = (positions >= start) & (positions < stop)
        if not is_test.any():
            raise InputError(
                f"{format_option('folds', fold_count)} leaves a fold without test links, because "
                f"there are too few {'distinct times' if is_temporal else 'links'}",
                parameter="folds",
                value=fold_count,
            )
        known = np.flatnonzero(positions < start if is_temporal else ~is_test)
        order = positions if is_temporal else (positions + rng.random()) % 1
        splits.append(hold_out_links(order, known, np.flatnonzero(is_test)))
    return splits


def require_enough_links(split: Split, name: str, is_temporal: bool) -> None:
    """Raise InputError if `split`, of the dataset `name`, has too few links to train on."""
    if len(split.train) >= MIN_TRAINING_COUNT and len(split.validation):
        return
    sizes = [len(links) for links in split.get_parts().values()]
    hint = "; links with one time stay in one part" if is_temporal else ""
    raise InputError(
        f"{name} has too few links: link prediction requires at least {MIN_TRAINING_COUNT} "
        f"training links and 1 validation link, but its {sum(sizes):,} link(s) give "
        f"{sizes[0]:,} and {sizes[1]:,}{hint}",
        parameter="links",
        value=sum(sizes),
    )
