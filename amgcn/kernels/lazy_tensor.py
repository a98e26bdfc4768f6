"""Tensor subclass that wraps a `SparseMatrix` and materialises it lazily."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amgcn.kernels.self_checks import make_test_tensor, self_check
from amgcn.kernels.sparse import SparseMatrix
from amgcn.runtime.memory import require_memory

# The placeholder has the right shape and dtype, so these need no materialisation.
METADATA_FUNCTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
    Tensor.size,
    Tensor.dim,
    Tensor.__len__,
}
DEVICE_GETTER = Tensor.device.__get__  # type: ignore[attr-defined]


class LazyTensor(Tensor):
    """Tensor that stands for a `SparseMatrix`, so that a `forward` may apply any operation to it.

    Operations receive an ordinary tensor, which is materialised on first use in the layout that
    the authors' code has: dense for features and COO for a graph. Only shortcuts.py reads the
    wrapped matrix.

    Attributes
    ----------
    prepared : SparseMatrix
        The wrapped matrix.
    is_dense : bool
        Whether the ordinary tensor is dense or COO.
    materialised : Tensor or None
        The ordinary tensor, once it exists.
    materialised_version : int or None
        Version counter of `materialised` when it was equal to `prepared`, if known.
    """

    prepared: SparseMatrix
    is_dense: bool
    materialised: Tensor | None
    materialised_version: int | None

    @classmethod
    def from_matrix(
        cls, matrix: SparseMatrix, is_dense: bool, materialised: Tensor | None = None
    ) -> LazyTensor:
        """Wrap `matrix`. Pass `materialised` if an equal ordinary tensor already exists."""
        placeholder = torch.full((), torch.nan, dtype=matrix.values.dtype, device="cpu")
        tensor = placeholder.expand(matrix.shape).as_subclass(cls)
        tensor.prepared = matrix
        tensor.is_dense = is_dense
        tensor.materialised = materialised
        tensor.materialised_version = _get_version(materialised)
        return tensor

    @property
    def matrix(self) -> SparseMatrix | None:
        """The wrapped matrix, or None if `materialised` may have been modified in place."""
        version = _get_version(self.materialised)
        is_unmodified = version is not None and version == self.materialised_version
        return self.prepared if self.materialised is None or is_unmodified else None

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        if function == DEVICE_GETTER:
            return args[0].prepared.device
        if function in METADATA_FUNCTIONS:
            return super().__torch_function__(function, types, args, kwargs)
        return function(
            *_materialise_argument(args),
            **{name: _materialise_argument(value) for name, value in (kwargs or {}).items()},
        )


def _materialise_argument(value: Any) -> Any:
    """Replace a `LazyTensor` with its ordinary tensor, recursing into lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(_materialise_argument, value))
    if not isinstance(value, LazyTensor):
        return value
    if value.materialised is None:
        require_memory(
            4 * value.prepared.shape.numel() if value.is_dense else 0,
            "converting the features to a dense tensor for the model's forward",
            "matrix products, nn.Linear and F.dropout keep them sparse",
        )
        coo = value.prepared.to_coo()
        value.materialised = coo.to_dense() if value.is_dense else coo
        value.materialised_version = _get_version(value.materialised)
    return value.materialised


def _get_version(tensor: Tensor | None) -> int | None:
    """Return torch's count of in-place modifications of `tensor`, or None if it is unavailable."""
    if tensor is None or not check_version_counter():
        return None
    return 0 if tensor.is_inference() else tensor._version


@self_check
def check_version_counter() -> bool:
    """Check that `Tensor._version` counts an in-place modification through a view."""
    tensor = make_test_tensor(3)
    initial_version = tensor._version
    tensor[1:].mul_(2)
    return tensor._version > initial_version
