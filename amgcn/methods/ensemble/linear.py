"""Linear members: on features, links and structure, on smoothed features, and on pseudo-labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, override

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.kernels.matrices import MAX_SPARSE_DENSITY, to_csr
from amgcn.methods.base import Target
from amgcn.methods.ensemble.fusion import Fusion
from amgcn.methods.ensemble.inputs import normalise_rows
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.lbfgs import DesignMatrix, minimise_loss
from amgcn.methods.ensemble.member import (
    MAX_TRAINING_ENTRIES,
    EnsembleMember,
    FitTargets,
    State,
    compute_loss,
    get_nodes,
    sample_targets,
    select_targets,
)
from amgcn.methods.ensemble.streaming import ALL_NODES, RowIndex, RowReader, map_row_blocks
from amgcn.runtime.deadline import should_stop_training

type BlockScales = dict[str, float]  # keys of BLOCK_BUILDERS, and the factor on each block
type Block = Tensor | sp.csr_array

CROSS_FIT_FOLDS = 5
STUDENT_FOLDS = 4
# The value of the first column, which carries the bias. L-BFGS converges faster if it has the
# scale of the other columns.
INTERCEPT_SCALE = 0.1
BIN_EDGES = -1.2, -0.4, 0.4, 1.2
MAX_BINNED_ENTRIES = 2 * 10**7  # nodes × columns


def _add_soft_bins(
    features: LabelFeatures, name: str, read_columns: RowReader, rows: RowIndex
) -> Tensor:
    """Return standardised columns with tanh steps of each, so that a linear fit is non-linear."""

    def expand_rows(rows: RowIndex) -> Tensor:
        columns = read_columns(rows)
        steps = [0.15 * (2 * (columns - edge)).tanh() for edge in BIN_EDGES]
        return torch.cat([0.2 * columns, *steps], dim=1)

    inputs = features.inputs
    centre = inputs.get_or_fit(f"bent {name}", lambda: expand_rows(inputs.sample).mean(dim=0))
    return expand_rows(rows).sub_(centre)


def _build_feature_block(features: LabelFeatures, rows: RowIndex) -> Block:
    inputs = features.inputs
    x = features.problem.features
    if inputs.is_wide:
        return (x[rows] if sp.issparse(x) else inputs.to_tensor(x[rows])) / inputs.row_norm
    if inputs.get_or_fit("bends", lambda: x.shape[0] * x.shape[1] <= MAX_BINNED_ENTRIES):
        block = _add_soft_bins(features, "features", inputs.latent.__getitem__, rows)
    else:
        block = 0.3 * inputs.latent[rows]
    return block * min(1, 4 / x.shape[1] ** 0.5)


def _build_size_block(features: LabelFeatures, rows: RowIndex) -> Tensor:
    counts = features.inputs.nonzero_counts[:, :1]
    return _add_soft_bins(features, "sizes", counts.__getitem__, rows)


def _build_neighbour_block(features: LabelFeatures, rows: RowIndex) -> Tensor:
    inputs = features.inputs
    means = [mean[rows] for mean in inputs.get_neighbour_means("latent", inputs.latent)]
    if inputs.is_featureless:  # the components are then communities, and small ones matter too
        means += [mean[rows] for mean in inputs.community_means]
    counts = _add_soft_bins(
        features, "sizes around", inputs.nonzero_counts[:, 1:].__getitem__, rows
    )
    return torch.cat([*(0.5 * normalise_rows(mean) for mean in means), counts], dim=1)


def _build_presence_block(features: LabelFeatures, rows: RowIndex) -> sp.csr_array:
    """Return the 0/1 pattern of the features. Unlike TF-IDF, it keeps frequent ones' weight."""
    x = features.problem.features
    mean_count = features.inputs.get_or_fit(
        "present", lambda: float((x[features.inputs.sample] != 0).sum(axis=1).mean())
    )
    return to_csr(x[rows] != 0).astype(np.float32) / mean_count**0.5


def _build_structure_block(features: LabelFeatures, rows: RowIndex) -> Tensor:
    columns = features.inputs.structural_features
    return _add_soft_bins(features, "structure", columns.__getitem__, rows)


def _build_share_block(features: LabelFeatures, rows: RowIndex) -> Tensor:
    means = features.label_means[rows] - features.prior
    return 0.5 * torch.cat([means, features.relation_labels[rows][..., :-1]], dim=1).flatten(1)


# model.pt stores these keys.
BLOCK_BUILDERS: dict[str, Callable[[LabelFeatures, RowIndex], Block]] = {
    "features": _build_feature_block,
    "sizes": _build_size_block,
    "around": _build_neighbour_block,
    "presence": _build_presence_block,
    "smoothed": lambda features, rows: features.inputs.read_smoothed(rows),
    "links": lambda features, rows: features.inputs.link_features[rows],
    "structure": _build_structure_block,
    "shares": _build_share_block,
}


def _build_design(features: LabelFeatures, scales: BlockScales, rows: RowIndex) -> DesignMatrix:
    """Return the inputs of the nodes in `rows`."""
    nodes = features.inputs.nodes[rows]
    samples = {name: BLOCK_BUILDERS[name](features, nodes[:1]) for name in scales}
    sparse_names = [name for name in scales if sp.issparse(samples[name])]
    dense_names = [name for name in scales if name not in sparse_names]

    def build_blocks(names: list[str], rows: RowIndex) -> list[Block]:
        return [BLOCK_BUILDERS[name](features, rows) * scales[name] for name in names]

    def read_dense(rows: RowIndex) -> Tensor:
        intercept = features.prior.new_full((len(features.inputs.nodes[rows]), 1), INTERCEPT_SCALE)
        return torch.cat([intercept, *build_blocks(dense_names, rows)], dim=1)

    dense = map_row_blocks(read_dense, nodes)
    sparse_blocks = build_blocks(sparse_names, rows)
    # The columns keep their order, on which saved weights depend.
    while sparse_blocks and _is_mostly_nonzero(sparse_blocks[0]):
        dense = torch.cat([dense, features.inputs.to_tensor(sparse_blocks.pop(0))], dim=1)
    if not sparse_blocks:
        return DesignMatrix(dense, None)
    return DesignMatrix(dense, features.problem.prepared(sp.hstack(sparse_blocks, format="csr")))


def _is_mostly_nonzero(block: sp.csr_array) -> bool:
    return block.nnz > MAX_SPARSE_DENSITY * block.shape[0] * block.shape[1]


def _build_initial_weight(design: DesignMatrix, features: LabelFeatures) -> Tensor:
    """Return the weight that predicts the mean training label for every node."""
    bias = features.task.means_to_scores(features.prior[None])
    return F.pad(bias / INTERCEPT_SCALE, (0, 0, 0, design.column_count - 1))


def _score_out_of_fold(
    design: DesignMatrix, weight: Tensor, folds: NDArray, fold_weights: dict[int, Tensor]
) -> Tensor:
    """Score each row of `design` with the weight of its fold, or with `weight` if it has none."""
    scores = design @ weight
    for fold, fold_weight in fold_weights.items():
        positions = np.flatnonzero(folds == fold)
        if len(positions):
            scores[torch.from_numpy(positions)] = design.select_rows(positions) @ fold_weight
    return scores


class _PathSolution(NamedTuple):
    """The best fit on a regularisation path."""

    validation_loss: float
    scales: BlockScales
    penalty: float
    weight: Tensor
    train: Target
    train_design: DesignMatrix


@dataclass(frozen=True)
class Linear(EnsembleMember):
    """Logistic or ridge regression.

    Parameters
    ----------
    candidate_blocks : tuple of dict of str to float
        Alternative inputs, of which the validation loss selects one. Each maps keys of
        `BLOCK_BUILDERS` to scales.
    penalties : tuple of float
        L2 penalties, in decreasing order.
    cross_fitted : bool, default=False
        Whether each training node is scored by a fit that excludes its fold.
    """

    candidate_blocks: tuple[BlockScales, ...] = ()
    penalties: tuple[float, ...] = (10, 3, 1, 0.3, 0.1, 0.03, 0.01)
    cross_fitted: bool = False

    @override
    def estimate_memory(self, features: LabelFeatures) -> float:
        node_count, column_count = features.problem.features.shape
        if any("links" in scales for scales in self.candidate_blocks):
            column_count += node_count * len(features.problem.graphs)
        return (20 * column_count + 8 * node_count) * features.task.score_count + 100 * node_count

    def _fit_path(
        self, features: LabelFeatures, targets: FitTargets, scales: BlockScales
    ) -> _PathSolution:
        """Decrease the penalty, with warm starts, until the validation loss stops improving."""
        validation_design = _build_design(features, scales, get_nodes(targets.validation))
        # A linear model gains less from further nodes than the other members do.
        train = sample_targets(
            targets.train, MAX_TRAINING_ENTRIES // 4 // validation_design.dense.shape[1]
        )
        design = _build_design(features, scales, get_nodes(train))
        initial_weight = _build_initial_weight(design, features)
        best = _PathSolution(np.inf, scales, self.penalties[0], initial_weight, train, design)
        for penalty in self.penalties:
            weight = minimise_loss(
                design, partial(compute_loss, train), penalty, best.weight, iteration_count=8
            )
            loss = targets.compute_calibrated_loss(validation_design @ weight)
            if not loss < best.validation_loss:  # also true for NaN
                break
            best = best._replace(validation_loss=loss, penalty=penalty, weight=weight)
            if should_stop_training():
                break
        return best

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        best = min(
            (self._fit_path(features, targets, scales) for scales in self.candidate_blocks),
            key=lambda solution: solution.validation_loss,
        )
        if not self.cross_fitted:
            return {"blocks": best.scales, "weight": best.weight}
        folds = features.folds[get_nodes(best.train)] % CROSS_FIT_FOLDS
        fold_weights = {}
        for fold in np.unique(folds).tolist():
            positions = np.flatnonzero(folds != fold)
            fold_weights[fold] = minimise_loss(
                best.train_design.select_rows(positions),
                partial(compute_loss, select_targets(best.train, positions)),
                best.penalty,
                _build_initial_weight(best.train_design, features),
                iteration_count=15,
            )
        # Weights are stored instead of scores, since a node's scores would disclose its features.
        return {"blocks": best.scales, "weight": best.weight, "fold_weights": fold_weights}

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        folds = np.where(features.folds >= 0, features.folds % CROSS_FIT_FOLDS, -1)

        def score_rows(rows: RowIndex) -> Tensor:
            design = _build_design(features, state["blocks"], rows)
            fold_weights = state.get("fold_weights", {})
            return _score_out_of_fold(design, state["weight"], folds[rows], fold_weights)

        if not self.cross_fitted:
            return features.score_rows(score_rows)
        scores = map_row_blocks(score_rows, features.inputs.nodes)  # for the neighbours' means
        if "unseen" in state:  # format 2 stored the out-of-fold scores
            rows = features.inputs.current_rows[features.labels["nodes"].cpu().numpy()]
            scores[torch.from_numpy(rows[rows >= 0])] = state["unseen"][torch.from_numpy(rows >= 0)]
        return scores


@dataclass(frozen=True)
class Student(Linear):
    """A linear model distilled from the earlier members' fused probabilities on all nodes.

    Each node is scored by a fit that excludes it, so its score does not just repeat its own
    pseudo-label. Only the first of `candidate_blocks` is used.
    """

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        design = _build_design(features, self.candidate_blocks[0], ALL_NODES)
        teacher_scores = Fusion.fit(features.member_scores, targets)(features.member_scores)
        soft_labels = torch.lerp(  # training nodes keep their true labels
            (2 * teacher_scores).softmax(dim=1),
            features.label_matrix[:, :-1],
            features.label_matrix[:, -1:],
        )
        folds = torch.randperm(len(soft_labels)) % STUDENT_FOLDS
        weights = [
            minimise_loss(
                design.select_rows(np.flatnonzero(folds != fold)),
                partial(F.cross_entropy, target=soft_labels[folds != fold]),
                penalty=1,
                initial_weight=_build_initial_weight(design, features),
                iteration_count=15,
            )
            for fold in range(STUDENT_FOLDS)
        ]
        return {"weights": torch.stack(weights), "folds": folds}

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        current_rows = features.inputs.current_rows
        folds = np.full(features.inputs.node_count, -1)
        folds[current_rows[current_rows >= 0]] = state["folds"].cpu().numpy()[current_rows >= 0]
        mean_weight = state["weights"].mean(dim=0)  # for new nodes
        fold_weights = dict(enumerate(state["weights"]))

        def score_rows(rows: RowIndex) -> Tensor:
            design = _build_design(features, self.candidate_blocks[0], rows)
            return _score_out_of_fold(design, mean_weight, folds[rows], fold_weights)

        return features.score_rows(score_rows)
