"""Spatial data without h5py: the graph, expression preprocessing, tables and 10x directories."""

import gzip
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from matplotlib.figure import Figure
from sections import make_tissue, to_frame, write_matrix_directory, write_visium

from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.tissue_plot import list_tissue_panels
from amgcn.data.dataset import Dataset, ExpressionOptions, Split
from amgcn.data.graphs import build_adjacency
from amgcn.data.loading import load_dataset, read_dataset
from amgcn.data.preparation import Preparation
from amgcn.data.preparation_fitting import fit_preparation
from amgcn.data.readers.section import make_unique
from amgcn.data.spatial import build_spatial_edges
from amgcn.runtime.errors import InputError
from amgcn.settings.source import DataSource
from amgcn.tasks import TASKS
from amgcn.training.prediction import Prediction

pytestmark = pytest.mark.usefixtures("no_report")

MATRIX_HEADER = b"%%MatrixMarket matrix coordinate integer general\n"
TABLE_OPTIONS = "--nodes", "cells.csv", "--coordinates", "x,y", "--label", "domain"


def build_expression_dataset(values, genes=None, raw_counts="auto", max_genes=3000):
    return Dataset(
        "section",
        values.astype(np.float32),
        {},
        np.full(values.shape[0], -1),
        [],
        columns=genes or [f"gene{index}" for index in range(values.shape[1])],
        expression=ExpressionOptions(raw_counts, max_genes),
    )


def transform_to_dense(preparation, dataset):
    return sp.csr_array(preparation.transform(dataset)).toarray()


def log_normalise(counts, total):
    return np.log1p(counts * total / counts.sum(axis=1, keepdims=True).clip(min=1))


def read_table(frame, path, reader=read_dataset, **options):
    frame.to_csv(path / "cells.csv", index=False)
    return reader(DataSource(nodes=str(path / "cells.csv"), coordinates="x,y", **options))


def test_edges_are_the_nearest_nodes_of_the_same_section():
    generator = np.random.default_rng(0)
    points = generator.random((90, 3))
    sections = generator.choice(["a", "b"], 90).astype(object)
    sections[0] = "single"
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    distances[(sections[:, None] != sections) | np.eye(90, dtype=bool)] = np.inf
    expected = {(i, j) for i in range(1, 90) for j in np.argsort(distances[i])[:4]}
    assert set(map(tuple, build_spatial_edges(points, sections, 4).pairs)) == expected


def test_tied_distances_do_not_depend_on_the_row_order():
    points = make_tissue().coordinates
    order = np.random.default_rng(0).permutation(len(points))
    graph = build_adjacency(build_spatial_edges(points, None, 6).pairs, len(points))
    shuffled = build_adjacency(build_spatial_edges(points[order], None, 6).pairs, len(points))
    assert (graph[order][:, order] != shuffled).nnz == 0


def test_coincident_nodes_get_no_self_loops(messages):
    pairs = build_spatial_edges(np.repeat(np.eye(2), 10, axis=0), None, 3).pairs
    assert len(pairs) == 60
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert "several sections" in messages[0]


@pytest.mark.parametrize("to_layout", [np.asarray, sp.csr_array])
def test_counts_are_scaled_to_the_median_total(to_layout, monkeypatch):
    monkeypatch.setattr("amgcn.data.expression.ENTRIES_PER_BLOCK", 1000)
    counts = make_tissue().counts
    counts[3] = 0
    dataset = build_expression_dataset(to_layout(counts))
    expected = log_normalise(counts, np.median(np.delete(counts.sum(axis=1), 3)))
    actual = transform_to_dense(fit_preparation(dataset, "raw"), dataset)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert (sp.csr_array(dataset.features).toarray() == counts).all()


def test_normalised_values_are_unchanged():
    counts = make_tissue().counts
    for values, raw_counts in (
        (log_normalise(counts, 1e4), "auto"),
        (counts - counts.mean(axis=0), "auto"),
        (counts > 0, "auto"),
        (counts, "no"),
    ):
        dataset = build_expression_dataset(values, raw_counts=raw_counts)
        actual = transform_to_dense(fit_preparation(dataset, "raw"), dataset)
        np.testing.assert_array_equal(actual, dataset.features)


def test_variable_genes_are_selected_and_stay_sparse():
    generator = np.random.default_rng(0)
    means = np.tile(generator.uniform(0.05, 0.2, 600), (400, 1))
    means[:, ::30] *= 10 * (generator.random((400, 20)) < 0.1)  # the same mean, in a tenth of cells
    counts = generator.poisson(means)
    for values in counts, log_normalise(counts, 100):
        dataset = build_expression_dataset(sp.csr_array(values), max_genes=40)
        preparation = fit_preparation(dataset, "tfidf")
        assert len(set(preparation.columns) & set(dataset.columns[::30])) >= 17
        features = preparation.transform(dataset)
        assert sp.issparse(features)
        assert features.shape == (400, 40)


@pytest.mark.parametrize("to_layout", [np.asarray, sp.csr_array])
def test_new_data_gets_the_stored_total_and_genes(to_layout):
    training = make_tissue()
    fitted = fit_preparation(build_expression_dataset(training.counts, max_genes=10), "raw")
    preparation = Preparation.from_dict(fitted.to_dict())
    counts = 3 * make_tissue(1).counts
    selected = [training.genes.index(gene) for gene in preparation.columns]
    expected = log_normalise(counts, np.median(training.counts.sum(axis=1)))[:, selected]
    reordered = to_layout(np.column_stack([counts[:, ::-1], counts[:, 0]]))
    dataset = build_expression_dataset(reordered, [*training.genes[::-1], "unknown"])
    np.testing.assert_allclose(transform_to_dense(preparation, dataset), expected, rtol=1e-5)


def test_absent_genes_are_imputed_without_inflating_the_others(messages):
    tissue = make_tissue()
    complete = build_expression_dataset(tissue.counts)
    preparation = fit_preparation(complete, "raw")
    partial = build_expression_dataset(sp.csr_array(tissue.counts[:, 8:]), tissue.genes[8:])
    expected = transform_to_dense(preparation, complete).mean(axis=0)
    actual = transform_to_dense(preparation, partial)
    np.testing.assert_allclose(actual[:, :8], np.tile(expected[:8], (225, 1)), rtol=1e-4)
    np.testing.assert_allclose(actual[:, 8:].mean(), expected[8:].mean(), rtol=0.03)
    preparation.expression.check_values(partial)
    assert "lacks 8 of the model's 24 genes" in messages[-1]


def test_counts_and_normalised_values_are_not_interchangeable():
    counts = build_expression_dataset(make_tissue().counts)
    normalised = build_expression_dataset(log_normalise(counts.features, 100))
    with pytest.raises(InputError, match="trained on raw counts"):
        fit_preparation(counts, "auto").expression.check_values(normalised)
    with pytest.raises(InputError, match="trained on normalised values"):
        fit_preparation(normalised, "auto").expression.check_values(counts)


def test_repeated_names_get_unused_suffixes():
    assert make_unique(["a", "a", "a-1", "a"], "names") == ["a", "a-2", "a-1", "a-3"]


def test_coordinates_are_neither_features_nor_labels(tmp_path):
    tissue = make_tissue()
    dataset = read_table(to_frame(tissue).drop(columns="domain"), tmp_path)
    assert dataset.columns == tissue.genes
    assert not dataset.labelled.any()
    assert dataset.expression
    np.testing.assert_array_equal(dataset.coordinates, tissue.coordinates)


def test_a_few_integer_columns_are_not_genes(tmp_path):
    assert read_table(to_frame(make_tissue(gene_count=5)), tmp_path).expression is None


@pytest.mark.parametrize(("section_count", "is_split_by_section"), [(2, False), (3, True)])
def test_no_edge_joins_two_sections(tmp_path, section_count, is_split_by_section):
    frames = [to_frame(make_tissue(seed)).assign(slide=seed) for seed in range(section_count)]
    frame = pd.concat(frames).assign(id=range(225 * section_count))
    dataset = read_table(frame, tmp_path, load_dataset, label="domain", group="slide")
    sources, targets = dataset.graphs["topology"].nonzero()
    assert (sources // 225 == targets // 225).all()
    assert (len(set(dataset.splits[0].test // 225)) == 1) == is_split_by_section


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--coordinates", "x,z"], "has no column z"),
        (["--coordinates", "x"], "must name 2 or 3 columns"),
        (["--coordinates", "x,x"], "distinct columns"),
        (
            ["--coordinates", "x,gap"],
            "1 of 225 nodes have missing or infinite coordinates ('cell7')",
        ),
        (["--coordinates", "x,domain"], "holds text"),
        (["--coordinates", "x,y"], "has no labels; select their column with --label"),
        (["--spatial-k", "4", "--label", "domain"], "has no effect without coordinates"),
    ],
)
def test_invalid_coordinates_are_reported(cli, options, expected):
    frame = to_frame(make_tissue())
    frame.assign(gap=frame.y.mask(frame.index == 7)).to_csv("cells.csv", index=False)
    assert expected in cli("--nodes", "cells.csv", *options).error


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("subdirectory", ["", "filtered_feature_bc_matrix"])
def test_visium_output_is_read(tmp_path, has_header, subdirectory):
    tissue = make_tissue()
    write_visium(tissue, tmp_path / "outs", has_header)
    dataset = read_dataset(DataSource(dataset=str(tmp_path / "outs" / subdirectory)))
    assert dataset.columns == tissue.genes
    assert dataset.ids.tolist() == tissue.ids
    np.testing.assert_array_equal(dataset.features.toarray(), tissue.counts)
    np.testing.assert_array_equal(dataset.coordinates, tissue.coordinates)


def test_xenium_output_is_read(tmp_path):
    tissue = make_tissue()
    write_matrix_directory(tissue, tmp_path / "cell_feature_matrix")
    names = {"id": "cell_id", "x": "x_centroid", "y": "y_centroid"}
    to_frame(tissue).rename(columns=names)[::-1].to_parquet(tmp_path / "cells.parquet", index=False)
    dataset = read_dataset(DataSource(dataset=str(tmp_path), label="domain"))
    np.testing.assert_array_equal(dataset.coordinates, tissue.coordinates)
    np.testing.assert_array_equal(np.array(dataset.classes)[dataset.labels], tissue.domains)


def test_a_matrix_directory_needs_no_positions(tmp_path):
    write_matrix_directory(make_tissue(), tmp_path / "sample", prefix="GSM1_")
    source = DataSource(dataset=str(tmp_path / "sample"))
    assert read_dataset(source).graphs == {}
    with pytest.raises(InputError, match="has no coordinates"):
        read_dataset(replace(source, coordinates="spatial"))
    (tmp_path / "sample/GSM1_barcodes.tsv").write_text("cell0\n")
    with pytest.raises(InputError, match="225 cells, but 25 features and 1 barcodes"):
        read_dataset(source)
    (tmp_path / "sample/GSM1_features.tsv.gz").unlink()
    with pytest.raises(InputError, match=r"no GSM1_features\.tsv"):
        read_dataset(source)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("matrix.mtx", b"25 225 1\n1 1 1\n" * 200, "not a valid Matrix Market file"),
        ("matrix.mtx", MATRIX_HEADER + b"25 225 1\n26 1 1\n", "not a valid Matrix Market file"),
        ("matrix.mtx", MATRIX_HEADER + b"25 225 1000000000000\n", "check its size line"),
        ("matrix.mtx.gz", gzip.compress(MATRIX_HEADER + b"25 225 1\n1 1 1\n")[:-9], "truncated"),
        ("features.tsv", b"ENSG0,gene0,Gene Expression\n" * 25, "separated by tabs"),
    ],
    ids=["no header", "index out of range", "entry count", "truncated", "commas"],
)
def test_damaged_10x_files_are_reported(tmp_path, name, content, expected):
    write_matrix_directory(make_tissue(), tmp_path / "sample")
    (tmp_path / "sample" / name).write_bytes(content)
    with pytest.raises(InputError, match=expected):
        read_dataset(DataSource(dataset=str(tmp_path / "sample")))


def test_a_model_labels_another_section_with_the_same_barcodes(cli, monkeypatch):
    monkeypatch.setattr("amgcn.cli.predict.add_report", lambda *arguments: None)
    tissue = make_tissue()
    to_frame(tissue).to_csv("cells.csv", index=False)
    trained = cli(*TABLE_OPTIONS, "--set", "epochs=30", "--out", "run", "--json").json
    assert any("raw counts" in note for note in trained["notes"])
    assert cli("predict", "run", "--json").json["new_nodes"] == 0

    other = make_tissue(1)
    other = other._replace(counts=other.counts[:, :1:-1], genes=other.genes[:1:-1])
    write_visium(other, "outs")
    to_frame(other)[["id", "domain"]].to_csv("labels.csv", index=False)
    options = "-d", "outs", "--labels", "labels.csv", "--coordinates", "spatial"
    scores = cli("predict", "run", *options, "--json").json
    assert scores["new_nodes"] == scores["scored_nodes"] == 225
    assert scores["accuracy"] > 0.9

    to_frame(tissue).iloc[:, :9].to_csv("few.csv", index=False)
    assert "only 5 of the model's 24 genes" in cli("predict", "run", "--nodes", "few.csv").error
    to_frame(tissue).drop(columns="x").to_csv("no_x.csv", index=False)
    assert "no column x" in cli("predict", "run", "--nodes", "no_x.csv").error
    assert "fixed at 6" in cli("predict", "run", "--spatial-k", 3).error


def test_the_tissue_panels_colour_each_node_by_its_class(tmp_path):
    dataset = read_table(to_frame(make_tissue()), tmp_path, label="domain")
    task = TASKS["classification"](dataset.classes)
    estimates = np.eye(3)[2 - dataset.labels]
    prediction = Prediction(task, estimates, estimates, {})
    results = NodeResults.from_dataset(dataset, Split(np.arange(0)), prediction)
    band_colours = []
    for draw_panel in list_tissue_panels(results):
        axes = Figure().subplots()
        draw_panel(axes)
        (points,) = axes.collections
        bands = points.get_offsets()[:, 0] // 5
        colours = [np.unique(points.get_facecolors()[bands == band], axis=0) for band in range(3)]
        band_colours.append(np.concatenate(colours))
        assert [text.get_text() for text in axes.get_legend().texts] == dataset.classes
    assert len(np.unique(band_colours[0], axis=0)) == len(band_colours[0]) == 3
    np.testing.assert_array_equal(band_colours[0], band_colours[1][::-1])


def test_h5ad_without_anndata_says_what_to_do(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    Path("section.h5ad").touch()
    error = cli("-d", "section.h5ad", "--label", "domain").error
    assert 'pip install ".[spatial]"' in error
    assert ("use Python 3.14" in error) == (sys.version_info >= (3, 15))
