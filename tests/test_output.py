"""Printed results, tables and plots: their units, labels, and the escaping of users' text."""

import json
import os
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from samples import N, Y, build_node_table, write_tables

from amgcn.artifacts import report
from amgcn.methods import registry, user_code
from amgcn.studies.tables import Table

QUICK_OPTIONS = "--set", "epochs=2"
STUDY_OPTIONS = *QUICK_OPTIONS, "--runs", 1, "--jobs", 1
CONTROL_CHARACTERS = "\x1b[2J\x07\x9b\u202e"


@pytest.fixture
def figures(monkeypatch):
    """Collect the figures that are saved, and write an empty file instead of rendering each."""
    saved_figures = []

    def record_figure(figure, path, **options):
        saved_figures.append(figure)
        path.touch()

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return saved_figures


def find_axes(figure, title):
    return next(axes for axes in figure.axes if axes.get_title().startswith(title))


def list_control_characters(text):
    return [char for char in text if unicodedata.category(char) in ("Cc", "Cf") and char != "\n"]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("# a", r"\# a"),
        ("> a", r"\> a"),
        ("- a", r"\- a"),
        ("12. a", r"12\. a"),
        ("1.5 a_b", "1.5 a_b"),
        ("__a__ ~~b~~", r"\_\_a\_\_ \~\~b\~\~"),
        ("&lt; $x$ :cat:", r"\&lt; \$x\$ \:cat:"),
        ("www.a b://c", r"www\.a b\://c"),
        ("a\x1b\n# b", r"a\\x1b # b"),
    ],
)
def test_markdown_in_a_caption_is_escaped(caption, expected):
    assert Table(caption, ["a"], []).to_markdown().splitlines()[0] == expected


def test_control_characters_reach_files_but_not_the_terminal(cli, figures, monkeypatch):
    names = np.array([f"a{CONTROL_CHARACTERS}z", "b", "c"])
    nodes = (
        build_node_table().assign(label=names[Y]).rename(columns={"f0": f"f{CONTROL_CHARACTERS}0"})
    )
    data_options = write_tables(nodes, prefix="\x9b")
    output_directory = "run\x9b"
    results = [
        cli(*data_options, *QUICK_OPTIONS, "--out", output_directory),
        cli(*data_options, "--label", CONTROL_CHARACTERS),
        cli("--nodes", f"absent{CONTROL_CHARACTERS}"),
        cli(f"--unknown{CONTROL_CHARACTERS}"),
        cli("compare", *data_options, "--models", "mlp", *STUDY_OPTIONS, "--out", "table\x9b"),
    ]
    assert [result.status for result in results] == [0, 2, 2, 2, 0]
    assert names[0] in cli("predict", output_directory).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    results.append(cli("predict", output_directory))
    for result in results:
        assert not list_control_characters(result.out) and set(
            list_control_characters(result.err)
        ) <= {"\r"}
    assert r"a\x1b[2J" in results[0].out
    assert names[0] in set(pd.read_csv(f"{output_directory}/predictions.csv").label)
    assert names[0] in json.loads(Path(output_directory, "run.json").read_text())["data"]["classes"]


def test_majority_baseline_names_its_metrics(cli):
    last_line = cli(*write_tables(), *QUICK_OPTIONS).out.splitlines()[-1]
    assert last_line.endswith("majority class: accuracy 33.33, macro-F1 16.67")


def test_single_run_shows_no_standard_deviation(cli, figures):
    comparison = cli("compare", *write_tables(), "--models", "mlp", "gcn", *STUDY_OPTIONS)
    reproduction = cli(
        "reproduce", "case-studies", "-d", "case2", "--models", "mlp", *STUDY_OPTIONS
    )
    assert "accuracy" in comparison.out and "accuracy" in reproduction.out
    assert "±" not in comparison.out + reproduction.out
    assert r"\pm" not in Path("comparison/compare.tex").read_text()


def test_folds_omit_notes_about_the_unused_split(cli):
    data_options = write_tables(
        build_node_table().assign(split=np.where(np.arange(N) < 45, "train", "test"))
    )
    assert "split from column split" in cli(*data_options, *QUICK_OPTIONS).err
    result = cli(*data_options, *QUICK_OPTIONS, "--folds", 2, "--json")
    assert "2 folds of all labelled nodes, instead of the data's own split" in result.err
    assert not re.search("split from column|held out", result.err + str(result.json["notes"]))


def test_binary_panels_show_the_positive_class_and_its_threshold(cli, figures):
    data_options = write_tables(build_node_table().assign(label=np.where(Y, "no", "hit")))
    options = "--set=epochs=30", "--positive=hit", "--set=threshold=0.2", "--json", "--out=run"
    run = cli(*data_options, *options).json["runs"][0]
    point = find_axes(figures[0], "Precision-recall of hit").lines[-1]
    expected = run["per_class"]["hit"]
    assert point.get_xydata()[0] == pytest.approx([expected["recall"], expected["precision"]])
    assert point.get_label().endswith("above 0.2")
    reliability = find_axes(figures[0], "Reliability")
    assert f"calibration error {100 * run['calibration_error']:.2f}%" in reliability.get_title()
    assert reliability.get_xlabel().startswith("probability of class hit")
    assert reliability.lines[0].get_xdata()[0] == 0.2


def test_reliability_curve_skips_nearly_empty_bins():
    axes = Figure().subplots()
    probabilities = np.array([0.5, 0.57, 0.63, 0.7])
    report._draw_reliability_bins(axes, probabilities, probabilities, np.array([40, 40, 2, 40]))
    curve = axes.lines[0].get_xdata()[7:11]
    assert np.array_equal(curve, [0.5, 0.57, np.nan, 0.7], equal_nan=True)


def test_ensemble_report_shows_the_member_weights(cli, figures):
    run = cli(*write_tables(), "--model", "auto", "--json", "--out", "run").json["runs"][0]
    axes = find_axes(figures[0], "Weights")
    names = [label.get_text() for label in axes.get_yticklabels()]
    bar_widths = dict(zip(names, (bar.get_width() / 100 for bar in axes.patches), strict=True))
    assert bar_widths == pytest.approx(
        {member["name"]: member["weight"] for member in run["channels"]}
    )


@pytest.mark.parametrize(
    ("command", "stem"),
    [(["compare"], "compare"), (["reproduce", "case-studies", "-d", "case2"], "case-studies")],
)
def test_edited_model_has_a_separate_title_and_files(command, stem, cli, figures, monkeypatch):
    options = *command, "--models", "amgcn", *STUDY_OPTIONS, "--out", "study"
    assert "edited" not in cli(*options).out
    original_files = {path: path.read_bytes() for path in Path("study").glob("*.*")}
    with monkeypatch.context() as patch:
        patch.setitem(user_code.SHIPPED_DIGESTS, "amgcn.models", "other")
        patch.setattr("amgcn.studies.jobs._digest_code", lambda modules: "edited code")
        digest = registry.digest_user_code("amgcn")[:6]
        assert f"AM-GCN (edited {digest})" in cli(*options).out
        assert f"amgcn (edited {digest}) on" in cli(*QUICK_OPTIONS).out
    assert f"{stem}-edited-{digest}.md" in os.listdir("study")
    assert {path: path.read_bytes() for path in original_files} == original_files
    assert "edited" not in cli(*options).out
