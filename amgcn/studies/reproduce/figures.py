"""The paper's figures, drawn from records. Each function saves one figure to all of `paths`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from amgcn.artifacts.plots import COLOURS, create_figure, draw_attention_boxes, draw_class_scatter
from amgcn.settings.keys import SelectionRule
from amgcn.studies.reproduce.tables import DATASET_TITLES, Cell, RecordGroups, compute_mean_and_std
from amgcn.studies.reproduce.targets import SWEEP_VALUES
from amgcn.studies.tables import get_model_title
from amgcn.training.edits import digest_edits

SWEEP_LABELS = {"theta": "θ (consistency weight)", "beta": "β (disparity weight)", "k": "k"}
RULE_LABELS: dict[SelectionRule, str] = {
    "validation": "best validation epoch",
    "last": "last epoch",
}


def plot_ablation(groups: RecordGroups, paths: Sequence[Path]) -> None:
    """Plot the accuracy of each variant in `groups`, with one panel per dataset."""
    panels = _group_by_title(groups)
    column_count = min(len(panels), 6)
    row_count = math.ceil(len(panels) / column_count)
    with create_figure(paths, row_count, column_count, (2.1, 2.7)) as grid:
        for axes, (title, cells) in zip(grid.flat, panels.items(), strict=False):
            for index, records in enumerate(cells.values()):
                mean, std = compute_mean_and_std(records)
                axes.errorbar(index, mean, std, fmt="o", capsize=3)
            axes.set_xticks(
                range(len(cells)), [cell.variant for cell in cells], rotation=40, ha="right"
            )
            axes.set(title=title, xlim=(-0.5, len(cells) - 0.5))
        for axes in grid.flat[len(panels) :]:
            axes.set_axis_off()
        grid[0, 0].set_ylabel("test accuracy (%)")


def plot_attention(groups: RecordGroups, paths: Sequence[Path]) -> None:
    """Plot the attention of each AM-GCN cell in `groups`.

    The top row shows percentiles over the nodes. The bottom row shows the mean over the scored
    nodes by epoch, with one line per seed and channel.
    """
    cells = {cell: records for cell, records in groups.items() if records and "trend" in records[0]}
    with create_figure(paths, 2, len(cells), (2.4, 2.3)) as grid:
        for (top_axes, bottom_axes), (cell, records) in zip(grid.T, cells.items(), strict=True):
            percentiles = {
                channel: np.mean(
                    [record["attention"][channel] for record in records], axis=0
                ).tolist()
                for channel in records[0]["attention"]
            }
            draw_attention_boxes(top_axes, percentiles)
            top_axes.set_title(_format_title(cell))
            for record in records:
                epochs, *channel_weights = np.transpose(record["trend"])
                lines = [
                    bottom_axes.plot(epochs, weights, color=colour, linewidth=0.9)[0]
                    for weights, colour in zip(channel_weights, COLOURS, strict=False)
                ]
            bottom_axes.set(xlabel="epoch", ylim=(0, 1))
        grid[0, 0].set_ylabel("attention per node")
        grid[1, 0].set_ylabel("mean attention, by seed")
        grid[1, 0].figure.legend(
            lines,
            list(percentiles),
            loc="outside lower center",
            ncols=len(percentiles) if len(cells) > 1 else 2,
        )


def plot_embeddings(groups: RecordGroups, paths: Sequence[Path]) -> None:
    """Plot the t-SNE projections in `groups`, with a row per dataset and a column per model."""
    rows = _group_by_title(groups, include_model=False)
    with create_figure(paths, len(rows), max(map(len, rows.values())), (2.8, 2.9)) as grid:
        for row, (title, cells) in zip(grid, rows.items(), strict=True):
            row[0].set_ylabel(f"{title}: test nodes, t-SNE")
            for axes, (cell, records) in zip(row, cells.items(), strict=False):
                projection = records[0]["picture"]
                draw_class_scatter(
                    axes, np.array(projection["points"]), np.array(projection["labels"])
                )
                axes.set_title(get_model_title(cell.method))
                axes.spines[:].set_visible(True)


def plot_sweeps(groups: RecordGroups, paths: Sequence[Path]) -> None:
    """Plot the accuracies in `groups`, with a row per dataset and a column per swept key."""
    rows = _group_by_title(groups)
    with create_figure(paths, len(rows), len(SWEEP_VALUES), (3.2, 2.4)) as grid:
        for row, (title, cells) in zip(grid, rows.items(), strict=True):
            for axes, key in zip(row, SWEEP_VALUES, strict=True):
                records_by_value = {
                    cell.variant.removeprefix(f"{key}="): records
                    for cell, records in cells.items()
                    if cell.variant.startswith(f"{key}=")
                }
                positions = range(len(records_by_value))
                for rule, label in RULE_LABELS.items():
                    statistics = [
                        compute_mean_and_std(records, rule) for records in records_by_value.values()
                    ]
                    means, stds = np.reshape(statistics, (-1, 2)).T
                    axes.errorbar(
                        positions, means, stds, marker="o", markersize=4, capsize=3, label=label
                    )
                axes.set_xticks(positions, list(records_by_value))
                axes.set(xlabel=SWEEP_LABELS[key], title=title)
            row[0].set_ylabel("test accuracy (%)")
        grid[0, 0].figure.legend(
            *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2
        )


def _group_by_title(groups: RecordGroups, include_model: bool = True) -> dict[str, RecordGroups]:
    """Partition the measured cells of `groups` by their `_format_title`."""
    groups_by_title: dict[str, RecordGroups] = defaultdict(dict)
    for cell, records in groups.items():
        if records:
            groups_by_title[_format_title(cell, include_model)][cell] = records
    return groups_by_title


def _format_title(cell: Cell, include_model: bool = True) -> str:
    """Return the dataset and label rate of `cell`, and its model unless that is the paper's."""
    is_paper_model = cell.method == "amgcn" and not digest_edits(cell.method)
    suffix = f"\n{get_model_title(cell.method)}" if include_model and not is_paper_model else ""
    return f"{DATASET_TITLES[cell.dataset]}, L = {cell.labels_per_class}{suffix}"
