"""Conformal prediction sets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import stdtrit

from bayesgauss.backend import Array, Scalar, get_backend
from bayesgauss.core.discriminant import Discriminant, get_members
from bayesgauss.core.scoring import compute_observed_fraction, compute_probabilities
from bayesgauss.core.structure import replace_zeros
from bayesgauss.data.labels import FOLD_COUNT
from bayesgauss.data.schema import Table
from bayesgauss.decisions.record import find_absent_classes, require_record
from bayesgauss.fitting.held_out.record import HeldOutRecord, compute_log_odds
from bayesgauss.fitting.result import FitResult
from bayesgauss.model.prediction import map_scores


class _SetRule(NamedTuple):
    discriminant: Discriminant  # which says what columns are in use
    log_prior: Float[Array, " K"]
    threshold: Float[Array, " K"]  # on the log-odds; NaN for a class without held-out rows
    min_observed_fraction: Scalar
    temperature: Scalar
    level: Scalar


def _find_threshold(log_odds: np.ndarray, weight: np.ndarray, level: float) -> float:
    """Return the ascending ``log_odds`` that a new row reaches with probability ``level``.

    The new row is one more independent row among these. They may be too few to bound it.
    """
    count = weight.sum()
    if (1 - level) * (len(weight) + 1) < 1 - 1e-9:
        return -np.inf
    if (below := (1 - level) * (count + 1) - 1 + 1e-9) >= 0:
        return float(log_odds[weight.cumsum()[:-1].searchsorted(below, "right")])
    if round(count) <= FOLD_COUNT:
        return -np.inf
    # There are enough rows but few groups. Go on past the least, by Student's quantiles.
    excess = stdtrit(count - 1, [level, count / (count + 1)]) @ [1, -1]
    deviation = np.sqrt(np.cov(log_odds, aweights=weight) * (1 + 1 / count))
    return float(log_odds[0] - excess * deviation)


def _find_thresholds(
    record: HeldOutRecord, class_prior: Float[np.ndarray, " K"], level: float, by_class: bool
) -> Float[np.ndarray, " K"]:
    labels = record.labels
    weight = record.weight / record.design_effect
    count = np.bincount(labels, weight, len(class_prior))
    # Overall, the classes have the proportions of the population that the priors describe.
    overall = weight * (class_prior / replace_zeros(count))[labels]
    overall *= weight.sum() / replace_zeros(overall.sum())
    thresholds = np.full(len(count), _find_threshold(record.log_odds, overall, level))
    for index in np.flatnonzero(by_class & ((1 - level) * (count + 1) >= 1 - 1e-9)):
        is_member = labels == index
        thresholds[index] = _find_threshold(record.log_odds[is_member], weight[is_member], level)
    return thresholds


def _select_by_probability(logits: Float[Array, "N K"], level: Scalar) -> Bool[Array, "N K"]:
    """Return the most probable classes whose total probability is nearest to ``level``."""
    xp = get_backend(logits)
    proba = compute_probabilities(logits.T)
    descending = -xp.sort(-proba, axis=1)
    is_included = descending.cumsum(1) - descending / 2 < level
    return proba >= xp.where(is_included, descending, descending[:, :1]).min(1, keepdims=True)


def _select_classes(
    scores: Float[Array, "N K"], X: Float[Array, "N D"], rule: _SetRule
) -> Bool[Array, "N K"]:
    xp = get_backend(scores)
    sets = rule.threshold <= compute_log_odds((scores + rule.log_prior).T).T
    is_underobserved = compute_observed_fraction(rule.discriminant, X) < rule.min_observed_fraction
    uses_probability = is_underobserved[:, None] | xp.isnan(rule.threshold)

    def complete_sets() -> Array:
        logits = scores / rule.temperature + rule.discriminant.log_prior
        return xp.where(uses_probability, _select_by_probability(logits, rule.level), sets)

    return xp.cond(uses_probability.any(), complete_sets, sets)


def predict_sets(
    result: FitResult, table: Table, level: float, by_class: bool
) -> Bool[Array, "N K"]:
    """Compare log-odds with held-out ones, or where none compare, use calibrated probabilities."""
    record = require_record(result, "predict_set", "each set has every class")
    model = result.model
    discriminant = get_members(model.discriminant)[0]
    thresholds = _find_thresholds(record, np.exp(discriminant.log_prior), level, by_class)
    thresholds[find_absent_classes(result, record) & np.isfinite(thresholds)] = np.nan
    rule = _SetRule(
        discriminant,
        record.log_prior,
        thresholds,
        record.min_observed_fraction if len(record.labels) else 0.0,
        record.temperature,
        level,
    )
    return map_scores(model, table, "tempered_log_density", _select_classes, rule)
