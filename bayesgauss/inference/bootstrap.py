"""The parametric bootstrap of maximum likelihood, from statistics alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.core.structure import (
    Matrices,
    get_diagonal,
    replace_zeros,
    scale_matrices,
    whiten_vectors,
)
from bayesgauss.model.member import Member


def _compute_roots(statistics: ClassStatistics) -> Matrices:
    """Return factors R of the covariances RRᵀ, which may be singular."""
    count = statistics.structure.pool_classes(statistics.count)
    scatter = statistics.structure.constrain_scatter(statistics.scatter, statistics.active)
    df = replace_zeros(count * statistics.structure.get_df_per_row(statistics.active.sum()))
    covariance = scale_matrices(scatter, 1 / df)
    deviation = np.sqrt(np.maximum(get_diagonal(covariance), 0)) * statistics.active
    if not statistics.structure.dense:
        return deviation
    unit = replace_zeros(deviation)
    eigenvalues, vectors = np.linalg.eigh(covariance / unit[:, None] / unit[:, :, None])
    return deviation[:, :, None] * vectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]


def _sample_scatter(
    roots: Matrices, df: Float[np.ndarray, " C"], rng: np.random.Generator
) -> Matrices:
    """Draw Wishart matrices by Bartlett's decomposition. They are singular if ``df`` is small."""
    if roots.ndim == 2:
        return np.square(roots) * 2 * rng.gamma(df[:, None] / 2, size=roots.shape)
    diagonal = np.arange(roots.shape[1])
    half_df = np.maximum(df[:, None] - diagonal, 0) / 2
    bartlett = np.tril(rng.standard_normal(roots.shape), -1) * (half_df > 0)[:, None]
    bartlett[:, diagonal, diagonal] = np.sqrt(2 * rng.gamma(half_df))
    factor = roots @ bartlett
    return factor @ factor.mT


def iterate_refits(member: Member, refit_count: int, seed: int) -> Iterator[Member]:
    """Yield the fits to samples of the same class sizes from the fitted Gaussians."""
    statistics = member.statistics
    rng = np.random.default_rng(seed)
    roots = _compute_roots(statistics)
    df = statistics.structure.pool_classes(np.maximum(statistics.count - 1, 0))
    standard_error = (statistics.count > 0) / np.sqrt(replace_zeros(statistics.count))
    for _ in range(refit_count):
        noise = standard_error[:, None] * rng.standard_normal(statistics.mean.shape)
        mean = statistics.mean + whiten_vectors(roots, noise)
        scatter = _sample_scatter(roots, df, rng)
        yield member.copy_with(
            statistics=dataclasses.replace(statistics, mean=mean, scatter=scatter)
        )
