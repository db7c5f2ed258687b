"""Held-out diagnostic accuracy of each class against the rest, with confidence intervals."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import betaincinv

from bayesgauss.fitting.held_out.class_scores import ClassScores
from bayesgauss.fitting.held_out.record import HeldOutRecord

CONFIDENCE_LEVEL = 0.95

type _ByClass = Float[np.ndarray, " K"]


class Interval(NamedTuple):
    estimate: _ByClass
    lower: _ByClass
    upper: _ByClass

    def complement(self) -> Interval:
        return Interval(1 - self.estimate, 1 - self.upper, 1 - self.lower)


def _estimate_proportion(proportion: _ByClass, size: _ByClass) -> Interval:
    """Return the Clopper–Pearson interval at an effective sample ``size``; NaN if that is NaN."""
    proportion = np.clip(proportion, 0, 1)

    def compute_lower_limit(count: _ByClass) -> _ByClass:
        tail = (1 - CONFIDENCE_LEVEL) / 2
        return np.where(count == 0, 0, betaincinv(count, size - count + 1, tail))

    lower = compute_lower_limit(proportion * size)
    return Interval(proportion, lower, 1 - compute_lower_limit((1 - proportion) * size))


def _estimate_predictive_value(
    prior: _ByClass, true_rate: Interval, false_rate: Interval
) -> Interval:
    """Apply Bayes' rule to the likelihood ratio ``true_rate / false_rate`` and to its limits.

    The limits pair the rates' extremes, since held-out errors are correlated between classes.
    """
    ratios = (
        true_rate.estimate / false_rate.estimate,
        true_rate.lower / false_rate.upper,
        true_rate.upper / false_rate.lower,
    )
    return Interval(*(prior / (prior + (1 - prior) / ratio) for ratio in ratios))


def _estimate_false_positive_rate(
    record: HeldOutRecord, scores: ClassScores, class_weight: _ByClass
) -> Interval:
    """Return each class's rate among the other scored classes, mixed by ``class_weight``."""
    labels = record.labels
    support = np.bincount(labels, record.weight, len(class_weight))
    fraction = np.where(support > 0, class_weight, 0) / class_weight.sum()
    weight = record.weight * (fraction / support)[labels] * (labels != record.predicted)
    other_fraction = fraction.sum() - fraction
    rate = np.bincount(record.predicted, weight, len(fraction)) / other_fraction
    # A class with few rows and a large weight limits the precision of the mixture.
    variance = np.nan_to_num(fraction**2 / scores.positive_size)
    size = np.minimum(scores.negative_size, other_fraction**2 / (variance.sum() - variance))
    return _estimate_proportion(rate, size)


@np.errstate(all="ignore")
def estimate_class_metrics(
    record: HeldOutRecord, support: _ByClass, prior: _ByClass
) -> dict[str, Interval]:
    """Return each metric. Predictive values follow ``prior``, and specificity ``support``."""
    class_count = len(prior)
    labels = record.labels
    scores = record.class_scores or ClassScores(*np.full((3, class_count), np.nan))
    correct = np.bincount(labels, record.weight * (labels == record.predicted), class_count)
    total = np.bincount(labels, record.weight, class_count)
    sensitivity = _estimate_proportion(correct / total, scores.positive_size)
    false_positive_rate = _estimate_false_positive_rate(record, scores, prior)
    # An AUC's variance is at most that of a proportion of the smaller side (Birnbaum and Klose).
    auc_size = np.minimum(scores.positive_size, scores.negative_size)
    return {
        "sensitivity": sensitivity,
        "specificity": _estimate_false_positive_rate(record, scores, support).complement(),
        "ppv": _estimate_predictive_value(prior, sensitivity, false_positive_rate),
        "npv": _estimate_predictive_value(
            1 - prior, false_positive_rate.complement(), sensitivity.complement()
        ),
        "auc": _estimate_proportion(scores.auc, auc_size),
    }
