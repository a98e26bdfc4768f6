"""The train command: in this process, as a subprocess, and installed from a wheel."""

import csv
import io
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import write_layout, write_tables

from amgcn.artifacts import report, saving
from amgcn.runtime import csv_writer

ROOT = Path(__file__).parent.parent
MAIN_SCRIPT = ROOT / "main.py"


def run_python(*arguments, **environment):
    """Run the interpreter with extra `environment` variables, and assert that it succeeds."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | environment
    )
    assert process.returncode == 0, process.stderr
    return process


def test_amgcn_beats_single_channel_models_on_the_demo_and_writes_no_files(cli):
    scores = {
        model: cli("--model", model, "--json").json["accuracy"] for model in ("amgcn", "gcn", "mlp")
    }
    assert scores["amgcn"] > max(scores["gcn"], scores["mlp"]) + 0.1
    assert os.listdir() == []


def test_piped_output_is_one_line_per_epoch(cli):
    lines = cli("--config", write_layout("g")).out.splitlines()
    assert [line.split()[:2] for line in lines[:4]] == [["epoch", str(i)] for i in range(4)]
    assert lines[-1].startswith("amgcn on g (seed 7, epoch 3; best validation epoch): accuracy")


def test_runs_are_individually_reproducible_and_averaged(cli):
    ini_path = write_layout("g")
    document = cli("--config", ini_path, "--seed", 1, "--runs", 2, "--json").json
    second_history = cli("--config", ini_path, "--seed", 2, "--json").history
    assert document["runs"][1]["history"] == second_history
    assert document["accuracy"] == np.mean([run["accuracy"] for run in document["runs"]])


@pytest.mark.parametrize("rule", ["validation", "test"])
def test_tied_best_epochs_select_the_last(rule, cli):
    options = "--select", rule, "--set", "epochs=30", "--json"
    document = cli("--config", write_layout("g"), *options).json
    (run,) = document["runs"]
    scores = [epoch[f"{rule}_accuracy"] for epoch in run["history"]]
    assert run["epoch"] == np.flatnonzero(np.equal(scores, max(scores)))[-1]
    assert document["macro_f1"] == run["history"][run["epoch"]]["test_macro_f1"]
    assert ("optimistic" in str(document)) == (rule == "test")


def test_unused_labelled_nodes_select_the_epoch_without_changing_the_log(cli):
    options = "--config", write_layout("g"), "--set", "epochs=30"
    default_output = cli(*options).out
    last_epoch_output = cli(*options, "--select", "last").out
    assert default_output.splitlines()[:30] == last_epoch_output.splitlines()[:30]
    assert "best validation epoch" in default_output

    # Every node is a training or test node here, so none is available for validation.
    ini_path = write_layout("full", test=lambda _: "\n".join(map(str, range(18, 90))))
    document = cli("--config", ini_path, "--json").json
    assert document["select"] == "last" and document["runs"][0]["nodes"]["train"] == 18


def test_paper_dataset_shows_all_selection_rules_and_the_published_score(require_dataset, cli):
    require_dataset("acm")
    lines = cli("-d", "acm", "--set", "epochs=2").out.splitlines()[-3:]
    assert "last epoch" in lines[0]
    assert "best test epoch (the authors' rule; optimistic)" in lines[1]
    assert "best validation epoch" in lines[2] and "paper's amgcn: accuracy 90.40" in lines[2]


def test_no_seed_draws_a_seed_that_reproduces_the_run(cli):
    options = "--set", "no_seed=True", "--set", "epochs=2", "--json"
    first = cli(*options)
    second = cli(*options)
    seed = first.json["runs"][0]["seed"]
    assert first.history != second.history
    assert first.history == cli("--seed", seed, "--set", "epochs=2", "--json").history


def test_run_is_saved_despite_a_directory_conflict_and_a_report_error(cli, monkeypatch):
    write_csv = saving.NodeResults.write_csv

    def occupy_directory_and_write(*arguments, **options):
        Path("run").mkdir(exist_ok=True)
        Path("run/log.txt").write_text("mine")
        write_csv(*arguments, **options)

    monkeypatch.setattr(saving.NodeResults, "write_csv", occupy_directory_and_write)
    monkeypatch.setattr(report, "draw_report", lambda *_: 1 / 0)
    result = cli("--set", "epochs=1", "--out", "run")
    assert result.status == 0 and "run-2" in result.err and "could not be drawn" in result.err
    assert os.listdir("run") == ["log.txt"] and cli("predict", "run-2").status == 0


def test_csv_cells_cannot_start_a_row_or_a_formula():
    cells = ["a\r=1+1", "b\n@c", "=1", "-2.5", 'd,"e"']
    text = csv_writer.format_csv_columns([cells, np.ones(5) / 3])
    rows = list(csv.reader(io.StringIO(text, newline="")))
    assert rows == [["'=1" if cell == "=1" else cell, "0.333333"] for cell in cells]


def test_early_stopping_counts_from_the_last_improvement(cli):
    history = cli("--set", "patience=4", "--json").history
    scores = [epoch["validation_f1_and_precision"] for epoch in history]
    assert len(scores) == np.argmax(scores) + 5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--set", "nhid=3"], "did you mean nhid"),
        (["--set", "lr"], "KEY=VALUE"),
        (["--set", "k=5000"], "k must be"),
        (["--seed", "x"], "seed"),
        (["--device", "cuda:99"], "cuda:99"),
        (["-d", "citeseer", "-l", 10], "20, 40 and 60"),
        (["--config", "absent.ini"], "absent.ini"),
        (["--label", "topic"], "label"),
        (["-d", "demo", "--nodes", "nodes.csv"], "not both"),
    ],
)
def test_invalid_options_exit_with_status_2(options, expected, cli):
    assert expected in cli(*options).error


def test_help_does_not_load_torch():
    imported = run_python("-X", "importtime", MAIN_SCRIPT, "--help").stderr
    assert "amgcn.cli" in imported and "torch" not in imported


def test_importing_changes_no_global_state():
    run_python(
        "-c",
        "import warnings, numpy, torch, scipy.sparse, scipy.special, sklearn.base\n"
        "get_state = lambda: (list(warnings.filters), torch.get_num_threads(),\n"
        "    torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist())\n"
        "before = get_state()\n"
        "from amgcn import *\n"
        "import utils, models, layers\n"
        "assert get_state() == before",
        OMP_NUM_THREADS="2",
        PYTHONPATH=str(ROOT),
    )


@pytest.mark.slow
def test_predictions_do_not_depend_on_the_hash_seed(cli):
    assert cli(*write_tables(), "--set", "epochs=3", "--out", "first").status == 0
    run_python(
        MAIN_SCRIPT, *write_tables(), "--set", "epochs=3", "--out", "second", PYTHONHASHSEED="1"
    )
    output = run_python(MAIN_SCRIPT, "predict", "first", PYTHONHASHSEED="2").stdout
    assert output == Path("first/predictions.csv").read_text()
    assert output == Path("second/predictions.csv").read_text()


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_exits_without_a_traceback_or_files(signal_number, cli):
    command = [
        sys.executable,
        MAIN_SCRIPT,
        "--select",
        "last",
        "--set",
        "epochs=99999",
        "--out",
        "run",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number
    assert b"Traceback" not in stderr
    assert os.listdir() == []


@pytest.mark.skipif(sys.platform != "linux", reason="a limit on the data segment")
def test_job_above_the_memory_limit_is_rejected_before_training():
    command = f"'{sys.executable}' '{MAIN_SCRIPT}' --device cpu --set nhid1=120000"
    script = f"ulimit -d 6000000; exec {command}"
    process = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert process.returncode == 2 and "needs about" in process.stderr and "nhid1" in process.stderr


def test_installed_package_ignores_user_modules_with_the_same_names(cli):
    for name in "amgcn", "config":
        shutil.copytree(ROOT / name, Path("source", name))
    modules = "utils.py", "models.py", "layers.py"
    for name in "pyproject.toml", "requirements.txt", "README.md", "LICENSE", *modules:
        shutil.copy(ROOT / name, "source")
    pip_options = "--no-deps", "--no-index", "--no-build-isolation", "--target", "site"
    run_python("-m", "pip", "install", *pip_options, "./source")
    installed_names = {path.name.split("-")[0] for path in Path("site").iterdir()}
    assert installed_names <= {"amgcn", "bin", "Scripts"}
    for name in *modules, "config.py":
        Path(name).write_text("raise SystemExit('the wrong module')")
    assert (
        "amgcn on demo" in run_python("-m", "amgcn", "--set", "epochs=1", PYTHONPATH="site").stdout
    )
    installed_inis = {path.relative_to("site/amgcn") for path in Path("site/amgcn").rglob("*.ini")}
    assert installed_inis == {path.relative_to(ROOT) for path in ROOT.glob("config/**/*.ini")}
