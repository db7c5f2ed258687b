"""Class densities, as contours or as an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import contourpy
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import Normal, Stroke
from scipy import stats

from bayesgauss.core.discriminant import Discriminant, get_members
from bayesgauss.core.features import FeatureMap, invert_transform, map_features
from bayesgauss.core.sampling import sample_rows
from bayesgauss.model.prediction import create_noise_source
from bayesgauss.plot import style
from bayesgauss.plot.arguments import get_class_index
from bayesgauss.plot.marginal import score_points
from bayesgauss.plot.plane import Plane, compute_limits, create_grid

_ANGLES = np.linspace(0, 2 * np.pi, 181)
_QUANTILES = (np.arange(500) + 0.5) / 500
_SAMPLE_COUNT = 20_000  # which puts a region's probability within about 0.005 of its level
# A dark border, so that a contour stands out from points of its own colour.
_CONTOUR_EFFECTS = [Stroke(linewidth=3, foreground=style.FOREGROUND_COLOR), Normal()]

type Contour = Float[np.ndarray, "V 2"]  # a row of NaN separates closed curves


def _compute_standard_contour(df: float | None, is_product: bool, level: float) -> Contour:
    """Return the density contour that holds ``level`` of a standardised class."""
    circle = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
    if df is None:
        return circle * np.sqrt(stats.chi2.ppf(level, 2))
    if not is_product:
        return circle * np.sqrt(2 * stats.f.ppf(level, 2, df))
    # Two independent t's have the contours log(1 + u²/df) + log(1 + v²/df) = constant.
    terms = np.log1p(stats.t.ppf((1 + _QUANTILES) / 2, df) ** 2 / df)
    constant = np.quantile(terms[:, None] + terms, level)
    return np.sign(circle) * np.sqrt(df * np.expm1(constant * circle**2))


def _compute_exact_contour(discriminant: Discriminant, index: int, level: float) -> Contour:
    structure = discriminant.structure
    df = None if discriminant.df is None else float(discriminant.df[index])
    standard = _compute_standard_contour(df, structure.form == "diagonal", level)
    whitener = discriminant.whitener[0 if structure.shared else index]
    whitener = (whitener if structure.dense else np.diag(whitener))[:2, :2]
    offsets = np.linalg.solve(whitener, standard.T).T
    return discriminant.mean[index, :2] + np.sqrt(discriminant.spread[index]) * offsets


@np.errstate(all="ignore")
def _trace_contour(
    discriminant: Discriminant, index: int, level: float, transform: FeatureMap
) -> Contour:
    """Trace, on a grid, the density that a fraction ``level`` of simulated rows exceed."""
    noise = create_noise_source(np.random.default_rng(0))
    labels = np.full(_SAMPLE_COUNT, index)
    rows = sample_rows(discriminant, noise, _SAMPLE_COUNT, labels)[0][:, :2]
    # A heavy tail can overflow in the inverse transform.
    log_density = np.fmax(score_points(discriminant, rows, "log_density")[:, index], -np.inf)
    threshold = np.quantile(log_density, 1 - level, method="lower")
    # The grid is uniform after the transform, where it resolves a skewed class.
    grid = create_grid(compute_limits(map_features(transform, rows[log_density >= threshold])[0]))
    grid = invert_transform(transform, grid)
    heights = score_points(discriminant, grid, "log_density")[..., index]
    generator = contourpy.contour_generator(
        grid[..., 0], grid[..., 1], heights, line_type="Separate"
    )
    curves: Any = generator.lines(threshold)
    return np.vstack([np.empty((0, 2)), *(np.r_[each, [[np.nan] * 2]] for each in curves)])


def _compute_contour(discriminant: Discriminant, index: int, level: float) -> Contour:
    """Return the boundary of the smallest region that holds ``level`` of class ``index``."""
    features = discriminant.features
    transform = FeatureMap((0, 0))
    if features is not None and features.scale is not None and features.scale[:2].any():
        transform = FeatureMap((0, 0), features.center[:2], features.scale[:2])  # type: ignore[index]
    if transform.scale is None and len(discriminant.mean) == len(discriminant.log_prior):
        return _compute_exact_contour(discriminant, index, level)
    return _trace_contour(discriminant, index, level, transform)


def densities(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    features: Any = None,
    levels: float | Sequence[float] = (0.5, 0.9),
    limits: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw rows, and each class's highest-density regions.

    For one Gaussian or Student-t they are ellipses. A diagonal posterior predictive is a product of
    Student-t densities, whose contours bulge along the axes. With components or a feature transform
    they can have any shape, and several parts.

    Parameters
    ----------
    model : fitted bayesgauss classifier
        An ``AutoGaussianClassifier`` has the densities of its ``best_estimator_``.
    X, y : optional
        Rows to draw, with all the fitted columns, and their labels. ``model.sample`` makes some.
    features : pair of column names or positions, optional
        By default the first two numeric ones in use. The others are marginalised exactly.
    levels : up to three probabilities
        The fraction of its class that each region holds.
    limits : (low, high) or one such pair for each axis, optional
        By default the view holds the rows and the regions.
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
    >>> ax = bg.plot.densities(bg.GaussianClassifier().fit(X, y), X, y, features=(2, 3))
    >>> ax.get_xlabel()
    'Feature 2'
    """
    plane = Plane(model, X, y, features, limits)
    fractions = np.sort(np.ravel(np.asarray(levels, float)))
    if not (1 <= len(fractions) <= 3 and ((fractions > 0) & (fractions < 1)).all()):
        raise ValueError(f"levels is {levels!r}. Give one to three fractions between 0 and 1.")
    # A class that was declared but has no rows has no location yet.
    contours = {
        (index, rank): _compute_contour(get_members(plane.discriminant)[0], index, level)
        for index in np.flatnonzero(plane.result.model.class_weight).tolist()
        for rank, level in enumerate(fractions)
    }
    ax = style.ensure_axes(ax)
    entries = style.draw_points(ax, plane.points, plane.labels, plane.classes, dense_alpha=0.4)
    for (index, rank), contour in contours.items():
        options: dict[str, Any] = {"ls": style.get_line_style(rank), "lw": 1.6, "zorder": 3}
        ax.plot(*contour.T, color=style.get_color(index), path_effects=_CONTOUR_EFFECTS, **options)
        if rank == 0 and len(contour):
            largest = max(np.split(contour, np.flatnonzero(np.isnan(contour[:, 0]))), key=len)
            style.annotate_class(ax, plane.classes, index, np.nanmean(largest, axis=0))
    for rank, level in enumerate(fractions):
        handle = Line2D([], [], color=style.FOREGROUND_COLOR, ls=style.get_line_style(rank))
        entries.append((handle, f"{100 * level:g}% region"))
    if limits is None:
        plane.limits = np.array([ax.get_xlim(), ax.get_ylim()])
    plane.configure_axes(ax, entries)
    return ax


def density_image(
    model: Any,
    label: Any = None,
    *,
    features: Any = None,
    limits: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the density of one class, or of all classes together, at 200 × 200 grid points.

    Parameters
    ----------
    model, features, limits, ax
        As for ``densities``.
    label : optional
        The class to draw. By default the classes are mixed by their prior probabilities.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> model = bg.GaussianClassifier().fit(*load_iris(return_X_y=True))
    >>> bg.plot.density_image(model, 1).images[0].get_size()
    (200, 200)
    """
    plane = Plane(model, None, None, features, limits)
    if label is None:
        log_density = plane.score_grid("log_marginal")
        title = "Density of all classes"
    else:
        index = get_class_index(plane.classes, label)
        title = f"Density of class {label}"
        log_density = plane.score_grid("log_density")[..., index]
    ax = style.ensure_axes(ax)
    plane.draw_image(ax, np.exp(log_density), title, cmap="viridis", vmin=0)
    plane.configure_axes(ax)
    return ax
