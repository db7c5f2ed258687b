"""Fit weights for class log-densities to held-out rows: a temperature, or those of a stack."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import minimize

from bayesgauss.core.scoring import compute_observed_fraction, interpolate_temperature
from bayesgauss.fitting.held_out.scores import MAX_SCORE_RANGE, HeldOut
from bayesgauss.model.member import Member

_ROBUST_LOG_LOSS = 8.0  # beyond it a row's loss grows as a logarithm, which bounds its influence
_LOG_TEMPERATURE_PRECISION = 2.0  # of a normal prior, which keeps separable data from reaching zero
MAX_ROW_COUNT = 6144


class CalibrationRows(NamedTuple):
    """The rows of a sample whose held-out scores are used."""

    indices: Int[np.ndarray, "N"]
    labels: Int[np.ndarray, "N"]
    weight: Float[np.ndarray, "N"]
    log_prior: Float[np.ndarray, "K 1"]  # each class's proportion of ``weight``
    observed_fraction: Float[np.ndarray, "N"]


def select_calibration_rows(held_out: HeldOut, member: Member, score_count: int) -> CalibrationRows:
    """Select the rows for about ``score_count`` scores of a row under a class."""
    sample, class_count = held_out.sample, len(member.class_count)
    limit = max(256, min(MAX_ROW_COUNT, score_count // class_count))
    indices, weight = sample.select_scored_rows(limit, held_out.find_scorable_rows(member))
    labels = sample.rows.labels[indices]
    # A class without a selected row still competes, with its proportion of the training rows.
    proportion = np.bincount(labels, weight, class_count) / weight.sum()
    proportion = np.where(
        proportion > 0, proportion, sample.class_weight / sample.class_weight.sum()
    )
    log_prior = np.maximum(np.log(proportion), -MAX_SCORE_RANGE)[:, None]
    fraction = compute_observed_fraction(member.discriminant, sample.rows.values[indices])
    return CalibrationRows(indices, labels, weight, log_prior, fraction)


def compute_row_losses(
    scores: Float[np.ndarray, "K N"], rows: CalibrationRows
) -> tuple[Float[np.ndarray, "N"], Float[np.ndarray, "K N"]]:
    """Return each row's log loss and probabilities, given its tempered log-densities."""
    logits = scores + rows.log_prior
    logits -= logits.max(0)
    true_logit = logits[rows.labels, np.arange(len(rows.labels))]
    odds = np.exp(logits, out=logits)
    total = odds.sum(0)
    return np.log(total) - true_logit, np.divide(odds, total, out=odds)


def compute_robust_loss(
    scores: Float[np.ndarray, "K N"], rows: CalibrationRows
) -> tuple[float, Float[np.ndarray, "K N"]]:
    """Return the total robust log loss, and its gradient with respect to ``scores``."""
    losses, gradient = compute_row_losses(scores, rows)
    excess = np.maximum(losses / _ROBUST_LOG_LOSS, 1)
    gradient[rows.labels, np.arange(len(losses))] -= 1
    gradient *= rows.weight / excess
    robust = np.minimum(losses, _ROBUST_LOG_LOSS) + _ROBUST_LOG_LOSS * np.log(excess)
    return rows.weight @ robust, gradient


def fit_temperature(
    scores: Float[np.ndarray, "K N"], rows: CalibrationRows, default: float = 1.0
) -> float:
    """Return the temperature with the least robust log loss, shrunk towards ``default``."""
    total = max(rows.weight.sum(), 1.0)

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        temperature, shift = np.exp(parameters[0]), parameters - np.log(default)
        by_row = interpolate_temperature(temperature, rows.observed_fraction)
        loss, gradient = compute_robust_loss(scores / by_row, rows)
        loss += _LOG_TEMPERATURE_PRECISION * shift[0] ** 2 / 2
        slope = np.vdot(gradient, scores * (temperature * rows.observed_fraction / by_row**2))
        return loss / total, (_LOG_TEMPERATURE_PRECISION * shift - slope) / total

    options = {"ftol": 1e-7, "gtol": 1e-6}
    best = minimize(
        compute_objective,
        [np.log(default)],
        jac=True,
        method="L-BFGS-B",
        bounds=[(-2, 12)],
        options=options,
    )
    return float(np.exp(round(best.x[0], 3)))


def calibrate_member(member: Member, held_out: HeldOut, default: float = 1.0) -> Member:
    """Return ``member`` with the temperature that suits its held-out scores."""
    rows = select_calibration_rows(held_out, member, 2**18)
    scores = np.ascontiguousarray(held_out.score_member(member, rows.indices)[0].T)
    temperature = fit_temperature(scores, rows, default)
    return member.copy_with(temperature=temperature, adapts_temperature=True)
