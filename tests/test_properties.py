"""Property-based tests of tables, ini files, splits and row order."""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import CLASS_NAMES, N, X, Y
from tabular import EDGES, NODES, load_source, load_tables

from amgcn import InputError
from amgcn.artifacts.inference import run_inference
from amgcn.artifacts.trained_model import FittedWeights, TrainedModel
from amgcn.configuration.ini import format_ini, read_ini
from amgcn.configuration.resolution import get_default_settings
from amgcn.data.conversion import convert_to_dataset
from amgcn.data.splits import get_run_split, make_folds
from amgcn.settings.source import DataSource
from amgcn.training.experiment import Experiment

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working directory

SEEDS = st.integers(0, 2**31)
TEXT = st.text(st.sampled_from([*"ab é名#;,|\t\n\"'\\=:[%"]), max_size=8)
TABLE_TOKENS = st.sampled_from([*'01.-e a,;\t|\n\r"#[]{}:\0', "id", "label", "\nn01,n02"])
TARGETS = {"classification": Y, "multi-label": X[:, :3] > 0.7, "regression": X[:, 0]}


def limit_examples(max_examples):
    """Return deterministic Hypothesis settings for `max_examples` examples."""
    return settings(
        max_examples=max_examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


def train_model(dataset, model_name):
    """Return the trained model, and its estimates for `dataset`."""
    experiment = Experiment(dataset, get_default_settings(model_name, {"epochs": 4}), "cpu")
    run = experiment.run()
    model = TrainedModel.from_experiment(experiment, [FittedWeights.from_run(run)], run.split, {})
    return model, run.prediction.estimates


@limit_examples(60)
@given(
    strings=st.lists(TEXT.map("x{}y".format), min_size=4, max_size=4, unique=True),
    separator=st.sampled_from(",;\t|"),
    has_decimal_comma=st.booleans(),
    csv_options=st.fixed_dictionaries(
        {
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
            "index": st.booleans(),
            "na_rep": st.sampled_from(["", "NA", "nan"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig"]),
        }
    ),
    seed=SEEDS,
)
def test_pandas_csv_round_trip(strings, separator, has_decimal_comma, csv_options, seed):
    rng = np.random.RandomState(seed)
    node_count = 30
    id_prefix, column_name, *categories = strings
    ids = np.array([f"{id_prefix}{row}" for row in range(node_count)], dtype=object)
    labels = CLASS_NAMES[Y[:node_count]]
    is_missing = rng.rand(node_count) < 0.1
    amounts = rng.randn(node_count) * 10.0 ** rng.randint(-6, 9)
    nodes = pd.DataFrame(
        {
            "id": ids,
            column_name: np.where(is_missing, np.nan, amounts),
            "count": rng.randint(-5, 5, node_count),
            "label": labels,
            "kind": np.resize(np.array(categories, dtype=object), node_count),
        }
    )
    pairs = rng.randint(node_count, size=(40, 2))
    edges = pd.DataFrame(ids[pairs], columns=["source", "target"]).assign(weight=rng.rand(40))
    decimal = "," if has_decimal_comma and separator != "," else "."
    for path, table in ("n.csv", nodes), ("e.csv", edges):
        shuffled = table[rng.permutation(table.columns)]
        shuffled.to_csv(path, sep=separator, decimal=decimal, **csv_options)

    actual = load_source(nodes="n.csv", edges=["e.csv"])
    expected = convert_to_dataset(nodes.set_index("id").drop(columns="label"), labels, edges)
    assert actual.ids.tolist() == ids.tolist()
    assert actual.kinds == expected.kinds
    column_order = [actual.columns.index(name) for name in expected.columns]
    np.testing.assert_array_equal(actual.features[:, column_order], expected.features)
    assert np.array_equal(actual.labels, expected.labels)
    assert actual.categories["kind"].tolist() == nodes.kind.tolist()
    assert (actual.graphs["topology"] != expected.graphs["topology"]).nnz == 0


@limit_examples(150)
@given(st.lists(TABLE_TOKENS).map("".join))
def test_arbitrary_text_is_parsed_or_raises_input_error(text):
    for tables in {"nodes": text}, {"edges": text}, {"nodes": f"id,label\n{text}"}:
        with suppress(InputError):
            load_tables(**tables)


@limit_examples(150)
@given(
    label=st.text(min_size=1) | TEXT.filter(bool),
    ignored_columns=st.lists(TEXT.filter(bool)),
    placeholder=TEXT,
)
def test_ini_round_trip(label, ignored_columns, placeholder):
    source = DataSource(
        nodes=str(Path("a #1; b.csv").resolve()),
        label=label,
        ignore=(*ignored_columns, label),
        unlabelled=placeholder,
    )
    Path("a.ini").write_text(format_ini({}, source.get_overrides(), "a comment"), encoding="utf-8")
    assert DataSource().with_values(read_ini(Path("a.ini"))) == source


@limit_examples(60)
@given(
    task=st.sampled_from(list(TARGETS)),
    group_count=st.none() | st.integers(8, 40),
    fold_count=st.integers(2, 4),
    seed=SEEDS,
)
def test_splits_partition_the_labelled_nodes_and_groups(task, group_count, fold_count, seed):
    rng = np.random.RandomState(seed)
    y = TARGETS[task].astype(float)
    y[rng.rand(N) < 0.2] = np.nan
    groups = rng.permutation(N) % (group_count or N)
    dataset = convert_to_dataset(X, y, None, task=task, groups=groups if group_count else None)
    labelled = np.flatnonzero(dataset.labelled).tolist()
    folds = make_folds(dataset, fold_count, seed)
    run_splits = [get_run_split(dataset, DataSource(split_seed=seed), index) for index in (0, 1)]
    for split in folds + run_splits:
        parts = list(split.get_parts().values())
        assert all(map(len, parts))
        assert sorted(np.concatenate(parts)) == labelled
        assert sum(len(set(groups[part])) for part in parts) == len(set(groups[labelled]))
    assert sorted(np.concatenate([split.test for split in folds])) == labelled
    assert group_count or not np.array_equal(run_splits[0].test, run_splits[1].test)


def test_folds_are_stratified():
    for split in make_folds(load_tables(), 5, 0):
        assert np.bincount(Y[split.test]).tolist() == [6] * 3


def test_first_run_has_the_default_split():
    dataset = load_tables()
    assert np.array_equal(get_run_split(dataset, DataSource(), 0).test, dataset.splits[0].test)


def test_with_splits_leaves_the_original_unchanged():
    dataset = convert_to_dataset(X, Y, None)
    folds = make_folds(dataset, 3, 0)
    derived = dataset.with_splits(folds, drawn=True).with_splits(folds[:1])
    assert (len(derived.splits), derived.has_drawn_splits) == (1, True)
    assert (dataset.splits, dataset.has_drawn_splits) == ([], False)


def test_group_column_constrains_the_split():
    nodes = NODES.assign(patient=np.arange(N) // 9)
    dataset = load_tables(nodes, group="patient")
    assert len(dataset.columns) == 8
    assert len(set(dataset.splits[0].test // 9)) == 2
    with pytest.raises(InputError, match="has a group in more than one part"):
        load_tables(nodes.assign(split=np.resize(["train", "test"], N)), group="patient")


@pytest.mark.parametrize("model_name", ["amgcn", "amgcn-plus"])
def test_predictions_are_invariant_to_row_edge_and_column_order(model_name):
    # Binary features produce ties in the kNN graph.
    binary_columns = {f"f{index}": X[:, index] > 0.8 for index in range(8)}
    nodes = NODES.assign(**binary_columns, hue=np.resize(list("rg"), N))
    model, _ = train_model(load_tables(nodes[:70], EDGES[EDGES.target < "n70"][::5]), model_name)
    expected = run_inference(model, load_tables(nodes, EDGES[::5]), "cpu").prediction.estimates

    @limit_examples(6)
    @given(SEEDS)
    def check_permutation(seed):
        shuffled_nodes = nodes.sample(frac=1, random_state=seed)
        shuffled_nodes = shuffled_nodes.sample(frac=1, axis=1, random_state=seed)
        shuffled_edges = EDGES[::5].sample(frac=1, random_state=seed)
        actual = run_inference(
            model, load_tables(shuffled_nodes, shuffled_edges), "cpu"
        ).prediction.estimates
        assert np.array_equal(actual, expected[shuffled_nodes.index])

    check_permutation()


@pytest.mark.parametrize("model_name", ["amgcn", "amgcn-plus"])
def test_predictions_are_independent_of_test_labels(model_name):
    nodes = NODES.assign(split=np.repeat(["train", "val", "test"], 30), label_copy=Y)
    _, expected = train_model(load_tables(nodes), model_name)

    @limit_examples(6)
    @given(st.lists(st.sampled_from([*CLASS_NAMES, "aardvark", "yak"]), min_size=1) | st.just([""]))
    def check_test_labels(test_labels):
        relabelled = nodes.assign(label=[*CLASS_NAMES[Y[:60]], *np.resize(test_labels, 30)])
        _, actual = train_model(load_tables(relabelled), model_name)
        assert np.array_equal(actual, expected)

    check_test_labels()
