"""Maps from a table's columns to Gaussian features, and the factor for categorical columns.

A categorical column holds level codes from 0. Its levels are numbered consecutively after those
of earlier columns, L in all; index L stands for a missing value. The Gaussians see it as constant.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import NUMPY, Array, Scalar, get_backend, pytree, static
from bayesgauss.core.structure import replace_zeros

_ZERO_COUNT_FLOOR = 0.5  # rows given, under maximum likelihood, to a level that a class lacks


@pytree
class FeatureMap:
    """How rows become the features that the Gaussians describe.

    Attributes
    ----------
    level_counts : tuple of int
        For each column its number of levels, or 0 if it is numeric.
    center, scale : (D,) or None
        A column with a positive ``scale`` becomes asinh((x − center) / scale).
    level_frequency : (L,) or None
        If given, an indicator for each level is appended; a missing value gives these instead.
        They are NaN where the indicators of a missing value are to be marginalised.
    columns : (P,) or None
        If given, the features are the normal scores of these numeric columns alone. They are not
        a density of the columns, since the scores are constant beyond the outer knots.
    knots, knot_scores : (P, Q) or None
        Ascending quantiles of those columns, and the scores between which a value is interpolated.
    """

    level_counts: tuple[int, ...] = static()
    center: Float[Array, " D"] | None = None
    scale: Float[Array, " D"] | None = None
    level_frequency: Float[Array, " L"] | None = None
    columns: Integer[Array, " P"] | None = None
    knots: Float[Array, "P Q"] | None = None
    knot_scores: Float[Array, "P Q"] | None = None

    @property
    def categorical_columns(self) -> Integer[np.ndarray, " J"]:
        return np.flatnonzero(self.level_counts)

    @property
    def sizes(self) -> Integer[np.ndarray, " J"]:
        """The number of levels of each categorical column."""
        return np.array([count for count in self.level_counts if count], np.int32)

    @property
    def level_column(self) -> Integer[np.ndarray, " L"]:
        """For each level, its column's index among the categorical ones."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


class LevelEstimator(NamedTuple):
    pseudocount: Scalar  # of the Dirichlet prior; zero for maximum likelihood
    unit_weight: Scalar  # of one independent row

    def estimate_weight(self, count: Array) -> Array:
        """Return the unnormalised probability of a level that has this weight in its class."""
        is_present = (count > 1e-9 * self.unit_weight) | (self.pseudocount > 0)
        floor = _ZERO_COUNT_FLOOR * self.unit_weight
        return get_backend(count).where(is_present, count + self.pseudocount, floor)


def find_levels(features: FeatureMap, X: Float[Array, "N D"]) -> Integer[Array, "N J"]:
    """Return the level index in each categorical column; L for NaN or an unknown code."""
    xp = get_backend(X)
    sizes = features.sizes
    codes = X[:, features.categorical_columns]
    is_known = (codes >= 0) & (codes < sizes)
    return xp.where(is_known, codes + (sizes.cumsum() - sizes), sizes.sum()).astype("int32")


def map_features(features: FeatureMap, X: Float[Array, "N D"]) -> tuple[Array, Array | float]:
    """Return the Gaussian features, and each row's log-Jacobian over its observed values."""
    return compute_features(features, X), compute_log_jacobian(features, X)


def compute_log_jacobian(features: FeatureMap | None, X: Float[Array, "N D"]) -> Array | float:
    if features is None or features.center is None or features.scale is None:
        return 0
    xp = get_backend(X, features.scale)
    is_observed = (features.scale > 0) & ~xp.isnan(X)
    difference = xp.where(is_observed, X - features.center, 0)
    log_slope = xp.log(xp.hypot(replace_zeros(features.scale), difference))
    return -xp.where(is_observed, log_slope, 0).sum(1)


def _transform_columns(
    X: Float[Array, "N D"], center: Float[Array, " D"], scale: Float[Array, " D"]
) -> Float[Array, "N D"]:
    xp = get_backend(X, scale)
    if xp is NUMPY:  # shapes may depend on values, and no gradient needs protection from NaN
        columns = np.flatnonzero(scale > 0)
        mapped = X.astype(np.result_type(X, center))
        standardized = (X.T[columns] - center[columns, None]) / scale[columns, None]
        mapped.T[columns] = xp.compute_arcsinh(standardized)
        return mapped
    is_observed = (scale > 0) & ~xp.isnan(X)
    difference = xp.where(is_observed, X - center, 0)
    return xp.where(is_observed, xp.compute_arcsinh(difference / replace_zeros(scale)), X)


def _interpolate_scores(
    values: Float[Array, "P N"], knots: Float[Array, "P Q"], knot_scores: Float[Array, "P Q"]
) -> Float[Array, "P N"]:
    """Apply ``interp`` to each row. Counting knots is faster than its binary search."""
    xp = get_backend(values, knots)
    width = xp.diff(knots, append=knots[:, -1:])
    slope = xp.diff(knot_scores, append=knot_scores[:, -1:]) / replace_zeros(width)
    is_above = values >= knots.T[1:, :, None]
    interval = is_above.view("uint8").sum(0, dtype=np.min_scalar_type(knots.shape[1]))
    index = interval + xp.arange(0, knots.size, knots.shape[1])[:, None]
    scores = xp.clip(values, knots[:, :1], knots[:, -1:])
    scores -= xp.take(knots, index)
    scores *= xp.take(slope, index)
    scores += xp.take(knot_scores, index)
    return scores


def compute_features(features: FeatureMap | None, X: Float[Array, "N D"]) -> Array:
    if features is None:
        return X
    xp = get_backend(X, features.scale, features.knots)
    if features.knots is not None and features.knot_scores is not None:
        values = xp.asarray(X).T[features.columns]
        scores = _interpolate_scores(values, features.knots, features.knot_scores)
        return xp.where(xp.isinf(values), values, scores).T
    mapped = X
    if features.center is not None and features.scale is not None:
        mapped = _transform_columns(X, features.center, features.scale)
    if any(features.level_counts):
        mapped = xp.where(np.array(features.level_counts) > 0, 0, mapped)
    if features.level_frequency is not None:
        level_count = len(features.level_frequency)
        levels = find_levels(features, X)[:, features.level_column]
        is_level = levels == np.arange(level_count)
        indicators = xp.where(levels == level_count, features.level_frequency, is_level)
        mapped = xp.concatenate([mapped, indicators.astype(mapped.dtype)], axis=1)
    return mapped


@pytree
class SharedFeatures:
    """The distinct maps of a stack's members, so that each is computed once."""

    maps: tuple[FeatureMap | None, ...]
    columns: tuple[Integer[Array, " P"] | None, ...]  # each member's, in its map's output; or all
    map_indices: tuple[int, ...] = static()  # each member's


def share_features(maps: Sequence[FeatureMap | None]) -> SharedFeatures:
    """Merge equal maps, and the maps to normal scores that have equally many knots."""

    def get_key(features: FeatureMap | None) -> Hashable:
        if features is None or features.knots is not None:
            return features and features.knots.shape[1]  # type: ignore[union-attr]
        arrays = features.center, features.scale, features.level_frequency
        return tuple(None if array is None else array.tobytes() for array in arrays)

    keys = list(map(get_key, maps))
    distinct_keys = list(dict.fromkeys(keys))
    merged = []
    columns: list[Array | None] = [None] * len(maps)
    for key in distinct_keys:
        group: dict[int, Any] = {i: each for i, each in enumerate(maps) if keys[i] == key}
        features = next(iter(group.values()))
        if features is not None and features.knots is not None:
            tables = [np.c_[each.columns, each.knots, each.knot_scores] for each in group.values()]
            table, inverse = np.unique(np.concatenate(tables), axis=0, return_inverse=True)
            knots, scores = np.hsplit(table[:, 1:], 2)
            features = replace(
                features, columns=table[:, 0].astype(int), knots=knots, knot_scores=scores
            )
            parts = np.split(inverse, np.cumsum([len(each) for each in tables[:-1]], dtype=int))
            for index, part in zip(group, parts, strict=True):
                columns[index] = part
        merged.append(features)
    return SharedFeatures(tuple(merged), tuple(columns), tuple(map(distinct_keys.index, keys)))


def compute_shared_features(shared: SharedFeatures, X: Float[Array, "N D"]) -> list[Array]:
    """Return each member's Gaussian features."""
    outputs = [compute_features(features, X) for features in shared.maps]
    return [
        outputs[index] if columns is None else outputs[index].T[columns].T
        for index, columns in zip(shared.map_indices, shared.columns, strict=True)
    ]


def invert_transform(features: FeatureMap, mapped: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Return features in the data's units."""
    if features.center is None or features.scale is None:
        return mapped
    xp = get_backend(mapped)
    is_transformed = features.scale > 0
    values = features.center + features.scale * xp.sinh(xp.where(is_transformed, mapped, 0))
    return xp.where(is_transformed, values, mapped)


def sum_by_column(features: FeatureMap, per_level: Float[Array, "K L"]) -> Float[Array, "K L"]:
    """Replace each level's value by the total over its column's levels."""
    xp = get_backend(per_level)
    column = features.level_column
    return xp.reduce_segments("sum", per_level.T, column, len(features.sizes))[column].T


def sum_level_terms(per_level: Float[Array, "K L"], levels: Integer[Array, "N J"]) -> Array:
    """Return (K, N) sums over each row's observed levels."""
    xp = get_backend(per_level, levels)
    padded = xp.concatenate([per_level, xp.zeros_like(per_level[:, :1])], axis=1)
    return padded[:, levels.T].sum(1)


def sample_levels(
    features: FeatureMap,
    log_probability: Float[Array, "K L"],
    labels: Integer[Array, " N"],
    uniform: Float[Array, "N J"],
) -> Float[Array, "N J"]:
    """Turn uniform noise into level codes."""
    xp = get_backend(log_probability, uniform)
    parts = xp.split(xp.exp(log_probability), features.sizes.cumsum()[:-1], axis=1)
    codes = [
        (part.cumsum(1)[labels, :-1] < uniform[:, index, None]).sum(1)
        for index, part in enumerate(parts)
    ]
    return xp.stack(codes, axis=1).astype(uniform.dtype)
