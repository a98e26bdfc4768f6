"""The scikit-learn estimators: conventions, input formats, saving and model selection."""

import doctest
import pickle
from unittest.mock import patch

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from samples import CLASS_NAMES, IDS, PAIRS, N, X, Y, build_node_table, write_tables
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch_geometric.data import Data

from amgcn import AMGCNClassifier, AMGCNRegressor, InputError, OnGraph
from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.methods import problem
from amgcn.training.experiment import Experiment

ADJACENCY = sp.csr_array((np.ones(len(PAIRS)), tuple(PAIRS.T)), (N, N))
IS_LABELLED = np.arange(N) < 30
PARTIAL_Y = np.where(IS_LABELLED, Y, -1)


def make_classifier(**parameters):
    return AMGCNClassifier(**{"epochs": 15, "nhid1": 16, "random_state": 0} | parameters)


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus"])
def test_classifier_follows_scikit_learn_conventions(model):
    classifier = make_classifier(model=model, k=5, epochs=40)
    with pytest.raises(NotFittedError):
        classifier.predict(X, graph=ADJACENCY)
    rng_state = torch.get_rng_state()
    assert classifier.fit(X, PARTIAL_Y, graph=ADJACENCY) is classifier
    assert clone(classifier).get_params() == classifier.get_params()
    assert classifier.classes_.tolist() == [0, 1, 2]
    assert classifier.n_features_in_ == 8

    accuracy = classifier.score(X, np.where(IS_LABELLED, -1, Y), graph=ADJACENCY)
    assert accuracy == (classifier.transduction_ == Y)[~IS_LABELLED].mean()
    assert accuracy > 0.9
    assert_allclose(classifier.attention_.sum(1), 1, atol=1e-5)
    assert classifier.attention_.shape == (N, len(classifier.channels_))
    assert len(classifier.embedding_) == N

    unpickled = pickle.loads(pickle.dumps(classifier))
    assert_array_equal(unpickled.predict_proba(X, graph=ADJACENCY), classifier.label_distributions_)
    assert torch.equal(torch.get_rng_state(), rng_state)
    refitted = clone(classifier).fit(X, PARTIAL_Y, graph=ADJACENCY)
    assert_array_equal(refitted.embedding_, classifier.embedding_)


@pytest.mark.parametrize("cls", [AMGCNClassifier, AMGCNRegressor, OnGraph, TrainingPipeline])
def test_docstring_examples_pass(cls):
    examples = doctest.DocTestParser().get_doctest(cls.__doc__, {cls.__name__: cls}, "", "", 0)
    results = doctest.DocTestRunner(verbose=False).run(examples)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("estimator_class", [AMGCNClassifier, AMGCNRegressor])
def test_docstring_lists_every_parameter_and_fitted_attribute(estimator_class):
    estimator = estimator_class(epochs=1, random_state=0).fit(X, Y, ADJACENCY)
    public_names = [name for name in vars(estimator) if not name.startswith("_")]
    assert [name for name in public_names if f"\n{name} : " not in estimator.__doc__] == []


def test_all_input_formats_give_the_same_result():
    expected = make_classifier().fit(X, PARTIAL_Y, graph=ADJACENCY).label_distributions_
    edge_index = torch.tensor(PAIRS.T)
    data = Data(
        torch.tensor(X), edge_index, y=torch.tensor(Y), train_mask=torch.tensor(IS_LABELLED)
    )
    mixed_labels = [str(CLASS_NAMES[label]) if label >= 0 else -1 for label in PARTIAL_Y]
    for arguments in (
        (sp.csr_matrix(X), list(PARTIAL_Y), ADJACENCY.toarray()),
        (torch.tensor(X), torch.tensor(PARTIAL_Y), edge_index),
        (X, pd.Series(CLASS_NAMES[Y]).where(IS_LABELLED), [nx.Graph(PAIRS[::-1].tolist())]),
        (pd.DataFrame(X, index=IDS), mixed_labels, nx.Graph(IDS[PAIRS[::-1]].tolist())),
        (X, PARTIAL_Y, PAIRS.tolist()),
        (data,),
    ):
        assert_allclose(make_classifier().fit(*arguments).label_distributions_, expected, atol=1e-5)


def test_estimator_matches_the_command_line(cli):
    split = np.where(np.arange(N) < 21, "train", np.where(IS_LABELLED, "val", "test"))
    data_options = write_tables(build_node_table().assign(split=split))
    assert cli(*data_options, "--seed", 0, "--out", "run").status == 0
    classifier = AMGCNClassifier(random_state=0)
    classifier.fit(X, PARTIAL_Y, graph=ADJACENCY, validation=split == "val")
    assert_allclose(classifier.embedding_, np.load("run/embeddings.npy"), atol=1e-5)


@pytest.mark.parametrize(
    ("features", "graph", "channel_count"),
    [(X, None, 3), (None, ADJACENCY, 3), (X, {"cites": ADJACENCY, "likes": ADJACENCY.T}, 4)],
    ids=["no graph", "no features", "two graphs"],
)
def test_string_classes_are_predicted_from_any_inputs(features, graph, channel_count):
    y = pd.Series(CLASS_NAMES[Y]).where(IS_LABELLED)
    classifier = make_classifier(epochs=60).fit(features, y, graph=graph)
    assert (classifier.predict(features, graph) == CLASS_NAMES[Y]).mean() > 0.85
    assert len(classifier.channels_) == channel_count


@pytest.mark.parametrize("noise_scale", [None, 1e6])
def test_knn_graph_handles_a_single_column_or_a_large_noise_column(noise_scale):
    rng = np.random.default_rng(0)
    if noise_scale is None:
        features = (10 + Y + rng.normal(0, 0.05, N))[:, None]
    else:
        features = np.c_[X, rng.random(N) * noise_scale]
    classifier = make_classifier(model="knn-gcn", epochs=100).fit(features, PARTIAL_Y)
    assert (classifier.transduction_ == Y).mean() > 0.9


def test_fit_does_not_modify_its_inputs():
    features = X.astype(np.float32)
    adjacency = ADJACENCY.copy()
    make_classifier().fit(features, PARTIAL_Y, graph=adjacency)
    assert_array_equal(features, X.astype(np.float32))
    assert (adjacency != ADJACENCY).nnz == 0


def test_invalid_inputs_raise_input_error():
    for arguments, message in (
        ((X, PARTIAL_Y[1:], ADJACENCY), "89 labels"),
        ((X, PARTIAL_Y, ADJACENCY[1:, 1:]), "89 nodes"),
        ((X[None], PARTIAL_Y, ADJACENCY), "nodes × features"),
    ):
        with pytest.raises(InputError, match=message):
            make_classifier().fit(*arguments)
    with pytest.raises(InputError, match=r"1 class.*unlabelled=-1"):
        make_classifier(unlabelled=-1).fit(X, np.where(Y, 1, -1), ADJACENCY)
    with pytest.raises(InputError, match="dropout"):
        make_classifier(dropout=2).fit(X, PARTIAL_Y, ADJACENCY)
    with pytest.raises(InputError, match="pass graph="):
        make_classifier().fit(X, PARTIAL_Y, ADJACENCY).predict(X)


@pytest.mark.parametrize(("parameter", "value"), [("validation_fraction", 1), ("device", "tpu")])
def test_error_names_the_parameter_without_a_flag(parameter, value):
    with pytest.raises(InputError, match=f"^{parameter} must be") as caught:
        make_classifier(**{parameter: value}).fit(X, PARTIAL_Y, ADJACENCY)
    assert (caught.value.parameter, caught.value.value) == (parameter, value)


EXPECTED_FAILED_CHECKS = {
    "check_dtype_object": "invalid input raises InputError, but the check expects TypeError",
    "check_supervised_y_2d": "a column vector y is accepted without a warning, as OGB stores it",
    "check_methods_subset_invariance": "predictions depend on other rows, through the kNN graph",
    "check_sample_weight_equivalence_on_dense_data": "a node with weight 0 is still a neighbour",
    "check_sample_weight_equivalence_on_sparse_data": "a node with weight 0 is still a neighbour",
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [
        estimator_class(k=2, epochs=25, nhid1=16, nhid2=8, lr=0.03)
        for estimator_class in (AMGCNClassifier, AMGCNRegressor)
    ],
    expected_failed_checks=lambda estimator: EXPECTED_FAILED_CHECKS,
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_string_classes_are_sorted_lexicographically():
    labels = np.array(["10", "2", "3"])[Y]
    classifier = make_classifier(epochs=40).fit(X, labels, graph=ADJACENCY)
    assert classifier.classes_.tolist() == ["10", "2", "3"]
    predicted = classifier.classes_[classifier.predict_proba(X, ADJACENCY).argmax(1)]
    assert (predicted == labels).mean() > 0.9


def test_torch_default_dtype_and_device_are_ignored_and_restored():
    def fit_and_predict():
        return make_classifier().fit(X, PARTIAL_Y, ADJACENCY).predict_proba(X, ADJACENCY)

    expected = make_classifier().fit(X, PARTIAL_Y, ADJACENCY).label_distributions_
    torch.set_default_dtype(torch.float64)
    try:
        assert_array_equal(fit_and_predict(), expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert_array_equal(fit_and_predict(), expected)


def test_labels_with_zero_weight_are_ignored_and_only_verbose_prints(capsys):
    def fit_with_weights(y, **parameters):
        classifier = make_classifier(settings={"class_balance": 0}, **parameters)
        return classifier.fit(
            X, y, ADJACENCY, validation=np.arange(60, N), sample_weight=np.arange(N) >= 20
        )

    corrupted_y = np.where(np.arange(N) < 20, (Y + 1) % 3, Y)
    assert_allclose(
        fit_with_weights(corrupted_y).embedding_, fit_with_weights(Y).embedding_, atol=1e-6
    )
    assert capsys.readouterr() == ("", "")
    fit_with_weights(Y, verbose=True)
    assert "15/15" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("estimator_class", "y"),
    [
        (AMGCNClassifier, np.where(IS_LABELLED, 10 * Y, -1)),
        (AMGCNClassifier, np.array(["1", "2", "10"])[Y]),
        (AMGCNClassifier, np.where(IS_LABELLED[:, None], np.c_[Y > 0, Y < 2, Y > 5], -1)),
        (AMGCNRegressor, np.where(IS_LABELLED, Y - 1.0, np.nan)),
    ],
)
def test_saved_directory_loads_in_python_and_on_the_command_line(estimator_class, y, cli):
    frame = build_node_table().drop(columns="label").set_index("id")
    estimator = estimator_class(epochs=40, directed=True, random_state=0)
    estimator.fit(frame, y, graph=ADJACENCY)
    assert estimator.score(frame, y, graph=ADJACENCY) > 0.8
    assert {path.name for path in estimator.save("run").iterdir()} >= {"model.pt", "report.png"}
    loaded = estimator_class.load(estimator_class.load("run").save("copy"))
    assert_array_equal(loaded.predict(frame, ADJACENCY), estimator.transduction_, strict=True)

    result = cli("predict", "run", *write_tables(frame.reset_index()), "--out", "new")
    assert result.status == 0, result.err
    pd.testing.assert_series_equal(
        pd.read_csv("run/predictions.csv").prediction,
        pd.read_csv("new/predictions.csv").prediction,
        atol=1e-4,
    )
    with pytest.raises(InputError, match="already exists"):
        estimator.save("run")


def test_command_line_run_loads_as_an_estimator(cli):
    assert cli(*write_tables(), "--set", "epochs=9", "--out", "run").status == 0
    frame = build_node_table().drop(columns="label").set_index("id")
    predicted = AMGCNClassifier.load("run").predict(frame, ADJACENCY)
    assert predicted.tolist() == pd.read_csv("run/predictions.csv").prediction.tolist()
    with pytest.raises(InputError, match="classification model"):
        AMGCNRegressor.load("run")


def test_grid_search_hides_test_labels_and_shares_knn_graphs():
    data = Data(torch.tensor(X), torch.tensor(PAIRS.T), y=torch.tensor(Y))  # with all labels
    nodes = np.arange(60)
    folds = KFold(3)
    search = GridSearchCV(
        OnGraph(make_classifier(), data), {"estimator__k": [3, 7]}, cv=folds, refit=False
    )
    with (
        patch.object(Experiment, "run", autospec=True, side_effect=Experiment.run) as run,
        patch.object(problem, "knn_graph", wraps=problem.knn_graph) as knn_graph,
    ):
        assert search.fit(nodes, CLASS_NAMES[Y[nodes]]).best_score_ > 0.8
    labelled_rows = [
        np.flatnonzero(call.args[0].dataset.labelled).tolist() for call in run.call_args_list
    ]
    assert labelled_rows == 2 * [train_rows.tolist() for train_rows, _ in folds.split(nodes)]
    assert [call.args[1] for call in knn_graph.call_args_list] == [3, 7]


def test_model_selection_by_node_id_for_each_task():
    frame = pd.DataFrame(X, index=IDS)
    nodes = IDS[::-1]
    on_graph = OnGraph(make_classifier(epochs=30, unlabelled=None), frame, ADJACENCY)
    binary_y = np.sign(Y - 0.5)[::-1]
    assert cross_val_score(on_graph, nodes, binary_y, cv=2, scoring="roc_auc").min() > 0.9

    calibrated = CalibratedClassifierCV(on_graph, cv=2).fit(nodes, CLASS_NAMES[Y][::-1])
    assert (calibrated.predict(IDS) == CLASS_NAMES[Y]).mean() > 0.9

    label_matrix = np.c_[Y > 0, Y < 2].astype(int)
    assert (cross_val_predict(on_graph, IDS, label_matrix, cv=2) == label_matrix).mean() > 0.9

    regressor = OnGraph(AMGCNRegressor(epochs=40, random_state=0), frame, ADJACENCY)
    assert cross_val_score(regressor, IDS, Y - 1.0, cv=2).min() > 0.7
    with pytest.raises(InputError, match="not nodes"):
        on_graph.fit(["n01", "ghost"], [0, 1])
