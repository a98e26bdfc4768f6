"""report.png of link prediction, which is drawn from run.json alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from amgcn.artifacts.plots import COLOURS, create_figure, get_drawable_text
from amgcn.tasks import SCORE_TITLES, format_score
from amgcn.training.edits import format_model_name

type Document = Mapping[str, Any]


def draw_link_report(path: Path, document: Document) -> None:
    """Draw the report of `document` to `path`, unless it has nothing to show."""
    first_run = document["runs"][0]
    candidates = [
        (_draw_learning_curve, len(first_run["history"]) > 1),
        (_draw_precision_recall, "precisions" in first_run),
        (_draw_hits, "hits" in first_run),
        (_draw_member_weights, "members" in first_run),
    ]
    panels = [draw_panel for draw_panel, applies in candidates if applies]
    if not panels:
        return
    row_count = 2 if len(panels) > 3 else 1
    with create_figure([path], row_count, len(panels) // row_count, (5, 4.2), dpi=110) as grid:
        model = get_drawable_text(document["model"], "model", 60)
        data = get_drawable_text(document["data"]["name"], "the data", 60)
        title = f"{format_model_name(model, document.get('edits'))} on {data} (link prediction)"
        grid[0, 0].figure.suptitle(title)
        for draw_panel, axes in zip(panels, grid.flat, strict=True):
            draw_panel(axes, document)


def _draw_learning_curve(axes: Axes, document: Document) -> None:
    run = document["runs"][0]
    for name in "roc_auc", "average_precision":
        axes.plot(
            [epoch[f"validation_{name}"] for epoch in run["history"]], label=SCORE_TITLES[name]
        )
    axes.axvline(run["epoch"], color="black", linewidth=0.8, label="selected epoch")
    subject = "AM-GCN's validation" if "members" in run else "Validation"
    axes.set(title=f"{subject} scores by epoch", xlabel="epoch", ylim=(0, 1.02))
    axes.legend()


def _draw_precision_recall(axes: Axes, document: Document) -> None:
    runs = document["runs"]
    for run in runs:
        recalls = np.linspace(0, 1, len(run["precisions"]))
        axes.plot(recalls, run["precisions"], color=COLOURS[0], alpha=len(runs) ** -0.5)
    base_rate = runs[0]["negatives"]["base_rate"]
    label = f"chance: {100 * base_rate:.3g}%"
    axes.axhline(base_rate, color="grey", linewidth=0.8, linestyle="--", label=label)
    score = format_score("average_precision", document["average_precision"], 1)
    axes.set(title=f"Test links (average precision {score}%)", xlabel="recall", ylabel="precision")
    axes.set(xlim=(0, 1), ylim=(0, None))
    axes.legend()


def _draw_hits(axes: Axes, document: Document) -> None:
    runs = document["runs"]
    ranks = list(runs[0]["hits"])
    shares = [100 * np.mean([run["hits"][rank] for run in runs]) for rank in ranks]
    axes.bar_label(axes.bar(ranks, shares), fmt="{:.0f}%", padding=2, fontsize=8)
    count = runs[0]["negatives"]["per_query"]
    axes.set(
        title=f"Rank among {f'{count} sampled' if count else 'all'} non-links of the node",
        xlabel="rank",
        ylabel="test links at this rank or better (%)",
        ylim=(0, 105),
    )


def _draw_member_weights(axes: Axes, document: Document) -> None:
    members = [run["members"] for run in document["runs"]]
    weights = 100 * np.mean([[member["weight"] for member in run] for run in members], axis=0)
    bars = axes.barh([member["name"] for member in members[0]], weights)
    axes.bar_label(bars, fmt="{:.0f}%", padding=2, fontsize=8)
    axes.set(title="Weights of the ensemble's members", xlabel="weight (%)")
    axes.margins(x=0.12)
    axes.invert_yaxis()
