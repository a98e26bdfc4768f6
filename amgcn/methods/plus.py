"""AM-GCN+: several channels on one shared layer, fused by their skill, with self-training.

docs/amgcn-plus.md gives the equations, and docs/benchmarks.md the ablations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, override

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amgcn.kernels.dropout import apply_dropout, apply_relu_dropout
from amgcn.kernels.products import mm
from amgcn.kernels.sparse import Operand, SparseMatrix
from amgcn.methods import plus_inputs
from amgcn.methods.base import Method, Output, Rows, Target, make_glorot_parameter
from amgcn.methods.problem import Problem
from amgcn.settings.keys import HIDDEN_LAYER_KEYS, KNN_KEYS, NORMALIZATION_KEYS, Settings
from amgcn.settings.kinds import Flag, Number, Proportion, Whole

RESTART_PROBABILITY = 0.1  # of personalised PageRank
FEATURE_HOP_COUNT = 2  # PageRank steps on the kNN graph
INPUT_NORM = 1.5  # root-mean-square length of a node's features, after scaling
WARMUP_EPOCHS = 15  # before self-training starts
RAMP_EPOCHS = 20  # over which its weight then rises linearly
TEACHER_DECAY = 0.7  # of the moving average of the predictions
# Above this many labels, their loss grows in proportion, against weight decay and pseudo-labels.
REFERENCE_LABEL_COUNT = 2000
# With at most this many input columns, each may be essential, so column dropout is skipped.
MAX_UNDROPPED_COLUMN_COUNT = 50


class ChannelOutputs(NamedTuple):
    """The result of one forward pass.

    Nodes are on the last axis, because a softmax over few classes is then vectorised.

    Attributes
    ----------
    channels : Tensor of shape (n_channels, n_classes, n_nodes)
        Log-probabilities of each channel.
    weights : Tensor of shape (n_channels, n_nodes)
        Fusion weights, which sum to 1 for each node.
    fused : Tensor of shape (n_classes, n_nodes)
        Fused log-probabilities.
    """

    channels: Tensor
    weights: Tensor
    fused: Tensor


def propagate_pagerank(graph: SparseMatrix, hops: int, z: Tensor) -> Tensor:
    """Apply `hops` steps of personalised PageRank, out ← (1 − r) P out + r z, with P = `graph`."""
    output = z
    for _ in range(hops):
        output = torch.lerp(graph @ output, z, RESTART_PROBABILITY)
    return output


class AmGcnPlus(Method):
    """AM-GCN+, with a channel for each graph and the channels "feature", "self" and "links".

    Attributes
    ----------
    scale : Tensor of shape ()
        Factor that scales the features to `INPUT_NORM`.
    basis : Tensor of shape (n_features, n_latent)
        Right singular vectors of the features. It has no columns if there are few features.
    latent_mean : Tensor of shape (n_latent,)
        Mean of the latent features on the training graph.
    latent_knn : Tensor of shape ()
        Whether the kNN graph is built from the latent features.
    link_idf : Tensor of shape (n_training_graph_nodes,)
        Inverse document frequency of each node that has a row in `link_weight`.
    skill : Tensor of shape (n_channels,)
        See `plus_inputs.estimate_centroid_skill`.
    """

    title = "AM-GCN+"
    in_table2 = True
    options = {
        **HIDDEN_LAYER_KEYS,
        "column_dropout": Proportion(0.5, "dropout probability of entire input columns"),
        "node_dropout": Proportion(
            0.5, "dropout probability of entire nodes in the topology channel"
        ),
        "hops": Whole(2, "number of PageRank steps", maximum=64),
        **KNN_KEYS,
        **NORMALIZATION_KEYS,
        "latent": Whole(32, "number of latent features (SVD components)", minimum=0),
        "latent_input": Number(1.0, "weight of the latent features as an input"),
        "links": Flag(True, "use the channel whose features are a node's adjacency row"),
        "skill_power": Number(0.5, "exponent of a channel's skill in its weight", maximum=8),
        "label_smoothing": Proportion(0.1, "label smoothing of the training labels"),
        "self_training": Number(1.0, "weight of the pseudo-label loss"),
        "temperature": Number(0.6, "temperature of the pseudo-labels", maximum=1, excluded=0),
        "prior_strength": Number(
            0.5, "strength of the pseudo-labels' alignment with the training prior", maximum=3
        ),
        "doubt": Proportion(
            0.0, "exponent of the generalised cross-entropy; down-weights unlikely pseudo-labels"
        ),
    }
    space = {
        "weight_decay": (2e-4, 2e-3),
        "dropout": [0.2, 0.5],
        "column_dropout": [0.3, 0.5, 0.7],
        "hops": [2, 4, 8],
        "latent": [16, 32, 64, 96],
        "latent_input": [0.0, 1.0, 2.0],
        "skill_power": [0.25, 0.5, 1.0, 3.0],
        "label_smoothing": [0.0, 0.1, 0.3],
        "self_training": (0.3, 2.0),
        "prior_strength": [0.2, 0.5, 1.0, 2.0],
        "doubt": [0.0, 0.7],
    }

    @classmethod
    @override
    def estimate_memory(cls, problem: Problem) -> float:
        width = problem.settings.nhid1
        channel_count = len(problem.graphs) + 3
        floats_per_node = (6 + 3 * channel_count) * width + 9 * channel_count * problem.outputs
        weight_count = width * problem.features.shape[1] + problem.topology.nnz
        return problem.node_count * floats_per_node + 6 * weight_count

    @classmethod
    @override
    def reads_identity(cls, settings: Settings, weights: dict[str, Any]) -> bool:
        return settings.links

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        width = self.settings.nhid1
        feature_count = problem.features.shape[1]
        latent_count = self.settings.latent if feature_count > 4 * self.settings.latent else 0
        self.channels = *problem.graphs, "feature", "self", "links"

        self.weight = make_glorot_parameter(feature_count, width)
        self.link_weight = make_glorot_parameter(problem.node_count, width)
        self.latent_weight = make_glorot_parameter(latent_count, width)
        self.bias = nn.Parameter(torch.zeros(width))
        self.classifier = make_glorot_parameter(width, len(self.channels) * problem.outputs)
        self.class_bias = nn.Parameter(torch.zeros(len(self.channels), problem.outputs, 1))

        # `_build_channel_inputs` fits these two if they are empty.
        self.link_idf: Tensor = nn.Buffer(torch.empty(0))
        self.latent_mean: Tensor = nn.Buffer(torch.empty(0))
        self.basis: Tensor = nn.Buffer(torch.zeros(feature_count, latent_count))
        self.latent_knn: Tensor = nn.Buffer(torch.tensor(False))
        self.skill: Tensor = nn.Buffer(torch.ones(len(self.channels)))
        self.scale: Tensor = nn.Buffer(torch.ones(()))

        self.step_count = 0
        self.teacher = torch.empty(0)

    @torch.no_grad()
    def start(self, target: Target) -> None:
        """Fit the input scale and the latent basis, then the skills and prior from `target`."""
        problem = self.problem
        x = problem.x
        row_norm = (x.values if isinstance(x, SparseMatrix) else x).norm() / problem.node_count**0.5
        self.scale = INPUT_NORM / row_norm.clamp(min=1e-12)
        self.basis = plus_inputs.compute_singular_vectors(x, self.basis.shape[1])
        self._build_channel_inputs()
        if not problem.task.is_single_label:  # Skill and pseudo-labels need one class per node.
            return

        estimate_skill = partial(plus_inputs.estimate_centroid_skill, target, problem.outputs)
        if self.basis.shape[1]:  # Of the two kNN graphs, use the one with the higher skill.
            index = len(self.graphs)  # of the feature channel
            candidate = self._build_knn_propagator(use_latent=True)
            raw_skill = estimate_skill(x, self.propagators[index])
            self.latent_knn = estimate_skill(x, candidate) > raw_skill
            if self.latent_knn:
                self.propagators[index] = candidate
        inputs = [x] * (len(self.channels) - 1) + [self.link_features]
        self.skill = torch.stack(list(map(estimate_skill, inputs, self.propagators, strict=True)))

        class_totals = target.labels.bincount(target.weights, problem.outputs).float()
        class_totals *= class_totals.new_tensor(problem.task.class_weights or 1)
        self.prior = (class_totals / class_totals.sum())[:, None]

    @override
    def restore(self, weights: dict[str, Tensor]) -> None:
        # Format 1 also stored a hash of each node, as "known".
        weights = {name: value for name, value in weights.items() if name != "known"}
        # The shapes of these tensors depend on the training data.
        for name in "basis", "link_weight", "link_idf", "latent_weight", "latent_mean":
            value = weights[name].to(self.problem.device, copy=True)
            is_parameter = isinstance(getattr(self, name), nn.Parameter)
            setattr(self, name, nn.Parameter(value) if is_parameter else value)
        super().restore(weights)
        self._build_channel_inputs()

    def _build_channel_inputs(self) -> None:
        """Build the features and propagation functions of the channels on the present graph."""
        problem = self.problem
        if self.basis.shape[1]:
            latent = problem.x @ self.basis
        else:
            latent = self.basis.new_empty(problem.node_count, 0)
        if not len(self.latent_mean):
            self.latent_mean = latent.mean(dim=0)
        # A node without features keeps zero latent features.
        self.latent = F.normalize(latent - self.latent_mean) * latent.any(dim=1, keepdim=True)

        self.graphs = [problem.prepare_propagation(graph) for graph in problem.graphs.values()]
        self.propagators: list[Callable[[Tensor], Tensor]] = [
            *(partial(propagate_pagerank, graph, self.settings.hops) for graph in self.graphs),
            self._build_knn_propagator(bool(self.latent_knn)),  # feature
            nn.Identity(),  # self
            nn.Identity(),  # links
        ]

        links, has_links = plus_inputs.build_link_pattern(problem, len(self.link_weight))
        if not len(self.link_idf):
            degrees = np.bincount(links.indices, minlength=links.shape[1]).clip(min=1)
            self.link_idf = self.scale.new_tensor(np.log(problem.node_count / degrees))
        self.link_features = problem.prepared(
            plus_inputs.apply_tfidf(links, self.link_idf.cpu().numpy())
        )
        # A node without a link to a node of the training graph cannot use the links channel.
        self.channel_mask = self.scale.new_ones(len(self.channels), problem.node_count)
        self.channel_mask[-1] = torch.from_numpy(has_links & self.settings.links)

    def _build_knn_propagator(self, use_latent: bool) -> Callable[[Tensor], Tensor]:
        """Return PageRank on the kNN graph of the latent features, or of the original ones."""
        problem = self.problem
        if use_latent:
            problem = problem.with_features(
                ("latent", self.basis.shape[1]), self.latent.cpu().numpy()
            )
        graph = problem.prepare_propagation(problem.knn)
        return partial(propagate_pagerank, graph, FEATURE_HOP_COUNT)

    def _run_channels(self, use_dropout: bool) -> ChannelOutputs:
        """Compute every channel's log-probabilities for all nodes, and fuse them."""
        settings = self.settings

        def project_inputs(x: Operand, weight: Tensor, scale: Tensor | float) -> Tensor:
            # Dropping a row of the weight drops that input column for every node.
            drop_columns = use_dropout and len(weight) > MAX_UNDROPPED_COLUMN_COUNT
            ones = weight.new_ones(len(weight), 1)
            column_mask = apply_dropout(ones, settings.column_dropout, drop_columns)
            return mm(x, weight * (column_mask * scale))

        activate = partial(apply_relu_dropout, p=settings.dropout, training=use_dropout)
        shared = project_inputs(self.problem.x, self.weight, self.scale).add_(self.bias)
        if settings.latent_input and self.basis.shape[1]:
            latent = apply_dropout(self.latent, settings.column_dropout, use_dropout)
            shared = shared + mm(latent, settings.latent_input * self.latent_weight)
        topology_input = shared * apply_dropout(
            shared.new_ones(len(shared), 1), settings.node_dropout, use_dropout
        )
        hidden_by_channel = [
            *(activate(propagate_pagerank(graph, 1, topology_input)) for graph in self.graphs),
            *[activate(shared)] * 2,  # feature and self, with one dropout mask
            activate(project_inputs(self.link_features, self.link_weight, 1.0)),
        ]
        classifiers = self.classifier.chunk(len(self.channels), dim=1)
        logits = [
            propagate(mm(hidden, classifier)).T
            for propagate, hidden, classifier in zip(
                self.propagators, hidden_by_channel, classifiers, strict=True
            )
        ]
        channels = torch.stack(logits).add_(self.class_bias).log_softmax(dim=1)

        with torch.no_grad():
            weights = self.skill[:, None] ** settings.skill_power * self.channel_mask
            if self.problem.task.is_single_label:
                weights *= channels.exp().mul_(channels).sum(dim=1).exp()  # exp(−entropy)
            weights /= weights.sum(dim=0)
        fused = (channels * weights[:, None]).sum(dim=0).log_softmax(dim=0)
        return ChannelOutputs(channels, weights, fused)

    @torch.no_grad()
    def shared(self) -> ChannelOutputs:
        """Run the model without dropout, for the evaluation and for the teacher."""
        return self._run_channels(use_dropout=False)

    @override
    def forward(self, shared: ChannelOutputs, rows: Rows) -> Output:
        return Output(
            log_probabilities=rows.take(shared.fused.T),
            embedding=rows.take(shared.channels.flatten(0, 1).T),
            attention=rows.take(shared.weights.T),
        )

    @override
    def loss(self, shared: ChannelOutputs, target: Target) -> tuple[Tensor, Tensor]:
        settings = self.settings
        student = self._run_channels(use_dropout=True)
        channels = student.channels if settings.links else student.channels[:-1]
        training_output = target.rows.take(student.fused.T)
        label_weight = max(1, len(target.labels) / REFERENCE_LABEL_COUNT)
        if not self.problem.task.is_single_label:
            channel_losses = [target.loss(target.rows.take(channel.T)) for channel in channels]
            loss = target.loss(training_output) + sum(channel_losses) / len(channels)
            return label_weight * loss, training_output

        def add_channel_mean(transform: Callable[[Tensor], Tensor]) -> Tensor:
            # The fused output and the channels have the same targets, and the loss is linear in
            # these terms, so one loss of their sum serves for all.
            return transform(student.fused) + transform(channels).sum(dim=0) / len(channels)

        likelihoods = add_channel_mean(nn.Identity())
        labelled = target.rows.take(likelihoods.T)
        loss = label_weight * torch.lerp(
            target.loss(labelled), -labelled.mean(), settings.label_smoothing
        )

        current = shared.fused.exp()
        self.teacher = (
            torch.lerp(current, self.teacher, TEACHER_DECAY) if self.step_count else current
        )
        self.step_count += 1
        ramp = min(max(self.step_count - WARMUP_EPOCHS, 0) / RAMP_EPOCHS, 1)
        if pseudo_label_weight := settings.self_training * ramp:
            if q := settings.doubt:  # Generalised cross-entropy: p^q / q replaces log p.
                likelihoods = add_channel_mean(lambda log_p: (q * log_p).exp() / q)
            agreement = (self._compute_pseudo_labels() * likelihoods).sum()
            loss = loss - pseudo_label_weight * agreement / self.problem.node_count
        return loss, training_output

    def _compute_pseudo_labels(self) -> Tensor:
        """Sharpen the teacher's probabilities, and align them with the training class prior."""
        pseudo_labels = ((self.teacher + 1e-9).log() / self.settings.temperature).softmax(dim=0)
        for _ in range(3):
            ratio = (self.prior + 1e-6) / (pseudo_labels.mean(dim=1, keepdim=True) + 1e-9)
            pseudo_labels *= ratio ** (self.settings.prior_strength / 3)
            pseudo_labels /= pseudo_labels.sum(dim=0)
        return pseudo_labels
