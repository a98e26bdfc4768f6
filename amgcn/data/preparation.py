"""`Preparation`, the fitted preprocessing that is saved with a model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray

from amgcn.data.column_statistics import (
    get_column_values,
    map_values,
    sum_columns,
)
from amgcn.data.dataset import Dataset
from amgcn.data.encoding import (
    build_adjacency_features,
    compute_log_degrees,
    compute_weight_unit,
    encode_one_hot,
    match_columns,
    scale_columns,
    subtract_row,
)
from amgcn.data.expression import ExpressionTransform
from amgcn.data.tfidf import normalise_rows, transform_tfidf
from amgcn.data.typed.scaling import (
    normalise_blocks,
)
from amgcn.kernels.matrices import stack_columns, to_fastest_layout
from amgcn.runtime.arrays import Matrix, build_csr, get_stored_values
from amgcn.runtime.blockwise import map_rows
from amgcn.runtime.errors import InputError
from amgcn.runtime.scratch import allocate_array


@dataclass
class Preparation:
    """A fitted transformation from the columns of a `Dataset` to a model's input matrix.

    The output holds the numeric columns, then missing-value indicators, one-hot categories, TF-IDF
    columns and degrees. The attributes are listed in the order in which they are applied.

    Attributes
    ----------
    mode : {"raw", "auto", "rows", "tfidf"}
        "raw" leaves numbers unscaled. "auto" applies asinh to heavy tails, standardises dense
        columns and scales sparse columns to about 1. "rows" and "tfidf" differ from "auto" only
        for count columns, whose rows are scaled to a sum of 1, or to unit-length TF-IDF.
    columns : list of str or None
        Names of the numeric columns. If None, columns are matched by position.
    kinds : dict of str to str
        `Dataset.kinds` of the training data.
    uses_adjacency_features : bool
        Whether the data has no usable features, so that the rows of A + I replace them. `columns`
        then holds the ids of the training graph's nodes.
    expression : ExpressionTransform or None
        The normalisation and selection of genes. `columns` then holds the selected genes, and the
        modes "rows" and "tfidf" become "auto", since the rows are already normalised.
    offsets : list of [column, offset]
        Subtracted in float64 from the columns that float32 cannot resolve.
    asinh_transforms : list of [column, centre, width, limit]
        Parameters of the asinh transforms; see `fit_asinh_transforms`.
    fill_values : ndarray of shape (n_features,)
        Replaces missing values.
    shift, scale : ndarray of shape (n_features,)
        Each column becomes `(x - shift) * scale`.
    count_columns : list of int or None
        The columns that are normalised by row. None means all columns.
    row_norm : {0, 1, 2}
        The order of that norm, or 0 for no row normalisation.
    count_norm : float
        The resulting norm of each row, if `count_columns` is not None.
    item_blocks : list of dict
        For data with paths, the groups of "columns" that are each normalised by row to a "norm".
        They replace `count_columns`.
    derived_column_count : int
        The number of numeric columns, at the end, that paths yield. They have no missing-value
        indicators, since they are missing where a count is zero.
    constant_columns : list of int
        The columns that are dropped.
    missing_indicator_columns : list of int
        The columns that have a missing-value indicator.
    categories : dict of str to list of str
        The one-hot encoded values of each categorical column.
    indicator_scale : float
        The factor on one-hot columns. For numeric 0/1 columns, it is included in `scale`.
    vocabularies : dict of str to dict of str to float
        The vocabulary of each text column, with the IDF of each term.
    text_norm : float
        The norm of the rows of each text column.
    degree_statistics : list of [mean, standard deviation]
        Of the log-degrees in each channel of a directed graph.
    normalises_edge_weights : bool
        Whether edge weights are divided by their unit.
    weight_units : dict of str to float
        The median edge weight of each graph.
    """

    mode: str
    columns: list[str] | None
    fill_values: NDArray
    shift: NDArray
    scale: NDArray
    categories: dict[str, list[str]] = field(default_factory=dict)
    row_norm: int = 0
    uses_adjacency_features: bool = False
    kinds: dict[str, str] = field(default_factory=dict)
    asinh_transforms: list[list[float]] = field(default_factory=list)
    missing_indicator_columns: list[int] = field(default_factory=list)
    vocabularies: dict[str, dict[str, float]] = field(default_factory=dict)
    normalises_edge_weights: bool = False
    degree_statistics: list[list[float]] = field(default_factory=list)
    count_columns: list[int] | None = None
    offsets: list[list[float]] = field(default_factory=list)
    constant_columns: list[int] = field(default_factory=list)
    weight_units: dict[str, float] = field(default_factory=dict)
    indicator_scale: float = 1.0
    count_norm: float = 1.0
    expression: ExpressionTransform | None = None
    item_blocks: list[dict[str, Any]] = field(default_factory=list)
    derived_column_count: int = 0
    text_norm: float = 1.0

    def __post_init__(self) -> None:
        numeric_kinds = dict.fromkeys(
            [] if self.uses_adjacency_features else self.columns or [], "number"
        )
        self.kinds = self.kinds or numeric_kinds | dict.fromkeys(self.categories, "category")

    def to_dict(self) -> dict[str, Any]:
        """Return the tensors and plain values that model.pt stores. The keys must not change."""
        return {
            "mode": self.mode,
            "columns": self.columns,
            "fill": torch.tensor(self.fill_values),
            "shift": torch.tensor(self.shift),
            "scale": torch.tensor(self.scale),
            "categories": self.categories,
            "row_norm": self.row_norm,
            "by_adjacency": self.uses_adjacency_features,
            "kinds": self.kinds,
            "bends": self.asinh_transforms,
            "flagged": self.missing_indicator_columns,
            "words": self.vocabularies,
            "unitless": self.normalises_edge_weights,
            "degrees": self.degree_statistics,
            "count_columns": self.count_columns,
            "offsets": self.offsets,
            "constant_columns": self.constant_columns,
            "weight_units": self.weight_units,
            "indicator_scale": self.indicator_scale,
            "count_norm": self.count_norm,
            "expression": self.expression.to_dict() if self.expression else None,
            "item_blocks": self.item_blocks,
            "derived_column_count": self.derived_column_count,
            "text_norm": self.text_norm,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. A key that an earlier format lacks defaults to "step not applied"."""
        expression = stored.get("expression")
        return cls(
            mode=stored["mode"],
            columns=stored["columns"],
            fill_values=stored["fill"].numpy(),
            shift=stored["shift"].numpy(),
            scale=stored["scale"].numpy(),
            categories=stored.get("categories", {}),
            row_norm=stored.get("row_norm", 0),
            uses_adjacency_features=stored.get("by_adjacency", False),
            kinds=stored.get("kinds", {}),
            asinh_transforms=stored.get("bends", []),
            missing_indicator_columns=stored.get("flagged", []),
            vocabularies=stored.get("words", {}),
            normalises_edge_weights=stored.get("unitless", False),
            degree_statistics=stored.get("degrees", []),
            count_columns=stored.get("count_columns"),
            offsets=stored.get("offsets", []),
            constant_columns=stored.get("constant_columns", []),
            weight_units=stored.get("weight_units", {}),
            indicator_scale=stored.get("indicator_scale", 1.0),
            count_norm=stored.get("count_norm", 1.0),
            expression=ExpressionTransform.from_dict(expression) if expression else None,
            item_blocks=stored.get("item_blocks", []),
            derived_column_count=stored.get("derived_column_count", 0),
            text_norm=stored.get("text_norm", 1.0),
        )

    @property
    def retained_columns(self) -> NDArray:
        """Indices of the non-constant numeric columns, which are the first output columns."""
        return np.delete(np.arange(len(self.scale)), self.constant_columns)

    def list_output_names(self) -> list[str]:
        """Return a name for each column of the result of `transform`."""
        numeric_names = self.columns or [str(index) for index in range(len(self.scale))]
        names = [numeric_names[index] for index in self.retained_columns]
        if not self.expression:
            names += [
                f"{numeric_names[index]} is missing" for index in self.missing_indicator_columns
            ]
        for column, values in self.categories.items():
            names += [f"{column}={value}" for value in values]
        for column, terms in self.vocabularies.items():
            names += [f"{column}[{term}]" for term in terms]
        return names + [f"degree {index + 1}" for index in range(len(self.degree_statistics))]

    def transform(self, dataset: Dataset) -> Matrix:
        """Return the float32 model input for `dataset`: dense or CSR, with a row for each node."""
        if self.expression:
            row_blocks = map(self._transform_numeric, self.expression.transform_blocks(dataset))
            blocks = [stack_rows(row_blocks, dataset.node_count)]
        else:
            features = self._select_numeric_columns(dataset)
            blocks = [_map_row_blocks("features", self._transform_numeric, features)]
            if self.missing_indicator_columns:
                blocks.append(_map_row_blocks("flags", self._indicate_missing, features))
        for name, (_, block) in self._encode_string_columns(dataset).items():
            factor = self.indicator_scale if name in self.categories else self.text_norm
            blocks.append(factor * block)
        if self.degree_statistics:
            for values, (mean, std) in zip(
                compute_log_degrees(dataset), self.degree_statistics, strict=True
            ):
                blocks.append((values - mean) / std)
        matrix = stack_columns(blocks, dataset.node_count) if len(blocks) > 1 else blocks[0]
        return to_fastest_layout(matrix)

    def transform_graphs(self, dataset: Dataset) -> dict[str, sp.csr_array]:
        """Return the graphs of `dataset`, scaled so that the median weight is a self-loop's: 1."""
        graphs = dict(dataset.graphs)
        if self.normalises_edge_weights:
            for name, graph in dataset.graphs.items():
                unit = self.weight_units.get(name) or compute_weight_unit(graph)  # not in format 2
                if unit != 1:
                    graphs[name] = graph.copy()
                    graphs[name].data /= unit
        return graphs

    def find_unseen_values(self, dataset: Dataset) -> dict[str, tuple[NDArray, int]]:
        """Find the cells of `dataset` with an unknown category, or with no term of the vocabulary.

        Returns
        -------
        dict of str to (ndarray, int)
            By column name, the non-empty cells that encode as zeros, and the number of non-empty
            cells. If `uses_adjacency_features`, the node ids are included as "the ids".
        """
        encoded_columns = self._encode_string_columns(dataset)
        if self.uses_adjacency_features:
            encoded_columns["the ids"] = dataset.ids, self._encode_node_ids(dataset)
        return {
            name: (cells[(cells != "") & (np.diff(block.indptr) == 0)], int((cells != "").sum()))
            for name, (cells, block) in encoded_columns.items()
        }

    def find_blank_columns(self, dataset: Dataset) -> NDArray:
        """Return the indices of the numeric columns whose values are all missing in `dataset`."""
        if self.expression:  # which imputes absent genes
            return np.empty(0, np.int64)
        is_missing = map_values(self._select_numeric_columns(dataset), np.isnan)
        is_blank = sum_columns(is_missing) == dataset.node_count
        return np.flatnonzero(is_blank[: len(is_blank) - self.derived_column_count])

    def _encode_string_columns(self, dataset: Dataset) -> dict[str, tuple[NDArray, sp.csr_array]]:
        """Return the cells and the encoding of each categorical or text column, by fitted name."""
        names = [*self.categories, *self.vocabularies]
        available = dataset.categories | dataset.texts
        columns = list(available.values())
        encoded_columns = {}
        for name, index in zip(
            names, match_columns(names, list(available), dataset.name), strict=True
        ):
            cells = columns[index]
            if name in self.categories:
                encoded_columns[name] = cells, encode_one_hot(cells, self.categories[name])
            else:
                encoded_columns[name] = cells, transform_tfidf(cells, self.vocabularies[name])
        return encoded_columns

    def _encode_node_ids(self, dataset: Dataset) -> sp.csr_array:
        return encode_one_hot(dataset.ids, self.columns or [], strict=True)

    def _select_numeric_columns(self, dataset: Dataset) -> Matrix:
        """Return the numeric columns of `dataset` in the order in which they were fitted."""
        if self.uses_adjacency_features:
            return build_adjacency_features(dataset) @ self._encode_node_ids(dataset)
        features = dataset.features
        if self.columns is not None and dataset.columns not in (None, self.columns):
            item_columns = [name for name, kind in self.kinds.items() if kind == "items"]
            match_columns(item_columns, list(dataset.kinds), dataset.name)
            # An item that no node has any more gets the index -1: an appended column of zeros.
            prefixes = tuple(f"{name}[" for name in item_columns)
            indices = match_columns(self.columns, dataset.columns or [], dataset.name, prefixes)
            if item_columns:
                blocks = [features, np.zeros(dataset.node_count)]
                features = stack_columns(blocks, dataset.node_count, features.dtype)
            return features[:, indices]
        if features.shape[1] != len(self.scale):
            raise InputError(
                f"{dataset.name} has {features.shape[1]} feature columns, "
                f"but the model was trained on {len(self.scale)}"
            )
        return features

    def _transform_numeric(self, matrix: Matrix) -> Matrix:
        matrix = self.impute_missing(self.apply_asinh(self.subtract_offsets(matrix)))
        if self.shift.any():
            matrix = subtract_row(matrix, self.shift.astype(np.float32))
        if (self.scale != 1).any():
            matrix = scale_columns(matrix, self.scale)
        if self.item_blocks:
            matrix = normalise_blocks(matrix, self.item_blocks)
        elif self.row_norm and self.count_columns is None:
            matrix = normalise_rows(matrix, self.row_norm)
        elif self.row_norm:
            is_count = np.isin(np.arange(matrix.shape[1]), self.count_columns or [])
            counts = normalise_rows(scale_columns(matrix, is_count), self.row_norm)
            matrix = self.count_norm * counts + scale_columns(matrix, ~is_count)
        return matrix[:, self.retained_columns] if self.constant_columns else matrix

    def subtract_offsets(self, matrix: Matrix) -> Matrix:
        """Centre the columns that float32 cannot resolve, and return `matrix` as float32."""
        if self.offsets:
            offsets = np.zeros(matrix.shape[1])
            for column, offset in self.offsets:
                offsets[int(column)] = offset
            matrix = subtract_row(matrix, offsets)
        return matrix.astype(np.float32, copy=False)

    def apply_asinh(self, matrix: Matrix) -> Matrix:
        """Apply the asinh transforms, which are linear near the centre and logarithmic beyond."""
        if not self.asinh_transforms:
            return matrix
        matrix = matrix.tocsc() if sp.issparse(matrix) else matrix.copy()
        for column, centre, width, limit in self.asinh_transforms:
            values = get_column_values(matrix, int(column))
            # Subtracting the transform of an appended 0 keeps the zeros, and so the sparsity.
            scaled = (np.append(values, np.zeros(1)) - centre) / width
            transformed = np.arcsinh(scaled).clip(-limit, limit)
            values[:] = transformed[:-1] - transformed[-1]
        return matrix.tocsr() if sp.issparse(matrix) else matrix

    def impute_missing(self, matrix: Matrix) -> Matrix:
        """Return `matrix` with `fill_values` in place of NaN."""
        is_missing = np.isnan(get_stored_values(matrix))
        if not is_missing.any():
            return matrix
        fill_values = self.fill_values.astype(np.float32)
        fill_values = fill_values[matrix.indices] if sp.issparse(matrix) else fill_values
        return map_values(matrix, lambda values: np.where(is_missing, fill_values, values))

    def _indicate_missing(self, matrix: Matrix) -> Matrix:
        return map_values(matrix[:, self.missing_indicator_columns], np.isnan)


def _map_row_blocks(stage: str, function: Callable[[Matrix], Matrix], matrix: Matrix) -> Matrix:
    """Return `function(matrix)`, computed in blocks of rows if `matrix` is dense and large."""
    return function(matrix) if sp.issparse(matrix) else map_rows(stage, function, matrix)


def stack_rows(blocks: Iterator[Matrix], row_count: int) -> Matrix:
    """Concatenate `blocks` of `row_count` rows in total, in the fastest layout for the first."""
    first_block = to_fastest_layout(next(blocks))
    if sp.issparse(first_block):
        return sp.vstack([first_block, *map(build_csr, blocks)], format="csr")
    matrix = allocate_array((row_count, first_block.shape[1]), first_block.dtype)
    start = len(first_block)
    matrix[:start] = first_block
    for block in blocks:
        matrix[start : start + block.shape[0]] = block.toarray() if sp.issparse(block) else block
        start += block.shape[0]
    return matrix
