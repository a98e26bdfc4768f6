"""Preprocessing of gene expression: count normalisation, variable genes, and matching by name.

The values equal those of scanpy's `normalize_total`, `log1p` and `highly_variable_genes`. scanpy
is not used because it requires h5py and numba, and cannot apply a fitted selection to new data.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray

from amgcn.data.column_statistics import map_values, sum_columns
from amgcn.data.dataset import Dataset
from amgcn.data.encoding import subtract_row
from amgcn.data.values import match_values
from amgcn.runtime.arrays import Index, Matrix, get_stored_values
from amgcn.runtime.errors import InputError, format_examples
from amgcn.runtime.scratch import iterate_slices
from amgcn.settings.source import format_spatial_option

logger = logging.getLogger(__name__)

ENTRIES_PER_BLOCK = 2**20
MIN_TABLE_GENES = 20  # a table with fewer numeric columns is not assumed to hold expression
MIN_COUNT_GENE_FRACTION = 0.8  # of the columns; above it, the non-integer ones are reported
MIN_SHARED_GENE_FRACTION = 0.5
MIN_EXPRESSING_CELLS = 3  # for a gene to be selected as variable
MEAN_BIN_COUNT = 20
MAX_LOG_VALUE = 30  # larger values are not logarithms


def iterate_blocks(matrix: Matrix) -> Iterator[Matrix]:
    """Yield consecutive row blocks of `matrix`, each of about `ENTRIES_PER_BLOCK` stored values."""
    row_count = matrix.shape[0]
    block_size = ENTRIES_PER_BLOCK * row_count // max(get_stored_values(matrix).size, 1)
    for rows in iterate_slices(row_count, max(block_size, 1)):
        yield matrix[rows]


def resembles_expression(matrix: Matrix) -> bool:
    """Return whether a table's numeric columns are many, complete and non-negative."""
    return matrix.shape[1] >= MIN_TABLE_GENES and bool(matrix.min() >= 0)


def _find_non_count_columns(matrix: Matrix) -> NDArray:
    """Return a mask of the columns that have a value other than a non-negative integer."""
    is_invalid = np.zeros(matrix.shape[1], bool)
    for block in iterate_blocks(matrix):
        flags = map_values(block, lambda values: (values < 0) | (values != np.rint(values)))
        is_invalid |= sum_columns(flags) > 0
    return is_invalid


def _detect_counts(dataset: Dataset) -> bool:
    """Return whether the features are non-negative integers, other than only 0 and 1."""
    is_invalid = _find_non_count_columns(dataset.features)
    if is_invalid.any() and 1 - is_invalid.mean() >= MIN_COUNT_GENE_FRACTION:
        logger.info(
            f"{dataset.name}: only {format_examples(compress(dataset.columns or [], is_invalid))} "
            "have values that are not counts; if the other columns are raw counts, exclude these, "
            f"or pass {format_spatial_option('raw_counts', 'yes')}"
        )
    return bool(not is_invalid.any() and dataset.features.max() > 1)


def _scale_totals(counts: Matrix, target_total: float) -> Matrix:
    """Scale each non-zero row of `counts` to a sum of `target_total`."""
    totals = sum_columns(counts.T)
    factors = (target_total / np.where(totals > 0, totals, 1)).astype(np.float32)
    if sp.issparse(counts):
        return map_values(counts, lambda values: values * factors.repeat(np.diff(counts.indptr)))
    return counts * factors[:, None]


def _select_variable_genes(blocks: Iterator[Matrix], row_count: int, gene_count: int) -> Index:
    """Return the sorted indices of up to `gene_count` genes with the highest dispersion.

    As in Seurat (Satija et al., 2015), log(variance / mean) is standardised among genes with a
    similar mean. `blocks` are the row blocks of a non-negative matrix on a linear scale.
    """
    moments: Any = 0
    for block in blocks:
        squares = map_values(block, lambda values: np.square(values, dtype=np.float64))
        is_expressed = map_values(block, lambda values: values > 0)
        moments += np.array([sum_columns(part) for part in (block, squares, is_expressed)])
    sums, square_sums, cell_counts = moments
    means = sums / row_count
    variances = (square_sums - row_count * means**2) / max(row_count - 1, 1)
    genes = np.flatnonzero((cell_counts >= MIN_EXPRESSING_CELLS) & (variances > 0))
    if not len(genes):
        return np.arange(gene_count)
    dispersions = np.log(variances[genes] / means[genes])
    log_means = np.log1p(means[genes])
    bin_edges = np.linspace(log_means.min(), log_means.max(), MEAN_BIN_COUNT + 1)
    bins = np.searchsorted(bin_edges[1:-1], log_means)
    scores = np.ones(len(genes))  # the score of a gene that is alone in its bin
    for bin_index in np.unique(bins):
        values = dispersions[bins == bin_index]
        if len(values) > 1:
            scores[bins == bin_index] = (values - values.mean()) / (values.std(ddof=1) or 1)
    return np.sort(genes[np.argsort(-scores, kind="stable")[:gene_count]])


@dataclass
class ExpressionTransform:
    """A fitted normalisation and gene selection, which applies to any section.

    Attributes
    ----------
    genes : list of str
        All genes of the training data. A cell's total count is the sum over these.
    selected : ndarray of shape (n_selected,)
        The indices in `genes` of the output columns.
    target_total : float or None
        The total to which each cell's counts are scaled before log(1 + x): the median total in
        training. None if the values are already normalised.
    count_shares : ndarray of shape (n_genes,)
        Each gene's fraction of all counts, which corrects the total if genes are absent.
    means : ndarray of shape (n_selected,)
        The mean output of each selected gene, which is imputed if the gene is absent.
    has_integers : bool
        Whether the training data was recognised as counts from its values.
    """

    genes: list[str]
    selected: Index
    target_total: float | None
    count_shares: NDArray
    means: NDArray
    has_integers: bool

    @classmethod
    def fit(cls, dataset: Dataset) -> Self:
        """Fit the transform to the features of `dataset`, as `dataset.expression` specifies."""
        assert dataset.expression and dataset.columns
        raw_counts, max_genes = dataset.expression
        matrix = dataset.features
        if np.isnan(matrix.min()):
            raise InputError(f"{dataset.name} has missing (NaN) expression values")
        gene_count = matrix.shape[1]
        has_integers = _detect_counts(dataset)
        has_negative = matrix.min() < 0
        if raw_counts == "yes" and (has_negative or not matrix.max()):
            raise InputError(
                f"{format_spatial_option('raw_counts', 'yes')} requires non-negative values that "
                f"are not all 0, but {dataset.name} has a minimum of {matrix.min():g}",
                parameter="raw_counts",
                value=raw_counts,
            )
        transform = cls(
            genes=dataset.columns,
            selected=np.arange(gene_count),
            target_total=None,
            count_shares=np.zeros(gene_count),
            means=np.zeros(gene_count),
            has_integers=has_integers,
        )
        if raw_counts == "yes" or (raw_counts == "auto" and has_integers):
            transform._fit_totals(dataset)
        else:
            logger.info(f"{dataset.name}: the expression values are taken as already normalised")
        if 0 < max_genes < gene_count and not has_negative:
            blocks = transform._iterate_linear_blocks(matrix)
            transform.selected = _select_variable_genes(blocks, dataset.node_count, max_genes)
            logger.info(
                f"{dataset.name}: selected the {len(transform.selected):,} most variable of "
                f"{gene_count:,} genes (see {format_spatial_option('max_genes')})"
            )
        sums = sum(map(sum_columns, transform.transform_blocks(dataset)))
        transform.means = np.asarray(sums) / dataset.node_count
        return transform

    def _fit_totals(self, dataset: Dataset) -> None:
        totals = np.concatenate([sum_columns(rows.T) for rows in iterate_blocks(dataset.features)])
        self.target_total = float(np.median(totals[totals > 0]))
        self.count_shares = sum(map(sum_columns, iterate_blocks(dataset.features))) / totals.sum()
        logger.info(
            f"{dataset.name}: raw counts; each cell is scaled to the median total, "
            f"{self.target_total:,.6g}, and transformed by log(1 + x)"
        )
        if not totals.all():
            logger.info(f"{dataset.name}: {(totals == 0).sum():,} cell(s) have no counts")

    def _iterate_linear_blocks(self, matrix: Matrix) -> Iterator[Matrix]:
        """Yield the normalised row blocks of the training `matrix`, without the logarithm."""
        is_logarithmic = matrix.max() <= MAX_LOG_VALUE
        for block in iterate_blocks(matrix):
            if self.target_total:
                yield _scale_totals(block, self.target_total)
            else:
                yield map_values(block, np.expm1) if is_logarithmic else block

    @property
    def selected_genes(self) -> list[str]:
        """The names of the output columns."""
        return [self.genes[index] for index in self.selected]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in model.pt."""
        return {
            "genes": self.genes,
            "selected": torch.tensor(self.selected),
            "target_total": self.target_total,
            "count_shares": torch.tensor(self.count_shares),
            "means": torch.tensor(self.means),
            "has_integers": self.has_integers,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Create the transform from `stored`, a result of `to_dict`."""
        return cls(
            genes=stored["genes"],
            selected=stored["selected"].numpy(),
            target_total=stored["target_total"],
            count_shares=stored["count_shares"].numpy(),
            means=stored["means"].numpy(),
            has_integers=stored["has_integers"],
        )

    def check_values(self, dataset: Dataset) -> None:
        """Raise `InputError` if only one of `dataset` and the training data holds raw counts.

        Also log the selected genes that `dataset` lacks.
        """
        columns = self._match_genes(dataset)
        has_non_counts = _find_non_count_columns(dataset.features)[columns[columns >= 0]].any()
        advice = f"see {format_spatial_option('expression_layer')}"
        if self.target_total and self.has_integers and has_non_counts:
            raise InputError(
                f"the model was trained on raw counts, but {dataset.name} has values that are not "
                f"non-negative integers; pass its raw counts ({advice})"
            )
        is_counts = not has_non_counts and dataset.features.max() > 1
        if not self.target_total and not self.has_integers and is_counts:
            raise InputError(
                f"the model was trained on normalised values, but {dataset.name} has raw counts; "
                f"normalise it as the training data was ({advice})"
            )
        is_absent = columns[self.selected] < 0
        if is_absent.any():
            logger.info(
                f"{dataset.name} lacks {is_absent.sum():,} of the model's {len(is_absent):,} genes "
                f"({format_examples(compress(self.selected_genes, is_absent), 3)}), which are "
                "imputed with their means in training"
            )

    def _match_genes(self, dataset: Dataset) -> Index:
        """Return the column of `dataset` for each of `genes`, or -1 if it is absent."""
        if dataset.columns is None:
            raise InputError(
                f"the model matches genes by name, but the columns of {dataset.name} have no names"
            )
        columns = match_values(self.genes, dataset.columns)
        is_absent = columns[self.selected] < 0
        if 1 - is_absent.mean() < MIN_SHARED_GENE_FRACTION:
            raise InputError(
                f"{dataset.name} has only {(~is_absent).sum():,} of the model's "
                f"{len(is_absent):,} genes, but at least {MIN_SHARED_GENE_FRACTION:.0%} are "
                f"required. It lacks {format_examples(compress(self.selected_genes, is_absent), 3)}"
                f"; its own genes are {format_examples(dataset.columns, 3)}. Check that both use "
                "the same identifiers, or train on the shared genes"
            )
        return columns

    def transform_blocks(self, dataset: Dataset, rows: Index | None = None) -> Iterator[Matrix]:
        """Yield the normalised selected genes of `dataset`, in blocks of `rows` (default: all).

        Yields
        ------
        ndarray or csr_array of shape (n_block_rows, n_selected)
            Sparse if `dataset.features` is.
        """
        columns = self._match_genes(dataset)
        is_present = columns >= 0
        is_absent = ~is_present[self.selected]
        gene_count = len(self.genes)
        # This matrix orders the columns like `genes`, with zeros for the absent ones.
        selector = sp.csr_array(
            (np.ones(is_present.sum(), np.float32), (columns[is_present], is_present.nonzero()[0])),
            shape=(dataset.features.shape[1], gene_count),
        )
        is_aligned = np.array_equal(columns, np.arange(dataset.features.shape[1]))
        present_share = 1 - self.count_shares[~is_present].sum()
        for block in iterate_blocks(dataset.features if rows is None else dataset.features[rows]):
            if not is_aligned:
                block = block @ selector
            if self.target_total:
                block = _scale_totals(block, self.target_total * present_share)
                block = map_values(block, np.log1p)
            if len(self.selected) < gene_count:
                block = block[:, self.selected]
            if is_absent.any():
                block = subtract_row(block, np.where(is_absent, -self.means, 0).astype(np.float32))
            yield block.sorted_indices() if sp.issparse(block) else block
