"""The report's panels that draw each node at its coordinates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.plots import assign_colours, get_drawable_text
from amgcn.data.dataset import is_labelled
from amgcn.data.spatial import list_section_rows
from amgcn.tasks.clustering import count_pairs

MAX_TISSUE_POINTS = 60_000
MAX_SECTIONS = 16
TOTAL_MARKER_AREA = 30_000  # square points, which the markers of one panel share
SECTION_SPACING = 1.15  # as a multiple of the largest section's extent
OTHER_COLOUR = "lightgrey"


def list_tissue_panels(results: NodeResults) -> list[Callable[[Axes], None]]:
    """Return the functions that draw the tissue by prediction and, if there are any, by label.

    The list is empty if `results` has no coordinates.
    """
    if results.coordinates is None:
        return []
    task, estimates, _, _ = results.prediction
    layout = _TissueLayout(results.coordinates, results.sections)
    rows = layout.rows
    predictions = task.format_labels(task.decode_estimates(estimates[rows]))
    labels = task.with_classes(results.classes).format_labels(results.labels[rows])
    values_by_title = {"prediction": predictions}
    if any(label != "" for label in labels):
        values_by_title["label"] = labels
    if not task.classes:
        return _list_numeric_panels(layout, values_by_title)
    # Both panels share a palette, unless their names are unrelated, as those of clusters are.
    is_shared = task.name != "clustering" and set(task.classes) <= set(results.classes)
    class_order = [*results.classes, *task.classes] if is_shared else task.classes
    label_order = results.classes
    if task.name == "clustering" and "label" in values_by_title:
        label_order = _order_by_clusters(results, rows)
    colours = {
        "prediction": assign_colours(
            predictions + labels if is_shared else predictions, class_order
        ),
        "label": assign_colours(predictions + labels if is_shared else labels, label_order),
    }
    return [
        partial(layout.draw_classes, names=names, colours=colours[title], title=title)
        for title, names in values_by_title.items()
    ]


def _order_by_clusters(results: NodeResults, rows: NDArray) -> list[str]:
    """Return the classes in the order of their matching clusters, so that their colours agree."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    task, estimates, _, _ = results.prediction
    rows = rows[is_labelled(results.labels[rows])]
    table = count_pairs(task.decode_estimates(estimates[rows]), results.labels[rows])
    _, matched_classes = linear_sum_assignment(table, maximize=True)
    return [*(results.classes[index] for index in matched_classes), *results.classes]


def _list_numeric_panels(
    layout: _TissueLayout, values_by_title: dict[str, list[Any]]
) -> list[Callable[[Axes], None]]:
    arrays = {
        title: np.array([np.nan if value == "" else value for value in values])
        for title, values in values_by_title.items()
    }
    limits = np.nanpercentile(list(arrays.values()), (1, 99))
    return [
        partial(layout.draw_numbers, values=values, limits=limits, title=title)
        for title, values in arrays.items()
    ]


class _TissueLayout:
    """A sample of the nodes, with their sections arranged in a grid at one scale.

    Attributes
    ----------
    rows : ndarray of shape (n_points,)
        The nodes that are drawn.
    points : ndarray of shape (n_points, 2)
        Their positions. A third coordinate is projected out.
    """

    def __init__(self, coordinates: NDArray, sections: NDArray | None) -> None:
        all_sections = list_section_rows(sections, len(coordinates))
        rows_by_name = dict(list(all_sections.items())[:MAX_SECTIONS])
        self.title_suffix = ""
        if len(rows_by_name) < len(all_sections):
            self.title_suffix = f", {MAX_SECTIONS} of {len(all_sections):,} sections"
        extents = [np.ptp(coordinates[rows, :2], axis=0) for rows in rows_by_name.values()]
        cell_size = SECTION_SPACING * np.max(extents, axis=0)
        cell_size = np.maximum(cell_size, cell_size.max() / 10 or 1)
        column_count = max(1, round(np.sqrt(len(rows_by_name) * cell_size[1] / cell_size[0])))
        positions = np.zeros((len(coordinates), 2))
        self.section_origins = {}
        for index, (name, rows) in enumerate(rows_by_name.items()):
            origin = cell_size * (index % column_count, index // column_count)
            positions[rows] = coordinates[rows, :2] - coordinates[rows, :2].min(axis=0) + origin
            if len(rows_by_name) > 1:
                self.section_origins[name] = origin
        rows = np.concatenate(list(rows_by_name.values()))
        self.rows = np.random.default_rng(0).permutation(rows)[:MAX_TISSUE_POINTS]
        self.points = positions[self.rows]
        covered_fraction = np.prod(extents, axis=1).sum() / (positions.max() or 1) ** 2
        self.marker_area = np.clip(TOTAL_MARKER_AREA * covered_fraction / len(self.rows), 0.5, 30)

    def draw_classes(
        self, axes: Axes, names: list[str], colours: dict[str, Any], title: str
    ) -> None:
        """Colour each point by its item of `names`. A name that `colours` lacks is grey."""
        indices = {name: index for index, name in enumerate(colours)}
        palette = to_rgba_array([*colours.values(), OTHER_COLOUR])
        self._draw_points(axes, title, c=palette[[indices.get(name, -1) for name in names]])
        present_names = set(names)
        entries = [
            (get_drawable_text(name, f"class {index + 1}"), colour)
            for index, (name, colour) in enumerate(colours.items())
            if name in present_names
        ]
        if other_names := present_names - colours.keys():
            entries.append(("none" if other_names == {""} else "others", OTHER_COLOUR))
        axes.legend(
            [Line2D([], [], marker="o", linestyle="", color=colour) for _, colour in entries],
            [text for text, _ in entries],
            fontsize=7,
            handletextpad=0.1,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )

    def draw_numbers(self, axes: Axes, values: NDArray, limits: NDArray, title: str) -> None:
        """Colour each point by `values`, on a scale between the two `limits`. NaN is grey."""
        colour_map = colormaps["viridis"].with_extremes(bad=OTHER_COLOUR)
        points = self._draw_points(
            axes,
            title,
            c=values,
            cmap=colour_map,
            vmin=limits[0],
            vmax=limits[1],
            plotnonfinite=True,
        )
        axes.figure.colorbar(points)

    def _draw_points(self, axes: Axes, title: str, **style: Any) -> Any:
        x, y = self.points.T
        points = axes.scatter(x, y, self.marker_area, linewidths=0, **style)
        for index, (name, origin) in enumerate(self.section_origins.items()):
            text = get_drawable_text(name, f"section {index + 1}")
            axes.annotate(text, origin, (0, 3), textcoords="offset points", fontsize=7)
        axes.set_title(f"Tissue by {title}{self.title_suffix}")
        axes.set_aspect("equal", adjustable="datalim")
        axes.invert_yaxis()  # coordinates are usually those of an image
        axes.set_axis_off()
        return points
