"""Code digests: what changes them, and which commands report a change."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from new_data import read_probabilities
from samples import copy_project, write_tables

from amgcn.methods import METHODS
from amgcn.methods.ensemble import plus
from amgcn.methods.plus import AmGcnPlus
from amgcn.methods.registry import digest_user_code
from amgcn.methods.user_code import SHIPPED_DIGESTS
from amgcn.runtime.code_digest import digest_source
from amgcn.settings.kinds import Number

pytestmark = pytest.mark.usefixtures("no_report")

ROOT = Path(__file__).parent.parent
SYNTAX_SAMPLE = """
import os.path, json as j
from . import sibling
from math import *
type Pair[T] = tuple[T, T]

@decorator(1, *a, key=None, **b)
class Layer[T](Base, metaclass=Meta):
    width: int = 0
    async def forward(self, x, /, y=0.0, *rest, z=b"", **options) -> None:
        async with a as b:
            del x[1:2, ...]
        try:
            raise Error(f"{x!r:>{y}} é", t"{z=}") from None
        except* (A, B) as error:
            assert not error, -1j
        match x:
            case {"k": [1, *_]} | Point(x=False) if (n := y) > 0:
                return {k: v for k, v in options.items() if k}, lambda: (yield)
"""


def test_digest_is_the_same_under_every_python():
    """CI runs this under each supported version."""
    assert digest_source(SYNTAX_SAMPLE) == "27e9acb05290"


@pytest.mark.parametrize("name", ["layers", "models", "utils"])
def test_shipped_digests_match_the_editable_files(name):
    """After a permanent change to these files, update staged.py and then `SHIPPED_DIGESTS`."""
    source = (ROOT / f"{name}.py").read_text("utf-8")
    assert digest_source(source) == SHIPPED_DIGESTS[f"amgcn.{name}"]


def test_no_shipped_model_has_user_code():
    assert {digest_user_code(name) for name in METHODS} == {None}


def test_documentation_formatting_and_declarations_do_not_change_the_digest():
    plain = "class M:\n    options = {}\n    def f(self, x): return 1"
    documented = 'class M:\n  "Doc."\n  options = {"k": 2}\n  def f(self, x: A) -> B: return (1)'
    assert digest_source(plain) == digest_source(documented + "  # a comment")


def test_empty_and_zero_values_change_the_digest():
    values = "0", "0.0", "False", "None", "''", "b''", "()", "[]", "1", "True", "'1'", "x"
    assert len({digest_source(f"a = {value}") for value in values}) == len(values)


def run_project_copy(*arguments):
    """Run the main.py that `copy_project` wrote, and return its standard error."""
    command = [sys.executable, "main.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8").stderr


@pytest.mark.parametrize("model", ["amgcn", "gcn"])
def test_edit_of_utils_is_detected_by_predict_and_tune(model, cli):
    options = *write_tables(), "--model", model, "--set", "epochs=2"
    assert cli(*options, "--out", "run").status == 0
    assert cli("tune", *options, "--trials", 1, "--out", "tuned").status == 0
    copy_project()
    source = Path("utils.py").read_text("utf-8")
    assert source.count("matrix + self_loops") == 1
    edited_source = source.replace("matrix + self_loops", "matrix + 9 * self_loops")
    Path("utils.py").write_text(edited_source, "utf-8")
    assert "code has changed" in run_project_copy("predict", "run")
    assert "other code" in run_project_copy("tune", *options, "--out", "tuned")


def test_upgrade_does_not_change_the_digest_of_a_custom_class(cli):
    Path("custom.py").write_text("from amgcn import SFGCN\nclass Unchanged(SFGCN): pass")
    options = "--model", "custom.py:Unchanged"
    assert cli(*options, "--set", "epochs=2", "--out", "run").status == 0
    copy_project()
    upgraded_source = Path("models.py").read_text("utf-8") + "NEW_CONSTANT = 1\n"
    Path("models.py").write_text(upgraded_source, "utf-8")
    digests_path = Path("amgcn/methods/user_code.py")
    old_digest = SHIPPED_DIGESTS["amgcn.models"]
    new_digest = digest_source(upgraded_source)
    digests_path.write_text(digests_path.read_text().replace(old_digest, new_digest))
    messages = run_project_copy("predict", "run", *options)
    assert "Unchanged scored" in messages
    assert "code has changed" not in messages


def test_saved_auto_model_does_not_depend_on_the_defaults_of_amgcn_plus(cli, monkeypatch):
    assert cli(*write_tables(), "--model", "auto", "--out", "run").status == 0
    ensemble = torch.load("run/model.pt")["members"][0]["weights"]["_extra_state"]
    assert "Plus" in [member["kind"] for member in ensemble["channels"]]
    monkeypatch.setattr(plus, "OVERRIDES", {"nhid1": 3})
    monkeypatch.setitem(AmGcnPlus.options, "skill_power", Number(3.0))
    assert cli("predict", "run", "--out", "scored").status == 0
    pd.testing.assert_frame_equal(
        read_probabilities("scored"), read_probabilities("run"), atol=2e-6
    )
