"""Group testing: find the largest effects among many candidates with few evaluations."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from amgcn.runtime.arrays import Index

SURVIVING_FRACTION = 0.25  # of the groups, in each round


def screen_effects(
    candidates: Index, measure_groups: Callable[[list[Index]], NDArray], group_count: int
) -> tuple[NDArray, NDArray]:
    """Estimate each candidate's effect, in a number of rounds that is logarithmic in their count.

    Each round divides the remaining candidates into `group_count` contiguous groups, and keeps the
    groups with the largest absolute effects. The last round measures single candidates.

    Parameters
    ----------
    candidates : ndarray of shape (n_candidates,)
    measure_groups : callable
        Maps a list of groups of candidates to the joint effect of each group.
    group_count : int
        The number of groups in a round. Up to 1.5 times as many candidates form the last round.

    Returns
    -------
    effects : ndarray of shape (n_candidates,)
        A candidate that was eliminated has an equal share of its last group's effect.
    is_measured : ndarray of shape (n_candidates,)
        Whether the candidate's effect was measured on its own.
    """
    effects = np.zeros(len(candidates))
    is_measured = np.zeros(len(candidates), bool)
    remaining = np.arange(len(candidates))
    # A round of groups and a round of their survivors would cost about this many evaluations.
    max_direct_count = group_count * (1 + 2 * SURVIVING_FRACTION)
    while len(remaining):
        is_direct = len(remaining) <= max_direct_count
        groups = np.array_split(remaining, len(remaining) if is_direct else group_count)
        group_effects = measure_groups([candidates[group] for group in groups])
        for group, effect in zip(groups, group_effects, strict=True):
            effects[group] = effect / len(group)
            is_measured[group] = len(group) == 1
        ranking = np.argsort(-abs(group_effects), kind="stable")
        survivors = np.sort(ranking[: int(SURVIVING_FRACTION * group_count)])
        remaining = np.concatenate([groups[index] for index in survivors])
        remaining = remaining[~is_measured[remaining]]
    return effects, is_measured
