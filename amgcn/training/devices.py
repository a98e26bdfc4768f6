"""Device selection, memory estimates, and the isolation of torch's global state during a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import scipy.sparse as sp
import torch

from amgcn.data.dataset import Split
from amgcn.kernels.residency import get_device_memory
from amgcn.methods.base import MiniBatchMethod
from amgcn.methods.problem import Problem
from amgcn.methods.registry import get_method_class
from amgcn.runtime.errors import InputError, format_option
from amgcn.runtime.memory import get_available_memory, require_memory

RECEPTIVE_FIELD_SIZE = 32  # nodes that a mini-batch is assumed to read for each of its targets
MODEL_SIZE_KEYS = ("nhid1", "nhid2", "k", "heads", "hops")
# Bytes for each node and class: the float64 temporaries of the per-epoch and final metrics, those
# of calibration, and the predictions if they stay in memory.
SCORING_BYTES = 36
CALIBRATION_BYTES = 72
PREDICTION_BYTES = 12
MAX_ASSUMED_LABELS = 100_000  # if the split is unknown
LARGE_CLASS_COUNT = 100  # from which an out-of-memory error mentions the classes


def select_device(name: str = "auto", no_cuda: bool = False) -> torch.device:
    """Return the torch device for a device name.

    Parameters
    ----------
    name : str, default="auto"
        "cpu", "cuda", "cuda:N", or "auto" for CUDA if it is available and the CPU otherwise.
    no_cuda : bool, default=False
        Whether "auto" always selects the CPU.

    Raises
    ------
    InputError
        If `name` is invalid or the device does not exist.
    """
    if name == "auto":
        name = "cuda" if not no_cuda and torch.cuda.is_available() else "cpu"
    device_type, separator, index = name.partition(":")
    is_cuda = device_type == "cuda" and (index.isdigit() or not separator)
    if name != "cpu" and not is_cuda:
        raise InputError(
            f"{format_option('device')} must be auto, cpu, cuda or cuda:N, got {name!r}",
            parameter="device",
            value=name,
        )
    if is_cuda and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"{format_option('device', name)} is not available: torch detects "
            f"{torch.cuda.device_count()} CUDA device(s)",
            parameter="device",
            value=name,
        )
    return torch.device(name)


def _estimate_scoring_memory(problem: Problem, split: Split | None, is_batched: bool) -> float:
    """Return the peak bytes on the host of the (n_nodes, n_classes) arrays outside the model.

    Batched predictions (`is_batched`) are written to memory-mapped files, so they do not count.
    """
    if split is None:
        label_count = min(problem.node_count, MAX_ASSUMED_LABELS)
        sizes = [fraction * label_count for fraction in (0.6, 0.2, 0.2)]
    else:
        sizes = [len(split.train), len(split.validation), len(split.test)]
    scoring_bytes = SCORING_BYTES * max(sizes) + 8 * sum(sizes)  # with 2 float32 copies of scores
    prediction_bytes = 0 if is_batched else PREDICTION_BYTES * problem.node_count
    return problem.outputs * (max(scoring_bytes, CALIBRATION_BYTES * sizes[1]) + prediction_bytes)


def _estimate_model_memory(problem: Problem, memory_fraction: float, batch_size: int) -> float:
    """Return the peak bytes on the device of the model, its activations and its graphs."""
    edge_count = 0
    if batch_size:  # only a batch's receptive field has to be on the device
        problem = replace(problem, features=problem.features[: RECEPTIVE_FIELD_SIZE * batch_size])
    else:
        k = min(problem.settings.values.get("k", 0), problem.node_count)
        edge_count = 2 * k * problem.node_count + sum(
            graph.nnz for graph in problem.graphs.values()
        )
    method_class = get_method_class(problem.settings.model, problem.task.name)
    float_count = method_class.estimate_memory(problem)
    byte_count = 4 * memory_fraction * float_count + 24 * edge_count
    if problem.device.type == "cuda":
        # The device holds a copy of the features; if sparse, with column indices and a transpose.
        byte_count += problem.features.size * (16 if sp.issparse(problem.features) else 4)
    return byte_count


def _list_memory_budgets(
    problem: Problem, memory_fraction: float, batch_size: int, split: Split | None
) -> list[tuple[float, int]]:
    """Return (required bytes, available bytes) for the CUDA device, if any, and for the host."""
    device = problem.device
    model_bytes = _estimate_model_memory(problem, memory_fraction, batch_size)
    scoring_bytes = memory_fraction * _estimate_scoring_memory(problem, split, bool(batch_size))
    if device.type != "cuda":
        return [(model_bytes + scoring_bytes, get_available_memory())]
    return [(model_bytes, get_device_memory(device)), (scoring_bytes, get_available_memory())]


def fits_in_memory(
    problem: Problem, memory_fraction: float = 1, split: Split | None = None
) -> bool:
    """Return whether a full-batch job fits; see `require_training_memory` for the parameters."""
    budgets = _list_memory_budgets(problem, memory_fraction, 0, split)
    return all(required <= available for required, available in budgets)


def require_training_memory(
    problem: Problem, memory_fraction: float = 1, batch_size: int = 0, split: Split | None = None
) -> None:
    """Raise InputError if a job cannot fit, before its kNN graph or weights are allocated.

    Parameters
    ----------
    problem : Problem
    memory_fraction : float, default=1
        The job's memory as a fraction of that of training.
    batch_size : int, default=0
        The number of target nodes in a mini-batch, or 0 for full-batch training.
    split : Split, optional
        The nodes that the job scores. By default, 60%, 20% and 20% of the nodes are assumed to be
        training, validation and test nodes.
    """
    settings = problem.settings
    sizes = [
        f"{key} (now {settings.values[key]})" for key in MODEL_SIZE_KEYS if key in settings.values
    ]
    advice = f"lower {' or '.join(sizes)}" if sizes else "use a smaller graph"
    if memory_fraction == 1 and not issubclass(get_method_class(settings.model), MiniBatchMethod):
        advice += ", or use a model that trains in batches, such as amgcn"
    if problem.task.score_count >= LARGE_CLASS_COUNT:
        advice = (
            f"reduce the {problem.task.score_count:,} classes or the labelled nodes, or {advice}"
        )
    for required, available in _list_memory_budgets(problem, memory_fraction, batch_size, split):
        require_memory(required, settings.name, advice, available)


@contextmanager
def isolate_torch_state(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Run a block reproducibly on `device` with `seed`, then restore the caller's torch state.

    Inside the block, gradients are enabled, and new tensors default to float32 on the CPU.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.manual_seed(seed)
            if not torch.are_deterministic_algorithms_enabled():  # for index_add and scatter_add
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                stack.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
        yield
