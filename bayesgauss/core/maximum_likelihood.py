"""The maximum-likelihood estimate, with a floor under the covariances that have none."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jaxtyping import Bool, Float

from bayesgauss.backend import Array, Scalar, get_backend
from bayesgauss.core.conjugate import NIW, Posterior, update_prior
from bayesgauss.core.statistics import ClassStatistics, PooledMoments, compute_pooled_moments
from bayesgauss.core.structure import (
    STRUCTURES,
    Matrices,
    add_diagonal,
    compute_whitener,
    get_diagonal,
    replace_zeros,
    restrict_features,
    scale_matrices,
)

MIN_FLOOR = 1e-6  # as a fraction of each feature's pooled variance


class Estimate(NamedTuple):
    posterior: Posterior  # its scale is the scatter plus the floor
    floor: Float[Array, "C D"]  # what was added to each variance
    whitener: Matrices  # of the scale; a by-product of the singularity test, without a gradient
    is_exact: Bool[Array, " C"]  # whether a covariance needed no floor of its own


def _get_rounding_error(matrices: Matrices) -> float:
    return matrices.shape[-1] * float(get_backend(matrices).finfo(matrices.dtype).eps) ** 0.8


def find_singular(
    matrices: Matrices, whitener: Matrices, tolerance: Scalar = 0.0
) -> Bool[Array, " C"]:
    """Flag the matrices whose correlations have an eigenvalue below rounding or ``tolerance``."""
    xp = get_backend(whitener)
    # The trace of the inverse correlation matrix is the sum of its reciprocal eigenvalues.
    # It is NaN if Cholesky fails, and huge if Cholesky succeeds on rounding error.
    inverse_trace = (xp.einsum("cij,cij->cj", whitener, whitener) * get_diagonal(matrices)).sum(1)
    return ~(inverse_trace * xp.maximum(tolerance, _get_rounding_error(matrices)) < 1)


def add_jitter(matrices: Matrices, is_singular: Bool[Array, " C #D"]) -> Matrices:
    """Raise the diagonals of singular matrices by more than their rounding error."""
    jitter = 4 * _get_rounding_error(matrices) * get_diagonal(matrices)
    return add_diagonal(matrices, jitter * is_singular)


def _compute_null_space_floor(
    statistics: ClassStatistics, moments: PooledMoments, tolerance: Scalar
) -> Float[Array, "D D"]:
    """Return the pooled variances, projected onto the directions in which no row varies."""
    xp = get_backend(statistics.mean)
    unit = moments.variance**0.5
    count = statistics.count
    within = statistics.scatter.sum(0) / count.sum()
    between = STRUCTURES["tied"].compute_outer(count, (statistics.mean - moments.mean) / unit)
    between = between / xp.maximum(count.sum(), get_diagonal(between).max())  # as large as within
    total = restrict_features(within / unit / unit[:, None] + between, statistics.active)
    eigenvalues, vectors = xp.eigh(xp.stop_gradient(total))
    is_null = eigenvalues[0] < xp.maximum(tolerance, _get_rounding_error(total))
    basis = vectors[0] * is_null * unit[:, None]
    return xp.matmul(basis, basis.T)


def estimate_maximum_likelihood(
    statistics: ClassStatistics,
    unit_weight: Scalar = 1.0,
    tolerance: Scalar = 0.0,
    pooled: ClassStatistics | None = None,
    has_min_floor: Bool[Array, " C"] | bool = False,
) -> Estimate:
    """Return the exact estimate where it exists.

    Directions that are constant over all rows get the same variance in every class, so they do not
    affect the class probabilities. A class of n rows that is singular otherwise gets 1/n of the
    pooled variances. One row has the weight ``unit_weight``; 0 gives the smallest floor. The
    floors come from the ``pooled`` statistics, if those are given. A singular covariance that
    ``has_min_floor`` gets the smallest.
    """
    structure = statistics.structure
    active = statistics.active
    xp = get_backend(statistics.mean)
    pooled = pooled or statistics
    moments = compute_pooled_moments(pooled)
    exact = update_prior(NIW(moments.mean, 0.0, 0.0, 0.0), statistics)
    divisor = replace_zeros(exact.df)
    count = structure.pool_classes(statistics.count)
    df_per_row = replace_zeros(structure.get_df_per_row(exact.active_count))
    unit = structure.constrain_scatter(moments.variance, active) / df_per_row
    threshold = xp.maximum(tolerance, float(xp.finfo(unit.dtype).eps) ** 1.5) * unit

    def test_scale(scale: Matrices) -> tuple[Matrices, Array]:
        scale = xp.stop_gradient(scale)
        whitener = compute_whitener(scale, active)
        is_singular = active & (get_diagonal(scale) <= threshold * divisor[:, None])
        if structure.dense:
            is_singular = (is_singular.any(1) | find_singular(scale, whitener, tolerance))[:, None]
        return whitener, is_singular

    def get_floor_fraction(count: Array) -> Array:
        return xp.clip(unit_weight / replace_zeros(count), MIN_FLOOR, 1)

    def add_floor() -> tuple[Matrices, Matrices, Array]:
        scale = exact.scale
        class_floor = (active * unit)[None]
        needs_floor = is_singular
        if structure.dense:
            zeros = xp.zeros_like(scale[0])
            null_floor = xp.cond(
                is_singular.all(),
                lambda: _compute_null_space_floor(pooled, moments, tolerance),
                zeros,
            )
            scale = scale + scale_matrices(
                null_floor[None], get_floor_fraction(count.sum()) * divisor
            )
            needs_floor = xp.cond(null_floor.any(), lambda: test_scale(scale)[1], is_singular)
            class_floor = (xp.diag(class_floor[0]) - null_floor)[None]
        fraction = xp.where(has_min_floor, MIN_FLOOR, get_floor_fraction(count))
        class_floor = scale_matrices(class_floor, fraction * divisor)
        scale = scale + xp.where(
            needs_floor[:, :, None] if structure.dense else needs_floor, class_floor, 0
        )
        scale = add_jitter(scale, is_singular)  # a large variance's rounding can exceed the floor
        return scale, compute_whitener(xp.stop_gradient(scale), active), needs_floor

    whitener, is_singular = test_scale(exact.scale)
    default = exact.scale, whitener, is_singular
    scale, whitener, is_floored = xp.cond(is_singular.any(), add_floor, default)
    floor = (get_diagonal(scale) - get_diagonal(exact.scale)) / divisor[:, None]
    floor = xp.where(count[:, None] > 0, floor, 0)  # a class without rows has no estimate
    return Estimate(dataclasses.replace(exact, scale=scale), floor, whitener, ~is_floored.any(1))
