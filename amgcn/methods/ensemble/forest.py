"""The extremely randomised trees member, which outperforms boosting on noisy labels."""

import math
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
import torch.nn.functional as F

from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import FitTargets, State, get_nodes
from amgcn.methods.ensemble.streaming import RowIndex
from amgcn.methods.ensemble.table import TabularMember
from amgcn.runtime.deadline import should_stop_training
from amgcn.runtime.scratch import iterate_slices

PRIOR_WEIGHT = 0.03  # gives a non-zero probability to a class that no tree predicts
PREDICTION_BLOCK_SIZE = 512
TREES_PER_STEP = 50  # between checks of the deadline
MAX_SPLIT_COLUMNS = 128


@dataclass(frozen=True)
class Forest(TabularMember):
    """scikit-learn's extremely randomised trees, stored as tensors so that it loads without pickle.

    Parameters
    ----------
    trees : int, default=200
        Number of trees.
    min_leaf_size : int, default=8
        Minimum number of training nodes in a leaf. It is reduced for small training sets.
    column_fraction : float, default=0.5
        Fraction of the table's columns that is sampled for each split.
    """

    trees: int = 200
    min_leaf_size: int = 8
    column_fraction: float = 0.5

    @override
    def fit(self, features: LabelFeatures, targets: FitTargets) -> State:
        from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

        train = targets.train
        raw_columns = self.select_columns(features)
        table = self.build_table(features, raw_columns)(get_nodes(train)).cpu().numpy()
        # The Gini impurity equals the squared error of one-hot targets, and costs less.
        is_single_label = features.task.is_single_label
        forest = (ExtraTreesClassifier if is_single_label else ExtraTreesRegressor)(
            min_samples_leaf=min(self.min_leaf_size, len(table) // 80 + 1),
            max_features=min(math.ceil(self.column_fraction * table.shape[1]), MAX_SPLIT_COLUMNS),
            n_jobs=torch.get_num_threads(),
            random_state=int(torch.randint(2**31, ())),
            warm_start=True,
        )
        labels = train.labels.squeeze(-1).cpu().numpy()
        weights = None if train.weights is None else train.weights.cpu().numpy()
        for step in iterate_slices(self.trees, TREES_PER_STEP):
            forest.set_params(n_estimators=step.stop).fit(table, labels, weights)
            if should_stop_training():
                break
        # Concatenate the nodes of all trees. A leaf is its own child, so every path has one length.
        trees = [estimator.tree_ for estimator in forest.estimators_]
        sizes = np.array([tree.node_count for tree in trees])
        roots = sizes.cumsum() - sizes
        children = np.concatenate(
            [np.c_[tree.children_left, tree.children_right] for tree in trees]
        )
        indices = np.arange(len(children))[:, None]
        means = np.zeros((len(children), features.task.score_count), np.float32)
        means[:, forest.classes_ if is_single_label else slice(None)] = np.concatenate(
            [tree.value.reshape(tree.node_count, -1) for tree in trees]
        )
        arrays = {
            "roots": roots,
            "children": np.where(children < 0, indices, children + roots.repeat(sizes)[:, None]),
            "column": np.concatenate([tree.feature.clip(min=0) for tree in trees]),
            "cut": np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
            "means": means,
        }
        return {
            **{key: torch.as_tensor(arrays[key], device=train.labels.device) for key in arrays},
            "picked": raw_columns,
            "depth": max(int(tree.max_depth) for tree in trees),
        }

    @override
    def compute_scores(self, features: LabelFeatures, state: State) -> torch.Tensor:
        def traverse_trees(rows: torch.Tensor) -> torch.Tensor:
            indices = state["roots"].repeat(len(rows), 1)
            for _ in range(state["depth"]):
                is_right = rows.gather(1, state["column"].take(indices)) > state["cut"].take(
                    indices
                )
                indices = state["children"].take(2 * indices + is_right)
            return F.embedding_bag(indices, state["means"], mode="mean")

        def score_rows(rows: RowIndex) -> torch.Tensor:
            blocks = read_table(rows).split(PREDICTION_BLOCK_SIZE)
            means = torch.cat([traverse_trees(block) for block in blocks])
            return features.task.means_to_scores(torch.lerp(means, features.prior, PRIOR_WEIGHT))

        read_table = self.build_table(features, state["picked"])
        return features.score_rows(score_rows)
