"""Full-batch and mini-batch trainers, which run an epoch's steps and compute exact outputs."""

import logging
import math
from collections.abc import Iterator
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.data.dataset import Split
from amgcn.kernels.adam import Adam
from amgcn.kernels.residency import build_tensor_in_blocks
from amgcn.kernels.sampling import FanoutLimit
from amgcn.methods.base import Method, MiniBatchMethod, Output, Rows, Target
from amgcn.methods.problem import Problem
from amgcn.methods.registry import get_method_class
from amgcn.runtime import distributed
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError, format_option
from amgcn.runtime.progress import track_progress
from amgcn.runtime.scratch import release_pages
from amgcn.training.devices import fits_in_memory, require_training_memory

logger = logging.getLogger(__name__)

AUTO_BATCH_SIZE = 1024
PREDICTION_BLOCK_SIZE = 1024
# From this many reads of each node by the blocks, computing all nodes once in advance is faster.
MIN_READS_PER_NODE = 3
# With fewer steps in an epoch, an epoch without improvement is too weak a sign of a plateau.
MIN_STEPS_FOR_LR_DECAY = 16


def build_trainer(
    problem: Problem, memory_fraction: float = 1, split: Split | None = None
) -> FullBatchTrainer:
    """Instantiate the method of `problem`, with the trainer that its `batch_size` selects.

    Parameters
    ----------
    problem : Problem
        The data and settings.
    memory_fraction : float, default=1
        Fraction of training's memory that the job requires. It is below 1 for prediction.
    split : Split, optional
        The nodes that will be scored, which makes the memory estimate more exact.

    Returns
    -------
    trainer : FullBatchTrainer or MiniBatchTrainer
    """
    settings = problem.settings
    method_class = get_method_class(settings.model, problem.task.name)
    is_distributed = distributed.get_world_size() > 1
    is_training = memory_fraction == 1
    batch_size = settings.batch_size if issubclass(method_class, MiniBatchMethod) else 0
    is_automatic = batch_size == "auto"
    if is_automatic and issubclass(method_class, MiniBatchMethod):
        is_large = problem.node_count >= method_class.get_batching_threshold(problem)
        needs_batches = (
            is_large or is_distributed or not fits_in_memory(problem, memory_fraction, split)
        )
        batch_size = AUTO_BATCH_SIZE if needs_batches else 0
    if is_distributed and is_training and not (batch_size or method_class.shares_fit_among_ranks):
        raise InputError(
            "torchrun requires auto, or a model that trains in batches and batch_size > 0, "
            f"but {settings.name} would train with batch_size=0",
            parameter="batch_size",
            value=0,
        )
    require_training_memory(problem, memory_fraction, batch_size, split)
    method = method_class(problem).to(problem.device)
    if batch_size and isinstance(method, MiniBatchMethod) and method.hop_count is not None:
        if is_automatic and is_training:
            logger.info(
                f"training in batches of {batch_size:,} nodes; "
                f"{format_option('batch_size', 0, is_setting=True)} selects full-batch training"
            )
        return MiniBatchTrainer(method, batch_size)
    if batch_size and (is_distributed or not is_automatic):
        raise InputError(
            f"{settings.name} needs the whole graph for each node's output, "
            f"so batch_size must be 0, got {batch_size}",
            parameter="batch_size",
            value=batch_size,
        )
    require_training_memory(problem, memory_fraction, split=split)
    return FullBatchTrainer(method)


class FullBatchTrainer:
    """Trains `method` with one step on the whole graph in each epoch.

    The result of `method.shared()` is cached for an evaluation and the step that follows it.
    """

    def __init__(self, method: Method) -> None:
        self.method = method
        self._shared_cache: list[Any] = []  # at most one item, which may be None

    def get_patience(self, train_count: int) -> int:
        """Return early stopping's patience in epochs, for `train_count` training nodes."""
        return self.method.settings.patience

    def get_lr_decay(self, train_count: int, stall_count: int) -> float:
        """Return the factor on the learning rate after `stall_count` epochs without improvement."""
        return 1

    def train_epoch(self, epoch: int, optimiser: Adam, target: Target) -> tuple[Tensor, Tensor]:
        """Perform the steps of `epoch` on the training nodes in `target`.

        Returns
        -------
        loss : Tensor of shape ()
            Training loss.
        output : Tensor of shape (n_train, n_outputs)
            Log-probabilities of the training nodes in the training pass.
        """
        method = self.method.train()
        # No variable refers to the shared tensors, so the backward pass frees them progressively.
        loss, output = method.loss(
            self._shared_cache.pop() if self._shared_cache else method.shared(), target
        )
        loss.backward()
        optimiser.step()
        self._shared_cache.append(method.shared())
        return loss, output

    @torch.no_grad()
    def predict_rows(self, rows: Rows) -> Output:
        """Return the output for `rows` in evaluation mode, without neighbour sampling."""
        method = self.method.eval()
        return method(self._shared_cache[0] if self._shared_cache else method.shared(), rows)

    def predict_all(self) -> list[NDArray | None]:
        """Return the log-probabilities, embedding and attention (or None) of all nodes."""
        return to_arrays(self.predict_rows(Rows()))

    def clear_cache(self) -> None:
        """Discard the cached `method.shared()`, which is stale once the weights are replaced."""
        self._shared_cache.clear()


class MiniBatchTrainer(FullBatchTrainer):
    """Trains `method` on the sampled neighbourhoods of `batch_size` training nodes at a time.

    Under torchrun, each rank computes a shard of every batch, and all ranks take the same steps.
    """

    method: MiniBatchMethod

    def __init__(self, method: MiniBatchMethod, batch_size: int) -> None:
        super().__init__(method)
        self.batch_size = batch_size
        self.seed = torch.initial_seed()
        self._batch_loss: nn.Module | None = None
        # Fill the method's caches now, and not inside a step.
        method.sample_inputs(np.arange(1), FanoutLimit())

    @override
    def get_patience(self, train_count: int) -> int:
        # An epoch with many steps makes more progress, so the patience shrinks with their number.
        patience = self.method.settings.patience
        step_count = math.ceil(train_count / self.batch_size)
        return min(patience, max(3, round(patience / step_count**0.5)))

    @override
    def get_lr_decay(self, train_count: int, stall_count: int) -> float:
        # Gradient noise limits the convergence of many steps, unless the learning rate falls.
        is_due = stall_count % math.ceil(self.get_patience(train_count) / 4) == 0
        return 0.4 if is_due and train_count >= MIN_STEPS_FOR_LR_DECAY * self.batch_size else 1

    @override
    def train_epoch(self, epoch: int, optimiser: Adam, target: Target) -> tuple[Tensor, Tensor]:
        method = self.method.train()
        if self._batch_loss is None:
            self._batch_loss = _BatchLoss(method)
            if distributed.get_world_size() > 1:  # AM-GCN's parameter `a` never has a gradient
                self._batch_loss = nn.parallel.DistributedDataParallel(
                    self._batch_loss, find_unused_parameters=True
                )
        # Each epoch is seeded anew, so a checkpoint needs no sampler state.
        rng = np.random.default_rng([self.seed, epoch])
        torch.manual_seed(int(rng.integers(2**62)) + distributed.get_rank())
        batches = list(self._sample_batches(target, rng))
        losses = []
        outputs = []
        for positions, nodes in track_progress(f"epoch {epoch}", batches):
            fanout = FanoutLimit(method.settings.neighbours, int(rng.integers(2**62)))
            loss, output = self._batch_loss(nodes, fanout, target.select_batch(positions))
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
            outputs.append(output.detach())
        distributed.broadcast_tensors(method.buffers())
        inverse_order = np.argsort(np.concatenate([positions for positions, _ in batches]))
        return torch.stack(losses).mean(), torch.cat(outputs)[torch.from_numpy(inverse_order)]

    def _sample_batches(
        self, target: Target, rng: np.random.Generator
    ) -> Iterator[tuple[Index, Index]]:
        """Yield each batch's positions in `target`, and its nodes.

        The nodes are the training nodes, followed by other nodes if the method has constraints.
        """
        train_nodes = target.rows.index
        assert train_nodes is not None
        other_nodes = np.delete(np.arange(self.method.problem.node_count), train_nodes)
        batch_count = math.ceil(len(train_nodes) / self.batch_size)
        for positions in np.array_split(rng.permutation(len(train_nodes)), batch_count):
            if len(positions) < distributed.get_world_size():
                raise InputError(
                    f"each rank requires a node of every batch, but batch_size={self.batch_size} "
                    f"gives {len(positions)} node(s) for {distributed.get_world_size()} ranks",
                    parameter="batch_size",
                    value=self.batch_size,
                )
            nodes = train_nodes[positions]
            if self.method.uses_unlabelled_nodes and (
                target.raw_weights is None or target.raw_weights[positions].any()
            ):
                extra_count = min(self.batch_size - len(nodes) + len(nodes) // 4, len(other_nodes))
                nodes = np.append(nodes, rng.choice(other_nodes, extra_count, replace=False))
            yield positions, nodes

    @override
    def predict_rows(self, rows: Rows) -> Output:
        return self._compute_outputs(rows.index, "scoring", self.method.problem.device)

    @override
    def predict_all(self) -> list[NDArray | None]:
        release_pages()
        output = self._compute_outputs(None, "predicting", torch.device("cpu"), with_embedding=True)
        return to_arrays(output)

    @torch.no_grad()
    def _compute_outputs(
        self, nodes: Index | None, stage: str, device: torch.device, with_embedding: bool = False
    ) -> Output:
        """Compute the output of `nodes` (None is all) in blocks, and collect it on `device`."""
        method = self.method.eval()
        problem = method.problem
        row_count = problem.node_count if nodes is None else len(nodes)
        shard_size = math.ceil(row_count / distributed.get_world_size())
        # Blocks whose neighbourhoods overlap widely cost more than one pass over all nodes.
        block_size = min(PREDICTION_BLOCK_SIZE, shard_size)
        visit_count = method.estimate_receptive_field(block_size) * (row_count / block_size)
        if visit_count > 2 * problem.node_count and distributed.all_agree(
            fits_in_memory(problem, 0.4)
        ):
            return FullBatchTrainer(method).predict_rows(Rows(nodes, problem.device))

        entry_count = max((matrix.nnz for matrix in method.matrices), default=0)
        reads_per_node = entry_count * row_count / problem.node_count**2
        has_overlap = row_count > 2 * PREDICTION_BLOCK_SIZE and reads_per_node >= MIN_READS_PER_NODE
        predict_nodes = method.build_predictor(all_nodes=nodes is None or has_overlap)

        def predict_block(block: slice) -> list[Tensor]:
            scores, embedding, attention = predict_nodes(
                np.arange(block.start, block.stop) if nodes is None else nodes[block]
            )
            fields = [scores, embedding if with_embedding else embedding[:, :0]]
            return fields if attention is None else [*fields, attention]

        widths = [field.shape[1] for field in predict_block(slice(0, 1))]
        concatenated = build_tensor_in_blocks(
            stage,
            (row_count, sum(widths)),
            block_size,
            lambda block: torch.cat(predict_block(block), dim=1),
            device,
        )
        return Output(*concatenated.split(widths, dim=1))


class _BatchLoss(nn.Module):
    """Exposes a method's batch loss as `forward`, which `DistributedDataParallel` requires."""

    def __init__(self, method: MiniBatchMethod) -> None:
        super().__init__()
        self.method = method

    @override
    def forward(self, nodes: Index, fanout: FanoutLimit, target: Target) -> tuple[Tensor, Tensor]:
        return self.method.compute_batch_loss(nodes, fanout, target)


def to_arrays(output: Output) -> list[NDArray | None]:
    """Return the parts of `output` as arrays on the CPU."""
    return [None if tensor is None else tensor.cpu().numpy() for tensor in output]
