"""The user's own columns, and the model's input after some of their values are replaced."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.kernels.matrices import stack_columns
from amgcn.runtime.arrays import Index, Matrix, build_csr, to_dense
from amgcn.training.experiment import PreparedData

BACKGROUND_QUANTILES = np.array([1, 3, 5, 7]) / 8
MAX_SAMPLE_SIZE = 2000  # rows from which the quantiles are estimated


class RawRows(NamedTuple):
    """Rows of a dataset before preparation.

    Attributes
    ----------
    numbers : array or sparse array of shape (n_rows, n_numeric_columns)
    strings : dict of ndarray of shape (n_rows,)
        The categorical and text columns.
    """

    numbers: Matrix
    strings: dict[str, NDArray]

    def select_rows(self, rows: Index) -> RawRows:
        """Return the rows at the indices `rows`, which may repeat."""
        strings = {name: cells[rows] for name, cells in self.strings.items()}
        return RawRows(self.numbers[rows], strings)


class SourceColumns:
    """The columns of `inputs` as the user wrote them.

    A category, a text, a vector or a list of items is one column, however it is encoded.

    Attributes
    ----------
    names : list of str
    table : RawRows
        All rows.
    """

    def __init__(self, inputs: PreparedData) -> None:
        self.inputs = inputs
        dataset = inputs.dataset
        self.table = RawRows(dataset.features, dataset.categories | dataset.texts)
        numeric_names = dataset.columns or inputs.preparation.columns
        if not numeric_names or len(numeric_names) != dataset.features.shape[1]:
            numeric_names = [str(index) for index in range(dataset.features.shape[1])]
        sources = [_get_source_name(name, dataset.kinds) for name in numeric_names]
        present = dict.fromkeys([*sources, *self.table.strings])
        self.names = [*{name: None for name in dataset.kinds if name in present} | present]
        self._indices = {name: index for index, name in enumerate(self.names)}
        self._numeric_sources = np.array([self._indices[name] for name in sources], np.int64)

    @cached_property
    def background(self) -> RawRows:
        """One row per quantile: each column's typical values. A text is empty in all of them."""
        dataset = self.inputs.dataset
        sample_size = min(dataset.node_count, MAX_SAMPLE_SIZE)
        rows = np.random.default_rng(0).choice(dataset.node_count, sample_size, replace=False)
        sample = self.table.select_rows(np.sort(rows))
        ranks = (BACKGROUND_QUANTILES * sample_size).astype(int)
        # A column that is almost always zero has no other quantile, and is never made dense.
        is_frequent = (sample.numbers != 0).sum(axis=0) >= ranks[0]
        values = sample.numbers[:, is_frequent]
        numbers = np.zeros((len(ranks), len(is_frequent)), values.dtype)
        numbers[:, is_frequent] = np.sort(to_dense(values), axis=0)[ranks]  # NaN sorts last
        strings = {name: np.sort(sample.strings[name])[ranks] for name in dataset.categories}
        strings |= {name: np.full(len(ranks), "", object) for name in dataset.texts}
        return RawRows(build_csr(numbers) if sp.issparse(values) else numbers, strings)

    def compare_with_background(self, node: int) -> NDArray:
        """Return where `node` differs from the background, of shape (n_quantiles, n_columns)."""
        return self._compare_rows(self.background, self.table.select_rows(np.array([node])))

    def count_distinct_quantiles(self, group: Index) -> Counter[int]:
        """Return the background rows that differ in the columns `group`, with their counts."""
        # Quantiles are sorted, so a row equals an earlier one only if it equals its predecessor.
        is_new = np.append(True, self._background_changes[:, group].any(axis=1))
        return Counter(np.maximum.accumulate(is_new * np.arange(len(is_new))).tolist())

    @cached_property
    def _background_changes(self) -> NDArray:
        indices = np.arange(len(BACKGROUND_QUANTILES))
        background = self.background
        return self._compare_rows(
            background.select_rows(indices[1:]), background.select_rows(indices[:-1])
        )

    def _compare_rows(self, rows: RawRows, others: RawRows) -> NDArray:
        """Return where `rows` differ from `others`, of shape (n_rows, n_columns)."""
        is_different = np.zeros((rows.numbers.shape[0], len(self.names)), bool)
        indices, columns = np.nonzero(to_dense(rows.numbers) != to_dense(others.numbers))
        is_different[indices, self._numeric_sources[columns]] = True
        for name, cells in rows.strings.items():
            is_different[:, self._indices[name]] = cells != others.strings[name]
        return is_different

    def compute_relevance(self, rows: Index, targets: NDArray) -> NDArray:
        """Return each column's squared covariance with `targets` on `rows`, over its mean square.

        This only orders the columns for screening. Categories and texts come first.
        """
        numbers = sp.csr_array(self.table.numbers[rows])
        numbers.data = np.nan_to_num(numbers.data)
        covariances = numbers.T @ (targets - targets.mean(axis=0))
        scores = (covariances**2).sum(axis=1) / (numbers.power(2).sum(axis=0) + 1e-12)
        relevance = np.bincount(self._numeric_sources, scores, len(self.names)).astype(float)
        relevance[[self._indices[name] for name in self.table.strings]] = np.inf
        return relevance

    def transform_replaced(
        self, rows: Index, donors: RawRows, groups: list[Index], group_indices: Index
    ) -> Matrix:
        """Return the model's input for `rows`, with some columns taken from `donors`.

        Parameters
        ----------
        rows : ndarray of shape (n_rows,)
            Node indices, which may repeat.
        donors : RawRows
            The replacement values, one row for each of `rows`.
        groups : list of ndarray
            Sets of column indices.
        group_indices : ndarray of shape (n_rows,)
            The group that is replaced in each row.

        Returns
        -------
        array or sparse array of shape (n_rows, n_features)
        """
        masks = np.zeros((len(groups), len(self.names)), bool)
        for mask, group in zip(masks, groups, strict=True):
            mask[group] = True
        original = self.table.select_rows(rows)
        numeric_masks = masks[:, self._numeric_sources]
        if sp.issparse(original.numbers):
            numbers = _filter_entries(original.numbers, ~numeric_masks, group_indices)
            numbers += _filter_entries(donors.numbers, numeric_masks, group_indices)
        else:
            numbers = np.where(numeric_masks[group_indices], donors.numbers, original.numbers)
        strings = {
            name: np.where(masks[group_indices, self._indices[name]], donors.strings[name], cells)
            for name, cells in original.strings.items()
        }
        return self._transform_rows(rows, RawRows(numbers, strings))

    def _transform_rows(self, rows: Index, values: RawRows) -> Matrix:
        dataset = self.inputs.dataset
        preparation = self.inputs.preparation
        table = replace(
            dataset,
            features=values.numbers,
            categories={name: values.strings[name] for name in dataset.categories},
            texts={name: values.strings[name] for name in dataset.texts},
            labels=dataset.labels[rows],
            graphs={},
            nodes=None,
            groups=None,
            coordinates=None,
            sections=None,
            splits=[],
        )
        features = replace(preparation, degree_statistics=[]).transform(table)
        if not preparation.degree_statistics:
            return features
        # The last columns are the degrees, which no replacement changes.
        return stack_columns(
            [features, self.inputs.features[rows][:, features.shape[1] :]], len(rows)
        )


def _get_source_name(name: str, kinds: dict[str, str]) -> str:
    """Return the table column that the numeric column `name`, such as ``tags[red]``, encodes."""
    if name in kinds:
        return name
    return next((source for source in kinds if name.startswith(f"{source}[")), name)


def _filter_entries(matrix: Matrix, masks: NDArray, mask_indices: Index) -> sp.csr_array:
    """Return the entries (i, j) of `matrix` for which ``masks[mask_indices[i], j]`` is true."""
    entries = sp.coo_array(matrix)
    is_selected = masks[mask_indices[entries.row], entries.col]
    coordinates = entries.row[is_selected], entries.col[is_selected]
    return build_csr((entries.data[is_selected], coordinates), matrix.shape)
