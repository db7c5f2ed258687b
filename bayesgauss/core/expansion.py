"""Squared distances from many components, as one matrix product with each row's monomials.

With z = (1, x), a component's squared distance is the quadratic form zᵀAz. Its terms cancel if the
component is far from the center or its features are collinear, so ``expand_distances`` estimates
the rounding error first.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from bayesgauss.backend import NUMPY, Array, get_backend, pytree
from bayesgauss.core.density import LogDensityCoefficients
from bayesgauss.core.discriminant import Discriminant

MAX_EXPANDED_FEATURES = 64
_MAX_AMPLIFICATION = 2e6  # of the machine epsilon; keeps the error of a log-density below 1e-9


@pytree
class Expansion:
    """The quadratic forms of M components in z = (1, x), where x is a centered row."""

    polynomial: Float[Array, "M T"]  # of the T = (D + 1)(D + 2)/2 monomials of z
    # The rest serves rows with missing values. P is a precision matrix, and s² its diagonal.
    gradient: Float[Array, "D M D+1"]  # maps z to P(x − location) / s
    correlation: Float[Array, "D D M"]  # P / ssᵀ
    log_precision: Float[Array, "M D"]  # log s²


def expand_distances(
    discriminant: Discriminant,
    location: Float[np.ndarray, "M D"],
    coefficients: LogDensityCoefficients,
) -> Expansion | None:
    """Return the expansion, or None if it is unsupported or would be inaccurate in float64."""
    feature_count = location.shape[1]
    is_dense = discriminant.structure.dense and discriminant.correction is None
    if not is_dense or feature_count > MAX_EXPANDED_FEATURES:
        return None
    is_ignored = ~discriminant.active
    whitener = np.broadcast_to(discriminant.whitener, (*location.shape, feature_count))
    affine = np.concatenate([-whitener @ location[:, :, None], whitener], axis=2)
    form = affine.mT @ affine
    precision = form[:, 1:, 1:]

    # The root sum of squares of the form's terms, one standard deviation from the mean.
    cholesky = NUMPY.invert_lower(discriminant.whitener + np.diag(is_ignored))
    extent = np.abs(location) + np.linalg.norm(cholesky, axis=2)
    amplification = np.linalg.norm(extent[:, :, None] * precision * extent[:, None], axis=(1, 2))
    _, rate, power = coefficients
    amplification = rate * amplification[:, None]
    if power is not None:
        amplification = power * (1 + amplification)
    if not (amplification < _MAX_AMPLIFICATION).all():
        return None

    rows, columns = np.tril_indices(feature_count + 1)
    scale = np.sqrt(np.diagonal(precision, axis1=1, axis2=2) + is_ignored)
    gradient = form[:, 1:] / scale[:, :, None]
    return Expansion(
        polynomial=form[:, rows, columns] * np.where(rows == columns, 1, 2),
        gradient=np.ascontiguousarray(gradient.swapaxes(0, 1)),
        correlation=np.ascontiguousarray((gradient[:, :, 1:] / scale[:, None]).transpose(1, 2, 0)),
        log_precision=2 * np.log(scale),
    )


def evaluate_expansion(expansion: Expansion, X: Float[Array, "N D"]) -> Float[Array, "M N"]:
    """Return the squared Mahalanobis distances of centered, complete rows."""
    xp = get_backend(X)
    return xp.matmul(expansion.polynomial, xp.compute_monomials(X))
