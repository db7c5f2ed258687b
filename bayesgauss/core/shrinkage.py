"""The automatic prior: a few settings, turned into an NIW by the class statistics.

ν₀ = d + 1 + λ and Ψ₀ = λT, so the prior mean of every covariance is T = (1 − γ)W + γD, with W
the pooled within-class covariance and D a diagonal target.
"""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Float

from bayesgauss.backend import Array, Scalar, get_backend
from bayesgauss.core.conjugate import NIW, Posterior, update_prior
from bayesgauss.core.statistics import ClassStatistics, PooledMoments, compute_pooled_moments
from bayesgauss.core.structure import (
    Matrices,
    add_diagonal,
    get_diagonal,
    replace_zeros,
)


class Shrinkage(NamedTuple):
    """The settings of the automatic prior."""

    strength: Scalar  # λ, the weight of rows that the prior covariance is worth
    diagonal_share: Scalar  # γ
    by_range: Scalar  # 1 if D follows the squared feature ranges, 0 for the variances
    unit_weight: Scalar = 1.0  # the weight of one independent row


class PriorTarget(NamedTuple):
    """What the automatic prior takes from the data before any strength is chosen."""

    mean: Float[Array, " D"]  # m₀
    kappa: Float[Array, ""]  # the largest κ₀
    variance: Float[Array, " D"]  # the diagonal of D


def _compute_target_variance(
    statistics: ClassStatistics, moments: PooledMoments, unit_weight: Scalar
) -> Float[Array, " D"]:
    """Return the within-class variance, plus as much between-class variance as chance gives.

    Leave-one-out holds D fixed, so D must not depend on a row's label. Within-class variances do,
    slightly in each feature, and over hundreds of features that gives a perfect score on noise.
    A feature that does not clearly separate the classes gets its total variance, which does not.
    """
    xp = get_backend(moments.mean)
    within = moments.within
    contrast_count = (statistics.count > 0).sum(dtype=within.dtype) - 1
    by_chance = contrast_count + 3 * xp.sqrt(2 * contrast_count) + 6  # χ²'s 99.9th percentile
    residual_df = statistics.count.sum() / unit_weight - contrast_count - 1
    allowance = xp.where(residual_df > 0, within * by_chance / replace_zeros(residual_df), xp.inf)
    return moments.variance + statistics.active * xp.minimum(moments.between, allowance)


def compute_prior_target(
    statistics: ClassStatistics, by_range: Scalar, unit_weight: Scalar = 1.0
) -> PriorTarget:
    xp = get_backend(statistics.mean)
    active = statistics.active
    moments = compute_pooled_moments(statistics)
    variance = _compute_target_variance(statistics, moments, unit_weight)
    squared_range = xp.square(xp.where(active, statistics.maximum - statistics.minimum, 1))
    ratio = (active * variance / squared_range).sum() / replace_zeros(
        active.sum(dtype=variance.dtype)
    )
    variance = xp.where(active & (by_range > 0), ratio * squared_range, variance)
    # κ₀ adds κ₀ (x̄ − m₀)(x̄ − m₀)ᵀ to a class's scatter, so it shrinks as classes move apart.
    is_present = (statistics.count > 0)[:, None] & active
    distance = xp.where(is_present, xp.square(statistics.mean - moments.mean) / variance, 0).sum(1)
    kappa = 0.1 * unit_weight / (1 + distance.max())
    return PriorTarget(moments.mean, kappa, variance)


def compute_mean_only_posterior(
    statistics: ClassStatistics, target: PriorTarget, diagonal_weight: Scalar
) -> Posterior:
    """Return the posterior under the prior on the means alone, given λγ in independent rows.

    κ₀'s term must stay small beside λγD, which is all that Ψ has outside the span of the rows.
    """
    kappa = target.kappa * get_backend(target.kappa, diagonal_weight).minimum(diagonal_weight, 1)
    return update_prior(NIW(target.mean, kappa, 0.0, 0.0), statistics)


def compute_prior_covariance(
    mean_only: Posterior, target: PriorTarget, diagonal_share: Scalar
) -> Matrices:
    """Return T as a stack of one matrix (times the number of features, if spherical).

    W pools the scatter of ``mean_only``, which includes κ₀'s small term. That makes leaving a row
    out an exact rank-one change of every class's scale.
    """
    xp = get_backend(mean_only.mean)
    if mean_only.factor is None:
        scatter = mean_only.scale.sum(0, keepdims=True)
    else:
        rows = mean_only.factor.reshape(-1, len(target.mean))
        scatter = xp.matmul(rows.T, rows)[None]
    pooled = scatter / mean_only.count.sum()
    variance = replace_zeros(
        mean_only.structure.constrain_scatter(target.variance, mean_only.active)
    )
    # Where W is far larger than D, this keeps T positive definite despite rounding.
    jitter = 4 * len(variance) * xp.finfo(variance.dtype).eps * get_diagonal(pooled)
    return add_diagonal(
        (1 - diagonal_share) * pooled, xp.maximum(diagonal_share * variance, jitter)
    )


def compute_prior_df(posterior: Posterior, strength: Array | float) -> Array | float:
    structure = posterior.structure
    block_size = structure.get_block_size(len(posterior.active))
    return block_size + 1 + strength * structure.get_df_per_row(posterior.active_count)


def create_prior(statistics: ClassStatistics, shrinkage: Shrinkage) -> NIW:
    strength, diagonal_share, by_range, unit_weight = shrinkage
    target = compute_prior_target(statistics, by_range, unit_weight)
    diagonal_weight = strength * diagonal_share / unit_weight
    mean_only = compute_mean_only_posterior(statistics, target, diagonal_weight)
    scale = strength * compute_prior_covariance(mean_only, target, diagonal_share)[0]
    return NIW(target.mean, mean_only.prior_kappa, compute_prior_df(mean_only, strength), scale)
