"""Pictures of explanations."""

from pathlib import Path

import networkx as nx
import numpy as np
from matplotlib.axes import Axes

from amgcn.artifacts.plots import COLOURS, create_figure, get_drawable_text
from amgcn.explanations.explainer import NodeExplanation
from amgcn.explanations.importance import Importance
from amgcn.explanations.pairs import PairExplanation

SUPPORTS = COLOURS[0]
OPPOSES = COLOURS[5]
NEUTRAL = "0.75"
KIND_PREFIXES = {"column": "", "graph": "graph: ", "neighbor": "neighbour ", "label": "label of "}
MAX_BAR_COUNT = 20
MAX_FIGURE_COUNT = 50  # of nodes or pairs, for one command
PAIR_KIND_PREFIXES = {
    "column": "",
    "neighbor": "link to ",
    "similar": "similar to ",
    "context": "edge to ",
}


def draw_importances(path: Path, importances: list[Importance]) -> None:
    """Draw the first of `importances`, which are sorted, as bars in the file `path`."""
    items = importances[:MAX_BAR_COUNT]
    with create_figure([path], 1, 1, (6, 1.2 + 0.22 * len(items))) as grid:
        _draw_bars(grid[0, 0], items)
        grid[0, 0].set(xlabel="increase of the held-out loss when permuted", title="Importance")


def draw_node_explanation(path: Path, explanation: NodeExplanation, is_regression: bool) -> None:
    """Draw the largest effects of `explanation`, and its neighbourhood, in the file `path`."""
    largest = sorted(explanation.effects, key=lambda item: -abs(item.effect))[:MAX_BAR_COUNT]
    node = get_drawable_text(explanation.node, "?")
    title = f"Node {node}: {get_drawable_text(explanation.summary, '?', 50)}"
    quantity = "prediction" if is_regression else "probability"
    with create_figure([path], 1, 2, (5.2, 4.8)) as grid:
        bars, neighbourhood = grid[0]
        _draw_bars(bars, sorted(largest, key=lambda item: -item.effect))
        bars.set(xlabel=f"effect on the {quantity}", title=title)
        _draw_neighbourhood(neighbourhood, explanation)
        neighbourhood.set_title(f"Blue raises the {quantity}, orange lowers it")


def draw_pair_explanation(path: Path, explanation: PairExplanation) -> None:
    """Draw the largest effects of `explanation` as bars in the file `path`."""
    largest = sorted(explanation.effects, key=lambda item: -abs(item.effect))[:MAX_BAR_COUNT]
    effects = sorted(largest, key=lambda item: -item.effect)
    labels = [
        f"{get_drawable_text(node, '?')}: {PAIR_KIND_PREFIXES[kind]}{get_drawable_text(name, '?')}"
        for node, kind, name, _ in effects
    ]
    source, target = (get_drawable_text(node, "?") for node in explanation[:2])
    with create_figure([path], 1, 1, (7, 1.4 + 0.22 * len(effects))) as grid:
        _draw_labelled_bars(grid[0, 0], labels, [item.effect for item in effects])
        title = f"{source} and {target}: score {explanation.score:.3g}"
        grid[0, 0].set(xlabel="effect on the score", title=title)


def _draw_bars(axes: Axes, items: list) -> None:
    labels = [KIND_PREFIXES[kind] + get_drawable_text(name, "?") for kind, name, _ in items]
    _draw_labelled_bars(axes, labels, [value for _, _, value in items])


def _draw_labelled_bars(axes: Axes, labels: list[str], values: list[float]) -> None:
    axes.barh(range(len(values)), values, color=[_get_colour(value) for value in values])
    axes.set_yticks(range(len(values)), labels)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.locator_params(axis="x", nbins=5)
    axes.invert_yaxis()


def _get_colour(effect: float) -> str:
    if effect == 0:
        return NEUTRAL
    return SUPPORTS if effect > 0 else OPPOSES


def _draw_neighbourhood(axes: Axes, explanation: NodeExplanation) -> None:
    """An edge's width shows the neighbour's effect, and a square's size a known label's."""
    centre = explanation.node
    graph = nx.Graph(explanation.edges)
    graph.add_node(centre)
    effects = {(kind, name): effect for kind, name, effect in explanation.effects}
    scale = max((abs(effects[key]) for key in effects if key[0] != "column"), default=1)
    positions = _compute_radial_layout(graph, centre)
    for source, target in graph.edges:
        neighbour = target if source == centre else source
        effect = effects.get(("neighbor", neighbour), 0) if centre in (source, target) else 0
        x, y = np.transpose([positions[source], positions[target]])
        width = 0.6 + 7 * abs(effect) / scale
        axes.plot(
            x,
            y,
            color=_get_colour(effect),
            linewidth=width,
            solid_capstyle="butt",
            zorder=1 + bool(effect),
        )
    for name, (x, y) in positions.items():
        effect = effects.get(("label", name), 0)
        if effect:
            size = 40 + 260 * abs(effect) / scale
            axes.scatter(x, y, size, _get_colour(effect), marker="s", edgecolors="black", zorder=3)
        else:
            colour = "black" if name == centre else "white"
            axes.scatter(x, y, 60, colour, edgecolors="black", zorder=3)
        axes.annotate(
            get_drawable_text(name, "?", 14),
            (x, y),
            xytext=(0, 11),
            textcoords="offset points",
            ha="center",
            fontsize=8,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.6},
        )
    caption = "edge width: the neighbour's effect"
    if any(kind == "label" for kind, _ in effects):
        caption += "; square: a known label's effect"
    axes.set(xticks=[], yticks=[], xlabel=caption, aspect="equal", frame_on=False)
    radius = 1.15 * max(1, *map(np.linalg.norm, positions.values()))
    axes.set(xlim=(-radius, radius), ylim=(-radius, radius))


def _compute_radial_layout(graph: nx.Graph, centre: str) -> dict[str, np.ndarray]:
    """Place each node at its distance from `centre`, within the sector of its parent."""
    tree = nx.bfs_tree(graph, centre)
    leaves = [node for node in nx.dfs_preorder_nodes(tree, centre) if not tree.out_degree(node)]
    leaf_angles = dict(zip(leaves, np.linspace(0, 2 * np.pi, len(leaves) + 1), strict=False))
    positions = {}
    for node, depth in nx.shortest_path_length(tree, centre).items():
        subtree = {node, *nx.descendants(tree, node)}
        angle = np.mean([leaf_angles[leaf] for leaf in subtree if leaf in leaf_angles])
        positions[node] = depth**0.7 * np.array([np.cos(angle), np.sin(angle)])
    return positions
