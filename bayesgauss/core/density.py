"""Gaussian and Student-t log-densities, as functions of squared Mahalanobis distance.

Distances have a block axis before the row axis, (..., B, N). A diagonal Student-t is a product
over features, so it has B = D; every other density has B = 1.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jaxtyping import Float

from bayesgauss.backend import Array, get_backend
from bayesgauss.core.structure import Structure

# Coefficients of Stirling's series for log Γ. From 10 upwards they reach double precision.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_STIRLING_SHIFT = 10
_PRODUCT_DEPTH = 4  # 2⁴ features share one logarithm


def compute_log_gamma_ratio(a: Array, step: Array | float) -> Array:
    """Return log Γ(a + step) − log Γ(a), without the cancellation that large ``a`` causes."""
    xp = get_backend(a, step)

    def sum_series(x: Array) -> Array:
        total: Array | float = _STIRLING[-1]
        inverse_square = 1 / (x * x)
        for coefficient in _STIRLING[-2::-1]:
            total = total * inverse_square + coefficient
        return total / x

    b = a + _STIRLING_SHIFT
    shifted = (b - 0.5) * xp.log1p(step / b) + step * (xp.log(b + step) - 1)
    offsets = xp.arange(_STIRLING_SHIFT, dtype=b.dtype)
    recurrence = xp.log1p(xp.asarray(step)[..., None] / (a[..., None] + offsets))
    return shifted + sum_series(b + step) - sum_series(b) - recurrence.sum(-1)


class LogDensityCoefficients(NamedTuple):
    """A log-density's dependence on the squared distance q; each field broadcasts to (..., N).

    It is ``constant - rate * q`` for a Gaussian (``power`` is None) and
    ``constant - power * log(1 + rate * q)`` for a Student-t.
    """

    constant: Array
    rate: Array
    power: Array | None


def compute_coefficients(
    structure: Structure, df: Array | None, scale_factor: Array, dimension: Array
) -> LogDensityCoefficients:
    """Describe ``dimension`` features whose scale matrix is ``scale_factor`` times the identity."""
    xp = get_backend(scale_factor, dimension)
    if df is None:
        constant = -dimension / 2 * xp.log(2 * math.pi * scale_factor)
        return LogDensityCoefficients(constant, 0.5 / scale_factor, None)
    block_count, size = (dimension, 1) if structure.form == "diagonal" else (1, dimension)
    constant = compute_log_gamma_ratio(df / 2, size / 2)
    constant = constant - size / 2 * xp.log(math.pi * df * scale_factor)
    return LogDensityCoefficients(block_count * constant, 1 / (df * scale_factor), (df + size) / 2)


def sum_blocks(terms: Float[Array, "... B N"]) -> Float[Array, "... N"]:
    return terms[..., 0, :] if terms.shape[-2] == 1 else terms.sum(-2)


def sum_log1p(terms: Float[Array, "... B N"], overflow_safe: bool) -> Float[Array, "... N"]:
    """Sum log(1 + t) over blocks. Unless ``overflow_safe``, an overflow gives NaN."""
    xp = get_backend(terms)
    if overflow_safe:
        return sum_blocks(xp.log1p(terms))
    if terms.shape[-2] == 1:
        return xp.log1p(terms[..., 0, :])
    total: Array | float = 0
    for _ in range(_PRODUCT_DEPTH):
        half, is_odd = divmod(terms.shape[-2], 2)
        if not half:
            break
        if is_odd:
            total = total + xp.log1p(terms[..., -1, :])
        a = terms[..., :half, :]
        b = terms[..., half : 2 * half, :]
        terms = a + b + a * b  # (1 + a)(1 + b) − 1, in which small terms keep their digits
    total = total + sum_blocks(xp.log1p(terms))
    return total + 0 * total


def compute_log_density_drop(
    coefficients: LogDensityCoefficients, distance: Float[Array, "... B N"], overflow_safe: bool
) -> Float[Array, "... N"]:
    """Return the log-density at the mode less that at each squared distance."""
    _, rate, power = coefficients
    if power is None:
        return rate * sum_blocks(distance)
    return power * sum_log1p(rate[..., None, :] * distance, overflow_safe)


def compute_outlier_score(
    structure: Structure, coefficients: LogDensityCoefficients, drop: Array, dimension: Array
) -> Array:
    """Convert a log-density drop to a score that is about standard normal for a class member."""
    xp = get_backend(drop)
    power = coefficients.power
    dimension = xp.maximum(dimension, 1)
    expected = dimension / 2
    if power is not None:
        size = 1 if structure.form == "diagonal" else dimension
        # The difference of digammas cancels for huge df, where the Gaussian's value holds.
        student = dimension / size * power * (xp.digamma(power) - xp.digamma(power - size / 2))
        expected = xp.where(power < 1e8, student, expected)
    variance = 2 / (9 * dimension)  # Wilson and Hilferty: the cube root of a χ² is nearly normal
    return (xp.cbrt(drop / expected) - 1 + variance) / xp.sqrt(variance)
