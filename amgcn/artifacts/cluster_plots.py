"""The panels of report.png for a clustering."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from amgcn.artifacts.node_results import NodeResults
from amgcn.artifacts.plots import (
    assign_colours,
    compute_principal_components,
    get_drawable_text,
)
from amgcn.data.dataset import is_labelled
from amgcn.tasks import format_score
from amgcn.tasks.clustering import count_pairs

MAX_SCATTER_POINTS = 3000
MAX_PLOTTED_CLUSTERS = 20
MAX_ANNOTATED_CLUSTERS = 12
PLOTTED_MARKER_COUNT = 3


class ClusterReport:
    """The panels for the first run in `document`. Each `_draw_*` method fills one `Axes`."""

    def __init__(self, results: NodeResults, document: Mapping[str, Any]) -> None:
        self.results = results
        self.run = document["runs"][0]
        task, estimates, _, _ = results.prediction
        self.clusters = task.decode_estimates(estimates)
        self.colours = assign_colours(task.format_labels(self.clusters), task.classes)

    def select_panels(self) -> list[Callable[[Axes], None]]:
        """Return the drawing methods that apply to the run, in display order."""
        candidates = [
            (self._draw_clusters, True),
            (self._draw_embedding, True),
            (self._draw_contingency_table, is_labelled(self.results.labels).any()),
            (self._draw_candidates, "candidates" in self.run),
            (self._draw_loss, len(self.run["history"]) > 1),
        ]
        return [draw_panel for draw_panel, applies in candidates if applies]

    def _draw_clusters(self, axes: Axes) -> None:
        clusters = self.run["clusters"][:MAX_PLOTTED_CLUSTERS]
        bars = axes.barh(
            range(len(clusters)),
            [cluster["size"] for cluster in clusters],
            color=[self.colours.get(cluster["cluster"], "lightgrey") for cluster in clusters],
        )
        stabilities = [f"{cluster['stability']:.2f}" for cluster in clusters]
        axes.bar_label(bars, stabilities, padding=2, fontsize=8)
        names = []
        for cluster in clusters:
            markers = [marker["column"] for marker in cluster["markers"][:PLOTTED_MARKER_COUNT]]
            names.append(f"{cluster['cluster']}: {get_drawable_text(', '.join(markers), '', 30)}")
        axes.set_yticks(range(len(names)), [name.rstrip(": ") for name in names], fontsize=8)
        axes.set(
            title="Clusters and their markers", xlabel="nodes (beside each bar: its stability)"
        )
        axes.margins(x=0.15)
        axes.invert_yaxis()

    def _draw_embedding(self, axes: Axes) -> None:
        sample = np.random.default_rng(0).permutation(len(self.clusters))[:MAX_SCATTER_POINTS]
        embedding = self.results.prediction.embedding[sample].astype(np.float64)
        colours = [self.colours.get(str(cluster), "lightgrey") for cluster in self.clusters[sample]]
        x, y = compute_principal_components(embedding).T
        axes.scatter(x, y, s=7, c=colours, linewidths=0)
        axes.set(
            title="Embedding, by cluster",
            xlabel="principal component 1",
            ylabel="principal component 2",
            xticks=[],
            yticks=[],
        )

    def _draw_contingency_table(self, axes: Axes) -> None:
        has_label = is_labelled(self.results.labels)
        table = count_pairs(self.results.labels[has_label], self.clusters[has_label])
        classes = np.argsort(-table.sum(axis=1), kind="stable")[:MAX_PLOTTED_CLUSTERS]
        classes = classes[np.argsort(table[classes].argmax(axis=1), kind="stable")]
        counts = table[classes, :MAX_PLOTTED_CLUSTERS]
        fractions = counts / table[classes].sum(axis=1, keepdims=True).clip(min=1)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        names = [get_drawable_text(self.results.classes[i], f"class {i + 1}") for i in classes]
        axes.set_xticks(range(counts.shape[1]))
        axes.set_yticks(range(len(names)), names, fontsize=8)
        score = format_score("adjusted_rand_index", self.run["adjusted_rand_index"])
        axes.set(title=f"Labels and clusters (ARI {score})", xlabel="cluster", ylabel="label")
        if max(counts.shape) <= MAX_ANNOTATED_CLUSTERS:
            for (i, j), count in np.ndenumerate(counts):
                colour = "white" if fractions[i, j] > 0.5 else "black"
                axes.text(j, i, str(count or ""), ha="center", va="center", c=colour, fontsize=7)

    def _draw_candidates(self, axes: Axes) -> None:
        curves: dict[float, list[tuple[int, float]]] = {}
        for candidate in self.run["candidates"]:
            points = curves.setdefault(candidate["weights"]["feature"], [])
            points.append((candidate["hops"], candidate["criterion"]))
        for weight, points in sorted(curves.items()):
            axes.plot(*np.transpose(sorted(points)), "o-", markersize=4, label=f"{weight:g}")
        selected = [candidate for candidate in self.run["candidates"] if candidate["is_selected"]]
        axes.plot(
            [candidate["hops"] for candidate in selected],
            [candidate["criterion"] for candidate in selected],
            "ko",
            fillstyle="none",
            markersize=9,
            label="selected",
        )
        axes.legend(title="weight of the kNN graph", fontsize=8, title_fontsize=8, ncols=2)
        axes.set(
            title="Label-free criterion of each smoothing",
            xlabel="hops\n(clusters that ignore a coherent graph are not eligible)",
            ylabel="nats",
        )

    def _draw_loss(self, axes: Axes) -> None:
        axes.plot([epoch["loss"] for epoch in self.run["history"]])
        axes.set(title="Training loss", xlabel="epoch", ylabel="loss")
