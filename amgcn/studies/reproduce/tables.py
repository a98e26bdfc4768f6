"""The paper's tables, computed from records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amgcn.data import catalog
from amgcn.methods import METHODS
from amgcn.methods.registry import is_custom_model
from amgcn.runtime.csv_writer import format_csv_rows
from amgcn.settings.keys import SELECTION_RULES, SelectionRule
from amgcn.studies.reproduce.targets import ATTENTION_PERCENTILES, is_amgcn
from amgcn.studies.schema import Record
from amgcn.studies.tables import Table, get_model_title
from amgcn.training.edits import digest_edits

METRIC_TITLES = {"accuracy": "Accuracy", "macro_f1": "Macro-F1"}
DATASET_TITLES = {
    "case1": "Case 1",
    "case2": "Case 2",
    **{name: entry.title for name, entry in catalog.DATASETS.items()},
}
PAPER_TABLE2_SCORES = catalog.load_paper_scores()
PAPER_CASE_STUDY_ACCURACIES = {
    ("case1", "gcn"): 75.2,
    ("case1", "mlp"): 100,
    ("case2", "gcn"): 87,
    ("case2", "deepwalk"): 100,
}


class Cell(NamedTuple):
    """The coordinates of one result, which is averaged over seeds. The fields are CSV columns."""

    dataset: str
    labels_per_class: int
    method: str
    variant: str = ""


# Each cell's records in the order of their seeds. A cell that is not measured has none.
type RecordGroups = dict[Cell, list[Record]]


def compute_mean_and_std(
    records: Sequence[Record], rule: SelectionRule = "validation", metric: str = "accuracy"
) -> tuple[float, float]:
    """Return the mean and population standard deviation of `metric` under `rule`, in percent."""
    scores = [100 * record[rule][metric] for record in records]
    return round(float(np.mean(scores)), 2), round(float(np.std(scores)), 2)


def format_scores_csv(groups: RecordGroups, include_paper: bool = False) -> str:
    """Return CSV text with one row per cell of `groups` and selection rule.

    `include_paper` adds the paper's scores, and rows for the cells that are not measured.
    """
    columns = [*Cell._fields, "select", "runs"]
    if not any(cell.variant for cell in groups):
        columns.remove("variant")
    columns += [f"{metric}_{suffix}" for metric in METRIC_TITLES for suffix in ("mean", "std")]
    if include_paper:
        columns += [
            f"{metric}_{suffix}" for metric in METRIC_TITLES for suffix in ("paper", "difference")
        ]
        columns.append("note")
    rows = [
        _build_csv_row(cell, records, rule)
        for cell, records in groups.items()
        if records or include_paper
        for rule in SELECTION_RULES
    ]
    return format_csv_rows([columns, *([row.get(name, "") for name in columns] for row in rows)])


def _build_csv_row(cell: Cell, records: list[Record], rule: SelectionRule) -> dict[str, object]:
    paper_scores = _get_paper_scores(cell)
    row = {
        **cell._asdict(),
        "select": rule,
        "runs": len(records),
        **{f"{metric}_paper": score for metric, score in paper_scores.items()},
        "note": "optimistic" if rule == "test" else "",
    }
    if not records:
        return row | {"note": "not measured"}
    for metric in METRIC_TITLES:
        mean, std = compute_mean_and_std(records, rule, metric)
        row |= {f"{metric}_mean": mean, f"{metric}_std": std}
        if metric in paper_scores:
            row[f"{metric}_difference"] = round(mean - paper_scores[metric], 2)
    return row


def build_table2(groups: RecordGroups, metric: str) -> Table:
    """Return the paper's Table 2 for `metric`: our scores, the paper's, and their differences."""
    measured_methods = [cell.method for cell, records in groups.items() if records]
    methods = [
        method
        for method in dict.fromkeys([*METHODS, *measured_methods])
        if method in measured_methods
    ]
    rows = []
    for dataset, rate in _list_datasets_and_rates(groups):
        cells = [Cell(dataset, rate, method) for method in methods]
        is_measured = any(groups.get(cell) for cell in cells)
        our_row = [f"{DATASET_TITLES[dataset]} {rate}", "ours" if is_measured else "not measured"]
        paper_row = ["", "paper"]
        difference_row = ["", "difference"]
        for cell in cells:
            records = groups.get(cell, [])
            paper_score = _get_paper_scores(cell).get(metric)
            our_row.append(_format_score(records, metric=metric))
            paper_row.append(f"{paper_score:.1f}" if paper_score else "")
            difference_row.append(
                f"{compute_mean_and_std(records, metric=metric)[0] - paper_score:+.1f}"
                if records and paper_score
                else ""
            )
        rows += [our_row, paper_row, difference_row] if is_measured else [our_row, paper_row]
    return Table(
        f"{METRIC_TITLES[metric]} (%) at the best validation epoch: {_describe_seeds(groups)}.",
        ["Data, labels per class", "", *map(get_model_title, methods)],
        rows,
    )


def build_selection_table(groups: RecordGroups) -> Table:
    """Return AM-GCN's accuracy in `groups` under each selection rule, beside the paper's."""
    groups = {
        cell: records for cell, records in groups.items() if records and is_amgcn(cell.method)
    }
    rows = []
    for cell, records in groups.items():
        paper_accuracy = _get_paper_scores(cell._replace(method="amgcn"))["accuracy"]
        optimistic_accuracy, _ = compute_mean_and_std(records, "test")
        rows.append(
            [
                _format_row_title(cell),
                *(_format_score(records, rule) for rule in SELECTION_RULES),
                f"{paper_accuracy:.2f}",
                f"{optimistic_accuracy - paper_accuracy:+.1f}",
            ]
        )
    return Table(
        f"AM-GCN's accuracy (%) under each selection rule: {_describe_seeds(groups)}.",
        [
            "Data, labels per class",
            "Last epoch",
            "Best validation epoch",
            "Best test epoch (optimistic)",
            "Paper",
            "Optimistic minus paper",
        ],
        rows,
    )


def build_variant_table(groups: RecordGroups, title: str) -> Table:
    """Return the accuracies in `groups`, with a row per variant and a column per dataset."""
    groups = {cell: records for cell, records in groups.items() if records}
    columns = _list_datasets_and_rates(groups)
    rows = []
    for method, variant in dict.fromkeys((cell.method, cell.variant) for cell in groups):
        row_groups = [groups.get(Cell(*column, method, variant), []) for column in columns]
        means = [compute_mean_and_std(records)[0] for records in row_groups if records]
        rows.append(
            [
                variant + _format_model_suffix(method),
                *map(_format_score, row_groups),
                f"{np.mean(means):.1f}" if all(row_groups) else "",
            ]
        )
    return Table(
        f"{title}: accuracy (%) at the best validation epoch, {_describe_seeds(groups)}.",
        ["", *(f"{DATASET_TITLES[dataset]} {rate}" for dataset, rate in columns), "Mean"],
        rows,
    )


def build_case_study_table(groups: RecordGroups) -> Table:
    """Return the accuracy and median attention of each measured case study in `groups`."""
    rows = [
        [
            f"{DATASET_TITLES[cell.dataset]}, {cell.labels_per_class}",
            get_model_title(cell.method),
            _format_score(records),
            str(PAPER_CASE_STUDY_ACCURACIES.get((cell.dataset, cell.method), "")),
            ", ".join(map(" ".join, _format_median_attention(records).items())),
        ]
        for cell, records in groups.items()
        if records
    ]
    return Table(
        f"Case studies: accuracy (%) at the best validation epoch, {_describe_seeds(groups)}.",
        ["Case, labels per class", "Method", "Ours", "Paper", "Median attention"],
        rows,
    )


def build_attention_table(groups: RecordGroups) -> Table:
    """Return the median attention of each channel in each measured cell of `groups`."""
    medians_by_cell = {
        cell: _format_median_attention(records) for cell, records in groups.items() if records
    }
    channels = dict.fromkeys(channel for medians in medians_by_cell.values() for channel in medians)
    rows = [
        [_format_row_title(cell), *(medians.get(channel, "") for channel in channels)]
        for cell, medians in medians_by_cell.items()
    ]
    return Table(
        "Median attention over the nodes at the best validation epoch, averaged over the seeds.",
        ["Data, labels per class", *channels],
        rows,
    )


def _get_paper_scores(cell: Cell) -> dict[str, float]:
    """Return the scores of `cell` in the paper's Table 2 by metric, or none if it is absent."""
    scores = PAPER_TABLE2_SCORES.get((cell.dataset, cell.labels_per_class, cell.method), ())
    return dict(zip(METRIC_TITLES, scores, strict=False))


def _list_datasets_and_rates(groups: RecordGroups) -> list[tuple[str, int]]:
    return list(dict.fromkeys((cell.dataset, cell.labels_per_class) for cell in groups))


def _format_score(
    records: Sequence[Record], rule: SelectionRule = "validation", metric: str = "accuracy"
) -> str:
    if not records:
        return ""
    mean, std = compute_mean_and_std(records, rule, metric)
    return f"{mean:.1f} ± {std:.1f}" if len(records) > 1 else f"{mean:.1f}"


def _format_median_attention(records: Sequence[Record]) -> dict[str, str]:
    """Return each channel's median attention over the nodes, averaged over `records`."""
    texts = {}
    for channel in records[0].get("attention", {}):
        percentiles = [record["attention"][channel] for record in records]
        texts[channel] = f"{np.mean(percentiles, axis=0)[ATTENTION_PERCENTILES.index(50)]:.2f}"
    return texts


def _describe_seeds(groups: RecordGroups) -> str:
    seed_counts = sorted({len(records) for records in groups.values() if records})
    if seed_counts == [1]:
        return "one seed"
    return f"mean ± standard deviation of {' or '.join(map(str, seed_counts))} seed(s)"


def _format_row_title(cell: Cell) -> str:
    dataset_title = DATASET_TITLES[cell.dataset]
    return f"{dataset_title} {cell.labels_per_class}{_format_model_suffix(cell.method)}"


def _format_model_suffix(method: str) -> str:
    """Return the text that marks the row of a user's class or an edited model."""
    return f", {get_model_title(method)}" if is_custom_model(method) or digest_edits(method) else ""
