"""Training examples: links that are hidden from the graph, and samples of non-links."""

import math
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.links.pairs import PairSet
from amgcn.data.links.splits import compute_positions
from amgcn.data.tfidf import normalise_rows
from amgcn.methods.links.matrices import (
    list_entry_rows,
    scale_matrix,
    select_largest_entries,
)
from amgcn.methods.links.problem import LinkProblem, add_graphs
from amgcn.runtime.arrays import Index
from amgcn.runtime.scratch import iterate_slices
from amgcn.runtime.threads import map_in_threads

MASK_COUNT = 10
MAX_HIDDEN_COUNT = 50_000
MAX_NEGATIVES_PER_LINK = 20
MAX_VALIDATION_LINKS = 5000
MAX_VALIDATION_NEGATIVES = 50_000
NEARBY_COUNT = 50  # for each source, in the stratum of hard negatives
WALK_BUDGET = 3 * 10**8  # two-step walks from all nodes
WALK_BLOCK_SIZE = 2048


class HiddenLinks(NamedTuple):
    """Links to predict, and a problem from which they are absent."""

    problem: LinkProblem
    links: Index


class PairSample(NamedTuple):
    """A case-control sample: hidden links, and non-links at a rate that depends on the stratum.

    Attributes
    ----------
    pairs : ndarray of shape (n_pairs, 2)
    labels : bool ndarray of shape (n_pairs,)
    offsets : ndarray of shape (n_pairs,)
        The log-odds of a link in the sample, for a pair with the base rate. A model that is fitted
        with this offset estimates the log of a pair's odds over the base rate's, without bias.
    """

    pairs: Index
    labels: NDArray
    offsets: NDArray


class Supervision:
    """The links from which a method learns. It holds no test link, and excludes none as a negative.

    Parameters
    ----------
    problem : LinkProblem
        It has the training links.
    validation_links : ndarray of shape (n_validation_links, 2)
    seed : int
    """

    def __init__(self, problem: LinkProblem, validation_links: Index, seed: int) -> None:
        self.problem = problem
        self.validation = HiddenLinks(problem, validation_links)
        self.rng = np.random.default_rng(seed)
        self.known_links = PairSet.from_pairs(
            problem.space, np.concatenate([problem.links, validation_links])
        )

    @property
    def base_rate(self) -> float:
        """The fraction of pairs that are links; with times, that become links during validation."""
        pair_count = self.problem.space.pair_count
        if self.problem.link_times is None:
            return len(self.known_links.keys) / pair_count
        return len(self.validation.links) / (pair_count - len(self.problem.links))

    @cached_property
    def masks(self) -> list[HiddenLinks]:
        """The result of `list_masks` for the training links."""
        return list_masks(self.problem, MASK_COUNT, self.rng)

    @cached_property
    def validation_sample(self) -> PairSample:
        """The validation links, and non-links that are neither training nor validation links."""
        limits = MAX_VALIDATION_LINKS, MAX_VALIDATION_NEGATIVES
        return sample_pairs(
            self.validation, self.known_links, *limits, self.rng, negatives_per_link=200
        )


def list_masks(problem: LinkProblem, count: int, rng: np.random.Generator) -> list[HiddenLinks]:
    """Divide the links into `count` parts, each with the graph from which it is predicted.

    A model that saw the link that it must predict would only learn to recognise it. With times,
    the parts cover the later half of the links, from the latest, and the graph of a part holds only
    what is earlier. The list ends once `MAX_HIDDEN_COUNT` links have been hidden.
    """
    times = problem.link_times
    if times is not None and times[0] == times[-1]:
        times = None
    positions = compute_positions(problem.links, problem.space, times, rng)
    parts = ((1 - positions) * count * (1 if times is None else 2) - 1e-9).astype(np.int8)
    masks: list[HiddenLinks] = []
    for part in np.flatnonzero(np.bincount(parts)):
        is_hidden = parts == part
        is_visible = ~is_hidden if times is None else parts > part
        is_complete = part >= count or sum(len(mask.links) for mask in masks) >= MAX_HIDDEN_COUNT
        if masks and (is_complete or not is_visible.any()):
            break
        cutoff = np.inf if times is None else times[is_hidden].min()
        masks.append(
            HiddenLinks(problem.select_links(is_visible, cutoff), problem.links[is_hidden])
        )
    return masks


def sample_pairs(
    hidden: HiddenLinks,
    known_links: PairSet,
    max_link_count: int,
    max_negative_count: int,
    rng: np.random.Generator,
    negatives_per_link: int = MAX_NEGATIVES_PER_LINK,
) -> PairSample:
    """Sample hidden links and non-links. Half of the non-links are near their source, so hard.

    Parameters
    ----------
    hidden : HiddenLinks
    known_links : PairSet
        The pairs that are not non-links.
    max_link_count : int
        With more hidden links than this, only the pairs of a random subset of sources are sampled.
    max_negative_count, negatives_per_link : int
        Limits on the number of non-links.
    rng : Generator
    """
    problem, links = hidden
    space = problem.space
    if space.is_symmetric:
        links = rng.permuted(links, axis=1)
    sources = space.sample_sources(math.ceil(len(space.sources) * max_link_count / len(links)), rng)
    sources = np.union1d(sources, links[:1, 0])  # so that the sample has a link
    links = links[np.isin(links[:, 0], sources)]
    stratum_size = min(max_negative_count, negatives_per_link * len(links)) // 2
    population = len(sources) * len(space.targets)

    nearby = find_nearby_pairs(problem, sources, min(NEARBY_COUNT, len(space.targets) // 10 + 1))
    nearby_set = PairSet.from_pairs(space._replace(is_symmetric=False), nearby)
    nearby_rate = min(1, stratum_size / max(len(nearby), 1))
    uniform = space.draw_targets(rng.choice(sources, stratum_size), rng)
    negatives = np.concatenate(
        [nearby[rng.random(len(nearby)) < nearby_rate], uniform[nearby_set.is_absent(uniform)]]
    )
    pairs = np.concatenate([links, negatives[known_links.is_absent(negatives)]])
    rates = np.where(nearby_set.contains_pairs(pairs), nearby_rate, stratum_size / population)
    offsets = np.log(len(links) / population / rates).astype(np.float32)
    return PairSample(pairs, np.arange(len(pairs)) < len(links), offsets)


def find_nearby_pairs(problem: LinkProblem, sources: Index, count: int) -> Index:
    """Return up to `count` non-links for each of `sources`: the targets that most walks reach.

    The walks follow links, context edges and similarities, for two steps or, between two types,
    for three. The result has the shape (n_pairs, 2).
    """
    steps = problem.get_or_compute("steps", partial(_build_step_matrix, problem))
    targets = problem.space.targets

    def find_block(block: slice) -> Index:
        first_step = steps[sources[block]]
        walks = first_step @ steps + first_step
        if problem.space.is_bipartite:
            walks = walks + select_largest_entries(walks, get_fanout(problem.node_count)) @ steps
        walks = walks - walks.multiply(problem.outgoing[sources[block]])
        is_own = walks.indices == sources[block].repeat(np.diff(walks.indptr))
        walks.data[is_own | (walks.indices < targets.start) | (walks.indices >= targets.stop)] = 0
        walks.eliminate_zeros()
        walks = select_largest_entries(walks, count)
        return np.column_stack([sources[block][list_entry_rows(walks)], walks.indices])

    blocks = list(iterate_slices(len(sources), WALK_BLOCK_SIZE))
    return np.concatenate(map_in_threads(find_block, blocks))


def get_fanout(node_count: int) -> int:
    """Return the number of neighbours to which a walk may step, on a graph of `node_count`."""
    return int(np.clip(math.sqrt(WALK_BUDGET / node_count), 16, 64))


def _build_step_matrix(problem: LinkProblem) -> sp.csr_array:
    """Return the weights of each node's strongest steps. A hub's edges are the weakest."""
    scale = problem.degrees.clip(min=1) ** -0.5
    graphs = [scale_matrix(problem.adjacency, scale, scale)]
    graphs += [0.5 * normalise_rows(graph, 1) for graph in problem.side_graphs]
    steps = add_graphs(graphs, problem.node_count)
    return select_largest_entries(steps, get_fanout(problem.node_count))
