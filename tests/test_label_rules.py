"""Placeholders, label lists and label copies follow the same rules in files and in Python."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from samples import CLASS_NAMES, IDS, PAIRS, N, X, Y
from sklearn.base import clone
from tabular import NODES, load_tables

from amgcn import AMGCNClassifier, AMGCNRegressor, InputError, OnGraph
from amgcn.data.conversion import convert_to_dataset

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working directory

ROWS = np.arange(N)
IS_UNLABELLED = ROWS >= 60
INDICATORS = (np.random.default_rng(0).random((N, 3)) < 0.45).astype(int)


def build_estimator(estimator_class=AMGCNClassifier, **parameters):
    return estimator_class("mlp", epochs=2, random_state=0, **parameters)


@pytest.mark.parametrize(
    ("task", "labels", "placeholder"),
    [
        ("classification", Y, -100),
        ("classification", Y, -2),
        ("classification", Y, 255),
        ("classification", ROWS % 20, -9999),
        ("classification", CLASS_NAMES[Y], "unknown"),
        ("regression", 5 + X[:, 0], -1),
        ("regression", 4 * X[:, 0] - 3, -1),
        ("regression", X[:, 0] - 1, 9999),
    ],
)
def test_placeholder_must_be_named_in_both_interfaces(task, labels, placeholder):
    y = np.where(IS_UNLABELLED, placeholder, labels)
    with pytest.raises(InputError, match=f"--unlabelled={placeholder}"):
        load_tables(NODES.assign(label=y), task=task)
    with pytest.raises(InputError, match=f"pass unlabelled={placeholder!r}, or unlabelled=None"):
        convert_to_dataset(X, y, None, task=task)
    for argument, expected in (str(placeholder), ~IS_UNLABELLED), ("", np.ones(N, bool)):
        from_file = load_tables(NODES.assign(label=y), task=task, unlabelled=argument)
        from_python = convert_to_dataset(X, y, None, task=task, unlabelled=argument)
        assert from_file.labelled.tolist() == from_python.labelled.tolist() == expected.tolist()


def test_unlabelled_parameter_is_saved_and_applies_to_score():
    y = np.where(IS_UNLABELLED, 7, Y)
    fitted = build_estimator(unlabelled=7).fit(X, y)
    load_source = AMGCNClassifier.load(fitted.save("run"))
    assert load_source.classes_.tolist() == [0, 1, 2]
    assert load_source.unlabelled == "7"
    assert load_source.score(X, y) == pytest.approx((fitted.transduction_ == Y)[:60].mean())
    assert build_estimator(unlabelled=None).fit(X, Y - 1).classes_.tolist() == [-1, 0, 1]


def test_on_graph_ignores_unlabelled_nodes():
    y = np.where(IS_UNLABELLED, -1, Y + 5)
    fitted = OnGraph(build_estimator(), X, PAIRS).fit(ROWS, y)
    assert fitted.classes_.tolist() == [5, 6, 7]
    assert fitted.score(ROWS, y) == pytest.approx((fitted.predict(ROWS) == y)[:60].mean())
    with pytest.raises(InputError, match="unlabelled=-1"):
        OnGraph(build_estimator(AMGCNRegressor), X).fit(ROWS, y)


def test_clone_of_on_graph_keeps_metadata_requests():
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = OnGraph(build_estimator(), X).set_fit_request(sample_weight=True)
        assert clone(estimator).get_metadata_routing().fit.requests["sample_weight"] is True


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a, b;c", "a, b", "c"], ["a, b", "c"]),
        (["['a, b', 'c']", "['a, b']", "[]"], ["a, b", "c"]),
        (["a,b", "a", "c"], ["a", "b", "c"]),
        (["1 4", "4 7", "2"], ["1", "2", "4", "7"]),
        (["ant bee", "ant", "bee"], ["ant", "bee"]),
        (["red ant", "red bee", "cat"], ["cat", "red ant", "red bee"]),
    ],
)
def test_one_separator_applies_to_a_label_column(cells, expected):
    assert (
        load_tables(NODES.assign(label=np.array(cells)[Y]), task="multi-label").classes == expected
    )


def test_items_of_a_list_are_not_split():
    y = [[["a, b"], ["c|d"], []][label] for label in Y]
    from_file = load_tables(NODES.assign(label=list(map(str, y))), task="multi-label")
    assert convert_to_dataset(X, y, None, task=None).classes == from_file.classes == ["a, b", "c|d"]


def test_label_file_of_space_separated_lists():
    lines = (
        " ".join([node, *CLASS_NAMES[row > 0]]) for node, row in zip(IDS, INDICATORS, strict=True)
    )
    Path("labels.txt").write_text("\n".join(lines))
    dataset = load_tables(NODES.drop(columns="label"), labels="labels.txt", task="multi-label")
    assert dataset.classes == list(CLASS_NAMES)
    assert np.array_equal(dataset.labels, INDICATORS)


def test_copies_of_multi_label_targets_are_excluded():
    cells = [";".join(CLASS_NAMES[row > 0]) or "[]" for row in INDICATORS]
    copies = {
        "is_ant": INDICATORS[:, 0],
        "no_bee": np.where(INDICATORS[:, 1], "n", "y"),
        "tags": cells,
    }
    table = NODES.assign(label=cells, **copies)
    frame = table.drop(columns=["id", "label"])
    for dataset in (
        load_tables(table, task="multi-label"),
        convert_to_dataset(frame, INDICATORS, None, task=None),
    ):
        assert list(dataset.kinds) == [f"f{index}" for index in range(8)]


def test_copy_of_the_label_is_excluded_from_a_frame():
    frame = pd.DataFrame({"size": X[:, 0], "outcome": CLASS_NAMES[Y]})
    assert list(convert_to_dataset(frame, Y, None).kinds) == ["size"]
    with pytest.warns(UserWarning, match="outcome"):
        fitted = OnGraph(build_estimator(), frame).fit(ROWS[:60], Y[:60])
    assert list(fitted.estimator_.model_.preparation.kinds) == ["size"]


def test_fit_under_sparse_array_configuration():
    titles = [f"the {CLASS_NAMES[row % 3]} ate word{row} and word{row + 1}" for row in ROWS]
    frame = pd.DataFrame({"city": CLASS_NAMES[ROWS // 30], "title": titles})
    with sklearn.config_context(sparse_interface="sparray"):
        assert build_estimator().fit(frame, Y).predict(frame).shape == (N,)
