"""The explanation of a pair's score: the change when one input of either node is removed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from amgcn.artifacts.link_model import LinkModel, LinkScorer
from amgcn.data.links.dataset import select_edges
from amgcn.data.links.pairs import PairSpace
from amgcn.data.tfidf import normalise_rows
from amgcn.kernels.sampling import FanoutLimit, sample_rows
from amgcn.methods.links.candidates import predict_logits
from amgcn.methods.links.global_features import MAX_NODE_COUNT
from amgcn.methods.links.problem import FEATURE_SIMILARITY, LinkProblem, NodeInputs, add_graphs
from amgcn.runtime.arrays import Index, to_dense
from amgcn.runtime.errors import InputError
from amgcn.runtime.progress import track_progress
from amgcn.training.devices import isolate_torch_state

SUBGRAPH_FANOUT = 128  # neighbours of each node in each graph, in the subgraph of a large graph
MIN_LOGIT_CHANGE = 1e-5


class PairEffect(NamedTuple):
    """How much one input raises a pair's score.

    Attributes
    ----------
    node : str
        The id of the end whose input it is.
    kind : {"neighbor", "similar", "context", "column"}
        A link, an entry of a similarity matrix, a context edge, or a prepared column.
    name : str
        The id of the other node, or the name of the column.
    effect : float
        The score minus the score without this input.
    """

    node: str
    kind: str
    name: str
    effect: float


class PairExplanation(NamedTuple):
    """The ids of a pair, its score without any link between the two, and its effects, sorted."""

    source: str
    target: str
    score: float
    effects: list[PairEffect]


def explain_pair(model: LinkModel, scorer: LinkScorer, pair: Index, count: int) -> PairExplanation:
    """Measure the effects on `pair`, of shape (2,), of up to `count` inputs of each end and kind.

    The inputs that are tried are those most closely related to the other end. On a large graph,
    the effects are measured within two steps of the pair, so they are approximate.
    """
    ids = scorer.dataset.ids
    source, target = ids[pair]
    if pair[0] == pair[1]:
        raise InputError(f"a pair requires two nodes, got {source!r} twice", parameter="pairs")
    problem = scorer.problem
    if problem.link_set.contains_pairs(pair[None])[0]:
        keys = problem.space.encode_pairs(problem.links)
        problem = problem.select_links(keys != problem.space.encode_pairs(pair[None]))

    def compute_logit(variant: LinkProblem, nodes: Index) -> float:
        with isolate_torch_state(variant.device):
            return predict_logits(scorer.methods, variant, nodes[None])[0]

    logit = reference = compute_logit(problem, pair)
    if max(len(problem.space.sources), len(problem.space.targets)) > 2 * MAX_NODE_COUNT:
        nodes = _find_neighbourhood(problem, pair)
        problem = _select_subgraph(problem, nodes)
        ids = ids[nodes]
        pair = nodes.searchsorted(pair)
        reference = compute_logit(problem, pair)
    effects = []
    for node, other in track_progress("ends", [pair, pair[::-1]]):
        for kind, name, variant in _iterate_removals(model, problem, node, other, count):
            change = reference - compute_logit(variant, pair)
            variant.cache.clear()
            if abs(change) > MIN_LOGIT_CHANGE:
                effect = float(expit(logit) - expit(logit - change))
                label = name if isinstance(name, str) else ids[name]
                effects.append(PairEffect(ids[node], kind, label, effect))
    effects.sort(key=lambda item: -item.effect)
    return PairExplanation(source, target, float(expit(logit)), effects)


def _iterate_removals(
    model: LinkModel, problem: LinkProblem, node: int, other: int, count: int
) -> Iterator[tuple[str, str | int, LinkProblem]]:
    """Yield the kind and the name or node of each input of `node`, and the problem without it."""
    graphs = [problem.adjacency, *problem.side_graphs]
    steps = normalise_rows(
        add_graphs((normalise_rows(graph, 1) for graph in graphs), problem.node_count), 1
    )
    one_step = steps[[other]]
    closeness = (one_step + one_step @ steps + 0.01 * one_step @ steps @ steps).toarray()[0]

    def select_closest(neighbours: Index) -> Index:
        return neighbours[np.argsort(-closeness[neighbours], kind="stable")[:count]]

    def joins_neighbour(pairs: Index, neighbour: int) -> np.ndarray:
        return (pairs == node).any(axis=1) & (pairs == neighbour).any(axis=1)

    for neighbour in select_closest(problem.adjacency[[node]].indices):
        yield (
            "neighbor",
            neighbour,
            problem.select_links(~joins_neighbour(problem.links, neighbour)),
        )

    ends = [edges.pairs[(edges.pairs == node).any(axis=1)] for edges in problem.context]
    for neighbour in select_closest(np.setdiff1d(np.concatenate([[node], *ends], axis=None), node)):
        context = [
            select_edges(edges, ~joins_neighbour(edges.pairs, neighbour))
            for edges in problem.context
        ]
        yield "context", neighbour, problem.with_inputs(context=context)

    nodes = problem.nodes
    matrices = {
        name: graph for name, graph in nodes.similarities.items() if name != FEATURE_SIMILARITY
    }
    for neighbour in select_closest(
        add_graphs(matrices.values(), problem.node_count)[[node]].indices
    ):
        removed = {name: _remove_edge(graph, node, neighbour) for name, graph in matrices.items()}
        knn = _remove_edge(nodes.knn, node, neighbour)
        variant = replace(nodes, similarities=nodes.similarities | removed, knn=knn)
        yield "similar", neighbour, problem.with_inputs(nodes=variant)

    for name, column in _select_columns(model, nodes, node, other, count):
        features = nodes.features.copy()
        features[node, column] = 0
        yield "column", name, problem.with_inputs(nodes=replace(nodes, features=features))


def _remove_edge(graph: sp.csr_array, first: int, second: int) -> sp.csr_array:
    graph = graph.copy()
    for row, column in (first, second), (second, first):
        entries = slice(graph.indptr[row], graph.indptr[row + 1])
        graph.data[entries][graph.indices[entries] == column] = 0
    graph.eliminate_zeros()
    return graph


def _select_columns(
    model: LinkModel, nodes: NodeInputs, node: int, other: int, count: int
) -> Iterator[tuple[str, int]]:
    """Yield the name and index of the largest columns of `node`, first those shared by `other`."""
    for block in nodes.blocks:
        preparation = model.encoder.preparations[block.node_type]
        if preparation and int(node) in block.rows:
            rows = abs(to_dense(nodes.features[[node, other]]))[:, block.columns]
            priorities = rows[0] * (rows[1] + 0.01)
            names = preparation.list_output_names()
            for index in np.argsort(-priorities, kind="stable")[:count]:
                if priorities[index]:
                    yield names[index], block.columns[index]


def _find_neighbourhood(problem: LinkProblem, pair: Index) -> Index:
    """Return the sorted nodes within two steps of `pair`, with a sample of a hub's neighbours."""
    nodes = np.unique(pair)
    for _ in range(2):
        graphs = problem.adjacency, *problem.side_graphs
        reached = [
            sample_rows(graph, nodes, FanoutLimit(SUBGRAPH_FANOUT)).indices for graph in graphs
        ]
        nodes = np.unique(np.concatenate([nodes, *reached]))
    return nodes


def _select_subgraph(problem: LinkProblem, nodes: Index) -> LinkProblem:
    """Return the problem that the sorted `nodes` induce."""
    rows = np.full(problem.node_count, -1)
    rows[nodes] = np.arange(len(nodes))

    def select_range(selected: range) -> range:
        return range(*nodes.searchsorted([selected.start, selected.stop]))

    def is_inside(pairs: Index) -> np.ndarray:
        return (rows[pairs] >= 0).all(axis=1)

    full = problem.nodes
    blocks = [block._replace(rows=select_range(block.rows)) for block in full.blocks]
    inputs = NodeInputs(
        full.features[nodes],
        blocks,
        full.projections,
        {name: graph[nodes][:, nodes] for name, graph in full.similarities.items()},
        full.knn[nodes][:, nodes],
        None if full.neighbour_codes is None else full.neighbour_codes[nodes],
    )
    context = [select_edges(edges, is_inside(edges.pairs)) for edges in problem.context]
    is_kept = is_inside(problem.links)
    space = problem.space
    return problem.with_inputs(
        nodes=inputs,
        space=PairSpace(
            select_range(space.sources), select_range(space.targets), space.is_symmetric
        ),
        links=rows[problem.links[is_kept]],
        link_times=None if problem.link_times is None else problem.link_times[is_kept],
        context=[replace(edges, pairs=rows[edges.pairs]) for edges in context],
    )
