"""Class probabilities of a subject, from its repeated measurements.

The rows of a subject share its deviation from the class, and the model's errors, so the product of
their likelihoods is overconfident. Their mean probability counts them as one row. Its likelihood
ratios are raised to the number of independent rows that the held-out scores support.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from scipy.special import chdtri, softmax

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.schema import Table
from bayesgauss.fitting.held_out.record import HeldOutRecord
from bayesgauss.fitting.result import FitResult
from bayesgauss.model.prediction import predict_rows

_SIGNIFICANCE_LEVEL = 0.01  # of the test that the held-out scores are better than chance


def _read_subjects(groups: Any, row_count: int) -> tuple[Integer[np.ndarray, " N"], pd.Index]:
    """Return each row's index into the sorted subjects, and those subjects."""
    if np.shape(groups) != (row_count,):
        raise ValueError(
            f"groups has shape {np.shape(groups)}. Give the subject of each of {row_count} rows."
        )
    series = pd.Series(copy_to_host(groups))
    codes, subjects = series.factorize(sort=True)
    if (codes < 0).any():
        raise ValueError(f"groups is missing in row {codes.argmin()}. Give every row a subject.")
    return codes, subjects.rename(series.name)


def _estimate_correlation(design_effect: float, partner_count: float, row_count: int) -> float:
    """Return an upper confidence bound, of two standard errors, on the intraclass correlation.

    ``partner_count`` is the mean, over rows, of the number of other rows in the same group.
    """
    group_count = row_count / (1 + partner_count)
    standard_error = design_effect * np.sqrt(2 / group_count)  # of a variance over the groups
    return min(1.0, (design_effect + 2 * standard_error - 1) / partner_count)


def _estimate_signal_fraction(record: HeldOutRecord) -> float:
    """Return the fraction of the held-out association with the labels that exceeds chance."""
    if record.confusion is None:
        return 0.0
    # For calibrated probabilities, this is Pearson's χ² between the features and the labels.
    row_count = record.weight.sum() / record.design_effect
    statistic = row_count * (np.nansum(np.diag(record.confusion)) - 1)
    critical_value = chdtri(max(len(record.confusion) - 1, 1), _SIGNIFICANCE_LEVEL)
    return 1 - critical_value / max(statistic, critical_value)


def _count_effective_rows(
    result: FitResult, row_counts: Integer[np.ndarray, " G"]
) -> Float[np.ndarray, " G"]:
    """Return each subject's number of independent rows; 1 if the fit has no estimate of it."""
    groups = result.summary.groups
    if groups is None or not (sizes := np.bincount(groups)).max(initial=0) > 1:
        return np.ones(len(row_counts))
    record = result.held_out
    if record is None or not record.has_predictions or not len(record.labels):
        return np.ones(len(row_counts))
    partner_count = sizes @ (sizes - 1) / len(groups)
    scored_count = len(record.labels)
    scored_partner_count = partner_count * scored_count / len(groups)
    correlation = max(
        _estimate_correlation(result.summary.design_effect, partner_count, len(groups)),
        _estimate_correlation(record.design_effect, scored_partner_count, scored_count),
    )
    independent_count = row_counts / (1 + (row_counts - 1) * correlation)
    # An overconfident model already counts each row ``temperature`` times.
    excess = np.maximum(independent_count / max(record.temperature, 1) - 1, 0)
    return 1 + excess * _estimate_signal_fraction(record)


@np.errstate(all="ignore")
def predict_subjects(result: FitResult, table: Table, groups: Any) -> pd.DataFrame:
    """Return the class probabilities of each distinct value in ``groups``."""
    codes, subjects = _read_subjects(groups, len(table.values))
    proba = copy_to_host(predict_rows(result.model, table, "proba", "float64"))
    mean = pd.DataFrame(proba).groupby(codes).mean().to_numpy()
    exponent = _count_effective_rows(result, np.bincount(codes))[:, None]
    log_prior = result.model.discriminant.log_prior
    logits = np.where(mean > 0, log_prior + exponent * (np.log(mean) - log_prior), -np.inf)
    return pd.DataFrame(softmax(logits, axis=1), subjects, result.classes.copy())
