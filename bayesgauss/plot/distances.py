"""The Q-Q plot of squared Mahalanobis distances."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float, Integer
from matplotlib.axes import Axes
from scipy import stats

from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.features import map_features
from bayesgauss.core.scoring import (
    ScoringOptions,
    compute_component_log_densities,
    compute_row_distances,
)
from bayesgauss.data.rows import split_rows
from bayesgauss.model.member import Member
from bayesgauss.plot import style
from bayesgauss.plot.arguments import read_fit_result, read_rows

_MIN_SIMULATED_ROWS = 20_000
_SIMULATED_PER_ROW = 10


@np.errstate(all="ignore")
def _compute_distances(
    model: Member,
    X: Float[np.ndarray, "N D"],
    labels: Integer[np.ndarray, " N"],
    rng: np.random.Generator,
) -> tuple[Integer[np.ndarray, " N"], Float[np.ndarray, " N"]]:
    """Return a component of each row's class, and the row's squared distance from it."""
    discriminant = model.discriminant
    components = labels.astype(int)
    X = X.astype(float) if model.features is None else map_features(model.features, X)[0]
    distances = compute_row_distances(
        model.scorer, np.where(discriminant.active, X, 0), ScoringOptions(True)
    )
    if discriminant.log_weight is not None:
        # Drawn by responsibility. Taking the most probable one would truncate the tails.
        scores = compute_component_log_densities(distances, True) + discriminant.log_weight[:, None]
        scores = scores + rng.gumbel(size=scores.shape)
        is_true_class = np.equal.outer(discriminant.component_class, labels)  # type: ignore[arg-type]
        components = np.where(is_true_class, scores, -np.inf).argmax(0)
    squared = distances.squared[components, :, np.arange(len(X))].sum(1)
    return components, squared / discriminant.spread[components]


def _compute_expected_quantiles(
    discriminant: Discriminant, component: int, row_count: int, rng: np.random.Generator
) -> Float[np.ndarray, " N"]:
    levels = (np.arange(row_count) + 0.5) / row_count
    dimension = discriminant.active.sum()
    if discriminant.df is None:
        return stats.chi2.ppf(levels, dimension)
    df = discriminant.df[component]
    if discriminant.structure.form != "diagonal":
        return dimension * stats.f.ppf(levels, dimension, df)
    # A sum of squares of independent Student-t variables has no closed-form distribution.
    size = max(_MIN_SIMULATED_ROWS, _SIMULATED_PER_ROW * row_count)
    return np.quantile(sum(rng.standard_t(df, size) ** 2 for _ in range(dimension)), levels)


def mahalanobis_qq(model: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each class's sorted squared Mahalanobis distances against the model's quantiles.

    Points follow the diagonal if the model's densities are right, and rise above it for outliers or
    heavy tails. The quantiles are those of χ² for a Gaussian, and of a scaled F distribution for a
    Student-t, which includes every posterior predictive.

    Parameters
    ----------
    model : fitted bayesgauss classifier
        Distances are measured after any feature transform, without the categorical columns. In a
        mixture, each row is assigned a component of its class, drawn by responsibility with a fixed
        seed. An ``AutoGaussianClassifier`` uses its ``best_estimator_``.
    X, y
        Rows and their labels. Those without a label or with a missing numeric value are left out.
        Training rows fall below the diagonal unless a class has many more rows than features.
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
    >>> bg.plot.mahalanobis_qq(bg.GaussianClassifier().fit(X, y), X, y).get_ylabel()
    'Squared Mahalanobis distance'
    """
    result = read_fit_result(model)
    best = result.best_member
    rng = np.random.default_rng(0)
    discriminant = best.discriminant
    values, labels = read_rows(result, X, y)
    if not discriminant.active.any():
        raise ValueError("The model has no numeric column that varies, so it has no distances.")
    is_kept = (labels < len(result.classes)) & ~np.isnan(values)[:, discriminant.active].any(1)
    if not is_kept.any():
        raise ValueError("No row of X has both a label and all its numeric values. Pass some.")
    values = values[is_kept]
    labels = labels[is_kept]

    components = np.empty(len(labels), int)
    points = np.empty((len(labels), 2))
    for block in split_rows(len(labels), discriminant.mean.size):
        components[block], points[block, 1] = _compute_distances(
            best, values[block], labels[block], rng
        )
    order = np.argsort(points[:, 1])
    components = components[order]
    points = points[order]
    labels = labels[order]
    for component in np.unique(components).tolist():
        [rows] = np.nonzero(components == component)
        points[rows, 0] = _compute_expected_quantiles(discriminant, component, len(rows), rng)

    ax = style.ensure_axes(ax)
    entries = style.draw_points(ax, points, labels, result.classes)
    style.draw_diagonal(ax, points[:, 0].max())
    style.label_axes(ax, "Quantile under the model", "Squared Mahalanobis distance")
    style.add_legend(ax, entries)
    return ax
