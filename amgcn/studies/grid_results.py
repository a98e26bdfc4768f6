"""The results of a comparison with several cells: ranks, the table and its caption."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from amgcn.runtime.csv_writer import format_csv_rows
from amgcn.studies import compare
from amgcn.studies.compare import SIGNIFICANCE_LEVEL, Summary
from amgcn.studies.grid import (
    AXIS_TITLES,
    Cell,
    format_coordinate,
    format_coordinates,
    list_varying_axes,
)
from amgcn.studies.tables import SIGNIFICANCE_MARK, Bold, Table
from amgcn.studies.variants import get_file_stem, get_row_titles
from amgcn.tasks import SCORE_TITLES

MAX_CELL_COLUMNS = 6  # with more cells than this, and than models, the table has a row per cell


@dataclass
class GridResults:
    """The results of every cell of a grid.

    Parameters
    ----------
    summaries : dict of Cell to Summary
        Each cell's summary, which lacks the models that had a failed run.
    """

    summaries: dict[Cell, Summary]

    @property
    def cells(self) -> list[Cell]:
        """The cells, in the order of the table."""
        return list(self.summaries)

    @cached_property
    def titles(self) -> dict[str, str]:
        """The title of each model by name, in the order in which they were requested."""
        names = dict.fromkeys(name for cell in self.cells for name in cell.jobs)
        return get_row_titles(names, self.cells[0].task)

    @cached_property
    def ranks(self) -> dict[Cell, dict[str, float]]:
        """Each model's rank in each cell that has a score. Tied models share their mean rank."""
        ranks = {}
        for cell, summary in self.summaries.items():
            scores = [summary.get(name, {}).get(cell.metric) for name in self.titles]
            losses = np.array([compare.get_sort_key(score, cell.metric) for score in scores])
            if np.isfinite(losses).any():
                ranks[cell] = {
                    name: float((losses < loss).sum() + ((losses == loss).sum() + 1) / 2)
                    for name, loss in zip(self.titles, losses, strict=True)
                }
        return ranks

    @cached_property
    def mean_ranks(self) -> dict[str, float | None]:
        """Each model's mean rank, or None if no cell has a score."""
        if not self.ranks:
            return dict.fromkeys(self.titles)
        return {
            name: float(np.mean([ranks[name] for ranks in self.ranks.values()]))
            for name in self.titles
        }

    def is_best(self, cell: Cell, name: str) -> bool:
        """Return whether the model `name` has the best score in `cell`, possibly tied."""
        ranks = self.ranks.get(cell)
        return ranks is not None and ranks[name] == min(ranks.values())

    def build_table(self, caption: str) -> Table:
        """Return the table of the ranking metric for every cell and model, with the mean ranks."""
        axes = list_varying_axes(self.cells)
        if any(len(summary) < len(self.titles) for summary in self.summaries.values()):
            caption += " A model without a score ranks last."
        if len(self.cells) <= max(MAX_CELL_COLUMNS, len(self.titles)):
            cell_titles = [", ".join(format_coordinates(cell, axes)) for cell in self.cells]
            rows = [
                [
                    title,
                    *(self._format_entry(cell, name) for cell in self.cells),
                    self._format_mean_rank(name),
                ]
                for name, title in self.titles.items()
            ]
            return Table(caption, ["model", *cell_titles, "mean rank"], rows, fits_page=True)
        rows = [
            [
                *(format_coordinate(cell, axis) for axis in axes),
                *(self._format_entry(cell, name) for name in self.titles),
            ]
            for cell in self.cells
        ]
        rows.append(
            ["mean rank", *[""] * (len(axes) - 1), *map(self._format_mean_rank, self.titles)]
        )
        header = [*(AXIS_TITLES[axis] for axis in axes), *self.titles.values()]
        return Table(caption, header, rows, fits_page=True, has_footer=True)

    def write_tables(self, output_directory: Path, table: Table) -> list[Path]:
        """Write every metric as CSV, and `table` as Markdown and LaTeX. Return the paths."""
        score_columns = compare.list_csv_columns(*self.summaries.values())
        header = [*AXIS_TITLES, "model", "title", "runs", *score_columns]
        header += ["different", "best", "rank", "mean_rank"]
        rows = []
        for cell, summary in self.summaries.items():
            for name in cell.jobs:
                row = summary.get(name, {})
                rows.append(
                    [
                        *cell.coordinates.values(),
                        name,
                        self.titles[name],
                        len(row.get("scores", [])),
                        *map(row.get, score_columns),
                        row.get("different"),
                        self.is_best(cell, name),
                        self.ranks.get(cell, {}).get(name),
                        self.mean_ranks[name],
                    ]
                )
        stem = get_file_stem(self.titles, self.cells[0].task)
        return compare.write_tables(output_directory, stem, format_csv_rows([header, *rows]), table)

    def _format_entry(self, cell: Cell, name: str) -> str:
        row = self.summaries[cell].get(name)
        if row is None:
            return "failed" if name in cell.jobs else "n/a"
        text = compare.format_scores(row, cell.metric) or "undefined"
        if self.is_best(cell, name):
            return Bold(text)
        return text + SIGNIFICANCE_MARK if row["different"] else text

    def _format_mean_rank(self, name: str) -> str:
        rank = self.mean_ranks[name]
        if rank is None:
            return ""
        is_best = rank == min(filter(None, self.mean_ranks.values()))
        return Bold(f"{rank:.2f}") if is_best else f"{rank:.2f}"


def format_caption(cells: Sequence[Cell], run_count: int, trial_count: int) -> str:
    """Return the caption for `cells`, with `run_count` runs after `trial_count` trials."""
    metric = cells[0].metric
    is_grid = len(cells) > 1
    if is_grid:
        scores = SCORE_TITLES[metric] + ("" if metric == "mae" else " in %")
    elif cells[0].task == "regression":
        scores = "scores in % (MAE in the unit of the labels)"
    else:
        scores = "scores in %"
    runs = "from one run"
    if run_count > 1:
        runs = f"mean ± standard deviation of {run_count} runs, {_describe_splits(cells)}"
    sentences = [f"{_describe_constant_axes(cells)}: test {scores}, {runs}."]
    if trial_count:
        sentences.append(f"Each model had {trial_count} trials on validation nodes.")

    correction = "corrected for overlapping splits and for the number of models"
    if cells[0].task == "clustering":
        correction = "corrected for the number of models"
    if is_grid:
        sentences.append("The best is in bold.")
    if is_grid and run_count > 1:
        sentences.append(
            f"{SIGNIFICANCE_MARK}: worse than the best (p < {SIGNIFICANCE_LEVEL}) in a paired "
            f"t-test, {correction}."
        )
    elif run_count > 1:
        sentences.append(
            f"The last column is a paired t-test of {SCORE_TITLES[metric]}, {correction}."
        )
    return " ".join(sentences)


def _describe_constant_axes(cells: Sequence[Cell]) -> str:
    """Return the datasets and the non-zero values that `cells` share, such as the label rate."""
    axes = [
        axis
        for axis, value in cells[0].coordinates.items()
        if value and all(cell.coordinates[axis] == value for cell in cells)
    ]
    if len(cells) == 1:
        axes = [axis for axis in axes if axis != "labels_per_class"]
    phrases = format_coordinates(cells[0], axes)
    if "dataset" not in axes:
        phrases.insert(0, f"Results on {len({cell.dataset for cell in cells})} datasets")
    return ", ".join(phrases)


def _describe_splits(cells: Sequence[Cell]) -> str:
    split_counts = {cell.split_count for cell in cells}
    if cells[0].task == "clustering":
        splits = "which differ only in their seeds"
    elif split_counts == {None}:
        splits = "each on a new random split"
    elif None in split_counts:
        splits = "on a predefined split where there is one, and otherwise on new random splits"
    elif split_counts == {1}:
        splits = "which differ only in their seeds, since the data has one predefined split"
    else:
        splits = "on the data's predefined splits"
    return splits + ("; each run draws new noise" if any(cell.noise for cell in cells) else "")
