"""Tests of the noise on edges, features and training labels."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from samples import CLASS_NAMES, KNN_PAIRS, PAIRS, TEST, TRAIN, N, X, Y
from scipy import stats

from amgcn.data.dataset import Dataset, Split
from amgcn.data.graphs import Edges, build_adjacency, build_graphs
from amgcn.data.noise import Noise
from amgcn.runtime.errors import InputError


def build_dataset(directed=False, weights=None, graph_count=1):
    edges = [(f"graph{index}", Edges("test", PAIRS, weights)) for index in range(graph_count)]
    return Dataset(
        "sample",
        X.astype(np.float32),
        labels=Y,
        classes=list(CLASS_NAMES),
        splits=[Split(TRAIN, test=TEST)],
        stored_knn=build_adjacency(KNN_PAIRS, N),
        **build_graphs(edges, N, directed),
    )


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("ratio", [0.5, 2])
def test_edge_noise_adds_distinct_edges_to_each_graph(directed, ratio):
    weights = np.resize([2.0, 5.0], len(PAIRS))
    clean = build_dataset(directed, weights, graph_count=2)
    noisy = Noise(edge_noise=ratio).corrupt_dataset(clean, TRAIN, 0)
    added = [(noisy.graphs[name] - graph).toarray() for name, graph in clean.graphs.items()]
    for matrix, graph in zip(added, clean.graphs.values(), strict=True):
        assert np.count_nonzero(matrix) == round(ratio * len(PAIRS)) * (1 if directed else 2)
        assert not matrix[graph.toarray() > 0].any()
        assert not matrix.diagonal().any()
        assert set(matrix.flat) == {0, 2, 5}
    assert (added[1 if directed else 0] == added[0].T).all()
    assert (added[0] != added[-1]).any()
    assert noisy.stored_knn is clean.stored_knn


def test_added_edges_are_uniform_and_can_complete_the_graph():
    graph = build_adjacency(np.array([[0, 1], [1, 2]]), 5)
    path = Dataset("path", np.ones((5, 1), np.float32), {"topology": graph}, Y[:5], ["a", "b", "c"])
    counts = sum(
        (Noise(1).corrupt_dataset(path, TRAIN, seed).graphs["topology"] - graph).toarray()
        for seed in range(200)
    )
    is_free = np.triu(graph.toarray() == 0, 1)
    assert stats.chisquare(counts[is_free].astype(float)).pvalue > 0.01

    complete = Noise(4).corrupt_dataset(path, TRAIN, 0).graphs["topology"]
    assert (complete.toarray() == 1 - np.eye(5)).all()
    with pytest.raises(InputError, match="only 8 unlinked pairs"):
        Noise(4.5).validate_dataset(path)


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sp.csr_array])
def test_feature_noise_masks_the_fraction_and_keeps_the_layout(convert):
    words = np.array(["word"] * N, object)
    clean = replace(
        build_dataset(),
        features=convert(X.astype(np.float32)),
        categories={"kind": CLASS_NAMES[Y]},
        texts={"title": words},
    )
    checksum = clean.compute_checksum()
    noisy = Noise(feature_noise=0.3).corrupt_dataset(clean, TRAIN, 0)
    assert sp.issparse(noisy.features) == sp.issparse(clean.features)
    values = sp.csr_array(noisy.features).toarray()
    assert (values == 0).mean() == pytest.approx(0.3)
    assert (values == X.astype(np.float32))[values != 0].all()
    assert (noisy.categories["kind"] == "").sum() == (noisy.texts["title"] == "").sum() == 27
    assert noisy.stored_knn is None
    assert clean.compute_checksum() == checksum


@pytest.mark.parametrize("labels", [Y, X[:, 0], (X[:, :3] > 0.8).astype(np.float32)])
def test_label_noise_changes_exactly_the_fraction_of_training_labels(labels):
    noisy = Noise(label_noise=0.5).corrupt_dataset(
        replace(build_dataset(), labels=labels), TRAIN, 0
    )
    changed_nodes = np.flatnonzero((noisy.labels != labels).reshape(N, -1).any(axis=1))
    assert len(changed_nodes) == len(TRAIN) / 2
    assert set(changed_nodes) <= set(TRAIN)
    assert all(label in labels[TRAIN].tolist() for label in noisy.labels[TRAIN].tolist())


def test_noise_depends_on_the_seed_and_higher_levels_contain_lower_ones():
    clean = build_dataset()

    def find_changes(noise, seed):
        noisy = noise.corrupt_dataset(clean, TRAIN, seed)
        edges = noisy.graphs["topology"] != clean.graphs["topology"]
        return edges.toarray(), noisy.features != clean.features, noisy.labels != clean.labels

    low = find_changes(Noise(0.2, 0.2, 0.2), 0)
    high = find_changes(Noise(3, 0.6, 0.6), 0)
    reseeded = find_changes(Noise(0.2, 0.2, 0.2), 1)
    for low_mask, high_mask, reseeded_mask in zip(low, high, reseeded, strict=True):
        assert high_mask[low_mask].all()
        assert (low_mask != reseeded_mask).any()
    assert (find_changes(Noise(label_noise=0.2), 0)[2] == low[2]).all()
