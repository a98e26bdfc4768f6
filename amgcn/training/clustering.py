"""Training of a clustering method. Nothing in this module receives a label."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.kernels.adam import Adam
from amgcn.methods.base import ALL_ROWS, MiniBatchMethod, ProgressCallback, Rows, Target
from amgcn.methods.clustering.base import ClusteringMethod, sample_nodes
from amgcn.optimization.divergence import build_divergence_error
from amgcn.optimization.loop import TrainingLoop
from amgcn.runtime.arrays import Index
from amgcn.runtime.scratch import release_pages
from amgcn.training.loop import EpochRecord
from amgcn.training.trainers import PREDICTION_BLOCK_SIZE, FullBatchTrainer, MiniBatchTrainer

# Imported at run time, it would put models.py into the code digest of every model's records.
if TYPE_CHECKING:
    from amgcn.methods.clustering.amgcn import AmGcnClustering

# Every node has a target, so a pass over a large graph would take thousands of steps.
BATCHES_PER_EPOCH = 2


def train_clustering(
    trainer: FullBatchTrainer, seed: int, progress: ProgressCallback = lambda event: None
) -> list[EpochRecord]:
    """Fit `trainer.method`, a `ClusteringMethod`.

    Parameters
    ----------
    trainer : FullBatchTrainer
    seed : int
        The seed of all that torch does not draw.
    progress : callable, optional
        Receives each epoch's record, or each stage of a method without epochs.

    Returns
    -------
    history : list of dict
        The loss of each epoch, of which the last is kept. A method without epochs has one record.
    """
    method = trainer.method
    assert isinstance(method, ClusteringMethod)
    rng = np.random.default_rng(seed)
    if not isinstance(method, MiniBatchMethod):
        method.fit_clusters(rng, progress)
        return [{"epoch": 0}]
    method = cast("AmGcnClustering", method)
    history = _train_embedding(trainer, method, rng, progress)
    nodes = sample_nodes(method.problem.node_count, method.cluster_count, rng)
    embedding = _embed_nodes(trainer, nodes)
    if not np.isfinite(embedding).all():
        raise build_divergence_error(method.settings, len(history) - 1, True)
    method.fit_head(embedding, rng)
    return history


def _train_embedding(
    trainer: FullBatchTrainer,
    method: AmGcnClustering,
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> list[EpochRecord]:
    """Minimise the objective of `method` for all its epochs, and return their records."""
    problem = method.problem
    settings = method.settings
    context = torch.as_tensor(method.compute_context(), device=problem.device)
    all_nodes = Target(ALL_ROWS, context, problem.task, np.arange(problem.node_count))
    method.start(all_nodes)
    release_pages()  # A batch reads only P X, and no longer the features.
    optimiser = Adam(method.parameters(), settings.lr, settings.weight_decay)
    history: list[EpochRecord] = []

    def train_epoch(epoch: int) -> Tensor:
        target = all_nodes
        if isinstance(trainer, MiniBatchTrainer):
            size = min(problem.node_count, BATCHES_PER_EPOCH * trainer.batch_size)
            nodes = rng.choice(problem.node_count, size, replace=False)
            target = all_nodes.select_batch(nodes)._replace(rows=Rows(nodes, problem.device))
        return trainer.train_epoch(epoch, optimiser, target)[0]

    def record_epoch(epoch: int, loss: Tensor) -> float:
        history.append({"epoch": epoch, "loss": loss.item()})
        if not math.isfinite(history[-1]["loss"]):
            raise build_divergence_error(method.settings, epoch, False)
        progress(history[-1])
        return epoch  # No validation score exists, so each epoch counts as the best.

    loop = TrainingLoop(method, optimiser, settings.epochs, settings.lr, restore_best=False)
    loop.run_epochs(train_epoch, record_epoch)
    trainer.clear_cache()
    return history


@torch.no_grad()
def _embed_nodes(trainer: FullBatchTrainer, nodes: Index) -> NDArray:
    """Return the embedding of `nodes`, of shape (len(nodes), width)."""
    if not isinstance(trainer, MiniBatchTrainer):
        rows = Rows(nodes, trainer.method.problem.device)
        return trainer.predict_rows(rows).embedding.cpu().numpy()
    predict_nodes = trainer.method.eval().build_predictor(all_nodes=False)
    blocks = np.array_split(nodes, math.ceil(len(nodes) / PREDICTION_BLOCK_SIZE))
    return torch.cat([predict_nodes(block).embedding for block in blocks]).cpu().numpy()
