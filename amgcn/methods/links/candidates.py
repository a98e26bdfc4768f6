"""Each node's best new links: by scoring all pairs, or else by a search of measured recall."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.methods.links.base import LinkMethod
from amgcn.methods.links.problem import LinkProblem
from amgcn.runtime.arrays import Index
from amgcn.runtime.progress import track_progress
from amgcn.runtime.scratch import iterate_slices

PAIR_BLOCK_SIZE = 2**18
PROPOSAL_BUDGET = 4 * 10**6  # pairs, for all sources
MIN_PROPOSAL_RATIO = 2  # to the number of candidates
MAX_PROPOSAL_RATIO = 12
MIN_RECALL_NODES = 10
MAX_RECALL_NODES = 100
SCORE_TOLERANCE = 1e-4  # Logits of one pair may differ by this much between two batches.


class Candidates(NamedTuple):
    """The best new links, sorted by source and then by rank.

    Attributes
    ----------
    pairs : ndarray of shape (n_candidates, 2)
    logits : ndarray of shape (n_candidates,)
    ranks : ndarray of shape (n_candidates,)
        From 1 for each source.
    summary : dict
        The "candidates" object of run.json.
    """

    pairs: NDArray
    logits: NDArray
    ranks: NDArray
    summary: dict[str, Any]


def predict_logits(methods: Sequence[LinkMethod], problem: LinkProblem, pairs: Index) -> NDArray:
    """Return the mean logit of `methods` for each of `pairs`, computed in blocks."""
    logits = np.empty(len(pairs))
    order = np.argsort(pairs[:, 0], kind="stable")  # Features are cheaper for fewer sources.
    for block in track_progress("scoring", iterate_slices(len(pairs), PAIR_BLOCK_SIZE)):
        logits[order[block]] = _predict_block(methods, problem, pairs[order[block]])
    return logits


def _predict_block(methods: Sequence[LinkMethod], problem: LinkProblem, pairs: Index) -> NDArray:
    if not len(pairs):
        return np.empty(0)
    return np.mean([method.predict_logits(problem, pairs) for method in methods], axis=0)


def find_candidates(methods: Sequence[LinkMethod], problem: LinkProblem, count: int) -> Candidates:
    """Find each source's `count` best targets that are not yet linked to it in `problem`.

    Up to `max_pairs` pairs, all are scored. Otherwise only those are that the first of `methods`
    proposes, and random ones for a source with too few proposals.
    """
    space = problem.space
    sources = np.arange(space.sources.start, space.sources.stop)
    proposal_count = int(
        np.clip(
            PROPOSAL_BUDGET // len(sources), MIN_PROPOSAL_RATIO * count, MAX_PROPOSAL_RATIO * count
        )
    )
    is_exact = (
        space.pair_count <= problem.settings.max_pairs or len(space.targets) <= proposal_count
    )
    summary = {"per_node": count, "search": "exact", "recall": 1.0, "recall_nodes": len(sources)}
    if is_exact:
        return Candidates(*_rank_all_targets(methods, problem, sources, count), summary)

    propose_pairs = methods[0].build_proposer(problem, proposal_count)
    rng = np.random.default_rng(0)

    def list_pairs(block_sources: Index) -> Index:
        pairs = _select_new_pairs(problem, propose_pairs(block_sources))
        for _ in range(8):
            sizes = np.bincount(pairs[:, 0] - block_sources[0], minlength=len(block_sources))
            if sizes.min() >= count:
                break
            extra = space.draw_targets(block_sources[sizes < count].repeat(2 * count), rng)
            pairs = _select_new_pairs(problem, np.concatenate([pairs, extra]))
        return pairs

    blocks = iterate_slices(len(sources), PAIR_BLOCK_SIZE // proposal_count + 1)
    parts = [
        _select_best(methods, problem, list_pairs(sources[block]), count)
        for block in track_progress("candidates", blocks)
    ]
    pairs, logits, ranks = map(np.concatenate, zip(*parts, strict=True))
    candidates = Candidates(pairs, logits, ranks, summary)
    node_count = methods[0].recall_budget // len(methods) // len(space.targets)
    sample = space.sample_sources(int(np.clip(node_count, MIN_RECALL_NODES, MAX_RECALL_NODES)), rng)
    recall = _measure_recall(methods, problem, candidates, sample, count)
    summary.update(search="approximate", recall=recall, recall_nodes=len(sample))
    return candidates


def _select_new_pairs(problem: LinkProblem, pairs: Index) -> Index:
    """Return the distinct rows of `pairs` that are not links, sorted."""
    ordered = problem.space._replace(is_symmetric=False)
    keys = np.sort(ordered.encode_pairs(pairs))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    pairs = np.column_stack([keys >> 32, keys & 0xFFFFFFFF])
    return pairs[problem.link_set.is_absent(pairs)]


def _select_best(
    methods: Sequence[LinkMethod], problem: LinkProblem, pairs: Index, count: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the pairs, logits and ranks of each source's best `count` among the sorted `pairs`."""
    blocks = iterate_slices(len(pairs), 2 * PAIR_BLOCK_SIZE)
    logits = np.concatenate(
        [[], *(_predict_block(methods, problem, pairs[rows]) for rows in blocks)]
    )
    sources = pairs[:, 0]
    order = np.lexsort((-logits, sources))
    ranks = np.arange(1, len(pairs) + 1) - sources.searchsorted(sources)
    best = order[ranks <= count]
    return pairs[best].astype(np.int32), logits[best], ranks[ranks <= count].astype(np.int32)


def _rank_all_targets(
    methods: Sequence[LinkMethod], problem: LinkProblem, sources: Index, count: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the result of `_select_best` among all non-links of `sources`."""
    parts = []
    blocks = iterate_slices(len(sources), PAIR_BLOCK_SIZE // len(problem.space.targets) + 1)
    for block in track_progress("ranking all pairs", blocks):
        pairs = problem.space.list_pairs(sources[block])
        parts.append(
            _select_best(methods, problem, pairs[problem.link_set.is_absent(pairs)], count)
        )
    pairs, logits, ranks = map(np.concatenate, zip(*parts, strict=True))
    return pairs, logits, ranks


def _measure_recall(
    methods: Sequence[LinkMethod],
    problem: LinkProblem,
    candidates: Candidates,
    sample: Index,
    count: int,
) -> float:
    """Return the fraction of the exact best of the sources `sample` that `candidates` holds.

    A candidate that ties with a source's last exact one counts as found.
    """
    pairs, logits, _ = _rank_all_targets(methods, problem, sample, count)
    thresholds = np.full(len(sample), np.inf)
    np.minimum.at(thresholds, sample.searchsorted(pairs[:, 0]), logits)
    is_sampled = np.isin(candidates.pairs[:, 0], sample)
    required = thresholds[sample.searchsorted(candidates.pairs[is_sampled, 0])] - SCORE_TOLERANCE
    return (
        float((candidates.logits[is_sampled] >= required).sum() / len(pairs)) if len(pairs) else 1.0
    )
