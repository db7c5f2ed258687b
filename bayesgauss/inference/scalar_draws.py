"""Draw each row's component log-densities from a conjugate posterior, without drawing matrices.

Under NIW(m, κ, ν, Ψ), a row's d observed values have r² = (x − m)ᵀΨ⁻¹(x − m). By Bartlett's
decomposition, with cᵢ ~ χ²(ν − i) and z ~ N(0, 1), a draw of the parameters gives

    log|Σ| = log|Ψ| − Σ log cᵢ    and    (x − μ)ᵀΣ⁻¹(x − μ) = (r √c₀ − z / √κ)² + χ²(d − 1) / κ.

Each row's distribution is exact, but the dependence between rows is not.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import digamma, polygamma

from bayesgauss.core.density import compute_coefficients, compute_log_density_drop
from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.marginal import condition_on_observed, index_missing
from bayesgauss.core.scoring import center_rows, compute_row_distances, prepare_scorer
from bayesgauss.inference.memory import validate_memory
from bayesgauss.inference.scoring import Scores, select_options

_MAX_EXACT_TERMS = 16  # of Σ log cᵢ; the others have more degrees of freedom, and a normal sum


class _Noise(NamedTuple):
    """The draws for rows with one number of observed values."""

    precision: Float[np.ndarray, "_ _ S"]  # c₀ / ν, or if tied a Wishart matrix over ν, flattened
    log_det_change: Float[np.ndarray, "_ 1 S"]  # log|Σ| − log|Ψ / ν|
    shift: Float[np.ndarray, "M 1 S"]  # z / √κ
    remainder: Float[np.ndarray, "M 1 S"]  # χ²(d − 1) / κ


class ScalarDraws:
    """The draws behind a Student-t posterior predictive ``discriminant``."""

    def __init__(
        self,
        discriminant: Discriminant,
        kappa: Float[np.ndarray, " M"],
        tail_df: float | None,
        draw_count: int,
        seed: int,
    ) -> None:
        assert discriminant.df is not None
        self.scorer = prepare_scorer(discriminant)
        self.structure = discriminant.structure
        self.tail_df = None if tail_df is None else np.full(1, tail_df)
        self.draw_count = draw_count
        self.seed = seed
        self.kappa = kappa[:, None, None]
        self.marginal_df = discriminant.df[:, None, None]  # ν for a single feature
        # The whitener is that of Ψ over this.
        self.unit = discriminant.spread[:, None, None] * self.marginal_df / (1 + 1 / self.kappa)
        component_count, feature_count = discriminant.mean.shape
        self.rank = min(component_count, feature_count)  # of a row's residuals from all means
        self.row_size = component_count * (draw_count + feature_count)
        size = 4 * component_count
        if self.structure.shared:
            size += 3 * self.rank**2
            self.row_size += component_count * self.rank**2
        elif self.structure.form == "diagonal":
            size *= 2 * feature_count
        validate_memory({("the draws", "Use fewer draws"): size * draw_count}, None)
        self._get_noise = lru_cache(4)(self._sample_noise)
        if self.structure.form == "diagonal":
            self.feature_terms = self._sample_feature_terms(feature_count)

    def _sample_feature_terms(self, feature_count: int) -> Float[np.ndarray, "M terms S"]:
        """Return the coefficients of r², r and 1 in each independent feature's log-density."""
        rng = np.random.default_rng(self.seed)
        shape = len(self.kappa), feature_count, self.draw_count
        precision = rng.chisquare(self.marginal_df, shape) / self.unit
        shift = rng.standard_normal(shape) / np.sqrt(self.kappa)
        terms = -precision / 2, np.sqrt(precision) * shift, (np.log(precision) - shift**2) / 2
        return np.concatenate(terms, axis=1)

    def _sample_wishart(self, df: float, rng: np.random.Generator) -> Float[np.ndarray, "1 _ S"]:
        """Return flattened matrices over the span of a row's residuals."""
        bartlett = np.tril(rng.standard_normal((self.draw_count, self.rank, self.rank)), -1)
        diagonal = np.arange(self.rank)
        shape = np.maximum(df - diagonal, 0) / 2
        bartlett[:, diagonal, diagonal] = np.sqrt(2 * rng.gamma(shape, size=bartlett.shape[:2]))
        return (bartlett @ bartlett.mT).reshape(self.draw_count, -1).T[None]

    def _sample_noise(self, dimension: int) -> _Noise:
        rng = np.random.default_rng([self.seed, dimension])
        shape = len(self.kappa), 1, self.draw_count
        shift = rng.standard_normal(shape) / np.sqrt(self.kappa)
        remainder = 2 * rng.gamma((dimension - 1) / 2, size=shape) / self.kappa
        df = self.marginal_df + self.structure.get_block_size(dimension) - 1
        if self.structure.shared:  # the determinant is common to all classes, so it cancels
            precision = self._sample_wishart(df[0].item(), rng) / self.unit[0]
            return _Noise(precision, np.zeros((1, 1, 1)), shift, remainder)
        precision = rng.chisquare(df, shape) / self.unit
        if not self.structure.dense:
            return _Noise(precision, -dimension * np.log(precision), shift, remainder)
        total = np.log(precision)
        half_df = (self.marginal_df + np.arange(dimension - 1)) / 2
        for each in np.moveaxis(half_df[..., :_MAX_EXACT_TERMS, None], 2, 0):
            total += np.log(2 * rng.gamma(each, size=shape) / self.unit)
        others = half_df[..., _MAX_EXACT_TERMS:]
        mean = (digamma(others) + np.log(2 / self.unit)).sum(2, keepdims=True)
        total += rng.normal(mean, np.sqrt(polygamma(1, others).sum(2, keepdims=True)), shape)
        return _Noise(precision, -total, shift, remainder)

    def _compute_residual_products(self, X: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "M N _"]:
        """Return the flattened outer products of whitened residuals, in a basis of their span."""
        discriminant = self.scorer.discriminant
        whitener = discriminant.whitener[0]
        residual = center_rows(self.scorer, X, True) - self.scorer.location[:, None]
        residual[:, np.isnan(X)] = 0
        if (is_missing := np.isnan(X) & discriminant.active).any():
            index = index_missing(is_missing, int(is_missing.sum(1).max()))
            residual = condition_on_observed(whitener.T @ whitener, index, residual)[0]
        whitened = (residual.reshape(-1, X.shape[1]) @ whitener.T).reshape(residual.shape)
        if self.rank < X.shape[1]:
            whitened = np.linalg.qr(whitened.transpose(1, 2, 0), mode="r").transpose(2, 0, 1)
        return (whitened[..., None] * whitened[..., None, :]).reshape(*whitened.shape[:2], -1)

    def compute_log_densities(self, X: Float[np.ndarray, "N D"]) -> Scores:
        """Return each component's log-densities, up to a constant in each row and draw."""
        discriminant = self.scorer.discriminant
        is_observed = ~np.isnan(X) & discriminant.active
        dimensions = is_observed.sum(1)
        squared, coefficients, _ = compute_row_distances(self.scorer, X, select_options(X))
        # The predictive's constant has −½ log|Ψ / ν|, beside what its shape contributes.
        shape = self.marginal_df[:, 0], discriminant.spread[:, None], dimensions.astype(float)
        constant = coefficients.constant - compute_coefficients(self.structure, *shape).constant
        if self.structure.form == "diagonal":
            terms = squared.mT, np.sqrt(squared.mT), np.broadcast_to(is_observed, squared.mT.shape)
            return np.concatenate(terms, axis=2) @ self.feature_terms + constant[..., None]
        products = self._compute_residual_products(X) if self.structure.shared else squared.mT
        scores = np.zeros((len(squared), len(X), self.draw_count))
        for dimension in np.unique(dimensions[dimensions > 0]).tolist():
            rows = dimensions == dimension
            noise = self._get_noise(dimension)
            distance = np.sqrt(np.maximum(products[:, rows] @ noise.precision, 0))
            distance = np.square(distance - noise.shift) + noise.remainder
            density = compute_coefficients(
                self.structure, self.tail_df, np.ones(1), np.float64(dimension)
            )
            drop = compute_log_density_drop(density, distance[..., None, :], overflow_safe=True)
            scores[:, rows] = constant[:, rows, None] - noise.log_det_change / 2 - drop
        return scores
