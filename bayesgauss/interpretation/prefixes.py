"""Class probabilities given each prefix of an order of the columns.

The leading block of a Cholesky factor is the factor of the leading block, so one factorisation
gives the marginal densities of all prefixes. The results equal those of masking with NaN.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Integer
from scipy.linalg import solve_triangular
from scipy.special import log_softmax

from bayesgauss.core.density import compute_coefficients
from bayesgauss.core.discriminant import Discriminant, StackedDiscriminant, sum_components
from bayesgauss.core.features import compute_features, find_levels
from bayesgauss.core.scoring import bound_likelihood_ratios, interpolate_temperature
from bayesgauss.core.structure import Matrices

_FEATURE_BLOCK_SIZE = 64


def find_source_columns(member: Discriminant) -> Integer[np.ndarray, " F"]:
    """Return the table column from which each Gaussian feature is computed."""
    features = member.features
    if features is not None and features.columns is not None:
        return np.asarray(features.columns)
    columns = np.arange(member.column_count)
    if features is None or features.level_frequency is None:
        return columns
    return np.concatenate([columns, features.categorical_columns[features.level_column]])


def has_imputed_indicators(member: Discriminant) -> bool:
    """Return whether a missing level is imputed, so that a prefix is not a marginal."""
    frequency = None if member.features is None else member.features.level_frequency
    return frequency is not None and not np.isnan(frequency).all()


def _compute_scale(member: Discriminant) -> tuple[Matrices, Float[np.ndarray, "M F R"] | None]:
    """Return S, and any low-rank V, in the active features' scale ``spread * (S + VVᵀ)``."""
    active = np.asarray(member.active)
    whitener = np.asarray(member.whitener)[:, active]
    if not member.structure.dense:
        return whitener**-2, None
    factor = solve_triangular(whitener[:, :, active], np.eye(active.sum()), lower=True)
    if member.correction is None:
        return factor @ factor.mT, None
    # The rows u of U are orthogonal, so inverse(I − UᵀU) = I + Σ uᵀu / (1 − |u|²).
    correction = np.asarray(member.correction)[:, :, active].mT
    update = factor @ correction / np.sqrt(1 - np.square(correction).sum(1, keepdims=True))
    return factor @ factor.mT, update


def _solve_lower(
    factor: Float[np.ndarray, "C F F"], vectors: Float[np.ndarray, "M F N"]
) -> Float[np.ndarray, "M F N"]:
    if len(factor) == len(vectors):
        return solve_triangular(factor, vectors, lower=True, check_finite=False)
    # Broadcasting would copy a shared factor for each component.
    solution = solve_triangular(factor[0], np.hstack(list(vectors)), lower=True, check_finite=False)
    return np.stack(np.hsplit(solution, len(vectors)))


def _whiten_low_rank(
    update: Float[np.ndarray, "M F R"], residual: Float[np.ndarray, "M F N"]
) -> tuple[Float[np.ndarray, "M F N"], Float[np.ndarray, "M F"]]:
    """Return L⁻¹ ``residual`` and the diagonal of L, the Cholesky factor of I + VVᵀ.

    This is a Kalman filter over blocks of features, whose state is the R coefficients of V.
    """
    covariance = np.eye(update.shape[2])
    state = np.zeros((update.shape[2], residual.shape[2]))
    whitened = np.empty_like(residual)
    diagonal = np.empty(update.shape[:2])
    for start in range(0, update.shape[1], _FEATURE_BLOCK_SIZE):
        block = np.s_[:, start : start + _FEATURE_BLOCK_SIZE]
        loading = update[block]
        cross_covariance = loading @ covariance
        factor = np.linalg.cholesky(np.eye(loading.shape[1]) + cross_covariance @ loading.mT)
        diagonal[block] = factor.diagonal(0, 1, 2)
        whitened[block] = _solve_lower(factor, residual[block] - loading @ state)
        gain = _solve_lower(factor, cross_covariance)
        state = state + gain.mT @ whitened[block]
        covariance = covariance - gain.mT @ gain
    return whitened, diagonal


def _sum_prefixes(terms: Float[np.ndarray, "M F *N"]) -> Float[np.ndarray, "M F+1 *N"]:
    return np.cumulative_sum(terms, axis=1, include_initial=True)


class _MemberPrefixes:
    """One member's class log-densities, up to a term that all classes share."""

    def __init__(self, member: Discriminant) -> None:
        self.member = member
        self.columns = find_source_columns(member)[member.active]
        self.scale, self.update = _compute_scale(member)
        df = None if member.df is None else member.df[:, None]
        dimension = np.arange(len(self.columns) + 1.0)
        self.coefficients = compute_coefficients(
            member.structure, df, member.spread[:, None], dimension
        )

    def compute_observed_fraction(self, order: Integer[np.ndarray, " P"]) -> np.ndarray:
        """Return ``core.scoring.compute_observed_fraction`` of each prefix, as (P + 1, 1)."""
        columns = self.columns
        if self.member.features is not None:
            columns = np.union1d(columns, self.member.features.categorical_columns)
        missing_count = len(columns) - _sum_prefixes(np.isin(order, columns)[None]).T
        return np.maximum(1 - missing_count / max(len(columns) - 1, 1), 0)

    def compute_log_densities(
        self, X: Float[np.ndarray, "N D"], order: Integer[np.ndarray, " P"]
    ) -> Float[np.ndarray, "K P+1 N"]:
        member = self.member
        rank = np.full(X.shape[1], len(order))
        rank[order] = np.arange(len(order))
        feature_rank = rank[self.columns]
        feature_order = np.argsort(feature_rank)
        feature_counts = np.searchsorted(feature_rank[feature_order], np.arange(len(order) + 1))
        scores = self._score_components(X, feature_order[: feature_counts[-1]])
        if member.log_weight is not None and member.component_class is not None:
            scores += member.log_weight[:, None, None]
            scores = sum_components(scores, member.component_class, len(member.log_prior))
        scores = scores[:, feature_counts]
        if member.features is not None and member.level_log_probability is not None:
            columns = member.features.categorical_columns
            is_included = rank[columns] < len(order)
            levels = find_levels(member.features, X).T[is_included]
            terms = np.zeros_like(scores[:, 1:])
            terms[:, rank[columns[is_included]]] = member.level_log_probability[:, levels]
            scores += _sum_prefixes(terms)
        return scores

    def _score_components(
        self, X: Float[np.ndarray, "N D"], indices: Integer[np.ndarray, " F"]
    ) -> Float[np.ndarray, "M F+1 N"]:
        """Return the log-densities of the prefixes of ``indices``, which index active features."""
        member = self.member
        features = np.flatnonzero(member.active)[indices]
        mapped = compute_features(member.features, X)
        residual = mapped.T[features] - member.mean[:, features, None]
        if member.structure.dense and len(indices):
            factor = np.linalg.cholesky(self.scale.take(indices, 1).take(indices, 2))
            deviation = factor.diagonal(0, 1, 2)
            whitened = _solve_lower(factor, residual)
            if self.update is not None:
                update = _solve_lower(factor, self.update[:, indices])
                whitened, diagonal = _whiten_low_rank(update, whitened)
                deviation = deviation * diagonal
        else:
            variance = self.scale.diagonal(0, 1, 2) if member.structure.dense else self.scale
            deviation = np.sqrt(variance[:, indices])
            whitened = residual / deviation[:, :, None]
        constant, rate, power = self.coefficients
        prefix_count = len(indices) + 1
        terms = np.square(whitened) * rate[:, :, None]
        if power is None:
            drop = _sum_prefixes(terms)
        elif member.structure.form == "diagonal":
            drop = power[:, :, None] * _sum_prefixes(np.log1p(terms))
        else:
            drop = power[:, :prefix_count, None] * np.log1p(_sum_prefixes(terms))
        constant = constant[:, :prefix_count] - _sum_prefixes(np.log(deviation))
        return constant[:, :, None] - drop


class PrefixScorer:
    """Scores the prefixes of any order, for rows that are observed in all of its columns."""

    def __init__(self, discriminant: Discriminant | StackedDiscriminant) -> None:
        if isinstance(discriminant, Discriminant):
            weights = np.array([1 / discriminant.temperature])
            discriminant = StackedDiscriminant(discriminant.log_prior, (discriminant,), weights)
        self._stack = discriminant
        self._members = [_MemberPrefixes(member) for member in discriminant.members]

    def predict_log_proba(
        self, X: Float[np.ndarray, "N D"], order: Integer[np.ndarray, " P"]
    ) -> Float[np.ndarray, "N P+1 K"]:
        stack = self._stack
        scores = np.zeros((len(stack.log_prior), len(order) + 1, len(X)))
        if stack.class_offset is not None:
            fraction = self._members[0].compute_observed_fraction(order)
            scores += stack.class_offset[:, None, None] * fraction
        for index in np.flatnonzero(stack.weights):
            prefixes = self._members[index]
            weight = stack.weights[index]
            if prefixes.member.adapts_temperature:
                temperature = prefixes.member.temperature
                fraction = prefixes.compute_observed_fraction(order)
                weight = weight * temperature / interpolate_temperature(temperature, fraction)
            scores += weight * prefixes.compute_log_densities(X, order)
        flat = scores.reshape(len(scores), -1)
        logits = bound_likelihood_ratios(flat, stack.min_likelihood_ratio)
        return log_softmax(logits + stack.log_prior[:, None], axis=0).reshape(scores.shape).T
