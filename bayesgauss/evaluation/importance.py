"""How much worse held-out predictions get without each feature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.core.scoring import compute_probabilities
from bayesgauss.data.arguments import validate_boolean
from bayesgauss.data.labels import assign_folds
from bayesgauss.data.rows import LabeledRows, count_missing_values, split_rows
from bayesgauss.data.schema import Table
from bayesgauss.evaluation.metrics import compute_log_losses, estimate_means, find_clusters
from bayesgauss.execution.executors import MIN_COMPILED_ROWS
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.held_out import hide_columns
from bayesgauss.fitting.prediction import predict_rows
from bayesgauss.fitting.reservoir import hash_rows
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.fitting.training_rows import (
    compute_held_out_logits,
    merge_copies,
    validate_training_rows,
)
from bayesgauss.interpretation.report import get_feature_index

_MAX_OVERLAP = 0.5  # the fraction of new rows that may equal training rows by chance

# From row indices, and a column to marginalise from each, to class probabilities.
type _Predictor = Callable[[Int[np.ndarray, "n"], Int[np.ndarray, "n"]], Float[np.ndarray, "n K"]]


def feature_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    training_rows: bool | None = None,
) -> pd.DataFrame:
    """Measure each feature by marginalising it out of held-out predictions.

    The result is what a feature adds to all the others, so two copies of one both score about zero.

    Parameters
    ----------
    model : fitted bayesgauss classifier
    X, y
        The training rows, which are scored by leave-one-out, or new rows, which are predicted.
    sample_weight : (N,), optional
        For training rows, the weights that were passed to ``fit``.
    groups : (N,), optional
        Rows that are not independent. They are held out together, and count as one in the
        standard errors.
    training_rows : bool, optional
        Whether the model was fitted on these rows. By default that is detected, and rows that
        seem to be only a part of the training rows raise ``ValueError``.

    Returns
    -------
    DataFrame
        Indexed by feature, the most important first. ``importance`` is the increase in log loss,
        and ``error_increase`` that in the error rate; each has a standard error (``_se``).
        ``held_out`` is the scheme.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> table = bg.feature_importance(bg.BayesianGaussianClassifier().fit(X, y), X, y)
    >>> sorted(table.index[:2])
    ['petal length (cm)', 'petal width (cm)']
    """
    result = get_fit_result(model)
    rows = result.read_labeled_rows(X, y, sample_weight, groups)
    rows, class_count = rows._replace(values=copy_to_host(rows.values)), len(result.classes)
    indices = np.flatnonzero((rows.labels < class_count) & (rows.weights > 0))
    if not len(indices):
        raise ValueError("X has no labelled row with a positive weight. Pass rows to score.")
    count_missing_values(Table(rows.values, result.schema))  # raises for an infinity
    if training_rows is None:
        training_rows = _detect_training_rows(result, rows)
    elif validate_boolean("training_rows", training_rows):
        _validate_rows(result, rows)
    prepare = _prepare_held_out if training_rows else _prepare_prediction
    predict, scheme = prepare(result, rows)
    labels, weight = rows.labels[indices], rows.weights[indices]
    clusters = find_clusters(rows, groups)[indices]

    # Several columns share a call, which saves the EM runs of a model with latent variables.
    columns, records, baseline = np.arange(-1, result.schema.feature_count), [], None
    width = len(columns) + max(len(each.statistics.count) for each in result.model.members)
    blocks = list(split_rows(len(columns), 1 + len(indices) * width // 4))
    for block in track_progress(blocks, "Features"):
        hidden = columns[block]
        stacked = predict(np.tile(indices, len(hidden)), hidden.repeat(len(indices)))
        for proba in np.split(stacked, len(hidden)):
            losses = np.stack([compute_log_losses(proba, labels), proba.argmax(1) != labels])
            baseline = losses if baseline is None else baseline
            increase = dict(zip(("importance", "error_increase"), losses - baseline, strict=True))
            records.append(estimate_means(increase, clusters, weight))
    table = pd.DataFrame(records[1:], get_feature_index(result)).assign(held_out=scheme)
    return table.sort_values("importance", ascending=False, kind="stable")


def _get_latent_variables(result: FitResult) -> frozenset[str]:
    return frozenset().union(*(member.latent for member in result.model.members))


def _validate_rows(result: FitResult, rows: LabeledRows) -> None:
    validate_training_rows(result.summary, _get_latent_variables(result), rows)


def _detect_training_rows(result: FitResult, rows: LabeledRows) -> bool:
    """Return whether these are the training rows or new ones. Raise ``ValueError`` if unclear."""
    total = result.summary.statistics.count.sum()
    try:
        _validate_rows(result, rows)
        is_consistent = True
    except ValueError:
        is_consistent = False
    if is_consistent and np.isclose(rows.weights.sum(), total, rtol=1e-6, atol=0):
        return True
    sample, reservoir = result.sample, result.summary.reservoir
    if sample is None or reservoir is None or 2 * reservoir.covered_weight < total:
        # There are no rows to look up, so only the statistics can rule them out.
        is_unclear = is_consistent or bool(_get_latent_variables(result))
        is_unclear |= len(rows.labels) == result.summary.row_count
    else:
        keys, known = (hash_rows(each._replace(folds=None)) for each in (rows, sample.rows))
        coverage = sample.rows.weights.sum() / total
        is_discrete = (sample.removed < sample.rows.weights).mean() > 0.1
        is_unclear = np.isin(keys, known).mean() > _MAX_OVERLAP * coverage
        is_unclear &= is_consistent or not is_discrete
    if is_unclear:
        raise ValueError(
            "X may hold training rows, but X, y and sample_weight are not exactly those of fit. "
            "Pass training_rows=True if the model was fitted on these rows, or training_rows=False "
            "if they are new."
        )
    return False


def _prepare_prediction(result: FitResult, rows: LabeledRows) -> tuple[_Predictor, str]:
    def predict_new_rows(indices: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        # Rows with a missing value gain nothing from a compiled kernel, so batches stay below it.
        values = hide_columns(rows.values[indices], hidden)
        batches = np.array_split(values, 1 + len(values) // (MIN_COMPILED_ROWS - 1))
        tables = (Table(batch, result.schema) for batch in batches)
        return np.concatenate(
            [predict_rows(result.model, each, "proba", "float64") for each in tables]
        )

    return predict_new_rows, "test set"


def _prepare_held_out(result: FitResult, rows: LabeledRows) -> tuple[_Predictor, str]:
    sample, inverse = merge_copies(rows)
    model, folds = result.best_model, sample.rows.folds
    scheme = "leave-one-out" if folds is None else f"{len(np.unique(folds))}-fold by group"
    # The floor under a singular covariance has no closed form without a row, so it is refitted.
    has_floor = model.prior is None and model.floor.any()
    is_complete = np.isclose(rows.weights.sum(), model.class_count.sum(), rtol=1e-6, atol=0)
    if folds is None and has_floor and is_complete and len(sample.removed) > 1:
        folds = assign_folds(hash_rows(sample.rows), sample.rows.labels)
        sample = sample._replace(rows=sample.rows._replace(folds=folds))
        scheme = f"{len(np.unique(folds))}-fold"

    @np.errstate(all="ignore")
    def predict_training_rows(indices: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        logits = compute_held_out_logits(result.model, sample, inverse[indices], hidden)
        return compute_probabilities(logits.T)

    return predict_training_rows, scheme
