"""Estimate the class frequencies of unlabelled rows."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import softmax

from bayesgauss.backend import Array
from bayesgauss.backend.compilation import copy_to_host, device_reduction, match_array_type
from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.scoring import compute_observed_fraction, compute_probabilities
from bayesgauss.data.schema import Table
from bayesgauss.decisions.record import find_absent_classes, require_record
from bayesgauss.fitting.result import FitResult
from bayesgauss.model.prediction import predict_rows


@device_reduction
def _compute_observed_fraction(
    X: Float[Array, "N D"], discriminant: Discriminant
) -> Float[Array, " N"]:
    return compute_observed_fraction(discriminant, X)


def _maximize_likelihood(
    likelihood: Float[np.ndarray, "R K"], weight: Float[np.ndarray, " R"], prior: np.ndarray
) -> Float[np.ndarray, " K"]:
    """Return the mixing proportions of the classes, given ``prior`` further rows of each."""
    total = weight.sum() + prior.sum()

    def compute_objective(logits: np.ndarray) -> tuple[float, np.ndarray]:
        frequencies = softmax(logits)
        density = np.maximum(likelihood @ frequencies, 1e-300)
        count = frequencies * (weight / density @ likelihood) + prior
        value = weight @ np.log(density) + prior @ np.log(np.maximum(frequencies, 1e-300))
        return -value / total, frequencies - count / total

    options = {"ftol": 1e-14, "gtol": 1e-9}
    start = np.zeros(len(prior))
    return softmax(
        minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options).x
    )


@np.errstate(all="ignore")
def estimate_class_frequencies(result: FitResult, table: Table) -> Float[Array, " K"]:
    """Fit the class frequencies to the rows' calibrated probabilities, by maximum likelihood.

    Rows that are like the held-out ones count as draws of a class from their probabilities, for
    which the held-out confusion matrix is the likelihood. That is consistent when the model's
    densities are wrong. Other rows have only their own calibrated likelihoods.
    """
    record = require_record(result, "estimate_class_prior", "it trusts uncalibrated probabilities")
    if not len(table.values):
        raise ValueError("X has no rows. Pass the rows whose class frequencies you want.")
    scores = copy_to_host(predict_rows(result.model, table, "tempered_log_density", "float64"))
    likelihood = compute_probabilities(scores.T / record.temperature)
    weight = np.ones(len(scores))
    count = result.model.class_weight
    is_present = count > 0
    if record.confusion is not None and not find_absent_classes(result, record).any():
        fraction = _compute_observed_fraction(table.values, result.best_member.discriminant)
        is_underobserved = fraction < record.min_observed_fraction
        # The confusion matrix has the sampling error of the held-out rows.
        row_count = record.weight.sum() / record.design_effect
        totals = (
            likelihood[~is_underobserved].sum(0)
            * row_count
            / (row_count + (~is_underobserved).sum())
        )
        # A calibrated probability varies less than a drawn class, by its excess over chance.
        chance = 1 / np.count_nonzero(is_present)
        excess = np.diag(record.confusion)[is_present].mean() - chance
        totals *= (1 - chance) / excess if excess > 0 else 0
        likelihood = np.concatenate(
            [likelihood[is_underobserved], np.nan_to_num(record.confusion.T)]
        )
        weight = np.concatenate([weight[is_underobserved], totals])
    frequencies = np.zeros(len(count))
    # One further row at the training frequencies decides where the classes cannot be told apart.
    frequencies[is_present] = _maximize_likelihood(
        likelihood[:, is_present], weight, count[is_present] / count.sum()
    )
    return match_array_type(frequencies, table.values)
