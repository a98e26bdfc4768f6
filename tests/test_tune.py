"""Tests of the `tune` command."""

import sys
from pathlib import Path

import pytest
from samples import TEST, write_layout, write_tables

FAST_OPTIONS = "--set", "epochs=4", "--json"


def test_resumed_search_equals_uninterrupted_search_and_best_ini_reproduces_it(cli):
    options = "tune", *write_tables(), *FAST_OPTIONS
    expected_trials = cli(*options, "--trials", 7, "--out", "uninterrupted").json["trials"]
    assert len({str(trial["values"]) for trial in expected_trials}) == 7

    assert cli(*options, "--trials", 3, "--out", "resumed").status == 0
    resumed = cli(*options, "--trials", 7, "--out", "resumed")
    assert resumed.json["trials"] == expected_trials
    assert "trial 3/" not in resumed.err

    (run,) = cli("--config", "uninterrupted/best.ini", "--json").json["runs"]
    assert run["validation_f1_and_precision"] == max(trial["score"] for trial in expected_trials)
    assert "other settings" in cli(*options, "--seed", 5, "--out", "uninterrupted").error


@pytest.mark.parametrize("model", ["amgcn", "amgcn-plus", "gat"])
def test_search_is_independent_of_test_labels(model, cli):
    def corrupt_test_labels(text):
        labels = enumerate(text.split())
        return "\n".join("0" if node in TEST else label for node, label in labels)

    def run_search(directory, edit_labels):
        config = write_layout(directory, label=edit_labels)
        options = "--model", model, "--trials", 3, "--out", f"{directory}/out", *FAST_OPTIONS
        return cli("tune", "--config", config, *options).json["trials"]

    assert run_search("original", str) == run_search("corrupted", corrupt_test_labels)


def test_missing_optuna_error_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert 'pip install ".[tune]"' in cli("tune", "--out", "search").error
    assert not Path("search").exists()
