"""Accuracy on fourteen public graphs.

Usage: python -m benchmarks.suite run|render|ablate [--columns TITLE ...]

run     trains the runs that have no record in results/suite/, and renders
render  writes results/suite.md from those records, with the columns that are complete
ablate  writes results/channels.md: auto's validation score and loss without each ensemble member
"""

import argparse
from collections import defaultdict
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amgcn.cli import main as run_command
from amgcn.configuration.resolution import resolve_settings
from amgcn.methods.base import Target
from amgcn.methods.ensemble.fusion import Fusion
from amgcn.methods.ensemble.member import FitTargets, select_targets
from amgcn.methods.ensemble.model import Auto
from amgcn.runtime.files import write_text
from amgcn.studies.records import RecordStore
from amgcn.studies.tables import Table
from amgcn.training.experiment import Experiment
from amgcn.training.loading import load_training_data
from benchmarks.timing import DATA_DIRECTORY, ROOT

SUITE_DIRECTORY = DATA_DIRECTORY / "suite"
RESULTS_DIRECTORY = ROOT / "results"
FOLD_COUNT = 4


class Protocol(NamedTuple):
    """How one graph is evaluated."""

    run_count: int  # on the graph's first splits or, if it has one split, with this many seeds
    published_best: float | None = None  # docs/protocol.md gives the sources
    metric: Literal["accuracy", "roc_auc"] = "accuracy"


GRAPHS = {
    "photo": Protocol(3, 97.03),
    "computers": Protocol(3, 94.61),
    "coauthor-cs": Protocol(3, 96.38),
    "minesweeper": Protocol(10, 99.07, "roc_auc"),
    "tolokers": Protocol(10, 86.23, "roc_auc"),
    "squirrel": Protocol(10, 45.01),
    "chameleon": Protocol(10, 46.29),
    "actor": Protocol(10, 38.69),
    "cora-public": Protocol(5, 86.9),
    "twitch-de": Protocol(3, None, "roc_auc"),
    "amherst": Protocol(3),
    "usa-airports": Protocol(5),
    "photo-few": Protocol(3),
    "coauthor-cs-few": Protocol(3),
}
# The model and its `effort`, by column title.
COLUMNS = {
    "auto": ("auto", "default"),
    "auto, fast": ("auto", "fast"),
    "deep": ("deep", None),
    "trees": ("trees", None),
    "amgcn-plus": ("amgcn-plus", None),
}


def run_suite(titles: list[str]) -> None:
    """Train the runs of the columns in `titles` that have no record, and render the table."""
    for name, protocol in GRAPHS.items():
        output_directory = RESULTS_DIRECTORY / "suite" / name
        for model, effort in map(COLUMNS.__getitem__, titles):
            options = [
                f"--dataset={SUITE_DIRECTORY / name}.npz",
                f"--models={model}",
                f"--runs={protocol.run_count}",
                f"--score={protocol.metric}",
                f"--out={output_directory}",
            ]
            if effort:
                options.append(f"--set=effort={effort}")
            run_command(["compare", *options])
        for path in output_directory.glob("compare.*"):
            path.unlink()
    render_table()


def render_table() -> None:
    """Write results/suite.md from the records."""
    columns = {
        title: column
        for title, column in COLUMNS.items()
        if all(_load_scores(name, *column) for name in GRAPHS)
    }
    if "auto" not in columns:
        raise SystemExit("the records of the column auto are incomplete; use the command run")
    rows = []
    means = defaultdict(list)
    for name, protocol in GRAPHS.items():
        cells = []
        for title, (model, effort) in columns.items():
            scores = _load_scores(name, model, effort)
            means[title].append(np.mean(scores))
            if title == "auto" and len(scores) > 1:
                cells.append(f"{np.mean(scores):.2f} ± {np.std(scores):.2f}")
            else:
                cells.append(f"{np.mean(scores):.1f}")
        published_best = protocol.published_best
        rows.append(
            [
                f"{name} (ROC-AUC)" if protocol.metric == "roc_auc" else name,
                str(protocol.run_count),
                str(published_best or ""),
                f"{means['auto'][-1] - published_best:+.2f}" if published_best else "",
                *cells,
            ]
        )
    mean_cells = [f"{np.mean(column):.2f}" for column in means.values()]
    table = Table(
        "Test accuracy or ROC-AUC (%), at default settings.",
        ["Graph", "Runs", "Published best", "auto minus published", *columns],
        [*rows, ["Mean", "", "", "", *mean_cells]],
    )
    write_text(RESULTS_DIRECTORY / "suite.md", table.to_markdown())


def _load_scores(name: str, model: str, effort: str | None) -> list[float]:
    """Return the newest score of each run in percent, or no scores if any run is missing."""
    store = RecordStore(RESULTS_DIRECTORY / "suite" / name)
    scores = {
        (record["split"], record["seed"]): 100 * record[GRAPHS[name].metric]
        for record in sorted(store, key=lambda record: record["time"])
        if record["settings"]["model"] == model and record["settings"].get("effort") == effort
    }
    return list(scores.values()) if len(scores) == GRAPHS[name].run_count else []


def ablate_members() -> None:
    """Write results/channels.md: the effect of removing each member from `auto`'s ensemble."""
    effects: dict[str, dict[str, tuple[float, float, float]]] = defaultdict(dict)
    full_scores = []
    for name, protocol in GRAPHS.items():
        overrides = {"dataset": f"{SUITE_DIRECTORY / name}.npz", "model": "auto"}
        settings, source = resolve_settings(None, overrides)
        run = Experiment(load_training_data(source, settings), settings, "cpu").run(
            mask_test_labels=True
        )
        assert isinstance(run.method, Auto)
        targets = FitTargets.from_targets(
            Target.from_nodes(run.method.problem, run.split.train, run.labels),
            Target.from_nodes(run.method.problem, run.split.validation, run.labels),
        )
        predictions = run.method.features.member_scores
        full_score, full_loss = _cross_validate(predictions, targets, protocol.metric)
        full_scores.append(full_score)
        for member, weight in run.method.fusion.weights.items():
            remaining = {key: value for key, value in predictions.items() if key != member}
            score, loss = _cross_validate(remaining, targets, protocol.metric)
            effects[member][name] = weight, full_score - score, 100 * (loss / full_loss - 1)

    rows = []
    for member, effect_by_graph in effects.items():
        weight, score_decrease, loss_increase = np.mean(list(effect_by_graph.values()), axis=0)
        max_increase, graph = max((loss, name) for name, (*_, loss) in effect_by_graph.items())
        rows.append(
            [
                member,
                str(len(effect_by_graph)),
                f"{weight:.0%}",
                f"{score_decrease:+.2f}",
                f"{loss_increase:+.1f}%",
                f"{graph} ({max_increase:+.1f}%)",
            ]
        )
    table = Table(
        "Effect of removing one ensemble member: means over the graphs on which it runs (first "
        "split, one seed), cross-validated on the validation nodes. With all members, the mean "
        f"score is {np.mean(full_scores):.2f}.",
        ["Member", "Graphs", "Weight", "Score decrease", "Loss increase", "Largest on"],
        rows,
    )
    write_text(RESULTS_DIRECTORY / "channels.md", table.to_markdown())


def _cross_validate(
    predictions: dict[str, Tensor], targets: FitTargets, metric: str
) -> tuple[float, float]:
    """Return the ensemble's out-of-fold validation `metric` in percent, and its loss."""
    validation = targets.validation
    folds = torch.arange(len(validation.raw_labels)) % FOLD_COUNT
    scores = torch.zeros(len(folds), validation.task.score_count)
    for fold in range(FOLD_COUNT):
        other_folds = select_targets(validation, np.flatnonzero(folds != fold))
        fusion = Fusion.fit(predictions, FitTargets(targets.train, other_folds))
        scores[folds == fold] = validation.rows.take(fusion(predictions))[folds == fold]
    score = validation.score(metric, validation.task.scores_to_output(scores))
    return 100 * score, float(targets.compute_validation_loss(scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(epilog=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["run", "render", "ablate"])
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    arguments = parser.parse_args()
    if arguments.command == "run":
        run_suite(arguments.columns)
    elif arguments.command == "render":
        render_table()
    else:
        ablate_members()
