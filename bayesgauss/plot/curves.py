"""ROC curves and reliability diagrams. Any scikit-learn classifier can take part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from matplotlib.axes import Axes
from scipy import stats
from sklearn.metrics import RocCurveDisplay

from bayesgauss.data.arguments import validate_integer
from bayesgauss.evaluation.metrics import CALIBRATION_BINS
from bayesgauss.fitting.held_out.record import compute_log_odds
from bayesgauss.plot import style
from bayesgauss.plot.arguments import (
    read_named_models,
    select_positive_class,
    validate_series_count,
)
from bayesgauss.plot.predictions import Predictions, predict_labeled_rows


def _predict_models(
    models: Any, X: Any, y: Any, sample_weight: Any, training_rows: bool | None
) -> tuple[list[tuple[str, Any, Predictions]], str]:
    """Return each model's legend name, classes and predictions, and a suffix for the x label.

    The suffix names the source of the predictions. If the sources differ, the legend names do.
    """
    entries = []
    for name, model in read_named_models(models, "predict_proba").items():
        predictions = predict_labeled_rows(model, X, y, sample_weight, training_rows)
        entries.append((name, model.classes_, predictions))
    sources = {predictions.source for *_, predictions in entries}
    if len(sources) == 1:
        return entries, f"\n({sources.pop()})"
    return [(f"{name} [{each.source}]", classes, each) for name, classes, each in entries], ""


def roc_curves(
    models: Any,
    X: Any,
    y: Any,
    *,
    label: Any = None,
    sample_weight: Any = None,
    training_rows: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw ROC curves of one class against the rest.

    One classifier gets a curve for each class in ``y``. Several get one curve each, which pools
    all (row, class) pairs: the micro-average. With two classes, the second is the positive one.

    Parameters
    ----------
    models : fitted classifier, or mapping of name to fitted classifier
    X, y
        Test rows, or the training rows, which a bayesgauss classifier holds out as in
        ``loo_proba``. The plot says which it shows.
    label : optional
        Draw only this class against the rest.
    sample_weight : (N,), optional
        For training rows, the weights that were passed to ``fit``. The plot counts each row once.
    training_rows : bool, optional
        Whether the models were fitted on these rows. By default that is detected.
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
    >>> model = bg.GaussianClassifier().fit(X[::2], y[::2])
    >>> bg.plot.roc_curves(model, X[1::2], y[1::2], label=2).get_ylabel()
    'True positive rate (class 2)'
    """
    curves: list[tuple[int, str, np.ndarray, np.ndarray]] = []  # style index, name, y_true, scores
    subject = ""
    predictions, caption = _predict_models(models, X, y, sample_weight, training_rows)
    for name, classes, (log_proba, y_true, _) in predictions:
        present = np.flatnonzero(y_true.any(0)).tolist()
        positive = select_positive_class(classes, label)
        if len(present) < 2 or positive not in [None, *present]:
            raise ValueError(
                f"y holds only {classes[present].tolist()}. An ROC curve needs rows both in and "
                "out of its class."
            )
        log_odds = compute_log_odds(log_proba.T).T
        if positive is not None:
            curves.append((len(curves), name, y_true[:, positive], log_odds[:, positive]))
            subject = f" (class {classes[positive]})"
        elif isinstance(models, Mapping):
            curves.append((len(curves), name, y_true.ravel(), log_odds.ravel()))
            subject = " (classes pooled)"
        else:
            validate_series_count(len(present), "classes")
            curves += [(k, str(classes[k]), y_true[:, k], log_odds[:, k]) for k in present]

    ax = style.ensure_axes(ax)
    entries = []
    for index, name, is_positive, scores in curves:
        options = {"color": style.get_color(index), "ls": style.get_line_style(index)}
        display = RocCurveDisplay.from_predictions(is_positive, scores, ax=ax, curve_kwargs=options)
        entries.append((display.line_, f"{name} (AUC {display.roc_auc:.4f})"))
    style.draw_diagonal(ax)
    style.label_axes(ax, f"False positive rate{caption}", f"True positive rate{subject}")
    ax.set_aspect("auto")  # so that a corner can be enlarged
    style.add_legend(ax, entries, "lower right")
    return ax


def _assign_bins(
    confidence: Float[np.ndarray, " N"], bins: int, min_rows: int
) -> Integer[np.ndarray, " N"]:
    """Return each row's bin. A bin with too few rows joins the next, or at the top the last."""
    _, occupied, counts = np.unique(
        np.minimum(np.ceil(confidence * bins), bins), return_inverse=True, return_counts=True
    )
    merged = []
    bin_count = 0
    pending_count = 0
    for count in counts:
        merged.append(bin_count)
        pending_count += count
        if pending_count >= min_rows:
            bin_count = bin_count + 1
            pending_count = 0
    return np.minimum(merged, bin_count - 1)[occupied]


def reliability(
    models: Any,
    X: Any,
    y: Any,
    *,
    bins: int = CALIBRATION_BINS,
    min_rows: int = 10,
    sample_weight: Any = None,
    training_rows: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how often the predicted class is right against the probability that it was given.

    Points below the diagonal are overconfident. Bars are 90% Wilson intervals, and a marker's
    area grows with its bin's fraction of the rows.

    Parameters
    ----------
    models : fitted classifier, or mapping of name to fitted classifier
    X, y
        Test rows, or the training rows, which a bayesgauss classifier holds out as in
        ``loo_proba``. The plot says which it shows.
    bins : int
        Bins of equal width between 0 and 1.
    min_rows : int
        Neighbouring bins are joined until each has this many rows.
    sample_weight : (N,), optional
        For training rows, the weights that were passed to ``fit``. The plot counts each row once.
    training_rows : bool, optional
        Whether the models were fitted on these rows. By default that is detected.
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
    >>> model = bg.GaussianClassifier().fit(X[::2], y[::2])
    >>> bg.plot.reliability(model, X[1::2], y[1::2]).get_ylabel()
    'Fraction predicted correctly'
    """
    validate_integer("bins", bins, 1)
    validate_integer("min_rows", min_rows, 1)
    tables = {}
    predictions, caption = _predict_models(models, X, y, sample_weight, training_rows)
    for name, _, (log_proba, y_true, _) in predictions:
        confidence = np.exp(log_proba.max(1))
        is_correct = y_true[np.arange(len(y_true)), log_proba.argmax(1)]
        rows = pd.DataFrame({"confidence": confidence, "is_correct": is_correct})
        tables[name] = rows.groupby(_assign_bins(confidence, bins, min_rows)).agg(
            confidence=("confidence", "mean"),
            correct_count=("is_correct", "sum"),
            row_count=("is_correct", "size"),
        )

    ax = style.ensure_axes(ax)
    entries = []
    for index, (name, table) in enumerate(tables.items()):
        options = style.get_point_style(index)
        tests = map(stats.binomtest, table.correct_count, table.row_count)
        low, high = np.array([test.proportion_ci(0.9, "wilson") for test in tests]).T
        ax.vlines(table.confidence, low, high, color=options["color"], lw=1, alpha=0.6)
        points = table.confidence, table.correct_count / table.row_count
        (line,) = ax.plot(*points, **options, markersize=4, lw=1)
        ax.scatter(*points, 16 + 140 * table.row_count / table.row_count.sum(), **options, zorder=3)
        entries.append((line, name))
    entries.append((style.draw_diagonal(ax), "Perfect calibration"))
    min_confidence = min(table.confidence.min() for table in tables.values())
    ax.set(xlim=(min(0.5, min_confidence) - 0.03, 1.03), ylim=(-0.03, 1.05))
    style.label_axes(
        ax, f"Probability of the predicted class{caption}", "Fraction predicted correctly"
    )
    style.add_legend(ax, entries, "lower right")
    return ax
