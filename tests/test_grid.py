"""Tests of `compare` on several datasets, label rates, variants and noise levels."""

import json
import shutil
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import PAIRS, X, Y, build_node_table, write_layout, write_tables
from scipy import stats

from amgcn.data.noise import Noise
from amgcn.studies import jobs
from amgcn.studies.grid import Cell, Grid
from amgcn.studies.grid_results import GridResults
from amgcn.studies.variants import Variant, get_row_titles, parse_variants
from amgcn.training.experiment import Experiment

FAST_OPTIONS = "--set", "epochs=2", "--set", "nhid1=8", "--jobs", 1, "--json"


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("amgcn.studies.curves.plot_curves", lambda *arguments: [])
    monkeypatch.setattr("amgcn.studies.compare._plot_scores", lambda *arguments: None)


@pytest.fixture
def runs(monkeypatch):
    """The experiment and the result of each training run."""
    calls = []
    run_experiment = Experiment.run

    def record_run(experiment, *arguments, **keywords):
        calls.append((experiment, run_experiment(experiment, *arguments, **keywords)))
        return calls[-1][1]

    monkeypatch.setattr(Experiment, "run", record_run)
    return calls


def write_graphs(*paths):
    for index, path in enumerate(paths):
        Path(path).parent.mkdir(exist_ok=True)
        np.savez(path, x=X + index, edge_index=PAIRS.T, y=Y)
    return "-d", *paths


def read_records():
    paths = Path("comparison/records").glob("*.jsonl")
    return [json.loads(line) for path in paths for line in path.read_text("utf-8").splitlines()]


def build_results(scores_by_cell, metric="accuracy", dataset="graph"):
    """Return the results for dicts of mean scores by model, in which None is a failed run."""
    summaries = {}
    for index, scores in enumerate(scores_by_cell):
        cell = Cell(dataset, 20, Noise(index), "classification", metric, 1, dict.fromkeys(scores))
        row = {f"{metric}_std": 0.01, "run_counts": {metric: 2}}
        summaries[cell] = {
            name: row | {metric: score, "different": score < 0.5}
            for name, score in scores.items()
            if score is not None
        }
    return GridResults(summaries)


def test_grid_has_every_cell_in_json_csv_and_figures(cli):
    options = *write_graphs("a/g.npz", "b/g.npz"), "-l", 3, 6, "--runs", 2
    document = cli("compare", *options, "--models", "gcn,mlp", "gcn,lr=0.1", *FAST_OPTIONS).json
    coordinates = [(cell["dataset"], cell["labels_per_class"]) for cell in document["cells"]]
    assert coordinates == [("a/g.npz", 3), ("a/g.npz", 6), ("b/g.npz", 3), ("b/g.npz", 6)]
    assert {
        (record["labels_per_class"], record["nodes"]["train"]) for record in read_records()
    } == {
        (3, 9),
        (6, 18),
    }

    names = ["gcn", "mlp", "gcn,lr=0.1"]
    scores = [[cell["models"][name]["accuracy"] for name in names] for cell in document["cells"]]
    expected_ranks = stats.rankdata(-np.round(scores, 9), axis=1)
    table = pd.read_csv("comparison/compare.csv")
    assert table.model.tolist() == names * 4
    assert table.accuracy.tolist() == pytest.approx(np.ravel(scores))
    assert table["rank"].tolist() == expected_ranks.ravel().tolist()
    assert list(document["mean_ranks"].values()) == pytest.approx(expected_ranks.mean(axis=0))
    for axis in "dataset", "labels-per-class":
        assert Path(f"comparison/compare-{axis}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"comparison/compare-{axis}.png").read_bytes().startswith(b"\x89PNG")


def test_noise_is_equal_for_all_models_and_differs_between_runs(cli, runs, no_figures):
    options = "--edge-noise", 1, "--feature-noise", 0.2, "--label-noise", 0.5, "--runs", 2
    models = "--models", "gcn", "gcn", "mlp,seed=5"
    assert "cells" not in cli("compare", *write_tables(), *models, *options, *FAST_OPTIONS).json
    checksums = [experiment.checksum for experiment, _ in runs]
    assert checksums == checksums[:2] * 3
    assert checksums[0] != checksums[1]
    for _, run in runs:
        changed_nodes = np.flatnonzero(run.labels != Y)
        assert len(changed_nodes) == len(run.split.train) / 2
        assert set(changed_nodes) <= set(run.split.train)


def test_zero_noise_and_only_zero_noise_shares_records_with_no_noise(cli, no_figures):
    options = "compare", *write_tables(), "--models", "gcn", "--runs", 1, *FAST_OPTIONS
    assert cli(*options, "--edge-noise", 1).json["trained"] == 1
    clean = cli(*options).json
    assert clean["trained"] == 1
    grid = cli(*options, "--edge-noise", 0, 1, "--label-noise", 0, "--feature-noise", 0).json
    assert grid["trained"] == 0
    assert grid["cells"][0]["models"] == clean["models"]


def test_feature_noise_reaches_a_stored_knn_graph(cli, runs, no_figures):
    options = "--config", write_layout("layout"), "--models", "amgcn", "--runs", 1
    assert cli("compare", *options, "--feature-noise", 0, 0.3, 0.6, *FAST_OPTIONS).status == 0
    stored, low, high = (run.method.problem.knn for _, run in runs)
    assert stored is runs[0][0].dataset.stored_knn
    assert (stored != low).nnz
    assert (low != high).nnz


@pytest.mark.parametrize(
    ("task", "labels"),
    [("regression", X[:, 0]), ("multi-label", np.array(["a", "a;b", "b;c"])[Y])],
)
def test_noise_applies_to_other_tasks(task, labels, cli, no_figures):
    options = *write_tables(build_node_table().assign(label=labels)), "--task", task
    noise = "--edge-noise", 1, "--feature-noise", 0.1, "--label-noise", 0, 0.5
    document = cli("compare", *options, "--models", "gcn", "--runs", 1, *noise, *FAST_OPTIONS).json
    clean, noisy = (cell["models"]["gcn"]["scores"] for cell in document["cells"])
    assert clean != noisy


def test_variant_keys_override_set_and_the_search(cli, runs, no_figures):
    options = "--models", "gcn,features=raw", "gcn", "--set", "features=raw", "--trials", 2
    assert cli("compare", *write_tables(), *options, "--runs", 1, *FAST_OPTIONS).status == 0
    assert [experiment.settings.features for experiment, _ in runs[:4]] == ["raw"] * 3 + ["rows"]

    options = "--models", "gcn,lr=0.5", "gcn", "--set", "lr=0.25", "--runs", 1
    assert cli("compare", *write_tables(), *options, *FAST_OPTIONS).status == 0
    assert [experiment.settings.lr for experiment, _ in runs[-2:]] == [0.5, 0.25]


def test_commas_separate_models_and_assignments():
    assert parse_variants(["amgcn", "theta=0", "Beta=0", "lr=1/my.py:Model", "k=3"]) == [
        Variant("amgcn", {"theta": "0", "beta": "0"}),
        Variant("lr=1/my.py:Model", {"k": "3"}),
    ]


def test_edited_model_has_its_own_title(monkeypatch):
    edits = {"amgcn": "abcdef123456"}
    monkeypatch.setattr("amgcn.studies.tables.digest_edits", edits.get)
    assert list(get_row_titles(["amgcn,theta=0", "gcn #2"]).values()) == [
        "AM-GCN (edited abcdef) (theta=0)",
        "GCN #2",
    ]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["-d", "citeser"], "citeseer"),
        (["--models", "gcnn,lr=1"], "gcnn"),
        (["--models", "amgcn,thetta=0"], "thetta"),
        (["--models", "gcn,theta=0"], "does not read theta"),
        (["--models", "gcn,lr=fast"], "lr must be"),
        (["--models", "gcn,lr=1,lr=2"], "second time"),
        (["--models", "gcn,directed=true"], "data key"),
        (["--models", "gcn,select=test"], "select=test"),
        (["--models", "gcn,metric=r2"], "metric must be"),
        (["--models", "gcn,positive=absent"], "positive"),
        (["--edge-noise", 0, 1000], "unlinked pairs"),
        (["--edge-noise", "nan"], "at least 0"),
        (["--label-noise", 1.5], "from 0 to 1"),
    ],
)
def test_mistake_is_reported_before_the_first_run(options, expected_text, cli):
    result = cli("compare", *write_graphs("g.npz"), "--models", "gcn", *options, *FAST_OPTIONS)
    assert expected_text in result.error
    assert not Path("comparison").exists()


def test_failed_and_interrupted_runs_keep_the_other_results(cli, monkeypatch, no_figures):
    options = *write_tables(), "--models", "gcn", "mlp", "--edge-noise", 0, 1, "--runs", 1
    errors = iter([None, KeyboardInterrupt(), RuntimeError("injected"), None, None, None])
    run_experiment = Experiment.run

    def run_or_raise(experiment, **keywords):
        if error := next(errors):
            raise error
        return run_experiment(experiment, **keywords)

    monkeypatch.setattr(Experiment, "run", run_or_raise)
    assert cli("compare", *options, *FAST_OPTIONS).status == 130
    result = cli("compare", *options, *FAST_OPTIONS)
    document = json.loads(result.out)
    assert (result.status, document["trained"]) == (1, 2)
    assert list(document["failed"]) == ["mlp on nodes.csv, edge noise 0, seed 123"]
    assert "| MLP | failed |" in Path("comparison/compare.md").read_text("utf-8")
    assert cli("compare", *options, *FAST_OPTIONS).json["trained"] == 1
    assert len(read_records()) == 4


def test_previous_dataset_is_freed_before_the_next_is_loaded(cli, monkeypatch, no_figures):
    references = []
    load_dataset = jobs.load_dataset_for_rule

    def load_and_check(*arguments):
        assert all(reference() is None for reference in references)
        dataset = load_dataset(*arguments)
        references.append(weakref.ref(dataset.graphs["topology"]))
        return dataset

    monkeypatch.setattr(jobs, "load_dataset_for_rule", load_and_check)
    options = *write_graphs("a.npz", "b.npz"), "--models", "gcn", "amgcn", "--runs", 1
    assert cli("compare", *options, *FAST_OPTIONS).json["trained"] == 4
    assert len(references) == 4  # once to validate, and once to train


def test_other_label_rates_of_a_paper_dataset_keep_its_test_and_validation_nodes(require_dataset):
    require_dataset("acm")
    grid = Grid(["acm", "ACM"], [5, 20, 100], [Noise()], [Variant("gcn")], {})
    splits = {}
    for cell in grid.build_cells(None, lambda dataset: None):
        for job in cell.list_run_jobs("gcn", 2):
            dataset, _, _ = job.load_data(None)
            split = job.get_split(dataset)
            assert np.bincount(dataset.labels[split.train]).tolist() == [cell.labels_per_class] * 3
            assert not set(split.train) & {*split.validation, *split.test}
            splits.setdefault(cell.labels_per_class, []).append(split)
    assert list(map(len, splits.values())) == [2, 2, 2]
    assert set(splits[5][0].train) != set(splits[5][1].train) < set(splits[20][0].train)
    for part in "validation", "test":
        assert len({tuple(getattr(pair[0], part)) for pair in splits.values()}) == 1


def test_table_marks_the_best_the_significantly_worse_and_the_mean_rank():
    scores = [{"gcn": 0.8, "mlp": 0.4}, {"gcn": 0.6, "mlp": 0.6}, {"gcn": None, "mlp": 0.7}]
    scores.append(scores[0])
    assert build_results(scores).build_table("").to_markdown().splitlines()[-2:] == [
        "| GCN | **80.0 ± 1.0** | **60.0 ± 1.0** | failed | **80.0 ± 1.0** | **1.38** |",
        "| MLP | 40.0 ± 1.0† | **60.0 ± 1.0** | **70.0 ± 1.0** | 40.0 ± 1.0† | 1.62 |",
    ]
    assert build_results(scores[:1] * 2, "mae").mean_ranks == {"gcn": 2, "mlp": 1}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles_with_special_characters_and_many_cells(packages, tmp_path):
    scores = {"gcn": 0.8, "my.py:A_b,note=50%&#名[ж],k=[1]": 0.4, "mlp": None}
    tables = [build_results([scores] * count).build_table("a_b % & 名") for count in (6, 120)]
    body = "".join(table.to_latex() for table in tables)
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}", "utf-8")
    process = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True, cwd=tmp_path
    )
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log
    assert "Float too large" not in log
    assert "graphicx" not in packages or "Overfull" not in log
