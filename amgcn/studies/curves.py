"""The figures of a grid: each model's score against each axis that varies."""

import math
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from amgcn.artifacts.plots import COLOURS, create_figure, get_drawable_text
from amgcn.studies.grid import (
    AXIS_TITLES,
    Cell,
    format_coordinate,
    format_coordinates,
    list_varying_axes,
)
from amgcn.studies.grid_results import GridResults
from amgcn.studies.variants import get_file_stem
from amgcn.tasks import SCORE_TITLES

MARKERS = "osD^vP*X<"  # their number is coprime with that of the colours
MAX_COLUMN_COUNT = 3
MAX_TICK_COUNT = 7
LEGEND_LINE_LENGTH = 55  # characters
AXIS_LABELS = AXIS_TITLES | {
    "edge_noise": "random edges added per edge",
    "feature_noise": "fraction of feature entries masked",
    "label_noise": "fraction of training labels changed",
}


def plot_curves(output_directory: Path, results: GridResults) -> list[Path]:
    """Write a PDF and a PNG for each varying axis of `results`, and return their paths."""
    varying_axes = list_varying_axes(results.cells)
    stem = get_file_stem(results.titles, results.cells[0].task)
    paths = []
    for axis in varying_axes:
        title_axes = [other for other in varying_axes if other != axis]
        if axis != "dataset" and "dataset" not in title_axes:
            title_axes.insert(0, "dataset")
        panels: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
        for cell in results.cells:
            panels[tuple(format_coordinates(cell, title_axes))].append(cell)
        name = f"{stem}-{axis.replace('_', '-')}"
        figure_paths = [output_directory / f"{name}.{suffix}" for suffix in ("pdf", "png")]
        _plot_axis(figure_paths, results, axis, panels)
        paths += figure_paths
    return paths


def _plot_axis(
    paths: list[Path], results: GridResults, axis: str, panels: dict[tuple[str, ...], list[Cell]]
) -> None:
    """Draw one figure, with a panel for each combination of the other axes' values."""
    row_count = math.ceil(len(panels) / MAX_COLUMN_COUNT)
    column_count = math.ceil(len(panels) / row_count)
    labels = [
        textwrap.fill(get_drawable_text(title, f"model {index + 1}", 150), LEGEND_LINE_LENGTH)
        for index, title in enumerate(results.titles.values())
    ]
    panel_width = 3.4 if column_count > 1 else 4.8
    label_width = 0.7 + 0.07 * min(max(map(len, labels)), LEGEND_LINE_LENGTH)  # inches
    legend_column_count = int(np.clip(panel_width * column_count // label_width, 1, len(labels)))
    line_count = sum(label.count("\n") + 1 for label in labels)
    legend_height = 0.2 * math.ceil(line_count / legend_column_count)
    panel_size = panel_width, 2.8 + legend_height / row_count
    dataset_labels = {
        name: get_drawable_text(name, f"dataset {index + 1}", 36)
        for index, name in enumerate(dict.fromkeys(cell.dataset for cell in results.cells))
    }
    with create_figure(paths, row_count, column_count, panel_size, dpi=200) as grid:
        for axes, (phrases, cells) in zip(grid.flat, panels.items(), strict=False):
            _draw_panel(axes, results, axis, cells, dataset_labels)
            title = [dataset_labels.get(phrase, phrase) for phrase in phrases]
            axes.set_title((", " if len(", ".join(title)) < 40 else "\n").join(title))
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        handles, _ = grid[0, 0].get_legend_handles_labels()
        grid[0, 0].figure.legend(
            handles, labels, loc="outside lower center", ncols=legend_column_count
        )


def _draw_panel(
    axes: Axes, results: GridResults, axis: str, cells: list[Cell], dataset_labels: dict[str, str]
) -> None:
    """Draw each model's mean ± standard deviation: as a band, or across datasets as error bars."""
    metric = cells[0].metric
    scale, unit = (1, "") if metric == "mae" else (100, " (%)")
    if axis == "dataset":
        positions = np.arange(len(cells))
        tick_labels = [dataset_labels[cell.dataset] for cell in cells]
        axes.set_xticks(positions, tick_labels, rotation=25, ha="right", rotation_mode="anchor")
    else:
        cells = sorted(cells, key=lambda cell: cell.coordinates[axis])
        positions = np.array([cell.coordinates[axis] for cell in cells])
        axes.set_xlabel(AXIS_LABELS[axis])
        if np.diff(positions).min() * (MAX_TICK_COUNT + 1) >= np.ptp(positions):
            axes.set_xticks(positions, [format_coordinate(cell, axis) for cell in cells])
    axes.set_ylabel(f"test {SCORE_TITLES[metric]}{unit}")

    for index, name in enumerate(results.titles):
        rows = [results.summaries[cell].get(name, {}) for cell in cells]
        # A missing score becomes NaN, which leaves a gap in the curve.
        means = scale * np.array([row.get(metric) for row in rows], float)
        deviations = scale * np.array([row.get(f"{metric}_std") for row in rows], float)
        colour = COLOURS[index % len(COLOURS)]
        marker = MARKERS[index % len(MARKERS)]
        if axis == "dataset":
            shifted = positions + 0.6 * ((index + 0.5) / len(results.titles) - 0.5)
            axes.errorbar(shifted, means, deviations, fmt=marker, c=colour, ms=4, label=str(index))
        else:
            axes.plot(positions, means, marker=marker, c=colour, ms=4, label=str(index))
            bounds = means - deviations, means + deviations
            axes.fill_between(positions, *bounds, color=colour, alpha=0.18, linewidth=0)
    if scale == 100:
        axes.set_ylim(top=min(axes.get_ylim()[1], 100.5))
