"""The staged forward pass: a faster implementation of the unedited `SFGCN`, with equal results.

It uses two facts that a single `forward` cannot. The first layer is the same in an evaluation and
in the next training step, and only the constraints need the embeddings of all nodes.
"""

import inspect
from collections.abc import Callable
from functools import cache, cached_property, partial
from types import CodeType, ModuleType
from typing import Any, NamedTuple, cast, override

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from amgcn import layers, models
from amgcn.kernels.dropout import apply_relu_dropout_to_each
from amgcn.kernels.products import mm
from amgcn.kernels.residency import build_tensor_in_blocks, gather_rows, upload_if_fits
from amgcn.kernels.sampling import FanoutLimit, compact_columns, sample_rows
from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods.amgcn import MIN_BATCHED_NODE_COUNT, AmGcn, PlainAmGcn
from amgcn.methods.base import ALL_ROWS, Output, Rows, Target
from amgcn.methods.problem import Problem
from amgcn.methods.user_code import list_edited_files
from amgcn.models import GCN
from amgcn.runtime import distributed
from amgcn.runtime.arrays import Index
from amgcn.runtime.code_digest import get_source

INFERENCE_BLOCK_SIZE = 8192  # per block of the first layer, in layer-wise inference
MIN_DEFAULT_FANOUT = 4
# A hub's degree exceeds both this number and this multiple of the mean degree.
MIN_HUB_DEGREE = 32
MIN_HUB_DEGREE_RATIO = 3
_FAST_WRAPPER_CODE = layers.GraphConvolution.forward.__code__  # shared by every @fast function


class FirstLayer(NamedTuple):
    """The activations before dropout, by graph index. Disabled channels have no entries.

    Attributes
    ----------
    specific, common : dict of int to Tensor of shape (n_nodes, nhid1)
        Output of the first layer of the specific and of the common GCN.
    graphs : dict of int to SparseMatrix of shape (n_rows, n_nodes)
        Propagation matrices of the second layer.
    is_full_batch : bool
        Whether dropout must reproduce torch's masks, and hence the authors' results.
    """

    specific: dict[int, Tensor]
    common: dict[int, Tensor]
    graphs: dict[int, SparseMatrix]
    is_full_batch: bool = True


class StagedAmGcn(AmGcn):
    """AM-GCN that evaluates the layers of the unedited `SFGCN` in stages."""

    hop_count = 1  # P X is precomputed, so only the second layer reads neighbours.

    @classmethod
    def select_implementation(cls) -> type[AmGcn]:
        """Return this class, or `PlainAmGcn` if the model's code is edited or patched."""
        if list_edited_files():
            return PlainAmGcn
        model_classes = (
            cls.model_class,
            models.GraphConvolution,
            models.GCN,
            models.Attention,
            models.ChannelAttention,
        )
        return PlainAmGcn if any(map(_is_patched, model_classes)) else cls

    @classmethod
    @override
    def get_default_fanout(cls, node_count: int, mean_degree: float) -> int | None:
        # The first layer aggregates all neighbours through P X, so half suffice in the second.
        if node_count < MIN_BATCHED_NODE_COUNT:
            return None
        return max(MIN_DEFAULT_FANOUT, round(mean_degree / 2))

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.uses_unlabelled_nodes = bool(self.common_indices)  # Only the constraints read them.
        self._specific_gcns: dict[int, GCN] = {
            i: getattr(self.model, f"SGCN{i + 1}") for i in self.specific_indices
        }
        self._used_matrices = {
            i: matrix for i, matrix in enumerate(self.matrices) if self._reads_graph(i)
        }

    @cached_property
    def _graphs(self) -> dict[int, SparseMatrix]:
        return {i: self.problem.prepared(matrix) for i, matrix in self._used_matrices.items()}

    @cached_property
    def _propagated_tensors(self) -> dict[int, Operand]:
        """P X for each graph, on the device, for full-batch training on dense features."""
        return {i: mm(graph, cast(Tensor, self.problem.x)) for i, graph in self._graphs.items()}

    @cached_property
    def _exact_propagated(self) -> dict[int, Operand]:
        """P X for batches. A graph has no entry if its P X is too large."""
        return self._store_propagated(self._used_matrices)

    @cached_property
    def _training_propagated(self) -> dict[int, Operand]:
        """P X for sampled batches. If X is sparse, a hub aggregates a fixed sample of neighbours.

        A hub's row of a sparse P X is nearly dense, and most batches contain it, so such rows
        would take most of a step's time.
        """
        if not sp.issparse(self.problem.features):
            return self._exact_propagated
        nodes = np.arange(self.problem.node_count)
        truncated = {}
        for i in self._exact_propagated:
            degrees = np.diff(self.matrices[i].indptr)
            limit = max(
                self.settings.neighbours, MIN_HUB_DEGREE, int(MIN_HUB_DEGREE_RATIO * degrees.mean())
            )
            if degrees.max() > limit:
                truncated[i] = sample_rows(self.matrices[i], nodes, FanoutLimit(limit))
        return self._exact_propagated | self._store_propagated(truncated)

    def _store_propagated(self, matrices: dict[int, sp.csr_array]) -> dict[int, Operand]:
        """Return P X for each P in `matrices` whose product is stored, on the device if it fits."""
        stored = {}
        for i, matrix in matrices.items():
            propagated = self.problem.get_propagated_features(matrix)
            if propagated is not None:
                stored[i] = upload_if_fits(propagated, self.problem.device)
        return stored

    @cached_property
    def _resident_graphs(self) -> dict[int, Operand]:
        """The propagation matrices for layer-wise inference, on the device if they fit."""
        device = self.problem.device
        return {i: upload_if_fits(matrix, device) for i, matrix in self._used_matrices.items()}

    # The first layer.

    @override
    def shared(self) -> FirstLayer:
        features = self.problem.features
        # Caching P X pays if X is dense and no wider than the layer.
        if not sp.issparse(features) and features.shape[1] <= self.settings.nhid1:
            return self._project_all(self._propagated_tensors, self._graphs)

        def convolve_features(gcn: GCN, indices: list[int]) -> dict[int, Tensor]:
            if not indices:
                return {}
            support = mm(self.problem.x, gcn.gc1.weight)
            return {i: _activate_first_layer(gcn, self._graphs[i] @ support) for i in indices}

        specific = {i: convolve_features(gcn, [i])[i] for i, gcn in self._specific_gcns.items()}
        common = convolve_features(self.model.CGCN, self.common_indices)
        return FirstLayer(specific, common, self._graphs)

    @override
    def sample_inputs(self, nodes: Index, fanout: FanoutLimit, per_rank: bool = False) -> Any:
        if per_rank:
            nodes = distributed.get_rank_shard(nodes)
        propagated = {}
        graphs = {}
        for graph_index, matrix in self._used_matrices.items():
            neighbours, block = compact_columns(sample_rows(matrix, nodes, fanout))
            propagated[graph_index] = self._get_propagated_rows(graph_index, neighbours, fanout)
            graphs[graph_index] = self.problem.prepared(block)
        return self._project_all(propagated, graphs)._replace(is_full_batch=False)

    def _get_propagated_rows(self, graph_index: int, nodes: Index, fanout: FanoutLimit) -> Operand:
        """Return rows `nodes` of P X. They are exact if `fanout` has no limit."""
        stored = self._training_propagated if fanout.size else self._exact_propagated
        if graph_index in stored:
            return gather_rows(stored[graph_index], nodes, self.problem.device)
        block = sample_rows(self.matrices[graph_index], nodes, fanout)
        return self.problem.prepared(block @ self.problem.features)

    def _project_all(
        self, propagated: dict[int, Operand], graphs: dict[int, SparseMatrix]
    ) -> FirstLayer:
        """Compute the first layer of every enabled GCN from `propagated`, each graph's P X."""
        common = {i: _project_features(self.model.CGCN, propagated[i]) for i in self.common_indices}
        specific = {
            i: _project_features(gcn, propagated[i]) for i, gcn in self._specific_gcns.items()
        }
        return FirstLayer(specific, common, graphs)

    # The second layer and the attention.

    @override
    def forward(self, shared: FirstLayer, rows: Rows) -> Output:
        return _to_output(self._compute_outputs(shared, rows))

    @override
    def loss(self, shared: FirstLayer, target: Target) -> tuple[Tensor, Tensor]:
        has_disparity = bool(self.settings.beta and shared.specific and shared.common)
        outputs = self._compute_outputs(
            shared,
            target.rows,
            all_specific=has_disparity,
            all_common=has_disparity or bool(self.settings.theta),
        )
        return self._compute_loss(outputs, target, ALL_ROWS)

    def _compute_outputs(
        self,
        shared: FirstLayer,
        rows: Rows = ALL_ROWS,
        all_specific: bool = False,
        all_common: bool = False,
    ) -> tuple[Any, ...]:
        """Return the outputs of `SFGCN.forward` for `rows`.

        With `all_specific` or `all_common`, those embeddings cover all nodes, for the constraints.
        """
        # The dropout masks are drawn, and then consumed, in the order of `SFGCN.forward`.
        activations = list(shared.specific.values())
        common_position = 1 if 0 in shared.specific else 0
        activations[common_position:common_position] = shared.common.values()
        if self.model.training:
            inputs = apply_relu_dropout_to_each(
                activations, self.model.CGCN.dropout, shared.is_full_batch
            )
        else:
            inputs = iter(activations)

        def convolve_next(gcn: GCN, graph: SparseMatrix, all_nodes: bool) -> Tensor:
            hidden = next(inputs)
            if not all_nodes:
                graph = rows.slice_matrix(graph)
            if 2 * graph.shape[0] < graph.shape[1]:  # For few rows, (P H) W is cheaper.
                return _activate_second_layer(gcn, mm(graph @ hidden, gcn.gc2.weight))
            return _activate_second_layer(gcn, graph @ mm(hidden, gcn.gc2.weight))

        specific = {}
        if 0 in shared.specific:
            specific[0] = convolve_next(self._specific_gcns[0], shared.graphs[0], all_specific)
        common = [
            convolve_next(self.model.CGCN, shared.graphs[i], all_common) for i in shared.common
        ]
        for i in self.specific_indices[common_position:]:
            specific[i] = convolve_next(self._specific_gcns[i], shared.graphs[i], all_specific)
        return self._fuse_channels(
            specific, common, rows if all_specific else ALL_ROWS, rows if all_common else ALL_ROWS
        )

    def _fuse_channels(
        self,
        specific: dict[int, Tensor],
        common: list[Tensor],
        specific_rows: Rows = ALL_ROWS,
        common_rows: Rows = ALL_ROWS,
    ) -> tuple[Any, ...]:
        """Apply the attention and the classifier, and order the outputs as `SFGCN.forward` does.

        They receive the `specific_rows` of `specific`, and the `common_rows` of `common`.
        """
        channels = [specific_rows.take(z) for z in specific.values()]
        if common:
            channels.append(models.average_tensors([common_rows.take(z) for z in common]))
        emb, att = self.model.attention(torch.stack(channels, dim=1))
        emb1, *other_embs = map(specific.get, range(len(self.matrices)))
        common_embs: list[Any] = [*common] or [None] * len(self.matrices)
        return self.model.MLP(emb), att, emb1, *common_embs, *other_embs, emb

    # Prediction in blocks.

    def estimate_receptive_field(self, batch_size: int) -> float:
        """Return 0: blocks are cheap at any size, so prediction never needs a full-batch pass."""
        return 0

    def build_predictor(self, all_nodes: bool) -> Callable[[Index], Output]:
        """Return a predictor. If `all_nodes`, it computes each node's H W₂ once, in advance."""
        if not all_nodes:
            return super().build_predictor(all_nodes)
        device = self.problem.device

        def list_gcns(graph_index: int) -> list[GCN]:
            """Return the enabled GCNs on a graph: the specific one, then the common one."""
            gcns = [self._specific_gcns[graph_index]] if graph_index in self._specific_gcns else []
            return [*gcns, self.model.CGCN] if self.common_indices else gcns

        def compute_supports(graph_index: int, block: slice) -> Tensor:
            """Return H W₂ of each GCN on the graph, side by side."""
            nodes = np.arange(block.start, block.stop)
            propagated = self._get_propagated_rows(graph_index, nodes, FanoutLimit())
            parts = [
                mm(_project_features(gcn, propagated), gcn.gc2.weight)
                for gcn in list_gcns(graph_index)
            ]
            return torch.cat(parts, dim=1)

        width = self.settings.nhid2
        supports = {}
        for i in self._used_matrices:
            shape = self.problem.node_count, len(list_gcns(i)) * width
            supports[i] = build_tensor_in_blocks(
                "first layer", shape, INFERENCE_BLOCK_SIZE, partial(compute_supports, i), device
            )

        def predict_nodes(nodes: Index) -> Output:
            specific = {}
            common = []
            for i, support in supports.items():
                product = gather_rows(self._resident_graphs[i], nodes, support.device) @ support
                parts = product.to(device).split(width, dim=1)
                if i in self._specific_gcns:
                    specific[i] = _activate_second_layer(self._specific_gcns[i], parts[0])
                if self.common_indices:
                    common.append(_activate_second_layer(self.model.CGCN, parts[-1]))
            return _to_output(self._fuse_channels(specific, common))

        return predict_nodes


def _project_features(gcn: GCN, propagated: Operand) -> Tensor:
    """Compute the first layer of `gcn` from `propagated`, which is P X."""
    return _activate_first_layer(gcn, mm(propagated, gcn.gc1.weight))


def _activate_first_layer(gcn: GCN, product: Tensor) -> Tensor:
    """Apply the bias and ReLU to `product`, in place.

    Autograd does not record this ReLU: in training, `apply_relu_dropout_to_each` supplies its
    gradient.
    """
    product.add_(cast(Tensor, gcn.gc1.bias)).detach().relu_()
    return product


def _activate_second_layer(gcn: GCN, product: Tensor) -> Tensor:
    """Add the bias to `product` in place, and apply the optional last ReLU."""
    product.add_(cast(Tensor, gcn.gc2.bias))
    return product.relu() if gcn.last_relu else product


def _to_output(outputs: tuple[Tensor, ...]) -> Output:
    return Output(outputs[0], embedding=outputs[-1], attention=outputs[1].squeeze(2))


def _is_patched(model_class: Any) -> bool:
    """Return whether `model_class` has any method that is not in layers.py or models.py."""
    module = {layers.__name__: layers, models.__name__: models}.get(model_class.__module__)
    forward = vars(model_class).get("forward")
    if module is None or getattr(forward, "__module__", None) != module.__name__:
        return True
    for function in filter(inspect.isfunction, vars(model_class).values()):
        if function.__code__ is _FAST_WRAPPER_CODE:
            function = vars(function).get("__wrapped__", function)
        is_generated = function.__name__.startswith("__annotate")
        if not is_generated and function.__code__ not in _list_code_objects(module):
            return True
    return False


@cache
def _list_code_objects(module: ModuleType) -> list[CodeType]:
    """Compile the source of `module`, and return its code objects at every depth."""
    code_objects = [compile(get_source(module), module.__name__, "exec", dont_inherit=True)]
    for code in code_objects:
        code_objects += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return code_objects
