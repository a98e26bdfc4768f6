"""Fitting of a `Preparation` to the columns of a dataset, without its labels."""

import logging
from collections import Counter

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from amgcn.data.column_statistics import (
    ColumnStatistics,
    compute_indicator_scale,
    find_constant_columns,
    find_count_columns,
    fit_asinh_transforms,
    map_values,
    sum_columns,
)
from amgcn.data.dataset import Dataset
from amgcn.data.encoding import (
    build_adjacency_features,
    compute_log_degrees,
    compute_weight_unit,
)
from amgcn.data.expression import ExpressionTransform
from amgcn.data.precision import find_offset_columns
from amgcn.data.preparation import Preparation, stack_rows
from amgcn.data.tfidf import compute_idf, fit_vocabulary
from amgcn.data.typed.scaling import (
    BLOCK_NORM,
    ColumnLayout,
    count_derived_columns,
    plan_column_layout,
)
from amgcn.runtime.arrays import Matrix, get_stored_values
from amgcn.runtime.errors import InputError
from amgcn.runtime.scratch import iterate_row_blocks

logger = logging.getLogger(__name__)

SAMPLE_ROW_COUNT = 100_000  # the number of rows from which a large dense matrix is fitted
MAX_SAMPLE_ENTRIES = 2**27  # wide features get fewer rows, since the sample is held in memory
MAX_EXPRESSION_ENTRIES = 2**24  # of the sample from which the scales of genes are fitted
COMMON_SCALE_RATIO = 10  # sparse columns within this factor of the median scale share that scale


def fit_preparation(dataset: Dataset, mode: str, robust: bool = True) -> Preparation:
    """Fit a `Preparation` to all nodes of `dataset`.

    Parameters
    ----------
    dataset : Dataset
    mode : {"raw", "auto", "rows", "tfidf"}
    robust : bool
        If False, there are no asinh transforms, missing-value indicators, text columns or
        degrees. Constant columns, the scale of indicators and edge weights stay unchanged.
    """
    # A category that occurs once carries no information about other nodes.
    categories = {
        name: sorted(value for value, count in Counter(cells).items() if value and count > 1)
        for name, cells in dataset.categories.items()
    }
    texts = dataset.texts if robust else {}
    vocabularies = {name: fit_vocabulary(list(cells)) for name, cells in texts.items()}
    vocabularies = {name: terms for name, terms in vocabularies.items() if terms}
    has_features = bool(dataset.features.shape[1] or any(categories.values()) or vocabularies)
    if not (has_features or dataset.graphs):
        raise InputError(f"{dataset.name} has neither usable features nor edges")
    features = dataset.features if has_features else build_adjacency_features(dataset)
    columns = dataset.columns if has_features else dataset.ids.tolist()
    kinds = dataset.kinds
    expression = None
    if dataset.expression:
        expression = ExpressionTransform.fit(dataset)
        features = _sample_expression(expression, dataset)
        columns = expression.selected_genes
        kinds = kinds or dict.fromkeys(expression.genes, "number")
        mode = "raw" if mode == "raw" else "auto"
    preparation = Preparation(
        mode,
        columns,
        fill_values=np.zeros(features.shape[1]),
        shift=np.zeros(features.shape[1]),
        scale=np.ones(features.shape[1]),
        categories=categories,
        uses_adjacency_features=not has_features,
        kinds=kinds,
        vocabularies=vocabularies,
        normalises_edge_weights=robust,
        expression=expression,
        derived_column_count=count_derived_columns(dataset.type_schema),
    )
    if robust and dataset.directed:  # row normalisation hides the in- and out-degrees
        preparation.degree_statistics = [
            [float(values.mean()), float(values.std()) or 1.0]
            for values in compute_log_degrees(dataset)
        ]
    if robust:
        preparation.weight_units = {
            name: compute_weight_unit(graph) for name, graph in dataset.graphs.items()
        }
    layout = None
    if preparation.derived_column_count and mode != "raw" and not expression:
        layout = plan_column_layout(dataset)
    _fit_numeric(preparation, features, robust, layout)
    return preparation


def _fit_numeric(
    preparation: Preparation, features: Matrix, robust: bool, layout: ColumnLayout | None
) -> None:
    sample = _sample_rows(features)
    is_scaled = preparation.mode != "raw"
    if is_scaled:
        for column in find_offset_columns(sample).tolist():
            values = sample[:, [column]].toarray() if sp.issparse(sample) else sample[:, column]
            preparation.offsets.append([float(column), float(np.nanmedian(values))])
    sample = preparation.subtract_offsets(sample)
    statistics = ColumnStatistics.from_matrix(sample)
    is_count = np.zeros(sample.shape[1], bool)
    if layout:
        for block in layout.item_blocks:
            is_count[block["columns"]] = True
    elif preparation.mode in ("rows", "tfidf"):
        is_count = find_count_columns(statistics)
        if is_count.any() and not robust:  # a term in every row is not dropped as constant
            is_count |= statistics.is_binary
    if robust and is_scaled:
        preparation.asinh_transforms = fit_asinh_transforms(sample, statistics, ~is_count)
        sample = preparation.apply_asinh(sample)
    if np.isnan(get_stored_values(sample)).any():
        _fit_imputation(preparation, sample, features.shape[0], robust)
    if is_scaled and not is_count.all():
        _fit_scales(preparation, preparation.impute_missing(sample), ~is_count)
        if robust and not preparation.uses_adjacency_features:
            preparation.constant_columns = find_constant_columns(features, statistics, ~is_count)
    if layout:
        _fit_layout(preparation, layout, statistics, is_count)
        return
    if robust and is_scaled:
        _fit_indicator_scale(preparation, statistics, is_count)
    if is_count.any():
        preparation.row_norm = 1 if preparation.mode == "rows" else 2
        if preparation.mode == "tfidf":
            idf = compute_idf(statistics.nonzero_counts, statistics.row_count)
            preparation.scale = np.where(is_count, idf, preparation.scale)
        if not is_count.all():
            preparation.count_columns = np.flatnonzero(is_count).tolist()
            logger.info(
                f"{is_count.sum():,} of the {len(is_count):,} numeric columns are counts or "
                "indicators, and are normalised together"
            )


def _fit_layout(
    preparation: Preparation, layout: ColumnLayout, statistics: ColumnStatistics, is_item: NDArray
) -> None:
    """Weight the items by their IDF, and scale the other columns as `layout` specifies."""
    idf = compute_idf(statistics.nonzero_counts, statistics.row_count)
    # An item that occurs once carries no information about other nodes.
    is_rare = is_item & (statistics.nonzero_counts < 2)
    preparation.scale = np.where(is_item, idf * ~is_rare, preparation.scale * layout.factors)
    dropped_columns = np.union1d(np.flatnonzero(is_rare), preparation.constant_columns).astype(int)
    if len(dropped_columns) < len(is_item):
        preparation.constant_columns = dropped_columns.tolist()
    preparation.item_blocks = layout.item_blocks
    preparation.text_norm = BLOCK_NORM


def _fit_imputation(
    preparation: Preparation, sample: Matrix, node_count: int, adds_indicators: bool
) -> None:
    row_count = sample.shape[0]
    missing_counts = sum_columns(map_values(sample, np.isnan))
    sums = sum_columns(map_values(sample, np.nan_to_num))
    preparation.fill_values = sums / np.maximum(row_count - missing_counts, 1)
    missing_counts = missing_counts[: len(missing_counts) - preparation.derived_column_count]
    if not missing_counts.any():
        return
    preparation.missing_indicator_columns = (
        np.flatnonzero(missing_counts).tolist() if adds_indicators else []
    )
    suffix = ", and get indicator columns" if adds_indicators else ""
    qualifier = "about " if row_count < node_count else ""
    logger.info(
        f"{qualifier}{missing_counts.sum() * node_count / row_count:,.0f} missing value(s) are "
        f"imputed with the column mean{suffix}"
    )


def _fit_scales(preparation: Preparation, sample: Matrix, mask: NDArray) -> None:
    """Standardise the dense columns within `mask`, and divide the sparse ones by their RMS."""
    statistics = ColumnStatistics.from_matrix(sample)
    mask = mask & ~statistics.is_binary
    divisors = np.where(mask, statistics.nonzero_rms, 1)
    is_sparse = mask & ~statistics.is_dense
    if is_sparse.any():
        median = np.median(divisors[is_sparse])
        is_similar = (median / COMMON_SCALE_RATIO < divisors) & (
            divisors < median * COMMON_SCALE_RATIO
        )
        divisors[is_sparse & is_similar] = median
    dense_columns = np.flatnonzero(mask & statistics.is_dense)
    for columns in np.array_split(dense_columns, len(divisors) // 32 + 1):
        block = sample[:, columns].toarray() if sp.issparse(sample) else sample.take(columns, 1)
        preparation.shift[columns] = block.mean(axis=0, dtype=np.float64)
        divisors[columns] = block.std(axis=0, dtype=np.float64)
    preparation.scale = 1 / np.where(divisors > 0, divisors, 1)


def _fit_indicator_scale(
    preparation: Preparation, statistics: ColumnStatistics, is_count: NDArray
) -> None:
    is_indicator = statistics.is_binary & ~statistics.is_dense & (statistics.nonzero_counts > 0)
    is_numeric = np.delete(~statistics.is_binary & ~is_count, preparation.constant_columns)
    active_count = statistics.nonzero_counts[is_indicator].sum() / statistics.row_count
    preparation.indicator_scale = compute_indicator_scale(
        numeric_count=int(is_numeric.sum()),
        indicator_count=int(is_indicator.sum()) + sum(map(len, preparation.categories.values())),
        active_count=active_count + len(preparation.categories),
    )
    preparation.scale = np.where(
        is_indicator & ~is_count, preparation.indicator_scale, preparation.scale
    )
    if statistics.is_binary[is_count].all():
        preparation.count_norm = preparation.indicator_scale


def _sample_expression(expression: ExpressionTransform, dataset: Dataset) -> Matrix:
    """Return the output of `expression` for a bounded random sample of the rows of `dataset`."""
    row_count = min(dataset.node_count, MAX_EXPRESSION_ENTRIES // len(expression.selected) + 1)
    rows = np.sort(np.random.RandomState(0).permutation(dataset.node_count)[:row_count])
    blocks = expression.transform_blocks(dataset, rows)
    return stack_rows(blocks, row_count)


def _sample_rows(matrix: Matrix) -> Matrix:
    """Subsample a large dense `matrix`, keeping a missing value of each column that has one."""
    row_count = min(SAMPLE_ROW_COUNT, MAX_SAMPLE_ENTRIES // max(matrix.shape[1], 1) + 1)
    if sp.issparse(matrix) or len(matrix) <= 2 * row_count:
        return matrix
    random_rows = np.random.RandomState(0).permutation(len(matrix))[:row_count]
    missing_rows = np.full(matrix.shape[1], -1)
    for block in iterate_row_blocks(matrix):
        is_missing = np.isnan(matrix[block])
        if is_missing.any():
            first_rows = block.start + is_missing.argmax(axis=0)
            missing_rows = np.where(is_missing.any(axis=0), first_rows, missing_rows)
    return matrix[np.union1d(random_rows, missing_rows[missing_rows >= 0])]
