"""The base class of the tree members, which builds their input table."""

import math
from dataclasses import dataclass
from typing import override

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from amgcn.methods.ensemble.inputs import LATENT_SIZE, SAMPLE_SIZE
from amgcn.methods.ensemble.label_features import LabelFeatures
from amgcn.methods.ensemble.member import EnsembleMember
from amgcn.methods.ensemble.streaming import NodeMatrix, RowIndex, RowReader


@dataclass(frozen=True)
class TabularMember(EnsembleMember):
    """A member that learns from a table with one row for each node.

    Parameters
    ----------
    component_count : int, default=32
        Number of SVD components of wide features in the table.
    raw_column_count : int, default=16
        Number of untransformed columns of wide features in the table.
    reads_knn_labels : bool, default=False
        Whether the table includes the label means in the kNN graph.
    """

    component_count: int = 32
    raw_column_count: int = 16
    reads_knn_labels: bool = False

    @override
    def estimate_memory(self, features: LabelFeatures) -> float:
        graph_count = len(features.inputs.graphs)
        return features.inputs.node_count * (
            (6 + 2 * graph_count) * features.task.score_count + 100
        )

    def select_columns(self, features: LabelFeatures) -> Tensor:
        """Return the indices of the raw feature columns to include in the table.

        Of wide features, these are the columns most associated with the training labels.
        """
        x = features.problem.features
        if not features.inputs.is_wide:
            return torch.arange(x.shape[1])
        nodes = np.flatnonzero(features.folds >= 0)
        nodes = nodes[:: math.ceil(len(nodes) / SAMPLE_SIZE)]
        x = x[nodes]
        centred_labels = features.label_matrix[torch.from_numpy(nodes), :-1] - features.prior
        squared_norms = (x.power(2) if sp.issparse(x) else x**2).sum(axis=0)
        covariances = torch.as_tensor(x.T @ centred_labels.cpu().numpy())
        relevance = covariances.square().sum(dim=1) / torch.as_tensor(squared_norms + 1e-12)
        column_count = self.raw_column_count
        # A few standardised columns among counts or indicators may matter only in combination.
        is_signed = torch.as_tensor((x < 0).sum(axis=0) > 0)
        if is_signed.sum() <= LATENT_SIZE:
            relevance[is_signed] = torch.inf
            column_count += int(is_signed.sum())
        return relevance.argsort(descending=True, stable=True)[:column_count].clone()

    def build_table(self, features: LabelFeatures, raw_columns: Tensor) -> RowReader:
        """Return the function from nodes to table rows, given the result of `select_columns`."""
        inputs = features.inputs
        x = inputs.get_unscaled_features(self.component_count)
        predictions = [features.member_scores[name] for name in self.stacked_members]
        if features.task.is_single_label:
            predictions = [scores.softmax(dim=1) for scores in predictions]
        blocks: list[Tensor | NodeMatrix] = [x, *predictions, inputs.nonzero_counts[:, :1]]
        if inputs.has_edges and self.input_scope == "both":
            key = "unscaled", x.shape[1]
            blocks += [
                *inputs.get_neighbour_means(key, x),
                inputs.get_two_hop_mean(key, x),
                inputs.nonzero_counts[:, 1:],
                inputs.structural_features,
                features.label_means.flatten(1),
                features.relation_labels.flatten(1),
                *(inputs.union_mean @ prediction for prediction in predictions[:1]),
            ]
            if inputs.use_costly_inputs:
                blocks += [inputs.neighbour_extremes, inputs.neighbour_structure]
        if self.reads_knn_labels:
            blocks.append(features.knn_label_means.flatten(1))
        column_indices = raw_columns.cpu().numpy()

        def read_rows(rows: RowIndex) -> Tensor:
            parts = [block[rows] for block in blocks]
            if inputs.is_wide:
                parts.insert(0, inputs.to_tensor(inputs.problem.features[rows][:, column_indices]))
            return torch.cat(parts, dim=1)

        return read_rows
