"""Scores of held-out predictions, as a term for each row whose mean is the score.

The terms of balanced accuracy and AUC are the score plus each row's influence on it, so one formula
gives every standard error, and subtracting terms gives paired differences.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from scipy.stats import rankdata

from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Schema
from bayesgauss.fitting.summaries.repeats import merge_repeats

CALIBRATION_BINS = 10

type RowTerms = dict[str, Float[np.ndarray, " N"]]


def find_clusters(rows: LabeledRows, schema: Schema) -> Integer[np.ndarray, " N"]:
    """Number the independent units: groups if there are any, and else rows with their copies."""
    if rows.groups is not None:
        return pd.factorize(rows.groups)[0]
    distinct, removed, inverse = merge_repeats(rows, schema)
    # Equal rows of a few discrete features are independent, and leave-one-out removes only one.
    is_copy = (removed >= distinct.weights)[inverse]
    return pd.factorize(np.where(is_copy, inverse, -1 - np.arange(len(inverse))))[0]


def estimate_means(
    terms: RowTerms,
    clusters: Integer[np.ndarray, " N"],
    weight: Float[np.ndarray, " N"] | None = None,
) -> dict[str, float]:
    """Return each mean, and its standard error over independent clusters of rows."""
    weight = np.ones(len(clusters)) if weight is None else weight / weight.max()
    cluster_count = np.count_nonzero(np.bincount(clusters, weight))
    estimates = {}
    correction = cluster_count / (cluster_count - 1) if cluster_count > 1 else np.nan
    for name, values in terms.items():
        estimates[name] = mean = np.average(values, weights=weight)
        totals = np.bincount(clusters, weight * (values - mean))
        estimates[f"{name}_se"] = np.sqrt(correction * totals @ totals) / weight.sum()
    return estimates


def compute_log_losses(
    proba: Float[np.ndarray, "N K"], labels: Integer[np.ndarray, " N"]
) -> Float[np.ndarray, " N"]:
    true_class = proba[np.arange(len(labels)), labels]
    return -np.log(np.maximum(true_class, np.finfo(float).eps))


def score_decisions(
    predicted: Integer[np.ndarray, " N"], labels: Integer[np.ndarray, " N"]
) -> RowTerms:
    """Return the terms of the error rate, and of the mean sensitivity over the classes present."""
    is_correct = predicted == labels
    count = np.bincount(labels)
    sensitivity = np.bincount(labels, is_correct) / np.maximum(count, 1)
    class_count = np.count_nonzero(count)
    influence = (is_correct - sensitivity[labels]) * len(labels) / (class_count * count[labels])
    return {
        "error": 1.0 - is_correct,
        "balanced_accuracy": sensitivity.sum() / class_count + influence,
    }


def _compute_auc_terms(
    proba: Float[np.ndarray, "N K"], labels: Integer[np.ndarray, " N"]
) -> Float[np.ndarray, " N"]:
    """Average each class's AUC against the rest, with DeLong's placement values as influences."""
    classes = np.unique(labels)
    terms = np.zeros(len(labels))
    if len(classes) < 2:
        return terms + np.nan
    for index in classes:
        is_positive = labels == index
        ranks = rankdata(proba[:, index])
        positive = ranks[is_positive]
        negative = ranks[~is_positive]
        # A rank among all rows, less that on the row's own side, counts the other side's below it.
        above = (positive - rankdata(positive)) / len(negative)
        below = 1 - (negative - rankdata(negative)) / len(positive)
        terms += (auc := above.mean())
        terms[is_positive] += (above - auc) * len(labels) / len(positive)
        terms[~is_positive] += (below - auc) * len(labels) / len(negative)
    return terms / len(classes)


def score_probabilities(
    proba: Float[np.ndarray, "N K"], labels: Integer[np.ndarray, " N"]
) -> RowTerms:
    """Return the terms of log loss, Brier score, expected calibration error and AUC."""
    confidence = proba.max(1)
    residual = (proba.argmax(1) == labels) - confidence
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return {
        "log_loss": compute_log_losses(proba, labels),
        "brier": np.square(proba).sum(1) - 2 * proba[np.arange(len(labels)), labels] + 1,
        # Signed by its bin's direction, the residual averages to the expected calibration error.
        "calibration_error": residual * np.sign(np.bincount(bins, residual))[bins],
        "auc": _compute_auc_terms(proba, labels),
    }
