"""The kNN graph, compared with scikit-learn's search and, for ties, with a dense stable sort."""

import re
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

from amgcn import InputError, knn_graph
from amgcn.neighbors import inverted_index, search, sparse_join


def assert_graphs_equal(actual, expected):
    assert (sp.csr_array(actual) != sp.csr_array(expected)).nnz == 0


def compute_recall(graph, true_graph):
    return graph.multiply(true_graph).nnz / true_graph.nnz


def build_approximate_graph(features, k, **options):
    """Return the graph for `search="approximate"`, and the one message that it logs."""
    messages = []
    graph = knn_graph(features, k, search="approximate", notes=messages, **options)
    (message,) = messages
    return graph, message


@pytest.mark.parametrize("k", [1, 7, 150, 202])
@pytest.mark.parametrize(
    ("metric", "sklearn_metric"), [("cosine", "cosine"), ("heat", "euclidean")]
)
def test_exact_search_matches_scikit_learn(k, metric, sklearn_metric):
    features = np.random.default_rng(k).normal(size=(203, 12)) + 0.5
    directed = kneighbors_graph(features, k, metric=sklearn_metric)
    assert_graphs_equal(knn_graph(features, k, metric), directed.maximum(directed.T))
    upper = sp.triu(directed)
    assert_graphs_equal(
        knn_graph(sp.csr_array(features), k, metric, rule="released"), upper + upper.T
    )


@pytest.mark.parametrize("metric", ["cosine", "heat"])
@pytest.mark.parametrize(("seed", "density"), [(0, 0.3), (1, 0.08), (2, 0.3), (3, 0.08)])
def test_ties_go_to_the_lower_index_for_any_block_size(metric, seed, density):
    features = (np.random.default_rng(seed).random((330, 25)) < density).astype(float)
    features[100:120] = features[100]
    features[::11] = 0
    if metric == "cosine":
        normalised = features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-9)
        scores = (normalised @ normalised.T).round(7)
    else:
        scores = -((features[:, None] - features) ** 2).sum(axis=2)
    np.fill_diagonal(scores, -np.inf)
    directed = np.zeros_like(scores, dtype=bool)
    np.put_along_axis(directed, np.argsort(-scores, axis=1, kind="stable")[:, :5], True, axis=1)
    if metric == "cosine":
        directed &= scores > 0
    for block_size in (1, 7, None):
        graph = knn_graph(features, 5, metric, block_size=block_size)
        assert_graphs_equal(graph, directed | directed.T)


@pytest.mark.parametrize("metric", ["cosine", "heat"])
def test_tied_candidates_are_pruned_before_sorting(metric):
    labels = np.random.default_rng(0).integers(2, size=2000)
    with mock.patch.object(search, "_select_top_k", wraps=search._select_top_k) as select_top_k:
        graph = knn_graph(np.eye(2)[labels], 3, metric)
    candidate_count = sum(len(call.args[0]) for call in select_top_k.call_args_list)
    assert 0 < candidate_count < 4 * 3 * 2000
    assert graph[[1999]].indices.tolist() == np.flatnonzero(labels == labels[1999])[:3].tolist()


def test_zero_row_has_no_neighbours_among_signed_features():
    features = np.array([[1, 0.1], [0, 0], [-1, 0.2]])
    assert knn_graph(features, 1).toarray().tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


def test_graph_is_permutation_equivariant():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(150, 9))
    order = rng.permutation(150)
    assert_graphs_equal(knn_graph(features[order], 4), knn_graph(features, 4)[order][:, order])


def test_single_positive_column_links_nearest_values():
    graph = knn_graph(np.array([[1.0], [10], [2], [11]]), 1)
    assert sorted(zip(*graph.nonzero(), strict=True)) == [(0, 2), (1, 3), (2, 0), (3, 1)]


@pytest.mark.parametrize("k", [0, -1, 5, 6])
def test_out_of_range_k_raises(k):
    with pytest.raises(InputError, match="k must be"):
        knn_graph(np.eye(5), k)


def test_approximate_search_of_values_beyond_the_float16_range():
    features = np.random.default_rng(0).normal(size=(9000, 3))
    graph, _ = build_approximate_graph(1e6 + 100 * features, 6, metric="heat")
    assert compute_recall(graph, knn_graph(features, 6, "heat")) > 0.9


def test_approximate_search_reaches_the_reported_recall():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(9000, 7)) @ rng.normal(size=(7, 32))
    graph, message = build_approximate_graph(features, 6)
    assert "approximate search, recall 0.9" in message
    assert 0.9 < compute_recall(graph, knn_graph(features, 6)) < 1
    assert not graph.diagonal().any()


@pytest.mark.parametrize(("metric", "sklearn_metric"), [("cosine", "cosine"), ("heat", "l2")])
@pytest.mark.slow
def test_approximate_search_of_unstructured_and_duplicate_rows(metric, sklearn_metric):
    features = np.random.default_rng(0).normal(size=(40_000, 48)) * 1e5 + 3e4
    graph, message = build_approximate_graph(features, 5, metric=metric, rule="released")
    reference = NearestNeighbors(metric=sklearn_metric).fit(features)
    true_graph = reference.kneighbors_graph(features[:400], 6)
    recall = compute_recall(graph[:400, 400:], true_graph[:, 400:])
    assert float(re.search(r"recall (\S+)", message)[1]) == pytest.approx(recall, abs=0.04)

    features[:6000] = features[0]
    features[-10:] = 0
    graph = knn_graph(features[::3], 5, metric, search="approximate")
    assert graph[:2000, :2000].count_nonzero(axis=1).min() >= 5
    assert not graph.diagonal().any()
    assert bool(graph[-3:].nnz) == (metric == "heat")


def test_approximate_graph_is_independent_of_thread_count(request):
    original_thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original_thread_count))
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20_000, 4)) @ rng.normal(size=(4, 32))
    graphs = []
    for thread_count in 1, 3:
        torch.set_num_threads(thread_count)
        graph, message = build_approximate_graph(features, 5)
        assert "approximate search, recall" in message
        assert torch.get_num_threads() == thread_count
        graphs.append(graph)
    assert (graphs[0] != graphs[1]).nnz < 0.001 * graphs[0].nnz  # rounding may break a tie


def test_approximate_search_of_sparse_rows():
    rng = np.random.default_rng(0)
    words = np.minimum(rng.zipf(1.3, (8000, 12)), 3000) - 1
    documents = np.arange(8000).repeat(12)
    weights = sp.csr_array((rng.random(words.size), (documents, words.ravel())))
    graph, message = build_approximate_graph(weights, 6)
    assert_graphs_equal(graph, knn_graph(weights, 6))
    assert "used the exact search" in message  # a few frequent words dominate the similarities

    tfidf = TfidfTransformer().fit_transform(weights > 0)
    graph, message = build_approximate_graph(tfidf, 6)
    assert "approximate search, recall 0.9" in message
    assert not graph.diagonal().any()
    assert 0.9 < compute_recall(graph, knn_graph(tfidf, 6)) < 1


@pytest.mark.parametrize("thread_count", [1, 3])
def test_sparse_join_equals_scoring_all_pairs(thread_count, monkeypatch):
    features = (np.random.default_rng(0).random((300, 60)) < 0.04).astype(float)
    features[100:120] = features[100]
    expected = knn_graph(features, 5, rule="released")
    monkeypatch.setattr(sparse_join, "QUERY_COST", 0)
    monkeypatch.setattr(sparse_join, "MULTIPLICATION_COST", 0)
    monkeypatch.setattr(search._ExactSearch, "search_block", None)
    monkeypatch.setattr("amgcn.runtime.threads.get_worker_count", lambda: thread_count)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    for block_size in 7, None:
        assert_graphs_equal(
            knn_graph(features, 5, rule="released", block_size=block_size), expected
        )


@pytest.mark.parametrize("metric", ["cosine", "heat"])
def test_sparse_rows_with_few_columns_use_the_ivf_index(metric, monkeypatch):
    monkeypatch.setattr(inverted_index, "POSTING_LIST_LENGTHS", (2,))  # too short for the recall
    features = sp.random_array((4500, 30), density=0.15, format="csr", random_state=0)
    graph, message = build_approximate_graph(features, 4, metric=metric)
    assert "approximate search, recall 0.9" in message
    assert compute_recall(graph, knn_graph(features, 4, metric)) > 0.75  # single entries tie


def test_small_input_falls_back_to_exact_search():
    features = np.random.default_rng(0).normal(size=(500, 8))
    graph, message = build_approximate_graph(features, 5)
    assert_graphs_equal(graph, knn_graph(features, 5))
    assert "used the exact search" in message
