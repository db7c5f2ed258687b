"""The Shapley contributions of one row, or of many."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Integer
from matplotlib.axes import Axes
from scipy.special import log_softmax

from bayesgauss.data.arguments import validate_integer
from bayesgauss.data.labels import Labels
from bayesgauss.plot import style
from bayesgauss.plot.arguments import get_class_index, validate_series_count

if TYPE_CHECKING:
    import xarray as xr


def explanation(
    result: xr.Dataset, *, label: Any = None, max_features: int = 10, ax: Axes | None = None
) -> Axes:
    """Draw the contributions from ``bg.explain``, the largest in mean absolute value first.

    One row is drawn as bars, with two standard errors on each side if it is not exact. Several
    rows are drawn as a point for each row and feature, in the color of the explained class.

    Parameters
    ----------
    result : xarray.Dataset
        From ``bg.explain``, or a selection of its rows, such as ``result.isel(row=0)``.
    label : optional
        The class to explain. The default is each row's predicted class.
    max_features : int
        Further features are drawn as one sum.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> result = bg.explain(bg.GaussianClassifier().fit(X, y), X)
    >>> bg.plot.explanation(result.isel(row=70)).get_title()
    'P(2): 0.333 without features, 0.672 with them'
    """
    max_features = validate_integer("max_features", max_features, 1)
    result = _read_result(result)
    classes = result["class"].values
    baseline = result.baseline.values
    log_proba = log_softmax(baseline + result.contribution.values.sum(1), axis=1)
    rows = np.arange(len(baseline))
    explained = log_proba.argmax(1)
    if label is not None:
        explained[:] = get_class_index(classes, label)
    contribution = result.contribution.values[rows, :, explained]
    order = np.argsort(-np.abs(contribution).mean(0), kind="stable")
    shown, others = np.split(order, [max_features])
    names = [str(name) for name in result.feature.values[shown]]
    values = contribution[:, shown]
    if len(others):
        names.append(f"sum of {len(others):,} more")
        values = np.column_stack([values, contribution[:, others].sum(1)])

    ax = style.ensure_axes(ax, (6.4, 1.6 + 0.32 * len(names)))
    if len(rows) == 1:
        index = explained[0]
        _draw_bars(ax, values[0], result.standard_error.values[0, shown, index])
        before, after = np.exp([baseline[0, index], log_proba[0, index]])
        title = f"P({classes[index]}): {before:.3g} without features, {after:.3g} with them"
        ax.set_title(title, **style.PLAIN_TEXT)
    else:
        _draw_rows(ax, values, explained, classes)
    ax.axvline(0, color=style.FOREGROUND_COLOR, lw=0.8)
    ax.set_yticks(range(len(names)), names, **style.PLAIN_TEXT)
    ax.set_ylim(len(names) - 0.5, -0.5)
    target = "predicted class" if label is None else label
    style.label_axes(ax, f"Contribution to log P({target}), relative to the mean class", "")
    return ax


def _read_result(result: Any) -> xr.Dataset:
    """Return ``result`` with the dimensions (row, feature, class)."""
    has_variables = {"contribution", "standard_error", "baseline"} <= set(
        getattr(result, "data_vars", ())
    )
    if not (has_variables and {"feature", "class"} <= set(result.dims) and result.baseline.size):
        raise ValueError(
            "result must be the Dataset from bg.explain, with at least one row and all features "
            "and classes. Select a class with label."
        )
    result = result if "row" in result.dims else result.expand_dims("row")
    return result.transpose("row", "feature", "class")


def _draw_bars(
    ax: Axes, values: Float[np.ndarray, " F"], standard_error: Float[np.ndarray, " S"]
) -> None:
    """The sum of the remaining features, which is last, has no standard error."""
    colors = [style.get_color(0 if value >= 0 else 2) for value in values]
    ax.barh(range(len(values)), values, color=colors)
    if standard_error.any():
        indices = np.arange(len(standard_error))
        ax.errorbar(
            values[indices], indices, xerr=2 * standard_error, ls="", color=style.FOREGROUND_COLOR
        )


def _draw_rows(
    ax: Axes,
    values: Float[np.ndarray, "N F"],
    explained: Integer[np.ndarray, " N"],
    classes: Labels,
) -> None:
    present = np.unique(explained)
    validate_series_count(len(present), "classes")
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, (len(values), 1))
    points = np.column_stack([values.ravel(), (jitter + np.arange(values.shape[1])).ravel()])
    entries = style.draw_points(ax, points, explained.repeat(values.shape[1]), classes)
    style.add_legend(ax, [entries[index] for index in present])
