"""The interface between a model and the training loop: `Method`, its inputs and its output."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.kernels.residency import gather_rows, upload_if_fits
from amgcn.kernels.sampling import FanoutLimit, sample_neighbourhood
from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.problem import Problem
from amgcn.runtime import distributed
from amgcn.runtime.arrays import Index
from amgcn.settings.keys import (
    BATCH_KEYS,
    HIDDEN_LAYER_KEYS,
    OPTIMISER_KEYS,
    PROTOCOL_KEYS,
    SEED_KEYS,
    Settings,
)
from amgcn.settings.kinds import Key
from amgcn.tasks import Task

# Maps a key to a (low, high) range, which is sampled on a log scale, or to a list of choices.
type SearchSpace = dict[str, tuple[float, float] | list[Any]]
# Receives each epoch's scores or, from a `SelfFitting`, {"stage": name, "done": i, "of": n}.
type ProgressCallback = Callable[[dict[str, Any]], object]


class Rows:
    """A selection of the nodes for which to compute outputs.

    Parameters
    ----------
    index : ndarray of shape (n_rows,), optional
        Node indices. By default, all nodes are selected.
    device : torch.device, optional
        Device of the tensors to select from.
    """

    def __init__(self, index: Index | None = None, device: torch.device | None = None) -> None:
        self.index = index
        self._index_tensor = None if index is None else torch.as_tensor(index, device=device)
        self._slice_cache: dict[SparseMatrix, SparseMatrix] = {}

    @classmethod
    def select_first(cls, nodes: Index, problem: Problem) -> Self:
        """Select the first len(nodes) rows, which `nodes` occupy in their sampled subgraph."""
        return cls(np.arange(len(nodes)), problem.device)

    def take(self, tensor: Tensor) -> Tensor:
        """Return the selected rows of `tensor`, which has one row per node."""
        return tensor if self._index_tensor is None else tensor.index_select(0, self._index_tensor)

    def slice_matrix(self, graph: SparseMatrix) -> SparseMatrix:
        """Return the selected rows of the sparse matrix `graph`. The result is cached."""
        if self.index is None:
            return graph
        if graph not in self._slice_cache:
            self._slice_cache[graph] = graph.select_rows(self.index)
        return self._slice_cache[graph]


ALL_ROWS = Rows()


class Target(NamedTuple):
    """A set of nodes with their labels. A method never receives test labels.

    Attributes
    ----------
    rows : Rows
        The nodes.
    labels : Tensor of shape (n_rows, ...)
        Labels in the encoding of the task's loss.
    task : Task
    raw_labels : ndarray of shape (n_rows, ...)
        Labels in the encoding of the task's metrics.
    weights : Tensor of shape (n_rows,), optional
        Weight of each node in the loss.
    raw_weights : ndarray of shape (n_rows,), optional
        The same on the host.
    """

    rows: Rows
    labels: Tensor
    task: Task
    raw_labels: NDArray
    weights: Tensor | None = None
    raw_weights: NDArray | None = None

    @classmethod
    def from_nodes(
        cls, problem: Problem, nodes: Index, labels: NDArray, weights: NDArray | None = None
    ) -> Self:
        """Build the target of `nodes`, from `labels` and `weights` that have one row per node."""
        device = problem.device
        raw_weights = None if weights is None else weights[nodes].astype(np.float32)
        return cls(
            rows=Rows(nodes, device),
            labels=torch.as_tensor(problem.task.to_targets(labels[nodes]), device=device),
            task=problem.task,
            raw_labels=labels[nodes],
            weights=None if raw_weights is None else torch.as_tensor(raw_weights, device=device),
            raw_weights=raw_weights,
        )

    def select_batch(self, positions: Index) -> Self:
        """Return the entries at `positions` within this target, as the first rows of a batch."""
        return self._replace(
            rows=Rows(np.arange(len(positions)), self.labels.device),
            labels=self.labels[positions],
            raw_labels=self.raw_labels[positions],
            weights=None if self.weights is None else self.weights[positions],
            raw_weights=None if self.raw_weights is None else self.raw_weights[positions],
        )

    def loss(self, output: Tensor) -> Tensor:
        """Return the task's loss for `output`, log-probabilities of shape (n_rows, n_outputs)."""
        return self.task.compute_loss(self.task.apply_head(output), self.labels, self.weights)

    def score(self, name: str, output: Tensor) -> float:
        """Return the metric `name` for `output` as in `loss`, or 0 if it is undefined."""
        estimates = self.task.compute_estimates(self.task.apply_head(output).detach().cpu().numpy())
        return self.task.compute_metric(name, self.raw_labels, estimates) or 0.0


class Output(NamedTuple):
    """The result of `Method.forward` for the selected nodes.

    Attributes
    ----------
    log_probabilities : Tensor of shape (n_rows, problem.outputs)
    embedding : Tensor of shape (n_rows, width)
    attention : Tensor of shape (n_rows, n_channels), optional
    """

    log_probabilities: Tensor
    embedding: Tensor
    attention: Tensor | None = None


class Method(nn.Module):
    """Base class of all models: a module that is bound to the data of one `Problem`.

    A subclass implements `forward`. Its state dict holds the weights, and never the graph.

    Parameters
    ----------
    problem : Problem
        Features, graphs, task and settings. It is stored as `self.problem`, and its settings as
        `self.settings`.
    """

    #: Name in result tables. By default, the model's registered name.
    title: ClassVar[str] = ""
    #: The ini keys that the model reads, in addition to those that all models share.
    options: ClassVar[dict[str, Key]] = HIDDEN_LAYER_KEYS
    #: Search space of `tune`: a (low, high) range on a log scale, or a list of choices, per key.
    space: ClassVar[SearchSpace] = {"lr": (2e-3, 3e-2), "weight_decay": (1e-5, 1e-2)}
    #: Whether `reproduce table2` runs the model by default.
    in_table2: ClassVar[bool] = False
    #: Whether the model can predict only on its training graph.
    transductive: ClassVar[bool] = False
    #: Whether the model is a `ClusteringMethod`, which solves no other task.
    is_clustering: ClassVar[bool] = False
    #: Whether the model's `fit` divides its work among the ranks that torchrun starts.
    shares_fit_among_ranks: ClassVar[bool] = False
    #: Names of the columns of `Output.attention`.
    channels: tuple[str, ...] = ()

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        self.settings = problem.settings

    @classmethod
    def select_implementation(cls) -> type[Method]:
        """Return the class to instantiate for this model: this one, unless it has a fallback."""
        return cls

    @classmethod
    def get_keys(cls) -> dict[str, Key]:
        """Return every ini key that the model reads, by name."""
        return OPTIMISER_KEYS | PROTOCOL_KEYS | cls.options | SEED_KEYS

    @classmethod
    def list_modules(cls) -> list[str]:
        """Return the names of the Python modules that define the model, for its code digest."""
        return [base.__module__ for base in cls.__mro__]

    @classmethod
    def estimate_memory(cls, problem: Problem) -> float:
        """Estimate the peak number of floats in training on `problem`, excluding the data."""
        values = problem.settings.values
        width = values.get("nhid1", 0) * (values.get("hops", 0) + 1)
        floats_per_column = 6 * problem.node_count + 5 * problem.features.shape[1]
        return width * floats_per_column + 4 * problem.node_count * problem.outputs

    @classmethod
    def reads_identity(cls, settings: Settings, weights: dict[str, Any]) -> bool:
        """Return whether predictions with the state dict `weights` read `Problem.training_rows`."""
        return cls.transductive

    @classmethod
    def reads_labels(cls, weights: dict[str, Any]) -> bool:
        """Return whether predictions with the state dict `weights` read `Problem.known_labels`."""
        return False

    def add_validation_labels(self, validation: Target, is_in_split: NDArray) -> None:
        """After training, offer `validation` as inputs for the nodes outside `is_in_split`."""

    def release_inputs(self) -> None:
        """Free what was derived from the data. Afterwards, only the state and summary are read."""
        self.problem.cache.clear()

    def start(self, target: Target) -> None:
        """Prepare for training on the nodes of `target`. Called once, before the first epoch."""

    def restore(self, weights: dict[str, Tensor]) -> None:
        """Load the state dict `weights`, which may have been trained on another graph."""
        self.load_state_dict(weights)

    def shared(self) -> Any:
        """Compute the dropout-free values that an evaluation and the next training step share."""

    def forward(self, shared: Any, rows: Rows) -> Output:
        """Compute the output for the selected nodes.

        Parameters
        ----------
        shared : object
            The result of `self.shared()`, which is None unless a subclass overrides it.
        rows : Rows
            The selected nodes. `rows.take(tensor)` extracts their rows.

        Returns
        -------
        Output
        """
        raise NotImplementedError

    def loss(self, shared: Any, target: Target) -> tuple[Tensor, Tensor]:
        """Compute the training loss.

        Parameters
        ----------
        shared : object
            The result of `self.shared()`.
        target : Target
            The training nodes and their labels.

        Returns
        -------
        loss : Tensor of shape ()
        log_probabilities : Tensor of shape (n_rows, problem.outputs)
            The output for the training nodes.
        """
        log_probabilities = self(shared, target.rows).log_probabilities
        return target.loss(log_probabilities), log_probabilities

    def summary(self) -> dict[str, Any]:
        """Return JSON-serialisable values to add to the run's record."""
        return {}


class MiniBatchMethod(Method):
    """A method that also supports mini-batch training.

    It must not build full-graph tensors until `shared` is called.
    """

    #: Whether the loss also reads unlabelled nodes, which batches must then include.
    uses_unlabelled_nodes = False
    #: The SciPy propagation matrices from which neighbourhoods are sampled.
    matrices: list[Any]

    @classmethod
    def get_keys(cls) -> dict[str, Key]:
        """Return the keys of `Method` and those of batching."""
        return super().get_keys() | BATCH_KEYS

    @classmethod
    def get_batching_threshold(cls, problem: Problem) -> float:
        """Return the number of nodes from which mini-batch training is faster on `problem`."""
        return 200_000

    @property
    def hop_count(self) -> int | None:
        """Radius of a node's receptive field, or None if it is unbounded."""
        raise NotImplementedError

    @cached_property
    def _resident_features(self) -> Operand:
        return upload_if_fits(self.problem.features, self.problem.device)

    @classmethod
    def get_default_fanout(cls, node_count: int, mean_degree: float) -> int | None:
        """Return a lower default of `neighbours` that suffices on such a graph, if there is one."""
        return None

    def estimate_receptive_field(self, batch_size: int) -> float:
        """Estimate the number of nodes on which the exact output of `batch_size` nodes depends."""
        node_count = self.problem.node_count
        mean_degree = sum(matrix.nnz for matrix in self.matrices) / node_count
        return min(node_count, batch_size * mean_degree ** (self.hop_count or 0))

    def sample_inputs(self, nodes: Index, fanout: FanoutLimit, per_rank: bool = False) -> Any:
        """Compute the equivalent of `shared` on a sampled neighbourhood.

        Parameters
        ----------
        nodes : ndarray of shape (batch_size,)
            The batch. These nodes are the first rows of the result.
        fanout : FanoutLimit
            Limit on the number of sampled neighbours per node.
        per_rank : bool, default=False
            Whether to return only the neighbourhood of this rank's shard of `nodes`.

        Returns
        -------
        object
            The `shared` argument of `forward`: by default, the features and then each graph.
        """
        hop_count = self.hop_count or 0
        sampled_nodes, graphs = sample_neighbourhood(
            self.matrices, nodes, hop_count, fanout.split_among(len(self.matrices))
        )
        if per_rank and distributed.get_world_size() > 1:
            # A node's fanout depends on its distance from the entire batch, which is therefore
            # sampled before it is sharded.
            shard = distributed.get_rank_shard(np.arange(len(nodes)))
            subset, graphs = sample_neighbourhood(graphs, shard, hop_count, FanoutLimit())
            sampled_nodes = sampled_nodes[subset]
        features = gather_rows(self._resident_features, sampled_nodes, self.problem.device)
        return features, *map(self.problem.prepared, graphs)

    def build_predictor(self, all_nodes: bool) -> Callable[[Index], Output]:
        """Return a function from node indices to their exact output.

        `all_nodes` states whether its calls will read nearly all nodes, so that precomputing pays.
        """
        return lambda nodes: self(
            self.sample_inputs(nodes, FanoutLimit()), Rows.select_first(nodes, self.problem)
        )

    def compute_batch_loss(
        self, nodes: Index, fanout: FanoutLimit, target: Target
    ) -> tuple[Tensor, Tensor]:
        """Compute `loss` on the batch `nodes`, which starts with the nodes of `target`."""
        rows = Rows.select_first(distributed.get_rank_shard(nodes), self.problem)
        output = self(self.sample_inputs(nodes, fanout, per_rank=True), rows).log_probabilities
        (output,) = distributed.all_gather_rows([output], len(nodes))
        return target.loss(output), output


class SelfFitting(Method):
    """A method that implements `fit` instead of being trained by gradient descent on `loss`."""

    space: ClassVar[SearchSpace] = {}

    @classmethod
    def get_keys(cls) -> dict[str, Key]:
        """Return the keys of `Method` without those of the optimiser."""
        return PROTOCOL_KEYS | cls.options | SEED_KEYS

    def fit(self, target: Target, validation: Target | None, progress: ProgressCallback) -> None:
        """Fit the model.

        Parameters
        ----------
        target : Target
            The training nodes.
        validation : Target or None
            The validation nodes. Their labels may serve for model selection, never as an input.
        progress : callable
            Receives {"stage": name, "done": i, "of": n} as fitting proceeds.
        """
        raise NotImplementedError


def make_glorot_parameter(*shape: int) -> nn.Parameter:
    """Return a Glorot-uniform weight of `shape`, whose last two axes are input and output.

    `nn.init.xavier_uniform_` would count the leading axes of a stack of weights in the fan.
    """
    bound = (6 / (shape[-2] + shape[-1])) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
