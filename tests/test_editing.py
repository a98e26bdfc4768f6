"""An edited models.py and a user's model class train as they would in a plain PyTorch loop."""

import json
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import literal
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import (
    CLASSES,
    KNN_PAIRS,
    PAIRS,
    TRAIN,
    N,
    X,
    Y,
    copy_project,
    write_layout,
    write_tables,
)

from amgcn import AMGCNClassifier, InputError, layers, models
from amgcn.methods.registry import get_method_class
from amgcn.methods.staged import StagedAmGcn

pytestmark = pytest.mark.usefixtures("no_report")

ROOT = Path(__file__).parent.parent
LAST_ATTRIBUTE = "self.last_relu = last_relu"  # of GCN.__init__
# Each edit maps a unique substring of models.py to its replacement.
EDITS = {
    "residual": {
        "output = self.gc2(hidden, adj)": "output = self.gc2(hidden, adj) + self.skip(x)",
        LAST_ATTRIBUTE: f"{LAST_ATTRIBUTE}; self.skip = nn.Linear(nfeat, out)",
    },
    "input dropout and batch norm": {
        "self.gc1(x, adj)": "self.norm(self.gc1(F.dropout(x, 0.3, self.training), adj))",
        LAST_ATTRIBUTE: f"{LAST_ATTRIBUTE}; self.norm = nn.BatchNorm1d(nhid)",
    },
    "third layer": {
        "output = self.gc2(hidden, adj)": "output = self.gc2(self.gc3(hidden, adj).relu_(), adj)",
        LAST_ATTRIBUTE: f"{LAST_ATTRIBUTE}; self.gc3 = GraphConvolution(nhid, nhid)",
    },
    "gate": {"torch.softmax(self.project(z), dim=1)": "torch.sigmoid(self.project(z))"},
    "loss term": {
        "loss = nll(outputs[0])": "loss = nll(outputs[0]) + outputs[1].var(dim=1).mean() * 50"
    },
}
# The sparse features are wide enough for the sparse kernel, and have enough entries per row for
# their products to be cached.
DENSITY = 0.1 + 0.2 * (Y[:, None] == np.arange(150) % 9)
FEATURES = {"narrow": X, "sparse": (np.random.RandomState(0).rand(N, 150) < DENSITY).astype(float)}
REPRODUCE = "reproduce case-studies -d case2 --models amgcn mlp --runs 1 --jobs 1 --set epochs=2"
RUN_COMMANDS_SCRIPT = """import sys, main
for command in sys.argv[1:]:
    assert main.main([*command.split(), "--json", "--device", "cpu"]) == 0
"""
CUSTOM_MODELS_SOURCE = """
import torch
from amgcn import SFGCN

class Unchanged(SFGCN):
    pass

class Damped(SFGCN):
    def __init__(self, *sizes, damping=0.5, **options):
        super().__init__(*sizes, **options)
        self.MLP.insert(0, torch.nn.Dropout(damping))

class Standalone(torch.nn.Module):
    def __init__(self, nfeat, nclass, nhid1, nhid2, n, dropout):
        super().__init__()
        self.linear = torch.nn.Linear(nfeat, nclass)

    def forward(self, x, sadj, fadj):
        z = self.linear(x - x.mean(0))
        a = sadj.to_dense() @ z
        b = torch.sparse.mm(fadj.coalesce(), z)
        return (a + b).log_softmax(1), None, a, a, b, b, a + b

class SingleOutput(Standalone):
    def forward(self, x, sadj, fadj):
        return self.linear(x)
"""


@pytest.fixture
def custom_models_file(cli):
    path = Path("custom.py")
    path.write_text(CUSTOM_MODELS_SOURCE)
    return path


def iterate_reference_epochs(models_source, features):
    """Yield (loss, test accuracy) of `models_source`, without the package's kernels or losses."""
    namespace = {
        "common_loss": literal.compute_consistency,
        "loss_dependence": literal.compute_hsic,
    }
    for source in (ROOT / "layers.py").read_text("utf-8"), models_source:
        lines = [
            line for line in source.splitlines() if "@fast" not in line and "amgcn." not in line
        ]
        exec("\n".join(lines), namespace)
    torch.manual_seed(7)
    model = namespace["SFGCN"](features.shape[1], CLASSES, 12, 6, N, 0.5)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    graphs = [literal.build_propagation(pairs, N) for pairs in (PAIRS, KNN_PAIRS)]
    inputs = torch.tensor(features).float(), *graphs
    labels = torch.tensor(Y)
    settings = SimpleNamespace(beta=1e-6, theta=0.01, loss_scaling="released")
    while True:
        optimiser.zero_grad()
        outputs = model.train()(*inputs)
        loss = model.objective(outputs, lambda z: F.nll_loss(z[TRAIN], labels[TRAIN]), settings)
        loss.backward()
        optimiser.step()
        is_correct = model.eval()(*inputs)[0].argmax(1) == labels
        yield loss.item(), is_correct[45:].double().mean().item()


@pytest.mark.parametrize("edit_name", EDITS)
@pytest.mark.slow
def test_edited_model_matches_a_plain_loop_and_is_retrained_by_reproduce(edit_name, cli):
    assert cli(*REPRODUCE.split(), "--device", "cpu", "--json").json["trained"] == 2
    original_table = Path("reproduction/case-studies.csv").read_text()

    copy_project()
    source = Path("models.py").read_text("utf-8")
    for old, new in EDITS[edit_name].items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("models.py").write_text(source, "utf-8")
    commands = []
    for directory, features in FEATURES.items():
        write_layout(directory)
        np.savetxt(f"{directory}/g.feature", features)
        commands.append(f"--config {directory}/g.ini --set epochs=6 --set fdim={features.shape[1]}")
    process = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS_SCRIPT, *commands, REPRODUCE],
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    assert "the model is edited" in process.stderr

    *training_results, reproduction = map(json.loads, process.stdout.splitlines())
    for result, features in zip(training_results, FEATURES.values(), strict=True):
        history = result["runs"][0]["history"]
        actual = [(epoch["loss"], epoch["test_accuracy"]) for epoch in history]
        expected = list(islice(iterate_reference_epochs(source, features), 6))
        np.testing.assert_allclose(actual, expected, rtol=3e-4)
    assert reproduction["trained"] == 1  # AM-GCN is retrained, and the baseline is not.
    assert Path("reproduction/case-studies.csv").read_text() == original_table
    (edited_table_path,) = Path("reproduction").glob("case-studies-edited-*.csv")
    assert edited_table_path.read_text() != original_table


@pytest.mark.parametrize("model", ["amgcn", models.SFGCN])
def test_shipped_model_uses_the_staged_implementation(model):
    assert get_method_class(model) is StagedAmGcn


@pytest.mark.parametrize(
    ("owner", "attribute", "value"),
    [
        (models.GCN, "forward", lambda self, x, adj: self.gc2(self.gc1(x, adj), adj)),
        (layers.GraphConvolution, "forward", lambda self, x, adj: x @ self.weight),
        (models, "GraphConvolution", type("CustomLayer", (layers.GraphConvolution,), {})),
        (models, "GCN", partial(models.GCN)),
    ],
)
def test_patched_model_uses_the_plain_implementation(owner, attribute, value, cli, monkeypatch):
    assert "staged" not in cli("--set", "epochs=1").err
    monkeypatch.setattr(owner, attribute, value)
    assert "instead of the staged forward pass" in cli("--set", "epochs=1").err


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["beta=0", "theta=0"],
        ["last_relu=True", "attention=per-channel"],
        ["loss_scaling=paper"],
    ],
)
def test_plain_and_staged_implementations_agree(settings, custom_models_file, cli, device):
    options = [f"--set={setting}" for setting in (*settings, "epochs=6", "nhid1=16")]
    second_edge_table = write_tables(prefix="other_")[3]
    options += [*write_tables(), "--edges", second_edge_table, "--device", device, "--json"]
    staged_history = cli(*options, "--model", "amgcn").history
    plain_history = cli(*options, "--model", "custom.py:Unchanged").history
    for staged, plain in zip(staged_history, plain_history, strict=True):
        np.testing.assert_allclose(
            np.hstack(list(staged.values())), np.hstack(list(plain.values())), rtol=1e-3
        )


@pytest.mark.parametrize("class_name", ["Damped", "Standalone"])
@pytest.mark.slow
def test_custom_class_works_in_every_command(class_name, custom_models_file, cli):
    model = f"custom.py:{class_name}"
    options = "--model", model, "--set", "epochs=30", "--json"
    result = cli(*write_tables(), *options, "--out", "run").json
    assert result["model"] == model
    assert result["accuracy"] > 0.8

    assert f"--model {model}" in cli("predict", "run").error
    mismatch = cli("predict", "run", "--model", "custom.py:Unchanged")
    assert "not custom.py:Unchanged" in mismatch.error
    assert cli("predict", "run", "--model", model).out == Path("run/predictions.csv").read_text()

    assert cli("tune", *write_tables(), *options, "--trials", 2, "--out", "tuned").status == 0
    assert "never selects code" in cli("--config", "tuned/best.ini").error
    assert cli("--config", "tuned/best.ini", "--model", model).status == 0

    reproduce = "reproduce", "case-studies", "-d", "case1", "--runs", 1, "--jobs", 1, *options
    assert cli(*reproduce).json["trained"] == 1
    assert f"| {class_name} |" in Path("reproduction/case-studies.md").read_text("utf-8")

    custom_models_file.write_text(CUSTOM_MODELS_SOURCE + "# A comment is not an edit.\n")
    assert cli(*reproduce).json["trained"] == 0

    custom_models_file.write_text(CUSTOM_MODELS_SOURCE.replace("a + b", "a - b"))
    assert cli(*reproduce).json["trained"] == 1
    assert "code has changed" in cli("predict", "run", "--model", model).err
    assert "other code" in cli("tune", *write_tables(), *options, "--out", "tuned").error


def test_constructor_keyword_becomes_an_ini_key(custom_models_file, cli):
    options = "--model", "custom.py:Damped", "--set", "epochs=2", "--json"
    default = cli(*options).json
    changed = cli(*options, "--set", "damping=0.1").json
    assert default["settings"]["damping"] == 0.5
    assert changed["settings"]["damping"] == 0.1
    assert default["runs"][0]["history"] != changed["runs"][0]["history"]
    assert "damping must be a number" in cli(*options, "--set", "damping=much").error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "gcn", "--set", "theta=5"], "gcn does not read theta"),
        (["--model", "custom.py:Standalone", "--set", "last_relu=True"], "does not read last_relu"),
        (["--model", "gcn", "--model", "mlp"], "twice"),
        (["--model", "custom.py:Dampd"], "did you mean Damped"),
        (["--model", "absent.py:Damped"], "not a Python file"),
        (["--model", "custom.py:SingleOutput"], "forward must return"),
        (["--model", "gnc"], "did you mean gcn"),
        (["reproduce", "case-studies", "--models", "mlp", "--set", "theta=5"], "reads theta"),
    ],
)
def test_invalid_model_or_unread_key_is_an_error(options, message, custom_models_file, cli):
    assert message in cli(*options).error


@pytest.mark.filterwarnings("ignore:.*is a custom class")
def test_estimator_accepts_a_model_class():
    namespace = {"__name__": __name__}
    exec(CUSTOM_MODELS_SOURCE, namespace)
    histories = []
    for damping in 0.1, 0.9:
        classifier = AMGCNClassifier(
            namespace["Damped"], epochs=3, settings={"damping": damping}, random_state=0
        )
        histories.append(classifier.fit(X, Y).history_)
    assert histories[0] != histories[1]
    with pytest.raises(InputError, match="does not read k"):
        AMGCNClassifier("gcn", k=3).fit(X, Y)
