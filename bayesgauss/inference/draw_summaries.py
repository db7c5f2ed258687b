"""Summarise the draws of each row's discriminants: intervals, and the sources of uncertainty."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from scipy.special import entr

from bayesgauss.inference.scoring import Scores

PER_CLASS = ("probability", "mean_probability", "lower", "upper", "best_probability")
PER_ROW = ("entropy", "aleatoric_entropy", "mutual_information")
_MIN_LOG_ODDS = -746  # its exponential is zero, and its product with zero is not NaN
_MIN_NORMAL_LOG_ODDS = -50  # negligible, and the exponential is slow where it underflows
_SHIFT_TOLERANCE = 1e-3  # of the mean probability
_MAX_SHIFT_STEPS = 200


def _evaluate_shift(
    scores: Scores, shift: Float[np.ndarray, "K N"], proba: Float[np.ndarray, "K N"]
) -> tuple[Float[np.ndarray, " N"], Float[np.ndarray, "K N"]]:
    """Return a convex function that the right ``shift`` minimises, and the mean probabilities."""
    odds = scores + shift[..., None]
    largest = odds.max(0)
    odds -= largest
    np.exp(np.maximum(odds, _MIN_NORMAL_LOG_ODDS, out=odds), out=odds)
    total = odds.sum(0)
    objective = (largest + np.log(total)).mean(1) - np.vecdot(proba, shift, axis=0)
    return objective, np.vecdot(odds, 1 / total) / odds.shape[2]


def shift_draws(scores: Scores, proba: Float[np.ndarray, "K N"]) -> Scores:
    """Add to each class's scores, in place, what makes each row's mean probability ``proba``.

    It is Sinkhorn's iteration. Widely spread draws respond little to a step, so a class's steps
    grow while they keep their direction. A step that overshoots is rejected.
    """
    scores -= scores.max(0)
    shift = np.zeros_like(proba)
    gain = np.ones_like(proba)
    offset = _SHIFT_TOLERANCE / len(proba)  # so that negligible probabilities need not match
    objective, mean = _evaluate_shift(scores, shift, proba)
    for _ in range(_MAX_SHIFT_STEPS):
        if not len(rows := np.flatnonzero(np.abs(mean - proba).max(0) > _SHIFT_TOLERANCE)):
            break
        target = proba[:, rows]
        step = np.log((target + offset) / (mean[:, rows] + offset))
        trial = shift[:, rows] + gain[:, rows] * step
        trial_objective, trial_mean = _evaluate_shift(scores[:, rows], trial, target)
        is_accepted = trial_objective < objective[rows]
        growth = np.where(step * (target - trial_mean) > 0, np.where(is_accepted, 2, 1), 0.3)
        gain[:, rows] *= growth
        accepted = rows[is_accepted]
        shift[:, accepted] = trial[:, is_accepted]
        objective[accepted] = trial_objective[is_accepted]
        mean[:, accepted] = trial_mean[:, is_accepted]
    return np.add(scores, shift[..., None], out=scores)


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
