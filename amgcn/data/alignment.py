"""Alignment of indexed inputs (a Series, a DataFrame, a graph with ids) with the rows of X."""

import logging
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from amgcn.data.frames import arrow_to_numpy, is_arrow_stream, is_frame, is_pandas
from amgcn.data.graphs import Edges, join_edges, report_unknown_ids
from amgcn.data.values import make_index_names, match_values, to_text
from amgcn.kernels.matrices import to_matrix
from amgcn.runtime.arrays import Matrix
from amgcn.runtime.errors import InputError, format_examples

logger = logging.getLogger(__name__)


def get_index_ids(value: Any) -> list[str] | None:
    """Return the pandas index of `value` as strings, or None if it is absent or 0, 1, 2, ..."""
    if not is_pandas(value) or np.array_equal(value.index, np.arange(len(value))):
        return None
    return list(map(to_text, value.index))


def to_label_array(y: Any) -> Matrix:
    """Convert `y` to an array, with None for pandas' missing values.

    A list of strings, sets or label lists becomes a 1-D object array with one item per cell.
    """
    if is_arrow_stream(y):
        return arrow_to_numpy(y)
    if hasattr(y, "isna") and np.any(y.isna()):
        return np.where(y.isna(), None, y.to_numpy(dtype=object))
    if isinstance(y, list | tuple) and any(isinstance(row, str | set | list | tuple) for row in y):
        is_matrix = all(isinstance(row, list | tuple) for row in y) and len(set(map(len, y))) == 1
        if not is_matrix or not y[0] or isinstance(y[0][0], str):
            return np.fromiter(y, dtype=object, count=len(y))
    return to_matrix(y)


def drop_shared_index(values: Any, frame: Any) -> Any:
    """Return `values` without their index if it equals that of `frame`, to align them by row."""
    if not (is_pandas(values) and is_pandas(frame) and values.index.equals(frame.index)):
        return values
    if is_frame(values):  # its column names are the classes
        from amgcn.data.readers.tables.formats import convert_frame_to_arrow

        return convert_frame_to_arrow(values)
    return to_label_array(values)


class NodeIndex(NamedTuple):
    """The rows of X, with which the other inputs are aligned.

    Attributes
    ----------
    node_count : int
    explicit_ids : list of str or None
        The id of each row. If None, the ids are the row indices.
    has_index : bool
        Whether X has an index, even the default 0, 1, 2, ...
    """

    node_count: int
    explicit_ids: list[str] | None
    has_index: bool

    @property
    def ids(self) -> list[str]:
        """The id of each row."""
        return self.explicit_ids or make_index_names(self.node_count)

    def align_edges(self, edges: Edges) -> Edges:
        """Return `edges` with the row indices of X in place of node ids."""
        if edges.ids is None:
            return edges
        unknown_ids = list(compress(edges.ids, match_values(edges.ids, self.ids) < 0))
        # Only an edge table that is joined to an explicit index may have a few unknown ids.
        if unknown_ids and (edges.size or self.explicit_ids is None):
            domain = "X's index" if self.explicit_ids else f"X's rows, 0 to {self.node_count - 1}"
            raise InputError(
                f"the graph has nodes that are not among {domain}: {format_examples(unknown_ids)}; "
                "pass X as a DataFrame whose index holds the node ids"
            )
        return join_edges(edges, self.ids)

    def align_values(self, values: Any, name: str, fill_value: Any = None) -> Matrix:
        """Order per-node values like the rows of X: by pandas index, or else by position.

        Parameters
        ----------
        values : array-like, Series or DataFrame
        name : str
            A plural noun for `values` in messages, such as "labels".
        fill_value : optional
            The value of the nodes that the index of `values` omits. If None, it may omit none.

        Returns
        -------
        ndarray or sparse array of shape (n_nodes, ...)
        """
        array = to_label_array(values)
        ids = get_index_ids(values)
        if ids is None and is_pandas(values) and self.explicit_ids:
            row_ids = make_index_names(len(values))
            if (match_values(row_ids, self.explicit_ids) >= 0).all():  # only X has been shuffled
                ids = row_ids
                logger.info(f"the {name} are matched to X by index, not by position")
        if ids is None:
            if array.ndim and array.shape[0] != self.node_count:
                raise InputError(f"got {array.shape[0]} {name} for {self.node_count} nodes")
            return array
        if not self.has_index and len(ids) == self.node_count:
            raise InputError(
                f"the {name} have an index, but X has none to align it with; pass X as a DataFrame "
                '(in a Pipeline, with set_output(transform="pandas")), or use .to_numpy() on both'
            )
        rows = match_values(ids, self.ids)
        is_matched = rows >= 0
        report_unknown_ids(name, ~is_matched, compress(ids, ~is_matched), name)
        matched_count = len(np.unique(rows[is_matched]))
        is_complete = matched_count == self.node_count
        if matched_count < is_matched.sum() or (fill_value is None and not is_complete):
            raise InputError(f"the index of the {name} must contain each node id once")
        shape = (self.node_count, *array.shape[1:])
        aligned = (
            np.empty(shape, array.dtype) if is_complete else np.full(shape, fill_value, object)
        )
        aligned[rows[is_matched]] = array[is_matched]
        return aligned
