"""Sufficient statistics: all that a Gaussian model needs from the rows. They merge exactly."""

from __future__ import annotations

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Integer

from bayesgauss.backend import Array, get_backend, pytree, static
from bayesgauss.core.structure import (
    STRUCTURES,
    Matrices,
    Structured,
    get_diagonal,
    replace_zeros,
)


@pytree
class ClassStatistics(Structured):
    """Sufficient statistics of labelled rows.

    Attributes
    ----------
    count : (K,)
        Total weight of each class.
    mean : (K, D)
        Class means; zero for a class without rows.
    scatter : (K, D, D) if full, (1, D, D) if tied, otherwise (K, D)
        Weighted sums of products of deviations from the class mean.
    minimum, maximum : (D,)
        Extremes of each feature over all rows.
    factor : (K, R, D) or None
        The low-rank form of full scatter: class k has ``factor[k].T @ factor[k]``, and
        ``scatter`` holds only the diagonals.
    """

    count: Float[Array, " K"]
    mean: Float[Array, "K D"]
    scatter: Matrices
    minimum: Float[Array, " D"]
    maximum: Float[Array, " D"]
    covariance_type: str = static()
    factor: Float[Array, "K R D"] | None = None

    @property
    def active(self) -> Bool[Array, " D"]:
        """Mask of the features that vary by more than rounding; the others are ignored."""
        if (active := vars(self).get("_active")) is None:
            active = find_varying_features(self.minimum, self.maximum)
            if isinstance(active, np.ndarray):  # a cached tracer would escape its trace
                vars(self)["_active"] = active
        return active

    def __getstate__(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if name != "_active"}


@np.errstate(all="ignore")
def find_varying_features(low: Float[Array, " D"], high: Float[Array, " D"]) -> Bool[Array, " D"]:
    xp = get_backend(low)
    size = xp.maximum(xp.abs(low), xp.abs(high))
    # Fractions that float32 holds exactly were computed in it, and have its rounding error.
    is_single = (low.astype("float32") == low) & (high.astype("float32") == high) & (size < 2**16)
    return high - low > xp.where(is_single, 2**-22, 4 * xp.finfo(low.dtype).eps) * size


def summarize_classes(
    X: Float[Array, "N D"],
    labels: Integer[Array, " N"],
    weight: Float[Array, " N"],
    class_count: int,
    covariance_type: str,
) -> ClassStatistics:
    """Summarise rows by one masked pass for each class, in shapes that tracing allows."""
    xp = get_backend(X)
    structure = STRUCTURES[covariance_type]
    columns = xp.transpose_rows(X)

    def summarize_class(index: Array) -> tuple[Array, ...]:
        class_weight = xp.where(labels == index, weight, 0)
        count = class_weight.sum()
        maximum = xp.where(class_weight > 0, columns, -xp.inf).max(1)
        # Measuring from one of its own values gives a constant feature exactly zero scatter.
        origin = xp.stop_gradient(xp.where(count > 0, maximum, 0))
        total = xp.sum_outer_products(columns - origin[:, None], class_weight[None])[:, 0]
        mean = origin + total / replace_zeros(count)
        residual = columns - mean[:, None]
        if structure.dense:
            return count, mean, xp.sum_outer_products(class_weight * residual, residual)
        return count, mean, (class_weight * residual * residual).sum(1)

    count, mean, scatter = xp.map(summarize_class, xp.arange(class_count, dtype=labels.dtype))
    minimum = xp.where(weight > 0, columns, xp.inf).min(1)
    maximum = xp.where(weight > 0, columns, -xp.inf).max(1)
    scatter = structure.pool_classes(scatter)
    return ClassStatistics(count, mean, scatter, minimum, maximum, covariance_type)


def append_factor_row(factor: Array, weight: Float[Array, " K"], vectors: Array) -> Array:
    """Add each class's weighted outer product to scatter in the low-rank form."""
    xp = get_backend(factor)
    return xp.concatenate([factor, (xp.sqrt(weight)[:, None] * vectors)[:, None]], axis=1)


def merge_statistics(a: ClassStatistics, b: ClassStatistics) -> ClassStatistics:
    """Return the statistics of the rows behind ``a`` and ``b``, which have the same form."""
    xp = get_backend(a.mean, b.mean)
    count = a.count + b.count
    fraction = b.count / replace_zeros(count)
    difference = b.mean - a.mean
    structure = a.structure
    factor = None
    if a.factor is not None:
        factor = xp.concatenate([a.factor, b.factor], axis=1)
        structure = STRUCTURES["diag"]
        factor = append_factor_row(factor, a.count * fraction, difference)
    return ClassStatistics(
        count,
        a.mean + fraction[:, None] * difference,
        a.scatter + b.scatter + structure.compute_outer(a.count * fraction, difference),
        xp.minimum(a.minimum, b.minimum),
        xp.maximum(a.maximum, b.maximum),
        a.covariance_type,
        factor,
    )


def expand_factor(statistics: ClassStatistics) -> ClassStatistics:
    """Convert the low-rank form to dense scatter."""
    if (factor := statistics.factor) is None:
        return statistics
    scatter = get_backend(factor).matmul(factor.mT, factor)
    return dataclasses.replace(statistics, scatter=scatter, factor=None)


def pool_statistics(statistics: ClassStatistics) -> ClassStatistics:
    """Convert full statistics, in either form, to tied ones."""
    xp = get_backend(statistics.mean)
    scatter = statistics.scatter
    if statistics.factor is not None:
        rows = statistics.factor.reshape(-1, len(statistics.minimum))
        scatter = xp.matmul(rows.T, rows)[None]
    scatter = scatter.sum(0, keepdims=True)
    return dataclasses.replace(statistics, scatter=scatter, covariance_type="tied", factor=None)


def select_center(mean: Float[Array, "M D"]) -> Float[Array, " D"]:
    """Return each feature's lower median over the means, which a distant class does not move."""
    xp = get_backend(mean)
    return xp.sort(xp.stop_gradient(mean), axis=0)[(len(mean) - 1) // 2]


def compute_class_variances(statistics: ClassStatistics) -> Float[Array, "C D"]:
    """Return the variances within classes, with zero for what is only rounding error."""
    xp = get_backend(statistics.mean)
    structure = statistics.structure
    count = replace_zeros(structure.pool_classes(statistics.count))[:, None]
    variance = get_diagonal(statistics.scatter) / count
    size = xp.abs(statistics.mean)
    size = select_center(size) if structure.shared else size
    return xp.where(variance > xp.square(2 * xp.finfo(size.dtype).eps * size), variance, 0)


@pytree
class PooledMoments:
    mean: Float[Array, " D"]
    between: Float[Array, " D"]  # variance of the class means
    within: Float[Array, " D"]  # variance within classes
    variance: Float[Array, " D"]  # ``within``, made positive in each feature's own unit


def compute_pooled_moments(statistics: ClassStatistics) -> PooledMoments:
    xp = get_backend(statistics.mean)
    structure = statistics.structure
    variance = compute_class_variances(statistics)
    fraction = (statistics.count / statistics.count.sum())[:, None]
    mean = (fraction * statistics.mean).sum(0)
    within = (structure.pool_classes(fraction) * variance).sum(0)
    between = (fraction * xp.square(statistics.mean - mean)).sum(0)
    # A feature that is constant within classes gets a thousandth of its variance between them.
    active = statistics.active
    span = xp.where(active, statistics.maximum - statistics.minimum, 1)
    is_separating = between > xp.square(8 * xp.finfo(mean.dtype).eps * mean)
    fallback = 1e-3 * xp.where(is_separating, between, xp.square(span))
    positive = xp.where(active, xp.where(within > 0, within, fallback), 1)
    return PooledMoments(mean, between, within, positive)
