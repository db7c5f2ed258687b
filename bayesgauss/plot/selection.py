"""The held-out score of a feature selector at each step."""

from __future__ import annotations

from matplotlib.axes import Axes
from sklearn.utils.validation import check_is_fitted

from bayesgauss.evaluation.selection import FeatureSelector, compute_error_threshold
from bayesgauss.plot import style

_METRIC_TITLES = {"error": "Error rate", "log_loss": "Log loss (nats)"}


def selection_path(
    selector: FeatureSelector, *, metric: str = "error", ax: Axes | None = None
) -> Axes:
    """Draw the held-out score after each added feature, with bars of one standard error.

    Parameters
    ----------
    selector : fitted FeatureSelector
    metric : {"error", "log_loss"}
    ax : Axes, optional
        By default, those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> selector = bg.FeatureSelector().fit(*load_iris(return_X_y=True, as_frame=True))
    >>> bg.plot.selection_path(selector).get_yticklabels()[0].get_text()
    '1: petal length (cm)'
    """
    if not isinstance(selector, FeatureSelector):
        raise ValueError(
            f"selector is a {type(selector).__name__}. Pass a fitted FeatureSelector; of a "
            "pipeline, pass that step."
        )
    if metric not in _METRIC_TITLES:
        raise ValueError(f"metric is {metric!r}. Choose one of {list(_METRIC_TITLES)}.")
    check_is_fitted(selector)
    path = selector.path_
    panel_size = selector.n_features_

    ax = style.ensure_axes(ax, (6.4, 1.6 + 0.2 * len(path)))
    ax.errorbar(path[metric], path.index, xerr=path[f"{metric}_se"], **style.get_point_style(0))
    band = ax.axhspan(0.5, panel_size + 0.5, color=style.get_color(1), alpha=0.2, lw=0)
    entries: list[style.LegendEntry] = [(band, f"Selected: {panel_size}")]
    if metric == "error":
        line = ax.axvline(compute_error_threshold(path), ls=":", color=style.FOREGROUND_COLOR)
        entries.append((line, "Lowest + 1 standard error"))
    labels = [
        f"{step}: {feature}" if isinstance(feature, str) else f"{step}: column {feature}"
        for step, feature in path["feature"].items()
    ]
    ax.set_yticks(path.index, labels, **style.PLAIN_TEXT)
    ax.set_ylim(len(path) + 0.5, 0.5)
    ax.set_xlim(left=0)
    style.label_axes(ax, f"{_METRIC_TITLES[metric]} ± 1 standard error, held out", "Feature added")
    style.add_legend(ax, entries)
    return ax
