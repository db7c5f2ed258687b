"""The two factors of a Normal-Inverse-Wishart distribution, for NumPy and JAX arrays.

The NumPyro models, the exact draws and the exported log prior all use these definitions.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from bayesgauss.backend import NUMPY, Array, get_backend, pytree, static
from bayesgauss.core.density import compute_log_gamma_ratio
from bayesgauss.core.structure import (
    ClassVectors,
    Matrices,
    Structure,
    compute_log_determinant,
    get_diagonal,
    invert_factors,
    whiten_vectors,
)

_LOG_TWO_PI = math.log(2 * math.pi)


def compute_whitened_trace(
    whitener: Matrices, matrices: Matrices, dense: bool
) -> Float[Array, "*batch"]:
    """Return tr(W M Wᵀ), summed over the stack."""
    xp = get_backend(whitener, matrices)
    if not dense:
        return (whitener * matrices * whitener).sum((-2, -1))
    return xp.einsum("...cij,...cij->...", xp.matmul(whitener, matrices), whitener)


def compute_covariance(whitener: Matrices, dense: bool) -> Matrices:
    factor = invert_factors(whitener, dense)
    return get_backend(factor).matmul(factor, factor.mT) if dense else factor * factor


def _unwhiten_vectors(whitener: Matrices, vectors: ClassVectors, dense: bool) -> ClassVectors:
    """Return W⁻¹ v for each class. A JAX ``whitener`` has no batch axes."""
    if not dense:
        return vectors / whitener
    if get_backend(whitener, vectors) is NUMPY:
        solution = np.empty(vectors.shape)
        for i in range(vectors.shape[-1]):
            known = np.einsum("...j,...j->...", whitener[..., i, :i], solution[..., :i])
            solution[..., i] = (vectors[..., i] - known) / whitener[..., i, i]
        return solution
    import jax

    # One matrix at a time: two concurrent batched solves can deadlock on a CPU.
    columns = vectors.reshape(-1, len(whitener), vectors.shape[-1]).transpose(1, 2, 0)
    solution = jax.lax.map(
        lambda pair: jax.scipy.linalg.solve_triangular(pair[0], pair[1], lower=True),
        (whitener, columns),
    )
    return solution.transpose(2, 0, 1).reshape(vectors.shape)


@pytree
class InverseWishart:
    """A stack of covariances Σ ~ InverseWishart(df, scale), represented by their whiteners.

    By Bartlett's decomposition a whitener is B @ ``scale_whitener``, where B is lower triangular
    with chi variables on the diagonal and standard normal variables below it.
    """

    df: Float[Array, "*batch C"]
    scale: Matrices
    scale_whitener: Matrices  # unused if the distribution is improper
    dense: bool = static()
    proper: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one stack."""
        return self.scale.shape[-3 if self.dense else -2 :]

    @property
    def lower_counts(self) -> np.ndarray:
        """The number of elements below the diagonal in each column of a whitener."""
        return np.arange(self.shape[-1])[::-1] * self.dense

    @property
    def bartlett_df(self) -> Float[Array, "*batch C D"]:
        """The degrees of freedom of the chi variables."""
        return self.df[..., None] - self.lower_counts

    def compose_whitener(
        self, diagonal: Float[Array, "*batch C D"], lower: Float[Array, "*batch C L"]
    ) -> Matrices:
        """Return the whiteners whose B has ``diagonal``, and ``lower`` below it in row order."""
        if not self.dense:
            return diagonal * self.scale_whitener
        xp = get_backend(diagonal, lower)
        size = self.shape[-1]
        elements = xp.concatenate([diagonal, lower, xp.zeros_like(diagonal[..., :1])], axis=-1)
        index = np.full((size, size), elements.shape[-1] - 1)
        rows, columns = np.concatenate([np.diag_indices(size), np.tril_indices(size, -1)], axis=1)
        index[rows, columns] = np.arange(len(rows))
        bartlett = xp.take(elements, index, axis=-1, mode="clip")
        return get_backend(bartlett, self.scale_whitener).matmul(bartlett, self.scale_whitener)

    def sample_whitener(
        self,
        batch_shape: tuple[int, ...],
        sample_chi_square: Callable[[Array, tuple[int, ...]], Array],
        sample_normal: Callable[[tuple[int, ...]], Array],
    ) -> Matrices:
        """Draw whiteners, given the chi-square and standard normal samplers of an array library."""
        diagonal = sample_chi_square(self.bartlett_df, batch_shape + self.shape[:2]) ** 0.5
        lower = sample_normal((*batch_shape, self.shape[0], int(self.lower_counts.sum())))
        return self.compose_whitener(diagonal, lower)

    def compute_log_density(self, whitener: Matrices) -> Float[Array, "*batch"]:
        """Return the log density of ``whitener``, unnormalised if the distribution is improper."""
        xp = get_backend(whitener, self.df)
        df = self.bartlett_df
        terms = (df - 1) * xp.log(get_diagonal(whitener, self.dense))
        if self.proper:
            terms = terms - (
                self.df[..., None] * xp.log(get_diagonal(self.scale_whitener, self.dense))
                + (df / 2 - 1) * math.log(2)
                + compute_log_gamma_ratio(xp.ones_like(df), df / 2 - 1)
                + self.lower_counts / 2 * _LOG_TWO_PI
            )
        return terms.sum((-2, -1)) - compute_whitened_trace(whitener, self.scale, self.dense) / 2

    def compute_covariance_log_density(
        self, whitener: Matrices, unit: Float[Array, " D"]
    ) -> Float[Array, "*batch"]:
        """Return the log density of the covariances, with feature j multiplied by ``unit[j]``."""
        xp = get_backend(whitener)
        size = self.shape[-1] if self.dense else 1
        # Σ⁻¹ = WᵀW has the Jacobian ∏ 2 Wᵢᵢⁱ, and the inversion has det Σ to the power size + 1.
        powers = size - self.lower_counts - 2 * (size + 1)
        log_jacobian = math.log(2) + powers * xp.log(get_diagonal(whitener, self.dense))
        log_jacobian = log_jacobian + (size + 1) * xp.log(unit[: self.shape[-1]])
        return self.compute_log_density(whitener) - log_jacobian.sum((-2, -1))


def create_inverse_wishart(
    df: Float[Array, " C"], scale: Matrices, structure: Structure, proper: bool = True
) -> InverseWishart:
    """Factorise ``scale``, in which a scalar covariance may be repeated for each feature."""
    scale = scale[:, :1] if structure.form == "scalar" else scale
    scale_whitener = invert_factors(scale, structure.dense, factorize=True) if proper else scale
    return InverseWishart(df, scale, scale_whitener, structure.dense, proper)


@pytree
class ConditionalNormal:
    """Class means μ ~ Normal(mean, Σ / kappa), given the whiteners of Σ."""

    mean: ClassVectors
    kappa: Float[Array, " K"]
    whitener: Matrices
    dense: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mean.shape

    def transform_noise(self, noise: ClassVectors) -> ClassVectors:
        """Map standard normal ``noise`` to this distribution."""
        scaled = noise / self.kappa[:, None] ** 0.5
        return self.mean + _unwhiten_vectors(self.whitener, scaled, self.dense)

    def compute_noise(self, location: ClassVectors) -> ClassVectors:
        """Invert ``transform_noise``."""
        whitened = whiten_vectors(self.whitener, location - self.mean, self.dense)
        return whitened * self.kappa[:, None] ** 0.5

    def compute_log_jacobian(self) -> Float[Array, "*batch"]:
        """Return the log-determinant of ``compute_noise``, without the factor of a zero kappa."""
        xp = get_backend(self.whitener, self.kappa)
        feature_count = self.mean.shape[-1]
        log_kappa = xp.log(xp.where(self.kappa > 0, self.kappa, 1))
        repeat_count = feature_count // max(1, self.whitener.shape[-1])  # of a scalar covariance
        log_determinant = repeat_count * compute_log_determinant(self.whitener, self.dense)
        return (feature_count * log_kappa - log_determinant).sum(-1) / 2

    def compute_log_density(self, location: ClassVectors) -> Float[Array, "*batch"]:
        """Return the log density of ``location``, unnormalised if kappa is zero."""
        squares = self.compute_noise(location) ** 2
        return self.compute_log_jacobian() - (squares + _LOG_TWO_PI).sum((-2, -1)) / 2
