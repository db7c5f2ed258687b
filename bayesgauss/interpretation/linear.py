"""The coefficients of discriminants that are linear in the row."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from bayesgauss.core.discriminant import get_members
from bayesgauss.fitting.result import FitResult


def _find_nonlinearity(result: FitResult) -> str | None:
    """Return why the discriminants are not linear, and the remedy; None if they are linear."""
    model = result.best_member
    if not model.statistics.structure.shared or len(result.model.members) > 1:
        return (
            "each class has its own covariance. Use GaussianClassifier(covariance_type='tied'), "
            "or bayesgauss.feature_importance"
        )
    if model.discriminant.df is not None:
        return (
            "the posterior predictive is a Student-t. Use point_estimate=True, or posterior_mode()"
        )
    if model.features is not None:
        return (
            "a categorical column has a term for each level, not a slope. Encode it as indicator "
            "columns, or use bayesgauss.feature_importance"
        )
    return None


@np.errstate(all="ignore")
def compute_linear_coefficients(
    result: FitResult,
) -> tuple[Float[np.ndarray, "#K D"], Float[np.ndarray, "#K"]]:
    """Return slopes and intercepts; for two classes, those of the log-odds of the second.

    Raise ``AttributeError`` if the discriminants are not linear.
    """
    if reason := _find_nonlinearity(result):
        raise AttributeError(
            f"This model has no coef_ or intercept_, because its discriminants are not linear: "
            f"{reason}."
        )
    discriminant = get_members(result.model.discriminant)[0]
    count = result.model.class_weight
    # Slopes are defined up to a vector that all classes share. Measured from the training mean,
    # they are small for a feature that does not separate the classes.
    center = np.average(discriminant.mean, 0, count)
    whitener = discriminant.whitener[0]
    offset = (discriminant.mean - center) @ whitener.T
    slope = offset @ whitener / discriminant.temperature
    half_distance = np.square(offset).sum(1) / (2 * discriminant.temperature)
    intercept = discriminant.log_prior - half_distance - slope @ center
    if len(count) == 2:
        return np.diff(slope, axis=0), np.diff(intercept)
    return slope, intercept
