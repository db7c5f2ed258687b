"""Decision regions, and the boundaries between them."""

from __future__ import annotations

from typing import Any

import contourpy
import numpy as np
from jaxtyping import Float, Integer
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from scipy import ndimage
from scipy.interpolate import RegularGridInterpolator

from bayesgauss.model.model import Model
from bayesgauss.plot import style
from bayesgauss.plot.arguments import read_fit_result
from bayesgauss.plot.plane import Plane

_MAX_ALPHA = 0.28
_METHOD_NAMES = {"likelihood": "ML", "mode": "Posterior mode", "predictive": "Predictive"}

type Curves = list[Float[np.ndarray, "V 2"]]


def _find_adjacent_classes(best: Integer[np.ndarray, "G G"]) -> Integer[np.ndarray, "P 2"]:
    """Return the pairs of different classes that are the best at neighbouring grid points."""
    pairs = np.vstack([np.c_[lines[:-1].ravel(), lines[1:].ravel()] for lines in (best, best.T)])
    pairs = np.sort(pairs[pairs[:, 0] != pairs[:, 1]])
    return np.unique(pairs, axis=0)


def _trace_boundaries(plane: Plane, scores: Float[np.ndarray, "G G K"]) -> Curves:
    """Return the curves along which the two highest scores are equal."""
    curves: Curves = []
    x = plane.grid[0, :, 0]
    y = plane.grid[:, 0, 1]
    interpolate_scores = RegularGridInterpolator(
        (y, x), np.maximum(scores, -1e300), bounds_error=False, fill_value=None
    )
    for a, b in _find_adjacent_classes(scores.argmax(-1)):
        lines: Any = contourpy.contour_generator(x, y, scores[..., a] - scores[..., b]).lines(0)
        for line in lines:
            # Where a third class beats both, the line is no boundary.
            is_boundary = np.isin(interpolate_scores(line[:, ::-1]).argmax(1), (a, b))
            curves += [line[run] for (run,) in ndimage.find_objects(ndimage.label(is_boundary)[0])]
    return curves


def _shade_regions(ax: Axes, plane: Plane, log_proba: Float[np.ndarray, "G G K"]) -> None:
    """Colour each grid point by its best class, with an alpha of zero where the best two tie."""
    second, first = np.moveaxis(np.sort(np.exp(log_proba))[..., -2:], -1, 0)
    palette = to_rgba_array([style.get_color(index) for index in range(len(plane.classes))])
    colors = palette[log_proba.argmax(-1)]
    colors[..., 3] = _MAX_ALPHA * (first - second)
    plane.draw_image(ax, colors)


def _annotate_regions(ax: Axes, plane: Plane, best: Integer[np.ndarray, "G G"]) -> None:
    for index in np.unique(best):
        depth = ndimage.distance_transform_edt(np.pad(best == index, 1))[1:-1, 1:-1]
        point = plane.grid[np.unravel_index(depth.argmax(), depth.shape)]
        style.annotate_class(ax, plane.classes, index, point)


def _describe_model(model: Model) -> str:
    if model.is_stack:
        return "Stack"
    [member] = model.members
    parts = [_METHOD_NAMES[member.method], member.statistics.covariance_type]
    if member.component_class is not None:
        parts = [f"{len(member.component_class)} components"]
    if member.tail_df is not None:
        parts.append("Student-t")
    if member.features is not None and member.features.scale is not None:
        parts.append("asinh")
    return ", ".join(parts)


def decision_regions(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    features: Any = None,
    reference: Any = None,
    posterior: Any = None,
    draws: int = 30,
    limits: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw which class the model predicts, given two features and nothing else.

    A region's opacity is proportional to the difference between the two highest probabilities.

    Parameters
    ----------
    model : fitted bayesgauss classifier
    X, y : optional
        Rows to draw, with all the fitted columns, and their labels.
    features : pair of column names or positions, optional
        By default the first two numeric ones in use. The others are marginalised exactly.
    reference : fitted bayesgauss classifier of the same columns, optional
        Its boundary is dashed: a point estimate beside the predictive, say.
    posterior : xarray.DataTree, optional
        What ``sample_posterior`` returned. Each draw adds a thin boundary.
    draws : int
        The maximum number of evenly spaced draws to use.
    limits : (low, high) or one such pair for each axis, optional
        By default the view holds ``X`` and the training rows.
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
    >>> ax = bg.plot.decision_regions(bg.GaussianClassifier().fit(X, y), X, y)
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['0', '1', '2', 'ML, full']
    """
    plane = Plane(model, X, y, features, limits)
    plane.require_several_classes()
    log_proba = plane.score_grid("log_proba")
    curves = _trace_boundaries(plane, log_proba)
    layers: list[tuple[str, Curves, dict[str, Any]]] = [
        (_describe_model(plane.result.model), curves, {"lw": 1.8, "zorder": 4})
    ]
    if reference is not None:
        other = read_fit_result(reference)
        scores = plane.score_grid("log_proba", plane.marginalize_reference(other))
        curves = _trace_boundaries(plane, scores)
        layers.append((_describe_model(other.model), curves, {"lw": 1.4, "ls": "--", "zorder": 4}))
    if posterior is not None:
        from bayesgauss.plot.draws import marginalize_draws  # loads xarray

        curves = [
            curve
            for draw in marginalize_draws(plane, posterior, draws)
            for curve in _trace_boundaries(plane, plane.score_grid("log_proba", draw))
        ]
        layers.append(("Posterior draws", curves, {"lw": 0.6, "alpha": 0.35, "zorder": 1}))

    ax = style.ensure_axes(ax)
    _shade_regions(ax, plane, log_proba)
    entries = plane.draw_rows(ax)
    for name, curves, options in layers:
        options["color"] = style.FOREGROUND_COLOR
        ax.add_collection(LineCollection(curves, **options), autolim=False)
        entries.append((Line2D([], [], **options), name))
    _annotate_regions(ax, plane, log_proba.argmax(-1))
    plane.configure_axes(ax, entries)
    return ax
