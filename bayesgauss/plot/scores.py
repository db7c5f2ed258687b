"""Held-out scores of several classifiers: as learning curves, or from ``compare``'s table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator
from scipy import stats
from sklearn.model_selection import cross_val_score

from bayesgauss.data.arguments import create_seed, validate_integer
from bayesgauss.data.labels import Labels, find_classes, read_labels
from bayesgauss.evaluation.metrics import compute_log_losses
from bayesgauss.plot import style
from bayesgauss.plot.arguments import read_named_models, validate_label_count

_TEST_FRACTION = 0.3
_SIZE_COUNT = 6
_METRIC_TITLES = {
    "log_loss": "Log loss (nats)",
    "error": "Error rate",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "log_evidence": "Log evidence (nats)",
    "disagrees_with_ml": "Fraction of labels that differ from ML's",
    "disagrees_with_reference": "Fraction of labels that differ from the reference's",
}
_LOSSES = ("log_loss", "error", "brier", "calibration_error")
_GAINS = ("balanced_accuracy", "auc", "log_evidence")
_BASELINE_TITLES = {"": "", "ml": " minus ML", "reference": " minus reference"}
_LOG_SCALE_RATIO = 20


def _set_score_scale(ax: Axes, direction: str, scores: Float[np.ndarray, "..."]) -> None:
    """Start an axis of scores at zero, or make it logarithmic if they differ by a large factor."""
    scores = scores[np.isfinite(scores)]
    low = scores.min(initial=np.inf)
    high = scores.max(initial=0)
    if not 0 < _LOG_SCALE_RATIO * low < high:
        ax.set(**{f"{direction}lim": (0, None)})
        return
    ax.set(**{f"{direction}scale": "log", f"{direction}lim": (low / 2.5, high * 2.5)})
    axis = ax.xaxis if direction == "x" else ax.yaxis
    axis.set_major_locator(LogLocator(subs=(1, 3) if high < 1e3 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _generate_splits(
    codes: Integer[np.ndarray, " N"], repeats: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield training and test rows. Any prefix of the former has the classes in proportion."""
    rng = np.random.default_rng(seed)
    counts = np.bincount(codes)
    training_count = len(codes) - int(_TEST_FRACTION * len(codes))
    for _ in range(repeats):
        shuffled = rng.permutation(len(codes))
        labels = pd.Series(codes[shuffled])
        progress = labels.groupby(labels).cumcount().to_numpy() / counts[labels]
        order = shuffled[np.argsort(progress, kind="stable")]
        yield order[:training_count], order[training_count:]


def _compute_error(model: Any, X: Any, y: Labels) -> float:
    return np.mean(model.predict(X) != y)


def _compute_log_loss(model: Any, X: Any, y: Labels) -> float:
    labels = np.searchsorted(model.classes_, y)
    return compute_log_losses(model.predict_proba(X), labels).mean()


_SCORERS = {"error": _compute_error, "log_loss": _compute_log_loss}


def learning_curves(
    models: Any,
    X: Any,
    y: Any,
    *,
    sizes: Sequence[int] | None = None,
    metric: str = "error",
    repeats: int = 10,
    random_state: Any = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw a held-out score against the number of training rows.

    Each repeat holds out 30% of the rows, and trains copies of all the models on the same nested
    subsets of the rest, each with every class in it. Lines are means over the repeats, and bands
    one standard error of those means.

    Parameters
    ----------
    models : classifier, or mapping of name to classifier
        They need not be fitted, and are left as they are.
    X, y
        Rows and their labels.
    sizes : sequence of int, optional
        Training rows over all classes. By default six, from two a class to all that are left.
    metric : {"error", "log_loss"}
    repeats : int
        The number of random splits.
    random_state : int, Generator, RandomState or None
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
    >>> ax = bg.plot.learning_curves(bg.GaussianClassifier(), X, y, sizes=[15, 90], repeats=2)
    >>> ax.get_xticks().tolist()
    [15, 90]
    """
    if metric not in _SCORERS:
        raise ValueError(f"metric is {metric!r}. Choose one of {list(_SCORERS)}.")
    named = read_named_models(models, "predict" if metric == "error" else "predict_proba")
    validate_integer("repeats", repeats, 2)
    y = read_labels(y)
    validate_label_count(len(X), y)
    classes, codes = find_classes(y)
    splits = list(_generate_splits(codes, repeats, create_seed(random_state)))
    min_size = len(classes)
    max_size = len(splits[0][0])
    if max_size < 2 * min_size or max_size == len(y):
        raise ValueError(f"{len(y)} rows are too few for a learning curve. Give three a class.")
    if sizes is None:
        sizes = np.geomspace(2 * min_size, max_size, _SIZE_COUNT).round().astype(int).tolist()
    counts = np.unique(sizes)
    if counts.dtype.kind not in "iu" or not min_size <= counts[0] <= counts[-1] <= max_size:
        raise ValueError(
            f"sizes is {sizes!r}. Give whole numbers of rows from {min_size}, one for each class, "
            f"to {max_size}, all that are not held out."
        )
    cv = [(training[:count], test) for count in counts for training, test in splits]
    options = {"cv": cv, "scoring": _SCORERS[metric], "error_score": "raise"}
    scores = {
        name: cross_val_score(model, X, y, **options).reshape(len(counts), repeats)
        for name, model in named.items()
    }

    ax = style.ensure_axes(ax)
    entries = []
    for index, (name, score) in enumerate(scores.items()):
        mean = score.mean(1)
        error = stats.sem(score, axis=1)
        point_style = style.get_point_style(index)
        (line,) = ax.plot(counts, mean, ls=style.get_line_style(index), **point_style)
        ax.fill_between(counts, mean - error, mean + error, color=line.get_color(), alpha=0.2, lw=0)
        entries.append((line, name))
    ax.set_xscale("log")
    ax.set_xticks(counts, [f"{count:,}" for count in counts])
    ax.xaxis.set_minor_locator(NullLocator())
    _set_score_scale(ax, "y", np.array([score.mean(1) for score in scores.values()]))
    style.label_axes(ax, "Training rows", f"{_METRIC_TITLES[metric]}, held out")
    style.add_legend(ax, entries)
    return ax


def _describe_metric(score: str, baseline: str, has_error: bool) -> str:
    title = _METRIC_TITLES[score] + _BASELINE_TITLES[baseline] + " ± 1 standard error" * has_error
    separator = ";\n" if baseline else "; "
    if score in _LOSSES:
        return f"{title}{separator}lower is better"
    return f"{title}{separator}higher is better" if score in _GAINS else title


def comparison(table: pd.DataFrame, ax: Axes | None = None, *, metric: str = "log_loss") -> Axes:
    """Draw one column of a comparison, with bars of one standard error.

    The right margin gives each row's value and how it was held out.

    Parameters
    ----------
    table : DataFrame
        What ``bayesgauss.compare`` returned, or some of its rows.
    ax : Axes, optional
        By default, those of a new figure.
    metric : str
        Any score or paired difference in ``table``, such as ``"auc"`` or ``"error_minus_ml"``.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> table = bg.compare(X, y, covariance_types=["full"])
    >>> bg.plot.comparison(table, metric="error").get_xlabel()
    'Error rate ± 1 standard error; lower is better'
    """
    score, _, baseline = str(metric).partition("_minus_")
    if score not in _METRIC_TITLES or baseline not in _BASELINE_TITLES:
        raise ValueError(
            f"metric is {metric!r}. Choose one of {list(_METRIC_TITLES)}, or a paired difference "
            "such as 'error_minus_ml'."
        )
    has_error = score != "log_evidence" and not score.startswith("disagrees")
    columns = [metric, f"{metric}_se"] if has_error else [metric]
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table):
        raise ValueError(
            f"table needs at least one row, and the columns {columns}. Pass what "
            "bayesgauss.compare returned."
        )
    value, error = table.reindex(columns=[metric, f"{metric}_se"]).to_numpy(float).T
    keys = table.index.to_frame(index=False).fillna("").astype(str)
    groups = keys.iloc[:, 0]
    methods = pd.factorize(keys.iloc[:, -1])[0]
    starts_group = (groups != groups.shift()).to_numpy() & (keys.shape[1] > 1)
    position = np.arange(len(table)) + 0.6 * starts_group.cumsum()

    ax = style.ensure_axes(ax, (7.2, 1.2 + 0.24 * position[-1]))
    finite = np.isfinite(value)
    for method in np.unique(methods[finite]):
        rows = finite & (methods == method)
        point_style = style.get_point_style(method)
        ax.errorbar(value[rows], position[rows], xerr=error[rows], ls="", **point_style)
    if baseline:
        ax.axvline(0, color="0.4", ls=":", lw=1)
    elif score not in _GAINS:
        _set_score_scale(ax, "x", value)

    names = [", ".join(filter(None, key)) for key in keys.to_numpy()]
    ax.set_yticks(position, names, **style.PLAIN_TEXT)
    ax.set_ylim(position[-1] + 0.8, position[0] - 0.8)
    value_axis = ax.secondary_yaxis("right")
    texts = [f"{each:.{5 if score in _GAINS else 3}g}" for each in value]
    texts = np.where(finite, texts, "n/a").tolist()
    if "held_out" in table and score != "log_evidence":  # the evidence is of all training rows
        texts = [
            f"{text} ({scheme})" for text, scheme in zip(texts, table["held_out"], strict=True)
        ]
    value_axis.set_yticks(position, texts, **style.PLAIN_TEXT)
    value_axis.tick_params(length=0)
    ax.grid(axis="y", color="0.92")
    ax.set_xlabel(_describe_metric(score, baseline, has_error))
    return ax
