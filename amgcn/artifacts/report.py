"""report.png: the diagnostic plots of one run, on held-out nodes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from amgcn.artifacts.cluster_plots import ClusterReport
from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.plots import (
    COLOURS,
    compute_principal_components,
    create_figure,
    draw_attention_boxes,
    draw_class_scatter,
    get_drawable_text,
)
from amgcn.artifacts.tissue_plot import list_tissue_panels
from amgcn.data.dataset import is_labelled
from amgcn.tasks import SCORE_TITLES, format_score, metrics
from amgcn.training.document import TEST_SELECTION_WARNING, list_periods
from amgcn.training.edits import format_model_name

MAX_SCATTER_POINTS = 3000
MAX_PLOTTED_CLASSES = 30
MAX_ANNOTATED_CLASSES = 12  # in a legend, or with counts in the confusion matrix
MIN_BIN_SIZE = 10  # predictions; the reliability curve skips a smaller bin
REFERENCE_LINE_STYLE: Any = {"color": "grey", "linewidth": 0.8, "linestyle": "--"}


def draw_report(path: Path, results: NodeResults, document: Mapping[str, Any]) -> None:
    """Draw the report of `results` to `path`. `document` holds the contents of run.json.

    The document of `predict` has no training runs, so its report shows only the tissue.
    """
    panels = list_tissue_panels(results)
    title = ""
    if "runs" in document:
        report_class = ClusterReport if document["task"] == "clustering" else _Report
        panels += report_class(results, document).select_panels()
        title = _format_title(document)
    row_count = 2 if len(panels) > 3 else 1
    column_count = int(np.ceil(len(panels) / row_count))
    with create_figure([path], row_count, column_count, (5, 4.2), dpi=110) as grid:
        grid[0, 0].figure.suptitle(title)
        for draw_panel, axes in zip(panels, grid.flat, strict=False):
            draw_panel(axes)
        for axes in grid.flat[len(panels) :]:
            axes.set_axis_off()


def _format_title(document: Mapping[str, Any]) -> str:
    rule = document["select"]
    selection = TEST_SELECTION_WARNING if rule == "test" else f"select = {rule}"
    if document["task"] == "clustering":
        selection = f"{len(document['runs'][0]['clusters'])} clusters"
    data_name = get_drawable_text(document["data"]["name"], "the data", 60)
    model_name = get_drawable_text(document["model"], "model", 60)
    return f"{format_model_name(model_name, document.get('edits'))} on {data_name} ({selection})"


def _draw_reliability_bins(
    axes: Axes, probabilities: NDArray, frequencies: NDArray, bin_sizes: NDArray
) -> None:
    """Draw every bin, and connect only adjacent bins with at least `MIN_BIN_SIZE` predictions."""
    is_large = bin_sizes >= MIN_BIN_SIZE
    bins = metrics.assign_calibration_bins(probabilities)
    curve = np.full((2, metrics.CALIBRATION_BIN_COUNT), np.nan)
    curve[:, bins[is_large]] = probabilities[is_large], frequencies[is_large]
    axes.plot(*curve, linewidth=0.8, color=COLOURS[0], gid="reliability")
    areas = 8 + 250 * bin_sizes / bin_sizes.sum()
    axes.scatter(probabilities[is_large], frequencies[is_large], areas[is_large], color=COLOURS[0])
    if not is_large.all():
        axes.scatter(
            probabilities[~is_large],
            frequencies[~is_large],
            areas[~is_large],
            facecolors="none",
            edgecolors="grey",
            label=f"under {MIN_BIN_SIZE} predictions",
        )


class _Report:
    """The panels of the report. Each `_draw_*` method fills one `Axes`.

    The panels show the labelled test nodes or, if there are none, the validation or training nodes.
    """

    def __init__(self, results: NodeResults, document: Mapping[str, Any]) -> None:
        self.document = document
        self.run = document["runs"][0]
        self.periods = list_periods(document["runs"], document["varied"])
        self.prediction = results.prediction
        self.task: Any = results.prediction.task
        labels = self.task.encode_labels(results.labels, results.classes)
        for part in "test", "validation", "train":
            self.part = part
            self.nodes = np.flatnonzero((results.parts == part) & is_labelled(labels))
            if len(self.nodes):
                break
        self.labels = labels[self.nodes]
        self.estimates = self.prediction.estimates[self.nodes]
        if results.fold is None:
            sample = np.random.default_rng(0).permutation(len(self.nodes))
        else:  # the embedding is that of the first fold's model
            sample = np.flatnonzero(results.fold[self.nodes] == 1)
        self.sample = sample[:MAX_SCATTER_POINTS]  # indices into `nodes`
        self.class_names = [
            get_drawable_text(name, f"class {index + 1}")
            for index, name in enumerate(self.task.classes)
        ]
        self.is_binary = self.task.is_single_label and len(self.class_names) == 2

    def select_panels(self) -> list[Callable[[Axes], None]]:
        """Return the drawing methods that apply to the run, in display order."""
        candidates = [
            (self._draw_learning_curves, len(self.run["history"]) > 1),
            (self._draw_periods, len(self.periods) > 1),
            (self._draw_attention, len(self.prediction.attention) > 1),
            (self._draw_member_weights, len(self.run.get("channels", ())) > 1),
            (self._draw_confusion_matrix, self.task.name == "classification"),
            (self._draw_precision_recall, self.is_binary),
            (self._draw_average_precisions, self.task.name == "multi-label"),
            (self._draw_predicted_against_true, self.task.name == "regression"),
            (self._draw_reliability, self.class_names),
            (self._draw_embedding, True),
        ]
        return [draw_panel for draw_panel, applies in candidates if applies]

    def _draw_learning_curves(self, axes: Axes) -> None:
        history = self.run["history"]
        is_validated = self.document["select"] == "validation"
        metric = (
            self.document["settings"]["metric"] if is_validated else self.task.logged_metrics[0]
        )
        for part in "train", "validation", "test":
            if history[0].get(f"{part}_{metric}") is not None:
                axes.plot([epoch[f"{part}_{metric}"] for epoch in history], label=part)
        axes.axvline(self.run["epoch"], color="black", linewidth=0.8, label="selected epoch")
        axes.set(
            title="Selection metric by epoch" if is_validated else "Learning curves",
            xlabel="epoch",
            ylabel=SCORE_TITLES.get(metric, metric.replace("_", " ")),
            ylim=(0, 1.02),
        )
        loss_axes = axes.twinx()
        loss_axes.plot(
            [epoch["loss"] for epoch in history], ":", color="grey", label="training loss"
        )
        loss_axes.set(ylabel="loss")
        loss_axes.spines.right.set_visible(True)
        loss_axes.legend(
            handles=[*axes.lines, *loss_axes.lines],
            loc="upper center",
            bbox_to_anchor=(0.5, -0.15),
            ncols=3,
        )

    def _draw_periods(self, axes: Axes) -> None:
        names = [*self.task.logged_metrics[:1], *(["roc_auc"] if self.is_binary else [])]
        if self.task.is_single_label:
            names.insert(1, "macro_f1")
        for name in names:
            scores = np.array([period[name] for period in self.periods], dtype=float)
            axes.plot(scores, marker="o", label=SCORE_TITLES[name])
        labels = [period["start"] for period in self.periods]
        step = -(-len(labels) // MAX_ANNOTATED_CLASSES)
        axes.set_xticks(
            range(0, len(labels), step), labels[::step], rotation=30, ha="right", fontsize=8
        )
        axes.set(title="Test score by period", xlabel="start of the period", ylabel="score")
        axes.legend()

    def _draw_attention(self, axes: Axes) -> None:
        # Without a graph, the topology channel has only self-loops.
        aliases = {} if self.document["data"]["graphs"] else {"topology": "self-loops"}
        percentiles = {}
        for index, (channel, weights) in enumerate(self.prediction.attention.items()):
            label = get_drawable_text(aliases.get(channel, channel), f"graph {index + 1}")
            percentiles[label] = np.percentile(weights, (5, 25, 50, 75, 95)).tolist()
        draw_attention_boxes(axes, percentiles)
        axes.tick_params("x", labelrotation=30 if len(percentiles) > 4 else 0)
        axes.set(title="Attention per node (whiskers: 5% to 95%)", ylabel="weight")

    def _draw_member_weights(self, axes: Axes) -> None:
        """Draw the weights of the saved ensemble: in cross-validation, their mean over folds."""
        runs = self.document["runs"] if self.document["varied"] == "folds" else [self.run]
        percentages: dict[str, float] = defaultdict(float)
        for run in runs:
            for member in run["channels"]:
                percentages[member["name"]] += 100 * member["weight"] / len(runs)
        names = sorted(percentages, key=lambda name: percentages[name])
        bars = axes.barh(range(len(names)), [percentages[name] for name in names])
        axes.bar_label(bars, fmt="{:.0f}%", padding=2, fontsize=8)
        labels = [
            get_drawable_text(name, f"member {index + 1}", 32) for index, name in enumerate(names)
        ]
        axes.set_yticks(range(len(names)), labels, fontsize=8)
        axes.set(title="Weights of the ensemble's members", xlabel="weight (%)")
        axes.margins(x=0.12)

    def _select_largest_classes(self) -> tuple[NDArray, NDArray, str]:
        """Return the indices of the classes to plot, their support, and a suffix for the title."""
        support = self.task.to_indicators(self.labels).sum(axis=0)
        classes = np.sort(np.argsort(-support, kind="stable")[:MAX_PLOTTED_CLASSES])
        suffix = f", {MAX_PLOTTED_CLASSES} largest" if len(classes) < len(support) else ""
        return classes, support[classes], suffix

    def _draw_confusion_matrix(self, axes: Axes) -> None:
        classes, support, suffix = self._select_largest_classes()
        predictions = self.task.decode_estimates(self.estimates)
        counts = np.array(
            [
                np.bincount(predictions[self.labels == label], minlength=self.task.score_count)[
                    classes
                ]
                for label in classes
            ]
        )
        fractions = counts / support[:, None].clip(min=1)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        names = [self.class_names[label] for label in classes]
        font_size = 8 if len(classes) <= MAX_ANNOTATED_CLASSES else 5
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", fontsize=font_size)
        axes.set_yticks(range(len(names)), names, fontsize=font_size)
        axes.set(title=f"Confusion on {self.part} nodes{suffix}", xlabel="predicted", ylabel="true")
        if len(classes) <= MAX_ANNOTATED_CLASSES:
            for (i, j), count in np.ndenumerate(counts):
                colour = "white" if fractions[i, j] > 0.5 else "black"
                axes.text(j, i, str(count), ha="center", va="center", color=colour, fontsize=8)

    def _get_positive_threshold(self) -> float:
        """Return the probability above which the positive class of a binary task is predicted."""
        positive = self.task.classes[self.task.positive_index]
        name, threshold = next(iter(self.task.thresholds.items()), (positive, 0.5))
        return threshold if name == positive else 1 - threshold

    def _draw_precision_recall(self, axes: Axes) -> None:
        positive = self.task.positive_index
        is_positive = self.labels == positive
        support = max(is_positive.sum(), 1)
        # `sklearn.metrics.precision_recall_curve` would add 0.9 s of imports to a run.
        order = np.argsort(-self.estimates[:, positive])
        steps = np.append(np.flatnonzero(np.diff(self.estimates[order, positive])), len(order) - 1)
        true_positives = is_positive[order].cumsum()[steps]
        axes.step(
            true_positives / support, true_positives / (steps + 1), where="pre", label="model"
        )
        axes.axhline(is_positive.mean(), label="chance", **REFERENCE_LINE_STYLE)
        is_correct = is_positive[self.task.decode_estimates(self.estimates) == positive]
        if len(is_correct):
            label = f"predictions: probability above {self._get_positive_threshold():.3g}"
            axes.plot(
                is_correct.sum() / support, is_correct.mean(), "ko", label=label, clip_on=False
            )
        axes.set(
            title=f"Precision-recall of {self.class_names[positive]} on {self.part} nodes",
            xlabel="recall",
            ylabel="precision",
            xlim=(0, 1),
            ylim=(0, 1.02),
        )
        axes.legend()

    def _draw_average_precisions(self, axes: Axes) -> None:
        classes, support, suffix = self._select_largest_classes()
        y_true = self.task.to_indicators(self.labels)
        average_precisions = metrics.compute_average_precisions(y_true, self.estimates)
        positions = np.arange(len(classes))
        axes.barh(positions, average_precisions[classes], label="model")
        axes.plot(support / len(self.labels), positions, "|", color="black", label="chance")
        axes.set_yticks(
            positions,
            [self.class_names[label] for label in classes],
            fontsize=8 if len(classes) < 20 else 6,
        )
        axes.set(
            title=f"Labels of {self.part} nodes{suffix}", xlabel="average precision", xlim=(0, 1)
        )
        axes.invert_yaxis()
        axes.legend()

    def _draw_predicted_against_true(self, axes: Axes) -> None:
        y_true = self.labels[self.sample]
        axes.scatter(y_true, self.estimates[self.sample, 0], s=7, alpha=0.6, linewidths=0)
        axes.axline((y_true.mean(), y_true.mean()), slope=1, **REFERENCE_LINE_STYLE)
        axes.set(title=f"Predictions on {self.part} nodes", xlabel="true", ylabel="predicted")

    def _draw_reliability(self, axes: Axes) -> None:
        if self.is_binary:
            positive = self.task.positive_index
            outcomes = self.labels == positive
            probabilities = self.estimates[:, positive]
            x_label = f"probability of class {self.class_names[positive]}"
            axes.axvline(self._get_positive_threshold(), c="black", lw=0.8, label="threshold")
        else:
            outcomes, probabilities = self.task.get_confidence_outcomes(self.labels, self.estimates)
            x_label = "predicted probability"
        axes.plot((0, 1), (0, 1), **REFERENCE_LINE_STYLE)
        _draw_reliability_bins(axes, *metrics.compute_calibration_curve(outcomes, probabilities))
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="best", fontsize=8, frameon=True)
        error = self.task.compute_calibration_error(self.labels, self.estimates)
        axes.set(
            title=f"Reliability on {self.part} nodes "
            f"(calibration error {format_score('calibration_error', error)}%)",
            xlabel=f"{x_label} (marker area: bin size)",
            ylabel="observed frequency",
        )

    def _draw_embedding(self, axes: Axes) -> None:
        embedding = self.prediction.embedding[self.nodes[self.sample]].astype(np.float64)
        x, y = compute_principal_components(embedding).T
        labels = self.labels[self.sample]
        axes.set(
            title=f"Embedding of {self.part} nodes, by true label",
            xlabel="principal component 1",
            ylabel="principal component 2",
            xticks=[],
            yticks=[],
        )
        if not self.class_names:
            axes.figure.colorbar(axes.scatter(x, y, c=labels, s=7, linewidths=0))
            return
        y_true = self.task.to_indicators(labels)
        support = y_true.sum(axis=0)
        # A node with several labels takes the colour of its rarest, and one with none is -1.
        node_classes = np.where(y_true, support, len(y_true) + 1).argmin(axis=1)
        node_classes[~y_true.any(axis=1)] = -1
        # Only the largest classes get a colour. The other nodes are grey.
        largest_classes = np.argsort(-support, kind="stable")[:MAX_ANNOTATED_CLASSES]
        is_coloured = np.isin(node_classes, largest_classes)
        classes, colour_indices = np.unique(node_classes[is_coloured], return_inverse=True)
        grey_handle = axes.scatter(
            x[~is_coloured], y[~is_coloured], s=5, color="lightgrey", linewidths=0
        )
        handles = draw_class_scatter(axes, np.column_stack([x, y])[is_coloured], colour_indices)
        names = [self.class_names[label] for label in classes]
        if not is_coloured.all():
            handles.append(grey_handle)
            names.append("others")
        axes.legend(
            handles, names, markerscale=2.5, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1)
        )
