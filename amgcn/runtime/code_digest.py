"""Digests that identify the source code that produced a result.

A digest covers a module's syntax tree without comments, docstrings, annotations and formatting. It
is the same under every version of Python.
"""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from types import ModuleType

# Class attributes that only describe a method. The values of its settings are stored separately.
DECLARATIVE_ATTRIBUTES = {"title", "options", "space", "in_table2"}
# Modules that affect no result, or whose output is stored: the settings and the data checksum.
UNTRACKED_MODULES = (
    "amgcn.settings",
    "amgcn.configuration",
    "amgcn.methods.registry",
    "amgcn.runtime",
    "amgcn.data.loading",
    "amgcn.data.splits",
)
REGISTRY_PACKAGE = "amgcn.methods"
STANDARD_LIBRARY_PATH = sysconfig.get_path("stdlib")
IGNORED_FIELDS = {"annotation", "returns", "type_params", "kind", "is_lazy"}


@cache
def get_source(module: ModuleType) -> str:
    """Return the source of `module` as of the first call, since it may be edited during a job."""
    try:
        return inspect.getsource(module)
    except OSError, TypeError:  # defined in a notebook
        return ""


class DocumentationRemover(ast.NodeTransformer):
    """Remove docstrings, `DECLARATIVE_ATTRIBUTES` and the imports from `skipped_modules`."""

    def __init__(self, skipped_modules: tuple[str, ...] = UNTRACKED_MODULES) -> None:
        self.skipped_modules = skipped_modules

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        """Remove `node` if it is a docstring or another bare constant."""
        return None if isinstance(node.value, ast.Constant) else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        """Remove `node` if it imports from one of `skipped_modules`."""
        return None if (node.module or "").startswith(self.skipped_modules) else node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """Remove the assignments to `DECLARATIVE_ATTRIBUTES` from the class `node`."""
        node.body = [statement for statement in node.body if not _is_declaration(statement)]
        return self.generic_visit(node)


def _is_declaration(statement: ast.stmt) -> bool:
    # `Assign` has `targets`; `AnnAssign` and `AugAssign` have `target`.
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    return getattr(targets[0], "id", None) in DECLARATIVE_ATTRIBUTES


def _serialize_node(node: object) -> object:
    """Return nested lists of node types, names and constants.

    Empty and zero fields are omitted: a field that a later Python adds has such a value for all
    existing syntax.
    """
    if isinstance(node, list):
        return [_serialize_node(item) for item in node]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {
        name: _serialize_node(value)
        for name, value in sorted(ast.iter_fields(node))
        if value and name not in IGNORED_FIELDS
    }
    return [type(node).__name__, fields]


@cache
def digest_source(source: str) -> str:
    """Return the digest of one module's `source`, as 12 hexadecimal digits."""
    tree = DocumentationRemover().visit(ast.parse(source))
    return _digest_text(ascii(_serialize_node(tree)))


def digest_modules(modules: Iterable[ModuleType]) -> str:
    """Return one digest for `modules`, independent of their order, names and paths."""
    return _digest_text("".join(sorted(digest_source(get_source(module)) for module in modules)))


def _digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def collect_modules(names: Iterable[str]) -> list[ModuleType]:
    """Return the modules in `names` and their top-level imports, recursively, without libraries."""
    modules: list[ModuleType] = []
    queue = list(names)
    for name in queue:
        module = sys.modules.get(name)
        if module is not None and module not in modules and _is_tracked(name, module):
            modules.append(module)
            queue += _list_imports(module)
    return modules


def _is_tracked(name: str, module: ModuleType) -> bool:
    if name.partition(".")[0] == "amgcn":
        return name not in ("amgcn", REGISTRY_PACKAGE) and not name.startswith(UNTRACKED_MODULES)
    path = getattr(module, "__file__", None) or STANDARD_LIBRARY_PATH
    return not (path.startswith(STANDARD_LIBRARY_PATH) or "-packages" in path)


@cache
def _parse_imports(module: ModuleType) -> list[ast.Import | ast.ImportFrom]:
    statements = ast.parse(get_source(module)).body
    return [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]


def _list_imports(module: ModuleType) -> list[str]:
    names = []
    for statement in _parse_imports(module):
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
            continue
        names.append(statement.module or "")
        # `from a import b` may name a module, or a class that is defined elsewhere.
        for alias in statement.names:
            value = getattr(module, alias.asname or alias.name, None)
            attribute = "__name__" if inspect.ismodule(value) else "__module__"
            names.append(getattr(value, attribute, None) or "")
    return names
