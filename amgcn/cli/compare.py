"""The `compare` command: train several models on the same splits, and test their differences."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any

from amgcn.cli import printing
from amgcn.cli.parser import (
    DEFAULT_COMPARED_CLUSTERERS,
    DEFAULT_COMPARED_LINK_MODELS,
    DEFAULT_COMPARED_MODELS,
    get_overrides,
)
from amgcn.cli.study import Study
from amgcn.configuration.ini import read_ini
from amgcn.configuration.resolution import get_task_name
from amgcn.data import catalog
from amgcn.data.noise import Noise
from amgcn.runtime.errors import InputError
from amgcn.runtime.files import require_new_directory
from amgcn.settings.source import LINK_TASK
from amgcn.studies import compare
from amgcn.studies.compare import SplitJob, Summary
from amgcn.studies.grid import Cell, Grid, format_coordinates, list_varying_axes
from amgcn.studies.grid_results import GridResults, format_caption
from amgcn.studies.tables import Table
from amgcn.studies.tune import require_tunable
from amgcn.studies.variants import parse_variants
from amgcn.training.document import DOCUMENT_FORMAT
from amgcn.training.link_evaluation import describe_negatives

type RowKey = tuple[Cell, str]  # a cell, and the name of a model in it


def run_command(arguments: Namespace) -> int:
    """Run `amgcn compare` with the parsed `arguments`, and return the exit status."""
    study = Study(arguments)
    if not study.records.directory.is_dir():
        require_new_directory(arguments.out)
    cells = _build_grid(arguments).build_cells(
        arguments.data_dir, lambda dataset: printing.print_status(printing.describe_data(dataset))
    )
    if arguments.trials:
        require_tunable(cells[0].task)
    _require_same_data(cells, study, arguments)
    summaries = _run_cells(cells, study, arguments)
    if not any(summaries.values()):
        return study.report_failures()

    write_results = _write_grid if len(cells) > 1 else _write_single_cell
    table, paths, fields = write_results(summaries, arguments)
    if arguments.json:
        printing.print_json(
            {
                "format": DOCUMENT_FORMAT,
                "task": cells[0].task,
                "score": cells[0].metric,
                **fields,
                "trained": study.trained_count,
                "failed": study.failures,
                "files": list(map(str, paths)),
            }
        )
    else:
        footer = f"wrote {', '.join(path.name for path in paths)} in {arguments.out}"
        printing.print_lines(*table.to_markdown().splitlines(), "", footer)
    return study.report_failures()


def _build_grid(arguments: Namespace) -> Grid:
    levels = arguments.edge_noise, arguments.feature_noise, arguments.label_noise
    combinations = product(*(dict.fromkeys(values or [0.0]) for values in levels))
    overrides = get_overrides(arguments)
    values = (read_ini(arguments.config) if arguments.config else {}) | overrides
    task = get_task_name(values)
    default_models = {
        "clustering": DEFAULT_COMPARED_CLUSTERERS,
        LINK_TASK: DEFAULT_COMPARED_LINK_MODELS,
    }.get(task, DEFAULT_COMPARED_MODELS)
    return Grid(
        datasets=arguments.datasets,
        label_rates=arguments.labelrates,
        noise_levels=[Noise(*combination) for combination in combinations],
        variants=parse_variants(arguments.models or default_models),
        overrides=overrides,
        config=arguments.config,
        metric=arguments.score,
        uses_tuned_settings=not arguments.trials,
        skips_inapplicable_models=not arguments.models,
        task=task,
    )


def _require_same_data(cells: list[Cell], study: Study, arguments: Namespace) -> None:
    """Raise InputError if the output directory has records, but none on the data of `cells`."""
    jobs = [job for cell in cells for job in cell.jobs.values()]
    checksums = {job.get_checksum(arguments.data_dir) for job in jobs}
    # The checksum of a paper dataset also depends on the label rate and the kNN file.
    paper_names = {catalog.get_paper_name(job.source.dataset) for job in jobs}
    is_related = [
        record["checksum"] in checksums or record["dataset"] in paper_names
        for record in study.records
    ]
    if is_related and not any(is_related):
        raise InputError(
            f"{arguments.out} holds a comparison on other data; choose another --out",
            parameter="out",
            value=arguments.out,
        )


def _run_cells(cells: list[Cell], study: Study, arguments: Namespace) -> dict[Cell, Summary]:
    """Run every job, and summarise in each cell the models whose runs all succeeded."""
    axes = [axis for axis in list_varying_axes(cells) if axis != "dataset"]
    run_jobs = {}
    for cell in cells:
        context = "".join(f", {phrase}" for phrase in format_coordinates(cell, axes))
        for name in cell.jobs:
            run_jobs[cell, name] = cell.list_run_jobs(name, arguments.runs, context)
    # Each split has a separate search: one split's validation nodes are another's test nodes.
    if arguments.trials:
        search_jobs = {
            key: [replace(job, trials=arguments.trials) for job in jobs]
            for key, jobs in run_jobs.items()
        }
        run_jobs = {
            key: [
                job.with_settings(record["best"]["values"])
                for job, record in zip(run_jobs[key], records, strict=True)
            ]
            for key, records in _collect_records(search_jobs, study, "search").items()
        }
    seeded_jobs = {
        key: [job.with_seed_offset(index) for index, job in enumerate(jobs)]
        for key, jobs in run_jobs.items()
    }
    runs: dict[Cell, dict[str, list[Any]]] = defaultdict(dict)
    for (cell, name), records in _collect_records(seeded_jobs, study, "run").items():
        runs[cell][name] = records
    return {
        cell: compare.summarise_runs(runs[cell], cell.metric) if runs[cell] else {}
        for cell in cells
    }


def _collect_records(
    jobs_by_row: dict[RowKey, list[SplitJob]], study: Study, unit: str
) -> dict[RowKey, list[Any]]:
    """Run the missing jobs, and return the records of each row that then has all of them."""
    study.run_missing_jobs(chain.from_iterable(jobs_by_row.values()), unit)
    records = {key: list(map(study.find_record, jobs)) for key, jobs in jobs_by_row.items()}
    return {key: row_records for key, row_records in records.items() if all(row_records)}


def _write_single_cell(
    summaries: dict[Cell, Summary], arguments: Namespace
) -> tuple[Table, list[Path], dict[str, Any]]:
    """Write the files of the only cell, and return its table, their paths and its JSON fields."""
    [(cell, summary)] = summaries.items()
    caption = format_caption([cell], arguments.runs, arguments.trials)
    if negatives := next(iter(summary.values())).get("negatives"):
        caption += f" {describe_negatives(negatives)}"
    table = compare.build_table(summary, cell.metric, caption, cell.task)
    paths = compare.write_comparison(
        arguments.out, summary, cell.metric, table, cell.dataset, cell.task
    )
    return table, paths, {"models": summary}


def _write_grid(
    summaries: dict[Cell, Summary], arguments: Namespace
) -> tuple[Table, list[Path], dict[str, Any]]:
    """Write the files of several cells, and return the table, their paths and the JSON fields."""
    from amgcn.studies.curves import plot_curves  # matplotlib is slow to import

    results = GridResults(summaries)
    caption = format_caption(results.cells, arguments.runs, arguments.trials)
    for cell, summary in summaries.items():
        if summary and (negatives := next(iter(summary.values())).get("negatives")):
            caption += f" {cell.dataset}. {describe_negatives(negatives)}"
    table = results.build_table(caption)
    paths = results.write_tables(arguments.out, table) + plot_curves(arguments.out, results)
    cells = [{**cell.coordinates, "models": summary} for cell, summary in summaries.items()]
    return table, paths, {"cells": cells, "mean_ranks": results.mean_ranks}
