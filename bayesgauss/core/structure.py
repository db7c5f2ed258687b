"""The four covariance types, and matrix operations that work on any of them.

A stack of matrices is (C, D, D) when dense and (C, D) otherwise. A scalar covariance is stored as
a diagonal with equal entries. A function that takes ``dense`` also accepts leading batch axes, such
as posterior draws; it is required with them, because the number of axes is then ambiguous.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Shaped

from bayesgauss.backend import NUMPY, Array, Scalar, get_backend

_MAX_VECTORIZED_SIZE = 32  # up to here, loops along the batch beat a LAPACK call for each matrix

type Matrices = Float[Array, "... #D"]  # (*batch, C, D, D) if dense, and else (*batch, C, D)
type ClassVectors = Float[Array, "*#batch K D"]


def replace_zeros(divisor: Array | float) -> Array:
    """Replace zeros by one, for a divisor whose numerator is zero there too."""
    return get_backend(divisor).where(divisor > 0, divisor, 1)


@dataclasses.dataclass(frozen=True)
class Structure:
    form: Literal["dense", "diagonal", "scalar"]
    shared: bool

    @property
    def dense(self) -> bool:
        return self.form == "dense"

    def get_block_size(self, feature_count: Scalar) -> Scalar:
        """Return the dimension of one inverse-Wishart variable."""
        return feature_count if self.dense else 1

    def get_stack_shape(self, class_count: int, feature_count: int) -> tuple[int, ...]:
        shape = (1 if self.shared else class_count, feature_count)
        return (*shape, feature_count) if self.dense else shape

    def get_df_per_row(self, active_count: Scalar) -> Scalar:
        """Return the degrees of freedom that one row adds to a covariance."""
        return active_count if self.form == "scalar" else 1

    def pool_classes(self, per_class: Shaped[Array, "K ..."]) -> Shaped[Array, "C ..."]:
        return per_class.sum(0, keepdims=True) if self.shared else per_class

    def compute_outer(self, weight: Float[Array, " K"], vectors: Float[Array, "K D"]) -> Matrices:
        """Return each class's weighted outer product, pooled if the covariance is shared."""
        weighted = weight[:, None] * vectors
        if not self.dense:
            return self.pool_classes(weighted * vectors)
        if self.shared:
            return get_backend(weighted).matmul(weighted.T, vectors)[None]
        return weighted[:, :, None] * vectors[:, None, :]

    def constrain_scatter(self, scatter: Array, active: Bool[Array, " D"]) -> Array:
        """Convert scatter to this form: a scalar covariance has the sum over features."""
        if self.form != "scalar":
            return scatter
        total = (scatter * active).sum(-1, keepdims=True)
        return get_backend(total).broadcast_to(total, scatter.shape)


STRUCTURES = {
    "full": Structure("dense", shared=False),
    "tied": Structure("dense", shared=True),
    "diag": Structure("diagonal", shared=False),
    "spherical": Structure("scalar", shared=False),
}


def get_structure(covariance_type: object) -> Structure:
    """Look up a covariance type that a user named."""
    if not isinstance(covariance_type, str) or covariance_type not in STRUCTURES:
        raise ValueError(f"covariance_type is {covariance_type!r}. Choose from {list(STRUCTURES)}.")
    return STRUCTURES[covariance_type]


class Structured:
    """Base of the pytrees that belong to one covariance type."""

    covariance_type: str

    @property
    def structure(self) -> Structure:
        return STRUCTURES[self.covariance_type]


def get_diagonal(matrices: Matrices, dense: bool | None = None) -> Float[Array, "*batch C D"]:
    dense = matrices.ndim == 3 if dense is None else dense
    return matrices.diagonal(0, -2, -1) if dense else matrices


def add_diagonal(matrices: Matrices, entries: Float[Array, "#C D"]) -> Matrices:
    if matrices.ndim == 2:
        return matrices + entries
    xp = get_backend(matrices, entries)
    return matrices + xp.where(xp.eye(matrices.shape[-1], dtype=bool), entries[..., None], 0)


def scale_matrices(matrices: Matrices, factor: Float[Array, "*batch C"]) -> Matrices:
    return matrices * factor.reshape(factor.shape + (1,) * (matrices.ndim - factor.ndim))


def restrict_features(matrices: Matrices, active: Bool[Array, " D"]) -> Matrices:
    """Replace the rows and columns of ignored features by those of the identity."""
    xp = get_backend(matrices, active)
    if matrices.ndim == 2:
        return xp.where(active, matrices, 1)
    return xp.where(active & active[:, None], matrices, xp.eye(len(active), dtype=matrices.dtype))


def _invert_small(
    matrices: Float[np.ndarray, "B D D"], factorize: bool
) -> Float[np.ndarray, "B D D"]:
    """Invert lower triangles, or Cholesky factors if ``factorize``, vectorised over the batch."""
    work = matrices.transpose(1, 2, 0).copy()
    if factorize:
        for j in range(len(work)):
            work[j:, j] -= np.einsum("ikb,kb->ib", work[j:, :j], work[j, :j])
            work[j:, j] /= np.sqrt(work[j, j])
            work[:j, j] = 0
    for i, row in enumerate(work):  # forward substitution, in place
        row[i] = 1 / row[i]
        row[:i] = np.einsum("jb,jkb->kb", row[:i] * -row[i], work[:i, :i])
    return np.ascontiguousarray(work.transpose(2, 0, 1))


def invert_factors(matrices: Matrices, dense: bool, factorize: bool = False) -> Matrices:
    """Invert lower triangles, or if ``factorize`` Cholesky factors (NaN if there are none)."""
    xp = get_backend(matrices)
    shape = matrices.shape
    if not dense:
        return 1 / (xp.sqrt(matrices) if factorize else matrices)
    flat = matrices.reshape(math.prod(shape[:-2]), *shape[-2:])
    if xp is NUMPY and len(shape) > 3 and shape[-1] <= min(_MAX_VECTORIZED_SIZE, len(flat) - 1):
        return _invert_small(flat, factorize).reshape(shape)
    return (xp.invert_cholesky(flat) if factorize else xp.invert_lower(flat)).reshape(shape)


def compute_whitener(matrices: Matrices, active: Bool[Array, " D"]) -> Matrices:
    """Return lower-triangular W with W M Wᵀ = I, and zeros for ignored features."""
    xp = get_backend(matrices, active)
    is_complete = xp.is_known_true(active)
    matrices = matrices if is_complete else restrict_features(matrices, active)
    inverse = invert_factors(matrices, matrices.ndim == 3, factorize=True)
    return inverse if is_complete else xp.where(active, inverse, 0)


def compute_log_determinant(
    whitener: Matrices, dense: bool | None = None
) -> Float[Array, "*batch C"]:
    """Return the log-determinants of the matrices behind a whitener."""
    xp = get_backend(whitener)
    return -2 * xp.log(replace_zeros(xp.abs(get_diagonal(whitener, dense)))).sum(-1)


def whiten_vectors(whitener: Array, vectors: ClassVectors, dense: bool | None = None) -> Array:
    """Multiply each class's vector by its own matrix, or by a shared one."""
    if not (whitener.ndim == 3 if dense is None else dense):
        return whitener * vectors
    xp = get_backend(whitener, vectors)
    if whitener.shape[-3] == 1:
        return xp.matmul(vectors, whitener[..., 0, :, :].mT)
    return xp.matmul(whitener, vectors[..., None])[..., 0]


def multiply_stack(stack: Float[Array, "C R D"], matrix: Float[Array, "D N"]) -> Array:
    """Return ``stack @ matrix`` as one matrix product."""
    product = get_backend(stack, matrix).matmul(stack.reshape(-1, stack.shape[-1]), matrix)
    return product.reshape(*stack.shape[:-1], matrix.shape[1])
