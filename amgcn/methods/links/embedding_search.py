"""The search for each source's best targets under a decoder, which may be any function."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.methods.links.decoding import PairScorer
from amgcn.methods.links.problem import LinkProblem
from amgcn.neighbors.ivf import IvfIndex
from amgcn.runtime.arrays import Index
from amgcn.runtime.progress import track_progress
from amgcn.runtime.scratch import iterate_slices

MAX_EXACT_PAIRS = 2 * 10**9  # for a decoder that broadcasts
MAX_SHORTLIST_PAIRS = 5 * 10**9
LIST_COST_RATIO = 50  # A decoder that does not broadcast may score this many times fewer pairs.
SCORES_PER_BLOCK = 2**19


@torch.no_grad()
def search_embedding(
    scorer: PairScorer, embedding: Tensor, problem: LinkProblem, count: int
) -> NDArray:
    """Find the `count` targets that `scorer` ranks highest for each source, without its links.

    On a large graph, k-means divides the sources into cells. Each cell's centroid is scored against
    the targets, and its sources only against the resulting shortlist.

    Returns
    -------
    ndarray of shape (n_sources, at most count)
        Target nodes. A source with too few non-links is padded with links or with itself.
    """
    space = problem.space
    sources = embedding[space.sources.start : space.sources.stop]
    targets = embedding[space.targets.start : space.targets.stop]
    cost = 1 if scorer.broadcasts else LIST_COST_RATIO
    if len(sources) * len(targets) * cost <= MAX_EXACT_PAIRS or len(sources) < 4096:
        blocks = iterate_slices(len(sources), max(8, SCORES_PER_BLOCK // len(targets)))
        all_targets = np.arange(len(targets))
        groups = [(np.arange(block.start, block.stop), all_targets) for block in blocks]
    else:
        size = np.clip(MAX_SHORTLIST_PAIRS // cost // len(sources), 4 * count, 4096)
        groups = list(_iterate_shortlists(scorer, sources, targets, min(size, len(targets)), cost))

    count = min(count, len(groups[0][1]))
    best_targets = np.empty((len(sources), count), np.int32)
    for rows, shortlist in track_progress("searching", groups):
        is_complete = len(shortlist) == len(targets)
        scores = scorer.score_block(
            sources[torch.as_tensor(rows)],
            targets if is_complete else targets[torch.as_tensor(shortlist)],
        ).cpu()
        source_nodes = space.sources.start + rows
        target_nodes = space.targets.start + shortlist
        links = problem.outgoing[source_nodes].tocoo()
        excluded_rows = np.concatenate([links.row, np.arange(len(rows))])
        excluded_nodes = np.concatenate([links.col, source_nodes])
        columns = target_nodes.searchsorted(excluded_nodes).clip(max=len(shortlist) - 1)
        is_listed = target_nodes[columns] == excluded_nodes
        scores.numpy()[excluded_rows[is_listed], columns[is_listed]] = -np.inf
        best_targets[rows] = target_nodes[scores.topk(count, sorted=False).indices.numpy()]
    return best_targets


def _iterate_shortlists(
    scorer: PairScorer, sources: Tensor, targets: Tensor, size: int, cost: int
) -> Iterator[tuple[Index, Index]]:
    """Yield the rows of each cell of `sources`, and `size` sorted rows of `targets` for it.

    The targets are divided into `size` random buckets, and a shortlist has the best of each. That
    keeps nearly all of the very best, and takes a maximum instead of a sort.
    """
    index = IvfIndex(sources.cpu().numpy(), k=1, cosine=False)
    cells = [index.nodes[cell] for cell in index.cells]
    centroids = torch.stack([sources[torch.as_tensor(rows)].mean(dim=0) for rows in cells])
    bucket_size = -(-len(targets) // size)
    order = np.resize(np.random.default_rng(0).permutation(len(targets)), (size, bucket_size))
    buckets = order[:, : max(1, MAX_SHORTLIST_PAIRS // cost // len(cells) // size)]
    shortlists = np.empty((len(cells), size), np.int32)
    blocks = list(iterate_slices(size, max(1, 1024 // buckets.shape[1])))
    for block in track_progress("shortlisting", blocks):
        bucket_targets = targets[torch.as_tensor(buckets[block].ravel())]
        for rows in iterate_slices(len(cells), SCORES_PER_BLOCK // len(bucket_targets) + 1):
            scores = scorer.score_block(centroids[rows], bucket_targets).cpu().numpy()
            winners = scores.reshape(len(scores), -1, buckets.shape[1]).argmax(axis=2)
            shortlists[rows, block] = buckets[np.arange(block.start, block.stop), winners]
    for cell, shortlist in zip(cells, shortlists, strict=True):
        yield cell, np.sort(shortlist)
