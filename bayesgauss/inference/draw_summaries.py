"""Summarise the draws of each row's discriminants: intervals, and the sources of uncertainty."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from scipy.special import entr

from bayesgauss.inference.scoring import Scores

PER_CLASS = ("probability", "mean_probability", "lower", "upper", "best_probability")
PER_ROW = ("entropy", "aleatoric_entropy", "mutual_information")
_MIN_LOG_ODDS = -746  # its exponential is zero, and its product with zero is not NaN
_SHIFT_TOLERANCE = 1e-3  # of the mean probability
_MAX_SHIFT_STEPS = 200


def shift_draws(scores: Scores, proba: Float[np.ndarray, "K N"]) -> Scores:
    """Add to each class's scores, in place, what makes each row's mean probability ``proba``.

    It is Sinkhorn's iteration. Widely spread draws respond little to a step, so steps grow while
    they keep their direction.
    """
    rows = np.arange(proba.shape[1])
    gain = np.ones_like(proba)
    previous = np.zeros_like(proba)
    for _ in range(_MAX_SHIFT_STEPS):
        odds = scores[:, rows]
        odds -= odds.max(0)
        np.exp(odds, out=odds)
        mean = np.vecdot(odds, 1 / odds.sum(0)) / odds.shape[2]
        is_unmatched = np.abs(mean - proba[:, rows]).max(0) > _SHIFT_TOLERANCE
        if not len(rows := rows[is_unmatched]):
            break
        offset = _SHIFT_TOLERANCE / len(proba)  # so that negligible probabilities need not match
        step = np.log((proba[:, rows] + offset) / (mean[:, is_unmatched] + offset))
        is_repeated = step * previous[:, rows] > 0
        gain[:, rows] = np.maximum(gain[:, rows] * np.where(is_repeated, 1.5, 0.4), 1)
        previous[:, rows] = step
        scores[:, rows] += (gain[:, rows] * step)[..., None]
    return scores


def _compute_quantiles(values: Scores, levels: Float[np.ndarray, " Q"]) -> np.ndarray:
    """Interpolate as np.quantile does along the last axis; a full sort is several times faster."""
    ordered = np.sort(values)
    index = levels * (values.shape[-1] - 1)
    below = ordered[..., np.floor(index).astype(int)]
    above = ordered[..., np.ceil(index).astype(int)]
    return np.moveaxis(below + (above - below) * (index % 1), -1, 0)


def summarize_draws(
    scores: Scores, proba: Float[np.ndarray, "K N"] | None, level: float
) -> dict[str, np.ndarray]:
    """Return the variables of ``uncertainty``. ``scores`` is overwritten.

    Without a model's own ``proba``, the scores are joint log-densities, and their mean gives it.
    """
    largest = scores.max(0)
    draw_count = scores.shape[2]
    scores -= largest
    odds = np.exp(np.maximum(scores, _MIN_LOG_ODDS, out=scores))
    if proba is None:
        joint = np.vecdot(odds, np.exp(largest - largest.max(1, keepdims=True)))
        proba = joint / joint.sum(0)
    total = odds.sum(0)
    is_best = scores == 0
    probability = np.divide(odds, total, out=odds)
    mean = probability.mean(2)
    entropy = entr(mean).sum(0)
    aleatoric = np.log(total).mean(1) - np.vecdot(probability, scores).sum(0) / draw_count
    lower, upper = _compute_quantiles(probability, np.array([1 - level, 1 + level]) / 2)
    return {
        "draw_probability": probability,
        "probability": proba,
        "mean_probability": mean,
        # A mean lies outside of the quantiles where a few draws carry it.
        "lower": np.minimum(lower, proba),
        "upper": np.maximum(upper, proba),
        "best_probability": np.vecdot(is_best, 1 / is_best.sum(0, np.int32)) / draw_count,
        "entropy": entropy,
        "aleatoric_entropy": aleatoric,
        "mutual_information": np.maximum(entropy - aleatoric, 0),
    }
