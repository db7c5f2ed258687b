"""Each class against the rest: the held-out aggregates that a record's rows cannot provide."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from bayesgauss.data.rows import LabeledRows, select_rows
from bayesgauss.fitting.summaries.sample import compute_design_effect


class ClassScores(NamedTuple):
    """Three numbers for each class. All are NaN unless it and another class have scored rows."""

    auc: Float[np.ndarray, " K"]
    positive_size: Float[np.ndarray, " K"]  # the effective sample size of the class's rows
    negative_size: Float[np.ndarray, " K"]  # and that of the other rows


def _compute_effective_size(
    ranks: Real[np.ndarray, " n"], rows: LabeledRows, repeat_count: Float[np.ndarray, " n"]
) -> float:
    """Return the number of independent rows that would estimate a rate as precisely.

    The design effect is that of ``ranks``. That of the errors is undefined if there are none, and
    far too small if the sample happens to lack a group that is misclassified whole.
    """
    weight = rows.weights
    total = weight.sum()
    row_count = total**2 / (np.square(weight) / repeat_count).sum()  # Kish's formula
    if rows.groups is None:
        return row_count
    group_weight = np.bincount(np.unique(rows.groups, return_inverse=True)[1], weight)
    group_count = total**2 / np.square(group_weight).sum()
    # Few groups leave the design effect uncertain: divide by the variance of Student's t.
    correction = (group_count - 3) / (group_count - 1) if group_count > 3 else 0
    size = correction * total / compute_design_effect(ranks[:, None], rows)
    return np.clip(size, group_count, row_count)


def compute_class_scores(
    log_odds: Float[np.ndarray, "K n"],
    rows: LabeledRows,
    independent_count: Float[np.ndarray, " n"],
    class_weight: Float[np.ndarray, " K"],
) -> ClassScores:
    """Score each class against the rest, in which the classes have their ``class_weight``."""
    scores = ClassScores(*np.full((3, len(log_odds)), np.nan))
    labels = rows.labels
    present = np.unique(labels)
    if len(present) < 2:
        return scores
    # A subsampled row stands for no more of its chance repeats than its weight.
    repeat_count = np.clip(rows.weights, 1, independent_count)
    scale = (class_weight / class_weight.sum())[labels] / np.bincount(labels, rows.weights)[labels]
    weight = rows.weights * scale * rows.weights.sum()
    rows = rows._replace(values=rows.values[:, :0], weight=weight)
    for index in present:
        ranks = np.unique(log_odds[index], return_inverse=True)[1]
        is_positive = labels == index
        positive = np.bincount(ranks, weight * is_positive)
        negative = np.bincount(ranks, weight * ~is_positive)
        below = negative.cumsum() - negative / 2
        scores.auc[index] = min(1, positive @ below / (positive.sum() * negative.sum()))
        for size, mask in (scores.positive_size, is_positive), (scores.negative_size, ~is_positive):
            side = select_rows(rows, np.flatnonzero(mask))
            size[index] = _compute_effective_size(ranks[mask], side, repeat_count[mask])
    return scores


def pool_class_scores(
    parts: list[ClassScores], class_weight: Float[np.ndarray, "P K"], kept_fraction: float
) -> ClassScores:
    """Average the scores of independent parts, of whose rows ``kept_fraction`` stay on record."""
    auc, positive_size, negative_size = np.stack(parts, axis=1)

    def normalize_weight(weight: np.ndarray) -> np.ndarray:
        weight = np.where(np.isnan(auc), 0, weight)
        return weight / weight.sum(0)

    def pool_sizes(size: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return kept_fraction / (normalize_weight(weight) ** 2 / np.nan_to_num(size, nan=1)).sum(0)

    return ClassScores(
        (normalize_weight(class_weight) * np.nan_to_num(auc)).sum(0),
        pool_sizes(positive_size, class_weight),
        pool_sizes(negative_size, class_weight.sum(1, keepdims=True) - class_weight),
    )
