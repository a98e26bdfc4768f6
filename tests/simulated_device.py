"""A second device that computes on the CPU, so that device mismatches raise without a GPU.

As on CUDA, an operator raises if its tensors are on both devices, and so does `numpy()`. It does
not test CUDA's speed, numerics or kernels, nor the branches on `device.type == "cuda"`.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
_setup_privateuseone_for_python_backend(NAME)
DEVICE = torch.device(NAME, 0)
aten = torch.ops.aten
INDEXING_OPERATORS = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
# On a GPU, these wait for the device to learn a value, or the shape of their output.
BLOCKING_OPERATORS = aten._local_scalar_dense, aten.equal, aten.nonzero, aten.bincount
# Running totals by operator name: all that ran on the device, and those that waited for it.
OPERATOR_COUNTS = Counter()
DOWNLOADS = Counter()


class SimulatedTensor(torch.Tensor):
    """Reports `DEVICE`, and keeps its values in the CPU tensor `backing`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, backing):
        options = {"dtype": backing.dtype, "layout": backing.layout, "device": DEVICE}
        if backing.layout == torch.strided:
            options.update(strides=backing.stride(), storage_offset=backing.storage_offset())
        return torch.Tensor._make_wrapper_subclass(cls, backing.shape, **options)

    def __init__(self, backing):
        self.backing = backing

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})

    # These two methods make `Module.to` swap the parameters instead of assigning their `data`.
    def __tensor_flatten__(self):
        return ["backing"], None

    @staticmethod
    def __tensor_unflatten__(inner_tensors, metadata, outer_size, outer_stride):
        return SimulatedTensor(inner_tensors["backing"])

    # torch implements the methods below without the dispatcher.
    def __repr__(self):
        return f"SimulatedTensor({self.backing!r})"

    def __deepcopy__(self, memo):
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))

    def numpy(self):
        raise TypeError(f"can't convert a {NAME} tensor to numpy; call cpu() first")

    def tolist(self):
        DOWNLOADS["tolist"] += 1
        return self.backing.tolist()

    def new_tensor(self, values):
        return torch.tensor(values, dtype=self.dtype).to(DEVICE)


def require_one_device(operator, args, kwargs):
    """Raise `RuntimeError` if the tensors in `args` and `kwargs` are on different devices.

    As on CUDA, CPU scalars, CPU indices into a device tensor and `copy_` are exempt.
    """
    if operator.overloadpacket is aten.copy_:
        return
    if operator.overloadpacket in INDEXING_OPERATORS and isinstance(args[0], SimulatedTensor):
        args = args[0], *args[2:]
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    devices = {
        tensor.device.type
        for tensor in tensors
        if tensor.dim() or isinstance(tensor, SimulatedTensor)
    }
    if len(devices) > 1:
        raise RuntimeError(f"{operator} expected tensors on one device, but got {sorted(devices)}")


def dispatch_operator(operator, args, kwargs):
    """Run `operator` on the backing CPU tensors, and wrap the outputs that belong on `DEVICE`."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    has_simulated_input = any(isinstance(leaf, SimulatedTensor) for leaf in leaves)
    if operator.overloadpacket is aten.copy_:
        has_simulated_output = isinstance(args[0], SimulatedTensor)
    elif kwargs.get("device") is not None:
        has_simulated_output = kwargs["device"].type == NAME
    else:
        has_simulated_output = has_simulated_input
    if not (has_simulated_input or has_simulated_output):
        return operator(*args, **kwargs)
    require_one_device(operator, args, kwargs)
    name = operator.overloadpacket.__name__
    OPERATOR_COUNTS[name] += 1
    if not has_simulated_output or operator.overloadpacket in BLOCKING_OPERATORS:
        DOWNLOADS[name] += 1
    leaves = [leaf.backing if isinstance(leaf, SimulatedTensor) else leaf for leaf in leaves]
    cpu_args, cpu_kwargs = pytree.tree_unflatten(leaves, structure)
    if "device" in cpu_kwargs:
        cpu_kwargs["device"] = torch.device("cpu")
    output = operator(*cpu_args, **cpu_kwargs)
    if not has_simulated_output:
        return output
    output = pytree.tree_map_only(torch.Tensor, SimulatedTensor, output)
    return return_and_correct_aliasing(operator, args, kwargs, output)


class FactoryMode(TorchDispatchMode):
    """Intercepts operators without a simulated input, such as `torch.zeros(device=DEVICE)`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})


def construct_then_move(constructor, values, *args, device=None, requires_grad=False, **kwargs):
    tensor = constructor(values, *args, **kwargs).to(device)
    return tensor.requires_grad_() if requires_grad else tensor


@contextmanager
def simulate_device():
    """Within this context, tensors can be created on `DEVICE`."""
    constructors = {
        name: partial(construct_then_move, getattr(torch, name)) for name in ("tensor", "as_tensor")
    }
    with (
        mock.patch.multiple(torch, **constructors),
        torch.autograd.set_multithreading_enabled(False),
        FactoryMode(),
    ):
        yield DEVICE
