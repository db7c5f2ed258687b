"""A discriminant of two columns that scores as the whole one does with NaN in the others.

The core marginalises each row with a factorisation of the size of its missing features. All grid
points lack the same ones, so they share one submatrix of each scale matrix.
"""

from __future__ import annotations

import dataclasses

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import Array, map_leaves
from bayesgauss.core.discriminant import Discriminant, StackedDiscriminant, get_members
from bayesgauss.core.features import FeatureMap
from bayesgauss.core.scoring import (
    OUTPUTS,
    ScoringOptions,
    compute_observed_fraction,
    interpolate_temperature,
    prepare_any_scorer,
)
from bayesgauss.core.structure import Matrices, compute_whitener, invert_factors, restrict_features
from bayesgauss.data.rows import split_rows

type AnyDiscriminant = Discriminant | StackedDiscriminant


def _compute_marginal_whitener(
    discriminant: Discriminant, kept: Integer[np.ndarray, " P"], is_used: Array
) -> Matrices:
    if not discriminant.structure.dense:
        return discriminant.whitener[:, kept]
    whitener = restrict_features(discriminant.whitener, discriminant.active)
    factor = invert_factors(whitener, dense=True)[:, kept]
    scale = factor @ factor.mT
    if (correction := discriminant.correction) is not None:
        # With orthogonal rows of squared norm s, (I − UᵀU)⁻¹ is I + Uᵀ diag(1 / (1 − s)) U.
        projected = correction @ factor.mT
        scale = scale + projected.mT @ (projected / (1 - np.square(correction).sum(2))[..., None])
    return compute_whitener(scale, discriminant.active[kept] & is_used)


def select_feature_map(features: FeatureMap, columns: list[int]) -> FeatureMap:
    """Return the map of ``columns``, which must include every categorical one."""
    center, scale = map_leaves(lambda each: each[columns], (features.center, features.scale))
    level_counts = tuple(features.level_counts[column] for column in columns)
    return dataclasses.replace(features, level_counts=level_counts, center=center, scale=scale)


def _compute_pair_fraction(discriminant: Discriminant, pair: list[int]) -> Array:
    row = np.where(np.isin(np.arange(discriminant.column_count), pair), 0, np.nan)
    return compute_observed_fraction(discriminant, row[None])[0]


@np.errstate(all="ignore")
def select_columns(discriminant: AnyDiscriminant, pair: list[int]) -> AnyDiscriminant:
    """Keep the numeric columns ``pair``, then the categorical ones, which ``pad_points`` adds."""
    if isinstance(discriminant, StackedDiscriminant):
        members: tuple = tuple(select_columns(member, pair) for member in discriminant.members)
        before, after = ([x.temperature for x in each] for each in (discriminant.members, members))
        weights = discriminant.weights * np.array(before) / np.array(after)
        offset = discriminant.class_offset
        if offset is not None:  # the two columns are a part of the row, but will seem all of it
            offset = offset * _compute_pair_fraction(discriminant.members[0], pair)
            offset /= _compute_pair_fraction(members[0], [0, 1])
        return dataclasses.replace(
            discriminant, members=members, weights=weights, class_offset=offset
        )
    temperature = discriminant.temperature
    if discriminant.adapts_temperature:
        temperature = interpolate_temperature(
            temperature, _compute_pair_fraction(discriminant, pair)
        )
    columns = np.array(pair)
    features = discriminant.features
    if features is not None:
        columns = np.r_[columns, features.categorical_columns]
        features = select_feature_map(features, columns.tolist())
    kept = columns
    is_used: Array = np.ones(1, bool)
    if features is not None and features.columns is not None:
        is_match = features.columns == np.array(pair)[:, None]
        is_used = is_match.any(1)
        kept = is_match.argmax(1)
        knots, knot_scores = map_leaves(
            lambda each: each[kept], (features.knots, features.knot_scores)
        )
        features = dataclasses.replace(
            features, columns=np.arange(2), knots=knots, knot_scores=knot_scores
        )
    if features is not None and features.level_frequency is not None:
        if np.isnan(features.level_frequency).any():
            features = dataclasses.replace(features, level_frequency=None)
        else:  # the indicators of a missing level are imputed
            kept = np.r_[columns, discriminant.column_count : discriminant.mean.shape[1]]
    return dataclasses.replace(
        discriminant,
        mean=discriminant.mean[:, kept],
        whitener=_compute_marginal_whitener(discriminant, kept, is_used),
        correction=None,
        features=features,
        temperature=temperature,
        adapts_temperature=False,
    )


def pad_points(
    discriminant: AnyDiscriminant, points: Float[np.ndarray, "*shape 2"]
) -> Float[np.ndarray, "N columns"]:
    """Return rows for a result of ``select_columns``, with NaN in its categorical columns."""
    padding = (0, 0), (0, get_members(discriminant)[0].column_count - 2)
    return np.pad(points.reshape(-1, 2), padding, constant_values=np.nan)


@np.errstate(all="ignore")
def score_points(
    discriminant: AnyDiscriminant, points: Float[np.ndarray, "*shape 2"], output: str
) -> Float[np.ndarray, "*shape ..."]:
    """Return one of the core's ``OUTPUTS`` under a result of ``select_columns``, on NumPy."""
    members = get_members(discriminant)
    scorer = prepare_any_scorer(discriminant)
    X = pad_points(discriminant, points)
    blocks = split_rows(len(X), max(member.mean.size for member in members))
    scores = np.concatenate([OUTPUTS[output](scorer, X[b], ScoringOptions(True)) for b in blocks])
    return scores.reshape(*points.shape[:-1], *scores.shape[1:])
