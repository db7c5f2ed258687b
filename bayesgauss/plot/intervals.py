"""Each row's probability and interval, under one model or under several side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Integer
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayesgauss.data.labels import Labels
from bayesgauss.plot import style
from bayesgauss.plot.arguments import (
    read_class_indices,
    select_positive_class,
    validate_series_count,
)

_INTERVAL_VARIABLES = ("lower", "probability", "upper")
_MAX_NAMED_ROWS = 30
_GROUP_WIDTH = 0.6  # of one row's intervals, as a fraction of the distance between rows

type Intervals = Float[np.ndarray, "3 N"]  # the values of _INTERVAL_VARIABLES


def _read_result(result: Any) -> Any:
    variables = getattr(result, "data_vars", {})
    if not all(
        name in variables and set(result[name].dims) == {"row", "class"} and result[name].size
        for name in _INTERVAL_VARIABLES
    ):
        raise ValueError(
            f"result needs the variables {list(_INTERVAL_VARIABLES)} over at least one row and "
            "class. Pass what bayesgauss.uncertainty returned, and choose a class with label."
        )
    return result.sortby("class").transpose("row", "class", ...)


def _read_results(named: Mapping[Any, Any]) -> list[Any]:
    """Return the validated results, which all have the same rows and classes."""
    if not named:
        raise ValueError("result is empty. Pass {'name': bayesgauss.uncertainty(model, X)}.")
    validate_series_count(len(named), "models")
    results = [_read_result(each) for each in named.values()]
    for name, result in zip(named, results, strict=True):
        for dim in ("row", "class"):
            if not result.get_index(dim).equals(results[0].get_index(dim)):
                raise ValueError(
                    f"The {dim} coordinate of result {name!r} differs from that of the first. "
                    "Pass results for the same rows, in the same order, and the same classes."
                )
    return results


def _describe_interval(result: Any) -> str:
    """Return text such as "90% credible interval", from the attributes that ``result`` has."""
    level = f"{100 * result.level:g}% " if "level" in result.attrs else ""
    kind = f"{result.interval} " if "interval" in result.attrs else ""
    return f"{level}{kind}interval"


def _draw_bars(ax: Axes, x: np.ndarray, intervals: Intervals, colors: Any) -> None:
    lower, _, upper = intervals
    is_rasterized = len(x) > style.MAX_VECTOR_POINTS
    ax.vlines(x, lower, upper, colors=colors, lw=1, zorder=1, rasterized=is_rasterized)


def _draw_by_class(
    ax: Axes, intervals: Intervals, labels: Integer[np.ndarray, " N"], classes: Labels, prefix: str
) -> list[style.LegendEntry]:
    ranks = np.arange(len(labels))
    _draw_bars(ax, ranks, intervals, [style.get_color(index) for index in labels.tolist()])
    entries = style.draw_points(ax, np.column_stack([ranks, intervals[1]]), labels, classes)
    present = [entries[index] for index in np.unique(labels)]
    return [(handle, f"{prefix}: {name}") for handle, name in present]


def _draw_by_model(
    ax: Axes, intervals: list[Intervals], names: list[str]
) -> list[style.LegendEntry]:
    ranks = np.arange(intervals[0].shape[1])
    offsets = _GROUP_WIDTH * ((np.arange(len(names)) + 0.5) / len(names) - 0.5)
    points = []
    for index, each in enumerate(intervals):
        _draw_bars(ax, ranks + offsets[index], each, [style.get_color(index)])
        points.append(np.column_stack([ranks + offsets[index], each[1]]))
    model_indices = np.arange(len(names)).repeat(len(ranks))
    return style.draw_points(ax, np.vstack(points), model_indices, np.array(names))


def _draw_outcomes(ax: Axes, is_true: Bool[np.ndarray, " N"]) -> style.LegendEntry:
    options: dict[str, Any] = {"rasterized": len(is_true) > style.MAX_VECTOR_POINTS}
    [line] = ax.plot(is_true.astype(float), "x", color=style.FOREGROUND_COLOR, ms=4, **options)
    return line, "Outcome: 1 if the class is true"


def probability_intervals(
    result: Any, y: Any = None, *, label: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw each row's probability and its interval, sorted by the probability.

    Parameters
    ----------
    result : xarray.Dataset, or a dict of them by name
        What ``bayesgauss.uncertainty`` returned, or some of its rows. Several results for the same
        rows are drawn side by side and coloured by name. The first determines the order of the
        rows and their predicted classes.
    y : optional
        The true labels, in the order of the rows. They colour the rows of a single result, in
        place of the predicted class. With a dict, each row's outcome is marked at 0 or 1.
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
    >>> result = bg.uncertainty(bg.BayesianGaussianClassifier().fit(X, y), X[::10], level=0.9)
    >>> bg.plot.probability_intervals(result, y[::10], label=2).get_ylabel()
    'P(2), with 90% credible interval'
    """
    # A Dataset is a Mapping too.
    is_named = isinstance(result, Mapping) and not hasattr(result, "data_vars")
    results = _read_results(result) if is_named else [_read_result(result)]
    first = results[0]
    classes = first["class"].values
    row_count = first.sizes["row"]
    validate_series_count(len(classes), "classes")
    positive = select_positive_class(classes, label)
    predicted = first.probability.values.argmax(1)
    labels = predicted if y is None else read_class_indices(classes, y, row_count)
    drawn_class = predicted if positive is None else np.full(row_count, positive)
    ranks = np.arange(row_count)
    order = np.argsort(first.probability.values[ranks, drawn_class], kind="stable")
    intervals = [
        np.array([each[name].values[order, drawn_class[order]] for name in _INTERVAL_VARIABLES])
        for each in results
    ]
    descriptions = [_describe_interval(each) for each in results]
    distinct_descriptions = list(dict.fromkeys(descriptions))

    ax = style.ensure_axes(ax)
    if is_named:
        names = [str(name) for name in result]
        if len(distinct_descriptions) > 1:
            names = [f"{name} ({text})" for name, text in zip(names, descriptions, strict=True)]
        entries = _draw_by_model(ax, intervals, names)
        if y is not None:
            entries.append(_draw_outcomes(ax, (labels == drawn_class)[order]))
    else:
        prefix = "Predicted" if y is None else "True"
        entries = _draw_by_class(ax, intervals[0], labels[order], classes, prefix)
    if row_count <= _MAX_NAMED_ROWS:
        row_names = [str(name) for name in first["row"].values[order]]
        ax.set_xticks(ranks, row_names, rotation=90, **style.PLAIN_TEXT)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    subject = "predicted class" if positive is None else classes[positive]
    description = "\nor ".join(distinct_descriptions)
    style.label_axes(ax, "Rows, by probability", f"P({subject}), with {description}")
    ax.set_ylim(-0.03, 1.03)
    style.add_legend(ax, entries)
    return ax
