"""The ranker member: boosted trees that all classes share, so its cost is the same for any number.

A row of its table is a node with one of its most probable classes, and holds the evidence for that
class. The trees learn how far to trust each kind of evidence, given the others and the structure.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, override

import torch
from numpy.typing import NDArray
from torch import Tensor

from amgcn.methods.base import Target
from amgcn.methods.ensemble.boosting import build_parameters, load_predictor, train_booster
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import (
    EnsembleMember,
    FitTargets,
    State,
    get_nodes,
    sample_targets,
)
from amgcn.methods.ensemble.streaming import RowIndex, store_tensor
from amgcn.runtime.lightgbm_loader import import_lightgbm

MAX_NODE_COUNT = 50_000  # for training
MIN_PROBABILITY = 1e-6
BASE_SCALE = 0.7  # on the initial scores, which leaves the trees room to add other evidence

# Maps nodes to their base probabilities, their candidate classes and the table of the candidates.
type CandidateReader = Callable[[RowIndex], tuple[Tensor, Tensor, NDArray]]


@dataclass(frozen=True)
class Ranker(EnsembleMember):
    """Corrects the probabilities of the most probable classes of the last of `stacked_members`.

    Parameters
    ----------
    candidate_count : int, default=4
        Number of classes of each node that the trees score.
    rounds : int, default=1000
        Maximum number of boosting rounds.
    lr : float, default=0.05
        Learning rate.
    reads_knn_labels : bool, default=True
        Whether the evidence includes the labels and predictions in the kNN graph.
    """

    candidate_count: int = 4
    rounds: int = 1000
    lr: float = 0.05
    reads_knn_labels: bool = True

    @override
    def estimate_memory(self, features: LabelFeatures) -> float:
        matrix_count = 20 + 2 * len(features.inputs.graphs)
        return features.inputs.node_count * (matrix_count * features.task.score_count + 100)

    def _build_reader(self, features: LabelFeatures) -> CandidateReader:
        inputs = features.inputs
        stacked = [
            store_tensor(features.member_scores[name].softmax(dim=1))
            for name in self.stacked_members
        ]
        class_columns = [  # each of shape (n_nodes, n_classes)
            *stacked,
            store_tensor(inputs.union_mean @ stacked[0]),
            *features.label_means.unbind(dim=1),
            *features.relation_labels[..., :-1].unbind(dim=1),
        ]
        if self.reads_knn_labels:
            class_columns += [
                inputs.knn_operator @ stacked[0],
                *features.knn_label_means.unbind(dim=1),
            ]
        base_scores = features.member_scores[self.stacked_members[-1]]
        candidate_count = min(self.candidate_count, features.task.score_count)

        def read_candidates(rows: RowIndex) -> tuple[Tensor, Tensor, NDArray]:
            values = torch.stack([matrix[rows] for matrix in class_columns], dim=2)
            probabilities = (BASE_SCALE * base_scores[rows]).softmax(dim=1)
            candidates = (probabilities + values.mean(dim=2)).topk(candidate_count).indices
            selected = values.take_along_dim(candidates[..., None], dim=1)
            best, second = values.topk(2, dim=1).values.split(1, dim=1)
            margins = selected - torch.where(selected == best, second, best)
            node_columns = [inputs.structural_features[rows], inputs.nonzero_counts[rows]]
            columns = [
                selected,
                margins,
                features.prior[candidates][..., None],
                candidates[..., None].float(),
                torch.cat(node_columns, dim=1)[:, None].expand(-1, candidate_count, -1),
            ]
            return probabilities, candidates, torch.cat(columns, dim=2).flatten(0, 1).cpu().numpy()

        return read_candidates

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        read_candidates = self._build_reader(features)

        def build_dataset(target: Target) -> Any:
            probabilities, candidates, table = read_candidates(get_nodes(target))
            weights = None if target.weights is None else target.weights.cpu().numpy()
            return import_lightgbm().Dataset(
                table,
                (candidates == target.labels[:, None]).ravel().cpu().numpy(),
                weight=None if weights is None else weights.repeat(candidates.shape[1]),
                init_score=_get_logits(probabilities, candidates).ravel().cpu().numpy(),
            )

        train = sample_targets(targets.train, MAX_NODE_COUNT)
        parameters = build_parameters("cross_entropy", self.lr, len(train.labels))
        parameters["feature_fraction"] = 0.4
        datasets = build_dataset(train), build_dataset(targets.validation)
        return {"model": train_booster(parameters, self.rounds, *datasets)}

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> Tensor:
        read_candidates = self._build_reader(features)
        predict = load_predictor(state["model"])

        def score_rows(rows: RowIndex) -> Tensor:
            probabilities, candidates, table = read_candidates(rows)
            residuals = features.inputs.to_tensor(predict(table)).view_as(candidates)
            corrected = (_get_logits(probabilities, candidates) + residuals).sigmoid()
            return probabilities.scatter(1, candidates, corrected).clamp(min=MIN_PROBABILITY).log()

        return features.score_rows(score_rows)


def _get_logits(probabilities: Tensor, candidates: Tensor) -> Tensor:
    return probabilities.gather(1, candidates).logit(MIN_PROBABILITY)
