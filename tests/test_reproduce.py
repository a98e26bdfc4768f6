"""Tests of the `reproduce` command on the generated case studies, and of the committed results."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest

from amgcn.cli import parser
from amgcn.methods.baselines.gcn import Gcn
from amgcn.settings.kinds import Whole
from amgcn.studies.records import RecordStore
from amgcn.studies.reproduce.render import group_records, render_texts
from amgcn.studies.reproduce.targets import TARGETS, PaperJob, Scope

ROOT = Path(__file__).parent.parent
COMMAND = "reproduce", "case-studies", "--models", "gcn,mlp", "--set", "epochs=5", "--json"
BENCHMARK_TABLES = {"suite.md", "channels.md", "signals.md"}  # not rendered by `reproduce`


def read_records_without_times(output_directory):
    """Return the records as sorted strings, without the fields that vary between equal runs."""
    store = RecordStore(Path(output_directory))
    return sorted(str(record | {"seconds": 0, "time": 0}) for record in store)


def test_resuming_trains_only_missing_or_changed_runs(cli):
    options = *COMMAND, "--jobs", 1, "--runs", 2
    assert cli(*options).json["trained"] == 8

    path = Path("reproduction/records/case1.jsonl")
    first_line, *other_lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([first_line[:99] + "\n", '{"format":1}\n', *other_lines]))
    Path("reproduction/records/empty.json").touch()
    assert cli(*options).json["trained"] == 1
    assert cli(*options, "--set", "normalization=row").json["trained"] == 4  # MLP has no graph
    assert cli(*options, "-d", "case1").json["trained"] == 0

    table = pd.read_csv("reproduction/case-studies.csv").set_index(["dataset", "method", "select"])
    direct_run = cli(
        "-d", "case2", "--model", "gcn", "--set", "epochs=5", "--seed", 0, "--runs", 2, "--json"
    )
    expected = pytest.approx(100 * direct_run.json["accuracy"], abs=0.2)
    assert table.accuracy_mean["case2", "gcn", "validation"] == expected


def test_failed_run_does_not_discard_other_records(cli, monkeypatch):
    measure_experiment = PaperJob.measure_experiment

    def fail_on_seed_0(job, experiment):
        if job.settings.seed == 0:
            raise ZeroDivisionError
        return measure_experiment(job, experiment)

    monkeypatch.setattr(PaperJob, "measure_experiment", fail_on_seed_0)
    result = cli(*COMMAND, "--jobs", 1, "--runs", 2)
    assert result.status == 1
    assert "ZeroDivisionError" in result.err
    assert len(read_records_without_times("reproduction")) == 4


@pytest.mark.slow
def test_cluster_with_a_killed_worker_matches_local_processes(cli):
    from distributed import LocalCluster

    options = *COMMAND, "--runs", 6, "--set", "epochs=40", "--device", "cpu"
    assert cli(*options, "--jobs", 2, "--out", "local").json["trained"] == 24
    with LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        protocol="tcp",
        processes=False,
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads=1"]
        command += ["--host=127.0.0.1", "--no-nanny", "--no-dashboard"]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        workers = [subprocess.Popen(command, env=environment) for _ in range(2)]
        record_count_at_kill = 0

        def kill_worker_after_three_records():
            nonlocal record_count_at_kill
            deadline = time.monotonic() + 120
            while record_count_at_kill < 3 and time.monotonic() < deadline:
                time.sleep(0.01)
                record_count_at_kill = len(read_records_without_times("cluster"))
            workers[0].kill()

        kill_thread = threading.Thread(target=kill_worker_after_three_records)
        try:
            cluster.wait_for_workers(2, timeout=60)
            kill_thread.start()
            result = cli(*options, "--scheduler", address, "--out", "cluster")
            kill_thread.join()
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert result.json["trained"] == 24
    assert 0 < record_count_at_kill < 24
    assert read_records_without_times("cluster") == read_records_without_times("local")


def test_parser_lists_every_target():
    assert tuple(TARGETS) == parser.TARGETS


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_committed_tables_match_records_with_current_settings(target):
    groups = group_records(target, Scope(), RecordStore(ROOT / "results"))
    run_counts = [len(records) for cell, records in groups.items() if cell.dataset != "coraml"]
    assert min(run_counts) >= {"embeddings": 1, "sweeps": 2}.get(target, 3)
    for file_name, text in render_texts(target, groups).items():
        assert (ROOT / "results" / file_name).read_text(encoding="utf-8") == text


def test_tables_in_docs_match_committed_tables():
    pages = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*.md"))
    excerpts = re.findall(r"<!-- from (\S+) -->\n(.*?)<!-- end -->", pages, re.DOTALL)
    assert {"results/table2.md", "results/plus.md"} <= {path for path, _ in excerpts}
    for path, text in excerpts:
        assert text.strip() in (ROOT / path).read_text(encoding="utf-8")


@pytest.mark.slow
def test_every_committed_file_renders_from_records_alone(cli):
    shutil.copytree(ROOT / "results/records", "reproduction/records")
    paths = cli("reproduce", "all", "--render-only", "--json").json["files"]
    expected = {path.name for path in ROOT.glob("results/*.*")} - BENCHMARK_TABLES
    assert {Path(path).name for path in paths} == expected


def test_format_1_records_render_but_do_not_prevent_training(cli):
    shutil.copytree(ROOT / "tests/stored/format-1/records", "reproduction/records")
    result = cli("reproduce", "case-studies", "--render-only")
    for path in Path("reproduction/records").iterdir():
        record = json.loads(path.read_text())
        assert f"{100 * record['validation']['accuracy']:.1f} |" in result.out
    assert "±" not in result.out
    assert "a different version of the code" in result.err

    options = "-d", "case2", "--models", "gcn", "--runs", 1, "--jobs", 1, "--json"
    assert cli("reproduce", "case-studies", *options).json["trained"] == 1
    old_accuracy, new_accuracy = (
        record["validation"]["accuracy"]
        for record in RecordStore(Path("reproduction"))
        if record["settings"]["model"] == "gcn"
    )
    assert new_accuracy == pytest.approx(old_accuracy, abs=0.03)


def test_new_key_invalidates_records_only_if_it_differs_from_its_default(cli, monkeypatch):
    options = *COMMAND, "--jobs", 1, "--runs", 1, "-d", "case1"
    assert cli(*options).json["trained"] == 2
    monkeypatch.setattr(Gcn, "options", Gcn.options | {"new_key": Whole(3)})
    assert cli(*options).json["trained"] == 0
    assert cli(*options, "--set", "new_key=4").json["trained"] == 1
