"""The gradient-boosted trees member, from LightGBM."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch

from amgcn.methods.ensemble.boosting import (
    build_parameters,
    load_predictor,
    predict_raw_scores,
    train_booster,
)
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import (
    MAX_TRAINING_ENTRIES,
    FitTargets,
    State,
    get_nodes,
    sample_targets,
)
from amgcn.methods.ensemble.streaming import RowIndex, map_row_blocks
from amgcn.methods.ensemble.table import TabularMember
from amgcn.runtime.lightgbm_loader import import_lightgbm
from amgcn.tasks import MultiLabel

OBJECTIVES = {"classification": "multiclass", "multi-label": "cross_entropy", "regression": "l2"}


@dataclass(frozen=True)
class Trees(TabularMember):
    """Gradient-boosted decision trees.

    Parameters
    ----------
    rounds : int, default=1000
        Maximum number of boosting rounds.
    lr : float, default=0.1
        Learning rate.
    max_leaves : int, default=15
        Maximum number of leaves in a tree.
    column_fraction : float, default=0.2
        Fraction of the table's columns that is sampled for each tree.
    random_thresholds : bool, default=True
        Whether split thresholds are random, as in extremely randomised trees.
    base_member : str, default=""
        The one of `stacked_members` whose scores initialise the boosting.
    """

    stops_if_redundant = True

    rounds: int = 1000
    lr: float = 0.1
    max_leaves: int = 15
    column_fraction: float = 0.2
    random_thresholds: bool = True
    base_member: str = ""

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        lightgbm = import_lightgbm()
        task = features.task
        validation = targets.validation
        raw_columns = self.select_columns(features)
        read_table = self.build_table(features, raw_columns)
        validation_table = map_row_blocks(read_table, get_nodes(validation)).cpu().numpy()
        column_count = validation_table.shape[1]
        train = sample_targets(targets.train, MAX_TRAINING_ENTRIES // column_count)
        train_table = map_row_blocks(read_table, get_nodes(train)).cpu().numpy()
        parameters = build_parameters(OBJECTIVES[task.name], self.lr, len(train_table)) | {
            "num_class": task.score_count if task.is_single_label else 1,
            "num_leaves": self.max_leaves,
            "feature_fraction": min(1, max(self.column_fraction, 8 / column_count)),
        }
        if not self.random_thresholds:
            parameters |= {"extra_trees": False, "max_bin": 255}
        base_scores = self._compute_base_scores(features).cpu().numpy()

        def is_redundant(booster: Any) -> bool:
            if targets.fused_scores is None or isinstance(task, MultiLabel):
                return False
            residuals = predict_raw_scores(booster, validation_table)
            scores = base_scores[get_nodes(validation)] + residuals.reshape(len(residuals), -1)
            return targets.is_redundant(torch.from_numpy(scores).float(), progress=1)

        # One model for all classes, or one for each label.
        models = []
        for train_labels, validation_labels, initial_scores in zip(
            train.labels.reshape(len(train_table), -1).T.cpu().numpy(),
            validation.labels.reshape(len(validation_table), -1).T.cpu().numpy(),
            [base_scores] if task.is_single_label else base_scores.T,
            strict=True,
        ):
            train_set = lightgbm.Dataset(
                train_table,
                train_labels.copy(),
                weight=None if train.weights is None else train.weights.cpu().numpy(),
                init_score=initial_scores[train.rows.index],
            )
            validation_set = lightgbm.Dataset(
                validation_table,
                validation_labels.copy(),
                init_score=initial_scores[validation.rows.index],
            )
            models.append(
                train_booster(parameters, self.rounds, train_set, validation_set, is_redundant)
            )
        return {"picked": raw_columns, "models": models}

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> torch.Tensor:
        read_table = self.build_table(features, state["picked"])
        predictors = [load_predictor(model) for model in state["models"]]

        def compute_residuals(rows: RowIndex) -> torch.Tensor:
            table = read_table(rows).cpu().numpy()
            residuals = [predict(table) for predict in predictors]
            return features.inputs.to_tensor(np.column_stack(residuals))

        return features.score_rows(compute_residuals) + self._compute_base_scores(features)

    def _compute_base_scores(self, features: LabelFeatures) -> torch.Tensor:
        prior_scores = features.task.means_to_scores(features.prior)
        if self.base_member in self.stacked_members:
            return 0.7 * features.member_scores[self.base_member] + 0.3 * prior_scores
        return prior_scores.expand(features.inputs.node_count, -1)
