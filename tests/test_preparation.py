"""Preprocessing of numeric, categorical and text columns, and its serialisation."""

import tracemalloc
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from samples import CLASS_NAMES, PAIRS, N, X, Y
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer

from amgcn.data.conversion import convert_to_dataset
from amgcn.data.preparation import Preparation
from amgcn.data.preparation_fitting import fit_preparation

RNG = np.random.RandomState(0)
RELEASED_MODELS = sorted(Path(__file__).with_name("stored").glob("format-*/*.pt"))


def fit_transform(x, mode="auto", **options):
    dataset = convert_to_dataset(x, None, None)
    matrix = fit_preparation(dataset, mode, **options).transform(dataset)
    return matrix.toarray() if sp.issparse(matrix) else matrix


def fit_transform_graph(dataset, **options):
    return fit_preparation(dataset, "raw", **options).transform_graphs(dataset)["topology"]


def test_dense_columns_are_standardised_and_missing_values_get_indicators():
    income = np.where(np.arange(N) == 3, np.nan, 1e6 * X[:, 1])
    colour = np.resize(["red", "blue", ""], N)
    actual = fit_transform(pd.DataFrame({"income": income, "flag": Y == 0, "colour": colour}))
    imputed = np.nan_to_num(income, nan=np.nanmean(income))
    np.testing.assert_allclose(actual[:, 0], (imputed - imputed.mean()) / imputed.std(), atol=1e-4)
    expected_indicators = np.column_stack([Y == 0, np.isnan(income), Y == 1, Y == 0])
    assert np.array_equal(actual[:, 1:], expected_indicators)


@pytest.mark.parametrize("outlier_count", [1, 50])
@pytest.mark.parametrize("sentinel", [-9999, 1e12])
def test_outliers_do_not_shrink_the_variance_of_inliers(outlier_count, sentinel):
    column = np.r_[[sentinel] * outlier_count, RNG.normal(40, 3, 1000)][:, None]
    assert fit_transform(column)[outlier_count:].std() > 0.5
    assert fit_transform(column, robust=False)[outlier_count:].std() < 0.05


def test_log_normal_column_is_log_transformed():
    logarithms = RNG.normal(3, 2, 1000)
    actual = fit_transform(np.exp(logarithms)[:, None])[:, 0]
    assert np.corrcoef(actual, logarithms)[0, 1] > 0.99


@pytest.mark.parametrize("offset", [1e3, -1e3, 1e12])
def test_shifted_log_normal_column_is_log_transformed(offset):
    logarithms = np.random.default_rng(0).normal(3, 2, 1000)
    actual = fit_transform(np.exp(logarithms)[:, None] + offset)[:, 0]
    assert np.corrcoef(actual, logarithms)[0, 1] > 0.97


def test_sparse_and_dense_storage_give_the_same_output():
    x = np.exp(RNG.normal(0, 3, (300, 30))) * (RNG.rand(300, 30) < [0.9, *[0.1] * 29])
    sparse_dataset = convert_to_dataset(x, None, None)
    assert sp.issparse(sparse_dataset.features)
    dense_dataset = replace(sparse_dataset, features=x.astype(np.float32))
    expected = fit_preparation(dense_dataset, "auto").transform(dense_dataset)
    np.testing.assert_allclose(fit_transform(x), sp.csr_array(expected).toarray(), atol=1e-4)


def test_text_column_matches_tfidf_vectorizer():
    vocabulary = [f"word{index}" for index in range(40)]
    documents = [" ".join(RNG.choice(vocabulary, 5)) + " the" for _ in range(N)]
    actual = fit_transform(pd.DataFrame({"title": documents}))
    expected = TfidfVectorizer(min_df=2, stop_words="english").fit_transform(documents).toarray()
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)


@pytest.mark.parametrize("to_storage", [np.array, sp.csr_array])
@pytest.mark.parametrize("max_count", [1, 4])
def test_tfidf_applies_only_to_count_columns(max_count, to_storage):
    rng = np.random.default_rng(0)
    counts = rng.integers(1, max_count + 1, (300, 80))
    counts *= rng.random((300, 80)) < [0.7, *[0.15] * 79]
    income = rng.normal(50_000, 9000, 300).round()
    gain = rng.integers(1000, 3000, 300) * (rng.random(300) < 0.1)
    fraction = rng.random(300) * (rng.random(300) < 0.9)
    measurements = np.column_stack([income, gain, fraction])
    actual = fit_transform(to_storage(np.hstack([measurements, counts])), "tfidf")
    expected_tfidf = TfidfTransformer().fit_transform(counts).toarray()
    np.testing.assert_allclose(actual[:, 3:], expected_tfidf, atol=1e-5)
    np.testing.assert_allclose(actual[:, :3], fit_transform(measurements), atol=1e-4)


def test_graph_is_invariant_to_the_unit_of_edge_weights():
    weights = RNG.randint(1, 9, len(PAIRS))
    original = convert_to_dataset(X, None, (PAIRS, weights))
    rescaled = convert_to_dataset(X, None, (PAIRS, 1e-4 * weights))
    np.testing.assert_allclose(
        fit_transform_graph(original).toarray(), fit_transform_graph(rescaled).toarray(), rtol=1e-6
    )
    assert fit_transform_graph(rescaled, robust=False).max() < 1e-3


def test_long_cell_does_not_pad_other_cells():
    cells = np.resize(np.array(["a", "b"], dtype=object), 2000)
    cells[:2] = "x" * 50_000
    frame = pd.DataFrame({"kind": cells}, index=[cells[0], *range(1999)])
    tracemalloc.start()
    dataset = convert_to_dataset(frame, list(np.roll(cells, 7)[::-1]), None)
    checksum = dataset.compute_checksum()
    matrix = fit_preparation(dataset, "auto").transform(dataset)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert checksum
    assert matrix.shape == (2000, 3)
    assert peak_bytes < 2 * 10**7


def test_stored_dict_restores_every_field():
    frame = pd.DataFrame({"size": np.exp(9 * X[:, 0]), "colour": CLASS_NAMES[Y]})
    fitted = fit_preparation(convert_to_dataset(frame, None, PAIRS, directed=True), "auto")
    # A distinct value for each key exposes one that is omitted, or read into the wrong field.
    stored = {key: torch.tensor([index]) for index, key in enumerate(fitted.to_dict(), 1)}
    assert len(stored) == len(fields(Preparation))
    stored |= {"columns": ["size"], "categories": {"colour": ["ant"]}, "expression": None}
    assert Preparation.from_dict(stored).to_dict() == stored


@pytest.mark.parametrize(
    "path", RELEASED_MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_stored_dict_keeps_the_keys_and_values_of_released_models(path):
    stored = torch.load(path, weights_only=True)["preparation"]
    restored = Preparation.from_dict(stored).to_dict()
    for key, expected in stored.items():
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(restored[key], expected, rtol=0, atol=0)
        else:
            assert restored[key] == expected
