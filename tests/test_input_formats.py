"""Graph files, Arrow types, Parquet datasets, MATLAB 7.3, OGB directories and edge lists."""

import importlib.util
import uuid
from fractions import Fraction
from pathlib import Path

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
from samples import CLASS_NAMES, IDS, PAIRS, N, X, Y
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
from amgcn.data.conversion import convert_to_dataset
from amgcn.kernels import matrices

pytestmark = pytest.mark.usefixtures("cli")
WEIGHTS = 1.5 + PAIRS[:, 0] % 3
WRITERS = {
    "g.graphml": nx.write_graphml,
    "g.gml.gz": nx.write_gml,
    "g.gexf": nx.write_gexf,
    "g.net": nx.write_pajek,
    "g.adjlist": nx.write_adjlist,
}


class ArrowStream:
    """An object with no interface but the stream's."""

    def __init__(self, value):
        self.__arrow_c_stream__ = value.__arrow_c_stream__


def get_adjacency(dataset):
    return dataset.graphs["topology"].toarray()


@pytest.mark.parametrize("name", WRITERS)
def test_graph_file(name):
    graph = nx.Graph()
    attributes = NODES.set_index("id").rename(columns={"label": "topic"}).astype(str)
    graph.add_nodes_from(attributes.to_dict("index").items())
    graph.add_edges_from(IDS[PAIRS].tolist())
    WRITERS[name](graph, name)
    NODES.to_csv("nodes.csv", index=False)
    assert_equals_sample(load_source(nodes="nodes.csv", edges=[name]))
    if name != "g.adjlist":
        assert_equals_sample(load_source(dataset=name, label="topic"))
        directed = load_source(dataset=name, label="topic", directed=True)
        assert np.array_equal(directed.graphs["outgoing"].toarray(), ADJACENCY)
        Path(name).write_bytes(Path(name).read_bytes()[:200])
        with pytest.raises(InputError, match=name):
            load_source(dataset=name, label="topic")


def test_graph_file_takes_column_options_on_the_command_line(cli):
    graph = nx.Graph([(a, b, {"score": 1 + a % 3}) for a, b in PAIRS.tolist()])
    nx.set_node_attributes(graph, dict(enumerate(CLASS_NAMES[Y].tolist())), "topic")
    nx.write_graphml(graph, "g.graphml")
    options = "-d", "g.graphml", "--label=topic", "--model=gcn", "--set=epochs=1"
    assert "no weights (see --weight); inputs of their ends: 'score'" in cli(*options).err
    assert cli(*options, "--weight=score", "--out=run").status == 0
    assert cli("predict", "run", "-d", "g.graphml", "--json").json["nodes"] == N


def test_spark_dataset_with_vectors():
    vectors = [
        {"type": 0, "size": 8, "indices": list(range(7, -1, -1)), "values": row[::-1]}
        if index % 2
        else {"type": 1, "size": None, "indices": None, "values": row}
        for index, row in enumerate(X.tolist())
    ]
    table = pa.table({"id": IDS, "features": vectors, "label": CLASS_NAMES[Y]})
    Path("nodes").mkdir()
    for index in range(2):
        pq.write_table(table.slice(45 * index, 45), f"nodes/part-{index}.snappy.parquet")
    Path("nodes/_SUCCESS").touch()
    Path("nodes/.part-0.snappy.parquet.crc").write_bytes(b"crc")
    EDGES.to_csv("edges.csv", index=False)
    assert_equals_sample(load_source(nodes="nodes", edges=["edges.csv"]))
    pq.write_to_dataset(table, "partitioned", partition_cols=["label"])
    dataset = load_source(nodes="partitioned")
    assert np.array_equal(dataset.labels[np.argsort(dataset.ids)], Y)


@pytest.mark.parametrize("id_type", [pa.uuid(), pa.binary(16)])
def test_binary_ids_and_tensor_column(id_type):
    ids = pa.array([uuid.UUID(int=120 + index).bytes for index in range(N)], id_type)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(N, 2, 4))
    pq.write_table(pa.table({"id": ids, "x": tensors, "label": CLASS_NAMES[Y]}), "n.parquet")
    pq.write_table(pa.table({"src": ids.take(PAIRS[:, 0]), "dst": ids.take(PAIRS[:, 1])}), "e.pq")
    dataset = load_source(nodes="n.parquet", edges=["e.pq"])
    assert_equals_sample(dataset, dataset.ids)


def test_arrow_streams():
    x = ArrowStream(pa.table({f"f{index}": X[:, index] for index in range(8)}))
    y = ArrowStream(pa.chunked_array([CLASS_NAMES[Y].tolist()], pa.string_view()))
    edges = ArrowStream(pa.table({"source": PAIRS[:, 0], "target": PAIRS[:, 1]}))
    assert_equals_sample(convert_to_dataset(x, y, edges), range(N))


def test_bfloat16_tensors():
    x = torch.tensor(X).bfloat16()
    for tensor in x, x.to_sparse():
        assert np.array_equal(convert_to_dataset(tensor, Y, None).features, x.float().numpy())


def test_large_read_only_array_is_not_copied(monkeypatch):
    array = X.copy()
    array.flags.writeable = False
    assert matrices.to_fastest_layout(array).flags.writeable
    monkeypatch.setattr(matrices, "is_large", lambda *_: True)
    assert matrices.to_fastest_layout(array) is array


@pytest.mark.parametrize("count", [2, 3, len(PAIRS)])
def test_edge_list_forms(count):
    (sources, targets), weights = PAIRS[:count].T, WEIGHTS[:count]
    expected = np.zeros((N, N))
    expected[sources, targets] = expected[targets, sources] = weights
    triples = list(zip(sources.tolist(), targets.tolist(), weights.tolist(), strict=True))
    with_dicts = [(a, b, {"weight": weight}) for a, b, weight in triples]
    for graph in triples, with_dicts, (sources, targets, weights):
        assert np.array_equal(get_adjacency(convert_to_dataset(X, Y, graph)), expected)
    for graph in (sources, targets), [triple[:2] for triple in triples], [(sources, targets)]:
        assert np.array_equal(get_adjacency(convert_to_dataset(X, Y, graph)), expected > 0)


def test_short_tuple_of_tuples_is_ambiguous():
    edges = tuple(map(tuple, PAIRS.tolist()))
    assert np.array_equal(get_adjacency(convert_to_dataset(X, Y, edges)), ADJACENCY)
    with pytest.raises(InputError, match="pass a list of edges"):
        convert_to_dataset(X, Y, edges[:3])


def test_unused_networkx_attribute_is_reported(messages):
    graph = nx.Graph([(a, b, {"score": 2.0}) for a, b in PAIRS.tolist()])
    convert_to_dataset(X, Y, graph)
    assert "'score' are not used" in messages[0]


def test_repeated_header_names():
    assert_equals_sample(
        load_tables(NODES.rename(columns={"f1": "f0"}), format_csv(EDGES, header=["node", "node"]))
    )
    with pytest.raises(InputError, match="several columns named 'label'"):
        load_tables(NODES.rename(columns={"f1": "label"}))


@pytest.mark.parametrize("id_name", ["id", "person"])
def test_text_in_the_first_data_row_is_no_header(id_name):
    nodes = NODES.rename(columns={"id": id_name}).drop(columns="label")
    nodes = nodes.assign(f0=["#REF!", *X[1:, 0]])
    NODES[["id", "label"]].to_csv("labels.csv", index=False)
    with pytest.raises(InputError, match="column f0 holds numbers, but also '#ref!'"):
        load_tables(nodes, labels="labels.csv")


@pytest.mark.parametrize("label", ["ant\0", "a\tnt", "\x1b[31mant\x1b[0m"])
def test_control_characters_make_no_new_class(label):
    with pytest.raises(InputError, match="control characters"):
        load_tables(NODES.assign(label=[label, *CLASS_NAMES[Y[1:]]]))


def test_log_names_the_role_of_every_numeric_edge_column(messages):
    load_tables(None, EDGES.assign(year=2001, score=WEIGHTS))
    assert any("their ends: 'score'; unused: 'year'" in message for message in messages)


@pytest.mark.parametrize("sizes", ["900000000 900000000 1", "90 90 9000000000"])
def test_oversized_matrix_market_header(sizes):
    with pytest.raises(InputError, match=r"edges\.csv.* states"):
        load_tables(None, f"%%MatrixMarket matrix coordinate pattern general\n{sizes}\n1 2\n")


def test_array_keys_and_group_names():
    groups = np.char.add("site", (np.arange(N) // 9).astype(str))
    np.savez("g.npz", node_feat=X, node_label=CLASS_NAMES[Y], edge_list=PAIRS, groups=groups)
    assert_equals_sample(dataset := load_source(dataset="g.npz"), range(N))
    assert dataset.group_names.tolist() == groups.tolist()
    np.savez("g.npz", x=X, y=Y, edge_index=PAIRS.T, weight=WEIGHTS, batch=np.arange(N) // 9)
    with pytest.raises(InputError, match="--array weights=weight"):
        load_source(dataset="g.npz")
    assert load_source(dataset="g.npz", array=["weights=weight"]).group_names is None


def test_matlab_7_3():
    header = b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM"
    if importlib.util.find_spec("h5py") is None:
        Path("g.mat").write_bytes(header.ljust(512))
        with pytest.raises(InputError, match=r"-v7, or run pip install \"\.\[mat\]\""):
            load_source(dataset="g.mat")
        return
    import h5py

    with h5py.File("g.mat", "w", userblock_size=512) as file:
        file["X"], adjacency = X.T, sp.csc_array(ADJACENCY)
        file.create_group("A").attrs["MATLAB_sparse"] = N
        file["A/data"], file["A/ir"] = adjacency.data, adjacency.indices.astype(np.uint64)
        file["A/jc"] = adjacency.indptr.astype(np.uint64)
        for name in CLASS_NAMES:
            file[f"#refs#/{name}"] = np.array([list(map(ord, name))], np.uint16).T
            file[f"#refs#/{name}"].attrs["MATLAB_class"] = np.bytes_("char")
        cells = [[file[f"#refs#/{name}"].ref for name in CLASS_NAMES[Y]]]
        file.create_dataset("labels", data=cells, dtype=h5py.ref_dtype)
    with open("g.mat", "r+b") as stream:
        stream.write(header)
    assert_equals_sample(load_source(dataset="g.mat"), range(N))


def write_ogb_split(train):
    for directory in "ogb/raw", "ogb/split/time":
        Path(directory).mkdir(parents=True, exist_ok=True)
    split = {"train": train, "valid": np.arange(30, 50), "test": torch.arange(50, N)}
    torch.save(split, "ogb/split/time/split_dict.pt")


def test_ogb_binary_layout_and_split_dict():
    write_ogb_split(np.arange(30))
    np.savez("ogb/raw/data.npz", edge_index=PAIRS.T, node_feat=X, num_nodes_list=[N])
    np.savez("ogb/raw/node-label.npz", node_label=Y[:, None] * 1.0)
    for path in "ogb", "ogb/raw/data.npz":
        dataset = load_source(dataset=path)
        assert np.array_equal(dataset.labels, Y) and dataset.features.shape == X.shape
        assert list(map(len, dataset.splits[0].get_parts().values())) == [30, 20, 40]
    write_ogb_split(Fraction(1, 2))
    with pytest.raises(InputError, match="never unpickled"):
        load_source(dataset="ogb")


def test_ogb_edge_features():
    write_ogb_split(np.arange(30))
    for name, array in {"edge": PAIRS, "node-label": Y, "edge-feat": WEIGHTS}.items():
        np.savetxt(f"ogb/raw/{name}.csv.gz", array, "%g", ",")
    assert np.array_equal(get_adjacency(load_source(dataset="ogb"))[tuple(PAIRS.T)], WEIGHTS)
    np.savetxt("ogb/raw/edge-feat.csv.gz", np.c_[WEIGHTS, -WEIGHTS], "%g", ",")
    expected = np.array([WEIGHTS[(node == PAIRS).any(axis=1)].mean() for node in range(N)])
    np.testing.assert_allclose(
        load_source(dataset="ogb").features, np.c_[expected, -expected], 1e-6
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["--seed=1", "--seed=2"],
        ["--runs=1", "--runs=2"],
        ["compare", "--out=a", "--out=b"],
        ["tune", "--out=a", "--label=a", "--label=b"],
        ["reproduce", "table2", "--jobs=1", "--jobs=2"],
        ["predict", "model.pt", "--labels=a", "--labels=b"],
        ["--nodes=a.csv", "--sep=tab", "--sep=comma"],
    ],
)
def test_repeated_option_is_rejected(arguments, cli):
    Path("model.pt").touch()
    assert "given twice" in cli(*arguments).error
