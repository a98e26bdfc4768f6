"""The style and drawing functions that the run report and the paper's figures share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from amgcn.runtime.files import write_atomically

# Okabe and Ito's colour-blind-safe palette.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"
EXTENDED_COLOURS = *COLOURS, "#882255", "#332288", "#999933", "#663300"
MAX_COLOURED_CLASSES = 20
MAX_EXACT_PCA_COLUMNS = 1024
STYLE: Any = {
    "text.parse_math": False,  # a class named $x$ is drawn literally
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": mpl.cycler(color=COLOURS),  # type: ignore[attr-defined]
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
# Used, where installed, for characters that matplotlib's default font lacks.
FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
    "PingFang SC",
    "Hiragino Sans",
    "Microsoft YaHei",
    "Yu Gothic",
    "Malgun Gothic",
)


@cache
def _load_code_points() -> dict[str, set[int]]:
    """Return the code points of the default font and of each installed fallback, by font name."""
    paths = {font.name: font.fname for font in font_manager.fontManager.ttflist}
    paths["DejaVu Sans"] = font_manager.findfont("DejaVu Sans")
    return {
        name: set(font_manager.get_font(paths[name]).get_charmap())
        for name in ("DejaVu Sans", *FALLBACK_FONTS)
        if name in paths
    }


def get_drawable_text(text: str, fallback: str, max_length: int = 24) -> str:
    """Return `text` as one line of up to `max_length` characters.

    Return `fallback` instead if no installed font has a glyph for one of these characters.
    """
    text = " ".join(text.split())
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    fonts = _load_code_points().values()
    has_glyphs = all(any(ord(character) in font for font in fonts) for character in text)
    return text if has_glyphs else fallback


@contextmanager
def create_figure(
    paths: Sequence[Path],
    row_count: int,
    column_count: int,
    panel_size: tuple[float, float],
    dpi: int = 150,
) -> Iterator[NDArray]:
    """Yield a grid of axes, and save its figure when the block exits.

    Parameters
    ----------
    paths : sequence of Path
        The files to write. Each suffix selects a format.
    row_count, column_count : int
    panel_size : (float, float)
        The width and height of one panel, in inches.
    dpi : int

    Yields
    ------
    ndarray of Axes, of shape (row_count, column_count)
    """
    figure_size = panel_size[0] * column_count, panel_size[1] * row_count
    with mpl.rc_context(STYLE | {"font.family": list(_load_code_points())}):
        figure = Figure(figure_size, layout="constrained")
        yield figure.subplots(row_count, column_count, squeeze=False)
        for path in paths:
            # Without a creation date, equal figures give equal PDF files.
            metadata = {"CreationDate": None} if path.suffix == ".pdf" else None
            with write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, dpi=dpi, metadata=metadata)


def compute_principal_components(embedding: NDArray) -> NDArray:
    """Compute the first two principal components of `embedding`, of shape (n_nodes, n_columns)."""
    # The padding guarantees two columns.
    centred = np.pad(embedding - embedding.mean(axis=0), ((0, 0), (0, 1)))
    # Importing scikit-learn takes 0.9 s, which pays off only for a wide embedding, such as one
    # with a column per class.
    if centred.shape[1] > MAX_EXACT_PCA_COLUMNS and len(centred) > 1:
        from sklearn.utils.extmath import randomized_svd

        left_vectors, singular_values, _ = randomized_svd(centred, 2, random_state=0)
        return left_vectors * singular_values
    return centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, [-1, -2]]


def assign_colours(names: list[str], classes: list[str]) -> dict[str, Any]:
    """Return a colour for each of the most frequent `names`, in the order of `classes`."""
    frequent_names = [
        name for name, _ in Counter(filter(None, names)).most_common(MAX_COLOURED_CLASSES)
    ]
    ordered_names = [
        name for name in dict.fromkeys([*classes, *frequent_names]) if name in frequent_names
    ]
    palette: Any = COLOURS if len(ordered_names) <= len(COLOURS) else EXTENDED_COLOURS
    if len(ordered_names) > len(palette):
        palette = mpl.colormaps["tab20"](range(MAX_COLOURED_CLASSES))
    return dict(zip(ordered_names, palette, strict=False))


def draw_attention_boxes(axes: Axes, percentiles: Mapping[str, Sequence[float]]) -> None:
    """Draw one box per channel of `percentiles`: the 5th, 25th, 50th, 75th and 95th."""
    boxes = [
        dict(zip(("whislo", "q1", "med", "q3", "whishi"), values, strict=True), label=name)
        for name, values in percentiles.items()
    ]
    artists = axes.bxp(
        boxes, showfliers=False, patch_artist=True, widths=0.6, medianprops={"color": "black"}
    )
    for index, box in enumerate(artists["boxes"]):
        box.set_facecolor(COLOURS[index % len(COLOURS)])
    axes.set_ylim(0, 1)


def draw_class_scatter(axes: Axes, points: NDArray, labels: NDArray) -> list[Any]:
    """Draw `points` of shape (n_points, 2), coloured by the class indices `labels`.

    Return the artist of each class that occurs, in class order.
    """
    palette = COLOURS if labels.max(initial=0) < len(COLOURS) else EXTENDED_COLOURS
    x, y = points.T
    axes.set(xticks=[], yticks=[])
    return [
        axes.scatter(
            x[labels == label],
            y[labels == label],
            s=7,
            color=palette[label % len(palette)],
            linewidths=0,
        )
        for label in np.unique(labels)
    ]
