"""The reduction of a typed graph: paths, aggregates, hubs, row order and time."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from test_docs import extract_commands, run_python_examples

from amgcn.data.dataset import Dataset
from amgcn.data.preparation import Preparation
from amgcn.data.preparation_fitting import fit_preparation
from amgcn.data.typed import planning
from amgcn.data.typed.graph import EdgeSet, TypedGraph
from amgcn.data.typed.reduction import reduce_to_dataset
from amgcn.runtime.arrays import to_dense
from amgcn.runtime.errors import InputError


def make_nodes(count, numbers=None, **fields):
    numbers = numbers or {}
    features = np.array(list(numbers.values()), np.float32).reshape(len(numbers), count).T
    fields = {"nodes": np.array([f"n{row}" for row in range(count)], object)} | fields
    return Dataset("nodes", features, {}, np.full(count, -1), [], columns=list(numbers), **fields)


def link_rows(name, source_type, target_type, targets, **fields):
    pairs = np.column_stack([np.arange(len(targets)), targets])
    return EdgeSet(name, source_type, target_type, pairs, **fields)


def make_shop(seed, is_timed, directed=False):
    """Return orders with two relations, products, their tags, and edges within two types."""
    rng = np.random.default_rng(seed)

    def draw_times(count):
        return rng.integers(12, size=count).astype(float) if is_timed else None

    def draw_pairs(count, source_count, target_count):
        return rng.integers([source_count, target_count], size=(count, 2))

    amounts = np.where(rng.random(120) < 0.1, np.nan, rng.integers(1, 6, 120))
    products = make_nodes(
        40,
        {"price": rng.integers(1, 4, 40)},
        categories={"colour": rng.choice(["red", "blue", ""], 40).astype(object)},
        texts={"title": np.array([" ".join(rng.choice(list("bcdefg"), 4)) for _ in range(40)])},
        times=draw_times(40),
    )
    nodes = {
        "order": make_nodes(120, {"amount": amounts}, times=draw_times(120)),
        "payer": make_nodes(25),
        "shop": make_nodes(3),
        "product": products,
        "tag": make_nodes(5),
    }
    edges = [
        link_rows("payer", "order", "payer", rng.integers(25, size=120)),
        link_rows("shop", "order", "shop", rng.integers(3, size=120)),
        EdgeSet(
            "contains",
            "order",
            "product",
            draw_pairs(400, 120, 40),
            weights=rng.integers(1, 3, 400).astype(float),
            categories={"wrap": rng.choice(["gift", "plain"], 400).astype(object)},
            times=draw_times(400),
        ),
        EdgeSet("tags", "tag", "product", draw_pairs(100, 5, 40)),
        EdgeSet("knows", "payer", "payer", draw_pairs(60, 25, 25), times=draw_times(60)),
        EdgeSet(
            "rates",
            "order",
            "order",
            draw_pairs(500, 120, 120),
            numbers={"rating": rng.integers(-3, 4, 500).astype(float)},
            times=draw_times(500),
        ),
    ]
    return TypedGraph(nodes, edges, "order", directed)


def select_rows(graph, node_rows, edge_rows):
    """Return `graph` with these rows of each type and edge set, and without dangling edges."""
    positions = {}
    for name, rows in node_rows.items():
        positions[name] = np.full(graph.nodes[name].node_count, -1)
        positions[name][rows] = np.arange(len(rows))
    edge_sets = []
    for edges in graph.edges:
        pairs = np.column_stack(
            [
                positions[edges.source_type][edges.pairs[:, 0]],
                positions[edges.target_type][edges.pairs[:, 1]],
            ]
        )
        rows = edge_rows[edges.name]
        rows = rows[(pairs[rows] >= 0).all(axis=1)]
        edge_sets.append(
            replace(
                edges,
                pairs=pairs[rows],
                weights=None if edges.weights is None else edges.weights[rows],
                numbers={name: values[rows] for name, values in edges.numbers.items()},
                categories={name: values[rows] for name, values in edges.categories.items()},
                times=None if edges.times is None else edges.times[rows],
            )
        )
    nodes = {name: graph.nodes[name].reorder_nodes(rows) for name, rows in node_rows.items()}
    return replace(graph, nodes=nodes, edges=edge_sets)


def shuffle_past(graph, cutoff, rng):
    """Return the nodes and edges of `graph` up to `cutoff` in a random order, and the node rows."""

    def draw_rows(count, times):
        return rng.permutation(count if times is None else np.flatnonzero(times <= cutoff))

    node_rows = {name: draw_rows(n.node_count, n.times) for name, n in graph.nodes.items()}
    edge_rows = {edges.name: draw_rows(len(edges.pairs), edges.times) for edges in graph.edges}
    return select_rows(graph, node_rows, edge_rows), node_rows


def assert_same_rows(actual, expected, node_rows):
    rows = node_rows[expected.type_schema["predicted_type"]]
    assert actual.columns == expected.columns
    np.testing.assert_allclose(
        to_dense(actual.features), to_dense(expected.features)[rows], rtol=1e-6, atol=1e-9
    )
    assert list(actual.graphs) == list(expected.graphs)
    for name, graph in expected.graphs.items():
        assert graph[rows].nnz == actual.graphs[name].nnz, name
        assert (graph[rows][:, rows] != actual.graphs[name]).nnz == 0, name
    for plan in expected.type_schema["paths"]:
        if (ends := expected.relations.get(plan["name"])) is not None:
            end_rows = node_rows[plan["steps"][-1][-1]]
            assert abs(ends[rows][:, end_rows] - actual.relations[plan["name"]]).max() < 1e-6


def to_frame(dataset):
    return pd.DataFrame(to_dense(dataset.features), columns=dataset.columns)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture
def small_limits(monkeypatch):
    """Make every truncation apply to small graphs."""
    for key in "neighbours", "walks", "items":
        monkeypatch.setitem(planning.LIMITS, key, (1, 3, 3))


LONG_PATHS = [
    "order-payer",
    "order-shop",
    "order-product-tag",
    "order-shop-order-product",
    "order-payer-knows-payer-order",
]


@pytest.mark.parametrize("paths", [[], LONG_PATHS])
@pytest.mark.parametrize("seed", range(3))
def test_later_rows_change_nothing(seed, paths, small_limits):
    """The full graph adds later rows to each past, so this covers changing and deleting them."""
    graph = make_shop(seed, is_timed=True, directed=seed == 2 and not paths)
    full = reduce_to_dataset(graph, paths, None)
    schema = json.loads(json.dumps(full.type_schema))
    assert all(matrix.nnz for matrix in full.graphs.values())
    for cutoff in 2, 5, 9, 11:
        past, node_rows = shuffle_past(graph, cutoff, np.random.default_rng(cutoff))
        assert_same_rows(reduce_to_dataset(past, [], schema), full, node_rows)


@pytest.mark.parametrize("paths", [[], LONG_PATHS])
def test_row_order_and_labels_change_nothing(paths, small_limits):
    graph = make_shop(0, is_timed=False)
    expected = reduce_to_dataset(graph, paths, None)
    shuffled, node_rows = shuffle_past(graph, np.inf, np.random.default_rng(0))
    shuffled.nodes["order"].labels = np.arange(120) % 2
    assert_same_rows(reduce_to_dataset(shuffled, paths, None), expected, node_rows)


def test_spelling_of_ids_changes_no_graph(small_limits):
    graph = make_shop(0, is_timed=False)
    nodes = {name: replace(table, nodes=table.ids[::-1]) for name, table in graph.nodes.items()}
    expected = reduce_to_dataset(graph, [], None)
    actual = reduce_to_dataset(replace(graph, nodes=nodes), [], None)
    assert all((actual.graphs[name] != matrix).nnz == 0 for name, matrix in expected.graphs.items())


@pytest.mark.parametrize("is_timed", [False, True])
def test_relation_statistics_equal_those_of_pandas(is_timed):
    graph = make_shop(1, is_timed)
    dataset = reduce_to_dataset(graph, [], None)
    orders = to_frame(graph.nodes["order"]).assign(
        payer=graph.edges[0].pairs[:, 1],
        shop=graph.edges[1].pairs[:, 1],
        time=dataset.times if is_timed else 0,
    )
    pairs = orders.reset_index().merge(orders.reset_index(), on="payer", suffixes=("_own", ""))
    pairs = pairs[pairs["time"] <= pairs["time_own"]]
    groups = pairs.groupby("index_own")
    others = pairs[pairs["index"] != pairs["index_own"]]
    deviations = groups["amount"].std(ddof=0)
    expected = {
        "log size": np.log(groups.size()),
        "mean of amount": groups["amount"].mean(),
        "standard deviation of amount": deviations,
        "z-score of amount": (orders["amount"] - groups["amount"].mean())
        / deviations.replace(0, 1),
        "log distinct count of order-shop": np.log1p(groups["shop"].nunique()),
        "equal share of order-shop": (pairs["shop"] == pairs["shop_own"])
        .groupby(pairs["index_own"])
        .mean(),
    }
    if is_timed:
        expected["time since first"] = orders["time"] - groups["time"].min()
        expected["time since previous"] = orders["time"] - others.groupby("index_own")["time"].max()
    else:
        differences = (others["amount"] - others["amount_own"]).abs()
        expected["nearest difference of amount"] = differences.groupby(others["index_own"]).min()
    actual = to_frame(dataset)
    for name, values in expected.items():
        assert_close(actual[f"order-payer: {name}"], values.reindex(orders.index))


@pytest.mark.parametrize("is_timed", [False, True])
def test_means_of_ends_and_edges_equal_those_of_pandas(is_timed):
    graph = make_shop(2, is_timed)
    dataset = reduce_to_dataset(graph, [], None)
    edges = graph.edges[2]
    products = graph.nodes["product"]
    orders, targets = edges.pairs.T
    lines = pd.DataFrame(
        {
            ".price": products.features[targets, 0],
            ".colour[red]": products.categories["colour"][targets] == "red",
            ".title[b]": np.strings.find(products.texts["title"], "b")[targets] >= 0,
            ": edge wrap[gift]": edges.categories["wrap"] == "gift",
        }
    )
    weights = pd.Series(edges.weights)
    if is_timed:
        weights *= np.maximum(edges.times, products.times[targets]) <= dataset.times[orders]
    sums = lines.mul(weights, axis=0).groupby(orders).sum()
    expected = sums.div(weights.groupby(orders).sum(), axis=0).reindex(range(120))
    actual = to_frame(dataset)
    for suffix, values in expected.items():
        values = values if suffix == ".price" else values.fillna(0)
        assert_close(actual[f"order-product{suffix}"], values)


@pytest.mark.parametrize("directed", [False, True])
def test_one_type_keeps_its_graphs_and_gains_signed_edge_columns(directed):
    shop = make_shop(3, is_timed=False)
    edges = shop.edges[-1]
    graph = TypedGraph({"order": shop.nodes["order"]}, [edges], "order", directed)
    dataset = reduce_to_dataset(graph, [], None)
    table = pd.DataFrame(edges.pairs, columns=["source", "target"]).assign(**edges.numbers)
    adjacency = sp.coo_array((np.ones(500), tuple(edges.pairs.T)), (120, 120)).toarray()
    if directed:
        name, expected_graph = "incoming", adjacency.T
        assert list(dataset.graphs) == ["outgoing", "incoming"]
    else:
        name, expected_graph = "topology", np.maximum(adjacency, adjacency.T)
        assert list(dataset.graphs) == ["topology"]
        reverse = table.rename(columns={"source": "target", "target": "source"})
        table = pd.concat([table, reverse[table["source"] != table["target"]]])
    np.testing.assert_array_equal(dataset.graphs[name].toarray(), expected_graph)
    ratings = table.groupby("target")["rating"]
    expected = {
        "mean": ratings.mean(),
        "sum": ratings.sum().reindex(range(120), fill_value=0),
        "minimum": ratings.min(),
        "maximum": ratings.max(),
        "negative share": ratings.agg(lambda values: (values < 0).mean()),
    }
    actual = to_frame(dataset)
    for statistic, values in expected.items():
        assert_close(actual[f"{name}: edge {statistic} of rating"], values.reindex(range(120)))


def test_graph_links_the_most_similar_nodes(monkeypatch):
    monkeypatch.setitem(planning.LIMITS, "neighbours", (1, 8, 8))
    rng = np.random.default_rng(0)
    pairs = np.column_stack([np.arange(200).repeat(3), rng.integers(100, size=600)])
    edges = EdgeSet("cast", "film", "actor", pairs, weights=rng.random(600) + 0.1)
    graph = TypedGraph({"film": make_nodes(200), "actor": make_nodes(100)}, [edges], "film")
    incidence = sp.coo_array((edges.weights, tuple(pairs.T))).toarray()
    incidence /= np.linalg.norm(incidence, axis=1, keepdims=True)
    sizes = np.count_nonzero(incidence, axis=0).clip(min=1)
    similarities = (incidence / np.log1p(sizes)) @ incidence.T * (1 - np.eye(200))
    is_nearest = (similarities >= np.sort(similarities)[:, [-8]]) & (similarities > 0)
    actual = reduce_to_dataset(graph, [], None).graphs["film-actor"].toarray()
    np.testing.assert_array_equal(actual, is_nearest | is_nearest.T)


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_hub_is_never_expanded(is_timed, monkeypatch):
    """Expanding the hub, at the end of a path or in its middle, would take 4 × 10⁸ entries."""
    monkeypatch.setitem(planning.LIMITS, "walks", (1, 16, 16))
    count = 20_000
    nodes = {
        "order": make_nodes(count, times=np.arange(count) // 2.0 if is_timed else None),
        "shop": make_nodes(1),
        "product": make_nodes(count, {"price": np.full(count, 7)}),
    }
    edges = [
        link_rows("shop", "order", "shop", np.zeros(count, int)),
        link_rows("sells", "product", "shop", np.zeros(count, int)),
    ]
    dataset = reduce_to_dataset(TypedGraph(nodes, edges, "order"), [], None)
    assert list(dataset.graphs) == ["order-shop", "order-shop-product"]
    for matrix in *dataset.graphs.values(), *dataset.relations.values():
        assert 0 < np.diff(matrix.indptr).min() <= np.diff(matrix.indptr).max() <= 60
    assert (to_frame(dataset)["order-shop-product.price"] == 7).all()


def test_automatic_paths_are_short_bounded_and_printed(messages):
    dataset = reduce_to_dataset(make_shop(0, is_timed=False), [], None)
    names = (
        "order-payer, order-shop, order-product, order-order, order-product-tag, order-payer-payer"
    )
    assert f"paths from order: {names}" in messages
    assert set(dataset.graphs) == set(names.split(", "))

    nodes = {f"t{index}": make_nodes(2) for index in range(30)}
    edges = [
        link_rows(f"e{index}", f"t{index // 3}", f"t{index + 1}", [0, 1]) for index in range(29)
    ]
    assert len(reduce_to_dataset(TypedGraph(nodes, edges, "t0"), [], None).graphs) == 8


def make_market():
    """Return a graph with parallel, reversed and directed edge sets, and "-" in its names."""
    edges = [
        link_rows("user-buys", "user", "sale-item", [0, 1, 1]),
        link_rows("views", "user", "sale-item", [1, 1, 0]),
        EdgeSet("rev_views", "sale-item", "user", np.array([[0, 2], [1, 0], [1, 1]])),
        link_rows("follows", "user", "user", [1, 2, 2]),
    ]
    return TypedGraph({"user": make_nodes(3), "sale-item": make_nodes(2)}, edges, "user", True)


def test_listed_paths_select_edge_sets_and_directions():
    paths = [
        "user-views-sale-item-views-user",
        "user-follows_outgoing-user-user-buys-sale-item",
    ]
    dataset = reduce_to_dataset(make_market(), paths, None)
    direct_names = ["user-follows_outgoing-user", "user-follows_incoming-user"]
    assert list(dataset.graphs) == direct_names + paths
    assert dataset.graphs[paths[0]].toarray().tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert dataset.relations[paths[1]].toarray().tolist() == [[0, 1]] * 3
    automatic = reduce_to_dataset(make_market(), [], None)
    assert [name for name in automatic.graphs if "rev_views" in name] == []


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("sale-item-user", "must start with the predicted type, user"),
        ("user", "and name at least one more"),
        ("user-sale-item", "as in user-user-buys-sale-item or user-views-sale-item"),
        ("user-follows-user", "as in user-follows_outgoing-user or user-follows_incoming-user"),
        ("user-shop", "no edges for the step user-shop; the steps from user are"),
        ("user" + "-follows_outgoing-user" * 9, "more than 8 steps"),
    ],
)
def test_invalid_path_is_an_error(path, message):
    with pytest.raises(InputError, match=message) as error:
        reduce_to_dataset(make_market(), [path], None)
    assert error.value.parameter == "path"


def test_prediction_uses_the_stored_decisions():
    training = reduce_to_dataset(make_shop(0, is_timed=False), ["order-product"], None)
    graph = make_shop(1, is_timed=False)
    graph.nodes["product"].categories["colour"][:] = "green"
    dataset = reduce_to_dataset(graph, [], training.type_schema)
    assert (dataset.columns, list(dataset.graphs)) == (training.columns, list(training.graphs))
    assert not to_frame(dataset)["order-product.colour[red]"].any()

    graph.edges[2] = replace(graph.edges[2], pairs=np.empty((0, 2), int), weights=np.empty(0))
    graph.edges[2].categories = {"wrap": np.empty(0, object)}
    dataset = reduce_to_dataset(graph, [], training.type_schema)
    assert np.isfinite(to_dense(fit_preparation(training, "auto").transform(dataset))).all()

    graph.edges[2].categories = {}
    with pytest.raises(InputError, match=r"contains lacks the column.*wrap"):
        reduce_to_dataset(graph, [], training.type_schema)
    del graph.edges[2]
    with pytest.raises(InputError, match="requires the edges contains"):
        reduce_to_dataset(graph, [], training.type_schema)


@pytest.mark.parametrize("mode", ["auto", "tfidf"])
def test_wide_unnamed_columns_do_not_outweigh_other_blocks(mode):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(50, 20, (100, 300)).astype(np.float32)
    words = (rng.random((80, 200)) < 0.1).astype(np.float32)
    nodes = {
        "author": replace(make_nodes(100), features=embeddings, columns=None),
        "paper": replace(make_nodes(80), features=words, columns=None),
    }
    edges = [link_rows("writes", "author", "paper", rng.integers(80, size=100))]
    dataset = reduce_to_dataset(TypedGraph(nodes, edges, "author"), [], None)
    preparation = fit_preparation(dataset, mode)
    features = to_dense(Preparation.from_dict(preparation.to_dict()).transform(dataset))
    for prefix in "x[", "author-paper.x[":
        block = features[:, np.strings.startswith(preparation.list_output_names(), prefix)]
        assert np.sqrt((block**2).sum(axis=1).mean()) == pytest.approx(3, rel=0.01)


def test_guide_runs(cli, no_report):
    run_python_examples("docs/node-types.md")
    results = [cli(*command) for command in extract_commands("docs/node-types.md")]
    assert [result.status for result in results] == [0] * len(results), results
    assert "paths from author: author-paper, author-paper-venue" in results[0].err
    with open("run/run.json", encoding="utf-8") as file:
        assert json.load(file)["accuracy"] > 0.8  # the authors have no columns; chance is 1/3
