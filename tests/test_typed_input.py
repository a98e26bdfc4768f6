"""Reading node types, relations, times and edge columns, from files and from memory."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from samples import IDS, PAIRS, N, Y
from sklearn.base import clone
from tabular import EDGES, NODES, format_csv, load_source, load_tables

from amgcn import AMGCNClassifier, AMGCNRegressor, InputError, OnGraph
from amgcn.configuration.ini import format_ini, read_ini
from amgcn.data.placeholders import LabelOptions
from amgcn.data.readers.tables import matrices
from amgcn.data.readers.tables.typed_files import read_typed_graph
from amgcn.data.typed_conversion import convert_to_typed_graph
from amgcn.runtime.errors import IS_COMMAND_LINE
from amgcn.settings.source import DataSource

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore::UserWarning")]

RNG = np.random.default_rng(0)
AUTHOR_COUNT = 60
PAPER_COUNT = 90
AREAS = np.arange(AUTHOR_COUNT) % 3
AUTHORS = pd.DataFrame(
    {
        "id": RNG.permutation(AUTHOR_COUNT),
        "age": RNG.normal(size=AUTHOR_COUNT).round(3),
        "label": np.array(["db", "ml", "os"])[AREAS],
    }
)
PAPERS = pd.DataFrame(
    {
        "id": RNG.permutation(PAPER_COUNT),
        "pages": RNG.normal(size=PAPER_COUNT).round(3),
        "venue": [f"v{row % 6}" for row in range(PAPER_COUNT)],
    }
)
# Rows of AUTHORS and of PAPERS. A paper's venue determines the area of its authors.
WRITE_ROWS = np.array(
    [(author, author % 3 + 3 * RNG.integers(30)) for author in [*range(AUTHOR_COUNT)] * 3]
)
WRITES = pd.DataFrame(
    {
        "author": AUTHORS.id.to_numpy()[WRITE_ROWS[:, 0]],
        "paper": PAPERS.id.to_numpy()[WRITE_ROWS[:, 1]],
    }
)
TYPED_OPTIONS = {"nodes": ["author=authors.csv", "paper=papers.csv"], "edges": ["writes.csv"]}
TYPED_FLAGS = "--nodes=author=authors.csv", "--nodes=paper=papers.csv", "--edges=writes.csv"
DAYS = RNG.integers(0, 40, N)
DATES = pd.Timestamp("2024-01-01") + pd.to_timedelta(DAYS, "D")
EDGE_DAYS = RNG.integers(0, 40, len(PAIRS))
RATINGS = RNG.integers(-10, 11, len(PAIRS))


def write_files(**tables):
    for name, table in ({"authors": AUTHORS, "papers": PAPERS, "writes": WRITES} | tables).items():
        Path(f"{name}.csv").write_text(table if isinstance(table, str) else format_csv(table))


def read_graph(stored=None, similarity_k=64, **options):
    """Read the files in `TYPED_OPTIONS` and `options`, for a model if its schema is `stored`."""
    values = {key: value for key, value in (TYPED_OPTIONS | options).items() if value}
    source = DataSource().with_values(values)
    schemas = (None, None) if stored is None else ({}, {"tables": stored})
    with IS_COMMAND_LINE.set(True):
        return read_typed_graph(source, LabelOptions(source.task), *schemas, similarity_k)


def list_id_pairs(graph, edges):
    sources = graph.nodes[edges.source_type].ids[edges.pairs[:, 0]]
    return list(zip(sources, graph.nodes[edges.target_type].ids[edges.pairs[:, 1]], strict=True))


def read_predictions(directory):
    return pd.read_csv(f"{directory}/predictions.csv", index_col="node").select_dtypes(float)


@pytest.mark.parametrize("directed", [False, True])
def test_row_has_only_edges_and_neighbours_up_to_its_time(directed):
    edges = EDGES.assign(when=EDGE_DAYS, weight=RNG.integers(1, 9, len(EDGES)))
    edges = pd.concat([edges, edges.assign(when=EDGE_DAYS[::-1], weight=100)])
    expected = np.zeros((2, N, N))
    for pair, day, weight in zip([*PAIRS] * 2, edges.when, edges.weight, strict=True):
        for direction, (row, column) in enumerate([pair, pair[::-1]]):
            if max(day, DAYS[column]) <= DAYS[row]:
                expected[direction, row, column] += weight
    dataset = load_tables(
        NODES.assign(day=DAYS), edges, time="day", edge_time="when", directed=directed
    )
    actual = [graph.toarray() for graph in dataset.graphs.values()]
    assert np.array_equal(actual, expected if directed else [expected.max(axis=0)])
    assert dataset.roles["time"] == "day"
    assert "day" not in dataset.kinds


@pytest.mark.parametrize(
    ("date_format", "offset"),
    [("%Y-%m-%d", 0), ("%d/%m/%Y %H:%M", 0), ("%b %d, %Y", 0), ("%Y-%m-%dT00:00+02:00", -7200)],
)
def test_dates_become_seconds_since_1970(date_format, offset):
    dataset = load_tables(NODES.assign(t=DATES.strftime(date_format)), time="t")
    assert dataset.has_dates
    assert np.array_equal(dataset.times, 1_704_067_200 + 86_400 * DAYS + offset)


def test_obvious_edge_time_is_used_without_the_option():
    edges = EDGES.assign(timestamp=EDGE_DAYS)
    expected = load_tables(NODES.assign(t=DAYS), edges, time="t", edge_time="timestamp")
    actual = load_tables(NODES.assign(t=DAYS), edges, time="t")
    ignored = load_tables(NODES.assign(t=DAYS), edges, time="t", ignore=["timestamp"])
    assert actual.compute_checksum() == expected.compute_checksum()
    assert actual.graphs["topology"].nnz < ignored.graphs["topology"].nnz


def test_node_without_a_time_has_that_of_its_first_edge():
    dataset = load_tables(edges=EDGES.assign(t=EDGE_DAYS)[:100], edge_time="t")
    days = [EDGE_DAYS[:100][(PAIRS[:100] == node).any(axis=1)] for node in range(N)]
    assert dataset.times.tolist() == [min(row, default=EDGE_DAYS[:100].max()) for row in days]


@pytest.mark.parametrize(
    ("times", "edge_columns", "options", "message"),
    [
        (["", *DAYS[1:]], {}, {}, r"\(--time\) has no time in 1 of 90 rows"),
        (["soon", *DATES[1:]], {}, {}, r"\(--time\) must hold .* got 'soon'"),
        ("01/02/2024", {}, {}, r"\(--time\).* day or the month first"),
        (DAYS, {}, {"time": "when"}, "no column when .*for --time"),
        (DAYS, {"at": "x"}, {"edge_time": "at"}, r"\(--edge-time\) must hold"),
        (DAYS, {"date": "2024-01-01"}, {}, "one unit"),
        (DAYS, {"year": 2020}, {}, "all later .* --edge-time year"),
        (DAYS, {"day": 1, "year": 2}, {}, "select one with --edge-time"),
        (DAYS, {}, {"coordinates": "f0,f1"}, "graph of coordinates"),
    ],
)
def test_invalid_time_error_names_the_option(times, edge_columns, options, message):
    with pytest.raises(InputError, match=message):
        load_tables(NODES.assign(t=times), EDGES.assign(**edge_columns), **{"time": "t"} | options)


def test_edge_columns_are_inputs_except_ids_times_and_copies_of_the_label():
    edges = EDGES.assign(
        rating=RATINGS,
        channel=np.resize(["web", "shop"], len(EDGES)),
        edge_id=RNG.permutation(len(EDGES)),
        created="2024-01-01",
        noise=RNG.normal(size=len(EDGES)),
        target_class=Y[PAIRS[:, 1]],
        is_same=np.where(Y[PAIRS[:, 0]] == Y[PAIRS[:, 1]], "same", "other"),
    )
    dataset = load_tables(edges=edges, ignore=["noise"])
    assert dataset.type_schema["tables"]["edges"][0]["kinds"] == {
        "rating": "number",
        "channel": "category",
    }
    assert (dataset.graphs["topology"] != load_tables().graphs["topology"]).nnz == 0
    expected = [RATINGS[(node == PAIRS).any(axis=1)].mean() for node in range(N)]
    columns = sp.csr_array(dataset.features).toarray().T
    assert any(np.allclose(column, expected, atol=1e-5) for column in columns)


@pytest.mark.parametrize("header", [True, False])
def test_signed_weight_is_an_input_and_is_required_at_prediction(cli, header):
    load_tables(edges=format_csv(EDGES.assign(weight=RATINGS), header=header))
    tables = "--nodes=nodes.csv", "--edges=edges.csv"
    assert cli(*tables, "--model=gcn", "--set=epochs=2", "--out=run").status == 0
    Path("today.csv").write_text(Path("edges.csv").read_text())
    assert cli("predict", "run", tables[0], "--edges=today.csv", "--out=new").status == 0
    pd.testing.assert_frame_equal(read_predictions("new"), read_predictions("run"), atol=1e-4)
    Path("today.csv").write_text(format_csv(EDGES, header=header))
    assert "inputs of the model" in cli("predict", "run", tables[0], "--edges=today.csv").error


@pytest.mark.parametrize(
    "names",
    [
        ("author", "paper"),
        ("Authors", "PaperID"),
        ("src_author_id", "cited_paper"),
        ("author", "b"),
    ],
)
def test_end_types_come_from_column_names(names):
    write_files(writes=WRITES.set_axis(names, axis=1).iloc[:, ::-1])
    graph = read_graph()
    (edges,) = graph.edges
    assert (graph.predicted_type, edges.source_type, edges.target_type) == (
        "author",
        "paper",
        "author",
    )
    assert np.array_equal(edges.pairs, WRITE_ROWS[:, ::-1])


@pytest.mark.parametrize("name", ["paper_count", "author_name", "papers"])
def test_column_that_describes_a_type_is_not_an_endpoint(name):
    write_files(
        writes=WRITES.assign(**{name: np.arange(len(WRITES)) % 7})[[name, "author", "paper"]]
    )
    (edges,) = read_graph().edges
    assert np.array_equal(edges.pairs, WRITE_ROWS)
    assert list(edges.numbers) == [name]


def test_end_types_come_from_ids_or_are_stated():
    write_files(writes=WRITES.set_axis(["source", "target"], axis=1))
    with pytest.raises(InputError, match=r"column source .* --edges author-paper=writes\.csv"):
        read_graph()
    assert np.array_equal(read_graph(edges=["author-paper=writes.csv"]).edges[0].pairs, WRITE_ROWS)
    writes = WRITES.assign(author="a" + WRITES.author.astype(str))
    write_files(
        authors=AUTHORS.assign(id="a" + AUTHORS.id.astype(str)),
        writes=format_csv(writes, header=False),
    )
    assert np.array_equal(read_graph().edges[0].pairs, WRITE_ROWS)


def test_type_without_a_table_has_the_ids_of_its_edges():
    about = pd.DataFrame({"paper": PAPERS.id, "subject_id": np.arange(PAPER_COUNT) % 5})
    related = pd.DataFrame({"subject_a": [0, 1], "subject_b": [1, 7]})
    write_files(about=about, related=related)
    graph = read_graph(edges=["writes.csv", "about.csv", "related.csv"])
    assert graph.nodes["subject"].ids.tolist() == list("012347")
    assert list_id_pairs(graph, graph.edges[1]) == list(map(tuple, about.astype(str).to_numpy()))
    assert list_id_pairs(graph, graph.edges[2]) == [("0", "1"), ("1", "7")]


def test_relation_links_rows_to_their_values_and_blanks_to_nothing():
    table = AUTHORS.drop(columns="id").assign(
        city=np.resize(["Oslo", "", "Rome", "NA"], AUTHOR_COUNT),
        tags=np.resize(['["x", "y"]', "[]"], AUTHOR_COUNT),
    )
    write_files(authors=table)
    graph = read_graph(nodes="authors.csv", edges=None, relation=["city", "tags"])
    cities, tags = (list_id_pairs(graph, edges) for edges in graph.edges)
    assert cities == [(str(row), table.city[row]) for row in range(0, AUTHOR_COUNT, 2)]
    assert tags == [(str(row), tag) for row in range(0, AUTHOR_COUNT, 2) for tag in "xy"]
    assert list(graph.nodes["node"].kinds) == ["age"]


def test_time_counter_beside_relations_is_a_feature_and_not_the_id():
    write_files(
        events=AUTHORS.assign(id=range(AUTHOR_COUNT), city=AREAS).rename(columns={"id": "time"})
    )
    nodes = read_graph(nodes="events.csv", edges=None, relation=["city"]).nodes["node"]
    assert (nodes.nodes, nodes.columns) == (None, ["time", "age"])


def test_relation_named_after_a_type_refers_to_its_table():
    write_files(venues=pd.DataFrame({"venue_id": [f"v{index}" for index in range(6, -1, -1)]}))
    graph = read_graph(nodes=[*TYPED_OPTIONS["nodes"], "venues=venues.csv"], relation=["venue"])
    assert list(graph.nodes) == ["author", "paper", "venues"]
    assert [venue for _, venue in list_id_pairs(graph, graph.edges[1])] == PAPERS.venue.tolist()


def test_column_options_apply_to_each_table_or_to_the_named_type():
    authors = AUTHORS.rename(columns={"id": "orcid"}).assign(rank=np.arange(AUTHOR_COUNT) % 4)
    papers = PAPERS.rename(columns={"id": "doi"}).assign(
        rank=np.arange(PAPER_COUNT) % 4, age=0.5, label="x"
    )
    write_files(authors=authors.iloc[:, ::-1], papers=papers.iloc[:, ::-1])
    graph = read_graph(
        id=["orcid", "paper:doi"], label="author:label", categorical=["paper:rank"], ignore=["age"]
    )
    assert graph.nodes["author"].kinds == {"rank": "number"}
    assert graph.nodes["paper"].kinds == {
        "rank": "category",
        "venue": "category",
        "pages": "number",
    }
    assert np.array_equal(graph.edges[0].pairs, WRITE_ROWS)


def test_label_table_selects_the_predicted_type():
    write_files(labels=AUTHORS[["id", "label"]].rename(columns={"id": "author"}))
    graph = read_graph(
        nodes="paper=papers.csv", edges=["author-paper=writes.csv"], labels="labels.csv"
    )
    authors = graph.nodes[graph.predicted_type]
    actual = dict(zip(authors.ids, np.array(authors.classes)[authors.labels], strict=True))
    assert actual == dict(zip(AUTHORS.id.astype(str), AUTHORS.label, strict=True))


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ({"papers": PAPERS.assign(label="x")}, {}, "--label author:label or --label paper:label"),
        ({"authors": AUTHORS[["id", "age"]]}, {}, "--label TYPE:COLUMN"),
        ({"writes": WRITES.assign(paper=WRITES.paper + 50)}, {}, "unknown node id"),
        ({"writes": WRITES[:0]}, {}, "writes.csv is empty"),
        ({"papers": PAPERS.assign(venue="")}, {"relation": ["venue"]}, "is blank"),
        ({}, {"relation": ["veneu"]}, "--relation: .*did you mean venue"),
        ({}, {"text": ["author:venue"]}, "authors.csv has no column venue"),
        ({}, {"relation": ["label"], "label": "label"}, "both a relation and the label"),
        ({}, {"nodes": ["authors.csv", "papers.csv"]}, "--nodes authors=authors.csv"),
        ({}, {"edges": ["autor-paper=writes.csv"]}, "did you mean author"),
        ({}, {"edges": ["absent.npy"]}, "no such file"),
        ({}, {"time": "pages"}, "author, has no times"),
        ({}, {"link_table": "writes.csv"}, "requires --task link-prediction"),
        ({}, {"edges": ["writes.csv"] * 2, "task": "link-prediction"}, "select it with --links"),
    ],
)
def test_invalid_typed_input_error_names_the_option(tables, options, message):
    write_files(**tables)
    with pytest.raises(InputError, match=message):
        read_graph(**options)


@pytest.mark.parametrize("file_name", ["labelled.csv", "plain.csv", "s.npy", "s.mtx"])
def test_similarity_matrix_keeps_the_largest_entries_of_each_row(file_name, monkeypatch):
    monkeypatch.setattr(matrices, "BLOCK_ENTRIES", 1000)
    names = "p" + PAPERS.id.astype(str)
    write_files(
        papers=PAPERS.assign(id=names), writes=WRITES.assign(paper="p" + WRITES.paper.astype(str))
    )
    similarity = np.corrcoef(np.random.default_rng(0).normal(size=(PAPER_COUNT, 20)))
    pd.DataFrame(similarity, names.to_numpy(), names.to_numpy())[::-1].to_csv("labelled.csv")
    np.savetxt("plain.csv", similarity, delimiter=",")
    np.save("s.npy", similarity)
    scipy.io.mmwrite("s.mtx", sp.coo_array(similarity))
    graph = read_graph(edges=[file_name, "writes.csv"], task="link-prediction", similarity_k=5)
    (edges,) = graph.edges
    nearest = np.argsort(-similarity, axis=1)[:, 1:6]
    assert edges.is_similarity
    assert sorted(edges.pairs.tolist()) == [
        [row, column] for row in range(PAPER_COUNT) for column in sorted(nearest[row])
    ]
    assert np.allclose(edges.weights, similarity[tuple(edges.pairs.T)])
    assert graph.predicted_type is None
    assert np.array_equal(graph.links.pairs, WRITE_ROWS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", "#DIV/0!", "must hold numbers .* '#DIV/0!'"),
        ("\n", ",\n", None),
        ("\nn00,", "\nsum,", "only one axis"),
    ],
)
def test_damaged_similarity_matrix_is_read_or_its_error_names_the_cell(old, new, message):
    similarity = pd.DataFrame(np.eye(N) * 0.75 + 0.25, IDS, IDS)
    write_files(
        nodes=NODES,
        edges=EDGES,
        similarity=similarity.to_csv(lineterminator="\n").replace(old, new),
    )
    options = {"nodes": "nodes.csv", "edges": ["similarity.csv"], "link_table": "edges.csv"}
    if message is None:
        assert read_graph(**options, task="link-prediction").edges[0].is_similarity
    else:
        with pytest.raises(InputError, match=message):
            read_graph(**options, task="link-prediction")


def test_ratings_and_times_are_not_taken_for_integer_endpoints():
    edges = pd.DataFrame(PAIRS, columns=["rater", "rated"]).assign(
        stars=RATINGS % 5, time=EDGE_DAYS
    )
    dataset = load_tables(NODES.assign(id=range(N)), edges)
    (schema,) = dataset.type_schema["tables"]["edges"]
    assert (schema["endpoints"], list(schema["kinds"])) == (["rater", "rated"], ["stars"])


def test_links_may_be_a_rectangular_matrix_or_the_only_edge_list():
    write_files()
    adjacency = np.zeros((AUTHOR_COUNT, PAPER_COUNT), int)
    adjacency[tuple(WRITE_ROWS.T)] = 1
    np.save("links.npy", adjacency[np.argsort(AUTHORS.id)][:, np.argsort(PAPERS.id)])
    graph = read_graph(edges=None, link_table="links.npy", task="link-prediction")
    assert sorted(graph.links.pairs.tolist()) == np.argwhere(adjacency).tolist()
    write_files(edges=EDGES)
    graph = read_graph(nodes=None, edges=["edges.csv"], task="link-prediction")
    assert (list(graph.nodes), graph.edges) == (["node"], [])
    assert list_id_pairs(graph, graph.links) == list(map(tuple, IDS[PAIRS]))


def test_new_data_reuses_the_stored_types_and_kinds():
    write_files(papers=PAPERS.assign(pages=np.arange(PAPER_COUNT) % 4))
    stored = read_graph(categorical=["pages"], relation=["venue"]).schema
    write_files(
        papers=PAPERS.assign(pages=7, venue=""), today=WRITES[:2].set_axis(["u", "v"], axis=1)
    )
    graph = read_graph(stored, edges=["today.csv"])
    assert (graph.edges[0].name, graph.nodes["paper"].kinds) == ("writes", {"pages": "category"})
    assert np.array_equal(graph.edges[0].pairs, WRITE_ROWS[:2])
    with pytest.raises(InputError, match="'author', 'paper', got 'author'"):
        read_graph(stored, nodes="author=authors.csv")
    with pytest.raises(InputError, match=r"1 edge table\(s\) \('writes'\), got 0"):
        read_graph(stored, edges=None)


def test_typed_paths_in_ini_files_and_plain_paths_with_an_equals_sign():
    write_files(**{"year=2024": AUTHORS})
    Path("a.ini").write_text(
        "[Data_Setting]\nnodes = author=authors.csv\n  paper=papers.csv\n  edges = writes.csv\n"
    )
    values = read_ini(Path("a.ini"))
    Path("b.ini").write_text(format_ini({}, values, ""))
    assert read_ini(Path("b.ini")) == values
    assert list(read_graph(**values).nodes) == ["author", "paper"]
    assert load_source(nodes="year=2024.csv").type_schema is None


def test_typed_run_predicts_alike_from_files_and_from_frames(cli):
    write_files()
    training = cli(
        *TYPED_FLAGS, "--relation=venue", "--model=gcn", "--set=epochs=20", "--out=run", "--json"
    )
    assert training.json["runs"][0]["accuracy"] > 0.9
    write_files(papers=PAPERS[::-1], today=WRITES[["paper", "author"]][::-1])
    assert cli("predict", "run", *TYPED_FLAGS[1::-1], "--edges=today.csv", "--out=new").status == 0
    expected = read_predictions("run")
    pd.testing.assert_frame_equal(read_predictions("new"), expected, atol=1e-4)
    estimator = AMGCNClassifier.load("run")
    assert estimator.relations == ["venue"]
    probabilities = estimator.predict_proba({"author": AUTHORS, "paper": PAPERS}, WRITES)
    assert np.allclose(probabilities, expected.filter(regex="^p"), atol=1e-4)


@pytest.mark.parametrize(
    ("authors", "y", "graph"),
    [
        (AUTHORS, None, {"writes": WRITES}),
        (AUTHORS, "author:label", {("author", "writes", "paper"): WRITE_ROWS.T}),
        (AUTHORS.drop(columns="label"), AUTHORS.label, WRITES),
        (AUTHORS.set_index("id")[["age"]], {"author": AUTHORS.set_index("id").label[::-1]}, WRITES),
    ],
)
def test_frames_convert_to_the_graph_of_their_files(authors, y, graph):
    x = {"author": authors, "paper": PAPERS}
    typed_graph = convert_to_typed_graph(x, y, graph, DataSource(relation=("venue",)))
    nodes = typed_graph.nodes[typed_graph.predicted_type]
    assert nodes.ids.tolist() == AUTHORS.id.astype(str).tolist()
    assert (nodes.labels.tolist(), nodes.columns) == (AREAS.tolist(), ["age"])
    assert np.array_equal(typed_graph.edges[0].pairs, WRITE_ROWS)


def test_hetero_data_hides_test_labels_and_skips_reversed_edges():
    from torch_geometric.data import HeteroData
    from torch_geometric.transforms import ToUndirected

    data = HeteroData()
    data["author"].num_nodes = AUTHOR_COUNT
    data["author"].y = torch.tensor(AREAS)
    data["author"].train_mask = torch.arange(AUTHOR_COUNT) < 30
    data["paper"].x = torch.eye(3).repeat(30, 1)
    data["author", "writes", "paper"].edge_index = torch.tensor(WRITE_ROWS.T)
    data = ToUndirected()(data)
    graph = convert_to_typed_graph(data, None, None, DataSource())
    assert [edges.name for edges in graph.edges] == ["writes"]
    assert graph.nodes["author"].labelled.sum() == 30
    estimator = AMGCNClassifier("gcn", epochs=20, random_state=0).fit(data)
    estimator.save("run")
    assert AMGCNClassifier.load("run").score(data, AREAS) > 0.9


def test_estimator_validates_on_the_latest_nodes_and_restores_its_parameters():
    x = NODES.set_index("id").drop(columns="label").assign(day=DATES)
    edges = EDGES.assign(
        rating=RATINGS, day=pd.Timestamp("2024-01-01") + pd.to_timedelta(EDGE_DAYS, "D")
    )
    estimator = clone(AMGCNRegressor("gcn", epochs=2, time="day", random_state=0)).fit(
        x, Y * 1.5, edges
    )
    is_validation = np.isin(IDS, estimator.model_.split_ids["validation"])
    assert DAYS[is_validation].min() > DAYS[~is_validation].max()
    estimator.save("run")
    loaded = AMGCNRegressor.load("run")
    assert loaded.time == "day"
    assert np.allclose(loaded.predict(x, edges), estimator.transduction_, atol=1e-4)
    with pytest.raises(InputError, match="time='day' requires X to be a DataFrame"):
        estimator.fit(x.iloc[:, :2].to_numpy(), Y * 1.5)


def test_known_labels_are_inputs_of_a_model_that_reads_labels():
    pairs = np.array([(node, node + 1) for node in range(0, 40, 2)])
    x = np.random.default_rng(0).normal(size=(40, 3))
    y = np.array([*"aabb" * 5, *[None] * 20])
    estimator = AMGCNClassifier("propagation", random_state=0).fit(x, y, pairs.T)
    for label in "ab":
        assert estimator.predict(x, pairs.T, known_labels={30: label})[31] == label
    known = np.where(np.arange(40) == 30, "b", None)
    assert estimator.predict_proba(x, pairs.T, known_labels=known)[31].argmax() == 1


def test_on_graph_samples_the_nodes_of_one_type():
    estimator = AMGCNClassifier("gcn", epochs=20, relations="venue", random_state=0)
    on_graph = clone(OnGraph(estimator, {"author": AUTHORS, "paper": PAPERS}, WRITES, "author"))
    on_graph.fit(AUTHORS.id[:30], AREAS[:30])
    assert on_graph.score(AUTHORS.id[30:], AREAS[30:]) > 0.9
