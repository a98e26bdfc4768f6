"""The .npz and .mat readers, and public datasets in other formats."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from samples import PAIRS, N, X, Y

from amgcn.runtime import memory

ADJACENCY = sp.csr_array((np.ones(len(PAIRS)), tuple(PAIRS.T)), (N, N))
SHORT_RUN = "--set", "epochs=3", "--json"


def get_csr_arrays(name, matrix):
    return {
        f"{name}_{part}": getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")
    }


def test_every_family_of_keys_gives_the_same_result(cli):
    np.savez("a.npz", node_features=X, node_labels=Y, edges=PAIRS)
    np.savez(
        "b.npz",
        **get_csr_arrays("adj", ADJACENCY),
        **get_csr_arrays("attr", sp.csr_array(X)),
        labels=Y,
    )
    np.savez("c.npz", x=X, y=np.eye(3)[Y], edge_index=PAIRS.T, node_names=np.array([{}]))
    scipy.io.savemat("d.mat", {"Network": ADJACENCY, "Attributes": X, "Label": Y[:, None] + 1})
    first, *others = (
        cli("-d", name, *SHORT_RUN).history for name in ("a.npz", "b.npz", "c.npz", "d.mat")
    )
    assert others == [first] * 3


def test_runs_cycle_through_the_given_splits(cli):
    nodes = np.arange(N)
    masks = {"train_masks": [nodes < 9, nodes < 21], "test_masks": [nodes > 59, nodes > 49]}
    np.savez("a.npz", node_features=X, node_labels=Y, edges=PAIRS, **masks)
    runs = cli("-d", "a.npz", "--runs", 3, *SHORT_RUN).json["runs"]
    assert [(run["nodes"]["train"], run["seed"]) for run in runs] == [(9, 123), (21, 124), (9, 125)]


class MaliciousPickle:
    """Creates a file if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_invalid_files_are_rejected_without_unpickling(cli, monkeypatch):
    np.savez("pickled.npz", x=np.array([MaliciousPickle()]), y=Y)
    np.savez("multi.npz", x=X, y=np.ones((N, 3)))
    np.savez("short.npz", x=X, y=Y[1:])
    np.savez("other.npz", weights=X)
    Path("cut.npz").write_bytes(Path("multi.npz").read_bytes()[:999])
    for name in "cut.mat", "graph.pkl":
        Path(name).write_bytes(b"MATLAB")
    expected_messages = {
        "pickled.npz": "pickled",
        "multi.npz": "multi-label",
        "short.npz": "89 labels",
        "other.npz": "'weights'",
        "cut.npz": "truncated",
        "cut.mat": "cannot be read",
        "graph.pkl": "never a pickle",
        "citseer": "did you mean citeseer",
    }
    for name, expected in expected_messages.items():
        message = cli("-d", name).error
        assert name in message and expected in message
    assert not Path("unpickled").exists()
    monkeypatch.setattr(memory, "MAX_UNCOMPRESSED_BYTES", 1000)
    for name in "multi.npz", shutil.copy("multi.npz", "multi.zip"):
        assert "over the limit" in cli("-d", name).error


@pytest.mark.slow
def test_cora_from_npz_and_from_tables(require_dataset, cli):
    assert (
        cli("-d", require_dataset("cora.npz"), "-l", 20, "--runs", 5, "--json").json["accuracy"]
        >= 0.78
    )
    with tarfile.open(require_dataset("cora-linqs.tgz")) as archive:
        archive.extractall(filter="data")
    result = cli("--nodes", "cora/cora.content", "--edges", "cora/cora.cites", "--json").json
    assert result["accuracy"] > 0.8 and "Neural_Networks" in result["data"]["classes"]


@pytest.mark.slow
def test_rare_class_of_gene_data_is_recalled(require_dataset, cli):
    shutil.unpack_archive(require_dataset("genes_brca.zip"))
    files = "features_for_BRCA.csv", "ppi_BRCA_plus_knn3.csv", "BRCA_labels(0_1).csv"
    options = (
        f"--{kind}=genes_brca/{name}"
        for kind, name in zip(("nodes", "edges", "labels"), files, strict=True)
    )
    result = cli(*options, "--set", "epochs=40", "--json")
    assert "10 of 2,407 labels" in result.err
    assert result.json["runs"][0]["per_class"]["1"]["recall"] > 0.25
    assert result.json["roc_auc"] > 0.7


@pytest.mark.parametrize(
    ("name", "node_count"), [("BlogCatalog.mat", 5196), ("chameleon_filtered.npz", 890)]
)
def test_public_files_have_their_node_counts(name, node_count, require_dataset, cli):
    assert cli("-d", require_dataset(name), *SHORT_RUN).json["data"]["nodes"] == node_count
