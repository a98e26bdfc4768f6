"""The test scores of a link predictor, and the non-links against which they are measured."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amgcn.data.links.pairs import PairSet, PairSpace
from amgcn.runtime.arrays import Index
from amgcn.tasks.links import ScoredPairs, compute_ranks

NEGATIVE_SAMPLE_SIZE = 500_000
MAX_SCORED_LINKS = 100_000
MAX_QUERY_COUNT = 1000
NEGATIVES_PER_QUERY = 500
CURVE_POINT_COUNT = 50
HIT_RANKS = 1, 3, 10, 30, 100


class LinkEvaluation(NamedTuple):
    """The result of `evaluate_links`.

    Attributes
    ----------
    scores : dict
        The metrics and the description of the negatives, under their keys in run.json.
    links : ndarray of shape (n_scored_links, 2)
    logits : ndarray of shape (n_scored_links,)
    """

    scores: dict[str, Any]
    links: Index
    logits: NDArray


def evaluate_links(
    predict_logits: Callable[[Index], NDArray],
    test_links: Index,
    known_links: PairSet,
    held_out_fraction: float,
    max_pairs: int,
    fold: tuple[int, int] | None = None,
) -> LinkEvaluation:
    """Rank `test_links` among the non-links.

    Parameters
    ----------
    predict_logits : callable
        Maps pairs of shape (n_pairs, 2) to their scores.
    test_links : ndarray of shape (n_links, 2)
    known_links : PairSet
        The pairs that are not non-links, including `test_links`.
    held_out_fraction : float
        The fraction of the pairs that the test set stands for. A non-link counts for this much, so
        that links are as rare among the test pairs as among all pairs.
    max_pairs : int
        With more pairs than this, the non-links are sampled, in the same way for every model.
    fold : (int, int), optional
        The index and the number of random folds. Unless they are sampled, the non-links are then
        divided among the folds instead of being weighted.
    """
    space = known_links.space
    rng = np.random.default_rng(0)
    non_link_count = space.pair_count - len(known_links.keys)
    is_complete = space.pair_count <= max_pairs
    links = test_links
    if is_complete:
        negatives = space.list_pairs()
        folds = rng.permutation(len(negatives)) % (fold[1] if fold else 1)
        is_negative = known_links.is_absent(negatives)
        negatives = negatives[is_negative]
        is_counted = folds[is_negative] == (fold[0] if fold else 0)
        query_pairs = queries = links[:0]
    else:
        links = rng.permutation(links)[:MAX_SCORED_LINKS]
        sources = rng.integers(space.sources.start, space.sources.stop, NEGATIVE_SAMPLE_SIZE)
        negatives = space.draw_targets(sources[: max(max_pairs, 1000)], rng)
        negatives = negatives[known_links.is_absent(negatives)]
        is_counted = np.ones(len(negatives), bool)
        query_pairs, queries = _sample_queries(links[:MAX_QUERY_COUNT], known_links, rng)
    logits = predict_logits(np.concatenate([links, negatives, query_pairs]))
    positives, negative_logits, query_logits = np.split(
        logits, [len(links), len(links) + len(negatives)]
    )

    def weight_negatives(counted: NDArray, fraction: float) -> ScoredPairs:
        """Weight `counted` so that they stand for `fraction` of the non-links."""
        unit = fraction * len(links) / len(test_links)
        weight = unit * non_link_count / max(len(counted), 1)
        return ScoredPairs(positives, counted, weight, 0 if is_complete else max(weight - unit, 0))

    scored = weight_negatives(negative_logits, held_out_fraction)
    if is_complete and fold:
        scored = ScoredPairs(positives, negative_logits[is_counted])
    if is_complete:
        ranks = _rank_among_all(space, links, positives, negatives, negative_logits)
    else:
        query_count = min(len(links), MAX_QUERY_COUNT)
        ranks = compute_ranks(
            positives[:query_count], np.arange(query_count), query_logits, queries
        )
    negative_weight = float(scored.weights * len(scored.negatives))
    recall_rows = np.linspace(0, len(links) - 1, CURVE_POINT_COUNT).round().astype(int)
    scores = {
        "average_precision": scored.compute_metric("average_precision"),
        "roc_auc": scored.compute_metric("roc_auc"),
        "mrr": float((1 / ranks).mean()),
        "unweighted_average_precision": weight_negatives(negative_logits, 1).compute_metric(
            "average_precision"
        ),
        "hits": {str(rank): float((ranks <= rank).mean()) for rank in HIT_RANKS},
        "precisions": scored.compute_precisions()[recall_rows].round(6).tolist(),
        "negatives": {
            "kind": ("fold" if fold else "all") if is_complete else "sample",
            "count": len(scored.negatives),
            "non_links": non_link_count,
            "weight": float(scored.weights),
            "base_rate": len(links) / (len(links) + negative_weight),
            "per_query": None if is_complete else NEGATIVES_PER_QUERY,
        },
    }
    return LinkEvaluation(scores, links, positives)


def _sample_queries(
    links: Index, known_links: PairSet, rng: np.random.Generator
) -> tuple[Index, Index]:
    """Return non-links that share a node with each of `links`, and the row of the link of each."""
    space = known_links.space
    sources = (rng.permuted(links, axis=1) if space.is_symmetric else links)[:, 0]
    queries = np.arange(len(links)).repeat(2 * NEGATIVES_PER_QUERY)
    pairs = space.draw_targets(sources[queries], rng)
    is_kept = known_links.is_absent(pairs).reshape(len(links), -1)
    is_kept &= is_kept.cumsum(axis=1) <= NEGATIVES_PER_QUERY
    return pairs[is_kept.ravel()], queries[is_kept.ravel()]


def _rank_among_all(
    space: PairSpace, links: Index, positives: NDArray, negatives: Index, logits: NDArray
) -> NDArray:
    """Return each link's rank among the non-links of its source; if undirected, of either end."""
    ends = 2 if space.is_symmetric else 1
    return compute_ranks(
        positives.repeat(ends),
        links[:, :ends].ravel(),
        logits.repeat(ends),
        negatives[:, :ends].ravel(),
    )


def describe_negatives(negatives: dict[str, Any]) -> str:
    """Return a sentence about `negatives`, an object that `evaluate_links` returned."""
    total = f"{negatives['non_links']:,} non-links"
    subject = {
        "all": f"all {total}",
        "fold": f"all {total}, divided among the folds",
        "sample": f"{negatives['count']:,} uniformly sampled from the {total}",
    }[negatives["kind"]]
    if negatives["weight"] != 1:
        subject += f", each weighted {negatives['weight']:.3g}"
    ranked = f"{negatives['per_query']} sampled" if negatives["per_query"] else "all"
    return (
        f"Negatives: {subject}, so that chance is an average precision of "
        f"{100 * negatives['base_rate']:.3g}%. MRR ranks a link among {ranked} non-links of its node."
    )
