"""Turn random noise into rows from a discriminant's densities."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Float, Integer

from bayesgauss.backend import Array, get_backend
from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.features import invert_transform, sample_levels
from bayesgauss.core.structure import restrict_features


class NoiseSource(NamedTuple):
    """Random generators of either backend; each takes the shape to draw, last."""

    uniform: Callable[[tuple[int, ...]], Array]
    normal: Callable[[tuple[int, ...]], Array]
    gamma: Callable[[Array, tuple[int, ...]], Array]


def sample_rows(
    discriminant: Discriminant, noise: NoiseSource, row_count: int, labels: Array | None = None
) -> tuple[Float[Array, "N D"], Integer[Array, " N"]]:
    """Draw rows and their class indices, or rows for the given ``labels``."""
    xp = get_backend(discriminant.mean)
    features = discriminant.features
    classes = discriminant.component_class
    class_count = len(discriminant.log_prior)
    if labels is None:
        cumulative = xp.exp(discriminant.log_prior - discriminant.log_prior.max()).cumsum()
        position = cumulative[-1] * noise.uniform((row_count,))
        labels = xp.searchsorted(cumulative[:-1], position, side="right")
    components = labels
    if classes is not None and discriminant.log_weight is not None:
        # Class k's components divide the interval from k to k + 1.
        position = labels + noise.uniform((row_count,))
        components = xp.searchsorted(xp.exp(discriminant.log_weight).cumsum(), position)
        starts = xp.searchsorted(classes, xp.arange(class_count + 1))
        components = xp.clip(components, starts[labels], starts[labels + 1] - 1)
    rows = discriminant.mean[components] + _sample_residuals(discriminant, noise, components)
    if features is not None:
        rows = invert_transform(features, rows)
        if (log_probability := discriminant.level_log_probability) is not None:
            uniform = noise.uniform((row_count, len(features.sizes)))
            codes = sample_levels(features, log_probability, labels, uniform)
            rows = xp.set_at(rows, (slice(None), features.categorical_columns), codes)
    return rows, labels


def _sample_residuals(
    discriminant: Discriminant, noise: NoiseSource, components: Integer[Array, " N"]
) -> Float[Array, "N D"]:
    xp = get_backend(discriminant.mean)
    structure = discriminant.structure
    shape = (len(components), discriminant.mean.shape[1])
    variance = discriminant.spread[components, None]
    if discriminant.df is not None:
        half_df = discriminant.df[components, None] / 2
        tail_shape = shape if structure.form == "diagonal" else half_df.shape
        variance = variance * half_df / noise.gamma(half_df, tail_shape)
    whitened = noise.normal(shape) * xp.sqrt(variance)
    whitener = restrict_features(discriminant.whitener, discriminant.active)
    if not structure.dense:
        return xp.where(discriminant.active, whitened / whitener[components], 0)

    if (correction := discriminant.correction) is not None:
        # With orthogonal rows of squared norm s, (I − UᵀU)^(−1/2) is I + Uᵀ diag(gain) U.
        root = xp.sqrt(1 - xp.square(correction).sum(2))
        inflation = correction.mT / (root * (1 + root))[:, None, :]
        projected = xp.multiply_by_index(correction, components, whitened)
        whitened = whitened + xp.multiply_by_index(inflation, components, projected)
    factors = xp.invert_lower(whitener)
    if len(factors) == 1:
        return xp.where(discriminant.active, xp.matmul(whitened, factors[0].T), 0)
    return xp.where(discriminant.active, xp.multiply_by_index(factors, components, whitened), 0)
