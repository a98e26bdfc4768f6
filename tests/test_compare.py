"""Tests of the `compare` command, its significance test and its tables."""

import shutil
import subprocess
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pytest
from samples import write_tables
from scipy import stats

from amgcn.data.preparation import Preparation
from amgcn.methods import problem
from amgcn.studies.compare import adjust_p_values, compute_paired_p_value
from amgcn.studies.tables import Table
from amgcn.training.experiment import Experiment

FAST_OPTIONS = "--set", "epochs=5", "--jobs", 1, "--json"
TABLE_WITH_MARKUP = Table(
    "50% of a_b & {c} ~ \\input{x} 名", ["[a]", "R² ± é"], [["[1] $x^2$ #", "*a|b<\nc"]] * 2
)


def install_spy(monkeypatch, owner, name):
    """Wrap the function `owner.name`, and return the list that receives its calls."""
    function = getattr(owner, name)
    spy = create_autospec(function, side_effect=function)
    monkeypatch.setattr(owner, name, spy)
    return spy.call_args_list


def test_models_share_one_new_split_per_run_and_comparison_resumes(cli, monkeypatch):
    calls = install_spy(monkeypatch, Experiment, "run")
    options = "compare", *write_tables(), *FAST_OPTIONS
    summary = cli(*options, "--models", "amgcn", "gcn", "propagation", "--runs", 3).json["models"]
    test_sets = [tuple(call.kwargs["split"].test) for call in calls]
    assert len(set(test_sets)) == 3
    assert test_sets[:3] == test_sets[3:6] == test_sets[6:]

    table = pd.read_csv("comparison/compare.csv", index_col="model")
    for model, row in summary.items():
        assert row["accuracy"] == pytest.approx(np.mean(row["scores"])) == table.accuracy[model]
    assert table.accuracy.is_monotonic_decreasing
    assert Path("comparison/compare.png").is_file()

    single_run = cli(*write_tables(), "--model", "gcn", "--set", "epochs=5", "--json").json
    assert summary["gcn"]["scores"][0] == single_run["accuracy"]
    assert cli(*options, "--models", "gcn", "gcn", "--runs", 4).json["trained"] == 1 + 4
    assert "other data" in cli("compare", "--models", "gcn", *FAST_OPTIONS).error


def test_default_models_include_feature_only_and_graph_only_baselines(cli):
    options = "compare", "--runs", 1, *FAST_OPTIONS
    summary = cli(*options, *write_tables()).json["models"]
    assert {"amgcn", "boosting", "propagation"} <= set(summary)

    node_options = write_tables()[:2]
    summary = cli(*options, *node_options, "--out", "without-edges").json["models"]
    assert "propagation" not in summary


def test_each_split_has_a_separate_search_without_test_labels(cli, monkeypatch):
    calls = install_spy(monkeypatch, Experiment, "run")
    options = "compare", *write_tables(), "--models", "gcn", "mlp", "--runs", 2, "--trials", 3
    assert cli(*options, *FAST_OPTIONS).json["trained"] == 4 + 4
    search_test_sets = [
        tuple(call.args[2].test) for call in calls if call.kwargs.get("mask_test_labels")
    ]
    final_test_sets = [tuple(call.kwargs["split"].test) for call in calls if "split" in call.kwargs]
    assert search_test_sets == [nodes for nodes in final_test_sets for _ in range(3)]


@pytest.mark.parametrize(
    "command",
    [
        ["--folds", 3],
        ["tune", "--model", "knn-gcn", "--trials", 1, "--runs", 3, "--out", "search"],
        ["compare", "--models", "amgcn", "amgcn", "--runs", 2, "--trials", 1, "--jobs", 1],
    ],
)
def test_features_and_knn_graph_are_computed_once(command, cli, monkeypatch):
    knn_calls = install_spy(monkeypatch, problem, "knn_graph")
    transform_calls = install_spy(monkeypatch, Preparation, "transform")
    assert cli(*command, *write_tables(), "--set", "epochs=2").status == 0
    assert len(knn_calls) == 1
    assert len(transform_calls) == 1


def test_paired_test_equals_t_test_with_corrected_variance():
    differences = np.random.default_rng(0).normal(0.02, 0.02, 10)
    uncorrected = stats.ttest_1samp(differences, 0)
    assert compute_paired_p_value(differences, 0, 80, 0) == pytest.approx(uncorrected.pvalue)

    corrected_statistic = uncorrected.statistic / (1 + 10 * 20 / 80) ** 0.5
    expected = 2 * stats.t.sf(corrected_statistic, 9)
    assert compute_paired_p_value(differences, 20, 80, 0) == pytest.approx(expected)


def test_holm_correction():
    adjusted = adjust_p_values({"a": 0.01, "b": 0.04, "c": 0.03})
    assert adjusted == pytest.approx({"a": 0.03, "b": 0.06, "c": 0.06})


def test_false_positive_rate_is_controlled_on_overlapping_splits():
    """Each of two models is correct on an independent random 80% of the nodes, in every split."""
    rng = np.random.default_rng(0)
    corrected_p_values = []
    uncorrected_p_values = []
    for _ in range(400):
        is_correct = (rng.random((2, 500)) < 0.8).astype(float)
        node_differences = is_correct[0] - is_correct[1]
        differences = [node_differences[rng.permutation(500)[:100]].mean() for _ in range(20)]
        corrected_p_values.append(compute_paired_p_value(differences, 100, 400, 0.01))
        uncorrected_p_values.append(stats.ttest_1samp(differences, 0).pvalue)
    assert np.mean(np.less(corrected_p_values, 0.05)) < 0.09
    assert np.mean(np.less(uncorrected_p_values, 0.05)) > 0.25


def test_markdown_escapes_cells():
    last_row = TABLE_WITH_MARKUP.to_markdown().splitlines()[-1]
    assert last_row == r"| \[1] \$x^2\$ # | \*a\|b\< c |"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(cli):
    options = *write_tables(prefix="a_b%&"), "--models", "gcn", "gcn", "--runs", 2
    assert cli("compare", *options, *FAST_OPTIONS).status == 0
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    body = TABLE_WITH_MARKUP.to_latex() + Path("comparison/compare.tex").read_text("utf-8")
    Path("paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}", "utf-8")
    process = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True
    )
    assert process.returncode == 0, process.stdout.decode(errors="replace")
