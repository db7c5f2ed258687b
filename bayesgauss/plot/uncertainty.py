"""The uncertainty of predictions, as a map over two features."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import entr

from bayesgauss.plot import style
from bayesgauss.plot.plane import Plane

_QUANTITY_TITLES = {
    "entropy": "Entropy (nats)",
    "aleatoric_entropy": "Aleatoric entropy (nats)",
    "mutual_information": "Mutual information (nats)",
}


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
        What ``sample_posterior`` returned, to use its draws in place of the model's own.
    quantity : {"entropy", "aleatoric_entropy", "mutual_information"}
        The total; the part due to classes that overlap; or the epistemic uncertainty, which more
        rows would remove. They are those of ``bayesgauss.uncertainty``, except that without a
        ``posterior`` the total is the entropy of ``predict_proba``. Entropies are shaded from 0 to
        log K, and mutual information up to its own maximum.
    draws : int
        The number of draws, or bootstrap refits for maximum likelihood, from a fixed seed. Of a
        ``posterior``, the maximum number of evenly spaced draws to use.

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
    if posterior is None and quantity == "entropy":
        values = entr(plane.score_grid("proba")).sum(-1)
    else:
        from bayesgauss.plot.draws import summarize_model_draws, summarize_posterior_draws

        if posterior is None:
            values = summarize_model_draws(plane, quantity, draws)
        else:
            values = summarize_posterior_draws(plane, posterior, quantity, draws)

    ax = style.ensure_axes(ax)
    maximum = None if quantity == "mutual_information" else np.log(len(plane.classes))
    plane.draw_image(ax, values, _QUANTITY_TITLES[quantity], cmap="Greys", vmin=0, vmax=maximum)
    entries = plane.draw_rows(ax)
    plane.configure_axes(ax, entries if y is not None else [])
    return ax
