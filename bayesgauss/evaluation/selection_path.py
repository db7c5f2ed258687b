"""Forward selection on a table, and the held-out scores of every prefix of its order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer
from scipy.linalg import solve_triangular
from scipy.special import softmax
from sklearn.model_selection import PredefinedSplit

from bayesgauss.core.statistics import find_varying_features
from bayesgauss.core.structure import replace_zeros
from bayesgauss.data.labels import assign_folds
from bayesgauss.data.rows import LabeledRows, compute_medians, split_rows
from bayesgauss.data.schema import Schema
from bayesgauss.evaluation.metrics import compute_log_losses, estimate_means, find_clusters
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.wilks import select_forward

_FOLD_COUNT = 10
_RIDGE = 1e-6  # as a fraction of each column's total scatter
_MAX_INDICATOR_COUNT = 32  # of one categorical feature, which bounds the memory

type _Indices = Integer[np.ndarray, " _"]


class _Design(NamedTuple):
    """Complete, standardised columns. Each feature has ``widths`` adjacent ones."""

    values: Float[np.ndarray, "N C"]
    widths: Integer[np.ndarray, " D"]

    def select_features(self, features: _Indices) -> _Design:
        stops = self.widths.cumsum()
        columns = [np.arange(stops[each] - self.widths[each], stops[each]) for each in features]
        return _Design(self.values[:, np.concatenate(columns)], self.widths[features])


def _encode_indicators(codes: Float[np.ndarray, " N"], train: _Indices) -> Float[np.ndarray, "N W"]:
    """Encode the most frequent training levels. The others share the baseline of all zeros."""
    levels = pd.Series(codes[train]).value_counts().index.to_numpy()
    indicators = codes[:, None] == levels[:-1][:_MAX_INDICATOR_COUNT]
    if not indicators.size:
        return np.zeros((len(codes), 1))
    is_known = np.isin(codes, levels)
    frequencies = indicators[train][is_known[train]].mean(0)
    return np.where(is_known[:, None], indicators, frequencies)


def _encode_design(
    X: Float[np.ndarray, "N D"], is_categorical: Bool[np.ndarray, " D"], train: _Indices
) -> _Design:
    """Encode all rows, with levels, medians and scales that come from the rows ``train`` alone."""
    widths = np.ones(X.shape[1], int)
    if is_categorical.any():
        blocks = [
            _encode_indicators(column, train) if has_levels else column[:, None]
            for column, has_levels in zip(X.T, is_categorical, strict=True)
        ]
        widths = np.array([block.shape[1] for block in blocks])
        X = np.hstack(blocks)
    if (is_missing := np.isnan(X)).any():
        X = np.where(is_missing, compute_medians(X[train]), X)
    training = X[train]
    is_varying = find_varying_features(training.min(0), training.max(0))
    standardized = (X - training.mean(0)) / replace_zeros(training.std(0))
    return _Design(np.where(is_varying, standardized, 0), widths)


def _select_order(design: _Design, labels: _Indices, train: _Indices, step_count: int) -> _Indices:
    weight = np.ones(len(train))
    return select_forward(
        design.values[train], labels[train], weight, step_count, _RIDGE, design.widths
    )


def _score_prefixes(
    design: _Design, labels: _Indices, train: _Indices, test: _Indices
) -> Float[np.ndarray, "2 P n"]:
    """Return each test row's error and log loss under the linear discriminant of each prefix.

    The leading block of a Cholesky factor is the factor of the leading columns, so each whitened
    column adds one term to the logits.
    """
    membership = labels[train] == np.arange(labels.max() + 1)[:, None]
    class_size = membership.sum(1)
    training = design.values[train]
    means = membership @ training / replace_zeros(class_size)[:, None]
    residuals = training - means[labels[train]]
    covariance = residuals.T @ residuals / len(train) + _RIDGE * np.eye(means.shape[1])
    factor = np.linalg.cholesky(covariance)
    whitened_means = solve_triangular(factor, means.T, lower=True)[:, None]
    with np.errstate(divide="ignore"):  # a fold may lack a class
        log_prior = np.log(class_size)
    last_columns = design.widths.cumsum() - 1
    losses = np.empty((2, len(last_columns), len(test)))
    for block in split_rows(len(test), means.size):
        whitened = solve_triangular(factor, design.values[test[block]].T, lower=True)
        terms = whitened_means * (whitened[:, :, None] - whitened_means / 2)
        proba = softmax(terms.cumsum(0)[last_columns] + log_prior, -1)
        true_class = labels[test[block]]
        losses[0, :, block] = proba.argmax(-1) != true_class
        losses[1, :, block] = [compute_log_losses(each, true_class) for each in proba]
    return losses


def compute_path(
    rows: LabeledRows, schema: Schema, step_count: int
) -> tuple[Integer[np.ndarray, " P"], pd.DataFrame]:
    """Return the features in the order that all rows select them, and the scores of each step.

    Each fold selects its own features, so the scores are those of the procedure.
    """
    labels = rows.labels.astype(int)
    clusters = find_clusters(rows, schema)
    losses = np.empty((2, step_count, len(labels)))
    folds = list(PredefinedSplit(assign_folds(clusters, labels, _FOLD_COUNT)).split())
    for train, test in track_progress(folds, "Folds"):
        design = _encode_design(rows.values, schema.is_categorical, train)
        order = _select_order(design, labels, train, step_count)
        losses[:, :, test] = _score_prefixes(design.select_features(order), labels, train, test)
    records = [
        estimate_means({"error": error, "log_loss": log_loss}, clusters)
        for error, log_loss in zip(*losses, strict=True)
    ]
    all_rows = np.arange(len(labels))
    design = _encode_design(rows.values, schema.is_categorical, all_rows)
    steps = pd.RangeIndex(1, step_count + 1, name="n_features")
    return _select_order(design, labels, all_rows, step_count), pd.DataFrame(records, steps)
