"""The uncertainty of predictions: as a map over two features, or as an interval for each row."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import entr

from bayesgauss.execution.threads import THREAD_COUNT, run_tasks
from bayesgauss.plot import style
from bayesgauss.plot.arguments import (
    read_class_indices,
    select_positive_class,
    validate_series_count,
)
from bayesgauss.plot.plane import Plane, marginalize_draws

_QUANTITY_TITLES = {
    "entropy": "Entropy (nats)",
    "aleatoric_entropy": "Aleatoric entropy (nats)",
    "mutual_information": "Mutual information (nats)",
}
_INTERVAL_VARIABLES = ("lower", "mean_probability", "upper")
_MAX_NAMED_ROWS = 30


def uncertainty_map(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    features: Any = None,
    posterior: Any = None,
    quantity: str = "entropy",
    draws: int = 500,
    limits: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how uncertain the class is, given two features and nothing else.

    Parameters
    ----------
    model, X, y, features, limits, ax
        As for ``decision_regions``.
    posterior : xarray.DataTree, optional
        What ``sample_posterior`` returned. Without it, the map is the entropy of the model's own
        probabilities; with it, ``quantity`` is as in ``bayesgauss.uncertainty``.
    quantity : {"entropy", "aleatoric_entropy", "mutual_information"}
        The total; the part due to classes that overlap; or the epistemic uncertainty, which more
        rows would remove. Entropies are shaded from 0 to log K, and mutual information up to its
        own maximum.
    draws : int
        The maximum number of evenly spaced draws to use.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> ax = bg.plot.uncertainty_map(bg.BayesianGaussianClassifier().fit(X, y), X, y)
    >>> ax.images[0].colorbar.ax.get_ylabel()
    'Entropy (nats)'
    """
    plane = Plane(model, X, y, features, limits)
    plane.require_several_classes()
    if quantity not in _QUANTITY_TITLES:
        raise ValueError(f"quantity is {quantity!r}. Choose one of {list(_QUANTITY_TITLES)}.")
    if posterior is None and quantity != "entropy":
        raise ValueError(f"{quantity} needs draws. Pass posterior=model.sample_posterior().")
    discriminants = (
        [plane.discriminant] if posterior is None else marginalize_draws(plane, posterior, draws)
    )

    def score_draw(discriminant: Any) -> np.ndarray:
        """Return a grid for each class's probability, and a last one for the entropy."""
        proba = np.moveaxis(plane.score_grid("proba", discriminant), -1, 0)
        return np.vstack([proba, entr(proba).sum(0, keepdims=True)])

    batches = [discriminants[first::THREAD_COUNT] for first in range(THREAD_COUNT)]
    totals = run_tasks(lambda batch: sum(map(score_draw, batch)), batches)
    *mean_proba, aleatoric = np.divide(sum(totals), len(discriminants))
    entropy = entr(mean_proba).sum(0)
    quantities = entropy, aleatoric, np.maximum(entropy - aleatoric, 0)
    values = dict(zip(_QUANTITY_TITLES, quantities, strict=True))[quantity]

    ax = style.ensure_axes(ax)
    maximum = None if quantity == "mutual_information" else np.log(len(plane.classes))
    plane.draw_image(ax, values, _QUANTITY_TITLES[quantity], cmap="Greys", vmin=0, vmax=maximum)
    entries = plane.draw_rows(ax)
    plane.configure_axes(ax, entries if y is not None else [])
    return ax


def probability_intervals(
    result: Any, y: Any = None, *, label: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw each row's posterior mean probability and credible interval, sorted by the mean.

    Parameters
    ----------
    result : xarray.Dataset
        What ``bayesgauss.uncertainty`` returned, or some of its rows.
    y : optional
        The true labels, in the order of the rows, by which they are coloured. By default rows are
        coloured by their predicted class.
    label : optional
        The class whose probability is drawn. By default it is the second of two classes, and with
        more it is each row's predicted class.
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
    >>> posterior = bg.BayesianGaussianClassifier().fit(X, y).sample_posterior(random_state=0)
    >>> result = bg.uncertainty(posterior, X[::10], level=0.9)
    >>> bg.plot.probability_intervals(result, y[::10], label=2).get_ylabel()
    'P(2), with 90% interval'
    """
    variables = getattr(result, "data_vars", {})
    if not all(
        name in variables and set(result[name].dims) == {"row", "class"} and result[name].size
        for name in ("probability", *_INTERVAL_VARIABLES)
    ):
        raise ValueError(
            f"result needs the variables {list(_INTERVAL_VARIABLES)} over at least one row and "
            "class. Pass what bayesgauss.uncertainty returned, and choose a class with label."
        )
    result = result.sortby("class").transpose("row", "class", ...)
    classes = result["class"].values
    row_count = result.sizes["row"]
    validate_series_count(len(classes), "classes")
    positive = select_positive_class(classes, label)
    predicted = result.probability.values.argmax(1)
    labels = predicted if y is None else read_class_indices(classes, y, row_count)
    elements = np.arange(row_count), predicted if positive is None else positive
    order = np.argsort(result.mean_probability.values[elements], kind="stable")
    lower, mean, upper = (result[name].values[elements][order] for name in _INTERVAL_VARIABLES)
    ranks = np.arange(row_count)
    labels = labels[order]

    ax = style.ensure_axes(ax)
    colors = [style.get_color(index) for index in labels.tolist()]
    is_rasterized = row_count > style.MAX_VECTOR_POINTS
    ax.vlines(ranks, lower, upper, colors=colors, lw=1, zorder=1, rasterized=is_rasterized)
    entries = style.draw_points(ax, np.column_stack([ranks, mean]), labels, classes)
    if row_count <= _MAX_NAMED_ROWS:
        names = [str(name) for name in result["row"].values[order]]
        ax.set_xticks(ranks, names, rotation=90, **style.PLAIN_TEXT)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    subject = "predicted class" if positive is None else classes[positive]
    level = f"{100 * result.level:g}% " if "level" in result.attrs else ""
    style.label_axes(ax, "Rows, by mean probability", f"P({subject}), with {level}interval")
    ax.set_ylim(-0.03, 1.03)
    prefix = "Predicted" if y is None else "True"
    present = [entries[index] for index in np.unique(labels)]
    style.add_legend(ax, [(handle, f"{prefix}: {name}") for handle, name in present])
    return ax
