"""`NodeEncoder`, the preprocessing of typed nodes. It reads no link, and is saved with a model."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from amgcn.data.links.dataset import LinkDataset
from amgcn.data.preparation import Preparation
from amgcn.data.preparation_fitting import fit_preparation
from amgcn.data.tfidf import normalise_rows
from amgcn.data.values import match_values
from amgcn.kernels.matrices import to_fastest_layout
from amgcn.runtime.arrays import Index, Matrix, build_csr
from amgcn.runtime.errors import InputError

# A type with more nodes is identified by random vectors, since each one-hot column has weights.
MAX_ONE_HOT_COUNT = 50_000
RANDOM_VECTOR_SIZE = 64


class ColumnBlock(NamedTuple):
    """The part of a feature matrix that holds the prepared columns of one node type."""

    node_type: str
    rows: range
    columns: range

    def select_entries(self, features: Matrix) -> Matrix:
        """Return this block of `features`, without a copy if it is all of them."""
        if features.shape == (len(self.rows), len(self.columns)):
            return features
        rows = features[self.rows.start : self.rows.stop]
        return to_fastest_layout(rows[:, self.columns.start : self.columns.stop])


@dataclass
class NodeEncoder:
    """A fitted transformation from the nodes of a `LinkDataset` to a network's input matrix.

    Each type has its own columns: the prepared columns of its table, then its identity columns,
    then a constant if there are several types.

    Attributes
    ----------
    preparations : dict of str to Preparation or None
        By type; None for a type without usable columns.
    identities : dict of str to list of str
        The training ids of each type that has no usable columns or has a similarity matrix. Its
        identity columns hold a node's similarity to each of these nodes, which is 1 to itself.
    has_link_columns : bool
        Whether a network's input also has each node's degree and links; see `encode_neighbours`.
    """

    preparations: dict[str, Preparation | None]
    identities: dict[str, list[str]]
    has_link_columns: bool

    @classmethod
    def fit(cls, dataset: LinkDataset, mode: str, robust: bool) -> Self:
        """Fit the transformation to `dataset`; see `fit_preparation` for `mode` and `robust`."""
        similar_types = {edges.source_type for edges in dataset.context if edges.is_similarity}
        encoder = cls(dict.fromkeys(dataset.nodes), {}, dataset.node_count <= MAX_ONE_HOT_COUNT)
        for name, nodes in dataset.nodes.items():
            if nodes.features.shape[1]:
                encoder.preparations[name] = fit_preparation(nodes, mode, robust)
            elif nodes.column_count:
                with suppress(InputError):  # No category or word occurs twice.
                    encoder.preparations[name] = fit_preparation(nodes, mode, robust)
            if encoder.preparations[name] is None or name in similar_types:
                encoder.identities[name] = nodes.ids.tolist()
        return encoder

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        preparations = {
            name: preparation and preparation.to_dict()
            for name, preparation in self.preparations.items()
        }
        return {
            "preparations": preparations,
            "identities": self.identities,
            "link_columns": self.has_link_columns,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        preparations = {
            name: values and Preparation.from_dict(values)
            for name, values in stored["preparations"].items()
        }
        return cls(preparations, stored["identities"], stored["link_columns"])

    def find_training_rows(self, dataset: LinkDataset, node_type: str) -> Index:
        """Return the index in `identities[node_type]` of each node of that type, or -1."""
        return match_values(dataset.nodes[node_type].ids.tolist(), self.identities[node_type])

    def transform(
        self, dataset: LinkDataset, similarity: sp.csr_array
    ) -> tuple[Matrix, list[ColumnBlock]]:
        """Compute the input matrix.

        Parameters
        ----------
        dataset : LinkDataset
            It has the types of the training data, in their order.
        similarity : csr_array of shape (n_nodes, n_nodes)
            Each node's similarities to its nearest nodes, in [0, 1].

        Returns
        -------
        features : {ndarray, csr_array} of shape (n_nodes, n_features)
        blocks : list of ColumnBlock
            One for each type that has prepared columns.
        """
        matrices = []
        blocks = []
        column_count = 0
        for name, preparation in self.preparations.items():
            rows = dataset.ranges[name]
            parts = []
            if preparation:
                parts.append(preparation.transform(dataset.nodes[name]))
                columns = range(column_count, column_count + parts[0].shape[1])
                blocks += [ColumnBlock(name, rows, columns)] if columns else []
            if name in self.identities:
                within_type = similarity[rows.start : rows.stop, rows.start : rows.stop]
                parts.append(self._encode_identities(dataset, name, within_type))
            if len(self.preparations) > 1 or not parts[0].shape[1]:
                parts.append(np.ones((len(rows), 1), np.float32))
            matrices.append(parts[0] if len(parts) == 1 else sp.hstack(list(map(build_csr, parts))))
            column_count += matrices[-1].shape[1]
        features = matrices[0] if len(matrices) == 1 else sp.block_diag(matrices, format="csr")
        return to_fastest_layout(features.astype(np.float32, copy=False)), blocks

    def encode_neighbours(self, dataset: LinkDataset) -> sp.csr_array | None:
        """Return the matrix whose row v marks v in the link columns of v's neighbours.

        It has a column for each id in `identities`, and is None without `has_link_columns`.
        """
        if not self.has_link_columns:
            return None
        blocks = [
            self._encode_one_hot(dataset, name)
            if name in self.identities
            else sp.csr_array((nodes.node_count, 0), dtype=np.float32)
            for name, nodes in dataset.nodes.items()
        ]
        return build_csr(sp.block_diag(blocks, format="csr"))

    def _encode_one_hot(self, dataset: LinkDataset, node_type: str) -> sp.csr_array:
        training_rows = self.find_training_rows(dataset, node_type)
        nodes = np.flatnonzero(training_rows >= 0)
        return build_csr(
            (np.ones(len(nodes), np.float32), (nodes, training_rows[nodes])),
            (len(training_rows), len(self.identities[node_type])),
        )

    def _encode_identities(
        self, dataset: LinkDataset, node_type: str, similarity: sp.csr_array
    ) -> Matrix:
        one_hot = self._encode_one_hot(dataset, node_type)
        training_count = one_hot.shape[1]
        encoded = normalise_rows(one_hot + similarity @ one_hot)
        if training_count <= MAX_ONE_HOT_COUNT:
            return encoded
        # Unlike a `Generator`'s, the stream of `RandomState` is the same in every NumPy release.
        signs = np.random.RandomState(0).randint(2, size=(training_count, RANDOM_VECTOR_SIZE))
        return encoded @ (2 * signs.astype(np.float32) - 1)
