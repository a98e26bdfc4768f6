"""Fixtures shared by all tests."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from amgcn.cli import main
from amgcn.data import catalog
from amgcn.methods.ensemble import model as ensemble
from amgcn.methods.ensemble.plan import plan_members
from amgcn.runtime.diagnostics import collect_messages
from amgcn.training.devices import select_device

# The modules that import `select_device`.
DEVICE_SELECTORS = (
    "artifacts.link_model",
    "artifacts.inference",
    "cli.study",
    "experiments.pipeline",
    "training.experiment",
    "training.link_experiment",
)

if "AMGCN_DATA" in os.environ:  # tests change the working directory
    os.environ["AMGCN_DATA"] = str(Path(os.environ["AMGCN_DATA"]).resolve())


@pytest.fixture(autouse=True, scope="session")
def isolate_cache_and_network(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMGCN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AMGCN_DATA_URL", "offline://")  # no client supports this scheme
        yield


@pytest.fixture
def accelerator(monkeypatch):
    """The GPU if there is one, and otherwise a simulated device that `--device` then accepts."""
    if torch.cuda.is_available():
        yield torch.device("cuda")
        return
    from simulated_device import NAME, simulate_device

    def select_simulated_device(name="auto", no_cuda=False):
        return torch.device(name) if name.startswith(NAME) else select_device(name, no_cuda)

    for module in DEVICE_SELECTORS:
        monkeypatch.setattr(f"amgcn.{module}.select_device", select_simulated_device)
    with simulate_device() as simulated:
        yield simulated


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Each real device. The simulated one has no sparse layouts, which some of these tests need."""
    return torch.device(request.param)


@pytest.fixture
def no_report(monkeypatch):
    """Skip report.png, which takes longer to draw than most test runs take to train."""
    monkeypatch.setattr("amgcn.experiments.pipeline.add_report", lambda *arguments: None)


@pytest.fixture
def short_ensemble(monkeypatch):
    """Run every member of `auto` for a few steps, without prerequisites."""

    def plan_short_members(features, effort):
        overrides = {"epochs": 4, "rounds": 3, "trees": 3, "steps": 4, "repeats": 1}
        overrides |= {
            "prerequisite": "",
            "penalties": (1,),
            "settings": {"epochs": 4, "k": 5, "nhid1": 8},
        }
        return [
            replace(member, **{key: overrides[key] for key in overrides.keys() & vars(member)})
            for member in plan_members(features, effort)
        ]

    monkeypatch.setattr(ensemble, "plan_members", plan_short_members)


@pytest.fixture
def messages():
    """The distinct messages that are logged during the test."""
    with collect_messages() as collected:
        yield collected


@pytest.fixture
def require_dataset():
    """A function that returns the path of a dataset or a file in other/, or skips the test."""

    def find_dataset(name):
        if name in catalog.DATASETS:
            path = catalog.find_local_dataset(name, None)
        else:
            path = Path(os.environ.get("AMGCN_DATA", "data")) / "other" / name
        if path is None or not path.exists():
            pytest.skip(f"{name} is not in the data directory")
        return path

    return find_dataset


class Result(NamedTuple):
    """The exit status, standard output and standard error of one command."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def history(self):
        return self.json["runs"][0]["history"]

    @property
    def error(self):
        assert self.status == 2, self.out
        return self.err.rpartition("error: ")[2]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs the command line in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as system_exit:
            status = system_exit.code
        return Result(status, *capsys.readouterr())

    return run_command
