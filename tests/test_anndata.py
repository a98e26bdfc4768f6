"""AnnData objects and .h5ad files. Where anndata has no build, each test checks the error."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sections import make_tissue, to_anndata, write_visium
from test_docs import extract_code, extract_commands

from amgcn import AMGCNClassifier, AMGCNRegressor
from amgcn.data.loading import load_dataset, read_dataset
from amgcn.runtime.errors import InputError, MissingExtraError
from amgcn.settings.source import DataSource

pytestmark = pytest.mark.filterwarnings("ignore:adata. raw counts")


def require_anndata(test):
    """Run `test` if anndata is installed, and otherwise check the error for an .h5ad file."""
    if importlib.util.find_spec("anndata"):
        return test

    @functools.wraps(test)
    def check_error(**fixtures):
        Path("section.h5ad").touch()
        with pytest.raises(MissingExtraError, match=r"\[spatial\]"):
            read_section_file()

    return check_error


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_section_file(reader=read_dataset, **options):
    return reader(DataSource(dataset="section.h5ad", **options))


def read_h5ad(path):
    import anndata

    return anndata.read_h5ad(path)


@require_anndata
def test_a_section_loads_without_labels():
    tissue = make_tissue()
    adata = to_anndata(tissue)
    adata.X = sp.csc_matrix(adata.X)
    adata.obs["y"] = 1.5
    adata.write_h5ad("section.h5ad")
    dataset = read_section_file()
    assert not dataset.labelled.any()
    assert dataset.column_count == 24
    np.testing.assert_array_equal(dataset.features.toarray(), tissue.counts)
    np.testing.assert_array_equal(dataset.coordinates, tissue.coordinates)


@require_anndata
def test_obs_supplies_labels_splits_groups_and_coordinates():
    tissue = make_tissue()
    adata = to_anndata(tissue)
    adata.obs["fold"] = np.resize(["train", "val", "test"], 225)
    adata.obs["slide"] = np.arange(225) % 2
    adata.obs[["u", "v"]] = 2 * tissue.coordinates
    adata.layers["counts"] = 2 * adata.X
    adata.write_h5ad("section.h5ad")
    options = {"split": "fold", "group": "slide", "expression_layer": "counts"}
    dataset = read_section_file(load_dataset, label="domain", coordinates="u,v", **options)
    np.testing.assert_array_equal(np.array(dataset.classes)[dataset.labels], tissue.domains)
    np.testing.assert_array_equal(dataset.splits[0].test, np.arange(2, 225, 3))
    np.testing.assert_array_equal(dataset.coordinates, 2 * tissue.coordinates)
    np.testing.assert_array_equal(dataset.features.toarray(), 2 * tissue.counts)
    assert not (np.subtract(*dataset.graphs["topology"].nonzero()) % 2).any()


@require_anndata
def test_invalid_sections_are_reported(cli):
    adata = to_anndata(make_tissue())
    adata.obsm["X_spatial"] = adata.obsm.pop("spatial")
    adata.write_h5ad("section.h5ad")
    for options, expected in (
        ([], "no coordinates in obsm['spatial'] (did you mean X_spatial?)"),
        (["--label", "domian"], "did you mean domain"),
        (["--expression-layer", "counts"], "has no layer counts"),
        (["--coordinates", "X_spatial"], "has no labels"),
    ):
        assert expected in cli("-d", "section.h5ad", *options).error
    assert read_section_file(coordinates="none").graphs == {}
    adata.X.data[0] = np.nan
    adata.write_h5ad("section.h5ad")
    assert "1 missing (NaN)" in cli("-d", "section.h5ad").error
    Path("section.h5ad").write_bytes(Path("section.h5ad").read_bytes()[:2000])
    assert "is damaged" in cli("-d", "section.h5ad").error


@require_anndata
def test_the_guide_runs_and_writes_the_results_back(cli):
    exec(extract_code("docs/spatial.md", "python"), {})
    for arguments in extract_commands("docs/spatial.md")[:2]:
        if arguments[0] != "predict":
            arguments[arguments.index("auto")] = "amgcn"  # which is faster
            arguments += ["--set", "epochs=20"]
        assert cli(*arguments).status == 0
    for directory, file_name in ("run", "section.h5ad"), ("scored", "other.h5ad"):
        adata = read_h5ad(f"{directory}/results.h5ad")
        predictions = pd.read_csv(f"{directory}/predictions.csv")
        assert adata.obs["amgcn"].dtype == "category"
        assert adata.obs["amgcn"].tolist() == predictions["prediction"].tolist()
        assert (predictions["prediction"] == predictions["label"]).mean() > 0.8
        np.testing.assert_array_equal(adata.obsm["X_amgcn"], np.load(f"{directory}/embeddings.npy"))
        np.testing.assert_array_equal(adata.X, read_h5ad(file_name).X)
        assert Path(directory, "report.png").exists()


@require_anndata
def test_10x_files_are_read_and_written_back(cli, no_report):
    import h5py

    tissue = make_tissue()
    write_visium(tissue, "outs")
    pd.Series(tissue.domains, tissue.ids).to_csv("labels.csv", header=["label"], index_label="id")
    matrix = sp.csr_array(tissue.counts)
    with h5py.File("outs/filtered_feature_bc_matrix.h5", "w") as file:
        for key in "data", "indices", "indptr":
            file[f"matrix/{key}"] = getattr(matrix, key)
        file["matrix/shape"] = matrix.shape[::-1]
        file["matrix/barcodes"] = np.array(tissue.ids, "S")
        file["matrix/features/id"] = np.array(tissue.genes, "S")
        file["matrix/features/name"] = np.array(tissue.genes, "S")
        file["matrix/features/feature_type"] = np.array(["Gene Expression"] * 24, "S")
    options = "--labels", "labels.csv", "--set", "epochs=2", "--out", "run"
    assert cli("-d", "outs/filtered_feature_bc_matrix.h5", *options).status == 0
    adata = read_h5ad("run/results.h5ad")
    np.testing.assert_array_equal(adata.X.toarray(), tissue.counts)
    np.testing.assert_array_equal(adata.obsm["spatial"], tissue.coordinates)


@require_anndata
@pytest.mark.filterwarnings("ignore:the cells have the ids", "ignore:adata. split from column")
def test_estimators_accept_anndata(no_report):
    adata = to_anndata(make_tissue())
    adata.obs["split"] = np.resize(["train", "train", "test"], 225)
    counts = adata.X.toarray()
    classifier = AMGCNClassifier(epochs=20, random_state=0).fit(adata, "domain")
    np.testing.assert_array_equal(adata.X.toarray(), counts)
    np.testing.assert_array_equal(classifier.predict(adata), classifier.transduction_)

    hidden_labels = np.where(adata.obs["split"] == "test", "L1", adata.obs["domain"])
    second = AMGCNClassifier(epochs=20, random_state=0).fit(adata, hidden_labels)
    np.testing.assert_array_equal(second.label_distributions_, classifier.label_distributions_)

    other = to_anndata(make_tissue(1))[:, ::-1].copy()
    loaded = AMGCNClassifier.load(classifier.save("run"))
    loaded.annotate_cells(other, key_added="layer")
    assert other.obs["layer"].tolist() == classifier.predict(other).tolist()
    assert loaded.score(other, "domain") > 0.9
    assert read_h5ad("run/results.h5ad").obs["amgcn"].tolist() == classifier.transduction_.tolist()
    with pytest.raises(InputError, match="only 3 of the model's 24 genes"):
        classifier.predict(other[:, :3])


@require_anndata
def test_a_given_graph_replaces_the_spatial_graph():
    adata = to_anndata(make_tissue())
    adata.obs["depth"] = adata.obsm.pop("spatial")[:, 0]
    regressor = AMGCNRegressor(epochs=2, random_state=0)
    with pytest.raises(InputError, match="has no coordinates"):
        regressor.fit(adata, "depth")
    graph = sp.eye_array(225, k=1)
    regressor.fit(adata, "depth", graph).annotate_cells(adata, graph)
    np.testing.assert_allclose(adata.obs["amgcn"], regressor.transduction_, rtol=1e-4)
    with pytest.raises(InputError, match="fitted with a graph"):
        regressor.predict(adata)
