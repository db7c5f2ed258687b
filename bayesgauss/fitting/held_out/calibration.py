"""Fit weights for class log-densities to held-out rows: a temperature, or those of a stack."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer
from scipy.optimize import minimize

from bayesgauss.core.scoring import interpolate_temperature

_ROBUST_LOG_LOSS = 8.0  # beyond it a row's loss grows as a logarithm, which bounds its influence
_LOG_TEMPERATURE_PRECISION = 2.0  # of a normal prior, which keeps separable data from reaching zero
_WEIGHT_PRECISION = 25.0  # of a normal prior around equal weights
_OFFSET_PRECISION = 2.0  # of a normal prior around zero
_CHANCE_GAIN = 4.0  # in total log loss, from choosing among candidates on pure noise


class CalibrationRows(NamedTuple):
    """The rows of a sample whose held-out scores are used."""

    indices: Integer[np.ndarray, " N"]
    labels: Integer[np.ndarray, " N"]
    weight: Float[np.ndarray, " N"]
    log_prior: Float[np.ndarray, "K 1"]  # each class's proportion of ``weight``
    observed_fraction: Float[np.ndarray, " N"]


def compute_row_losses(
    scores: Float[np.ndarray, "K N"], rows: CalibrationRows
) -> tuple[Float[np.ndarray, " N"], Float[np.ndarray, "K N"]]:
    """Return each row's log loss and probabilities, given its tempered log-densities."""
    logits = scores + rows.log_prior
    logits -= logits.max(0)
    true_logit = logits[rows.labels, np.arange(len(rows.labels))]
    odds = np.exp(logits, out=logits)
    total = odds.sum(0)
    return np.log(total) - true_logit, np.divide(odds, total, out=odds)


def _compute_robust_loss(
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
        temperature = np.exp(parameters[0])
        shift = parameters - np.log(default)
        by_row = interpolate_temperature(temperature, rows.observed_fraction)
        loss, gradient = _compute_robust_loss(scores / by_row, rows)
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


class Pooling(NamedTuple):
    """How a stack adds up its members' calibrated log-densities."""

    weights: Float[np.ndarray, " J"]
    offset: Float[np.ndarray, " K"]  # for each class, of a complete row

    def compute_loss(
        self, scores: Float[np.ndarray, "J K N"], rows: CalibrationRows
    ) -> tuple[float, Float[np.ndarray, "K N"]]:
        pooled = np.tensordot(self.weights, scores, 1)
        return _compute_robust_loss(pooled + self.offset[:, None] * rows.observed_fraction, rows)


def fit_pooling(scores: Float[np.ndarray, "J K N"], rows: CalibrationRows) -> Pooling:
    """Return the nonnegative weights and the offsets with the least penalised robust loss."""
    member_count, class_count, _ = scores.shape
    total = max(rows.weight.sum(), 1.0)
    default = np.repeat([1 / member_count, 0], [member_count, class_count])
    precision = np.repeat([_WEIGHT_PRECISION, _OFFSET_PRECISION], [member_count, class_count])

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        return Pooling(*np.split(parameters, [member_count])).compute_loss(scores, rows)

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_loss(parameters)
        gradient = np.r_[np.tensordot(scores, gradient), gradient @ rows.observed_fraction]
        shift = parameters - default
        return (loss + precision @ shift**2 / 2) / total, (gradient + precision * shift) / total

    # A class without rows would only ever be pushed down.
    has_rows = np.bincount(rows.labels, rows.weight, class_count) > 0
    bounds = [(0, None)] * member_count + [(None, None) if each else (0, 0) for each in has_rows]
    options = {"ftol": 1e-7, "gtol": 1e-5, "maxiter": 60}
    parameters = minimize(
        compute_objective, default, method="L-BFGS-B", jac=True, bounds=bounds, options=options
    ).x
    # Shrink towards the class priors, unless the stack improves on them by more than chance would.
    gain = compute_loss(0 * parameters)[0] - compute_loss(parameters)[0]
    parameters /= 1 + (_CHANCE_GAIN / max(gain, 1.0)) ** 2
    return Pooling(*np.split(parameters, [member_count]))
