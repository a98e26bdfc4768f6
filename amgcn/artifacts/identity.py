"""Sketches and hashes that test whether the nodes of new data are those of the training graph.

Equal ids do not prove that: tissue sections, meshes and exports reuse ids. Nodes with equal ids are
therefore compared through a CountSketch of the training nodes (Charikar, Chen and Farach-Colton,
2002). Each entry sums bounded values of many nodes with random signs, so it discloses no node's
values.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.column_statistics import map_values
from amgcn.runtime.arrays import Index, Matrix
from amgcn.runtime.scratch import iterate_row_blocks

PROJECTION_COUNT = 8
MIN_BUCKET_SIZE = 16  # nodes
MAX_BUCKET_COUNT = 256
MIN_COSINE = 0.9  # between two nearly equal sketches
MIN_CORRELATION = 0.5  # between the values of matching nodes


class Similarity(NamedTuple):
    """The result of `Sketch.compute_similarity`.

    Attributes
    ----------
    is_nearly_equal : bool
        Whether the two sketches are significantly closer than those of unrelated nodes.
    correlation : float
        The estimated correlation between the nodes and their candidate training nodes.
    standard_error : float
        That of `correlation`.
    """

    is_nearly_equal: bool
    correlation: float
    standard_error: float

    def is_similar(self, z_score: float) -> bool:
        """Return whether the nodes match, with a margin of `z_score` standard errors."""
        lower_bound = self.correlation - z_score * self.standard_error
        return self.is_nearly_equal or lower_bound > MIN_CORRELATION

    @property
    def is_unrelated(self) -> bool:
        """Whether the correlation is low, and at least 3 standard errors below 1."""
        return self.correlation < min(MIN_CORRELATION, 1 - 3 * self.standard_error)


@dataclass
class Sketch:
    """The CountSketch of an array of shape (n_nodes, n_columns) about the training graph."""

    node_count: int
    mean: list[float]  # per column
    std: list[float]  # per column
    sums: list[list[float]]  # (n_buckets, n_columns)

    @classmethod
    def fit(cls, values: NDArray) -> Self:
        """Create the sketch of `values`, of shape (n_nodes, n_columns)."""
        values = values.astype(np.float64)
        std = values.std(axis=0)
        std[std == 0] = 1
        sketch = cls(len(values), values.mean(axis=0).tolist(), std.tolist(), sums=[])
        sketch.sums = sketch._sum_buckets(values, np.arange(len(values)))[0].tolist()
        return sketch

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        return {
            "node_count": self.node_count,
            "mean": self.mean,
            "deviation": self.std,
            "sums": self.sums,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Create the sketch from `stored`, a result of `to_dict`."""
        return cls(stored["node_count"], stored["mean"], stored["deviation"], stored["sums"])

    def _sum_buckets(self, values: NDArray, rows: Index) -> tuple[NDArray, NDArray, Index]:
        """Return the sums per bucket, the signed terms per node, and each node's bucket."""
        bucket_count = int(np.clip(self.node_count // MIN_BUCKET_SIZE, 1, MAX_BUCKET_COUNT))
        signs = np.random.RandomState(0).randint(2, size=self.node_count, dtype=np.int8) * 2 - 1
        terms = np.tanh((values - self.mean) / self.std) * signs[rows, None]
        buckets = rows % bucket_count
        sums = [np.bincount(buckets, column, bucket_count) for column in terms.T]
        return np.array(sums).reshape(-1, bucket_count).T, terms, buckets

    def compute_similarity(
        self, values: NDArray, rows: Index, columns: list[int] | slice = slice(None)
    ) -> Similarity:
        """Estimate the similarity of some nodes to their candidate training nodes.

        Parameters
        ----------
        values : ndarray of shape (n_candidates, n_columns)
        rows : ndarray of shape (n_candidates,)
            Each candidate's row in the training graph.
        columns : list of int or slice, default: all
            The columns to compare.
        """
        sums, terms, buckets = self._sum_buckets(values, rows)
        sums = sums[:, columns]
        terms = terms[:, columns]
        training_sums = np.array(self.sums)[:, columns]
        energy = np.sum(terms**2)
        if energy < 1e-12 or not training_sums.any():  # constant values carry no information
            return Similarity(is_nearly_equal=False, correlation=0.0, standard_error=np.inf)
        inner_product = np.sum(sums * training_sums)
        # Correlated columns contribute fewer degrees of freedom.
        degrees_of_freedom = len(training_sums) * energy**2 / np.sum((terms.T @ terms) ** 2)
        norm_product = max(np.linalg.norm(sums) * np.linalg.norm(training_sums), 1e-12)
        cosine = np.clip(inner_product / norm_product, 0, 1)
        p_value = (1 - cosine**2) ** ((int(degrees_of_freedom + 0.01) - 1) / 2)
        is_exact = np.allclose(sums, training_sums, atol=1e-3)
        # For unrelated nodes, each node's contribution to the inner product has a random sign.
        contributions = (terms * training_sums[buckets]).sum(axis=1)
        observed_error = np.linalg.norm(contributions) / energy
        expected_error = (degrees_of_freedom * len(rows) / self.node_count) ** -0.5
        return Similarity(
            is_nearly_equal=bool(is_exact or (cosine > MIN_COSINE and p_value < 1e-3)),
            correlation=inner_product / energy,
            standard_error=max(observed_error, expected_error),
        )


def project_features(features: Matrix) -> NDArray:
    """Project the prepared `features` on `PROJECTION_COUNT` fixed random directions."""
    directions = np.random.RandomState(0).randn(features.shape[1], PROJECTION_COUNT)
    return np.asarray(features @ directions.astype(np.float32))


def hash_rows(features: Matrix) -> Index:
    """Compute a 64-bit hash of each row of float32 `features`, equal for dense and sparse input."""
    factors = np.random.RandomState(0).randint(2**63, size=features.shape[1], dtype=np.int64) | 1

    def hash_block(block: Matrix) -> Index:
        # Adding 0 turns -0.0 into 0.0, which has other bits.
        return map_values(block, lambda values: (values + np.float32(0)).view(np.int32)) @ factors

    if sp.issparse(features):
        return hash_block(features)
    return np.concatenate([hash_block(features[rows]) for rows in iterate_row_blocks(features)])


def compute_keyed_order(features: Matrix) -> tuple[str, Index] | None:
    """Compute a digest and an order of the rows of `features` that depend only on the set of rows.

    The order is shuffled with a key that is derived from all rows, so storing it discloses no
    feature values.

    Returns
    -------
    (digest, order) : (str, ndarray of shape (n_nodes,)), or None if two rows are equal
    """
    hashes = hash_rows(features)
    order = np.argsort(hashes)
    if not np.diff(hashes[order]).all():
        return None
    key = hashlib.sha256(hashes[order]).digest()
    permutation = np.random.RandomState(np.frombuffer(key, np.uint32)).permutation(len(order))
    return hashlib.sha256(key).hexdigest(), order[permutation]
