"""Colours, markers and text, the same in every plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from jaxtyping import Float, Integer
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patheffects import AbstractPathEffect, withStroke
from matplotlib.typing import ColorType

from bayesgauss.data.labels import Labels

# Users' text is never mathematics or TeX.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
FOREGROUND_COLOR = "0.15"
OUTLINE_EFFECT: list[AbstractPathEffect] = [withStroke(linewidth=3, foreground="white")]

# Petroff's ten colours stay apart under the common colour-vision deficiencies; grey is moved back.
# The three cycles have coprime lengths, so that no two of MAX_STYLES series look alike.
_COLORS = [mpl.color_sequences["petroff10"][i] for i in (0, 1, 2, 4, 3, 5, 6, 7, 8, 9)]
_MARKERS = "o^sDvPX<*>p"
_LINE_STYLES = ("-", "--", "-.")
MAX_STYLES = len(_COLORS) * len(_MARKERS)
_MAX_INSIDE_LEGEND_ENTRIES = 5
_LEGEND_COLUMN_ENTRIES = 16
_MAX_UNANNOTATED_CLASSES = 4
_MAX_SPARSE_POINTS = 200
MAX_VECTOR_POINTS = 5000  # more are rasterised, or a vector file would be huge

type LegendEntry = tuple[Artist, str]


def get_color(index: int) -> ColorType:
    return _COLORS[index % len(_COLORS)]


def get_line_style(index: int) -> str:
    return _LINE_STYLES[index % len(_LINE_STYLES)]


def get_point_style(index: int) -> dict[str, Any]:
    return {"color": get_color(index), "marker": _MARKERS[index % len(_MARKERS)]}


def ensure_axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    """Return ``ax``, or the axes of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # callers who bring their own Figure need no backend

    return plt.subplots(figsize=size, layout="constrained")[1]


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **PLAIN_TEXT)
    ax.set_ylabel(y, **PLAIN_TEXT)


def draw_points(
    ax: Axes,
    points: Float[np.ndarray, "N 2"],
    labels: Integer[np.ndarray, " N"],
    classes: Labels,
    dense_alpha: float = 0.7,
) -> list[LegendEntry]:
    """Draw points by class, and return each class's legend entry. The index K is unlabelled.

    Many points are drawn smaller, and with an alpha of at most ``dense_alpha``.
    """
    crowding = max(1, len(points) / _MAX_SPARSE_POINTS)
    options: dict[str, Any] = {
        "s": max(2, 34 / crowding**0.6),
        "alpha": 1 if crowding == 1 else dense_alpha * max(0.5, crowding**-0.15),
        "linewidths": 0.5 if crowding == 1 else 0,
        "edgecolors": FOREGROUND_COLOR,
        "rasterized": len(points) > MAX_VECTOR_POINTS,
        "zorder": 4.5 if crowding == 1 else 2,  # a few points go over the lines, many under
    }
    for index in np.unique(labels).tolist():
        is_labeled = index < len(classes)
        by_class = get_point_style(index) if is_labeled else {"color": FOREGROUND_COLOR}
        x, y = points[labels == index].T
        ax.scatter(x, y, **by_class, **options)
    return [
        (Line2D([], [], ls="", **get_point_style(index)), str(label))
        for index, label in enumerate(classes)
    ]


def annotate_class(
    ax: Axes, classes: Labels, index: int, point: Float[np.ndarray, "2"], offset: float = 0
) -> None:
    """Write a class's label ``offset`` points above ``point``, if colours would not suffice."""
    if len(classes) > _MAX_UNANNOTATED_CLASSES:
        text = ax.annotate(
            str(classes[index]),
            tuple(point),
            (0, offset),
            textcoords="offset points",
            ha="center",
            va="center",
        )
        text.set(size="small", weight="bold", path_effects=OUTLINE_EFFECT, zorder=7, **PLAIN_TEXT)


def _is_covering_points(ax: Axes, legend: Legend) -> bool:
    ax.get_xlim()  # applies any pending autoscaling to transData
    box = legend.get_window_extent().padded(2)
    return any(
        box.count_contains(ax.transData.transform(each.get_offsets()))
        for each in ax.collections
        if isinstance(each, PathCollection)
    )


def add_legend(ax: Axes, entries: Sequence[LegendEntry], loc: str = "best") -> None:
    """Add a legend of plain text; beside the axes if it is long or would cover a point."""
    if not entries:
        return

    def create_legend(**position: Any) -> Legend:
        handles, labels = zip(*entries, strict=True)
        legend = ax.legend(handles, labels, fontsize="small", **position)
        for text in legend.get_texts():
            text.set(**PLAIN_TEXT)
        return legend

    if len(entries) > _MAX_INSIDE_LEGEND_ENTRIES or _is_covering_points(ax, create_legend(loc=loc)):
        create_legend(
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            borderaxespad=0,
            ncols=-(-len(entries) // _LEGEND_COLUMN_ENTRIES),
            frameon=False,
        )


def draw_diagonal(ax: Axes, end: float = 1) -> Line2D:
    return ax.plot([0, end], [0, end], ":", color="0.4", lw=1, zorder=1)[0]
