"""`NodeResults`, the per-node outputs of a run, and their CSV format."""

from typing import Any, NamedTuple, Self, TextIO

import numpy as np
from numpy.typing import NDArray

from amgcn.data.dataset import Dataset, Split
from amgcn.runtime.csv_writer import format_csv_columns, format_csv_rows
from amgcn.runtime.progress import track_progress
from amgcn.runtime.scratch import iterate_slices
from amgcn.runtime.terminal import escape_lines
from amgcn.training.prediction import Prediction

CELLS_PER_BLOCK = 2**20


class NodeResults(NamedTuple):
    """The id, label, split part and prediction of each node, without the graph.

    Attributes
    ----------
    ids : ndarray of shape (n_nodes,)
    labels : ndarray of shape (n_nodes,) or (n_nodes, n_classes)
        The dataset's labels, which index `classes`.
    classes : list of str
        The dataset's classes, which may differ from those of `prediction.task`.
    parts : ndarray of shape (n_nodes,)
        "train", "validation", "test" or "".
    prediction : Prediction
    fold : ndarray of shape (n_nodes,) or None
        In cross-validation, the fold in which each node was tested.
    coordinates, sections, section_path
        See `Dataset`.
    """

    ids: NDArray
    labels: NDArray
    classes: list[str]
    parts: NDArray
    prediction: Prediction
    fold: NDArray | None = None
    coordinates: NDArray | None = None
    sections: NDArray | None = None
    section_path: str | None = None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, parts: Split | list[str], prediction: Prediction
    ) -> Self:
        """Combine `dataset` with its `prediction`. `parts` is a split, or each node's part."""
        part_names = np.full(dataset.node_count, "", dtype=object)
        if isinstance(parts, Split):
            for name, nodes in parts.get_parts().items():
                part_names[nodes] = name
        else:
            part_names[:] = parts
        return cls(
            dataset.ids,
            dataset.labels,
            dataset.classes,
            part_names,
            prediction,
            coordinates=dataset.coordinates,
            sections=dataset.sections,
            section_path=dataset.section_path,
        )

    def _build_columns(self, rows: slice) -> dict[str, Any]:
        """Return the `rows` of each CSV column, by header."""
        task, estimates, _, attention = self.prediction
        estimates = estimates[rows]
        confidence = task.get_confidence(estimates)
        columns = {
            "node": self.ids[rows],
            "prediction": task.format_labels(task.decode_estimates(estimates)),
            "confidence": [""] * len(estimates) if confidence is None else confidence,
            "split": self.parts[rows],
            **{f"attention_{name}": weights[rows] for name, weights in attention.items()},
            "label": task.with_classes(self.classes).format_labels(self.labels[rows]),
            **{f"probability_{name}": estimates[:, i] for i, name in enumerate(task.classes)},
        }
        if self.fold is not None:
            columns["fold"] = self.fold[rows]
        return columns

    def write_csv(self, file: TextIO, escape_cells: bool = False) -> None:
        """Write one row per node to `file`. `escape_cells` escapes control characters."""
        escape = escape_lines if escape_cells else str
        header = list(self._build_columns(slice(0)))
        file.write(escape(format_csv_rows([header])))
        blocks = iterate_slices(len(self.ids), CELLS_PER_BLOCK // len(header))
        for rows in track_progress("writing", blocks):
            file.write(escape(format_csv_columns(self._build_columns(rows).values())))
