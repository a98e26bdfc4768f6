"""AM-GCN as a `Method`: its keys, its objective, and the implementation that calls `forward`.

staged.py holds a faster implementation, which replaces `PlainAmGcn` for the unedited model.
"""

import logging
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, override

import scipy.sparse as sp
import torch
from torch import Tensor

from amgcn.kernels.sampling import FanoutLimit
from amgcn.kernels.shortcuts import FastKernelMode, wrap_constant
from amgcn.kernels.sparse import Operand
from amgcn.methods.base import MiniBatchMethod, Output, Rows, Target
from amgcn.methods.channels import CHANNELS_KEY, list_disabled_channels
from amgcn.methods.keywords import build_arguments, build_keys, get_keyword_defaults
from amgcn.methods.outputs import gather_batch_outputs, get_named_node_outputs
from amgcn.methods.problem import Problem
from amgcn.methods.user_code import list_edited_files
from amgcn.models import SFGCN
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError
from amgcn.settings.keys import HIDDEN_LAYER_KEYS, KNN_KEYS, NORMALIZATION_KEYS, Settings
from amgcn.settings.kinds import Choice, Key, Number, Whole

logger = logging.getLogger(__name__)

# The authors' disparity grows as n_nodes², so beta = auto is AUTO_BETA / n_nodes². On Citeseer,
# that is their 5e-10.
AUTO_BETA = 0.0055
MIN_BATCHED_NODE_COUNT = 50_000  # for batch_size = auto
MAX_HOP_COUNT = 9  # With a receptive field of this radius, each neighbourhood is the entire graph.


def resolve_beta(settings: Settings, node_count: int) -> float:
    """Return `settings.beta`, with "auto" resolved for a graph of `node_count` nodes."""
    if settings.beta != "auto":
        return settings.beta
    return AUTO_BETA if settings.loss_scaling == "paper" else AUTO_BETA / node_count**2


class AmGcn(MiniBatchMethod):
    """Base class of the two implementations of AM-GCN.

    It constructs `self.model` and scales its objective. A subclass computes the outputs.
    """

    title = "AM-GCN"
    in_table2 = True
    uses_unlabelled_nodes = True
    #: `SFGCN`, or a user's class with the same constructor and outputs.
    model_class: ClassVar[Any] = SFGCN
    options = {
        **HIDDEN_LAYER_KEYS,
        "nhid2": Whole(64, "width of the second layer"),
        "theta": Number(0.001, "weight of the consistency constraint"),
        "beta": Number(
            "auto", "weight of the disparity constraint; `auto` is 0.0055/n², as on Citeseer"
        ),
        "loss_scaling": Choice(
            "released",
            "scale the loss terms as the authors' code or as the paper does; `paper` needs "
            "different values of `beta` and `theta`",
            ("paper",),
        ),
        "channels": CHANNELS_KEY,
        **KNN_KEYS,
        **NORMALIZATION_KEYS,
    }
    space = {
        "lr": (2e-4, 2e-2),
        "weight_decay": (1e-5, 1e-2),
        "dropout": [0.2, 0.5, 0.7],
        "nhid1": [128, 256, 512],
        "nhid2": [32, 64, 128],
        "theta": (1e-4, 1.0),
        "k": [3, 5, 7, 10, 15],
    }

    @classmethod
    def get_keys(cls) -> dict[str, Key]:
        """Return the declared keys, then one for each other keyword of the model's constructor."""
        keys = super().get_keys()
        # A constructor's own `channels` or `clusters`, such as a layer width, keeps its meaning.
        return keys | {
            name: key
            for name, key in build_keys(cls.model_class).items()
            if name not in keys or name in ("channels", "clusters")
        }

    @classmethod
    @override
    def list_modules(cls) -> list[str]:
        return [base.__module__ for base in (*cls.__mro__, *cls.model_class.__mro__)]

    @classmethod
    @override
    def get_batching_threshold(cls, problem: Problem) -> float:
        return MIN_BATCHED_NODE_COUNT

    @classmethod
    @override
    def estimate_memory(cls, problem: Problem) -> float:
        settings = problem.settings
        graph_count = len(problem.graphs) + 1
        disabled = list_disabled_channels(settings, list(cls._get_graphs(problem)))
        channel_count = graph_count + 1 - len(disabled)
        has_common = len(cls._get_graphs(problem)) + 1 not in disabled
        # The common GCN runs on every graph, and the consistency constraint compares each pair.
        pass_count = channel_count + has_common * (graph_count - 1)
        pair_count = graph_count * (graph_count - 1) / 2 if settings.theta and has_common else 0
        floats_per_node = (
            pass_count / 2 * (7.5 * settings.nhid1 + 7 * settings.nhid2)
            + 6 * pair_count * settings.nhid2
            + 2 * problem.outputs
        )
        weights_per_gcn = settings.nhid1 * (problem.features.shape[1] + settings.nhid2)
        return (
            problem.node_count * floats_per_node
            + (graph_count + 1 + 4 * channel_count) * weights_per_gcn
            + 8 * max(pair_count, 1) * settings.nhid2**2  # Gram matrices of the constraints
        )

    @classmethod
    def _get_graphs(cls, problem: Problem) -> dict[str, sp.csr_array]:
        """Return the graphs that the model receives, by name, without the kNN graph."""
        if len(problem.graphs) > 1 and "graphs" not in get_keyword_defaults(cls.model_class):
            return {"topology": problem.topology}
        return problem.graphs

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        settings = self.settings
        graphs = self._get_graphs(problem)
        if len(graphs) < len(problem.graphs):
            logger.info(
                f"the constructor of {settings.name} has no `graphs` keyword, so the model "
                f"receives the sum of the {len(problem.graphs)} graphs"
            )
        disabled = list_disabled_channels(settings, list(graphs))
        if disabled and "disabled_channels" not in get_keyword_defaults(self.model_class):
            raise self._build_channels_error("its constructor has no `disabled_channels` keyword")
        names = *graphs, "feature", "common"
        graph_count = len(graphs) + 1
        self.channels = tuple(name for i, name in enumerate(names) if i not in disabled)
        self.disabled_channels = disabled
        #: Indices of the graphs whose specific GCN runs, and of those on which the common GCN runs.
        self.specific_indices = [i for i in range(graph_count) if i not in disabled]
        self.common_indices = [] if graph_count in disabled else list(range(graph_count))
        self.matrices = []
        for index, graph in enumerate([*graphs.values(), None]):
            if self._reads_graph(index):
                matrix = problem.get_propagation(problem.knn if graph is None else graph)
            else:
                matrix = sp.csr_array((problem.node_count, problem.node_count), dtype="float32")
            self.matrices.append(matrix)
        values = {**settings.values, "graphs": graph_count, "disabled_channels": disabled}
        if settings.keys["channels"] == CHANNELS_KEY:  # It is not a keyword of the constructor.
            del values["channels"]
        self.model = self.model_class(
            problem.features.shape[1],
            problem.outputs,
            settings.nhid1,
            settings.nhid2,
            problem.node_count,
            settings.dropout,
            **build_arguments(self.model_class, values),
        )

    def _reads_graph(self, index: int) -> bool:
        """Return whether the model may read graph `index`. If not, that graph is never built."""
        return index in self.specific_indices or index in self.common_indices

    def _build_channels_error(self, reason: str) -> InputError:
        """Return the error for a model that cannot disable channels because of `reason`."""
        name = "SFGCN in models.py" if self.model_class is SFGCN else self.settings.name
        return InputError(
            f"channels must be all for {name}, got {self.settings.channels}: {reason}. "
            "Implement `disabled_channels` as this release's SFGCN does, or inherit it",
            parameter="channels",
            value=self.settings.channels,
        )

    @override
    def start(self, target: Target) -> None:
        self.training_node_count = len(target.labels)

    @override
    def compute_batch_loss(
        self, nodes: Index, fanout: FanoutLimit, target: Target
    ) -> tuple[Tensor, Tensor]:
        local_outputs = self._compute_outputs(self.sample_inputs(nodes, fanout, per_rank=True))
        outputs = gather_batch_outputs(local_outputs, nodes)
        return self._compute_loss(
            outputs, target, target.rows, node_fraction=len(nodes) / self.problem.node_count
        )

    def _compute_loss(
        self, outputs: Any, target: Target, training_rows: Rows, node_fraction: float = 1
    ) -> tuple[Tensor, Tensor]:
        """Evaluate the model's objective, and return the result of `loss`.

        Parameters
        ----------
        outputs : tuple of Tensor
            As from `SFGCN.forward`.
        target : Target
            The training nodes.
        training_rows : Rows
            The rows of `outputs[0]` that belong to `target`.
        node_fraction : float, default=1
            Fraction of the graph's nodes in `outputs`. Sums over pairs of nodes are divided by
            its square.
        """
        node_count = self.problem.node_count
        settings = SimpleNamespace(self.settings.values)
        settings.beta = resolve_beta(self.settings, node_count) / node_fraction**2
        nll_scale = 1
        if settings.loss_scaling == "paper":  # The paper sums what the authors' code averages.
            settings.beta = settings.beta * len(self.specific_indices) / (node_count - 1) ** 2
            settings.theta /= node_fraction**2
            nll_scale = self.training_node_count

        def compute_nll(log_probabilities: Tensor) -> Tensor:
            output = training_rows.take(log_probabilities)
            return nll_scale * self._compute_task_loss(outputs, output, target)

        return self._call_objective(outputs, compute_nll, settings), training_rows.take(outputs[0])

    def _compute_task_loss(self, outputs: Any, output: Tensor, target: Target) -> Tensor:
        """Return the objective's first term, for `output`: the rows of `target` in `outputs[0]`."""
        return target.loss(output)

    def _compute_outputs(self, shared: Any) -> tuple[Any, ...]:
        """Return the outputs of `SFGCN.forward` for a result of `shared` or `sample_inputs`."""
        raise NotImplementedError

    def _call_objective(self, *arguments: Any) -> Tensor:
        """Call the model's `objective`, or that of `SFGCN` if it defines none."""
        return getattr(self.model_class, "objective", SFGCN.objective)(self.model, *arguments)


class PlainAmGcn(AmGcn):
    """AM-GCN that calls the model's `forward`, for an edited model or a user's class."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.kernel_mode = FastKernelMode(cache_products=True)
        if self.model_class is SFGCN:
            reason = "the model is edited"
        else:
            reason = f"{self.settings.name} is a custom class"
        logger.info(f"{reason}, so its forward method runs instead of the staged forward pass")

    @override
    def _reads_graph(self, index: int) -> bool:
        has_shipped_forward = (
            self.model_class.forward is SFGCN.forward
            and SFGCN.forward.__module__ == SFGCN.__module__
            and "models.py" not in list_edited_files()
        )
        # A user's `forward` may read the graph of a disabled channel, for example in a decoder.
        return super()._reads_graph(index) or not has_shipped_forward

    @cached_property
    def _inputs(self) -> tuple[Tensor, ...]:
        return _wrap_inputs(self.problem.x, *map(self.problem.prepared, self.matrices))

    @override
    def shared(self) -> tuple[Tensor, ...]:
        return self._inputs

    @override
    def sample_inputs(self, nodes: Index, fanout: FanoutLimit, per_rank: bool = False) -> Any:
        return _wrap_inputs(*super().sample_inputs(nodes, fanout, per_rank))

    @override
    def forward(self, shared: Any, rows: Rows) -> Output:
        log_probabilities, attention, *_, embedding = self._compute_outputs(shared)
        if attention is None:
            self.channels = ()
            return Output(rows.take(log_probabilities), rows.take(embedding))
        if attention.dim() > 2:  # A gate has a weight for each column of each channel.
            attention = attention.flatten(2).mean(dim=2)
        if attention.shape[1] != len(self.channels):
            self.channels = tuple(f"channel{i + 1}" for i in range(attention.shape[1]))
        return Output(rows.take(log_probabilities), rows.take(embedding), rows.take(attention))

    @override
    def loss(self, shared: Any, target: Target) -> tuple[Tensor, Tensor]:
        return self._compute_loss(self._compute_outputs(shared), target, target.rows)

    @override
    def _call_objective(self, *arguments: Any) -> Tensor:
        return self.kernel_mode.run(super()._call_objective, *arguments)

    @override
    def _compute_outputs(self, shared: Any) -> tuple[Any, ...]:
        outputs = self.kernel_mode.run(self.model, *shared)
        expected_shape = len(shared[0]), self.problem.outputs
        if isinstance(outputs, Tensor) or len(outputs) < 3 or outputs[0].shape != expected_shape:
            raise InputError(
                f"{self.settings.name}: forward must return (output, att, emb1, com1, com2, emb2, "
                f"emb) as SFGCN does, with output of shape {expected_shape}"
            )
        # Outputs are read by position, so only an additional attention channel may add any.
        expected_count = 2 * len(self.matrices) + 3
        channel_count = 0 if outputs[1] is None else outputs[1].shape[1]
        has_every_embedding = all(output is not None for output in outputs[2:])
        if self.disabled_channels and has_every_embedding and channel_count != len(self.channels):
            raise self._build_channels_error("its `forward` computes the disabled channels")
        channel_count += len(self.disabled_channels)
        if len(outputs) > expected_count and len(outputs) != 2 * channel_count + 1:
            raise InputError(
                f"{self.settings.name}: forward returned {len(outputs)} outputs, but must return "
                f"{expected_count}, as SFGCN does. Return any other tensor by name, as in "
                "Outputs(outputs, reconstruction=tensor), with Outputs from amgcn.models"
            )
        return outputs

    @cached_property
    @torch.no_grad()
    def hop_count(self) -> int | None:  # type: ignore[override]
        """Radius of the receptive field, or None if it is unbounded.

        It is measured on a path graph, as the distance beyond which perturbing the features leaves
        the outputs of the first node unchanged. The model's `receptive_field_radius` overrides it.
        """
        if hasattr(self.model, "receptive_field_radius"):
            return self.model.receptive_field_radius
        length = 2 * MAX_HOP_COUNT
        generator = torch.Generator().manual_seed(0)
        features, noise = torch.randn(
            2, length, self.problem.features.shape[1], generator=generator
        )
        path_graph = sp.diags_array(
            [0.3, 0.4, 0.3], offsets=[-1, 0, 1], shape=(length, length), format="csr"
        )

        def compute_first_row(radius: int) -> Tensor:
            perturbed = torch.cat([features[: radius + 1], 100 * noise[radius + 1 :]])
            graphs = [self.problem.prepared(path_graph) for _ in self.matrices]
            inputs = _wrap_inputs(perturbed.to(self.problem.device), *graphs)
            outputs = self.kernel_mode.run(self.model.eval(), *inputs)
            tensors = [*outputs, *get_named_node_outputs(outputs).values()]
            return torch.cat([z.to_dense()[0].flatten() for z in tensors if z is not None])

        try:
            unperturbed_row = compute_first_row(length)
        except RuntimeError, ValueError, IndexError:  # The model has per-node parameters.
            return None
        for radius in range(MAX_HOP_COUNT):
            if torch.equal(compute_first_row(radius), unperturbed_row):
                return radius
        return None


def _wrap_inputs(features: Operand, *graphs: Operand) -> tuple[Tensor, ...]:
    """Wrap prepared matrices as the tensors that the model's `forward` expects."""
    return wrap_constant(features, dense=True), *map(wrap_constant, graphs)
