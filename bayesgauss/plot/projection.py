"""Rows in canonical discriminant coordinates."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float, Integer
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from bayesgauss.data.labels import Labels
from bayesgauss.data.schema import Table
from bayesgauss.interpretation.canonical import get_canonical_axes, transform_rows
from bayesgauss.plot import style
from bayesgauss.plot.arguments import read_fit_result, read_rows

_BIN_COUNT_RANGE = 10, 60
_MEAN_STYLE: dict[str, Any] = {
    "color": style.FOREGROUND_COLOR,
    "marker": "+",
    "markersize": 11,
    "markeredgewidth": 2,
    "ls": "",
}


def _draw_histograms(
    ax: Axes, values: Float[np.ndarray, " N"], labels: Integer[np.ndarray, " N"], classes: Labels
) -> list[style.LegendEntry]:
    edges = np.histogram_bin_edges(values, int(np.clip(2 * len(values) ** 0.5, *_BIN_COUNT_RANGE)))
    entries: list[style.LegendEntry] = []
    for index in np.unique(labels).tolist():
        is_labeled = index < len(classes)
        color = style.get_color(index) if is_labeled else style.FOREGROUND_COLOR
        options: dict[str, Any] = {"ec": color, "lw": 1.4, "ls": style.get_line_style(index)}
        counts = np.histogram(values[labels == index], edges)[0]
        patch = ax.stairs(counts, edges, fill=True, fc=to_rgba(color, 0.3), **options)
        entries += [(patch, str(classes[index]))] if is_labeled else []
    ax.margins(y=0.3)  # room for the legend
    return entries


def canonical(model: Any, X: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw rows on the first two canonical discriminant axes, with the fitted class means.

    The coordinates are those of ``model.transform``. Both axes have the same scale, on which the
    pooled within-class standard deviation is one. A model with one axis, such as any with two
    classes, gets a histogram of each class.

    Parameters
    ----------
    model : fitted bayesgauss classifier
    X : array or data frame, (N, D)
        Rows to draw, with all the fitted columns. Missing values are imputed as in ``transform``.
    y : (N,), optional
        Their labels.
    ax : Axes, optional
        By default, those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.plot.canonical(bg.GaussianClassifier().fit(X, y), X, y).get_xlabel()
    'LD1 (99.1% of trace)'
    """
    result = read_fit_result(model)
    axes = get_canonical_axes(result)
    values, labels = read_rows(result, X, y)
    if not axes.names:
        raise ValueError(
            "The model has no canonical axis. It needs two or more classes whose means differ in a "
            "numeric column."
        )
    if not len(values):
        raise ValueError("X has no rows. Pass the rows to draw.")
    coordinates = transform_rows(result, Table(values, result.schema))
    titles = [
        f"{name} ({proportion:.1%} of trace)"
        for name, proportion in zip(axes.names, axes.proportion_of_trace, strict=True)
    ]
    ax = style.ensure_axes(ax)
    if len(titles) == 1:
        entries = _draw_histograms(ax, coordinates[:, 0], labels, result.classes)
        style.label_axes(ax, titles[0], "Rows")
    else:
        entries = style.draw_points(ax, coordinates[:, :2], labels, result.classes)
        present = np.flatnonzero(result.model.class_weight).tolist()
        means = (axes.location @ axes.scalings)[present, :2]
        ax.plot(*means.T, path_effects=style.OUTLINE_EFFECT, zorder=6, **_MEAN_STYLE)
        for index, mean in zip(present, means, strict=True):
            style.annotate_class(ax, result.classes, index, mean, offset=12)
        entries = entries if y is not None else []
        entries.append((Line2D([], [], **_MEAN_STYLE), "Class mean"))
        style.label_axes(ax, *titles[:2])
        ax.set_aspect("equal", "datalim")
    style.add_legend(ax, entries)
    return ax
