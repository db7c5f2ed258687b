"""An outlier-robust fit, for the Student-t model's coordinates and automatic prior."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayesgauss.core.conjugate import NIW
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Schema, Table
from bayesgauss.fitting.conjugate import fit_rows
from bayesgauss.fitting.settings import Settings
from bayesgauss.model.member import Member

_INLIER_FRACTION = 0.8  # the fraction of rows that is assumed to have no outlier
_OUTLIER_THRESHOLD = 3.5  # in inlier radii: 4.5 standard deviations of a Gaussian column


def _compute_robust_weights(rows: LabeledRows) -> Float[np.ndarray, " N"]:
    """Return 1 for an inlier, and for an outlier a weight that decreases with its residual."""
    frame = pd.DataFrame(rows.values)
    residual = (frame - frame.groupby(rows.labels).transform("median")).abs()
    inlier_radius = residual.quantile(_INLIER_FRACTION)
    score = (residual / inlier_radius.where(inlier_radius > 0)).max(axis=1).fillna(0).to_numpy()
    threshold = max(_OUTLIER_THRESHOLD, np.quantile(score, _INLIER_FRACTION))
    return np.maximum((threshold / np.maximum(score, threshold)) ** 4, 1e-280)


def fit_robust_model(model: Member, rows: LabeledRows) -> Member:
    """Refit to mapped ``rows``, weighted so that an outlier's influence decreases with distance."""
    prior: Any = model.prior if isinstance(model.prior, NIW) else "auto"
    settings = Settings(
        model.statistics.covariance_type, "predictive", prior, keeps_isolated_values=True
    )
    table = Table(rows.values, Schema(rows.values.shape[1]))
    weighted = rows._replace(weight=rows.weights * _compute_robust_weights(rows))
    result = fit_rows(settings, np.arange(len(model.class_weight)), table, weighted)
    return result.best_member.to_dense()
