"""Sphinx configuration: ``python -m sphinx -W -c docs . build/site``, from the repository root.

The pages are plain Markdown, so that they also render on a repository host. The navigation and
the autodoc directives are added here, when a page is read.
"""

import inspect
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import amgcn
from amgcn.methods.base import Method

NAVIGATION = {
    "Getting started": ["docs/installation", "docs/quickstart"],
    "Guides": [
        "docs/models",
        "docs/your-data",
        "docs/tasks",
        "docs/node-types",
        "docs/time",
        "docs/links",
        "docs/saved-models",
        "docs/explanations",
        "docs/studies",
        "docs/spatial",
        "docs/clustering",
        "docs/python",
        "docs/large-graphs",
        "docs/changing-the-model",
        "docs/method",
        "docs/auto",
        "docs/amgcn-plus",
    ],
    "Reference": ["docs/cli", "docs/api", "docs/settings", "docs/outputs", "data/README"],
    "Results": ["docs/protocol", "docs/reproduction", "docs/benchmarks", "docs/performance"],
    "Project": ["CHANGELOG", "CONTRIBUTING"],
}
# Base classes whose members are documented by their own libraries.
EXTERNAL_BASES = "BaseEstimator, Module, BaseException, tuple"
AUTODOC_MARKER = re.compile(r"<!-- autodoc: (\S+) -->")

project = "AM-GCN"
release = amgcn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "data/README.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False

default_role = "code"
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"
autodoc_inherit_docstrings = False
napoleon_google_docstring = False
napoleon_use_ivar = True
# Only docstrings are reStructuredText, and their markup does not fail the build. Broken links and
# anchors in the pages are `myst.xref_missing` warnings, which do.
suppress_warnings = ["docutils", "ref"]


def format_directive(kind: str, name: str, *options: str) -> str:
    """Return the autodoc directive `kind` for the object `name`."""
    return "\n   ".join([f".. auto{kind}:: {name}", *options]) + "\n\n"


def document_parameter_class(function: Any, parameter: str, members: str) -> str:
    """Return the directive for `members` of the class that annotates `parameter` of `function`."""
    annotation = inspect.signature(function).parameters[parameter].annotation
    name = f"{annotation.__module__}.{annotation.__qualname__}()"
    return format_directive("class", name, f":members: {members}", ":undoc-members:")


def document_exports() -> str:
    """Return the directives for `amgcn.__all__`."""
    directives = []
    for name in sorted(amgcn.__all__):
        if inspect.isclass(getattr(amgcn, name)):
            options = ":members:", ":undoc-members:", f":inherited-members: {EXTERNAL_BASES}"
            directives.append(format_directive("class", f"amgcn.{name}", *options))
        else:
            directives.append(format_directive("function", f"amgcn.{name}"))
    return "".join(directives)


def document_module(module_name: str) -> str:
    """Return the directives for a module's names, except those that `amgcn` exports."""
    module = import_module(module_name)
    exported = f":exclude-members: {', '.join(amgcn.__all__)}"
    directives = format_directive("module", module_name, ":members:", ":undoc-members:", exported)
    for name in getattr(module, "__all__", ()):
        if name not in dir(module):  # automodule misses what the module's __getattr__ provides
            kind = "class" if inspect.isclass(getattr(module, name)) else "function"
            directives += format_directive(kind, f"{module_name}.{name}")
    return directives


def document_extension_api() -> str:
    """Return the directives for the names that a custom method uses."""
    method_members = ":members: title, options, space, forward, loss"
    return (
        format_directive("class", "amgcn.methods.base.Method", method_members, ":undoc-members:")
        + format_directive("class", "amgcn.methods.base.Output", ":members:")
        + document_parameter_class(
            Method.__init__, "problem", "features, x, topology, outputs, prepared"
        )
        + document_parameter_class(Method.forward, "rows", "take")
        + format_directive("class", "amgcn.settings.kinds.Whole")
        + format_directive("data", "amgcn.methods.METHODS", ":no-value:")
    )


def expand_marker(match: re.Match[str]) -> str:
    """Return the directives that replace one ``<!-- autodoc: NAME -->`` comment."""
    name = match[1]
    if name == "amgcn":
        directives = document_exports()
    elif name == "amgcn.methods":
        directives = document_extension_api()
    else:
        directives = document_module(name)
    return f"```{{eval-rst}}\n{directives}```"


def add_directives(app: Sphinx, page: str, source: list[str]) -> None:
    """Expand the autodoc markers of `page`, and append the navigation to the root page."""
    source[0] = AUTODOC_MARKER.sub(expand_marker, source[0])
    source[0] = source[0].replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")
    if page == root_doc:
        for caption, pages in NAVIGATION.items():
            lines = ["```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```"]
            source[0] += "\n" + "\n".join(lines) + "\n"


def skip_inherited_member(app: Sphinx, kind: str, name: str, *arguments: Any) -> bool | None:
    """Skip scikit-learn's metadata-routing methods and torch's `training` flag."""
    return True if re.fullmatch(r"set_\w+_request|get_metadata_routing|training", name) else None


def write_index_page(app: Sphinx, error: Exception | None) -> None:
    """Copy the root page to index.html, which web servers look for."""
    if error is None and app.builder.name == "html":
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    """Register the event handlers."""
    app.connect("source-read", add_directives)
    app.connect("autodoc-skip-member", skip_inherited_member)
    app.connect("build-finished", write_index_page)
