"""`TypedGraph`, which the readers of data with several node types return."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset
from amgcn.data.graphs import Edges
from amgcn.runtime.arrays import Index


@dataclass
class EdgeSet:
    """The edges of one table, or of one relation column.

    Attributes
    ----------
    name : str
        The stem of the file, or the name of the column. It is unique within a graph.
    source_type, target_type : str
    pairs : ndarray of shape (n_edges, 2)
        The row of each source among the nodes of `source_type`, and likewise of each target.
    weights : ndarray of shape (n_edges,) or None
        Finite and non-negative. A signed column is one of `numbers` instead.
    numbers : dict of str to ndarray of shape (n_edges,)
        The numeric columns by name. NaN is a missing value.
    categories : dict of str to ndarray of shape (n_edges,)
        The categorical columns by name. "" is a missing value.
    times : ndarray of shape (n_edges,) or None
        In the unit of `Dataset.times`.
    is_similarity : bool
        Whether the input was a similarity matrix, of which each row's largest entries were kept.
    """

    name: str
    source_type: str
    target_type: str
    pairs: Index
    weights: NDArray | None = None
    numbers: dict[str, NDArray] = field(default_factory=dict)
    categories: dict[str, NDArray] = field(default_factory=dict)
    times: NDArray | None = None
    is_similarity: bool = False

    @classmethod
    def from_edges(cls, edges: Edges) -> Self:
        """Convert `edges`, whose pairs are rows and whose `schema` has their "name" and "types"."""
        source_type, target_type = edges.schema["types"]
        inputs = edges.inputs.items()
        return cls(
            edges.schema["name"],
            source_type,
            target_type,
            edges.pairs.astype(np.int64, copy=False),
            edges.weights,
            numbers={name: values for name, values in inputs if values.dtype != object},
            categories={name: values for name, values in inputs if values.dtype == object},
            times=edges.times,
            is_similarity=edges.schema.get("is_similarity", False),
        )


@dataclass
class TypedGraph:
    """Nodes of one or more types, and the edges among them.

    Attributes
    ----------
    nodes : dict of str to Dataset
        The ids, columns and times of each type, without graphs. A type may have no columns.
    edges : list of EdgeSet
    predicted_type : str or None
        The type that has the labels and the splits. None for link prediction.
    directed : bool
        Whether an edge within one type keeps its direction.
    links : EdgeSet or None
        For link prediction, the edges to predict. They are not among `edges`.
    schema : dict
        The decisions of the reader. A saved model stores them under the key "tables" of its
        `Dataset.type_schema`.
    """

    nodes: dict[str, Dataset]
    edges: list[EdgeSet]
    predicted_type: str | None = None
    directed: bool = False
    links: EdgeSet | None = None
    schema: dict[str, Any] = field(default_factory=dict)
