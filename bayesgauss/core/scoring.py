"""From a discriminant to the scores of rows.

Each function has a fast path, on which a row that overflows or has a missing value gives NaN, and
a fallback path, which ``ScoringOptions`` selects.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import NUMPY, Array, Scalar, get_backend, pytree, static
from bayesgauss.core.density import (
    LogDensityCoefficients,
    compute_coefficients,
    compute_log_density_drop,
    compute_outlier_score,
    sum_blocks,
)
from bayesgauss.core.discriminant import (
    Discriminant,
    StackedDiscriminant,
    compute_correction_log_determinant,
    sum_components,
)
from bayesgauss.core.expansion import Expansion, evaluate_expansion, expand_distances
from bayesgauss.core.features import (
    SharedFeatures,
    compute_features,
    compute_log_jacobian,
    compute_shared_features,
    find_levels,
    share_features,
    sum_level_terms,
)
from bayesgauss.core.marginal import eliminate_missing, marginalize
from bayesgauss.core.statistics import select_center
from bayesgauss.core.structure import (
    compute_log_determinant,
    get_diagonal,
    multiply_stack,
    whiten_vectors,
)

MAX_ELIMINATED_VALUES = 24  # in a row; with more, LAPACK is faster
_FEATURES_PER_COMPONENT = 2  # with more, the monomials cost more than their product saves


class ScoringOptions(NamedTuple):
    overflow_safe: bool = False
    max_missing: int = 0  # the most missing values in a row, which are marginalised


@pytree
class Scorer:
    """A discriminant, with all that does not depend on the rows computed."""

    discriminant: Discriminant
    center: Float[Array, " D"]  # subtracted from rows first, so that products keep their digits
    location: Float[Array, "M D"]  # the means less the center
    offset: Float[Array, "M D"]  # the whitened locations
    correction_offset: Float[Array, "M R"] | None
    log_prior: Float[Array, "K 1"]  # normalised
    log_det: Float[Array, "C 1"]
    coefficients: LogDensityCoefficients  # (M, 1) each; the constant includes the determinant
    slope: Float[Array, "K D"] | None  # where the discriminants are linear in the row
    intercept: Float[Array, "K 1"] | None
    expansion: Expansion | None = None


@pytree
class StackedScorer:
    log_prior: Float[Array, "K 1"]
    members: tuple[Scorer, ...]
    weights: Float[Array, " J"]
    min_likelihood_ratio: Float[Array, " K"] | None
    class_offset: Float[Array, " K"] | None
    features: SharedFeatures  # of the members in the sum
    summed_indices: tuple[int, ...] = static()  # a member with zero weight need not be


def get_member_scorers(scorer: Scorer | StackedScorer) -> tuple[Scorer, ...]:
    return scorer.members if isinstance(scorer, StackedScorer) else (scorer,)


def prepare_scorer(discriminant: Discriminant) -> Scorer:
    xp = get_backend(discriminant.mean)
    correction = discriminant.correction
    whitener = _get_whitener(discriminant)
    center = select_center(discriminant.mean)
    location = discriminant.mean - center
    offset = whiten_vectors(whitener, location)
    log_det = compute_log_determinant(whitener)
    if correction is not None:
        log_det = log_det + compute_correction_log_determinant(correction)
    dimension = discriminant.active.sum(dtype=center.dtype)
    is_linear = discriminant.structure.shared and discriminant.df is None
    is_linear = is_linear and discriminant.features is None
    return Scorer(
        discriminant=discriminant,
        center=center,
        location=location,
        offset=offset,
        correction_offset=None if correction is None else whiten_vectors(correction, offset),
        log_prior=compute_log_probabilities(discriminant.log_prior[:, None]).T,
        log_det=log_det[:, None],
        coefficients=_compute_coefficients(discriminant, dimension, log_det[:, None]),
        slope=xp.matmul(offset, whitener[0]) if is_linear else None,
        intercept=-xp.square(offset).sum(1, keepdims=True) / 2 if is_linear else None,
    )


def prepare_any_scorer(discriminant: Discriminant | StackedDiscriminant) -> Scorer | StackedScorer:
    if isinstance(discriminant, Discriminant):
        return prepare_scorer(discriminant)
    log_prior = compute_log_probabilities(discriminant.log_prior[:, None]).T
    members = tuple(map(prepare_scorer, discriminant.members))
    return StackedScorer(
        log_prior,
        members,
        discriminant.weights,
        discriminant.min_likelihood_ratio,
        discriminant.class_offset,
        SharedFeatures(
            tuple(member.features for member in discriminant.members),
            (None,) * len(members),
            tuple(range(len(members))),
        ),
        tuple(range(len(members))),
    )


def optimize_scorer(scorer: Scorer | StackedScorer) -> Scorer | StackedScorer:
    """Add the optimisations that depend on the parameters' values, which must be NumPy arrays."""
    if isinstance(scorer, Scorer):
        if scorer.slope is not None:  # its quadratic terms must cancel between the classes
            return scorer
        expansion = expand_distances(scorer.discriminant, scorer.location, scorer.coefficients)
        return replace(scorer, expansion=expansion)
    indices = tuple(np.flatnonzero(scorer.weights).tolist()) or (0,)
    return replace(
        scorer,
        members=tuple(map(optimize_scorer, scorer.members)),  # type: ignore[arg-type]
        features=share_features([scorer.members[i].discriminant.features for i in indices]),
        summed_indices=indices,
    )


def _get_whitener(discriminant: Discriminant) -> Array:
    whitener = discriminant.whitener
    return get_backend(whitener).mask_upper_gradient(whitener) if whitener.ndim == 3 else whitener


def _compute_coefficients(
    discriminant: Discriminant, dimension: Array, log_det: Array
) -> LogDensityCoefficients:
    df = None if discriminant.df is None else discriminant.df[:, None]
    structure = discriminant.structure
    scale_factor = discriminant.spread[:, None]
    coefficients = compute_coefficients(structure, df, scale_factor, dimension)
    return coefficients._replace(constant=coefficients.constant - log_det / 2)


def center_rows(scorer: Scorer, X: Float[Array, "N D"], overflow_safe: bool) -> Float[Array, "N D"]:
    """Center rows, then cast them to the scorer's precision.

    If ``overflow_safe``, a row whose squares would overflow is moved towards the center along its
    own direction, to 1e102 standard deviations (7e12 in float32).
    """
    centered = X - scorer.center
    if overflow_safe:
        xp = get_backend(centered)
        scale = xp.abs(get_diagonal(scorer.discriminant.whitener))
        clip_threshold = xp.finfo(scale.dtype).max ** (1 / 3) / scale.max(0)
        size = xp.abs(centered)
        is_clipped = size > clip_threshold
        if not xp.is_known_true(~is_clipped):
            factor = xp.where(is_clipped, clip_threshold / size, 1).min(1)
            centered = centered * xp.stop_gradient(factor)[:, None]
    return centered.astype(scorer.offset.dtype, copy=False)


def compute_expanded_distances(points: Float[Array, "M D"], X: Float[Array, "N D"]) -> Array:
    """Return |x − point|² as (M, N) by one matrix product, which cancels for distant points."""
    xp = get_backend(X)
    norms = xp.einsum("md,md->m", points, points)[:, None] + xp.einsum("nd,nd->n", X, X)
    return norms - 2 * xp.matmul(points, X.T)


def compute_squared_distances(
    scorer: Scorer, X: Float[Array, "N D"], options: ScoringOptions, by_feature: bool
) -> Float[Array, "M B N"]:
    """Return the squared Mahalanobis distances of centered, complete rows from each mean."""
    xp = get_backend(X)
    offset = scorer.offset
    whitener = _get_whitener(scorer.discriminant)
    if by_feature:
        return xp.square(whitener[:, :, None] * xp.transpose_rows(X) - offset[:, :, None])
    if whitener.ndim == 2:
        return xp.compute_diagonal_distances(whitener, offset, X)[:, None]
    is_expanded = len(whitener) * _FEATURES_PER_COMPONENT >= X.shape[1]
    if is_expanded and scorer.expansion is not None:
        squared = evaluate_expansion(scorer.expansion, X)
        return xp.apply_in_place("abs", squared)[:, None]  # rounding can give −1e-16
    if (correction := scorer.discriminant.correction) is None and len(whitener) == len(offset):
        compute = partial(xp.compute_triangular_distances, X=X)
        return xp.map_components(compute, offset.size * X.shape[0], whitener, offset)[:, None]
    whitened = xp.matmul(X, whitener[0].T)
    if correction is not None:
        projected = multiply_stack(correction, whitened.T) - scorer.correction_offset[:, :, None]  # type: ignore[index]
        explained = xp.einsum("mrn,mrn->mn", projected, projected)
        return xp.maximum(compute_expanded_distances(offset, whitened) - explained, 0)[:, None]
    if options.overflow_safe:
        return xp.compute_diagonal_distances(xp.ones_like(offset), offset, whitened)[:, None]
    return xp.maximum(compute_expanded_distances(offset, whitened), 0)[:, None]


class Distances(NamedTuple):
    squared: Float[Array, "M B N"]
    coefficients: LogDensityCoefficients
    dimension: Float[Array, "#N"] | None  # None if no value is missing


def compute_row_distances(
    scorer: Scorer, X: Float[Array, "N D"], options: ScoringOptions
) -> Distances:
    """Measure rows of Gaussian features over their observed values."""
    discriminant = scorer.discriminant
    X = center_rows(scorer, X, options.overflow_safe)
    if not options.max_missing:
        by_feature = discriminant.df is not None and discriminant.structure.form == "diagonal"
        squared = compute_squared_distances(scorer, X, options, by_feature)
        return Distances(squared, scorer.coefficients, None)
    xp = get_backend(X)
    max_missing = min(options.max_missing, X.shape[1])
    if xp is NUMPY and scorer.expansion is not None and max_missing <= MAX_ELIMINATED_VALUES:
        is_nan = np.isnan(X)
        missing = is_nan & discriminant.active
        X = np.where(is_nan, 0, X)
        reduction, change = eliminate_missing(scorer.expansion, X, missing)
        squared = compute_squared_distances(scorer, X, options, False)
        squared -= reduction[:, None]
        np.abs(squared, out=squared)  # rounding can give −1e-16
        dimension = (discriminant.active & ~missing).sum(1, dtype=X.dtype)
    else:
        products, change, dimension = marginalize(discriminant, scorer.location, X, max_missing)
        squared = products[0]
    return Distances(squared, _compute_marginal_coefficients(scorer, dimension, change), dimension)


def _compute_marginal_coefficients(
    scorer: Scorer, dimension: Float[Array, " N"], log_det_change: Float[Array, "C N"]
) -> LogDensityCoefficients:
    discriminant = scorer.discriminant
    xp = get_backend(dimension)
    if xp is not NUMPY:
        return _compute_coefficients(discriminant, dimension, scorer.log_det + log_det_change)
    # A log-gamma ratio takes 12 logarithms, so it is computed once for each distinct dimension.
    distinct, index = np.unique(dimension, return_inverse=True)
    constant, rate, power = _compute_coefficients(discriminant, distinct, scorer.log_det)
    constant = constant.take(index, axis=1)
    constant -= log_det_change / 2
    if power is not None and power.shape[1] > 1:
        power = power.take(index, axis=1)
    return LogDensityCoefficients(constant, rate, power)


def compute_component_log_densities(distances: Distances, overflow_safe: bool) -> Array:
    squared, coefficients, _ = distances
    return coefficients.constant - compute_log_density_drop(coefficients, squared, overflow_safe)


def compute_log_densities(
    scorer: Scorer, X: Float[Array, "N D"], options: ScoringOptions
) -> Float[Array, "K N"]:
    """Return log p(x | k)."""
    mapped = compute_features(scorer.discriminant.features, X)
    return _score_features(scorer, X, mapped, options, True)


def _score_components(scorer: Scorer, X: Float[Array, "N D"], options: ScoringOptions) -> Array:
    """Return the components' log-densities plus their log weights, as (M, N)."""
    squared, (constant, rate, power), _ = compute_row_distances(scorer, X, options)
    if scorer.discriminant.log_weight is not None:
        constant = constant + scorer.discriminant.log_weight[:, None]
    if scorer.expansion is None or power is None:
        coefficients = LogDensityCoefficients(constant, rate, power)
        return constant - compute_log_density_drop(coefficients, squared, options.overflow_safe)
    # An expansion has a bounded power, so log is accurate. It takes a third of the time of log1p.
    scores = squared[:, 0]
    scores *= rate
    scores += 1
    scores = get_backend(scores).apply_in_place("log", scores)
    scores *= -power
    scores += constant
    return scores


def _score_features(
    scorer: Scorer,
    X: Float[Array, "N D"],
    mapped: Float[Array, "N F"],
    options: ScoringOptions,
    with_jacobian: bool,
) -> Float[Array, "K N"]:
    """Return log p(x | k), given the Gaussian features. The Jacobian is the same for all k."""
    discriminant = scorer.discriminant
    scores = _score_components(scorer, mapped, options)
    if discriminant.log_weight is not None and discriminant.component_class is not None:
        scores = sum_components(scores, discriminant.component_class, len(scorer.log_prior))
    if (features := discriminant.features) is None:
        return scores
    if discriminant.level_log_probability is not None:
        scores = scores + sum_level_terms(
            discriminant.level_log_probability, find_levels(features, X)
        )
    if with_jacobian:
        scores = scores + compute_log_jacobian(features, X)
    return scores.astype(scorer.offset.dtype, copy=False)


def compute_observed_fraction(discriminant: Discriminant, X: Float[Array, "N D"]) -> Array:
    """Return (m − 1)/(d − 1) for each row that has m of the d columns in use, and 0 if m is 0."""
    xp = get_backend(X, discriminant.mean)
    features = discriminant.features
    values = X if features is None or features.columns is None else X[:, features.columns]
    is_numeric = discriminant.active[: values.shape[1]]
    missing_count = (xp.isnan(values) & is_numeric).sum(1)
    column_count = is_numeric.sum()
    if features is not None:
        missing_count += (find_levels(features, X) == features.sizes.sum()).sum(1)
        column_count += len(features.sizes)
    return xp.maximum(1 - missing_count / xp.maximum(column_count - 1, 1), 0)


def interpolate_temperature(temperature: Scalar, observed_fraction: Array) -> Array:
    """A temperature corrects for evidence that is counted twice, which one feature's is not."""
    return 1 + (temperature - 1) * observed_fraction


def _compute_temperature(scorer: Scorer, X: Float[Array, "N D"], options: ScoringOptions) -> Array:
    discriminant = scorer.discriminant
    may_be_incomplete = options.max_missing or discriminant.level_log_probability is not None
    if not (discriminant.adapts_temperature and may_be_incomplete):
        return discriminant.temperature
    fraction = compute_observed_fraction(discriminant, X).astype(discriminant.temperature.dtype)
    return interpolate_temperature(discriminant.temperature, fraction)


def compute_tempered_log_densities(
    scorer: Scorer | StackedScorer,
    X: Float[Array, "N D"],
    options: ScoringOptions,
    with_jacobian: bool = True,
) -> Float[Array, "K N"]:
    if isinstance(scorer, Scorer):
        mapped = compute_features(scorer.discriminant.features, X)
        scores = _score_features(scorer, X, mapped, options, with_jacobian)
        return scores / _compute_temperature(scorer, X, options)
    xp = get_backend(X)
    X = xp.transpose_rows(X).T  # so that elementwise loops run along the rows
    total = _compute_stack_offset(scorer, X, options)
    member_features = compute_shared_features(scorer.features, X)
    for index, mapped in zip(scorer.summed_indices, member_features, strict=True):
        member = scorer.members[index]
        weight = scorer.weights[index] * member.discriminant.temperature
        weight = weight / _compute_temperature(member, X, options)
        total = total + weight * _score_features(member, X, mapped, options, with_jacobian)
    return total


def _compute_stack_offset(
    scorer: StackedScorer, X: Float[Array, "N D"], options: ScoringOptions
) -> Float[Array, "#K #N"]:
    """Return the class offsets. They are NaN for a non-finite value that is not marginalised."""
    xp = get_backend(X)
    discriminant = scorer.members[0].discriminant
    features = discriminant.features
    is_categorical = np.array(features.level_counts if features else 0) > 0
    fraction = xp.ones(1, scorer.weights.dtype)
    if options.max_missing or is_categorical.any():
        fraction = compute_observed_fraction(discriminant, X).astype(fraction.dtype)
    if not options.max_missing:  # the summed members may not read every column
        fraction = xp.where((xp.isfinite(X) | is_categorical).all(1), fraction, xp.nan)
    return fraction * (0 if scorer.class_offset is None else scorer.class_offset[:, None])


def bound_likelihood_ratios(
    scores: Float[Array, "K N"], min_ratio: Float[Array, " K"] | None
) -> Float[Array, "K N"]:
    """Raise each class's ratio r to the row's largest likelihood to r + min_ratio (1 − r)."""
    if min_ratio is None:
        return scores
    xp = get_backend(scores)
    min_ratio = min_ratio[:, None]
    largest, shifted = xp.subtract_max(scores)
    return largest + xp.log(min_ratio + (1 - min_ratio) * xp.exp(shifted))


def _compute_bounded_log_densities(
    scorer: Scorer | StackedScorer,
    X: Float[Array, "N D"],
    options: ScoringOptions,
    with_jacobian: bool,
) -> Float[Array, "K N"]:
    min_ratio = scorer.min_likelihood_ratio if isinstance(scorer, StackedScorer) else None
    scores = compute_tempered_log_densities(scorer, X, options, with_jacobian)
    return bound_likelihood_ratios(scores, min_ratio)


def _compute_incomplete_linear_scores(
    scorer: Scorer, X: Float[Array, "N D"], options: ScoringOptions
) -> Float[Array, "K N"]:
    """Return tied Gaussians' marginal log-densities, less the quadratic term for a distant row."""
    xp = get_backend(X)
    scores = compute_log_densities(scorer, X, options)
    threshold = 2 * scorer.intercept.min() - float(xp.finfo(scores.dtype).eps) ** -0.5  # type: ignore[union-attr]
    is_distant = scores.max(0) < threshold

    def replace_distant_rows() -> Array:
        centered = center_rows(scorer, X, options.overflow_safe)
        origin = xp.where(xp.isnan(X), xp.nan, xp.zeros_like(centered))
        location_norm, _, cross = marginalize(
            scorer.discriminant, scorer.location, origin, options.max_missing, centered
        ).products[:, :, 0]
        return xp.where(is_distant, -location_norm / 2 - cross, scores)

    return xp.cond(is_distant.any(), replace_distant_rows, scores)


def compute_logits(
    scorer: Scorer | StackedScorer, X: Float[Array, "N D"], options: ScoringOptions
) -> Float[Array, "K N"]:
    """Return the discriminants, up to a constant in each row."""
    if isinstance(scorer, StackedScorer) or scorer.slope is None or scorer.intercept is None:
        return scorer.log_prior + _compute_bounded_log_densities(scorer, X, options, False)
    # Tied Gaussians share their quadratic term. Far from the data it would cancel the rest.
    if options.max_missing:
        scores = _compute_incomplete_linear_scores(scorer, X, options)
        return scorer.log_prior + scores / _compute_temperature(scorer, X, options)
    xp = get_backend(X)
    centered = center_rows(scorer, X, options.overflow_safe)
    scores = xp.matmul(scorer.slope, centered.T) + scorer.intercept
    if options.overflow_safe:  # but near a class that is far from the others, these cancel
        quadratic = -compute_squared_distances(scorer, centered, options, False)[:, 0] / 2
        scores = xp.where(quadratic.max(0) < 2 * scorer.intercept.min(), scores, quadratic)  # type: ignore[union-attr]
    return scorer.log_prior + scores / scorer.discriminant.temperature


def compute_probabilities(scores: Float[Array, "K N"]) -> Float[Array, "N K"]:
    xp = get_backend(scores)
    odds = xp.exp(xp.subtract_max(scores)[1])
    return (odds / odds.sum(0)).T


def compute_log_probabilities(scores: Float[Array, "K N"]) -> Float[Array, "N K"]:
    xp = get_backend(scores)
    _, shifted = xp.subtract_max(scores)
    return (shifted - xp.log(xp.exp(shifted).sum(0))).T


def _propagate_overflow(scores: Float[Array, "K N"], options: ScoringOptions) -> Array:
    """On the fast path, turn a row's scores into NaN if one of them is infinite."""
    return scores if options.overflow_safe else scores + 0 * scores.sum(0)


def _predict_label(scorer: Scorer, X: Array, options: ScoringOptions) -> Integer[Array, " N"]:
    xp = get_backend(X)
    scores = compute_logits(scorer, X, options)
    return xp.where(xp.isfinite(scores.max(0)), scores.argmax(0).astype("int32"), -1)


def _predict_proba(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, "N K"]:
    return compute_probabilities(compute_logits(scorer, X, options))


def _predict_log_proba(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, "N K"]:
    return compute_log_probabilities(compute_logits(scorer, X, options))


def _predict_joint(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, "N K"]:
    scores = _compute_bounded_log_densities(scorer, X, options, True)
    return (scorer.log_prior + _propagate_overflow(scores, options)).T


def _predict_tempered(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, "N K"]:
    return _propagate_overflow(compute_tempered_log_densities(scorer, X, options), options).T


def _predict_log_density(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, "N K"]:
    scores = compute_log_densities(get_member_scorers(scorer)[0], X, options)
    return _propagate_overflow(scores, options).T


def _predict_log_marginal(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, " N"]:
    xp = get_backend(X)
    scores = _predict_log_density(scorer, X, options).T
    largest, shifted = xp.subtract_max(scorer.log_prior + scores)
    return largest + xp.log(xp.exp(shifted).sum(0))


def _predict_decision(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, "N ..."]:
    # scikit-learn's metrics reject the −inf of an impossible class.
    scores = get_backend(X).maximum(_predict_log_proba(scorer, X, options), -1e30)
    return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores


def _compute_exact_distances(scorer: Scorer, X: Array, options: ScoringOptions) -> Distances:
    # A root of a distance near zero would amplify an expansion's rounding error.
    scorer = replace(get_member_scorers(scorer)[0], expansion=None)
    return compute_row_distances(scorer, compute_features(scorer.discriminant.features, X), options)


def _predict_distance(scorer: Scorer, X: Array, options: ScoringOptions) -> Float[Array, "N M"]:
    squared = sum_blocks(_compute_exact_distances(scorer, X, options).squared)
    return _propagate_overflow(squared, options).T


def _predict_outlier_score(
    scorer: Scorer, X: Array, options: ScoringOptions
) -> Float[Array, "N M"]:
    discriminant = get_member_scorers(scorer)[0].discriminant
    squared, coefficients, dimension = _compute_exact_distances(scorer, X, options)
    drop = compute_log_density_drop(coefficients, squared, options.overflow_safe)
    dimension = discriminant.active.sum() if dimension is None else dimension
    scores = compute_outlier_score(discriminant.structure, coefficients, drop, dimension)
    return _propagate_overflow(scores, options).T


OUTPUTS: dict[str, Callable[..., Array]] = {
    "label": _predict_label,
    "proba": _predict_proba,
    "log_proba": _predict_log_proba,
    "joint_log_proba": _predict_joint,
    "tempered_log_density": _predict_tempered,
    "log_density": _predict_log_density,
    "log_marginal": _predict_log_marginal,
    "decision": _predict_decision,
    "squared_distance": _predict_distance,
    "outlier_score": _predict_outlier_score,
}
