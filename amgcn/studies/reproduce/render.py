"""Rendering of a target's tables and figures from records, without datasets or training."""

import logging
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from amgcn.runtime.files import write_text
from amgcn.studies.records import RecordStore
from amgcn.studies.reproduce import figures, tables
from amgcn.studies.reproduce.tables import Cell, RecordGroups
from amgcn.studies.reproduce.targets import TARGETS, PaperJob, Scope
from amgcn.studies.schema import Record
from amgcn.studies.tables import Table
from amgcn.training.edits import digest_edits, get_file_suffix

logger = logging.getLogger(__name__)

TABLE_BUILDERS: dict[str, Callable[[RecordGroups], list[Table]]] = {
    "table2": lambda groups: [
        *(tables.build_table2(groups, metric) for metric in tables.METRIC_TITLES),
        tables.build_selection_table(groups),
    ],
    "ablation": lambda groups: [tables.build_variant_table(groups, "The two constraints")],
    "case-studies": lambda groups: [tables.build_case_study_table(groups)],
    "attention": lambda groups: [tables.build_attention_table(groups)],
    "sweeps": lambda groups: [tables.build_variant_table(groups, "Sweeps")],
    "plus": lambda groups: [
        tables.build_variant_table(
            groups, "AM-GCN+ with its default setting, and without each part"
        )
    ],
}
PLOT_FUNCTIONS = {
    "ablation": figures.plot_ablation,
    "case-studies": figures.plot_attention,
    "attention": figures.plot_attention,
    "embeddings": figures.plot_embeddings,
    "sweeps": figures.plot_sweeps,
}


def render_target(
    target: str, scope: Scope, store: RecordStore, output_directory: Path
) -> list[Path]:
    """Write the tables and figures of `target` from the records in `store`.

    Returns
    -------
    list of Path
        The files written to `output_directory`; none if the target has no records.
    """
    groups = group_records(target, scope, store)
    measured_methods = {cell.method for cell, records in groups.items() if records}
    if not measured_methods:
        return []
    # An edit to any of the target's methods changes the file names, because the table of the
    # unedited code may have a row for that method.
    default_jobs = TARGETS[target](Scope(overrides=scope.overrides))
    suffix = get_file_suffix(measured_methods | {job.method for job in default_jobs})
    paths = []
    for file_name, text in render_texts(target, groups, suffix).items():
        write_text(output_directory / file_name, text)
        paths.append(output_directory / file_name)

    plot = PLOT_FUNCTIONS.get(target)
    has_attention = any("trend" in records[0] for records in groups.values() if records)
    if plot is None or (plot is figures.plot_attention and not has_attention):
        return paths
    figure_paths = [output_directory / f"{target}{suffix}.{kind}" for kind in ("png", "pdf")]
    plot(groups, figure_paths)
    return paths + figure_paths


def render_texts(target: str, groups: RecordGroups, suffix: str = "") -> dict[str, str]:
    """Return the text files of `target` by file name, with `suffix` appended to each stem."""
    if target not in TABLE_BUILDERS:
        return {}
    target_tables = [table for table in TABLE_BUILDERS[target](groups) if table.rows]
    texts = {
        f"{target}{suffix}.md": "\n".join(table.to_markdown() for table in target_tables),
        f"{target}{suffix}.tex": "\n".join(table.to_latex() for table in target_tables),
    }
    if target != "attention":
        texts[f"{target}{suffix}.csv"] = tables.format_scores_csv(groups)
    if target == "table2":
        texts[f"table2-beside-paper{suffix}.csv"] = tables.format_scores_csv(
            groups, include_paper=True
        )
    return texts


def group_records(target: str, scope: Scope, store: RecordStore) -> RecordGroups:
    """Return the records in `store` for each cell of `target`.

    The result has every cell in `scope`, and the target's other cells that have records, so that
    a narrower scope does not remove rows from an existing table.
    """
    scoped_jobs = list(TARGETS[target](scope))
    jobs_by_cell: dict[Cell, dict[int, PaperJob]] = defaultdict(dict)
    for job in [*TARGETS[target](Scope(overrides=scope.overrides)), *scoped_jobs]:
        jobs_by_cell[_get_cell(job)][job.settings.seed] = job

    jobs = [job for jobs_by_seed in jobs_by_cell.values() for job in jobs_by_seed.values()]
    record_by_job: dict[PaperJob, Record] = {}
    for method in dict.fromkeys(job.method for job in jobs):
        record_by_job |= _select_records([job for job in jobs if job.method == method], store)

    groups = {
        cell: [
            record_by_job[job] for _, job in sorted(jobs_by_seed.items()) if job in record_by_job
        ]
        for cell, jobs_by_seed in jobs_by_cell.items()
    }
    scoped_cells = set(map(_get_cell, scoped_jobs))
    return {cell: records for cell, records in groups.items() if records or cell in scoped_cells}


def _get_cell(job: PaperJob) -> Cell:
    return Cell(job.dataset, job.source.labels_per_class or 0, job.method, job.variant)


def _select_records(jobs: list[PaperJob], store: RecordStore) -> dict[PaperJob, Record]:
    """Return the newest record of each of `jobs`, which have the same method.

    All the records are from one version of the code: the current one if it has any records, and
    otherwise that of the newest record.
    """
    # A record from before or after an edit belongs to a different model, so it is never used.
    edits = digest_edits(jobs[0].method)
    candidates = [
        (job, record)
        for job in jobs
        for record in store.find_records(job)
        if record.get("edits") == edits
    ]
    if not candidates:
        return {}
    records = [record for _, record in candidates]
    code_digest: str | None = jobs[0].code_digest
    if all(record.get("code") != code_digest for record in records):
        logger.info(f"the records of {jobs[0].method} are from a different version of the code")
        code_digest = max(records, key=lambda record: record.get("time", "")).get("code")
    # Each job's records are ordered oldest first, so the newest overwrites the others.
    return {job: record for job, record in candidates if record.get("code") == code_digest}
