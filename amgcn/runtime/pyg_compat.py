"""Workarounds for two upstream bugs of PyTorch Geometric 2.8.1, on torch 2.16 and Python 3.15.

1. `torch_geometric.nn.pool` calls `torch.jit.script` on import, which torch 2.16 has removed.
2. `torch_geometric.inspector.eval_type` calls `typing._eval_type` without `type_params`, which
   Python 3.15 requires, so no `MessagePassing` layer can be constructed.

Importing `amgcn` installs `PygFinder`, so that a later `import torch_geometric` works, in a user's
script too. Delete this module when a release of PyTorch Geometric has neither bug.
"""

import sys
import typing
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class PygFinder:
    """Finder for `sys.meta_path` that patches `torch_geometric` and affects no other import."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return a spec with the patching loader if `name` is "torch_geometric", or else None."""
        spec = PathFinder.find_spec(name, path) if name == "torch_geometric" else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _PygLoader(name, spec.loader.path)
        return spec


class _PygLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from unittest import mock

        # The two scripted classes are plain dataclasses, which work without scripting.
        with mock.patch("torch.jit.script", lambda definition: definition, create=True):
            super().exec_module(module)
        for name in "torch_geometric.inspector", "torch_geometric.nn.sequential":
            vars(sys.modules[name])["eval_type"] = _evaluate_type


def _evaluate_type(annotation: Any, namespace: dict[str, Any]) -> Any:
    reference = typing.ForwardRef(annotation) if isinstance(annotation, str) else annotation
    return typing._eval_type(reference, namespace, None, ())  # type: ignore[attr-defined]
