"""Imports run one way, including those inside functions and under TYPE_CHECKING."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# From top to bottom. A module imports only from its own layer and from those after it.
LAYERS = (
    "__main__",
    "cli",
    "estimators",
    "studies",
    "experiments",
    "explanations",
    "artifacts",
    "training",
    "configuration",
    "methods",
    "models",
    "layers",
    "utils",
    "optimization",
    "tasks",
    "data",
    "neighbors",
    "kernels",
    "settings",
    "runtime",
)
EXEMPT_MODULES = ("amgcn",)
# The authors' API puts two layers in utils.py: the losses, which models.py imports, and the
# loaders, which depend on both files. `Config` accepts the keywords of models.py, and `load_graph`
# runs the functions of utils.py. The loaders are therefore imported on first use.
LAZY_REEXPORT = "amgcn.utils", "amgcn.experiments.scripts"


def find_modules():
    modules = {f"amgcn.{name}": ROOT / f"{name}.py" for name in ("layers", "models", "utils")}
    for path in ROOT.glob("amgcn/**/*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = path
    return {name: path for name, path in modules.items() if name not in EXEMPT_MODULES}


def iterate_imports(path, modules):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}:{node.lineno} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def get_layer_index(module):
    return LAYERS.index(module.split(".")[1])


@pytest.fixture(scope="module")
def import_graph():
    modules = find_modules()
    return {
        name: {
            imported
            for imported in iterate_imports(path, modules)
            if imported in modules and (name, imported) != LAZY_REEXPORT
        }
        for name, path in modules.items()
    }


def test_no_import_cycle(import_graph):
    TopologicalSorter(import_graph).prepare()


def test_no_upward_import(import_graph):
    upward_imports = [
        f"{name} imports {imported}"
        for name, imports in import_graph.items()
        for imported in imports
        if get_layer_index(imported) < get_layer_index(name)
    ]
    assert upward_imports == []


def test_every_package_is_distributed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    paths = ROOT.glob("amgcn/**/__init__.py")
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in paths}
    assert packages - set(project["tool"]["setuptools"]["packages"]) == set()
