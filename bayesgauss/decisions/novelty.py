"""Novelty detection: how unlike every class a row is."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from bayesgauss.backend import Array, get_backend, is_jax_array
from bayesgauss.data.schema import Table
from bayesgauss.fitting.held_out.record import HeldOutRecord
from bayesgauss.fitting.result import FitResult
from bayesgauss.model.prediction import get_output_dtype, map_scores


def _get_outlier_curve(record: HeldOutRecord | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots of an increasing map from outlier scores to normal quantiles."""
    limit = np.array([-1e6, 1e6])
    if record is None or len(record.outlier_scores) < 2 or not np.ptp(record.outlier_scores) > 0:
        return limit, limit
    scores = record.outlier_scores
    quantiles = record.outlier_quantiles
    middle = 0 if len(scores) == 2 else len(scores) // 2
    slope = max(scores[-1] - scores[middle], 1e-3 * np.ptp(scores))
    slope /= quantiles[-1] - quantiles[middle]
    ends = scores[[0, -1]] + 40 * slope * np.array([-1, 1])
    return np.r_[ends[0], scores, ends[1]], np.r_[quantiles[0] - 40, quantiles, quantiles[-1] + 40]


def _calibrate_outlier_scores(
    scores: Float[Array, "N M"],
    X: Float[Array, "N D"],
    is_present: Bool[Array, " M"],
    constant: Float[Array, " D"],
    curve: tuple,
    dtype: str,
) -> Float[Array, " N"]:
    xp = get_backend(scores)
    rank = xp.ndtr(xp.interp(xp.where(is_present, scores, xp.inf).min(1), *curve))
    has_changed = (xp.abs(X - constant) > 1e-6 * xp.abs(constant)).any(1)  # beyond float32's error
    return xp.where(has_changed, 1, rank).astype(dtype)


def compute_atypicality(result: FitResult, table: Table) -> Float[Array, " N"]:
    model = result.model
    statistics = result.summary.statistics
    is_constant = ~statistics.active & ~result.schema.is_categorical
    return map_scores(
        model,
        table,
        "outlier_score",
        _calibrate_outlier_scores,
        result.best_member.statistics.count > 0,
        np.where(is_constant & np.isfinite(statistics.minimum), statistics.minimum, np.nan),
        _get_outlier_curve(result.held_out),
        dtype=get_output_dtype(model, table.values) if is_jax_array(table.values) else "float64",
    )
