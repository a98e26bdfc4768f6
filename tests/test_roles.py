"""Assignment of column roles, and the equivalence rule for ids, classes and categories."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import CLASS_NAMES, IDS, PAIRS, N, X, Y, write_tables
from tabular import (
    ADJACENCY,
    EDGES,
    NODES,
    assert_equals_sample,
    format_csv,
    load_source,
    load_tables,
)

from amgcn import InputError
from amgcn.data.values import factorize_canonical, match_values

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working directory

EDGE_COUNT = len(PAIRS)
NUMERIC_IDS = np.random.RandomState(0).permutation(N)
NUMERIC_EDGES = pd.DataFrame(NUMERIC_IDS[PAIRS], columns=["source", "target"])
NODE_PARTS = np.repeat(["train", "val", "test"], N // 3)


def test_value_equivalence():
    indices = match_values(["12.0", "1.3e+01", "YES", "012", "12e0"], ["12", "13", "yes"])
    assert indices.tolist() == [0, 1, 2, -1, -1]
    assert match_values(["AA", "Aa"], ["Aa", "aa"]).tolist() == [-1, 0]
    assert match_values(["a", "A"], ["a"]).tolist() == [0, -1]
    assert match_values(["a", "A"], ["a"], strict=False).tolist() == [0, 0]
    # A float of this magnitude has lost digits.
    assert match_values(["9e+17"], ["900000000000000000"]).tolist() == [-1]
    assert factorize_canonical(["2.0", " 2", "Aa", "aa"])[1] == ["2", "Aa", "aa"]
    assert factorize_canonical(["2", "2.0", "2.1", "2.10"])[1] == ["2", "2.0", "2.1", "2.10"]


EQUIVALENT_EDGES = {
    "relation between the endpoints": format_csv(
        EDGES.assign(r="binds")[["source", "r", "target"]], header=False
    ),
    "Neo4j": EDGES.assign(t="IS").set_axis([":START_ID(P)", ":END_ID(P)", ":TYPE"], axis=1),
    "Gephi": EDGES.assign(
        Type="Undirected", Id=range(EDGE_COUNT), Label="", timeset="", Weight=1.0
    ),
    "unknown names after a text column": pd.DataFrame(
        {"how": "met", "a": EDGES.source, "b": EDGES.target}
    ),
    "NetworkX without data": format_csv(EDGES.assign(d="{}"), header=False, sep=" "),
    "upper case": EDGES.map(str.upper),
    "matrix with ids": format_csv(pd.DataFrame(ADJACENCY, IDS, IDS).iloc[::-1], index=True),
    "matrix without ids": format_csv(pd.DataFrame(ADJACENCY.astype(int)), header=False),
}


@pytest.mark.parametrize("name", EQUIVALENT_EDGES)
def test_endpoint_columns_are_detected(name):
    assert_equals_sample(load_tables(edges=EQUIVALENT_EDGES[name]))


@pytest.mark.parametrize("float_format", ["%.1f", "%.18e"])
def test_ids_formatted_as_floats(float_format):
    edges = format_csv(NUMERIC_EDGES.astype({"target": float}), float_format=float_format)
    assert_equals_sample(load_tables(NODES.assign(id=NUMERIC_IDS), edges), NUMERIC_IDS)
    assert load_source(edges=["edges.csv"], labels="nodes.csv").node_count == N


def test_id_column_is_detected_from_edges():
    nodes = NODES.rename(columns={"id": "member"})
    assert_equals_sample(load_tables(format_csv(nodes, index=True)))
    assert_equals_sample(load_tables(nodes[[*nodes.columns[1:], "member"]]))
    assert_equals_sample(
        load_tables(NODES.rename(columns={"id": "member:ID(M)", "label": ":LABEL"}))
    )
    assert_equals_sample(
        load_tables(NODES.drop(columns="id"), pd.DataFrame(PAIRS, columns=["u", "v"])), range(N)
    )
    with pytest.raises(InputError, match="--id"):
        load_tables(format_csv(nodes.assign(member=NUMERIC_IDS), index=True), NUMERIC_EDGES)
    with pytest.raises(InputError, match="--id"):
        load_tables(NODES.assign(id=range(N), user_id=NUMERIC_IDS), NUMERIC_EDGES)
    edges_with_counts = NUMERIC_EDGES.assign(n=1 + np.arange(EDGE_COUNT) % 3)[
        ["n", "source", "target"]
    ]
    with pytest.raises(InputError, match="--source"):
        load_tables(NODES.assign(id=NUMERIC_IDS), format_csv(edges_with_counts, header=False))


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        (
            format_csv(EDGES.assign(t=1.6e9 + np.arange(EDGE_COUNT)), header=False),
            {},
            "--weight 2 or --ignore 2",
        ),
        (format_csv(EDGES.assign(t=np.arange(EDGE_COUNT) % 2), header=False), {}, "--weight 2"),
        (
            format_csv(EDGES.assign(t=["#REF!", *[2] * (EDGE_COUNT - 1)]), header=False),
            {},
            "--weight 2",
        ),
        (format_csv(EDGES.assign(t=2001), header=False), {}, "--weight 2"),
        (
            format_csv(EDGES.assign(d="{'weight':", e="2}"), header=False, sep=" "),
            {},
            "dictionaries",
        ),
        (
            EDGES.set_axis(["a", "b"], axis=1).assign(c=IDS[0]),
            {},
            "endpoints; .*--source and --target",
        ),
        (EDGES, {"source": "sorce"}, "did you mean source"),
        (EDGES, {"group": "patient"}, "no column patient"),
        (EDGES, {"categorical": ["id"]}, "no effect"),
        (EDGES, {"sep": ["labels:tab"]}, "no effect"),
        (EDGES, {"header": ["1st"]}, "header"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_ambiguous_column_or_invalid_option_is_rejected(edges, options, message):
    with pytest.raises(InputError, match=message):
        load_tables(edges=edges, **options)


def test_options_select_edge_columns():
    timestamped_edges = format_csv(EDGES.assign(t=np.arange(EDGE_COUNT) + 2), header=False)
    assert_equals_sample(load_tables(edges=timestamped_edges, ignore=["2"]))
    assert_equals_sample(
        load_tables(format_csv(NODES, header=False), timestamped_edges, ignore=["edges:2"])
    )
    with pytest.raises(InputError, match="nodes:2 or edges:2"):
        load_tables(format_csv(NODES, header=False), timestamped_edges, ignore=["2"])
    three_id_columns = pd.DataFrame({"by": IDS[0], "a": EDGES.source, "b": EDGES.target})
    assert_equals_sample(load_tables(edges=three_id_columns, source="a", target="b"))


@pytest.mark.parametrize("option", ["--source=a", "--directed", "--array=graph=W"])
def test_option_without_effect_is_rejected(option, cli):
    parameter = option.removeprefix("--").split("=")[0]
    assert parameter in cli(*write_tables()[:2], option).error


@pytest.mark.parametrize(
    "columns",
    [
        {"split": np.where(np.arange(N) == 0, "NA", NODE_PARTS)},
        {"subset": NODE_PARTS},
        {f"{part}_mask": part == NODE_PARTS for part in NODE_PARTS},
        {
            f"{part}_mask_{index}": np.where(part == NODE_PARTS, "yes", "no")
            for index in (0, 1)
            for part in NODE_PARTS
        },
        {f"is_{part}": (part == NODE_PARTS).astype(int) for part in NODE_PARTS},
        {part: part == NODE_PARTS for part in ("val", "test", "train")},
    ],
)
def test_split_columns_define_split_and_are_not_features(columns):
    dataset = load_tables(NODES.assign(**columns))
    assert_equals_sample(dataset)
    (split,) = dataset.splits
    assert not dataset.has_drawn_splits
    assert split.test.tolist() == list(range(60, N))
    assert split.validation.tolist() == list(range(30, 60))


def test_label_copies_are_excluded_from_features(messages):
    dataset = load_tables(NODES.assign(code=7 - Y, word=CLASS_NAMES[::-1][Y], row=np.arange(N) + 1))
    assert_equals_sample(dataset)
    assert any("'code', 'word' duplicates the label" in message for message in messages)
    assert_equals_sample(
        load_tables(NODES.assign(**{name: name == CLASS_NAMES[Y] for name in CLASS_NAMES}))
    )
    assert_equals_sample(
        load_tables(NODES.assign(seen=np.where(np.arange(N) % 2, CLASS_NAMES[Y], "")))
    )
    messages.clear()
    load_tables(NODES.assign(ant=Y == 0))
    assert any("label determines 'ant'" in message for message in messages)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.char.add(IDS, "!"), "--label"),
        (["ant;bee", "bee;ant", "cat"], "--task multi-label"),
        (["ant, bee", "bee", "ant"], "--task multi-label"),
        (["['ant', 'bee']", "['cat']"], "--task multi-label"),
        (np.arange(18, 48), "--task regression"),
        (["ant bee", "bee ant", "cat"], "--task multi-label"),
        (["1", "2", "-99"], "--unlabelled=-99"),
        (["1", "2", "tbd"], "--unlabelled=tbd"),
        (["ant", "bee", "Unknown"], "--unlabelled=Unknown"),
    ],
)
def test_labels_that_may_not_be_classes_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        load_tables(NODES.assign(label=np.resize(labels, N)))


@pytest.mark.parametrize(
    "classes",
    [["3.1", "3.10", "3.2"], [str(10**18 + i) for i in range(3)], ["07", "7"], ["-2", "-1", "0"]],
)
def test_similar_class_names_remain_distinct(classes):
    assert load_tables(NODES.assign(label=np.resize(classes, N))).classes == classes


def test_explicit_task_accepts_numeric_classes(messages):
    ages = NODES.assign(label=np.resize(np.arange(18, 48), N))
    assert len(load_tables(ages, task="classification").classes) == 30
    load_tables(NODES.assign(label=Y - 1))
    assert any("-1 means unlabelled" in message for message in messages)


def test_multi_label_long_wide_and_list_formats():
    matrix = np.column_stack([Y == 0, Y < 2, np.arange(N) % 2]).astype(np.float32)
    cells = [list(CLASS_NAMES[row > 0]) for row in matrix]
    matrix[5] = np.nan
    cells[5] = None
    long_table = pd.DataFrame({"id": IDS, "label": cells}).explode("label")
    wide_table = pd.DataFrame(matrix, columns=CLASS_NAMES).assign(id=IDS)
    features = NODES.drop(columns="label")
    for table in long_table, wide_table:
        Path("labels.csv").write_text(format_csv(table))
        dataset = load_tables(features, labels="labels.csv", task="multi-label")
        has_labels = matrix.sum(axis=1) != 0  # a blank cell cannot represent an empty label set
        np.testing.assert_array_equal(dataset.labels[has_labels], matrix[has_labels])
        assert dataset.classes == list(CLASS_NAMES)
    serialised_lists = [None if row is None else str(list(map(str, row))) for row in cells]
    np.testing.assert_array_equal(
        load_tables(features.assign(label=serialised_lists), task="multi-label").labels, matrix
    )
    Path("labels.csv").write_text(format_csv(long_table))
    with pytest.raises(InputError, match="--task multi-label"):
        load_tables(features, labels="labels.csv")


def test_regression_keeps_minus_one_and_decimal_commas():
    targets = np.r_[-1, np.nan, 1000 * X[2:, 0] + X[2:, 1]].round(3)
    dataset = load_tables(
        format_csv(NODES.assign(label=targets), sep=";", decimal=","), task="regression"
    )
    np.testing.assert_array_equal(dataset.labels, targets)
    assert dataset.classes == []
    assert dataset.task == "regression"


def test_directed_graph_has_one_channel_per_direction():
    graphs = load_tables(directed=True).graphs
    assert np.array_equal(graphs["outgoing"].toarray(), np.triu(ADJACENCY))
    assert np.array_equal(graphs["incoming"].toarray(), np.tril(ADJACENCY))


@pytest.mark.parametrize(
    ("cells", "sep", "expected"),
    [
        (["950", "1.050", "1.000,5"], ";", [950, 1050, 1000.5]),
        (["950", "1,050.5", "NA"], "\t", [950, 1050.5, np.nan]),
        (["950", "1 050,5", "2\xa0000\xa0000"], ";", [950, 1050.5, 2e6]),
        (["01/01/2000 12:00 AM", "01/13/2000 12:00 PM", ""], ",", [0, 12.5, np.nan]),
        (["TRUE", "false", "−2"], ",", [1, 0, -2]),
        (["2000-01-02", "2000-01-01T12:00:00+06:00", ""], ",", [1, 0.25, np.nan]),
        (["13/01/2000", "02/01/2000", "01/02/2000"], ",", [12, 1, 31]),
        (["02.01.2000", "03.01.2000", "01.02.2000"], ",", [1, 2, 31]),
        (["950", "1.050", "2.100"], ";", "thousands or decimals"),
        (["03/01/2000", "02/01/2000", "01/02/2000"], ",", "day or the month first"),
        (["5%", "7%", "9%"], ",", "plain numbers"),
    ],
)
def test_number_and_date_formats(cells, sep, expected):
    text = format_csv(NODES[["id", "label"]].assign(value=np.repeat(cells, N // 3)), sep=sep)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            load_tables(text)
    else:
        np.testing.assert_allclose(load_tables(text).features[:: N // 3, 0], expected)
